"""The worker's share of a training step: draw negatives, sum the slices' dot products, and measure the loss.

Slots are laid out as in `skipgram`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from psembed.psserver.kernels import hashing
from psembed.psserver.kernels.hashing import mix, uniform
from psembed.psserver.kernels.jit import kernel
from psembed.psserver.specs import NEGATIVES, STEPS_PER_LOGIT

F, at = np.float32, np.uint64
wide: Any = np.int64

_LOGIT = np.arange(256).astype(np.int8) / STEPS_PER_LOGIT
POSITIVE_LOSS, NEGATIVE_LOSS = np.logaddexp(0, -_LOGIT), np.logaddexp(0, _LOGIT)


@kernel
def draw_ranges(seed: int, first: int, count: int, size: int, bounds: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The first rows of the NEGATIVES / size ranges of each of the draws first .. first + count.

    Bucket b holds the rows bounds[b] .. bounds[b + 1], and `shares` is the buckets' cumulative probability.
    A row is drawn, and stands for the aligned range that holds it.
    """
    out = np.empty((count, NEGATIVES // size), np.int32)
    for walk in range(count):
        key = mix(mix(seed, hashing.NEGATIVES), first + walk)
        for k in range(out.shape[1]):
            bucket = min(np.searchsorted(shares, uniform(mix(key, 2 * k)), "right"), len(shares) - 1)
            row = bounds[bucket] + np.int64(uniform(mix(key, 2 * k + 1)) * (bounds[bucket + 1] - bounds[bucket]))
            out[walk, k] = row // size * size
    return out


def sum_parts(parts: Sequence[tuple[np.ndarray, np.ndarray]], lengths: np.ndarray, slots: int) -> np.ndarray:
    """Each slice's int8 products and their scales, added up to one-byte logits: int8, viewed as uint8."""
    dots, scales = map(np.stack, zip(*parts, strict=True))
    logits = np.empty(dots.shape[1], np.int8)
    _sum_parts(dots, scales, lengths, slots, np.empty(int(lengths.max()) * slots, F), logits)
    return logits.view(np.uint8)


@kernel
def _sum_parts(dots: Any, scales: Any, lengths: Any, slots: int, total: Any, logits: Any) -> None:
    """A walk at a time, so that the float sums stay in the cache."""
    start = 0
    for walk in range(len(lengths)):
        size = wide(lengths[walk]) * slots
        for t in range(size):
            total[at(t)] = 0
        for k in range(len(dots)):
            part, factor = dots[k], scales[k, walk] * F(STEPS_PER_LOGIT)
            for t in range(size):
                total[at(t)] += factor * F(part[at(start + t)])
        for t in range(size):
            logits[at(start + t)] = np.int8(np.int32(np.rint(min(F(127), max(F(-127), total[at(t)])))))
        start += size


@kernel
def loss(logits: np.ndarray, lengths: np.ndarray, window: int, every: int) -> tuple[float, float]:
    """The weighted sum of the pairs' log losses, and the sum of their weights, over one walk in `every`.

    Pairs weigh what they do in `skipgram.adjust`. `logits` is int8 viewed as uint8.
    """
    total, weight, start = 0.0, 0.0, 0
    for walk in range(len(lengths)):
        n = wide(lengths[walk])
        for i in range(n if walk % every == 0 else 0):
            centre, reach, noise = start + n * NEGATIVES + (2 * i + 1) * window, 0.0, 0.0
            for d in range(1, min(i, window) + 1):
                total += POSITIVE_LOSS[logits[centre - d]] / d
                reach += 1 / d
            for d in range(1, min(n - 1 - i, window) + 1):
                total += POSITIVE_LOSS[logits[centre + d - 1]] / d
                reach += 1 / d
            for k in range(NEGATIVES):
                noise += NEGATIVE_LOSS[logits[start + i * NEGATIVES + k]]
            total += noise * reach / NEGATIVES
            weight += 2 * reach
        start += n * (NEGATIVES + 2 * window)
    return total, weight
