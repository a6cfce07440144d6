"""A log's events: a batch of sources' histories, what they come to for each target, and a survey of the whole log.

A *visit* is a source's events at one time: a click, or a basket. Order is counted in visits back from the latest.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from psembed.pipeline.ranges import Lists, starts_of
from psembed.pipeline.ranges.workers import WITH_GRAPH, Part, Workers
from psembed.pipeline.recommend import COUNTED_KINDS, TRAITS, Log
from psembed.pipeline.recommend.search import cell_of, table_size
from psembed.psserver.kernels import kernel
from psembed.psserver.kernels.simd import LINE
from psembed.runs.graph import are_disliked
from psembed.spark_jobs.graph import HoldOutRule
from psembed.spark_jobs.sources.times import SMALLEST_EPOCH

# An event's role. An inbound one is an edge that leads to the source, in a directed graph.
IS_TARGET, IS_CONTEXT, IS_NEGATIVE, IS_INBOUND = range(4)
_ROLES = {"target": IS_TARGET, "context": IS_CONTEXT, "negative": IS_NEGATIVE}
INBOUND_KIND = 127
MOST_INBOUND = 100  # of a source, the latest

# The positions in TRAITS.
(
    ANY, EVENTS, LAST, FAST, SLOW, FRESH, TARGET, NEGATIVE, STRENGTH, INBOUND, ROOT, DEGREE, INVERSE, INVERSE_LOG,
    VISITS_AGO, TIME_AGO, FIRST_KIND,
) = range(LINE + 1)  # fmt: skip

SAMPLED_TIMES = 200_000
MOST_OF_A_SOURCE = 50  # events, that count for the quantiles of the times
MOST_REPEATED = 1000  # and for the share of repeats
RECENT_SHARE = 0.1


class Events(NamedTuple):
    """In any order. `kind` is a position in `Log.kinds`, or INBOUND_KIND."""

    owner: np.ndarray  # the source's number in its batch
    target: np.ndarray
    time: np.ndarray  # zeros if there are none
    kind: np.ndarray
    weight: np.ndarray

    @classmethod
    def joined(cls, *parts: "Events") -> "Events":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @classmethod
    def of(cls, rows: pa.Table, owners: np.ndarray, log: Log, other: str = "dst") -> "Events":
        """From rows of a graph, and the number of each one's owner."""
        names = rows.column_names
        weights = rows["weight"].to_numpy() if "weight" in names else np.full(len(rows), log.usual_weight or 1.0)
        times = rows["time"].to_numpy() if "time" in names and log.ordered else np.zeros(len(rows))
        kinds = np.full(len(rows), log.roles.index("target"), np.int8)
        if "event" in names and len(log.kinds) > 1:
            kinds = (
                pc.index_in(rows["event"], pa.array(log.kinds)).fill_null(kinds[:1].sum()).to_numpy().astype(np.int8)
            )
        if log.dislike is not None and "weight" in names:
            kinds[are_disliked(weights, log.dislike, log.unrated)] = len(log.kinds) - 1
            weights = np.where(log.unrated & (weights == 0), log.usual_weight or 1.0, weights)
        return cls(owners, rows[other].to_numpy(), times, kinds, weights)

    @classmethod
    def own(cls, rows: pa.Table, owners: np.ndarray, log: Log, other: str = "dst") -> "Events":
        """As their owners see them: in a directed graph, an edge that leads to the owner is only inbound."""
        events = cls.of(rows, owners, log, other)
        if log.shape == "directed":
            events.kind[rows["mirror"].to_numpy()] = INBOUND_KIND
        return events

    @classmethod
    def later(cls, rows: pa.Table, owners: np.ndarray, log: Log) -> "Events":
        """From rows as `Workers.linked` has them. Where they have no times, those are NaN."""
        events = cls.own(rows, owners, log, "other")
        return events if "time" in rows.column_names else events._replace(time=np.full(len(rows), np.nan))

    @classmethod
    def none(cls) -> "Events":
        return cls(*(np.zeros(0, kind) for kind in (np.int32, np.int32, float, np.int8, float)))

    def of_owners(self, span: slice) -> "Events":
        """Their owners are numbered from its start."""
        own = self.where((self.owner >= span.start) & (self.owner < span.stop))
        return own._replace(owner=own.owner - span.start)

    def where(self, chosen: np.ndarray | slice) -> "Events":
        return Events(*(column[chosen] for column in self))


