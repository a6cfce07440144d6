"""`psembed rollback`: making an earlier run live, or one that failed a gate."""

import time

from psembed.errors import InputError, require
from psembed.pipeline.report import write_report
from psembed.runs import catalogue, locks
from psembed.runs.catalogue import Entry
from psembed.runs.layout import MANIFEST, REJECTED, WITHDRAWN, Run, latest_id, timestamp
from psembed.runs.storage.places import Place


def roll_back(out: Place, run_id: str | None, force: bool) -> Run:
    """Make an earlier run live, or the one named, and withdraw those made after it."""
    catalogue.require_output(out)
    with locks.publishing_lease(out) as turn:
        found = catalogue.entries(out)
        target = _named(found, out, run_id) if run_id else _before_live(found, out)
        if target.status == "rejected":
            require(force, f"run {run_id} failed a gate; read its report.html, and pass --force to make it live")
            with locks.run_lease(target.run):
                _accept(target)
        turn.confirm()
        for later in found[found.index(target) + 1 :]:
            if later.status in ("live", "published"):
                (later.run.folder / WITHDRAWN).replace(f"Rolled back to {target.run.id} at {timestamp(time.time())}.\n")
        target.run.make_latest()
        (target.run.folder / WITHDRAWN).remove()
    return target.run


def _named(found: list[Entry], out: Place, run_id: str) -> Entry:
    for one in found:
        if one.run.id == run_id:
            return one
    raise InputError(f"{out} has no whole run {run_id!r}; `psembed runs` lists them")


def _before_live(found: list[Entry], out: Place) -> Entry:
    statuses = [one.status for one in found]
    require("live" in statuses, f"{out} has no live run; name the one to make live with --to")
    earlier = [one for one in found[: statuses.index("live")] if one.status == "published"]
    require(earlier, f"no run in {out} was live before {latest_id(out)}; `psembed runs` lists those that --to can name")
    return earlier[-1]


def _accept(rejected: Entry) -> None:
    run, report = rejected.run, rejected.run.report()
    require("finite" not in report.failed_gates, f"run {run.id} cannot be forced: {report.failed_gates.get('finite')}")
    report.forced = True
    write_report(run, report, rejected.manifest)
    (run.folder / REJECTED).move_over(run.folder / MANIFEST)
