"""Reads delimited text: CSV, TSV, and the edge lists of SNAP and KONECT."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, islice

import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from psembed.spark_jobs.engine import versions
from psembed.spark_jobs.sources.dialect import DELIMITERS, SAMPLE_ROWS, SPACED_FIELD, SPACES, Dialect, records, split
from psembed.spark_jobs.sources.lines import NULL, PLAIN_COMMENT
from psembed.spark_jobs.sources.table import Field, Table
from psembed.spark_jobs.sources.values import is_value

_WIDEST_PLAIN = 8
_BATCH_ROWS = 10_000


@dataclass
class Group:
    """Files of one dialect."""

    name: str  # of the first
    files: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    preamble: set[str] = field(default_factory=set)

    def add(self, file: str, rows: list[list[str]], preamble: Iterable[str]) -> None:
        self.files.append(file)
        self.rows += rows[: SAMPLE_ROWS - len(self.rows)]
        self.preamble.update(preamble)


def read_delimited(name: str, lines: DataFrame, dialect: Dialect, group: Group) -> Table:
    named, width = dialect.header is not None, dialect.width
    while not named and width > 2 and len(group.rows) > 1 and not any(any(row[width - 1 :]) for row in group.rows):
        width -= 1  # every line ends with the delimiter

    def parsed(lines: DataFrame) -> DataFrame:
        rows = split_lines(lines, dialect.delimiter, dialect.width)
        extra = F.coalesce("malformed", *(f"c{i}" for i in range(width, dialect.width)))
        return rows.withColumn("malformed", extra).withColumn("verdict", _verdict(dialect, group.preamble))

    def frame(lines: DataFrame) -> DataFrame:
        alike = F.col("line") == F.lit(dialect.header_line)
        if not (dialect.header_line and all(map(is_value, split(dialect.header_line, dialect.delimiter)))):
            return parsed(lines.withColumn("header", alike))
        # A header such as `0,1` is also a row, so only the first such line of a file is the header.
        first = F.row_number().over(Window.partitionBy("path").orderBy("start"))
        others = lines.where(~alike).withColumn("header", F.lit(False))
        return parsed(others.union(lines.where(alike).withColumn("header", first == 1)))

    columns = dialect.header or [str(position + 1) for position in range(width)]
    separator = DELIMITERS.get(dialect.delimiter, repr(dialect.delimiter))
    table = Table(
        name,
        frame(lines),
        [Field(column, f"c{i}") for i, column in enumerate(columns)],
        f"{'KONECT, ' if dialect.konect else ''}{separator}-separated text "
        f"{'with' if named or dialect.header_line else 'without'} a header"
        f"{f', {len(group.files):,} files' if len(group.files) > 1 else ''}",
        unnamed=0 if named else width,
        delimiter=dialect.delimiter,
        sample=[row[:width] if len(row) == dialect.width else row for row in group.rows],
        multiline=lambda: frame(_join_lines(lines, dialect.delimiter)),
        headers=len(group.files) if dialect.header_line else 0,
    )
    if dialect.konect:
        table.roles = {role: position for role, position in (("weight", 2), ("time", 3)) if position < width}
        table.symmetric = dialect.konect == "sym"
        table.types = ("left", "right") if dialect.konect == "bip" else None  # both sides are numbered from 1
    return table


def parse_line(line: Column, delimiter: str, width: int, trim: bool = True) -> Column:
    """Spark's CSV parser: a struct of `c0`, `c1`... and `malformed`."""
    if delimiter == SPACES:
        line, delimiter = F.array_join(F.regexp_extract_all(line, F.lit(SPACED_FIELD), 0), "\t"), "\t"
    schema = ", ".join(f"{key} string" for key in (*(f"c{i}" for i in range(width)), "malformed"))
    options = dict.fromkeys(("ignoreLeadingWhiteSpace", "ignoreTrailingWhiteSpace"), str(trim))
    return F.from_csv(
        line, schema, options | {"sep": delimiter, "escape": '"', "columnNameOfCorruptRecord": "malformed"}
    )


