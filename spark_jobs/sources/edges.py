"""Reads an input into checked edges. The one pass that parses the rows also counts them, and takes their figures."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from psembed.errors import InputError, require
from psembed.runs.erased import NOBODY, Erased
from psembed.spark_jobs.sources import SourceSettings, names
from psembed.spark_jobs.sources.cells import mask, matches, numbers, only, trimmed, without_thousands
from psembed.spark_jobs.sources.dialect import header_question
from psembed.spark_jobs.sources.nodes import node_types
from psembed.spark_jobs.sources.reader import GetSpark, Reader, Scan, Scanned, on_spark
from psembed.spark_jobs.sources.roles import MOST_KINDS, Roles, choose_roles, has_ratings
from psembed.spark_jobs.sources.tables import (
    BAD,
    LEFT_OUT,
    MAX_WEIGHT,
    MIN_WEIGHT,
    TEXT,
    Batch,
    Field,
    Figures,
    Table,
    common_id_type,
    is_blank,
    joint_name,
)
from psembed.spark_jobs.sources.times import Histogram, Period, is_number, parse_times, show_time

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

    from psembed.spark_jobs.engine.tasks import TaskTable

R = TypeVar("R")
_Judge = Callable[[Batch, dict[str, Any]], None]
RATING_TYPES = "user", "item"  # of a run of ratings whose input has none
_ENDS = ("src", "dst")
_MIN_ROWS_FOR_HEADER_CHECK = 10  # among fewer rows, an edge that touches no other is nothing strange
_ID_FORMS = {"integer": r"^(0|-?[1-9]\d*)$", "float": r"^-?(\d+\.0+|\d(\.\d+)?[eE]\+\d+)$", "point": r"^-?\d+\.0+$"}


@dataclass
class Edges(Generic[R]):
    """The good rows of an input. Self loops, zero weights and repeated edges are still among them.

    `rows` has `src` and `dst` of one id type and `weight`. Then come `time` in Unix seconds, `src_type` and `dst_type`,
    and `event`, each if the input has it. Always, rows_read == rows_kept + sum(dropped.values()): a row of adjacency
    lists is one neighbour, and the first event of a sequence counts as dropped.
    """

    rows: R
    name: str
    weighted: bool
    typed: bool
    symmetric: bool  # the file lists each edge once and declares that it goes both ways
    understood: list[str]
    rows_read: int
    rows_kept: int
    dropped: dict[str, int]
    latest_time: float | None
    mean_time: float | None = None  # as `Histogram.mean` has it
    clock: bool = False  # the times are dates, and not positions or other small numbers
    now: float | None = None  # the latest time, but for the few that lie far past all others
    far_future: int = 0  # the rows past `now`
    weight_name: str | None = None
    least_weight: float | None = 1.0  # of those above 0
    greatest_weight: float = 1.0
    weights: dict[float, int] | None = None  # rows by weight, if a column has at most MOST_KINDS of them
    events: dict[str, int] = field(default_factory=dict)  # rows by kind; a row that names none has the kind ""
    id_columns: dict[str | None, list[str]] = field(default_factory=dict)  # the names of each node type's columns
    ignored: list[str] = field(default_factory=list)
    numerals: bool = False  # the ids are text, and each is how an int32 is written


@dataclass
class EdgeTable(Edges["DataFrame"]):
    cached: list["DataFrame"] = field(default_factory=list, repr=False)
    made: "tuple[DataFrame, TaskTable] | None" = field(default=None, repr=False)  # the rows as read, in both forms

    @property
    def tasks(self) -> "TaskTable":
        """The rows for a step that runs in Python. Unless they were replaced, they make no trip through the JVM.

        Ids that are `numerals` may come as integers.
        """
        from psembed.spark_jobs.engine.tasks import as_task_table

        return self.made[1] if self.made and self.made[0] is self.rows else as_task_table(self.rows)

    def release(self) -> None:
        while self.cached:
            self.cached.pop().unpersist()


def read_edges(
    spark: "SparkSession",
    inputs: "Sequence[str] | DataFrame",
    settings: SourceSettings,
    ends_differ: bool = False,
    timed: bool = False,
    erased: Erased = NOBODY,
) -> EdgeTable:
    """Read paths, a DataFrame, or the table or query in `settings`. Raises InputError for what cannot be read.

    With `ends_differ`, the caller keeps a source apart from a destination that has the same id, even without types.
    If `timed`, a lone column of dates is the time. Rows that name an `erased` node are left out.
    """
    from psembed.spark_jobs.engine.tasks import as_frame

    with on_spark(spark) as reader:
        edges = _read(reader, inputs, settings, ends_differ, timed, erased)
    rows = as_frame(edges.rows)
    tasks = reader.retyped(edges.rows, _ENDS, pa.int32()) if edges.numerals else edges.rows
    table = EdgeTable(**vars(replace(edges, rows=rows)), cached=reader.cached, made=(rows, tasks))
    period = Period.of(settings)
    if period.half_life is not None and table.now is not None:
        now = table.now if period.until is None else period.until
        table.understood.append(f"weights halve every {settings.half_life} before {show_time(now)}")
    return table


def load_edges(
    spark: GetSpark, inputs: Any, settings: SourceSettings, ends_differ: bool = False, timed: bool = False
) -> Edges[pa.Table]:
    """As `read_edges`, in this process."""
    return _read(Reader(spark), inputs, settings, ends_differ, timed, NOBODY)


def _read(
    reader: Reader, inputs: Any, settings: SourceSettings, ends_differ: bool, timed: bool, erased: Erased
) -> Edges[Any]:
    period = Period.of(settings)
    types = _given_types(settings)
    needs_time = any((settings.since, settings.until, settings.half_life, settings.sequences))
    tables = reader.open(inputs, settings)
    roles = [choose_roles(table, settings, timed or needs_time) for table in tables]
    _check_alike(tables, roles, settings, needs_time)
    read = list(zip(tables, roles, strict=True))
    kinds = {end: [table.id_type(getattr(role, end)) for table, role in read] for end in _ENDS}
    ids = {end: common_id_type(kinds[end] if settings.sequences else kinds["src"] + kinds["dst"]) for end in _ENDS}
    unsure = [table.head[0] for table in tables if _may_have_header(table, settings)]
    judge = partial(_judge_erased, erased, RATING_TYPES if ends_differ and not settings.nodes else (None, None))
    judge = partial(judge, _ENDS[settings.sequences :])  # the owner of a sequence is no node
    parse = partial(_parse, settings, period, ids, unsure, judge)
    scans = [Scan(table, role.fields, partial(parse, role, types or table.types)) for table, role in read]
    scanned = reader.scan(scans, settings.bad_rows)
    name, _, figures = scanned
    counts = figures["counts"]
    dropped = Counter({verdict: count for verdict, count in counts.items() if verdict in (*BAD, *LEFT_OUT)})
    dropped["repeated_header"] = max(counts["header"] - sum(table.headers for table in tables), 0)
    rows_read = counts["kept"] + dropped.total()
    clock = "timed" in figures and period.check_scale(name, figures)
    _check_counts(name, figures, rows_read, tables, unsure)
    _check_id_forms(name, figures, one_space=not settings.sequences and len(set(types or "")) < 2)
    kept_apart = ends_differ or settings.sequences or settings.nodes or "src_type" in figures["schema"].names
    if not (kept_apart or settings.shared_ids):
        _check_id_spaces(reader, scanned, tables, roles)
    for step in [partial(_typed, judge)] * bool(settings.nodes) + [_linked] * settings.sequences:
        earlier = scanned.rows
        scanned = step(reader, scanned, settings)
        reader.release(earlier)
        dropped.update({verdict: count for verdict, count in scanned.figures["counts"].items() if verdict != "kept"})
    _, rows, last = scanned
    if roles[0].event and last["events"] is None:
        too_many = f"{name}: column {roles[0].event.name!r} has more than {MOST_KINDS} kinds of event"
        require(not settings.event, f"{too_many}; name another with --event")
        rows = rows.drop("event")
        roles = [replace(role, event=None) for role in roles]
    edges = Edges(
        rows=rows,
        name=name,
        weighted=roles[0].weight is not None,
        typed="src_type" in last["schema"].names,
        symmetric=tables[0].symmetric,
        understood=_describe(tables, roles, settings, types),
        rows_read=rows_read,
        rows_kept=last["counts"]["kept"],
        dropped=dict(+dropped),
        latest_time=None,
        weight_name=roles[0].weight.name if roles[0].weight else None,
        least_weight=last.get("least weight"),
        greatest_weight=last["greatest weight"],
        weights=dict(sorted(last["weights"].items())) if roles[0].weight and last["weights"] else None,
        events=dict(sorted((last.get("events") or {}).items())),
        ignored=[column.name for column in tables[0].fields if column not in roles[0].fields],
        numerals="no numerals" not in figures,
    )
    for kind, column in zip(types or (None, None), (roles[0].src, roles[0].dst), strict=True):
        edges.id_columns.setdefault(kind, []).append(column.name)
    if times := last.get("times"):
        edges.latest_time = float(times.latest[-1])
        edges.clock = clock
        edges.now, edges.far_future = times.present()
        edges.mean_time = times.mean(edges.now)
        span = f"{show_time(figures['earliest'])} to {show_time(figures['times'].latest[-1])}"
        edges.understood.append(f"times from {span}{'' if clock else ' (plain numbers, not dates)'}")
        if edges.far_future:
            edges.understood.append(
                f"{edges.far_future:,} rows are dated far past the others, and count as of {show_time(edges.now)}"
            )
    spelt = {unicodedata.normalize("NFKC", kind).casefold().rstrip("."): kind for kind in edges.events}
    for twin in sorted(edges.events.keys() - spelt.values()):
        edges.understood.append(f"{twin!r} counts as a kind of event of its own, though another is spelt nearly so")
    if counts["comment"]:
        edges.understood.append(f"comment lines skipped: {counts['comment']:,}")
    if settings.sequences:
        edges.understood.append("each src is a sequence: edges join each dst to the next in time")
    if last.get("tied"):
        edges.understood.append(f"edges between events with the same time, taken in order of id: {last['tied']:,}")
    return edges


def _given_types(settings: SourceSettings) -> tuple[str, str] | None:
    """The types that the flags give to all sources and all destinations."""
    if settings.nodes and (settings.src_type or settings.dst_type):
        raise InputError("give node types either with --nodes or with --src-type and --dst-type, not both")
    src_type = settings.dst_type if settings.sequences else settings.src_type  # both ends come from the dst column
    require(bool(src_type) == bool(settings.dst_type), "--src-type and --dst-type go together; pass both")
    return (src_type, settings.dst_type) if src_type and settings.dst_type else None


def _check_alike(tables: list[Table], roles: list[Roles], settings: SourceSettings, needs_time: bool) -> None:
    """Several inputs must make one graph. A guessed column of events counts only if all have one."""
    sources = {role.src.name for role in roles}
    evented = all(role.event for role in roles)
    for table, role in zip(tables, roles, strict=True):
        role.event = role.event if evented else None
        require(
            role.time or not needs_time,
            f"{table.name}: --since, --until, --half-life and --sequences need a time column; "
            f"name one of {table.column_list} with --time",
        )
        require(
            table.oriented or settings.src_type == settings.dst_type,
            f"an undirected graph does not tell which end of an edge is the {settings.src_type}; give those nodes the "
            "attribute bipartite=0 and the others bipartite=1, or pass a DiGraph",
        )
        both = f"only one of {tables[0].name} and {table.name}"
        for part in ("weight", "time"):
            alike = bool(getattr(role, part)) == bool(getattr(roles[0], part))
            require(alike, f"{both} has a {part} column; add it to the other, or pass --{part} none")
        typed = [
            bool(one.types or own.src_type or settings.dst_type) for one, own in ((table, role), (tables[0], roles[0]))
        ]
        require(typed[0] == typed[1] or settings.nodes, f"{both} gives node types")
        require(table.symmetric == tables[0].symmetric, f"{both} is symmetric, so they are not one graph")
        require(
            table.unnamed or role.src.name == role.dst.name or role.dst.name not in sources,
            f"{role.dst.name!r} would be the destination in {table.name} and the source in another file; "
            "give --src and --dst the names of the columns",
        )


def _may_have_header(table: Table, settings: SourceSettings) -> bool:
    """Whether the first line is read as an edge, though nothing in the head proves it one."""
    first = table.head[0] if table.head and settings.header is None and not table.headers else []
    return 0 < len(first) == table.unnamed and all(re.fullmatch(r"\D{2,}", cell) for cell in first)


def _parse(
    settings: SourceSettings,
    period: Period,
    ids: dict[str, pa.DataType],
    unsure: list[list[str]],
    judge_erased: _Judge,
    roles: Roles,
    types: tuple[str, str] | None,
    batch: Batch,
) -> pa.Table:
    more = {}
    if roles.time:  # first, so that a row outside the period is left out whatever its ids and weight
        more["time"] = parse_times(batch, roles.time, settings.time_format)
        period.judge(batch, more["time"])
    ends = {end: batch.ids(getattr(roles, end), ids[end]) for end in _ENDS}
    if types and not settings.nodes:
        more |= {f"{end}_type": _constant(kind, len(batch)) for end, kind in zip(_ENDS, types, strict=True)}
    elif roles.src_type and roles.dst_type:
        more |= {"src_type": trimmed(batch[roles.src_type]), "dst_type": trimmed(batch[roles.dst_type])}
        batch.judge("untyped_node", is_blank(more["src_type"]) | is_blank(more["dst_type"]))
    judge_erased(batch, ends | more)
    weight = _weights(batch, roles.weight, settings) if roles.weight else _constant(1.0, len(batch))
    if roles.event:
        more["event"] = trimmed(batch[roles.event]).fill_null("")
    rows = _noted(batch, batch.kept(**ends, weight=weight, **more))
    if len(rows) and ids["src"] == ids["dst"] and len(loops := rows["src"].filter(pc.equal(rows["src"], rows["dst"]))):
        batch.figures.note("loops", len(loops))
        batch.figures.note("loop", pc.min(loops).as_py(), min)
    for position, words in enumerate(unsure):
        first, second = (pc.is_in(rows[end].cast(TEXT), pa.array(words)) for end in _ENDS)
        batch.figures.note(f"joined {position}", pc.sum(pc.xor(first, second), min_count=0).as_py())
    batch.declare(rows.schema)
    for position, end in enumerate(_ENDS if len(rows) else ()):
        rows = rows.set_column(position, end, _noted_ids(batch.figures, end, rows[end].combine_chunks()))
    return rows


def _judge_erased(
    erased: Erased, usual_types: Sequence[str | None], ends: Sequence[str], batch: Batch, columns: dict[str, Any]
) -> None:
    for end in ends if erased else ():
        batch.judge("erased", erased.holds(columns[end], columns.get(f"{end}_type", usual_types[end == "dst"])))


def _constant(value: Any, size: int) -> pa.Array:
    """It takes a byte a row in Spark's cache."""
    return pa.DictionaryArray.from_arrays(np.zeros(size, np.int8), [value])


