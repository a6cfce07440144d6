"""`infer` on a cluster, where the new nodes may be too many for one process. Each round is a join."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from psembed.pipeline.features import WIDTH
from psembed.pipeline.features.spark import as_id, describe, read_features
from psembed.pipeline.infer import MOST_EDGES, ROUNDS, NewNodes, feature_model, report_placed
from psembed.pipeline.ranges.session import Sink
from psembed.pipeline.ranges.workers import Census, Workers
from psembed.runs.reader import RunReader
from psembed.spark_jobs.engine.failures import task_errors
from psembed.spark_jobs.engine.internals import cache_frame
from psembed.spark_jobs.engine.parquet import read_parquet
from psembed.spark_jobs.engine.tasks import Batches, union_of
from psembed.spark_jobs.sources import SourceSettings
from psembed.spark_jobs.vectors import optional_matrix, vector_column
from psembed.spark_jobs.vectors.published import node_hash, with_key

log = logging.getLogger(__name__)

_TIES = "array<struct<weight: double, vectors: array<float>, inward: boolean>>"


def infer_on_spark(
    spark: SparkSession,
    workers: Workers,
    run: RunReader,
    census: Census,
    edges: DataFrame | None,
    features: Sequence[str],
    settings: SourceSettings,
    to: Sink,
) -> None:
    """`edges` are as `Workers.linked` has them."""
    known = read_parquet(spark, run.table_folder("embeddings"))
    known = with_key(known if run.typed else known.withColumn("type", F.lit(None).cast("string")))
    named = known.select(F.col("id").cast("string"), "type")
    with ExitStack() as cached, task_errors():
        nodes = named.limit(0) if edges is None else edges.select("id", "type").distinct()
        new_nodes = NewNodes.of(workers, run, census)
        arcs = None if edges is None else cache_frame(_arcs(edges, new_nodes.repeats), cached)
        codes = with_key(nodes).limit(0).select("key", F.lit(None).cast("binary").alias("code"))
        if features:
            encoders = {kind: model.encoder for kind, model in feature_model(run).items()}
            every_node = cache_frame(nodes.union(named).distinct(), cached)
            found = read_features(features, settings, every_node, cached, encoders=encoders, erased=run.erased)
            for figures in found.figures.values():
                log.info(describe(figures)[0])
            nodes = nodes.union(found.rows.select("id", "type")).distinct()
            codes = found.codes.select("key", "code")
        new = cache_frame(with_key(nodes).join(known, "key", "anti").join(codes, "key", "left"), cached)
        placeable = new.where(F.col("type").isin(*census.types)) if run.typed else new
        placed = place(new_nodes, placeable, arcs, known, cached)
        id_type = known.schema["id"].dataType
        count, fitting = placed.agg(F.count("*"), F.count(as_id(id_type))).collect()[0]
        report_placed(run, count, *new.join(placed, "key", "anti").agg(F.count("*"), F.min("id")).collect()[0])
        to.expect(count)
        placed = placed.withColumn("id", as_id(id_type)) if fitting == count else placed
        to.take(placed.select(*run.keys, *run.manifest.vectors))


def _arcs(edges: DataFrame, merge: str) -> DataFrame:
    """`key`, `other`, `weight`, and whether an edge leads `inward`: once for each end of each distinct edge."""
    weight = F.col("weight") if "weight" in edges.columns else F.lit(1.0)
    ends = node_hash(), node_hash("other_id", "other_type"), weight, F.col("mirror")
    both = edges.select(*ends).toDF("key", "other", "weight", "inward").where("key != other")
    merged = F.expr(f"least({merge}(weight), 1e300)").alias("weight")
    return both.groupBy("key", "other").agg(merged, F.max("inward").alias("inward"))


def place(new: NewNodes, nodes: DataFrame, arcs: DataFrame | None, known: DataFrame, cached: ExitStack) -> DataFrame:
    """`id`, `type`, `key` and the vector columns, for those `nodes` (with `key` and `code` too) that can be placed.

    `known` has the `key` and the vector columns of the run's nodes. The steps are those of `infer._place`.
    """
    columns = new.placer.columns
    schema = ", ".join(["id string, type string, key long", *(f"{name} array<float>" for name in columns)])
    parts: list[DataFrame] = []

    def add(rows: DataFrame) -> DataFrame:
        nonlocal nodes
        parts.append(cache_frame(rows.mapInArrow(partial(_place, new), schema), cached))
        nodes = nodes.join(parts[-1], "key", "anti")
        return parts[-1]

    def spread(placed: DataFrame) -> None:
        for _ in range(ROUNDS):
            if arcs is None or placed.isEmpty() or nodes.isEmpty():
                return
            placed = add(nodes.join(_ties(nodes, arcs, placed, columns), "key"))

    waiting = nodes
    spread(known)
    if parts and arcs is not None:
        first = union_of(parts)
        beside = arcs.join(first.select(F.col("key").alias("other")), "other", "semi")
        again = waiting.join(first, "key", "semi").join(beside, "key", "semi")
        ties = _ties(again, arcs, known.select("key", *columns).union(first.select("key", *columns)), columns)
        parts[:] = first.join(add(again.join(ties, "key")), "key", "anti").select(first.columns), parts[-1]
    spread(add(nodes.where("code is not null").withColumn("ties", F.lit(None).cast(_TIES))))
    return union_of(parts)


def _ties(nodes: DataFrame, arcs: DataFrame, known: DataFrame, columns: list[str]) -> DataFrame:
    """A hub's edges are cut before their vectors are fetched."""
    theirs = known.select(F.col("key").alias("other"), F.concat(*columns).alias("vectors"))
    heaviest = F.row_number().over(Window.partitionBy("key").orderBy(F.desc("weight"), "other"))
    usable = arcs.join(nodes, "key", "semi").join(theirs, "other", "semi")
    rows = usable.withColumn("place", heaviest).where(F.col("place") <= MOST_EDGES).join(theirs, "other")
    return rows.groupBy("key").agg(F.collect_list(F.struct("weight", "vectors", "inward")).alias("ties"))


def _place(new: NewNodes, batches: Batches) -> Batches:
    columns = new.placer.columns
    for batch in (batch for batch in batches if len(batch)):
        owners = pc.list_parent_indices(batch["ties"]).to_numpy()
        weights, vectors, inward = batch["ties"].flatten().flatten()
        theirs = vectors.flatten().to_numpy().reshape(-1, len(columns), new.placer.dim)
        edges = owners, np.arange(len(owners)), weights.to_numpy()
        codes = optional_matrix(batch["code"], WIDTH)
        rows = new.place(new.type_numbers(batch["type"]), *edges, codes, inward.to_numpy(False), theirs.__getitem__)
        placed = map(vector_column, rows.swapaxes(0, 1))
        yield pa.record_batch([batch["id"], batch["type"], batch["key"], *placed], ["id", "type", "key", *columns])
