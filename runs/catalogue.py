"""The runs in an output folder: listing them, their order, rolling back and pruning. Needs no Spark."""

import logging
import re
import time
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from psembed.errors import BusyError, InputError, require
from psembed.pipeline.settings.schema import RUN_ID
from psembed.runs import locks
from psembed.runs.layout import MANIFEST, REJECTED, WITHDRAWN, Json, Run, latest_id, timestamp
from psembed.runs.storage.places import Place

log = logging.getLogger(__name__)

GOOD = "live", "published", "backfill"


class Entry(NamedTuple):
    run: Run
    manifest: Json
    status: str  # one of GOOD, or "withdrawn" by a rollback, or "rejected" by a gate

    @property
    def age(self) -> tuple[float, str]:
        return self.manifest["data_time"], self.manifest["created"]


def entry(run: Run, live: str | None) -> Entry | None:
    if manifest := run.manifest():
        plain = "backfill" if manifest["backfill"] else "published"
        return Entry(run, manifest, "live" if run.id == live else "withdrawn" if run.withdrawn else plain)
    rejected = run.manifest(REJECTED)
    return Entry(run, rejected, "rejected") if rejected else None


def live_entry(out: Place) -> Entry | None:
    """None if there is no `LATEST`, or if it names no published run."""
    live = latest_id(out)
    found = entry(Run(out, live), live) if live and re.match(RUN_ID, live) else None
    return found if found and found.status == "live" else None


def entries(out: Place) -> list[Entry]:
    """The whole runs, in the order in which they were made."""
    live, names = latest_id(out), (out / "runs").names()
    found = (entry(Run(out, name), live) for name in names if re.match(RUN_ID, name))
    return sorted(filter(None, found), key=lambda found: found.manifest["created"])


def require_output(out: Place) -> None:
    require((out / "runs").exists(), f"{out} holds no runs; give the folder that was passed as --out")


def has_older_data(own: Json, other: Json) -> bool:
    """By `data_time`. A clock and an edge's time cannot be compared, and a time in the future outranks no real one."""
    mixed = {own["data_time_from"], other["data_time_from"]} == {"clock", "edges"}
    misdated = own["data_time"] <= time.time() < other["data_time"]
    return own["data_time"] < other["data_time"] and not (mixed or misdated)


def rollback(out: Place, run_id: str | None, force: bool) -> Run:
    """Make an earlier run live, or the one named, and withdraw those made after it."""
    require_output(out)
    with locks.publishing_lease(out) as turn:
        found = entries(out)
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


def prune(out: Place, keep: int, spare: Collection[str] = (), dry_run: bool = False) -> list[str]:
    """Remove all but the `keep` good runs with the newest data, and return the ids.

    The live run stays, as does one that a run in progress follows. Rejected, withdrawn and unfinished runs go once
    they are older than all that stay.
    """
    require_output(out)
    removed = []
    with locks.publishing_lease(out) as turn:
        found, attempts = entries(out), locks.unfinished(out)
        good = sorted((one for one in found if one.status in GOOD), key=lambda one: (one.status == "live", one.age))
        oldest = min((_seconds(one) for one in good[-keep:]), default=0)
        doomed = [one.run.id for one in good[:-keep]]
        doomed += [one.run.id for one in found if one.status not in GOOD and _seconds(one) < oldest]
        whole = {one.run.id for one in found}
        doomed = [name for name, attempt in attempts.items() if name not in whole and attempt.began < oldest] + doomed
        for name in doomed:
            if name in (*spare, latest_id(out), *(attempt.previous for attempt in attempts.values())):
                continue
            with suppress(BusyError), locks.run_lease(Run(out, name)):
                if not dry_run:
                    turn.confirm()
                    locks.discard(Run(out, name))
                attempts.pop(name, None)
                removed.append(name)
    return removed


def _seconds(found: Entry) -> float:
    return datetime.fromisoformat(found.manifest["created"]).timestamp()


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
    broken = [gate["detail"] for gate in report["gates"] if (gate["name"], gate["outcome"]) == ("finite", "failed")]
    require(not broken, f"run {run.id} cannot be forced: {''.join(broken)}")
    run.write_report(report | {"forced": True}, rejected.manifest)
    (run.folder / REJECTED).move_over(run.folder / MANIFEST)
