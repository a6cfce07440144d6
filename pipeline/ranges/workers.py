"""What a function of one range is given, who calls it on each range, and a census of the ranges' nodes.

This process calls it, unless Spark's executors are elsewhere.
"""

import math
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from psembed.errors import BusyError, require
from psembed.pipeline.ranges import (
    ArrayLookup,
    Lists,
    Lookup,
    LookupSizes,
    Paging,
    RowFormat,
    Rows,
    TierSpace,
    starts_of,
)
from psembed.runs.graph import EMBEDDINGS, GRAPH, NODES, ROW_COLUMNS
from psembed.spark_jobs.vectors import float_matrix

T = TypeVar("T")
Read = Callable[[str, Sequence[str] | None], pa.Table]  # one range of a table by its name, perhaps only some columns

RETAINED = "retained"  # with GRAPH, the given tables that stand in for what an older run does not store

Table = Any  # an Arrow table in this process, and a DataFrame on a cluster
ByType = dict[str | None, tuple[pa.Array, pa.Array]]  # a run's ids as text, and their indexes

TEXT = RowFormat(np.uint8, 1)


class Shared(Protocol):
    """Look-up tables that a task can be sent."""

    def open(self) -> AbstractContextManager[list[Lookup]]: ...


class Scope(ExitStack):
    """What the ranges of one task have in common, and keep until it ends."""

    def __init__(self, threads: int) -> None:
        super().__init__()
        self.threads = threads
        self.notes: list[float] = []  # figures whose mean the driver is told
        self._kept: dict[Hashable, tuple[object, Any]] = {}

    def once(self, owner: object, make: Callable[[], T]) -> T:
        if id(owner) not in self._kept:
            self._kept[id(owner)] = owner, make()
        return self._kept[id(owner)][1]

    def open(self, shared: Shared) -> list[Lookup]:
        return self.once(shared, lambda: self.enter_context(shared.open()))


@dataclass
class Part:
    """One range. The user's rows whose nodes the run lacks come in further parts, which have no `read`."""

    number: int
    read: Read | None
    scope: Scope
    given: Mapping[str, pa.Table] = field(default_factory=dict)

    def table(self, name: str, columns: Sequence[str] | None = None) -> pa.Table:
        assert self.read
        return self.read(name, columns)

    @cached_property
    def nodes(self) -> pa.Table:
        nodes = self.table(NODES)
        if RETAINED in self.given:
            retained = pc.is_in(nodes["index"], self.given[RETAINED]["index"])
            nodes = nodes.drop_columns("retained").append_column("retained", retained)
        if GRAPH in self.given:
            pairs = self.rows.group_by(["src", "dst", "mirror"]).aggregate([])
            positions = np.searchsorted(nodes["index"].to_numpy(), pairs["src"].to_numpy())
            for name, mirror in ("outward", False), ("inward", True):
                counts = np.bincount(positions[pairs["mirror"].to_numpy() == mirror], minlength=len(nodes))
                nodes = nodes.drop_columns(name).append_column(name, pa.array(counts, pa.int32()))
            nodes = nodes.drop_columns("is_source").append_column("is_source", pc.greater(nodes["outward"], 0))
        return nodes

    @cached_property
    def indexes(self) -> np.ndarray:
        return self.nodes["index"].to_numpy().copy()

    @cached_property
    def rows(self) -> pa.Table:
        """Of the graph."""
        if GRAPH not in self.given:
            return self.table(GRAPH)
        rows = self.given[GRAPH].filter(pc.field("index") != pc.field("other"))  # which no null passes
        rows = rows.select(["index", "other", *(name for name in rows.column_names if name in ROW_COLUMNS)])
        return rows.rename_columns({"index": "src", "other": "dst"}).sort_by("src")

    def vectors(self, column: str) -> np.ndarray:
        """In the order of `nodes`."""
        matrix = float_matrix(self.table(EMBEDDINGS, [column])[column]).astype(np.float32, copy=False)
        require(np.isfinite(matrix).all(), "the run has vectors that are not finite")
        if len(matrix) != len(self.indexes):
            raise BusyError("the run was changed while it was being read; try again")
        return matrix


class Need(NamedTuple):
    """Of a function of a range: the stored tables that it reads, and the user's tables, each with an `index`."""

    tables: Sequence[str] = (NODES,)
    given: Mapping[str, Table] = {}
    strangers: bool = False  # also call it on the given rows that have no index
    only_given: bool = False  # it has nothing to do for a range in which the given tables have no row


