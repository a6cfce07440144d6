"""One run from its input to `LATEST`: the steps of `run`, `refresh`, `train` and `tune`, in order."""

import logging
import tempfile
import time
import uuid
import zlib
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from rich.console import Console

from psembed.errors import PsembedError, require
from psembed.pipeline.algorithms.base import Auc, Model, TrainingJob, TrialResults
from psembed.pipeline.algorithms.registry import ALGORITHMS, load_settings, stored_config
from psembed.pipeline.features.model import FeatureModel, TypeModel, to_json
from psembed.pipeline.features.spark import NodeFeatures, as_id, fit_predictors, predicted
from psembed.pipeline.job import Context, open_context, require_tier
from psembed.pipeline.recommend.spark import RankerPlan, RankerResults, report_ranker, store_ranker
from psembed.pipeline.refresh import gates, previous_run
from psembed.pipeline.refresh.gates import check_against, check_alone, describe_start
from psembed.pipeline.refresh.previous_run import PreviousRun
from psembed.pipeline.refresh.spark import (
    NO_NODES,
    Inspection,
    align,
    inspect,
    retain_departed,
    sample_share,
    store_former,
)
from psembed.pipeline.report import write_report
from psembed.pipeline.run.ingest import Ingested, Request, ingest
from psembed.pipeline.run.training import Trial, plan_trial, tests_edges, train, training_attempts
from psembed.pipeline.serving.loaded import load
from psembed.pipeline.settings import Settings
from psembed.psserver.machine import release
from psembed.runs import catalogue, locks
from psembed.runs.catalogue import commit, finish, prune
from psembed.runs.erased import Erased
from psembed.runs.graph import GRAPH
from psembed.runs.layout import (
    FEATURE_MODEL,
    MANIFEST,
    NAMES,
    PAGE,
    REPORT,
    Run,
    describe,
    new_run_id,
    require_whole,
    seal,
    timestamp,
)
from psembed.runs.locks import failing_once
from psembed.runs.manifest import FORMAT, DataTime, GraphLayout, Manifest
from psembed.runs.report import HistoryPoint, Report
from psembed.runs.storage import Lease
from psembed.runs.storage.objects import without_secrets
from psembed.spark_jobs.engine.executors import check_shared
from psembed.spark_jobs.engine.hadoop import locate
from psembed.spark_jobs.engine.internals import cache_frame, distributed
from psembed.spark_jobs.engine.parquet import read_parquet, read_rows, write_tables
from psembed.spark_jobs.engine.session import ARCHIVE, SHORT_LIFE, recording, start_spark
from psembed.spark_jobs.graph.stored import append_nodes
from psembed.spark_jobs.training.warm import Matching, WarmStart
from psembed.spark_jobs.vectors.published import with_key

log = logging.getLogger(__name__)

NAME_CHARACTERS = 200

USERS, ITEMS, EVENTS = 300, 100, 3000  # enough to fit a ranker


def make_run(
    spark: SparkSession, request: Request, out: str | Path, settings: Settings, terminal: Console | None = None
) -> Run:
    """Claim the run's id, choose the run to follow, build this one, publish it, and prune."""
    run = Run(locate(spark, out), settings.run_id or new_run_id())
    began = time.time()
    require_tier(spark, settings)
    previous_run.data_time(settings, None, began)  # refuses a bad --data-time before any work
    with failing_once(run.out), locks.claimed(run) as claim:
        if run.has(MANIFEST):
            finish(run, _require_same_run(run, request, settings))
        else:
            previous, settings, erased = _begin(run, request, settings, began)
            night = previous.manifest.refreshes + 1 if previous and ALGORITHMS[settings.algorithm].reseeds else 0
            seeded = settings.model_copy(update={"seed": (settings.seed + night) % 2**63})
            with open_context(spark, seeded, terminal) as context, ExitStack() as cached:
                report, manifest = _build(context, request._replace(erased=erased), run, previous, began, cached)
            manifest.files = seal(run.folder)
            report.seconds = round(time.time() - began, 3)
            manifest.config = stored_config(settings) | manifest.config
            _publish(run, report, manifest, previous, request.refresh and settings.force, claim)
    if request.refresh and settings.keep:
        try:
            if removed := prune(run.out, settings.keep, just_made=run.id):
                log.info("pruned %s", ", ".join(removed))
        except (PsembedError, OSError) as error:  # the run is published, and a scheduler must not take it for failed
            log.warning("older runs were not pruned: %s", error)
    return run


