"""How Spark tasks reach the tier, and how their traffic and their errors get back to the driver."""

import math
import os
import pickle
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import pyarrow as pa
from py4j.protocol import Py4JJavaError
from pyspark import AccumulatorParam
from pyspark.errors import PySparkException
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from psembed import errors
from psembed.psserver.access import OPEN, Access
from psembed.psserver.client.tier import Tier
from psembed.spark_jobs.engine.storage_errors import storage_error_in_job

T = TypeVar("T")
Batches = Iterator[pa.RecordBatch]

_OUR_ERROR = re.compile(rf"^\s*{re.escape(errors.__name__)}\.(\w+): (.*)$", re.MULTILINE)


class _Tally(AccumulatorParam):
    def zero(self, value: Counter[str]) -> Counter[str]:
        return Counter()

    def addInPlace(self, value1: Counter[str], value2: Counter[str]) -> Counter[str]:
        return value1 + value2


class TierLink:
    """What a task's closure carries in place of a connection, since channels do not survive Spark's fork."""

    def __init__(self, spark: SparkSession, address: str, timeout: float, access: Access = OPEN) -> None:
        self.address, self._timeout, self.access = address, timeout, access
        self._traffic = spark.sparkContext.accumulator(Counter[str](), _Tally())

    @contextmanager
    def connect(self) -> Iterator[Tier]:
        with Tier(self.address, self._timeout, self.access) as tier:
            try:
                yield tier
            finally:
                self._traffic.add(tier.peers.traffic)

    @property
    def traffic(self) -> Counter[str]:
        """The message bytes of each method, both ways, over the connections that have closed. Driver only."""
        return Counter(self._traffic.value)


@contextmanager
def task_errors() -> Iterator[None]:
    """Unwrap an error of ours that failed a Spark job, and raise StorageError for a passing fault of the storage."""
    try:
        yield
    except (PySparkException, Py4JJavaError) as failure:
        found = _OUR_ERROR.findall(str(failure))
        if found:
            raise getattr(errors, found[-1][0])(found[-1][1]) from None
        if isinstance(fault := storage_error_in_job(failure), errors.StorageError):
            raise fault from None
        raise


def run_on_partitions(frame: DataFrame, work: Callable[[Batches], T], partitions: range | None = None) -> list[T]:
    """Run `work` once on each of the frame's partitions, or on the given ones, and return its small results.

    An error of ours is raised at once on the driver: the tier's client has retried already, so Spark need not.
    """

    def task(batches: Batches) -> Batches:
        result: Any
        try:
            result = work(batches)
        except errors.PsembedError as error:
            result = error
        for _ in batches:  # Spark reuses only a worker that has read all its input
            pass
        yield pa.RecordBatch.from_pydict({"result": [pickle.dumps(result)]})

    mapped = frame.mapInArrow(task, "result binary")
    if partitions is None:
        rows = mapped.collect()
    else:
        rows = frame.sparkSession.sparkContext.runJob(mapped.rdd, iter, list(partitions))
    results = [pickle.loads(row.result) for row in rows]
    for result in results:
        if isinstance(result, errors.PsembedError):
            raise result
    return results


def run_tasks(spark: SparkSession, count: int, work: Callable[[int], T]) -> list[T]:
    """Run work(0) .. work(count - 1), each as a Spark task."""
    return run_on_partitions(spark.range(0, count, 1, count), lambda batches: work(next(batches)[0][0].as_py()))


def partitions_for(spark: SparkSession, rows: float, rows_each: int = 2_000_000) -> int:
    """Enough partitions to use the cores, and to keep each one's rows within a task's memory."""
    cores = min(slots(spark), os.cpu_count() or 1) if runs_locally(spark) else slots(spark)
    return max(cores, math.ceil(rows / rows_each))


def one_partition_each(spark: SparkSession, count: int) -> Column:
    """An array of numbers that `repartition(count, ...)`, which goes by `hash`, puts in different partitions."""
    if count == 1:
        return F.array(F.lit(0))
    numbers = spark.range(64 * count).groupBy(F.pmod(F.hash("id"), F.lit(count))).min("id").collect()
    return F.lit([row[1] for row in numbers]).cast("array<long>")


def slots(spark: SparkSession) -> int:
    """The tasks that can run at once now. `defaultParallelism` is only a setting, and may be anything."""
    context = spark.sparkContext._jsc.sc()
    return max(1, context.maxNumConcurrentTasks(context.resourceProfileManager().defaultResourceProfile()))


def runs_locally(spark: SparkSession) -> bool:
    """Whether tasks run in the driver's own JVM, and so on its machine and in its environment."""
    return str(spark.sparkContext.master).partition("[")[0] == "local"
