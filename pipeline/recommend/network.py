"""The ranker's small network: its scores, and its fit by a softmax over each source's candidates."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from psembed.pipeline.ranges import Lists
from psembed.pipeline.recommend import Features
from psembed.psserver.kernels import inline, kernel
from psembed.psserver.kernels.simd import LINE, TILE, add_product, add_row, product

HIDDEN = 64, 32
SOURCES_A_STEP = 64
STEP_PARTS = 2  # that threads may share. It is fixed, so that a fit has the same bits on any number of them
RATE = 0.01
EPOCHS, MOST_EPOCHS, WANTED_STEPS = 8, 16, 1500  # few sources get more epochs
DECAY, DECAYED_SOURCES = 0.1, 2000  # and more weight decay: DECAYED_SOURCES over their number, up to 1
MOST_MEMBERS, MEMBER_SOURCES = 3, 15_000  # and the mean of several fits: MEMBER_SOURCES over their number

Layers = list[tuple[np.ndarray, np.ndarray]]


_FIXED = {
    "walk*any below best": 0.4,
    "after*inverse_log below best": 0.5,
    "after*fast below best": 0.15,
    "walk*negative below best": -0.3,
    "vector~any": 3,
    "vector~fast": 1,
    "vector~target": 2,
    "vector~negative": -3,
    "content~any": 2,
    "content~negative": -2,
    "own slow": 1,
    "own inbound": 0.3,
    "count popularity_1": 0.3,
    "count sources": 0.3,
}


class Packed(NamedTuple):
    """Each layer's biases and then its weights, padded with zeros to whole tiles of inputs and lines of outputs."""

    values: np.ndarray
    widths: np.ndarray

    @classmethod
    def of(cls, layers: Layers) -> "Packed":
        widths = [math.ceil(len(layers[0][0]) / TILE) * TILE]
        widths += [math.ceil(len(biases) / LINE) * LINE for _, biases in layers]
        size = sum((1 + inputs) * outputs for inputs, outputs in pairwise(widths))
        packed = cls(np.zeros(size, np.float32), np.array(widths))
        for (weights, biases), given in zip(packed.layers(layers), layers, strict=True):
            weights[:], biases[:] = given
        return packed

    def layers(self, like: Layers) -> Layers:
        """Views without the padding."""
        layers = []
        rest = self.values
        for (weights, biases), (inputs, outputs) in zip(like, pairwise(self.widths), strict=True):
            own, rest = np.split(rest, [(1 + inputs) * outputs])
            block = own.reshape(-1, outputs)[:, : len(biases)]
            layers.append((block[1 : 1 + len(weights)], block[0]))
        return layers


@dataclass(frozen=True)
class RankerNetwork:
    """Features are held to the range that was seen in training. Layers are (weights, biases), with ReLU between."""

    low: np.ndarray
    high: np.ndarray
    layers: Layers

    @classmethod
    def linear(cls, names: Sequence[str], weights: Mapping[str, float]) -> "RankerNetwork":
        """Weights of features that are not among the `names` are left out."""
        column = np.array([[weights.get(name, 0)] for name in names], np.float32)
        bound = np.full(len(names), 100, np.float32)
        return cls(-bound, bound, [(column, np.zeros(1, np.float32))])

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """A row's score is the same to the bit in any batch, which a BLAS does not promise."""
        return _score(features, self.low, self.high, self._packed)

    @cached_property
    def _packed(self) -> Packed:
        return Packed.of(self.layers)


def fixed_order(features: Features) -> RankerNetwork:
    """For a log that is too small to fit on."""
    return RankerNetwork.linear(features.names, _FIXED)


@inline
def _room(widths: np.ndarray, rows: int) -> np.ndarray:
    """[layer, row, unit], where layer 0 has the features."""
    stride = 0
    for width in widths:
        stride = max(stride, width)
    return np.zeros((len(widths), rows, stride), np.float32)


