"""A user's list of ids matched to a run's nodes, and what is recommended to those that the run does not know."""

from contextlib import ExitStack

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from psembed.errors import InputError
from psembed.spark_jobs.engine.caching import kept
from psembed.spark_jobs.engine.versions import (
    try_cast,
)
from psembed.spark_jobs.evaluation.baselines import Baselines
from psembed.spark_jobs.search.neighbours import Side
from psembed.spark_jobs.vectors.run_vectors import node_hash


class ListedNodes:
    """`ids` are as `read_id_list` gives them. One without a type matches each node of the side that has that id."""

    def __init__(self, ids: DataFrame, side: Side, node_type: str | None, typed: bool, cached: ExitStack) -> None:
        listed_type = F.coalesce("type", F.lit(node_type)) if typed else F.lit(None)
        ids = ids.select(F.col("id").alias("name"), listed_type.cast("string").alias("kind")).distinct()
        same = (F.col("id").cast("string") == F.col("name")) & F.coalesce(F.col("type") == F.col("kind"), F.lit(True))
        rows, self._side = kept(side.rows.join(ids, same, "semi"), cached), side.rows
        self.known, self._unknown = Side(rows, rows.count()), kept(ids.join(rows, same, "anti"), cached)
        self.missing, example = self._unknown.agg(F.count("*"), F.min("name")).collect()[0]
        self.example = repr(str(example)[:60])

    def strangers(self, name: str) -> DataFrame:
        """The `src`, `src_type` and `key` of the ids that match no node. They get the side's type if it has but one."""
        kind, types = self._side.schema["id"].dataType, self._side.select("type").distinct().take(2)
        only = F.lit(types[0][0] if len(types) == 1 else None)
        rows = self._unknown.withColumns({"src": try_cast(F.col("name"), kind), "src_type": F.coalesce("kind", only)})
        for odd in rows.where(~F.col("src").cast("string").eqNullSafe(F.col("name"))).take(1):
            raise InputError(f"{name}: {odd.name[:60]!r} cannot be an id of this run, whose ids are integers")
        return rows.select("src", "src_type", node_hash("src", "src_type").alias("key")).distinct()


def most_popular(
    sources: DataFrame, edges: DataFrame, directed: bool, candidates: Side, seen: DataFrame | None, top: int
) -> DataFrame:
    """For `strangers`, the candidates with the most edges: with times, the most of the latest. No row has a score."""
    timed = "time" in edges.columns and not edges.where("time is not null").isEmpty()
    src, dst, time = node_hash("src", "src_type"), node_hash("dst", "dst_type"), F.col("time") if timed else F.lit(0)
    mutual = edges.where("not src_type <=> dst_type") if directed else edges
    arcs = edges.select(src, dst, time).union(mutual.select(dst, src, time)).toDF("key", "other", "time")
    named = candidates.rows.select(
        F.col("key").alias("other"), F.col("id").alias("dst"), F.col("type").alias("dst_type")
    )
    arcs = arcs.join(named, "other", "semi").groupBy("key", "other").agg(F.max("time").alias("time"))
    seen = arcs.limit(0) if seen is None else seen.join(sources, "key", "semi")
    baselines = Baselines(arcs, sources, seen.select("key", "other"), top, lambda frame: frame)
    picks = baselines.popularity(recent=timed and not arcs.isEmpty())
    return picks.join(sources, "key").join(named, "other").drop("key", "other").orderBy("src", "src_type", "rank")
