"""The three networks, as functions of arrays that NumPy can evaluate and Autograd can differentiate.

Each has dense weights by name, and `rows`: one for each value of each category, of which an example reads a few.
A row is a first-order weight and then FACTORS more, as in a factorisation machine.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import combinations, islice, pairwise
from typing import Any, Self

import numpy as np

from psembed.learning.classifiers.features import Features

Weights = dict[str, np.ndarray]
Array = Any  # NumPy's or Autograd's

FACTORS = 8
ROW = 1 + FACTORS
HIDDEN = 64, 32
CROSSED_PAIRS, CROSS_ROWS = 28, 4093  # the most pairs of categories, and the most rows for one pair


def first_rows(sizes: tuple[int, ...] | list[int]) -> np.ndarray:
    """Where each category's rows start."""
    return np.cumsum([0, *sizes], dtype=np.int64)[:-1]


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


@dataclass(frozen=True)
class Network(ABC):
    blocks: tuple[int, ...]  # the widths of the blocks of dense inputs
    graph: int  # how many of the first dense inputs come from the vectors
    sizes: tuple[int, ...]  # of the categories

    @classmethod
    def of(cls, features: Features) -> Self:
        graph = sum(len(block.kept) for block in features.blocks if block.graph)
        return cls(tuple(len(block.kept) for block in features.blocks), graph, tuple(features.sizes))

    @property
    def row_count(self) -> int:
        return sum(self.sizes)

    def rows_read(self, codes: np.ndarray) -> np.ndarray:
        return codes + first_rows(self.sizes)

    def start(self, rng: np.random.Generator, bias: float) -> Weights:
        """Random weights, but for a last layer that starts near the logit `bias`."""
        weights = {"rows": rng.normal(0, 0.05, (self.row_count, ROW)) * (np.arange(ROW) > 0)}
        weights |= random_layers(self._stacks(), rng)
        weights |= {"out": rng.normal(0, 0.05, HIDDEN[-1]), "out_bias": np.array([bias])}
        return {name: array.astype(np.float32) for name, array in weights.items()}

    @abstractmethod
    def _stacks(self) -> dict[str, tuple[int, ...]]:
        """The widths of each stack of layers, from its input on."""

    @abstractmethod
    def logits(self, xp: Any, weights: Weights, dense: Array, rows: Array) -> Array:
        """`xp` is numpy or autograd.numpy, and `rows` is [example, row read, ROW]."""

    def _through(self, xp: Any, weights: Weights, name: str, *parts: Array) -> Array:
        """The output of a stack of rectified layers, whose input is the parts side by side."""
        values = xp.concatenate([part.reshape(len(part), math.prod(part.shape[1:])) for part in parts], axis=1)
        return rectified(weights, name, len(self._stacks()[name]) - 1, values)


class WideDeep(Network):
    """A linear model of the inputs and of pairs of categories, plus a network over inputs and category embeddings."""

    def _crosses(self) -> dict[tuple[int, int], int]:
        pairs = islice(combinations(np.argsort(self.sizes, kind="stable").tolist(), 2), CROSSED_PAIRS)
        return {(a, b): min(self.sizes[a] * self.sizes[b], CROSS_ROWS) for a, b in pairs}

    @property
    def row_count(self) -> int:
        return sum(self.sizes) + sum(self._crosses().values())

    def rows_read(self, codes: np.ndarray) -> np.ndarray:
        crosses = self._crosses()
        crossed = [(codes[:, a] * self.sizes[b] + codes[:, b]) % size for (a, b), size in crosses.items()]
        return np.column_stack([codes, *crossed]) + first_rows([*self.sizes, *crosses.values()])

    def start(self, rng: np.random.Generator, bias: float) -> Weights:
        return super().start(rng, bias) | {"wide": np.zeros(sum(self.blocks), np.float32)}

    def _stacks(self) -> dict[str, tuple[int, ...]]:
        return {"deep": (sum(self.blocks) + FACTORS * len(self.sizes), *HIDDEN)}

    def logits(self, xp: Any, weights: Weights, dense: Array, rows: Array) -> Array:
        deep = self._through(xp, weights, "deep", dense, rows[:, : len(self.sizes), 1:])
        return dense @ weights["wide"] + rows[:, :, 0].sum(axis=1) + deep @ weights["out"] + weights["out_bias"]


class FNN(Network):
    """A network over each field's weight and factors, which start as a trained factorisation machine's.

    A field is a category, or a block of dense inputs, whose rows in `input` are summed by the inputs' values.
    """

    def _stacks(self) -> dict[str, tuple[int, ...]]:
        return {"deep": (ROW * (len(self.blocks) + len(self.sizes)), *HIDDEN)}

    def logits(self, xp: Any, weights: Weights, dense: Array, rows: Array) -> Array:
        spans = pairwise(np.cumsum([0, *self.blocks]))
        fields = [dense[:, first:end] @ weights["input"][first:end] for first, end in spans]
        return self._through(xp, weights, "deep", *fields, rows) @ weights["out"] + weights["out_bias"]


class HNN(Network):
    """One branch for the vectors and one for the user's columns, fused in shared layers."""

    def _stacks(self) -> dict[str, tuple[int, ...]]:
        own = sum(self.blocks) - self.graph + ROW * len(self.sizes)
        return {"graph": (self.graph, HIDDEN[0]), "own": (own, HIDDEN[1]), "shared": (sum(HIDDEN), *HIDDEN)}

    def logits(self, xp: Any, weights: Weights, dense: Array, rows: Array) -> Array:
        graph = self._through(xp, weights, "graph", dense[:, : self.graph])
        own = self._through(xp, weights, "own", dense[:, self.graph :], rows)
        return self._through(xp, weights, "shared", graph, own) @ weights["out"] + weights["out_bias"]
