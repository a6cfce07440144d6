"""`OUT/erased.json`, which lists erased nodes by salted hashes, and taking those nodes out of a run's tables.

Each addition gives the list a new `revision`, and a run's manifest names the revision that the run is clean of. So an
erasure is unfinished in every other run, be it interrupted, or restored from a backup since.
"""

import base64
import hashlib
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from psembed.errors import BusyError, NotFoundError, require
from psembed.runs.layout import ERASED, Run
from psembed.runs.manifest import Manifest, Record, checksum
from psembed.runs.storage import Location

FORMAT = 1
NOTICE_SECONDS = 2.0  # that `erase` gives a following service to see a new revision
_HASH = np.dtype("<u8")
_HEAD_BYTES = 128
NO_INDEXES = np.zeros(0, np.int32)

Column: TypeAlias = pa.Array | pa.ChunkedArray

_NODE_COLUMNS = {"id": "type", "src": "src_type", "dst": "dst_type"}


class _Hashes(Record):
    type: str | None
    base64: str


class _Stored(Record):
    crc32: int = 0
    format: int
    revision: str
    salt: str
    hashes: list[_Hashes]

    @classmethod
    def _migrated(cls, file: Location, stored: Any) -> Any:
        if not isinstance(stored, dict):
            raise ValueError
        version = stored.get("format", FORMAT)
        require(version == FORMAT, f"{file} has format {version}, and this psembed reads {FORMAT}; upgrade psembed")
        if stored.pop("crc32", None) != checksum(stored):
            raise ValueError
        return stored


@dataclass(frozen=True)
class Erased:
    """Tasks are sent it. It is false if it lists nobody."""

    revision: str | None = None  # None where nothing was ever erased
    salt: bytes = b""
    hashes: Mapping[str | None, np.ndarray] = field(default_factory=dict)  # rising, by type; None is every type

    @classmethod
    def of(cls, out: Location) -> Self:
        if not (out / ERASED).exists():
            return cls()
        stored = _Stored.load(out / ERASED, "; restore it from a backup, or delete it and erase its ids again")
        hashes = {own.type: np.frombuffer(base64.b64decode(own.base64), _HASH) for own in stored.hashes}
        return cls(stored.revision, bytes.fromhex(stored.salt), hashes)

    def save(self, out: Location) -> None:
        hashes = [
            {"type": kind, "base64": base64.b64encode(own.tobytes()).decode()} for kind, own in self.hashes.items()
        ]
        stored = {"format": FORMAT, "revision": self.revision, "salt": self.salt.hex(), "hashes": hashes}
        _Stored.model_validate({"crc32": checksum(stored), **stored}).save(out / ERASED)

    def __len__(self) -> int:
        return sum(map(len, self.hashes.values()))

    def holds(self, ids: Column, types: Column | str | None = None) -> np.ndarray:
        """For each node. `types` is a column, or the type of all."""
        found = np.zeros(len(ids), np.bool_)
        if not self:
            return found
        hashes = self._hashed(ids)
        for kind, listed in self.hashes.items():
            equal = listed[np.searchsorted(listed, hashes).clip(max=len(listed) - 1)] == hashes
            found |= equal & (kind is None or _are(types, kind))
        return found

    def among(self, rows: pa.Table | pa.RecordBatch, id_column: str = "id", type_column: str = "type") -> np.ndarray:
        return self.holds(rows[id_column], rows[type_column] if type_column in rows.column_names else None)

    def plus(self, nodes: pa.Table) -> Self:
        """`nodes` has `id`, and `type`, which is null for an id that is meant in every type."""
        if not len(nodes := nodes.filter(~self.among(nodes))):
            return self
        salted = replace(self, revision=secrets.token_hex(8), salt=self.salt or secrets.token_bytes(16))
        hashes = dict(self.hashes)
        for kind in nodes["type"].unique().to_pylist():
            added = salted._hashed(nodes["id"].filter(_are(nodes["type"], kind)))
            hashes[kind] = np.union1d(hashes.get(kind, added), added)
        return replace(salted, hashes=hashes)

    def minus(self, nodes: pa.Table) -> Self:
        """The runs are as clean of what is left, so the revision stays."""
        lifted = self._hashed(nodes["id"])
        untyped = _are(nodes["type"], None)
        left = {
            kind: np.setdiff1d(own, lifted[untyped | _are(nodes["type"], kind)]) for kind, own in self.hashes.items()
        }
        return replace(self, hashes={kind: own for kind, own in left.items() if len(own)})

    def is_unfinished_in(self, manifest: Manifest) -> bool:
        return self.revision not in (None, manifest.erased)

    def require_finished(self, run: Run, manifest: Manifest) -> None:
        if self.is_unfinished_in(manifest):
            raise BusyError(
                f"an erasure from run {run.id} is unfinished; if none is running, finish it with "
                f"`psembed erase {run.out}`"
            )

    def require_not_lost(self, out: Location, manifest: Manifest) -> None:
        require(
            self.revision or not manifest.erased,
            f"nodes were erased from run {manifest.run_id}, and {out / ERASED}, which keeps them out, is missing; "
            "restore it, or erase those ids again",
        )

    def _hashed(self, ids: Column) -> np.ndarray:
        """BLAKE2b of each id as text, with the salt and a digest of 8 bytes."""
        texts = ids.cast(pa.string()).fill_null("").cast(pa.binary())
        distinct = texts.unique()
        digests = [hashlib.blake2b(text, digest_size=8, salt=self.salt).digest() for text in distinct.to_numpy(False)]
        return np.frombuffer(b"".join(digests), _HASH)[np.asarray(pc.index_in(texts, distinct), np.int64)]


