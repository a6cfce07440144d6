"""A graph as the ranker reads it: each node's counts, and its bounded lists of neighbours."""

from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from psembed.learning.ranker.candidates import LIST_LENGTH
from psembed.learning.ranker.features import COUNTS, HALF_LIVES, NOW_QUANTILE, POPULARITIES
from psembed.learning.ranker.lists import Lists, starts_of
from psembed.runs.ranker import Shape
from psembed.spark_jobs.engine.caching import kept
from psembed.spark_jobs.engine.tasks import partitions_for
from psembed.spark_jobs.vectors.run_vectors import node_hash


def arcs_of(edges: DataFrame, shape: Shape) -> DataFrame:
    """`key`, `other`, `weight` and `time` for each way in which a stored edge leads."""
    arcs = edges.select(node_hash("src", "src_type"), node_hash("dst", "dst_type"), "weight", "time")
    arcs = arcs.toDF("key", "other", "weight", "time")
    if shape != "undirected":
        return arcs
    both = arcs.union(arcs.select("other", "key", "weight", "time"))
    return both.groupBy("key", "other").agg(F.max("weight").alias("weight"), F.min("time").alias("time"))


class Sizes(NamedTuple):
    offered: int
    with_inward: int  # nodes that have such edges
    with_outward: int
    inward_listed: float  # entries in all the inward lists


class Neighbourhoods:
    """`counts` has each node's `key`, COUNTS and `offered`. `lists` is as `learning.ranker.candidates` describes.

    Only the `candidates`, a frame of keys, are offered. The tables are cached until `cached` closes.
    """

    def __init__(self, edges: DataFrame, shape: Shape, candidates: DataFrame, cached: ExitStack) -> None:
        self.shape, self.cached, self.arcs = shape, cached, kept(arcs_of(edges, shape), cached)
        times = F.percentile_approx("time", [0.5, NOW_QUANTILE])
        self.size, usual, quantiles = self.arcs.agg(F.count("*"), F.avg(F.log("weight")), times).collect()[0]
        middle, now = quantiles or (0, 0)
        self.timed = now > middle
        age = F.greatest(F.lit(0), (now - F.col("time")) / (now - middle)) if self.timed else F.lit(0)
        strength = F.log1p(F.exp(F.least(F.log("weight") - (usual or 0), F.lit(20))))
        outward = self.arcs.select(
            "key", "other", age.cast("float").alias("age"), strength.cast("float").alias("strength")
        )
        ends = outward.withColumn("out", F.lit(True))
        if shape != "undirected":
            ends = ends.union(outward.select("other", "key", "age", "strength", F.lit(False)))
        self._inward = F.lit(True) if shape == "undirected" else ~F.col("out")
        self.counts = kept(self._count(ends, candidates), cached)
        sizes = [F.count_if(F.expr(test)) for test in ("offered", "in_degree > 0", "out_degree > 0")]
        self.sizes = Sizes(*self.counts.agg(*sizes, F.sum(F.least("in_degree", F.lit(LIST_LENGTH)))).collect()[0])
        self.lists = kept(self._list(ends), cached)
        self.lists.count()  # once, before the several branches of a plan that read it

    def popular(self, top: int) -> Lists:
        """The keys of the offered nodes that lead, best first, in each of the POPULARITIES that this graph has."""
        offered, lists = self.counts.where("offered"), []
        for measure in POPULARITIES if self.timed else POPULARITIES[:1]:
            lists.append(np.array([row.key for row in offered.orderBy(F.desc(measure), "key").take(top)], np.int64))
        return Lists(starts_of(np.array([len(each) for each in lists])), np.concatenate(lists))

    def _count(self, ends: DataFrame, candidates: DataFrame) -> DataFrame:
        def inward(value: Column) -> Column:
            return F.when(self._inward, value).otherwise(0)

        decayed = (F.sum(inward(F.pow(0.5, F.col("age") / life) * int(self.timed))) for life in HALF_LIVES)
        counts = [F.count_if(self._inward), F.count_if("out"), F.max(inward(F.col("age"))), *decayed]
        table = ends.groupBy("key").agg(
            *(count.cast("float").alias(name) for name, count in zip(COUNTS, counts, strict=True))
        )
        listed = candidates.select("key", F.lit(True).alias("offered"))
        offered = F.col("offered").isNotNull() & ((F.col("in_degree") > 0) | F.lit(self.shape != "two-sided"))
        return table.join(listed, "key", "left").withColumn("offered", offered)

    def _list(self, ends: DataFrame) -> DataFrame:
        """A hub's edges are sorted and cut as they stream past, so no task holds them all."""
        latest = Window.partitionBy("key", "out").orderBy("age", F.xxhash64("key", "other"))
        degrees = self.counts.select(
            F.col("key").alias("other"), F.when(F.col("offered"), F.col("in_degree")).otherwise(0).alias("degree")
        )
        place, other = F.col("place"), F.col("other").alias("key")
        lists = (
            ends.join(degrees, "other")
            .repartition(partitions_for(ends.sparkSession, 2 * self.size), "key")
            .withColumn("place", F.row_number().over(latest))
            .where(place <= LIST_LENGTH)
            .groupBy("key")
            .agg(
                F.sort_array(
                    F.collect_list(F.when(F.col("out"), F.struct(place, other, "degree", "age", "strength")))
                ).alias("outward"),
                F.sort_array(F.collect_list(F.when(self._inward, F.struct(place, other))))["key"].alias("inward"),
            )
        )
        return lists.join(self.counts.select("key", "in_degree", "out_degree"), "key")
