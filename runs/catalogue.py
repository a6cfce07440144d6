"""The runs in an output folder: which there are, their status and their order."""

import re
import time
from contextlib import suppress
from typing import Literal, NamedTuple

from psembed.errors import InputError, require
from psembed.runs import locks
from psembed.runs.integrity import TABLES
from psembed.runs.layout import MANIFEST, PAGE, REJECTED, REMOVED, REPORT, RUN_ID, WITHDRAWN, Run, latest_id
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


class Survey(NamedTuple):
    entries: list[Entry]  # in the order in which they were made; `integrity` checks their files
    unreadable: dict[str, str]  # what is wrong with each run whose manifest is lost or damaged
    half_removed: list[Run]


def survey(out: Place) -> Survey:
    """A folder that has none of a run's files is the user's own, and an unfinished run has no manifest yet."""
    found, live = Survey([], {}, []), latest_id(out)
    for run in (Run(out, name) for name in sorted((out / "runs").names()) if re.match(RUN_ID, name)):
        unfinished, names = locks.is_unfinished(run), set(run.folder.names())
        try:
            if names & {MANIFEST, REJECTED}:
                found.entries.append(_entry(run, live))
            elif REMOVED in names:
                found.half_removed.append(run)
            elif names & {*TABLES, REPORT, PAGE} and not (unfinished or locks.is_unfinished(run) or run.has(MANIFEST)):
                found.unreadable[run.id] = f"{run.folder / MANIFEST} is missing"
        except InputError as error:
            found.unreadable[run.id] = str(error)
    found.entries.sort(key=lambda one: one.manifest.created)
    return found


def live_entry(out: Place) -> Entry | None:
    """None if there is no `LATEST`, or if it names no run whose manifest can be read."""
    with suppress(InputError):
        run = Run.published(out)
        return _entry(run, run.id)
    return None


def require_output(out: Place) -> None:
    require((out / "runs").exists(), f"{out} holds no runs; give the folder that was passed as --out")


def require_latest_unless_new(out: Place) -> None:
    """Refuse a folder that has lost its `LATEST`, which must not pass for one where nothing was ever published."""
    if latest_id(out) is None:
        found = survey(out)
        # A first run that was killed just before it wrote LATEST is still marked as unfinished.
        known = [one for one in found.entries if one.status != "rejected" and not locks.is_unfinished(one.run)]
        names = [*found.unreadable, *(one.run.id for one in sorted(known, key=lambda one: one.status == "published"))]
        require(
            not names,
            f"{out} has published runs but no LATEST file; restore it with `psembed rollback {out} --to "
            f"{''.join(names[-1:])}`, or start a new space with `psembed run`",
        )


def has_older_data(own: DataTime, other: DataTime) -> bool:
    """By `data_time`. A clock and an edge's time cannot be compared, and a time in the future outranks no real one."""
    mixed = {own.data_time_from, other.data_time_from} == {"clock", "edges"}
    misdated = own.data_time <= time.time() < other.data_time
    return own.data_time < other.data_time and not (mixed or misdated)


def _entry(run: Run, live: str | None) -> Entry:
    manifest = Manifest.load(run.manifest_file)
    if not run.has(MANIFEST):
        return Entry(run, manifest, "rejected")
    if run.id == live:
        return Entry(run, manifest, "live")
    return Entry(run, manifest, "withdrawn" if run.has(WITHDRAWN) else "backfill" if manifest.backfill else "published")
