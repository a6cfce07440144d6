"""Every node's best candidates. A task takes one shard of the candidates and one block of the queries."""

import math
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, Observation, Window
from pyspark.sql import functions as F

from psembed.learning.search.shard import Search
from psembed.spark_jobs.engine.tasks import Batches, one_partition_each, slots
from psembed.spark_jobs.vectors.run_vectors import node_hash

SHARD_BYTES = 512 << 20
ROW_BYTES = 64  # beside a candidate's vector
# An index repays the time to build it only with so many candidates in its shard, and so many queries in its block.
INDEXED_CANDIDATES, INDEXED_QUERIES = 50_000, 10_000


def seen_pairs(edges: DataFrame, directed: bool) -> DataFrame:
    """`key` and `other` for each edge, both ways round, except for a directed edge within one type."""
    src, dst = node_hash("src", "src_type"), node_hash("dst", "dst_type")
    mutual = edges.where("not src_type <=> dst_type") if directed else edges
    return edges.select(src, dst).union(mutual.select(dst, src)).toDF("key", "other")


class Side(NamedTuple):
    """The queries of a search, or its candidates."""

    rows: DataFrame  # `id`, `type` (null if untyped), `key` (the node's hash) and `vector`
    size: int  # the number of rows, or a bound on it

    @classmethod
    def of(cls, nodes: DataFrame, column: str, size: int) -> Self:
        return cls(nodes.select("id", "type", node_hash().alias("key"), F.col(column).alias("vector")), size)


class Neighbours:
    """`seen` has the `key` of a query and the key of an `other` node that it may not get."""

    def __init__(self, queries: Side, candidates: Side, seen: DataFrame | None, dim: int, cosine: bool) -> None:
        self._queries, self._candidates, self._seen, self._cosine = queries, candidates, seen, cosine
        self._spark = queries.rows.sparkSession
        self._shards = math.ceil(candidates.size * (4 * dim + ROW_BYTES) / SHARD_BYTES)
        self._blocks = max(1, min(math.ceil(slots(self._spark) / self._shards), queries.size // INDEXED_QUERIES))
        self._measured: Observation | None = None

    @property
    def measured_recall(self) -> float | None:
        """Once the result is computed: the share of the exact top that approximate tasks found, if there were any."""
        return self._measured.get.get("recall") if self._measured else None

    def top(self, top: int, recall: float, measure: bool = False) -> DataFrame:
        """`src`, `src_type`, `rank`, `dst`, `dst_type` and `score`. To `measure`, an action must compute it all."""
        tasks = self._shards * self._blocks
        indexed = self._candidates.size / self._shards >= INDEXED_CANDIDATES and self._queries.size >= INDEXED_QUERIES
        search = Search(top, self._cosine, recall if indexed else 1)

        def task(batches: Batches) -> Batches:
            measured: list[float] = []
            for rows in search(batches, measured.append):
                recalls = np.full(len(rows), np.nan)  # the task's own goes with one of its rows
                if measured and len(rows):
                    recalls[0] = measured.pop()
                yield rows.append_column("recall", pa.array(recalls, from_pandas=True))
            for _ in batches:  # those of an empty shard
                pass

        kind = self._candidates.rows.schema["id"].dataType.simpleString()
        partitions = one_partition_each(tasks)
        found = (
            self._dealt_candidates()
            .unionByName(self._dealt_queries(), allowMissingColumns=True)
            .withColumn("task", partitions[F.col("shard") + self._shards * F.col("block")])
            .repartition(tasks, "task")
            .sortWithinPartitions("order")
            .select("id", "type", "key", "vector", "seen")
            .mapInArrow(
                task, f"src {kind}, src_type string, rank int, dst {kind}, dst_type string, score float, recall double"
            )
        )
        if measure and indexed and recall < 1:
            self._measured = Observation()
            found = found.observe(self._measured, F.avg("recall").alias("recall"))
        found = found.drop("recall")
        if self._shards > 1:
            order = Window.partitionBy("src", "src_type").orderBy(F.desc("score"), "dst", "dst_type")
            found = found.withColumn("rank", F.row_number().over(order)).where(F.col("rank") <= top)
        return found

    def _dealt_candidates(self) -> DataFrame:
        return self._candidates.rows.select(
            "*",
            F.lit(-1).cast("long").alias("order"),
            F.pmod("key", F.lit(self._shards)).alias("shard"),
            F.explode(F.sequence(F.lit(0), F.lit(self._blocks - 1))).alias("block"),
        )

    def _dealt_queries(self) -> DataFrame:
        """Their order is a hash, so that the first of them are a fair sample."""
        order, none = F.shiftrightunsigned(F.xxhash64("key"), 1), F.array().cast("array<long>")
        queries = self._queries.rows.select(
            "*",
            order.alias("order"),
            F.explode(F.sequence(F.lit(0), F.lit(self._shards - 1).cast("long"))).alias("shard"),
            F.pmod(order, F.lit(self._blocks)).alias("block"),
        )
        if self._seen is None:
            return queries.withColumn("seen", none)
        seen = self._seen.withColumn("shard", F.pmod("other", F.lit(self._shards))).repartition("key", "shard")
        lists = seen.groupBy("key", "shard").agg(F.collect_set("other").alias("seen"))
        return queries.join(lists, ["key", "shard"], "left").withColumn("seen", F.coalesce("seen", none))