class Histories(NamedTuple):
    """Source n has the events `starts[n] : starts[n + 1]`, the latest first."""

    sources: np.ndarray  # their indexes, or -1 for one that the run lacks
    starts: np.ndarray
    target: np.ndarray
    back: np.ndarray  # in visits
    kind: np.ndarray
    role: np.ndarray
    age: np.ndarray  # in usual ages; 0 without a clock
    strength: np.ndarray  # 0.69 at the usual weight

    @classmethod
    def of(cls, sources: np.ndarray, events: Events, log: Log) -> "Histories":
        """Events that tie in time are ordered by a hash, so that the first few of them are a fair sample."""
        shuffled = ((events.target * np.int64(0x2545F491) + sources[events.owner]) * 0x9E3779B97F4A7C1 >> 24) & 0xFFFFFF
        inbound = events.kind == INBOUND_KIND
        ties = events.owner.astype(np.int64) << 32 | inbound.astype(np.int64) << 31 | shuffled << 7 | events.kind
        order = np.argsort(ties)
        if log.ordered:
            order = order[_latest_first(ties[order] >> 31, events.time[order])]
        owner, target, time, kind, weight = events.where(order)
        starts = starts_of(np.bincount(owner, minlength=len(sources)))
        visit = np.cumsum(np.r_[False, time[1:] != time[:-1]])[: len(time)]
        age = np.zeros(len(time)) if log.now is None else np.maximum(log.now - time, 0) / log.usual_age
        strength = np.log1p(np.minimum(weight / (log.usual_weight or 1), 1e9))
        return cls(
            sources.astype(np.int32),
            starts,
            target.astype(np.int32),
            (visit - visit[starts[owner]]).astype(np.int32),
            kind.astype(np.int8),
            roles_of(kind, log),
            age.astype(np.float32),
            strength.astype(np.float32),
        )

    @property
    def targets(self) -> Lists:
        return Lists(self.starts, self.target)

    def part(self, first: int, stop: int) -> "Histories":
        starts = self.starts[first : stop + 1]
        own = slice(starts[0], starts[-1])
        return Histories(self.sources[first:stop], starts - starts[0], *(column[own] for column in self[2:]))

    @classmethod
    def joined(cls, parts: Sequence["Histories"]) -> "Histories":
        sources, _, *columns = (np.concatenate(column) for column in zip(*parts, strict=True))
        return cls(sources, starts_of(np.concatenate([part.targets.sizes for part in parts])), *columns)

    def take(self, numbers: np.ndarray) -> "Histories":
        starts, events = self.targets.holding(np.arange(len(self.target))).take(numbers)
        return Histories(self.sources[numbers], starts, *(column[events] for column in self[2:]))

    def where(self, kept: np.ndarray) -> "Histories":
        return Histories(self.sources, starts_of(kept)[self.starts], *(column[kept] for column in self[2:]))

    def barred(self, repeats: bool) -> Lists:
        """What each source may not be offered: itself, what it dislikes, and without `repeats` what it has taken."""
        own = self.targets.where((self.role == IS_NEGATIVE) | ((self.role == IS_TARGET) & (not repeats)))
        return own.plus(Lists.sized(self.sources >= 0, self.sources[self.sources >= 0]))


def rows_of(rows: pa.Table, sources: np.ndarray, column: str = "src") -> tuple[pa.Table, np.ndarray]:
    """Those whose `column` is among the rising `sources`, and the position of each there."""
    own = rows[column].to_numpy()
    if not len(sources):
        return rows[:0], own[:0]
    positions = np.full(sources[-1] - sources[0] + 3, -1, np.int32)
    positions[sources - sources[0] + 1] = np.arange(len(sources))
    owners = positions.take(own - (sources[0] - 1), mode="clip")
    return (rows, owners) if (owners >= 0).all() else (rows.filter(owners >= 0), owners[owners >= 0])


def roles_of(kinds: np.ndarray, log: Log) -> np.ndarray:
    roles = np.full(INBOUND_KIND + 1, IS_INBOUND, np.int8)
    roles[: len(log.roles)] = [_ROLES[role] for role in log.roles]
    return roles[kinds]


