"""Reads the tables that list nodes, say one thing of each (its labels, type or name), or hold sequences of them.

The `Reader` that a function is given decides whether it runs on Spark or in this process.
"""

import logging
import re
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from psembed.errors import InputError, require
from psembed.runs.erased import NOBODY, Erased
from psembed.spark_jobs.sources import SourceSettings, names
from psembed.spark_jobs.sources.cells import LIST, NULL, lists, mask, matches, only, trimmed
from psembed.spark_jobs.sources.dialect import IDS, LABELS, NODES, WALKS, TableKind
from psembed.spark_jobs.sources.reader import GetSpark, Reader, Rows, Scan, on_spark
from psembed.spark_jobs.sources.roles import by_name
from psembed.spark_jobs.sources.tables import (
    MAX_ID_BYTES,
    TEXT,
    VERDICTS,
    Batch,
    Field,
    Table,
    common_id_type,
    is_blank,
)
from psembed.spark_jobs.sources.text import ENCODING_ADVICE

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession


log = logging.getLogger(__name__)

ONLY_ONE = "a table that has only one"
_UNLESS_KNOWN = ("blank", "header", "comment", "comment_or_edge")  # verdicts that an id as it is written overrules

# `a,b,c`; `user,a b c`; and a list beside other columns.
_OTHER_FORMS = r"""[^\s,;]+([,;] ?[^\s,;]+)+|[^\s,;]*[,;][^,;]*|.*\[['"\d].*,.*\].*"""


def read_id_list(
    spark: "SparkSession", path: str, encoding: str = "UTF-8", known: "DataFrame | None" = None, strict: bool = False
) -> "DataFrame":
    """The strings `id` and `type`, each pair once. A type is null if the list has none. The caller unpersists it.

    What is an `id` of `known` as it is written is taken so, though it may look like a header, a comment or padding.
    With `strict`, a line that may name a known id by accident is refused.
    """
    nodes = (spark.range(0) if known is None else known).selectExpr("string(id) as id")
    with on_spark(spark) as reader:
        ids = _id_list(reader, path, encoding, nodes, strict).persist()
        ids.count()
    reader.release()
    return ids


def load_id_list(
    spark: GetSpark, path: str, encoding: str = "UTF-8", known: pa.Array | None = None, strict: bool = False
) -> pa.Table:
    """As `read_id_list`, in this process."""
    nodes = pa.table({"id": pa.array([], TEXT) if known is None else known.cast(TEXT)})
    return _id_list(Reader(spark), path, encoding, nodes, strict)


def _id_list(reader: Reader, path: str, encoding: str, known: Rows, strict: bool) -> Rows:
    tables = reader.open([path], SourceSettings(encoding=encoding), IDS)
    name, rows, figures = reader.scan(list(map(_id_scan, tables)))
    require(figures["counts"]["kept"], f"{name} has no ids")
    zero = strict and any(table.unnamed and table.head[:1] == [["0"]] for table in tables)

    def settle(batch: Batch, rows: pa.Table) -> pa.Table:
        exact = mask(rows["exact"].is_valid())
        batch.verdicts = np.where(exact, 0, rows["verdict"].to_numpy()).astype(np.uint8)
        batch.lines = pc.coalesce(rows["written"], rows["id"])
        batch.judge("untyped_node", mask(pc.equal(rows["type"], "")))
        if exact.any():
            batch.figures.note("exact", pc.min(rows["exact"]).as_py(), min)
        padded = mask(pc.equal(trimmed(rows["written"]), rows["id"])) & ~matches(rows["id"], r"^\d+$")
        unsure = ~exact & (padded | (zero & mask(pc.equal(rows["id"], "0")))) & mask(rows["known"].is_valid())
        for row in rows.filter(strict & unsure & (batch.verdicts == 0))[:1].to_pylist():
            require(
                row["id"] != "0",
                "the first line, 0, may be the header that pandas writes, or the node 0; "
                "replace it with the header id if it is no node, or else put a line id above it",
            )
            raise InputError(
                f"no node has the id {row['written']!r}, but one has {row['id']!r}; remove the spaces or the line"
            )
        return batch.kept(id=pc.coalesce(rows["exact"], rows["id"]), type=rows["type"])

    if figures["odd"] or zero:
        known = reader.grouped(known, ["id"])
        rows = reader.lookup(
            reader.lookup(rows, "written", known, "id", "id", "exact"), "id", known, "id", "id", "known"
        )
        _, rows, figures = reader.rescan(name, rows, settle)
        require(figures["counts"]["kept"], f"{name} has no ids")
    if "exact" in figures:
        message = "%s: lines such as %r are ids of nodes as they are written, and are taken so"
        log.warning(message, path, figures["exact"][:80])
    return reader.grouped(rows, ["id", "type"])


