"""Spark for the commands that need it. It is imported on first use, so that the others start quickly."""

import os
import signal
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def spark_for(workers: int | None = None) -> "SparkSession":
    from psembed.spark_jobs.engine.session import start_spark

    spark = start_spark(workers or usable_cores(), verbose=click.get_current_context().obj)
    for stop in (signal.SIGINT, signal.SIGTERM):  # in place of Spark's handler, which needs a JVM that has just ended
        signal.signal(stop, signal.default_int_handler)
    return spark


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
