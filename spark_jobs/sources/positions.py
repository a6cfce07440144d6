"""Tells what the columns of edges without a header are, and asks where they can be read in more than one way."""

import re
from collections import Counter
from itertools import pairwise

from psembed.errors import InputError
from psembed.spark_jobs.sources.dialect import SPACES
from psembed.spark_jobs.sources.settings import SourceSettings
from psembed.spark_jobs.sources.table import Field, Table
from psembed.spark_jobs.sources.values import LIST, is_value

_EPOCH_OR_YEAR = r"\d{9,}(\.\d*)?|\d(\.\d+)?[eE]\+?(09|9|1\d)|(19|20)\d\d([01]\d[0-3]\d)?"
_DATE = r"\d+([-/.])\d+\1\d+.*"
_TIME = f"{_EPOCH_OR_YEAR}|{_DATE}"


def _mostly(pattern: str, cells: list[str]) -> bool:
    return sum(bool(re.fullmatch(pattern, cell)) for cell in cells) > len(cells) / 2


def _is_words(cells: list[str]) -> bool:
    return bool(cells) and not any(map(is_value, cells))


def _may_be_adjacency(table: Table) -> bool:
    """Whether there are spaces between the columns, and one line for each node."""
    return table.delimiter in (SPACES, "\t") and len(set(table.cells(0))) == len(table.sample)


def _first_column_rises(table: Table) -> bool:
    first = table.cells(0)
    numbers = len(first) > 4 and all(map(str.isdecimal, first))
    return numbers and sum(int(a) < int(b) for a, b in pairwise(first)) >= 0.95 * (len(first) - 1)


def _has_row_numbers(table: Table, settings: SourceSettings) -> bool:
    """Whether the first column rises, and the next two could be the ends of an edge."""
    second, third = table.cells(1), table.cells(2)
    if not _first_column_rises(table) or _mostly(_TIME, third):
        return False
    if table.unnamed > 3 and not (settings.weight or settings.time):  # which is a question in any case
        return True
    if not all(map(str.isdecimal, second + third)):
        return _is_words(third) and (len(set(third)) > 5 or not set(second).isdisjoint(third))
    # A chain or a tree also has one line for each node, but its weights do not spread as its ids do.
    spread = len(set(third)) > 5 and 2 * max(map(int, third)) >= max(map(int, second))
    return spread and len(set(second)) < 0.9 * len(second) < len(set(zip(second, third, strict=False)))


def refuse_other_forms(table: Table, settings: SourceSettings) -> None:
    """Refuse a table whose first two columns are unlikely to be the two ends."""
    rows, (first, second, third) = table.sample, (set(table.cells(i)) for i in range(3))
    ragged = len(set(map(len, rows))) > 1 and third and not any("." in cell for row in rows for cell in row[2:])
    if settings.format == "auto" and _may_be_adjacency(table) and ragged:
        raise InputError(
            f"{table.name} looks like adjacency lists, a node and its neighbours on each line; "
            "pass --format adjacency if so, or --format csv if each line is one edge"
        )
    if settings.src or settings.dst or table.unnamed < 3:
        return
    example, few = ",".join(rows[0])[:80], 2 * len(second) <= min(len(rows), max(len(first), len(third)))
    few = few and len(second) > 1 and len(third) > 5
    like_first = 2 * len(third) >= len(first) and all(map(str.isdecimal, first | third))
    ids = bool(first & third) or few if _is_words([*third]) else few and like_first
    if _has_row_numbers(table, settings):
        raise InputError(
            f"{table.name}: column 1 looks like row numbers ({example}); pass --src 2 --dst 3, "
            "or --src 1 --dst 2 if it holds nodes"
        )
    if _is_words([*second]) and not second & (first | third) and ids and not _mostly(_EPOCH_OR_YEAR, [*third]):
        raise InputError(
            f"{table.name} looks like triples ({example}), with a relation in column 2; "
            f"pass --src 1 --dst 3{' --weight none' * (table.unnamed == 3)}, or --src 1 --dst 2 if column 2 holds nodes"
        )


