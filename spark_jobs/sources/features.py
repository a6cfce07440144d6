"""Reads a table of node features or a catalogue: which column names the node, its type, and what each cell holds."""

import json
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from psembed.errors import InputError, require
from psembed.runs.erased import NOBODY, Erased
from psembed.runs.storage.objects import open_location
from psembed.spark_jobs.sources import SourceSettings, names
from psembed.spark_jobs.sources.cells import (
    DATE_LIKE,
    LONG,
    MISSING,
    dates,
    mask,
    matches,
    numbers,
    only,
    trimmed,
    without_thousands,
)
from psembed.spark_jobs.sources.dialect import FEATURES
from psembed.spark_jobs.sources.files import Storage, list_inputs
from psembed.spark_jobs.sources.nodes import ONLY_ONE
from psembed.spark_jobs.sources.reader import GetSpark, Reader, Rows, Scan
from psembed.spark_jobs.sources.roles import by_name, find_column
from psembed.spark_jobs.sources.tables import BAD, TEXT, Batch, Field, Table, is_blank, listed
from psembed.spark_jobs.sources.times import is_number

if TYPE_CHECKING:
    from psembed.spark_jobs.sources.edges import Edges


MOST_COLUMNS, MOST_ROWS = 4096, 10_000  # of a table, and of one node in it
CELL_CHARACTERS = 200_000  # that are read of a cell: enough for a vector of 8,000 numbers
_HEADER = "features need a header that names each column; add one, or give it as in --feature-header id,age,city"
_ROW_NUMBERS = r"Unnamed: \d+|(?i:index|row|level_0)"
_MOST_TYPES = 300  # that are counted: more than a graph may have, so that one of them is refused
_TOTALS = ("total", "totals", "grand total", "sum")

Kind = Literal["empty", "number", "switch", "time", "list", "text"]
_KINDS: tuple[Kind, ...] = "empty", "number", "switch", "time", "list", "text"  # a column has the first that fits
_SWITCHES = pa.array(["false", "true", "no", "yes", "n", "y", "f", "t", "0", "1"])
# The reader's advice names the flags of features, which a catalogue does not have.
_WORDING = {
    r",? or (pass it to|pass|give it as in|name its separator with|name their column with) --.*": "",
    r",? as in --feature-header.*": "",
    "--features": "--catalogue",
    "whose features": "whose rows",
    "features need": "a catalogue needs",
    "no column of features": "no column",
    "; fix them or pass --bad-rows drop": "",
}


@dataclass(frozen=True)
class FeatureTable:
    """`rows` has the strings `id`, `type` (null in a graph without types) and `name`, and `cells`, one a column."""

    name: str
    id_column: str
    columns: list[str]
    categories: list[str]  # the columns that are never numbers
    rows: Rows
    types: dict[str | None, int]  # rows by type
    has_names: bool
    decimal_comma: bool  # only in delimited text, since other formats have numbers of their own
    dropped: int  # rows that could not be read

    def positions(self, wanted: Sequence[str]) -> list[int]:
        own = [name.casefold() for name in self.columns]
        missing = [name for name in wanted if name.casefold() not in own]
        require(not missing, f"{self.name} lacks columns that the run's features had: {listed(missing)}")
        return [own.index(name.casefold()) for name in wanted]

    def by_node(self, node_type: str | None, columns: Sequence[str]) -> pa.Table:
        """Of a table in this process: `id`, `type` and `rows`, which are the node's cells in these columns."""
        rows = (self.rows.filter(pc.field("type") == node_type) if node_type else self.rows).sort_by("id")
        ids, counts = rows["id"].value_counts().flatten()
        for crowded in ids.filter(pc.greater(counts, MOST_ROWS))[:1].to_pylist():
            raise InputError(f"node {crowded[:60]!r} has more than {MOST_ROWS:,} rows of features")
        places = np.arange(len(rows))[:, None] * len(self.columns) + self.positions(columns)
        cells = _rows_of(pc.list_flatten(rows["cells"]).combine_chunks().take(places.ravel()), len(columns))
        by_node = pa.ListArray.from_arrays(np.append(0, counts.to_numpy().cumsum()), cells)
        return pa.table({"id": ids, "type": pa.repeat(pa.scalar(node_type, TEXT), len(ids)), "rows": by_node})


