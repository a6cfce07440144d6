"""SDNE (Wang, Cui and Zhu, 2016): a deep autoencoder of adjacency rows, whose codes are close along edges.

    hidden = tanh(adjacency row @ first layer + bias)        code = direction of (hidden @ encoder + bias)
    top = tanh(gain * code @ decoder + bias), and a 1        output j = sigmoid(top . row j of the last layer)

The weights are rows of 2 x the hidden width, in a table on the tier. A node's row is its part of the first layer and
then of the last. The dense rows are one for each dimension, with its part of the encoder and then of the decoder, and
two for the biases.
"""

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import scipy
from pydantic import Field, model_validator

from psembed.errors import require
from psembed.pipeline import settings
from psembed.pipeline.algorithms.base import Algorithm, Model, TrainingJob, graph_of
from psembed.pipeline.algorithms.sampled import blend_requirements, graph_requirements, with_features
from psembed.pipeline.job import Requirements
from psembed.psserver.arrays import blocks
from psembed.psserver.client import Tier
from psembed.psserver.client.graph import GraphClient
from psembed.psserver.client.slices import SlicesClient, U, V
from psembed.psserver.client.tables import Table, Worker
from psembed.psserver.kernels import shuffled, uniform_rows
from psembed.psserver.specs import slices_spec
from psembed.runs.report import TrainingFigures
from psembed.spark_jobs.engine.tasks import partitions_for, run_on_tier
from psembed.spark_jobs.sources.edges import EdgeTable
from psembed.spark_jobs.training.export import BYTES, VECTOR, load_rows, model_tables
from psembed.spark_jobs.training.rounds import TableRows, TaskSweep
from psembed.spark_jobs.training.weights import lane_worker, weights_spec
from psembed.spark_jobs.vectors import optional_matrix

log = logging.getLogger(__name__)

BIAS_ROWS = 2
SPREAD = 64  # the table's keys take the nodes in turn, so that no server gets all the hubs

LEAST_ROUNDS = 4
ROUND_STEPS = 500  # of a lane, at most
MOST_WORKERS = 8  # each step moves all the inner layers, whose gradients grow stale with every worker
MAX_DIM = 512  # the inner layers grow with its square, and are fetched in every step


@dataclass(frozen=True)
class SdneRecipe:
    batch: int = 256  # nodes
    most_entries: int = 128  # that a longer list is thinned to in training, on average
    zeros: int = 256  # sampled columns, which a batch shares
    zeros_weight: float = 1.0  # of all a row's zeros together, against 1 for all its ones
    gain: float = 3.0  # multiplies a code of length 1 on its way into the decoder
    start: float = 0.3  # the largest of the first layer's random weights
    decay: float = 0.02  # of the nodes' rows that a batch reads
    rate: float = 0.1  # of the servers' Adagrad, unless the user gives one
    first_history: float = 1e-6
    dense_scale: float = 0.05  # multiplies the stored inner layers, and so their rate: every batch moves them
    anchor: float = 0.5  # the weight of a code's squared distance to its code in the run that a refresh follows
    samples: int = 150_000  # rows to train on, unless the user gives the passes or these bounds apply
    least_passes: int = 5
    most_passes: int = 200
    length: float = 3.0  # of a published vector


def hidden_width(dim: int) -> int:
    return max(32, 2 * dim)


class RowBatch(NamedTuple):
    """Columns are numbered among the nodes whose rows were fetched."""

    ones: "scipy.sparse.csr_array"  # the adjacency rows. An entry is the input, and also the weight of its error.
    zeros: np.ndarray  # the sampled columns
    are_zero: np.ndarray  # [row, sampled column]: false at an edge, and at the row's own node
    near: np.ndarray  # the mean of the neighbours' latest codes


class _Dense(NamedTuple):
    """Views of the dense rows."""

    encoder: np.ndarray  # [dimension, hidden]
    decoder: np.ndarray
    hidden_bias: np.ndarray
    top_bias: np.ndarray
    code_bias: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray) -> "_Dense":
        dim = len(rows) - BIAS_ROWS
        width = rows.shape[1] // 2
        return cls(rows[:dim, :width], rows[:dim, width:], rows[dim, :width], rows[dim, width:], rows[-1, :dim])


