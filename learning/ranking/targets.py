"""The nodes that some edge leads to, which are the ones worth recommending and so the ones to draw as negatives."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Targets:
    """Type t is the indexes bounds[t] .. bounds[t + 1], of which the first counts[t] are targets."""

    bounds: np.ndarray
    counts: np.ndarray

    def types(self, nodes: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.bounds, nodes, "right") - 1

    def holds(self, nodes: np.ndarray) -> np.ndarray:
        types = self.types(nodes)
        return np.asarray(nodes - self.bounds[types] < self.counts[types])

    def draw_like(self, nodes: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
        """For each of some targets, `count` of its type, uniformly and with replacement."""
        types = self.types(nodes)[:, None]
        return np.asarray(self.bounds[types] + random.integers(self.counts[types], size=(len(nodes), count)))