def _begin(run: Run, request: Request, settings: Settings, began: float) -> tuple[PreviousRun | None, Settings, Erased]:
    """The run that a refresh follows, the settings with what they inherit from it, and the nodes to leave out.

    From now on `erase` waits for this run, so those stay the same.
    """
    with locks.publishing_lease(run.out):
        previous = previous_run.choose_previous(run.out, settings) if request.refresh else None
        erased = Erased.of(run.out)
        if live := catalogue.live_entry(run.out):
            erased.require_not_lost(run.out, live.manifest)
        if previous:
            erased.require_finished(previous.run, previous.manifest)
        locks.record_attempt(run, locks.Attempt(began=began, previous=previous.run.id if previous else None))
    if request.refresh:
        log.info(f"following run {previous.run.id}" if previous else "no run is live yet, so this one starts cold")
        settings = previous_run.inherit(settings, previous.manifest.config if previous else {})
    if previous:
        previous_run.require_compatible(settings, previous)
        require_whole(previous.run, previous.manifest)
    if request.tuning and erased:
        request.tuning.require_none_of(erased, run.out)
    return previous, settings, erased


class _Plan(NamedTuple):
    """All that is settled before training. A refresh has `previous`, `before` and `matching`."""

    input: Ingested
    previous: PreviousRun | None
    lender: PreviousRun | None  # the previous run, if this one may start from its state
    ranker: RankerPlan | None
    trial: Trial | None
    share: float  # of the nodes, that the checks sample
    before: Inspection | None = None  # of the previous run's vectors
    matching: Matching | None = None


class _Trained(NamedTuple):
    model: Model
    results: TrialResults | None
    job: TrainingJob  # the attempt that succeeded


def _build(
    context: Context, request: Request, run: Run, previous: PreviousRun | None, began: float, cached: ExitStack
) -> tuple[Report, Manifest]:
    """Write all of a run but its report and its manifest."""
    check_shared(context.spark, run.checkpoints)
    plan = _plan(context, request, previous, cached)
    trained = _train_and_export(context, run, plan)
    layout = _store_graph(context, run, plan)
    when = _data_time(context, request, plan, began)
    report = _first_report(run, plan, trained, when)
    finite = _check(context, request, run, plan, trained, layout, report)
    _store_former_edges(context, run, plan, layout)
    if finite:
        _add_edgeless_nodes(context, run, plan, trained.model, layout, report)
        _add_ranker(context, run, plan, trained, layout, report)
    if plan.input.names is not None:
        with context.stage("names"):
            add_names(run, plan.input.names, report)
    report.stages = context.stage.figures
    return report, _manifest(context, request, run, plan, trained.model, layout, report, when)


def _plan(context: Context, request: Request, previous: PreviousRun | None, cached: ExitStack) -> _Plan:
    """Read the input, choose the hold-out, and match the nodes with the previous run's."""
    settings = context.settings
    with context.stage("ingest"):
        ingested = ingest(context.spark, request, settings, cached, previous)
        algorithm = ingested.algorithm
        lender = previous if previous and previous.lends_state(settings) else None
        ranker = RankerPlan.of(context, algorithm.graph, ingested.features, lender) if algorithm.fits_ranker else None
        trial = plan_trial(algorithm, settings, request.refresh, previous, ranker)
        share = sample_share(max(algorithm.summary.nodes, previous.manifest.nodes if previous else 0), settings.dim)
        plan = _Plan(ingested, previous, lender, ranker, trial, share)
        if not previous:
            return plan
        wanted = trial.gate.nodes if trial and trial.gate else NO_NODES
        vectors = read_rows(context.spark, previous.run.folder / "embeddings")
        before = inspect(vectors, list(previous.manifest.vectors), share, wanted)
        return plan._replace(before=before, matching=Matching(previous.run.folder, algorithm.nodes, cached))


