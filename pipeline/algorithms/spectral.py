"""Vectors from a few products with the adjacency and no walks, in the manner of ProNE, FastRP and Cleora.

With P for the mean over neighbours, the vectors are (1 + P)² of the propagated rows. The propagation keeps P's
strongest directions of either sign. The smoothing removes the negative ones, on which neighbours disagree, and so also
brings the two sides of a two-sided graph into one space.
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator

from psembed.errors import require
from psembed.pipeline import settings
from psembed.pipeline.algorithms.base import Algorithm, Model, TrainingJob, graph_of, vectors_spec
from psembed.pipeline.algorithms.hope import MESSAGE_COPIES
from psembed.pipeline.algorithms.sampled import blend_requirements, graph_requirements, with_features
from psembed.pipeline.job import Reading, Requirements
from psembed.psserver.client import Tier
from psembed.psserver.client.graph import neighbour_means
from psembed.psserver.client.slices import SlicesClient, U, V
from psembed.psserver.kernels import uniform_rows
from psembed.psserver.specs import BLOCK_BYTES
from psembed.runs.report import TrainingFigures
from psembed.spark_jobs.engine.tasks import TaskTable, TierLink
from psembed.spark_jobs.graph.blocks import Nodes
from psembed.spark_jobs.sources.edges import EdgeTable
from psembed.spark_jobs.training import export
from psembed.spark_jobs.training.export import VECTOR, Rows, load_rows, model_tables, smoothed
from psembed.spark_jobs.training.propagation import IndexSweep, Propagation, gram_of, step_bytes, sweep_bytes, whitening
from psembed.spark_jobs.training.rounds import TaskSweep

log = logging.getLogger(__name__)

STEPS = 24


@dataclass(frozen=True)
class SpectralRecipe:
    ridge: float = 0.5  # whitening is only partial, so that the graph's strong directions keep more weight
    length: float = 3.0  # of a published vector, as skip-gram's
    release_steps: int = 4  # the last ones, which follow a trial; even, since steps write U and V in turn


@dataclass(frozen=True)
class SpectralSteps:
    """Steps write U and V in turn, and the last one writes V. So the start is in the matrix `written_by(0)`."""

    rows: Propagation
    steps: int
    recipe: SpectralRecipe

    def run(self, sweep: IndexSweep, done: int = 0, after: Callable[[int], None] = lambda _: None) -> None:
        """Go on from `done` steps, and leave (1 + P) of the result in U. The export applies the other (1 + P)."""
        pending = np.eye(self.rows.columns, dtype=np.float32)
        if done:
            pending = whitening(sweep(partial(self._gram, self.written_by(done))), self.recipe.ridge)
        for step in range(done + 1, self.steps + 1):
            work = partial(self.rows.step, self.written_by(step - 1), self.written_by(step), pending)
            pending = whitening(sweep(work), self.recipe.ridge)
            after(step)
        sweep(partial(self._smooth, pending))

    def written_by(self, step: int) -> int:
        return U if (self.steps - step) % 2 else V

    def _gram(self, matrix: int, tier: Tier, nodes: np.ndarray) -> np.ndarray:
        return gram_of(self.rows.own(SlicesClient(tier, self.rows.store), nodes, matrix))

    def _smooth(self, pending: np.ndarray, tier: Tier, nodes: np.ndarray) -> int:
        rows = self.rows
        slices = SlicesClient(tier, self.rows.store)
        rows.write(slices, nodes, U, (rows.own(slices, nodes, V) + rows.means(slices, nodes, V)) @ pending)
        return len(nodes)


def load_start(nodes: Nodes, link: TierLink, store: str, matrix: int, seed: int) -> None:
    """A node's row depends on its id and the seed alone, so a graph that changes little gets similar vectors."""

    def make(batch: pa.RecordBatch, dim: int) -> dict[int, np.ndarray]:
        return {matrix: uniform_rows(seed, batch["key"].to_numpy(), dim)}

    load_rows(nodes.rows.select("index", "key"), link, store, make)


