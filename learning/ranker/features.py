"""What the network is told about a source and a candidate."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from psembed.learning.features import WIDTH
from psembed.learning.ranker import paths
from psembed.learning.ranker.lists import Lists, places
from psembed.psserver.arrays import unit_rows
from psembed.psserver.kernels.jit import kernel

HALF_LIVES = (1 / 64, 1 / 16, 1 / 4, 1)  # of an edge's part in popularity; the median age of the edges is 1
# A node's `counts`: its edges in and out, the age of the first one in, and those in at each half-life.
COUNTS = ("in_degree", "out_degree", "age", *(f"popularity_{n}" for n in range(len(HALF_LIVES))))
POPULARITIES = ("in_degree", "popularity_0", "popularity_2")  # by which candidates are drawn; two need times
NOW_QUANTILE = 0.999  # of the times, that counts as the present, so that a few wrong dates do not
_OF_VECTORS = ("dot", "nearest", "second_nearest", "third_nearest", "mean_nearness", "latest_nearness")
SOURCES_AT_ONCE = 128  # so that their features stay in the cache
CONTENT = np.dtype(("<f2", WIDTH))  # the code of a node's own features


def names(content: bool) -> list[str]:
    """With `content`, the nodes' codes are compared as their vectors are."""
    of_pair = [*paths.COLUMNS, *_OF_VECTORS, *(f"content_{name}" for name in _OF_VECTORS if content)]
    return [*of_pair, *COUNTS, *(f"{name}_below_best" for name in of_pair), "source_degree", "source_idle"]


class Described(NamedTuple):
    """Some sources of a block, from its row `first` on."""

    first: int
    candidates: Lists  # of rows of the block's nodes
    listed: np.ndarray  # the place of each candidate among all that the block's sources list
    features: np.ndarray  # [candidate, feature]


def describe(sources: pa.Table, nodes: pa.Table) -> Iterator[Described]:
    """`sources` are as `CandidateSearch` gives them, with `vector` and `out_degree`.

    `nodes` have `key`, `vector`, `counts` and `offered`. A candidate that is not among them as offered is dropped.
    A vector's last column is popularity, and is not used: that in `counts` knows of every edge.
    In a run with node features, both tables have `content` too: a CONTENT, or null.
    """
    if not len(nodes):
        return
    candidates, compared = Lists.of(sources["candidates"]), Lists.of(sources["compared"])
    candidates, compared = (each.holding(places(each.values, nodes["key"])) for each in (candidates, compared))
    compared = compared.where(compared.values >= 0)
    columns = Lists.unpack(sources["paths"], np.dtype(("<f2", paths.WIDTH))).values
    queries, vectors = (_matrix(table["vector"]) for table in (sources, nodes))
    queries[:, -1] = 0
    vectors[:, -1] = 0
    spaces = [(unit_rows(queries), vectors)]
    if "content" in nodes.column_names:
        spaces.append((_content(sources), _content(nodes)))
    counts, offered = np.log(_matrix(nodes["counts"]) + np.float32(0.1)), np.append(nodes["offered"], False)
    of_source = np.log(np.column_stack([sources["out_degree"], sources["idle"]]) + np.array([0.1, HALF_LIVES[0]]))
    for first in range(0, len(sources), SOURCES_AT_ONCE):
        stop = first + SOURCES_AT_ONCE
        part = candidates.part(first, stop)
        kept = offered[part.values]
        part, listed = part.where(kept), candidates.starts[first] + np.flatnonzero(kept)
        nearness = (_nearness(own[first:stop], part, compared.part(first, stop), theirs) for own, theirs in spaces)
        of_pair = np.hstack([columns[listed], *nearness], dtype=np.float32)
        yield Described(first, part, listed, _assemble(part, of_pair, counts, of_source[first:stop]))


def _matrix(column: pa.ChunkedArray) -> np.ndarray:
    return Lists.of(column).values.reshape(len(column), -1)


def _content(table: pa.Table) -> np.ndarray:
    present, matrix = Lists.unpack(table["content"], CONTENT), np.zeros((len(table), WIDTH), np.float32)
    matrix[present.owners] = present.values
    return unit_rows(matrix)


@kernel
def _nearness(queries: np.ndarray, candidates: Lists, compared: Lists, vectors: np.ndarray) -> np.ndarray:
    """_OF_VECTORS: a candidate's dot product with the source, and with the source's neighbours."""
    result = np.zeros((len(candidates.values), 6), np.float32)
    for u in range(len(queries)):
        first, stop = candidates.starts[u], candidates.starts[u + 1]
        others = compared.values[compared.starts[u] : compared.starts[u + 1]]
        if first == stop:
            continue
        left, right = (
            np.empty((stop - first, vectors.shape[1]), np.float32),
            np.empty((len(others) + 1, vectors.shape[1]), np.float32),
        )
        _take(vectors, candidates.values[first:stop], left)
        _take(vectors, others, right)
        _take(queries, np.full(1, u, np.int32), right[len(others) :])
        products = left @ right.T
        for n in range(stop - first):
            a = b = c = total = np.float32(0)
            for value in products[n, :-1]:
                total += value
                a, b, c = max(a, value), max(b, min(a, value)), max(c, min(b, value))
            row = result[first + n]
            row[0], row[1], row[2], row[3] = products[n, -1], a, b, c
            row[4], row[5] = total / max(1, len(others)), products[n, 0]
    return result


@kernel
def _take(rows: np.ndarray, chosen: np.ndarray, into: np.ndarray) -> None:
    for n in range(len(chosen)):
        source, target = rows[chosen[n]], into[n]
        for k in range(len(source)):
            target[k] = source[k]


@kernel
def _assemble(candidates: Lists, of_pair: np.ndarray, counts: np.ndarray, of_source: np.ndarray) -> np.ndarray:
    """Rows of `names`."""
    p, c = of_pair.shape[1], counts.shape[1]
    result = np.empty((len(of_pair), 2 * p + c + of_source.shape[1]), np.float32)
    best = np.empty(p, np.float32)
    for u in range(len(of_source)):
        for k in range(p):
            best[k] = -np.inf
        for n in range(candidates.starts[u], candidates.starts[u + 1]):
            for k in range(p):
                best[k] = max(best[k], of_pair[n, k])
        for n in range(candidates.starts[u], candidates.starts[u + 1]):
            for k in range(p):
                result[n, k], result[n, p + c + k] = of_pair[n, k], max(of_pair[n, k] - best[k], -5)
            for k in range(c):
                result[n, p + k] = counts[candidates.values[n], k]
            for k in range(of_source.shape[1]):
                result[n, 2 * p + c + k] = of_source[u, k]
    return result
