"""The last step of a run: writing its manifest, and only then pointing `LATEST` at it."""

import logging

from psembed.errors import GateError
from psembed.runs import catalogue, locks
from psembed.runs.layout import MANIFEST, REJECTED, WITHDRAWN, Run
from psembed.runs.manifest import Manifest
from psembed.runs.report import Report
from psembed.runs.storage.leases import Lease

log = logging.getLogger(__name__)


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
        live, withdrawn = catalogue.live_entry(run.out), run.has(WITHDRAWN)
        if live:
            newest = live.manifest.created < manifest.created
        else:  # LATEST is lost or names a damaged run, so any other run may have been the live one
            found = catalogue.survey(run.out)
            later = [
                one for one in found.entries if one.status == "published" and one.manifest.created > manifest.created
            ]
            if not (newest := not (later or found.unreadable)):
                catalogue.require_latest_unless_new(run.out)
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
