"""Reading and writing the Parquet folders that psembed owns: with Arrow in tasks where they can, or else by Spark.

Each attempt at a task writes drafts with names of its own in a hidden folder. The driver then moves into the table the
drafts of the attempts that Spark accepted, so a failed or speculative attempt adds no rows.
"""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import cast

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema
from pyspark.sql.types import StructType

from psembed.errors import PsembedError, require
from psembed.runs.storage import DirectLocation, Location, in_threads
from psembed.runs.storage.objects import ObjectLocation
from psembed.spark_jobs.engine.bundles import Received, shuffled
from psembed.spark_jobs.engine.failures import task_errors
from psembed.spark_jobs.engine.internals import distributed, nullable
from psembed.spark_jobs.engine.tasks import (
    AnyTable,
    Batches,
    Columns,
    TaskTable,
    arrow_schema,
    as_frame,
    as_task_table,
    at_hand,
    number_array,
    partition_number,
    partition_numbers,
    run_on_partitions,
)

ROW_BYTES = 64  # that a row's ids and numbers are taken to fit
# Spark would take a path to read for a pattern. Escaping is no help, since Hadoop's matching fails on a colon.
LITERAL_PATHS = {"__globPaths__": "false"}

MAX_FILE_BYTES = 128 << 20  # a file's checksum is computed in one task's memory
GROUP_BYTES = 16 << 20
ROWS_A_BATCH = 8192
DRAFTS = "_temporary"


