"""The hold-out: a mark on rows. A trial trains without them and is scored on them, and then training goes on with all.

A rule marks a block's rows, and must treat both copies of a row alike. Pairs of nodes are chosen in bounded numbers,
so the driver may hold them. `mf` and `split` hold out a share of any size, and so mark an input's rows by their ids.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from psembed.runs.graph import Block
from psembed.spark_jobs.graph import HoldOutRule, LinkSizes, links_in_order
from psembed.spark_jobs.graph.blocks import Graph, key_hash, node_key
from psembed.spark_jobs.hashing import xxhash64
from psembed.spark_jobs.sources.edges import EdgeTable

_RATING_DRAWS = 1_000_000
_SPLIT_DRAWS = 2**62


@dataclass(frozen=True)
class After:
    """Holds out every row that is later than a time."""

    time: float

    def __call__(self, rows: pa.Table) -> np.ndarray:
        return rows["time"].to_numpy() > self.time


@dataclass(frozen=True)
class Listed:
    """Holds out the rows of some distinct pairs."""

    pairs: np.ndarray  # indexes, as [pair, (source, destination)]
    both_ways: bool  # also the rows that lead from a pair's destination to its source
    since: np.ndarray | None = None  # for each pair, the time from which its rows are held; None for all
    events: Sequence[str] | None = None  # the kinds of row that are held; None for all

    def __call__(self, rows: pa.Table) -> np.ndarray:
        held = np.zeros(len(rows), np.bool_)
        mirror = rows["mirror"].to_numpy()
        for turned in (False, True):
            found, pair = rows_of_pairs(rows, self.pairs[:, ::-1] if turned else self.pairs)
            wanted = (mirror[found] == turned) | self.both_ways
            if self.since is not None:
                wanted &= rows["time"].to_numpy()[found] >= self.since[pair]
            if self.events is not None:
                wanted &= pc.is_in(rows["event"].take(found), pa.array(self.events, pa.string())).to_numpy()
            held[found[wanted]] = True
        return held


class HoldOut(NamedTuple):
    graph: Graph  # with the marks, and the links of all rows
    trial: Graph  # with the marks, and the links of the other rows
    rows: int
    pairs: int  # of nodes that have a marked row, either way
    fingerprint: int


def hold_out(graph: Graph, rules: Sequence[HoldOutRule] = ()) -> HoldOut:
    """Add the marks of the rules to any that the rows have, and count them in one job."""

    def mark(block: Block) -> Block:
        held = np.any([block.rows["held_out"].to_numpy(), *(rule(block.rows) for rule in rules)], axis=0)
        column = block.rows.column_names.index("held_out")
        return block._replace(rows=block.rows.set_column(column, "held_out", pa.array(held)))

    def count(block: Block) -> tuple[LinkSizes, np.ndarray]:
        held = block.rows.filter(pc.field("held_out"))
        pairs = packed(held["src"].to_numpy(), held["dst"].to_numpy())
        return without(block).sizes(), np.array([len(held), len(np.unique(pairs)), xxhash64(pairs).sum()])

    without = replace(graph.linker, held_weight=0)
    marked = replace(graph, blocks=graph.blocks.changed(mark))
    sizes, counts = zip(*marked.blocks.each(count), strict=True)
    copies, links, fingerprint = np.sum(counts, axis=0).tolist()
    return HoldOut(marked, marked.relinked(without, sum(sizes, LinkSizes())), copies // 2, links // 2, fingerprint)


class Pairs(NamedTuple):
    """Distinct pairs of nodes that rows join, either way."""

    ends: np.ndarray  # indexes, as [pair, (source, destination)] of one of its rows
    times: np.ndarray  # of each one's first row; 0 without times
    draws: np.ndarray  # random numbers, which depend on the two indexes alone

    def take(self, chosen: np.ndarray | slice) -> "Pairs":
        return Pairs(*(column[chosen] for column in self))

    @classmethod
    def of(cls, weights: np.ndarray, rows: pa.Table) -> "Pairs":
        """Of a block's rows that weigh anything. A pair is given by one of its two nodes' blocks, as its draw says."""
        rows = rows.filter(weights > 0)
        firsts = links_in_order(rows)[1]
        src, dst, mirror = (rows[name].to_numpy()[firsts] for name in ("src", "dst", "mirror"))
        timed = "time" in rows.column_names and len(rows)
        times = np.minimum.reduceat(rows["time"].to_numpy(), firsts) if timed else np.zeros(len(firsts))
        draws = xxhash64(packed(np.minimum(src, dst), np.maximum(src, dst)))
        ends = np.where(mirror[:, None], np.c_[dst, src], np.c_[src, dst])
        return cls(np.asarray(ends), times, draws).take((src < dst) == (draws & 1 == 1))

    @classmethod
    def joined(cls, parts: Sequence["Pairs"]) -> "Pairs":
        return cls._make(map(np.concatenate, zip(*parts, strict=True)))


def draw_pairs(graph: Graph, count: int, newer_than: float = math.inf) -> Pairs:
    """About `count` pairs in random order, or all. Those whose first row is later than a time are drawn first."""
    linker = graph.linker
    share = count / graph.edges

    def draw(block: Block) -> Pairs:
        pairs = Pairs.of(linker.weights(block.rows), block.rows)
        wanted = math.ceil(share * len(pairs.draws))
        if wanted >= len(pairs.draws):
            return pairs
        order = (pairs.draws >> 2) - (pairs.times > newer_than) * (1 << 62)
        return pairs.take(np.argpartition(order, wanted)[:wanted])

    pairs = Pairs.joined(graph.blocks.each(draw))
    return pairs.take(np.argsort(pairs.draws))


class Ends(NamedTuple):
    """Of the two nodes of some pairs."""

    keys: np.ndarray
    neighbours: np.ndarray  # either way, that the graph's links give it


def describe_ends(graph: Graph, pairs: np.ndarray) -> Ends:
    nodes, places = np.unique(pairs.ravel(), return_inverse=True)
    linker = graph.linker

    def describe(block: Block) -> np.ndarray:
        links = linker(block)
        own = nodes[(nodes >= links.nodes[0]) & (nodes <= links.nodes[-1])] - links.nodes[0]
        return np.stack([block.nodes["key"].to_numpy()[own], links.tally(links.outward + links.inward > 0)[own]])

    return Ends(*np.hstack(graph.blocks.each(describe))[:, places].reshape(2, -1, 2))


def anchored(pairs: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """Which pairs may be held out together with no node losing its last edge. `neighbours` is as in `Ends`."""
    _, places, held = np.unique(pairs.ravel(), return_inverse=True, return_counts=True)
    return np.asarray((neighbours > held[places].reshape(-1, 2)).all(axis=1))


def are_linked(graph: Graph, pairs: np.ndarray) -> np.ndarray:
    """Whether any row joins each pair, either way."""
    linked = np.zeros(len(pairs), np.bool_)
    for found in graph.blocks.each(lambda block: listed_pairs(block.rows, pairs)):
        linked[found] = True
    return linked


def packed(src: np.ndarray, dst: np.ndarray) -> np.ndarray:
    """Two indexes as one number, which rises in the order of a block's rows."""
    return src.astype(np.int64) << 32 | dst