def _id_scan(table: Table) -> Scan:
    """It keeps the rows that may yet be ids, with their `verdict`, and as `written` any id that was spelt otherwise."""
    named = [column for column in table.fields if column.name]
    whole_lines = table.unnamed and table.delimiter is None
    node = named[0] if whole_lines or len(named) == 1 else by_name(table, names.NODES, ONLY_ONE, named)
    if node is None:
        raise InputError(f"{table.name} needs a column named id, and has {table.column_list}")
    table.id_type(node)
    kind = (
        None if whole_lines else by_name(table, names.NODE_TYPES[:1], ONLY_ONE, [one for one in named if one != node])
    )
    first = table.head[0][0] if whole_lines and table.head else ""
    header = (
        first if first.strip().strip('"').casefold() in ("id", "ids", "node", "nodes", "node_id", "node id") else None
    )
    gap = re.escape(table.delimiter or "")

    def parse(batch: Batch) -> pa.Table:
        written = batch[node]
        if whole_lines:
            text = trimmed(written)
            unquoted = pc.replace_substring(pc.utf8_slice_codeunits(text, 1, -1), '""', '"')
            batch.columns[0] = pc.if_else(matches(text, '^".*"$'), unquoted, only(text, ~mask(pc.equal(text, NULL))))
            batch.judge("header", mask(pc.equal(written, pa.scalar(header, TEXT))))
        elif gap:
            (cells,) = pc.extract_regex(
                batch.lines, rf'^(?:[^"]*?{gap}){{{node.position}}}(?P<id>[^"]*?)(?:{gap}|$)'
            ).flatten()
            written = only(pc.coalesce(cells, written), ~batch.judged("header"))
        batch.judge("blank", is_blank(batch[node]))
        ids = batch.ids(node)
        types = trimmed(batch[kind]).fill_null("") if kind else pa.nulls(len(batch), TEXT)
        batch.judge("untyped_node", mask(pc.equal(types, "")))
        verdicts = batch.verdicts.copy()
        written = written if whole_lines or gap else ids
        odd = mask(pc.not_equal(written, "")) & (batch.judged(*_UNLESS_KNOWN) | mask(pc.not_equal(written, ids)))
        batch.verdicts[odd & batch.judged(*_UNLESS_KNOWN)] = VERDICTS.index("kept")
        batch.figures.note("odd", int(odd.sum()))
        return batch.kept(id=ids, type=types, written=only(written, odd), verdict=verdicts.astype(np.int32))

    return Scan(table, [node, kind] if kind else [node], parse)


def read_labels(reader: Reader, path: str, encoding: str) -> Rows:
    """The strings `id` and `label`, and `type` if the table has one. A row with no label is left out."""

    def parse(node: Field, label: Field, kind: Field | None, batch: Batch) -> pa.Table:
        columns = {"id": batch.ids(node)}
        if kind:
            columns["type"] = batch[kind].cast(TEXT)
            batch.judge("untyped_node", is_blank(columns["type"]))
        labels = label_lists(batch[label], label)
        batch.judge("no_list", mask(labels.is_null()) & (batch[label].type == TEXT))
        rows = batch.kept(**columns, labels=labels)
        found = pc.list_flatten(rows["labels"])
        rows = rows.drop("labels").take(pc.list_parent_indices(rows["labels"])).append_column("label", found)
        return rows.filter(~is_blank(found))

    scans = []
    for table in reader.open([path], SourceSettings(encoding=encoding), LABELS):
        node, label = _columns(table, LABELS, "label", names.LABELS)
        kind = by_name(table, names.NODE_TYPES, ONLY_ONE, table.fields) if len(table.fields) > 2 else None
        scans.append(Scan(table, [node, label, *filter(None, [kind])], partial(parse, node, label, kind)))
    require(len({len(scan.fields) for scan in scans}) == 1, f"{path}: only some of the files give node types")
    name, rows, figures = reader.scan(scans)
    require(figures["counts"]["kept"], f"{name} has no rows")
    return rows


