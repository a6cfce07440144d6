"""Edges that no refresh trains on, and non-edges of the same degrees to score them against.

Nodes appear here as the hashes of their keys. The edges are a sample of bounded size, so the driver may hold them.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from psembed.runs.manifest import Record
from psembed.spark_jobs.engine.versions import (
    collected,
    distributed,
)
from psembed.spark_jobs.graph.numbering import key_hash, node_key
from psembed.spark_jobs.sources.edges import EdgeTable

WANTED_EDGES, MOST_EDGES = 400, 20_000
LARGEST_SHARE = 0.05  # to which a small graph's share rises, for WANTED_EDGES
NON_EDGES_EACH = 4
MOST_REMEMBERED = 5 * MOST_EDGES  # drawn pairs that were trained on; those that left the graph longest ago go first
_DRAWS = 2**40


class HoldoutHistory(Record):
    """`holdout.json`: the pairs that vectors have never trained on, which alone may be held out from a warm start.

    They are the pairs whose hashes are drawn at `share`, except those in `trained`.
    """

    format: Literal[1]
    share: float
    trained: list[int]

    def has_trained(self, pairs: np.ndarray) -> np.ndarray:
        return (pairs & _DRAWS - 1 >= int(self.share * _DRAWS)) | np.isin(pairs, np.array(self.trained, np.int64))


UNTRAINED = HoldoutHistory(format=1, share=1, trained=[])


@dataclass(frozen=True)
class HeldOut:
    history: HoldoutHistory  # as it is after this run
    pairs: np.ndarray  # the hash of each edge's two ends
    edges: np.ndarray  # int64 [edge, (source, destination)]
    non_edges: np.ndarray

    @property
    def nodes(self) -> np.ndarray:
        return np.unique(self.edges)


def share_for(pairs: int, asked: float) -> float:
    """It never rises as a graph grows, so an edge that is held out now was held out by every refresh before."""
    return min(max(asked, min(LARGEST_SHARE, WANTED_EDGES / pairs)), MOST_EDGES / pairs)


def hold_out(table: EdgeTable, asked: float, earlier: HoldoutHistory = UNTRAINED) -> tuple[EdgeTable, HeldOut]:
    """The table without a share of its pairs of nodes, chosen by a hash of the two ids. No node loses its last edge.

    A pair that the starting vectors have trained on, by `earlier`, stays in the table: its score would be too good.
    """
    hashes = {
        f"{end}_hash": key_hash(node_key(end, f"{end}_type" if table.typed else None), table.typed)
        for end in ("src", "dst")
    }
    src, dst = map(F.col, hashes)
    rows, real = table.rows.withColumns(hashes), (src != dst) & (F.col("weight") > 0)
    distinct = rows.agg(F.approx_count_distinct(_pair(src, dst))).collect()[0][0]  # a log has many rows a pair
    share, columns = share_for(max(1, distinct), asked), table.rows.columns
    drawn = real & (_pair(src, dst).bitwiseAND(_DRAWS - 1) < int(share * _DRAWS))
    kind = F.xxhash64("src_type", "dst_type") if table.typed else F.lit(0).cast("long")
    found = _matrix(rows.where(drawn).groupBy(src, dst, _pair(src, dst), kind).count())
    candidates, found = np.unique(found[:, 2]), found[~earlier.has_trained(found[:, 2])]
    if len(found):
        ends = rows.where(real & ~drawn).select(F.explode(F.array(src, dst)).alias("node"))
        anchored = _matrix(ends.join(_listed(rows, node=np.unique(found[:, :2])), "node", "semi").distinct())
        found = found[np.isin(found[:, :2], anchored).all(axis=1)]
    pairs, first = np.unique(found[:, 2], return_index=True)
    trained = list(dict.fromkeys([*np.setdiff1d(candidates, pairs).tolist(), *earlier.trained]))[:MOST_REMEMBERED]
    history = HoldoutHistory(format=1, share=share, trained=trained)
    edges, count = found[first, :2], int(found[:, 4].sum())
    if not count:
        return table, HeldOut(history, pairs, edges, edges)
    kept = rows.join(_listed(rows, pair=pairs), real & (_pair(src, dst) == F.col("pair")), "anti").select(columns)
    return table.holding_out(kept, count), HeldOut(history, pairs, edges, _non_edges(rows, edges, found[first, 3]))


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
    return F.broadcast(distributed(beside.sparkSession, pa.table(columns)))


def _matrix(frame: DataFrame) -> np.ndarray:
    """A bounded result, all of whose columns are long."""
    return np.column_stack([column.to_numpy() for column in collected(frame).columns])