def _weights(batch: Batch, column: Field, settings: SourceSettings) -> np.ndarray:
    cells = batch[column]
    if column.type == TEXT:
        text = trimmed(cells)
        weights = numbers(without_thousands(text) if settings.thousands_comma else text, settings.decimal_comma)
        if (unread := np.isnan(weights)).any():
            weights[matches(text, "(?i)^true$")] = 1
            weights[matches(text, "(?i)^false$")] = 0
            commas = matches(text, r"^[-\d.\s\pZ\pS]+,[\d.,]+") & (not settings.decimal_comma)
            batch.judge("comma_in_weight", unread & commas)
    else:
        advice = "pass another column to --weight, or --weight none"
        known = is_number(column.type) or column.type == pa.bool_()
        require(known, f"column {column.name!r} holds {column.type} values, not weights; {advice}")
        weights = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    batch.judge("unreadable_weight", np.isnan(weights))
    batch.judge("negative_weight", weights < 0)
    batch.judge("extreme_weight", (weights > MAX_WEIGHT) | ((weights > 0) & (weights < MIN_WEIGHT)))
    return weights + 0.0  # which makes 0 of -0


def _noted(batch: Batch, rows: pa.Table) -> pa.Table:
    """Take the figures of a batch's good rows."""
    if not len(rows):
        return rows
    note = batch.figures.note
    weights = rows["weight"].cast(pa.float64()).to_numpy()
    note("greatest weight", float(weights.max()), max)
    if weights.any():
        note("least weight", float(weights[weights > 0].min()), min)
    note("weights", _few(rows["weight"]), _still_few)
    if "event" in rows.column_names:
        note("events", _few(rows["event"]), _still_few)
    if "time" in rows.column_names:
        times = np.sort(rows["time"].to_numpy())
        note("times", Histogram.of(times, np.ones(len(times), np.int64)), Histogram.merged)
        note("earliest", times[0], min)
    return rows