@kernel
def _latest_first(groups: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The order that sorts each run of equal `groups` by falling time, and keeps the order of ties."""
    order = np.empty(len(times), np.int64)
    first = 0
    for stop in range(1, len(times) + 1):
        if stop == len(times) or groups[stop] != groups[first]:
            found = np.argsort(-times[first:stop], kind="mergesort")
            for n in range(len(found)):
                order[first + n] = first + found[n]
            first = stop
    return order


class Tastes(NamedTuple):
    """Each source's latest distinct targets, with their TRAITS, and its SOURCE_FACTS."""

    starts: np.ndarray
    targets: np.ndarray
    traits: np.ndarray
    facts: np.ndarray

    def weigh_degrees(self, degrees: np.ndarray) -> None:
        """Fill in the traits that depend on the targets' own degrees."""
        degrees = np.maximum(degrees, 1)
        counted = self.traits[:, ANY]
        self.traits[:, ROOT] = counted * np.sqrt(np.sqrt(degrees))
        self.traits[:, DEGREE] = counted * degrees
        self.traits[:, INVERSE] = counted / degrees
        self.traits[:, INVERSE_LOG] = counted / np.log(np.maximum(degrees, 2))


_TRAITS = len(TRAITS)


@kernel
def tastes_of(histories: Histories, most: int) -> Tastes:
    """A target that any event speaks against has the trait `negative`, and no other."""
    count = len(histories.sources)
    room = 0
    for u in range(count):
        room += min(most + MOST_INBOUND, histories.starts[u + 1] - histories.starts[u])
    starts = np.zeros(count + 1, np.int64)
    targets = np.empty(room, np.int32)
    traits = np.zeros((room, _TRAITS), np.float32)
    facts = np.zeros((count, 3), np.float32)
    cells = np.empty(table_size(most + MOST_INBOUND), np.int32)
    rows = np.empty(len(cells), np.int64)
    for u in range(count):
        first = histories.starts[u]
        stop = histories.starts[u + 1]
        size = table_size(min(most + MOST_INBOUND, stop - first))
        cells[:size] = -1
        at = starts[u]
        limit = at + most
        for n in range(first, stop):
            role = histories.role[n]
            if role == IS_INBOUND and (n == first or histories.role[n - 1] != IS_INBOUND):
                limit = at + MOST_INBOUND
            if role != IS_INBOUND:
                facts[u, 0] += 1
                facts[u, 1] = histories.back[n] + 1
                facts[u, 2] = histories.age[first]
            cell = cell_of(cells, size, histories.target[n])
            if cells[cell] < 0:
                if at == limit:
                    continue
                cells[cell] = targets[at] = histories.target[n]
                rows[cell] = at
                at += 1
            own = traits[rows[cell]]
            if role == IS_INBOUND:
                own[INBOUND] = 1
            elif role == IS_NEGATIVE:
                own[:] = 0
                own[NEGATIVE] = 1
            elif own[NEGATIVE] == 0:
                back, age = histories.back[n], histories.age[n]
                if own[ANY] == 0:
                    own[VISITS_AGO] = 1 / (1 + back)
                    own[TIME_AGO] = 1 / (1 + 16 * age)
                own[ANY] = 1
                own[EVENTS] += 1
                own[LAST] += back == 0
                own[FAST] += 0.5 ** min(back, 60)
                own[SLOW] += 0.9 ** min(back, 300)
                own[FRESH] += 1 / (1 + 16 * age)
                own[TARGET] += role == IS_TARGET
                own[STRENGTH] += histories.strength[n]
                own[FIRST_KIND + min(histories.kind[n], COUNTED_KINDS - 1)] += 1
        starts[u + 1] = at
    return Tastes(starts, targets[: starts[-1]], traits[: starts[-1]], facts)


def draws(*columns: np.ndarray, seed: int = 0) -> np.ndarray:
    """For each row of some columns of integers, a number from 0 up to 1."""
    state = np.full(len(columns[0]), seed + 1, np.uint64)
    for column in columns:
        state = (state ^ state >> np.uint64(31) ^ column.astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ state >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)
    return (state >> np.uint64(11)) * 2.0**-53


class _Tally(NamedTuple):
    sums: np.ndarray  # sources, pairs, target events, their repeats, positive weights, and the sum of their logarithms
    weights: tuple[float, float]  # the least and the greatest
    draws: np.ndarray  # of the sampled events, the lowest
    times: np.ndarray
    firsts: np.ndarray  # whether each is its source's first event

    def plus(self, other: "_Tally") -> "_Tally":
        weights = min(self.weights[0], other.weights[0]), max(self.weights[1], other.weights[1])
        return _Tally(
            self.sums + other.sums, weights, *map(np.concatenate, zip(self[2:], other[2:], strict=True))
        ).cut()

    def cut(self) -> "_Tally":
        if len(self.draws) <= SAMPLED_TIMES:
            return self
        kept = np.argpartition(self.draws, SAMPLED_TIMES)[:SAMPLED_TIMES]
        return _Tally(self.sums, self.weights, *(column[kept] for column in self[2:]))


@dataclass(frozen=True)
class LogSurvey:
    log: Log
    sources: int
    pairs: int  # that a target event joins
    times: np.ndarray  # a sorted sample, in which no source has many

    @classmethod
    def of(cls, workers: Workers, known: Log, seen: HoldOutRule | None = None) -> "LogSurvey":
        """`known` has the graph's shape and its kinds of event. Perhaps only some rows are `seen`."""
        tally = workers.fold(lambda part: _tally(part, replace(known, ordered=True), seen), _Tally.plus, WITH_GRAPH)
        sources, pairs, events, repeats, weighed, logarithms = tally.sums.tolist()
        times = np.sort(tally.times)
        log = replace(
            known,
            ordered=bool(len(times) and times[0] < times[-1]),
            usual_weight=_rounded(np.exp(logarithms / weighed)) if tally.weights[0] < tally.weights[1] else None,
            repeats=_rounded(repeats / events) if events else 0,
        )
        if log.ordered and (times[0] >= SMALLEST_EPOCH or not _restart(tally.times[tally.firsts], times)):
            log = _with_clock(log, times)
        return cls(log, int(sources), int(pairs), times)


def _rounded(value: float) -> float:
    """The last bits of a sum depend on the order of its terms."""
    return float(f"{value:.6g}")


def _restart(firsts: np.ndarray, times: np.ndarray) -> bool:
    """Whether most sources begin at the first of all times, as positions and the numbers of their baskets do."""
    return bool(len(firsts) and (firsts == times[0]).mean() > 0.5)


def _with_clock(log: Log, times: np.ndarray) -> Log:
    """The present is the newest time that is not far beyond the rest, so that a few wrong dates change nothing."""
    early, middle, recent, late = np.quantile(times, [0.05, 0.5, 1 - RECENT_SHARE, 0.95], method="inverted_cdf")
    now = times[times <= late + 2 * (late - early)][-1] if late > early else times[-1]
    return replace(log, now=float(now), usual_age=float(now - middle or now - times[0]), recent=float(recent))


def _tally(part: Part, log: Log, seen: HoldOutRule | None) -> _Tally:
    once = ~part.rows["mirror"].to_numpy()
    rows = part.rows.filter(once & seen(part.rows) if seen else once)
    events = Events.of(rows, rows["src"].to_numpy(), log)
    starts = np.flatnonzero(np.diff(events.owner, prepend=-1))
    sizes = np.diff(starts, append=len(rows))
    taken = roles_of(events.kind, log) == IS_TARGET
    pairs = np.sort(events.owner[taken].astype(np.int64) << 32 | events.target[taken])
    weights = events.weight[events.weight > 0]
    distinct = np.diff(pairs, prepend=-1) != 0
    counted = np.minimum(1, MOST_REPEATED / sizes).repeat(sizes)[taken]
    sums = [len(starts), distinct.sum(), counted.sum(), counted[~distinct].sum(), len(weights), np.log(weights).sum()]
    extremes = weights.min(initial=np.inf), weights.max(initial=0)
    if "time" not in rows.column_names or not len(rows):
        return _Tally(np.array(sums, float), extremes, np.zeros(0), np.zeros(0), np.zeros(0, bool))
    drawn = draws(events.owner, events.target, events.time.view(np.int64)) * np.maximum(
        1, sizes / MOST_OF_A_SOURCE
    ).repeat(sizes)
    firsts = events.time == np.minimum.reduceat(events.time, starts).repeat(sizes)
    return _Tally(np.array(sums, float), extremes, drawn[drawn < 1], events.time[drawn < 1], firsts[drawn < 1]).cut()
