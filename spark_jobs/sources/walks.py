"""Reads stored walks, or any other sequences of ids."""

from collections.abc import Sequence

from pyspark.sql import DataFrame, SparkSession


def read_walks(spark: SparkSession, inputs: Sequence[str]) -> DataFrame:
    frame = spark.read.parquet(*inputs)
    return frame.select([name for name in ("walk", "types") if name in frame.columns])
