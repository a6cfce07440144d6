"""Spark's reading and writing of the Parquet folders that psembed owns."""

import re

from pyspark.sql import DataFrame, SparkSession

from psembed.runs.storage.places import Place
from psembed.spark_jobs.engine.tasks import task_errors


def write_parquet(
    frame: DataFrame, folder: Place, *, floats: bool = True, append: bool = False, one_file_for: str | None = None
) -> None:
    """Write a new folder, or add to one. With `floats`, skip the dictionary and compression, which only cost time.

    `one_file_for` is a column that `frame` is partitioned by. Each of its values gets a subfolder with a single file.
    """
    options = {"compression": "none", "parquet.enable.dictionary": "false"} if floats else {}
    writer = frame.write.options(**options).mode("append" if append else "error")
    if one_file_for:
        writer = writer.partitionBy(one_file_for).option("maxRecordsPerFile", 0)
    with task_errors():
        writer.parquet(folder.uri)


def read_parquet(spark: SparkSession, folder: Place) -> DataFrame:
    """Hadoop takes a path to read for a pattern, so its special characters are escaped."""
    return spark.read.parquet(re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", folder.uri))
