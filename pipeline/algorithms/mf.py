"""Matrix factorisation of ratings, by stochastic gradient steps under stale synchronous parallel clocks."""

import logging
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from psembed.errors import require
from psembed.learning.factorisation.recipe import RECIPE, FactorisationPlan, clocks_for
from psembed.pipeline.algorithms.base import Algorithm, Model, TrainingJob
from psembed.pipeline.cli.progress import Reading
from psembed.pipeline.embedding.sizing import Requirements
from psembed.pipeline.settings import schema
from psembed.psserver.client.tables import Table
from psembed.psserver.rows import KEY_CACHE_BYTES
from psembed.psserver.specs import BLOCK_BYTES
from psembed.runs.report import TrainingFigures
from psembed.spark_jobs.sources.edges import EdgeTable
from psembed.spark_jobs.training.factorisation.ratings import build_ratings
from psembed.spark_jobs.training.factorisation.rounds import Factorisation, count_shards
from psembed.spark_jobs.training.factorisation.state import embeddings

log = logging.getLogger(__name__)

MESSAGE_COPIES = 8  # of a push's rows, that a server has in memory while it applies and ships them


class MatrixFactorisation(Algorithm):
    class Settings(schema.Settings):
        epochs: int = Field(20, ge=1, le=100_000, description="mf: passes over the ratings.")
        staleness: Annotated[int, Field(ge=0, lt=2**31)] | Literal["unbounded"] = Field(
            3, description="mf: clocks by which a worker may lead the slowest, or unbounded."
        )
        regularisation: float = Field(1.0, ge=0, le=1e6, description="mf: multiplies the penalty on the factors.")
        holdout: float = Field(0.05, ge=0, le=0.5, description="mf: share of the ratings held out, for the RMSE.")

        @model_validator(mode="after")
        def _check(self) -> Self:
            require(self.dim >= 3, "--algorithm mf needs a --dim of 3 or more: two columns hold the biases")
            require(not self.half_life, "--half-life would change the ratings of --algorithm mf; use --since")
            require(not self.sequences, "--algorithm mf needs ratings, and --sequences makes edges that have none")
            return self

    ignores = frozenset({"slices", "repeats"})
    reads_ratings = True
    inference = "ratings"
    recipe = RECIPE
    predicts_edges = False  # it holds out ratings itself, and its gate is their RMSE

    def __init__(self, table: EdgeTable, settings: Settings) -> None:
        self._settings, self._ratings = settings, build_ratings(table, settings.holdout)
        self.summary, self.fingerprint = self._ratings.summary, self._ratings.items.fingerprint
        self._training: Factorisation | None = None
        if (merged := self.summary.rows.merged) and self.summary.ratings:
            rule = self.summary.ratings["repeats"]
            log.info("%s ratings repeat a user and an item; each such pair keeps its %s", f"{merged:,}", rule)

    def requirements(self, servers: int, workers: int) -> Requirements:
        settings, ratings = self._settings, self._ratings
        workers = min(workers, settings.workers or workers, ratings.users)
        plan, items = self._plan(workers), ratings.items.count
        staleness = None if settings.staleness == "unbounded" else settings.staleness
        batches = plan.clocks * count_shards(ratings, plan.width, workers)
        rows = min(ratings.training, batches * items)  # in an epoch, at most: an item moves once in a batch
        return Requirements(
            {"items": plan.item_table(items, workers, staleness, servers, settings.replicas)},
            {"train": (2 * plan.epochs + 1) * rows * 4 * plan.width, "export": items * 16 * plan.width},
            KEY_CACHE_BYTES + workers * BLOCK_BYTES * MESSAGE_COPIES,
        )

    def train(self, job: TrainingJob) -> Model:
        ratings, context = self._ratings, job.context
        store, lanes = job.create_store("items"), job.requirements.stores["items"].table.workers
        plan, table = self._plan(lanes), Table(context.tier, store)
        if self._training:
            self._training.release()
        self._training = training = Factorisation(ratings, plan, context.link, store, lanes, job.checkpoints)

        def gauge() -> Reading:
            done = training.epochs_done(table)
            return Reading(done / plan.epochs, done * ratings.training, "ratings")

        with context.stage("train", gauge):
            figures = training.run()
        if ratings.held_out:
            log.info("held-out RMSE: %.4g on %s ratings", figures["held_out_rmse"], f"{ratings.held_out:,}")
        state = training.state()
        return Model(embeddings(ratings, state), state, "dot", TrainingFigures(**figures))

    def release(self) -> None:
        if self._training:
            self._training.release()
        self._ratings.release()

    def _plan(self, lanes: int) -> FactorisationPlan:
        settings, width = self._settings, self._settings.dim - 1
        clocks = clocks_for(self._ratings.training / count_shards(self._ratings, width, lanes), width)
        rate = settings.learning_rate or RECIPE.rate
        return FactorisationPlan(width, settings.epochs, clocks, rate, settings.regularisation, settings.seed)
