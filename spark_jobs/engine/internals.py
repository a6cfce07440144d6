"""The calls that differ between Spark 3.5, Spark 4 and Spark Connect, and those that lean on Spark's internals."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from inspect import signature
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyspark import SparkContext, SparkFiles
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema, to_arrow_type
from pyspark.sql.types import ArrayType, DataType, StructField, StructType

from psembed.spark_jobs.engine import VERSION

SPARK_4 = VERSION >= (4, 0)
_ROWS_A_BATCH = 10_000


def is_remote(spark: SparkSession) -> bool:
    """Whether it is a session of Spark Connect, with no JVM beside this process."""
    return type(spark).__module__.startswith("pyspark.sql.connect")


def collected(frame: DataFrame) -> pa.Table:
    if SPARK_4:
        return frame.toArrow()
    classic: Any = frame
    batches = classic._collect_as_arrow()
    schema = to_arrow_schema(frame.schema)
    return pa.Table.from_batches(batches) if batches else schema.empty_table()


def distributed(spark: SparkSession, table: pa.Table) -> DataFrame:
    """On Spark 3.5 the batches travel as bytes, since pandas would turn integers with nulls into floats."""
    if SPARK_4:
        return spark.createDataFrame(table)
    schema = from_arrow_schema(table.schema)
    table = table.cast(arrow := to_arrow_schema(schema))
    rows = [(bytearray(batch.serialize()),) for batch in table.combine_chunks().to_batches(_ROWS_A_BATCH)]

    def read(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        return (pa.ipc.read_record_batch(value.as_buffer(), arrow) for batch in batches for value in batch[0])

    pieces = spark.sparkContext.parallelize(rows, max(1, min(len(rows), spark.sparkContext.defaultParallelism)))
    return spark.createDataFrame(pieces, "batch binary").mapInArrow(read, schema)


def arrow_type(kind: DataType) -> pa.DataType:
    """The later releases of Spark 4 must be told the zone of timestamps."""
    zone: dict[str, Any] = {"timezone": "UTC"} if "timezone" in signature(to_arrow_type).parameters else {}
    return to_arrow_type(kind, **zone)


def try_cast(column: Column, kind: DataType | str) -> Column:
    """Null where the value is not of that type, whether or not the session is in ANSI mode."""
    if SPARK_4:
        return column.try_cast(kind)
    jvm: Any = SparkContext._jvm
    plain: Any = column.cast(kind)._jc
    catalyst = jvm.org.apache.spark.sql.catalyst.expressions
    cast = plain.expr()
    tried = catalyst.Cast(cast.child(), cast.dataType(), cast.timeZoneId(), catalyst.EvalMode.TRY())
    return Column(jvm.org.apache.spark.sql.Column(tried))


def nullable(kind: DataType) -> DataType:
    if isinstance(kind, StructType):
        return StructType([StructField(field.name, nullable(field.dataType)) for field in kind])
    return ArrayType(nullable(kind.elementType)) if isinstance(kind, ArrayType) else kind


def cache_frame(frame: DataFrame, until: ExitStack) -> DataFrame:
    """The frame's rows, cached until the stack closes, behind a plan of one node. Its shuffles run at once.

    Spark walks a cached frame's whole plan again wherever that frame is read, and such plans multiply when they nest.
    Nor does it merge the small partitions of a cached plan's last shuffle, of which a cluster has 200 by default.
    `localCheckpoint` would cut the plan too, but could not recompute a lost executor's rows. Spark Connect
    cannot cut it.
    """
    if is_remote(frame.sparkSession):
        until.callback(frame.persist().unpersist)
        return frame
    spark = frame.sparkSession
    java = frame._jdf
    rows = spark._jsparkSession.internalCreateDataFrame(java.queryExecution().toRdd(), java.schema(), False)
    cached = DataFrame(rows, spark).persist()
    until.callback(cached.unpersist)
    return cached


def concurrent_tasks(spark: SparkSession) -> int:
    """The slots that the scheduler has now. Not for Spark Connect."""
    context = spark.sparkContext._jsc.sc()
    return context.maxNumConcurrentTasks(context.resourceProfileManager().defaultResourceProfile())


def executor_folder() -> Path:
    """In a task: the executor's folder for the application, which Spark removes even if the task is killed."""
    root = Path(SparkFiles._root_directory or tempfile.gettempdir())
    return root if root.is_dir() else Path(tempfile.gettempdir())
