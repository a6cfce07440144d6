"""The arithmetic of building a graph: merging the rows of some nodes, and giving the nodes dense indexes.

A node's `key` is the 64-bit hash of its id and type, and stands for it until it has an index. Indexes go by type, then
by falling expected visits, then by key. That order is total, so the indexes and their ranges depend on the graph alone,
and a lost partition is rebuilt as it was.
"""

import math
import sys
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from psembed.runs.graph import have_role, training_weights
from psembed.runs.manifest import Weighting
from psembed.spark_jobs.graph import Links, LinkSizes, cancelled, merged_ratings, merged_weights
from psembed.spark_jobs.hashing import distinct_pairs, node_keys, xxhash64

MAX_TYPES = 256
RANGE_ROWS = 4_000_000  # about, at most; a node counts as NODE_ROWS beside its own rows
NODE_ROWS = 16
SAMPLES_EACH = 256  # nodes from which a range's size is judged
_ORDER = "type", "rarity", "key", "handle"
_RISING = [(name, "ascending") for name in _ORDER]

HUBS = 3
DETAILS = "held_out", "weight", "time", "event"  # that a row may have beside its ends
# Within a type, nodes are numbered by falling visits, so the destinations of rows come before all others.
NEVER_A_DESTINATION = sys.float_info.min
LEAST_VISITS = 1e-305