def tables(nodes: Nodes, link: TierLink, store: str, graph: str, length: float) -> tuple[TaskTable, TaskTable]:
    """As `model_tables`. A vector is the direction of U plus its neighbours' mean."""

    def vector(rows: Rows) -> np.ndarray:
        assert rows.graph
        return smoothed(rows.u, neighbour_means(rows.graph, rows.slices, rows.nodes, v=0), 1, length)

    return model_tables(nodes, link, store, {"vector": (VECTOR, vector)}, {}, graph)


class Spectral(Algorithm):
    class Settings(settings.Settings):
        steps: int = Field(
            STEPS, ge=1, le=1000, description="spectral: times that each row is averaged over its neighbours."
        )

        @model_validator(mode="after")
        def _check(self) -> Self:
            require(self.dim > 1, "--algorithm spectral needs a --dim of at least 2, since its vectors are directions")
            return self

    # Along edges that lead one way, all rows would end as those of the few nodes that the paths end at.
    ignores = frozenset({"learning_rate", "directed"})
    starts_warm = False
    reseeds = False
    recipe = SpectralRecipe()

    def __init__(self, table: EdgeTable, settings: Settings, until: ExitStack) -> None:
        super().__init__(graph_of(table, settings, until))
        self._settings = settings

    def requirements(self, servers: int, workers: int) -> Requirements:
        settings = self._settings
        graph = self.graph
        nodes = self.nodes.count
        vectors = vectors_spec(settings, nodes, settings.dim, servers)
        slices = vectors.partitions
        matrix = nodes * settings.dim * 4
        sweep = sweep_bytes(vectors, graph.sizes.entries)
        steps = settings.steps * step_bytes(vectors, graph.sizes.entries, servers)
        own = Requirements(
            {"vectors": vectors},
            {"train": steps + sweep + 2 * matrix, "export": sweep},
            workers * BLOCK_BYTES * MESSAGE_COPIES * -(-slices // servers),
        )
        pushed = graph_requirements(graph, servers, settings.replicas)
        return pushed | own | blend_requirements(settings, nodes, servers)

    def train(self, job: TrainingJob) -> Model:
        context = job.context
        link = job.context.link
        settings = self._settings
        nodes = self.nodes
        graph = job.push()
        store = job.store("vectors")
        released = self.recipe.release_steps if settings.steps >= 2 * self.recipe.release_steps else 0

        steps = settings.steps - (released if job.phase == "trial" else 0)
        spectral = SpectralSteps(Propagation(graph, store, settings.dim), steps, self.recipe)
        reached = 0

        def after(step: int) -> None:
            nonlocal reached
            reached = step
            job.checkpoints.save_slices_if_due(link, store, nodes.count, {"steps": step})

        with context.stage("train", lambda: Reading(reached / steps, reached, "steps")):
            done = resumed_at = self._start(job, spectral, goes_on=bool(job.trial and released))
            if job.trial and not done:
                done = job.trial["steps"] if released else 0
                resumed_at = job.trial["resumed_at_step"]
            spectral.run(TaskSweep.for_steps(link, context.tier, spectral.rows, context.workers), done, after)
        vectors, state = tables(nodes, link, store, graph, self.recipe.length)
        slices = job.requirements.stores["vectors"].partitions
        return Model(
            with_features(job, nodes, vectors, graph, self.recipe.length),
            state,
            "cosine",
            TrainingFigures(**{"steps": steps, "resumed_at_step": resumed_at, "slices": slices}),
        )

    def _start(self, job: TrainingJob, spectral: SpectralSteps, goes_on: bool) -> int:
        """Load any checkpoint, and return its steps. Else start the rows, unless it `goes_on` from a trial."""
        store = spectral.rows.store
        if saved := job.checkpoints.load():
            log.info("resuming from the checkpoint after step %d", saved.cursor["steps"])
            export.push_rows(saved.rows, job.context.link, store)
            return saved.cursor["steps"]
        if not goes_on:
            load_start(self.nodes, job.context.link, store, spectral.written_by(0), self._settings.seed)
        return 0
