"""The runs in an output folder: which there are and in what order, and publishing, pruning and verifying them.

Publishing writes the manifest, and only then points `LATEST` at it. Pruning writes no data, so it works on a full disk.
"""

import logging
import re
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Literal, NamedTuple

from psembed.errors import BusyError, GateError, InputError, require
from psembed.runs import locks
from psembed.runs.erased import Erased, names_any
from psembed.runs.layout import (
    MANIFEST,
    PAGE,
    REJECTED,
    REMOVED,
    REPORT,
    RUN_ID,
    TABLES,
    WITHDRAWN,
    Run,
    damage,
    latest_id,
    require_whole,
)
from psembed.runs.manifest import DataTime, Manifest
from psembed.runs.report import Report
from psembed.runs.storage import DiskLocation, Lease, Location

log = logging.getLogger(__name__)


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
    entries: list[Entry]  # in the order in which they were made; `damage` checks their files
    unreadable: dict[str, str]  # what is wrong with each run whose manifest is lost or damaged
    half_removed: list[Run]


def survey(out: Location) -> Survey:
    """A folder that has none of a run's files is the user's own, and an unfinished run has no manifest yet."""
    found = Survey([], {}, [])
    live = latest_id(out)
    for run in (Run(out, name) for name in sorted((out / "runs").names()) if re.match(RUN_ID, name)):
        unfinished = locks.is_unfinished(run)
        names = set(run.folder.names())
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


def live_entry(out: Location) -> Entry | None:
    """None if there is no `LATEST`, or if it names no run whose manifest can be read."""
    with suppress(InputError):
        run = Run.published(out)
        return _entry(run, run.id)
    return None


def require_output(out: Location) -> None:
    require((out / "runs").exists(), f"{out} holds no runs; give the folder that was passed as --out")


def require_latest_unless_new(out: Location) -> None:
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


def commit(run: Run, manifest: Manifest, report: Report, turn: Lease) -> None:
    """Publish a run whose other files are written, or keep it as rejected. `turn` is the publishing lease."""
    turn.confirm()
    if report.failed_gates and not report.forced:
        (run.checkpoints / "checkpoint.json").remove()  # a rerun trains afresh, on the input as it is by then
        manifest.save(run.folder / REJECTED)
        raise GateError(_refusal(run, report.failed_gates, manifest.backfill))
    manifest.save(run.folder / MANIFEST)
    if not manifest.backfill:
        run.make_latest(turn)
    for name, detail in report.failed_gates.items():
        log.warning("--force overrides the gate %s: %s", name, detail)
    log.info("published %s: %s vectors", run.folder, f"{manifest.nodes:,}")


def finish(run: Run, manifest: Manifest) -> None:
    """Make a published run live if its process ended just before that, but never in place of a newer run."""
    with locks.publishing_lease(run.out) as turn:
        live = live_entry(run.out)
        withdrawn = run.has(WITHDRAWN)
        if live:
            newest = live.manifest.created < manifest.created
        else:  # LATEST is lost or names a damaged run, so any other run may have been the live one
            found = survey(run.out)
            later = [
                one for one in found.entries if one.status == "published" and one.manifest.created > manifest.created
            ]
            if not (newest := not (later or found.unreadable)):
                require_latest_unless_new(run.out)
        if newest and not (withdrawn or manifest.backfill):
            run.make_latest(turn)
    log.info("run %s is published already%s, in %s", run.id, ", and rolled back" if withdrawn else "", run.folder)


def _refusal(run: Run, failed: dict[str, str], older: bool) -> str:
    lines = [f"run {run.id} is not published, and LATEST is as it was. These gates failed:"]
    lines += [f"  {name}: {detail}" for name, detail in failed.items()]
    if older:
        lines.append("Its data is older than the live run's. If it is a backfill, say so with --data-time or --until.")
    advice = "" if "finite" in failed else f" To publish it all the same: psembed rollback OUT --to {run.id} --force"
    return "\n".join([*lines, f"See {run.folder / 'report.html'}.{advice}"])


