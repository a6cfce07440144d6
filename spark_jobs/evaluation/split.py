"""Dividing an edge table into edges to train on and edges to test with."""

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from psembed.spark_jobs.sources.edges import EdgeTable
from psembed.spark_jobs.vectors.run_vectors import node_hash

_DRAWS = 2**62


def ordered(src: Column, dst: Column, directed: bool) -> list[Column]:
    """`first` and `second`, which are the same for all rows that are one edge."""
    first, second = (src, dst) if directed else (F.least(src, dst), F.greatest(src, dst))
    return [first.alias("first"), second.alias("second")]


def mark_test_rows(table: EdgeTable, share: float, directed: bool, seed: int) -> DataFrame:
    """The rows, with `test`. A pair's rows stay together, and every node keeps an edge to train on.

    Each pair draws a number, and those below `share` are test edges, except for any node's highest.
    """
    src, dst = (node_hash(end, f"{end}_type" if table.typed else None) for end in ("src", "dst"))
    draw = F.pmod(F.xxhash64(F.lit(seed), *ordered(src, dst, directed)), _DRAWS)
    rows, low = table.rows.withColumn("draw", draw), F.col("draw") < int(share * _DRAWS)
    ends = rows.where((src != dst) & (F.col("weight") > 0)).select(F.explode(F.array(src, dst)), "draw")
    kept = ends.groupBy("col").agg(F.max("draw").alias("draw")).where(low).select("draw").distinct()
    marked = rows.join(kept.withColumn("kept", F.lit(True)), "draw", "left")
    columns = [column for column in table.rows.columns if table.weighted or column != "weight"]
    return marked.select(*columns, (low & (src != dst) & F.col("kept").isNull()).alias("test"))
