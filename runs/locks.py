"""Who may change an output folder when: the publishing lease, a process's claim on its run, and final failures.

YARN runs a failed driver again, whatever its exit code. So a failure that no retry would mend is recorded.
"""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from psembed.errors import DivergedError, GateError, InputError, PsembedError, StorageError, require
from psembed.runs.layout import MANIFEST, REJECTED, Run, latest_id
from psembed.runs.manifest import Record
from psembed.runs.storage import Lease, Location, lease

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 120.0
_MARK = "unfinished-run.txt"
_ATTEMPT = "attempt.json"

FORMAT = 1
_FINAL = {kind.exit_code: kind for kind in (InputError, DivergedError, GateError)}


class Attempt(Record):
    """When an unfinished run began, and the run that it follows."""

    began: float = 0
    previous: str | None = None


def publishing_lease(out: Location) -> AbstractContextManager[Lease]:
    """Held to start a run, to switch `LATEST`, and to remove or rewrite runs."""
    busy = f"another process has been changing {out} for {PATIENCE_SECONDS:g} s; try again later"
    return lease(out / "leases" / "publish", busy, PATIENCE_SECONDS)


def run_lease(run: Run) -> AbstractContextManager[Lease]:
    return lease(run.out / "leases" / f"run-{run.id}", f"another process is working on run {run.id} in {run.out}")


def unfinished(out: Location) -> dict[str, Attempt]:
    """The runs that were begun and not cleared away, whether or not their processes live."""
    runs = (Run(out, name) for name in (out / "checkpoints").names())
    return {run.id: _attempt(run) for run in runs if is_unfinished(run)}


def is_unfinished(run: Run) -> bool:
    return _MARK in run.checkpoints.names()


def mark(run: Run) -> None:
    """Make the run's folders psembed's to clear, whatever state a crash leaves them in."""
    run.checkpoints.make_folder()
    (run.checkpoints / _MARK).create("psembed removes this folder when the run is published.\n")


def record_attempt(run: Run, attempt: Attempt) -> None:
    """Say which run this one follows, so that pruning spares it. A checkpoint that followed another is of no use."""
    if _attempt(run).previous != attempt.previous:
        (run.checkpoints / "checkpoint.json").remove()
    attempt.save(run.checkpoints / _ATTEMPT)


def clear(run: Run) -> None:
    """Remove what an unfinished or rejected attempt wrote."""
    require(not (run.folder / MANIFEST).exists(), f"another process has published run {run.id} meanwhile")
    (run.folder / REJECTED).remove()
    run.folder.remove()


def unmark(run: Run) -> None:
    """Remove the checkpoints: the pointer first and the mark last, so that a crash leaves no puzzle."""
    for name in sorted(run.checkpoints.names(), key=lambda name: (name == _MARK, name != "checkpoint.json")):
        (run.checkpoints / name).remove()
    run.checkpoints.remove()


@contextmanager
def claimed(run: Run) -> Iterator[Lease]:
    """Keep other processes off this run id, and afterwards remove all that neither a reader nor a rerun needs."""
    with run_lease(run) as claim:
        if not is_unfinished(run):  # so the folders that would be cleared are not an earlier try's
            for folder in (run.checkpoints, *([] if _whole(run) else [run.folder])):
                require(not folder.names(), f"{folder} holds files that are not psembed's; choose another --run-id")
        mark(run)
        try:
            yield claim
        except BaseException as error:
            with suppress(Exception):  # the first failure is the one to report, and the mark makes up for this one
                if claim.held():
                    _tidy_failed(run, error)
            raise
        try:
            if claim.held():
                unmark(run)
        except StorageError as error:
            log.warning("run %s is published, but %s", run.id, error)


def _tidy_failed(run: Run, error: BaseException) -> None:
    """Spark's tasks may go on writing after their job has failed. Where they might, the folders stay marked as ours."""
    if run.has(MANIFEST) and latest_id(run.out) is None:
        return  # the mark tells a first run that never went live from a folder that has lost its LATEST
    if run.has(MANIFEST) or isinstance(error, GateError):
        unmark(run)
        return
    if (run.checkpoints / "checkpoint.json").exists():
        error.add_note(f"--run-id {run.id} resumes from the checkpoint in {run.checkpoints}")
    written = bool(set(run.checkpoints.names()) - {_MARK, _ATTEMPT})
    if not _whole(run):
        written |= run.folder.exists()
        clear(run)
    if not written and isinstance(error, Exception):  # after an interrupt, a write may be yet to start
        unmark(run)


def _whole(run: Run) -> bool:
    return (run.folder / MANIFEST).exists() or (run.folder / REJECTED).exists()


def _attempt(run: Run) -> Attempt:
    file = run.checkpoints / _ATTEMPT
    try:
        advice = f"; delete it, and run {run.id} starts afresh if it is retried"
        return Attempt.load(file, advice) if file.exists() else Attempt()
    except InputError:
        if file.exists():  # else its run ended meanwhile
            raise
        return Attempt()


class _Failure(Record):
    """It has no message, which might name a node that is erased later."""

    format: int
    attempt: int
    exit_code: int


@contextmanager
def failing_once(out: Location) -> Iterator[None]:
    """In a later attempt of the same YARN application, fail at once as the block did."""
    container = re.fullmatch(r"container_(?:e\d+_)?(\d+_\d+)_(\d+)_\d+", os.environ.get("CONTAINER_ID", ""))
    if not container:
        yield
        return
    file = out / "leases" / f"failed-application_{container[1]}.json"
    attempt = int(container[2])
    if attempt > 1 and file.exists() and (earlier := _Failure.load(file)).attempt < attempt:
        message = f"attempt {earlier.attempt} of this application failed for a cause that no retry mends; see its log"
        raise _FINAL.get(earlier.exit_code, PsembedError)(message)
    try:
        yield
    except tuple(_FINAL.values()) as error:
        with suppress(PsembedError, OSError):
            (out / "leases").make_folder()
            _Failure(format=FORMAT, attempt=attempt, exit_code=error.exit_code).save(file)
        raise
