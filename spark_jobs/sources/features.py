"""Reads a table of node features: which column names the node, of what type it is, and its rows as text."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pyspark.sql import Column, DataFrame, SparkSession, Window
from pyspark.sql import functions as F
from pyspark.sql import types as T

from psembed.errors import InputError, require
from psembed.learning.features import MISSING
from psembed.learning.features.columns import LONG
from psembed.spark_jobs.sources import names
from psembed.spark_jobs.sources.accounting import check_rows, with_verdict
from psembed.spark_jobs.sources.columns import by_name, column_list
from psembed.spark_jobs.sources.inputs import open_inputs
from psembed.spark_jobs.sources.settings import SourceSettings
from psembed.spark_jobs.sources.subjects import FEATURES
from psembed.spark_jobs.sources.table import Field, Table
from psembed.spark_jobs.sources.values import check_id_type, id_verdict

MOST_COLUMNS, MOST_ROWS = 4096, 10_000  # of a table, and of one node in it
CELL_CHARACTERS = 200_000  # that are read of a cell: enough for a vector of 8,000 numbers
_HEADER = "features need a header that names each column, such as id,age,city or node,feature"
_ONE = "a table that has only one"


@dataclass(frozen=True)
class FeatureTable:
    """`rows` has the strings `id`, `type` (null in a graph without types) and `name`, and `cells`, one a column."""

    name: str
    id_column: str
    columns: list[str]
    rows: DataFrame
    has_names: bool
    decimal_comma: bool  # only in delimited text, since other formats have numbers of their own
    dropped: int  # rows that could not be read

    def by_node(self, node_type: str | None, positions: Sequence[int]) -> DataFrame:
        """`id`, `type` and `rows`: the node's cells at these positions. A node past MOST_ROWS has one row more."""
        cells = F.transform(F.lit(list(positions)), lambda position: F.col("cells")[position])
        rows = self.rows.where(F.col("type").eqNullSafe(F.lit(node_type))).select("id", "type", cells.alias("cells"))
        place = F.row_number().over(Window.partitionBy("id", "type").orderBy("cells"))
        bounded = rows.withColumn("place", place).where(F.col("place") <= MOST_ROWS + 1)
        return bounded.groupBy("id", "type").agg(F.sort_array(F.collect_list("cells")).alias("rows"))


class _Roles(NamedTuple):
    node: Field
    kind: Field | None
    name: Field | None
    features: dict[str, Field]


def read_feature_table(
    spark: SparkSession,
    given: str,
    settings: SourceSettings,
    nodes: DataFrame,
    types: Collection[str],
    usable: Collection[str],
) -> FeatureTable:
    """`given` is PATH or TYPE=PATH. `nodes` has the graph's `id` as text and `type`, whose values are `types`.

    A table that does not say its type is of one of the `usable` ones. The caller unpersists the rows.
    """
    prefix, _, rest = given.partition("=")
    node_type, path = (prefix, rest) if rest and prefix in types else (None, given)
    try:
        tables = open_inputs(spark, [path], SourceSettings(encoding=settings.encoding), FEATURES)
    except InputError as error:
        if not rest or node_type or "/" in prefix:
            raise
        known = f"the node types are {', '.join(sorted(types))}" if types else "the nodes have no types"
        raise InputError(f"{error}; if {prefix!r} is meant as a node type: {known}") from None
    first = _roles(tables[0], node_type, types)
    require(
        names.names_a_node(first.node.name) or nodes.where(F.col("id") == first.node.name).isEmpty(),
        f"{tables[0].name} starts with the node {first.node.name!r}, and {_HEADER}",
    )
    kind_named = first.kind is not None and not tables[0].frame.where(_text(first.kind).isin(*types)).isEmpty()

    def features(roles: _Roles) -> dict[str, Field]:
        """A column named `type` that holds no node type is a feature like any other."""
        return roles.features | ({roles.kind.name: roles.kind} if roles.kind and not kind_named else {})

    columns = list(features(first))
    require(columns, f"{tables[0].name} has no column of features beside the ids in {first.node.name!r}")

    def parse(table: Table) -> DataFrame:
        roles = _roles(table, node_type, types)
        own, nothing = features(roles), F.lit(None).cast("string")
        require(own.keys() == set(columns), f"{tables[0].name} and {table.name} have different columns")
        values = {
            "id": F.col(roles.node.key).cast("string"),
            "type": _text(roles.kind) if roles.kind and kind_named else nothing,
            "name": _text(roles.name) if roles.name else nothing,
            "cells": F.array(*(_cell(table, own[name]) for name in columns)),
        }
        untyped = F.when(F.lit(kind_named) & F.isnull("type"), "untyped_node")
        return with_verdict(table, values, [id_verdict(roles.node.key, roles.node.type), untyped])

    checked = check_rows(tables, parse, settings.bad_rows)
    require(checked.counts["kept"], f"{checked.name} has no rows")
    rows = checked.kept
    if types and not kind_named:
        rows = rows.withColumn("type", F.lit(node_type or _type_of(checked.name, first.node, rows, nodes, usable)))
    elif node_type:
        rows = rows.where(F.col("type") == node_type)
    has_names, commas = first.name is not None, settings.decimal_comma and tables[0].delimiter is not None
    return FeatureTable(checked.name, first.node.name, columns, rows.persist(), has_names, commas, checked.dropped)


