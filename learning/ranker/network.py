"""A small network that scores candidates, fitted by a softmax over each source's candidates."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.linalg import block_diag

from psembed.learning.ranker.lists import Lists, starts_of

HIDDEN = 64, 32
SOURCES_A_STEP, RATE = 32, 0.01
EPOCHS, MOST_EPOCHS, WANTED_STEPS = 4, 12, 300  # few sources get more epochs
DECAY, DECAYED_SOURCES = 0.1, 250  # and more weight decay: DECAYED_SOURCES over their number, up to 1
MOST_MEMBERS, MEMBER_SOURCES = 5, 3000  # and the mean of several fits: MEMBER_SOURCES over their number


@dataclass(frozen=True)
class Network:
    """Features are held to the range that was seen in training. Layers are (weights, biases), with ReLU between."""

    low: np.ndarray
    high: np.ndarray
    layers: list[tuple[np.ndarray, np.ndarray]]

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return _forward(self.layers, np.clip(features, self.low, self.high))[-1][:, 0]


def fit(features: Lists, wanted: np.ndarray, seed: int = 0) -> Network:
    """`features` lists rows for each source, and `wanted` marks rows. Each source needs a wanted one."""
    count = min(MOST_MEMBERS, max(1, MEMBER_SOURCES // len(features.sizes)))
    return mean_of([_fit_one(features, wanted, seed + number) for number in range(count)])


def mean_of(members: list[Network]) -> Network:
    """One wider network that gives the mean of the members' scores. They share their ranges."""
    first, *middle, last = ([*zip(*layer, strict=True)] for layer in zip(*(m.layers for m in members), strict=True))
    layers = [
        (np.hstack(first[0]), np.hstack(first[1])),
        *((block_diag(*weights), np.hstack(biases)) for weights, biases in middle),
        (np.vstack(last[0]) / len(members), np.mean(last[1], axis=0)),
    ]
    return Network(members[0].low, members[0].high, layers)


def _fit_one(features: Lists, wanted: np.ndarray, seed: int) -> Network:
    random, rows, sizes = np.random.default_rng(seed), features.values, features.sizes
    sample = rows[:: max(1, len(rows) // 100_000)].astype(np.float32)
    low, high, mean = sample.min(axis=0), sample.max(axis=0), sample.mean(axis=0, dtype=np.float64).astype(np.float32)
    scale = np.where(high > low, 1 / np.maximum(sample.std(axis=0), (high - low) / 20 + 1e-9), 0).astype(np.float32)
    widths = [rows.shape[1], *HIDDEN, 1]
    layers = [
        (random.normal(0, ins**-0.5, (ins, outs)).astype(np.float32), np.zeros(outs, np.float32))
        for ins, outs in pairwise(widths)
    ]
    values = [array for layer in layers for array in layer]
    means, squares = ([np.zeros_like(array) for array in values] for _ in range(2))
    epoch, decay = len(sizes) / SOURCES_A_STEP, min(1, max(DECAY, DECAYED_SOURCES / len(sizes)))
    steps = math.ceil(np.clip(WANTED_STEPS, EPOCHS * epoch, MOST_EPOCHS * epoch))
    order = np.concatenate([random.permutation(len(sizes)) for _ in range(steps * SOURCES_A_STEP // len(sizes) + 1)])
    for step, batch in enumerate(order[: steps * SOURCES_A_STEP].reshape(steps, -1), 1):
        starts = starts_of(sizes[batch])
        chosen = np.arange(starts[-1]) + np.repeat(features.starts[batch] - starts[:-1], sizes[batch])
        gradients = gradient(layers, Lists(starts, (rows[chosen] - mean) * scale), wanted[chosen])
        rate = RATE * min(step / 20, 1 - step / (steps + 1))
        for value, slope, first, second in zip(values, gradients, means, squares, strict=True):  # AdamW
            first += 0.1 * (slope - first)
            second += 0.01 * (slope * slope - second)
            value -= rate * (first / (np.sqrt(second / (1 - 0.99**step)) + 1e-8) + decay * value)
    weights, biases = layers[0]
    return Network(low, high, [(weights * scale[:, None], biases - (mean * scale) @ weights), *layers[1:]])


def gradient(layers: list[tuple[np.ndarray, np.ndarray]], features: Lists, wanted: np.ndarray) -> list[np.ndarray]:
    """For each layer's weights and biases. A source's loss is the mean -log softmax of its wanted candidates."""
    firsts, sizes, outputs = features.starts[:-1], features.sizes, _forward(layers, features.values)
    scores = outputs.pop()[:, 0]
    odds, target = np.exp(scores - np.maximum.reduceat(scores, firsts).repeat(sizes)), wanted.astype(scores.dtype)
    odds, target = (each / np.add.reduceat(each, firsts).repeat(sizes) for each in (odds, target))
    error = (odds - target)[:, None]
    result: list[np.ndarray] = []
    for (weights, _), given in zip(layers[::-1], outputs[::-1], strict=True):
        result[:0] = given.T @ error, np.ones(len(error), error.dtype) @ error
        if given is not features.values:
            error = error @ weights.T
            error *= given > 0
    return result


def _forward(layers: list[tuple[np.ndarray, np.ndarray]], features: np.ndarray) -> list[np.ndarray]:
    outputs = [features]
    for weights, biases in layers:
        if len(outputs) > 1:
            np.maximum(outputs[-1], 0, out=outputs[-1])
        outputs.append(outputs[-1] @ weights)
        outputs[-1] += biases
    return outputs
