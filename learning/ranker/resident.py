"""The ranker's graph in one process, as arrays by row. It has what `spark_jobs.ranker.neighbourhoods` has as tables."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from psembed.learning.ranker import candidates as search
from psembed.learning.ranker.features import COUNTS, HALF_LIVES, NOW_QUANTILE, POPULARITIES
from psembed.learning.ranker.lists import Lists, starts_of
from psembed.learning.ranker.paths import discounts_of, relate

CACHED_MIDDLES = 50_000  # whose related nodes are kept, at about 2.5 kB each


class Links(NamedTuple):
    """One source's edges, the latest first."""

    others: np.ndarray
    ages: np.ndarray
    strengths: np.ndarray


class ResidentGraph:
    """Of `size` nodes. `times` are NaN where there are none."""

    def __init__(
        self, size: int, src: np.ndarray, dst: np.ndarray, weights: np.ndarray, times: np.ndarray, undirected: bool
    ) -> None:
        if undirected:
            pairs, places = np.unique(np.r_[src * size + dst, dst * size + src], return_inverse=True)
            (src, dst), given = np.divmod(pairs, size), (np.tile(weights, 2), np.tile(times, 2))
            weights, times = np.zeros(len(pairs)), np.full(len(pairs), np.nan)
            np.maximum.at(weights, places, given[0])
            np.fmin.at(times, places, given[1])
        middle, now = np.quantile(times, [0.5, NOW_QUANTILE], method="inverted_cdf") if len(times) else (0, 0)
        self.timed, self._usual = bool(now > middle), float(np.log(weights).mean()) if len(weights) else 0
        ages = np.maximum(0, (now - times) / (now - middle)) if self.timed else np.zeros(len(times))
        oldest = np.zeros(size)
        np.maximum.at(oldest, dst, ages)
        decayed = (np.bincount(dst, 0.5 ** (ages / life) * self.timed, size) for life in HALF_LIVES)
        degrees = np.bincount(dst, minlength=size), np.bincount(src, minlength=size)
        self.counts = np.column_stack([*degrees, oldest, *decayed]).astype(np.float32)
        shuffled = np.random.default_rng(0).permutation(len(src))  # breaks ties in age
        out, back = (shuffled[np.lexsort((ages[shuffled], end[shuffled]))] for end in (src, dst))
        self.outward = Lists(starts_of(degrees[1]), dst[out].astype(np.int32))
        self.inward = Lists(starts_of(degrees[0]), src[back].astype(np.int32))
        self._ages, self._strengths = ages[out].astype(np.float32), self._strength(weights[out])

    def links(self, row: int) -> Links:
        own = slice(*self.outward.starts[row : row + 2])
        return Links(self.outward.values[own], self._ages[own], self._strengths[own])

    def new_links(self, weights: dict[int, float]) -> Links:
        """For edges that are made now, of which the last is the latest."""
        values = np.array(list(weights.values()), float)[::-1].clip(1e-300)
        return Links(np.array(list(weights), np.int32)[::-1], np.zeros(len(values), np.float32), self._strength(values))

    def _strength(self, weights: np.ndarray) -> np.ndarray:
        return np.log1p(np.exp(np.minimum(np.log(weights) - self._usual, 20))).astype(np.float32)


class Offer:
    """The graph as `CandidateSearch` reads it, where only some nodes are `offered`. A node's key is its row plus 1."""

    def __init__(self, graph: ResidentGraph, offered: np.ndarray) -> None:
        self.graph, self.offered, self._keys = graph, offered, np.arange(1, len(offered) + 1)
        self.withheld = ~offered
        self._degrees, self._out_degrees = graph.counts[:, 0] * offered, graph.counts[:, 1].copy()
        self._ends = graph.outward.where((graph.outward.positions < search.LIST_LENGTH) & offered[graph.outward.values])
        self._discounts = discounts_of(self._degrees.clip(1), self._keys)
        self._related = lru_cache(CACHED_MIDDLES)(self._relate)
        rows, measures = np.flatnonzero(offered), POPULARITIES if graph.timed else POPULARITIES[:1]
        self.leading = [rows[np.argsort(-graph.counts[rows, COUNTS.index(name)], kind="stable")] for name in measures]
        popular = [rows[: search.LIST_LENGTH] + 1 for rows in self.leading]
        lists = Lists(starts_of(np.array([len(each) for each in popular])), np.concatenate(popular))
        self._search = search.CandidateSearch(lists, graph.timed, reasons=False)

    def candidates(self, row: int, links: Links, inward: np.ndarray, seen: np.ndarray, near: np.ndarray) -> pa.Table:
        """One source's row, as `CandidateSearch` gives it. The other arrays hold rows."""
        graph, middles = self.graph, links.others[: search.LIST_LENGTH]
        lists = {"inward": inward[: search.LIST_LENGTH], "seen": seen, "near": near}
        source = {"key": [row + 1], "outward": self._outward([links]), "out_degree": [float(len(links.others))]}
        source |= {
            name: Lists(np.array([0, len(rows)]), rows.astype(np.int64) + 1).column() for name, rows in lists.items()
        }
        around = {
            "key": self._keys[middles],
            "related": pa.array(map(self._related, middles.tolist()), pa.binary()),
            "outward": self._outward([graph.links(middle) for middle in middles]),
            "in_degree": graph.counts[middles, 0],
            "out_degree": graph.counts[middles, 1],
        }
        return self._search(pa.table(source), pa.table(around))

    def _outward(self, lists: list[Links]) -> pa.Array:
        empty = Links(np.zeros(0, np.int32), *np.zeros((2, 0), np.float32))
        cut = [[values[: search.LIST_LENGTH] for values in links] for links in lists]
        others, ages, strengths = map(np.concatenate, zip(empty, *cut, strict=True))
        fields = {"key": self._keys[others], "degree": self._degrees[others], "age": ages, "strength": strengths}
        starts = starts_of(np.array([len(links[0]) for links in cut], np.int64))
        return Lists(starts, pa.StructArray.from_arrays(fields.values(), list(fields))).column()

    def _relate(self, middle: int) -> bytes:
        inward = self.graph.inward.part(middle, middle + 1)
        inward = inward.where(inward.positions < search.LIST_LENGTH)
        selves = np.array([middle], np.int32)
        _, ends, weights = relate(selves, inward, self._ends, self._out_degrees, self._discounts, search.RELATED)
        return search.packed_ends(self._keys[ends], self._degrees[ends], weights).tobytes()
