"""From links, which name nodes by key, to the entries of adjacency lists, which name them by index.

A bucket knows the indexes of its own nodes alone. So each link first gets its own node's index, and then goes to the
bucket of the other node, in whose list it is an entry.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


class BucketLists:
    def __init__(self, nodes: pa.Table) -> None:
        """`nodes` has the `key`, `index` and `sink` of each node in the bucket."""
        self._keys, self._indexes = nodes["key"].combine_chunks(), nodes["index"].to_numpy()
        self._sinks, self._filled = nodes["sink"].to_numpy().astype(np.bool_), np.zeros(len(nodes), np.int64)

    def mirrored(self, links: pa.Table) -> pa.Table:
        """Each link as its other node sees it, with `neighbour` for the index of this one."""
        columns = {"key": links["other"], "neighbour": self._indexes[self._rows(links)]}
        weights = [name for name in ("outward", "inward") if name in links.column_names]
        return pa.table(columns | dict(zip(weights, links.select(weights[::-1]).columns, strict=True)))

    def entries(self, links: pa.Table) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The arguments of `push_entries`, from mirrored links. A later call must have only higher neighbours."""
        rows, neighbours = self._rows(links).astype(np.int64), links["neighbour"].to_numpy()
        weights = links["outward"].to_numpy() if "outward" in links.column_names else np.ones(len(rows))
        if "inward" in links.column_names:
            weights = np.where(self._sinks[rows], links["inward"].to_numpy(), weights)
            rows, neighbours, weights = rows[weights > 0], neighbours[weights > 0], weights[weights > 0]
        order, counts = np.argsort(rows << 32 | neighbours), np.bincount(rows, minlength=len(self._filled))
        places = np.arange(len(rows)) + np.repeat(self._filled - (np.cumsum(counts) - counts), counts)
        self._filled += counts
        return np.repeat(self._indexes, counts), places, neighbours[order], weights[order]

    def _rows(self, links: pa.Table) -> np.ndarray:
        return pc.index_in(links["key"], self._keys).to_numpy()
