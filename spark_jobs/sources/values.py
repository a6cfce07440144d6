"""Parses and validates ids and weights."""

import re
from collections.abc import Iterable

from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from psembed.errors import InputError
from psembed.spark_jobs.engine.versions import (
    try_cast,
)
from psembed.spark_jobs.sources.lines import NULL
from psembed.spark_jobs.sources.table import Field, Table

MAX_ID_BYTES = 4096
MIN_WEIGHT, MAX_WEIGHT = 1e-300, 1e300
# Spark's own cast would also take `1d` and `0x1p3`.
NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_COMMA_NUMBER = r"^[-+]?([0-9]+|[1-9][0-9]{0,2}([. \u00a0\u202f][0-9]{3})+)(,[0-9]+)?([eE][-+]?[0-9]+)?$"
LIST = r"""^\[\s*(['"].*|([-\d]|null)[^\]]*)?\]$"""
TEXT_TYPES = (T.StringType, T.VarcharType, T.CharType)


def check_id_type(table: str, column: str, kind: T.DataType) -> None:
    whole = isinstance(kind, T.IntegralType) or (isinstance(kind, T.DecimalType) and kind.scale == 0)
    if not (whole or isinstance(kind, (*TEXT_TYPES, T.NullType))):
        raise InputError(
            f"{table}: column {column!r} holds {kind.simpleString()} values, and ids are strings or integers; "
            "cast it, for example in --sql"
        )


def is_value(cell: str) -> bool:
    """Whether a cell is a number or a date in any spelling, and so no name of a column."""
    return bool(re.fullmatch(rf"{NUMBER}|[-+]?\d[\d\s.,:/TZ+-]*|(?i:[-+]?(nan|inf|infinity))", cell))


def parse_list(table: Table, field: Field, otherwise: Column | None = None, pattern: str = LIST) -> Column:
    """A column as arrays. A cell of text is a list as JSON or Python writes it, or `otherwise`, or ids and spaces."""
    cell = F.col(field.key)
    if isinstance(field.type, T.ArrayType) and not table.text:
        return cell
    text = F.trim(cell.cast("string"))
    words = F.transform(F.regexp_extract_all(text, F.lit(r"[^ \t]+"), 0), lambda word: F.when(word != NULL, word))
    return F.when(text.rlike(pattern), F.from_json(text, "array<string>")).otherwise(
        words if otherwise is None else otherwise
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
    number = F.when(text.rlike(f"^{NUMBER}$"), try_cast(text, "double"))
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
