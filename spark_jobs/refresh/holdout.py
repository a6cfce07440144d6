"""Edges that no refresh trains on, and non-edges of the same degrees to score them against.

Nodes appear here as the hashes of their keys. The edges are a sample of bounded size, so the driver may hold them.
"""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from psembed.spark_jobs.graph.numbering import key_hash, node_key
from psembed.spark_jobs.sources.edges import EdgeTable

WANTED_EDGES, MOST_EDGES = 400, 20_000
LARGEST_SHARE = 0.05  # to which a small graph's share rises, for WANTED_EDGES
NON_EDGES_EACH = 4


@dataclass(frozen=True)
class HeldOut:
    share: float
    edges: np.ndarray  # int64 [edge, (source, destination)]
    non_edges: np.ndarray

    @property
    def nodes(self) -> np.ndarray:
        return np.unique(self.edges)


def share_for(pairs: int, asked: float) -> float:
    """It never rises as a graph grows, so an edge that is held out now was held out by every refresh before."""
    return min(max(asked, min(LARGEST_SHARE, WANTED_EDGES / pairs)), MOST_EDGES / pairs)


def hold_out(table: EdgeTable, asked: float) -> tuple[EdgeTable, HeldOut]:
    """The table without a share of its pairs of nodes, chosen by a hash of the two ids. No node loses its last edge."""
    hashes = {
        f"{end}_hash": key_hash(node_key(end, f"{end}_type" if table.typed else None), table.typed)
        for end in ("src", "dst")
    }
    src, dst = map(F.col, hashes)
    rows, real = table.rows.withColumns(hashes), (src != dst) & (F.col("weight") > 0)
    distinct = rows.agg(F.approx_count_distinct(_pair(src, dst))).collect()[0][0]  # a log has many rows a pair
    share, columns = share_for(max(1, distinct), asked), table.rows.columns
    drawn = real & (_pair(src, dst).bitwiseAND(2**40 - 1) < int(share * 2**40))
    kind = F.xxhash64("src_type", "dst_type") if table.typed else F.lit(0).cast("long")
    found = _matrix(rows.where(drawn).groupBy(src, dst, _pair(src, dst), kind).count())
    if not len(found):
        return table, HeldOut(share, found[:, :2], found[:, :2])
    ends = rows.where(real & ~drawn).select(F.explode(F.array(src, dst)).alias("node"))
    anchored = _matrix(ends.join(_listed(rows, node=np.unique(found[:, :2])), "node", "semi").distinct())
    found = found[np.isin(found[:, :2], anchored).all(axis=1)]
    if not len(found):
        return table, HeldOut(share, found[:, :2], found[:, :2])
    pairs, first = np.unique(found[:, 2], return_index=True)
    edges, count = found[first, :2], int(found[:, 4].sum())
    kept = rows.join(_listed(rows, pair=pairs), real & (_pair(src, dst) == F.col("pair")), "anti").select(columns)
    rest = replace(table, rows=kept, rows_kept=table.rows_kept - count, dropped=table.dropped | {"held_out": count})
    return rest, HeldOut(share, edges, _non_edges(rows, edges, found[first, 3]))


def shuffled_destinations(edges: np.ndarray, kinds: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The same sources and destinations, paired anew within each kind of edge: so popularity tells nothing."""
    shuffled = edges.copy()
    shuffled[np.argsort(kinds, kind="stable"), 1] = edges[np.lexsort((random.random(len(edges)), kinds)), 1]
    return shuffled


def _non_edges(rows: DataFrame, edges: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    random = np.random.default_rng(0)
    drawn = np.concatenate([shuffled_destinations(edges, kinds, random) for _ in range(NON_EDGES_EACH)])
    listed = _listed(rows, a=drawn[:, 0], b=drawn[:, 1], position=np.arange(len(drawn)))
    same = _pair(F.col("src_hash"), F.col("dst_hash")) == _pair(F.col("a"), F.col("b"))
    absent = drawn[:, 0] != drawn[:, 1]
    absent[_matrix(rows.join(listed, same).select("position").distinct())[:, 0]] = False
    return drawn[absent]


def _pair(one: Column, other: Column) -> Column:
    return F.xxhash64(F.least(one, other), F.greatest(one, other))


def _listed(beside: DataFrame, **columns: np.ndarray) -> DataFrame:
    return F.broadcast(beside.sparkSession.createDataFrame(pa.table(columns)))


def _matrix(frame: DataFrame) -> np.ndarray:
    """A bounded result, all of whose columns are long."""
    return np.column_stack([column.to_numpy() for column in frame.toArrow().columns])
