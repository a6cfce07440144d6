"""From an example's raw values to a model's inputs. It is all that a saved model knows of the data."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, Field

from psembed.learning.classifiers import Cross
from psembed.psserver.arrays import unit_rows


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


class Block(BaseModel):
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
    blocks: list[Block]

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
