"""A run's `nodes/` and `graph/` in Spark: writing them from blocks, reading them as blocks again, and comparing two."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from psembed.runs.graph import GRAPH, NODE_COLUMNS, NODES, Block, files_by_range
from psembed.runs.manifest import GraphLayout, Weighting
from psembed.runs.reader import RunReader
from psembed.runs.report import InputSummary
from psembed.runs.storage import Location
from psembed.spark_jobs.engine import bundles
from psembed.spark_jobs.engine.bundles import Received
from psembed.spark_jobs.engine.internals import cache_frame
from psembed.spark_jobs.engine.parquet import FileGroups, read_rows, write_tables
from psembed.spark_jobs.engine.tasks import (
    Batches,
    TaskTable,
    as_frame,
    number_array,
    partition_number,
    partition_numbers,
    spark_schema,
)
from psembed.spark_jobs.graph import Linker, LinkSizes
from psembed.spark_jobs.graph.blocks import Blocks, Graph, Nodes, node_schema, routed
from psembed.spark_jobs.graph.merging import NODE_ROWS, RANGE_ROWS, with_indexes
from psembed.spark_jobs.hashing import distinct_pairs, node_keys

_ENDS = ["src", "dst"]
_PAIRS = pa.schema(dict.fromkeys(_ENDS, pa.int64()))
_EDGES = "edges"  # a kind of bundle


def marked(nodes: pa.Table) -> pa.Table:
    """A block's nodes, with the columns that only a stored graph has."""
    nodes = nodes.append_column("is_source", pa.array(nodes["outward"].to_numpy() > 0))
    return nodes.append_column("retained", pa.repeat(False, len(nodes)))


def store_nodes(folder: Location, nodes: Nodes) -> None:
    read = nodes.rows.reader

    def rows(batches: Batches) -> Iterator[pa.Table]:
        return (marked(pa.table(batch)) for batch in read(batches))

    table = TaskTable.of(nodes.rows.source, rows, _stored_schema(nodes.rows.schema))
    write_tables({folder / NODES: table}, floats=False)


def store_rows(folder: Location, blocks: Blocks) -> None:
    write_tables({folder / GRAPH: blocks.table(blocks.row_schema, lambda block: [block.rows])}, floats=False)


def append_nodes(
    folder: Location, layout: GraphLayout, rows: DataFrame, tables: Mapping[str, Sequence], dim: int
) -> int:
    """Add nodes that have no edge to a run, in further ranges of its `layout`, and count them.

    `rows` has `id`, any `type`, `key`, `is_source`, `retained`, and the columns of each of the `tables`.
    """
    with ExitStack() as cached:
        rows = cache_frame(rows, cached)
        sizes = [rows.count()]
        if not sizes[0]:
            return 0
        added = math.ceil(sizes[0] * NODE_ROWS / RANGE_ROWS)
        number = F.pmod("key", F.lit(added)).cast("int")
        if added > 1:
            counts = dict(map(tuple, rows.groupBy(number).count().collect()))
            sizes = [counts.get(k, 0) for k in range(added)]
        first = len(layout.bounds) - 1
        bounds = layout.bounds[:-1] + list(accumulate(sizes, initial=layout.bounds[-1]))
        route = number_array(partition_numbers(first + added))[number + first]
        rows = cache_frame(rows.repartition(first + added, route).sortWithinPartitions("key", "id"), cached)

        def indexed(batches: Batches) -> Iterator[pa.Table]:
            index = bounds[partition_number()]
            for batch in batches:
                yield with_indexes(pa.table(batch), index)
                index += len(batch)

        schema = _stored_schema(rows.schema)
        names = rows.withColumns({"outward": F.lit(0), "inward": F.lit(0)}).select(schema.names[1:])
        write_tables({folder / NODES: TaskTable.of(names, indexed, schema)}, floats=False, append=True)
        write_tables({folder / name: rows.select(*columns) for name, columns in tables.items()}, dim, append=True)
    layout.bounds = bounds
    return sum(sizes)