def load_feature_table(
    spark: GetSpark,
    given: str,
    settings: SourceSettings,
    nodes: pa.Table,
    usable: Collection[str] | None = None,
    edges: "Edges[Any] | None" = None,
    new: bool = True,
    erased: Erased = NOBODY,
) -> FeatureTable:
    """In this process."""
    types = nodes["type"].unique().drop_null().to_pylist()
    return FeatureReader(Reader(spark), given, settings, nodes, types, usable or types, edges, new, erased).read()


@dataclass
class FeatureReader:
    """`given` is PATH or TYPE=PATH. `nodes` has the graph's `id` as text and `type`, whose values are `types`.

    A table that does not say its type is of one of the `usable` ones. The `edges` tell the name of its column of ids.
    Unless its nodes may be `new`, many must be the graph's. The `erased` are left out.
    """

    reader: Reader
    given: str
    settings: SourceSettings
    nodes: Rows
    types: Collection[str]
    usable: Collection[str]
    edges: "Edges[Any] | None"
    new: bool
    erased: Erased
    missing: Sequence[str] = tuple(MISSING)  # the cells that become null, in lower case

    def read(self) -> FeatureTable:
        prefix, _, rest = self.given.partition("=")
        self.type = prefix if rest and prefix in self.types else None
        self.flags = self.settings.of_features(self.type, self.types)
        subject = replace(FEATURES, columns=tuple(filter(None, self.flags.get("header", "").split(","))))
        spelling = {name: self.flags[name] for name in ("delimiter", "quotes") if name in self.flags}
        settings = SourceSettings.model_validate(spelling | {"encoding": self.settings.encoding})
        try:
            self.tables = self.reader.open([rest if self.type else self.given], settings, subject)
            return self._checked(self._scanned())
        except InputError as error:
            message = re.sub("--(quotes|delimiter|time-format)", r"--feature-\1", str(error))
            if rest and not self.type and "/" not in prefix and "no such file" in message:
                known = f"the types are {', '.join(sorted(self.types))}" if self.types else "the nodes have no types"
                message += f"; if {prefix!r} is meant as a node type: {known}"
            raise InputError(message) from None

    def _scanned(self) -> FeatureTable:
        """Its `types` are those of its own column, or None."""
        first = self.tables[0]
        named = _named(first)
        plain = [one for one in named if one.type == TEXT or is_number(one.type)][:100]
        self._find({named[0].name, *_TOTALS, *(cell for one in plain for cell in first.cells(one))})
        starts_with_node = named[0].name in self._ids() and not names.names_a_node(named[0].name)
        require(not starts_with_node, f"{first.name} starts with the node {named[0].name!r}, and {_HEADER}")
        node = find_column(first, "feature-id", self.flags["id"]) if "id" in self.flags else self._id_column(plain)
        others = [one for one in named if one != node]
        kind = by_name(first, names.NODE_TYPES[:1], ONLY_ONE, others) if self.types else None
        kind = kind if kind and self._holds_types(kind.name) else None
        title = by_name(first, names.NODE_NAMES, ONLY_ONE, others)
        features = {one.name.strip(): one for one in others if one != kind}
        long = {names.stem(name): one for name, one in features.items()}
        if len(long) == len(features) and LONG[0] in long and long.keys() <= set(LONG):
            features = {role: long[role] for role in LONG if role in long}
        require(features, f"{first.name} has no column of features beside the ids in {node.name!r}")
        totals = [word for word in _TOTALS if word not in map(_loose, self._ids())]
        parse = partial(_parse, totals, self.flags.get("time_format"), self.settings.thousands_comma, self.missing)
        scans = []
        for table in self.tables:
            own = {one.name: one for one in _named(table)}
            alike = own.keys() == {one.name for one in named}
            require(alike, f"{first.name} and {table.name} have different columns")
            table.id_type(own[node.name])
            roles = [one and own[one.name] for one in (node, kind, title, *features.values())]
            scans.append(Scan(table, list(own.values()), partial(parse, roles)))
        name, rows, figures = self.reader.scan(scans, self.settings.bad_rows)
        require(figures["counts"]["kept"], f"{name} has no rows")
        asked = filter(None, self.flags.get("categories", "").split(","))
        return FeatureTable(
            name=name,
            id_column=node.name,
            columns=list(features),
            categories=[find_column(first, "feature-categories", one).name.strip() for one in asked],
            rows=rows,
            types=dict(sorted(figures["types"].items())),
            has_names=title is not None,
            decimal_comma=self.settings.decimal_comma and first.delimiter is not None,
            dropped=sum(figures["counts"][verdict] for verdict in BAD),
        )

    def _checked(self, table: FeatureTable) -> FeatureTable:
        """With the types of its rows settled, and held to the graph's nodes."""
        for other in sorted(filter(None, table.types.keys() - set(self.types))):
            raise InputError(
                f"{table.name}: {table.types[other]:,} rows have the type {other!r}, which no edge has; "
                f"remove them, or write --features {min(self.types)}=PATH if the column is a feature"
            )
        if self.type or (self.types and None in table.types):
            kind = self.type or self._type_of(table)
            written = None if None in table.types else kind
            require(written in table.types, f"{table.name} has no row of the type that it is given for")
            rows = self.reader.where(table.rows, "type", written, kind)
            table = replace(table, rows=rows, types={kind: table.types[written]})
        if len(table.types) == 1:
            self._check_matches(table, *table.types)
        return self._without_erased(table) if self.erased else table

    def _without_erased(self, table: FeatureTable) -> FeatureTable:
        erased = self.erased

        def parse(batch: Batch, rows: pa.Table) -> pa.Table:
            rows = rows.filter(~erased.among(rows))
            _note_types(batch, rows)
            return rows

        _, rows, figures = self.reader.rescan(table.name, table.rows, parse)
        require(figures["types"] or self.new, f"{table.name} has no rows but those of nodes that were erased")
        return replace(
            table, rows=rows, types={kind: figures["types"][kind] for kind in table.types if figures["types"][kind]}
        )

    def _find(self, values: set[str]) -> None:
        """Of the graph's nodes, note those that are `near` one of these values, and some `others`."""
        wanted = pa.array({_loose(value) for value in values if len(value) < 1000}, TEXT)

        def note(batch: Batch) -> None:
            ids, types = batch.columns.values()
            loose = pc.ascii_rtrim_whitespace(pc.ascii_ltrim(pc.utf8_lower(ids), "0 "))
            near = mask(pc.is_in(pc.replace_substring_regex(loose, r"\.0+$", ""), wanted))
            batch.figures.note("near", list(zip(*(one.filter(near).to_pylist() for one in (ids, types)), strict=True)))
            batch.figures.note("others", ids.filter(~near)[:200].to_pylist(), lambda some, more: (some + more)[:200])

        graph = self.reader.table("the graph", self.nodes.select(["id", "type"]))
        self.found = self.reader.figures([Scan(graph, graph.fields, note)])

    def _ids(self, kind: str | None = None) -> set[str]:
        """Of the nodes that the first rows name, exactly or nearly."""
        return {id for id, own in self.found.get("near", ()) if kind in (None, own)}

    def _id_names(self) -> dict[str, str | None]:
        """The stems that name the nodes of each type: the type's own, and that of its column in the edges."""
        columns = self.edges.id_columns if self.edges else {}
        kinds: list[str | None] = [self.type] if self.type or not self.usable else [*self.usable]
        vague = frozenset().union(*names.ENDS[0], *names.NODES)
        found = {names.stem(name): kind for kind in kinds for name in (kind, *columns.get(kind, ())) if name}
        return {stem: kind for stem, kind in found.items() if not (stem in vague or stem.isdigit())}

    def _id_column(self, columns: list[Field]) -> Field:
        """The one with the edges' own name or a usual one; else the first, unless another alone holds the ids."""
        table = self.tables[0]
        values = {one: set(table.cells(one)) for one in columns}
        near = set(map(_loose, self._ids(self.type)))
        held = {one: sum(_loose(cell) in near for cell in values[one]) for one in columns}
        sure = [one for one in columns if held[one] and not all(map(str.isdigit, values[one]))]  # no accident
        most = max((len(values[one]) for one in columns if held[one]), default=0)
        keys = [one for one in columns if len(values[one]) > 0.9 * most]
        own = [one for one in columns if names.stem(one.name) in self._id_names()]
        usual = [one for one in columns if names.stem(one.name) in names.NODES[0]]
        if own or usual:
            found = [one for one in own + usual if held[one]] or usual or own
            by_edges = [one for one in found if one in own and (self.type or one in keys)]
            found = [one for one in found if one in usual and one in sure] or by_edges or found
        else:
            rest = [one for one in columns if not re.fullmatch(_ROW_NUMBERS, one.name)]
            first = sorted(rest, key=lambda one: names.any_of([one.name], names.NODE_NAMES))[:1]
            holders = [one for one in rest if one in keys and 2 * held[one] > len(values[one]) and one not in first]
            found = [one for one in rest if one in sure and one in keys][:1]
            if not found and first and names.names_a_node(first[0].name):
                found = first
            elif not found and table.fields[0] in rest:  # else it may be pandas' index that has the ids
                found = first + [one for one in holders if len(values[one]) >= len(values[first[0]]) > 5]
        which = f"of {listed([one.name for one in found])}" if found else "column"
        advice = "name that column, or that index, id, or pass it to --feature-id"
        require(len(found) == 1, f"{table.name}: cannot tell which {which} has the ids; {advice}")
        return found[0]

    def _holds_types(self, name: str) -> bool:
        """If not, a column named `type` is a feature. Where a flag gives the type, it must hold nothing else."""
        types = pa.array(self.types, TEXT)

        def note(batch: Batch) -> None:
            known = mask(pc.is_in(trimmed(next(iter(batch.columns.values()))), types))
            batch.figures.note("known", int(known.sum()))
            batch.figures.note("other", int((~known & (batch.verdicts == 0)).sum()))

        found = self.reader.figures([Scan(one, [find_column(one, "features", name)], note) for one in self.tables])
        return bool(found.get("known") and not (self.type and found["other"]))

    def _nodes_of(self, kind: str | None) -> Rows:
        return self.reader.where(self.nodes, "type", kind, kind)

    def _type_of(self, table: FeatureTable) -> str:
        """The type that the column of ids is named for, or else the only one that has such ids."""
        kinds = sorted(self.usable)
        found = [kind for kind in kinds if len(kinds) == 1 or kind == self._id_names().get(names.stem(table.id_column))]
        found = found or [kind for kind in kinds if self.reader.shared(table.rows, "id", self._nodes_of(kind), "id")[0]]
        whose = f"could be of the types {' or '.join(found)}" if found else "are those of no node"
        advice = f"say whose features they are, as in --features {min(found or kinds)}=PATH"
        require(len(found) == 1, f"{table.name}: the ids in {table.id_column!r} {whose}; {advice}")
        return found[0]

    def _check_matches(self, table: FeatureTable, kind: str | None) -> None:
        """Refuse ids that are spelt otherwise than the nodes', and a table that has little in common with the graph."""
        column = table.id_column
        ids = set(self.tables[0].cells(find_column(self.tables[0], "feature-id", column)))
        near = self._ids(kind)
        strangers = sorted(ids - near)
        spellings = {_loose(id): id for id in near - ids}
        zeros_kept = any(re.match(r"0\d", id) for id in ids & near)
        missed = [id for id in strangers if _loose(id) in spellings and not (zeros_kept and id.isdigit())]
        if 10 * len(missed) > len(ids):
            both = f"the id {missed[0]!r} where the graph has {spellings[_loose(missed[0])]!r}"
            raise InputError(f"{table.name}: it has {both}; spell the ids as in the edges")
        if self.new or "id" in self.flags or 2 * len(strangers) <= len(ids):
            return
        shared = self.reader.shared
        sides = [(self._nodes_of(kind), "id")]
        if self.edges and not kind:  # the table may be about one side of the edges
            sides = [(self.edges.rows, end) for end in ("src", "dst")]
        counts = [(shared(table.rows, "id", *side)[0], shared(*side, *side)[0]) for side in sides]
        matched, size = max(counts, key=lambda both: both[0] / both[1])
        if 2 * matched >= size or 2 * matched >= (count := shared(table.rows, "id", table.rows, "id")[0]):
            return
        pairs = product(strangers[:50], self.found["others"] or self._ids())
        one, other = max(pairs, key=lambda pair: SequenceMatcher(None, pair[0][:60], pair[1][:60]).ratio())
        advice = f"pass --feature-id {column} if that is right" if matched else "name their column with --feature-id"
        if self.edges and column in self.edges.ignored:
            advice = f"make {column} an end of the edges too, with --dst or --src"
        raise InputError(
            f"{table.name}: {f'only {matched:,}' if matched else 'none'} of the {count:,} ids in {column!r} are "
            f"nodes of the graph (one is {one[:60]!r}, and a node is {other[:60]!r}); "
            f"spell them as in the edges, or {advice}"
        )


