"""Merging repeated edges, and counting what each node has.

A node has a `name`, which is its id with any type, and a `key`, which is the name's 64-bit hash. An *end* is an edge
row as one of its two nodes sees it, and a *link* is all that one node's ends with one `other` node merge into. A link
has the weights `outward` and `inward`, each 0 if there is no such edge. An undirected graph leaves `inward` out.
"""

import sys
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from psembed.learning.graph.fingerprints import entry_hashes

HUBS = 3
# How each of a node's figures is combined over its links, and its value for a node with none.
_FIGURES: dict[str, tuple[np.ufunc, float]] = {
    "key": (np.maximum, -(2**63)),  # the same in all of them
    "fingerprint": (np.bitwise_xor, 0),
    "leaving": (np.add, 0),
    "neighbours": (np.add, 0),
    "visits": (np.add, 0.0),
}


@dataclass
class Totals:
    """Of any number of whole nodes."""

    entries: int = 0  # of the lists on the tier
    arcs: int = 0  # an undirected edge is two
    sinks: int = 0
    loops: int = 0  # ends, so two for each row
    zeros: int = 0
    collisions: int = 0  # names whose key another name has
    lightest: float = np.inf
    heaviest: float = 0
    degrees: np.ndarray = field(default_factory=lambda: np.zeros(33, np.int64))  # nodes, by their neighbours' bits
    hubs: list[tuple[int, bytes | int]] = field(default_factory=list)  # (-neighbours, name), in rising order

    def __add__(self, other: "Totals") -> "Totals":
        sums = {name: value + getattr(other, name) for name, value in vars(self).items()}
        lightest, heaviest = min(self.lightest, other.lightest), max(self.heaviest, other.heaviest)
        return replace(Totals(**sums), lightest=lightest, heaviest=heaviest, hubs=sorted(sums["hubs"])[:HUBS])


def both_ends(rows: pa.Table) -> pa.Table:
    """From `src`, `dst`, `src_name`, `dst_name` and `weight`. At the destination the weight has its sign turned."""
    names = ["key", "other", "name", "weight"]
    sources = pa.table([rows["src"], rows["dst"], rows["src_name"], rows["weight"]], names)
    targets = pa.table([rows["dst"], rows["src"], rows["dst_name"], pc.negate(rows["weight"])], names)
    return pa.concat_tables([sources, targets])


class Merger:
    """For one bucket of nodes. Its ends may come in several groups, if all those of a link are in the same one."""

    def __init__(self, directed: bool, repeats: str, power: float) -> None:
        self._directed, self._repeats, self._power = directed, repeats, power
        self._names: list[pa.Array] = []
        self._figures: list[dict[str, np.ndarray]] = []
        self._totals = Totals()

    def links(self, ends: pa.Table) -> pa.Table:
        names = pc.dictionary_encode(ends["name"].combine_chunks())
        codes = names.indices.to_numpy()
        keys, others, signed = (ends[name].to_numpy() for name in ("key", "other", "weight"))
        own = np.empty(len(names.dictionary), np.int64)
        own[codes] = keys
        loops, weights = keys == others, np.abs(signed)
        used = ~loops & (weights > 0)
        sides = {"outward": signed > 0, "inward": signed < 0} if self._directed else {"outward": used}
        columns = {name: pa.array(weights[used], mask=~side[used]) for name, side in sides.items()}
        grouped = pa.table({"code": codes[used], "other": others[used], **columns}).group_by(["code", "other"], False)
        merged = grouped.aggregate([(name, self._repeats) for name in sides])
        links = {
            name: merged[f"{name}_{self._repeats}"].fill_null(0).to_numpy().clip(0, sys.float_info.max) ** self._power
            for name in sides
        }
        codes, others, outward = merged["code"].to_numpy(), merged["other"].to_numpy(), links["outward"]
        inward = links.get("inward", outward)
        figures = {"fingerprint": entry_hashes(others, outward, inward), "visits": inward}
        figures |= {"leaving": (outward > 0).astype(np.int64), "neighbours": np.ones(len(codes), np.int64)}
        self._names.append(names.dictionary)
        self._figures.append(_by_node(codes, len(own), figures) | {"key": own})
        self._totals += Totals(
            loops=int(loops.sum()),
            zeros=int((~loops & ~used).sum()),
            lightest=outward.min(initial=np.inf, where=outward > 0),
            heaviest=outward.max(initial=0),
        )
        return pa.table({"key": own[codes], "other": others, **links})

    def nodes(self) -> tuple[pa.Table, Totals]:
        """A node with no link has null `visits`. A sink's list has the nodes that point to it."""
        names = pc.dictionary_encode(pa.concat_arrays(self._names))
        count, totals = len(names.dictionary), self._totals
        parts = {name: np.concatenate([part[name] for part in self._figures]) for name in _FIGURES}
        found = _by_node(names.indices.to_numpy(), count, parts)
        neighbours, leaving = found["neighbours"], found["leaving"]
        linked, sink = neighbours > 0, (neighbours > 0) & (leaving == 0)
        degree = np.where(sink, neighbours, leaving)
        table = pa.table(
            {
                "name": names.dictionary,
                "hash": found["key"],
                # A node that nothing points to is still visited by the walks that start from it.
                "visits": pa.array(found["visits"].clip(sys.float_info.min), mask=~linked),
                "fingerprint": pa.array(found["fingerprint"], mask=~linked),
                "sink": sink,
                "degree": degree,
                "neighbours": neighbours,
            }
        )
        top = table.take(pc.select_k_unstable(table, HUBS, [("neighbours", "descending"), ("name", "ascending")]))
        return table, Totals(
            entries=int(degree.sum()),
            arcs=int(leaving.sum()),
            sinks=int(sink.sum()),
            collisions=count - len(np.unique(found["key"])),
            degrees=np.bincount(np.frexp(neighbours[linked])[1], minlength=len(totals.degrees)),
            hubs=[(-hub["neighbours"], hub["name"]) for hub in top.to_pylist() if hub["neighbours"]],
        ) + totals


def _by_node(codes: np.ndarray, count: int, figures: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    combined, places = {}, codes.astype(np.intp)
    for name, values in figures.items():
        combine, nothing = _FIGURES[name]
        combined[name] = np.full(count, nothing)
        with np.errstate(over="ignore"):
            combine.at(combined[name], places, values)
    return combined
