"""A network's weights as rows of a PS table, and one worker's steps against it."""

import math
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import scipy

from psembed.learning.classifiers.features import Inputs
from psembed.learning.classifiers.networks import ROW, Network, Weights
from psembed.psserver.client.tables import Table
from psembed.psserver.client.worker import Worker

BATCH = 256
RATE, FIRST_HISTORY = 0.05, 1e-3  # of the servers' Adagrad
PENALTY = 20.0  # L2 on the summed loss, so that it matters less as the examples grow


class WeightRows:
    """The dense weights, flattened and cut into rows, and then the categories' rows. Keys deal them over servers."""

    def __init__(self, weights: Weights) -> None:
        self._shapes = {name: array.shape for name, array in weights.items() if name != "rows"}
        self._ends = np.cumsum([math.prod(shape) for shape in self._shapes.values()])
        self.dense_rows = math.ceil(self._ends[-1] / ROW)
        self.keys = np.random.default_rng(0).permutation(self.dense_rows + len(weights["rows"]))

    def pack(self, weights: Weights) -> np.ndarray:
        flat = np.concatenate([np.ravel(weights[name]) for name in self._shapes])
        return np.concatenate([np.pad(flat, (0, -len(flat) % ROW)).reshape(-1, ROW), weights["rows"]])

    def unpack(self, rows: np.ndarray) -> Weights:
        parts = np.split(rows[: self.dense_rows].ravel(), self._ends)
        dense = {name: part.reshape(shape) for (name, shape), part in zip(self._shapes.items(), parts, strict=False)}
        return dense | {"rows": rows[self.dense_rows :]}

    def write(self, table: Table, weights: Weights) -> None:
        table.write(range(table.keys), self.pack(weights)[np.argsort(self.keys)])

    def read(self, table: Table) -> Weights:
        return self.unpack(table.read(range(table.keys))[self.keys])


def descend(
    worker: Worker,
    network: Network,
    layout: WeightRows,
    examples: Iterable[tuple[Inputs, np.ndarray]],
    decay: float,
    rng: np.random.Generator,
) -> None:
    """Take a clock for each batch of the examples, which come in chunks with their labels."""
    for inputs, labels in examples:
        read = network.rows_read(inputs.codes)
        for batch in np.array_split(rng.permutation(len(labels)), math.ceil(len(labels) / BATCH)):
            used, places = np.unique(read[batch], return_inverse=True)
            places = places.reshape(read[batch].shape)
            slope = partial(gradient, network, places=places, dense=inputs.dense[batch], labels=labels[batch])
            step(worker, layout, used, slope, decay)


def step(
    worker: Worker, layout: WeightRows, used: np.ndarray, slope: Callable[[Weights], Weights], decay: float
) -> None:
    """One clock: pull the dense weights and the `used` rows, and push their gradient."""
    keys = np.concatenate([layout.keys[: layout.dense_rows], layout.keys[layout.dense_rows + used]])
    order = np.argsort(keys)
    rows = np.empty((len(keys), ROW), np.float32)
    rows[order] = worker.pull(keys[order]).result()
    weights = layout.unpack(rows)
    pushed = layout.pack(slope(weights)) + np.float32(decay) * layout.pack(_penalised(weights))
    worker.push(keys[order], pushed[order])
    worker.tick()


def _penalised(weights: Weights) -> Weights:
    return {name: np.zeros_like(array) if name.endswith("_bias") else array for name, array in weights.items()}


def gradient(network: Network, weights: Weights, places: np.ndarray, dense: np.ndarray, labels: np.ndarray) -> Weights:
    """Of the summed log loss over BATCH. `places` says which of `weights["rows"]` each example reads."""
    import autograd
    import autograd.numpy as xp

    def logits(weights: Weights) -> np.ndarray:
        return network.logits(xp, weights, dense, weights["rows"][places])

    backward, values = autograd.make_vjp(logits)(weights)
    return backward((scipy.special.expit(values) - labels) / np.float32(BATCH))