def _few(column: pa.ChunkedArray) -> Counter[Any] | None:
    """Rows by value, or None if there are many values."""
    if len(column[:1000].unique()) > MOST_KINDS or len(found := column.value_counts()) > MOST_KINDS:
        return None
    return Counter(dict(zip(found.field(0).to_pylist(), found.field(1).to_pylist(), strict=True)))


def _still_few(some: Counter[Any] | None, more: Counter[Any] | None) -> Counter[Any] | None:
    return some + more if some and more and len(some | more) <= MOST_KINDS else None


def _noted_ids(figures: Figures, end: str, ids: pa.Array) -> pa.Array:
    """Note their range, an example of each of _ID_FORMS, whether any has another form, and the greatest integer.

    The ids come back as int32 where that loses nothing, since the cost of caching them follows their bytes.
    """
    decimal = ids.type == TEXT and pc.all(pc.ascii_is_decimal(ids)).as_py()
    lengths = pc.binary_length(ids).to_numpy() if decimal else None
    least: Any
    greatest: Any
    if lengths is not None and lengths.max() < 10 and not (mask(pc.starts_with(ids, "0")) & (lengths > 1)).any():
        ids = ids.cast(pa.int32())
        least, greatest = b"0", b":"  # all digits lie between these
        figures.note(f"{end} lowest", pc.min(ids).as_py(), min)
    else:
        least, greatest = pc.min_max(ids.cast(pa.binary()) if ids.type == TEXT else ids).as_py().values()
        figures.note("no numerals", True, max)
    figures.note(f"{end} least", least, min)
    figures.note(f"{end} greatest", greatest, max)
    if decimal:
        figures.note(f"{end} integer", str(pc.min(ids)), min)
    if decimal or ids.type != TEXT:
        figures.note(f"{end} size", float(pc.max(ids.cast(pa.float64()) if ids.type == TEXT else ids).as_py()), max)
    elif not matches(ids[:1], "|".join(_ID_FORMS.values()))[0] or not matches(ids, "|".join(_ID_FORMS.values())).all():
        figures.note(f"{end} other", True, max)
    else:
        for form, pattern in _ID_FORMS.items():
            if example := pc.min(only(ids, matches(ids, pattern))).as_py():
                figures.note(f"{end} {form}", example, min)
    return ids.cast(pa.int32()) if ids.type == pa.int64() and -(2**31) <= least <= greatest < 2**31 else ids


