"""Reads delimited text: CSV, TSV, and the edge lists of SNAP and KONECT."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from psembed.errors import InputError
from psembed.spark_jobs.sources.dialect import DELIMITERS, PLAIN_COMMENT, SPACED_FIELD, SPACES, Dialect, detect_dialect
from psembed.spark_jobs.sources.files import HEAD_BYTES, Listing
from psembed.spark_jobs.sources.formats import extension
from psembed.spark_jobs.sources.lines import Head, read_lines
from psembed.spark_jobs.sources.settings import SourceSettings
from psembed.spark_jobs.sources.table import Field, Table, partition_fields
from psembed.spark_jobs.sources.values import MAX_ID_BYTES

_SAMPLE_ROWS = 200
_WIDEST_PLAIN = 8


@dataclass
class _Group:
    """Files of one dialect."""

    name: str  # of the first
    files: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    preamble: set[str] = field(default_factory=set)


def read_delimited(
    spark: SparkSession, listing: Listing, heads: Iterable[Head], settings: SourceSettings
) -> list[Table]:
    """One table for each dialect among the files, so that part files are matched by their own headers."""
    groups: dict[Dialect, _Group] = {}
    for head in heads:
        if dialect := detect_dialect(head.file, head.name, head.lines, settings):
            group = groups.setdefault(dialect, _Group(head.name))
            group.files.append(head.file)
            group.rows += dialect.rows[: _SAMPLE_ROWS - len(group.rows)]
            group.preamble |= dialect.preamble
            if settings.format == "auto" and not dialect.header:
                _refuse_adjacency_lists(head.file, head.name, dialect)
        elif not head.whole:
            raise InputError(
                f"{head.name}: no row ends within the first {HEAD_BYTES:,} bytes, and an id has at most "
                f"{MAX_ID_BYTES:,}; for adjacency lists pass --format adjacency"
            )
    if len(groups) > 1 and any(dialect.header is None for dialect in groups):
        first, second = list(groups.values())[:2]
        raise InputError(
            f"{listing.name}: {first.name} and {second.name} differ in header, delimiter or number of columns; "
            "give every file a header, or make them alike"
        )
    return [
        _table(spark, listing, dialect, group, listing.name if len(groups) == 1 else group.name, settings)
        for dialect, group in groups.items()
    ]


def split_lines(lines: DataFrame, delimiter: str, width: int) -> DataFrame:
    """Add the strings `c0`, `c1`..., and `malformed`, which is not null where a line has another number of fields.

    A line that is `plain` is only cut at its delimiters, which is several times faster than the CSV parser.
    Each field is then sought from the start of the line, so wide lines are never plain.
    """
    text = cut = F.col("line")
    lines = lines.withColumn("plain", text.rlike(_plain_row(delimiter, width)) & F.lit(width <= _WIDEST_PLAIN))
    if delimiter == SPACES:
        text, delimiter = F.array_join(F.regexp_extract_all(text, F.lit(SPACED_FIELD), 0), "\t"), "\t"
        cut = F.replace(cut, F.lit(" "), F.lit("\t"))
    schema = ", ".join(f"{key} string" for key in (*(f"c{i}" for i in range(width)), "malformed"))
    options = {
        "sep": delimiter,
        "escape": '"',
        "ignoreLeadingWhiteSpace": "true",
        "ignoreTrailingWhiteSpace": "true",
        "columnNameOfCorruptRecord": "malformed",
    }
    # `inline` parses a line once, however many of its fields are used.
    parsed = lines.select("*", F.inline(F.array(F.when(~F.col("plain"), F.from_csv(text, schema, options)))))
    fields = (F.substring_index(F.substring_index(cut, delimiter, i + 1), delimiter, -1) for i in range(width))
    return parsed.withColumns(
        {f"c{i}": F.when(F.col("plain"), value).otherwise(F.col(f"c{i}")) for i, value in enumerate(fields)}
    )


def _plain_row(delimiter: str, width: int) -> str:
    """Matches `width` fields of which none is empty, quoted or padded, in a line that is no comment and not blank."""
    marks = "".join(rf"\x{{{ord(character):x}}}" for character in delimiter)
    cell, between = rf'(?! )[^\x00-\x1f"{marks}]++(?<! )', r"[ \t]" if delimiter == SPACES else marks
    return rf"^(?![#%,;]){cell}(?:{between}{cell}){{{width - 1}}}+\z"


def _table(
    spark: SparkSession, listing: Listing, dialect: Dialect, group: _Group, name: str, settings: SourceSettings
) -> Table:
    frame = split_lines(read_lines(spark, listing, group.files, settings.encoding), dialect.delimiter, dialect.width)
    columns = dialect.header or [str(position + 1) for position in range(dialect.width)]
    separator = DELIMITERS.get(dialect.delimiter, repr(dialect.delimiter))
    table = Table(
        name,
        frame.withColumn("verdict", _verdict(dialect, group.preamble)),
        [Field(column, f"c{i}") for i, column in enumerate(columns)] + partition_fields(listing.partition_keys),
        f"{'KONECT, ' if dialect.konect else ''}{separator}-separated text {'with' if dialect.header else 'without'} "
        f"a header{f', {len(group.files):,} files' if len(group.files) > 1 else ''}",
        text=True,
        sample=[row for row in group.rows if len(row) == dialect.width],
        headers=len(group.files) if dialect.header_line else 0,
    )
    if not dialect.header:
        table.unnamed = dialect.width
        table.spaced = dialect.delimiter in (SPACES, "\t")
        first = dialect.rows[0]
        words = all(len(cell) > 1 and not re.search(r"\d", cell) for cell in first)
        table.may_have_header = settings.header is None and words and len(first) == dialect.width
    if dialect.konect:
        table.roles = {role: position for role, position in (("weight", 2), ("time", 3)) if position < dialect.width}
        table.symmetric = dialect.konect == "sym"
        table.types = ("left", "right") if dialect.konect == "bip" else None  # both sides are numbered from 1
    return table


def _verdict(dialect: Dialect, preamble: set[str]) -> Column:
    line, malformed = F.col("line"), F.col("malformed").isNotNull()
    mark = r"[ \t]" if dialect.delimiter == SPACES else re.escape(dialect.delimiter)
    blank = ~F.col("plain") & line.rlike(rf'^(?:[\s,;"]|{mark})*+$')
    verdict = F.when(F.expr("not is_valid_utf8(line)"), "undecodable").when(blank, "blank")
    if dialect.header_line:
        verdict = verdict.when(line == dialect.header_line, "header")
    if preamble:
        verdict = verdict.when(line.isin(sorted(preamble)), "comment")
    # Among numbers, `#N/A` is no id, and `# 1 2` and `#1 2` are edges that someone commented out.
    marked, surely = (r"^\s*[#%]", r"^\s*[#%][\s#%\d]") if dialect.numeric_ids else (PLAIN_COMMENT, r"^\s*(##|%%)")
    comment = F.when(malformed | line.rlike(surely), "comment").otherwise("comment_or_edge")
    verdict = verdict.when(F.col("plain"), None).when(line.rlike(marked), comment)
    padding = "" if dialect.delimiter == SPACES else " *+"
    cell = rf'(?:{padding}"[^"]*+(?:""[^"]*+)*+"{padding}|(?!{padding}")(?:(?!{mark}).)*+)'
    well_quoted = line.rlike(rf"(?s)^{cell}(?:{mark}{cell})*+$")
    left_open = line.rlike(rf'(?s)^(?:{cell}{mark})*+{padding}"[^"]*+(?:""[^"]*+)*+$')
    broken = F.when(left_open, "open_quote").otherwise("broken_quotes")
    return verdict.when(line.contains('"') & ~well_quoted, broken).when(malformed, "wrong_field_count")


def _refuse_adjacency_lists(file: str, name: str, dialect: Dialect) -> None:
    rows = dialect.rows
    one_line_a_node = len({row[0] for row in rows}) == len(rows)
    ragged = len(set(map(len, rows))) > 1 and max(map(len, rows)) > 2
    whole_numbers = not any("." in cell for row in rows for cell in row[2:])
    spaced = dialect.delimiter in (SPACES, "\t") and not dialect.konect
    if extension(file) in ("adjlist", "adj") or (spaced and one_line_a_node and ragged and whole_numbers):
        raise InputError(
            f"{name} looks like adjacency lists, a node and its neighbours on each line; "
            "pass --format adjacency if so, or --format csv if each line is one edge"
        )
