"""Vectors for retrieval: a sampled softmax over cosines from a propagated start, and a column of popularity."""

import math
from functools import partial
from typing import Self

from pydantic import Field, model_validator

from psembed.errors import require
from psembed.learning.propagation import PropagatedStart, Propagation
from psembed.learning.ranking.lane import RankingLane
from psembed.learning.ranking.recipe import PASSES, POPULARITY, RankingRecipe, RankingSchedule
from psembed.learning.walks.edges import EdgeWalker
from psembed.pipeline.algorithms.base import Algorithm, Model, TrainingJob
from psembed.pipeline.algorithms.line import EdgeSampler
from psembed.pipeline.algorithms.skipgram import MESSAGE_COPIES
from psembed.pipeline.cli.progress import Reading
from psembed.pipeline.embedding.sizing import Requirements
from psembed.pipeline.settings import schema
from psembed.psserver.client.slices import SlicesClient
from psembed.psserver.specs import default_slices, softmax_bytes
from psembed.psserver.wire.tier_pb2 import SlicesSpec, StoreSpec
from psembed.runs.report import TrainingFigures
from psembed.spark_jobs.graph.interactions import Interactions, counting_zeros
from psembed.spark_jobs.sources.edges import EdgeTable
from psembed.spark_jobs.training.ranking import RankingWork, load_rows
from psembed.spark_jobs.training.rounds import Rounds
from psembed.spark_jobs.training.sweeps import TaskSweep
from psembed.spark_jobs.vectors import ranking_tables


class Ranking(Algorithm):
    class Settings(schema.Settings):
        samples_per_edge: int = Field(
            PASSES, ge=1, le=10_000, description="ranking: edges to draw, divided by the edges."
        )
        popularity: float = Field(
            POPULARITY,
            ge=0,
            le=100,
            description="ranking: the weight in a score of the log of popularity.",
        )

        @model_validator(mode="after")
        def _check(self) -> Self:
            require(self.dim > 1, "--algorithm ranking needs a --dim of 2, since one column holds popularity")
            return self

    fits_ranker = True
    inference = "softmax"
    recipe: RankingRecipe

    @classmethod
    def select_edges(cls, table: EdgeTable, settings: Settings) -> EdgeTable:
        return counting_zeros(table)

    def __init__(self, table: EdgeTable, settings: Settings) -> None:
        recipe = self.recipe = RankingRecipe(recency=0) if settings.half_life else RankingRecipe()
        self._settings, self._data = settings, Interactions.of(table, settings.directed, settings.repeats, recipe)
        pieces = math.ceil(self._data.arcs * settings.samples_per_edge / (recipe.piece * recipe.targets))
        self._pieces, walker = max(pieces, recipe.least_pieces), EdgeWalker(2 * recipe.piece, 1, 1, settings.seed)
        self._sampler = EdgeSampler(self._data.graph, walker, self._pieces, settings)
        self.summary, self.fingerprint = self._sampler.summary, self._sampler.fingerprint

    def requirements(self, servers: int, workers: int) -> Requirements:
        settings, recipe, graph = self._settings, self.recipe, self._data.graph
        slices, matrix = settings.slices or default_slices(settings.dim, servers), graph.nodes.count * settings.dim * 4
        shape = SlicesSpec(
            nodes=graph.nodes.count, dim=settings.dim, seed=settings.seed, ship_seconds=settings.sync_seconds
        )
        piece = softmax_bytes(recipe.piece, 1, recipe.targets, recipe.negatives)
        # A step of the start reads and multiplies lists, and writes rows: half of each where the sides take turns.
        step = (graph.entries * 8 * (1 + slices) + 2 * matrix) / (1 + self._data.two_sided)
        traffic = {
            "start": recipe.propagation_steps * step + 2 * matrix,
            "walk": self._pieces * recipe.piece * (10 + 11 * recipe.targets),
            "train": self._pieces * slices * (piece + recipe.piece * recipe.negatives + 4 * recipe.piece_tokens),
            "export": 4 * matrix,
        }
        return self._sampler.requirements(servers) | Requirements(
            {"vectors": StoreSpec(partitions=slices, replicas=settings.replicas, slices=shape)},
            traffic,
            workers * recipe.batch_pieces * piece * MESSAGE_COPIES * -(-slices // servers),
        )

    def train(self, job: TrainingJob) -> Model:
        context, settings, recipe, data = job.context, self._settings, self.recipe, self._data
        corpus, store = self._sampler.load(job), job.create_store("vectors")
        assert isinstance(corpus.walker, EdgeWalker)
        known = self._start(job, corpus.store, store)
        share = min(1, recipe.warm_share + 1 - known / data.graph.nodes.count)
        pieces, rate = math.ceil(self._pieces * share), settings.learning_rate or recipe.rate
        derive = partial(RankingSchedule.derive, recipe, self._pieces, rate, settings.seed)
        make_lane = partial(RankingLane, graph=corpus.store, walker=corpus.walker, targets=data.targets, pieces=pieces)
        rounds = Rounds(
            context.link, store, RankingWork(context.link), job.checkpoints, partial(context.workers, store)
        )
        slices = SlicesClient(context.tier, store)

        def gauge() -> Reading | None:
            if seen := rounds.progress(slices):
                return Reading(seen[0], seen[0] * rounds.expected_tokens, "tokens", f"loss {seen[1]:.3f}")
            return None

        with context.stage("train", gauge):
            figures = rounds.train(pieces * recipe.piece_tokens, derive, make_lane)
        figures |= {"slices": job.requirements.stores["vectors"].partitions, "two_sided": data.two_sided}
        return Model(
            ranking_tables.embeddings(data, context.link, store, settings.popularity, recipe, job.features),
            ranking_tables.state(data.graph.nodes, context.link, store),
            "dot",
            TrainingFigures(**figures, **({"share_of_cold": round(share, 4)} if known else {})),
            ranking_tables.roles(data),
            start="warm" if known else "cold",
            cuts=(settings.dim - 1,),
        )

    def release(self) -> None:
        self._sampler.release()

    def _start(self, job: TrainingJob, graph: str, store: str) -> int:
        """Fill the slices, unless a checkpoint will. Returns the number of nodes that start from the previous run."""
        context, settings, recipe, data = job.context, self._settings, self.recipe, self._data
        sweep = TaskSweep(context.link, data.graph.nodes.count, settings.dim, context.workers)
        propagation = PropagatedStart(Propagation(graph, store, settings.dim - 1, recipe.first_history), settings.seed)
        with context.stage("start"):
            known = load_rows(job.warm.state, data.graph.nodes, context.link, store) if job.warm else 0
            if job.checkpoints.load():
                return known
            if known:
                propagation.from_known(sweep, recipe.warm_pull)
            else:
                propagation.from_random(sweep, recipe.propagation_steps, data.targets.holds if data.two_sided else None)
        return known