NODES_ALONE = Need()
WITH_GRAPH = Need((NODES, GRAPH))
WITH_VECTORS = Need((NODES, EMBEDDINGS))


@dataclass
class Result:
    """A table that is computed as it is taken: as Arrow tables in this process, or as a DataFrame."""

    schema: pa.Schema
    rows: Any
    mean_note: Callable[[], float | None] = lambda: None  # of `Scope.notes`, once the rows have been taken

    @property
    def local(self) -> bool:
        return isinstance(self.rows, Iterator)

    def whole(self) -> pa.Table:
        """Of one in this process."""
        return pa.concat_tables([self.schema.empty_table(), *self.rows])

    def highest(self, column: str, ties: str, count: int) -> "Result":
        """Its first rows by falling `column`, and then by rising `ties`."""
        if not self.local:
            return Result(self.schema, self.rows.orderBy(self.rows[column].desc(), ties).limit(count))
        return Result(self.schema, iter([self.whole().sort_by([(column, "descending"), (ties, "ascending")])[:count]]))


class Workers(ExitStack, ABC):
    """What it shares lasts until it is closed."""

    bounds: np.ndarray

    def __init__(self) -> None:
        super().__init__()
        self.tier: Callable[[], TierSpace] | None = None  # starts or joins one
        self.most_bytes = math.inf  # of look-up tables that do not go to the tier
        self.attached: dict[str, Table] = {}  # given to every function, in place of a table that the run lacks

    @abstractmethod
    def map(self, work: Callable[[Part], T], need: Need = NODES_ALONE) -> list[T]:
        """In the order of the ranges. The results come to the driver, so they must be small."""

    def fold(self, work: Callable[[Part], T], combine: Callable[[T, T], T], need: Need = NODES_ALONE) -> T:
        """For a bounded sample, of which the driver could not hold one for each range."""
        return reduce(combine, self.map(work, need))

    @abstractmethod
    def table(self, work: Callable[[Part], Iterable[pa.Table]], schema: pa.Schema, need: Need) -> Result: ...

    def share(self, work: Callable[[Part], Sequence[Rows]], sizes: Sequence[LookupSizes], need: Need) -> Shared:
        """Look-up tables, to each of which every range gives its own nodes' rows."""
        pagings = [Paging.of(size.record, int(self.bounds[-1]), size.most) for size in sizes]
        size = sum(paging.bytes for paging in pagings)
        if size <= self.most_bytes and (shared := self._share_nearby(work, sizes, size, need)):
            return shared
        assert self.tier
        tables = self.enter_context(self.tier().tables(pagings))
        self.map(lambda part: tables.write(part.number, work(part)), need)
        return tables

    @abstractmethod
    def _share_nearby(
        self, work: Callable[[Part], Sequence[Rows]], sizes: Sequence[LookupSizes], size: int, need: Need
    ) -> Shared | None:
        """Without the tier, if the tables are small enough."""

    @abstractmethod
    def once(self, work: Callable[[Scope], T]) -> T:
        """In one task."""

    def indexed(self, ids: Table, node_type: str | None = None) -> Table:
        """A table that has `id`, with that as text, `type` and `index`.

        A row with no type is of `node_type`, or else matches each node that has its id.
        """
        raise NotImplementedError

    def filtered(self, table: Table, kept: Callable[[pa.Table], np.ndarray]) -> Table:
        if isinstance(table, pa.Table):
            return table.filter(kept(table))
        return table.mapInArrow(
            lambda batches: (batch.filter(kept(pa.table(batch))) for batch in batches), table.schema
        )

    def count(self, table: Table) -> int:
        return len(table) if isinstance(table, pa.Table) else table.count()

    def linked(self, edges: Table) -> Table:
        """Edges by their first ends, with `id`, `type` and `index`; the second's `other_id`, `other_type` and `other`;

        `row`, which rises through the input; `mirror`; and their further columns. Each is there twice, as in the graph.
        """
        raise NotImplementedError


class InProcess(NamedTuple):
    lookups: list[ArrayLookup]

    def open(self) -> nullcontext[list[Lookup]]:
        return nullcontext([*self.lookups])


