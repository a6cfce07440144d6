"""A published run's input and graph, for the commands that go on from it: read as the run did, and put on the tier."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from psembed.errors import InputError, require
from psembed.pipeline.algorithms.mf.spark import DEFAULT_TYPES
from psembed.pipeline.algorithms.registry import ALGORITHMS
from psembed.pipeline.algorithms.sampled import graph_requirements
from psembed.pipeline.job import Context, Requirements
from psembed.pipeline.ranges.session import input_settings, training_edges
from psembed.psserver.arrays import unit_rows
from psembed.psserver.client import Job
from psembed.psserver.client.slices import U
from psembed.psserver.specs import slices_spec
from psembed.runs.graph import GRAPH
from psembed.spark_jobs.engine.internals import cache_frame
from psembed.spark_jobs.engine.tasks import AnyTable, TierLink
from psembed.spark_jobs.graph.blocks import Graph
from psembed.spark_jobs.graph.build import build_graph, weighting_for
from psembed.spark_jobs.graph.push import push_graph
from psembed.spark_jobs.graph.stored import indexed_vectors, open_graph
from psembed.spark_jobs.sources import SourceSettings
from psembed.spark_jobs.sources.edges import EdgeTable, read_edges
from psembed.spark_jobs.training.export import load_rows
from psembed.spark_jobs.vectors import float_matrix
from psembed.spark_jobs.vectors.published import RunVectors, node_hash

log = logging.getLogger(__name__)


def read_training_edges(run: RunVectors, paths: Sequence[str], settings: SourceSettings, advice: str) -> EdgeTable:
    """The run has settled whether their ends differ."""
    return training_edges(partial(read_edges, run.spark, ends_differ=True), run, paths, settings, advice)


def with_node_types(run: RunVectors, edges: EdgeTable) -> DataFrame:
    """The rows with `src_type` and `dst_type` as the run has them, so null if its nodes have no types."""
    if run.typed and edges.typed:
        return edges.rows
    advice = "pass --src-type and --dst-type, or --nodes"
    ratings = ALGORITHMS[run.manifest.algorithm].reads_ratings
    require(not run.typed or ratings, f"{run.name} has node types, and {edges.name} has none; {advice}")
    types = DEFAULT_TYPES if run.typed else dict.fromkeys(DEFAULT_TYPES)
    return edges.rows.withColumns({f"{end}_type": F.lit(kind).cast("string") for end, kind in types.items()})


class GraphOnTier(NamedTuple):
    link: TierLink
    graph: str
    vectors: str  # U has them, with length 1


def load_vectors(rows: AnyTable, link: TierLink, store: str) -> None:
    """`rows` has `index` and `vector`."""

    def make(batch: pa.RecordBatch, dim: int) -> dict[int, np.ndarray]:
        vectors = float_matrix(batch["vector"])
        require(np.isfinite(vectors).all(), "the run has vectors that are not finite")
        return {U: unit_rows(vectors)}

    load_rows(rows.select("index", "vector"), link, store, make)


class RunGraph:
    """The run's stored graph, unless `paths` or the settings `given` name other edges, or it is too old to have one.

    Edges go both ways. With `backwards`, those of a directed run go from their destinations to their sources instead.
    `nodes` has those with an edge: `index`, `degree`, `id`, and `type`, which is null if the run has none. `vectors`
    has the run's, by range, with their `index`. All is cached `until` that stack closes.
    """

    def __init__(
        self, run: RunVectors, paths: Sequence[str], given: dict[str, Any], until: ExitStack, backwards: bool = False
    ) -> None:
        self.run = run
        self.stored = run.manifest.holds(GRAPH) and not paths and given.keys() <= {"encoding"}
        directed = backwards and bool(run.manifest.config.get("directed", run.directed))
        self.vectors: AnyTable
        if self.stored:
            self.graph = _stored(run, directed)
            self.vectors = indexed_vectors(run.spark, run)
        else:
            self.graph = _built(run, paths, given, directed, until)
            indexes = self.graph.nodes.table.select("key", "index", "route")
            self.vectors = self.graph.nodes.in_ranges(run.table.withColumn("key", node_hash()).join(indexes, "key"))
        kind = F.col("type") if run.typed else F.lit(None).cast("string").alias("type")
        self.nodes = cache_frame(
            self.graph.nodes.table.where("degree > 0").select("id", kind, "index", "degree"), until
        )
        self.count = self.nodes.count()

    def requirements(self, servers: int, replicas: int, vectors: bool = True) -> Requirements:
        indexes = self.graph.nodes.count
        own = Requirements(
            {"vectors": slices_spec(indexes, self.run.dim, servers, replicas)}, {"load": indexes * self.run.dim * 4}
        )
        return graph_requirements(self.graph, servers, replicas) | (own if vectors else Requirements({}, {}))

    def push(self, context: Context, lease: Job, needs: Requirements) -> str:
        """The graph alone."""
        store = lease.create_store("graph", needs.stores["graph"])
        with context.stage("push"):
            push_graph(self.graph, context.link, store)
        return store

    def load(self, context: Context, lease: Job, needs: Requirements) -> GraphOnTier:
        graph = self.push(context, lease, needs)
        vectors = lease.create_store("vectors", needs.stores["vectors"])
        with context.stage("load"):
            load_vectors(self.vectors, context.link, vectors)
        return GraphOnTier(context.link, graph, vectors)


def _stored(run: RunVectors, directed: bool) -> Graph:
    """Its weights are as the user's settings make them, without what the algorithm added for its own training."""
    config = run.manifest.config
    assert run.manifest.graph
    trained = run.manifest.graph.weighting
    own = {"power": 1, "heaviest": None, "repeats": config.get("repeats", "sum")} | (
        {} if config.get("half_life") else {"half_life": None}
    )
    graph = open_graph(run.spark, run, trained.model_copy(update=own), directed, backwards=directed)
    require(graph.edges, f"{run.name} has no edge left; name some with --edges")
    return graph


