"""struc2vec (Ribeiro, Saverese and Figueiredo, 2017): walks among nodes whose surroundings look alike.

Sequence k has the degree at the end of each walk of k steps from the node. So its histogram is the adjacency matrix
times that of k - 1, and no ring of nodes is ever listed. Histogram k is matrix k % 2 of store k // 2.

Nodes are numbered by degree, so the candidates of similar degree lie at fixed offsets from a node's index. The offsets
grow geometrically: there are about 2 log2(nodes), and a few steps still cross any crowd of nodes that are alike.
"""

import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from psembed.errors import require
from psembed.pipeline.algorithms.base import TrainingJob
from psembed.pipeline.algorithms.sampled import (
    SampledAlgorithm,
    SkipGram,
    SmoothedSettings,
    WalkSampler,
    WalkSettings,
    WindowSettings,
)
from psembed.pipeline.job import Requirements
from psembed.psserver.client import Tier
from psembed.psserver.client.graph import GraphClient
from psembed.psserver.client.slices import SlicesClient
from psembed.psserver.specs import slices_spec
from psembed.psserver.wire.graph_pb2 import StepRequest
from psembed.psserver.wire.tier_pb2 import GraphSpec
from psembed.spark_jobs.engine.tasks import sum_over_blocks
from psembed.spark_jobs.graph.build import build_graph, weighting_for
from psembed.spark_jobs.graph.push import seal, spread
from psembed.spark_jobs.sources.edges import EdgeTable
from psembed.spark_jobs.training.corpus import GraphWalks
from psembed.spark_jobs.training.lanes import SkipGramRecipe
from psembed.spark_jobs.training.propagation import Adjacency, Sweep
from psembed.spark_jobs.training.rounds import sweeping
from psembed.spark_jobs.training.walks import Walker

BLOCK_NODES = 2048
SAMPLE_NODES = 512


@dataclass(frozen=True)
class RoleRecipe(SkipGramRecipe):
    rate: float = 0.05  # a walk comes back to a few close peers many times, and their steps add up
    bins: int = 32  # of a histogram of degrees
    sharpness: float = 3.0  # an edge weighs exp(-sharpness * distance)
    stay: float = 0.5  # the chance that a step is within its layer


RECIPE = RoleRecipe()


