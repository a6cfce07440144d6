"""Python tasks: running them, how they reach the tier, and the tables whose rows they make.

Such a table can go to files from its tasks, without a trip through the JVM.
"""

import math
import os
import pickle
import time
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, reduce
from typing import Any, NamedTuple, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql import Column, DataFrame, Observation, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema
from pyspark.sql.types import StructType
from threadpoolctl import threadpool_limits

from psembed import errors
from psembed.psserver.access import OPEN, Access
from psembed.psserver.client import Tier
from psembed.psserver.client.slices import SlicesClient
from psembed.psserver.wire.tier_pb2 import Traffic
from psembed.spark_jobs.engine.failures import task_errors
from psembed.spark_jobs.engine.internals import collected, concurrent_tasks, is_remote
from psembed.spark_jobs.hashing import murmur3

T = TypeVar("T")
Batches = Iterator[pa.RecordBatch]

COUNT_SECONDS = 2.0
SLOTS_SECONDS = 30.0  # for which a Spark Connect session's slots are not counted again
_STAGE_GAP = 1 << 32  # between the numbers of Spark's stages on the tier, which leaves room for the driver's own
_ARROW_TYPES = {"long": "int64", "int": "int32", "boolean": "bool", "float": "float32"}
_counted_slots = WeakKeyDictionary[SparkSession, tuple[float, int]]()
_at_hand = WeakKeyDictionary[DataFrame, pa.Table | None]()  # their rows, once those are known

Columns: TypeAlias = Mapping[str, pa.Array] | pa.RecordBatch

BATCH_ROWS = 1 << 16


class _Written(NamedTuple):
    link: "TierLink"
    store: str
    stage: int


_written: list[_Written] = []  # by the task that this process runs


class TierLink:
    """What a task's closure carries in place of a connection, since channels do not survive Spark's fork."""

    def __init__(self, address: str, timeout: float, access: Access = OPEN) -> None:
        self.address = address
        self._timeout = timeout
        self.access = access
        self._name = uuid.uuid4().hex

    @contextmanager
    def connect(self) -> Iterator[Tier]:
        with Tier(self.address, self._timeout, self.access) as tier:
            task = TaskContext.get()
            tier.stage = (task.stageId() + 1) * _STAGE_GAP if task else 0
            yield tier
            _written.extend(_Written(self, store, tier.stage) for store in tier.written if task)
            self._count(tier, tier.peers.traffic)

    def close_stage(self, store: str, stage: int) -> None:
        with Tier(self.address, self._timeout, self.access) as tier:
            SlicesClient(tier, store).close_stage(stage)

    def traffic(self, tier: Tier) -> Counter[str]:
        """The message bytes of each method, both ways, over the connections whose work is done."""
        return self._count(tier, Counter())

    def _count(self, tier: Tier, moved: Counter[str]) -> Counter[str]:
        """The figures are only for the report, so no work waits for a coordinator that is away."""
        with suppress(errors.TierError):
            request = Traffic(name=self._name, bytes=moved)
            total = tier.peers.call(self.address, "Coordinator/Count", request, Traffic, COUNT_SECONDS)
            return Counter(dict(total.bytes))
        return Counter()


def at_hand(frame: DataFrame, rows: pa.Table | None = None) -> DataFrame:
    """Mark a frame that has one partition, of a bounded size. Without its `rows`, they are collected on first use.

    Local Spark's job of one task takes longer than most work on such a frame, so this process then does the work.
    """
    if runs_locally(frame.sparkSession):
        _at_hand[frame] = rows
    return frame


@contextmanager
def _as_a_task() -> Iterator[None]:
    """With a task's single thread of BLAS, and so its bits. After a fault of the storage, Spark is to try again."""
    with suppress(errors.StorageError), task_errors(), threadpool_limits(1):
        yield


