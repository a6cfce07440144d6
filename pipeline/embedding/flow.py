"""The order of stages in `run`, `walk`, `train` and `plan`."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from pyspark.sql import DataFrame, SparkSession

from psembed.errors import require
from psembed.pipeline.algorithms import ALGORITHMS
from psembed.pipeline.algorithms.base import Algorithm, Model
from psembed.pipeline.algorithms.node2vec import Node2Vec
from psembed.pipeline.algorithms.skipgram import SkipGram
from psembed.pipeline.cli.status import tier_status
from psembed.pipeline.embedding.context import Context
from psembed.pipeline.embedding.sizing import (
    Capacity,
    Requirements,
    describe_input,
    describe_needs,
    require_fit,
    server_bytes,
)
from psembed.pipeline.settings.schema import Settings
from psembed.psserver.client.job import Job
from psembed.runs.layout import Run
from psembed.runs.storage.places import Place
from psembed.spark_jobs.engine.executors import capacity_for, check_shared
from psembed.spark_jobs.engine.parquet import write_parquet
from psembed.spark_jobs.engine.tasks import slots
from psembed.spark_jobs.sources.edges import EdgeTable, read_edges
from psembed.spark_jobs.sources.walks import read_walks
from psembed.spark_jobs.training.checkpoints import Checkpoints

log = logging.getLogger(__name__)

A = TypeVar("A", bound=Algorithm)
Edges = Sequence[str] | DataFrame
Keep = Callable[[Model, int], None]  # takes a model and its number of nodes


class Trained(NamedTuple):
    model: Model
    report: dict[str, Any]
    data_time: float | None


def plan(spark: SparkSession, edges: Edges, settings: Settings, say: Callable[[str], None]) -> None:
    """Say what was understood and what the job needs, and then refuse it if it does not fit."""
    if settings.ps:
        room = Capacity.of_tier(tier_status(settings.ps, settings.access()).map)
    else:
        room = Capacity(settings.servers, capacity_for(spark, settings.servers))
    algorithm, _ = _ingest(spark, edges, settings, ALGORITHMS[settings.algorithm], say)
    try:
        _check(algorithm.needs(room.servers, settings.workers or slots(spark)), room, settings, say)
    finally:
        algorithm.release()


def walk(context: Context, edges: Edges, out: Place) -> None:
    """Write the walks to a new folder. Spark marks it with `_SUCCESS` once it is whole."""
    settings = context.settings
    require(not out.names(), f"{out} exists; name a new folder")
    out.make_folder()
    check_shared(context.spark, out)
    with suppress(OSError):
        out.remove()
    require(not out.exists(), f"{out} is a link or a mount point; name a new folder inside it")
    with context.stage("ingest"):
        algorithm, _ = _ingest(context.spark, edges, settings, Node2Vec, log.info)

    def write(job: Job) -> None:
        room = context.room()
        needs = _check(algorithm.needs_to_walk(room.servers), room, settings, log.info)
        walks = algorithm.walks(context, job, needs)
        require(not out.exists(), f"another process has made {out} meanwhile")
        try:
            with context.stage("walk"):
                write_parquet(walks, out, floats=False)
        except BaseException:
            out.remove()
            raise

    try:
        context.with_reloads("walk", write)
    finally:
        algorithm.release()
    log.info("wrote %s", out)


def embed_edges(context: Context, edges: Edges, run: Run, keep: Keep) -> Trained:
    """Train on an edge table, and hand the model to `keep` while the tier still holds it."""

    def prepare(table: EdgeTable, settings: Settings) -> Algorithm:
        return ALGORITHMS[settings.algorithm](context.sift(table), settings)

    with context.stage("ingest"):
        algorithm, data_time = _ingest(context.spark, edges, context.settings, prepare, log.info)
    return Trained(*_train(context, algorithm, run, keep), data_time)


def embed_walks(context: Context, inputs: Sequence[str], run: Run, keep: Keep) -> Trained:
    with context.stage("ingest"):
        algorithm = SkipGram(read_walks(context.spark, inputs), ", ".join(inputs), context.settings)
        for line in describe_input(algorithm.facts):
            log.info(line)
    return Trained(*_train(context, algorithm, run, keep), None)


def _ingest(
    spark: SparkSession,
    edges: Edges,
    settings: Settings,
    prepare: Callable[[EdgeTable, Settings], A],
    say: Callable[[str], None],
) -> tuple[A, float | None]:
    """The algorithm with its input prepared, and the time of the newest edge."""
    table = read_edges(spark, edges, settings, settings.ends_differ)
    try:
        for line in table.understood:
            say(line)
        algorithm = prepare(table, settings)
    finally:
        table.release()
    for line in describe_input(algorithm.facts):
        say(line)
    return algorithm, table.latest_time


def _check(needs: Requirements, room: Capacity, settings: Settings, say: Callable[[str], None]) -> Requirements:
    for line in describe_needs(needs, room):
        say(line)
    require_fit(needs, room, settings.replicas)
    return needs


def _train(context: Context, algorithm: Algorithm, run: Run, keep: Keep) -> tuple[Model, dict[str, Any]]:
    settings = context.settings

    def attempt(job: Job) -> Model:
        model = algorithm.train(context, job, needs, checkpoints)
        with context.stage("export"):
            keep(model, algorithm.facts["nodes"])
        return model

    try:
        identity = {"input": algorithm.fingerprint, "warm": bool(context.previous), **settings.of_result()}
        checkpoints = Checkpoints(context.spark, run.checkpoints, settings.checkpoint_seconds, identity)
        room = context.room()
        needs = _check(algorithm.needs(room.servers, context.workers()), room, settings, log.info)
        model = context.with_reloads(run.id.replace("+", "_").replace("=", "_"), attempt)
    finally:
        algorithm.release()
    tier = {
        "servers": room.servers,
        "replicas": settings.replicas,
        "reloads": context.reloads,
        "estimated_bytes": server_bytes(needs, room.servers),
        "peak_bytes": max((usage.peak_bytes for usage in context.tier.status().usage.values()), default=0),
    }
    return model, {**algorithm.facts, "stages": context.stage.figures, "training": model.training, "tier": tier}
