"""The arithmetic of the models: choosing and scaling features, the three networks, their descent, and a model as JSON.

A network is a function of arrays, which NumPy can evaluate and Autograd can differentiate. It has dense weights by
name, and `rows`: one for each value of each category, of which an example reads a few. A row is a first-order weight
and then FACTORS more, as in a factorisation machine. Loading a model runs no code from it, and needs no Spark.
"""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from itertools import combinations, islice, pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import scipy
from pydantic import BaseModel, Field

from psembed.errors import InputError, require
from psembed.pipeline.features import StoredArray
from psembed.pipeline.models import Cross
from psembed.psserver.arrays import unit_rows
from psembed.psserver.client.tables import Worker
from psembed.spark_jobs.training.weights import FACTORS, ROW, Array, WeightRows, Weights, random_layers, rectified, step

# Of all the columns of a vector's block together, where a lone column has 1. Many weak columns would else drown it.
VECTOR_VARIANCE = 4.0
FAINT_SHARE = 0.01  # of its block's mean variance, above which a column is never faint

HIDDEN = 64, 32
CROSSED_PAIRS = 28  # of categories, at most
CROSS_ROWS = 4093  # for one pair, at most

BATCH = 256
PENALTY = 20.0  # L2 on the summed loss, so that it matters less as the examples grow

FORMAT = 1


class Number(BaseModel):
    """A numeric column becomes asinh((x - centre) / spread): linear among usual values, and logarithmic far out."""

    name: str
    key: str  # its name in a batch
    centre: float
    spread: float

    @property
    def blocks(self) -> tuple[str, str]:
        """The names of its value, and of whether that is missing."""
        return f"column {self.name}", f"column, missing {self.name}"


class Category(BaseModel):
    """A categorical column. `hashes` are those of its known values, rising; any other value has the code 0."""

    name: str
    key: str
    hashes: list[int]

    @property
    def size(self) -> int:
        return len(self.hashes) + 1

    def codes(self, hashes: np.ndarray) -> np.ndarray:
        return np.where(np.isin(hashes, self.hashes), np.searchsorted(self.hashes, hashes) + 1, 0)


class FeatureBlock(BaseModel):
    """The `kept` columns of one block of raw features, each as (x - mean) * scale, or 0 where it is missing."""

    name: str
    graph: bool  # whether it comes from the vectors
    kept: list[int]
    mean: list[float]
    scale: float


class Inputs(NamedTuple):
    dense: np.ndarray  # float32, the blocks side by side
    codes: np.ndarray  # int32, a column for each category


class RawFeatures(BaseModel):
    """How the raw features are made from a batch with the columns' keys, and `vector0`, `vector1`.

    A vector is null for an unknown node. `width` is that of a vector, and `ends` is 0 for a model without any.
    """

    numbers: list[Number]
    categories: list[Category]
    ends: int
    width: int
    metric: str
    crosses: list[Cross]

    @property
    def columns(self) -> list[str]:
        """Those of a batch that it reads."""
        own = [number.key for number in self.numbers] + [category.key for category in self.categories]
        return own + [f"vector{end}" for end in range(self.ends)]

    def blocks(self, batch: pa.RecordBatch) -> dict[str, np.ndarray]:
        """Matrices by name, with NaN for what is missing. The names of the user's start with `column`."""
        blocks = self._graph_blocks(batch)
        for number in self.numbers:
            values = batch[number.key].to_numpy(zero_copy_only=False)[:, None]
            with np.errstate(over="ignore"):
                blocks[number.blocks[0]] = np.arcsinh((values - number.centre) / number.spread).clip(-50, 50)
            blocks[number.blocks[1]] = np.isnan(values)
        return blocks

    def _graph_blocks(self, batch: pa.RecordBatch) -> dict[str, np.ndarray]:
        blocks: dict[str, np.ndarray] = {}
        vectors = [_matrix(batch[f"vector{end}"], self.width) for end in range(self.ends)]
        units = [unit_rows(vector) for vector in vectors]
        vectors = units if self.metric == "cosine" else vectors
        for name, vector in zip(("src", "dst") if self.ends == 2 else ("node",), vectors, strict=False):
            blocks |= {name: vector, f"{name} unknown": np.isnan(vector[:, :1])}
        if self.ends == 2 and "product" in self.crosses:
            blocks["product"] = vectors[0] * vectors[1]
            if self.metric == "dot":
                blocks["dot"] = blocks["product"].sum(axis=1, keepdims=True)
        if self.ends == 2 and "difference" in self.crosses:
            blocks["difference"] = np.abs(vectors[0] - vectors[1])
        if self.ends == 2 and "cosine" in self.crosses:
            blocks["cosine"] = (units[0] * units[1]).sum(axis=1, keepdims=True)
        return blocks

    def codes(self, batch: pa.RecordBatch) -> np.ndarray:
        columns = [category.codes(batch[category.key].to_numpy()) for category in self.categories]
        return np.array(columns, np.int32).reshape(len(columns), len(batch)).T


