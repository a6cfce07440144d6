"""Working on a run a range of nodes at a time: in this process, or by the same functions in Spark's tasks.

This module has look-up tables, the one interface through which a function of one range reaches the rows of others.
Such a table is in this process's memory, mapped from a file once on each host, or held on the tier.
"""

import fcntl
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.lib.format import open_memmap

from psembed.psserver.wire.tier_pb2 import StoreSpec, TableSpec

if TYPE_CHECKING:
    from psembed.psserver.client import Job, Tier


PAGE_BYTES = 256
COPIED_BYTES = 256 << 20  # a task fetches a table of up to this size whole, since it would ask for most of it anyway
_SPAN_WORDS = 4  # two int64


class Lists(NamedTuple):
    """List n is `values[starts[n] : starts[n + 1]]`."""

    starts: np.ndarray
    values: np.ndarray

    @classmethod
    def sized(cls, sizes: np.ndarray | Sequence[int], values: np.ndarray) -> "Lists":
        return cls(starts_of(sizes), values)

    @classmethod
    def grouped(cls, owners: np.ndarray, values: np.ndarray, count: int) -> "Lists":
        """Each list keeps the order of its values."""
        return cls.sized(np.bincount(owners, minlength=count), values[np.argsort(owners, kind="stable")])

    @classmethod
    def of_bytes(cls, column: pa.ChunkedArray, record: "RowFormat") -> "Lists":
        """From a column of text or bytes. A null is an empty list."""
        whole = column.cast(pa.large_binary()).combine_chunks().fill_null(b"")
        _, offsets, content = whole.buffers()
        starts = np.frombuffer(offsets, np.int64, len(whole) + 1, 8 * whole.offset)
        values = np.frombuffer(content or b"", np.uint8)[starts[0] : starts[-1]]
        return cls((starts - starts[0]) // record.bytes, record.view(values))

    @classmethod
    def joined(cls, parts: Sequence["Lists"]) -> "Lists":
        sizes = np.concatenate([part.sizes for part in parts])
        return cls.sized(sizes, np.concatenate([part.values for part in parts]))

    @property
    def sizes(self) -> np.ndarray:
        return self.starts[1:] - self.starts[:-1]

    @property
    def owners(self) -> np.ndarray:
        """For each value, the number of its list."""
        return np.arange(len(self.starts) - 1).repeat(self.sizes)

    @property
    def positions(self) -> np.ndarray:
        """For each value, its position in its list."""
        return np.arange(len(self.values)) - self.starts[:-1].repeat(self.sizes)

    def part(self, first: int, stop: int) -> "Lists":
        starts = self.starts[first : stop + 1]
        return Lists(starts - starts[0], self.values[starts[0] : starts[-1]])

    def take(self, numbers: np.ndarray) -> "Lists":
        return Fetched(self.starts[numbers], self.starts[numbers + 1], self.values).lists()

    def where(self, kept: np.ndarray) -> "Lists":
        return Lists(starts_of(kept)[self.starts], self.values[kept])

    def holding(self, values: np.ndarray) -> "Lists":
        return Lists(self.starts, values)

    def plus(self, other: "Lists") -> "Lists":
        """Each list, followed by the same list of the other."""
        values = np.insert(self.values, self.starts[1:].repeat(other.sizes), other.values, axis=0)
        return Lists(self.starts + other.starts, values)

    def as_bytes(self) -> pa.Array:
        values = np.ascontiguousarray(self.values)
        offsets = self.starts * (values.itemsize * values.shape[1])
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(values.reshape(-1).view(np.uint8))]
        return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers).cast(pa.binary())


def starts_of(sizes: np.ndarray | Sequence[int]) -> np.ndarray:
    starts = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=starts[1:])
    return starts


