"""Opens an input as tables, whatever its format, and passes over their rows in this process.

`spark.SparkReader` makes the same passes in tasks.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from itertools import chain
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from psembed.errors import InputError, require
from psembed.runs.storage.objects import has_client, scheme_of
from psembed.spark_jobs.sources import UNORIENTED, SourceSettings, text
from psembed.spark_jobs.sources.cells import mask, only
from psembed.spark_jobs.sources.columnar import COLUMNAR, fields_of, memory_source, open_columnar
from psembed.spark_jobs.sources.dialect import (
    DELIMITERS,
    EDGES,
    Head,
    TableKind,
    decode_head,
    detect_dialect,
    given_delimiter,
)
from psembed.spark_jobs.sources.files import (
    HADOOP_CODECS,
    HEAD_BYTES,
    Listing,
    Storage,
    detect_format,
    each,
    extension,
    list_inputs,
)
from psembed.spark_jobs.sources.lakes import open_lake_tables
from psembed.spark_jobs.sources.tables import (
    MAX_ID_BYTES,
    SAMPLE_ROWS,
    TEXT,
    Batch,
    Field,
    Figures,
    Files,
    Source,
    Table,
    joint_name,
    refuse_bad_rows,
)
from psembed.spark_jobs.sources.text import Dialect

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from psembed.spark_jobs.sources.spark import SparkReader

# The Arrow tables and Spark DataFrames that a Python caller gave in place of paths, by the names that stand for them.
IN_MEMORY = ContextVar[Mapping[str, Any]]("in_memory", default=MappingProxyType({}))
GetSpark = Callable[[], "SparkSession"]
Rows = Any  # an Arrow table; or for a SparkReader, a DataFrame or a TaskTable
Parse = Callable[[Batch], pa.Table | None]  # judges a batch's rows, notes figures, and returns the good rows if wanted
_BANNER = r"%%?matrixmarket\s+matrix\s+coordinate\s+(real|double|integer|pattern)\s+(general|symmetric)\s*"


class Scan(NamedTuple):
    """`parse` goes to the tasks, so it must not hold the table."""

    table: Table
    fields: Sequence[Field]
    parse: Parse


class Scanned(NamedTuple):
    name: str
    rows: Rows
    figures: Figures


def parsed(name: str, batches: Iterable[Batch], parse: Parse, figures: Figures) -> Iterator[pa.Table]:
    """The work of one task."""
    for batch in filter(len, batches):
        try:
            rows = parse(batch)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        if rows is not None and "schema" not in batch.figures:
            batch.declare(rows.schema)
        figures.absorb(batch.account())
        if rows is not None:
            yield rows


def on_spark(spark: "SparkSession", cache: bool = True) -> "SparkReader":
    from psembed.spark_jobs.sources.spark import SparkReader

    return SparkReader(spark, cache)


class Reader:
    """`spark` is called only for an input that nothing else can open."""

    def __init__(self, spark: GetSpark) -> None:
        self._spark = spark

    def open(self, inputs: Any, settings: SourceSettings, subject: TableKind = EDGES) -> list[Table]:
        """`inputs` are paths, or one Arrow table or DataFrame."""
        inputs = [inputs] if isinstance(inputs, str) else inputs
        paths = list(map(str, inputs)) if isinstance(inputs, Sequence) else None
        if (paths != []) + (settings.table is not None) + (settings.sql is not None) != 1:
            raise InputError(f"give the {subject.name} in exactly one way: as paths, with --table, or with --sql")
        if paths == []:
            return [on_spark(self._spark()).query(settings)]
        if paths is None or (len(paths) == 1 and paths[0] in IN_MEMORY.get()):
            return [self.table("the DataFrame", IN_MEMORY.get()[paths[0]] if paths else inputs)]
        tables = []
        seen = set[str]()
        for listing in list_inputs(paths, self._storage_for):
            if twice := seen.intersection(listing.sizes):
                raise InputError(f"{min(twice)} is named twice among the inputs, so its rows would count double")
            seen.update(listing.sizes)
            tables += open_lake_tables(listing) or self._open_files(listing, settings, subject)
        return tables

    def table(self, name: str, rows: Rows) -> Table:
        if isinstance(rows, pa.Table):
            oriented = UNORIENTED not in (rows.schema.metadata or {})
            return Table(name, memory_source(rows), fields_of(rows.schema), "a table in memory", oriented=oriented)
        return on_spark(rows.sparkSession).table(name, rows)

    def scan(self, scans: Sequence[Scan], bad_rows: str | None = None, noun: str = "row") -> Scanned:
        """One pass over the tables. Bad rows are refused, unless `bad_rows` is drop."""
        name = joint_name([one.table.name for one in scans])
        rows, figures = self._pass(name, scans, whole=False)
        if figures.get("counts", Counter())["open_quote"]:  # a file may have been split inside a quoted field
            self.release(rows)
            rows, figures = self._pass(name, scans, whole=True)
        figures.note("counts", Counter())
        refuse_bad_rows(name, figures, bad_rows, noun)
        return Scanned(name, rows, figures)

    def rescan(
        self, name: str, rows: Rows, parse: Callable[[Batch, pa.Table], pa.Table | None], bad_rows: str | None = None
    ) -> Scanned:
        """A pass over rows that were read before. `parse` gets them by name too."""
        table = self.table(name, rows)
        fields = table.fields

        def by_name(batch: Batch) -> pa.Table | None:
            return parse(batch, pa.table({one.name: batch[one] for one in fields}))

        return self.scan([Scan(table, fields, by_name)], bad_rows)

    def figures(self, scans: Sequence[Scan]) -> Figures:
        """Of a pass that keeps no rows and refuses none."""
        rows, figures = self._pass(scans[0].table.name, scans, whole=False)
        self.release(rows)
        return figures

    def _open_files(self, listing: Listing, settings: SourceSettings, subject: TableKind) -> list[Table]:
        def format_of(path: str, start: bytes) -> str:
            return detect_format(listing.name_of(path), start) if settings.format == "auto" else settings.format

        require(
            listing.sizes, f"{listing.name} is empty, or holds only names that are skipped: those starting with _ or ."
        )
        if any(path.endswith(HADOOP_CODECS) for path in listing.sizes):
            listing = replace(listing, storage=on_spark(self._spark()).hadoop)
        starts = (found for found in each(listing.storage.head, list(listing.sizes)) if found[1])
        if (first := next(starts, None)) is None:
            raise InputError(f"{listing.name} is empty")
        if (format := format_of(*first)) in COLUMNAR:
            return [open_columnar(listing, format)]

        def texts() -> Iterator[Head]:
            for path, start in chain([first], starts):
                both = f"{listing.name_of(first[0])} and {listing.name_of(path)}"
                require(
                    format_of(path, start) == format,
                    f"{listing.name}: {both} differ in format; pass them as separate inputs",
                )
                head = decode_head(path, listing.name_of(path), start, settings.encoding)
                if not head.whole or any(line.strip() for line in head.lines):
                    yield head

        others = texts()
        if (head := next(others, None)) is None:
            raise InputError(f"{listing.name} is empty")
        heads = chain([head], others)
        opener = _TextOpener(self, listing, settings)
        if format == "mtx":
            return list(map(opener.matrix, heads))
        if format == "adjacency":
            decode = partial(text.read_adjacency, given_delimiter(settings.delimiter) or text.SPACES)
            return [
                opener.table([one.path for one in heads], decode, ["1", "2"], "adjacency lists", unnamed=2, roles={})
            ]
        if format == "jsonl":
            kinds, usual = text.json_columns(head.name, next((line for line in head.lines if line.strip()), "{}"))
            return [opener.keyed(heads, partial(text.read_json, usual), kinds, "JSON Lines")]
        if subject is EDGES and settings.format == "auto" and re.match(text.ATTRIBUTED_EDGE, "".join(head.rows[:1])):
            ends = dict.fromkeys("12", TEXT)
            return [opener.keyed(heads, text.read_attributed, ends, "NetworkX edge list", unnamed=2, roles={})]
        return opener.delimited(heads, subject)

    # A SparkReader has each of the following for itself.

    def _storage_for(self, path: str) -> tuple[Any, str]:
        direct = scheme_of(path) in (None, "file") or has_client(path)
        storage = Storage() if direct else on_spark(self._spark()).hadoop
        return storage, storage.qualified(path)

    def _pass(self, name: str, scans: Sequence[Scan], whole: bool) -> tuple[Rows, Figures]:
        def work(scan: Scan, task: Callable[[], Iterator[Batch]]) -> tuple[list[pa.Table], Figures]:
            own = Figures()
            return [rows.cast(own["schema"]) for rows in parsed(scan.table.name, task(), scan.parse, own)], own

        tasks = [(scan, task) for scan in scans for task in scan.table.source.tasks(scan.fields, whole)]
        parts = []
        figures = Figures()
        with ThreadPoolExecutor(pa.cpu_count()) as threads:
            for rows, own in threads.map(lambda pair: work(*pair), tasks):
                parts += rows
                figures.absorb(own)
        return pa.concat_tables(parts) if parts else None, figures

    def release(self, *rows: Rows) -> None:
        """Drop from the cache these results of passes, or all of them."""

    def lookup(self, rows: Rows, column: str, other: Rows, key: str, value: str, name: str) -> Rows:
        """Add as `name` the `value` of the one row of `other` whose `key` is `column` as text."""
        places = pc.index_in(rows[column].cast(TEXT), other[key].combine_chunks(), skip_nulls=True)
        return rows.append_column(name, other[value].take(places))

    def where(self, rows: Rows, column: str, value: str | None, becomes: str | None) -> Rows:
        """The rows with this value in a column of text, where it `becomes` another."""
        rows = rows.filter(pc.field(column).is_null() if value is None else pc.field(column) == value)
        return rows.drop(column).append_column(column, pa.repeat(pa.scalar(becomes, TEXT), len(rows)))

    def grouped(self, rows: Rows, keys: list[str], **extremes: tuple[str, str]) -> Rows:
        """The distinct keys. Each further column is the min or the max of one, as in `first=("time", "min")`."""
        found = rows.group_by(keys, use_threads=False).aggregate(list(extremes.values()))
        return found.select([*keys, *map("_".join, extremes.values())]).rename_columns([*keys, *extremes])

    def lagged(self, rows: Rows, key: str, order: list[str], **earlier: str) -> Rows:
        """Each of `earlier` becomes the named column of the row before, in this `order` among the rows of a `key`."""
        rows = rows.sort_by([(name, "ascending") for name in (key, *order)])
        before = rows.take(np.arange(-1, len(rows) - 1).clip(0))
        follows = mask(pc.equal(rows[key], before[key]).combine_chunks()) & (np.arange(len(rows)) > 0)
        columns = dict(zip(rows.column_names, rows.columns, strict=True))
        return pa.table(columns | {name: only(before[column], follows) for name, column in earlier.items()})

    def shared(self, rows: Rows, column: str, other: Rows, key: str) -> tuple[int, Any]:
        """How many distinct values the two columns share, and the least of them."""
        values = rows[column].unique()
        both = values.filter(pc.is_in(values, other[key].unique().cast(values.type)))
        return len(both), pc.min(both).as_py()


class _TextOpener(NamedTuple):
    reader: Reader
    listing: Listing
    settings: SourceSettings

    def table(
        self, paths: list[str], decode: text.Decode, columns: Iterable[str], description: str, **known: Any
    ) -> Table:
        fields = [Field(name, position) for position, name in enumerate(columns)]
        files, fields = self.listing.partitioned(paths, fields, typed=False)
        encoding = self.settings.encoding
        files = [file._replace(splittable=file.splittable and text.is_utf8(encoding)) for file in files]
        source: Source = Files(files, partial(text.read_text, decode, encoding))
        if not self.listing.storage.direct:
            source = self.listing.storage.text(files, decode, encoding)
        return Table(self.listing.name, source, fields, description, **known)

    def keyed(
        self, heads: Iterable[Head], decode: text.Decode, first: dict[str, pa.DataType], description: str, **known: Any
    ) -> Table:
        """Writers leave out null values, so any line may be the first to show a key."""
        paths = [head.path for head in heads]
        scan = Scan(self.table(paths, decode, [], description), [], lambda _: None)
        keys = self.reader.figures([scan]).get("keys", [])
        require(
            len(keys) <= text.MAX_KEYS,
            f"{self.listing.name} has over {text.MAX_KEYS:,} different keys, so its lines are not rows of a table",
        )
        table = self.table(paths, decode, dict.fromkeys([*first, *sorted(keys)]), description, **known)
        table.fields = [one._replace(type=first.get(one.name, TEXT)) for one in table.fields]
        return table

    def matrix(self, head: Head) -> Table:
        """Rows and columns of a matrix that is not square are nodes of two types."""
        first = "".join(head.lines[:1])
        if not (banner := re.fullmatch(_BANNER, first.lower())):
            raise InputError(
                f"{head.name} starts with {first[:80]!r}; a Matrix Market graph starts with %%MatrixMarket matrix "
                "coordinate, then real, integer or pattern, then general or symmetric"
            )
        line = next((line for line in head.lines if line.strip()[:1] not in ("", "%")), "")
        missing = f"{head.name}: the Matrix Market size line (rows, columns, entries) is missing"
        require(re.fullmatch(r"\s*\d+\s+\d+\s+\d+\s*", line), missing)
        rows, columns, entries = map(int, line.split())
        width = 2 if banner[1] == "pattern" else 3
        decode = partial(text.read_matrix, Dialect(text.SPACES, width, header_line=line), [rows, columns])
        description = f"Matrix Market, {rows:,} by {columns:,}, {banner[1]}, {banner[2]}"
        table = self.table(
            [head.path], decode, "123"[:width], description, unnamed=width, headers=1, declared_rows=entries
        )
        table.name = head.name
        table.roles = {"weight": 2} if width == 3 else {}
        table.types = None if rows == columns else ("row", "column")
        table.symmetric = banner[2] == "symmetric"
        return table

    def delimited(self, heads: Iterable[Head], subject: TableKind) -> list[Table]:
        """Part files are matched by their own headers. Files that are read as whole lines have no dialect."""
        name = self.listing.name
        paths: dict[Dialect | None, list[str]] = {}
        samples: dict[Dialect | None, list[list[str]]] = {}
        preamble = set[str]()
        for head in heads:
            dialect = detect_dialect(head, self.settings, subject)
            if dialect or not subject.guess_header:
                paths.setdefault(dialect, []).append(head.path)
                rows = dialect.rows if dialect else [[line] for line in head.rows]
                samples[dialect] = (samples.get(dialect, []) + rows)[:SAMPLE_ROWS]
                preamble.update(dialect.preamble if dialect else ())
            elif not head.whole:
                raise InputError(
                    f"{head.name}: no row ends within the first {HEAD_BYTES:,} bytes, and an id has at most "
                    f"{MAX_ID_BYTES:,}; {subject.form or 'for adjacency lists pass --format adjacency'}"
                )
            if subject is EDGES and self.settings.format == "auto" and extension(head.name) in ("adjlist", "adj"):
                require(
                    not dialect or dialect.header, f"{head.name} is named like adjacency lists; pass --format adjacency"
                )
        require(paths, f"{name} has no rows, only comments or separators")
        firsts = [self.listing.name_of(group[0]) for group in paths.values()]
        require(
            len(paths) == 1 or all(dialect and dialect.header for dialect in paths),
            f"{name}: {' and '.join(firsts[:2])} differ in header, delimiter or number of columns; "
            "give every file a header, or make them alike",
        )
        tables = [
            self._delimited(paths[dialect], replace(dialect, rows=rows, preamble=frozenset(preamble)))
            if dialect
            else self.table(paths[None], text.read_lines, "1", "text", unnamed=1, head=rows)
            for dialect, rows in samples.items()
        ]
        for table, first in zip(tables, firsts, strict=True):
            table.name = first if len(tables) > 1 else name
        return tables

    def _delimited(self, paths: list[str], dialect: Dialect) -> Table:
        width = dialect.width
        rows = [] if dialect.header else dialect.rows
        while width > 2 and len(rows) > 1 and not any(any(row[width - 1 :]) for row in rows):
            width -= 1  # every line ends with the delimiter
        separator = DELIMITERS.get(dialect.delimiter, repr(dialect.delimiter))
        table = self.table(
            paths,
            partial(text.read_delimited, replace(dialect, spare=dialect.width - width)),
            dialect.header or [str(position + 1) for position in range(width)],
            f"{'KONECT, ' if dialect.konect else ''}{separator}-separated "
            f"text {'with' if dialect.header or dialect.header_line else 'without'} a header"
            f"{f', {len(paths):,} files' if paths[1:] else ''}",
            unnamed=0 if dialect.header else width,
            delimiter=dialect.delimiter,
            head=[row[:width] if len(row) == dialect.width else row for row in dialect.rows],
            headers=len(paths) if dialect.header_line else 0,
        )
        if dialect.konect:
            table.roles = {role: position for role, position in (("weight", 2), ("time", 3)) if position < width}
            table.symmetric = dialect.konect == "sym"
            table.types = ("left", "right") if dialect.konect == "bip" else None  # both sides are numbered from 1
        return table
