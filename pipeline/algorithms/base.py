"""What the pipeline asks of an algorithm, what it gives the algorithm to train with, and what it gets back."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np

from psembed.pipeline import settings
from psembed.pipeline.features.model import Layer
from psembed.pipeline.features.spark import NodeFeatures
from psembed.pipeline.job import Context, Gauge, Reading, Requirements, server_bytes
from psembed.pipeline.settings import Settings
from psembed.psserver.client import Job
from psembed.psserver.client.slices import SlicesClient
from psembed.psserver.specs import slices_spec
from psembed.psserver.wire.tier_pb2 import GraphSpec, StoreSpec
from psembed.runs.manifest import GraphLayout, Inference, Metric, Record
from psembed.runs.report import Start, TrainingFigures
from psembed.runs.storage import Location
from psembed.spark_jobs.engine.tasks import AnyTable
from psembed.spark_jobs.graph.blocks import Graph
from psembed.spark_jobs.graph.build import build_graph, weighting_for
from psembed.spark_jobs.graph.push import graph_shape, push_graph
from psembed.spark_jobs.graph.stored import store_nodes, store_rows
from psembed.spark_jobs.sources.edges import EdgeTable
from psembed.spark_jobs.training.rounds import Checkpoints, Rounds
from psembed.spark_jobs.training.warm import WarmStart

Phase = Literal["whole", "trial", "release"]


class Auc(Record):
    edges: int
    value: float = 0.5  # it and its standard error are only measured on enough edges
    error: float | None = None


class AucChange(Auc):
    """On the edges whose ends the previous run has too. The error is that of the difference."""

    previous: float = 0.5


def typical_length(matrix: np.ndarray) -> float:
    return float(np.median(np.linalg.norm(matrix, axis=1)))


@dataclass(frozen=True)
class TrainingJob:
    """One attempt at training. If the tier loses a partition, the next attempt gets a new lease and empty stores.

    With a hold-out, an attempt has two phases: the trial trains without it, and the release goes on with every edge.
    A release finds the trial's rows on the tier, unless it has a checkpoint of its own to load.
    """

    context: Context
    lease: Job
    requirements: Requirements
    checkpoints: Checkpoints
    warm: WarmStart | None  # in a refresh that may start from the previous run's state
    features: NodeFeatures | None
    servers: int
    reloads: int  # attempts before this one
    graph: Graph  # to train on in this phase
    phase: Phase = "whole"
    trial: dict[str, Any] | None = None  # in a release, the trial's training figures
    stores: dict[str, str] = field(default_factory=dict)  # the names on the tier of those made so far

    def store(self, name: str) -> str:
        """One of the stores in `requirements`, with what an earlier phase left in it. Returns its name on the tier."""
        return self.stores.get(name) or self.create_store(name)

    def create_store(self, name: str, shape: GraphSpec | None = None) -> str:
        """An empty one, in place of an earlier phase's. A graph may have another `shape` in this phase."""
        spec = self.requirements.stores[name]
        if shape:
            spec = StoreSpec(partitions=spec.partitions, replicas=spec.replicas, graph=shape)
        if name in self.stores:
            self.lease.drop_store(self.stores[name])
        self.stores[name] = self.lease.create_store(f"{name}-again" if name in self.stores else name, spec)
        return self.stores[name]

    def push(self) -> str:
        """Put this phase's graph in the store `graph`."""
        store = self.create_store("graph", graph_shape(self.graph))
        with self.context.stage("push"):
            push_graph(self.graph, self.context.link, store)
        return store

    def gauge_of(self, rounds: Rounds) -> Gauge:
        slices = SlicesClient(self.context.tier, rounds.store)

        def gauge() -> Reading | None:
            if not (seen := rounds.progress(slices)):
                return None
            share, loss = seen
            return Reading(share, share * rounds.expected_tokens, "tokens", f"loss {loss:.3f}")

        return gauge

    def tier_figures(self) -> dict[str, int]:
        return {
            "servers": self.servers,
            "replicas": self.context.settings.replicas,
            "reloads": self.reloads,
            "estimated_bytes": server_bytes(self.requirements, self.servers),
            "peak_bytes": max((usage.peak_bytes for usage in self.context.tier.status().usage.values()), default=0),
        }


