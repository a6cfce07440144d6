"""Most algorithms pair a sampler, which makes sequences of nodes, with an objective, which trains on them.

Skip-gram is the usual objective. On the user's own sequences it is `psembed train`.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from pydantic import BaseModel, Field
from pyspark.sql import DataFrame

from psembed.pipeline.algorithms.base import Algorithm, Model, TrainingJob, typical_length, vectors_spec
from psembed.pipeline.features import WIDTH
from psembed.pipeline.features.spark import CodeStore, blended
from psembed.pipeline.job import Requirements
from psembed.pipeline.settings import Settings
from psembed.psserver.client.slices import SlicesClient
from psembed.psserver.specs import BLOCK_BYTES, MAX_WINDOW, NEGATIVES, slices_spec
from psembed.runs.report import TrainingFigures
from psembed.spark_jobs.engine.tasks import AnyTable, as_frame
from psembed.spark_jobs.graph.blocks import Graph, Nodes
from psembed.spark_jobs.graph.push import graph_shape, spread
from psembed.spark_jobs.training import export
from psembed.spark_jobs.training.corpus import Corpus, FocusedWalks, GraphWalks, Sequences, released_edges
from psembed.spark_jobs.training.lanes import Lane, SkipGramRecipe
from psembed.spark_jobs.training.rounds import Training
from psembed.spark_jobs.training.walks import MOST, Walker
from psembed.spark_jobs.training.warm import load_previous

WINDOW = 10
SAMPLED_ROWS = 1024
MESSAGE_COPIES = 8  # of a batch's products and logits, that a session's thread has in memory at its peak


class WalkSettings(BaseModel):
    walks_per_node: int = Field(
        MOST, ge=1, le=100_000, description="Walks that start from each node. If not given, node2vec may make fewer."
    )
    walk_length: int = Field(80, ge=2, le=10_000, description="Nodes in a walk, the start included.")


class Sampler(Protocol):
    graph: Graph
    tokens: int  # that it will make, at most
    longest: int  # the tokens of its longest sequence

    def requirements(self, servers: int) -> Requirements: ...

    def load(self, job: TrainingJob) -> Corpus:
        """Put what it samples from on the tier."""


class Objective(Protocol):
    @property
    def recipe(self) -> object: ...

    def requirements(self, sampler: Sampler, servers: int, workers: int) -> Requirements: ...

    def train(self, job: TrainingJob, corpus: Corpus) -> Model: ...


S = TypeVar("S", bound=Sampler)


class SampledAlgorithm(Algorithm, Generic[S]):
    def __init__(self, sampler: S, objective: Objective) -> None:
        super().__init__(sampler.graph)
        self.sampler = sampler
        self.objective = objective
        self.recipe = objective.recipe

    def requirements(self, servers: int, workers: int) -> Requirements:
        return self.sampler.requirements(servers) | self.objective.requirements(self.sampler, servers, workers)

    def train(self, job: TrainingJob) -> Model:
        return self.objective.train(job, self.sampler.load(job))


def graph_requirements(graph: Graph, servers: int, replicas: int) -> Requirements:
    pushed = (graph.nodes.count * 21 + graph.sizes.entries * (12 if graph.sizes.weighted else 4)) * replicas
    return Requirements({"graph": spread(graph_shape(graph), servers, replicas)}, {"push": pushed})


class WalkSampler:
    """Pushes a graph to the tier, and makes `walks` walks on it."""

    def __init__(self, graph: Graph, walker: Walker, walks: int, settings: Settings) -> None:
        self.graph = graph
        self.walker = walker
        self.walks = walks
        self.settings = settings
        self.tokens = walks * walker.length
        self.longest = walker.length

    def requirements(self, servers: int) -> Requirements:
        walking = Requirements({}, {"walk": (self.tokens - self.walks) * self.walker.bytes_per_step(servers)})
        return graph_requirements(self.graph, servers, self.settings.replicas) | walking

    def load(self, job: TrainingJob) -> GraphWalks:
        return self.walks_on(job, job.push(), self.walker)

    def walks_on(self, job: TrainingJob, store: str, walker: Walker) -> GraphWalks:
        return GraphWalks(job.context.link, store, walker, self.walks, self.graph.nodes.type_sizes)


def blend_requirements(settings: Settings, nodes: int, servers: int) -> Requirements:
    if not settings.features:
        return Requirements({}, {})
    codes = slices_spec(nodes, WIDTH, servers, settings.replicas, settings.sync_seconds)
    return Requirements({"features": codes}, {"features": nodes * WIDTH * 28})


def with_features(job: TrainingJob, nodes: Nodes, vectors: AnyTable, graph: str | None, length: float) -> AnyTable:
    """The embeddings to publish, from `vectors`. Codes are averaged over `graph`, if given."""
    if job.features:
        with job.context.stage("features"):
            codes = CodeStore(job.context.link, job.create_store("features"), graph)
            vectors = blended(job.features, nodes, as_frame(vectors), codes, job.context.settings.dim, length)
    return vectors


class WindowSettings(BaseModel):
    window: int = Field(WINDOW, ge=1, le=MAX_WINDOW, description="Context nodes on each side of a node in a walk.")


class SmoothedSettings(Settings):
    smooth: float = Field(
        1.0,
        ge=0,
        le=100,
        description="Add this many times its neighbours' mean to each vector, and fix its length. 0: plain U + V.",
    )


@dataclass(frozen=True)
class SkipGram:
    """On walks over a graph on the tier, it also smooths the vectors, and starts warm in a refresh."""

    settings: SmoothedSettings
    window: int = WINDOW
    recipe: SkipGramRecipe = field(default_factory=SkipGramRecipe)
    make_lane: Callable[..., Lane] = Lane
    cuts: tuple[int, ...] = ()  # as in `Model`

    def requirements(self, sampler: Sampler, servers: int, workers: int) -> Requirements:
        settings = self.settings
        nodes = sampler.graph.nodes.count
        tokens = sampler.tokens
        vectors = vectors_spec(settings, nodes, settings.dim, servers)
        slices = vectors.partitions
        slots = NEGATIVES + 2 * min(self.window, sampler.longest - 1)
        in_flight = min(int(tokens * self.recipe.in_flight_share) * slots, workers * BLOCK_BYTES)
        products = 0 if slices == 1 and self.make_lane is Lane else 2 * slots
        own = Requirements(
            {"vectors": vectors},
            {"train": tokens * slices * (products + 4), "export": nodes * settings.dim * 16},
            in_flight * MESSAGE_COPIES * -(-slices // servers),
        )
        return own | blend_requirements(settings, nodes, servers)

    def train(self, job: TrainingJob, corpus: Corpus) -> Model:
        context = job.context
        link = job.context.link
        settings = self.settings
        recipe = self.recipe
        nodes = job.graph.nodes
        store = job.store("vectors")
        graph = changes = share = None
        if isinstance(corpus, GraphWalks):
            graph = corpus.store
            salt = job.warm.salt if job.warm else 0
            least_walks = recipe.least_walks - (recipe.release_walks if job.phase == "trial" else 0)
            if job.trial:
                changes = released_edges(job.graph)
                salt += 1
                least_walks = recipe.release_walks
            elif job.warm:
                with context.stage("warm start"):
                    changes = load_previous(job.warm, nodes, link, graph, store, recipe)
            if changes:
                corpus = FocusedWalks(corpus, changes, salt, recipe, least_walks)
                share = corpus.focus.share
        workers = partial(context.workers, store)
        training = Training(
            link, store, corpus, job.checkpoints, workers, recipe, share, self.make_lane, trial=job.trial
        )
        rate = (settings.learning_rate or recipe.rate) * (recipe.warm_rate if changes else 1)
        with context.stage("train", job.gauge_of(training)):
            figures = training.run(self.window, rate, settings.seed)
        # Smoothed vectors all have one length, so only U + V can show it creeping from refresh to refresh.
        slices = SlicesClient(context.tier, store)
        sample = slices.read(np.linspace(0, nodes.count - 1, min(nodes.count, SAMPLED_ROWS)).astype(np.int32))[0]
        figures |= {"slices": job.requirements.stores["vectors"].partitions, "length": typical_length(sample.sum(1))}
        vectors, state = export.skipgram_tables(nodes, link, store, graph, settings.smooth, recipe)
        return Model(
            with_features(job, nodes, vectors, graph if settings.smooth else None, recipe.smoothed_length),
            state,
            "cosine",
            TrainingFigures(**figures, **({"changed": changes.nodes} if changes and not job.trial else {})),
            start="warm" if changes else "cold",
            cuts=() if job.features else self.cuts,
            mixed=bool(job.features),
        )


class SequenceSampler(Sequences):
    def requirements(self, servers: int) -> Requirements:
        return Requirements({}, {})

    def load(self, job: TrainingJob) -> Sequences:
        self.link = job.context.link
        return self


class OwnSequences(SampledAlgorithm[SequenceSampler]):
    def __init__(self, walks: DataFrame, name: str, settings: Any, until: ExitStack) -> None:
        """`settings` are node2vec's."""
        super().__init__(
            SequenceSampler(walks, name, settings.window, settings.seed, until), SkipGram(settings, settings.window)
        )
