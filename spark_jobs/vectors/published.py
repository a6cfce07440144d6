"""A published run's vectors as DataFrames."""

from functools import cached_property

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from psembed.errors import require
from psembed.runs.graph import NODES
from psembed.runs.layout import Run
from psembed.runs.reader import RunReader
from psembed.runs.storage import Location
from psembed.spark_jobs.engine.failures import explained
from psembed.spark_jobs.engine.hadoop import locate
from psembed.spark_jobs.engine.parquet import read_parquet
from psembed.spark_jobs.graph.blocks import key_hash, node_key


def node_hash(id_column: str = "id", type_column: str | None = "type") -> Column:
    """A node as one number, whether its id is text or an integer. A null type hashes like no type."""
    return key_hash(node_key(id_column, type_column), typed=type_column is not None)


def with_key(table: DataFrame) -> DataFrame:
    """A table that has `id`, and perhaps `type`, with the `node_hash` as `key`."""
    return table.withColumn("key", node_hash("id", "type" if "type" in table.columns else None))


def with_sides(rows: DataFrame, folder: Location) -> DataFrame:
    """Rows that have a `key`, with `is_source` as the run in `folder` has it, if that stores its graph."""
    if not (folder / NODES).exists():
        return rows.withColumn("is_source", F.lit(False))
    sides = with_key(read_parquet(rows.sparkSession, folder / NODES)).select("key", "is_source")
    return rows.join(sides, "key", "left").fillna(False, "is_source")


class RunVectors(RunReader):
    def __init__(self, spark: SparkSession, out: str, run_id: str | None) -> None:
        super().__init__(Run.published(locate(spark, out), run_id))
        self.spark = spark

    @property
    def whole(self) -> Column:
        """A node's vector, or its source and target vectors side by side."""
        return F.concat(*self.pair) if self.directed else F.col("vector")

    @cached_property
    def table(self) -> DataFrame:
        """`id`, `type` (null if untyped), and the vector columns."""
        folder = self.table_folder("embeddings")
        with explained(str(self.run.folder), any_failure=True):
            table = read_parquet(self.spark, folder)
        return table if self.typed else table.withColumn("type", F.lit(None).cast("string"))

    def stored(self, name: str) -> DataFrame:
        return read_parquet(self.spark, self.table_folder(name))

    @cached_property
    def counts(self) -> dict[str | None, int]:
        """The number of nodes of each type."""
        with explained(str(self.run.folder)):
            return {row[0]: row[1] for row in self.table.groupBy("type").count().collect()}

    def count(self, node_type: str | None) -> int:
        """The nodes of one type, or of all. Refuses a type that the run lacks."""
        self.check_type(node_type, self.counts)
        return sum(self.counts.values()) if node_type is None else self.counts[node_type]

    def nodes(self, node_type: str | None) -> DataFrame:
        self.check_type(node_type, self.counts)
        return self.table if node_type is None else self.table.where(F.col("type") == node_type)

    def type_of(self, rows: DataFrame, column: str, what: str, flag: str) -> str:
        """The one type that has ids in a column of text. Refuses to guess among several."""
        known = self.table.join(rows, self.table["id"].cast("string") == rows[column], "left_semi")
        types = sorted(row[0] for row in known.select("type").distinct().collect())
        require(types, f"{self.name} knows no id of {what}")
        require(len(types) == 1, f"{what} could be of the types {', '.join(types)}; pass {flag}")
        return types[0]