def prune(out: Location, keep: int, just_made: str | None = None, dry_run: bool = False) -> list[str]:
    """Remove all but the `keep` good, whole runs with the newest data, and return the ids.

    The live run stays, as do the one `just_made` and any that a run in progress follows. Rejected, withdrawn, damaged
    and unfinished runs go once they are older than all that stay. Nothing goes unless the live run is whole.
    """
    require_output(out)
    require_latest_unless_new(out)
    if (checked := latest_id(out)) not in (None, just_made):
        live = Run.published(out, checked)
        require_whole(live, live.manifest())  # before the lease, which others wait for
    removed = []
    with locks.publishing_lease(out) as turn:
        found = survey(out)
        attempts = locks.unfinished(out)
        for name, problem in found.unreadable.items():
            log.warning("run %s stays, since its age is unknown: %s", name, problem)
        good = [one for one in found.entries if one.good and not damage(one.run, one.manifest, read=False)]
        good.sort(key=lambda one: (one.status == "live", one.age))
        # Sizes do not show corruption, so the run to fall back on is read in full before an older one goes.
        while len(good) > keep > 1 and damage(good[-2].run, good[-2].manifest):
            del good[-2]
        oldest = min(map(_seconds, good[-keep:]), default=0)
        written = {*found.unreadable, *(one.run.id for one in found.entries)}
        doomed = [name for name, attempt in attempts.items() if name not in written and attempt.began < oldest]
        doomed += [run.id for run in found.half_removed] + [one.run.id for one in good[:-keep]]
        doomed += [one.run.id for one in found.entries if one not in good and _seconds(one) < oldest]
        for name in dict.fromkeys(doomed):
            if name in (just_made, checked, latest_id(out), *(attempt.previous for attempt in attempts.values())):
                continue
            with suppress(BusyError), locks.run_lease(Run(out, name)):
                if not dry_run:
                    turn.confirm()
                    _remove(Run(out, name))
                attempts.pop(name, None)
                removed.append(name)
    return removed


def _remove(run: Run) -> None:
    """Renaming the manifest ends the run in one step, and marks the rest as psembed's to remove after a crash."""
    if isinstance(run.folder, DiskLocation) and run.folder.path.is_symlink():
        run.folder.path.unlink()  # what it points to is not this folder's
    else:
        if run.manifest_file.exists():
            run.manifest_file.move_over(run.folder / REMOVED)
        for name in sorted(run.folder.names(), key=lambda name: name == REMOVED):
            (run.folder / name).remove()
        run.folder.remove()
    if locks.is_unfinished(run):
        locks.unmark(run)


def _seconds(found: Entry) -> float:
    return datetime.fromisoformat(found.manifest.created).timestamp()


def verify(out: Location, run_id: str | None, say: Callable[[str], None]) -> None:
    """Say of each run whether it is whole and free of erased nodes. Then fail if one is not, or if `LATEST` is bad."""
    require_output(out)
    found = survey(out)
    erased = Erased.of(out)
    clean = f", and holds none of the {len(erased):,} erased ids" if erased else ""
    manifests = {one.run.id: one.manifest for one in found.entries}
    names = [name for name in (*manifests, *found.unreadable) if run_id in (None, name)]
    faults = []
    require(names or run_id is None, f"{out} has no run {run_id!r}; `psembed runs` lists them")
    for name in names:
        run = Run(out, name)
        manifest = manifests.get(name)
        problem = found.unreadable.get(name)
        if manifest:
            problem = damage(run, manifest) or damage(run, manifest, PAGE)
        if problem:
            faults.append(f"run {name} is damaged")
            say(f"{name}: damaged: {problem}")
        elif manifest and (erased.is_unfinished_in(manifest) or _holds_any(run, erased)):
            faults.append(f"an erasure from run {name} is unfinished")
            say(f"{name}: an erasure is unfinished; finish it with `psembed erase {out}`")
        elif manifest and manifest.files is None:
            say(f"{name}: whole by its row counts{clean}; format {manifest.format} has no checksums")
        else:
            say(f"{name}: whole{clean}")
    try:
        if run_id is None:
            require_latest_unless_new(out)
            if latest_id(out) is not None:
                Run.published(out)
    except InputError as error:
        faults.append(f"LATEST is damaged: {error}")
    if live := live_entry(out):
        erased.require_not_lost(out, live.manifest)
    require(not faults, "; ".join(faults))


def _holds_any(run: Run, erased: Erased) -> bool:
    paths = [path for path in run.folder.sizes() if re.fullmatch(r"[^._/]+/[^._/][^/]*\.parquet", path)]
    return bool(erased) and any(names_any(erased, run.folder / path) for path in paths)