def _check_counts(name: str, figures: Figures, rows_read: int, tables: list[Table], unsure: list[list[str]]) -> None:
    counts = figures["counts"]
    require(rows_read, f"{name} has {'a header but ' if counts['header'] else ''}no rows")
    declared = [table.declared_rows for table in tables if table.declared_rows is not None]
    require(
        len(declared) < len(tables) or sum(declared) == rows_read,
        f"{name}: the size line promises {sum(declared):,} entries and there are {rows_read:,}; "
        "the file may be cut short",
    )
    for position, words in enumerate(unsure):  # the names in a header occur in no edge
        if not figures[f"joined {position}"] and rows_read >= _MIN_ROWS_FOR_HEADER_CHECK:
            raise header_question(name, words)
    require(counts["kept"] or not counts["erased"], f"{name} has no edges but those of nodes that were erased")
    if "timed" in figures and not counts["kept"]:
        raise InputError(
            f"{name}: --since and --until leave none of the {rows_read:,} rows, "
            f"whose times run from {show_time(figures['first'])} to {show_time(figures['last'])}"
        )
    require(counts["kept"], f"{name} has no edges: no node has a neighbour")


def _check_id_forms(name: str, figures: Figures, one_space: bool) -> None:
    """Refuse `7` beside `7.0` among whole numbers, as pandas writes a column that once held a null."""
    whole = [end for end in _ENDS if f"{end} other" not in figures]
    for one, other in ((one, other) for one in whole for other in whole if f"{one} integer" in figures):
        written = f"{name}: ids are written like {figures[f'{one} integer']} in"
        advice = "so they would never match; write all as integers"
        if point := figures.get(f"{one} point"):
            raise InputError(f"{written} some rows and like {point} in others, {advice}")
        if one_space and f"{other} integer" not in figures and (example := figures.get(f"{other} float")):
            types = "or pass --src-type and --dst-type if they are two kinds of node"
            raise InputError(f"{written} one column and like {example} in the other, {advice}, {types}")


