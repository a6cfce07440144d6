"""How often nodes occur in a run's walks, in a summary whose size does not depend on the graph's."""

from dataclasses import dataclass

import numpy as np

from psembed.psserver.specs import FIRST_HISTORY

MAX_HUBS = 100_000
BUCKETS = 512


def bucket_bounds(type_sizes: list[int]) -> np.ndarray:
    """Cut each type's indexes into buckets that grow geometrically. A bucket's nodes are about equally frequent."""
    starts, each = np.cumsum([0, *type_sizes]), max(32, BUCKETS // len(type_sizes))
    cuts = [
        start + np.geomspace(1, size + 1, each).round() - 1 for start, size in zip(starts, type_sizes, strict=False)
    ]
    return np.unique(np.concatenate(cuts).astype(np.int64))


@dataclass(frozen=True)
class Profile:
    tokens: float  # expected in the whole run
    longest: int  # the tokens of the longest walk
    bounds: np.ndarray  # of the buckets
    bucket_shares: np.ndarray  # of all tokens
    hubs: np.ndarray  # the most frequent nodes
    hub_shares: np.ndarray

    @classmethod
    def from_sample(cls, tokens: np.ndarray, lengths: np.ndarray, walks: int, type_sizes: list[int]) -> "Profile":
        """From a sample of a run of `walks` walks that start equally often from every node.

        A sample sees what degrees do not: the traps of a directed graph, and the effects of p and q.
        """
        bounds = bucket_bounds(type_sizes)
        nodes, counts = np.unique(tokens, return_counts=True)
        in_buckets = np.bincount(np.searchsorted(bounds, nodes, "right") - 1, counts, len(bounds) - 1)
        in_buckets = np.maximum(in_buckets, np.diff(bounds) * len(lengths) / bounds[-1])
        top = np.argsort(-counts, kind="stable")[:MAX_HUBS]
        shares = in_buckets / in_buckets.sum()
        return cls(walks * lengths.mean(), int(lengths.max()), bounds, shares, nodes[top], counts[top] / len(tokens))

    def noise_shares(self, power: float) -> np.ndarray:
        """The buckets' cumulative probability when a node is drawn by its frequency ** power."""
        sizes = np.diff(self.bounds)
        weights = sizes * (self.bucket_shares / sizes) ** power
        return np.cumsum(weights) / weights.sum()

    def damping(self, in_flight: int) -> tuple[np.ndarray, np.ndarray]:
        """The hubs and their starting histories.

        A row that is in flight f times takes f steps before it sees the result of one. Starting its history
        (f / 2) ** 2 times higher keeps their sum at about the size of two.
        """
        factors = (self.hub_shares * in_flight / 2) ** 2
        return self.hubs[factors > 1], np.repeat(FIRST_HISTORY * factors[factors > 1, None], 2, axis=1)