def _named(table: Table) -> list[Field]:
    named = [column for column in table.fields if column.name.strip()]
    require(named and not (table.unnamed or named[0].name.isdecimal()), f"{table.name}: {_HEADER}")
    require(len(named) <= MOST_COLUMNS, f"{table.name} has {len(named):,} columns, and the limit is {MOST_COLUMNS:,}")
    distinct = len({column.name.strip().casefold() for column in named}) == len(named)
    require(distinct, f"{table.name}: two columns have one name, among {table.column_list}")
    return named


def _loose(id: str) -> str:
    """Without what a spreadsheet or pandas may have changed."""
    return re.sub(r"\.0+$", "", id.lower().lstrip("0 ").rstrip())


def _parse(
    totals: list[str], time_format: str | None, thousands: bool, missing: Sequence[str], roles: list[Any], batch: Batch
) -> pa.Table:
    node, kind, title, *features = roles
    ids = batch.ids(node)
    last = np.arange(len(ids)) == len(ids) - 1
    batch.judge("total_row", last & mask(pc.is_in(pc.utf8_lower(ids), pa.array(totals, TEXT))))
    types, titles = (trimmed(batch[one]) if one else pa.nulls(len(batch), TEXT) for one in (kind, title))
    if kind:
        batch.judge("untyped_node", is_blank(types))
    cells = pa.concat_arrays([_cells(batch[column], time_format, missing) for column in features])
    cells = without_thousands(cells) if thousands else cells
    by_row = cells.take(np.arange(len(cells)).reshape(len(features), -1).T.ravel())
    rows = batch.kept(id=ids, type=types, name=only(titles, ~is_blank(titles)), cells=_rows_of(by_row, len(features)))
    _note_types(batch, rows)
    return rows


