"""The Spark jobs of `circles` and `key-nodes`, and the order of their stages.

Reach is estimated from three independent samples of reverse-reachable sets. The first finds the nodes that reach
furthest alone. The second, cut down to those candidates and to a fixed size, comes to the driver, which chooses among
them. The third measures the choice, which the second would flatter.
"""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from psembed.errors import require
from psembed.pipeline.algorithms.registry import ALGORITHMS
from psembed.pipeline.job import Context, Requirements, check_fit
from psembed.pipeline.published import GraphOnTier, RunGraph
from psembed.pipeline.ranges.session import Sink
from psembed.pipeline.social import CircleOptions, KeyNodeOptions
from psembed.pipeline.social.circles import NO_CIRCLE, CircleFinder
from psembed.pipeline.social.reach import BATCH_SETS, MOST_HOPS, ReverseSampler, Sets, among, first_covers, greedy_cover
from psembed.psserver.client.graph import GraphClient, neighbour_means
from psembed.psserver.client.slices import SlicesClient
from psembed.spark_jobs.engine.internals import cache_frame, collected, distributed
from psembed.spark_jobs.engine.tasks import Batches, TierLink, arrow_schema, partitions_for, run_tasks
from psembed.spark_jobs.sources.nodes import read_id_list
from psembed.spark_jobs.vectors.published import RunVectors

log = logging.getLogger(__name__)

_FIELDS = "ego int, circle int, node int, strength float"

T = TypeVar("T")

MAX_SEEDS = 10_000
LEAST_CANDIDATES = 20_000
CANDIDATES_PER_SEED = 20
MOST_ENTRIES = 20_000_000  # of the second sample


def circles_table(loaded: GraphOnTier, egos: DataFrame, tasks: int, least: int, seed: int) -> DataFrame:
    """By the nodes' indexes. `egos` has `index` and `degree`. A neighbour that is in no circle has a null."""
    link, graph, vectors = loaded

    def find(batches: Batches) -> Batches:
        with link.connect() as tier:
            finder = CircleFinder(GraphClient(tier, graph), SlicesClient(tier, vectors), least, seed)
            for batch in batches:
                for found in finder.find(*(column.to_numpy() for column in batch.columns)):
                    yield pa.RecordBatch.from_pydict(found._asdict()).cast(arrow_schema(_FIELDS))

    rows = egos.select("index", "degree").repartition(tasks, "index").mapInArrow(find, _FIELDS)
    return rows.withColumn("circle", F.nullif("circle", F.lit(NO_CIRCLE)))


def named_circles(rows: DataFrame, nodes: DataFrame, typed: bool) -> DataFrame:
    """A `circles_table` by the ids and types of `nodes`, in order, with each circle's strongest ties first."""
    for end in ("ego", "node"):
        rows = rows.join(nodes.select("index", "id", "type").toDF(end, f"{end}_id", f"{end}_type"), end)
    types = ["ego_type", "node_type"] if typed else []
    named = rows.selectExpr("ego_id as ego", "circle", "node_id as node", "strength", *types)
    return named.orderBy("ego", *types[:1], F.asc_nulls_last("circle"), F.desc("strength"), "node", *types[1:])


def bridge_scores(loaded: GraphOnTier, nodes: DataFrame) -> DataFrame:
    """`index` and `score`: 1 less the mean cosine of two neighbours that are drawn by their edges' weights.

    That mean is the squared length of the neighbours' mean vector, so the work follows the edges and not their pairs.
    """
    link, graph, vectors = loaded

    def score(batches: Batches) -> Batches:
        with link.connect() as tier:
            lists = GraphClient(tier, graph)
            slices = SlicesClient(tier, vectors)
            for batch in batches:
                means = neighbour_means(lists, slices, batch["index"].to_numpy(), v=0)
                yield batch.append_column("score", pa.array((1 - np.square(means).sum(axis=1)).clip(0)))

    return nodes.select("index").mapInArrow(score, "index int, score float")


class Reach(NamedTuple):
    seeds: np.ndarray  # in the order in which they were chosen
    gains: np.ndarray  # the nodes that each adds to the expected reach
    error: float  # the standard error of their sum


