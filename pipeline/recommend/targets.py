"""The targets' side: each target's counts, its vectors and its related list, built and shared a range at a time.

It takes three passes, each of which fills a look-up table for the next: degrees, the sources' listed events, and the
side itself.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from psembed.pipeline.ranges import Fetched, Lists, Lookup, LookupSizes, RowFormat, Rows
from psembed.pipeline.ranges.workers import WITH_GRAPH, Census, Need, Part, Shared, Workers
from psembed.pipeline.recommend import AFTER, BEFORE, COUNTED_KINDS, COUNTS, HALF_LIVES, SHARE, WALK, Log, Recipe
from psembed.pipeline.recommend.histories import IS_CONTEXT, IS_NEGATIVE, IS_TARGET, Events, Histories, rows_of
from psembed.pipeline.recommend.search import cell_of, highest, key_of, node_of, scrambled, table_size
from psembed.psserver.arrays import unit_rows
from psembed.psserver.kernels import inline, kernel
from psembed.psserver.kernels.simd import LINE
from psembed.runs.storage import in_threads
from psembed.spark_jobs.graph import HoldOutRule

# A stored weight is one byte, on a scale of twelve steps to a doubling.
_STEPS = 12
_ONE = 231
WEIGHT_OF = np.r_[0, 2 ** ((np.arange(1, 256) - _ONE) / _STEPS)].astype(np.float32)
MOST_OCCURRENCES = 4  # of a target in one history, around which its related targets are sought
SOURCES = COUNTS.index("sources")

DEGREE = RowFormat(np.float32, 1)
LISTED = RowFormat(np.int32, 3)
RELATED = RowFormat(np.int32, 2)
SOURCES_AT_ONCE = 16_384  # whose listed events one thread has fetched

# For some of a range's nodes, by their positions in it: a matrix for each space.
Spaces = Callable[[Part, np.ndarray], list[np.ndarray]]


class TargetSide(NamedTuple):
    profiles: Lookup  # one record of int8 for each target: see `ProfileLayout`
    related: Lookup  # int32 records: a related target, and its four weights as bytes


class ProfileLayout(NamedTuple):
    """A profile has float32 COUNTS and a scale for each space, and then each space's unit vector in int8."""

    dims: tuple[int, ...]

    @property
    def bounds(self) -> np.ndarray:
        """The byte at which each space's vector starts, and the end. A vector is padded to whole lines."""
        return np.cumsum([4 * (len(COUNTS) + len(self.dims)), *(-(-dim // LINE) * LINE for dim in self.dims)])

    @property
    def record(self) -> RowFormat:
        return RowFormat(np.int8, int(self.bounds[-1]))

    def pack(self, counts: np.ndarray, spaces: list[np.ndarray]) -> np.ndarray:
        bounds = self.bounds
        profiles = np.zeros((len(counts), bounds[-1]), np.int8)
        profiles.view(np.float32)[:, : len(COUNTS)] = counts
        for number, vectors in enumerate(spaces):
            steps = np.rint(vectors * (127 / np.abs(vectors).max(axis=1, keepdims=True, initial=1e-30)))
            lengths = np.linalg.norm(steps, axis=1)
            profiles[:, bounds[number] : bounds[number] + vectors.shape[1]] = steps
            profiles.view(np.float32)[:, len(COUNTS) + number] = (lengths > 0) / lengths.clip(1)
        return profiles

    def vectors(self, profiles: np.ndarray, space: int) -> np.ndarray:
        first, stop = self.bounds[space : space + 2]
        return unit_rows(profiles[:, first:stop].astype(np.float32))


def counts_of(profiles: np.ndarray) -> np.ndarray:
    return profiles.view(np.float32)[:, : len(COUNTS)]


class Audiences(NamedTuple):
    """Of some targets: their COUNTS, and their distinct sources, the latest first."""

    targets: np.ndarray
    counts: np.ndarray
    sources: Lists

    @classmethod
    def of(cls, inward: Histories, log: Log) -> "Audiences":
        """`inward` has the events as their targets see them: its `sources` are targets, and its `target`s sources."""
        recent = -1 if log.now is None or log.recent is None else (log.now - log.recent) / log.usual_age
        counts, first_events = _count(inward, np.float32(recent), np.array(HALF_LIVES, np.float32))
        return cls(inward.sources, counts, inward.targets.where(first_events))

    def degrees(self) -> Rows:
        return Rows.single(self.targets, self.counts[:, SOURCES : SOURCES + 1].copy())


_COUNTS = len(COUNTS)
_REPEATERS, _LAST_VISITS, _AGE, _RECENT, _POPULARITY, _NEGATIVE, _KIND = map(
    COUNTS.index, ("repeaters", "last_visits", "age", "recent", "popularity_0", "negative", "kind_0")
)


@kernel
def _count(inward: Histories, recent: float, half_lives: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The COUNTS, and which events are their source's latest with the target, of those that speak for it."""
    counts = np.zeros((len(inward.sources), _COUNTS), np.float32)
    first_events = np.zeros(len(inward.target), np.bool_)
    longest = 0
    for m in range(len(counts)):
        longest = max(longest, inward.starts[m + 1] - inward.starts[m])
    cells = np.empty(table_size(longest), np.int32)
    seen = np.empty(len(cells), np.int32)  # a bit for each count that the source has added to
    for m in range(len(counts)):
        size = table_size(inward.starts[m + 1] - inward.starts[m])
        cells[:size] = -1
        sums = np.zeros(_COUNTS)
        for n in range(inward.starts[m], inward.starts[m + 1]):
            cell = cell_of(cells, size, inward.target[n])
            if cells[cell] < 0:
                cells[cell] = inward.target[n]
                seen[cell] = 0
            kind = _KIND + min(inward.kind[n], COUNTED_KINDS - 1)
            added = 1 << kind
            if inward.role[n] == IS_NEGATIVE:
                added |= 1 << _NEGATIVE
            else:
                added |= 1 << SOURCES | (seen[cell] >> kind & 1) << _REPEATERS | (inward.age[n] <= recent) << _RECENT
                sums[_AGE] = inward.age[n]
            added &= ~seen[cell]
            seen[cell] |= added
            for column in (SOURCES, _REPEATERS, _RECENT, _NEGATIVE, kind):
                sums[column] += added >> column & 1
            if added >> SOURCES & 1:
                first_events[n] = True
                for life in range(len(half_lives) if recent >= 0 else 0):
                    sums[_POPULARITY + life] += 0.5 ** (inward.age[n] / half_lives[life])
        for column in range(_COUNTS):
            counts[m, column] = sums[column]
    return counts, first_events


def listed_events(histories: Histories, degrees: Lookup, recipe: Recipe) -> Rows:
    """Records of three int32: a target; twice its visits back, plus 1 for a target event; and the float32 by which its
    degree discounts it.
    """
    own = histories.where(histories.role <= IS_CONTEXT)
    own = own.where(own.targets.positions < recipe.listed_events)
    discounts = degrees.fetch(own.target).matrix()[:, 0].clip(1) ** np.float32(-recipe.hub_discount)
    return Rows(
        own.sources,
        own.targets.holding(
            np.column_stack([own.target, 2 * own.back + (own.role == IS_TARGET), discounts.view(np.int32)])
        ),
    )


def related_lists(audiences: Audiences, listed: Lookup, log: Log, recipe: Recipe) -> Rows:
    """It also fills in the counts that only the sources' histories tell."""
    sampled = audiences.sources.where(audiences.sources.positions < recipe.sampled_sources)
    selves = audiences.targets if not log.two_sided else np.full(len(audiences.targets), -1, np.int32)
    fetched = listed.fetch(np.concatenate([sampled.values, selves]))
    gap = 0 if not log.two_sided else recipe.longest_gap if log.ordered else -1 if "context" in log.roles else 0
    starts, records, last = _relate(
        audiences.targets, sampled, fetched, recipe.window, gap, recipe.related, not log.two_sided
    )
    audiences.counts[:, _LAST_VISITS] = last * audiences.counts[:, SOURCES]
    audiences.counts[:, COUNTS.index("out_degree")] = (fetched.stops - fetched.firsts)[len(sampled.values) :]
    return Rows(audiences.targets, Lists(starts, records))


@inline
def _as_byte(weight: float) -> int:
    return 0 if weight == 0 else min(255, max(1, int(np.log2(weight) * _STEPS + _ONE + 0.5)))


@kernel
def _relate(
    targets: np.ndarray, sampled: Lists, listed: Fetched, window: int, longest_gap: int, keep: int, one_sided: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The lists' starts and records, and the share of each target's sources whose latest visit has it.

    `listed` has the events of the `sampled` sources, and then those of the targets themselves. A `longest_gap` of -1
    is for a log that has kinds of event and no order.
    """
    events = listed.values
    discounts = listed.values.view(np.float32)
    starts = np.zeros(len(targets) + 1, np.int64)
    records = np.empty((len(targets) * keep, 2), np.int32)
    last = np.zeros(len(targets), np.float32)
    room = 0
    cells, slots, reached = np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0, np.int32)
    sums = np.empty((0, 5), np.float32)
    keys = np.empty(0, np.int64)
    positions = np.empty(MOST_OCCURRENCES, np.int64)
    for m in range(len(targets)):
        first = sampled.starts[m]
        stop = sampled.starts[m + 1]
        own = len(sampled.values) + m
        most = listed.stops[own] - listed.firsts[own] + stop - first
        for x in range(first, stop):
            most += listed.stops[x] - listed.firsts[x]
        size = table_size(most)
        if size > room:
            room = size
            cells = np.empty(size, np.int32)
            slots = np.empty(size, np.int32)
            reached = np.empty(size // 2, np.int32)
            sums = np.empty((size // 2, 5), np.float32)
            keys = np.empty(size // 2, np.int64)
        cells[:size] = -1
        count = 0
        for x in range(first, stop + one_sided):
            row = x if x < stop else own
            begin, end = listed.firsts[row], listed.stops[row]
            found = 0
            for n in range(begin, end):
                if events[n, 0] == targets[m]:
                    positions[found] = n
                    found += 1
                    if found == MOST_OCCURRENCES:
                        break
            last[m] += found > 0 and events[positions[0], 1] < 2
            for occurrence in range(max(found, 1)):
                at = positions[occurrence] if found else begin
                low = max(begin, min(at - window // 2, end - window))
                high = min(end, low + window)
                share = np.float32(1 / max(found, 1) / max(stop - first, 1))
                walk = np.float32(share / max(high - low, 1))
                for n in range(np.uint64(low), np.uint64(high)):
                    cell = cell_of(cells, size, events[n, 0])
                    if cells[cell] < 0:
                        cells[cell] = reached[count] = events[n, 0]
                        slots[cell] = count
                        sums[count, 0] = sums[count, 1] = sums[count, 2] = sums[count, 3] = 0
                        sums[count, 4] = discounts[n, 2]
                        count += 1
                    slot = np.uint64(slots[cell])
                    if x == stop:
                        sums[slot, AFTER] = 1
                        continue
                    sums[slot, WALK] += walk
                    sums[slot, SHARE] += share
                    gap = (events[at, 1] >> 1) - (events[n, 1] >> 1)
                    if longest_gap < 0:
                        sums[slot, AFTER] += share * (events[n, 1] & 1)
                        sums[slot, BEFORE] += share * (events[n, 1] & events[at, 1] & 1)
                    elif found and 0 < abs(gap) <= longest_gap:
                        sums[slot, AFTER + (gap < 0)] += share / abs(gap)
        others = 0
        for row in range(count):
            for weight in range(2 if one_sided else 4):
                sums[row, weight] *= sums[row, 4]
            if one_sided:
                worth = sums[row, WALK] + sums[row, AFTER] * sums[row, 4] / max(stop - first, 1)
            else:
                worth = 4 * sums[row, WALK] + sums[row, AFTER] + sums[row, BEFORE] / 2
            keys[others] = key_of(worth, reached[row])
            others += reached[row] != targets[m]
        at = starts[m]
        for key in highest(keys[:others], keep):
            slot = slots[cell_of(cells, size, node_of(key))]
            packed = 0
            for weight in range(4):
                packed |= _as_byte(sums[slot, weight]) << 8 * weight
            records[at, 0] = node_of(key)
            records[at, 1] = packed
            at += 1
        starts[m + 1] = at
        last[m] /= max(stop - first, 1)
    return starts, records[: starts[-1]], last


class Leaders(NamedTuple):
    """Some targets, with the counts that order them. The leaders of several ranges hold those of the whole."""

    targets: np.ndarray
    sources: np.ndarray
    recent: np.ndarray
    age: np.ndarray

    @classmethod
    def of(cls, targets: np.ndarray, counts: np.ndarray) -> "Leaders":
        return cls(targets, counts[:, SOURCES].copy(), counts[:, _RECENT].copy(), counts[:, _AGE].copy())

    def plus(self, other: "Leaders") -> "Leaders":
        return Leaders(*map(np.concatenate, zip(self, other, strict=True)))

    def where(self, chosen: np.ndarray) -> "Leaders":
        return Leaders(*(column[chosen] for column in self))

    def cut(self, count: int) -> "Leaders":
        """The first `count` in each order."""
        if len(self.targets) <= 3 * count:
            return self
        orders = (self.recent, self.sources), (self.sources, self.sources), (-self.sources, -self.age)
        return self.where(np.unique(np.concatenate([self._first(count, *order) for order in orders])))

    def popular(self, count: int, lately: bool = True) -> np.ndarray:
        return self.targets[self._first(count, self.recent * lately, self.sources)]

    def new(self, count: int) -> np.ndarray:
        return self.targets[self._first(count, -self.sources, -self.age)]

    def _first(self, count: int, major: np.ndarray, minor: np.ndarray) -> np.ndarray:
        return np.lexsort((scrambled(self.targets), minor, major))[::-1][:count]


@dataclass(frozen=True)
class SideBuilder:
    """In a trial, only some rows are `seen`."""

    recipe: Recipe
    log: Log
    census: Census
    seen: HoldOutRule | None = None
    listed: Shared | None = None

    def rows(self, part: Part) -> pa.Table:
        return part.rows.filter(self.seen(part.rows)) if self.seen else part.rows

    def are_targets(self, part: Part) -> np.ndarray:
        """Which of a range's nodes."""
        present = ~part.nodes["retained"].to_numpy()
        return present & self.census.at_end(part.nodes, destinations=True) if self.log.two_sided else present

    def audiences(self, part: Part, targets: np.ndarray) -> Audiences:
        rows = self.rows(part)
        rows = rows.filter(rows["mirror"]) if self.log.shape == "directed" else rows
        return Audiences.of(Histories.of(targets, Events.of(*rows_of(rows, targets), self.log), self.log), self.log)

    def leaders(self, workers: Workers, offered: Callable[[Part], np.ndarray]) -> Leaders:
        """Among the nodes of each range that are `offered`."""

        def count(part: Part) -> Leaders:
            return Leaders.of(*self.audiences(part, part.indexes[offered(part)])[:2]).cut(self.recipe.searched)

        return workers.fold(count, lambda one, other: one.plus(other).cut(self.recipe.searched), WITH_GRAPH)

    def prepared(self, workers: Workers) -> "SideBuilder":
        """With the sources' listed events shared, which takes the targets' degrees."""
        sizes = self.census.sizes

        def degrees_of(part: Part) -> list[Rows]:
            return [self.audiences(part, part.indexes[self.are_targets(part)]).degrees()]

        degrees = workers.share(degrees_of, [LookupSizes(DEGREE, [size.nodes for size in sizes])], WITH_GRAPH)

        def listed_of(part: Part) -> list[Rows]:
            sources = part.indexes[(part.nodes["outward"].to_numpy() > 0) | (not self.log.two_sided)]
            histories = Histories.of(sources, Events.own(*rows_of(self.rows(part), sources), self.log), self.log)
            return [listed_events(histories, part.scope.open(degrees)[0], self.recipe)]

        most = workers.map(lambda part: len(part.rows), WITH_GRAPH)
        return replace(self, listed=workers.share(listed_of, [LookupSizes(LISTED, most)], WITH_GRAPH))

    def shared(
        self, workers: Workers, layout: ProfileLayout, spaces: Spaces, need: Need, only: np.ndarray | None = None
    ) -> Shared:
        """The whole side, as `build` makes it. `need` is that of the graph and of `spaces`."""
        prepared = self.prepared(workers)
        sizes = side_sizes(self.census, self.log, self.recipe, layout)
        if only is not None:
            sizes[1] = sizes[1]._replace(most=np.histogram(only, workers.bounds)[0] * self.recipe.related)
        return workers.share(lambda part: prepared.build(part, layout, spaces, only), sizes, need)

    def build(
        self, part: Part, layout: ProfileLayout, spaces: Spaces, only: np.ndarray | None = None
    ) -> tuple[Rows, Rows]:
        """A range's profiles and related lists. If `only` some targets' lists will be read, the others are empty."""
        assert self.listed
        positions = np.flatnonzero(self.are_targets(part))
        audiences = self.audiences(part, part.indexes[positions])
        (listed,) = part.scope.open(self.listed)
        targets, counts, sources = audiences
        if only is not None:
            sources = sources.where(np.isin(targets, only)[sources.owners])
        work = np.minimum(sources.sizes, self.recipe.sampled_sources).cumsum() // SOURCES_AT_ONCE
        cuts = [0, *(np.flatnonzero(np.diff(work)) + 1), len(targets)]

        def relate(cut: tuple[int, int]) -> Lists:
            own = Audiences(targets[slice(*cut)], counts[slice(*cut)], sources.part(*cut))
            return related_lists(own, listed, self.log, self.recipe).lists

        related = Lists.joined(in_threads(relate, list(pairwise(cuts)), part.scope.threads))
        return Rows.single(targets, layout.pack(counts, spaces(part, positions))), Rows(targets, related)


def side_sizes(census: Census, log: Log, recipe: Recipe, layout: ProfileLayout) -> list[LookupSizes]:
    targets = [size.destinations if log.two_sided else size.nodes for size in census.sizes]
    return [LookupSizes(layout.record, targets), LookupSizes(RELATED, [count * recipe.related for count in targets])]