def _note_types(batch: Batch, rows: pa.Table) -> None:
    counts = Counter({one["values"]: one["counts"] for one in rows["type"].value_counts()[:_MOST_TYPES].to_pylist()})
    batch.figures.note("types", counts, lambda some, more: Counter(dict((some + more).most_common(_MOST_TYPES))))


def _rows_of(cells: pa.Array, width: int) -> pa.Array:
    return pa.ListArray.from_arrays(np.arange(0, len(cells) + 1, width), cells)


def _cells(column: pa.Array, time_format: str | None, missing: Sequence[str]) -> pa.Array:
    """Null if it is missing. A list or a vector is JSON, and a time in the format is spelt as in ISO 8601."""
    if pa.types.is_nested(column.type) or column.type == pa.binary():
        written = [json.dumps(one, default=str, ensure_ascii=False) for one in column.to_pylist()]
        column = pa.array(written, TEXT)
    text = trimmed(pc.utf8_slice_codeunits(column.cast(TEXT), 0, CELL_CHARACTERS))
    if time_format:
        times = dates(only(text, matches(text, "^.{6,40}$")), time_format)
        text = pc.if_else(np.isnan(times), text, pa.array(np.nan_to_num(times).astype("datetime64[s]")).cast(TEXT))
    return only(text, ~mask(pc.is_in(pc.ascii_lower(text), pa.array(missing))))


