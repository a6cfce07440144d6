"""Spark's reading and writing of the Parquet folders that psembed owns."""

from collections.abc import Mapping

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from psembed.runs.storage.objects import ObjectPlace
from psembed.runs.storage.places import DirectPlace, Place
from psembed.spark_jobs.engine.task_files import MAX_FILE_BYTES, read_in_tasks, write_by_value, write_from_tasks
from psembed.spark_jobs.engine.task_tables import AnyTable, TaskTable, as_frame, as_task_table
from psembed.spark_jobs.engine.tasks import task_errors

ROW_BYTES = 64  # that a row's ids and numbers are taken to fit
# Spark would take a path to read for a pattern. Escaping is no help, since Hadoop's matching fails on a colon.
LITERAL_PATHS = {"__globPaths__": "false"}


def write_tables(tables: Mapping[Place, AnyTable], dim: int) -> None:
    """New folders of vectors. Those that are columns of one `TaskTable` take one job between them."""
    jobs: dict[object, dict[DirectPlace, TaskTable]] = {}
    for folder, table in tables.items():
        if isinstance(table, TaskTable) and isinstance(folder, DirectPlace):
            jobs.setdefault(table.make, {})[folder] = table
        else:
            write_parquet(as_frame(table), folder, dim=dim)
    with task_errors():
        for together in jobs.values():
            write_from_tasks(together)


def write_parquet(
    frame: DataFrame,
    folder: Place,
    *,
    floats: bool = True,
    append: bool = False,
    one_file_for: str | None = None,
    dim: int = 0,
) -> None:
    """Write a new folder, or add to one. With `floats`, skip the dictionary and compression, which only cost time.

    `one_file_for` is a column that `frame` is partitioned by. Each of its values gets a subfolder with a single file.
    `dim` is that of the vectors in a row, which holds up to three.
    """
    if isinstance(folder, ObjectPlace):
        with task_errors():
            if one_file_for:
                write_by_value(frame, folder, one_file_for)
            else:
                write_from_tasks({folder: as_task_table(frame)}, floats, append)
        return
    options = {"compression": "none", "parquet.enable.dictionary": "false"} if floats else {}
    writer = frame.write.options(**options).mode("append" if append else "error")
    if one_file_for:
        writer = writer.partitionBy(one_file_for).option("maxRecordsPerFile", 0)
    else:
        writer = writer.option("maxRecordsPerFile", MAX_FILE_BYTES // (ROW_BYTES + 12 * dim))
    with task_errors():
        writer.parquet(folder.uri)


def read_parquet(spark: SparkSession, folder: Place, file_column: str | None = None) -> DataFrame:
    """`file_column` is added, with the name of each row's file."""
    if isinstance(folder, ObjectPlace):
        return read_in_tasks(spark, folder, file_column)
    with task_errors():
        table = spark.read.options(**LITERAL_PATHS).parquet(folder.uri)
    return table.withColumn(file_column, F.col("_metadata.file_name")) if file_column else table
