"""The worker's share of node2vec's rejection sampling: what each walker does with an answer, and asks next."""

from typing import Any

import numpy as np

from psembed.psserver.kernels.jit import kernel

at = np.uint64
# The columns of a walker's state. CANDIDATE is negative unless the walker waits for the check of one.
WALKER, STEP, PREVIOUS, HERE, DRAW, CANDIDATE = range(6)


@kernel
def settle(state: np.ndarray, steps: np.ndarray, found: np.ndarray, unsure: np.ndarray, kept: np.ndarray) -> int:
    """Apply the answers to `questions`, and write steps[step, walker]. Returns how many go on, first in `state`."""
    moves = checks = left = 0
    for i in range(len(state)):
        walker, step, previous, here, draw, node = (
            state[i, WALKER], state[i, STEP], state[i, PREVIOUS], state[i, HERE], state[i, DRAW], state[i, CANDIDATE]
        )  # fmt: skip
        if node >= 0:
            stands, waits = kept[at(checks)], False
            checks += 1
        else:
            node, waits = found[at(moves)], unsure[at(moves)]
            stands, moves, draw = not waits, moves + 1, draw + 1
        if stands:
            step, previous, here = step + 1, here, node
            steps[at(step), at(walker)] = node
        row: Any = at(left)
        state[row, WALKER], state[row, STEP], state[row, PREVIOUS], state[row, HERE] = walker, step, previous, here
        state[row, DRAW], state[row, CANDIDATE] = draw, node if waits else -1
        left += (here >= 0) & (step + 1 < len(steps))
    return left


@kernel
def questions(state: np.ndarray, moves: np.ndarray, checks: np.ndarray) -> tuple[int, int]:
    """Fill `moves` with (node, previous, walker, draw) and `checks` with (source, target), and count each's columns."""
    moving = checking = 0
    for i in range(len(state)):  # each is written to both lists, and stays in one: there is no branch to mispredict
        m, c = at(moving), at(checking)
        moves[0, m], moves[1, m] = state[i, HERE], state[i, PREVIOUS]
        moves[2, m], moves[3, m] = state[i, WALKER], state[i, DRAW]
        checks[0, c], checks[1, c] = state[i, PREVIOUS], state[i, CANDIDATE]
        moving += state[i, CANDIDATE] < 0
        checking += state[i, CANDIDATE] >= 0
    return moving, checking
