"""Every node's best candidates. A task takes one shard of the candidates and one block of the queries."""

import math

from pyspark.sql import Column, DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from psembed.learning.search.shard import COLUMNS, Search
from psembed.spark_jobs.engine.tasks import Batches, slots
from psembed.spark_jobs.vectors.run_vectors import RunVectors, node_hash

SHARD_BYTES = 512 << 20
ROW_BYTES = 64  # beside a candidate's vector
# An index repays the time to build it only with so many candidates in its shard, and so many queries in its block.
INDEXED_CANDIDATES, INDEXED_QUERIES = 20_000, 10_000


def seen_pairs(edges: DataFrame, directed: bool) -> DataFrame:
    """`key` and `other` for each edge, both ways round, except for a directed edge within one type."""
    src, dst = node_hash("src", "src_type"), node_hash("dst", "dst_type")
    mutual = edges.where("not src_type <=> dst_type") if directed else edges
    return edges.select(src, dst).union(mutual.select(dst, src)).toDF("key", "other")


class Neighbours:
    """`seen` has the `key` of a query and the key of an `other` node that it may not get."""

    def __init__(self, vectors: RunVectors, of: str | None, among: str | None, seen: DataFrame | None) -> None:
        self._vectors, self._of, self._among, self._seen = vectors, of, among, seen
        self._shards = math.ceil(vectors.count(among) * (4 * vectors.dim + ROW_BYTES) / SHARD_BYTES)
        blocks = min(math.ceil(slots(vectors.spark) / self._shards), vectors.count(of) // INDEXED_QUERIES)
        self._blocks = max(1, blocks)
        self._recall_sum, self._measured = (vectors.spark.sparkContext.accumulator(0.0) for _ in range(2))

    @property
    def measured_recall(self) -> float | None:
        """Once the result is computed: the mean over the tasks that were approximate, if any were."""
        return self._recall_sum.value / self._measured.value if self._measured.value else None

    def top(self, top: int, recall: float) -> DataFrame:
        """`src`, `rank`, `dst` and `score`, with `src_type` and `dst_type` if the run has types."""
        vectors, tasks = self._vectors, self._shards * self._blocks
        recall_sum, measured = self._recall_sum, self._measured
        large = vectors.count(self._among) / self._shards >= INDEXED_CANDIDATES
        indexed = large and vectors.count(self._of) >= INDEXED_QUERIES
        search = Search(top, vectors.metric == "cosine", recall if indexed else 1)

        def count(found: float) -> None:
            recall_sum.add(found)
            measured.add(1)

        def task(batches: Batches) -> Batches:
            yield from search(batches, count)
            for _ in batches:  # those of an empty shard
                pass

        kind = vectors.table.schema["id"].dataType.simpleString()
        partitions = _one_partition_each(vectors.spark, tasks)
        found = (
            self._candidates()
            .unionByName(self._queries(), allowMissingColumns=True)
            .withColumn("task", partitions[F.col("shard") + self._shards * F.col("block")])
            .repartition(tasks, "task")
            .sortWithinPartitions("order")
            .select("id", "type", "key", "vector", "seen")
            .mapInArrow(task, f"src {kind}, src_type string, rank int, dst {kind}, dst_type string, score float")
        )
        if self._shards > 1:
            order = Window.partitionBy("src", "src_type").orderBy(F.desc("score"), "dst", "dst_type")
            found = found.withColumn("rank", F.row_number().over(order)).where(F.col("rank") <= top)
        return found.select([name for name in COLUMNS if vectors.typed or not name.endswith("_type")])

    def _keyed(self, node_type: str | None, column: str) -> DataFrame:
        nodes = self._vectors.present(node_type)
        return nodes.select("id", "type", node_hash().alias("key"), F.col(column).alias("vector"))

    def _candidates(self) -> DataFrame:
        return self._keyed(self._among, self._vectors.pair[1]).select(
            "*",
            F.lit(-1).cast("long").alias("order"),
            F.pmod("key", F.lit(self._shards)).alias("shard"),
            F.explode(F.sequence(F.lit(0), F.lit(self._blocks - 1))).alias("block"),
        )

    def _queries(self) -> DataFrame:
        """Their order is a hash, so that the first of them are a fair sample."""
        order, none = F.shiftrightunsigned(F.xxhash64("key"), 1), F.array().cast("array<long>")
        queries = self._keyed(self._of, self._vectors.pair[0]).select(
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


def _one_partition_each(spark: SparkSession, count: int) -> Column:
    """An array of numbers that `repartition(count, ...)`, which goes by `hash`, puts in different partitions."""
    if count == 1:
        return F.array(F.lit(0))
    numbers = spark.range(64 * count).groupBy(F.pmod(F.hash("id"), F.lit(count))).min("id").collect()
    return F.lit([row[1] for row in numbers]).cast("array<long>")
