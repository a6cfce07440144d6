"""Removing old runs. It writes no data, so it works on a full disk."""

import logging
from contextlib import suppress
from datetime import datetime

from psembed.errors import BusyError
from psembed.runs import catalogue, integrity, locks
from psembed.runs.catalogue import Entry
from psembed.runs.layout import REMOVED, Run, latest_id
from psembed.runs.storage.places import LocalPlace, Place

log = logging.getLogger(__name__)


def prune(out: Place, keep: int, just_made: str | None = None, dry_run: bool = False) -> list[str]:
    """Remove all but the `keep` good, whole runs with the newest data, and return the ids.

    The live run stays, as do the one `just_made` and any that a run in progress follows. Rejected, withdrawn, damaged
    and unfinished runs go once they are older than all that stay. Nothing goes unless the live run is whole.
    """
    catalogue.require_output(out)
    catalogue.require_latest_unless_new(out)
    if (checked := latest_id(out)) not in (None, just_made):
        live = Run.published(out, checked)
        integrity.require_whole(live, live.manifest())  # before the lease, which others wait for
    removed = []
    with locks.publishing_lease(out) as turn:
        found, attempts = catalogue.survey(out), locks.unfinished(out)
        for name, problem in found.unreadable.items():
            log.warning("run %s stays, since its age is unknown: %s", name, problem)
        good = [one for one in found.entries if one.good and not integrity.damage(one.run, one.manifest, read=False)]
        good.sort(key=lambda one: (one.status == "live", one.age))
        # Sizes do not show corruption, so the run to fall back on is read in full before an older one goes.
        while len(good) > keep > 1 and integrity.damage(good[-2].run, good[-2].manifest):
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
    if isinstance(run.folder, LocalPlace) and run.folder.path.is_symlink():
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
