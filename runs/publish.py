"""Making a run: write its tables, check them, write its report and manifest, and only then switch `LATEST`."""

import logging
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from pyspark.sql import SparkSession
from rich.console import Console

from psembed.errors import GateError, require
from psembed.pipeline.embedding.context import Context, open_context
from psembed.pipeline.embedding.flow import Keep, Trained
from psembed.pipeline.refresh import previous_run
from psembed.pipeline.refresh.checks import Night
from psembed.pipeline.refresh.previous_run import Base
from psembed.pipeline.settings.schema import Settings, load_settings
from psembed.psserver.machine import release
from psembed.runs import catalogue, locks
from psembed.runs.layout import FORMAT, MANIFEST, REJECTED, Json, Run, new_run_id, timestamp
from psembed.runs.storage.leases import Lease
from psembed.spark_jobs.engine.executors import check_shared
from psembed.spark_jobs.engine.hadoop import locate

log = logging.getLogger(__name__)

Train = Callable[[Context, Run, Keep], Trained]


def publish_run(
    spark: SparkSession,
    out: str | Path,
    settings: Settings,
    origin: Json,
    train: Train,
    terminal: Console | None = None,
) -> Run:
    """`origin` is the command and its inputs. Only the command `refresh` follows an earlier run."""
    run, began = Run(locate(spark, out), settings.run_id or new_run_id()), time.time()
    refresh = origin["command"] == "refresh"
    previous_run.data_time(settings, None, began)  # refuses a bad --data-time before any work
    with locks.claimed(run) as claim:
        if run.manifest():
            _finish(run, settings, origin)
        else:
            base = _begin(run, settings, refresh, began)
            if base:
                settings = previous_run.inherit(settings, base.manifest["config"])
                previous_run.require_compatible(settings, base)
            elif refresh:  # no algorithm is inherited, so the other settings have to suit the default one
                settings = load_settings(settings.model_dump(exclude_unset=True))
            report, manifest = _make(spark, run, settings, origin, base, train, began, terminal)
            report["seconds"] = round(time.time() - began, 3)
            _publish(run, report, manifest, base, refresh and settings.force, claim)
    if refresh and settings.keep and (removed := catalogue.prune(run.out, settings.keep, spare=[run.id])):
        log.info("pruned %s", ", ".join(removed))
    return run


def _begin(run: Run, settings: Settings, refresh: bool, began: float) -> Base | None:
    with locks.publishing_lease(run.out):
        base = previous_run.choose_base(run.out, settings) if refresh else None
        locks.note(run, locks.Attempt(began, base.run.id if base else None))
    if refresh:
        log.info(f"following run {base.run.id}" if base else "no run is live yet, so this one starts cold")
    return base


def _make(
    spark: SparkSession,
    run: Run,
    settings: Settings,
    origin: Json,
    base: Base | None,
    train: Train,
    began: float,
    terminal: Console | None,
) -> tuple[Json, Json]:
    """Train, write the tables and check them. Returns the report and the manifest."""
    count = base.manifest["refreshes"] + 1 if base else 0
    tonight = settings.model_copy(update={"seed": (settings.seed + count) % 2**63})  # other walks every night
    with open_context(spark, tonight, terminal) as context:
        check_shared(spark, run.checkpoints)
        night = Night(context, run, origin["command"] == "refresh", base)
        trained = train(context, run, night.write)
        when = previous_run.data_time(settings, trained.data_time, began)
        with context.stage("check"):
            report = night.review(trained, when["data_time"])
    turnover = report.get("refresh", {})
    follows = base if turnover.get("previous") else None
    return report, {
        "format": FORMAT,
        "run_id": run.id,
        "psembed": release(),
        **when,
        "space": follows.manifest["space"] if follows else uuid.uuid4().hex,
        "previous": turnover.get("previous"),
        "refreshes": count if follows else 0,
        "nodes": report["nodes"] + turnover.get("retained", 0),
        "dim": settings.dim,
        "typed": "type" in trained.model.embeddings.columns,
        "metric": trained.model.metric,
        "vectors": trained.model.vectors,
        **origin,
        "config": settings.model_dump(mode="json"),
    }


def _publish(run: Run, report: Json, manifest: Json, base: Base | None, force: bool, claim: Lease) -> None:
    failed = {gate["name"]: gate["detail"] for gate in report["gates"] if gate["outcome"] == "failed"}
    accepted, refresh = not failed or (force and "finite" not in failed), manifest["command"] == "refresh"
    with locks.publishing_lease(run.out) as turn:
        live = catalogue.live_entry(run.out)
        if refresh:
            previous_run.require_still_current(base, live)
        older = refresh and live and catalogue.has_older_data(manifest, live.manifest)
        backfill = bool(older or (base and base.backfill))
        manifest = manifest | {"created": timestamp(time.time()), "backfill": backfill}
        claim.confirm()
        run.write_report(report | {"forced": bool(failed and accepted)}, manifest)
        turn.confirm()
        if not accepted:
            (run.checkpoints / "checkpoint.json").remove()  # a rerun trains afresh, on the input as it is by then
            run.write(REJECTED, manifest)
            raise GateError(_refusal(run, failed, backfill))
        run.write(MANIFEST, manifest)
        if not backfill:
            turn.confirm()
            run.make_latest()
    for name, detail in failed.items():
        log.warning("--force overrides the gate %s: %s", name, detail)
    log.info("published %s: %s vectors", run.folder, f"{manifest['nodes']:,}")
    if backfill and live:
        log.warning("LATEST stays at run %s, whose data is newer", live.run.id)


def _refusal(run: Run, failed: dict[str, str], older: bool) -> str:
    lines = [f"run {run.id} is not published, and LATEST is as it was. These gates failed:"]
    lines += [f"  {name}: {detail}" for name, detail in failed.items()]
    if older:
        lines.append("Its data is older than the live run's. If it is a backfill, say so with --data-time or --until.")
    advice = "" if "finite" in failed else f" To publish it all the same: psembed rollback OUT --to {run.id} --force"
    return "\n".join([*lines, f"See {run.folder / 'report.html'}.{advice}"])


def _finish(run: Run, settings: Settings, origin: Json) -> None:
    """Make a whole run the live one if it stopped short of that, but never in place of a newer one."""
    earlier, refresh = run.read(MANIFEST), origin["command"] == "refresh"
    asked = origin | (previous_run.inherit(settings, earlier["config"]) if refresh else settings).of_result()
    stored = earlier | earlier["config"]
    changed = [name for name, value in asked.items() if stored.get(name, value) != value]
    require(not changed, f"run {run.id} is published, and differs in: {', '.join(changed)}; choose another --run-id")
    with locks.publishing_lease(run.out) as turn:
        live = catalogue.live_entry(run.out)
        newest = live is None or live.manifest["created"] < earlier["created"]
        if newest and not (run.withdrawn or earlier.get("backfill")):
            turn.confirm()
            run.make_latest()
    log.info("run %s is published already%s, in %s", run.id, ", and rolled back" if run.withdrawn else "", run.folder)
