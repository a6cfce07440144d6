"""A model as JSON. Loading it runs no code from it, and needs neither Spark nor the run that it names."""

import base64
import json
import zlib
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel

from psembed.errors import InputError, require
from psembed.learning.classifiers.features import Features
from psembed.learning.classifiers.networks import Weights

FORMAT = 1


class Array(BaseModel):
    dtype: Literal["<f4", "|u1"]
    shape: list[int]
    crc32: int
    base64: str

    @classmethod
    def of(cls, array: np.ndarray) -> Self:
        dtype: Literal["<f4", "|u1"] = "|u1" if array.dtype == np.uint8 else "<f4"
        data = array.astype(dtype).tobytes()
        return cls(dtype=dtype, shape=list(array.shape), crc32=zlib.crc32(data), base64=base64.b64encode(data).decode())

    def values(self) -> np.ndarray:
        data = base64.b64decode(self.base64)
        if zlib.crc32(data) != self.crc32:
            raise ValueError("the checksum differs")
        return np.frombuffer(data, self.dtype).reshape(self.shape)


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
    weights: dict[str, Array]

    def arrays(self) -> Weights:
        return {name: array.values() for name, array in self.weights.items()}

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
            model = cls.model_validate(stored)
            model.arrays()
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{file} is damaged, or is not a model that `psembed fit` saved") from None
        return model
