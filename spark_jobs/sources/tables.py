"""The table that every format is opened as, the batches that it yields, and the account of their rows."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from operator import add
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from psembed.errors import InputError
from psembed.spark_jobs.sources.cells import mask, trimmed

MAX_ID_BYTES = 4096
MIN_WEIGHT = 1e-300
MAX_WEIGHT = 1e300
SAMPLE_ROWS = 200
BATCH_ROWS = 1 << 17
PIECE_BYTES = 64 << 20  # of a file, for one task
TEXT = pa.string()

# A row is kept, or has one of these verdicts.
NOT_ROWS = ("blank", "comment", "header")
LEFT_OUT = ("before_since", "from_until_on", "no_neighbours", "first_in_sequence", "erased")
_QUOTES = 'pass --quotes none if quotes are plain text, or --quotes backslash if one inside a field is written \\"'
BAD = {  # what such a row has, and what to do
    "open_quote": ("a quote left open", f"close it, or {_QUOTES}"),  # never dropped: it casts doubt on other rows
    "broken_quotes": ("a broken quote", _QUOTES),
    "wrong_field_count": ("too few or too many fields", ""),
    "comment_or_edge": (
        "the form of both a comment and an edge",
        "start a comment with ##, and quote an id that starts with # or %",
    ),
    "invalid_json": ("something other than one JSON object", ""),
    "punctuated_list": ("punctuation between ids", "separate all ids alike, and name a separator with --delimiter"),
    "no_list": ("no list of ids or labels that can be parsed", 'check its syntax; a list is like ["a", "b"]'),
    "empty_step": ("a null or empty id", ""),
    "wrong_types": ("types that do not match its ids", ""),
    "outside_matrix": ("a row or column outside the matrix", ""),
    "empty_id": ("an empty id", ""),
    "long_id": (f"an id longer than the limit of {MAX_ID_BYTES:,} bytes", ""),
    "unreadable_time": (
        "a missing or unreadable time",
        "give the spelling with --time-format, such as dd/MM/yyyy or 'M/d/yyyy H:mm:ss', or pass --time none",
    ),
    "comma_in_weight": ("a comma in the weight", "pass --decimal-comma if 1,5 means 1.5, or else --thousands-comma"),
    "unreadable_weight": ("a weight that is missing or not a finite number", "--weight none ignores all weights"),
    "negative_weight": ("a negative weight", "--weight none ignores all weights"),
    "extreme_weight": (f"a weight that is infinite or outside {MIN_WEIGHT:g} to {MAX_WEIGHT:g}", ""),
    "total_row": ("a total in place of an id", ""),
    "untyped_node": ("a node without a type", ""),
    "unreadable_label": (
        "a label that is missing, or is not 0, 1, true, false, yes or no",
        "for other labels, name the one to predict with --positive",
    ),
    "unreadable_number": (
        "something other than a finite number in a numeric column",
        "pass --decimal-comma if 1,5 means 1.5, or --thousands-comma, "
        "or fit with the column in --categorical or --ignore",
    ),
}
VERDICTS = ("kept", *NOT_ROWS, *LEFT_OUT, *BAD)


class Field(NamedTuple):
    """A column. In JSON Lines every cell is text, whatever its `type`."""

    name: str
    position: int
    type: pa.DataType = TEXT


class Figures(dict[str, Any]):
    """What a pass has found, by name. Each figure is small, and comes with the function that merges two of it."""

    def __init__(self) -> None:
        self.merges: dict[str, Callable[[Any, Any], Any]] = {}

    def note(self, name: str, value: Any, merge: Callable[[Any, Any], Any] = add) -> None:
        self[name] = merge(self[name], value) if name in self else value
        self.merges[name] = merge

    def absorb(self, other: "Figures") -> None:
        for name, value in other.items():
            self.note(name, value, other.merges[name])


class Batch:
    """Some rows of a table: the wanted columns by position, and the `lines` of text that they came from."""

    def __init__(self, size: int, columns: dict[int, pa.Array], lines: pa.Array | None = None) -> None:
        self.columns = columns
        self.lines: Any = lines
        self.file: str | None = None
        self.verdicts = np.zeros(size, np.uint8)  # positions in VERDICTS
        self.figures = Figures()

    def __len__(self) -> int:
        return len(self.verdicts)

    def __getitem__(self, column: Field) -> pa.Array:
        return self.columns[column.position]

    def judge(self, verdict: str, where: np.ndarray) -> None:
        """A row's first verdict counts."""
        if where.any():
            self.verdicts[where & (self.verdicts == 0)] = VERDICTS.index(verdict)

    def judged(self, *verdicts: str) -> np.ndarray:
        return np.isin(self.verdicts, list(map(VERDICTS.index, verdicts)))

    def kept(self, **columns: Any) -> pa.Table:
        return pa.table(columns).filter(self.verdicts == 0) if self.verdicts.any() else pa.table(columns)

    def ids(self, column: Field, kind: pa.DataType = TEXT) -> pa.Array:
        """The column as ids of this type. Rows without a good one are judged."""
        ids = self[column]
        if pa.types.is_floating(ids.type):  # as pandas has whole numbers once one is missing
            values = ids.to_numpy(zero_copy_only=False)
            inexact = np.isinf(values) | (np.floor(values) < values) | (np.spacing(np.abs(values)) > 1)
            if inexact.any():
                raise InputError(f"column {column.name!r} holds {values[inexact][0]}, and ids are strings or integers")
            ids = pa.array(values, from_pandas=True).cast(pa.int64())
        ids = ids.cast(kind)
        self.judge("empty_id", is_blank(ids))
        if kind == TEXT:
            self.judge("long_id", mask(pc.greater(pc.binary_length(ids), MAX_ID_BYTES)))
        return ids

    def declare(self, schema: pa.Schema) -> None:
        """The types of the good rows. They may be handed on in a smaller form that can be cast to these."""
        kinds = (kind.value_type if pa.types.is_dictionary(kind) else kind for kind in schema.types)
        self.figures.note("schema", pa.schema(zip(schema.names, kinds, strict=True)), _common_schema)

    def account(self) -> Figures:
        """The figures, with `counts` of the verdicts, and under each bad one's name its first rows."""
        counts = +Counter(dict(zip(VERDICTS, np.bincount(self.verdicts).tolist(), strict=False)))
        self.figures.note("counts", counts)
        for verdict in counts.keys() & BAD.keys():
            rows = np.flatnonzero(self.judged(verdict))[:3]
            self.figures.note(
                verdict, [(self.file, self._shown(row)) for row in rows], lambda some, more: (some + more)[:3]
            )
        return self.figures

    def _shown(self, row: int) -> str:
        cells = (column[row] for column in ([self.lines] if self.lines is not None else self.columns.values()))
        text = ",".join(str(cell) if cell.is_valid else "null" for cell in cells)[:100]
        return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _common_schema(one: pa.Schema, other: pa.Schema) -> pa.Schema:
    return pa.schema(own if own == its else own.with_type(TEXT) for own, its in zip(one, other, strict=True))


