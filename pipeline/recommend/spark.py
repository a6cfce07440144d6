"""A ranking run's ranker: choosing its hold-out, fitting and scoring it on the trial, and storing it.

The hold-out follows the log. With a clock, it is the latest events. Where times restart for each source, it is the
last visit of some sources. With no order, it is a random part of some sources' target events.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame

from psembed.pipeline.algorithms.base import Model
from psembed.pipeline.features import WIDTH
from psembed.pipeline.features.spark import NodeFeatures
from psembed.pipeline.job import Context
from psembed.pipeline.ranges.spark import Bundled, RunningWorkers
from psembed.pipeline.ranges.workers import WITH_GRAPH, Census, Need, Part, Read, Workers
from psembed.pipeline.recommend import MANY_REPEATS, Features, Log, Recipe, Shape
from psembed.pipeline.recommend.fitting import (
    MOST_CASES,
    TESTED_SHARE,
    TOP,
    Question,
    RankerTrial,
    figures_of,
    is_trained_on,
)
from psembed.pipeline.recommend.histories import IS_TARGET, Events, LogSurvey, draws, roles_of
from psembed.pipeline.recommend.network import fixed_order
from psembed.pipeline.recommend.stored import (
    FORMAT,
    TARGET_SCHEMA,
    TARGETS,
    Ranker,
    StoredRanker,
    target_table,
    version_of,
)
from psembed.pipeline.recommend.targets import ProfileLayout, SideBuilder
from psembed.pipeline.refresh import gates
from psembed.pipeline.refresh.previous_run import PreviousRun
from psembed.pipeline.refresh.spark import new_pairs
from psembed.runs.graph import EMBEDDINGS, GRAPH, NO_ROWS, NODES, files_by_range
from psembed.runs.layout import RANKER, Run
from psembed.runs.manifest import GraphLayout, Record
from psembed.runs.report import RankerFigures, Report
from psembed.spark_jobs.engine.bundles import Received
from psembed.spark_jobs.engine.parquet import FileGroups, read_parquet, write_tables
from psembed.spark_jobs.graph import HoldOutRule, links_in_order
from psembed.spark_jobs.graph.blocks import Graph
from psembed.spark_jobs.graph.holdout import After, Listed
from psembed.spark_jobs.graph.stored import marked
from psembed.spark_jobs.vectors import binary_matrix
from psembed.spark_jobs.vectors.published import with_key

log = logging.getLogger(__name__)

FEWEST_PAIRS = 1000  # of a graph, below which nothing is held out
SHARE = 0.08  # of the events, or of a one-sided graph's edges,
FEWEST_EVENTS, MOST_EVENTS = 1000, 200_000  # to predict, for which that share grows or shrinks,
SMALL_SHARE = 0.2  # but no further than this
LARGEST_SHARE = 0.4  # that the last tick of a coarse clock may have
SOURCES = MOST_CASES / (1 - TESTED_SHARE)  # that are drawn, where the hold-out goes by source
OWN_SHARE = 0.08  # of the target events of each, if they have no order;
TARGET_SHARE = 0.3  # and if there are other kinds too, which all stay
LARGEST_VISIT = 200
EARLIER_SPANS = 3  # of time, each with as many events as the hold-out

ENOUGH_FRESH = 5000  # sources with a new pair, on which a warm refresh fits a network of its own
ENOUGH_FRESH_SHARE = 0.3  # or of all sources
_CODES = "codes"
_TABLES = NODES, GRAPH, EMBEDDINGS, _CODES


@dataclass(frozen=True)
class Drawn:
    """Holds out the target events of a share of the pairs of a share of the sources."""

    log: Log
    share: float
    source_share: float
    seed: int

    def __call__(self, rows: pa.Table) -> np.ndarray:
        own, other = rows["src"].to_numpy(), rows["dst"].to_numpy()
        turned = own > other if self.log.shape == "undirected" else rows["mirror"].to_numpy()
        sources = np.where(turned, other, own)
        targets = np.where(turned, own, other)
        held = draws(sources, targets, seed=self.seed) < self.share
        held &= draws(sources, seed=self.seed + 2) < self.source_share
        return held & (roles_of(Events.of(rows, own, self.log).kind, self.log) == IS_TARGET)


@dataclass(frozen=True)
class Unseen:
    """A rule for a warm start, which may have trained on any pair that is not `new`.

    It holds out the rows of such a pair only if the trial has an earlier row of it anyway.
    """

    rule: HoldOutRule
    new: Listed

    def __call__(self, rows: pa.Table) -> np.ndarray:
        held = self.rule(rows)
        links, firsts = links_in_order(rows)
        return held & (self.new(rows) | (np.bincount(links, ~held, len(firsts)) > 0)[links])


@dataclass(frozen=True)
class Between:
    """The rows of a span of time that are not held out."""

    after: float
    until: float

    def __call__(self, rows: pa.Table) -> np.ndarray:
        times = rows["time"].to_numpy()
        return (times > self.after) & (times <= self.until) & is_trained_on(rows)


class Fresh(NamedTuple):
    """What came since the run that a warm refresh starts from."""

    pairs: np.ndarray  # a random sample of the new ones, as `Listed` takes them
    since: float  # that run's newest time


def choose(workers: Workers, survey: LogSurvey, seed: int, fresh: Fresh | None = None) -> HoldOutRule | None:
    log = survey.log
    if survey.pairs < FEWEST_PAIRS:
        return None
    share = _share(survey)
    rule: HoldOutRule
    if log.clock and (cut := _cut(survey.times, share)) is not None:
        rule = After(max(cut, fresh.since) if fresh else cut)
    elif log.ordered and not log.clock:
        rule = _last_visits(workers, SOURCES / survey.sources, seed, fresh)
    elif fresh:
        return Listed(fresh.pairs[: int(share * survey.pairs)], both_ways=True)
    elif log.two_sided:
        return Drawn(log, TARGET_SHARE if "context" in log.roles else OWN_SHARE, SOURCES / survey.sources, seed)
    else:
        return Drawn(log, share, 1, seed)
    return Unseen(rule, Listed(fresh.pairs, both_ways=True)) if fresh else rule


def earlier_questions(survey: LogSurvey) -> list[Question]:
    """With a clock: each span of time before the hold-out, given what came before it."""
    if not survey.log.clock or survey.pairs < FEWEST_PAIRS:
        return []
    cuts = {_cut(survey.times, spans * _share(survey)) for spans in range(1, EARLIER_SPANS + 2)}
    spans = pairwise(sorted(cut for cut in cuts if cut is not None))
    return [Question(Between(after, until), Between(-np.inf, after), 0) for after, until in spans]


def _share(survey: LogSurvey) -> float:
    return min(max(SHARE, FEWEST_EVENTS / survey.pairs), SMALL_SHARE, MOST_EVENTS / survey.pairs)


def _cut(times: np.ndarray, share: float) -> float | None:
    """The one of these sorted times after which the share of them is nearest to that wanted."""
    ticks, counts = np.unique(times, return_counts=True)
    later = 1 - counts.cumsum()[:-1] / len(times)
    if later.min() > LARGEST_SHARE:
        return None
    return float(ticks[np.where(later > LARGEST_SHARE, np.inf, np.abs(np.log(later / share))).argmin()])


def _last_visits(workers: Workers, share: float, seed: int, fresh: Fresh | None) -> Listed:
    """Of sources that have an earlier one: a share of all, or those that have a new pair."""
    sources = None if fresh is None else np.unique(fresh.pairs[: int(SOURCES), 0])

    def last_visits(part: Part) -> tuple[np.ndarray, np.ndarray]:
        rows = part.rows.filter(pc.invert(part.rows["mirror"]))
        own = rows["src"].to_numpy()
        rows = rows.filter(draws(own, seed=seed + 2) < share if sources is None else np.isin(own, sources))
        own, times = rows["src"].to_numpy(), rows["time"].to_numpy()
        _, owners, sizes = np.unique(own, return_inverse=True, return_counts=True)
        latest = np.full(len(sizes), -np.inf)
        np.maximum.at(latest, owners, times)
        last = times == latest[owners]
        in_last = np.bincount(owners, last, len(sizes))
        last &= ((in_last < sizes) & (in_last <= LARGEST_VISIT))[owners]
        pairs, firsts = np.unique(np.column_stack([own, rows["dst"].to_numpy()])[last], axis=0, return_index=True)
        return pairs, times[last][firsts]

    pairs, since = map(np.concatenate, zip(*workers.map(last_visits, WITH_GRAPH), strict=True))
    return Listed(pairs, both_ways=False, since=since)


class RankerResults(Record):
    """What a trial gives. Checkpoints hold it."""

    ranker: StoredRanker
    figures: RankerFigures


@dataclass(frozen=True)
class RankerPlan:
    ranker: Ranker  # with the fixed order, or with the previous run's network if that is to stay
    fitted_sources: int  # of that network
    rule: HoldOutRule | None
    fresh: bool  # the hold-out has only what came since the previous run
    blind: bool = False  # the trial's vectors may have trained on its hold-out, so the network must do without them
    earlier: Sequence[Question] = ()  # for more cases

    @classmethod
    def of(
        cls, context: Context, graph: Graph, features: NodeFeatures | None, warm: PreviousRun | None
    ) -> "RankerPlan":
        """A warm start can be tested only on what is new. If that is too little to fit on, the network stays."""
        shape: Shape = "two-sided" if graph.two_sided else "directed" if graph.directed else "undirected"
        known = Log.of(shape, graph.linker.weighting, content=bool(features))
        layout = ProfileLayout((context.settings.dim - 1, WIDTH)[: 1 + known.content])
        seed = context.settings.seed
        fresh = earlier = None
        earlier_sources = 0
        if warm:
            since = warm.manifest.data_time if warm.manifest.data_time_from == "edges" else -np.inf
            fresh = Fresh(new_pairs(graph, warm.run, warm.manifest).pairs.ends, since)
            earlier_sources = figures.fitted_sources if (figures := warm.run.report().ranker) else 0
            if earlier_sources and version_of(warm.run.folder / RANKER) == FORMAT:
                earlier = Ranker.load(warm.run.folder / RANKER)

        def plan(workers: Workers) -> RankerPlan:
            survey = LogSurvey.of(workers, known)
            fixed = Ranker(Recipe(), survey.log, layout, fixed_order(Features(survey.log)))
            spans = earlier_questions(survey)
            enough = min(ENOUGH_FRESH, ENOUGH_FRESH_SHARE * survey.sources)
            if fresh is None or len(np.unique(fresh.pairs[:, 0])) >= enough:
                return cls(fixed, 0, choose(workers, survey, seed, fresh), fresh is not None, earlier=spans)
            if earlier and (continued := earlier.log.continued(survey.log)):
                return cls(replace(earlier, log=continued), earlier_sources, choose(workers, survey, seed, fresh), True)
            return cls(fixed, 0, choose(workers, survey, seed), False, blind=True, earlier=spans)

        return RunningWorkers(context, _blocks(graph), WITH_GRAPH.tables).result(plan)

    def fit(self, context: Context, graph: Graph, model: Model, features: NodeFeatures | None) -> RankerResults:
        """`graph` has the marks of the hold-out, and `model` has trained without them."""
        pair = _pair(model)
        tables = {EMBEDDINGS: model.embeddings.select("index", *dict.fromkeys(pair))} | _codes(
            features, graph.nodes.table
        )
        edgeless = {kind: one.nodes - one.with_edges for kind, one in features.figures.items()} if features else {}
        seed = context.settings.seed

        def work(workers: Workers) -> RankerResults:
            assert self.rule
            ranker = self.ranker
            census = Census.of(workers)
            builder = SideBuilder(ranker.recipe, ranker.log, census)

            def trial_of(question: Question, blind: bool) -> RankerTrial:
                spaces = partial(_spaces, ranker.layout, None if blind else pair[1])
                return RankerTrial.of(workers, builder, ranker.layout, spaces, Need(_TABLES), seed, question)

            trial = trial_of(Question(self.rule), self.blind)
            sources = self.fitted_sources
            if not sources:
                kinds = census.destination_types if ranker.log.two_sided else census.nodes
                earlier = (trial_of(question, blind=True) for question in self.earlier)  # the vectors saw their answers
                network, sources = trial.fit(seed, sum(edgeless.get(kind, 0) for kind in kinds), earlier=earlier)
                ranker = replace(ranker, network=network or ranker.network)
            figures = figures_of(trial, builder, ranker.network, None if self.blind else pair)
            figures.fitted_sources = sources
            figures.task = "since the previous run" if self.fresh else "within the run"
            return RankerResults(ranker=StoredRanker.of(ranker), figures=figures)

        with ExitStack() as cached:
            fitted = RunningWorkers(context, _blocks(graph).beside(tables, cached), _TABLES).result(work)
        if figures := fitted.figures.scores:
            listed = ", ".join(f"{method.replace('_', ' ')} {scores.recall:.3f}" for method, scores in figures.items())
            log.info(
                "recall@%d on the held-out edges of %s sources: %s", TOP, f"{fitted.figures.tested_sources:,}", listed
            )
        return fitted

    def unfitted(self) -> RankerResults:
        figures = RankerFigures(held_out=0, fitted_sources=self.fitted_sources, top=TOP)
        return RankerResults(ranker=StoredRanker.of(self.ranker), figures=figures)


def store_ranker(
    context: Context, run: Run, layout: GraphLayout, model: Model, fitted: RankerResults, features: NodeFeatures | None
) -> None:
    """The run's graph and vectors are written."""
    spark = context.spark
    ranker = fitted.ranker.opened()
    column = _pair(model)[1]
    paths = files_by_range(run.folder.sizes(), NODES, GRAPH, EMBEDDINGS)
    groups = [paths.get(number, []) for number in range(len(layout.bounds) - 1)]
    files, bundles = FileGroups.of(spark, run.folder, groups)
    ranges = Bundled(np.array(layout.bounds), lambda _: bundles, lambda received: partial(_stored, files, received))

    def plan(workers: Workers) -> Callable[[Part], Iterator[pa.Table]]:
        builder = SideBuilder(ranker.recipe, ranker.log, Census.of(workers)).prepared(workers)
        spaces = partial(_spaces, ranker.layout, column)
        return lambda part: iter([target_table(*builder.build(part, ranker.layout, spaces))])

    with ExitStack() as cached:
        codes = _codes(features, with_key(read_parquet(spark, run.folder / NODES))) if features else {}
        with RunningWorkers(context, ranges.beside(codes, cached), _TABLES).table(plan, TARGET_SCHEMA) as targets:
            write_tables({run.folder / TARGETS: targets})
    fitted.ranker.save(run.folder / RANKER)


