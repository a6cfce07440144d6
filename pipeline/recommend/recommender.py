"""From a batch of sources to their picks: by the ranker, or else by their vectors, or else by popularity."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from psembed.pipeline.ranges import ArrayLookup, Lists, Lookup
from psembed.pipeline.ranges.workers import Census, of_type
from psembed.pipeline.recommend import Log, Shape
from psembed.pipeline.recommend.histories import IS_CONTEXT, IS_INBOUND, TARGET, Events, Histories, roles_of
from psembed.pipeline.recommend.network import RankerNetwork
from psembed.pipeline.recommend.ranker import SOURCES_AT_ONCE, Described, Describer, Offer, best
from psembed.pipeline.recommend.ruling import Ruling
from psembed.pipeline.recommend.search import (
    EVERY_NODE,
    TUNING_QUERIES,
    Index,
    Picks,
    Vectors,
    in_order,
    no_keys,
    sorted_lists,
)
from psembed.psserver.arrays import unit_rows
from psembed.runs.reader import RunReader
from psembed.runs.storage import in_threads

if TYPE_CHECKING:
    from psembed.pipeline.infer import NewNodes

# Whether a source's own targets are left out, mixed in, or all that it gets.
Repeats = Literal["never", "mixed", "only"]

SHARD_BYTES = 512 << 20  # of vectors on the tier, that a task searches at once
INDEXED_QUERIES = 10_000  # from which an index repays the time to build it


def repeats_of(keep_edges: bool, only_edges: bool) -> Repeats:
    return "only" if only_edges else "mixed" if keep_edges else "never"


@dataclass(frozen=True)
class Choice:
    """Who gets recommendations, and from which candidates. A type of None is any."""

    census: Census
    of: str | None
    among: str | None
    only_sources: bool
    only_destinations: bool

    @classmethod
    def make(
        cls, run: RunReader, census: Census, log: Log, has_ranker: bool, of: str | None, among: str | None
    ) -> "Choice":
        for node_type in (of, among):
            run.check_type(node_type, census.nodes)
        fits = of in (None, *census.source_types) and among in (None, *census.destination_types)
        sided = log.two_sided and fits and (has_ranker or among is None)
        return cls(census, of, among or (None if sided else of), sided and has_ranker, sided)

    def sources(self, nodes: pa.Table, named: np.ndarray | bool = False) -> np.ndarray:
        """A retained node is one only if it is `named`."""
        present = of_type(nodes, self.of) & (named | ~nodes["retained"].to_numpy())
        return present & self.census.at_end(nodes, destinations=False) if self.only_sources else present

    def candidates(self, nodes: pa.Table) -> np.ndarray:
        present = of_type(nodes, self.among) & ~nodes["retained"].to_numpy()
        return present & self.census.at_end(nodes, destinations=True) if self.only_destinations else present

    @property
    def source_types(self) -> list[str | None]:
        types = [kind for kind in self.census.nodes if kind in self.census.source_types or not self.only_sources]
        return types if self.of is None else [self.of]

    @property
    def candidate_types(self) -> list[str | None]:
        types = [
            kind for kind in self.census.nodes if kind in self.census.destination_types or not self.only_destinations
        ]
        return types if self.among is None else [self.among]


def shape_of(run: RunReader, census: Census) -> Shape:
    layout = run.manifest.graph
    if layout.two_sided if layout else census.two_sided:
        return "two-sided"
    return "directed" if (layout.directed if layout else run.manifest.config.get("directed")) else "undirected"


class Sources(NamedTuple):
    indexes: np.ndarray  # -1 for one that the run lacks
    types: np.ndarray  # their numbers in the census
    stored: Events
    later: Events  # in the order in which they came. Where they have no times, those are NaN.
    vectors: Callable[[], np.ndarray]  # zeros for a source that has none
    excluded: Lists | None = None
    codes: np.ndarray | None = None  # of features that were given for them


class Recommended(NamedTuple):
    picks: Picks  # a score is NaN where popularity alone chose
    reasons: np.ndarray


def following(stored: Events, later: Events, log: Log, count: int) -> Events:
    """The later events that the run lacks. Those with no times, or only positions, come after their sources' own."""
    if not len(later.owner):
        return later
    if not log.ordered:
        later = later._replace(time=np.zeros(len(later.time)))
    if len(stored.owner):
        both = Events.joined(stored, later)
        order = np.lexsort((both.time, both.kind, both.target, both.owner))
        same = np.all([column[order][1:] == column[order][:-1] for column in both[:4]], axis=0)
        first = order[np.maximum.accumulate(np.where(np.r_[False, same], 0, np.arange(len(order))))]
        known = np.empty(len(order), bool)
        known[order] = first < len(stored.owner)
        later = later.where(~known[len(stored.owner) :])
    untimed = np.isnan(later.time)
    if not log.ordered or (log.clock and not untimed.any()):
        return later
    times = np.where(untimed, np.arange(len(untimed)), later.time)
    latest = np.full(count, log.now or 0.0)
    earliest = np.full(count, np.inf)
    np.maximum.at(latest, stored.owner, stored.time)
    np.minimum.at(earliest, later.owner, times)
    return later._replace(time=np.where(log.clock & ~untimed, times, times + (latest + 1 - earliest)[later.owner]))


