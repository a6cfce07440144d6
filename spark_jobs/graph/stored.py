"""A run's `nodes/` and `graph/` in Spark: writing them from blocks, and reading them as blocks again."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import accumulate

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from psembed.runs.graph import GRAPH, NODE_COLUMNS, NODES, Block, files_by_range
from psembed.runs.manifest import GraphLayout, Weighting
from psembed.runs.reader import RunReader
from psembed.runs.report import InputSummary
from psembed.runs.storage import Location
from psembed.spark_jobs.engine.bundles import Received
from psembed.spark_jobs.engine.internals import cache_frame
from psembed.spark_jobs.engine.parquet import FileGroups, read_rows, write_tables
from psembed.spark_jobs.engine.tasks import (
    Batches,
    TaskTable,
    number_array,
    partition_number,
    partition_numbers,
    spark_schema,
)
from psembed.spark_jobs.graph import Linker, LinkSizes
from psembed.spark_jobs.graph.blocks import Blocks, Graph, Nodes, node_schema, routed
from psembed.spark_jobs.graph.merging import NODE_ROWS, RANGE_ROWS, with_indexes
from psembed.spark_jobs.hashing import node_keys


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


def _range_files(spark: SparkSession, run: RunReader, *tables: str) -> tuple[FileGroups, DataFrame]:
    """Of the ranges that the graph's nodes are in."""
    layout = run.manifest.graph
    assert layout
    groups: list[list[str]] = [[] for first in layout.bounds if first < layout.nodes]
    for table in tables:
        run.table_folder(table)
        for number, paths in files_by_range(run.manifest.files or (), table).items():
            if number < len(groups):
                groups[number] += paths
    return FileGroups.of(spark, run.run.folder, groups)


def _stored_schema(like: StructType) -> StructType:
    """Of `nodes/`, for nodes whose `id` and `type` are as in a schema."""
    own = spark_schema(pa.schema({name: kind for name, kind in NODE_COLUMNS.items() if kind}))
    names = [name for name in NODE_COLUMNS if name != "type" or name in like.names]
    return StructType([(like if name == "id" else own)[name] for name in names])
