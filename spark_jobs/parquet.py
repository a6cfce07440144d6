"""Spark's reading and writing of the Parquet folders that psembed owns."""

import re
from pathlib import Path

from pyspark.sql import DataFrame, SparkSession

from psembed.spark_jobs.tasks import task_errors


def write_parquet(frame: DataFrame, folder: Path, *, floats: bool = True) -> None:
    """Write a new folder. With `floats`, skip the dictionary and compression, which only cost time on vectors."""
    options = {"compression": "none", "parquet.enable.dictionary": "false"} if floats else {}
    with task_errors():
        frame.write.options(**options).parquet(f"file:{folder.absolute()}")


def read_parquet(spark: SparkSession, folder: Path) -> DataFrame:
    """Hadoop takes a path to read for a pattern, so its special characters are escaped."""
    return spark.read.parquet("file:" + re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", str(folder.absolute())))
