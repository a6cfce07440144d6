"""The edges that a ranker is fitted and tested on, and that the vectors never train on."""

import sys
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from psembed.spark_jobs.engine.caching import kept
from psembed.spark_jobs.engine.versions import (
    collected,
    distributed,
)
from psembed.spark_jobs.graph.build import MERGES
from psembed.spark_jobs.sources.edges import EdgeTable
from psembed.spark_jobs.vectors.run_vectors import node_hash

SHARE, MOST_EDGES = 0.05, 16_000
FEWEST_EDGES = 200  # below which a recall is mostly noise, and nothing is held out


@dataclass(frozen=True)
class Split:
    """`edges` has each distinct edge: `src`, `dst`, their `_type`s, `weight`, its first `time`, and `held_out`."""

    edges: DataFrame
    held: int  # pairs of nodes
    cut: float | None  # the time from which edges were drawn


def hold_out(
    table: EdgeTable, directed: bool, repeats: str, trained: DataFrame | None, cached: ExitStack
) -> tuple[EdgeTable, Split]:
    """The table without its latest edges, or without times those of the lowest hashes.

    No node loses its last edge. Nor is an edge held out that the starting vectors of a refresh were `trained` on.
    """
    pair, ends = _pair(directed), [node_hash("src", "src_type"), node_hash("dst", "dst_type")]
    absent = {"src_type": "string", "dst_type": "string", "time": "double"}
    rows = table.rows.withColumns(
        {name: F.lit(None).cast(kind) for name, kind in absent.items() if name not in table.rows.columns}
    )
    real = (ends[0] != ends[1]) & (F.col("weight") > 0)
    weight = F.least(MERGES[repeats]("weight"), F.lit(sys.float_info.max)).alias("weight")
    edges = (
        rows.where(real)
        .groupBy("src", "src_type", "dst", "dst_type")
        .agg(weight, F.min("time").alias("time"), F.count("*").alias("rows"))
    )
    edges = kept(edges.withColumns({"pair": pair, "key": ends[0], "other": ends[1]}), cached)
    links = edges.groupBy("pair").agg(F.min("time").alias("time"))
    wanted = min(MOST_EDGES, int(SHARE * edges.count()))
    drawn = collected(links.orderBy(F.desc("time"), "pair").limit(wanted if wanted >= FEWEST_EDGES else 0))
    held, cut = np.zeros((0, 4), np.int64), None
    if len(drawn):
        listed = F.broadcast(distributed(table.rows.sparkSession, drawn.select(["pair"])))
        rest, chosen = edges.join(listed, "pair", "anti"), edges.join(listed, "pair", "semi")
        if trained is not None:
            chosen = chosen.join(trained.select(pair.alias("pair")).join(listed, "pair", "semi"), "pair", "anti")
        held, cut = _anchored(chosen, rest), drawn["time"][-1].as_py()
    pairs, count = np.unique(held[:, 0]), int(held[:, 3].sum())
    listed = F.broadcast(distributed(table.rows.sparkSession, pa.table({"held": pairs})))
    marked = edges.join(listed, F.col("pair") == F.col("held"), "left").withColumn("held_out", F.isnotnull("held"))
    split = Split(marked.drop("pair", "key", "other", "rows", "held"), len(pairs), cut)
    if not count:
        return table, split
    remaining = rows.join(listed, real & (pair == F.col("held")), "anti").select(table.rows.columns)
    return table.holding_out(remaining, count), split


def _pair(directed: bool) -> Column:
    src, dst = node_hash("src", "src_type"), node_hash("dst", "dst_type")
    return F.xxhash64(src, dst) if directed else F.xxhash64(F.least(src, dst), F.greatest(src, dst))


def _anchored(chosen: DataFrame, rest: DataFrame) -> np.ndarray:
    """Rows of (pair, source, destination, input rows), for the chosen edges whose ends have others among the rest."""
    found = np.column_stack(
        [each.to_numpy() for each in collected(chosen.select("pair", "key", "other", "rows")).columns]
    )
    ends = F.broadcast(distributed(rest.sparkSession, pa.table({"node": np.unique(found[:, 1:3])})))
    others = rest.select(F.explode(F.array("key", "other")).alias("node")).join(ends, "node", "semi").distinct()
    return found[np.isin(found[:, 1:3], collected(others)["node"].to_numpy()).all(axis=1)]
