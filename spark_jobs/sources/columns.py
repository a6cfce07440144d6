"""Decides which column is the source, the destination, the weight and the time."""

import re
from dataclasses import dataclass

from psembed.errors import InputError
from psembed.spark_jobs.sources import names
from psembed.spark_jobs.sources.dialect import is_value
from psembed.spark_jobs.sources.settings import SourceSettings
from psembed.spark_jobs.sources.table import Field, Table

_EPOCH_OR_YEAR = r"\d{9,}(\.\d*)?|\d(\.\d+)?[eE]\+?(09|9|1\d)|(19|20)\d\d([01]\d[0-3]\d)?"
_DATE = r"\d+([-/.])\d+\1\d+.*"


@dataclass(frozen=True)
class Roles:
    src: Field
    dst: Field
    weight: Field | None = None
    time: Field | None = None
    src_type: Field | None = None
    dst_type: Field | None = None

    def describe(self, table: Table) -> list[str]:
        def label(field: Field) -> str:
            return f"column {field.name}" if field in table.fields[: table.unnamed] else field.name

        used = {role: field for role, field in vars(self).items() if field}
        lines = [", ".join(f"{role} = {label(field)}" for role, field in used.items())]
        if ignored := [label(field) for field in table.fields if field.name and field not in used.values()]:
            lines.append(f"ignored: {_listed(ignored)}")
        return lines


def choose_roles(table: Table, settings: SourceSettings) -> Roles:
    flags = {"src": settings.src, "dst": settings.dst, "weight": settings.weight, "time": settings.time}
    off = {role for role in ("weight", "time") if (flags[role] or "").lower() == "none"}
    given = {role: flag for role, flag in flags.items() if flag is not None and role not in off}
    chosen = {role: find_column(table, role, flag) for role, flag in given.items()}
    if len({field.key for field in chosen.values()}) < len(chosen):
        raise InputError(f"{table.name}: two of {', '.join(f'--{role}' for role in chosen)} name the same column")
    if "src" not in chosen or "dst" not in chosen:
        chosen |= _ends(table, chosen)
    if table.unnamed:
        chosen |= _by_position(table, chosen, off, settings)
    for role, usual in (("weight", names.WEIGHTS), ("time", names.TIMES)):
        if (
            role not in chosen
            and role not in off
            and (field := by_name(table, usual, f"--{role}", _free(table, chosen)))
        ):
            chosen[role] = field
    if not (settings.src_type or settings.dst_type or settings.nodes or settings.sequences):
        src_type = by_name(table, names.SRC_TYPES, "--src-type", _free(table, chosen))
        dst_type = by_name(table, names.DST_TYPES, "--dst-type", _free(table, chosen))
        if src_type and dst_type:
            chosen |= {"src_type": src_type, "dst_type": dst_type}
    return Roles(**chosen)


def by_name(table: Table, usual: list[frozenset[str]], remedy: str, among: list[Field]) -> Field | None:
    """The column that has one of the surest of the usual names."""
    for stems in usual:
        found = [field for field in among if names.stem(field.name) in stems]
        if len(found) > 1:
            raise InputError(
                f"{table.name}: columns {found[0].name!r} and {found[1].name!r} could play the same part; "
                f"choose one with {remedy}"
            )
        if found:
            return found[0]
    return None


def column_list(table: Table) -> str:
    return _listed([field.name for field in table.fields])


def _listed(columns: list[str]) -> str:
    return ", ".join(column[:40] for column in columns[:20]) + (f" and {len(columns) - 20} more" * (len(columns) > 20))


def _free(table: Table, chosen: dict[str, Field]) -> list[Field]:
    return [field for field in table.fields if field not in chosen.values()]


def find_column(table: Table, role: str, flag: str) -> Field:
    found = [field for field in table.fields if field.name == flag]
    found = found or [field for field in table.fields if field.name.strip().casefold() == flag.strip().casefold()]
    if len(found) > 1:
        raise InputError(f"{table.name}: several columns are called {flag!r}; give --{role} a position, from 1")
    if found:
        return found[0]
    if flag.isdecimal() and 1 <= int(flag) <= len(table.fields):
        return table.fields[int(flag) - 1]
    raise InputError(f"{table.name} has no column {flag!r} for --{role}; its columns are {column_list(table)}")


