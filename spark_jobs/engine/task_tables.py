"""Tables whose rows Python tasks make. They can go to files from there, without a trip through the JVM."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.types import StructType

from psembed.spark_jobs.engine.tasks import Batches

Columns: TypeAlias = Mapping[str, pa.Array] | pa.RecordBatch


@dataclass(frozen=True)
class TaskTable:
    source: DataFrame
    make: Callable[[Batches, Sequence[str]], Iterator[Columns]]  # at least the named columns, from a partition
    schema: StructType

    @property
    def columns(self) -> list[str]:
        return self.schema.names

    def select(self, *names: str) -> "TaskTable":
        return replace(self, schema=StructType([self.schema[name] for name in names]))

    def drop(self, dropped: str) -> "TaskTable":
        return self.select(*(name for name in self.columns if name != dropped))


AnyTable = DataFrame | TaskTable


def as_frame(table: AnyTable) -> DataFrame:
    if not isinstance(table, TaskTable):
        return table
    make, names = table.make, table.columns

    def batches(given: Batches) -> Batches:
        return (pa.RecordBatch.from_arrays([made[name] for name in names], names) for made in make(given, names))

    return table.source.mapInArrow(batches, table.schema)


def as_task_table(table: AnyTable) -> TaskTable:
    return table if isinstance(table, TaskTable) else TaskTable(table, lambda batches, _: batches, table.schema)