def run_on_partitions(frame: DataFrame, work: Callable[[Batches], T], partitions: range | None = None) -> list[T]:
    """Run `work` once on each of the frame's partitions, or on the given ones, and return its small results.

    An error of ours is raised at once on the driver: the tier's client has retried already, so Spark need not.
    Only a fault of the storage is left to Spark's retries.
    Once it returns, no copy of a task that is still running, as under speculation, can overwrite rows on the tier.
    """

    def task(batches: Batches) -> Batches:
        if partitions is not None and partition_number() not in partitions:
            deque(batches, 0)
            return
        outcome = _outcome(work, batches)
        deque(batches, 0)  # Spark reuses only a worker that has read all its input
        yield pa.RecordBatch.from_pydict({"result": [pickle.dumps(outcome)]})

    if frame in _at_hand and partitions is None:
        with _as_a_task():
            if (held := _at_hand[frame]) is None:
                held = _at_hand[frame] = collected(frame)
            return [work(iter(held.to_batches()))]
    if partitions is not None:
        frame = frame.where(F.spark_partition_id().between(partitions[0], partitions[-1]))
    with task_errors():
        rows = frame.mapInArrow(task, "result binary").collect()
    results = [pickle.loads(row.result) for row in rows]
    for result, _ in results:
        if isinstance(result, errors.PsembedError):
            raise result
    for link, store, stage in {one.store: one for _, written in results for one in written}.values():
        link.close_stage(store, stage)
    return [result for result, _ in results]


def _outcome(work: Callable[[Batches], T], batches: Batches) -> tuple[T | errors.PsembedError, list[_Written]]:
    _written.clear()
    try:
        return work(batches), _written
    except errors.StorageError:
        raise
    except errors.PsembedError as error:
        return error, []


def partition_number() -> int:
    """Of the task that calls it, or of a frame `at_hand`."""
    context = TaskContext.get()
    return context.partitionId() if context else 0


def run_tasks(spark: SparkSession, count: int, work: Callable[[int], T]) -> list[T]:
    """Run work(0) .. work(count - 1), each as a Spark task. A lone one is as for a frame `at_hand`."""
    if count == 1 and runs_locally(spark):
        with _as_a_task():
            return [work(0)]
    return run_on_partitions(spark.range(0, count, 1, count), lambda batches: work(next(batches)[0][0].as_py()))


def union_of(frames: Iterable[DataFrame]) -> DataFrame:
    return reduce(lambda rows, more: rows.union(more), frames)


def measure(rows: DataFrame, measures: Mapping[str, Column]) -> dict[str, Any]:
    """Aggregate in one job without a shuffle, which also fills the cache of `rows`."""
    observation = Observation()
    observed = rows.observe(observation, *(column.alias(name) for name, column in measures.items()))
    observed.write.format("noop").mode("overwrite").save()
    return observation.get


def arrow_schema(fields: str) -> pa.Schema:
    """Of the batches that a task yields for these fields, which are of simple types."""
    named = (field.split() for field in fields.split(","))
    return pa.schema({name.strip("`"): _ARROW_TYPES.get(kind, kind) for name, kind in named})


def spark_schema(fields: str | pa.Schema) -> StructType:
    """Without a session. Text is as `arrow_schema` takes it."""
    return from_arrow_schema(arrow_schema(fields) if isinstance(fields, str) else fields)