def _check_id_spaces(reader: Reader, scanned: Scanned, tables: list[Table], roles: list[Roles]) -> None:
    """Refuse to merge, say, user 42 with item 42."""
    _, rows, figures = scanned
    if figures["src least"] > figures["dst greatest"] or figures["dst least"] > figures["src greatest"]:
        return
    numerals = "no numerals" not in figures
    if numerals and (figures["src lowest"] > figures["dst size"] or figures["dst lowest"] > figures["src size"]):
        return
    # Two numberings of different lengths give a row the same number twice about as often as chance would have it.
    smaller, larger = sorted(0 if f"{end} other" in figures else figures.get(f"{end} size", 0) for end in _ENDS)
    by_chance = figures["counts"]["kept"] / (larger + 1)
    numbered_apart = (
        1 < smaller < 0.9 * larger and by_chance >= 2 and by_chance / 4 <= figures.get("loops", 0) <= 10 * by_chance
    )
    for table, role in {
        (one.src.name, one.dst.name): (table, one) for table, one in zip(tables, roles, strict=True)
    }.values():
        columns = [role.src.name, role.dst.name]
        named_apart = names.are_different_kinds(*columns)
        rated = has_ratings(table, role)
        shared = None
        if named_apart or rated or (numbered_apart and table.roles is None and not names.are_one_kind(*columns)):
            shared = figures.get("loop")
        if shared is None and (named_apart or (rated and table.delimiter == "::")):
            _, shared = reader.shared(rows, "src", rows, "dst")
        kinds = list(map(names.stem, columns)) if named_apart else ["user", "item"]
        both = " and ".join("column " * bool(table.unnamed) + name for name in columns)
        require(
            shared is None,
            f"{table.name}: id {shared!r} occurs in both {both}; pass --src-type {kinds[0]} --dst-type {kinds[1]} "
            "to keep them apart, or --shared-ids if they are one node",
        )


