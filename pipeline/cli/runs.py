"""The commands that look after an output folder. Only a folder that Hadoop must open starts Spark."""

import json
import logging
import os
from typing import Any

import click

from psembed.pipeline import printable
from psembed.pipeline.cli.flags import command, session_for, spark_command, spark_for, with_options
from psembed.pipeline.report import moment
from psembed.pipeline.settings import Settings
from psembed.pipeline.upkeep import (
    EraseOptions,
    ExportOptions,
    PruneOptions,
    RollbackOptions,
    VerifyOptions,
    export_vectors,
    list_runs,
    roll_back,
)
from psembed.runs import catalogue
from psembed.runs.storage import Location
from psembed.runs.storage.objects import has_client, open_location, scheme_of

log = logging.getLogger(__name__)

_SCORE = "{:.3f}".format
_SHOWN: dict[str, Any] = {"data_time": moment, "nodes": "{:,}".format, "start": str, "cosine": _SCORE, "auc": _SCORE}

_out = click.argument("out")


def _open(out: str) -> Location:
    if not has_client(out) and (scheme_of(out) not in (None, "file") or "PYSPARK_GATEWAY_PORT" in os.environ):
        from psembed.spark_jobs.engine.hadoop import locate

        return locate(spark_for(1), out)
    return open_location(out)


@command
@_out
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a run.")
def runs(out: str, as_json: bool) -> None:
    """List the runs in OUT, oldest first."""
    rows = list_runs(_open(out))
    if as_json:
        click.echo("".join(json.dumps(row) + "\n" for row in rows), nl=False)
        return
    table = [["RUN", "STATUS", "DATA AS OF (UTC)", "NODES", "START", "COSINE", "AUC", "FAILED GATES"]]
    for row in rows:
        cells = ["-" if row[name] is None else show(row[name]) for name, show in _SHOWN.items()]
        status = row["status"] + ", erasure unfinished" * row["unfinished_erasure"]
        table.append([row["run_id"], status, *cells, ", ".join(row["failed_gates"])])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        click.echo("  ".join(map(str.ljust, line, widths)).rstrip())
    for row in rows:
        if row["damage"]:
            log.warning("run %s is damaged: %s", row["run_id"], row["damage"])


@command
@_out
@with_options(VerifyOptions)
def verify(out: str, options: VerifyOptions) -> None:
    """Read every file of every run in OUT, and check it against the run's manifest. Exits with 2 if any is damaged."""
    catalogue.verify(_open(out), options.run_id, lambda line: click.echo(printable(line)))


@command
@_out
@with_options(RollbackOptions)
def rollback(out: str, options: RollbackOptions) -> None:
    """Point LATEST in OUT at an earlier run. The next refresh follows that one."""
    log.info("LATEST is now %s", roll_back(_open(out), options).id)


@command
@_out
@with_options(PruneOptions)
def prune(out: str, options: PruneOptions) -> None:
    """Remove the old runs in OUT and print their ids. The live run always stays."""
    for name in catalogue.prune(_open(out), options.keep, dry_run=options.dry_run):
        click.echo(name)


@spark_command
@_out
@with_options(EraseOptions)
def erase(out: str, options: EraseOptions) -> None:
    """Rewrite every run in OUT without these nodes, and keep them out of later runs. What goes cannot be restored."""
    from psembed.pipeline.erase import erase_or_lift

    erase_or_lift(session_for(Settings()), out, options)


@command
@_out
@with_options(ExportOptions)
def export(out: str, options: ExportOptions) -> None:
    """Write the latest vectors in OUT to a local file, in another format."""
    export_vectors(out, options)
