"""HNE (Chang et al., 2015): a network for each node type maps its features into one space, where edges lie close."""

import logging
import math
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import scipy
from pydantic import Field, model_validator

from psembed.errors import DivergedError, require, require_extra
from psembed.pipeline import settings
from psembed.pipeline.algorithms.base import Algorithm, Model, TrainingJob, graph_of
from psembed.pipeline.algorithms.line import EdgeSampler
from psembed.pipeline.features import WIDTH
from psembed.pipeline.features.model import Layer
from psembed.pipeline.features.spark import CodeStore
from psembed.pipeline.job import Requirements
from psembed.psserver.client import Tier
from psembed.psserver.client.graph import GraphClient
from psembed.psserver.client.slices import SlicesClient
from psembed.psserver.client.tables import Table
from psembed.psserver.specs import slices_spec
from psembed.runs.report import TrainingFigures
from psembed.spark_jobs.engine.tasks import run_on_tier
from psembed.spark_jobs.sources.edges import EdgeTable
from psembed.spark_jobs.training.corpus import GraphWalks
from psembed.spark_jobs.training.export import VECTOR, Rows, model_tables
from psembed.spark_jobs.training.walks import EdgeWalker
from psembed.spark_jobs.training.weights import (
    EXTRA,
    ROW,
    Array,
    WeightRows,
    Weights,
    lane_worker,
    random_layers,
    rectified,
    step,
    weights_spec,
)

log = logging.getLogger(__name__)

ROUNDS = 4
STEPS_AT_ONCE = 16  # whose edges and codes are fetched together

MOST_WORKERS = 4  # each step moves all the weights, and gradients that are 20 steps stale spoil them
_NO_CATEGORIES = np.zeros(0, np.int64)
_ROUNDS = {"whole": slice(None), "trial": slice(-1), "release": slice(-1, None)}


@dataclass(frozen=True)
class HneRecipe:
    hidden: int = 256
    batch: int = 256  # edges, whose destinations are each other's negatives
    negatives: float = 1.0  # the weight of an edge's negatives together, against 1 for the edge
    sharpness: float = 4.0  # multiplies a cosine
    gain: float = 4.0  # multiplies a code
    dropout: float = 0.2  # of a code's columns
    decay: float = 5e-3
    rate: float = 0.02  # unless the user gives one
    staleness: int = 1
    samples_per_edge: int = 30  # unless the user gives the samples
    least_samples: int = 50_000
    most_samples: int = 2_000_000  # the networks are small, so a larger graph needs no more
    length: float = 3.0  # of a published vector


def inputs_of(rows: np.ndarray) -> np.ndarray:
    """A node's own code, or its neighbours' mean if it has none. `rows` are [node, (own, mean), WIDTH]."""
    return np.where(rows[:, 0].any(axis=1, keepdims=True), rows[:, 0], rows[:, 1])


