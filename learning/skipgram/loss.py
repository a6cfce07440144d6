"""The loss of a run, and the rule by which it has diverged."""

import math
from collections import deque

import numpy as np

from psembed.errors import DivergedError

POINTS = 50  # of the curve
UNTRAINED = math.log(2)  # the loss of a pair whose dot product is 0
# Noise, and graphs with nothing to learn, keep the loss near its start; only a clear excess that lasts is divergence.
TOLERATED, PATIENCE = 1.15 * UNTRAINED, 50


def diverged(cause: str) -> DivergedError:
    return DivergedError(f"training diverged: {cause}; lower --learning-rate")


def empty_curve() -> np.ndarray:
    """For each stretch of the run, the float64 sums of the pairs' losses and of their weights. Curves add up."""
    return np.zeros((POINTS, 2))


def mean_losses(curve: np.ndarray) -> list[float]:
    return [round(float(total / weight), 5) for total, weight in curve if weight]


class LossWatch:
    """Follows one lane's loss."""

    def __init__(self, tolerated: float = TOLERATED) -> None:
        self.curve, self._tolerated = empty_curve(), tolerated
        self._recent: deque[float] = deque(maxlen=PATIENCE)

    def add(self, progress: float, total: float, weight: float) -> float:
        """Record a batch, and return its mean."""
        self.curve[min(POINTS - 1, int(progress * POINTS))] += total, weight
        self._recent.append(total / weight)
        if len(self._recent) == PATIENCE:
            self.check()
        return total / weight

    def check(self) -> None:
        mean = sum(self._recent) / max(1, len(self._recent))
        if mean > self._tolerated:
            raise diverged(f"the loss stays at {mean:.2f}, above the {UNTRAINED:.2f} at which it starts")
