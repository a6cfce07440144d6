"""Reads an input into validated edges, and counts the rows that were kept and dropped."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import DataType, StringType

from psembed.errors import InputError, require
from psembed.spark_jobs.sources.accounting import BAD, LEFT_OUT, Checked, check_rows, measure
from psembed.spark_jobs.sources.columns import Roles, choose_roles, column_list
from psembed.spark_jobs.sources.dialect import header_question
from psembed.spark_jobs.sources.inputs import open_inputs
from psembed.spark_jobs.sources.labels import read_node_types
from psembed.spark_jobs.sources.node_types import FLOAT_ID, given_types, refuse_float_ids, refuse_shared_ids
from psembed.spark_jobs.sources.parsing import parse_edges
from psembed.spark_jobs.sources.sequences import link_events
from psembed.spark_jobs.sources.settings import SourceSettings
from psembed.spark_jobs.sources.table import Table, joint_name
from psembed.spark_jobs.sources.times import Period, decayed_weight, show_time
from psembed.spark_jobs.sources.values import check_id_type, common_id_type

_EDGE_COLUMNS = ("src", "dst", "weight", "time", "src_type", "dst_type")
_MIN_ROWS_FOR_HEADER_CHECK = 10  # among fewer rows, an edge that touches no other is nothing strange


@dataclass
class EdgeTable:
    """The good rows of an input. Self loops, zero weights and repeated edges are still among them.

    `rows` has `src` and `dst` of one id type and `weight`, then `time` (Unix seconds) if the input has times,
    and `src_type` and `dst_type` if it is typed. Always, rows_read == rows_kept + sum(dropped.values()):
    a row of adjacency lists is one neighbour, and the first event of a sequence counts as dropped.
    """

    rows: DataFrame
    name: str
    weighted: bool
    typed: bool
    symmetric: bool  # the file lists each edge once and declares that it goes both ways
    understood: list[str]
    rows_read: int
    rows_kept: int
    dropped: dict[str, int]
    latest_time: float | None
    cached: list[DataFrame] = field(default_factory=list, repr=False)

    def holding_out(self, rest: DataFrame, count: int) -> "EdgeTable":
        """The table with the `rest` of its rows, once so many more are held out."""
        dropped = self.dropped | {"held_out": self.dropped.get("held_out", 0) + count}
        return replace(self, rows=rest, rows_kept=self.rows_kept - count, dropped=dropped)

    def release(self) -> None:
        while self.cached:
            self.cached.pop().unpersist()


def read_edges(
    spark: SparkSession, inputs: Sequence[str] | DataFrame, settings: SourceSettings, ends_differ: bool = False
) -> EdgeTable:
    """Read paths, a DataFrame, or the table or query in `settings`. Raises InputError for what cannot be read.

    With `ends_differ`, the caller keeps a source apart from a destination that has the same id, even without types.
    """
    period, types = Period.of(settings), given_types(settings)
    tables = open_inputs(spark, inputs, settings)
    roles = [choose_roles(table, settings) for table in tables]
    _check_roles(tables, roles, settings, period)
    nodes = read_node_types(spark, settings.nodes, settings.encoding) if settings.nodes else None
    sources, destinations = [role.src.type for role in roles], [role.dst.type for role in roles]
    if not settings.sequences:
        sources = destinations = sources + destinations
    ids = {"src": common_id_type(sources), "dst": common_id_type(destinations)}
    unsure = [table.sample[0] for table in tables if _may_have_header(table, settings)]
    checked = check_rows(
        tables,
        lambda table: parse_edges(table, choose_roles(table, settings), settings, ids, nodes),
        settings.bad_rows,
        _measures(roles[0], unsure, ids),
        cache=bool(roles[0].time or settings.nodes) or not all(table.rereadable for table in tables),
    )
    columns = [column for column in _EDGE_COLUMNS if column in checked.rows.columns]
    dropped = Counter({verdict: count for verdict, count in checked.counts.items() if verdict in (*BAD, *LEFT_OUT)})
    dropped["repeated_header"] = checked.counts["header"] - sum(table.headers for table in tables)
    edges = EdgeTable(
        rows=checked.kept.select(columns),
        name=checked.name,
        weighted=roles[0].weight is not None or period.half_life is not None,
        typed="src_type" in columns,
        symmetric=tables[0].symmetric,
        understood=_describe(tables, roles, settings, types),
        rows_read=checked.counts["kept"] + (+dropped).total(),
        rows_kept=checked.counts["kept"],
        dropped=dict(+dropped),
        latest_time=checked.values.get("latest"),
        cached=[checked.rows],
    )
    try:
        _check_counts(edges, checked, tables, unsure, period)
        if checked.values["floats"]:
            refuse_float_ids(edges.name, edges.rows, not settings.sequences and len(set(types or "")) < 2)
        if settings.sequences:
            _link(edges)
        elif not (edges.typed or ends_differ):
            for table, role in {
                (one.src.name, one.dst.name): (t, one) for t, one in zip(tables, roles, strict=True)
            }.values():
                refuse_shared_ids(edges.rows, table, role)
    except BaseException:
        edges.release()
        raise
    if period.half_life is not None and edges.latest_time is not None:
        now = edges.latest_time if period.until is None else period.until
        edges.rows = edges.rows.withColumn("weight", decayed_weight(now, period.half_life))
        edges.understood.append(f"weights halve every {settings.half_life} before {show_time(now)}")
    return edges


def _check_roles(tables: list[Table], roles: list[Roles], settings: SourceSettings, period: Period) -> None:
    needs_time = period.bounds or period.half_life or settings.sequences
    sources = {role.src.name for role in roles}
    for table, role in zip(tables, roles, strict=True):
        check_id_type(table.name, role.src.name, role.src.type)
        check_id_type(table.name, role.dst.name, role.dst.type)
        if needs_time and not role.time:
            raise InputError(
                f"{table.name}: --since, --until, --half-life and --sequences need a time column; "
                f"name one of {column_list(table)} with --time"
            )
        for part in ("weight", "time"):
            if bool(getattr(role, part)) != bool(getattr(roles[0], part)):
                raise InputError(
                    f"only one of {tables[0].name} and {table.name} has a {part} column; "
                    f"add it to the other, or pass --{part} none"
                )
        if not table.unnamed and role.src.name != role.dst.name and role.dst.name in sources:
            raise InputError(
                f"{role.dst.name!r} would be the destination in {table.name} and the source in another file; "
                "give --src and --dst the names of the columns"
            )
        if table.symmetric != tables[0].symmetric:
            raise InputError(f"only one of {tables[0].name} and {table.name} is symmetric, so they are not one graph")


def _describe(
    tables: list[Table], roles: list[Roles], settings: SourceSettings, types: tuple[str, str] | None
) -> list[str]:
    """One description for all the tables that are read alike."""
    alike: dict[tuple[str, ...], list[str]] = {}
    for table, role in zip(tables, roles, strict=True):
        alike.setdefault((table.description, *role.describe(table)), []).append(table.name)
    lines = []
    for (description, *columns), alike_names in alike.items():
        lines += [f"{joint_name(alike_names)}: {description}", *columns]
    if settings.nodes:
        lines.append(f"node types from {settings.nodes}")
    elif types := types or tables[0].types:
        lines.append(f"node types: src is {types[0]}, dst is {types[1]}")
    if tables[0].symmetric:
        lines.append("the file declares that every edge goes both ways")
    return lines


def _may_have_header(table: Table, settings: SourceSettings) -> bool:
    """Whether the first line is read as an edge, though nothing in the head proves it one."""
    first = table.sample[0] if table.sample and settings.header is None and not table.headers else []
    return 0 < len(first) == table.unnamed and all(re.fullmatch(r"\D{2,}", cell) for cell in first)


def _measures(roles: Roles, unsure: list[list[str]], ids: dict[str, DataType]) -> dict[str, Column]:
    texts = [F.col(end) for end, kind in ids.items() if isinstance(kind, StringType)]
    floats = ((id.contains(".0") | id.contains("+")) & id.rlike(FLOAT_ID) for id in texts)
    measures = {"floats": F.count_if(reduce(or_, floats, F.lit(False)))}
    if roles.time:
        measures |= {
            "earliest": F.expr("min(if(verdict is null, time, null))"),
            "latest": F.expr("max(if(verdict is null, time, null))"),
            "first": F.min("time"),
            "last": F.max("time"),
            "timed": F.count("time"),
            "small": F.expr("count_if(spelling = 'small')"),
            "compact": F.expr("count_if(spelling = 'compact')"),
        }
    for position, words in enumerate(unsure):
        measures[f"joined{position}"] = F.count_if(F.col("src").isin(words) != F.col("dst").isin(words))
    return measures


def _check_counts(
    edges: EdgeTable, checked: Checked, tables: list[Table], unsure: list[list[str]], period: Period
) -> None:
    """Refuse an input that its counts show to be wrong, and describe its times and comments."""
    name, counts, values = edges.name, checked.counts, checked.values
    require(edges.rows_read, f"{name} has {'a header but ' if counts['header'] else ''}no rows")
    declared = [table.declared_rows for table in tables if table.declared_rows is not None]
    if len(declared) == len(tables) and sum(declared) != edges.rows_read:
        raise InputError(
            f"{name}: the size line promises {sum(declared):,} entries and there are {edges.rows_read:,}; "
            "the file may be cut short"
        )
    for position, words in enumerate(unsure):  # the names in a header occur in no edge
        if values[f"joined{position}"] == 0 and edges.rows_read >= _MIN_ROWS_FOR_HEADER_CHECK:
            raise header_question(name, words)
    if values.get("timed"):
        period.check_scale(name, values["small"], values["compact"], values["timed"])
        require(
            edges.rows_kept,
            f"{name}: --since and --until leave none of the {edges.rows_read:,} rows, "
            f"whose times run from {show_time(values['first'])} to {show_time(values['last'])}",
        )
        plain = " (plain numbers, not dates)" if values["small"] > values["timed"] / 2 else ""
        edges.understood.append(f"times from {show_time(values['earliest'])} to {show_time(values['latest'])}{plain}")
    require(edges.rows_kept, f"{name} has no edges: no node has a neighbour")
    if counts["comment"]:
        edges.understood.append(f"comment lines skipped: {counts['comment']:,}")


def _link(edges: EdgeTable) -> None:
    """Replace the events in `edges` with the edges between consecutive ones."""
    linked = link_events(edges.rows).where("src is not null").persist()
    edges.cached.append(linked)
    values = measure(linked, {"links": F.count("*"), "tied": F.count_if("tied"), "latest": F.max("time")})
    if not values["links"]:
        raise InputError(f"{edges.name}: no sequence has two events, so there are no edges; check --src")
    edges.rows, edges.latest_time = linked.drop("tied"), values["latest"]
    edges.dropped["first_in_sequence"] = edges.rows_kept - values["links"]
    edges.rows_kept = values["links"]
    edges.understood.append("each src is a sequence: edges join each dst to the next in time")
    if values["tied"]:
        edges.understood.append(f"edges between events with the same time, taken in order of id: {values['tied']:,}")
