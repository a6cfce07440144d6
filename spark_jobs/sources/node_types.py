"""Gives each end of an edge its type, and notices ids that would be merged or split by mistake."""

from itertools import product

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from psembed.errors import InputError
from psembed.spark_jobs.sources import names
from psembed.spark_jobs.sources.accounting import measure
from psembed.spark_jobs.sources.columns import Roles
from psembed.spark_jobs.sources.positions import may_be_ratings
from psembed.spark_jobs.sources.settings import SourceSettings
from psembed.spark_jobs.sources.table import Table

FLOAT_ID = r"^-?(\d+\.0+|\d(\.\d+)?[eE]\+\d+)$"


def given_types(settings: SourceSettings) -> tuple[str, str] | None:
    """The types that the flags give to all sources and all destinations."""
    if settings.nodes and (settings.src_type or settings.dst_type):
        raise InputError("give node types either with --nodes or with --src-type and --dst-type, not both")
    if settings.sequences:  # both ends of an edge come from the dst column
        return (settings.dst_type, settings.dst_type) if settings.dst_type else None
    if settings.src_type and settings.dst_type:
        return settings.src_type, settings.dst_type
    if settings.src_type or settings.dst_type:
        raise InputError("--src-type and --dst-type go together; pass both")
    return None


def refuse_shared_ids(rows: DataFrame, table: Table, roles: Roles) -> None:
    """Refuse to merge, say, user 42 with item 42."""
    source, destination, kinds = roles.src.name, roles.dst.name, None
    shared = rows.select("src").intersect(rows.select("dst"))
    if names.are_different_kinds(source, destination):
        kinds = names.stem(source), names.stem(destination)
    elif may_be_ratings(table):
        source, destination, kinds = f"column {source}", f"column {destination}", ("user", "item")
        if table.delimiter != "::":  # a signed network has this form too, but no one in it rates themselves
            shared = rows.where("src = dst")
    if kinds and (found := shared.take(1)):
        raise InputError(
            f"{table.name}: id {found[0][0]!r} occurs in both {source} and {destination}; pass "
            f"--src-type {kinds[0]} --dst-type {kinds[1]} to keep them apart, "
            "or the same type twice if they are one node"
        )


def refuse_float_ids(name: str, rows: DataFrame, one_space: bool) -> None:
    """Refuse `7` beside `7.0` among whole numbers, as pandas writes a column that once held a null."""
    forms = {"integer": r"^(0|-?[1-9]\d*)$", "float": FLOAT_ID, "point": r"^-?\d+\.0+$"}
    measures: dict[str, Column] = {}
    for end in ("src", "dst"):
        id = F.col(end).cast("string")
        measures |= {f"{end} {form}": F.min(F.when(id.rlike(pattern), id)) for form, pattern in forms.items()}
        measures[f"{end} other"] = F.count_if(~id.rlike(forms["integer"]) & ~id.rlike(FLOAT_ID))
    found = measure(rows, measures)
    for one, other in product([end for end in ("src", "dst") if not found[f"{end} other"]], repeat=2):
        all_floats = not found[f"{other} integer"] and found[f"{other} float"]
        integer, float = found[f"{one} integer"], found[f"{one} point"] if one == other else one_space and all_floats
        if integer and float:
            places, types = ("some rows", "others"), ""
            if one != other:
                places, types = (
                    ("one column", "the other"),
                    ", or pass --src-type and --dst-type if they are two kinds of node",
                )
            raise InputError(
                f"{name}: ids are written like {integer} in {places[0]} and like {float} in {places[1]}, so they "
                f"would never match; write all as integers{types}"
            )
