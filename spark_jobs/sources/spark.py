"""The reader's passes as Spark jobs, and the inputs that only Spark can open: Hadoop's files, tables and queries.

A pass is one job. Its tasks parse as `reader` does, and Spark caches their rows as Arrow's bytes, beside their figures.
"""

import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from operator import itemgetter
from typing import Any, Self
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark import cloudpickle
from pyspark.errors import PySparkException
from pyspark.sql import Column, DataFrame, SparkSession, Window
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_schema, from_arrow_type

from psembed.errors import InputError, require
from psembed.runs.storage.objects import has_client
from psembed.spark_jobs.engine.failures import explained
from psembed.spark_jobs.engine.internals import arrow_type, collected, distributed, is_remote
from psembed.spark_jobs.engine.tasks import Batches, TaskTable, as_frame, partitions_for, slots, union_of
from psembed.spark_jobs.sources import SourceSettings
from psembed.spark_jobs.sources.columnar import COLUMNAR, batch_of, fields_of, merged, parquet_schema
from psembed.spark_jobs.sources.files import HEAD_BYTES, Storage, each, literal, short_name
from psembed.spark_jobs.sources.reader import Parse, Reader, Rows, Scan, parsed
from psembed.spark_jobs.sources.tables import (
    BATCH_ROWS,
    PIECE_BYTES,
    SAMPLE_ROWS,
    Batch,
    Field,
    Figures,
    File,
    Files,
    Source,
    Table,
)
from psembed.spark_jobs.sources.text import BLOCK_BYTES, Decode, blocks_of, is_utf8

LEAST_PIECE_BYTES = 4 << 20  # fewer are parsed sooner than a second task starts
_SLICE_BYTES = 4096  # Spark hands a task 10,000 rows at once, whatever their size
_CACHED = pa.schema({"slice": pa.binary(), "figures": pa.binary()})
_NO_DELIMITER = "\uffff"  # a code point that Unicode keeps out of text


@dataclass(frozen=True)
class Frame:
    """A source whose rows or lines Spark hands to the tasks."""

    name: str
    select: Callable[[Sequence[Field], bool], DataFrame]
    read: Callable[[Sequence[Field], Batches], Iterator[Batch]]
    local: Source | None = None  # the same rows, if this process has them

    def tasks(self, fields: Sequence[Field], whole: bool) -> list[Callable[[], Iterator[Batch]]]:
        return [partial(self._here, fields, self.select(fields, whole))]

    def first_rows(self, fields: Sequence[Field]) -> Iterator[Batch]:
        if self.local:
            return self.local.first_rows(fields)
        return self._here(fields, self.select(fields, False).limit(SAMPLE_ROWS))

    def _here(self, fields: Sequence[Field], frame: DataFrame) -> Iterator[Batch]:
        with explained(self.name):
            return self.read(fields, iter(collected(frame).combine_chunks().to_batches(BATCH_ROWS)))


