"""Where the rows of `lookalike`, `recommend`, `infer` and `predict` go."""

from typing import Protocol

import click
from pyspark.sql import DataFrame, SparkSession

from psembed.errors import require
from psembed.pipeline.cli import console
from psembed.spark_jobs.engine.locating import locate
from psembed.spark_jobs.engine.results import require_new, write_result
from psembed.spark_jobs.engine.tasks import task_errors

MAX_PRINTED = 1_000_000  # rows, which pass through the driver


class Sink(Protocol):
    def expect(self, rows: int) -> None:
        """May refuse so many rows, before they are computed."""

    def take(self, frame: DataFrame) -> None:
        """Compute the result now, since what it reads is cached only so long."""


class Destination:
    """A new table, or else standard output, with tabs between the columns."""

    def __init__(self, spark: SparkSession, to: str | None, header: bool = True) -> None:
        self._place, self._header = None if to is None else locate(spark, to), header
        if self._place:
            require_new(self._place)

    def expect(self, rows: int) -> None:
        require(self._place or rows <= MAX_PRINTED, f"up to {rows:,} rows are too many to print; pass --to")

    def take(self, frame: DataFrame) -> None:
        if self._place:
            write_result(frame, self._place)
            return
        with task_errors():
            rows = frame.collect()
        ours = "probability" if "probability" in frame.columns else "score"  # other numbers are the user's
        for row in [frame.columns] * self._header + rows:
            click.echo("\t".join(_cell(value, name == ours) for name, value in zip(frame.columns, row, strict=True)))


def _cell(value: object, shorten: bool) -> str:
    text = "" if value is None else f"{value:.7g}" if shorten and isinstance(value, float) else str(value)
    return console.printable(text, one_cell=True)
