"""Scores top-k recommendations against test edges, for a sample of their sources, beside the baselines."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from psembed.pipeline.evaluate.samples import TEST, has_edges, learnt_pairs, pair_keys
from psembed.pipeline.ranges import Lists
from psembed.pipeline.ranges.workers import WITH_GRAPH, Census, Need, NodeSet, Part, Scope, Table, Workers, of_type
from psembed.pipeline.recommend import MANY_REPEATS, Features, Log, Recipe
from psembed.pipeline.recommend.fitting import (
    LONGEST_HISTORY,
    Cases,
    are_in,
    distinct,
    picks_by_paths,
    picks_by_vectors,
    sample_size,
    scores_of,
)
from psembed.pipeline.recommend.histories import IS_TARGET, Events, Histories, LogSurvey, draws, roles_of, rows_of
from psembed.pipeline.recommend.network import RankerNetwork, fixed_order
from psembed.pipeline.recommend.recommender import following, shape_of
from psembed.pipeline.recommend.stored import OpenRanker, Ranker
from psembed.pipeline.recommend.targets import ProfileLayout, SideBuilder
from psembed.runs.reader import RunReader

NEW, REPEATS, STRANGERS = "ranking", "ranking_with_repeats", "ranking_of_new_sources"  # the tasks, as JSON keys
FEWEST_SOURCES = 30  # for a further task to be scored


class _Samples(NamedTuple):
    cases: dict[str, Cases]
    counts: dict[str, int]  # of sources, before sampling

    def plus(self, other: "_Samples", size: int) -> "_Samples":
        cases = self.cases | other.cases
        cases |= {
            task: own.plus(other.cases[task]).lowest(size) for task, own in self.cases.items() if task in other.cases
        }
        return _Samples(cases, {task: self.counts.get(task, 0) + other.counts.get(task, 0) for task in cases})


@dataclass(frozen=True)
class _Question:
    """Which test edges count: those from a source of the type `of` to a candidate."""

    log: Log
    of: str | None
    candidates: NodeSet
    both_ways: bool
    size: int
    seed: int

    def __call__(self, part: Part) -> _Samples:
        rows = part.given[TEST].filter(pc.is_valid(part.given[TEST]["other"])).sort_by("row")
        rows = rows.filter(of_type(rows, self.of) & (self.both_ways | ~rows["mirror"].to_numpy()))
        found = self._known(part, rows) if part.read else {STRANGERS: self._strangers(part, rows)}
        return _Samples(
            {task: one.lowest(self.size) for task, one in found.items()},
            {task: one.size for task, one in found.items()},
        )

    def _known(self, part: Part, rows: pa.Table) -> dict[str, Cases]:
        pairs = pair_keys(rows["index"].to_numpy(), rows["other"].to_numpy())
        rows = rows.filter(~np.isin(pairs, learnt_pairs(part, directed=False)))
        usable = part.nodes["outward"].to_numpy() > 0 if self.log.two_sided else has_edges(part)
        sources = np.intersect1d(part.indexes[usable], rows["index"].to_numpy())
        stored = Events.own(*rows_of(part.rows, sources), self.log)
        rows, owners = rows_of(
            rows.set_column(rows.column_names.index("mirror"), "mirror", pa.repeat(False, len(rows))), sources, "index"
        )
        later = following(stored, Events.later(rows, owners, self.log), self.log, len(sources))
        cases = self._cases(part, sources, draws(sources, seed=self.seed), stored, later)
        return {NEW: cases.attainable(repeats=False), REPEATS: cases.attainable(repeats=True)}

    def _strangers(self, part: Part, rows: pa.Table) -> Cases:
        """Each is asked for its last visit, given the others. Without times, its last row stands for that."""
        rows = rows.filter(pc.invert(rows["mirror"])) if self.log.two_sided else rows
        coded = rows["id"].combine_chunks().dictionary_encode()
        count = len(coded.dictionary)
        events = Events.later(rows, coded.indices.to_numpy(), self.log)
        order = np.where(np.isnan(events.time) | (not self.log.ordered), np.arange(len(rows)), events.time)
        last = np.full(count, -np.inf)
        np.maximum.at(last, events.owner, np.where(roles_of(events.kind, self.log) == IS_TARGET, order, -np.inf))
        asked = order >= last[events.owner]
        history = following(Events.none(), events.where(~asked), self.log, count)
        drawn = draws(
            np.array([zlib.crc32(text.encode()) for text in coded.dictionary.to_pylist()], int), seed=self.seed
        )
        return self._cases(part, np.full(count, -1, np.int32), drawn, history, events.where(asked)).attainable(
            self.log.repeats > 0
        )

    def _cases(self, part: Part, sources: np.ndarray, drawn: np.ndarray, history: Events, later: Events) -> Cases:
        offered = part.scope.once(self.candidates, self.candidates.marker)
        later = later.where((roles_of(later.kind, self.log) == IS_TARGET) & offered(later.target))
        histories = Histories.of(sources, history, self.log)
        cases = Cases(drawn, histories, distinct(later.owner, later.target, len(sources)))
        return cases.take(np.flatnonzero((histories.targets.sizes > 0) & (histories.targets.sizes <= LONGEST_HISTORY)))


def score_ranking(
    workers: Workers,
    run: RunReader,
    census: Census,
    need: Need,
    opened: OpenRanker | None,
    types: tuple[int, int],
    against: Table | None,
    directed: bool,
    top: int,
    seed: int,
) -> dict[str, Any]:
    """By task. `types` are those of the test edges' ends, and `against` has another system's lists."""
    log = opened.ranker.log if opened else LogSurvey.of(workers, Log(shape_of(run, census))).log
    of, among = (census.types[number] for number in types)
    if log.two_sided and of not in census.source_types:
        of, among = among, of

    def offered(part: Part) -> np.ndarray:
        """A ranker also offers a node that only has features."""
        linked = part.nodes["inward"].to_numpy() > 0 if log.two_sided else has_edges(part)
        new = log.content & census.at_end(part.nodes, destinations=True) & ~part.nodes["retained"].to_numpy()
        return of_type(part.nodes, among) & (linked | new)

    allowed = NodeSet.joined(workers.map(lambda part: NodeSet.of(part.indexes[offered(part)])))
    size = sample_size(top)
    question = _Question(log, of, allowed, log.two_sided or of != among or not directed, size, seed)
    samples = workers.fold(question, lambda one, other: one.plus(other, size), need)
    tasks = {NEW: samples.cases[NEW]}
    repeated = len(samples.cases[REPEATS].wanted.values) > len(tasks[NEW].wanted.values) and log.repeats >= MANY_REPEATS
    for task, wanted in {REPEATS: repeated, STRANGERS: bool(opened)}.items():
        if wanted and samples.counts.get(task, 0) >= FEWEST_SOURCES:
            tasks[task] = samples.cases[task]
    if not tasks[NEW].size:
        return {NEW: None}
    by_paths = _by_paths(
        workers, census, log, opened, offered, allowed, np.concatenate([one.histories.target for one in tasks.values()])
    )
    found = {}
    for task, cases in tasks.items():
        repeats = task == REPEATS or (task == STRANGERS and log.repeats > 0)
        picks = by_paths(cases, top, repeats)
        if task != STRANGERS:
            cosine = run.metric == "cosine"
            picks["vectors"] = picks_by_vectors(workers, run.pair, cosine, offered, cases.histories, repeats, top)
            if against is not None:
                barred = cases.histories.barred(repeats)
                picks["against"] = _listed(workers, against, cases.histories.sources, barred, top)
        facts = {"top": top, "src_type": of, "dst_type": among, "sources": samples.counts[task], "sampled": cases.size}
        found[task] = facts | {"candidates": allowed.size} | scores_of(picks, cases, allowed.size, top).as_dict()
    return found


def _by_paths(
    workers: Workers,
    census: Census,
    log: Log,
    opened: OpenRanker | None,
    offered: Callable[[Part], np.ndarray],
    allowed: NodeSet,
    followed: np.ndarray,
) -> Callable[[Cases, int, bool], dict[str, Lists]]:
    """A run with no ranker gets the related lists that its baselines need, and no others."""
    network: RankerNetwork | None = opened.ranker.network if opened else None
    if opened is None:
        builder = SideBuilder(Recipe(), log, census)
        layout = ProfileLayout(())
        side = builder.shared(workers, layout, lambda *_: [], WITH_GRAPH, np.unique(followed))
        opened = OpenRanker(Ranker(builder.recipe, log, layout, fixed_order(Features(log))), side)
    ranker = opened
    leaders = opened.leaders(workers, offered, opened.ranker.recipe.searched)

    def picks(cases: Cases, top: int, repeats: bool) -> dict[str, Lists]:
        def work(scope: Scope) -> dict[str, Lists]:
            describer = ranker.describer(scope, ranker.offer(allowed.bitmap(), leaders))
            return picks_by_paths(describer, network, leaders, cases, top, repeats, scope.threads)

        return workers.once(work)

    return picks


def _listed(workers: Workers, against: Table, sources: np.ndarray, barred: Lists, top: int) -> Lists:
    """Another system's picks, by their rank, which is the table's weight, or else in their order.

    What no method here may offer is left out. A pick that the run lacks keeps its place.
    """
    ordered = np.argsort(sources)
    most = top + int(barred.sizes.max(initial=0))

    def own(part: Part) -> pa.Table:
        rows = part.given["against"].filter(~pc.field("mirror"))
        rows, owners = rows_of(
            rows.sort_by([(name, "ascending") for name in ("weight", "row") if name in rows.column_names]),
            sources[ordered],
            "index",
        )
        lists = Lists.grouped(owners, rows["other"].fill_null(-1).to_numpy(), len(sources))
        lists = lists.where(lists.positions < most)
        return pa.table({"owner": ordered[lists.owners], "target": lists.values})

    rows = pa.concat_tables(workers.map(own, Need(given={"against": against})))
    picks = Lists.grouped(rows["owner"].to_numpy(), rows["target"].to_numpy(), len(sources))
    keys = picks.owners << 32 | picks.values & 0x7FFFFFFF
    first = np.zeros(len(keys), bool)
    first[np.unique(keys, return_index=True)[1]] = True
    picks = picks.holding(picks.values & 0x7FFFFFFF).where(first | (picks.values < 0))
    picks = picks.where(~are_in(picks, barred))
    return picks.where(picks.positions < top)
