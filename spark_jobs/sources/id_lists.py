"""Reads a set of ids: text with one on each line, or the id column of a table."""

import re
from functools import reduce

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from psembed.errors import InputError, require
from psembed.spark_jobs.sources import names
from psembed.spark_jobs.sources.accounting import NOT_ROWS, measure
from psembed.spark_jobs.sources.columns import by_name, column_list
from psembed.spark_jobs.sources.dialect import PLAIN_COMMENT, split
from psembed.spark_jobs.sources.failures import explained
from psembed.spark_jobs.sources.files import FileSystems
from psembed.spark_jobs.sources.inputs import identify, open_files
from psembed.spark_jobs.sources.lines import ENCODING_ADVICE, read_lines
from psembed.spark_jobs.sources.settings import SourceSettings
from psembed.spark_jobs.sources.table import Table
from psembed.spark_jobs.sources.values import check_id_type


def read_id_list(spark: SparkSession, path: str, encoding: str = "UTF-8", column: str = "id") -> DataFrame:
    """Each id once, as text in the one `column`. The frame is cached, and the caller's to release."""
    storage = FileSystems(spark)
    listing = storage.list_one(path)
    format, heads = identify(storage, listing, "auto", encoding)
    top = _first_lines(next(heads).lines) if format == "csv" else []
    if format == "csv" and not _has_columns(listing.name, top):
        header = [line for line in top[:1] if _names_ids(line)]
        rows = _whole_lines(read_lines(spark, listing, listing.files, encoding).where(~F.col("line").isin(header)))
    else:
        tables = open_files(storage, listing, SourceSettings(header=True, encoding=encoding))
        rows = reduce(DataFrame.union, map(_id_column, tables))
    rows = rows.toDF("text", "bad").where("bad or trim(text) != ''")
    ids = rows.select(F.when(~F.col("bad"), F.col("text")).alias(column)).distinct().persist()
    try:
        with explained(listing.name):
            found = measure(ids, {"good": F.count(column), "all": F.count("*")})
        require(found["all"], f"{listing.name} has no ids")
        require(
            found["good"] == found["all"],
            f"{listing.name} has broken rows, or bytes that are not text; mend the rows, or {ENCODING_ADVICE}",
        )
    except BaseException:
        ids.unpersist()
        raise
    return ids


def _first_lines(lines: list[str]) -> list[str]:
    """Less blanks, comments, and the line that tells Excel the separator."""
    return [line for line in lines if line.strip() and not re.match(rf'{PLAIN_COMMENT}|"?sep=."?$', line)][:10]


def _names_ids(cell: str) -> bool:
    return cell.strip().strip('"').casefold() in ("id", "node", "node_id", "node id")


def _has_columns(name: str, lines: list[str]) -> bool:
    """Whether the first line is a header of several columns. One further down is refused."""

    def is_header(line: str) -> bool:
        cells = (cell for mark in ",;\t|" if len(row := split(line, mark)) > 1 for cell in row)
        return any(names.stem(cell) in names.NODES[0] or re.search(r"(?i:[_ ]id)$|[a-z]I[dD]$", cell) for cell in cells)

    header = next(filter(is_header, lines), None)
    if header is not None and header != lines[0]:
        raise InputError(f"{name}: the header seems to be {header[:60]!r}, below other text; remove the lines above it")
    return header is not None


def _whole_lines(lines: DataFrame) -> DataFrame:
    """A line is an id, whatever it holds, less the space and the quotes around it."""
    line = F.make_valid_utf8("line")
    text = F.regexp_replace(line, r"^\s+|\s+$", "")
    quoted = F.replace(F.regexp_extract(text, r'^"(.*)"$', 1), F.lit('""'), F.lit('"'))
    ids = F.when(text.rlike('^".*"$'), quoted).otherwise(text)
    return lines.where(~line.rlike(PLAIN_COMMENT)).select(ids, ~F.is_valid_utf8("line"))


def _id_column(table: Table) -> DataFrame:
    field = table.fields[0] if len(table.fields) == 1 else by_name(table, names.NODES, "a table of one", table.fields)
    if field is None:
        raise InputError(f"{table.name} needs a column named id, and has {column_list(table)}")
    check_id_type(table.name, field.name, field.type)
    if not table.text:
        return table.frame.select(F.col(field.key).cast("string"), F.lit(False))
    rows = table.frame.where(f"verdict is null or verdict not in {NOT_ROWS}")
    return rows.select(field.key, F.col("verdict").isNotNull())
