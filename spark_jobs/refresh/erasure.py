"""Removing nodes from a stored table of nodes or of edges, by rewriting just the Parquet files that hold them."""

from functools import reduce

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from psembed.runs.storage.places import Place
from psembed.spark_jobs.engine.parquet import read_parquet, write_parquet

_NODE_COLUMNS = {"id": "type", "src": "src_type", "dst": "dst_type"}


def names_node(table: DataFrame, id_column: str, type_column: str) -> Column:
    """Whether `erased` and `erased_type` name a row's node. An id with no type names that id in every type."""
    own_type = F.col(type_column) if type_column in table.columns else F.lit(None)
    same_type = F.col("erased_type").isNull() | (F.col("erased_type") == own_type)
    return (F.col(id_column).cast("string") == F.col("erased")) & same_type


class Erasure:
    """The rows of one of a run's tables that name a node in `ids`. `hits` counts them."""

    def __init__(self, run_folder: Place, name: str, ids: DataFrame) -> None:
        self._name = name
        table = read_parquet(ids.sparkSession, run_folder / name, "file")
        matches = [names_node(table, *columns) for columns in _NODE_COLUMNS.items() if columns[0] in table.columns]
        self._rest = reduce(lambda rest, match: rest.join(ids, match, "anti"), matches, table)
        self.found = ids.join(table, matches[0], "semi")  # of no use once the files are replaced
        tagged = table.select("file", F.lit(False).alias("stays")).union(self._rest.select("file", F.lit(True)))
        counts = tagged.groupBy("file").agg(F.count_if(~F.col("stays")), F.count_if("stays")).collect()
        self._files = [name for name, rows, staying in counts if staying < rows]
        self.rows, self.hits = sum(row[1] for row in counts), sum(row[1] - row[2] for row in counts)

    def write_rest(self, drafts: Place) -> dict[str, str]:
        """Write each affected file again below `drafts`. Returns, by each draft's path, the path that it replaces."""
        drafts.remove()
        if not self._files:
            return {}
        write_parquet(
            self._rest.where(F.col("file").isin(self._files)).repartition("file"), drafts, one_file_for="file"
        )
        for name in self._files:
            if not (drafts / f"file={name}").exists():  # all its rows go, and the manifest still lists it
                write_parquet(self._rest.drop("file").limit(0), drafts / f"file={name}")
        written = (path.partition("/") for path in drafts.sizes() if path.endswith(".parquet"))
        return {f"{folder}/{part}": f"{self._name}/{folder.removeprefix('file=')}" for folder, _, part in written}
