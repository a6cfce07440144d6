"""Work on blocks of nodes. A task gets a block's own rows, and each row of another table that they name, once."""

import math
from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import to_arrow_schema

from psembed.spark_jobs.engine.tasks import Batches, one_partition_each, partitions_for
from psembed.spark_jobs.engine.versions import parsed_schema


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
        needed = (named_by or rows).select(self._block.alias("asker"), F.explode(named).alias("named"))
        needed = needed.withColumnRenamed("named", "key").distinct()
        own, theirs = (
            rows.withColumn("block", self._block),
            table.join(needed, "key").withColumnRenamed("asker", "block"),
        )
        names = [[name for name in side.columns if name != "block"] for side in (own, theirs)]
        left, right = (
            side.select("block", F.lit(n).alias("side"), *(F.col(name).alias(f"{name}_{n}") for name in names[n]))
            for n, side in enumerate([own, theirs])
        )
        promised = to_arrow_schema(parsed_schema(rows.sparkSession, schema))

        def task(batches: Batches) -> Batches:
            sides: list[list[pa.RecordBatch]] = [[], []]
            for batch in batches:
                for n, held in enumerate(sides):
                    part = batch.select([f"{name}_{n}" for name in names[n]]).rename_columns(names[n])
                    held.append(part.filter(pc.equal(batch["side"], n)))
            if any(map(len, sides[0])):
                yield from work(*(pa.Table.from_batches(held) for held in sides)).cast(promised).to_batches()

        both = left.unionByName(right, allowMissingColumns=True).repartition(self._count, "block")
        return both.mapInArrow(task, schema)