@inline
def _forward(values: np.ndarray, first: int, network: Packed) -> None:
    """Fill in every layer of a `_room`, for a tile of its rows."""
    packed, widths = network
    _, rows, stride = values.shape
    at = 0
    for layer in range(1, len(widths)):
        inputs = widths[layer - 1]
        outputs = widths[layer]
        for row in range(first, first + TILE):
            for k in range(np.uint64(outputs)):
                values[layer, row, k] = packed[np.uint64(at) + k]
        here = (layer * rows + first) * stride
        before = here - rows * stride
        add_product(values, here, stride, values, before, stride, 1, packed, at + outputs, outputs, inputs, outputs)
        at += (1 + inputs) * outputs
        for row in range(first, first + TILE * (layer < len(widths) - 1)):
            for k in range(np.uint64(outputs)):
                values[layer, row, k] = max(values[layer, row, k], np.float32(0))


@kernel
def _score(features: np.ndarray, low: np.ndarray, high: np.ndarray, network: Packed) -> np.ndarray:
    scores = np.empty(len(features), np.float32)
    values = _room(network.widths, TILE)
    for first in range(0, len(features), TILE):
        rows = min(TILE, len(features) - first)
        for row in range(rows):
            for k in range(len(low)):
                values[0, row, k] = min(max(features[first + row, k], low[k]), high[k])
        _forward(values, 0, network)
        for row in range(rows):
            scores[first + row] = values[-1, row, 0]
    return scores


class Examples(NamedTuple):
    """Some of each source's candidates. Each source has a wanted one."""

    features: Lists
    wanted: np.ndarray
    offsets: np.ndarray  # the logarithm of how many candidates a sampled one stands for

    @classmethod
    def joined(cls, parts: Sequence["Examples"]) -> "Examples":
        features, wanted, offsets = zip(*parts, strict=True)
        return cls(Lists.joined(features), np.concatenate(wanted), np.concatenate(offsets))

    @property
    def size(self) -> int:
        return len(self.features.starts) - 1