def _roles(table: Table, node_type: str | None, types: Collection[str]) -> _Roles:
    named = [field for field in table.fields if field.name.strip()]
    require(
        not (table.unnamed or any(field.name.isdecimal() for field in named[:1])),
        f"{table.name}: {_HEADER}",
    )
    require(len(named) <= MOST_COLUMNS, f"{table.name} has {len(named):,} columns, and the limit is {MOST_COLUMNS:,}")
    distinct = len({field.name.strip().casefold() for field in named}) == len(named)
    require(distinct, f"{table.name}: two columns have one name, among {column_list(table)}")
    name = by_name(table, names.NODE_NAMES, _ONE, named)
    usual = [names.NODES[0], frozenset([names.stem(node_type or "")])]
    node = by_name(table, usual, _ONE, named) or next((field for field in named if field != name), name)
    # pandas writes an index with no name, which may hold the ids or only the numbers of the rows.
    if node is None or not (table.fields[0] in named or names.names_a_node(node.name) or node.name in types):
        raise InputError(f"{table.name}: cannot tell which column has the ids; name that column, or that index, id")
    check_id_type(table.name, node.name, node.type)
    rest = [field for field in named if field != node]
    kind = by_name(table, names.NODE_TYPES[:1], _ONE, rest) if types else None
    rest = [field for field in rest if field != kind]
    long = {names.stem(field.name): field for field in rest}
    if len(long) == len(rest) and LONG[0] in long and long.keys() <= set(LONG):
        return _Roles(node, kind, None, {role: long[role] for role in LONG if role in long})
    return _Roles(node, kind, name if name != node else None, {field.name.strip(): field for field in rest})


def _text(field: Field) -> Column:
    return F.nullif(F.trim(F.col(field.key).cast("string")), F.lit(""))


def _cell(table: Table, field: Field) -> Column:
    """Null if it is missing. A list or a vector is JSON."""
    value = F.col(field.key)
    if isinstance(field.type, T.ArrayType) and not table.text:
        value = F.to_json(value)
    if isinstance(field.type, T.UserDefinedType):  # a vector of Spark ML
        from pyspark.ml.functions import vector_to_array

        value = F.to_json(vector_to_array(value))
    text = F.trim(F.substring(value.cast("string"), 1, CELL_CHARACTERS))
    return F.when(~F.lower(text).isin(MISSING), text)


def _type_of(name: str, node: Field, rows: DataFrame, nodes: DataFrame, types: Collection[str]) -> str:
    """The type that the column of ids is named for, or else the only one that has such ids."""
    found = [kind for kind in types if len(types) == 1 or names.stem(kind) == names.stem(node.name)]
    matching = nodes.where(F.col("type").isin(*types)).join(rows, "id", "semi").select("type").distinct()
    found = found or sorted(row[0] for row in matching.collect())
    require(
        len(found) == 1,
        f"{name}: the ids in {node.name!r} "
        + (f"could be of the types {' or '.join(found)}" if found else "are those of no node")
        + f"; say whose features they are, as in --features {min(found or types)}=PATH",
    )
    return found[0]
