"""Decides which column is the source, the destination, the weight and the time."""

from dataclasses import dataclass

from psembed.errors import InputError
from psembed.spark_jobs.sources import names
from psembed.spark_jobs.sources.positions import by_position, refuse_lists, refuse_other_forms
from psembed.spark_jobs.sources.settings import SourceSettings
from psembed.spark_jobs.sources.table import Field, Table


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
    if table.unnamed and table.roles is None:
        refuse_other_forms(table, settings)
    if "src" not in chosen or "dst" not in chosen:
        chosen |= _ends(table, chosen)
    if settings.format == "auto":
        refuse_lists(table, table.fields.index(chosen["dst"]))
    if table.unnamed:
        chosen |= by_position(table, chosen, off, settings)
    for role, usual in (("weight", names.WEIGHTS), ("time", names.TIMES)):
        if role not in {*chosen, *off} and (field := by_name(table, usual, f"--{role}", _free(table, chosen))):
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
