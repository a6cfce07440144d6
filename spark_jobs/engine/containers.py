"""What a managed cluster's settings mean for a job's own servers: their memory, and whether their executors stay."""

import logging
import re
import time
from collections.abc import Callable
from typing import NamedTuple

from pyspark.sql import SparkSession

from psembed.spark_jobs.engine.tasks import run_tasks, slots

log = logging.getLogger(__name__)

Setting = Callable[[str], str | None]

WORKER_BYTES = 400 << 20  # of the Python process of one task
LEAST_OVERHEAD = 384 << 20
IDLE_TIMEOUT = "spark.dynamicAllocation.executorIdleTimeout"
KEEP_EXECUTORS = dict.fromkeys([IDLE_TIMEOUT, "spark.dynamicAllocation.cachedExecutorIdleTimeout"], "30d")
GROWTH_SECONDS, HOLD_SECONDS = 120.0, 5.0


class Grant(NamedTuple):
    heap: int  # of each executor's JVM
    spare: int | None  # what a container has left for servers; None where the cluster grants no memory by container

    @classmethod
    def of(cls, setting: Setting) -> "Grant":
        heap, master = _bytes(setting("spark.executor.memory") or "1g"), setting("spark.master") or ""
        if not master.startswith(("yarn", "k8s")):
            return cls(heap, None)
        factor = setting("spark.executor.memoryOverheadFactor") or setting("spark.kubernetes.memoryOverheadFactor")
        given = setting("spark.executor.memoryOverhead")
        overhead = _bytes(given) if given else max(LEAST_OVERHEAD, int(heap * float(factor or 0.1)))
        workers = 0 if setting("spark.executor.pyspark.memory") else int(setting("spark.executor.cores") or 1)
        return cls(heap, max(0, overhead - workers * WORKER_BYTES))


def is_dynamic(setting: Setting) -> bool:
    return (setting("spark.dynamicAllocation.enabled") or "").lower() == "true"


def gather_executors(spark: SparkSession, workers: int | None, own_servers: bool) -> None:
    """Under dynamic allocation Spark adds executors only while tasks wait, and a round starts no more than can run."""
    setting = spark.sparkContext.getConf().get
    if not is_dynamic(setting):
        return
    if own_servers and setting(IDLE_TIMEOUT) != KEEP_EXECUTORS[IDLE_TIMEOUT]:
        log.warning(
            "dynamic allocation may remove idle executors, and any servers on them; set %s=30d, or pass --ps",
            IDLE_TIMEOUT,
        )
    if workers is None:
        log.info("dynamic allocation is on, and the job has %d task slots; --workers asks for more", slots(spark))
        return
    deadline = time.monotonic() + GROWTH_SECONDS
    while (count := slots(spark)) < workers:
        if time.monotonic() > deadline:
            log.warning("the cluster gave %d task slots of the %d that --workers asks for", count, workers)
            return
        run_tasks(spark, min(workers, 2 * count + 1), lambda _: time.sleep(HOLD_SECONDS))


def _bytes(text: str) -> int:
    """As Spark reads an amount of memory: in MiB, unless it has a unit."""
    number, unit = re.findall(r"(\d+)\s*([a-z]?)", text.lower())[0]
    return int(number) << 10 * "bkmgtp".index(unit or "m")