def open_graph(
    spark: SparkSession, run: RunReader, weighting: Weighting, directed: bool, backwards: bool = False
) -> Graph:
    """Each task reads its range's files. An index has no node if that was erased, and a node may have no edge left."""
    layout = run.manifest.graph
    assert layout
    files, source = _range_files(spark, run, NODES, GRAPH)
    bounds = np.array(layout.bounds[: len(files.groups) + 1])
    stored = read_rows(spark, run.table_folder(NODES)).schema
    row_schema = read_rows(spark, run.table_folder(GRAPH)).schema

    def open_block(received: Received) -> Block:
        nodes = files.read(received, NODES)
        nodes = nodes.append_column("key", pa.array(node_keys(nodes)))
        nodes = nodes.append_column("fingerprint", pa.repeat(0, len(nodes)))
        return Block(received.number, routed(nodes, received.number, len(bounds) - 1), files.read(received, GRAPH))

    blocks = Blocks(source, open_block, row_schema)
    rows = blocks.table(node_schema(stored["id"].dataType, run.typed), lambda block: [block.nodes])
    summary = InputSummary(**run.report.model_dump(include=set(InputSummary.model_fields), exclude_unset=True))
    linker = Linker(bounds, weighting, directed, backwards=backwards)
    unmeasured = Graph(Nodes(rows, bounds, layout.types, 0, {}), blocks, linker, LinkSizes(), layout.two_sided, summary)
    return unmeasured.relinked(linker)


def indexed_vectors(spark: SparkSession, run: RunReader) -> TaskTable:
    """`embeddings/` of the graph's nodes, by range, with their `index`."""
    files, source = _range_files(spark, run, NODES, "embeddings")
    schema = read_rows(spark, run.table_folder("embeddings")).schema

    def read(batches: Batches) -> Iterator[pa.Table]:
        received = Received(batches)
        nodes = files.read(received, NODES)
        keys = node_keys(nodes)  # rows would not do, since an erasure under way has cleaned the vectors first
        order = np.argsort(keys)
        for batch in files.batches(received, "embeddings"):
            rows = order[np.searchsorted(keys, node_keys(batch), sorter=order)]
            yield pa.table(batch).append_column("index", nodes["index"].take(rows))

    return TaskTable.of(source, read, StructType([*schema, *spark_schema("index int")]))


def named_rows(nodes: DataFrame, rows: DataFrame) -> DataFrame:
    """A graph's rows as the input had them: once each, with ids in `src` and `dst`, and their types or nulls."""
    kind = F.col("type") if "type" in nodes.columns else F.lit(None).cast("string")
    named = rows.where("not mirror").drop("mirror")
    for end in ("src", "dst"):
        names = nodes.select("index", F.col("id").alias(end), kind.alias(f"{end}_type"))
        named = named.withColumnRenamed(end, "index").join(names, "index").drop("index")
    return named