class Features(BaseModel):
    """The features that a model takes: some of the raw blocks, and all the categories."""

    raw: RawFeatures = Field(alias="recipe")  # its key in a saved model
    blocks: list[FeatureBlock]

    @property
    def width(self) -> int:
        return sum(len(block.kept) for block in self.blocks)

    @property
    def sizes(self) -> list[int]:
        return [category.size for category in self.raw.categories]

    def names(self) -> list[str]:
        dense = [
            f"{block.name}[{column}]" if block.name in ("node", "src", "dst", "product", "difference") else block.name
            for block in self.blocks
            for column in block.kept
        ]
        return dense + [f"column {category.name}" for category in self.raw.categories]

    def encode(self, batch: pa.RecordBatch) -> Inputs:
        made = self.raw.blocks(batch)
        parts = [
            (made[block.name][:, block.kept] - np.array(block.mean, np.float32)) * block.scale for block in self.blocks
        ]
        dense = np.concatenate([np.empty((len(batch), 0)), *parts], axis=1, dtype=np.float32)
        dense[np.isnan(dense)] = 0
        return Inputs(dense, self.raw.codes(batch))


def _matrix(column: pa.Array, width: int) -> np.ndarray:
    """A row of NaN stands for a null."""
    matrix = np.full((len(column), width), np.nan, np.float32)
    matrix[column.is_valid().to_numpy(zero_copy_only=False)] = column.flatten().to_numpy().reshape(-1, width)
    return matrix


@dataclass
class Moments:
    """`blocks` holds, for each column and where it is not missing, the sums of 1, x, x², y and xy.

    `categories` holds the examples with each code, a row for each label.
    """

    blocks: dict[str, np.ndarray]
    categories: list[np.ndarray]

    @classmethod
    def of(cls, raw: RawFeatures, batch: pa.RecordBatch) -> Self:
        labels = batch["label"].to_numpy()
        blocks = {}
        for name, matrix in raw.blocks(batch).items():
            there = ~np.isnan(matrix)
            x = np.nan_to_num(matrix.astype(np.float64))
            blocks[name] = np.stack([there.sum(0), x.sum(0), (x * x).sum(0), labels @ there, labels @ x])
        codes = raw.codes(batch).T
        counts = [
            np.stack([np.bincount(column[labels == label], minlength=category.size) for label in (0, 1)])
            for column, category in zip(codes, raw.categories, strict=True)
        ]
        return cls(blocks, counts)

    def __add__(self, other: Self) -> Self:
        blocks = {name: sums + other.blocks[name] for name, sums in self.blocks.items()}
        return type(self)(blocks, [a + b for a, b in zip(self.categories, other.categories, strict=True)])


