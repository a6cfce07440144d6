"""Reads stored walks, or any other sequences of ids."""

import re
from collections.abc import Sequence
from dataclasses import replace

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from psembed.errors import InputError, require
from psembed.spark_jobs.engine.versions import (
    try_cast,
    undecodable,
)
from psembed.spark_jobs.sources.accounting import check_rows, measure, with_verdict
from psembed.spark_jobs.sources.columns import column_list
from psembed.spark_jobs.sources.failures import explained
from psembed.spark_jobs.sources.inputs import open_inputs
from psembed.spark_jobs.sources.lines import ENCODING_ADVICE
from psembed.spark_jobs.sources.settings import SourceSettings
from psembed.spark_jobs.sources.subjects import WALKS
from psembed.spark_jobs.sources.table import Field, Table
from psembed.spark_jobs.sources.values import LIST, MAX_ID_BYTES, check_id_type, common_id_type, parse_list

_VERDICTS = {
    "walk": f"""case when walk is null then 'no_list'
    when exists(walk, id -> id is null or trim(cast(id as string)) = '') then 'empty_step'
    when exists(walk, id -> octet_length(cast(id as string)) > {MAX_ID_BYTES}) then 'long_id'
    when exists(walk, id -> {undecodable("cast(id as string)")}) then 'undecodable'
    when size(walk) = 0 then 'blank' end""",
    "types": "case when not size(types) <=> size(walk) or exists(types, t -> t is null) then 'wrong_types' end",
}
# `a,b,c`; `user,a b c`; and a list beside other columns.
_OTHER_FORMS = r"""[^\s,;]+([,;] ?[^\s,;]+)+|[^\s,;]*[,;][^,;]*|.*\[['"\d].*,.*\].*"""


def read_walks(spark: SparkSession, inputs: Sequence[str]) -> DataFrame:
    """The column `walk`, an array of ids, and the parallel array `types` if the walks have one.

    One Spark job checks every id. Walks of no ids are left out.
    """
    require(inputs, "no walks were given; name a file or a folder")
    try:
        tables = open_inputs(spark, inputs, SourceSettings(), WALKS)
        kind = T.ArrayType(common_id_type(_id_type(table, _columns(table)[0]) for table in tables))

        def parse(table: Table) -> DataFrame:
            walk, *types = _columns(table)
            values = {"walk": parse_list(table, walk).cast(kind)}
            if types:
                values["types"] = parse_list(table, types[0]).cast("array<string>")
            table = replace(table, frame=table.frame.replace("invalid_json", "no_list", ["verdict"]))
            return with_verdict(table, values, [F.expr(_VERDICTS[key]) for key in values], [walk])

        checked = check_rows(tables, parse, noun="walk")
    except InputError as error:  # walks have no --encoding to point to
        raise InputError(str(error).replace(ENCODING_ADVICE, "that is not UTF-8, so save the walks as UTF-8")) from None
    require(checked.counts["kept"], f"{checked.name} has no walks")
    return checked.kept


def _columns(table: Table) -> list[Field]:
    """The column of walks, and that of their types if there is one."""
    arrays = [field for field in table.fields if isinstance(field.type, T.ArrayType)]
    types = [field for field in (table.fields if table.text else arrays) if field.name.lower() == "types"]
    named = [field for field in table.fields if field.name.lower() in ("walk", "walks")]
    found = table.fields[:1] if table.unnamed == 1 else named[:1] or [field for field in arrays if field not in types]
    if len(found) != 1 or not (found[0] in arrays or isinstance(found[0].type, T.StringType)):
        raise InputError(
            f"{table.name}: walks need one array column, or one named walk; the columns are {column_list(table)}"
        )
    cells = [cell.strip() for cell in table.cells(table.fields.index(found[0]))]
    if 2 * len(odd := [c for c in cells if re.fullmatch(_OTHER_FORMS, c) and not re.match(LIST, c)]) > len(cells):
        raise InputError(
            f"{table.name} has lines such as {odd[0][:60]!r}; text holds one walk a line, with spaces between the ids, "
            "or has a header that names a column walk"
        )
    return [*found, *types[:1]]


def _id_type(table: Table, walk: Field) -> T.DataType:
    """Ids keep the type that a table or JSON gives them."""
    kind = walk.type.elementType if isinstance(walk.type, T.ArrayType) else T.StringType()
    if table.text and not (table.delimiter or table.unnamed):
        text, ids = F.col(walk.key), parse_list(table, walk)
        longest = F.array_max(F.transform(ids, lambda id: F.when(try_cast(id, "long").isNull(), F.length(id))))
        measures = {"words": F.count_if(text.rlike(r'["tf]|^[^\[]')), "floats": F.count_if(text.rlike("[.eE]"))}
        with explained(table.name):
            found = measure(table.frame.where("verdict is null"), measures | {"digits": F.max(longest)})
        if not found["words"] and (digits := found["digits"] or 0) <= 38:
            kind = T.DoubleType() if found["floats"] else T.DecimalType(max(digits, 20)) if digits else T.LongType()
    check_id_type(table.name, walk.name, kind)
    return kind