def _train_and_export(context: Context, run: Run, plan: _Plan) -> _Trained:
    """Both are within an attempt, since the model's tables read from the tier."""
    algorithm = plan.input.algorithm
    dim = context.settings.dim
    held_out = plan.trial.fingerprint if plan.trial else 0
    warm = None
    if plan.lender and plan.matching:
        warm = WarmStart(plan.matching, run.checkpoints, zlib.crc32(plan.lender.run.id.encode()))
    for attempt in training_attempts(context, algorithm, plan.input.features, run, warm, held_out):
        with attempt as job:
            model, results = train(algorithm, job, plan.trial, plan.before)
            with context.stage("export"):
                if plan.before and (model.start != "warm" or model.mixed):
                    model = align(model, plan.before, dim)
                locks.clear(run)
                tables = {"embeddings": model.embeddings.drop("index"), "state": model.state}
                write_tables({run.folder / name: table for name, table in tables.items()}, dim)
    return _Trained(model, results, job)


def _store_graph(context: Context, run: Run, plan: _Plan) -> GraphLayout:
    algorithm = plan.input.algorithm
    with context.stage("store"):
        return algorithm.store_graph(run.folder, plan.trial.held.graph if plan.trial else algorithm.graph)


def _data_time(context: Context, request: Request, plan: _Plan, began: float) -> DataTime:
    if request.tuning:
        return request.tuning.data_time
    return previous_run.data_time(context.settings, plan.input.newest_edge, began)


def _first_report(run: Run, plan: _Plan, trained: _Trained, when: DataTime) -> Report:
    summary = plan.input.algorithm.summary.as_dict()
    report = Report(**summary, stages={}, training=trained.model.training, tier=trained.job.tier_figures())
    report.held_out_edges = 0
    report.tested_edges = plan.trial.held.pairs if plan.trial else 0
    report.nights = [HistoryPoint(run_id=run.id, data_time=when.data_time, nodes=report.nodes, edges=report.edges)]
    return report


def _check(
    context: Context, request: Request, run: Run, plan: _Plan, trained: _Trained, layout: GraphLayout, report: Report
) -> bool:
    """Put the gates in the report, and retain departed nodes. Returns whether all vectors are finite."""
    settings = context.settings
    model, results, _ = trained
    previous = plan.previous
    with context.stage("check"):
        seen = inspect(read_rows(context.spark, run.folder / "embeddings"), list(model.vectors), plan.share)
        auc = results.auc if results else None
        if not auc and tests_edges(plan.input.algorithm, settings, request.refresh):
            auc = Auc(edges=0)
        check_alone(report, seen, model, auc, settings)
        if request.refresh:
            report.refresh = describe_start(model, previous)
        if previous and plan.before and plan.matching:
            auc_change = results.auc_change if results else None
            check_against(report, seen, model, auc_change, settings, previous, plan.before)
            comparable = model.start != "cold" and previous.manifest.vectors == model.vectors and not previous.later
            retain = settings.retain if comparable else 0
            retained = retain_departed(run.folder, layout, plan.matching, retain, settings.dim)
            _count_turnover(report, plan.matching, retained, previous, settings)
    return not seen.not_finite


def _store_former_edges(context: Context, run: Run, plan: _Plan, layout: GraphLayout) -> None:
    lender = plan.lender
    if lender and plan.input.algorithm.starts_warm and lender.manifest.holds(GRAPH):
        with context.stage("former"):
            store_former(context.spark, run.folder, layout, lender.run, lender.manifest)


def _add_edgeless_nodes(
    context: Context, run: Run, plan: _Plan, model: Model, layout: GraphLayout, report: Report
) -> None:
    if plan.input.features:
        with context.stage("place"):
            add_features(run, layout, plan.input.features, model, report, context.settings.dim)


def _add_ranker(
    context: Context, run: Run, plan: _Plan, trained: _Trained, layout: GraphLayout, report: Report
) -> None:
    if plan.ranker:
        with context.stage("ranker"):
            tried = trained.results.ranker if trained.results else None
            fitted = RankerResults.model_validate(tried) if tried else plan.ranker.unfitted()
            store_ranker(context, run, layout, trained.model, fitted, plan.input.features)
            report_ranker(report, fitted, plan.previous)


