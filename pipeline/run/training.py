"""Training a run: each attempt on a tier that is known to fit it, and the trial that lacks the hold-out."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import NamedTuple

from psembed.pipeline.algorithms.base import Algorithm, Model, TrainingJob, TrialResults
from psembed.pipeline.features.spark import NodeFeatures
from psembed.pipeline.job import Context, check_fit, laid_out
from psembed.pipeline.recommend.spark import RankerPlan
from psembed.pipeline.refresh.gates import score_edges
from psembed.pipeline.refresh.previous_run import PreviousRun
from psembed.pipeline.refresh.spark import GateEdges, Inspection, choose_edges, inspect
from psembed.pipeline.settings import Settings
from psembed.psserver.client import Job
from psembed.runs.layout import Run
from psembed.runs.report import TrainingFigures
from psembed.spark_jobs.graph import HoldOutRule
from psembed.spark_jobs.graph.holdout import HoldOut, hold_out
from psembed.spark_jobs.training.export import among
from psembed.spark_jobs.training.rounds import Checkpoints
from psembed.spark_jobs.training.warm import WarmStart

log = logging.getLogger(__name__)


def training_attempts(
    context: Context,
    algorithm: Algorithm,
    features: NodeFeatures | None,
    run: Run,
    warm: WarmStart | None = None,
    held_out: int = 0,
) -> Iterator[AbstractContextManager[TrainingJob]]:
    """As `Context.attempts`, after refusing a job that does not fit, or another run's checkpoint.

    `held_out` is the fingerprint of the hold-out.
    """
    settings = context.settings
    identity = {
        "input": algorithm.fingerprint,
        "held_out": held_out,
        "warm": bool(warm),
        "recipe": asdict(algorithm.recipe),
    }
    checkpoints = Checkpoints(
        context.spark, run.checkpoints, settings.checkpoint_seconds, identity | settings.of_result()
    )
    capacity = context.capacity()
    requirements = laid_out(partial(algorithm.requirements, workers=context.workers()), capacity, settings)
    check_fit(requirements, capacity, settings.replicas, log.info)

    @contextmanager
    def training(attempt: AbstractContextManager[Job], reloads: int) -> Iterator[TrainingJob]:
        with attempt as lease:
            yield TrainingJob(
                context, lease, requirements, checkpoints, warm, features, capacity.servers, reloads, algorithm.graph
            )

    for reloads, attempt in enumerate(context.attempts(run.id.replace("+", "_").replace("=", "_"))):
        yield training(attempt, reloads)


class Trial(NamedTuple):
    held: HoldOut
    gate: GateEdges | None
    ranker: RankerPlan | None  # if it has a hold-out

    @property
    def fingerprint(self) -> int:
        """0 where the settings and the data say what is held out."""
        return self.held.fingerprint if self.gate or self.ranker else 0


def tests_edges(algorithm: Algorithm, settings: Settings, refresh: bool) -> bool:
    return bool(refresh and settings.gate_holdout and algorithm.predicts_edges)


def plan_trial(
    algorithm: Algorithm, settings: Settings, refresh: bool, previous: PreviousRun | None, ranker: RankerPlan | None
) -> Trial | None:
    """None if nothing is held out."""
    graph = algorithm.graph
    followed = (previous.run, previous.manifest) if previous and not previous.later else None
    warm = bool(previous and previous.lends_state(settings))
    rules: list[HoldOutRule] = [ranker.rule] if ranker and ranker.rule else []
    gate = None
    if tests_edges(algorithm, settings, refresh):
        rest = hold_out(graph, rules).trial if rules else graph
        gate = choose_edges(graph, rest, settings.gate_holdout, followed, warm)
        rules += [gate.rule] if len(gate.edges) else []
    if not (rules or algorithm.marks_rows):
        return None
    return Trial(hold_out(graph, rules), gate, ranker if ranker and ranker.rule else None)


def train(
    algorithm: Algorithm, job: TrainingJob, trial: Trial | None, before: Inspection | None
) -> tuple[Model, TrialResults | None]:
    """The model that has trained on every edge. `before` has the previous run's vectors of the gates' nodes."""
    if trial is None:
        return algorithm.train(job), None
    job.checkpoints.rewind()
    if job.checkpoints.trial is None:
        trial_job = replace(job, graph=trial.held.trial, phase="trial")
        job.checkpoints.trial = _score(trial_job, algorithm.train(trial_job), trial, before).as_dict()
    results = TrialResults.model_validate(job.checkpoints.trial)
    model = algorithm.train(replace(job, graph=trial.held.graph, phase="release", trial=results.training.as_dict()))
    figures = TrainingFigures(**results.training.as_dict() | model.training.as_dict())
    return replace(model, training=figures, start=results.start), results


def _score(job: TrainingJob, model: Model, trial: Trial, before: Inspection | None) -> TrialResults:
    results = TrialResults(start=model.start, training=model.training)
    if trial.gate and len(trial.gate.edges):
        with job.context.stage("check"):
            wanted = trial.gate.nodes
            seen = inspect(among(model.embeddings, wanted), list(model.vectors), 0, wanted)
            results.auc, results.auc_change = score_edges(trial.gate, model, seen, before)
    if trial.ranker:
        with job.context.stage("ranker"):
            results.ranker = trial.ranker.fit(job.context, trial.held.graph, model, job.features).as_dict()
    return results
