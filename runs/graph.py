"""A run's graph on the indexes of its vectors: the tables `nodes/` and `graph/`, and reading them a range at a time.

The indexes are cut into ranges. The files `part-0000K-*.parquet` of a table hold range K, and are read in the order of
their names. `nodes/` and `embeddings/` then have the same nodes in the same order, by rising index. `graph/` has each
input row twice, once under each of its ends, by rising `src` and then `dst`.
"""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from psembed.errors import BusyError, InputError, require
from psembed.runs.layout import Run, require_whole
from psembed.runs.manifest import Manifest, Role, Weighting
from psembed.runs.storage import DirectLocation

NODES = "nodes"
GRAPH = "graph"
EMBEDDINGS = "embeddings"
LIGHTEST = 1e-300  # that an edge's weight decays to

# A table leaves out `type`, `weight`, `time` and `event` where the input has none. `id` has the input's type.
NODE_COLUMNS = {
    "index": pa.int32(),
    "id": None,
    "type": pa.string(),
    "outward": pa.int32(),  # distinct neighbours, in the rows whose source it was
    "inward": pa.int32(),
    "is_source": pa.bool_(),  # of some row, even if that has since left or been erased
    "retained": pa.bool_(),
}
ROW_COLUMNS = {
    "src": pa.int32(),
    "dst": pa.int32(),
    "mirror": pa.bool_(),  # `src` was the input's destination
    "held_out": pa.bool_(),  # the model that was scored had not seen the row; the published one has
    "weight": pa.float64(),  # as in the input
    "time": pa.float64(),
    "event": pa.string(),
}
NO_ROWS = pa.schema(ROW_COLUMNS).empty_table().select(["src", "dst", "mirror", "held_out"])


class Block(NamedTuple):
    """One range of a graph. Its indexes have gaps where nodes were erased."""

    number: int
    nodes: pa.Table
    rows: pa.Table


def are_disliked(ratings: np.ndarray, dislike: float, unrated: bool) -> np.ndarray:
    return np.asarray((ratings <= dislike) & ((ratings > 0) | (not unrated)))


def have_role(rows: pa.Table, weighting: Weighting, role: Role) -> np.ndarray:
    """A disliked row is negative, whatever its kind."""
    found = np.zeros(len(rows), bool)
    if "event" in rows.column_names and (kinds := [kind for kind, own in weighting.roles.items() if own == role]):
        found = pc.is_in(rows["event"], pa.array(kinds)).to_numpy()
    if role == "negative" and weighting.dislike is not None and "weight" in rows.column_names:
        found = found | are_disliked(rows["weight"].to_numpy(), weighting.dislike, weighting.unrated)
    return found


def training_weights(rows: pa.Table, weighting: Weighting) -> np.ndarray:
    """What each row weighs before repeats are merged: weight * 2^(-age / half-life). One of 0 trains nothing."""
    weights = rows["weight"].to_numpy() if "weight" in rows.column_names else np.ones(len(rows))
    if weighting.zero is not None:
        weights = np.where(weights > 0, weights, weighting.zero)
    if weighting.roles or weighting.dislike is not None:
        weights = np.where(have_role(rows, weighting, "context"), weights * weighting.context, weights)
        weights[have_role(rows, weighting, "negative")] = 0
    if weighting.half_life is not None:
        with np.errstate(under="ignore"):
            decayed = weights * 0.5 ** ((weighting.now - rows["time"].to_numpy()).clip(0) / weighting.half_life)
        weights = np.where(weights > 0, decayed.clip(LIGHTEST), 0)
    return weights


def files_by_range(paths: Iterable[str], *tables: str) -> dict[int, list[str]]:
    """Those of a run's files that hold these tables, in their order."""
    found = defaultdict(list)
    for path in sorted(paths):
        if (match := re.fullmatch(r"([^/]+)/part-(\d+)-.*\.parquet", path)) and match[1] in tables:
            found[int(match[2])].append(path)
    return dict(found)


class RunRanges:
    """The tables of a run by ranges. Before format 4, a range is a file of `embeddings/`, which gives its nodes too.

    Each file is checked before it is read. A task can be sent this, with the files if only Hadoop reaches them.
    """

    def __init__(self, run: Run, manifest: Manifest) -> None:
        self.run = run
        self.manifest = manifest
        self._has_graph = manifest.holds(GRAPH)
        self._files: dict[str, dict[int, list[str]]] = {}
        if manifest.graph:
            self.bounds = np.array(manifest.graph.bounds)
            return
        require_whole(run, manifest, EMBEDDINGS)
        names = sorted(name for name in (run.folder / EMBEDDINGS).sizes() if name.endswith(".parquet"))
        counts = run.folder.row_counts([f"{EMBEDDINGS}/{name}" for name in names if name[0] not in "._"])
        self._old_files = [path for path, count in counts.items() if count]
        self.bounds = np.cumsum([0, *filter(None, counts.values())])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | ({} if isinstance(self.run.out, DirectLocation) else {"run": None})

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def paths(self, number: int, *tables: str) -> list[str]:
        """Those that `read` opens. For a range that has no file, that is another's, for its schema."""
        if not self.manifest.graph:
            return [self._old_files[number]]
        return [path for files in map(self._files_of, tables) for path in files.get(number) or files[min(files)][:1]]

    def read(
        self, number: int, table: str, columns: Sequence[str] | None = None, contents: Mapping[str, bytes] | None = None
    ) -> pa.Table:
        """One range of any table that is stored by ranges. `contents` has its files, if they have been fetched."""
        if table == GRAPH and not self._has_graph:
            return NO_ROWS
        if not self.manifest.graph:
            return self._read_old(number, table, columns, contents)
        rows = pa.concat_tables(self._read_file(table, path, columns, contents) for path in self.paths(number, table))
        return rows if number in self._files_of(table) else rows.slice(0, 0)

    def _files_of(self, table: str) -> dict[int, list[str]]:
        if table not in self._files:
            self._files[table] = files_by_range(self.manifest.files or (), table)
        require(self._files[table], f"run {self.manifest.run_id} has no table {table!r}")
        return self._files[table]

    def _read_file(
        self, table: str, path: str, columns: Sequence[str] | None, contents: Mapping[str, bytes] | None
    ) -> pa.Table:
        assert self.manifest.files
        try:
            content = contents[path] if contents else (self.run.folder / path).read()
        except FileNotFoundError:
            content = b""
        if zlib.crc32(content) not in (version.crc32 for version in self.manifest.files[path].versions):
            require(not contents, f"{path} of run {self.manifest.run_id} is damaged, or was changed as it was read")
            require_whole(self.run, self.manifest, table)
            raise BusyError(f"run {self.run.id} in {self.run.out} was changed while it was being read; try again")
        return pq.ParquetFile(pa.BufferReader(content)).read(columns)

    def _read_old(
        self, number: int, table: str, columns: Sequence[str] | None, contents: Mapping[str, bytes] | None
    ) -> pa.Table:
        path = self._old_files[number]
        keys = ["id", "type"] if self.manifest.typed else ["id"]
        try:
            file = pq.ParquetFile(pa.BufferReader(contents[path] if contents else (self.run.folder / path).read()))
            rows = file.read(keys if table == NODES else columns)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"a file of the run, {path}, is damaged: {error}") from None
        if table != NODES:
            return rows
        none = np.zeros(len(rows), np.int32)
        added = {"index": np.arange(*self.bounds[number : number + 2], dtype=np.int32)}
        added |= dict.fromkeys(["is_source", "retained"], none.astype(bool))
        return pa.table(dict(zip(keys, rows.columns, strict=True)) | added | {"outward": none, "inward": none})
