"""The stages of a job as they run, and their seconds and bytes for `report.json`."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from py4j.protocol import Py4JError
from pyspark.sql import SparkSession
from rich.console import Console

from psembed.pipeline.cli.progress import Gauge, Reading, showing
from psembed.spark_jobs.engine.tasks import is_remote, task_errors

log = logging.getLogger(__name__)


class Stages:
    def __init__(self, spark: SparkSession, traffic: Callable[[], Counter[str]], terminal: Console | None) -> None:
        self._tracker = None if is_remote(spark) else spark.sparkContext.statusTracker()
        self._traffic, self._terminal = traffic, terminal
        self.figures: dict[str, dict[str, Any]] = {}

    @contextmanager
    def __call__(self, name: str, gauge: Gauge | None = None) -> Iterator[None]:
        """Run a stage. One that runs again, after a fault, adds to its figures."""
        began, before = time.perf_counter(), self._traffic()
        try:
            with showing(name, gauge or self._spark_tasks, self._terminal), task_errors():
                yield
        finally:
            seconds = time.perf_counter() - began
            so_far = self.figures.get(name, {"seconds": 0, "bytes_by_call": {}})
            moved = self._traffic() - before + Counter(so_far["bytes_by_call"])
            total = round(so_far["seconds"] + seconds, 3)
            self.figures[name] = {
                "seconds": total,
                "bytes": moved.total(),
                "bytes_by_call": dict(sorted(moved.items())),
            }
        log.info("%s: done in %.1f s", name, seconds)

    def _spark_tasks(self) -> Reading | None:
        """The progress of the step that Spark is at; how many follow is not known."""
        if self._tracker is None:
            return None
        try:
            steps = [info for step in self._tracker.getActiveStageIds() if (info := self._tracker.getStageInfo(step))]
        except Py4JError:
            return None
        total, done = sum(step.numTasks for step in steps), sum(step.numCompletedTasks for step in steps)
        return Reading(done / total, done, "tasks", f"Spark stage {steps[0].stageId}") if total else None