def write_tables(tables: Mapping[Location, AnyTable], dim: int = 0, floats: bool = True, append: bool = False) -> None:
    """Write new folders, or add to them. Tables that are columns of one `TaskTable` take one job between them.

    With `floats`, skip the dictionary and compression. `dim` is that of the vectors in a row, which holds up to three.
    """
    options = {"compression": "none", "parquet.enable.dictionary": "false"} if floats else {}
    options["maxRecordsPerFile"] = str(MAX_FILE_BYTES // (ROW_BYTES + 12 * dim))
    jobs: dict[object, dict[Location, TaskTable]] = {}
    with task_errors():
        for folder, table in tables.items():
            if isinstance(folder, DirectLocation if isinstance(table, TaskTable) else ObjectLocation):
                table = as_task_table(table)
                jobs.setdefault(table.make, {})[folder] = table
            else:
                as_frame(table).write.options(**options).mode("append" if append else "error").parquet(folder.uri)
        for together in jobs.values():
            _write_from_tasks(together, floats, append)


def read_parquet(spark: SparkSession, folder: Location) -> DataFrame:
    if isinstance(folder, ObjectLocation):
        return as_frame(_read_in_tasks(spark, folder))
    with task_errors():
        return spark.read.options(**LITERAL_PATHS).parquet(folder.uri)


def read_rows(spark: SparkSession, folder: Location) -> TaskTable:
    """For Python's tasks, which read the files themselves where they can."""
    if isinstance(folder, DirectLocation):
        return _read_in_tasks(spark, folder)
    return as_task_table(read_parquet(spark, folder))


def parquet_names(folder: Location) -> list[str]:
    return sorted(name for name in folder.names() if name.endswith(".parquet") and name[0] not in "._")


@dataclass(frozen=True)
class FileGroups:
    """Parquet files in groups, of which task K reads group K, whatever other bundles it gets. Tasks are sent it."""

    folder: DirectLocation | None  # None where only Hadoop reaches it, so that Spark brings a task its files
    groups: list[list[str]]  # of paths like `table/file`

    @classmethod
    def of(cls, spark: SparkSession, folder: Location, groups: list[list[str]]) -> tuple["FileGroups", DataFrame]:
        """With the bundles that the tasks need, in a partition for each group."""
        count = len(groups)
        route = number_array(partition_numbers(count))[F.col("number")].alias("route")
        if isinstance(folder, DirectLocation):
            numbers = spark.range(0, count, 1, count).select(F.col("id").cast("int").alias("number"))
            empty = numbers.select(route, "number", F.lit("").alias("kind"), F.lit(None).cast("binary").alias("data"))
            return cls(folder.absolute(), groups), empty
        listed = [{"kind": path, "number": number} for number, group in enumerate(groups) for path in group]
        numbers = distributed(spark, pa.Table.from_pylist(listed, arrow_schema("kind string, number int")))
        reader = spark.read.format("binaryFile").options(**LITERAL_PATHS)
        with task_errors():
            files = reader.load([(folder / path).uri for group in groups for path in group])
        files = files.select(F.substring_index("path", "/", -2).alias("kind"), F.col("content").alias("data"))
        brought = files.join(F.broadcast(numbers), "kind").select(route, "number", "kind", "data")
        return cls(None, groups), shuffled(count, brought)

    def _files(self, received: Received, table: str) -> Iterator[pq.ParquetFile]:
        """Those of one table in the task's group."""
        for path in self.groups[received.number]:
            if path.startswith(f"{table}/"):
                opened = (self.folder / path).reading() if self.folder else pa.BufferReader(received.data[path][0])
                with opened as source:
                    yield pq.ParquetFile(source)

    def has(self, received: Received, table: str) -> bool:
        return any(path.startswith(f"{table}/") for path in self.groups[received.number])

    def read(self, received: Received, table: str, columns: list[str] | None = None) -> pa.Table:
        """By batches: a whole column of vectors takes more memory to decode, and three times as long."""
        parts = [pa.table(batch) for batch in self.batches(received, table, columns)]
        parts = parts or [file.read(columns) for file in self._files(received, table)]  # no rows, but their schema
        return pa.concat_tables(parts, promote_options="permissive").combine_chunks()

    def batches(self, received: Received, table: str, columns: list[str] | None = None) -> Batches:
        for file in self._files(received, table):
            yield from file.iter_batches(ROWS_A_BATCH, columns=columns)


def _write_from_tasks(tables: Mapping[Location, TaskTable], floats: bool, append: bool) -> None:
    """In one Spark job. The tables are columns of the same one. A file is named by its partition, as in Spark."""
    first = next(iter(tables.values()))
    schemas = {location: to_arrow_schema(one.schema) for location, one in tables.items()}
    make = first.make
    names = list(dict.fromkeys(name for table in tables.values() for name in table.columns))
    drafts = {location: location.absolute() / DRAFTS for location in tables}

    def write(batches: Batches) -> list[list[str]]:
        with ExitStack() as stack:
            writers = [
                stack.enter_context(_Drafts(drafts[location], schema, floats, partition_number()))
                for location, schema in schemas.items()
            ]
            for made in make(batches, names):
                for writer in writers:
                    writer.add(made)
        return [writer.names for writer in writers]

    for location in tables:
        require(append or not location.exists(), f"{location} exists already")
    try:
        for location in tables:
            drafts[location].make_folder()
        written = run_on_partitions(first.source, write)
        for number, (location, schema) in enumerate(schemas.items()):
            files = [name for task in written for name in task[number]]
            if not (files or append):  # so that the table has a schema
                with _Drafts(drafts[location], schema, floats, 0) as empty:
                    empty.flush()
                files = empty.names
            _commit(drafts[location], files, location)
    finally:
        for folder in drafts.values():
            with suppress(PsembedError, OSError):  # readers skip it
                folder.remove()


def _read_in_tasks(spark: SparkSession, folder: DirectLocation) -> TaskTable:
    """A task for each file."""
    sizes = folder.absolute().parquet_files()
    require(files := list(sizes), f"{folder} holds no table")
    with files[0].reading_parquet() as first:
        schema = cast(StructType, nullable(from_arrow_schema(first.schema_arrow)))
    stored = to_arrow_schema(schema)

    def read(batches: Batches, names: Sequence[str]) -> Batches:
        wanted = pa.schema([stored.field(name) for name in names])
        for file in (files[number] for batch in batches for number in batch[0].to_pylist()):
            with file.reading_parquet() as parquet:
                for rows in parquet.iter_batches(ROWS_A_BATCH, columns=names):
                    yield pa.record_batch([rows[name] for name in names], schema=wanted)

    # Spark takes a table to be as large as the range that it comes from, and would broadcast a small one.
    stride = max(sizes.values()) // 16 + 1
    numbers = spark.range(0, len(files) * stride, 1, len(files)).where(f"id % {stride} = 0")
    source = numbers.selectExpr(f"id div {stride}")
    return TaskTable(at_hand(source, pa.table({"number": [0]})) if len(files) == 1 else source, read, schema)


def _commit(drafts: Location, files: list[str], folder: Location) -> None:
    in_threads(lambda name: (drafts / name).move_over(folder / name), files, 16)
    (folder / "_SUCCESS").replace("")


class _Drafts(ExitStack):
    """One task's files of one table."""

    def __init__(self, folder: Location, schema: pa.Schema, floats: bool, partition: int) -> None:
        super().__init__()
        self._partition = partition
        self._folder = folder
        self._schema = schema
        self._floats = floats
        self._held: list[pa.RecordBatch] = []
        self._writer: pq.ParquetWriter | None = None
        self._file = self.enter_context(ExitStack())
        self._bytes = 0
        self.names: list[str] = []
        self.push(lambda failure, *_: None if failure or not self._held else self.flush())

    def add(self, made: Columns) -> None:
        self._held.append(pa.record_batch([made[name] for name in self._schema.names], schema=self._schema))
        if sum(batch.nbytes for batch in self._held) >= GROUP_BYTES:
            self.flush()

    def flush(self) -> None:
        rows = pa.Table.from_batches(self._held, self._schema)
        self._held = []
        if self._writer is None or self._bytes + rows.nbytes > MAX_FILE_BYTES:
            self._file.close()
            self.names.append(f"part-{self._partition:05}-{len(self.names):03}-{uuid.uuid4()}.parquet")
            file = self._folder / self.names[-1]
            self._writer = self._file.enter_context(file.writing_parquet(self._schema, self._floats))
            self._bytes = 0
        self._writer.write_table(rows)
        self._bytes += rows.nbytes
