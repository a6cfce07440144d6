"""Reads an input into checked edge rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from psembed.psserver.errors import InputError
from psembed.spark_jobs.sources.settings import SourceSettings


@dataclass
class EdgeTable:
    rows: DataFrame
    name: str
    weighted: bool
    typed: bool
    symmetric: bool
    understood: list[str]
    rows_read: int
    rows_kept: int
    dropped: dict[str, int]
    latest_time: float | None

    def release(self) -> None:
        self.rows.unpersist()


def read_edges(spark: SparkSession, inputs: Sequence[str] | DataFrame, settings: SourceSettings) -> EdgeTable:
    if isinstance(inputs, DataFrame):
        frame, name = inputs, "the DataFrame"
    else:
        name = inputs[0].rstrip("/").rsplit("/", 1)[-1]
        if ".csv" in name or ".tsv" in name:
            frame = spark.read.csv(list(inputs), header=True, sep="\t" if ".tsv" in name else ",", escape='"')
        else:
            frame = spark.read.parquet(*inputs)
    weighted, timed = "weight" in frame.columns, "time" in frame.columns
    typed = settings.src_type is not None
    columns = [F.col("src"), F.col("dst"), (F.col("weight") if weighted else F.lit(1)).cast("double").alias("weight")]
    if timed:
        columns.append(F.col("time").cast("double").alias("time"))
    if typed:
        columns += [F.lit(settings.src_type).alias("src_type"), F.lit(settings.dst_type).alias("dst_type")]
    rows = frame.select(columns).persist()
    count, latest = rows.agg(F.count("*"), F.max("time") if timed else F.lit(None)).collect()[0]
    if not count:
        raise InputError(f"{name}: there are no rows")
    return EdgeTable(rows, name, weighted, typed, False, [f"{name}: src, dst"], count, count, {}, latest)
