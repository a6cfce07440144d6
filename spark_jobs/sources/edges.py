"""Reads an input into validated edges, and counts the rows that were kept and dropped."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from psembed.errors import InputError
from psembed.spark_jobs.sources import names
from psembed.spark_jobs.sources.accounting import BAD, NEVER_DROPPED, NOT_ROWS, count_verdicts, measure, refusal
from psembed.spark_jobs.sources.columns import Roles, choose_roles, column_list
from psembed.spark_jobs.sources.dialect import header_question
from psembed.spark_jobs.sources.failures import explained
from psembed.spark_jobs.sources.inputs import open_inputs
from psembed.spark_jobs.sources.node_types import given_types, read_node_types, refuse_shared_ids
from psembed.spark_jobs.sources.parsing import RowParser
from psembed.spark_jobs.sources.sequences import link_events
from psembed.spark_jobs.sources.settings import SourceSettings
from psembed.spark_jobs.sources.table import Table
from psembed.spark_jobs.sources.times import Period, decayed_weight, show_time
from psembed.spark_jobs.sources.values import check_id_spelling, check_id_type, common_id_type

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
    name = tables[0].name + (f" and {len(tables) - 1} more" if len(tables) > 1 else "")
    _check_roles(tables, roles, settings, period)
    nodes = read_node_types(spark, settings.nodes, settings.encoding) if settings.nodes else None
    sources, destinations = [role.src.type for role in roles], [role.dst.type for role in roles]
    if not settings.sequences:
        sources = destinations = sources + destinations
    parser = RowParser(settings, period, common_id_type(sources), common_id_type(destinations), types, nodes)

    with explained(name if settings.time_format is None else f"{name} with --time-format {settings.time_format}"):
        parts = [parser.parse(table, role) for table, role in zip(tables, roles, strict=True)]
        if len({tuple(part.columns) for part in parts}) > 1:
            raise InputError(f"{name}: only some of the inputs give node types; pass --src-type and --dst-type")
        checked = reduce(DataFrame.union, parts).persist()
        columns = [column for column in _EDGE_COLUMNS if column in checked.columns]
        edges = EdgeTable(
            rows=checked.where("verdict is null").select(columns),
            name=name,
            weighted=roles[0].weight is not None or period.half_life is not None,
            typed="src_type" in columns,
            symmetric=tables[0].symmetric,
            understood=_describe(tables, roles, settings, types),
            rows_read=0,
            rows_kept=0,
            dropped={},
            latest_time=None,
            cached=[checked],
        )
        try:
            _account(edges, checked, tables, roles, settings, period)
            if settings.sequences:
                _link(edges)
            elif not (edges.typed or ends_differ):
                for ends in {(role.src.name, role.dst.name) for role in roles}:
                    if names.are_different_kinds(*ends):
                        refuse_shared_ids(name, edges.rows, *ends)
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
        ends = [table.fields.index(role.src), table.fields.index(role.dst)]
        if table.sample and max(ends) < len(table.sample[0]) and not (settings.src_type or settings.sequences):
            check_id_spelling(table.name, *([row[end] for row in table.sample] for end in ends))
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
    for (description, *columns), (first, *others) in alike.items():
        lines += [f"{first}{f' and {len(others)} more' if others else ''}: {description}", *columns]
    if settings.nodes:
        lines.append(f"node types from {settings.nodes}")
    elif types := types or tables[0].types:
        lines.append(f"node types: src is {types[0]}, dst is {types[1]}")
    if tables[0].symmetric:
        lines.append("the file declares that every edge goes both ways")
    return lines


def _measures(tables: list[Table], roles: list[Roles]) -> dict[str, Column]:
    measures = {}
    if roles[0].time:
        measures = {
            "earliest": F.expr("min(if(verdict is null, time, null))"),
            "latest": F.expr("max(if(verdict is null, time, null))"),
            "first": F.min("time"),
            "last": F.max("time"),
            "timed": F.count("time"),
            "small": F.expr("count_if(spelling = 'small')"),
            "compact": F.expr("count_if(spelling = 'compact')"),
        }
    for position, table in enumerate(tables):
        if table.may_have_header:
            words = table.sample[0]
            measures[f"joined{position}"] = F.count_if(F.col("src").isin(words) != F.col("dst").isin(words))
    return measures


def _account(
    edges: EdgeTable,
    checked: DataFrame,
    tables: list[Table],
    roles: list[Roles],
    settings: SourceSettings,
    period: Period,
) -> None:
    """Fill in the counts of `edges`, and refuse an input that they show to be wrong."""
    counts, values = count_verdicts(checked, _measures(tables, roles))
    dropped = Counter({verdict: count for verdict, count in counts.items() if verdict not in ("kept", *NOT_ROWS)})
    dropped["repeated_header"] = counts["header"] - sum(table.headers for table in tables)
    edges.dropped, edges.rows_kept = dict(+dropped), counts["kept"]
    edges.rows_read = edges.rows_kept + sum(edges.dropped.values())

    if fatal := +Counter({verdict: counts[verdict] for verdict in NEVER_DROPPED}):
        raise refusal(edges.name, checked, fatal, droppable=False)
    if any(counts[verdict] for verdict in BAD) and (settings.bad_rows == "refuse" or not edges.rows_kept):
        raise refusal(edges.name, checked, counts, droppable=edges.rows_kept > 0 or settings.bad_rows == "refuse")
    if not edges.rows_read:
        raise InputError(f"{edges.name} has {'a header but ' if counts['header'] else ''}no rows")
    declared = [table.declared_rows for table in tables if table.declared_rows is not None]
    if len(declared) == len(tables) and sum(declared) != edges.rows_read:
        raise InputError(
            f"{edges.name}: the size line promises {sum(declared):,} entries and there are {edges.rows_read:,}; "
            "the file may be cut short"
        )
    for position, table in enumerate(tables):
        # The names in a header occur in no edge.
        if values.get(f"joined{position}") == 0 and edges.rows_read >= _MIN_ROWS_FOR_HEADER_CHECK:
            raise header_question(table.name, table.sample[0])
    if roles[0].time:
        _account_for_time(edges, values, period)
    if not edges.rows_kept:
        raise InputError(f"{edges.name} has no edges: no node has a neighbour")
    if counts["comment"]:
        edges.understood.append(f"comment lines skipped: {counts['comment']:,}")


def _account_for_time(edges: EdgeTable, values: dict[str, Any], period: Period) -> None:
    period.check_scale(edges.name, values["small"], values["compact"], values["timed"])
    if not edges.rows_kept and values["timed"]:
        raise InputError(
            f"{edges.name}: --since and --until leave none of the {edges.rows_read:,} rows, "
            f"whose times run from {show_time(values['first'])} to {show_time(values['last'])}"
        )
    if edges.rows_kept:
        edges.latest_time = values["latest"]
        plain = " (plain numbers, not dates)" if values["small"] > values["timed"] / 2 else ""
        edges.understood.append(f"times from {show_time(values['earliest'])} to {show_time(values['latest'])}{plain}")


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
