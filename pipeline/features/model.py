"""From codes to a run's space: a ridge regression to vectors, the blend for likeness, and `features.json`.

That file holds each node type's encoder and predictor. It names no node, and loading it runs no code from it.
"""

import json
from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import TypeAdapter

from psembed.errors import InputError, require
from psembed.pipeline.features import WIDTH, StoredArray
from psembed.pipeline.features.encoder import Encoder
from psembed.psserver.arrays import unit_rows

Layer = tuple[StoredArray, StoredArray]  # weights and biases

PENALTIES = np.logspace(-4, 2, 7)  # for each node that is fitted on

FULL_WEIGHT_AT = 0.03  # the share of the vectors' variance that codes must predict, to count in full

FORMAT = 3  # 2 added the kind of column `mixed`, and 3 `holders`


@dataclass(frozen=True)
class Predictor:
    layers: list[Layer]  # with a ReLU between. The regression is the last, and any others are the algorithm's own.
    length: float | None  # of the result, where the run's metric is the cosine
    explained: float  # the share of the vectors' variance that it predicts, for nodes that it was not fitted on

    @classmethod
    def fit(cls, codes: np.ndarray, vectors: np.ndarray, hidden: list[Layer], cosine: bool) -> Self:
        """The penalty is chosen by leave-one-out error, so codes of pure noise predict the mean."""
        from sklearn.linear_model import RidgeCV

        inputs = _through(hidden, codes).astype(np.float64)
        variance = float(vectors.var(axis=0).mean())
        last = (np.zeros((inputs.shape[1], vectors.shape[1])), vectors.mean(axis=0))
        explained = 0.0
        if len(codes) > 2 and variance:
            ridge = RidgeCV(PENALTIES * len(codes)).fit(inputs, vectors.astype(np.float64))
            last = np.reshape(ridge.coef_, (vectors.shape[1], -1)).T, np.ravel(ridge.intercept_)
            explained = max(0, 1 + float(ridge.best_score_) / variance)
        length = float(np.median(np.linalg.norm(vectors, axis=1))) if cosine else None
        return cls([*hidden, (last[0].astype(np.float32), last[1].astype(np.float32))], length, explained)

    def expected(self, codes: np.ndarray) -> np.ndarray:
        """The mean vector of nodes with such codes, which is shorter where they say less."""
        weights, biases = self.layers[-1]
        return _through(self.layers[:-1], codes) @ weights + biases

    def __call__(self, codes: np.ndarray) -> np.ndarray:
        expected = self.expected(codes)
        return expected if self.length is None else self.length * unit_rows(expected)


def _through(layers: list[Layer], values: np.ndarray) -> np.ndarray:
    for weights, biases in layers:
        values = np.maximum(values @ weights + biases, 0)
    return values


def code_transform(codes: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """A matrix for one type's codes. It turns them towards the vectors, so that different types' codes agree.

    It also shrinks them if they predict little of the vectors: to nothing, if they are noise.
    """
    directions = unit_rows(vectors)
    weight = min(1, Predictor.fit(codes, directions, [], cosine=False).explained / FULL_WEIGHT_AT)
    target = np.pad(directions[:, :WIDTH], ((0, 0), (0, max(0, WIDTH - vectors.shape[1]))))
    left, _, right = np.linalg.svd(codes.T.astype(np.float64) @ target)
    return np.asarray(weight * left @ right, np.float32)


def joined(vectors: np.ndarray, own: np.ndarray, one_step: np.ndarray, two_steps: np.ndarray) -> np.ndarray:
    """A direction, beside the sum of a node's code and the mean codes one and two steps away."""
    return np.hstack([unit_rows(vectors), own + one_step + two_steps], dtype=np.float32)


def projection(gram: np.ndarray, dim: int) -> np.ndarray:
    """Onto the `dim` directions that keep most of the dot products among rows with this Gram matrix."""
    return np.linalg.eigh(gram)[1][:, ::-1][:, :dim].astype(np.float32)


@dataclass(frozen=True)
class TypeModel:
    encoder: Encoder
    predictor: Predictor  # gives the run's vector columns side by side, in the manifest's order


FeatureModel = dict[str | None, TypeModel]  # by node type, which is None in a graph without types


def to_json(model: FeatureModel) -> str:
    """Each type has the fields of its encoder beside those of its predictor."""
    parts = TypeAdapter(FeatureModel).dump_python(model)
    types = [{"type": kind, **own["encoder"], **own["predictor"]} for kind, own in parts.items()]
    return json.dumps({"format": FORMAT, "types": types})


def from_json(text: bytes, file: str) -> FeatureModel:
    try:
        stored = json.loads(text)
        version = stored["format"]
        require(version <= FORMAT, f"{file} has format {version}, and this psembed reads {FORMAT}; upgrade psembed")
        parts = {own["type"]: {"encoder": own, "predictor": own} for own in stored["types"]}
        return TypeAdapter(FeatureModel).validate_python(parts)
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{file} is damaged") from None