@dataclass(frozen=True)
class TypeNetworks:
    recipe: HneRecipe
    ends: np.ndarray  # where each type's node indexes end
    dim: int

    def start(self, seed: int) -> Weights:
        stacks: dict[str, tuple[int, ...]]
        stacks = {f"type{kind}_": (WIDTH, self.recipe.hidden, self.dim) for kind in range(len(self.ends))}
        weights = random_layers(stacks, np.random.default_rng(seed))
        weights |= {"rows": np.zeros((0, ROW)), "threshold_bias": np.zeros(1)}
        return {name: array.astype(np.float32) for name, array in weights.items()}

    def hidden_layers(self, weights: Weights, kind: int) -> list[Layer]:
        return [(self.recipe.gain * weights[f"type{kind}_0"], weights[f"type{kind}_0_bias"])]

    def vectors(self, xp: Any, weights: Weights, nodes: np.ndarray, codes: np.ndarray) -> Array:
        """Of length 1: free lengths run away under stale gradients. `xp` is numpy or autograd.numpy."""
        kinds = self._kinds(nodes)
        parts = []
        for kind in np.unique(kinds):
            hidden = rectified(weights, f"type{kind}_", 1, self.recipe.gain * codes[kinds == kind])
            parts.append(hidden @ weights[f"type{kind}_1"] + weights[f"type{kind}_1_bias"])
        rows = parts[0] if len(parts) == 1 else xp.concatenate(parts)[np.argsort(np.argsort(kinds, kind="stable"))]
        return rows / xp.sqrt(xp.sum(rows * rows, axis=1, keepdims=True) + np.float32(1e-6))

    def published(self, weights: Weights, codes: Rows) -> np.ndarray:
        return np.float32(self.recipe.length) * self.vectors(np, weights, codes.nodes, inputs_of(codes.stored[0]))

    def gradient(self, weights: Weights, edges: np.ndarray, codes: np.ndarray) -> tuple[Weights, float]:
        """Of the logistic loss of cosines less a threshold, and that loss. `codes` are of `edges.ravel()`.

        A source's negatives are the other edges' destinations that have the type of its own.
        """
        import autograd
        import autograd.numpy as xp

        def logits(weights: Weights) -> Array:
            sources, targets = (self.vectors(xp, weights, edges[:, end], codes[end::2]) for end in (0, 1))
            return self.recipe.sharpness * (sources @ targets.T - weights["threshold_bias"])

        backward, values = autograd.make_vjp(logits)(weights)
        kinds = self._kinds(edges[:, 1])
        linked = np.eye(len(edges), dtype=np.float32)
        others = (kinds[:, None] == kinds) & (edges[:, 1:] != edges[:, 1]) & (edges[:, :1] != edges[:, 1])
        shares = (linked + self.recipe.negatives * others / others.sum(axis=1, keepdims=True).clip(1)) / len(edges)
        loss = float((shares * np.logaddexp(0, values * (1 - 2 * linked))).sum())
        return backward((shares * (scipy.special.expit(values) - linked)).astype(values.dtype)), loss

    def dropped(self, codes: np.ndarray, random: np.random.Generator) -> np.ndarray:
        kept = 1 - self.recipe.dropout
        return codes * (random.random(codes.shape, np.float32) < kept) / np.float32(kept)

    def _kinds(self, nodes: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.ends, nodes, "right")