def sets_needed(nodes: int) -> int:
    """In a large graph, a node is in three sets for each node that it reaches."""
    return max(3 * nodes, min(500_000, 1000 * nodes))


@dataclass(frozen=True)
class ReachSearch:
    link: TierLink
    graph: str  # with its edges reversed
    nodes: int
    directed: bool
    tasks: int
    seed: int

    def choose(self, top: int, eligible: DataFrame) -> Reach:
        """`eligible` has the `index` of each node that may be chosen."""
        count = sets_needed(self.nodes)
        candidates, entries = self._candidates(count, max(LEAST_CANDIDATES, CANDIDATES_PER_SEED * top), eligible)
        fitting = min(count, math.ceil(count * MOST_ENTRIES / entries))
        parts = self._in_tasks(1, fitting, lambda batches: _joined([among(one, candidates) for one in batches]))
        seeds = candidates[greedy_cover(_joined(parts), len(candidates), top)]
        covers = self._in_tasks(2, count, lambda batches: np.sum([first_covers(one, seeds) for one in batches], 0))
        shares = np.sum(covers, axis=0) / count
        error = math.sqrt(max(0, shares.sum() * (1 - shares.sum())) / count)
        return Reach(seeds, self.nodes * shares, self.nodes * error)

    def _candidates(self, count: int, most: int, eligible: DataFrame) -> tuple[np.ndarray, int]:
        """The nodes that are in the most sets, and the sum of those numbers."""
        tasks = self._tasks_for(count)

        def counted(numbers: Batches) -> Batches:
            for task in (number for batch in numbers for number in batch[0].to_pylist()):
                for found in self._batches(0, count, task):
                    yield pa.RecordBatch.from_arrays(list(np.unique(found.nodes, return_counts=True)), ["node", "sets"])

        counts = SparkSession.active().range(0, tasks, 1, tasks).mapInArrow(counted, "node int, sets long")
        totals = counts.groupBy("node").agg(F.sum("sets").alias("sets"))
        totals = totals.join(eligible, F.col("node") == F.col("index"), "semi")
        best = collected(totals.orderBy(F.desc("sets"), "node").limit(most))
        return best["node"].to_numpy(), int(best["sets"].to_numpy().sum())

    def _in_tasks(self, sample: int, count: int, work: Callable[[Iterator[Sets]], T]) -> list[T]:
        return run_tasks(SparkSession.active(), self._tasks_for(count), lambda n: work(self._batches(sample, count, n)))

    def _tasks_for(self, count: int) -> int:
        return min(self.tasks, math.ceil(count / BATCH_SETS))

    def _batches(self, sample: int, count: int, task: int) -> Iterator[Sets]:
        """A batch depends on its number alone, so the result does not depend on the tasks."""
        with self.link.connect() as tier:
            sampler = ReverseSampler(GraphClient(tier, self.graph), self.directed)
            for first in range(task * BATCH_SETS, count, self._tasks_for(count) * BATCH_SETS):
                yield sampler.sample(min(BATCH_SETS, count - first), np.random.default_rng([self.seed, sample, first]))


def _joined(parts: list[Sets]) -> Sets:
    """With the sets numbered through, less those that have no entry."""
    sets = []
    first = 0
    for part in parts:
        distinct, numbers = np.unique(part.sets, return_inverse=True)
        sets.append((first + numbers).astype(np.int32))
        first += len(distinct)
    return Sets(np.concatenate(sets), np.concatenate([part.nodes for part in parts]))


def circles(context: Context, run: RunVectors, options: CircleOptions, to: Sink) -> None:
    least = options.min_size
    with ExitStack() as cached:
        with context.stage("ingest"):
            graph = RunGraph(run, options.edges, options.reading, cached)
            encoding = options.reading.get("encoding", "UTF-8")
            egos = _egos(graph, options.egos, encoding, cached) if options.egos else graph.nodes
            count, ties = egos.agg(F.count("*"), F.sum("degree")).collect()[0]
        to.expect(ties)
        needs = _fitting(context, graph)
        for attempt in context.attempts("circles"):
            with attempt as lease:
                loaded = graph.load(context, lease, needs)
                tasks = partitions_for(run.spark, ties)
                with context.stage("circles"):
                    rows = cache_frame(circles_table(loaded, egos, tasks, least, context.settings.seed), cached)
                    found, placed = rows.agg(F.count_distinct("ego", "circle"), F.count("circle")).collect()[0]
                    to.take(named_circles(rows, graph.nodes, run.typed))
    log.info(f"{count:,} egos have {found:,} circles, which hold {placed:,} of their {ties:,} ties")
    if not found:
        log.warning("there is no circle: no %d neighbours of an ego are linked by ties among themselves", least)