def listed_pairs(rows: pa.Table, pairs: np.ndarray) -> np.ndarray:
    """The positions of the pairs that are the `src` and `dst` of some of the rows, which may be of several blocks."""
    own = np.sort(packed(rows["src"].to_numpy(), rows["dst"].to_numpy()))
    wanted = packed(*pairs.T)
    return np.flatnonzero(np.append(own, -1)[np.searchsorted(own, wanted)] == wanted)


def rows_of_pairs(rows: pa.Table, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions of a block's rows whose `src` and `dst` are a pair, and that pair's position for each."""
    own = packed(rows["src"].to_numpy(), rows["dst"].to_numpy())
    firsts, ends = (np.searchsorted(own, packed(*pairs.T), side) for side in ("left", "right"))
    counts = ends - firsts
    positions = np.arange(counts.sum()) + np.repeat(ends - np.cumsum(counts), counts)
    return positions, np.repeat(np.arange(len(pairs)), counts)


def mark_ratings(rows: DataFrame, share: float) -> DataFrame:
    """By the ids alone, so that no seed, order of rows or later data moves a pair into or out of the hold-out."""
    draw = F.pmod(F.xxhash64(*(F.col(end).cast("string") for end in ("src", "dst"))), _RATING_DRAWS)
    return rows.withColumn("held_out", draw < round(share * _RATING_DRAWS))


def mark_split(table: EdgeTable, share: float, directed: bool, seed: int) -> DataFrame:
    """A pair's rows stay together, and every node keeps an edge to train on.

    Each pair draws a number, and those below `share` are held out, except for any node's highest.
    """
    src, dst = (key_hash(node_key(end, f"{end}_type" if table.typed else None), table.typed) for end in ("src", "dst"))
    pair = (src, dst) if directed else (F.least(src, dst), F.greatest(src, dst))
    rows = table.rows.withColumn("draw", F.pmod(F.xxhash64(F.lit(seed), *pair), _SPLIT_DRAWS))
    low = F.col("draw") < int(share * _SPLIT_DRAWS)
    ends = rows.where((src != dst) & (F.col("weight") > 0)).select(F.explode(F.array(src, dst)), "draw")
    last = ends.groupBy("col").agg(F.max("draw").alias("draw")).where(low).select("draw").distinct()
    marked = rows.join(last.withColumn("last", F.lit(True)), "draw", "left")
    columns = [column for column in table.rows.columns if table.weighted or column != "weight"]
    return marked.select(*columns, (low & (src != dst) & F.col("last").isNull()).alias("held_out"))