@dataclass(frozen=True)
class HneTraining:
    """Each of the corpus's "walks" is the edges of one step."""

    corpus: GraphWalks
    codes: str  # a `CodeStore`'s
    table: str
    networks: TypeNetworks
    layout: WeightRows

    def run(self, lanes: int, part: slice) -> list[float]:
        """Train a part of the rounds, and return the mean loss in each."""
        losses = []
        rounds = max(2, min(ROUNDS, self.corpus.total // lanes))
        for number in range(rounds)[part]:
            work = partial(self._lane, number, rounds, lanes)
            losses.append(round(float(np.mean(run_on_tier(self.corpus.link, lanes, work))), 4))
            if not math.isfinite(losses[-1]):
                raise DivergedError("the networks' loss is not finite; lower --learning-rate")
            log.info("train: round %d of %d, loss %.3f", number + 1, rounds, losses[-1])
        return losses

    def _lane(self, number: int, rounds: int, lanes: int, tier: Tier, lane: int) -> float:
        corpus = self.corpus
        networks = self.networks
        share = number * lanes + lane
        losses = []
        first, end = (corpus.total * k // (rounds * lanes) for k in (share, share + 1))
        end = max(end, first + 1)
        random = np.random.default_rng([corpus.walker.seed, share])

        def slope(edges: np.ndarray, codes: np.ndarray, weights: Weights) -> Weights:
            gradient, loss = networks.gradient(weights, edges, networks.dropped(codes, random))
            losses.append(loss)
            return gradient

        with lane_worker(Table(tier, self.table), lane, number) as worker:
            graph = GraphClient(tier, corpus.store)
            slices = SlicesClient(tier, self.codes)
            for start in range(first, end, STEPS_AT_ONCE):
                count = min(STEPS_AT_ONCE, end - start)
                ends = corpus.walker.walk(graph, start, count).tokens
                distinct, places = np.unique(ends, return_inverse=True)
                inputs = inputs_of(slices.read(distinct)[0])[places]
                for edges, codes in zip(ends.reshape(count, -1, 2), np.split(inputs, count), strict=True):
                    step(worker, self.layout, _NO_CATEGORIES, partial(slope, edges, codes), networks.recipe.decay)
        return float(np.mean(losses))


class Hne(Algorithm):
    class Settings(settings.Settings):
        samples: int | None = Field(
            None, ge=1, le=10**12, description="hne: edges to draw (default: 30 for each edge, up to 2 million)."
        )

        @model_validator(mode="after")
        def _check(self) -> Self:
            require(self.features, "--algorithm hne learns from node features; pass --features")
            require_extra("--algorithm hne", *EXTRA)
            return self

    ignores = frozenset({"slices"})
    starts_warm = False
    recipe = HneRecipe()

    def __init__(self, table: EdgeTable, settings: Settings, until: ExitStack) -> None:
        self._settings = settings
        recipe = self.recipe
        graph = graph_of(table, settings, until)
        super().__init__(graph)
        usual = min(recipe.most_samples, max(recipe.least_samples, recipe.samples_per_edge * graph.edges))
        steps = math.ceil((settings.samples or usual) / recipe.batch)
        self._sampler = EdgeSampler(graph, EdgeWalker(2 * recipe.batch, 1, 1, settings.seed), steps, settings)
        self._networks = TypeNetworks(recipe, np.cumsum(graph.nodes.type_sizes), settings.dim)
        self._start = self._networks.start(settings.seed)

    def requirements(self, servers: int, workers: int) -> Requirements:
        settings = self._settings
        recipe = self.recipe
        nodes = self.nodes.count
        steps = self._sampler.walks
        keys = len(WeightRows(self._start).keys)
        lanes = min(workers, MOST_WORKERS, steps)
        rate = settings.learning_rate or recipe.rate
        stores = {
            "features": slices_spec(nodes, WIDTH, servers, settings.replicas, settings.sync_seconds),
            "weights": weights_spec(keys, lanes, servers, settings.replicas, recipe.staleness, rate),
        }
        step = 2 * sum(array.nbytes for array in self._start.values()) + 16 * recipe.batch * WIDTH
        traffic = {"features": 16.0 * nodes * WIDTH, "train": steps * step, "export": 8 * nodes * WIDTH}
        return self._sampler.requirements(servers) | Requirements(stores, traffic)

    def train(self, job: TrainingJob) -> Model:
        assert job.features
        context = job.context
        nodes = self.nodes
        corpus = self._sampler.load(job)
        codes = CodeStore(context.link, job.store("features"), corpus.store)
        with context.stage("features"):
            codes.load(job.features, nodes, None)
        layout = WeightRows(self._start)
        table = Table(context.tier, store := job.store("weights"))
        if not job.trial:
            layout.write(table, self._start)
        training = HneTraining(corpus, codes.store, store, self._networks, layout)
        with context.stage("train"):
            losses = training.run(job.requirements.stores["weights"].table.workers, _ROUNDS[job.phase])
        losses = job.trial["losses"] + losses if job.trial else losses
        weights = layout.read(table)
        hidden = {kind: self._networks.hidden_layers(weights, n) for n, kind in enumerate(nodes.by_type or [None])}
        figures = TrainingFigures(**{"samples": corpus.total * self.recipe.batch, "losses": losses})
        vector = VECTOR, partial(self._networks.published, weights)
        vectors, state = model_tables(nodes, context.link, codes.store, {"vector": vector}, {})
        return Model(vectors, state, "cosine", figures, hidden=hidden)
