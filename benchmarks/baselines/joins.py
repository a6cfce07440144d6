"""node2vec by Spark joins, with psembed's rejection sampling.

Adjacency lists are partitioned once and never move. A walker joins its node's list to draw a candidate, and its
previous node's list only if an edge must be checked. Walkers carry no path: the steps are grouped at the end.
"""

from functools import reduce

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

PARTITIONS = 2
_ONLY_WALKERS_MOVE = {
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.autoBroadcastJoinThreshold": "-1",  # a graph that can be broadcast needs no cluster
    "spark.sql.shuffle.partitions": str(PARTITIONS),
}


def shuffled_bytes(spark: SparkSession) -> int:
    """The compressed bytes that local Spark has written to shuffles so far."""
    context = spark.sparkContext._jsc.sc()
    context.listenerBus().waitUntilEmpty()
    return context.statusStore().executorList(True).head().totalShuffleWrite()


def walk(
    spark: SparkSession, arcs: np.ndarray, count: int, length: int, p: float, q: float
) -> tuple[np.ndarray, dict[str, int]]:
    """`count` walks on an undirected graph, and the bytes shuffled to make their steps and to group them."""
    spark = spark.newSession()
    for name, value in _ONLY_WALKERS_MOVE.items():
        spark.conf.set(name, value)
    edges = spark.createDataFrame(pa.table(list(arcs.astype(np.int32).T), ["node", "other"]))
    lists = edges.groupBy("node").agg(F.collect_list("other").alias("list")).sortWithinPartitions("node").persist()
    nodes, began = lists.count(), shuffled_bytes(spark)
    start = "int(id) walk", "0 step", "int(null) previous", f"int(id % {nodes}) here", "int(null) candidate"
    rounds = [spark.range(0, count, 1, PARTITIONS).selectExpr(*start, "true moved")]
    while (walkers := rounds[-1].where(f"step < {length - 1}").drop("moved")).coalesce(1).take(1):
        rounds.append(_advance(walkers, lists, p, q, len(rounds)).localCheckpoint(eager=False))
    stepped = shuffled_bytes(spark)
    steps = reduce(DataFrame.union, rounds).where("moved").select("walk", "step", "here").repartition("walk")
    walks = steps.groupBy("walk").agg(F.sort_array(F.collect_list(F.struct("step", "here")))["here"]).toArrow()
    lists.unpersist()
    moved = {"stepping_bytes": stepped - began, "grouping_bytes": shuffled_bytes(spark) - stepped}
    return walks[1].combine_chunks().flatten().to_numpy().reshape(count, length), moved


def _advance(walkers: DataFrame, lists: DataFrame, p: float, q: float, seed: int) -> DataFrame:
    """One join, in which each walker draws a candidate, or checks the one that it has."""
    asked = walkers.join(lists, F.expr("node = if(candidate is null, here, previous)")).selectExpr(
        *walkers.columns,
        f"coalesce(candidate, list[int(rand({seed << 16}) * size(list))]) drawn",
        f"rand({(seed << 16) + 256}) * {max(1, 1 / p, 1 / q)} height",
        f"candidate is not null and array_contains(list, candidate) = {q > 1} confirmed",
    )
    sure = f"previous is null or height < if(drawn = previous, {1 / p}, {min(1, 1 / q)})"
    unsure = f"candidate is null and not moved and drawn != previous and height < {max(1, 1 / q)}"
    return asked.selectExpr("*", f"if(candidate is null, {sure}, confirmed) moved").selectExpr(
        "walk",
        "step + int(moved) step",
        "if(moved, here, previous) previous",
        "if(moved, drawn, here) here",
        f"if({unsure}, drawn, null) candidate",
        "moved",
    )
