"""Recommenders that train nothing, to set beside a run's own."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from psembed.learning.metrics.sparse_product import top_product
from psembed.spark_jobs.engine.tasks import Batches

MAX_POPULAR = 100_000  # the length of the list from which the most popular are taken
RECENT_SHARE = 0.1  # recent popularity counts this share of the edges, the latest
ITEM_NEIGHBOURS = 100
ASYMMETRY = 0.75  # the plain cosine is 0.5, and found a fifth less on validation edges of Gowalla and MovieTweetings
MAX_DEGREE = 1000  # paths follow a random sample of about so many of a hub's edges
TASK_ENTRIES = 20_000_000  # of the second matrix of a product, that one task holds


@dataclass(frozen=True)
class Baselines:
    """Each gives `key`, `rank` and `other`, and offers no source itself or a node that it has an edge to."""

    edges: DataFrame  # each training edge once: the hashes `key` and `other`, and any `time`
    sources: DataFrame  # `key`
    seen: DataFrame  # the edges of those sources
    top: int
    cache: Callable[[DataFrame], DataFrame]  # persists a frame for as long as the results are needed

    def popularity(self, recent: bool) -> DataFrame:
        """The nodes with the most edges, or with the most of the latest edges."""
        latest = F.lit(False)
        if recent:
            latest = F.col("time") >= self.edges.approxQuantile("time", [1 - RECENT_SHARE], 1e-4)[0]
        counts = self.edges.groupBy("other").agg(F.count_if(latest).alias("latest"), F.count("*").alias("edges"))
        order = [F.desc("latest"), F.desc("edges"), F.col("other")]
        listed = (
            counts.orderBy(order).limit(MAX_POPULAR).withColumn("place", F.row_number().over(Window.orderBy(order)))
        )
        degrees = self.sources.select("key").join(self.seen.groupBy("key").count(), "key", "left")
        enough = F.least(F.coalesce("count", F.lit(0)) + self.top + 1, F.lit(MAX_POPULAR))
        offered = degrees.select("key", F.explode(F.sequence(F.lit(1), enough)).alias("place")).join(listed, "place")
        allowed = offered.where("key != other").join(self.seen, ["key", "other"], "left_anti")
        rank = F.row_number().over(Window.partitionBy("key").orderBy("place"))
        return allowed.select("key", rank.alias("rank"), "other").where(F.col("rank") <= self.top)

    def adamic_adar(self) -> DataFrame:
        """A candidate scores 1 / log(degree) for each node between the source and it."""
        onward = _with_degree(self.edges, "key").where(_sampled("key"))
        return self._ranked(_matrix(onward, "key", "other", 1 / F.log(F.greatest("key_degree", F.lit(2)))))

    def item_knn(self) -> DataFrame:
        """An item scores the sum of its similarities to those of the source's items that have it among their nearest.

        That of j to i is an asymmetric cosine: shared users / (degree(i) ** ASYMMETRY * degree(j) ** (1 - ASYMMETRY)).
        """
        edges, degree = self.cache(_with_degree(_with_degree(self.edges, "key"), "other")), F.col("other_degree")
        needed = edges.join(self.seen.select("other"), "other", "left_semi").where(_sampled("other"))
        for_unsampled = F.greatest(F.lit(1), degree / MAX_DEGREE)
        users = _matrix(needed, "other", "key", for_unsampled / degree**ASYMMETRY)
        items = _matrix(edges.where(_sampled("key")), "key", "other", degree ** (ASYMMETRY - 1))
        return self._ranked(self._product(users, items, ITEM_NEIGHBOURS))

    def _ranked(self, onward: DataFrame) -> DataFrame:
        """By the sum of the rows of `onward` that a source's edges lead to. An unsampled edge counts as 0."""
        own = _matrix(_with_degree(self.seen, "key"), "key", "other", _sampled("key"))
        best = self._product(own, onward, self.top).select("key", F.posexplode("others"))
        return best.select("key", (F.col("pos") + 1).alias("rank"), F.col("col").alias("other"))

    def _product(self, left: DataFrame, right: DataFrame, keep: int) -> DataFrame:
        """A task takes a block of the rows of `left`, and the rows of `right` that their entries lead to."""
        left, right, blocks = self.cache(left), self.cache(right), 1
        steps = left.select("key", F.inline(F.arrays_zip("others", "values"))).where("values != 0")
        steps = steps.select(F.col("key").alias("row"), F.col("others").alias("key"))
        if _entries(right) > TASK_ENTRIES:
            blocks = max(1, math.ceil(_entries(steps.join(right, "key")) / TASK_ENTRIES))
        needed = right.join(steps.select("key", F.pmod("row", F.lit(blocks)).alias("block")).distinct(), "key")

        def task(batches: Batches) -> Batches:
            if held := list(batches):
                rows, is_left = pa.Table.from_batches(held), pc.field("is_left")
                for here in (pc.field("block") == block for block in rows["block"].unique()):
                    yield from top_product(rows.filter(here & is_left), rows.filter(here & ~is_left), keep)

        dealt = left.withColumns({"block": F.pmod("key", F.lit(blocks)), "is_left": F.lit(True)})
        both = dealt.unionByName(needed.withColumn("is_left", F.lit(False))).repartition(blocks, "block")
        return both.mapInArrow(task, "key long, others array<long>, values array<float>")


def _with_degree(edges: DataFrame, end: str) -> DataFrame:
    return edges.join(edges.groupBy(end).agg(F.count("*").alias(f"{end}_degree")), end)


def _sampled(end: str) -> Column:
    """True for all the edges at a node, or for about MAX_DEGREE of them if it has more."""
    return F.pmod(F.xxhash64("key", "other", F.lit(end)), F.col(f"{end}_degree")) < MAX_DEGREE


def _matrix(entries: DataFrame, row: str, column: str, value: Column) -> DataFrame:
    """In the form that `top_product` takes."""
    cell = F.struct(F.col(column).alias("other"), value.cast("float").alias("value"))
    rows = entries.groupBy(row).agg(F.collect_list(cell).alias("cells"))
    return rows.select(row, "cells.other", "cells.value").toDF("key", "others", "values")


def _entries(matrix: DataFrame) -> int:
    return matrix.select(F.sum(F.size("others"))).collect()[0][0] or 0
