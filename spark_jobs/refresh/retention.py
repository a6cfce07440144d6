"""Nodes that the previous run had and the new graph lacks: counted, and kept for some refreshes as they were."""

from typing import NamedTuple

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from psembed.runs.storage.places import Place
from psembed.spark_jobs.engine.parquet import read_parquet, write_parquet
from psembed.spark_jobs.engine.versions import (
    nullable,
    try_cast,
)

TABLES = "embeddings", "state"


class Turnover(NamedTuple):
    before: int  # nodes of the previous graph
    new: int  # of the new graph, with no vector in the previous run
    departed: int  # of the previous graph
    retained: int  # kept with no edge now, whenever they left


def text_key(table: DataFrame) -> Column:
    """A node's key, equal between two runs whether their ids are text or any kind of integer."""
    kind = F.col("type") if "type" in table.columns else F.lit("")
    return F.struct(kind.alias("type"), F.col("id").cast("string").alias("id")).alias("text_key")


def with_absence(state: DataFrame) -> DataFrame:
    """`absent` counts the refreshes since a node was last in the graph."""
    return state if "absent" in state.columns else state.withColumn("absent", F.lit(0))


def retain_departed(folder: Place, previous: Place, spark: SparkSession, refreshes: int) -> Turnover:
    """Add the nodes that have been absent for up to `refreshes` to the tables in `folder`."""
    state = with_absence(read_parquet(spark, previous / "state"))
    tables = {name: read_parquet(spark, folder / name) for name in TABLES}
    current = tables["embeddings"].select(text_key(tables["embeddings"]), F.lit(True).alias("present"))
    both = state.select(text_key(state), "absent").join(current, "text_key", "full")
    text, id_type = F.col("text_key")["id"], tables["embeddings"].schema["id"].dataType
    absent, gone = F.col("absent"), F.col("present").isNull()
    stays = gone & (absent < refreshes) & (try_cast(text, id_type).cast("string") == text)
    counts = both.agg(*map(F.count_if, (absent == 0, absent.isNull(), gone & (absent == 0), stays)))
    turnover = Turnover(*counts.collect()[0])
    if turnover.retained:
        staying = both.where(stays).select("text_key", (absent + 1).alias("absence"))
        for name, own in reversed(tables.items()):  # `staying` reads the embeddings, so those change last
            old = read_parquet(spark, previous / name)
            values = {column: F.col(column) for column in old.columns} | {"id": text, "absent": F.col("absence")}
            columns = [values.get(f.name, F.lit(None)).cast(nullable(f.dataType)).alias(f.name) for f in own.schema]
            rows = old.select("*", text_key(old)).join(staying, "text_key").select(columns)
            write_parquet(rows, folder / name, append=True)
    return turnover
