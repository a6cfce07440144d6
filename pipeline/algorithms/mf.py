"""Matrix factorisation of ratings, by stochastic gradient steps under stale synchronous parallel clocks."""

import logging

from psembed.learning.factorisation.recipe import LEARNING_RATE, Recipe, clocks_for
from psembed.pipeline.algorithms.base import Model
from psembed.pipeline.cli.progress import Reading
from psembed.pipeline.embedding.context import Context
from psembed.pipeline.embedding.sizing import Requirements
from psembed.pipeline.settings.schema import Settings
from psembed.psserver.client.job import Job
from psembed.psserver.client.tables import Table
from psembed.psserver.rows import KEY_CACHE_BYTES
from psembed.psserver.specs import BLOCK_BYTES
from psembed.spark_jobs.sources.edges import EdgeTable
from psembed.spark_jobs.training.checkpoints import Checkpoints
from psembed.spark_jobs.training.factorisation.ratings import build_ratings
from psembed.spark_jobs.training.factorisation.rounds import Factorisation, count_shards
from psembed.spark_jobs.training.factorisation.state import embeddings

log = logging.getLogger(__name__)

MESSAGE_COPIES = 8  # of a push's rows, that a server has in memory while it applies and ships them


class MatrixFactorisation:
    predicts_edges = False  # it holds out ratings itself, and its gate is their RMSE

    def __init__(self, table: EdgeTable, settings: Settings) -> None:
        self._settings, self._ratings = settings, build_ratings(table, settings.holdout)
        self.facts, self.fingerprint = self._ratings.facts, self._ratings.items.fingerprint
        self._training: Factorisation | None = None
        if merged := self.facts["rows"]["merged"]:
            rule = self.facts["ratings"]["repeats"]
            log.info("%s ratings repeat a user and an item; each such pair keeps its %s", f"{merged:,}", rule)

    def needs(self, servers: int, workers: int) -> Requirements:
        settings, ratings = self._settings, self._ratings
        workers = min(workers, settings.workers or workers, ratings.users)
        recipe, items = self._recipe(workers), ratings.items.count
        staleness = None if settings.staleness == "unbounded" else settings.staleness
        batches = recipe.clocks * count_shards(ratings, recipe.width, workers)
        rows = min(ratings.training, batches * items)  # in an epoch, at most: an item moves once in a batch
        return Requirements(
            {"items": recipe.item_table(items, workers, staleness, servers, settings.replicas)},
            {"train": (2 * recipe.epochs + 1) * rows * 4 * recipe.width, "export": items * 16 * recipe.width},
            KEY_CACHE_BYTES + workers * BLOCK_BYTES * MESSAGE_COPIES,
        )

    def train(self, context: Context, job: Job, needs: Requirements, checkpoints: Checkpoints) -> Model:
        ratings, spec = self._ratings, needs.stores["items"]
        store, lanes = job.create_store("items", spec), spec.table.workers
        recipe, table = self._recipe(lanes), Table(context.tier, store)
        if self._training:
            self._training.release()
        self._training = training = Factorisation(ratings, recipe, context.link, store, lanes, checkpoints)

        def gauge() -> Reading:
            done = training.epochs_done(table)
            return Reading(done / recipe.epochs, done * ratings.training, "ratings")

        with context.stage("train", gauge):
            figures = training.run()
        if ratings.held_out:
            log.info("held-out RMSE: %.4g on %s ratings", figures["held_out_rmse"], f"{ratings.held_out:,}")
        state = training.state()
        return Model(embeddings(ratings, state), state, "dot", figures)

    def release(self) -> None:
        if self._training:
            self._training.release()
        self._ratings.release()

    def _recipe(self, lanes: int) -> Recipe:
        settings, width = self._settings, self._settings.dim - 1
        clocks = clocks_for(self._ratings.training / count_shards(self._ratings, width, lanes), width)
        rate = settings.learning_rate or LEARNING_RATE
        return Recipe(width, settings.epochs, clocks, rate, settings.regularisation, settings.seed)
