"""What networks share: layers, their weights as the rows of a table on the tier, and a worker's steps against it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np

from psembed.psserver.client.tables import Table, Worker
from psembed.psserver.wire.tier_pb2 import StoreSpec, TableSpec

Weights = dict[str, np.ndarray]
Array = Any  # NumPy's or Autograd's

FACTORS = 8
ROW = 1 + FACTORS

RATE = 0.05  # of the servers' Adagrad
FIRST_HISTORY = 1e-3

ROUND_CLOCKS = 2**32
PATIENCE_SECONDS = 15.0  # for which the others wait for a worker that has no slot, or hangs
EXTRA = "autograd", "networks"  # the module that training needs, and the extra that installs it


def random_layers(stacks: dict[str, tuple[int, ...]], rng: np.random.Generator) -> Weights:
    """For each stack, by the widths of its layers from its input on."""
    weights = {}
    for name, widths in stacks.items():
        for layer, (inputs, outputs) in enumerate(pairwise(widths)):
            weights[f"{name}{layer}"] = rng.normal(0, math.sqrt(1 / max(inputs, 1)), (inputs, outputs))
            weights[f"{name}{layer}_bias"] = np.zeros(outputs)
    return weights


def rectified(weights: Weights, name: str, layers: int, values: Array) -> Array:
    """The output of a stack's first layers, each with a ReLU."""
    for layer in range(layers):
        values = values @ weights[f"{name}{layer}"] + weights[f"{name}{layer}_bias"]
        values = values * (values > 0)  # the gradient of `maximum` would be float64
    return values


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


def weights_spec(
    keys: int,
    workers: int,
    servers: int,
    replicas: int,
    staleness: int | None,
    rate: float = RATE,
    width: int = ROW,
    first_history: float = FIRST_HISTORY,
) -> StoreSpec:
    table = TableSpec(
        keys=keys,
        width=width,
        update="adagrad",
        parameters={"rate": rate, "epsilon": first_history},
        state_width=width,
        workers=workers,
        staleness=staleness,
        patience_seconds=PATIENCE_SECONDS,
    )
    # Every step reads every partition, so a small table is better whole than spread.
    partitions = min(servers, math.ceil(keys * width * workers / 180_000))
    return StoreSpec(partitions=max(1, partitions), replicas=replicas, table=table)


@contextmanager
def lane_worker(table: Table, lane: int, round_number: int) -> Iterator[Worker]:
    """Afterwards it goes to the round's end, so that a worker with more batches does not wait for this one."""
    with table.worker(lane, clock=round_number * ROUND_CLOCKS, cache=False, stay=True) as worker:
        yield worker
    table.worker(lane, clock=(round_number + 1) * ROUND_CLOCKS, stay=True).close()
