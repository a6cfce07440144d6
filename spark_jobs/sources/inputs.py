"""The one reader of tables: opens each input, whatever its format and whatever its rows are."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from itertools import chain
from types import MappingProxyType

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from psembed.errors import InputError, require
from psembed.spark_jobs.engine.tasks import is_remote
from psembed.spark_jobs.sources.adjacency import ATTRIBUTED_EDGE, read_adjacency, read_attributed_edges
from psembed.spark_jobs.sources.columnar import COLUMNAR, read_columnar
from psembed.spark_jobs.sources.delimited import Group, read_delimited
from psembed.spark_jobs.sources.dialect import Dialect, detect_dialect
from psembed.spark_jobs.sources.failures import explained
from psembed.spark_jobs.sources.files import HEAD_BYTES, FileSystems, Listing
from psembed.spark_jobs.sources.formats import detect_format, extension
from psembed.spark_jobs.sources.json_lines import read_json_lines
from psembed.spark_jobs.sources.lakes.discovery import open_lake_tables
from psembed.spark_jobs.sources.lines import PLAIN_COMMENT, Head, decode_head, line_verdict, read_lines
from psembed.spark_jobs.sources.matrix_market import read_matrix_market
from psembed.spark_jobs.sources.remote_files import RemoteFileSystems
from psembed.spark_jobs.sources.settings import SourceSettings
from psembed.spark_jobs.sources.subjects import EDGES, Subject
from psembed.spark_jobs.sources.table import Field, Table, from_frame, partition_fields
from psembed.spark_jobs.sources.values import MAX_ID_BYTES

# The tables that a Python caller gave in place of paths, by the names that stand for them in the settings.
IN_MEMORY = ContextVar[Mapping[str, DataFrame]]("in_memory", default=MappingProxyType({}))


def open_inputs(
    spark: SparkSession, inputs: Sequence[str] | DataFrame, settings: SourceSettings, subject: Subject = EDGES
) -> list[Table]:
    given = isinstance(inputs, DataFrame) or len(inputs) > 0
    if given + (settings.table is not None) + (settings.sql is not None) != 1:
        raise InputError(f"give the {subject.name} in exactly one way: as paths, with --table, or with --sql")
    if isinstance(inputs, DataFrame):
        require(not inputs.isStreaming, "the DataFrame is a stream; pass a batch DataFrame")
        return [from_frame("the DataFrame", inputs, "a Spark DataFrame")]
    if len(inputs) == 1 and inputs[0] in IN_MEMORY.get():
        return open_inputs(spark, IN_MEMORY.get()[inputs[0]], settings, subject)
    if settings.table is not None:
        with explained(f"--table {settings.table}", any_failure=True):
            return [from_frame(settings.table, spark.table(settings.table), "a catalog table")]
    if settings.sql is not None:
        with explained("the --sql query", any_failure=True):
            return [from_frame("the query", spark.sql(settings.sql), "Spark SQL")]
    systems, tables, seen = (RemoteFileSystems if is_remote(spark) else FileSystems)(spark), [], set[str]()
    for listing in systems.list_all([inputs] if isinstance(inputs, str) else [str(path) for path in inputs]):
        if twice := seen.intersection(listing.files):
            raise InputError(f"{min(twice)} is named twice among the inputs, so its rows would count double")
        seen.update(listing.files)
        with explained(listing.name):
            tables += open_lake_tables(systems, listing) or _open_files(systems, listing, settings, subject)
    return tables


def _open_files(systems: FileSystems, listing: Listing, settings: SourceSettings, subject: Subject) -> list[Table]:
    def name(file: str) -> str:
        return listing.name if file == listing.base else file[len(listing.base) + 1 :]

    def format_of(file: str, head: bytes) -> str:
        return detect_format(file, name(file), head) if settings.format == "auto" else settings.format

    require(listing.files, f"{listing.name} is empty, or holds only names that Spark skips: those starting with _ or .")
    starts = ((file, head) for file, head in systems.each(systems.head, listing.files) if head)
    if (first := next(starts, None)) is None:
        raise InputError(f"{listing.name} is empty")
    if (format := format_of(*first)) in COLUMNAR:
        return [read_columnar(systems, listing, format)]

    def texts() -> Iterator[Head]:
        for file, start in chain([first], starts):
            if format_of(file, start) != format:
                raise InputError(
                    f"{listing.name}: {name(first[0])} and {name(file)} differ in format; pass them as separate inputs"
                )
            head = decode_head(file, name(file), start, settings.encoding)
            if not head.whole or any(line.strip() for line in head.lines):
                yield head

    def lines(files: Sequence[str] = listing.files) -> DataFrame:
        return read_lines(systems.spark, listing, files, settings.encoding)

    others = texts()
    if (head := next(others, None)) is None:
        raise InputError(f"{listing.name} is empty")
    heads, top = chain([head], others), _first_lines(head)
    if format == "mtx":
        return [read_matrix_market(one.name, one.lines, lines([one.file])) for one in heads]
    if format == "adjacency":
        return [read_adjacency(listing.name, lines(), settings.delimiter)]
    if format == "jsonl":
        tables = [read_json_lines(listing.name, head, lines())]
    elif subject is EDGES and settings.format == "auto" and top and re.match(ATTRIBUTED_EDGE, top[0]):
        tables = [read_attributed_edges(listing.name, lines())]
    else:
        tables, groups = [], _group_by_dialect(listing.name, heads, settings, subject)
        for dialect, group in groups.items():
            called, rows = listing.name if len(groups) == 1 else group.name, lines(group.files)
            if dialect is None:
                rows = rows.withColumns({"c0": F.col("line"), "verdict": line_verdict()})
                tables.append(Table(called, rows, [Field("1", "c0")], "text", unnamed=1, sample=group.rows))
            else:
                tables.append(read_delimited(called, rows, dialect, group))
    for table in tables:
        table.fields += partition_fields(list(listing.partitions))
    return tables


def _first_lines(head: Head) -> list[str]:
    return [line for line in head.lines if line.strip() and not re.match(PLAIN_COMMENT, line)]


def _group_by_dialect(
    name: str, heads: Iterator[Head], settings: SourceSettings, subject: Subject
) -> dict[Dialect | None, Group]:
    """Part files are matched by their own headers. Files that are read as whole lines have no dialect."""
    groups: dict[Dialect | None, Group] = {}
    for head in heads:
        dialect = detect_dialect(head, settings, subject)
        if dialect or not subject.guess_header:
            rows = dialect.rows if dialect else [[line] for line in _first_lines(head)]
            groups.setdefault(dialect, Group(head.name)).add(head.file, rows, dialect.preamble if dialect else ())
        elif not head.whole:
            raise InputError(
                f"{head.name}: no row ends within the first {HEAD_BYTES:,} bytes, and an id has at most "
                f"{MAX_ID_BYTES:,}; {subject.form or 'for adjacency lists pass --format adjacency'}"
            )
        if subject is EDGES and settings.format == "auto" and extension(head.file) in ("adjlist", "adj"):
            require(
                not dialect or dialect.header, f"{head.name} is named like adjacency lists; pass --format adjacency"
            )
    require(groups, f"{name} has no rows, only comments or separators")
    if len(groups) > 1 and not all(dialect and dialect.header for dialect in groups):
        first, second = list(groups.values())[:2]
        raise InputError(
            f"{name}: {first.name} and {second.name} differ in header, delimiter or number of columns; "
            "give every file a header, or make them alike"
        )
    return groups