@dataclass(frozen=True)
class DegreeSequences:
    stores: tuple[str, ...]
    layers: int
    largest_degree: int

    def fill(self, sweep: Sweep) -> None:
        for layer in range(self.layers):
            sweep(partial(self._write, layer))

    def signatures(self, tier: Tier, nodes: np.ndarray) -> np.ndarray:
        """[node, layer, bin], such that the L1 distance of two is that of the sequences.

        That is the mean difference between the log degrees at equal quantiles, plus the difference of the log lengths.
        """
        counts = np.hstack([SlicesClient(tier, store).read(nodes)[0] for store in self.stores])[:, : self.layers]
        below = np.cumsum(counts, axis=2)
        return np.dstack([below[..., :-1] / below[..., -1:] * np.float32(self._bin_width), np.log(below[..., -1:])])

    @property
    def _bin_width(self) -> float:
        return math.log(max(2, self.largest_degree)) / (RECIPE.bins - 1)

    def _write(self, layer: int, tier: Tier, block: Adjacency) -> int:
        if layer:
            before = SlicesClient(tier, self.stores[(layer - 1) // 2])
            counts = before.multiply(*block.rows(), u=layer % 2, v=1 - layer % 2)
        else:  # a degree is shared between the two nearest bins, which keeps its logarithm exact
            counts = np.maximum(0, 1 - np.abs(np.log(block.counts)[:, None] / self._bin_width - np.arange(RECIPE.bins)))
        SlicesClient(tier, self.stores[layer // 2]).write_matrix(block.nodes, layer % 2, counts)
        return 0


@dataclass(frozen=True)
class Layers:
    nodes: int
    count: int

    @cached_property
    def offsets(self) -> np.ndarray:
        far = np.geomspace(4, max(4, self.nodes / 2), math.ceil(math.log2(self.nodes))).round()
        offsets = np.unique(np.r_[1:5, far]).astype(int)
        return np.r_[-offsets[::-1], offsets]

    @property
    def blocks(self) -> int:
        return -(-self.nodes // BLOCK_NODES)

    @property
    def rows_read(self) -> int:
        """About how many nodes' sequences all blocks read between them: a far offset reaches a block of its own."""
        return self.nodes * (1 + int((np.abs(self.offsets) > BLOCK_NODES / 2).sum()))

    def shapes(self) -> tuple[GraphSpec, GraphSpec]:
        """Of the multilayer graph and of the peers."""
        pairs = int(np.maximum(0, self.nodes - np.abs(self.offsets)).sum())
        entries = pairs * self.count + 2 * (self.count - 1) * self.nodes
        layered = GraphSpec(nodes=self.nodes * self.count, entries=entries, weighted=True)
        return layered, GraphSpec(nodes=self.nodes, entries=pairs, weighted=True)

    def mean_weights(self, tier: Tier, sequences: DegreeSequences) -> np.ndarray:
        """Of each layer's edges, by a sample."""
        sample = np.linspace(0, self.nodes - 1, min(self.nodes, SAMPLE_NODES)).round().astype(int)
        candidates, real = self._candidates(sample)
        return np.exp(-self._distances(tier, sequences, sample, candidates)[real]).mean(axis=0)

    def push_degrees(self, stores: tuple[str, str], tier: Tier, block: int) -> None:
        nodes = self._block(block)
        layered, peers = (GraphClient(tier, store) for store in stores)
        degrees = self._candidates(nodes)[1].sum(axis=1)
        sinks = np.zeros(len(nodes), np.bool_)
        peers.push_degrees(nodes, degrees, sinks)
        for layer in range(self.count):
            layered.push_degrees(nodes + layer * self.nodes, degrees + (layer > 0) + (layer < self.count - 1), sinks)

    def push_entries(
        self, sequences: DegreeSequences, means: np.ndarray, stores: tuple[str, str], tier: Tier, block: int
    ) -> None:
        """A node goes up a layer in proportion to log(e + its edges that are above the layer's mean), and down to 1."""
        nodes = self._block(block)
        layered, peers = (GraphClient(tier, store) for store in stores)
        candidates, real = self._candidates(nodes)
        distances = np.where(real[:, :, None], self._distances(tier, sequences, nodes, candidates), np.inf)
        for layer, own in enumerate(distances.astype(np.float64).transpose(2, 0, 1)):
            within = np.exp(np.maximum(own.min(axis=1, keepdims=True) - own, -600))
            up = np.log(math.e + (np.exp(-own) > means[layer]).sum(axis=1)) * (layer < self.count - 1)
            down = np.full(len(nodes), float(layer > 0))
            across = (1 - RECIPE.stay) / RECIPE.stay * within.sum(axis=1) / np.maximum(1, up + down)
            _push(
                layered,
                nodes + layer * self.nodes,
                np.c_[nodes - self.nodes, candidates, nodes + self.nodes] + layer * self.nodes,
                np.c_[down * across, within * real, up * across],
            )
        _push(peers, nodes, candidates, within * real)

    def _block(self, block: int) -> np.ndarray:
        return np.arange(block * BLOCK_NODES, min(self.nodes, (block + 1) * BLOCK_NODES))

    def _candidates(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[node, offset], and which of them are nodes at all."""
        wanted = nodes[:, None] + self.offsets
        candidates = wanted.clip(0, self.nodes - 1)
        return candidates, candidates == wanted

    def _distances(
        self, tier: Tier, sequences: DegreeSequences, nodes: np.ndarray, candidates: np.ndarray
    ) -> np.ndarray:
        """[node, offset, layer], times the sharpness. A layer's distance includes those of the layers below."""
        needed = np.union1d(nodes, candidates)
        signatures = sequences.signatures(tier, needed)
        own = signatures[np.searchsorted(needed, nodes)]
        gaps = [np.abs(signatures[np.searchsorted(needed, column)] - own).sum(axis=2) for column in candidates.T]
        return RECIPE.sharpness * np.cumsum(np.stack(gaps, axis=1), axis=2)


def _push(graph: GraphClient, nodes: np.ndarray, neighbours: np.ndarray, weights: np.ndarray) -> None:
    """Each node's row of entries, without those that weigh nothing."""
    kept = weights > 0
    graph.push_lists(nodes, kept.sum(axis=1), neighbours[kept], weights[kept])


@dataclass(frozen=True)
class LayeredWalker(Walker):
    """Node n of layer k is k * nodes + n. A walk starts in layer 0, and a change of layer adds no token to it.

    The graph that it is given has each node once. The steps are taken beside that, in the store `layered`.
    """

    layered: str = ""

    def bytes_per_step(self, servers: int) -> float:
        return 10 / RECIPE.stay

    def advance(self, graph: GraphClient, header: StepRequest, steps: np.ndarray) -> None:
        layered = graph.beside(self.layered)
        nodes = graph.nodes
        walkers = np.arange(steps.shape[1])
        here = steps[0]
        made = np.ones(steps.shape[1], np.int64)
        while len(walkers):
            header.draw += 1
            there = layered.step(header, {"nodes": here, "walkers": walkers}).nodes
            steps[made, walkers] = there % nodes  # after a change of layer, the next step writes over this
            made += there // nodes == here // nodes
            going = made < len(steps)
            walkers, here, made = walkers[going], there[going], made[going]


class RoleSampler(WalkSampler):
    """Builds the multilayer graph of similar nodes on the tier, and walks on that."""

    walker: LayeredWalker

    def __init__(self, table: EdgeTable, settings: "Struc2Vec.Settings", until: ExitStack) -> None:
        # With every edge weighing 1, nodes are numbered by degree, which the choice of candidates relies on.
        graph = build_graph(table, weighting_for(table, settings, "max", power=0), False, until)
        walker = LayeredWalker(settings.walk_length, 1, 1, settings.seed)
        super().__init__(graph, walker, graph.nodes.count * settings.walks_per_node, settings)
        self._layers = Layers(graph.nodes.count, settings.layers)
        self._histograms = [f"degrees{k}" for k in range(math.ceil(settings.layers / 2))]

    def requirements(self, servers: int) -> Requirements:
        replicas = self.settings.replicas
        layers = self._layers
        bins = RECIPE.bins
        histograms = slices_spec(layers.nodes, bins, servers, replicas, self.settings.sync_seconds)
        layered, peers = (spread(shape, servers, replicas) for shape in layers.shapes())
        entries = layered.graph.entries + peers.graph.entries
        traffic = {
            "degrees": layers.count * (layers.nodes * bins * 12 + self.graph.sizes.entries * 8 * histograms.partitions),
            "push": layers.rows_read * layers.count * bins * 4 + entries * 12 * replicas,
            "walk": (self.tokens - self.walks) * self.walker.bytes_per_step(servers),
        }
        return Requirements(dict.fromkeys(self._histograms, histograms) | {"layered": layered, "peers": peers}, traffic)

    def load(self, job: TrainingJob) -> GraphWalks:
        context = job.context
        layers = self._layers
        with context.stage("degrees"):
            histograms = tuple(map(job.create_store, self._histograms))
            sequences = DegreeSequences(histograms, layers.count, self.graph.summary.hubs[0].neighbours)
            with sweeping(self.graph, context.link, context.workers) as sweep:
                sequences.fill(sweep)
        with context.stage("push"):
            stores = layered, peers = job.create_store("layered"), job.create_store("peers")
            with context.link.connect() as tier:
                means = layers.mean_weights(tier, sequences)
            for push in partial(layers.push_degrees, stores), partial(layers.push_entries, sequences, means, stores):
                sum_over_blocks(context.link, layers.blocks, context.workers(), push)
            for store in stores:
                seal(context.link, store)
            for store in histograms:
                job.lease.drop_store(store)
        return self.walks_on(job, peers, replace(self.walker, layered=layered))


class Struc2Vec(SampledAlgorithm[RoleSampler]):
    class Settings(SmoothedSettings, WindowSettings, WalkSettings):
        layers: int = Field(4, ge=1, le=6, description="struc2vec: layers; layer k compares the degrees k steps away.")

        @model_validator(mode="after")
        def _check(self) -> Self:
            require(not self.half_life, "struc2vec ignores weights, and so --half-life")
            return self

    ignores = frozenset({"directed", "repeats"})
    inference = "none"  # a role cannot be told from the neighbours' roles
    predicts_edges = False

    def __init__(self, table: EdgeTable, settings: Settings, until: ExitStack) -> None:
        super().__init__(RoleSampler(table, settings, until), SkipGram(settings, settings.window, RECIPE))