def partitions_for(spark: SparkSession, rows: float, rows_each: int = 2_000_000, least_each: int = 0) -> int:
    """Enough partitions to keep each one's rows within a task's memory, and to use the cores that get `least_each`."""
    cores = min(slots(spark), os.cpu_count() or 1) if runs_locally(spark) else slots(spark)
    return max(1, min(cores, int(rows // least_each)) if least_each else cores, math.ceil(rows / rows_each))


@cache
def partition_numbers(count: int) -> np.ndarray:
    """For each partition of `repartition(count, ...)`, an int64 that goes there: Spark takes its Murmur3 hash."""
    return np.unique(murmur3(np.arange(64 * count)) % count, return_index=True)[1]


def number_array(numbers: Iterable[int]) -> Column:
    """One literal, parsed in the JVM: a column for each number would cost a round trip each."""
    return F.split(F.lit(",".join(map(str, numbers))), ",").cast("array<long>")


def slots(spark: SparkSession) -> int:
    """The tasks that can run at once now. Spark Connect shows only `defaultParallelism`, which is a setting."""
    if not is_remote(spark):
        return max(1, concurrent_tasks(spark))
    if time.monotonic() >= _counted_slots.get(spark, (0, 0))[0]:
        last = spark.range(1 << 16).select(F.spark_partition_id().alias("n")).agg(F.max("n")).collect()[0][0]
        _counted_slots[spark] = time.monotonic() + SLOTS_SECONDS, last + 1
    return _counted_slots[spark][1]


def runs_locally(spark: SparkSession) -> bool:
    """Whether tasks run in the driver's own JVM, and so on its machine and in its environment."""
    return not is_remote(spark) and str(spark.sparkContext.master).partition("[")[0] == "local"


@dataclass(frozen=True)
class TaskTable:
    source: DataFrame
    make: Callable[[Batches, Sequence[str]], Iterator[Columns]]  # at least the named columns, from a partition
    schema: StructType

    @classmethod
    def of(cls, source: DataFrame, make: Callable[[Batches], Iterable[pa.Table]], schema: StructType) -> "TaskTable":
        """`make` gives tables that have at least the columns of `schema`, or values that can be cast to them."""
        arrow = to_arrow_schema(schema)

        def batches(given: Batches, names: Sequence[str]) -> Batches:
            wanted = pa.schema([arrow.field(name) for name in names])
            for table in make(given):
                yield from table.select(names).cast(wanted).to_batches(BATCH_ROWS)

        return cls(source, batches, schema)

    @property
    def reader(self) -> Callable[[Batches], Batches]:
        """For a task: its rows, from its partition of the source."""
        make = self.make
        names = self.columns
        return lambda given: (pa.record_batch([made[name] for name in names], names) for made in make(given, names))

    @property
    def columns(self) -> list[str]:
        return self.schema.names

    def select(self, *names: str) -> "TaskTable":
        return replace(self, schema=StructType([self.schema[name] for name in names]))

    def drop(self, dropped: str) -> "TaskTable":
        return self.select(*(name for name in self.columns if name != dropped))


AnyTable = DataFrame | TaskTable


def as_frame(table: AnyTable) -> DataFrame:
    return table.source.mapInArrow(table.reader, table.schema) if isinstance(table, TaskTable) else table


def as_task_table(table: AnyTable) -> TaskTable:
    return table if isinstance(table, TaskTable) else TaskTable(table, lambda batches, _: batches, table.schema)


def run_on(table: AnyTable, work: Callable[[Batches], T]) -> list[T]:
    """`run_on_partitions`, in the tasks that make the rows."""
    table = as_task_table(table)
    read = table.reader
    return run_on_partitions(table.source, lambda batches: work(read(batches)))


def sum_on_tier(table: AnyTable, link: TierLink, work: Callable[[Tier, pa.RecordBatch], Any]) -> Any:
    """One job that calls `work` on each batch of rows, and adds up what it returns, if anything."""

    def task(batches: Batches) -> Any:
        with link.connect() as tier:
            return _total(work(tier, batch) for batch in batches if len(batch))

    return sum(run_on(table, task))


def run_on_tier(link: TierLink, count: int, work: Callable[[Tier, int], T]) -> list[T]:
    """`run_tasks`, each with a connection to the tier."""

    def task(number: int) -> T:
        with link.connect() as tier:
            return work(tier, number)

    return run_tasks(SparkSession.active(), count, task)


def sum_over_blocks(link: TierLink, blocks: int, workers: int, work: Callable[[Tier, int], Any]) -> Any:
    """One job, whose tasks take the blocks 0 .. `blocks` - 1 in turn. It adds up what `work` returns, if anything."""
    tasks = min(workers, blocks)

    def task(tier: Tier, number: int) -> Any:
        return _total(work(tier, block) for block in range(number, blocks, tasks))

    return sum(run_on_tier(link, tasks, task))


def _total(results: Iterable[Any]) -> Any:
    return sum(result for result in results if result is not None)