class LocalWorkers(Workers):
    """The ranges take turns, and a function spreads its range over `threads`."""

    def __init__(self, bounds: np.ndarray, read: Callable[[int, str, Sequence[str] | None], pa.Table], threads: int):
        super().__init__()
        self.bounds = bounds
        self._read = read
        self._scope = self.enter_context(Scope(threads))
        self._nodes: dict[int, pa.Table] = {}
        self._graph: dict[int, pa.Table] = {}  # of the latest range, which is often the only one

    def map(self, work: Callable[[Part], T], need: Need = NODES_ALONE) -> list[T]:
        return list(map(work, self._parts(need)))

    def table(self, work: Callable[[Part], Iterable[pa.Table]], schema: pa.Schema, need: Need) -> Result:
        notes = self._scope.notes
        tables = (table.cast(schema) for part in self._parts(need) for table in work(part))
        return Result(schema, tables, lambda: float(np.mean(notes)) if notes else None)

    def _share_nearby(
        self, work: Callable[[Part], Sequence[Rows]], sizes: Sequence[LookupSizes], size: int, need: Need
    ) -> Shared:
        return InProcess(ArrayLookup.filled(int(self.bounds[-1]), sizes, map(work, self._parts(need))))

    def once(self, work: Callable[[Scope], T]) -> T:
        return work(self._scope)

    def indexed(self, ids: pa.Table, node_type: str | None = None) -> pa.Table:
        typed = None not in self._by_type
        types = ids["type"] if typed and "type" in ids.column_names else pa.nulls(len(ids), pa.string())
        rest = {name: ids[name] for name in ids.column_names if name not in ("id", "type")}
        ids = pa.table(
            {"id": ids["id"].cast(pa.string()), "type": pc.coalesce(types, pa.scalar(node_type, pa.string()))} | rest
        )
        if typed and ids["type"].null_count:
            untyped = ids.filter(pc.is_null(ids["type"]))
            parts = [ids.filter(pc.is_valid(ids["type"]))]
            found = [pc.is_in(untyped["id"], known) for known, _ in self._by_type.values()]
            for kind, own in zip(self._by_type, found, strict=True):
                rows = untyped.filter(own)
                parts.append(rows.set_column(1, "type", pa.repeat(kind, len(rows))))
            ids = pa.concat_tables([*parts, untyped.filter(pc.invert(reduce(pc.or_, found)))])
        return ids.append_column("index", indexes_of(self._by_type, ids["id"], ids["type"]))

    def linked(self, edges: pa.Table) -> pa.Table:
        ends = [(edges[end].cast(pa.string()), edges[f"{end}_type"].cast(pa.string())) for end in ("src", "dst")]
        indexes = [indexes_of(self._by_type, *end) for end in ends]
        rest = edges.drop_columns(["src", "dst", "src_type", "dst_type"]).append_column("row", [np.arange(len(edges))])
        halves = []
        for own, other in (0, 1), (1, 0):
            columns = {"id": ends[own][0], "type": ends[own][1], "index": indexes[own], "other": indexes[other]}
            columns |= {
                "other_id": ends[other][0],
                "other_type": ends[other][1],
                "mirror": pa.repeat(bool(own), len(edges)),
            }
            halves.append(pa.table(columns | dict(zip(rest.column_names, rest.columns, strict=True))))
        return pa.concat_tables(halves)

    def named(self) -> pa.Table:
        return named(self._by_type)

    @cached_property
    def _by_type(self) -> ByType:
        nodes = pa.concat_tables(self._cached(number, NODES, None) for number in range(len(self.bounds) - 1))
        typed = "type" in nodes.column_names
        groups = (
            {kind: nodes.filter(pc.field("type") == kind) for kind in nodes["type"].unique().to_pylist()}
            if typed
            else {None: nodes}
        )
        return {
            kind: (own["id"].cast(pa.string()).combine_chunks(), own["index"].combine_chunks())
            for kind, own in groups.items()
        }

    def _parts(self, need: Need) -> Iterator[Part]:
        count = len(self.bounds) - 1
        routed = {name: _by_range(table, self.bounds) for name, table in {**self.attached, **need.given}.items()}
        for number in range(count + need.strangers):
            given = {name: tables[number] for name, tables in routed.items()}
            if any(len(given[name]) for name in need.given) or not (need.only_given or number == count):
                yield Part(number, partial(self._cached, number) if number < count else None, self._scope, given)

    def _cached(self, number: int, table: str, columns: Sequence[str] | None) -> pa.Table:
        cache = {NODES: self._nodes, GRAPH: self._graph}.get(table)
        if cache is None:
            return self._read(number, table, columns)
        if number not in cache:
            if table == GRAPH:
                cache.clear()
            cache[number] = self._read(number, table, None)
        return cache[number]


