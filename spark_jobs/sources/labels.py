"""Reads a table of nodes' labels, with one row for each node and label."""

from functools import reduce

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType

from psembed.errors import InputError, require
from psembed.spark_jobs.sources import names
from psembed.spark_jobs.sources.accounting import BAD, count_verdicts, refusal, with_example
from psembed.spark_jobs.sources.columns import by_name, column_list
from psembed.spark_jobs.sources.failures import explained
from psembed.spark_jobs.sources.inputs import open_inputs
from psembed.spark_jobs.sources.settings import SourceSettings
from psembed.spark_jobs.sources.table import Field, Table
from psembed.spark_jobs.sources.values import check_id_type, id_verdict

_LABELS = [frozenset({"label", "labels"}), frozenset({"class", "category", "group", "target"})]


def read_labels(spark: SparkSession, path: str, encoding: str) -> DataFrame:
    """The strings `id` and `label`, and `type` if the table has one. A row with no label is left out."""
    tables = open_inputs(spark, [path], SourceSettings(header=True, encoding=encoding))
    if any(table.headers and not _has_names(table) for table in tables):
        tables = open_inputs(spark, [path], SourceSettings(header=False, encoding=encoding))
    with explained(path):
        checked = reduce(DataFrame.unionByName, map(_check_rows, tables))
        counts, _ = count_verdicts(checked, {})
        if any(counts[verdict] for verdict in BAD):
            raise refusal(path, checked, counts, droppable=False)
    rows = checked.where("verdict is null").withColumn("label", F.explode("labels"))
    return rows.where("trim(label) != ''").drop("verdict", "example", "labels")


def _has_names(table: Table) -> bool:
    """Whether the first line of a text file is a header. One that may be either is refused."""
    first = [field.name for field in table.fields]
    for row in table.sample[:10]:
        require(
            row == first or not (names.is_column_like(row[0]) and _names_labels(row)),
            f"{table.name}: the header seems to be {','.join(row)[:60]!r}, below other text; remove the lines above it",
        )
    if names.is_column_like(first[0]) or _names_labels(first):
        return True
    require(
        any(map(str.isdigit, first[0])),
        f"{table.name}: cannot tell whether the first line ({column_list(table)}) is a header; "
        "start the file with one that names the columns node and label",
    )
    return False


def _names_labels(row: list[str]) -> bool:
    return any(names.stem(cell) in _LABELS[0] for cell in row)


def _columns(table: Table) -> tuple[Field, Field, Field | None]:
    node, label, kind = (
        by_name(table, usual, "a table that has only one", table.fields)
        for usual in (names.NODES, _LABELS, names.NODE_TYPES)
    )
    if len(table.fields) == 2:
        rest = [field for field in table.fields if field not in (node, label)]
        return node or rest[0], label or rest[-1], None
    if not (node and label):
        raise InputError(f"{table.name}: labels need columns named node and label, and found {column_list(table)}")
    return node, label, kind


def _check_rows(table: Table) -> DataFrame:
    node, label, kind = _columns(table)
    check_id_type(table.name, node.name, node.type)
    labels = F.col(label.key) if isinstance(label.type, ArrayType) else F.array(label.key)
    verdicts = [*([F.col("verdict")] if table.text else []), id_verdict(node.key, node.type)]
    if kind:
        verdicts.append(F.when(F.col(kind.key).isNull(), "untyped_node"))
    shown = F.col("line") if table.text else F.to_json(F.struct(F.col(label.key).alias("label")))
    checked = table.frame.withColumn("verdict", F.coalesce(*verdicts))
    return with_example(checked, shown, F.col("file") if table.text else F.lit(None).cast("string")).select(
        F.col(node.key).cast("string").alias("id"),
        labels.cast("array<string>").alias("labels"),
        *([F.col(kind.key).cast("string").alias("type")] if kind else []),
        "verdict",
        "example",
    )