class VectorSearch(NamedTuple):
    indexes: Callable[[np.ndarray, Lists, int], Iterable[Index]]  # for these queries, barred lists and top
    cosine: bool
    allowed: np.ndarray = EVERY_NODE

    def __call__(
        self, queries: np.ndarray, barred: Lists, top: int, threads: int = 1, ruling: Ruling | None = None
    ) -> Picks:
        if ruling:

            def within(own: np.ndarray, allowed: np.ndarray, count: int) -> Picks:
                return self._replace(allowed=allowed)(queries[own], barred.take(own), count, threads)

            return ruling.by_vectors(within, len(queries), top)
        queries = unit_rows(queries) if self.cosine else queries
        barred = sorted_lists(barred)
        heaps = no_keys(len(queries), top)
        for index in self.indexes(queries, barred, top):
            index.add_best(heaps, queries, barred, self.allowed, threads)
        return Picks.of(heaps)


class Shards:
    """The indexes of the nodes in a bitmap. Vectors that are on the tier are fetched again for each batch."""

    def __init__(self, vectors: Lookup, allowed: np.ndarray, dim: int, cosine: bool, recall: float, notes: list[float]):
        self._vectors = vectors
        self._allowed = allowed
        self._cosine = cosine
        self._recall = recall
        self._notes = notes
        self._rows = 8 * len(allowed) if isinstance(vectors, ArrayLookup) else max(1, SHARD_BYTES // (4 * dim))
        self._only: Index | None = None

    def __call__(self, queries: np.ndarray, barred: Lists, top: int) -> Iterable[Index]:
        if self._only:
            yield self._only
            return
        shards = np.unpackbits(np.arange(256, dtype=np.uint8)).reshape(256, 8).sum(axis=1)[self._allowed].cumsum()
        cuts = [0, *(np.flatnonzero(np.diff((shards - 1).clip(0) // self._rows)) + 1), len(shards)]
        for first, stop in pairwise(cuts):
            nodes = 8 * first + np.flatnonzero(np.unpackbits(self._allowed[first:stop], bitorder="little"))
            rows, _, values = self._vectors.fetch(nodes)
            index = Index(Vectors.of(nodes, values, rows, self._cosine))
            if len(queries) >= 2 * TUNING_QUERIES:
                tuning, testing = (
                    np.random.default_rng(0).permutation(len(queries))[: 2 * TUNING_QUERIES].reshape(2, -1)
                )
                index.tune(queries[tuning], barred.take(tuning), top, self._recall)
                if index.approximate:
                    self._notes.append(index.recall(queries[testing], barred.take(testing), top))
            self._only = index if len(cuts) == 2 else None
            yield index


@dataclass(frozen=True)
class Recommender:
    """Its parts are made when a source first needs them."""

    log: Log
    census: Census
    ranking: tuple[Describer, RankerNetwork] | None
    search: Callable[[], VectorSearch]
    new_nodes: Callable[[], "NewNodes"]
    popular: Callable[[], np.ndarray]
    threads: int = 1

    def __call__(
        self,
        sources: Sources,
        top: int,
        repeats: Repeats = "never",
        reasons: bool = False,
        ruling: Ruling | None = None,
    ) -> Recommended:
        count = len(sources.indexes)
        later = following(sources.stored, sources.later, self.log, count)
        events = Events.joined(sources.stored, later) if len(later.owner) else sources.stored
        histories = Histories.of(sources.indexes, events, self.log)
        barred = self._barred(sources, histories, repeats)
        ranked = histories.targets.sizes > 0 if self.ranking else np.zeros(count, bool)
        if ranked.all():
            return self._ranked(histories, barred, top, repeats, reasons, ruling)
        parts = []
        if len(own := np.flatnonzero(ranked)):
            parts.append((own, self._ranked(histories.take(own), barred.take(own), top, repeats, reasons, ruling)))
        if repeats != "only":
            queries = self._queries(sources, later, ~ranked)
            placed = (sources.indexes >= 0) | queries.any(axis=1)
            if len(own := np.flatnonzero(~ranked & placed)):
                picks = self.search()(queries[own], barred.take(own), top, self.threads, ruling)
                parts.append((own, _unexplained(picks)))
            if len(own := np.flatnonzero(~ranked & ~placed)):
                order = ruling.by_popularity if ruling else partial(in_order, self.popular())
                parts.append((own, _unexplained(order(sorted_lists(barred.take(own)), top))))
        return _in_order_of_sources(parts, count)

    def _barred(self, sources: Sources, histories: Histories, repeats: Repeats) -> Lists:
        """A directed edge between two types bars both ways."""
        barred = histories.barred(repeats != "never")
        if self.log.shape == "directed" and len(self.census.nodes) > 1 and repeats == "never":
            across = self.census.type_numbers(histories.target) != sources.types[histories.targets.owners]
            barred = barred.plus(histories.targets.where((histories.role == IS_INBOUND) & across))
        return barred if sources.excluded is None else barred.plus(sources.excluded)

    def _ranked(
        self, histories: Histories, barred: Lists, top: int, repeats: Repeats, reasons: bool, ruling: Ruling | None
    ) -> Recommended:
        assert self.ranking
        describer, network = self.ranking
        step = max(1, min(SOURCES_AT_ONCE, SOURCES_AT_ONCE * 100 // top))

        def batch(first: int) -> tuple[np.ndarray, Recommended]:
            own = histories.part(first, first + step)
            own_barred = barred.part(first, first + step)

            def scored(some: np.ndarray | None, offer: Offer, further: list[Offer]) -> tuple[Described, np.ndarray]:
                whose = (own, own_barred) if some is None else (own.take(some), own_barred.take(some))
                described = describer(*whose, top, offer, further)
                scores = network(described.features)
                if repeats == "only":
                    taken = np.append(described.tastes.traits[:, TARGET], 0)[described.candidates.own]
                    scores[taken == 0] = -np.inf
                return described, scores

            if ruling:
                described, picks = ruling.by_ranker(describer, scored, len(own.sources), top)
            else:
                described, scores = scored(None, describer.offer, [])
                picks = best(described.candidates.lists, scores, top)
            found = Recommended(picks, describer.reasons(described, picks)) if reasons else _unexplained(picks)
            return np.arange(first, first + len(own.sources)), found

        count = len(histories.sources)
        return _in_order_of_sources(in_threads(batch, range(0, count, step), self.threads), count)

    def _queries(self, sources: Sources, later: Events, wanted: np.ndarray) -> np.ndarray:
        """Later events move a source's vector towards the one that they alone give, by their share of its events."""
        queries = sources.vectors()
        later = later.where(wanted[later.owner] & np.isin(roles_of(later.kind, self.log), [0, IS_CONTEXT, IS_INBOUND]))
        if not len(later.owner) and sources.codes is None:
            return queries
        placed = self.new_nodes().as_sources(sources.types, later.owner, later.target, later.weight, sources.codes)
        fresh = np.bincount(later.owner, minlength=len(queries)) + (sources.codes is not None)
        earlier = np.bincount(sources.stored.owner, minlength=len(queries))
        share = (fresh / (fresh + earlier).clip(1) * placed.any(axis=1))[:, None].astype(np.float32)
        return queries + share * (placed - queries)


def _unexplained(picks: Picks) -> Recommended:
    return Recommended(picks, np.full(len(picks.targets), -1, np.int32))


def _in_order_of_sources(parts: list[tuple[np.ndarray, Recommended]], count: int) -> Recommended:
    """Each part has the picks of some of the sources."""
    if len(parts) == 1 and len(parts[0][0]) == count:
        return parts[0][1]
    none = np.zeros(0, np.int32)
    columns = [(own.repeat(one.picks.lists.sizes), *one.picks[1:], one.reasons) for own, one in parts]
    owners, targets, scores, reasons = map(
        np.concatenate, zip((none, none, np.zeros(0, np.float32), none), *columns, strict=True)
    )
    starts, order = Lists.grouped(owners, np.arange(len(owners)), count)
    return Recommended(Picks(starts, targets[order], scores[order]), reasons[order])