def _typed(judge_erased: _Judge, reader: Reader, scanned: Scanned, settings: SourceSettings) -> Scanned:
    """With the types from the table of nodes."""
    nodes = node_types(reader, str(settings.nodes), settings.encoding)
    rows = scanned.rows
    for end in _ENDS:
        rows = reader.lookup(rows, "dst" if settings.sequences else end, nodes, "node", "type", f"{end}_type")

    def parse(batch: Batch, rows: pa.Table) -> pa.Table:
        judge_erased(batch, dict(zip(rows.column_names, rows.columns, strict=True)))
        batch.judge("untyped_node", mask(pc.or_(rows["src_type"].is_null(), rows["dst_type"].is_null())))
        return _noted(batch, batch.kept(**{name: rows[name] for name in sorted(rows.column_names, key="event".__eq__)}))

    return reader.rescan(scanned.name, rows, parse, settings.bad_rows)


def _linked(reader: Reader, scanned: Scanned, settings: SourceSettings) -> Scanned:
    """Replace `src`, the owner of a sequence, with the item before `dst` in it.

    An edge has the weight and time of its later event. Events of one instant go in order of id, so that partitioning
    changes nothing.
    """
    columns = scanned.figures["schema"].names
    order = [name for name in ("time", "dst", "weight", "event") if name in columns]
    earlier = {"src": "dst", "time_before": "time"} | ({"src_type": "dst_type"} if "dst_type" in columns else {})

    def parse(batch: Batch, rows: pa.Table) -> pa.Table:
        batch.judge("first_in_sequence", mask(rows["src"].is_null()))
        batch.figures.note("tied", int(mask(pc.equal(rows["time"], rows["time_before"])).sum()))
        return _noted(batch, batch.kept(**{name: rows[name] for name in columns}))

    linked = reader.rescan(scanned.name, reader.lagged(scanned.rows, "src", order, **earlier), parse)
    require(
        linked.figures["counts"]["kept"],
        f"{scanned.name}: no sequence has two events, so there are no edges; check --src",
    )
    return linked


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
    return lines + ["the file declares that every edge goes both ways"] * tables[0].symmetric