def choose_features(
    raw: RawFeatures, moments: Moments, most: int | None, *, vectors: bool, faint: float = 0
) -> Features:
    """All the features that vary, or the `most` that say most about the label, each taken alone.

    A column of a block is left out if its variance, once scaled, is below `faint`, and far below the others'.
    """
    described = {name: _describe(sums) for name, sums in moments.blocks.items() if vectors or not _from_graph(name)}

    def varying(variance: np.ndarray) -> np.ndarray:
        return np.flatnonzero(variance > variance.sum() * min(faint / VECTOR_VARIANCE, FAINT_SHARE / len(variance)))

    evidence: dict[tuple[str | None, int], float] = {
        (name, int(column)): _normal_score(chi_square[column], 1)
        for name, (_, variance, chi_square) in described.items()
        for column in varying(variance)
    }
    for position, counts in enumerate(moments.categories):
        if (counts := counts[:, counts.any(axis=0)]).shape[1] > 1:
            expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
            evidence[None, position] = _normal_score(((counts - expected) ** 2 / expected).sum(), counts.shape[1] - 1)
    chosen = set(sorted(evidence, key=lambda feature: -evidence[feature])[:most])
    blocks = []
    for name, (mean, variance, _) in described.items():
        if kept := [column for column in range(len(mean)) if (name, column) in chosen]:
            scale = math.sqrt(min(len(kept), VECTOR_VARIANCE) / variance[kept].sum())
            blocks.append(
                FeatureBlock(name=name, graph=_from_graph(name), kept=kept, mean=mean[kept].tolist(), scale=scale)
            )
    names = {block.name for block in blocks}
    used = {
        "numbers": [number for number in raw.numbers if names.intersection(number.blocks)],
        "categories": [category for position, category in enumerate(raw.categories) if (None, position) in chosen],
        "ends": raw.ends if any(block.graph for block in blocks) else 0,
    }
    return Features(recipe=raw.model_copy(update=used), blocks=blocks)


def _from_graph(name: str) -> bool:
    return not name.startswith("column")


def _describe(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each column's mean, its variance (0 if it is constant), and n times its squared correlation with the label."""
    x, xx, y, xy = sums[1:] / np.maximum(sums[0], 1)
    variance = np.where(xx - x * x > 1e-9 * xx, xx - x * x, 0)
    return x, variance, sums[0] * (xy - x * y) ** 2 / np.maximum(variance * y * (1 - y), 1e-300)


def _normal_score(chi_square: float, freedom: int) -> float:
    """Wilson and Hilferty's normal score, which compares tests of different degrees of freedom."""
    spread = 2 / (9 * freedom)
    return float((np.cbrt(chi_square / freedom) - 1 + spread) / math.sqrt(spread))


def first_rows(sizes: tuple[int, ...] | list[int]) -> np.ndarray:
    """Where each category's rows start."""
    return np.cumsum([0, *sizes], dtype=np.int64)[:-1]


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


def gradient(network: Network, weights: Weights, places: np.ndarray, dense: np.ndarray, labels: np.ndarray) -> Weights:
    """Of the summed log loss over BATCH. `places` says which of `weights["rows"]` each example reads."""
    import autograd
    import autograd.numpy as xp

    def logits(weights: Weights) -> np.ndarray:
        return network.logits(xp, weights, dense, weights["rows"][places])

    backward, values = autograd.make_vjp(logits)(weights)
    return backward((scipy.special.expit(values) - labels) / np.float32(BATCH))


class End(BaseModel):
    column: str
    type: str | None


class Score(BaseModel):
    auc: float
    log_loss: float


class FitReport(BaseModel):
    examples: dict[str, dict[str, int]]  # by part, and then by label
    unknown: dict[str, int]  # the rows without a vector, for each column of ids
    features: list[str]
    held_out: dict[str, Score]  # with the vectors and without; empty if nothing was held out
    negatives_per_positive: float | None = None  # if the examples were a log, and the negatives were sampled


class SavedModel(BaseModel):
    format: int = FORMAT
    psembed: str
    created: str
    model: str
    run_id: str
    space: str
    ends: list[End]
    config: dict[str, Any]
    report: FitReport
    features: Features
    weights: dict[str, StoredArray]

    def to_json(self) -> str:
        return self.model_dump_json(indent=1, by_alias=True) + "\n"

    @classmethod
    def from_json(cls, text: bytes, file: str) -> Self:
        try:
            stored = json.loads(text)
            require(
                stored["format"] == FORMAT or "weights" not in stored,
                f"{file} has format {stored['format']}, and this psembed reads {FORMAT}; upgrade psembed",
            )
            return cls.model_validate(stored)
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{file} is damaged, or is not a model that `psembed fit` saved") from None