def find_ends(table: Table, missing: list[str], among: list[Field]) -> dict[str, Field]:
    """Columns with usual names for the `missing` of `src` and `dst`, or none."""
    stems = {names.stem(field.name) for field in among}
    for pair in names.ENDS:
        usual = dict(zip(("src", "dst"), pair, strict=True))
        if all(stems & usual[role] for role in missing):
            found = {role: by_name(table, [usual[role]], f"--{role}", among) for role in missing}
            return {role: field for role, field in found.items() if field}
    if len(missing) == 2 and (numbered := names.numbered_pair([field.name for field in among])):
        return {"src": among[numbered[0]], "dst": among[numbered[1]]}
    return {}


def _ends(table: Table, chosen: dict[str, Field]) -> dict[str, Field]:
    """Columns for those of `src` and `dst` that no flag names."""
    missing = [role for role in ("src", "dst") if role not in chosen]
    free = _free(table, chosen)
    if table.unnamed:
        rest = [field for field in free if field in table.fields[: table.unnamed]]
    elif found := find_ends(table, missing, free):
        return found
    else:
        # Two columns with names that say nothing can only be the two ends.
        measures = frozenset().union(*names.WEIGHTS, *names.TIMES)
        rest = [field for field in free if field.name and names.stem(field.name) not in measures]
        one_sided = any(names.stem(field.name) in side for field in rest for side in names.ENDS[0])
        if len(rest) != len(missing) or (one_sided and len(missing) == 2):
            rest = []
    if len(rest) < len(missing):
        raise InputError(
            f"{table.name}: cannot tell which columns are the two ends of an edge among {column_list(table)}; "
            f"name them with {' and '.join(f'--{role}' for role in missing)}"
        )
    return dict(zip(missing, rest, strict=False))


def _by_position(table: Table, chosen: dict[str, Field], off: set[str], settings: SourceSettings) -> dict[str, Field]:
    """The weight or time of a file without a header."""
    free = [i for i in range(table.unnamed) if table.fields[i] not in chosen.values()]
    if table.roles is not None:
        return {role: table.fields[i] for role, i in table.roles.items() if i in free and role not in {*chosen, *off}}
    if not free or "weight" in off or "weight" in chosen or "time" in chosen:
        return {}
    position, example = free[0] + 1, ",".join(table.sample[0])[:80]
    if len(free) > 1:
        raise InputError(
            f"{table.name} has {table.unnamed} columns and no header ({example}); say what they are with "
            f"--weight {position}, --time {position + 1} or --weight none, or pass --format adjacency"
        )
    field, cells = table.fields[free[0]], [row[free[0]] for row in table.sample if row[free[0]]]

    def mostly(pattern: str) -> bool:
        return sum(bool(re.fullmatch(pattern, cell)) for cell in cells) > len(cells) / 2

    if "time" not in off and mostly(_DATE):
        return {"time": field}
    if "time" not in off and mostly(_EPOCH_OR_YEAR):
        raise InputError(
            f"{table.name}: column {position} may be a time or a weight ({example}); "
            f"pass --time {position} or --weight {position}"
        )
    if cells and not any(map(is_value, cells)):
        raise InputError(
            f"{table.name}: column {position} holds no weights ({example}); pass --weight none to ignore it, "
            "--src and --dst to choose other columns, or --format adjacency if it holds neighbours"
        )
    if settings.format == "auto" and table.spaced and _may_be_neighbours(table.sample):
        raise InputError(
            f"{table.name}: column {position} may be a weight or a second neighbour ({example}); "
            f"pass --weight {position} or --format adjacency"
        )
    return {"weight": field}


def _may_be_neighbours(rows: list[list[str]]) -> bool:
    """Whether each node has one line, no line repeats a value, and the last column mostly holds ids."""
    if len({row[0] for row in rows}) < len(rows) or any(len(set(row)) < len(row) for row in rows):
        return False
    ids = {cell for row in rows for cell in row[:2]}
    last = [row[2] for row in rows]
    varied = len(rows) >= 100 and all(map(str.isdigit, [*last, *ids])) and len(set(last)) > len(rows) / 2
    return varied or sum(cell in ids for cell in last) > len(rows) / 2