def split_lines(lines: DataFrame, delimiter: str, width: int) -> DataFrame:
    """Add the strings `c0`, `c1`..., and `malformed`, which is not null where a line has another number of fields.

    A line that is `plain` is only cut at its delimiters, which is several times faster than the CSV parser.
    Each field is then sought from the start of the line, so wide lines are never plain.
    """
    line, plain = F.col("line"), F.col("plain")
    lines = lines.withColumn("plain", line.rlike(_plain_row(delimiter, width)) & F.lit(width <= _WIDEST_PLAIN))
    # `inline` parses a line once, however many of its fields are used.
    parsed = lines.select("*", F.inline(F.array(F.when(~plain, parse_line(line, delimiter, width)))))
    if delimiter == SPACES:
        line, delimiter = F.replace(line, F.lit(" "), F.lit("\t")), "\t"
    cut = {f"c{i}": F.substring_index(F.substring_index(line, delimiter, i + 1), delimiter, -1) for i in range(width)}
    return parsed.withColumns({key: F.when(plain, cut[key]).when(F.col(key) != NULL, F.col(key)) for key in cut})


def _plain_row(delimiter: str, width: int) -> str:
    """Matches `width` fields of which none is empty, quoted or padded, in a line that is no comment and not blank."""
    marks = "".join(rf"\x{{{ord(character):x}}}" for character in delimiter)
    cell, between = rf'(?![ \\])[^\x00-\x1f"{marks}]++(?<! )', r"[ \t]" if delimiter == SPACES else marks
    return rf"^(?![#%,;]){cell}(?:{between}{cell}){{{width - 1}}}+\z"


def _join_lines(lines: DataFrame, delimiter: str) -> DataFrame:
    """One `line` for each CSV record. A record's start can be found only from the file's, so a file is one task."""
    others = [column for column in lines.columns if column not in ("line", "start")]
    numbered = lines.withColumn("place", F.monotonically_increasing_id()).repartition("path")
    ordered = numbered.sortWithinPartitions("path", "start", "place").select(F.col("line").cast("binary"), *others)
    marks = " \t" if delimiter == SPACES else delimiter

    def join(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        rows = (row for batch in batches for row in zip(*batch.to_pydict().values(), strict=True))
        for constants, of_file in groupby(rows, lambda row: row[1:]):
            joined = records((row[0].decode(errors="surrogateescape") for row in of_file), marks)
            while chunk := [record.encode(errors="surrogateescape") for record in islice(joined, _BATCH_ROWS)]:
                repeated = (pa.repeat(pa.scalar(value, pa.string()), len(chunk)) for value in constants)
                yield pa.record_batch([pa.array(chunk), *repeated], ["line", *others])

    return ordered.mapInArrow(join, ordered.schema).withColumns(
        {"line": F.col("line").cast("string"), "start": F.lit(0)}
    )


def _verdict(dialect: Dialect, preamble: set[str]) -> Column:
    line, malformed = F.col("line"), F.col("malformed").isNotNull()
    mark = r"[ \t]" if dialect.delimiter == SPACES else re.escape(dialect.delimiter)
    blank = ~F.col("plain") & line.rlike(rf'^(?:[\s,;"]|{mark})*+$')
    verdict = F.when(F.expr(versions.undecodable("line")), "undecodable").when(blank, "blank")
    verdict = verdict.when(F.col("header"), "header").when(line.isin(sorted(preamble)), "comment")
    # Among numbers, `#N/A` is no id, and `# 1 2` and `#1 2` are edges that someone commented out.
    firsts = [row[0] for row in dialect.rows if not row[0].startswith(("#", "%"))]
    numeric = len(firsts) >= len(dialect.rows) / 2 > 0 and all(map(str.isdigit, firsts))
    marked, surely = (r"^\s*[#%]", r"^\s*[#%][\s#%\d]") if numeric else (PLAIN_COMMENT, r"^\s*(##|%%)")
    comment = F.when(malformed | line.rlike(surely), "comment").otherwise("comment_or_edge")
    verdict = verdict.when(F.col("plain") & ~malformed, None).when(line.rlike(marked), comment)
    padding = "" if dialect.delimiter == SPACES else " *+"
    cell = rf'(?:{padding}"[^"]*+(?:""[^"]*+)*+"{padding}|(?!{padding}")(?:(?!{mark}).)*+)'
    broken = line.contains('"') & ~line.rlike(rf"(?s)^{cell}(?:{mark}{cell})*+$")
    left_open = line.rlike(rf'(?s)^(?:{cell}{mark})*+{padding}"[^"]*+(?:""[^"]*+)*+$')
    # Two stray quotes can pass for a field that spans lines, but in TSV each of those lines is then a whole row.
    row = rf"(?:[^\t\n]*+\t){{{max(dialect.width - 1, 1)}}}[^\t\n]*+"
    stray = line.contains("\n") & (broken | malformed | line.rlike(rf"^{row}(?:\n{row})++\z"))
    verdict = verdict.when(stray | (broken & left_open), "open_quote")
    return verdict.when(broken, "broken_quotes").when(malformed, "wrong_field_count")
