"""`psembed erase`: taking nodes out of every run in an output folder, reports and unfinished runs included."""

import logging
from contextlib import ExitStack
from functools import reduce
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from psembed.errors import require
from psembed.pipeline.report import write_report
from psembed.runs import catalogue, locks
from psembed.runs.catalogue import Entry
from psembed.runs.layout import MANIFEST, REJECTED, Run
from psembed.runs.report import Report
from psembed.runs.storage.places import Place
from psembed.spark_jobs.refresh.erasure import Erasure
from psembed.spark_jobs.refresh.retention import TABLES

log = logging.getLogger(__name__)


def erase(out: Place, ids: DataFrame, node_type: str | None, dry_run: bool = False) -> dict[str, int]:
    """Returns the nodes erased from each run. `ids` has the text column `erased`."""
    catalogue.require_output(out)
    with locks.publishing_lease(out) as turn, ExitStack() as leases:
        begun = [Run(out, name) for name in locks.unfinished(out)]
        for run in begun:  # one at work has read the nodes already, and would publish them again
            leases.enter_context(locks.run_lease(run))
        found = catalogue.entries(out)
        require(found, f"{out} holds no whole run")
        typed = [one for one in found if node_type is None or one.manifest.typed]
        require(typed, f"the nodes in {out} have no types; leave out --type")
        plans = [(one, [Erasure(one.run.folder / name, ids, node_type) for name in TABLES]) for one in typed]
        for one, (vectors, _) in plans:
            require(
                vectors.hits < vectors.rows, f"these are all the nodes of run {one.run.id}; delete that run instead"
            )
        _warn_of_unknown(ids, [vectors for _, (vectors, _) in plans], node_type)
        if not dry_run:
            for run in begun:
                if run not in (one.run for one in found):
                    locks.clear(run)
                    log.info("removed the unfinished run %s", run.id)
                locks.unmark(run)
            for one, tables in plans:
                turn.confirm()
                _erase_from(one, tables, ids, node_type)
    return {one.run.id: tables[0].hits for one, tables in plans}


def _warn_of_unknown(ids: DataFrame, tables: list[Erasure], node_type: str | None) -> None:
    """An id that is spelt otherwise than in the runs would be taken for erased."""
    unknown = ids.join(reduce(DataFrame.union, (table.found for table in tables)), "erased", "anti")
    count, example = unknown.agg(F.count("*"), F.min("erased")).collect()[0]
    if count:
        typed = f" with the type {node_type!r}" if node_type else ""
        log.warning(
            "no run holds %s of the %s ids%s, such as %r", f"{count:,}", f"{ids.count():,}", typed, example[:80]
        )


def _erase_from(found: Entry, tables: list[Erasure], ids: DataFrame, node_type: str | None) -> None:
    """The manifest's count falls first: readers accept more rows than it promises, and never fewer."""
    run, name, vectors = found.run, REJECTED if found.status == "rejected" else MANIFEST, tables[0]
    if not any(table.hits for table in tables):
        return
    found.manifest.nodes = vectors.rows - vectors.hits
    found.manifest.save(run.folder / name)
    write_report(run, _without(run.report(), ids, node_type), found.manifest)
    locks.mark(run)
    for table in reversed(tables):  # the state first: a refresh expects a vector for each of its rows
        table.carry_out(run.checkpoints / "erasure")
    locks.unmark(run)


def _without(report: Report, ids: DataFrame, node_type: str | None) -> Report:
    lists: list[list[Any]] = [report.hubs]
    if sample := report.sample:
        lists += [sample.map, sample.neighbours, *(node.nearest for node in sample.neighbours)]
    named = pa.table({"erased": pa.array({str(node.id) for nodes in lists for node in nodes}, pa.string())})
    erased = {row.erased for row in ids.sparkSession.createDataFrame(named).join(ids, "erased", "semi").collect()}
    for nodes in lists:
        nodes[:] = [node for node in nodes if not (str(node.id) in erased and node_type in (None, node.type))]
    return report