@dataclass(frozen=True)
class NodeCounts:
    """What the driver knows of some nodes before they are numbered. Censuses add up."""

    types: Counter[str] = field(default_factory=Counter)  # an untyped node has the type ""
    left_out: int = 0
    fingerprints: dict[str, int] = field(default_factory=dict)  # by type: of the nodes, their edges and their order
    size: float = 0  # in ranges
    samples: tuple[pa.Table, ...] = ()  # nodes' places in the order, each with the rows that it stands for

    @classmethod
    def of(cls, nodes: pa.Table, range_rows: int = RANGE_ROWS) -> "NodeCounts":
        """`nodes` has `key`, `handle`, `fingerprint`, `rows` and `visits`. Null visits leave a node out."""
        order = _order_of(nodes)
        keys = nodes["key"].to_numpy()
        rarity = order["rarity"].to_numpy()
        hashes = np.where(
            nodes["fingerprint"].is_valid().to_numpy(),
            xxhash64(keys, nodes["fingerprint"].fill_null(0).to_numpy(), rarity),
            xxhash64(keys, rarity),
        )
        types = pc.dictionary_encode(order["type"].combine_chunks())
        fingerprints = np.zeros(len(types.dictionary), np.int64)
        np.bitwise_xor.at(fingerprints, types.indices.to_numpy(), hashes)

        numbered = nodes["visits"].is_valid().to_numpy()
        sizes = (nodes["rows"].to_numpy() + NODE_ROWS) * numbered
        stride = max(1, range_rows // SAMPLES_EACH)
        drawn = xxhash64(keys) % stride < sizes
        return cls(
            types=count_types(nodes.filter(numbered)),
            left_out=int((~numbered).sum()),
            fingerprints=dict(zip(types.dictionary[: MAX_TYPES + 1].to_pylist(), fingerprints.tolist(), strict=False)),
            size=sizes.sum() / range_rows,
            samples=(order.append_column("size", pa.array(sizes.clip(stride))).filter(drawn),),
        )

    def __add__(self, other: "NodeCounts") -> "NodeCounts":
        types = self.fingerprints | other.fingerprints
        return NodeCounts(
            types=self.types + other.types,
            left_out=self.left_out + other.left_out,
            fingerprints={name: self.fingerprints.get(name, 0) ^ other.fingerprints.get(name, 0) for name in types},
            size=self.size + other.size,
            samples=self.samples + other.samples,
        )

    @property
    def fits_one_range(self) -> bool:
        return self.size <= 1

    def splitters(self) -> pa.Table:
        """The first node of each range but the first."""
        sample = pa.concat_tables(self.samples).sort_by(_RISING)
        sizes = sample["size"].to_numpy()
        ranges = math.ceil(round(self.size, 9))
        middles = np.cumsum(sizes) - sizes / 2
        firsts = np.unique(np.searchsorted(middles, np.arange(1, ranges) * (sizes.sum() / ranges)))
        return sample.select(_ORDER).take(firsts[(firsts > 0) & (firsts < len(sample))])


def names_in(table: pa.Table) -> list[str]:
    """Its columns that name a node."""
    return [name for name in ("id", "type") if name in table.column_names]


def count_types(nodes: pa.Table) -> Counter[str]:
    """Of one more type than a graph may have, at most."""
    if "type" not in nodes.column_names:
        return +Counter({"": len(nodes)})
    counts = pc.value_counts(nodes["type"])[: MAX_TYPES + 1].to_pylist()
    return Counter({one["values"]: one["counts"] for one in counts})


def ranges_of(nodes: pa.Table, splitters: pa.Table) -> np.ndarray:
    order = _sort_indices(pa.concat_tables([splitters, _order_of(nodes)]))  # stable, so a splitter precedes its node
    ranges = np.empty(len(order), np.int64)
    ranges[order] = np.cumsum(order < len(splitters))
    return ranges[len(splitters) :]


def by_rank(nodes: pa.Table) -> pa.Table:
    """The nodes in the order of their indexes."""
    return nodes.take(_sort_indices(_order_of(nodes)))


def with_indexes(nodes: pa.Table, first: int) -> pa.Table:
    return nodes.append_column("index", pa.array(np.arange(first, first + len(nodes), dtype=np.int32)))


def indexed(rows: pa.Table, end: str, nodes: pa.Table) -> pa.Table:
    """The rows with indexes in place of the handles in one column. `nodes` has both."""
    indexes = nodes["index"].take(pc.index_in(rows[end].cast(pa.int64()), nodes["handle"].combine_chunks()))
    return rows.set_column(rows.column_names.index(end), end, indexes)


def both_copies(rows: pa.Table) -> pa.Table:
    """Of rows whose first columns are `src` and `dst`."""
    turned = rows.select(["dst", "src", *rows.column_names[2:]]).rename_columns(rows.column_names)
    copies = enumerate([rows, turned])
    return pa.concat_tables(copy.add_column(2, "mirror", pa.repeat(bool(n), len(rows))) for n, copy in copies)


def by_source(rows: pa.Table) -> pa.Table:
    """The rows in a block's order."""
    pairs = rows["src"].to_numpy().astype(np.int64) << 32 | rows["dst"].to_numpy().astype(np.int64) << 1
    pairs |= rows["mirror"].to_numpy()
    if rows.num_columns > 3:
        return rows.take(np.argsort(pairs))
    pairs.sort()  # several times as fast
    columns = (pairs >> 32).astype(np.int32), (pairs >> 1 & 0x7FFFFFFF).astype(np.int32), (pairs & 1).astype(np.bool_)
    return pa.table(columns, rows.column_names)


def _order_of(nodes: pa.Table) -> pa.Table:
    types = nodes["type"].cast(pa.string()) if "type" in nodes.column_names else pa.repeat("", len(nodes))
    # Rounded, because the last bits of a sum depend on the order of its terms.
    rarity = np.rint(np.fmax(-np.log(nodes["visits"].to_numpy()), -1000) * 1e6).astype(np.int64)
    return pa.table([types, rarity, nodes["key"], nodes["handle"]], _ORDER)


def _sort_indices(order: pa.Table) -> np.ndarray:
    return pc.sort_indices(order.combine_chunks(), _RISING).to_numpy()


@dataclass(frozen=True)
class Totals:
    """Of any number of whole nodes. They add up."""

    sizes: LinkSizes = field(default_factory=LinkSizes)
    census: NodeCounts = field(default_factory=NodeCounts)
    loops: int = 0  # ends, so two for each row
    zeros: int = 0
    collisions: int = 0  # buckets in which two nodes have the same handle
    sources: Counter[str] = field(default_factory=Counter)  # the nodes of each type that are the source of a row
    destinations: Counter[str] = field(default_factory=Counter)
    strays: int = 0  # links that would have to go, at most, for no node to be both
    degrees: np.ndarray = field(default_factory=lambda: np.zeros(33, np.int64))  # nodes, by their neighbours' bits
    hubs: list[tuple[int, str, Any]] = field(default_factory=list)  # (-neighbours, type, id), in rising order

    def __add__(self, other: "Totals") -> "Totals":
        total = Totals(**{name: value + getattr(other, name) for name, value in vars(self).items()})
        return replace(total, hubs=sorted(total.hubs)[:HUBS])


def both_ends(rows: pa.Table, salt: int = 0, numerals: bool = False) -> tuple[pa.Table, np.ndarray]:
    """From an `EdgeTable`'s rows: the ends, and their nodes' handles.

    An end has the node's `id` and `type`, the `other` node's handle, `mirror`, and the row's details.
    Ids that are `numerals` become integers, which take half the bytes and need no hash.
    """
    count = len(rows)
    names = {
        name: pa.chunked_array([*rows[f"src{suffix}"].chunks, *rows[f"dst{suffix}"].chunks])
        for name, suffix in (("id", ""), ("type", "_type"))
        if f"src{suffix}" in rows.column_names
    }
    if numerals:
        names["id"] = names["id"].cast(pa.int32())
    elif names["id"].type == pa.int64():
        names["id"] = _narrowed(names["id"].to_numpy())
    handles = _handles(pa.table(names), salt)
    columns = names | {"other": np.roll(handles, count), "mirror": np.repeat([False, True], count)}
    columns |= {name: pa.chunked_array(2 * rows[name].chunks) for name in DETAILS if name in rows.column_names}
    return pa.table(columns), handles


class Merged(NamedTuple):
    nodes: pa.Table  # those that have a link
    totals: Totals


class Bucket:
    """All the ends of some nodes. Self loops are dropped, and rows of weight 0 unless the weighting counts them."""

    def __init__(self, ends: pa.Table, weighting: Weighting, salt: int = 0, numerals: bool = False) -> None:
        self._weighting = weighting
        codes, self._names = _encoded(ends.select(names_in(ends)))
        self._handles = _handles(self._names, salt).astype(np.int64)
        self._hashed = not _are_handles(self._names)
        if numerals:
            self._names = self._names.set_column(0, "id", self._names["id"].cast(pa.string()))
        ends = ends.drop_columns(self._names.column_names).combine_chunks()
        loops = self._handles[codes] == ends["other"].to_numpy()
        used = ~loops
        if weighting.zero is None and "weight" in ends.column_names:
            used &= ends["weight"].to_numpy() > 0
        self._counted = Totals(
            loops=int(loops.sum()),
            zeros=int((~loops & ~used).sum()),
            collisions=int(self._hashed and not np.diff(np.sort(self._handles)).all()),
        )
        self._ends = ends.filter(used)
        self._codes = codes[used]
        self._mirror = self._ends["mirror"].to_numpy()
        others = self._ends["other"].to_numpy().astype(np.int64)
        self._link, firsts = distinct_pairs(self._codes, others)
        self._owners = self._codes[firsts]
        self._others = others[firsts]
        self._outward = self._neighbours(~self._mirror)
        self._inward = self._neighbours(self._mirror)

    @property
    def strays(self) -> int:
        return int(np.minimum(self._outward, self._inward).sum())

    def rows(self) -> pa.Table:
        """Those whose sources are here, with the handles of their ends as `src` and `dst`."""
        rows = self._ends.drop_columns("mirror").add_column(0, "src", [_narrowed(self._handles)[self._codes]])
        return rows.rename_columns(["src", "dst", *rows.column_names[2:]]).filter(~self._mirror)

    def merged(self, directed: bool, ratings: bool = False, range_rows: int = RANGE_ROWS) -> Merged:
        """With `ratings`, all nodes count as equally visited, so that their keys order them."""
        count = len(self._owners)
        against = have_role(self._ends, self._weighting, "negative")
        weights = cancelled(self._link, training_weights(self._ends, self._weighting), against)
        merged = merged_weights(self._link, count, self._mirror, weights, self._weighting, directed)
        links = Links(self._handles, self._owners, self._others, *merged)
        others = links.others if self._hashed else node_keys(pa.table({"id": links.others}))
        if ratings:
            entries = xxhash64(others, merged_ratings(self._link, count, self._ends))
            visits = np.ones(len(links.nodes))
        else:
            entries = xxhash64(others, links.outward, links.inward)
            least = np.where((self._inward > 0) | (not directed), LEAST_VISITS, NEVER_A_DESTINATION)
            visits = np.maximum(links.total(links.inward), least)
        fingerprints = np.zeros(len(links.nodes), np.int64)
        np.bitwise_xor.at(fingerprints, links.owners, entries)
        neighbours = np.bincount(links.owners, minlength=len(links.nodes))
        linked = neighbours > 0
        degrees, sinks = links.degrees()
        figures = {
            "key": node_keys(self._names),
            "handle": self._handles,
            "fingerprint": pa.array(fingerprints, mask=~linked),
            "visits": pa.array(visits, mask=~linked),
            "degree": degrees,
            "sink": sinks,
            "outward": self._outward,
            "inward": self._inward,
            "rows": np.bincount(self._codes, minlength=len(links.nodes)),
        }
        nodes = pa.table(dict(zip(self._names.column_names, self._names.columns, strict=True)) | figures)
        sizes = links.sizes()
        totals = replace(
            self._counted,
            sizes=replace(sizes, entries=sizes.entries - int((~linked).sum())),
            census=NodeCounts.of(nodes, range_rows),
            sources=count_types(self._names.filter(self._outward > 0)),
            destinations=count_types(self._names.filter(self._inward > 0)),
            strays=self.strays,
            degrees=np.bincount(np.frexp(neighbours[linked])[1], minlength=len(self._counted.degrees)),
            hubs=_hubs(self._names.append_column("neighbours", pa.array(neighbours)).filter(linked)),
        )
        return Merged(nodes.filter(linked), totals)

    def _neighbours(self, chosen: np.ndarray) -> np.ndarray:
        """For each node, the distinct others in the chosen rows."""
        found = np.bincount(self._link, chosen, len(self._owners)) > 0
        return np.bincount(self._owners, found, len(self._handles)).astype(np.int32)


def _are_handles(names: pa.Table) -> bool:
    return names.num_columns == 1 and pa.types.is_integer(names["id"].type)


def _handles(names: pa.Table, salt: int) -> np.ndarray:
    return names["id"].to_numpy() if _are_handles(names) else node_keys(names, salt)


def _narrowed(numbers: np.ndarray) -> np.ndarray:
    """As int32 if they fit, since a shuffle's cost follows its bytes."""
    narrow = numbers.astype(np.int32)
    return narrow if (narrow == numbers).all() else numbers


def _encoded(names: pa.Table) -> tuple[np.ndarray, pa.Table]:
    """Each row's position among the distinct names, and those."""
    if pa.types.is_string(names["id"].type):  # together they may pass 2 GB
        names = names.set_column(0, "id", names["id"].cast(pa.large_string()))
    ids, *types = (pc.dictionary_encode(column.combine_chunks()) for column in names.columns)
    codes = ids.indices.to_numpy().astype(np.int64)
    if not types:
        return codes, pa.table({"id": ids.dictionary})
    codes, firsts = distinct_pairs(codes, types[0].indices.to_numpy().astype(np.int64))
    return codes, names.take(firsts)


def _hubs(nodes: pa.Table) -> list[tuple[int, str, Any]]:
    if not len(nodes):
        return []
    order = [("neighbours", "descending"), *((name, "ascending") for name in reversed(names_in(nodes)))]
    top = nodes.take(pc.select_k_unstable(nodes, HUBS, order)).to_pylist()
    return sorted((-node["neighbours"], node.get("type", ""), node["id"]) for node in top)
