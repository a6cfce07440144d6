"""HNE's networks: one for each node type, from a node's code to the common space, and their gradient on edges."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from psembed.learning.classifiers.networks import ROW, Array, Weights, random_layers, rectified
from psembed.learning.features import WIDTH
from psembed.learning.features.predictor import Layer


@dataclass(frozen=True)
class HneRecipe:
    hidden: int = 256
    batch: int = 256  # edges, whose destinations are each other's negatives
    negatives: float = 1.0  # the weight of an edge's negatives together, against 1 for the edge
    sharpness: float = 4.0  # multiplies a cosine
    gain: float = 4.0  # multiplies a code
    dropout: float = 0.2  # of a code's columns
    decay: float = 5e-3
    rate: float = 0.02  # unless the user gives one
    staleness: int = 1
    samples_per_edge: int = 30  # unless the user gives the samples
    least_samples: int = 50_000
    most_samples: int = 2_000_000  # the networks are small, so a larger graph needs no more
    length: float = 3.0  # of a published vector


def inputs_of(rows: np.ndarray) -> np.ndarray:
    """A node's own code, or its neighbours' mean if it has none. `rows` are [node, (own, mean), WIDTH]."""
    return np.where(rows[:, 0].any(axis=1, keepdims=True), rows[:, 0], rows[:, 1])


@dataclass(frozen=True)
class TypeNetworks:
    recipe: HneRecipe
    ends: np.ndarray  # where each type's node indexes end
    dim: int

    def start(self, seed: int) -> Weights:
        stacks: dict[str, tuple[int, ...]]
        stacks = {f"type{kind}_": (WIDTH, self.recipe.hidden, self.dim) for kind in range(len(self.ends))}
        weights = random_layers(stacks, np.random.default_rng(seed))
        weights |= {"rows": np.zeros((0, ROW)), "threshold_bias": np.zeros(1)}
        return {name: array.astype(np.float32) for name, array in weights.items()}

    def hidden_layers(self, weights: Weights, kind: int) -> list[Layer]:
        return [(self.recipe.gain * weights[f"type{kind}_0"], weights[f"type{kind}_0_bias"])]

    def vectors(self, xp: Any, weights: Weights, nodes: np.ndarray, codes: np.ndarray) -> Array:
        """Of length 1: free lengths run away under stale gradients. `xp` is numpy or autograd.numpy."""
        kinds, parts = self._kinds(nodes), []
        for kind in np.unique(kinds):
            hidden = rectified(weights, f"type{kind}_", 1, self.recipe.gain * codes[kinds == kind])
            parts.append(hidden @ weights[f"type{kind}_1"] + weights[f"type{kind}_1_bias"])
        rows = parts[0] if len(parts) == 1 else xp.concatenate(parts)[np.argsort(np.argsort(kinds, kind="stable"))]
        return rows / xp.sqrt(xp.sum(rows * rows, axis=1, keepdims=True) + np.float32(1e-6))

    def gradient(self, weights: Weights, edges: np.ndarray, codes: np.ndarray) -> tuple[Weights, float]:
        """Of the logistic loss of cosines less a threshold, and that loss. `codes` are of `edges.ravel()`.

        A source's negatives are the other edges' destinations that have the type of its own.
        """
        import autograd
        import autograd.numpy as xp

        def logits(weights: Weights) -> Array:
            sources, targets = (self.vectors(xp, weights, edges[:, end], codes[end::2]) for end in (0, 1))
            return self.recipe.sharpness * (sources @ targets.T - weights["threshold_bias"])

        backward, values = autograd.make_vjp(logits)(weights)
        kinds, linked = self._kinds(edges[:, 1]), np.eye(len(edges), dtype=np.float32)
        others = (kinds[:, None] == kinds) & (edges[:, 1:] != edges[:, 1]) & (edges[:, :1] != edges[:, 1])
        shares = (linked + self.recipe.negatives * others / others.sum(axis=1, keepdims=True).clip(1)) / len(edges)
        loss = float((shares * np.logaddexp(0, values * (1 - 2 * linked))).sum())
        return backward((shares * (scipy.special.expit(values) - linked)).astype(values.dtype)), loss

    def dropped(self, codes: np.ndarray, random: np.random.Generator) -> np.ndarray:
        kept = 1 - self.recipe.dropout
        return codes * (random.random(codes.shape, np.float32) < kept) / np.float32(kept)

    def _kinds(self, nodes: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.ends, nodes, "right")
