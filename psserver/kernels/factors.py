"""Stochastic gradient steps of matrix factorisation. A row is a bias, then the factors, in float32."""

import numpy as np

from psembed.psserver.kernels.jit import kernel


@kernel
def descend(
    users: np.ndarray,
    history: np.ndarray,
    items: np.ndarray,
    user_of: np.ndarray,
    item_of: np.ndarray,
    ratings: np.ndarray,
    user_decay: np.ndarray,
    item_decay: np.ndarray,
    rate: np.float32,
) -> np.ndarray:
    """Step each rating's user by Adagrad, in order. Returns the sum of each item's gradients.

    With e = p[0] + q[0] + p[1:] . q[1:] - rating for user row p and item row q, a rating's gradients are

        for p: e * (1, q[1:]) + user_decay * p        for q: e * (1, p[1:]) + item_decay * q

    where a row's decay is a pair: one for its bias and one for its factors. A user's gradient g adds g * g to its
    history, and then takes rate * g / sqrt(history) from its row.
    """
    gradient = np.zeros_like(items)
    for n in range(len(ratings)):
        user, item = user_of[n], item_of[n]
        p, q, past, total = users[user], items[item], history[user], gradient[item]
        error = p[0] + q[0] - ratings[n]
        for k in range(1, len(p)):
            error += p[k] * q[k]
        total[0] += error + item_decay[item, 0] * q[0]
        step = error + user_decay[user, 0] * p[0]
        past[0] += step * step
        p[0] -= rate * step / np.sqrt(past[0])
        # Views from 0, so that the compiler sees no negative index and can vectorise the loop.
        p, q, past, total = p[1:], q[1:], past[1:], total[1:]
        for_user, for_item = user_decay[user, 1], item_decay[item, 1]
        for k in range(len(p)):
            total[k] += error * p[k] + for_item * q[k]
            step = error * q[k] + for_user * p[k]
            past[k] += step * step
            p[k] -= rate * step / np.sqrt(past[k])
    return gradient
