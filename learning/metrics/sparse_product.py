"""The largest entries in each row of a product of sparse matrices: the step that the neighbourhood baselines share.

A matrix is a table with a row for each of its own: `key`, and the lists `others` (its columns' keys) and `values`.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array

PATHS_AT_ONCE = 4_000_000


def top_product(left: pa.Table, right: pa.Table, keep: int) -> Iterator[pa.RecordBatch]:
    """The rows of left @ right, each cut to its `keep` largest entries, in falling order.

    A row never gets its own key, nor any of its `others`. So an entry of 0 in `left` rules that column out.
    """
    tables = left, right
    named = [table["key"].to_numpy() for table in tables] + [_flat(table, "others") for table in tables]
    keys = np.unique(np.concatenate(named))
    first, second = (_square(table, keys) for table in tables)
    rows, ruled_out = np.searchsorted(keys, named[0]), np.zeros(len(keys), bool)
    paths = ((first != 0) @ np.diff(second.indptr).astype(np.int64))[rows].cumsum()
    for part in np.split(rows, np.flatnonzero(np.diff(paths // PATHS_AT_ONCE)) + 1):
        product, others, values = first[part] @ second, [], []
        for position, row in enumerate(part):
            columns, sums = _row(product, position)
            own = np.append(_row(first, row)[0], row)
            ruled_out[own] = True
            best = np.flatnonzero(~ruled_out[columns])
            ruled_out[own] = False
            if len(best) > keep:
                best = best[sums[best] >= np.partition(sums[best], -keep)[-keep]]
            best = best[np.lexsort((columns[best], -sums[best]))[:keep]]
            others.append(keys[columns[best]])
            values.append(sums[best])
        lists = pa.array(others, pa.list_(pa.int64())), pa.array(values, pa.list_(pa.float32()))
        yield pa.RecordBatch.from_arrays([keys[part], *lists], ["key", "others", "values"])


def _flat(table: pa.Table, name: str) -> np.ndarray:
    return table[name].combine_chunks().flatten().to_numpy()


def _square(table: pa.Table, keys: np.ndarray) -> csr_array:
    """With a row and a column for each of the sorted `keys`. Zeros stay stored."""
    rows = np.searchsorted(keys, table["key"].to_numpy())[table["others"].combine_chunks().value_parent_indices()]
    columns = np.searchsorted(keys, _flat(table, "others"))
    return csr_array((_flat(table, "values"), (rows, columns)), (len(keys), len(keys)))


def _row(matrix: csr_array, row: int) -> tuple[np.ndarray, np.ndarray]:
    span = slice(*matrix.indptr[row : row + 2])
    return matrix.indices[span], matrix.data[span]