class RowFormat(NamedTuple):
    """A row of numbers of one type."""

    dtype: type
    width: int

    @property
    def bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * self.width

    def view(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(-1).view(self.dtype).reshape(-1, self.width)


class Rows(NamedTuple):
    """Some nodes' rows of a look-up table: a list of records for each."""

    nodes: np.ndarray
    lists: Lists

    @classmethod
    def single(cls, nodes: np.ndarray, matrix: np.ndarray) -> "Rows":
        """With one record for each node."""
        return cls(nodes, Lists(np.arange(len(nodes) + 1), matrix))


class Fetched(NamedTuple):
    """The records of the n-th node that was asked for are `values[firsts[n] : stops[n]]`.

    The first of `values` is zeros, and a node with no row starts there. So `values[firsts]` has one record a node.
    """

    firsts: np.ndarray
    stops: np.ndarray
    values: np.ndarray  # [record, column], read-only

    def matrix(self) -> np.ndarray:
        return self.values[self.firsts]

    def lists(self) -> Lists:
        sizes = self.stops - self.firsts
        starts = starts_of(sizes)
        return Lists(starts, self.values[np.arange(starts[-1]) + (self.firsts - starts[:-1]).repeat(sizes)])


class Lookup(Protocol):
    def fetch(self, nodes: np.ndarray) -> Fetched:
        """The nodes may come in any order and repeat, and -1 is a node with no row."""


class LookupSizes(NamedTuple):
    """Of a look-up table."""

    record: RowFormat
    most: Sequence[int]  # records, from each range


class ArrayLookup(NamedTuple):
    """A table in this process, or in files that it has mapped. It copies no record."""

    spans: np.ndarray  # [node, (first, stop)], with a last one for all higher nodes
    values: np.ndarray

    @classmethod
    def filled(
        cls,
        nodes: int,
        sizes: Sequence[LookupSizes],
        ranges: Iterable[Sequence[Rows]],
        zeros: Callable[[tuple[int, int], type], np.ndarray] = np.zeros,
    ) -> list["ArrayLookup"]:
        """From each range's rows for each table. Memory that is set aside and not filled costs nothing."""
        tables = [
            cls(zeros((nodes + 1, 2), np.int64), zeros((1 + sum(most), kind.width), kind.dtype)) for kind, most in sizes
        ]
        used = [1] * len(tables)
        for own in ranges:
            for number, ((spans, values), (indexes, lists)) in enumerate(zip(tables, own, strict=True)):
                first = used[number]
                listed = lists.sizes > 0
                spans[indexes[listed]] = np.column_stack([lists.starts[:-1], lists.starts[1:]])[listed] + first
                values[first : first + len(lists.values)] = lists.values
                used[number] += len(lists.values)
        return [cls(spans, values[:count]) for (spans, values), count in zip(tables, used, strict=True)]

    def fetch(self, nodes: np.ndarray) -> Fetched:
        firsts, stops = self.spans.take(np.minimum(nodes, len(self.spans) - 1), axis=0).T.copy()
        self.values.flags.writeable = False  # numba compiles a kernel for each case
        return Fetched(firsts, stops, self.values)


@dataclass(frozen=True)
class MappedTables:
    """The first task on a host to need them writes them to `folder()`, and the last to finish removes them."""

    folder: Callable[[], Path]
    make: Callable[[], Iterable[Sequence[Rows]]]  # each range's rows, for each table
    nodes: int
    sizes: Sequence[LookupSizes]

    @contextmanager
    def open(self) -> Iterator[list[Lookup]]:
        folder = self.folder()
        with folder.with_suffix(".users").open("w") as users:
            fcntl.flock(users, fcntl.LOCK_SH)
            try:
                with folder.with_suffix(".writer").open("w") as writer:
                    fcntl.flock(writer, fcntl.LOCK_EX)
                    if not (folder / "whole").exists():
                        self._write(folder)
                arrays = (np.asarray(np.load(folder / f"{number}.npy", "r")) for number in count())
                yield [ArrayLookup(next(arrays), next(arrays)) for _ in self.sizes]
            finally:
                with suppress(BlockingIOError):
                    fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    (folder / "whole").unlink(missing_ok=True)
                    shutil.rmtree(folder, ignore_errors=True)

    def _write(self, folder: Path) -> None:
        folder.mkdir(0o700, exist_ok=True)
        files = (folder / f"{number}.npy" for number in count())

        def zeros(shape: tuple[int, int], kind: type) -> np.ndarray:
            """NumPy would write its own integers into the file's header in a form that it cannot read."""
            return open_memmap(next(files), "w+", kind, tuple(map(int, shape)))

        ArrayLookup.filled(self.nodes, self.sizes, self.make(), zeros)
        (folder / "whole").touch()


class Paging(NamedTuple):
    """A table's records lie end to end in pages. Each range of nodes fills pages of its own, and page 0 is zeros."""

    record: RowFormat
    nodes: int
    first_pages: np.ndarray  # of each range, and the end

    @classmethod
    def of(cls, record: RowFormat, nodes: int, most_records: Sequence[int]) -> "Paging":
        each = _records_a_page(record)
        return cls(record, nodes, 1 + starts_of([-(-most // each) for most in most_records]))

    @property
    def records_a_page(self) -> int:
        return _records_a_page(self.record)

    @property
    def page_words(self) -> int:
        return self.records_a_page * self.record.bytes // 4

    @property
    def bytes(self) -> int:
        return 4 * (self.nodes * _SPAN_WORDS + int(self.first_pages[-1]) * self.page_words)

    def specs(self, servers: int, replicas: int) -> list[StoreSpec]:
        """Of the table of each node's span of records, and of the table of pages."""
        shapes = (self.nodes, _SPAN_WORDS), (int(self.first_pages[-1]), self.page_words)
        return [
            StoreSpec(
                partitions=min(keys, servers),
                replicas=replicas,
                table=TableSpec(keys=keys, width=width, update="sum", workers=1, patience_seconds=1, opaque=True),
            )
            for keys, width in shapes
        ]


def _records_a_page(record: RowFormat) -> int:
    """A record is one byte, or whole words."""
    return max(1, PAGE_BYTES // record.bytes)


class TierLookup:
    def __init__(self, tier: "Tier", stores: Sequence[str], paging: Paging) -> None:
        from psembed.psserver.client.tables import Table

        self._spans, self._pages = (Table(tier, store) for store in stores)
        self._paging = paging

    def write(self, number: int, rows: Rows) -> None:
        """The rows of one range, by rising node. Writing them again changes nothing."""
        paging = self._paging
        (starts, values) = rows.lists
        first, stop = paging.first_pages[number : number + 2]
        pages = np.zeros((-(-len(values) // paging.records_a_page), paging.page_words), np.float32)
        assert len(pages) <= stop - first
        paging.record.view(pages)[: len(values)] = values
        spans = (np.column_stack([starts[:-1], starts[1:]]) + first * paging.records_a_page)[rows.lists.sizes > 0]
        self._pages.write(range(first, first + len(pages)), pages)
        self._spans.write(rows.nodes[rows.lists.sizes > 0], spans.view(np.float32))

    def fetch(self, nodes: np.ndarray) -> Fetched:
        paging = self._paging
        each = self._paging.records_a_page
        distinct, positions = np.unique(nodes, return_inverse=True)
        known = (distinct >= 0) & (distinct < paging.nodes)
        spans = np.zeros((len(distinct), 2), np.int64)
        spans[known] = self._spans.read(distinct[known]).view(np.int64)
        firsts = spans[:, 0]
        sizes = spans[:, 1] - spans[:, 0]
        counts = -(-spans[:, 1] // each) - firsts // each
        pages = np.union1d(0, np.arange(counts.sum()) + (firsts // each - starts_of(counts)[:-1]).repeat(counts))
        firsts = np.searchsorted(pages, firsts // each) * each + firsts % each
        return Fetched(firsts[positions], (firsts + sizes)[positions], self._read(pages))

    def whole(self) -> ArrayLookup:
        spans = self._spans.read(range(self._paging.nodes)).view(np.int64)
        return ArrayLookup(np.vstack([spans, [0, 0]]), self._read(range(self._paging.first_pages[-1])))

    def _read(self, pages: np.ndarray | range) -> np.ndarray:
        values = self._paging.record.view(self._pages.read(pages))
        values.flags.writeable = False
        return values


@dataclass(frozen=True)
class TierTables:
    connect: Callable[[], AbstractContextManager["Tier"]]
    tables: list[tuple[list[str], Paging]]
    copied_bytes: int

    @contextmanager
    def open(self) -> Iterator[list[Lookup]]:
        with self.connect() as tier:
            lookups = [(TierLookup(tier, *table), table[1].bytes) for table in self.tables]
            yield [lookup.whole() if size <= self.copied_bytes else lookup for lookup, size in lookups]

    def write(self, number: int, rows: Sequence[Rows]) -> None:
        with self.connect() as tier:
            for table, own in zip(self.tables, rows, strict=True):
                TierLookup(tier, *table).write(number, own)


class TierSpace(NamedTuple):
    """A job on a tier, in which to make look-up tables."""

    job: "Job"
    connect: Callable[[], AbstractContextManager["Tier"]]  # in a task
    replicas: int

    @contextmanager
    def tables(self, pagings: Sequence[Paging]) -> Iterator[TierTables]:
        servers = sum(not server.draining for server in self.job.tier.status().map.servers)
        stores = [
            [
                self.job.create_store(f"rows-{uuid.uuid4().hex[:8]}", spec)
                for spec in paging.specs(servers, self.replicas)
            ]
            for paging in pagings
        ]
        yield TierTables(self.connect, list(zip(stores, pagings, strict=True)), COPIED_BYTES)
        for store in chain(*stores):
            self.job.drop_store(store)
