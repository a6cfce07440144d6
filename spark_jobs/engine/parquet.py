"""Spark's reading and writing of the Parquet folders that psembed owns."""

from pyspark.sql import DataFrame, SparkSession

from psembed.runs.storage.places import Place
from psembed.spark_jobs.engine.tasks import task_errors

# A file's checksum is computed in one task's memory. A row's ids and numbers are taken to fit ROW_BYTES.
MAX_FILE_BYTES, ROW_BYTES = 128 << 20, 64
# Spark would take a path to read for a pattern. Escaping is no help, since Hadoop's matching fails on a colon.
LITERAL_PATHS = {"__globPaths__": "false"}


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
    options = {"compression": "none", "parquet.enable.dictionary": "false"} if floats else {}
    writer = frame.write.options(**options).mode("append" if append else "error")
    if one_file_for:
        writer = writer.partitionBy(one_file_for).option("maxRecordsPerFile", 0)
    else:
        writer = writer.option("maxRecordsPerFile", MAX_FILE_BYTES // (ROW_BYTES + 12 * dim))
    with task_errors():
        writer.parquet(folder.uri)


def read_parquet(spark: SparkSession, folder: Place) -> DataFrame:
    with task_errors():
        return spark.read.options(**LITERAL_PATHS).parquet(folder.uri)
