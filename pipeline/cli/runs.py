"""The commands that look after an output folder. Only `erase`, or a folder that Hadoop must open, starts Spark."""

import json
import logging
import os
import re
from typing import Any

import click

from psembed.pipeline.cli.flags import command
from psembed.pipeline.cli.spark import spark_for
from psembed.pipeline.report.text import moment
from psembed.pipeline.tasks.rollback import roll_back
from psembed.runs import catalogue
from psembed.runs.catalogue import Entry
from psembed.runs.storage.places import LocalPlace, Place

log = logging.getLogger(__name__)

_out = click.argument("out")
_dry_run = click.option("--dry-run", is_flag=True, help="Say what would go, and change nothing.")


def _open(out: str) -> Place:
    if re.match(r"(?!file:)[\w+.-]+:/", out) or "PYSPARK_GATEWAY_PORT" in os.environ:
        from psembed.spark_jobs.engine.hadoop import locate

        return locate(spark_for(1), out)
    return LocalPlace.of(out)


@command
@_out
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a run.")
def runs(out: str, as_json: bool) -> None:
    """List the runs in OUT, oldest first."""
    place = _open(out)
    catalogue.require_output(place)
    rows = [_describe(found) for found in catalogue.entries(place)]
    if as_json:
        click.echo("".join(json.dumps(row) + "\n" for row in rows), nl=False)
        return
    table = [["RUN", "STATUS", "DATA AS OF (UTC)", "NODES", "START", "COSINE", "AUC", "FAILED GATES"]]
    for row in rows:
        scores = ["-" if row[name] is None else f"{row[name]:.3f}" for name in ("cosine", "auc")]
        facts = [row["run_id"], row["status"], moment(row["data_time"]), f"{row['nodes']:,}", row["start"]]
        table.append([*facts, *scores, ", ".join(row["failed_gates"])])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for line in table:
        click.echo("  ".join(map(str.ljust, line, widths)).rstrip())


def _describe(found: Entry) -> dict[str, Any]:
    report = found.run.report()
    return {
        "run_id": found.run.id,
        "status": found.status,
        **{name: getattr(found.manifest, name) for name in ("created", "data_time", "nodes", "space", "previous")},
        "start": report.refresh.start if report.refresh else "cold",
        **{name: getattr(report.nights[-1], name) if report.nights else None for name in ("cosine", "auc")},
        "failed_gates": list(report.failed_gates),
    }


@command
@_out
@click.option("--to", metavar="RUN_ID", help="Run to make live (default: the one that was live before).")
@click.option("--force", is_flag=True, help="Accept a run that failed a gate.")
def rollback(out: str, to: str | None, force: bool) -> None:
    """Point LATEST in OUT at an earlier run. The next refresh follows that one."""
    log.info("LATEST is now %s", roll_back(_open(out), to, force).id)


@command
@_out
@click.option("--keep", type=click.IntRange(1), required=True, metavar="N", help="Runs to keep, the live one included.")
@_dry_run
def prune(out: str, keep: int, dry_run: bool) -> None:
    """Remove the old runs in OUT and print their ids. The live run always stays."""
    for name in catalogue.prune(_open(out), keep, dry_run=dry_run):
        click.echo(name)


@command
@_out
@click.option("--ids", required=True, metavar="FILE", help="The ids to erase, one a line.")
@click.option("--type", "node_type", help="Erase only nodes of this type (default: of every type).")
@click.option("--encoding", default="UTF-8", show_default=True, help="Encoding of the file of ids.")
@_dry_run
def erase(out: str, ids: str, node_type: str | None, encoding: str, dry_run: bool) -> None:
    """Rewrite every run in OUT without these nodes. This cannot be undone."""
    from psembed.pipeline.tasks import erasing
    from psembed.spark_jobs.engine.hadoop import locate
    from psembed.spark_jobs.sources.id_lists import read_id_list

    spark = spark_for()
    listed = read_id_list(spark, ids, encoding, "erased")
    try:
        counts = erasing.erase(locate(spark, out), listed.select("erased"), node_type, dry_run)
    finally:
        listed.unpersist()
    for name, count in counts.items():
        log.info("run %s: %s nodes %s", name, f"{count:,}", "would be erased" if dry_run else "erased")