def _has_unlisted_edges(request: Request, plan: _Plan) -> bool:
    """Whether the vectors may know edges that the run does not store."""
    if plan.lender and plan.input.algorithm.starts_warm:
        return plan.lender.manifest.unlisted_edges or not plan.lender.manifest.holds(GRAPH)
    return bool(request.tuning and request.tuning.run.has_unlisted_edges)


def _manifest(
    context: Context,
    request: Request,
    run: Run,
    plan: _Plan,
    model: Model,
    layout: GraphLayout,
    report: Report,
    when: DataTime,
) -> Manifest:
    follows = plan.previous if model.start != "cold" else None
    return Manifest(
        format=FORMAT,
        run_id=run.id,
        psembed=release(),
        created="",  # this and `backfill` are settled when the run is published
        backfill=False,
        **when.as_dict(),
        space=follows.manifest.space if follows else uuid.uuid4().hex,
        previous=follows.run.id if follows else None,
        refreshes=follows.manifest.refreshes + 1 if follows else 0,
        nodes=report.vectors,
        dim=context.settings.dim,
        typed="type" in model.embeddings.columns,
        metric=model.metric,
        vectors=model.vectors,
        command=request.command,
        inputs=request.stored_inputs,
        config=model.chosen,
        recipe=asdict(plan.input.algorithm.recipe),
        inference=plan.input.algorithm.inference,
        graph=layout,
        unlisted_edges=_has_unlisted_edges(request, plan),
        erased=request.erased.revision,
    )


def _count_turnover(
    report: Report, matching: Matching, retained: int, previous: PreviousRun, settings: Settings
) -> None:
    assert report.refresh
    counts = matching.counts
    log.info(f"nodes: {counts['new']:,} new, {counts['departed']:,} departed, {retained:,} retained with no edge")
    report.refresh.new = counts["new"]
    report.refresh.departed = counts["departed"]
    report.refresh.retained = retained
    if not previous.later:
        report.gates.append(gates.overlap_gate(counts["before"], counts["departed"], settings.max_shrink))


def _publish(
    run: Run, report: Report, manifest: Manifest, previous: PreviousRun | None, force: bool, claim: Lease
) -> None:
    report.forced = bool(force and report.failed_gates and "finite" not in report.failed_gates)
    with locks.publishing_lease(run.out) as turn:
        live = catalogue.live_entry(run.out)
        if manifest.command == "refresh":
            previous_run.require_still_current(previous, live)
            older = live and catalogue.has_older_data(manifest, live.manifest)
            manifest.backfill = bool(older or (previous and previous.backfill))
        manifest.created = timestamp(time.time())
        claim.confirm()
        write_report(run.folder, report, manifest)
        manifest.files = (manifest.files or {}) | describe(run.folder, [REPORT, PAGE])
        commit(run, manifest, report, turn)
    if manifest.backfill and live:
        log.warning("LATEST stays at run %s, whose data is newer", live.run.id)


def _require_same_run(run: Run, request: Request, settings: Settings) -> Manifest:
    """The manifest of a run that is asked for again, unless the inputs or the settings differ from its own."""
    manifest = run.manifest()
    asked = (previous_run.inherit(settings, manifest.config) if request.refresh else settings).of_result()
    asked = {"command": request.command, "inputs": request.stored_inputs} | asked
    stored = manifest.as_dict() | manifest.config | {"inputs": list(map(without_secrets, manifest.inputs))}
    changed = [name for name, value in asked.items() if stored.get(name, value) != value]
    require(not changed, f"run {run.id} is published, and differs in: {', '.join(changed)}; choose another --run-id")
    Erased.of(run.out).require_finished(run, manifest)
    require_whole(run, manifest)
    return manifest


