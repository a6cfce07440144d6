"""What the rows of an input can be. The reader is the same for all, except in how it recognises a header."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from psembed.learning.features import MISSING
from psembed.spark_jobs.sources import names
from psembed.spark_jobs.sources.values import is_value

Row = Sequence[str]


@dataclass(frozen=True)
class Subject:
    name: str
    is_header: Callable[[Row], bool]  # whether these are its usual column names
    # Whether a first row of other words is a header, given the rows below; None asks the user.
    # A subject without this function has text with no usual header read as whole lines.
    guess_header: Callable[[Row, list[list[str]]], bool | None] | None = None
    one_column: bool = True
    form: str = ""  # how to write the file, for a subject that has no --header and --delimiter


def _has_digit(cell: str) -> bool:
    return bool(re.search(r"\d", cell))


def _is_unlike(cell: str, below: list[str]) -> bool:
    """Whether the cells below are all numbers or codes, of a shape that this one lacks."""
    if not (cell and below and all(map(_has_digit, below))):
        return False
    prefix = re.sub(r"\d.*", "", cell)
    return not _has_digit(cell) or (
        bool(re.fullmatch(r"\D{2,}[12]", cell)) and not any(other.startswith(prefix) for other in below)
    )


def _guess_edge_header(first: Row, rest: list[list[str]]) -> bool | None:
    ids = {cell for row in rest for cell in row[:2]}
    if any(map(is_value, first)) or ids.intersection(first[:2]):
        return False
    columns = [(cell, [row[i] for row in rest if len(row) == len(first)]) for i, cell in enumerate(first)]
    unlike = [_is_unlike(cell, below) for cell, below in columns]
    if (pair := names.numbered_pair(first)) and all(unlike[i] for i in pair) and len(first[pair[0]]) > 2:
        return True
    above_numbers = [bool(cell and below) and all(map(is_value, below)) for cell, below in columns]
    column_like = any(map(names.is_column_like, first))
    words = not any(_has_digit(cell) or cell.lower() in MISSING for cell in first if cell)
    if words and len(rest) > 2 and any(above_numbers) and (column_like or all(above_numbers) or len(columns) > 2):
        return True
    numbered = pair and re.match(r"(?i)(node|vertex|id)_?1", first[pair[0]]) and not any(map(_has_digit, ids))
    unsure = any(above_numbers) or all(unlike) or (any(unlike) and len(rest) > 4) or column_like or numbered
    return None if unsure else False


def _names_nodes(row: Row) -> bool:
    return any(map(names.is_column_like, row[:1])) and names.any_of(row[1:], names.LABELS[:1] + names.NODE_TYPES)


def _guess_node_header(first: Row, rest: list[list[str]]) -> bool | None:
    if _has_digit(first[0]) and not names.is_column_like(first[0]):
        return False
    return names.is_column_like(first[0]) or names.any_of(first, names.LABELS[:1] + names.NODE_TYPES) or None


def _names_ids(row: Row) -> bool:
    named = names.any_of(row, names.NODES[:1]) or any(re.search(r"(?i:[_ ]id)$|[a-z]I[dD]$", cell) for cell in row)
    series = list(row) == ["", "0"]  # as pandas writes one with its index
    return series or (len(row) > 1 and named and not any(map(is_value, row)))


EDGES = Subject("edges", names.has_ends, _guess_edge_header, one_column=False)
LABELS, NODES = (
    Subject(
        name,
        _names_nodes,
        _guess_node_header,
        one_column=False,
        form=f"write one node and one {column} a row, with a comma or a tab between, below the header node,{column}",
    )
    for name, column in (("labels", "label"), ("nodes", "type"))
)
NAMED = Subject("rows", lambda row: names.has_ends(row) or _names_nodes(row), lambda *_: True)  # must have a header
EXAMPLES = replace(NAMED, name="examples")
FEATURES = replace(NAMED, name="features", form="give it a header, such as id,age,city")
IDS = Subject("ids", _names_ids, form="write one id a line")
WALKS = Subject("walks", lambda row: names.any_of(row, names.WALKS), form="write one walk a line")