def is_blank(cells: pa.Array) -> np.ndarray:
    if cells.type != TEXT:
        return mask(cells.is_null())
    return ~mask(pc.and_not(pc.greater(pc.binary_length(cells), 0), pc.ascii_is_space(cells)))


class File(NamedTuple):
    """A data file, or the piece of it from `start` to `end`."""

    path: str
    end: int
    splittable: bool = False
    constants: Mapping[int, pa.Scalar] = {}  # by position: the columns that its folders, or a table's log, give
    start: int = 0

    def completed(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            batch.file = self.path.rpartition("/")[2] or None
            batch.columns |= {position: pa.repeat(value, len(batch)) for position, value in self.constants.items()}
            yield batch


class Source(Protocol):
    def tasks(self, fields: Sequence[Field], whole: bool) -> Sequence[Callable[[], Iterator[Batch]]]:
        """For this process to run. With `whole`, no file is split."""

    def first_rows(self, fields: Sequence[Field]) -> Iterator[Batch]: ...


@dataclass(frozen=True)
class Files:
    """A source that Python opens by itself, here or in a task."""

    files: Sequence[File]
    read: Callable[[File, Sequence[Field]], Iterator[Batch]]

    def tasks(self, fields: Sequence[Field], whole: bool, size: int = 0) -> list[Callable[[], Iterator[Batch]]]:
        """Each reads about `size` bytes: a piece of a large file, or several small ones."""
        size = size or PIECE_BYTES
        groups: dict[int, list[File]] = {}
        done = 0
        for file in self.files:
            cuts = [*(range(0, file.end, size) if file.splittable and not whole else [0]), file.end]
            for start, end in pairwise(cuts):
                groups.setdefault(done // size, []).append(file._replace(start=start, end=end))
                done += end - start + size // 64  # opening a file costs too
        return [partial(Files(group, self.read).first_rows, fields) for group in groups.values()]

    def first_rows(self, fields: Sequence[Field]) -> Iterator[Batch]:
        for file in self.files:
            yield from file.completed(self.read(file, [one for one in fields if one.position not in file.constants]))


@dataclass
class Table:
    """An input whose columns are known, and whose rows have not been read."""

    name: str
    source: Source
    fields: list[Field]
    description: str
    unnamed: int = 0  # how many of the first fields have only a position
    delimiter: str | None = None
    head: list[list[str]] = field(default_factory=list)  # the first rows of delimited text, of any width
    roles: dict[str, int] | None = None  # positions of weight and time, where the format fixes them
    types: tuple[str, str] | None = None  # of sources and destinations, where the format tells them apart
    symmetric: bool = False
    oriented: bool = True  # which end of an edge comes first is no accident
    headers: int = 0  # how many header lines there should be
    declared_rows: int | None = None

    @cached_property
    def sample(self) -> list[list[str]]:
        """The first rows as text. A null or nested value is empty."""
        if self.delimiter or self.unnamed:
            return self.head
        plain = [one for one in self.fields if not (pa.types.is_nested(one.type) or one.type == pa.binary())]
        batch = next(filter(len, self.source.first_rows(plain)), None) if plain else None
        if batch is None:
            return []
        rows = np.flatnonzero(batch.verdicts == 0)[:SAMPLE_ROWS]
        texts = {one: trimmed(batch[one].take(rows)).fill_null("").cast(pa.binary()).to_pylist() for one in plain}
        return [
            [texts[one][i].decode(errors="replace") if one in texts else "" for one in self.fields]
            for i in range(len(rows))
        ]

    def cells(self, column: Field) -> list[str]:
        """Those of the sample that are not empty."""
        return [row[column.position] for row in self.sample if column.position < len(row) and row[column.position]]

    @property
    def column_list(self) -> str:
        return listed([column.name for column in self.fields])

    def id_type(self, column: Field, kind: pa.DataType | None = None) -> pa.DataType:
        """That of the ids in a column, or among values of this `kind` in it."""
        kind = kind or column.type
        if kind == column.type and pa.types.is_floating(kind):
            return pa.int64()
        if kind == TEXT or pa.types.is_integer(kind) or (pa.types.is_decimal(kind) and kind.scale == 0):
            return kind
        raise InputError(
            f"{self.name}: column {column.name!r} holds {kind} values, and ids are strings or integers; "
            "cast it, for example in --sql"
        )


def common_id_type(kinds: Iterable[pa.DataType]) -> pa.DataType:
    """The type that holds ids of all these types exactly."""
    distinct = set(kinds)
    if len(distinct) == 1:
        return distinct.pop()
    return pa.int64() if all(map(pa.types.is_integer, distinct)) else TEXT


def listed(columns: Sequence[str]) -> str:
    return ", ".join(column[:40] for column in columns[:20]) + (f" and {len(columns) - 20} more" * (len(columns) > 20))


def joint_name(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def refuse_bad_rows(name: str, figures: Figures, bad_rows: str | None, noun: str) -> None:
    """Unless `bad_rows` is drop. It is None for a command without that flag."""
    counts = figures["counts"]
    bad = ["open_quote"] if counts["open_quote"] else [verdict for verdict in BAD if counts[verdict]]
    droppable = counts["kept"] and not counts["open_quote"]
    if not bad or (bad_rows == "drop" and droppable):
        return
    faults = []
    for verdict in bad:
        fault, advice = BAD[verdict]
        files = {file for file, _ in figures[verdict]} - {None, name}
        where = f" in {', '.join(sorted(files))}" if files else ""
        number = f"1 {noun} has" if counts[verdict] == 1 else f"{counts[verdict]:,} {noun}s have"
        shown = " | ".join(text for _, text in figures[verdict])
        faults.append(f"{number} {fault} (first{where}: {shown})" + (f"; {advice}" if advice else ""))
    if bad_rows and droppable and sum(counts[verdict] for verdict in bad) <= counts["kept"]:
        faults.append("fix them or pass --bad-rows drop")
    raise InputError(f"{name}: {'; '.join(faults)}")
