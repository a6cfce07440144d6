"""Removing nodes from a stored table, by rewriting just the Parquet files that hold them."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from psembed.runs.storage.places import Place
from psembed.spark_jobs.engine.parquet import read_parquet, write_parquet


class Erasure:
    """`ids` has the text column `erased`. With no `node_type`, an id is erased in every type."""

    def __init__(self, folder: Place, ids: DataFrame, node_type: str | None) -> None:
        self._folder = folder
        table = read_parquet(ids.sparkSession, folder).withColumn("file", F.col("_metadata.file_name"))
        match = F.col("id").cast("string") == F.col("erased")
        if node_type is not None:
            match &= F.col("type") == node_type
        self._rest = table.join(ids, match, "anti")
        self.found = ids.join(table, match, "semi")  # of no use once carried out
        counts = table.join(ids, match, "left").groupBy("file").agg(F.count("*"), F.count("erased")).collect()
        self._files = [name for name, _, hits in counts if hits]
        self.rows, self.hits = (sum(row[column] for row in counts) for column in (1, 2))

    def carry_out(self, scratch: Place) -> None:
        """Each file is replaced in one step, so the table can be read throughout, and a rerun does the rest."""
        if not self._files:
            return
        scratch.remove()
        rest = self._rest.where(F.col("file").isin(self._files)).repartition("file")
        write_parquet(rest, scratch, one_file_for="file")
        for name in self._files:
            folder = scratch / f"file={name}"
            if parts := [part for part in folder.names() if part.endswith(".parquet") and not part.startswith(".")]:
                (part,) = parts
                (folder / part).move_over(self._folder / name)
            else:
                (self._folder / name).remove()
        scratch.remove()
