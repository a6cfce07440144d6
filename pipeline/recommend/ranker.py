"""The one function that ranks: a batch of sources through search, paths, features and a small network.

`load` calls it with one source, the command with a range at a time, and fitting and the baselines with a sample.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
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

SOURCES_AT_ONCE = 128  # so that their features stay in the cache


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