class SparkReader(Reader):
    """Without `cache`, each use of a pass's rows reads them again. A `with` block that fails releases the cache."""

    def __init__(self, spark: SparkSession, cache: bool) -> None:
        super().__init__(lambda: spark)
        self.spark = spark
        self.cache = cache
        self.cached: list[DataFrame] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure:
            self.release()

    frame = staticmethod(as_frame)

    @cached_property
    def hadoop(self) -> "Hadoop":
        return Hadoop(self.spark)

    def _storage_for(self, path: str) -> tuple[Any, str]:
        """A path with no scheme is on the cluster's default file system. Tasks open local files by themselves."""
        try:
            uri = self.hadoop.qualified(path)
        except InputError:
            if has_client(path):
                return super()._storage_for(path)
            raise
        return Storage() if uri.startswith("file:") else self.hadoop, uri

    def query(self, settings: SourceSettings) -> Table:
        if settings.table is not None:
            with explained(f"--table {settings.table}", any_failure=True):
                return self.table(settings.table, self.spark.table(settings.table), "a catalog table")
        with explained("the --sql query", any_failure=True):
            return self.table("the query", self.spark.sql(str(settings.sql)), "Spark SQL")

    def table(self, name: str, rows: Rows, description: str = "a Spark DataFrame") -> Table:
        if isinstance(rows, pa.Table):
            table = super().table(name, rows)
            table.source = Frame(name, partial(self._distributed, table.source, len(rows)), _read_rows, table.source)
            return table
        frame = as_frame(rows)
        require(not frame.isStreaming, "the DataFrame is a stream; pass a batch DataFrame")
        names = frame.columns
        frame = frame.toDF(*(f"c{i}" for i in range(len(names))))
        frame = frame.select(*map(_for_arrow, frame.schema))
        kinds = [pa.field(column, arrow_type(one.dataType)) for column, one in zip(names, frame.schema, strict=True)]
        return Table(
            name, Frame(name, lambda fields, _: frame.select(_keys(fields)), _read_rows), fields_of(kinds), description
        )

    def _distributed(self, source: Any, count: int, fields: Sequence[Field], whole: bool) -> DataFrame:
        """Cut off from its plan, in which Spark would keep the rows and evaluate each query on the driver."""
        batches = [
            pa.record_batch([batch[one] for one in fields], _keys(fields)) for batch in source.first_rows(fields)
        ]
        frame = distributed(self.spark, pa.Table.from_batches(batches))
        return frame.coalesce(partitions_for(self.spark, count)).localCheckpoint(eager=False)

    def _pass(self, name: str, scans: Sequence[Scan], whole: bool) -> tuple[Rows, Figures]:
        with explained(name):
            cached = union_of(self._parsed(scan, whole) for scan in scans)
            if self.cache:
                self.cached.append(cached.persist())
            found = cached.where("figures is not null").select("figures").collect()
        figures = Figures()
        for (own,) in found:
            figures.absorb(_unpickled(own))
        return _cached_rows(cached, figures.get("schema", pa.schema([]))), figures

    def retyped(self, rows: TaskTable, columns: Sequence[str], kind: pa.DataType) -> TaskTable:
        """The result of a pass, with these columns cast straight from the form in which they are cached."""
        kinds = {one.name: kind if one.name in columns else arrow_type(one.dataType) for one in rows.schema}
        return _cached_rows(rows.source, pa.schema(kinds))

    def _parsed(self, scan: Scan, whole: bool) -> DataFrame:
        source: Any = scan.table.source
        if isinstance(source, Files):
            total = sum(file.end for file in source.files)
            each_slot = total // slots(self.spark)
            share = each_slot // (each_slot // PIECE_BYTES + 1) + 1  # so that the slots finish together
            tasks = source.tasks(scan.fields, whole, max(share, LEAST_PIECE_BYTES))
            # Spark takes a table to be as large as the range that it comes from, and would broadcast a small one.
            stride = total // len(tasks) // 16 + 1
            frame = self.spark.range(0, len(tasks) * stride, 1, len(tasks)).where(f"id % {stride} = 0")

            def read(batches: Batches) -> Iterator[Batch]:
                numbers = [number // stride for batch in batches for number in batch[0].to_pylist()]
                return (batch for number in numbers for batch in tasks[number]())

        else:
            frame = source.select(scan.fields, whole)
            read = partial(source.read, scan.fields)
        task = partial(_to_cache, scan.table.name, read, scan.parse)
        vars(task)["nonce"] = uuid.uuid4()  # or Spark might answer from an earlier read of a file that has changed
        return frame.mapInArrow(task, from_arrow_schema(_CACHED))

    def release(self, *rows: Rows) -> None:
        for frame in [one.source for one in rows] or list(self.cached):
            self.cached[:] = [other for other in self.cached if other is not frame]
            frame.unpersist()

    def lookup(self, rows: Rows, column: str, other: Rows, key: str, value: str, name: str) -> Rows:
        found = as_frame(other).select(F.col(key).alias("_key"), F.col(value).alias(name))
        return as_frame(rows).join(found, F.col(column).cast("string") == F.col("_key"), "left").drop("_key")

    def where(self, rows: Rows, column: str, value: str | None, becomes: str | None) -> Rows:
        found = as_frame(rows).where(F.col(column).eqNullSafe(F.lit(value)))
        return found.withColumn(column, F.lit(becomes).cast("string"))

    def grouped(self, rows: Rows, keys: list[str], **extremes: tuple[str, str]) -> Rows:
        columns = [getattr(F, extreme)(column).alias(name) for name, (column, extreme) in extremes.items()]
        return as_frame(rows).groupBy(keys).agg(*columns) if columns else as_frame(rows).select(keys).distinct()

    def lagged(self, rows: Rows, key: str, order: list[str], **earlier: str) -> Rows:
        window = Window.partitionBy(key).orderBy(*order)
        return as_frame(rows).withColumns({name: F.lag(column).over(window) for name, column in earlier.items()})

    def shared(self, rows: Rows, column: str, other: Rows, key: str) -> tuple[int, Any]:
        own = as_frame(rows.select(column))
        both = own.intersect(as_frame(other.select(key)).select(F.col(key).cast(own.schema[0].dataType)))
        count, least = both.agg(F.count(column), F.min(column)).collect()[0]
        return count, least


def _to_cache(name: str, read: Callable[[Batches], Iterator[Batch]], parse: Parse, batches: Batches) -> Batches:
    """Each table of rows is cut into slices, of which only the last is short. A bad input is not tried again."""
    figures: Any = Figures()
    try:
        for rows in parsed(name, read(batches), parse, figures):
            sink = pa.BufferOutputStream()
            with pa.ipc.new_stream(sink, rows.schema) as writer:
                writer.write(rows)
            data = sink.getvalue()
            offsets = np.append(np.arange(0, len(data) + 1, _SLICE_BYTES), len(data)).astype(np.int32)
            slices = pa.Array.from_buffers(pa.binary(), len(offsets) - 1, [None, pa.py_buffer(offsets), data])
            yield pa.record_batch([slices, pa.nulls(len(slices), pa.binary())], schema=_CACHED)
    except InputError as error:
        figures = error
    yield pa.record_batch([[None], [cloudpickle.dumps(figures)]], schema=_CACHED)


def _cached_rows(cached: DataFrame, schema: pa.Schema) -> TaskTable:
    return TaskTable(cached, partial(_from_cache, schema), from_arrow_schema(schema, prefer_timestamp_ntz=True))


def _from_cache(schema: pa.Schema, batches: Batches, names: Sequence[str]) -> Batches:
    wanted = pa.schema(map(schema.field, names))
    held = []
    for batch in batches:
        for data, figures in zip(batch["slice"].to_pylist(), batch["figures"].to_pylist(), strict=True):
            if figures:
                _unpickled(figures)  # a lost partition is read again, from a file that may have changed
                continue
            held.append(data)
            if len(data) < _SLICE_BYTES:
                yield from filter(
                    len, pa.ipc.open_stream(b"".join(held)).read_all().select(names).cast(wanted).to_batches()
                )
                held = []


def _unpickled(figures: bytes) -> Figures:
    if isinstance(found := cloudpickle.loads(figures), InputError):
        raise found
    return found


def _keys(fields: Sequence[Field]) -> list[str]:
    return [f"c{field.position}" for field in fields]


def _read_rows(fields: Sequence[Field], batches: Batches) -> Iterator[Batch]:
    return (batch_of(rows, dict(zip(fields, _keys(fields), strict=True))) for rows in batches)


def _for_arrow(column: T.StructField) -> Column:
    """A vector of Spark ML becomes a list, and a type that Arrow lacks becomes text."""
    if type(column.dataType).__name__ == "VectorUDT":
        from pyspark.ml.functions import vector_to_array

        return vector_to_array(F.col(column.name)).alias(column.name)
    with suppress(PySparkException):
        if column.dataType.typeName() != "variant" and arrow_type(column.dataType):
            return F.col(column.name)
    return F.col(column.name).cast("string")


def _as_hadoop_prints(uri: str) -> str:
    return unquote(uri).replace(":///", ":/", 1)


def _by_file(files: dict[str, File], batches: Batches) -> Iterator[tuple[File, Batches]]:
    """The runs of rows with one `path`. The first from a file has its `start`, and no later one does."""

    def runs() -> Iterator[tuple[tuple[str, int], pa.RecordBatch]]:
        for rows in filter(len, batches):
            moved = (pc.not_equal(rows[name][1:], rows[name][:-1]) for name in ("path", "start"))
            firsts = [0, *(first + 1 for first in pc.indices_nonzero(pc.or_(*moved)).to_pylist())]
            for first, end in zip(firsts, [*firsts[1:], len(rows)], strict=True):
                yield (rows["path"][first].as_py(), rows["start"][first].as_py()), rows[first:end]

    for (path, start), run in groupby(runs(), itemgetter(0)):
        yield files[_as_hadoop_prints(path)]._replace(start=start), map(itemgetter(1), run)


class Hadoop(Storage):
    """The file systems that the session has configured. Spark Connect has no Hadoop, and can only ask Spark to read."""

    direct = False

    def __init__(self, spark: SparkSession) -> None:
        self.spark = spark
        self._jvm: Any = None if is_remote(spark) else spark._jvm
        self._conf = self._jvm and spark._jsparkSession.sessionState().newHadoopConf()

    def _path(self, path: str) -> tuple[Any, Any]:
        parsed = getattr(self._jvm, "org.apache.hadoop.fs.Path")(path)
        return parsed.getFileSystem(self._conf), parsed

    def qualified(self, argument: str) -> str:
        """Through Spark Connect, a path with no scheme is on a disk that the cluster shares with the client."""
        if not self._jvm:
            return super().qualified(argument)
        with explained(argument, any_failure=True):
            system, path = self._path(argument)
            return system.makeQualified(path).toString()

    def _listing(self, patterns: list[str], below: bool) -> list[str] | None:
        try:
            with explained(patterns[0], any_failure=True):
                found = self.spark.read.load(patterns, "binaryFile", recursiveFileLookup=below).inputFiles()
        except InputError as error:
            if "PATH_NOT_FOUND" in str(error.__cause__):
                return None
            raise
        return list(map(_as_hadoop_prints, found))

    def exists(self, path: str) -> bool:
        if not self._jvm:
            return self._listing([literal(path)], False) is not None
        with explained(path, any_failure=True):
            system, parsed = self._path(path)
            return system.exists(parsed)

    def glob(self, pattern: str) -> list[str]:
        """The matches that hold a file which Spark reads."""
        depth = pattern.count("/") + 1
        return sorted({"/".join(file.split("/")[:depth]) for file in self._listing([pattern], True) or ()})

    def sizes(self, matches: Sequence[str]) -> dict[str, int]:
        """Spark splits the files, so their sizes are not asked for."""
        return dict.fromkeys(self._listing(list(map(literal, matches)), True) or (), 1)

    def head(self, path: str) -> bytes:
        with explained(path, any_failure=True):
            if self._jvm:
                streams = getattr(self._jvm, "org.apache.spark.sql.execution.datasources.CodecStreams")
                with closing(streams.createInputStream(self._conf, self._path(path)[1])) as stream:
                    return self._read(stream, HEAD_BYTES)
            lines = self.spark.read.text(literal(path), lineSep="\n").where("_metadata.file_block_start = 0")
            start = lines.select(F.substring(F.col("value").cast("binary"), 1, HEAD_BYTES))
            for count in 256, 8192, HEAD_BYTES + 1:
                found = [bytes(row[0]) for row in start.take(count)]
                if len(head := b"\n".join(found)) >= HEAD_BYTES or len(found) < count:
                    break
        # The reader drops a last \n, which in big-endian UTF-16 is half a character.
        return (head + b"\n" * (len(head) % 2))[:HEAD_BYTES]

    def _read(self, stream: Any, most: int) -> bytes:
        """Spark 3.5 may run on Java 8, whose streams lack a call for this."""
        commons = self._jvm.org.apache.commons.io
        return bytes(commons.IOUtils.toByteArray(commons.input.BoundedInputStream(stream, most)))

    def _load(self, paths: Sequence[str], format: str, schema: Any = None, **options: Any) -> DataFrame:
        """It skips no file, whatever the session's defaults."""
        options |= {"ignoreCorruptFiles": False, "ignoreMissingFiles": False, "recursiveFileLookup": True}
        return self.spark.read.load(list(map(literal, paths)), format, schema, **options)

    def text(self, files: list[File], decode: Decode, encoding: str) -> Frame:
        paths = {file.path: file for file in files}

        def select(fields: Sequence[Field], whole: bool) -> DataFrame:
            if is_utf8(encoding):
                lines = self._load(list(paths), "text")
            else:  # only the CSV reader takes an encoding
                lines = self._load(
                    list(paths), "csv", "value string", sep=_NO_DELIMITER, quote="", encoding=encoding, multiLine=True
                )
            lines = lines.selectExpr(
                "binary(coalesce(value, '')) as line",
                "_metadata.file_path as path",
                "_metadata.file_block_start as start",
            )
            if whole:
                numbered = lines.withColumn("place", F.monotonically_increasing_id()).repartition("path")
                lines = numbered.sortWithinPartitions("path", "start", "place").selectExpr("line", "path", "0 as start")
            return lines

        def read(fields: Sequence[Field], batches: Batches) -> Iterator[Batch]:
            for file, run in _by_file(paths, batches):
                texts = (b"\n".join([*rows["line"].to_pylist(), b""]) for rows in run)
                chunks = (data[at : at + BLOCK_BYTES] for data in texts for at in range(0, len(data), BLOCK_BYTES))
                own = [one for one in fields if one.position not in file.constants]
                yield from file.completed(decode(blocks_of(chunks, short_name(file.path)), file, own))

        return Frame(short_name(files[0].path), select, read)

    def schema(self, paths: list[str], format: str) -> pa.Schema:
        """From Parquet's footers if Spark lacks a type, or cannot merge the files' types."""
        try:
            with explained(f"{short_name(paths[0])} ({COLUMNAR[format]})", any_failure=True):
                frame = self._load(paths, format, mergeSchema=True)
                return pa.schema({one.name: arrow_type(one.dataType) for one in frame.schema})
        except InputError as error:
            if format != "parquet" or not re.search("PARQUET_TYPE|Parquet type|CANNOT_MERGE", str(error.__cause__)):
                raise
        return merged([parquet_schema(pa.BufferReader(b"PAR1" + end)) for _, end in each(self._footer, paths) if end])

    def _footer(self, path: str) -> bytes:
        with explained(path, any_failure=True):
            if not self._jvm:
                digits = ", ".join(f"hex(substring(content, {place}, 1))" for place in range(-5, -9, -1))
                end = f"substring(content, -(int(conv(concat({digits}), 16, 10)) + 8))"
                return b"".join(row[0] for row in self._load([path], "binaryFile").selectExpr(end).collect())
            system, parsed = self._path(path)
            size = system.getFileStatus(parsed).getLen()
            with closing(system.open(parsed)) as stream:
                stream.seek(max(size - 8, 0))
                length = min(int.from_bytes(self._read(stream, 4), "little") + 8, size)
                stream.seek(size - length)
                return self._read(stream, length)

    def columnar(self, files: list[File], format: str, stored: pa.Schema) -> Frame:
        paths = {file.path: file for file in files}
        constant = set(files[0].constants)

        def select(fields: Sequence[Field], whole: bool) -> DataFrame:
            own = [one for one in fields if one.position not in constant]
            schema = T.StructType(
                [T.StructField(stored[one.position].name, _stored_type(stored[one.position].type)) for one in own]
            )
            places = ["_metadata.file_path", "0"] if constant else []
            return (
                self._load(list(paths), format, schema)
                .selectExpr("*", *places)
                .toDF(*_keys(own), *["path", "start"][: len(places)])
            )

        def read(fields: Sequence[Field], batches: Batches) -> Iterator[Batch]:
            own = [one for one in fields if one.position not in constant]
            for file, run in _by_file(paths, batches) if constant else [(File("", 0), batches)]:
                yield from file.completed(_read_rows(own, map(partial(_restored, stored), run)))

        return Frame(short_name(files[0].path), select, read)


def _stored_type(kind: pa.DataType) -> T.DataType:
    """The type as which Spark can read a column of Parquet."""
    if kind == pa.uuid():
        return T.BinaryType()
    if pa.types.is_timestamp(kind) and kind.unit == "ns":
        return T.LongType()
    return from_arrow_type(fields_of([pa.field("", kind)])[0].type, prefer_timestamp_ntz=True)


def _restored(stored: pa.Schema, rows: pa.RecordBatch) -> pa.RecordBatch:
    kinds = {f"c{i}": pa.binary(16) if kind == pa.uuid() else kind for i, kind in enumerate(stored.types)}
    return rows.cast(pa.schema({one.name: kinds.get(one.name, one.type) for one in rows.schema}))