def label_lists(cells: pa.Array, column: Field, single: pa.Array | None = None) -> pa.Array:
    """The labels in a cell that is a list, and otherwise the `single` one, which is by default the cell."""
    if pa.types.is_list(cells.type):
        return cells.cast(pa.list_(TEXT))
    # In a column of single labels, `[0, 10]` may be the name of a range.
    pattern = LIST if column.name.lower() == "labels" or pa.types.is_list(column.type) else r"""^\[(\]$|['"])"""
    alone = pa.ListArray.from_arrays(np.arange(len(cells) + 1), cells.cast(TEXT) if single is None else single)
    return lists(cells, alone, pattern)


def node_types(reader: Reader, path: str, encoding: str) -> Rows:
    """One row a node, with the strings `node` and `type`. A row that lacks either gives no type."""

    def parse(node: Field, kind: Field, batch: Batch) -> pa.Table:
        batch.judge("blank", is_blank(batch[kind]))
        return batch.kept(node=batch.ids(node), type=batch[kind].cast(TEXT))

    def check(batch: Batch, rows: pa.Table) -> pa.Table:
        for row in rows.filter(pc.not_equal(rows["type"], rows["other"]))[:1].to_pylist():
            raise InputError(
                f"node {row['node']!r} is both {row['type']!r} and {row['other']!r}; where types share ids, "
                "use --src-type and --dst-type, or src_type and dst_type columns in the edges"
            )
        return rows.drop("other")

    tables = reader.open([path], SourceSettings(encoding=encoding), NODES)
    columns = [_columns(table, NODES, "type", names.NODE_TYPES) for table in tables]
    name, rows, figures = reader.scan(
        [Scan(one, own, partial(parse, *own)) for one, own in zip(tables, columns, strict=True)], "drop"
    )
    require(figures["counts"]["kept"], f"{name} gives no node a type")
    return reader.rescan(name, reader.grouped(rows, ["node"], type=("type", "min"), other=("type", "max")), check).rows


def read_node_names(reader: Reader, path: str, encoding: str) -> Rows | None:
    """The strings `id`, `type` and `name`, if a table of node types has a column of names too."""

    def parse(node: Field, kind: Field, name: Field, batch: Batch) -> pa.Table:
        return batch.kept(id=batch.ids(node), type=batch[kind].cast(TEXT), name=batch[name].cast(TEXT))

    scans = []
    for table in reader.open([path], SourceSettings(encoding=encoding), NODES):
        columns = _columns(table, NODES, "type", names.NODE_TYPES)
        if name := by_name(table, names.NODE_NAMES, ONLY_ONE, [one for one in table.fields if one not in columns]):
            scans.append(Scan(table, [*columns, name], partial(parse, *columns, name)))
    return reader.scan(scans, "drop").rows if scans else None


def _columns(table: Table, subject: TableKind, what: str, usual: list[frozenset[str]]) -> tuple[Field, Field]:
    """The column of nodes and that of `what`. Two columns need no names, unless they have those of other things."""
    widest = max(table.head, key=len, default=[])
    require(
        not table.unnamed or len(widest) < 3, f"{table.name} has rows such as {' '.join(widest)[:60]!r}; {subject.form}"
    )
    node, value = (by_name(table, stems, ONLY_ONE, table.fields) for stems in (names.NODES, usual))
    named = [column for column in table.fields if column.name]
    if table.unnamed or (len(named) == 2 and (value or subject is LABELS)):
        rest = [column for column in named[:2] if column not in (node, value)]
        node = node or rest[0]
        value = value or rest[-1]
    if not (node and value):
        raise InputError(
            f"{table.name}: {subject.name} need columns named node and {what}, and found {table.column_list}"
        )
    table.id_type(node)
    return node, value


