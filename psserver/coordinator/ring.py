"""Which servers should hold a store's partitions: consistent hashing with bounded load."""

import bisect
import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence

from psembed.psserver.transport import host_of

POINTS_PER_SERVER = 64


def _point(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def _apart(order: list[str], owners: list[str]) -> list[str]:
    """The servers that may have one more copy: those on other hosts than `owners`, or else any others."""
    hosts, others = set(map(host_of, owners)), [name for name in order if name not in owners]
    return [name for name in others if host_of(name) not in hosts] or others


class Ring:
    def __init__(self, servers: Iterable[str]) -> None:
        self.servers = sorted(servers)
        self._points = sorted((_point(f"{name}#{k}"), name) for name in self.servers for k in range(POINTS_PER_SERVER))

    def clockwise(self, key: str) -> list[str]:
        """Every server, in the order in which the ring meets them from `key`."""
        start = bisect.bisect(self._points, (_point(key), ""))
        return list(dict.fromkeys(name for _, name in self._points[start:] + self._points[:start]))

    def owners(self, store: str, holders: Sequence[Sequence[str]], replicas: int) -> list[list[str]]:
        """For each partition, the servers that should hold it, the primary first.

        Copies are dealt a rank at a time, primaries first. At each rank no server gets more than one partition
        above any other, as far as keeping copies on different hosts allows.
        Within that bound a partition stays with its
        `holders`, so that little moves; otherwise it goes to the next server of the ring with room.
        """
        orders = [self.clockwise(f"{store}#{index}") for index in range(len(holders))]
        owners: list[list[str]] = [[] for _ in holders]
        for _ in range(min(replicas, len(self.servers))):
            free = [_apart(order, own) for order, own in zip(orders, owners, strict=True)]
            held = [[name for name in had if name in able] for had, able in zip(holders, free, strict=True)]
            for index, name in self._deal([[names[:1] for names in held], held, free]).items():
                owners[index].append(name)
        return owners

    def _deal(self, preferences: list[list[list[str]]]) -> dict[int, str]:
        """Give each partition the first server with room in its list, trying each set of lists in turn."""
        held, allowed = preferences[-2:]
        share, extra = divmod(len(allowed), len(self.servers))
        load: Counter[str] = Counter()
        dealt: dict[int, str] = {}

        def with_room(names: list[str]) -> str | None:
            spare = sum(count > share for count in load.values()) < extra
            return next((name for name in names if load[name] < share + spare), None)

        for lists in preferences:
            for index, names in enumerate(lists):
                if index not in dealt and (name := with_room(names)):
                    dealt[index] = name
                    load[name] += 1
        for index in sorted(set(range(len(allowed))) - set(dealt)):
            # No server with room may have this one, so it takes the place of one that can go there.
            other = next((k for k in dealt if dealt[k] in allowed[index] and with_room(allowed[k])), index)
            name = with_room(allowed[other]) or (held[index] or [min(allowed[index], key=load.__getitem__)])[0]
            dealt[index], dealt[other] = dealt.get(other, name), name
            load[name] += 1
        return dealt
