"""Spark's reading and writing of the Parquet folders that psembed owns."""

import re

from pyspark.sql import DataFrame, SparkSession

from psembed.spark_jobs.storage import Place
from psembed.spark_jobs.tasks import task_errors


def write_parquet(frame: DataFrame, folder: Place, *, floats: bool = True) -> None:
    """Write a new folder. With `floats`, skip the dictionary and compression, which only cost time on vectors."""
    options = {"compression": "none", "parquet.enable.dictionary": "false"} if floats else {}
    with task_errors():
        frame.write.options(**options).parquet(folder.uri)


def read_parquet(spark: SparkSession, folder: Place) -> DataFrame:
    """Hadoop takes a path to read for a pattern, so its special characters are escaped."""
    return spark.read.parquet(re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", folder.uri))