class Heading(NamedTuple):
    name: str
    kind: Kind
    odd: str | None  # a cell that is neither a number nor a time


class CatalogueTable(NamedTuple):
    """`rows` has the strings `id`, `type` and `name`, and `cells`, one a heading."""

    name: str
    headings: list[Heading]
    rows: Rows


def read_catalogue(
    reader: Reader, given: str, encoding: str, nodes: Rows, types: Collection[str], usable: Collection[str]
) -> CatalogueTable:
    """The arguments are as those of a `FeatureReader`."""
    settings = SourceSettings(encoding=encoding)
    try:
        table = FeatureReader(reader, given, settings, nodes, types, usable, None, True, NOBODY, [""]).read()
    except InputError as error:
        message = str(error)
        for pattern, wording in _WORDING.items():
            message = re.sub(pattern, wording, message)
        raise InputError(message) from None
    rows = reader.table(table.name, table.rows)
    cells = next(field for field in rows.fields if field.name == "cells")
    figures = reader.figures([Scan(rows, [cells], partial(_note_kinds, cells, len(table.columns)))])
    headings = [
        Heading(name, min(figures[f"kinds {number}"], key=_KINDS.index), figures.get(f"odd {number}"))
        for number, name in enumerate(table.columns)
    ]
    return CatalogueTable(table.name, headings, table.rows)


