"""Vectors for likeness from the graph's vectors and the codes of a node and of its surroundings."""

import numpy as np

from psembed.learning.features import WIDTH
from psembed.learning.features.predictor import Predictor
from psembed.psserver.arrays import unit_rows

FULL_WEIGHT_AT = 0.03  # the share of the vectors' variance that codes must predict, to count in full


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