def report_ranker(report: Report, fitted: RankerResults, previous: PreviousRun | None) -> None:
    figures = report.ranker = fitted.figures
    repeats = fitted.ranker.log.repeats
    if not figures.fitted_sources:
        log.warning("too few edges can be held out to fit a ranker, so `recommend` will use a fixed order")
    if repeats >= MANY_REPEATS:
        message = "%.0f%% of the events to predict repeat an earlier one; `recommend --keep-edges` offers those too"
        log.info(message, 100 * repeats)
    if figures.scores:
        report.nights[-1].recall = figures.scores["ranker"].recall
    if report.refresh:
        report.gates.append(
            gates.recall_gate(figures, previous.run.report().ranker if previous and not previous.later else None)
        )


def _pair(model: Model) -> tuple[str, str]:
    """The columns of the sources' and the targets' vectors."""
    columns = {role: name for name, role in model.vectors.items()}
    return columns.get("source", "vector"), columns.get("target", "vector")


def _blocks(graph: Graph) -> Bundled:
    open_block = graph.blocks.open
    bundles = graph.blocks.bundles

    def opened(received: Received) -> Read:
        block = open_block(received)
        tables = {NODES: marked(block.nodes), GRAPH: block.rows}
        return lambda name, _: tables[name]

    return Bundled(graph.nodes.bounds, lambda _: bundles, opened)


def _stored(files: FileGroups, received: Received, table: str, columns: list[str] | None) -> pa.Table:
    """A range of nodes that have no edge has no file of the graph."""
    return files.read(received, table, columns) if files.has(received, table) else NO_ROWS


def _codes(features: NodeFeatures | None, nodes: DataFrame) -> dict[str, DataFrame]:
    return {_CODES: features.codes.select("key", "code").join(nodes, "key").select("index", "code")} if features else {}


def _spaces(layout: ProfileLayout, column: str | None, part: Part, positions: np.ndarray) -> list[np.ndarray]:
    """The directions of a `column`, without its last dimension, which is popularity. Then any codes."""
    spaces = [np.zeros((len(positions), dim), np.float32) for dim in layout.dims]
    if column and len(positions):
        spaces[0] = part.vectors(column)[positions, :-1]
    if len(spaces) > 1 and len(codes := part.table(_CODES)):
        _, own, given = np.intersect1d(part.indexes[positions], codes["index"].to_numpy(), return_indices=True)
        spaces[1][own] = binary_matrix(codes["code"])[given]
    return spaces
