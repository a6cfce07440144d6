"""A published run's vectors as DataFrames, by the part that each plays in a score."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from psembed.errors import require
from psembed.runs.storage.places import Place
from psembed.spark_jobs.engine.parquet import read_parquet
from psembed.spark_jobs.sources.failures import explained


def node_key(node_id: Column, node_type: Column) -> Column:
    """A node as one number, whatever the type of its id."""
    return F.xxhash64(node_type, node_id.cast("string"))


@dataclass(frozen=True)
class RunVectors:
    spark: SparkSession
    run_id: str
    folder: Place
    manifest: dict[str, Any]

    @property
    def name(self) -> str:
        return f"run {self.run_id}"

    @property
    def typed(self) -> bool:
        return self.manifest["typed"]

    @property
    def metric(self) -> str:
        return self.manifest["metric"]

    @property
    def pair(self) -> tuple[str, str]:
        """The columns of the first and of the second node of a pair."""
        by_role = {role: column for column, role in self.manifest.get("vectors", {}).items()}
        return (by_role["source"], by_role["target"]) if {"source", "target"} <= set(by_role) else ("vector", "vector")

    @property
    def directed(self) -> bool:
        return self.pair[0] != self.pair[1]

    @property
    def whole(self) -> Column:
        """All that is known of a node by itself."""
        return F.concat(*self.pair) if self.directed else F.col("vector")

    @cached_property
    def table(self) -> DataFrame:
        """`id`, `type` (null if untyped), and the vector columns."""
        with explained(str(self.folder), any_failure=True):
            table = read_parquet(self.spark, self.folder / "embeddings")
        return table if self.typed else table.withColumn("type", F.lit(None).cast("string"))

    @cached_property
    def counts(self) -> dict[str | None, int]:
        """The nodes of each type. During an erasure they are more than the manifest says."""
        with explained(str(self.folder)):
            counts = {row[0]: row[1] for row in self.table.groupBy("type").count().collect()}
        found, promised = sum(counts.values()), self.manifest["nodes"]
        require(found >= promised, f"{self.folder} has {found:,} of its {promised:,} vectors")
        return counts

    @cached_property
    def width(self) -> int:
        """Of one vector column."""
        return len(self.table.select(self.pair[0]).take(1)[0][0]) if self.directed else self.manifest["dim"]

    def count(self, node_type: str | None) -> int:
        """The nodes of one type, or of all. Refuses a type that the run lacks."""
        if node_type is None:
            return sum(self.counts.values())
        require(self.typed, f"the nodes of {self.name} have no types")
        types = ", ".join(sorted(map(str, self.counts)))
        require(node_type in self.counts, f"no node has the type {node_type!r}; the types are {types}")
        return self.counts[node_type]

    def nodes(self, node_type: str | None) -> DataFrame:
        self.count(node_type)
        return self.table if node_type is None else self.table.where(F.col("type") == node_type)

    def present(self, node_type: str | None) -> DataFrame:
        """Without the nodes that have left the graph, which a refresh retains for a while."""
        if self._absent is None:
            return self.nodes(node_type)
        return self.nodes(node_type).join(self._absent, ["id", "type"] if self.typed else "id", "left_anti")

    @cached_property
    def _absent(self) -> DataFrame | None:
        if not (self.folder / "state").exists():
            return None
        state = read_parquet(self.spark, self.folder / "state")
        keys = ["id", "type"] if self.typed else ["id"]
        return state.where("absent > 0").select(keys) if "absent" in state.columns else None

    def knows_any(self, rows: DataFrame) -> bool:
        """Whether some `key` is that of a node."""
        keys = self.table.select(node_key(F.col("id"), F.col("type")).alias("key"))
        return not rows.select("key").join(keys, "key", "left_semi").isEmpty()

    def type_of(self, rows: DataFrame, column: str, what: str, flag: str) -> str:
        """The one type that has ids in a column of text. Refuses to guess among several."""
        known = self.table.join(rows, self.table["id"].cast("string") == rows[column], "left_semi")
        types = sorted(row[0] for row in known.select("type").distinct().collect())
        require(types, f"{self.name} knows no id of {what}")
        require(len(types) == 1, f"{what} could be of the types {', '.join(types)}; pass {flag}")
        return types[0]