def named(nodes: ByType) -> pa.Table:
    """Every node's `id` as text, and `type`."""
    return pa.concat_tables(
        pa.table({"id": ids, "type": pa.repeat(pa.scalar(kind, pa.string()), len(ids))})
        for kind, (ids, _) in nodes.items()
    )


def indexes_of(nodes: ByType, ids: pa.ChunkedArray, types: pa.ChunkedArray) -> pa.ChunkedArray:
    """Null where there is no such node."""
    found = pa.chunked_array([pa.nulls(len(ids), pa.int32())])
    for kind, (known, indexes) in nodes.items():
        own = pa.scalar(True) if kind is None else pc.equal(types, kind).fill_null(False)
        if kind is None or pc.any(own).as_py():
            found = pc.if_else(own, pc.take(indexes, pc.index_in(ids, known)), found)
    return found


def range_numbers(table: pa.Table, bounds: np.ndarray) -> np.ndarray:
    """Of each row's `index`. A row with none gets the number after the last range's."""
    return np.searchsorted(bounds, table["index"].fill_null(int(bounds[-1])).to_numpy(), "right") - 1


def _by_range(table: pa.Table, bounds: np.ndarray) -> list[pa.Table]:
    numbers = range_numbers(table, bounds)
    ordered = table.take(np.argsort(numbers.astype(np.uint32), kind="stable"))
    return [ordered[first:stop] for first, stop in pairwise(starts_of(np.bincount(numbers, minlength=len(bounds))))]


class RangeSize(NamedTuple):
    nodes: int
    destinations: int
    id_bytes: int


class _Tally(NamedTuple):
    size: RangeSize
    nodes: Counter[str | None]
    sources: set[str | None]
    destinations: set[str | None]
    both_ends: bool
    runs: list[tuple[int, str | None]]
    id_type: pa.DataType


@dataclass(frozen=True)
class Census:
    sizes: list[RangeSize]
    nodes: dict[str | None, int]  # by type, in the order of the types' numbers
    source_types: set[str | None]  # that edges lead from,
    destination_types: set[str | None]  # and to
    two_sided: bool  # there are edges, and no node is at both ends of them
    id_type: pa.DataType
    _firsts: np.ndarray  # of each run of indexes that have one type,
    _numbers: np.ndarray  # and that type's number

    @classmethod
    def of(cls, workers: Workers) -> "Census":
        tallies = workers.map(_tally)
        nodes = dict(sorted(sum((one.nodes for one in tallies), Counter()).items(), key=lambda pair: pair[0] or ""))
        sources, destinations = (
            set().union(*(getattr(one, end) for one in tallies)) for end in ("sources", "destinations")
        )
        runs = [run for one in tallies for run in one.runs]
        numbers = {kind: n for n, kind in enumerate(nodes)}
        return cls(
            [one.size for one in tallies],
            nodes,
            sources,
            destinations,
            bool(sources) and not any(one.both_ends for one in tallies),
            tallies[0].id_type,
            np.array([first for first, _ in runs]),
            np.array([numbers[kind] for _, kind in runs], np.int32),
        )

    @property
    def types(self) -> list[str | None]:
        return list(self.nodes)

    @property
    def catalogued_types(self) -> tuple[list[str], list[str]]:
        """The types that a catalogue's rows may name, and those that they may be of if they name none."""
        types = [kind for kind in self.nodes if kind is not None]
        return types, [kind for kind in types if kind in self.destination_types or not self.two_sided]

    def type_numbers(self, indexes: np.ndarray) -> np.ndarray:
        return self._numbers[np.searchsorted(self._firsts, indexes, "right") - 1]

    def count(self, node_type: str | None) -> int:
        return sum(self.nodes.values()) if node_type is None else self.nodes[node_type]

    def at_end(self, nodes: pa.Table, destinations: bool) -> np.ndarray:
        """Which of a range's nodes are sources, or destinations. One that is neither goes by its type."""
        ends = nodes["is_source"].to_numpy(), nodes["inward"].to_numpy() > 0
        own, other = ends[::-1] if destinations else ends
        types = self.destination_types if destinations else self.source_types - self.destination_types
        return own | (
            ~other & np.array([kind in types for kind in self.nodes])[self.type_numbers(nodes["index"].to_numpy())]
        )

    def id_sizes(self) -> LookupSizes:
        return LookupSizes(TEXT, [size.id_bytes for size in self.sizes])

    def named(self, ids: Lookup, indexes: np.ndarray) -> tuple[pa.Array, pa.Array]:
        """The ids and the types of some nodes, from a table of `id_rows`. Both are null for -1."""
        distinct, positions = np.unique(indexes, return_inverse=True)
        texts = ids.fetch(distinct).lists().as_bytes().cast(pa.string()).take(pa.array(positions, mask=indexes < 0))
        types = pa.array(self.types, pa.string()).take(pa.array(self.type_numbers(indexes), mask=indexes < 0))
        return texts.cast(self.id_type), types