def read_walks(reader: Reader, inputs: Sequence[str], erased: Erased = NOBODY) -> Rows:
    """The column `walk`, an array of ids, and the parallel array `types` if the walks have one. None is empty.

    They skip the `erased` nodes.
    """
    require(inputs, "no walks were given; name a file or a folder")
    try:
        tables = reader.open(inputs, SourceSettings(), WALKS)
        columns = list(map(_walk_columns, tables))
        require(len(set(map(len, columns))) == 1, f"{tables[0].name}: only some of the inputs give node types")
        kind = common_id_type(_id_type(reader, table, own[0]) for table, own in zip(tables, columns, strict=True))
        scans = [
            Scan(table, own, partial(_parse_walks, kind, erased, own))
            for table, own in zip(tables, columns, strict=True)
        ]
        name, rows, figures = reader.scan(scans, noun="walk")
    except InputError as error:  # walks have no --encoding to point to
        raise InputError(str(error).replace(ENCODING_ADVICE, "save the walks as UTF-8")) from None
    require(figures["counts"]["kept"], f"{name} has no walks")
    return rows


def _parse_walks(kind: pa.DataType, erased: Erased, columns: list[Field], batch: Batch) -> pa.Table:
    def any_in(rows: pa.Array, where: np.ndarray) -> np.ndarray:
        return np.bincount(pc.list_parent_indices(rows).to_numpy()[where], minlength=len(rows)) > 0

    walks, *types = (lists(batch[column]).cast(pa.list_(TEXT)) for column in columns)
    batch.verdicts[batch.judged("invalid_json")] = VERDICTS.index("no_list")
    batch.judge("no_list", mask(walks.is_null()))
    batch.judge("empty_step", any_in(walks, is_blank(walks.flatten())))
    batch.judge("long_id", any_in(walks, mask(pc.greater(pc.binary_length(walks.flatten()), MAX_ID_BYTES))))
    batch.judge("blank", mask(pc.equal(walks.value_lengths(), 0)))
    for own in types:
        matching = mask(pc.equal(own.value_lengths(), walks.value_lengths()))
        batch.judge("wrong_types", ~matching | any_in(own, mask(own.flatten().is_null())))
    rows = batch.kept(**dict(zip(("walk", "types"), (walks, *types), strict=False)))
    rows = _without(erased, rows) if erased else rows
    return rows.set_column(0, "walk", rows["walk"].cast(pa.list_(kind)))


def _without(erased: Erased, walks: pa.Table) -> pa.Table:
    steps = [pc.list_flatten(column.combine_chunks()) for column in walks.columns]
    staying = ~erased.holds(*steps)
    sizes = np.bincount(np.asarray(pc.list_parent_indices(walks["walk"]), np.int64)[staying], minlength=len(walks))
    columns = [pa.ListArray.from_arrays(np.append(0, sizes.cumsum()), own.filter(staying)) for own in steps]
    return pa.table(columns, walks.column_names).filter(sizes > 0)


def _walk_columns(table: Table) -> list[Field]:
    """The column of walks, and that of their types if there is one."""
    arrays = [column for column in table.fields if pa.types.is_list(column.type)]
    types = [one for one in table.fields if one.name.lower() == "types" and (one in arrays or one.type == TEXT)]
    named = [column for column in table.fields if column.name.lower() in ("walk", "walks")]
    found = table.fields[:1] if table.unnamed == 1 else named[:1] or [one for one in arrays if one not in types]
    require(
        len(found) == 1 and (found[0] in arrays or found[0].type == TEXT),
        f"{table.name}: walks need one array column, or one named walk; the columns are {table.column_list}",
    )
    cells = [cell.strip() for cell in table.cells(found[0])] if table.head else []
    if 2 * len(odd := [c for c in cells if re.fullmatch(_OTHER_FORMS, c) and not re.match(LIST, c)]) > len(cells):
        raise InputError(
            f"{table.name} has lines such as {odd[0][:60]!r}; text holds one walk a line, with spaces between the ids, "
            "or has a header that names a column walk"
        )
    return [*found, *types[:1]]


def _id_type(reader: Reader, table: Table, walk: Field) -> pa.DataType:
    """Ids keep the type that a table or JSON gives them."""

    def note(batch: Batch) -> None:
        for name, pattern in ("words", r'["tf]|^[^\[]'), ("floats", "[.eE]"), ("long", r"\d{19}"):
            batch.figures.note(name, bool(matches(batch[walk], pattern).any()), max)

    kind = walk.type.value_type if pa.types.is_list(walk.type) else TEXT
    if table.description == "JSON Lines" and (found := reader.figures([Scan(table, [walk], note)])):
        kind = TEXT if found["words"] else pa.float64() if found["floats"] else TEXT if found["long"] else pa.int64()
    return table.id_type(walk, kind)
