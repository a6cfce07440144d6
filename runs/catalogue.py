"""The runs in an output folder: listing, ordering and pruning them."""

import re
import time
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime
from typing import Literal, NamedTuple

from psembed.errors import BusyError, require
from psembed.runs import locks
from psembed.runs.layout import MANIFEST, REJECTED, RUN_ID, WITHDRAWN, Run, latest_id
from psembed.runs.manifest import DataTime, Manifest
from psembed.runs.storage.places import Place


class Entry(NamedTuple):
    run: Run
    manifest: Manifest
    status: Literal["live", "published", "backfill", "withdrawn", "rejected"]

    @property
    def good(self) -> bool:
        """Neither withdrawn by a rollback nor rejected by a gate."""
        return self.status in ("live", "published", "backfill")

    @property
    def age(self) -> tuple[float, str]:
        return self.manifest.data_time, self.manifest.created


def entry(run: Run, live: str | None) -> Entry | None:
    if not run.has(MANIFEST):
        return Entry(run, run.manifest(REJECTED), "rejected") if run.has(REJECTED) else None
    manifest = run.manifest()
    if run.id == live:
        return Entry(run, manifest, "live")
    return Entry(run, manifest, "withdrawn" if run.has(WITHDRAWN) else "backfill" if manifest.backfill else "published")


def live_entry(out: Place) -> Entry | None:
    """None if there is no `LATEST`, or if it names no published run."""
    live = latest_id(out)
    found = entry(Run(out, live), live) if live and re.match(RUN_ID, live) else None
    return found if found and found.status == "live" else None


def entries(out: Place) -> list[Entry]:
    """The whole runs, in the order in which they were made."""
    live, names = latest_id(out), (out / "runs").names()
    found = (entry(Run(out, name), live) for name in names if re.match(RUN_ID, name))
    return sorted(filter(None, found), key=lambda found: found.manifest.created)


def require_output(out: Place) -> None:
    require((out / "runs").exists(), f"{out} holds no runs; give the folder that was passed as --out")


def has_older_data(own: DataTime, other: DataTime) -> bool:
    """By `data_time`. A clock and an edge's time cannot be compared, and a time in the future outranks no real one."""
    mixed = {own.data_time_from, other.data_time_from} == {"clock", "edges"}
    misdated = own.data_time <= time.time() < other.data_time
    return own.data_time < other.data_time and not (mixed or misdated)


def prune(out: Place, keep: int, spare: Collection[str] = (), dry_run: bool = False) -> list[str]:
    """Remove all but the `keep` good runs with the newest data, and return the ids.

    The live run stays, as does one that a run in progress follows. Rejected, withdrawn and unfinished runs go once
    they are older than all that stay.
    """
    require_output(out)
    removed = []
    with locks.publishing_lease(out) as turn:
        found, attempts = entries(out), locks.unfinished(out)
        good = sorted((one for one in found if one.good), key=lambda one: (one.status == "live", one.age))
        oldest = min((_seconds(one) for one in good[-keep:]), default=0)
        doomed = [one.run.id for one in good[:-keep]]
        doomed += [one.run.id for one in found if not one.good and _seconds(one) < oldest]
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
    return datetime.fromisoformat(found.manifest.created).timestamp()