def _built(run: RunVectors, paths: Sequence[str], given: dict[str, Any], directed: bool, until: ExitStack) -> Graph:
    """Only of the run's own nodes, so that none which was erased comes back."""
    settings = input_settings(run, given)
    table = read_training_edges(run, paths, settings, "name its edges with --edges")
    try:
        rows = with_node_types(run, table)
        nodes = run.table.select(node_hash().alias("node"))
        for end in ("src", "dst"):
            rows = rows.join(nodes, node_hash(end, f"{end}_type") == F.col("node"), "left_semi")
        if not (count := rows.count()):
            src, dst = (str(node)[:60] for node in table.rows.select("src", "dst").take(1)[0])
            raise InputError(
                f"none of the {table.rows_kept:,} rows of {table.name} joins two nodes of {run.name} (one has {src!r} "
                f"and {dst!r}); check its columns and types, and that its ids are spelt as in the run"
            )
        if unknown := table.rows_kept - count:
            log.info("%s: %s rows have a node that %s lacks, and are left out", table.name, f"{unknown:,}", run.name)
        ends = ("dst", "src") if directed else ("src", "dst")
        id_type = run.table.schema["id"].dataType
        columns = {own: F.col(end).cast(id_type) for own, end in zip(("src", "dst"), ends, strict=True)}
        columns |= {f"{own}_type": F.col(f"{end}_type") for own, end in zip(("src", "dst"), ends, strict=True)}
        rows = rows.withColumns(columns).drop(*([] if run.typed else ["src_type", "dst_type"]))
        dropped = table.dropped | {"unknown_node": unknown}
        known = replace(table, rows=rows, typed=run.typed, rows_kept=count, dropped=dropped)
        return build_graph(
            known, weighting_for(known, settings, run.manifest.config.get("repeats", "sum")), directed, until
        )
    finally:
        table.release()