class StoredGraph(NamedTuple):
    """That of a run, which may be unfinished."""

    folder: Location
    layout: GraphLayout
    paths: Collection[str]  # of the files in the folder

    def range_files(self, spark: SparkSession, *tables: str) -> tuple[FileGroups, DataFrame]:
        """Of the ranges that the graph's nodes are in."""
        paths = files_by_range(self.paths, *tables)
        ranges = sum(first < self.layout.nodes for first in self.layout.bounds)
        return FileGroups.of(spark, self.folder, [paths.get(number, []) for number in range(ranges)])

    def keyed_edges(self, spark: SparkSession, deal: Callable[[pa.Table], Batches]) -> DataFrame:
        """The bundles that `deal` makes of the rows, once each, with their nodes' keys as `src` and `dst`."""
        files, source = self.range_files(spark, NODES, GRAPH)
        ranges = len(files.groups)
        bounds = np.array(self.layout.bounds[: ranges + 1])

        def keyed(received: Received, rows: pa.Table, *ends: str) -> pa.Table:
            nodes = files.read(received, NODES)
            first, end = bounds[received.number : received.number + 2]
            keys = np.zeros(end - first, np.int64)
            keys[nodes["index"].to_numpy() - first] = node_keys(nodes)
            return pa.table({end: keys[rows[end].to_numpy() - first] if end in ends else rows[end] for end in _ENDS})

        def key_sources(received: Received) -> Batches:
            if not files.has(received, GRAPH):
                return
            rows = files.read(received, GRAPH, [*_ENDS, "mirror"])
            rows = rows.filter(pc.invert(rows["mirror"]))
            if ranges == 1:
                yield from deal(keyed(received, rows, *_ENDS))
            else:
                numbers = np.searchsorted(bounds[1:], rows["dst"].to_numpy(), "right")
                yield from bundles.dealt(_EDGES, keyed(received, rows, "src"), numbers, ranges)

        def key_destinations(received: Received) -> Batches:
            if _EDGES in received:
                yield from deal(keyed(received, received[_EDGES], "dst"))

        edges = bundles.mapped(source, key_sources)
        if ranges == 1:
            return edges
        return bundles.mapped(bundles.shuffled(ranges, self.range_files(spark, NODES)[1], edges), key_destinations)


def lost_edges(
    spark: SparkSession, before: StoredGraph, others: DataFrame | None, after: StoredGraph, until: ExitStack
) -> DataFrame | None:
    """The distinct pairs of keys, `src` and `dst`, that `before` or the `others` have and `after` lacks, if any.

    They are cached `until` that stack closes.
    """
    directed = after.layout.directed
    buckets = max(len(graph.layout.bounds) - 1 for graph in (before, after))
    buckets += 0 if others is None else others.count() // RANGE_ROWS

    def deal(kind: str, rows: pa.Table) -> Batches:
        src, dst = (rows[end].to_numpy() for end in _ENDS)
        if not directed:
            src, dst = np.minimum(src, dst), np.maximum(src, dst)
        return bundles.dealt(kind, pa.table([src, dst], _ENDS), bundles.scattered(src ^ dst, buckets), buckets)

    def deal_others(batches: Batches) -> Batches:
        for rows in bundles.in_groups(batches):
            yield from deal("before", rows)

    def compare(received: Received) -> Batches:
        earlier, later = (received.get(kind, _PAIRS) for kind in ("before", "after"))
        both = pa.concat_tables([later, earlier])
        firsts = distinct_pairs(*(both[end].to_numpy() for end in _ENDS))[1]
        lost = both.take(firsts[firsts >= len(later)])
        yield from bundles.note("count", len(lost))
        yield from bundles.bundled(_EDGES, lost, 0, 1)

    dealt = [before.keyed_edges(spark, partial(deal, "before")), after.keyed_edges(spark, partial(deal, "after"))]
    if others is not None:
        dealt.append(others.mapInArrow(deal_others, bundles.FIELDS))
    compared = cache_frame(bundles.mapped(bundles.shuffled(buckets, *dealt), compare), until)
    if not sum(bundles.notes(compared, "count")):
        return None
    source = bundles.of_kind(compared, _EDGES)
    return as_frame(TaskTable.of(source, lambda batches: [Received(batches).get(_EDGES, _PAIRS)], spark_schema(_PAIRS)))


def _range_files(spark: SparkSession, run: RunReader, *tables: str) -> tuple[FileGroups, DataFrame]:
    assert run.manifest.graph
    for table in tables:
        run.table_folder(table)
    return StoredGraph(run.run.folder, run.manifest.graph, run.manifest.files or ()).range_files(spark, *tables)


def _stored_schema(like: StructType) -> StructType:
    """Of `nodes/`, for nodes whose `id` and `type` are as in a schema."""
    own = spark_schema(pa.schema({name: kind for name, kind in NODE_COLUMNS.items() if kind}))
    names = [name for name in NODE_COLUMNS if name != "type" or name in like.names]
    return StructType([(like if name == "id" else own)[name] for name in names])
