"""Looking after an output folder: the options of the commands that do, listing its runs, rolling back and exporting."""

import logging
import time
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from psembed.errors import InputError, require
from psembed.pipeline.report import rewrite_report
from psembed.pipeline.settings import Options, ReadOptions
from psembed.runs import catalogue, layout, locks
from psembed.runs.catalogue import Entry, Survey
from psembed.runs.erased import Erased
from psembed.runs.layout import MANIFEST, REJECTED, REPORT, WITHDRAWN, Run, latest_id, require_whole, timestamp
from psembed.runs.storage import DiskLocation, Location

log = logging.getLogger(__name__)

_FROM_MANIFEST = "created", "data_time", "nodes", "space", "previous"
_UNKNOWN: dict[str, Any] = {
    "run_id": None,
    "status": "damaged",
    **dict.fromkeys([*_FROM_MANIFEST, "start", "cosine", "auc"]),
}
_UNKNOWN |= {"failed_gates": [], "damage": None, "unfinished_erasure": False}


class VerifyOptions(Options):
    run_id: str | None = Field(None, description="Check only this run.")


class RollbackOptions(Options):
    to: str | None = Field(
        None, title="RUN_ID", description="Run to make live (default: the one that was live before)."
    )
    force: bool = Field(False, description="Accept a run that failed a gate.")


class RemovalOptions(Options):
    dry_run: bool = Field(False, description="Say what would go, and change nothing.")


class PruneOptions(RemovalOptions):
    keep: int = Field(ge=1, description="Runs to keep, the live one included.")


class EraseOptions(RemovalOptions):
    ids: str | None = Field(
        None, title="FILE", description="The ids to erase, one a line (default: finish an interrupted erasure)."
    )
    type: str | None = Field(None, description="Erase only nodes of this type (default: of every type).")
    encoding: str = Field("UTF-8", description="Encoding of the file of ids.")
    lift: bool = Field(False, description="Let later runs have these nodes again.")

    @model_validator(mode="after")
    def _agree(self) -> Self:
        require(self.ids is not None or not (self.lift or self.type), "--lift and --type need a list of --ids")
        return self


class ExportOptions(ReadOptions):
    format: Literal["word2vec", "word2vec-binary"] = Field("word2vec", description="Text, or binary.")
    to: str = Field(title="FILE", description="File to write.")
    type: str | None = Field(None, description="Write only the nodes of this type, under their bare ids.")


def export_vectors(out: str, options: ExportOptions) -> int:
    from psembed.runs.reader import LocalVectors, export_word2vec

    vectors = LocalVectors(out, options.run_id)
    binary = options.format == "word2vec-binary"
    count, escaped = export_word2vec(vectors, DiskLocation.of(options.to).path, options.type, binary)
    note = f"; {escaped:,} keys have white space or % escaped as in a URL" if escaped else ""
    log.info("wrote %s vectors to %s%s", f"{count:,}", options.to, note)
    return count


def list_runs(out: Location) -> list[dict[str, Any]]:
    catalogue.require_output(out)
    found = catalogue.survey(out)
    erased = Erased.of(out)
    rows = [_describe(one, erased) for one in found.entries]
    return rows + [_UNKNOWN | {"run_id": name, "damage": problem} for name, problem in found.unreadable.items()]


def _describe(found: Entry, erased: Erased) -> dict[str, Any]:
    """The tables are checked by their sizes alone, which `verify` goes beyond."""
    run = found.run
    manifest = found.manifest
    row = _UNKNOWN | {"run_id": run.id} | manifest.model_dump(include=set(_FROM_MANIFEST))
    row["unfinished_erasure"] = erased.is_unfinished_in(manifest)
    if problem := layout.damage(run, manifest, read=False) or layout.damage(run, manifest, REPORT):
        return row | {"damage": problem}
    report = run.report()
    row |= report.nights[-1].model_dump(include={"cosine", "auc"}) if report.nights else {}
    start = report.refresh.start if report.refresh else "cold"
    return row | {"status": found.status, "start": start, "failed_gates": list(report.failed_gates)}


def roll_back(out: Location, options: RollbackOptions) -> Run:
    """Make an earlier run live, or the one named, and withdraw those made after it."""
    catalogue.require_output(out)
    with locks.publishing_lease(out) as turn:
        found = catalogue.survey(out)
        target = _named(found, out, options.to) if options.to else _before_live(found, out)
        Erased.of(out).require_finished(target.run, target.manifest)
        require_whole(target.run, target.manifest)
        if target.status == "rejected":
            require(
                options.force, f"run {options.to} failed a gate; read its report.html, and pass --force to make it live"
            )
            with locks.run_lease(target.run):
                _accept(target)
        turn.confirm()
        for later in found.entries[found.entries.index(target) + 1 :]:
            if later.status in ("live", "published"):
                (later.run.folder / WITHDRAWN).replace(f"Rolled back to {target.run.id} at {timestamp(time.time())}.\n")
        target.run.make_latest(turn)
        (target.run.folder / WITHDRAWN).remove()
    return target.run


def _named(found: Survey, out: Location, run_id: str) -> Entry:
    for one in found.entries:
        if one.run.id == run_id:
            return one
    raise InputError(found.unreadable.get(run_id) or f"{out} has no whole run {run_id!r}; `psembed runs` lists them")


def _before_live(found: Survey, out: Location) -> Entry:
    """A live run whose manifest is damaged counts as the newest."""
    live = latest_id(out)
    statuses = [one.status for one in found.entries]
    require("live" in statuses or live in found.unreadable, f"{out} has no live run; name one to make live with --to")
    for name, problem in found.unreadable.items():
        log.warning("passing over run %s: %s", name, problem)
    for one in reversed(found.entries[: [*statuses, "live"].index("live")]):
        if one.status == "published":
            if not (damage := layout.damage(one.run, one.manifest, REPORT)):
                return one
            log.warning("passing over run %s: %s", one.run.id, damage)
    raise InputError(f"no run in {out} was live before {live}; `psembed runs` lists those that --to can name")


def _accept(rejected: Entry) -> None:
    run = rejected.run
    report = rejected.run.report()
    require("finite" not in report.failed_gates, f"run {run.id} cannot be forced: {report.failed_gates.get('finite')}")
    report.forced = True
    rewrite_report(run, report, rejected.manifest)
    (run.folder / REJECTED).move_over(run.folder / MANIFEST)
