"""Work on blocks of nodes. A task gets a block's own rows, and each row of another table that they name, once."""

import math
from collections.abc import Callable
from typing import cast

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import to_arrow_schema
from pyspark.sql.types import StructType

from psembed.spark_jobs.engine.tasks import one_partition_each, partitions_for


class Blocks:
    """At least `least` blocks, in whole rounds of the cores. A node's block is a hash of its `key`."""

    def __init__(self, spark: SparkSession, least: float) -> None:
        cores = partitions_for(spark, 1)
        self._count = cores * max(1, math.ceil(least / cores))
        self._block = one_partition_each(self._count)[F.pmod("key", F.lit(self._count))]

    def apply(
        self,
        work: Callable[[pa.Table, pa.Table], pa.Table],
        schema: str,
        rows: DataFrame,
        named: Column,
        table: DataFrame,
        named_by: DataFrame | None = None,
    ) -> DataFrame:
        """`work` on each block of `rows`, and on the rows of `table` whose `key` is in one of its `named` arrays.

        `named_by` is a cheaper frame than `rows` that has the same keys and those arrays.
        """
        needed = (named_by or rows).select(self._block.alias("asker"), F.explode(named).alias("key")).distinct()
        own = rows.withColumn("block", self._block).repartition(self._count, "block")
        theirs = table.join(needed, "key").repartition(self._count, "asker")

        promised = to_arrow_schema(cast(StructType, StructType.fromDDL(schema)))

        def task(left: pa.Table, right: pa.Table) -> pa.Table:
            return work(left.drop_columns("block"), right).cast(promised)

        own, theirs = (side.toDF(*side.columns) for side in (own, theirs))  # or Spark confuses columns of one origin
        return own.groupBy("block").cogroup(theirs.groupBy("asker")).applyInArrow(task, schema)