@dataclass(frozen=True)
class Model:
    """A trained model. Its tables may read from the tier, so they are written before the job ends."""

    embeddings: AnyTable  # by range and rising `index`, which it has as a column
    state: AnyTable
    metric: Metric
    training: TrainingFigures
    vectors: dict[str, str] = field(default_factory=lambda: {"vector": "node"})  # the role of each vector column
    start: Start = "cold"  # a refresh rotates a cold model onto the previous run's space
    cuts: tuple[int, ...] = ()  # the dimensions at which a vector's next part begins; each part is rotated on its own
    mixed: bool = False  # the embeddings are not in the state's space, so even a warm refresh rotates them
    hidden: dict[str | None, list[Layer]] = field(default_factory=dict)  # by type: its own layers over a node's code
    chosen: dict[str, Any] = field(default_factory=dict)  # the settings that the user left to the run
    store: str | None = None  # of `ranking`: the slices whose U has each node's direction, or zeros if it has no edge


class TrialResults(Record):
    """What is kept of a trial. Checkpoints hold it."""

    start: Start
    training: TrainingFigures
    auc: Auc | None = None
    auc_change: AucChange | None = None
    ranker: dict[str, Any] | None = None


class Algorithm(ABC):
    """It is made from an `EdgeTable`, its `Settings`, and an `ExitStack` until whose end it may cache its input.

    That prepares the input in Spark, and touches no server.
    """

    # The common settings, with the algorithm's own fields and checks. Each field becomes a flag and a config key.
    Settings: ClassVar[type[settings.Settings]]
    ignores: ClassVar[frozenset[str]] = frozenset()  # common settings that it has no use for, and that are refused
    predicts_edges: ClassVar[bool] = True  # its vectors should tell edges from non-edges, so a refresh tests that
    # A weight is a rating, so 0 is an edge; edges lead one way; and without types, their ends are a user and an item.
    reads_ratings: ClassVar[bool] = False
    # The run fits a ranker on held-out edges. The vectors score by their dot product, and end in their popularity.
    fits_ranker: ClassVar[bool] = False
    starts_warm: ClassVar[bool] = True  # a refresh trains on from the previous run, and so knows of its edges
    reseeds: ClassVar[bool] = True  # each refresh in a row gets another seed, and so other samples
    inference: Inference = "neighbours"  # how a node that came later is placed; see `pipeline.infer`

    recipe: Any  # a dataclass of the constants that decide the result, stored in the manifest and in checkpoints
    understood: Sequence[str] = ()  # lines that say what it took the input to mean
    marks_rows = False  # its graph has a hold-out already

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = graph.nodes
        self.summary = graph.summary
        self.fingerprint = graph.nodes.fingerprint()  # of the prepared input

    @classmethod
    def select_edges(cls, table: EdgeTable, settings: Any) -> EdgeTable:
        """The edges that it can use."""
        return table

    @abstractmethod
    def requirements(self, servers: int, workers: int) -> Requirements: ...

    @abstractmethod
    def train(self, job: TrainingJob) -> Model: ...

    def store_graph(self, folder: Location, graph: Graph) -> GraphLayout:
        """Beside the written vectors. `graph` is its own, with the marks of any hold-out."""
        store_nodes(folder, graph.nodes)
        if graph.has_rows:
            store_rows(folder, graph.blocks)
        return graph.layout


def graph_of(table: EdgeTable, settings: Settings, until: ExitStack) -> Graph:
    """As the common settings say."""
    return build_graph(table, weighting_for(table, settings, settings.repeats), settings.directed, until)


def vectors_spec(settings: Settings, nodes: int, dim: int, servers: int) -> StoreSpec:
    """Of the slices that an algorithm trains, as the common settings say."""
    return slices_spec(nodes, dim, servers, settings.replicas, settings.sync_seconds, settings.seed, settings.slices)