def encode(dense: np.ndarray, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From the first layer's sums: the hidden layer, the codes, and their lengths before they were made 1."""
    layers = _Dense.of(dense)
    hidden = np.tanh(sums + layers.hidden_bias)
    raw = hidden @ layers.encoder.T + layers.code_bias
    lengths = np.sqrt(np.square(raw).sum(axis=1, keepdims=True) + 1e-12)
    return hidden, raw / lengths, lengths


def gradient(
    nodes: np.ndarray, dense: np.ndarray, batch: RowBatch, first_order: float, recipe: SdneRecipe
) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
    """The loss, its gradients by the nodes' rows and by the dense rows, and the codes.

    The loss is the weighted log loss of the ones and the sampled zeros, plus the first-order term: a code's squared
    distance to `near`, whose gradient is that of its mean squared distance to its neighbours' codes.
    """
    width = nodes.shape[1] // 2
    layers = _Dense.of(dense)
    ones = batch.ones
    first = np.ascontiguousarray(nodes[:, :width])
    last = np.ascontiguousarray(nodes[:, width:])
    hidden, codes, lengths = encode(dense, ones @ first)
    top = np.tanh(recipe.gain * codes @ layers.decoder + layers.top_bias)
    top[:, -1] = 1  # so that the last layer's last column is each output's bias

    weights = ones.sum(axis=1)[:, None]
    apart = codes - batch.near
    owners = np.repeat(np.arange(len(top)), np.diff(ones.indptr))
    at_ones = np.einsum("ij,ij->i", top[owners], last[ones.indices])
    at_zeros = top @ last[batch.zeros].T
    shares = recipe.zeros_weight * weights * batch.are_zero / len(batch.zeros)
    loss = ones.data @ np.logaddexp(0, -at_ones) + (shares * np.logaddexp(0, at_zeros)).sum()
    loss += first_order * np.square(apart).sum()

    by_entries = -ones.data * scipy.special.expit(-at_ones)
    by_ones = scipy.sparse.csr_array((by_entries, ones.indices, ones.indptr), ones.shape)
    by_zeros = shares * scipy.special.expit(at_zeros)
    by_last = by_ones.T @ top
    by_last[batch.zeros] += by_zeros.T @ top
    by_top = (by_ones @ last + by_zeros @ last[batch.zeros]) * (1 - np.square(top))
    by_codes = recipe.gain * by_top @ layers.decoder.T + 2 * first_order * apart
    by_raw = (by_codes - codes * (by_codes * codes).sum(axis=1, keepdims=True)) / lengths
    by_hidden = by_raw @ layers.encoder * (1 - np.square(hidden))
    by_dense = np.zeros_like(dense)
    slopes = by_raw.T @ hidden, recipe.gain * codes.T @ by_top, by_hidden.sum(0), by_top.sum(0), by_raw.sum(0)
    for view, slope in zip(_Dense.of(by_dense), slopes, strict=True):
        view[:] = slope
    return float(loss), np.hstack([ones.T @ by_hidden, by_last]), by_dense, codes


def table_keys(nodes: int, dim: int) -> int:
    return _stretch(nodes) * SPREAD + dim + BIAS_ROWS


def batch_size(nodes: int, recipe: SdneRecipe) -> int:
    return min(recipe.batch, -(-nodes // 4))


def _stretch(nodes: int) -> int:
    return -(-nodes // SPREAD)


@dataclass(frozen=True)
class Autoencoder:
    graph: str
    table: str
    codes: str  # U has the latest, and V any to stay near
    nodes: int
    dim: int
    first_order: float
    seed: int
    recipe: SdneRecipe
    anchor: float = 0  # the weight of staying near V

    def start_dense(self, tier: Tier) -> None:
        shape = self.dim + BIAS_ROWS, 2 * hidden_width(self.dim)
        rows = np.random.default_rng(self.seed).normal(0, self.dim**-0.5, shape).astype(np.float32)
        rows[self.dim :] = 0
        Table(tier, self.table).write(self._dense_keys, rows / self.recipe.dense_scale)

    def start_nodes(self, tier: Tier, nodes: np.ndarray) -> int:
        """The last layer starts at 0."""
        keys = np.sort(self._keys(nodes))
        width = hidden_width(self.dim)
        rows = self.recipe.start * uniform_rows(self.seed, keys, width)
        Table(tier, self.table).write(keys, np.pad(rows, ((0, 0), (0, width))))
        return len(nodes)

    def train(self, tier: Tier, worker: Worker, steps: range) -> tuple[float, float]:
        """Take a clock for each step. Returns the summed loss, and the summed weight of the ones."""
        graph = GraphClient(tier, self.graph)
        codes = SlicesClient(tier, self.codes)
        loss = 0.0
        weight = 0.0
        recipe = self.recipe
        size = batch_size(self.nodes, self.recipe)
        for step in steps:
            nodes = np.unique(shuffled(self.seed, step * size, size, self.nodes))
            used, batch = self.batch(graph, codes, nodes, np.random.default_rng([self.seed, step]))
            rows = worker.pull(keys := np.r_[used, self._dense_keys]).result()
            own = rows[: len(used)]
            dense = recipe.dense_scale * rows[len(used) :]
            found, by_own, by_dense, latest = gradient(own, dense, batch, self.first_order + self.anchor, recipe)
            worker.push(keys, np.r_[by_own + recipe.decay * own, recipe.dense_scale * by_dense])
            worker.tick()
            codes.write_matrix(nodes, U, latest)
            loss += found
            weight += float(batch.ones.sum())
        return loss, weight

    def train_lane(self, number: int, steps: range, lanes: int, tier: Tier, lane: int) -> tuple[float, float]:
        """One task's share of a round's steps."""
        with lane_worker(Table(tier, self.table), lane, number) as worker:
            return self.train(tier, worker, steps[lane::lanes])

    def batch(
        self, graph: GraphClient, codes: SlicesClient, nodes: np.ndarray, random: np.random.Generator
    ) -> tuple[np.ndarray, RowBatch]:
        """The keys of the rows that it needs, and the batch. An entry that outlasts thinning stands for those lost."""
        zeros = np.unique(random.integers(self.nodes, size=self.recipe.zeros))
        are_zero = nodes[:, None] != zeros
        pieces = []
        squares = np.zeros(len(nodes))
        for owners, neighbours, shares in self._entries(graph, nodes, squares):
            sampled = np.isin(neighbours, zeros)
            are_zero[owners[sampled], np.searchsorted(zeros, neighbours[sampled])] = False
            chances = np.minimum(1, self.recipe.most_entries * shares)
            kept = random.random(len(shares)) < chances
            pieces.append((owners[kept], neighbours[kept], shares[kept] / chances[kept]))
        owners, neighbours, shares = map(np.concatenate, zip(*pieces, strict=True))
        order = np.argsort(owners, kind="stable")
        near = codes.multiply(np.bincount(owners, minlength=len(nodes)), neighbours[order], shares[order], v=0)
        if self.anchor:  # two squared distances are one to their weighted mean, and a constant
            near += self.anchor / (self.anchor + self.first_order) * (codes.read_matrix(nodes, V) - near)
        used, places = np.unique(self._keys(np.r_[neighbours, zeros]), return_inverse=True)
        values = (shares / np.sqrt(squares[owners])).astype(np.float32)
        ones = scipy.sparse.csr_array((values, (owners, places[: len(owners)])), (len(nodes), len(used)))
        return used, RowBatch(ones, places[len(owners) :], are_zero, near)

    def encode(self, tier: Tier, nodes: np.ndarray) -> int:
        """Store the codes of the nodes' whole rows."""
        table = Table(tier, self.table)
        width = hidden_width(self.dim)
        sums = np.zeros((len(nodes), width), np.float32)
        squares = np.zeros(len(nodes))
        for owners, neighbours, shares in self._entries(GraphClient(tier, self.graph), nodes, squares):
            used, places = np.unique(self._keys(neighbours), return_inverse=True)
            rows = scipy.sparse.csr_array((shares, (places, owners)), (len(used), len(nodes)))
            for block in blocks(len(used), width):
                sums += rows[block].T @ table.read(used[block])[:, :width]
        codes = encode(self.recipe.dense_scale * table.read(self._dense_keys), sums / np.sqrt(squares)[:, None])[1]
        SlicesClient(tier, self.codes).write_matrix(nodes, U, codes)
        return len(nodes)

    @staticmethod
    def _entries(graph: GraphClient, nodes: np.ndarray, squares: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """A message at a time. Adds up each list's `squares`, by which its row is scaled to length 1."""
        for lists in graph.lists(nodes):
            owners = np.repeat(lists.positions, lists.counts)
            squares += np.bincount(owners, np.square(lists.shares, dtype=np.float64), len(nodes))
            yield owners, lists.neighbours, lists.shares

    def _keys(self, nodes: np.ndarray) -> np.ndarray:
        return nodes.astype(np.int64) % SPREAD * _stretch(self.nodes) + nodes // SPREAD

    @property
    def _dense_keys(self) -> np.ndarray:
        return np.arange(_stretch(self.nodes) * SPREAD, table_keys(self.nodes, self.dim))


class Sdne(Algorithm):
    class Settings(settings.Settings):
        passes: int | None = Field(
            None, ge=1, le=100_000, description="sdne: passes over the nodes (default: 5, or more on a small graph)."
        )
        first_order: float = Field(0.5, ge=0, le=1000, description="sdne: weight of keeping neighbours' vectors close.")

        @model_validator(mode="after")
        def _check(self) -> Self:
            require(1 < self.dim <= MAX_DIM, f"--algorithm sdne takes a --dim from 2 to {MAX_DIM}")
            require((self.learning_rate or 0) <= 100, "--algorithm sdne takes a --learning-rate of up to 100")
            return self

    ignores = frozenset({"directed", "slices", "sync_seconds"})
    recipe = SdneRecipe()

    def __init__(self, table: EdgeTable, settings: Settings, until: ExitStack) -> None:
        super().__init__(graph_of(table, settings, until))
        self._settings = settings
        nodes = self.nodes
        recipe = self.recipe
        usual = min(recipe.most_passes, max(recipe.least_passes, math.ceil(recipe.samples / nodes.count)))
        self._passes = settings.passes or usual
        self._steps = math.ceil(self._passes * nodes.count / batch_size(nodes.count, recipe))

    def requirements(self, servers: int, workers: int) -> Requirements:
        settings = self._settings
        recipe = self.recipe
        graph = self.graph
        nodes = self.nodes.count
        keys = table_keys(nodes, settings.dim)
        width = 2 * hidden_width(settings.dim)
        lanes = min(workers, MOST_WORKERS, self._steps)
        rate = settings.learning_rate or recipe.rate
        stores = {
            "weights": weights_spec(keys, lanes, servers, settings.replicas, 1, rate, width, recipe.first_history),
            "codes": slices_spec(nodes, settings.dim, servers, settings.replicas),
        }
        entries = min(graph.sizes.entries, nodes * recipe.most_entries) * self._passes / self._steps
        step = (min(nodes, entries + recipe.zeros) + settings.dim) * width * 8
        own = Requirements(stores, {"train": self._steps * step + (nodes + graph.sizes.entries) * width * 4})
        return (
            graph_requirements(graph, servers, settings.replicas) | own | blend_requirements(settings, nodes, servers)
        )

    def train(self, job: TrainingJob) -> Model:
        link = job.context.link
        settings = self._settings
        nodes = self.nodes
        length = self.recipe.length
        stores = graph, _, codes = job.push(), job.store("weights"), job.store("codes")
        anchor = self.recipe.anchor if job.warm else 0
        model = Autoencoder(
            *stores, nodes.count, settings.dim, settings.first_order, settings.seed, self.recipe, anchor
        )
        with job.context.stage("train"):
            if job.warm:  # no rotation aligns two autoencoders that were trained apart
                earlier = job.warm.matching.rows("u")
                load_rows(earlier, link, codes, lambda batch, dim: {V: optional_matrix(batch["u"], dim)})
            figures = self._run(job, model) | {"passes": self._passes}
        vectors, state = model_tables(
            nodes, link, codes, {"vector": (VECTOR, lambda rows: length * rows.u)}, {"u": (BYTES, lambda rows: rows.u)}
        )
        return Model(with_features(job, nodes, vectors, graph, length), state, "cosine", TrainingFigures(**figures))

    def _run(self, job: TrainingJob, model: Autoencoder) -> dict[str, Any]:
        """Train on from any checkpoint or trial, and store each node's code. The figures have each round's loss."""
        context = job.context
        table = job.requirements.stores["weights"].table
        weights = TableRows(context.link, model.table, ("values", "state"), "key")
        sweep = TaskSweep(context.link, model.nodes, model.dim, context.workers)
        before = job.trial or {"steps": 0, "losses": [], "resumed_at_step": 0}
        if saved := job.checkpoints.load():
            before = saved.cursor | {"resumed_at_step": saved.cursor["steps"]}
            log.info("resuming from the checkpoint after step %d", before["steps"])
            weights.push(saved.rows)
            sweep(model.encode)
        elif not job.trial:
            model.start_dense(context.tier)
            sweep(model.start_nodes)
        # The release has a pass over the nodes, or half of all steps if that is less.
        last = self._steps - (self._steps // max(2, self._passes) if job.phase == "trial" else 0)
        lanes = table.workers
        size = lanes * min(ROUND_STEPS, math.ceil(last / lanes / LEAST_ROUNDS))
        losses = before["losses"]
        for number, first in enumerate(range(before["steps"], last, size), len(losses)):
            steps = range(first, min(first + size, last))
            loss, ones = np.sum(run_on_tier(context.link, lanes, partial(model.train_lane, number, steps, lanes)), 0)
            losses.append(round(float(loss / ones), 4))
            log.info("train: step %d of %d, loss %.3f", steps.stop, last, losses[-1])
            if steps.stop < last and job.checkpoints.due():
                tasks = partitions_for(context.spark, table.keys, rows_each=200_000)
                keys = context.spark.range(0, table.keys, 1, tasks).toDF("key")
                job.checkpoints.save(weights.pull(keys), {"steps": steps.stop, "losses": losses})
        sweep(model.encode)
        return {"losses": losses, "steps": last, "resumed_at_step": before["resumed_at_step"]}