def edgeless_vectors(features: NodeFeatures, vectors: DataFrame, model: Model) -> tuple[DataFrame, FeatureModel]:
    """Rows like those of `vectors` for the other nodes that have features, and the model that gave them.

    It also completes `features.figures`.
    """
    known = with_key(vectors)
    columns = list(model.vectors)
    predictors = fit_predictors(features, known, columns, model.metric == "cosine", model.hidden)
    others = features.codes.join(known, "key", "anti").withColumn("id", as_id(vectors.schema["id"].dataType))
    others = cache_frame(others, features.cached)
    counts = {row[0]: row[1:] for row in others.groupBy("type").agg(F.count("*"), F.count("id")).collect()}
    for kind, figures in features.figures.items():
        waiting, fitting = counts.get(kind, (0, 0))
        figures.placed = fitting if kind in predictors else 0
        figures.explained = round(predictors[kind].explained, 4) if kind in predictors else 0
        message = "%s: the features predict %.1f%% of the vectors' variance, and place %s nodes that have no edge"
        log.info(message, figures.table, 100 * figures.explained, f"{figures.placed:,}")
        if lost := waiting - figures.placed:
            why = "their ids do not fit the type of the edges' ids" if kind in predictors else "no node has both"
            log.warning("%s: %s nodes with features and no edge get no vector: %s", figures.table, f"{lost:,}", why)
    placed = predicted(others.where("id is not null"), predictors, columns).select(vectors.columns)
    return placed, {kind: TypeModel(features.encoders[kind], predictor) for kind, predictor in predictors.items()}


def add_features(run: Run, layout: GraphLayout, features: NodeFeatures, model: Model, report: Report, dim: int) -> None:
    """The run's own vectors are written, and the gates and the ranker have seen those alone."""
    folder = run.folder / "embeddings"
    placed, by_type = edgeless_vectors(features, read_parquet(features.codes.sparkSession, folder), model)
    report.features = list(features.figures.values())
    if any(figures.placed for figures in report.features):
        rows = with_key(placed).withColumns({"is_source": F.lit(False), "retained": F.lit(False)})
        append_nodes(run.folder, layout, rows, {"embeddings": placed.columns}, dim)
    (run.folder / FEATURE_MODEL).replace(to_json(by_type))


def add_names(run: Run, names: DataFrame, report: Report) -> None:
    """`names` has `id` as text, `type` and `name`. A node with several keeps the first in the alphabet."""
    spark = names.sparkSession
    shortened = F.substring(F.min("name"), 1, NAME_CHARACTERS).alias("name")
    one_each = with_key(names.where("trim(name) != ''")).groupBy("key").agg(shortened)
    nodes = read_parquet(spark, run.folder / "embeddings").drop("vector", "source", "target")
    write_tables({run.folder / NAMES: with_key(nodes).join(one_each, "key").drop("key")}, floats=False)
    shown = [node for nodes in report.node_lists for node in nodes]
    listed = [{"id": str(node.id), "type": node.type} for node in shown]
    asked = distributed(spark, pa.Table.from_pylist(listed, pa.schema({"id": "string", "type": "string"})))
    stored = with_key(read_parquet(spark, run.folder / NAMES)).select("key", "name")
    found = {(row.id, row.type): row["name"] for row in with_key(asked).join(stored, "key").collect()}
    for node in shown:
        if name := found.get((str(node.id), node.type)):
            node.name = name


def warm_up(verbose: bool) -> None:
    with recording() as flags, tempfile.TemporaryDirectory(prefix="psembed-") as scratch:
        spark = start_spark(2, verbose=verbose, flags=[*flags, SHORT_LIFE])
        events = Path(scratch, "events.csv")
        pairs = np.random.default_rng(0).integers([USERS, ITEMS], size=(EVENTS, 2))
        rows = (f"u{user},i{item},{time}\n" for time, (user, item) in enumerate(pairs))
        events.write_text("src,dst,time\n" + "".join(rows))
        request = Request("run", [str(events)])
        make_run(spark, request, Path(scratch, "likeness"), load_settings({}))
        make_run(spark, request, Path(scratch, "picks"), load_settings({"algorithm": "ranking"}))
        load(Path(scratch, "picks")).recommend("u0")
        log.info("saving Spark's classes in %s, which takes about a minute", ARCHIVE)