def stamp_of(given: str, types: Collection[str | None]) -> str:
    """It changes whenever one of the table's files does."""
    prefix, _, rest = given.partition("=")
    storage = Storage()
    listings = list_inputs([rest if rest and prefix in types else given], lambda at: (storage, storage.qualified(at)))
    return repr([(match, open_location(match).stamp()) for listing in listings for match in listing.matches])


def are_missing(cells: pa.Array) -> np.ndarray:
    """Outside a column of text, where NA may be a country."""
    return mask(pc.is_in(pc.ascii_lower(cells), pa.array(MISSING)))


def measured(cells: pa.Array, kind: Kind) -> np.ndarray:
    """Numbers, times in seconds, or switches as 0 and 1. NaN for a cell that is not of the kind."""
    if kind == "number":
        return numbers(cells)
    if kind == "time":
        return dates(only(cells, matches(cells, f"^{DATE_LIKE}$")))
    return pc.index_in(pc.ascii_lower(cells), _SWITCHES).cast(pa.float64()).to_numpy(zero_copy_only=False) % 2


def _note_kinds(column: Field, width: int, batch: Batch) -> None:
    cells = pc.list_flatten(batch[column])
    for number in range(width):
        own = cells.take(np.arange(number, len(cells), width)).unique().drop_null()
        own = own.filter(~are_missing(own))
        fitting = {kind: ~np.isnan(measured(own, kind)) for kind in _KINDS[1:4]} if len(own) else {}
        kinds = {kind for kind, fits in fitting.items() if fits.all()} | {"text"}
        kinds |= {"list"} if matches(own, r"^\[.*\]$").all() else set()
        batch.figures.note(f"kinds {number}", kinds if len(own) else set(_KINDS), set.intersection)
        if fitting and len(odd := own.filter(~fitting["number"] & ~fitting["time"])):
            batch.figures.note(f"odd {number}", pc.min(odd).as_py()[:60], min)
