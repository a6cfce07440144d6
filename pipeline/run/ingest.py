"""The first stage of a run, which reads and prepares the input; and `plan` and `walk`, which train nothing after it."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from psembed.errors import require
from psembed.pipeline.algorithms.base import Algorithm
from psembed.pipeline.algorithms.mf.spark import typed_rows
from psembed.pipeline.algorithms.node2vec import Node2Vec
from psembed.pipeline.algorithms.registry import ALGORITHMS
from psembed.pipeline.algorithms.sampled import OwnSequences
from psembed.pipeline.features.spark import NodeFeatures, describe, nodes_of, read_features
from psembed.pipeline.job import Capacity, Context, check_fit, laid_out
from psembed.pipeline.ranges.spark import write_result
from psembed.pipeline.refresh.previous_run import PreviousRun, require_same_features, require_same_typing
from psembed.pipeline.settings import Settings
from psembed.psserver.client import tier_status
from psembed.psserver.client.graph import GraphClient
from psembed.runs.erased import NOBODY, Erased
from psembed.runs.report import InputSummary
from psembed.runs.storage import Location
from psembed.runs.storage.objects import without_secrets
from psembed.spark_jobs.engine.executors import capacity_for, check_shared
from psembed.spark_jobs.engine.internals import cache_frame
from psembed.spark_jobs.engine.tasks import Batches, TierLink, as_frame, partitions_for, runs_locally, slots, union_of
from psembed.spark_jobs.graph.blocks import Nodes
from psembed.spark_jobs.graph.push import push_graph
from psembed.spark_jobs.sources.edges import read_edges
from psembed.spark_jobs.sources.nodes import read_node_names, read_walks
from psembed.spark_jobs.sources.reader import on_spark
from psembed.spark_jobs.training.walks import Walker

if TYPE_CHECKING:
    from psembed.pipeline.tune.spark import TuneRequest


log = logging.getLogger(__name__)


class Request(NamedTuple):
    """What the user asked for. `inputs` are empty where the settings name a table or a query."""

    command: Literal["run", "refresh", "train", "tune"]
    inputs: Sequence[str]
    tuning: "TuneRequest | None" = None
    erased: Erased = NOBODY  # from the output folder, once the run has begun there

    @property
    def refresh(self) -> bool:
        return self.command == "refresh"

    @property
    def stored_inputs(self) -> list[str]:
        return list(map(without_secrets, self.inputs))


class Ingested(NamedTuple):
    algorithm: Algorithm  # with its input prepared
    newest_edge: float | None
    features: NodeFeatures | None
    names: DataFrame | None  # `id` as text, `type` and `name`


def ingest(
    spark: SparkSession,
    request: Request,
    settings: Settings,
    until: ExitStack,
    previous: PreviousRun | None = None,
    say: Callable[[str], None] = log.info,
) -> Ingested:
    """All stays cached `until` that stack closes."""
    algorithm: Algorithm
    features = newest_edge = None
    if request.tuning:
        from psembed.pipeline.tune.spark import Tuning  # scikit-learn is slow to import

        tuning = Tuning(request.tuning, until)
        return Ingested(tuning, None, None, tuning.names)
    if request.command == "train":
        walks = as_frame(read_walks(on_spark(spark, cache=False), request.inputs, request.erased))
        algorithm = OwnSequences(walks, ", ".join(request.inputs), settings, until)
    else:
        kind: Any = ALGORITHMS[settings.algorithm]
        with ExitStack() as cached:
            table = read_edges(spark, request.inputs, settings, kind.reads_ratings, kind.fits_ranker, request.erased)
            cached.callback(table.release)
            for line in table.understood:
                say(line)
            if previous:
                require_same_typing(table, table.typed or kind.reads_ratings, previous)
            table = kind.select_edges(table, settings)
            if settings.features:
                nodes = cache_frame(nodes_of(typed_rows(table) if kind.reads_ratings else table.rows), cached)
                features = read_features(
                    settings.features, settings, nodes, until, settings.seed, edges=table, erased=request.erased
                )
                if previous:
                    require_same_features(features.figures, settings, previous)
            algorithm = kind(table, settings, until)
            newest_edge = table.now
    for line in [*algorithm.understood, *_describe(algorithm.summary)]:
        say(line)
    for figures in features.figures.values() if features else ():
        for line in describe(figures):
            say(line)
    return Ingested(algorithm, newest_edge, features, _names(spark, settings, features))


def _names(spark: SparkSession, settings: Settings, features: NodeFeatures | None) -> DataFrame | None:
    reader = on_spark(spark, cache=False)
    of_nodes = read_node_names(reader, settings.nodes, settings.encoding) if settings.nodes else None
    given = [as_frame(table) for table in (of_nodes, features.names if features else None) if table is not None]
    return union_of(given) if given else None


def _describe(summary: InputSummary) -> list[str]:
    rows = summary.rows
    parts = [f"{rows.used:,} used", *([f"{rows.merged:,} merged"] if rows.merged else [])]
    parts += [f"{count:,} dropped ({reason.replace('_', ' ')})" for reason, count in rows.dropped.items()]
    kinds = ", ".join(f"{count:,} {name}" for name, count in summary.node_types.items())
    nodes = f"nodes: {summary.nodes:,}" + (f" ({kinds})" if kinds else "")
    if summary.nodes_left_out:
        nodes += f"; {summary.nodes_left_out:,} more have no edge left and get no vector"
    lines = [f"rows: {rows.read:,} read: {', '.join(parts)}", nodes]
    if summary.directed is not None:
        manner = f"{'' if summary.directed else 'un'}directed, {'' if summary.weighted else 'un'}weighted"
        lines.append(f"edges: {summary.edges:,}, {manner}")
    if summary.hubs:
        names = (f"{hub.type or ''} {hub.id!r} ({hub.neighbours:,})".lstrip() for hub in summary.hubs)
        lines += [f"hubs (neighbours): {', '.join(names)}", f"sinks: {summary.sinks:,}"]
    return lines


def plan(spark: SparkSession, edges: Sequence[str], settings: Settings, say: Callable[[str], None]) -> None:
    """Say what was understood and what the job needs, and then refuse it if it does not fit."""
    if settings.ps:
        capacity = Capacity.of_tier(tier_status(settings.ps, settings.access()).map)
    else:
        capacity = Capacity(settings.servers, capacity_for(spark, settings.servers)).owned(runs_locally(spark))
    with ExitStack() as cached:
        algorithm = ingest(spark, Request("run", edges), settings, cached, say=say).algorithm
        requirements = partial(algorithm.requirements, workers=settings.workers or slots(spark))
        check_fit(laid_out(requirements, capacity, settings), capacity, settings.replicas, say)


def walk_table(nodes: Nodes, link: TierLink, store: str, walker: Walker, total: int) -> DataFrame:
    """A column `walk` of ids, and in a typed graph a column `types` beside it. It walks when it is computed.

    Only Spark knows the ids, so once the walks are made their tokens are joined with the nodes.
    """
    spark = nodes.table.sparkSession
    chunk = walker.chunk

    def tokens(batches: Batches) -> Batches:
        with link.connect() as tier:
            graph = GraphClient(tier, store)
            for first in (first for batch in batches for first in batch[0].to_pylist()):
                walks = walker.walk(graph, first, min(chunk, total - first))
                offsets = np.r_[0, np.cumsum(walks.lengths)].astype(np.int32)
                numbers = np.arange(first, first + len(walks.lengths))
                yield pa.RecordBatch.from_pydict(
                    {"number": numbers, "tokens": pa.ListArray.from_arrays(offsets, walks.tokens)}
                )

    tasks = partitions_for(spark, total * walker.length, 20_000_000)
    chunk = min(chunk, -(-total // tasks))
    made = spark.range(0, total, chunk, tasks).mapInArrow(tokens, "number long, tokens array<int>")
    steps = (
        made.select("number", F.posexplode("tokens").alias("step", "index"))
        .join(nodes.table.select("index", F.struct(*nodes.names).alias("key")), "index")
        .repartition(tasks, "number")
        .groupBy("number")
        .agg(F.sort_array(F.collect_list(F.struct("step", "key")))["key"].alias("keys"))
    )
    keys = F.col("keys")
    return steps.select(keys["id"].alias("walk"), *([keys["type"].alias("types")] if nodes.typed else []))


def write_walks(context: Context, edges: Sequence[str], out: Location) -> None:
    """Write the walks to a new folder. Spark marks it with `_SUCCESS` once it is complete."""
    require(not out.names(), f"{out} exists; name a new folder")
    out.make_folder()
    check_shared(context.spark, out)
    with suppress(OSError):
        out.remove()
    require(not out.exists(), f"{out} is a link or a mount point; name a new folder inside it")
    with ExitStack() as cached:
        with context.stage("ingest"):
            algorithm = ingest(context.spark, Request("run", edges), context.settings, cached).algorithm
        assert isinstance(algorithm, Node2Vec)
        for attempt in context.attempts("walk"):
            with attempt as lease:
                capacity = context.capacity()
                sampler = algorithm.sampler
                requirements = sampler.requirements(capacity.servers)
                check_fit(requirements, capacity, context.settings.replicas, log.info)
                store = lease.create_store("graph", requirements.stores["graph"])
                with context.stage("push"):
                    push_graph(algorithm.graph, context.link, store)
                require(not out.exists(), f"another process has made {out} meanwhile")
                with context.stage("walk"):
                    walks = walk_table(algorithm.nodes, context.link, store, sampler.walker, sampler.walks)
                    write_result(walks, out, csv_by_name=False)
