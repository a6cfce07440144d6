"""Reads a set of ids: text with one on each line, or the id column of a table."""

import logging
from dataclasses import replace

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from psembed.errors import InputError, require
from psembed.spark_jobs.engine.versions import (
    decodable,
)
from psembed.spark_jobs.sources import names
from psembed.spark_jobs.sources.accounting import check_rows, with_verdict
from psembed.spark_jobs.sources.columns import by_name, column_list
from psembed.spark_jobs.sources.delimited import parse_line
from psembed.spark_jobs.sources.inputs import open_inputs
from psembed.spark_jobs.sources.lines import NULL
from psembed.spark_jobs.sources.settings import SourceSettings
from psembed.spark_jobs.sources.subjects import IDS
from psembed.spark_jobs.sources.table import Table
from psembed.spark_jobs.sources.values import check_id_type

log = logging.getLogger(__name__)

_COLUMNS = ("id", "type", "written", "exact")


def read_id_list(
    spark: SparkSession, path: str, encoding: str = "UTF-8", known: DataFrame | None = None, strict: bool = False
) -> DataFrame:
    """The strings `id` and `type`, each pair once. A type is null if the list has none. The caller unpersists it.

    What is an `id` of `known` as it is written is taken so, though it may look like a header, a comment or padding.
    With `strict`, a line that may name a known id by accident is refused.
    """
    nodes = (spark.range(0) if known is None else known).select(F.col("id").cast("string").alias("node"))

    def parse(table: Table) -> DataFrame:
        rows = _spellings(table)
        odd = rows.where("verdict is not null or not written <=> id").select(F.col("written").alias("node"))
        rows = rows.join(nodes.join(odd, "node", "semi").distinct(), F.col("written") == F.col("node"), "left")
        exact = F.expr(
            "node is not null and coalesce(verdict in ('blank', 'header', 'comment', 'comment_or_edge'), true)"
        )
        rows = rows.withColumns({"id": F.when(exact, F.col("written")).otherwise(F.col("id")), "exact": exact})
        rows = rows.withColumn("verdict", F.when(~F.col("exact"), F.col("verdict")))
        typed = F.expr("case when trim(type) = '' then 'untyped_node' end")
        return with_verdict(replace(table, frame=rows), {key: F.col(key) for key in _COLUMNS}, [typed])

    tables = open_inputs(spark, [path], SourceSettings(encoding=encoding), IDS)
    checked = check_rows(tables, parse, measures={"exact": F.expr("min(if(exact, id, null))")}, cache=True)
    try:
        require(checked.counts["kept"], f"{checked.name} has no ids")
        if (example := checked.values["exact"]) is not None:
            log.warning(
                "%s: lines such as %r are ids of nodes as they are written, and are taken so", path, example[:80]
            )
        if strict:
            _refuse_accidents(tables, checked.name, checked.kept, nodes)
        ids = checked.kept.select("id", "type").distinct().persist()
        ids.count()
    finally:
        checked.rows.unpersist()
    return ids


def _spellings(table: Table) -> DataFrame:
    """Add `id`, without the spaces and quotes around it; `written`, with them; and `type`."""
    kind = None
    if table.unnamed and table.delimiter is None:
        written, first = decodable(F.col("line")), table.sample[0][0] if table.sample else ""
        text = F.regexp_replace(written, r"^\s+|\s+$", "")
        unquoted = F.replace(F.regexp_extract(text, r'^"(.*)"$', 1), F.lit('""'), F.lit('"'))
        id = F.when(text.rlike('^".*"$'), unquoted).when(text != NULL, text)
        is_header = first.strip().strip('"').casefold() in ("id", "ids", "node", "nodes", "node_id", "node id")
        header = F.when(F.lit(is_header) & (written == first), "header")
    else:
        named = [field for field in table.fields if field.name]
        field = named[0] if len(named) == 1 else by_name(table, names.NODES, "a table of one", named)
        if field is None:
            raise InputError(f"{table.name} needs a column named id, and has {column_list(table)}")
        check_id_type(table.name, field.name, field.type)
        kind = by_name(table, names.NODE_TYPES[:1], "a table of one", [one for one in named if one != field])
        id = written = F.col(field.key).cast("string")
        header = F.lit(None)
        if table.delimiter and field.key.startswith("c"):
            cell = parse_line(F.col("line"), table.delimiter, len(table.fields), trim=False)[field.key]
            written = F.when(~F.col("verdict").eqNullSafe("header"), cell)
    verdict = F.coalesce("verdict", header, F.when(F.coalesce(F.trim(id), F.lit("")) == "", "blank"))
    type = F.coalesce(F.col(kind.key).cast("string"), F.lit("")) if kind else F.lit(None).cast("string")
    return table.frame.withColumns({"id": id, "written": written, "type": type, "verdict": verdict})


def _refuse_accidents(tables: list[Table], name: str, rows: DataFrame, nodes: DataFrame) -> None:
    """Refuse pandas' header `0`, and spaces that may belong to the id of a node that is gone."""
    zero = any(table.unnamed and table.sample[:1] == [["0"]] for table in tables)
    padded = F.expr("not exact and written != id and trim(written) = id") & ~F.col("id").rlike(r"^\d+$")
    unsure = rows.where(padded | (F.lit(zero) & (F.col("id") == "0"))).join(nodes, F.col("id") == F.col("node"), "semi")
    for id, written in unsure.select("id", "written").take(1):
        if id == "0":
            raise InputError(
                f"{name}: the first line, 0, may be the header that pandas writes, or the node 0; "
                "replace it with the header id if it is no node, or else put a line id above it"
            )
        raise InputError(f"{name}: no node has the id {written!r}, but one has {id!r}; remove the spaces or the line")
