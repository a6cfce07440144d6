"""How many walks from each node a graph needs. docs/training.md has the measurements behind the constants."""

import math
from collections.abc import Callable

import numpy as np

from psembed.learning.walks.walker import Walker, Walks

FEWEST, MOST = 2, 10
LEAST_TOKENS = 12_000_000  # fewer save only seconds
TOKENS_PER_ENTRY = 10  # of the adjacency lists
PROBE, PROBE_WALKS = Walker(length=64, p=1, q=1, seed=0), 4096
GAP = 8  # steps, within which a walk returns even in a tree
RETURNS_FOR_MOST = 3e-3


def excess_returns(walks: Walks) -> float:
    """How much more often a walk is back at a node after more than GAP steps than two walks are at the same one.

    It is near 0 where walks mix quickly, and high where they stay within small communities.
    """
    whole = walks.tokens[np.repeat(walks.lengths == PROBE.length, walks.lengths)].reshape(-1, PROBE.length)
    if len(whole) < len(walks.lengths) / 2:  # most end at a sink, and so give far fewer tokens than they might
        return math.inf
    others, gaps = np.roll(whole, 1, axis=0), range(GAP + 1, PROBE.length // 2)
    returns, meetings = (np.mean([np.mean(whole[:, k:] == then[:, :-k]) for k in gaps]) for then in (whole, others))
    return float(returns - meetings)


def walks_needed(nodes: int, entries: int, length: int, probe: Callable[[], float]) -> int:
    """`probe` gives the `excess_returns` of PROBE's walks, and is called only if they matter."""
    wanted = max(FEWEST, max(LEAST_TOKENS, TOKENS_PER_ENTRY * entries) / (nodes * length))
    if wanted < MOST:
        wanted = max(wanted, MOST * probe() / RETURNS_FOR_MOST)
    return math.ceil(min(wanted, MOST))