def key_nodes(context: Context, run: RunVectors, options: KeyNodeOptions, to: Sink) -> None:
    by_reach = options.by == "reach"
    if by_reach:
        require(options.top <= MAX_SEEDS, f"--top is {options.top:,}, and --by reach chooses up to {MAX_SEEDS:,} nodes")
    else:
        made = f"{run.name} was made by {run.manifest.algorithm}, whose vectors show no communities"
        require(ALGORITHMS[run.manifest.algorithm].predicts_edges, f"{made}; use a run of node2vec")
    with ExitStack() as cached:
        with context.stage("ingest"):
            graph = RunGraph(run, options.edges, options.reading, cached, backwards=by_reach)
        (_reach if by_reach else _bridges)(context, graph, options.top, to)


def _bridges(context: Context, graph: RunGraph, top: int, to: Sink) -> None:
    to.expect(top := min(top, graph.count))
    needs = _fitting(context, graph)
    for attempt in context.attempts("bridges"):
        with attempt as lease:
            loaded = graph.load(context, lease, needs)
            with context.stage("score"):
                scores = bridge_scores(loaded, graph.nodes).join(graph.nodes, "index")
                to.take(scores.orderBy(F.desc("score"), *graph.run.keys).limit(top).select(*graph.run.keys, "score"))


def _reach(context: Context, graph: RunGraph, top: int, to: Sink) -> None:
    size = graph.graph.nodes.count
    seed = context.settings.seed
    needs = _fitting(context, graph, vectors=False)
    for attempt in context.attempts("reach"):
        with attempt as lease:
            store = graph.push(context, lease, needs)
            search = ReachSearch(context.link, store, size, graph.graph.directed, context.workers(), seed)
            with context.stage("sample"):
                found = search.choose(top, graph.nodes)
    rows = pa.table({"index": found.seeds, "score": found.gains, "rank": range(len(found.seeds))})
    ranked = distributed(context.spark, rows).join(graph.nodes, "index").orderBy("rank")
    to.take(ranked.select(*graph.run.keys, "score"))
    log.info(
        f"expected reach of the {len(found.seeds):,} nodes: {found.gains.sum():,.1f} of {graph.count:,} nodes, "
        f"within {MOST_HOPS} hops, with a standard error of {found.error:,.1f}"
    )


def _fitting(context: Context, graph: RunGraph, vectors: bool = True) -> Requirements:
    capacity = context.capacity()
    replicas = context.settings.replicas
    needs = graph.requirements(capacity.servers, replicas, vectors)
    check_fit(needs, capacity, replicas, log.debug)
    return needs


def _egos(graph: RunGraph, path: str, encoding: str, cached: ExitStack) -> DataFrame:
    run = graph.run
    ids = read_id_list(run.spark, path, encoding, known=run.table)
    cached.callback(ids.unpersist)
    listed_type = F.col("type") if run.typed else F.lit(None).cast("string")
    ids = ids.select(F.col("id").alias("name"), listed_type.alias("kind")).distinct()
    same = (F.col("id").cast("string") == F.col("name")) & F.coalesce(F.col("type") == F.col("kind"), F.lit(True))
    egos = cache_frame(graph.nodes.join(ids, same, "semi"), cached)
    missing, example = ids.join(egos, same, "anti").agg(F.count("*"), F.min("name")).collect()[0]
    shown = repr(str(example)[:60])
    require(not egos.isEmpty(), f"{path} names no node of {run.name} that has an edge; one of its ids is {shown}")
    if missing:
        log.warning(
            "%s: %s ids, such as %s, have no edge in %s, and are left out", path, f"{missing:,}", shown, run.name
        )
    return egos
