"""The one function that ranks: a batch of sources through search, paths, features and a small network.

`load` calls it with one source, the command with a range at a time, and fitting and the baselines with a sample.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from psembed.pipeline.ranges import Fetched, Lists
from psembed.pipeline.recommend import Features, Log, Recipe
from psembed.pipeline.recommend import candidates as kernels
from psembed.pipeline.recommend.candidates import Candidates, Selectors
from psembed.pipeline.recommend.histories import ANY, FAST, INVERSE, INVERSE_LOG, SLOW, Histories, Tastes, tastes_of
from psembed.pipeline.recommend.search import (
    EVERY_NODE,
    NOTHING,
    Index,
    Picks,
    Vectors,
    highest,
    key_of,
    no_keys,
    sorted_lists,
)
from psembed.pipeline.recommend.targets import SOURCES, ProfileLayout, TargetSide, counts_of
from psembed.psserver.kernels import kernel
from psembed.psserver.kernels.simd import LINE, TILE, add_product

SOURCES_AT_ONCE = 128  # so that their features stay in the cache

HIDDEN = 64, 32
SOURCES_A_STEP = 64
RATE = 0.01
EPOCHS, MOST_EPOCHS, WANTED_STEPS = 8, 16, 1500  # few sources get more epochs
DECAY, DECAYED_SOURCES = 0.1, 2000  # and more weight decay: DECAYED_SOURCES over their number, up to 1
MOST_MEMBERS, MEMBER_SOURCES = 3, 15_000  # and the mean of several fits: MEMBER_SOURCES over their number

Layers = list[tuple[np.ndarray, np.ndarray]]


class Offer(NamedTuple):
    """What may be recommended."""

    allowed: np.ndarray  # a bitmap
    popular: np.ndarray  # the first of those by popularity: lately, if there is a clock
    new: np.ndarray  # and by novelty, if nodes have features
    narrow: bool = False  # a user has chosen them, so that few paths may lead to one
    indexes: Sequence[Index] = ()  # of its own, by space, if it has few targets


class Described(NamedTuple):
    tastes: Tastes
    related: Fetched  # of the tastes' targets
    candidates: Candidates
    features: np.ndarray


@dataclass(frozen=True)
class Describer:
    """Finds the candidates of sources, and their features."""

    recipe: Recipe
    log: Log
    layout: ProfileLayout
    side: TargetSide
    offer: Offer

    @cached_property
    def features(self) -> Features:
        return Features(self.log)

    def __call__(
        self, histories: Histories, barred: Lists, top: int, offer: Offer | None = None, further: Sequence[Offer] = ()
    ) -> Described:
        """Each source gets at least `top` candidates, if so many are on offer and not `barred`.

        `offer` is a part of its own, for this call. The `further` ones are parts of that, and each gives as many again.
        """
        offer = offer or self.offer
        recipe = self.recipe
        columns = self.features.columns
        bounds = self._bounds
        tastes = tastes_of(histories, recipe.followed)
        related = self.side.related.fetch(tastes.targets)
        known = self.side.profiles.fetch(np.concatenate([tastes.targets, histories.sources]))
        tastes.weigh_degrees(counts_of(known.values)[known.firsts[: len(tastes.targets)], SOURCES])
        spaces = range(len(self.layout.dims))
        queries = [kernels.queries_of(tastes, known, bounds, n, columns.means, recipe.compared) for n in spaces]
        mixes, emphases, counts = self._selectors
        selectors = Selectors(mixes, emphases, np.maximum(counts, top * (counts > 0)))

        def find(offer: Offer, *others: Lists) -> Candidates:
            searched = self._search(tastes, related, queries, barred, offer, max(recipe.by_search, top))
            given = reduce(Lists.plus, others, searched)
            allowed, popular = offer[:2]
            return kernels.find(
                tastes, related, barred, allowed, given, popular, recipe.by_popularity, top, selectors, columns.paths
            )

        found = find(offer, *(find(part).lists for part in further))
        theirs = self.side.profiles.fetch(found.targets)
        features = np.zeros((len(found.targets), len(self.features.names)), np.float32)
        column = len(columns.paths)
        for space in spaces:
            kernels.compare(found, theirs, bounds, space, queries[space], len(columns.means), features, column)
            column += len(columns.means) + 2
        kernels.describe(found, tastes, theirs, columns, len(self.features.of_pair), features)
        return Described(tastes, related, found, features)

    def narrowed(self, allowed: np.ndarray, popular: np.ndarray, narrow: bool) -> Offer:
        """A part of its offer, all of which is in `popular`."""
        spaces = range(len(self.layout.dims) if len(popular) <= self.recipe.newest else 0)
        indexes = [self._index(popular, space) for space in spaces]
        return Offer(allowed, popular, popular[:0], narrow or self.offer.narrow, indexes)

    def index(self, space: int) -> Index:
        """Of its whole offer. It is built when it is first needed."""
        return self._by_content if space else self._by_vector

    def counts(self, targets: np.ndarray) -> np.ndarray:
        fetched = self.side.profiles.fetch(targets)
        return counts_of(fetched.values)[fetched.firsts]

    def reasons(self, described: Described, picks: Picks) -> np.ndarray:
        """For each pick, the source's own target that counted most for it, or -1."""
        emphasis = SLOW if self.log.two_sided else INVERSE
        mix = np.array([1, 0, 1, 0.5] if self.log.two_sided else [1e-9, 0, 1, 0], np.float32)
        return kernels.strongest(described.tastes, described.related, picks.lists, mix, emphasis)

    @cached_property
    def _bounds(self) -> np.ndarray:
        return self.layout.bounds

    @cached_property
    def _selectors(self) -> Selectors:
        if self.log.two_sided:
            mixes = [[1, 0, 0, 0], [1, 0, 1, 0.5]]
            emphases = [ANY, FAST]
        else:
            mixes = [[1, 0, 0, 0], [1e-3, 0, 1, 0]]
            emphases = [ANY, INVERSE_LOG]
        total = self.recipe.by_paths
        counts = [total, 0] if self.log.two_sided and not self.log.ordered else [total // 2, total // 2]
        return Selectors(np.array(mixes, np.float32), np.array(emphases), np.array(counts))

    @cached_property
    def _by_vector(self) -> Index:
        return self._index(self.offer.popular[: self.recipe.searched], 0)

    @cached_property
    def _by_content(self) -> Index:
        return self._index(self.offer.new, 1)

    def _index(self, targets: np.ndarray, space: int) -> Index:
        return Index(Vectors.of(targets, self.layout.vectors(self.side.profiles.fetch(targets).matrix(), space)))

    def _search(
        self, tastes: Tastes, related: Fetched, queries: list[np.ndarray], barred: Lists, offer: Offer, count: int
    ) -> Lists:
        """By the mean of a source's targets, in which the latest count for more."""
        sources = len(tastes.facts)
        paths = np.bincount(Lists(tastes.starts, tastes.targets).owners, related.stops - related.firsts, sources)
        searches = [np.flatnonzero((paths < self.recipe.few_paths) | offer.narrow), np.arange(sources)]
        means = [number for number, name in enumerate(self.features.means) if name in ("any", "fast", "self")]
        heaps = [no_keys(sources, 0)]
        for space, (own, searching) in enumerate(zip(queries, searches, strict=False)):
            if len(searching):
                index = offer.indexes[space] if offer.indexes else self.index(space)
                found = no_keys(len(searching), count)
                allowed = EVERY_NODE if offer is self.offer else offer.allowed
                index.add_best(
                    found, own[searching][:, means].sum(axis=1), sorted_lists(barred.take(searching)), allowed
                )
                heaps.append(no_keys(sources, count))
                heaps[-1][searching] = found
        return Picks.of(np.hstack(heaps)).lists


def best(found: Lists, scores: np.ndarray, top: int) -> Picks:
    """A score becomes the logarithm of the candidate's share in a softmax over its source's candidates.

    A candidate that scores -inf is left out.
    """
    keys, totals = _best_keys(found, scores, top)
    picks = Picks.of(keys)
    return picks._replace(scores=picks.scores - totals.repeat(picks.lists.sizes))


@kernel
def _best_keys(found: Lists, scores: np.ndarray, top: int) -> tuple[np.ndarray, np.ndarray]:
    best = np.full((len(found.starts) - 1, top), NOTHING)
    totals = np.zeros(len(best), np.float32)
    keys = np.empty(len(scores) + 1, np.int64)
    for u in range(len(best)):
        count = 0
        peak = -np.inf
        total = 0.0
        for n in range(found.starts[u], found.starts[u + 1]):
            keys[count] = key_of(scores[n], found.values[n])
            count += scores[n] > -np.inf
            peak = max(peak, scores[n])
        for n in range(found.starts[u], found.starts[u + 1]):
            total += np.exp(np.float32(scores[n] - peak))
        totals[u] = peak + np.log(total)
        for rank, key in enumerate(highest(keys[:count], top)):
            best[u, rank] = key
    return best, totals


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
        return _score(features, self.low, self.high, *self._packed)

    @cached_property
    def _packed(self) -> tuple[np.ndarray, np.ndarray]:
        """Each layer's biases and then its weights, with rows of whole lines; and the widths."""
        widths = [len(self.low), *(-(-len(biases) // LINE) * LINE for _, biases in self.layers)]
        blocks = []
        for (weights, biases), (inputs, outputs) in zip(self.layers, pairwise(widths), strict=True):
            block = np.zeros((1 + inputs, outputs), np.float32)
            block[: 1 + len(weights), : len(biases)] = np.vstack([biases, weights])
            blocks.append(block.ravel())
        return np.concatenate(blocks), np.array(widths)


def fixed_order(features: Features) -> RankerNetwork:
    """For a log that is too small to fit on."""
    return RankerNetwork.linear(features.names, _FIXED)


@kernel
def _score(
    features: np.ndarray, low: np.ndarray, high: np.ndarray, packed: np.ndarray, widths: np.ndarray
) -> np.ndarray:
    scores = np.empty(len(features), np.float32)
    stride = 0
    for width in widths:
        stride = max(stride, width)
    values = np.zeros((len(widths), TILE, stride), np.float32)
    for first in range(0, len(features), TILE):
        rows = min(TILE, len(features) - first)
        for row in range(rows):
            for k in range(len(low)):
                values[0, row, k] = min(max(features[first + row, k], low[k]), high[k])
        at = 0
        for layer in range(1, len(widths)):
            inputs = widths[layer - 1]
            outputs = widths[layer]
            for row in range(TILE):
                for k in range(np.uint64(outputs)):
                    values[layer, row, k] = packed[np.uint64(at) + k]
            here = layer * TILE * stride
            before = (layer - 1) * TILE * stride
            add_product(values, here, stride, values, before, stride, 1, packed, at + outputs, outputs, inputs, outputs)
            at += (1 + inputs) * outputs
            for row in range(TILE if layer < len(widths) - 1 else 0):
                for k in range(np.uint64(outputs)):
                    values[layer, row, k] = max(values[layer, row, k], np.float32(0))
        for row in range(rows):
            scores[first + row] = values[len(widths) - 1, row, 0]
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


def fit(examples: Examples, seed: int = 0) -> RankerNetwork:
    """It scales the examples' features in place."""
    rows = examples.features.values
    sample = rows[:: max(1, len(rows) // 100_000)]
    low, high = sample.min(axis=0), sample.max(axis=0)
    mean = sample.mean(axis=0, dtype=np.float64).astype(np.float32)
    scale = np.where(high > low, 1 / np.maximum(sample.std(axis=0), (high - low) / 20 + 1e-9), 0).astype(np.float32)
    rows -= mean
    rows *= scale
    count = min(MOST_MEMBERS, max(1, MEMBER_SOURCES // examples.size))
    (weights, biases), *others = mean_of([_descend(examples, seed + number) for number in range(count)])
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


def _descend(examples: Examples, seed: int) -> Layers:
    """By AdamW."""
    random = np.random.default_rng(seed)
    features = examples.features
    sources = examples.size
    layers = [
        (random.normal(0, ins**-0.5, (ins, outs)).astype(np.float32), np.zeros(outs, np.float32))
        for ins, outs in pairwise([features.values.shape[1], *HIDDEN, 1])
    ]
    values = [array for layer in layers for array in layer]
    means = [np.zeros_like(array) for array in values]
    squares = [np.zeros_like(array) for array in values]
    epoch = sources / SOURCES_A_STEP
    decay = min(1, max(DECAY, DECAYED_SOURCES / sources))
    steps = math.ceil(np.clip(WANTED_STEPS, EPOCHS * epoch, MOST_EPOCHS * epoch))
    order = np.concatenate([random.permutation(sources) for _ in range(steps * SOURCES_A_STEP // sources + 1)])
    numbers = features.holding(np.arange(len(features.values)))
    for step, batch in enumerate(order[: steps * SOURCES_A_STEP].reshape(steps, -1), 1):
        starts, rows = numbers.take(batch)
        chosen = Examples(
            Lists(starts, features.values.take(rows, axis=0)), examples.wanted[rows], examples.offsets[rows]
        )
        rate = RATE * min(step / 20, 1 - step / (steps + 1))
        for value, slope, first, second in zip(values, gradient(layers, chosen), means, squares, strict=True):
            first += 0.1 * (slope - first)
            second += 0.01 * (slope * slope - second)
            value -= rate * (first / (np.sqrt(second / (1 - 0.99**step)) + 1e-8) + decay * value)
    return layers


def gradient(layers: Layers, examples: Examples) -> list[np.ndarray]:
    """For each layer's weights and biases. A source's loss is the mean -log softmax of its wanted candidates."""
    features = examples.features
    firsts = features.starts[:-1]
    sizes = features.sizes
    outputs = [features.values]
    for weights, biases in layers:
        if len(outputs) > 1:
            np.maximum(outputs[-1], 0, out=outputs[-1])
        outputs.append(outputs[-1] @ weights)
        outputs[-1] += biases
    scores = outputs.pop()[:, 0] + examples.offsets
    odds = np.exp(scores - np.maximum.reduceat(scores, firsts).repeat(sizes))
    wanted = examples.wanted.astype(scores.dtype)
    odds, wanted = (each / np.add.reduceat(each, firsts).repeat(sizes) for each in (odds, wanted))
    error = (odds - wanted)[:, None]
    result: list[np.ndarray] = []
    for (weights, _), given in zip(layers[::-1], outputs[::-1], strict=True):
        result[:0] = given.T @ error, np.ones(len(error), error.dtype) @ error
        if given is not features.values:
            error = error @ weights.T
            error *= given > 0
    return result
