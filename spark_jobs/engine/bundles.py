"""Shuffling rows in bundles. Spark spends about a microsecond on each row that it moves, however small the row.

A bundle is one Spark row that holds many rows: each of their columns as bytes. Its rows are of one *bucket*, which a
task gets whole, and of one *part* of that. A task takes its bucket a few parts at a time, to bound its memory.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from psembed.spark_jobs.engine.tasks import Batches, partition_numbers

PARTS = 32  # a power of 2
FIRST_PART = -1  # comes before the others, and is never joined with them
BUNDLE_BYTES = 64 << 10  # Spark hands a task 10,000 rows at once, whatever their size
GROUP_BYTES = 64 << 20  # of the rows that a task works on at once, unless one part has more


def bundle_fields(schema: pa.Schema) -> list[str]:
    """The binary columns of a bundle of such rows. Their values are numbers or bytes, and never null."""
    return [*schema.names, *(f"{field.name}_sizes" for field in schema if field.type == pa.binary())]


def bundle_schema(*schemas: pa.Schema) -> str:
    names = dict.fromkeys(name for schema in schemas for name in bundle_fields(schema))
    return ", ".join(["bucket long", "part int", *(f"`{name}` binary" for name in names)])


def in_groups(batches: Batches) -> Iterator[pa.Table]:
    """Ordinary batches, joined into tables that are worth bundling."""
    held, size = [], 0
    for batch in batches:
        held.append(batch)
        if (size := size + batch.nbytes) >= GROUP_BYTES // 2:
            yield pa.Table.from_batches(held)
            held, size = [], 0
    if held:
        yield pa.Table.from_batches(held)


def bundled(rows: pa.Table, buckets: int, parts: np.ndarray | int) -> dict[str, pa.Array]:
    """The columns of the bundles. A row's bucket follows from its `key`."""
    groups = rows["key"].to_numpy() % buckets * (PARTS + 1) + (parts - FIRST_PART)
    order = np.argsort(groups.astype(np.min_scalar_type(buckets * (PARTS + 1))), kind="stable")  # a radix sort if short
    values, sizes = {}, {}
    for name, column in zip(rows.column_names, (column.combine_chunks() for column in rows.columns), strict=True):
        if column.type == pa.binary():
            values[name] = _offsets_and_bytes(column.take(order))
            sizes[f"{name}_sizes"] = np.diff(values[name][0])
        else:
            sizes[name] = column.to_numpy().take(order)
    row_bytes = sum(numbers.itemsize for numbers in sizes.values())
    ends = np.arange(0, (len(groups) + 1) * row_bytes, row_bytes) + sum(offsets for offsets, _ in values.values())
    full = np.searchsorted(ends, np.arange(0, ends[-1], BUNDLE_BYTES))
    bounds = np.unique(np.r_[0, np.cumsum(np.bincount(groups)), full])
    bucket, part = np.divmod(groups[order[bounds[:-1]]], PARTS + 1)
    return {
        "bucket": pa.array(partition_numbers(buckets)[bucket]),
        "part": pa.array(part + FIRST_PART, pa.int32()),
        **{name: _binary(offsets[bounds], data) for name, (offsets, data) in values.items()},
        **{name: _binary(bounds * numbers.itemsize, numbers) for name, numbers in sizes.items()},
    }


def unbundled(bundles: pa.RecordBatch | pa.Table, schema: pa.Schema) -> pa.Table:
    def joined(name: str) -> np.ndarray:
        chunks = getattr(bundles[name], "chunks", [bundles[name]])
        return np.concatenate([_offsets_and_bytes(chunk)[1] for chunk in chunks])

    columns = [
        _binary(np.r_[0, np.cumsum(joined(f"{field.name}_sizes").view(np.int32))], joined(field.name))
        if field.type == pa.binary()
        else joined(field.name).view(field.type.to_pandas_dtype())
        for field in schema
    ]
    return pa.table(columns, schema=schema)


def padded(columns: dict[str, pa.Array] | pa.Table, schema: pa.Schema) -> Batches:
    """Batches of `schema`, with nulls in the columns that are not given."""
    table = pa.table(columns)
    given = [table[f.name] if f.name in table.column_names else pa.nulls(len(table), f.type) for f in schema]
    yield from pa.table(given, schema=schema).to_batches()


def shuffled(bundles: DataFrame, buckets: int) -> DataFrame:
    return bundles.repartition(buckets, "bucket").sortWithinPartitions("bucket", "part")


def by_bucket(batches: Batches) -> Iterator[Iterator[pa.Table]]:
    """Of a `shuffled` partition: each bucket's bundles, in groups of whole parts."""
    for _, parts in groupby(_parts(batches), itemgetter(0)):
        yield _groups(parts)


def _parts(batches: Batches) -> Iterator[tuple[int, int, pa.RecordBatch]]:
    for batch in batches:
        buckets, parts = batch["bucket"].to_numpy(), batch["part"].to_numpy()
        firsts = np.flatnonzero(np.diff(buckets, prepend=-1) | np.diff(parts, prepend=PARTS))
        for first, end in zip(firsts, [*firsts[1:], len(batch)], strict=False):
            yield buckets[first], parts[first], batch[first:end]


def _groups(pieces: Iterable[tuple[int, int, pa.RecordBatch]]) -> Iterator[pa.Table]:
    held: list[pa.RecordBatch] = []
    for part, own in groupby(pieces, itemgetter(1)):
        held += [bundles for _, _, bundles in own]
        if part == FIRST_PART or sum(bundles.nbytes for bundles in held) >= GROUP_BYTES:
            yield pa.Table.from_batches(held)
            held = []
    if held:
        yield pa.Table.from_batches(held)


def _binary(offsets: np.ndarray, data: np.ndarray) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)


def _offsets_and_bytes(column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    column = column.cast(pa.binary())  # a cluster may have Spark send large_binary
    _, offsets, data = column.buffers()
    offsets = np.frombuffer(offsets, np.int32, len(column) + 1, 4 * column.offset)
    return offsets - offsets[0], np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