def refuse_lists(table: Table, position: int) -> None:
    """Refuse a column in which each cell is several ids. Names have spaces too, but their words recur less."""
    cells = table.cells(position)
    lists = [re.split(r"[ ,;|]+", cell) for cell in cells]
    words = Counter(word for words in lists for word in words)
    varied = len(set(map(len, lists))) > 2 and len(set(cells)) > len(cells) / 2 and words.total() > 2 * len(cells)
    codes = all(re.fullmatch(r"\S*\d\S*", word) for word in words)
    one_line_a_node = len(set(table.cells(0))) == len(table.sample)
    if (_mostly(LIST, cells) and words.total() > len(cells)) or (
        varied and (codes or (one_line_a_node and 3 * len(words) < words.total()))
    ):
        plain = table.unnamed == 2 and table.delimiter == "\t" and not re.search(r"[,;|\[]", "".join(cells))
        raise InputError(
            f"{table.name}: column {table.fields[position].name} holds lists of ids ({cells[0][:60]}); "
            f"{'pass --format adjacency' if plain else 'write one row for each edge'}, "
            "or pass --format csv if each cell is one id"
        )


def may_be_ratings(table: Table) -> bool:
    """Whether the rows have the form of MovieLens's: two numbers, stars and a time."""
    stars, times = table.cells(2), table.cells(3)
    rated = len(set(stars)) > 1 and all(re.fullmatch(r"(\d|10)(\.[05])?", cell) for cell in stars)
    timed = table.unnamed == 4 and _mostly(_TIME, times)
    return table.roles is None and table.unnamed > 2 and rated and (timed or table.delimiter == "::")


def by_position(table: Table, chosen: dict[str, Field], off: set[str], settings: SourceSettings) -> dict[str, Field]:
    """The weight or the time."""
    free = [i for i in range(table.unnamed) if table.fields[i] not in chosen.values()]
    if table.roles is not None:
        return {role: table.fields[i] for role, i in table.roles.items() if i in free and role not in {*chosen, *off}}
    if settings.src and settings.dst:
        free = [i for i in free if not (_is_words(table.cells(i)) or (i == 0 and _first_column_rises(table)))]
    if not free or not table.sample or "weight" in off or "weight" in chosen or "time" in chosen:
        return {}
    position, cells, example = free[0] + 1, table.cells(free[0]), ",".join(table.sample[0])[:80]
    adjacency = ", or --format adjacency if they are neighbours" if _may_be_adjacency(table) else ""
    if len(free) > 1:
        times = [i for i in free if _mostly(_TIME, table.cells(i))]
        weights = [i + 1 for i in free if i not in times and not _is_words(table.cells(i))]
        flags = ", ".join([f"--weight {(*weights, 'none')[0]}", *(f"--time {i + 1}" for i in times[:1])])
        types = "; add --src-type user --dst-type item if they are ratings" if may_be_ratings(table) else adjacency
        raise InputError(
            f"{table.name} has {table.unnamed} columns and no header ({example}); say what they are, "
            f"as with {flags}{types}"
        )
    if "time" not in off and _mostly(_DATE, cells):
        return {"time": table.fields[free[0]]}
    if "time" not in off and _mostly(_EPOCH_OR_YEAR, cells):
        raise InputError(
            f"{table.name}: column {position} may be a time or a weight ({example}); "
            f"pass --time {position} or --weight {position}"
        )
    if _is_words(cells):
        raise InputError(
            f"{table.name}: column {position} holds no weights ({example}); pass --weight none if the ends are "
            f"columns 1 and 2, or else name them with --src and --dst{adjacency}"
        )
    if settings.format == "auto" and adjacency and _may_be_neighbours([r for r in table.sample if len(r) > 2]):
        raise InputError(
            f"{table.name}: column {position} may be a weight or a second neighbour ({example}); "
            f"pass --weight {position} or --format adjacency"
        )
    return {"weight": table.fields[free[0]]}


def _may_be_neighbours(rows: list[list[str]]) -> bool:
    """Whether no line repeats a value, and the last column mostly holds ids."""
    ids, last = {cell for row in rows for cell in row[:2]}, [row[2] for row in rows]
    varied = len(rows) >= 100 and all(map(str.isdigit, [*last, *ids])) and len(set(last)) > len(rows) / 2
    distinct = all(len(set(row)) == len(row) for row in rows)
    return distinct and (varied or sum(cell in ids for cell in last) > len(rows) / 2)
