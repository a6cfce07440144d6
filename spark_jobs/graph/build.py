"""From edge rows to a graph on indexes, and how those rows weigh.

1. Both ends of each row go to the buckets of their nodes, which tell each node's figures.
2. The nodes go to their ranges, and get indexes.
3. Each row visits the buckets of its two nodes for their indexes, and a copy goes to the range of each.

A graph that fits one task takes all three steps there, with no shuffle.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.types import StringType, StructType

from psembed.errors import InputError, require
from psembed.runs.graph import ROW_COLUMNS, Block, training_weights
from psembed.runs.manifest import Weighting
from psembed.runs.report import Hub, InputSummary, RowCounts
from psembed.spark_jobs.engine import bundles
from psembed.spark_jobs.engine.bundles import Received
from psembed.spark_jobs.engine.internals import cache_frame
from psembed.spark_jobs.engine.tasks import Batches, at_hand, partitions_for, spark_schema
from psembed.spark_jobs.graph import Linker
from psembed.spark_jobs.graph.blocks import (
    NODES,
    Blocks,
    Graph,
    Nodes,
    check_census,
    node_schema,
    nodes_in,
    numbered,
    rank_nodes,
)
from psembed.spark_jobs.graph.merging import (
    DETAILS,
    RANGE_ROWS,
    Bucket,
    Totals,
    both_copies,
    both_ends,
    by_rank,
    by_source,
    indexed,
    with_indexes,
)
from psembed.spark_jobs.sources import SourceSettings
from psembed.spark_jobs.sources.edges import EdgeTable
from psembed.spark_jobs.sources.times import Period

ONE_TASK_ROWS = 1_000_000
SALTS = 8  # among a billion ids, two share a 64-bit hash once in 37 tries
_ROWS, _INDEXES, _TOTALS = "rows", "indexes", "totals"  # kinds of bundle


def weighting_for(
    table: EdgeTable,
    settings: SourceSettings,
    repeats: Any = "sum",
    *,
    power: float = 1,
    recency: float = 0,
    zeros_count: bool = False,
) -> Weighting:
    """Without --half-life, weights halve `recency` times over the rows' mean age, which needs no unit of time.

    With `zeros_count`, a row of weight 0 is an edge too, and gets the least weight that any other row has.
    """
    period = Period.of(settings)
    half_life = period.half_life
    now = period.until if half_life and period.until is not None else table.now or 0
    if not half_life and recency and (age := mean_age(table)):
        half_life = age / recency
    zero = (table.least_weight or 1.0) if zeros_count and table.weighted else None
    return Weighting(zero=zero, half_life=half_life, now=now, repeats=repeats, power=power)


def mean_age(table: EdgeTable) -> float:
    """0 without times."""
    return (table.now or 0) - (table.mean_time or 0)


def with_half_life(table: EdgeTable, settings: SourceSettings) -> EdgeTable:
    """With --half-life applied to `weight`, for a job that builds no graph."""
    weighting = weighting_for(table, settings)

    def decay(batches: Batches) -> Batches:
        for batch in batches:
            weights = pa.array(training_weights(pa.table(batch), weighting))
            yield batch.set_column(batch.schema.get_field_index("weight"), "weight", weights)

    if weighting.half_life is None:
        return table
    return replace(table, rows=table.rows.mapInArrow(decay, table.rows.schema), weighted=True)


@dataclass(frozen=True)
class BuiltGraph(Graph):
    totals: Totals


def build_graph(
    table: EdgeTable, weighting: Weighting, directed: bool | None, until: ExitStack, ratings: bool = False
) -> BuiltGraph:
    """The graph is cached `until` that stack closes, and the table is needed no more.

    With `directed` None, it is directed if it is two-sided. `ratings` is as in `Bucket.merged`.
    """
    buckets = 1 if table.rows_kept <= ONE_TASK_ROWS else partitions_for(table.rows.sparkSession, 2 * table.rows_kept)
    directed = False if table.symmetric else directed
    id_type = table.rows.schema["src"].dataType
    numerals = table.numerals and id_type == StringType()
    for salt in range(SALTS):
        merging = _Merging(weighting, directed, ratings, buckets, RANGE_ROWS, salt, numerals)
        merged = cache_frame(_merged(table, merging), until)
        notes = bundles.notes(merged, _TOTALS)
        is_directed = all(True in note for note in notes)
        totals = sum((note[is_directed] for note in notes), Totals())
        if not totals.collisions:
            break
        merged.unpersist()
    else:
        raise InputError(f"{table.name}: some ids have the same hash under every seed; change one of them")
    census = totals.census
    left = f"{totals.loops // 2:,} self loops and {totals.zeros // 2:,} zero weights"
    require(totals.sizes.arcs, f"{table.name}: no edge is left, after {left}")
    check_census(census)

    if buckets == 1 and census.fits_one_range:
        ranked = at_hand(bundles.of_kind(merged, NODES))
        bounds = np.array([0, census.types.total()])
        finished = at_hand(merged)
    else:
        ranked, bounds = rank_nodes(bundles.of_kind(merged, _unnumbered(is_directed)), census, until)
        finished = _in_blocks(bundles.of_kind(merged, _ROWS), buckets, ranked, bounds).persist()
        until.callback(finished.unpersist)
    nodes = numbered(ranked, bounds, census, node_schema(id_type, table.typed))
    blocks = Blocks(finished, partial(_open, bounds), _row_schema(table))
    summary = _summary(table, nodes, totals, is_directed)
    linker = Linker(bounds, weighting, is_directed)
    two_sided = not (totals.strays or table.symmetric)
    return BuiltGraph(nodes, blocks, linker, totals.sizes, two_sided, summary, totals)


@dataclass(frozen=True)
class _Merging:
    weighting: Weighting
    directed: bool | None
    ratings: bool
    buckets: int
    range_rows: int
    salt: int
    numerals: bool

    def ends(self, batches: Batches) -> Iterator[tuple[pa.Table, np.ndarray]]:
        return (both_ends(rows, self.salt, self.numerals) for rows in bundles.in_groups(batches))

    def deal(self, batches: Batches) -> Batches:
        for ends, handles in self.ends(batches):
            yield from bundles.dealt(_ROWS, ends, bundles.scattered(handles, self.buckets), self.buckets)

    def merge(self, ends: pa.Table, number: int) -> Batches:
        """A bucket that cannot tell whether the graph is directed gives its nodes and totals for both cases."""
        bucket = Bucket(ends, self.weighting, self.salt, self.numerals)
        if self.directed is not None:
            cases = [self.directed]
        else:
            cases = [False] if bucket.strays else [True] if self.buckets == 1 else [True, False]
        merged = {directed: bucket.merged(directed, self.ratings, self.range_rows) for directed in cases}
        yield from bundles.note(_TOTALS, {directed: one.totals for directed, one in merged.items()})
        if self.buckets == 1 and merged[cases[0]].totals.census.fits_one_range:
            nodes = by_rank(merged[cases[0]].nodes)
            indexes = with_indexes(nodes, 0)
            rows = indexed(indexed(bucket.rows(), "src", indexes), "dst", indexes)
            yield from _block(nodes, both_copies(rows), 0, 1)
            return
        yield from bundles.bundled(_ROWS, bucket.rows(), number, self.buckets)
        for directed, one in merged.items():
            yield from bundles.bundled(_unnumbered(directed), one.nodes, number, self.buckets)


def _merged(table: EdgeTable, merging: _Merging) -> DataFrame:
    """Step 1."""
    names = [name for name in table.rows.columns if table.weighted or name != "weight"]
    rows = table.tasks.select(*names)
    read = rows.reader

    def merge_all(batches: Batches) -> Batches:
        parts = [ends for ends, _ in merging.ends(read(batches))]
        yield from merging.merge(pa.concat_tables(parts, promote_options="permissive"), 0)

    if merging.buckets == 1:
        return rows.source.coalesce(1).mapInArrow(merge_all, bundles.FIELDS)
    dealt = rows.source.mapInArrow(lambda batches: merging.deal(read(batches)), bundles.FIELDS)
    return bundles.mapped(bundles.shuffled(merging.buckets, dealt), lambda got: merging.merge(got[_ROWS], got.number))


def _in_blocks(rows: DataFrame, buckets: int, ranked: DataFrame, bounds: np.ndarray) -> DataFrame:
    """Step 3. `rows` are bundled for the buckets of their sources."""
    ranges = len(bounds) - 1

    def deal_indexes(received: Received) -> Batches:
        return bundles.by_hash(_INDEXES, nodes_in(received, bounds).select(["handle", "index"]), "handle", buckets)

    def index_sources(received: Received) -> Batches:
        if _INDEXES in received:
            yield from bundles.by_hash(_ROWS, indexed(received[_ROWS], "src", received[_INDEXES]), "dst", buckets)

    def index_destinations(received: Received) -> Batches:
        if _ROWS in received:
            copies = both_copies(indexed(received[_ROWS], "dst", received[_INDEXES]))
            numbers = np.searchsorted(bounds[1:].astype(np.int32), copies["src"].to_numpy(), "right")
            yield from bundles.dealt(_ROWS, copies, numbers, ranges)

    def number_nodes(received: Received) -> Batches:
        return bundles.bundled(NODES, nodes_in(received, bounds), received.number, ranges)

    def assemble(received: Received) -> Batches:
        nodes = received[NODES].sort_by("index").drop_columns(["index", "route"])
        return _block(nodes, received[_ROWS], received.number, ranges)

    indexes = bundles.mapped(ranked, deal_indexes)
    for step in (index_sources, index_destinations):
        rows = bundles.mapped(bundles.shuffled(buckets, rows, indexes), step)
    return bundles.mapped(bundles.shuffled(ranges, rows, bundles.mapped(ranked, number_nodes)), assemble)


def _unnumbered(directed: bool) -> str:
    return "directed nodes" if directed else "undirected nodes"


def _block(nodes: pa.Table, rows: pa.Table, number: int, ranges: int) -> Batches:
    yield from bundles.bundled(NODES, nodes, number, ranges)
    yield from bundles.bundled(_ROWS, by_source(rows), number, ranges)


def _open(bounds: np.ndarray, received: Received) -> Block:
    rows = received[_ROWS].combine_chunks()
    if "held_out" not in rows.column_names:
        rows = rows.add_column(3, "held_out", pa.repeat(False, len(rows)))
    return Block(received.number, nodes_in(received, bounds), rows)


def _row_schema(table: EdgeTable) -> StructType:
    absent = {name for name in DETAILS if name not in table.rows.columns} - {"held_out"}
    absent |= set() if table.weighted else {"weight"}
    return spark_schema(pa.schema({name: kind for name, kind in ROW_COLUMNS.items() if name not in absent}))


def _summary(table: EdgeTable, nodes: Nodes, totals: Totals, directed: bool) -> InputSummary:
    edges = totals.sizes.arcs // (1 if directed else 2)
    dropped = Counter(self_loop=totals.loops // 2, zero_weight=totals.zeros // 2)
    hubs = [
        Hub(id=name if isinstance(name, str) else int(name), neighbours=-most, **({"type": kind} if kind else {}))
        for most, kind, name in totals.hubs
    ]
    bands = np.trim_zeros(totals.degrees[1:], "b").tolist()  # nodes with 1, 2 to 3, 4 to 7 neighbours, and so on
    return InputSummary(
        nodes=nodes.count,
        edges=edges,
        directed=directed,
        weighted=totals.sizes.weighted,
        node_types=nodes.by_type,
        nodes_left_out=nodes.left_out,
        sinks=totals.sizes.sinks,
        hubs=hubs,
        degrees=[{"from": 2**n, "to": 2 ** (n + 1) - 1, "nodes": count} for n, count in enumerate(bands)],
        rows=RowCounts(
            read=table.rows_read,
            used=edges,
            merged=table.rows_kept - dropped.total() - edges,
            dropped={why: count for why, count in (table.dropped | dropped).items() if count},
        ),
    )
