"""The two passes over blocks of nodes that end in each source's candidates. Tables in, a table out.

A node is a 64-bit `key`. Its `outward` list has up to LIST_LENGTH of its edges, the latest first, each with the `key`
of the other end, that end's inward `degree` (0 if it may not be recommended), the edge's `age` and its `strength`.
Its `inward` list has the keys alone. `out_degree` and `in_degree` count all its edges.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from psembed.learning.ranker.lists import Lists, places, renumber, writable
from psembed.learning.ranker.paths import Surroundings, discounts_of, follow, relate

LIST_LENGTH = 300
RELATED = 128  # ends kept for each middle node
BY_THREE_STEPS, BY_TWO_STEPS, BY_VECTORS, BY_POPULARITY, BY_INBOUND = 80, 50, 40, 25, 20
COMPARED = 32  # of a source's neighbours, whose vectors a candidate's is compared with
NO_REASON = 0  # in place of a key, where no path leads to a candidate
FLOOR = 1e-6  # added to a path's weight under the logarithm

_END = np.dtype([("key", "<i8"), ("walk", "<f4"), ("share", "<f4"), ("degree", "<f4")])
RELATED_SCHEMA = "key long, related binary"
CANDIDATES_SCHEMA = "candidates array<long>, paths binary, reasons array<long>, compared array<long>, idle float"
_FOLLOWED_AT_ONCE = 500_000  # candidates


def related_nodes(middles: pa.Table, neighbours: pa.Table) -> pa.Table:
    """`middles` have `key` and `inward`. `neighbours`, all on those lists, have `key`, `outward` and `out_degree`."""
    inward, (outward, end_degrees) = Lists.of(middles["inward"]), _offered(neighbours["outward"])
    keys, (ends, selves) = renumber(outward.values, middles["key"].to_numpy())
    degrees = np.ones(len(keys), np.float32)
    degrees[ends] = end_degrees
    starts, ends, weights = relate(
        selves,
        inward.holding(places(inward.values, neighbours["key"])),
        outward.holding(ends),
        writable(neighbours["out_degree"]),
        discounts_of(degrees, keys),
        RELATED,
    )
    packed = packed_ends(keys[ends], degrees[ends], weights)
    return pa.table({"key": middles["key"], "related": Lists(starts, packed).pack()})


def packed_ends(keys: np.ndarray, degrees: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The values of `related` lists, from what `relate` found."""
    packed = np.empty(len(keys), _END)
    packed["key"], packed["degree"], (packed["walk"], packed["share"]) = keys, degrees, weights.T
    return packed


@dataclass(frozen=True)
class CandidateSearch:
    popular: Lists  # of keys, best first: one list for each measure of popularity
    timed: bool
    reasons: bool

    def __call__(self, sources: pa.Table, middles: pa.Table) -> pa.Table:
        """`sources` have `key`, `outward`, `inward`, the keys that they have `seen`, and those `near` their vectors.

        `middles` are all on the outward lists, with `key`, `related`, `outward`, `in_degree` and `out_degree`.
        The result has the sources' other columns, and then CANDIDATES_SCHEMA. `paths` are logarithms.
        """
        own, history, inward = (
            sources["key"].to_numpy(),
            Lists.of(sources["outward"], "key"),
            Lists.of(sources["inward"]),
        )
        related, (outward, end_degrees) = Lists.unpack(middles["related"], _END), _offered(middles["outward"])
        barred = _joined(Lists.of(sources["seen"]), Lists(np.arange(len(own) + 1), own))
        given = _joined(Lists.of(sources["near"]), inward.where(inward.positions < BY_INBOUND))
        keyed = [barred, given, inward, self.popular, related.holding(related.values["key"]), outward]
        keys, numbers = renumber(*(each.values for each in keyed))
        barred, given, inward, popular, ends, outward = map(Lists.holding, keyed, numbers)
        degrees = np.ones(len(keys), np.float32)
        degrees[ends.values], degrees[outward.values] = related.values["degree"], end_degrees
        around = Surroundings(
            ends,
            np.column_stack([related.values["walk"], related.values["share"]]),
            outward,
            np.column_stack([middles["in_degree"], middles["out_degree"]]).astype(np.float32),
        )
        steps, discounts = history.holding(places(history.values, middles["key"])), discounts_of(degrees, keys)
        recency = 1 / (1 + history.positions * self.timed)
        emphasis = np.column_stack([recency, Lists.of(sources["outward"], "strength").values]).astype(np.float32)
        counts, middle_keys = (BY_THREE_STEPS, BY_TWO_STEPS, BY_POPULARITY), np.append(middles["key"], 0)
        at_once, parts = 1 + _FOLLOWED_AT_ONCE // (sum(counts) + given.sizes.max()), []
        for first in range(0, len(own), at_once):
            lists = (each.part(first, first + at_once) for each in (steps, barred, given, inward))
            starts, found, columns, reasons = follow(
                *lists, emphasis[steps.starts[first] :], popular, around, discounts, counts
            )
            found, why = Lists(starts, keys[found]), pa.nulls(len(starts) - 1, pa.list_(pa.int64()))
            if self.reasons:
                why = found.holding(np.where(reasons < 0, NO_REASON, middle_keys[reasons])).column()
            parts.append((found.column(), found.holding(np.log(columns + FLOOR).astype("<f2")).pack(), why))
        ages = Lists.of(sources["outward"], "age")
        idle = np.where(ages.sizes > 0, np.append(ages.values, np.float32(0))[ages.starts[:-1]], 0)
        added = [
            *map(pa.chunked_array, zip(*parts, strict=True)),
            history.where(history.positions < COMPARED).column(),
            idle,
        ]
        passed = sources.drop_columns(["outward", "inward", "seen", "near"])
        return pa.table(
            [*passed.columns, *added], [*passed.column_names, *CANDIDATES_SCHEMA.replace(",", "").split()[::2]]
        )


def _offered(outward: pa.ChunkedArray) -> tuple[Lists, np.ndarray]:
    """The ends that may be recommended, and their degrees."""
    degrees = Lists.of(outward, "degree").values
    return Lists.of(outward, "key").where(degrees > 0), degrees[degrees > 0]


def _joined(one: Lists, other: Lists) -> Lists:
    """Each list of one, followed by the same list of the other."""
    return Lists(one.starts + other.starts, np.insert(one.values, one.starts[1:][other.owners], other.values))
