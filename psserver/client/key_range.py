"""Calls to one partition of a table, and the checks on what a caller passes."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from psembed.errors import InputError, require
from psembed.psserver.arrays import blocks, pack
from psembed.psserver.client.tier import MakeRequest, Tier
from psembed.psserver.rows import DIGEST_BYTES, RecentLists, digest_of
from psembed.psserver.specs import table_keys
from psembed.psserver.wire import tables_pb2 as pb
from psembed.psserver.wire.tier_pb2 import StoreSpec


class KeyRange:
    """The keys that its methods take are the table's own, checked and rising."""

    def __init__(self, tier: Tier, store: str, spec: StoreSpec, index: int) -> None:
        self._tier, self._store, self._index = tier, store, index
        self.table, self._keys = spec.table, table_keys(spec.table.keys, spec.partitions, index)
        self._sent = RecentLists[bool]()

    def share(self, keys: np.ndarray) -> slice:
        """Where among `keys` those of this range are."""
        return slice(*np.searchsorted(keys, [self._keys.start, self._keys.stop]).tolist())

    def pieces(self, keys: np.ndarray) -> Iterator[slice]:
        """The same, cut to fit messages."""
        share = self.share(keys)
        for block in blocks(share.stop - share.start, 4 * (self.table.width + self.table.state_width)):
            yield slice(share.start + block.start, share.start + block.stop)

    def call(self, method: str, request: MakeRequest) -> pb.TableReply:
        return self._tier.on_primaries(self._store, f"Tables/{method}", {self._index: request}, pb.TableReply)[0]

    def call_with_keys(self, method: str, request: MakeRequest, keys: np.ndarray) -> pb.TableReply:
        """`request` also takes `keys=`, which name one piece in the shortest form that the server understands."""
        rows = keys - self._keys.start
        if rows[-1] - rows[0] == len(rows) - 1:
            return self.call(method, partial(request, keys=pb.Keys(span=pb.Keys.Span(first=rows[0], count=len(rows)))))
        listed = pack(rows, np.int32)
        if len(listed) > DIGEST_BYTES:
            digest = digest_of(listed)
            if self._sent.get(digest):
                reply = self.call(method, partial(request, keys=pb.Keys(digest=digest)))
                if not reply.unknown_keys:
                    return reply
            self._sent.add(digest, True, len(listed))
        return self.call(method, partial(request, keys=pb.Keys(list=listed)))

    def clocks(self) -> pb.VectorClock:
        request = {self._index: lambda route: route}
        return self._tier.on_primaries(self._store, "Tables/ReadClocks", request, pb.VectorClock)[0]

    def excuse(self, worker: int) -> None:
        self.call("Excuse", partial(pb.ExcuseRequest, worker=worker))


def checked_keys(keys: ArrayLike, end: int) -> np.ndarray:
    """An int64 copy of a range or a sequence of keys."""
    if isinstance(keys, range):
        require(not keys or (keys[0] >= 0 and keys[-1] < end), f"the table's keys are 0 to {end - 1}, not {keys}")
        keys = np.arange(keys.start, keys.stop, keys.step)
    given = np.asarray(keys)
    require(given.ndim == 1 and (given.dtype.kind in "iu" or not len(given)), "keys are a range or a list of integers")
    require((given[1:] > given[:-1]).all(), "keys come in rising order, each once; numpy.unique gives that")
    if len(given) and not 0 <= given[0] <= given[-1] < end:
        raise InputError(f"the table's keys are 0 to {end - 1}, and these run from {given[0]} to {given[-1]}")
    return given.astype(np.int64)


def checked_rows(rows: ArrayLike, count: int, width: int) -> np.ndarray:
    """A float32 copy."""
    try:
        with np.errstate(over="ignore"):
            copy = np.array(rows, np.float32)
    except (TypeError, ValueError):
        raise InputError("rows are a matrix of numbers") from None
    require(copy.shape == (count, width), f"the rows have shape {copy.shape}, and these keys need {(count, width)}")
    require(np.isfinite(copy).all(), "the rows hold NaN, or a number too large for float32")
    return copy