def id_rows(part: Part, chosen: np.ndarray) -> Rows:
    return Rows(part.indexes[chosen], Lists.of_bytes(part.nodes["id"].filter(chosen).cast(pa.string()), TEXT))


def as_ids(texts: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray | None:
    """None if one of them is no id of that kind, or would be spelt otherwise."""
    try:
        ids = texts.cast(kind)
    except pa.ArrowInvalid:
        return None
    return ids if ids.cast(pa.string()).equals(texts) else None


def of_type(nodes: pa.Table, node_type: str | None) -> np.ndarray:
    return np.ones(len(nodes), bool) if node_type is None else pc.equal(nodes["type"], node_type).to_numpy()


def _tally(part: Part) -> _Tally:
    nodes = part.nodes
    outward, inward = nodes["outward"].to_numpy() > 0, nodes["inward"].to_numpy() > 0
    types = [None]
    numbers = np.zeros(len(nodes), np.int32)
    if "type" in nodes.column_names:
        coded = nodes["type"].combine_chunks().dictionary_encode()
        types = coded.dictionary.to_pylist()
        numbers = coded.indices.to_numpy()
    firsts = np.flatnonzero(np.diff(numbers, prepend=-1))
    id_bytes = pc.sum(pc.binary_length(nodes["id"].cast(pa.string()))).as_py() or 0
    return _Tally(
        RangeSize(len(nodes), int((inward | ~outward).sum()), id_bytes),
        Counter(dict(zip(types, np.bincount(numbers).tolist(), strict=False))),
        {types[number] for number in np.unique(numbers[outward])},
        {types[number] for number in np.unique(numbers[inward])},
        bool((outward & inward).any()),
        [(int(part.indexes[first]), types[numbers[first]]) for first in firsts],
        nodes["id"].type,
    )


class NodeSet(NamedTuple):
    """A compressed bitmap for each range. Whole types, whose indexes are consecutive, take next to nothing."""

    pieces: list[tuple[int, bytes]]  # the byte at which each starts, and its bits
    size: int

    @classmethod
    def of(cls, indexes: np.ndarray) -> "NodeSet":
        """From one range's, in rising order."""
        if not len(indexes):
            return cls([], 0)
        first = int(indexes[0]) // 8
        bits = np.zeros(int(indexes[-1]) + 1 - 8 * first, bool)
        bits[indexes - 8 * first] = True
        return cls([(first, zlib.compress(np.packbits(bits, bitorder="little").tobytes(), 1))], len(indexes))

    @classmethod
    def joined(cls, sets: list["NodeSet"]) -> "NodeSet":
        return cls([piece for one in sets for piece in one.pieces], sum(one.size for one in sets))

    def marker(self) -> Callable[[np.ndarray], np.ndarray]:
        """A function that says which of some indexes it has."""
        bitmap = np.append(self.bitmap(), np.uint8(0))
        return lambda indexes: bitmap.take(indexes >> 3, mode="clip") >> (indexes & 7) & 1 == 1

    def bitmap(self) -> np.ndarray:
        """Bit `index & 7` of byte `index >> 3`."""
        pieces = [(first, np.frombuffer(zlib.decompress(bits), np.uint8)) for first, bits in self.pieces]
        bitmap = np.zeros(max((first + len(bits) for first, bits in pieces), default=1), np.uint8)
        for first, bits in pieces:
            bitmap[first : first + len(bits)] |= bits
        return bitmap
