"""Parses and validates ids and weights."""

import re
from collections.abc import Iterable

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from psembed.errors import InputError
from psembed.spark_jobs.sources.table import Field

MAX_ID_BYTES = 4096
MIN_WEIGHT, MAX_WEIGHT = 1e-300, 1e300
# Spark's own cast would also take `1d` and `0x1p3`.
NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_COMMA_NUMBER = r"^[-+]?([0-9]+|[1-9][0-9]{0,2}([. \u00a0\u202f][0-9]{3})+)(,[0-9]+)?([eE][-+]?[0-9]+)?$"
TEXT_TYPES = (T.StringType, T.VarcharType, T.CharType)


def check_id_type(table: str, column: str, kind: T.DataType) -> None:
    whole = isinstance(kind, T.IntegralType) or (isinstance(kind, T.DecimalType) and kind.scale == 0)
    if not (whole or isinstance(kind, (*TEXT_TYPES, T.NullType))):
        raise InputError(
            f"{table}: column {column!r} holds {kind.simpleString()} values, and ids are strings or integers; "
            "cast it, for example in --sql"
        )


def check_id_spelling(table: str, sources: list[str], destinations: list[str]) -> None:
    """Refuse `7` in one column beside `7.0` in the other, as pandas writes a column that once held a null."""
    for plain, floats in ((sources, destinations), (destinations, sources)):
        floats = [cell for cell in floats if cell]
        spelt_as_floats = floats and all(re.fullmatch(r"\d+\.0+|\d(\.\d+)?[eE]\+\d+", cell) for cell in floats)
        if spelt_as_floats and any(plain) and all(cell.isdigit() for cell in plain if cell):
            raise InputError(
                f"{table}: ids are written like {max(plain)} in one column and like {floats[0]} in the other, so "
                "they would never match; write both as integers, or pass --src-type and --dst-type if they differ"
            )


def common_id_type(kinds: Iterable[T.DataType]) -> T.DataType:
    """The type that holds ids of all these types exactly."""
    distinct = set(kinds)
    if all(isinstance(kind, T.IntegralType) for kind in distinct):
        return distinct.pop() if len(distinct) == 1 else T.LongType()
    only = distinct.pop()
    return only if isinstance(only, T.DecimalType) and not distinct else T.StringType()


def id_verdict(column: str, kind: T.DataType) -> Column:
    """Why the id in this column is refused, or null."""
    if not isinstance(kind, T.StringType):
        return F.expr(f"case when {column} is null then 'empty_id' end")
    return F.expr(
        f"""case when {column} is null or trim({column}) = '' then 'empty_id'
                 when octet_length({column}) > {MAX_ID_BYTES} then 'long_id' end"""
    )


def parse_weight(table: str, field: Field, decimal_comma: bool) -> Column:
    """A column as doubles: null where it is no number."""
    if isinstance(field.type, T.NumericType | T.BooleanType):
        return F.col(field.key).cast("double")
    if not isinstance(field.type, (*TEXT_TYPES, T.NullType)):
        raise InputError(
            f"{table}: column {field.name!r} holds {field.type.simpleString()} values, not weights; "
            "pass another column to --weight, or --weight none"
        )
    text = F.trim(F.col(field.key).cast("string"))
    if decimal_comma:
        text = F.when(text.rlike(_COMMA_NUMBER), F.translate(text, ",. \u00a0\u202f", "."))
    number = F.when(text.rlike(f"^{NUMBER}$"), text.try_cast("double"))
    underflowed = text.rlike(r"^[^eE]*[1-9].*[eE]-")
    return F.when(F.when(number == 0, underflowed), None).otherwise(number)


def weight_verdict(field: Field, decimal_comma: bool) -> Column:
    """Why the parsed column `weight` is refused, or null."""
    comma = "false" if decimal_comma else f"cast({field.key} as string) rlike '^[-0-9.\\\\h]+,[0-9.,]+$'"
    return F.expr(
        f"""case when weight is null and {comma} then 'comma_in_weight'
                 when weight is null or isnan(weight) then 'unreadable_weight'
                 when weight < 0 then 'negative_weight'
                 when weight > {MAX_WEIGHT} or weight > 0 and weight < {MIN_WEIGHT} then 'extreme_weight' end"""
    )