NOBODY = Erased()


def head_of(out: Location) -> bytes:
    """The start of the list, which has its checksum, and so changes whenever the list does."""
    try:
        with (out / ERASED).reading() as file:
            return bytes(file.read(_HEAD_BYTES))
    except NotFoundError:
        return b""


def _are(types: Column | str | None, kind: str | None) -> Any:
    if types is None or isinstance(types, str):
        return types == kind
    texts = types.cast(pa.string())
    return np.asarray(texts.is_null() if kind is None else pc.equal(texts, kind).fill_null(False), np.bool_)


@dataclass(frozen=True)
class Erasure:
    """Tasks are sent it."""

    erased: Erased
    indexes: np.ndarray  # of those nodes in one run, in rising order

    def clean(self, file: Location, draft: Location, further: Callable[[pa.Table], pa.Table] | None = None) -> bool:
        """Drop the rows that name an erased node, and clean the rest `further`. If that changes it, write `draft`."""
        with file.reading_parquet() as parquet:
            gone = self.named_in(parquet)
            known = {"index", *_NODE_COLUMNS, *_NODE_COLUMNS.values()} & set(parquet.schema_arrow.names)
            require(known or further, f"{file} is of a table that this psembed does not know; upgrade psembed")
            if not (gone.any() or further):
                return False
            rows = parquet.read()
            plain = len(rows) > 0 and parquet.metadata.row_group(0).column(0).compression == "UNCOMPRESSED"
        cleaned = rows.filter(~gone)
        cleaned = further(cleaned) if further else cleaned
        if len(cleaned) == len(rows) and cleaned.equals(rows):
            return False
        with draft.writing_parquet(cleaned.schema, plain) as writer:
            writer.write_table(cleaned, max(1, (16 << 20) * len(cleaned) // max(1, cleaned.nbytes)))
        return True

    def named_in(self, parquet: pq.ParquetFile) -> np.ndarray:
        """For each row, whether it names an erased node."""
        names = parquet.schema_arrow.names
        rows = parquet.read([name for name in names if name in ("index", *_NODE_COLUMNS, *_NODE_COLUMNS.values())])
        gone = np.zeros(parquet.metadata.num_rows, np.bool_)
        for column in {"index", *_NODE_COLUMNS} & set(names):
            if column == "index" or "mirror" in names:
                gone |= np.isin(rows[column].to_numpy(), self.indexes)
            else:
                gone |= self.erased.among(rows, column, _NODE_COLUMNS[column])
        return gone


def find(erased: Erased, file: Location) -> tuple[int, pa.Table]:
    """Of a file of nodes: how many it has, and the `id`, and any `type` and `index`, of those that are erased."""
    with file.reading_parquet() as parquet:
        nodes = parquet.read([name for name in ("index", "id", "type") if name in parquet.schema_arrow.names])
    return len(nodes), nodes.filter(erased.among(nodes))


def names_any(erased: Erased, file: Location) -> bool:
    """Whether a file of any table has an erased id."""
    with file.reading_parquet() as parquet:
        return "mirror" not in parquet.schema_arrow.names and bool(Erasure(erased, NO_INDEXES).named_in(parquet).any())


def recounted(graph_files: list[Location], nodes: pa.Table) -> pa.Table:
    """A range's nodes, with `outward` and `inward` as its cleaned files of `graph/` give them."""
    parts = []
    for file in graph_files:
        with file.reading_parquet() as parquet:
            parts.append(parquet.read(["src", "dst", "mirror"]))
    if not parts:
        return nodes
    counts = pa.concat_tables(parts).group_by(["src", "mirror"]).aggregate([("dst", "count_distinct")])
    for name, mirror in ("outward", False), ("inward", True):
        own = counts.filter(pc.field("mirror") == mirror)
        found = own["dst_count_distinct"].take(pc.index_in(nodes["index"], own["src"].combine_chunks()))
        nodes = nodes.set_column(
            nodes.column_names.index(name), nodes.schema.field(name), found.fill_null(0).cast(pa.int32())
        )
    return nodes
