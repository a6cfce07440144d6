"""`ranker.json`: the numbers by which a run orders candidates. It names no node. docs/ranking.md describes each key."""

from itertools import pairwise
from typing import Any, Literal, Self

import numpy as np
from pydantic import FiniteFloat, model_validator

from psembed.errors import require
from psembed.runs.manifest import Record
from psembed.runs.reader import RunReader
from psembed.runs.storage.places import Place

RANKER, FORMAT = "ranker.json", 1
EDGES = "edges"  # the table that a run with a ranker keeps beside it

Shape = Literal["two-sided", "directed", "undirected"]


class Layer(Record):
    weights: list[list[FiniteFloat]]  # [input][output]
    biases: list[FiniteFloat]


class StoredRanker(Record):
    format: int
    shape: Shape
    features: list[str]
    low: list[FiniteFloat]
    high: list[FiniteFloat]
    layers: list[Layer]

    @classmethod
    def _migrated(cls, file: Place, stored: Any) -> Any:
        version = stored.get("format", FORMAT) if isinstance(stored, dict) else FORMAT
        require(version == FORMAT, f"{file} has format {version}, and this psembed reads {FORMAT}; upgrade psembed")
        return stored

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        widths = [len(self.features), *(len(layer.biases) for layer in self.layers)]
        found = [[len(row) for row in layer.weights] for layer in self.layers]
        whole = found == [[outputs] * inputs for inputs, outputs in pairwise(widths)]
        if not (whole and widths[-1] == 1 and len(self.low) == len(self.high) == widths[0]):
            raise ValueError("the sizes of its layers do not agree")
        return self

    def arrays(self) -> tuple[np.ndarray, np.ndarray, list[tuple[np.ndarray, np.ndarray]]]:
        """`low`, `high`, and each layer's weights and biases."""
        layers = [(np.array(layer.weights, np.float32), np.array(layer.biases, np.float32)) for layer in self.layers]
        return np.array(self.low, np.float32), np.array(self.high, np.float32), layers


def read_ranker(run: RunReader, features: list[str]) -> StoredRanker:
    stored = StoredRanker.load(file := run.table_folder(RANKER))
    require(stored.features == features, f"{file} is damaged: its features are not those of format {FORMAT}")
    return stored
