"""The last pass over a block of sources: order their candidates, or gather examples to fit the network on."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from psembed.learning.ranker import features, network
from psembed.learning.ranker.features import describe
from psembed.learning.ranker.lists import Lists, places
from psembed.learning.ranker.network import Network

FEWEST_SOURCES = 60  # with a held-out edge among their candidates, that a network is fitted on
EXAMPLES_SCHEMA = "key long, wanted binary, features binary"
# The weights of the fixed order.
_FIXED = {"dot": 4, "three_walk_below_best": 0.5, "two_log_below_best": 0.5, "popularity_1": 0.5, "in_degree": 0.2}


def fixed_order(content: bool = False) -> Network:
    weights = np.array([[_FIXED.get(name, 0)] for name in features.names(content)], np.float32)
    bound = np.full(len(weights), 100, np.float32)
    return Network(-bound, bound, [(weights, np.zeros(1, np.float32))])


@dataclass(frozen=True)
class Ordering:
    network: Network
    top: int

    def __call__(self, sources: pa.Table, nodes: pa.Table) -> pa.Table:
        """The tables are as `describe` takes them, and both have `id` and `type` too.

        A score is the logarithm of the candidate's share in a softmax over the source's candidates.
        """
        keys, empty = nodes["key"].to_numpy(), np.zeros(0, np.int64)
        parts = [(empty, empty, empty, empty, np.zeros(0, np.float32))]
        for first, candidates, listed, rows in describe(sources, nodes):
            scores, owners = self.network(rows), candidates.owners
            order = candidates.holding(np.lexsort((keys[candidates.values], -scores, owners)))
            best = order.where(order.positions < self.top)
            scores -= scores[order.values[order.starts[owners]]]
            shares = scores[best.values] - np.log(np.bincount(owners, np.exp(scores))[best.owners], dtype=np.float32)
            parts.append(
                (first + best.owners, best.positions, candidates.values[best.values], listed[best.values], shares)
            )
        source, place, target, listed, score = map(np.concatenate, zip(*parts, strict=True))
        reasons = Lists.of(sources["reasons"]).values
        reason = places(reasons[listed], keys) if len(reasons) else np.full(len(source), -1)

        def named(role: str, table: pa.Table, rows: np.ndarray) -> dict[str, pa.ChunkedArray]:
            chosen = pa.array(rows, mask=rows < 0)
            return {role: table["id"].take(chosen), f"{role}_type": table["type"].take(chosen)}

        ranks = {"rank": (place + 1).astype(np.int32)}
        return pa.table(
            named("src", sources, source)
            | ranks
            | named("dst", nodes, target)
            | {"score": score}
            | named("reason", nodes, reason)
        )


def examples(sources: pa.Table, nodes: pa.Table) -> pa.Table:
    """EXAMPLES_SCHEMA, for each source that has one of the keys that it will `want` among its candidates."""
    keys, want, nothing = nodes["key"].to_numpy(), Lists.of(sources["want"]), pa.array([], pa.binary())
    parts = [pa.table({"key": sources["key"][:0], "wanted": nothing, "features": nothing})]
    for first, candidates, _, rows in describe(sources, nodes):
        stop = first + len(candidates.sizes)
        theirs = want.part(first, stop)
        found = places(theirs.values, keys)
        pairs = (theirs.owners * len(keys) + found)[found >= 0]
        wanted = np.isin(candidates.owners * len(keys) + candidates.values, pairs)
        packed = [candidates.holding(each).pack() for each in (wanted, rows.astype("<f2"))]
        table = pa.table([sources["key"][first:stop], *packed], parts[0].column_names)
        parts.append(table.filter(candidates.where(wanted).sizes > 0))
    return pa.concat_tables(parts)


def fit_examples(batches: Iterable[pa.RecordBatch], seed: int, content: bool = False) -> tuple[Network, int]:
    """The network, and the sources that it was fitted on. That is none, for the fixed order, if they are too few."""
    held = list(batches)
    if sum(map(len, held)) < FEWEST_SOURCES:
        return fixed_order(content), 0
    table = pa.Table.from_batches(held).sort_by("key")
    held.clear()
    rows = Lists.unpack(table["features"], np.dtype(("<f2", len(features.names(content)))))
    wanted = Lists.unpack(table["wanted"], np.dtype(bool))
    return network.fit(rows, wanted.values, seed), len(table)
