"""Spark for the commands that need it. It is imported on first use, so that the others start quickly."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from psembed.psserver.machine import usable_cores

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def spark_for(workers: int | None = None, graph: Sequence[str] = ()) -> "SparkSession":
    from psembed.spark_jobs.engine.session import flags_for, start_spark

    context = click.get_current_context()
    return start_spark(
        workers or usable_cores(), verbose=context.obj, flags=flags_for(graph), remote=context.meta.get("remote")
    )