def fit(examples: Examples, seed: int = 0, threads: int = 1) -> RankerNetwork:
    """It scales the examples' features in place."""
    rows = examples.features.values
    sample = rows[:: max(1, len(rows) // 100_000)]
    low, high = sample.min(axis=0), sample.max(axis=0)
    mean = sample.mean(axis=0, dtype=np.float64).astype(np.float32)
    scale = np.where(high > low, 1 / np.maximum(sample.std(axis=0), (high - low) / 20 + 1e-9), 0).astype(np.float32)
    rows -= mean
    rows *= scale
    count = min(MOST_MEMBERS, max(1, MEMBER_SOURCES // examples.size))
    (weights, biases), *others = mean_of([_descend(examples, seed + number, threads) for number in range(count)])
    return RankerNetwork(low, high, [(weights * scale[:, None], biases - (mean * scale) @ weights), *others])


def mean_of(members: list[Layers]) -> Layers:
    """One wider network that gives the mean of the members' scores."""
    from scipy.linalg import block_diag

    first, *middle, last = ([*zip(*layer, strict=True)] for layer in zip(*members, strict=True))
    return [
        (np.hstack(first[0]), np.hstack(first[1])),
        *((block_diag(*weights), np.hstack(biases)) for weights, biases in middle),
        (np.vstack(last[0]) / len(members), np.mean(last[1], axis=0)),
    ]


def _descend(examples: Examples, seed: int, threads: int) -> Layers:
    """By AdamW."""
    random = np.random.default_rng(seed)
    sources = examples.size
    layers = [
        (random.normal(0, ins**-0.5, (ins, outs)), np.zeros(outs))
        for ins, outs in pairwise([examples.features.values.shape[1], *HIDDEN, 1])
    ]
    network = Packed.of(layers)
    values = network.values
    means = np.zeros_like(values)
    squares = np.zeros_like(values)
    epoch = sources / SOURCES_A_STEP
    decay = min(1, max(DECAY, DECAYED_SOURCES / sources))
    steps = math.ceil(np.clip(WANTED_STEPS, EPOCHS * epoch, MOST_EPOCHS * epoch))
    order = np.concatenate([random.permutation(sources) for _ in range(steps * SOURCES_A_STEP // sources + 1)])
    with ThreadPoolExecutor(threads) as pool:
        for step, parts in enumerate(order[: steps * SOURCES_A_STEP].reshape(steps, STEP_PARTS, -1), 1):
            slopes = sum(pool.map(partial(gradient, network, examples), parts))
            rate = RATE * min(step / 20, 1 - step / (steps + 1))
            means += 0.1 * (slopes - means)
            squares += 0.01 * (slopes * slopes - squares)
            values -= rate * (means / (np.sqrt(squares / (1 - 0.99**step)) + 1e-8) + decay * values)
    return network.layers(layers)


@kernel
def gradient(network: Packed, examples: Examples, sources: np.ndarray) -> np.ndarray:
    """Of some sources' losses, by the packed values. A loss is the mean -log softmax of the wanted candidates.

    A source goes forward and back alone, so that its values stay in the cache.
    """
    starts, features = examples.features
    rows = 0
    for source in sources:
        rows = max(rows, starts[source + 1] - starts[source] + TILE)
    values = _room(network.widths, rows)
    errors = _room(network.widths, rows)
    turned = _turned(network, values.shape[2])
    slopes = np.zeros(len(network.values), np.float32)
    for source in sources:
        first = starts[source]
        count = starts[source + 1] - first
        for row in range(count):
            for k in range(features.shape[1]):
                values[0, row, k] = features[first + row, k]
        for row in range(0, count, TILE):
            _forward(values, row, network)
        peak = np.float32(-np.inf)
        total = wanted = np.float32(0)
        for row in range(count):
            values[-1, row, 0] += examples.offsets[first + row]
            peak = max(peak, values[-1, row, 0])
        for row in range(count):
            errors[-1, row, 0] = np.exp(values[-1, row, 0] - peak)
            total += errors[-1, row, 0]
            wanted += np.float32(examples.wanted[first + row])
        for row in range(count):
            errors[-1, row, 0] = errors[-1, row, 0] / total - np.float32(examples.wanted[first + row]) / wanted
        _backward(values, errors, count, turned, network.widths, slopes)
    return slopes


@inline
def _turned(network: Packed, stride: int) -> np.ndarray:
    """The weights as [layer, output, input]."""
    packed, widths = network
    turned = _room(widths, stride)
    at = 0
    for layer in range(1, len(widths)):
        for row in range(widths[layer - 1]):
            at += widths[layer]
            for k in range(widths[layer]):
                turned[layer, k, row] = packed[at + k]
        at += widths[layer]
    return turned


@inline
def _backward(
    values: np.ndarray, errors: np.ndarray, count: int, turned: np.ndarray, widths: np.ndarray, slopes: np.ndarray
) -> None:
    """Add to the slopes, given the last layer's errors in `count` rows."""
    _, rows, stride = values.shape
    at = len(slopes)
    for layer in range(len(widths) - 1, 0, -1):
        inputs = widths[layer - 1]
        outputs = widths[layer]
        at -= (1 + inputs) * outputs
        here = layer * rows * stride
        before = here - rows * stride
        for row in range(count):
            add_row(slopes, at, np.float32(1), errors, here + row * stride, outputs)
        for k in range(0, inputs, TILE):
            own = at + (1 + k) * outputs
            add_product(slopes, own, outputs, values, before + k, 1, stride, errors, here, stride, count, outputs)
        if layer == 1:
            break
        own = layer * stride * stride
        for row in range(0, count * stride, TILE * stride):
            product(errors, before + row, stride, errors, here + row, stride, 1, turned, own, stride, outputs, inputs)
        for row in range(count):
            for k in range(np.uint64(inputs)):
                errors[layer - 1, row, k] *= np.float32(values[layer - 1, row, k] > 0)
