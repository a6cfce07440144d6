"""From a node's code to its vectors in a run: a ridge regression, fitted on nodes that have both."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from psembed.psserver.arrays import unit_rows

Layer = tuple[np.ndarray, np.ndarray]  # weights and biases

PENALTIES = np.logspace(-4, 2, 7)  # for each node that is fitted on


@dataclass(frozen=True)
class Predictor:
    layers: list[Layer]  # with a ReLU between. The regression is the last, and any others are the algorithm's own.
    length: float | None  # of the result, where the run's metric is the cosine
    explained: float  # the share of the vectors' variance that it predicts, for nodes that it was not fitted on

    @classmethod
    def fit(cls, codes: np.ndarray, vectors: np.ndarray, hidden: list[Layer], cosine: bool) -> Self:
        """The penalty is chosen by leave-one-out error, so codes of pure noise predict the mean."""
        from sklearn.linear_model import RidgeCV

        inputs, variance = _through(hidden, codes).astype(np.float64), float(vectors.var(axis=0).mean())
        last, explained = (np.zeros((inputs.shape[1], vectors.shape[1])), vectors.mean(axis=0)), 0.0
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
