"""Reads stored walks, or any other sequences of ids."""

import re
from collections.abc import Sequence
from functools import reduce

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from psembed.errors import InputError
from psembed.spark_jobs.sources.accounting import measure
from psembed.spark_jobs.sources.columns import column_list
from psembed.spark_jobs.sources.failures import explained
from psembed.spark_jobs.sources.files import FileSystems, Listing
from psembed.spark_jobs.sources.inputs import COLUMNAR, identify, list_inputs, read_columnar
from psembed.spark_jobs.sources.lines import ENCODING_ADVICE, read_lines
from psembed.spark_jobs.sources.table import Table, from_frame
from psembed.spark_jobs.sources.values import MAX_ID_BYTES, check_id_type, common_id_type

# What a refused walk has, and the condition for it.
_FAULTS = {
    "no list of ids": "walk is null",
    "a null or empty id": "exists(walk, id -> id is null or trim(cast(id as string)) = '')",
    f"an id longer than the limit of {MAX_ID_BYTES:,} bytes": (
        f"exists(walk, id -> octet_length(cast(id as string)) > {MAX_ID_BYTES})"
    ),
    "bytes that are not UTF-8 text": "exists(walk, id -> not is_valid_utf8(cast(id as string)))",
}
_TYPE_FAULTS = {
    "types that do not match its ids": "types is null or size(types) != size(walk) or exists(types, t -> t is null)"
}


def read_walks(spark: SparkSession, inputs: Sequence[str]) -> DataFrame:
    """The column `walk`, an array of ids, and the parallel array `types` if the walks have one.

    One Spark job checks every id. Walks of no ids are left out.
    """
    if not inputs:
        raise InputError("no walks were given; name a file or a folder")
    storage = FileSystems(spark)
    listings = list_inputs(storage, inputs)
    name = listings[0].name + (f" and {len(listings) - 1} more" if len(listings) > 1 else "")
    with explained(name):
        parts = [_open(storage, listing) for listing in listings]
        if len({len(part.columns) for part in parts}) > 1:
            raise InputError(f"{name}: only some of the inputs have a types column")
        arrays = [part.schema["walk"].dataType for part in parts]
        kind = T.ArrayType(common_id_type(array.elementType for array in arrays if isinstance(array, T.ArrayType)))
        walks = reduce(DataFrame.union, (part.withColumn("walk", F.col("walk").cast(kind)) for part in parts))
        _check(name, walks)
    return walks.where("size(walk) > 0")


def _open(storage: FileSystems, listing: Listing) -> DataFrame:
    spark = storage.spark
    format, heads = identify(storage, listing, "auto", "UTF-8")
    if format in COLUMNAR:
        return _walk_columns(from_frame(listing.name, read_columnar(spark, listing, format), format))
    if format == "jsonl":
        frame = listing.reader(spark).json(listing.pattern, columnNameOfCorruptRecord="not JSON")
        return _walk_columns(from_frame(listing.name, frame, format))
    try:
        head = next(heads)
    except InputError as error:  # walks have no --encoding to point to
        raise InputError(str(error).replace(ENCODING_ADVICE, "save the walks as UTF-8")) from None
    lines = [line.strip() for line in head.lines if line.strip()]
    if lines and (format == "mtx" or all(re.fullmatch(r"[^\s,;]+([,;] ?[^\s,;]+)+", line) for line in lines)):
        raise InputError(
            f"{head.name} starts with {lines[0][:60]!r}; text holds one walk a line, with spaces between the ids"
        )
    ids = F.regexp_extract_all("line", F.lit(r"[^ \t]+"), 0)
    # A pattern would mend bytes that are not text, and hide them from the check.
    walk = F.when(F.is_valid_utf8("line"), ids).otherwise(F.array("line"))
    return read_lines(spark, listing, listing.files, "UTF-8").select(walk.alias("walk"))


def _walk_columns(table: Table) -> DataFrame:
    arrays = [field for field in table.fields if isinstance(field.type, T.ArrayType)]
    types = [field for field in arrays if field.name.lower() == "types"]
    found = [field for field in table.fields if field.name.lower() == "walk"] or [f for f in arrays if f not in types]
    if len(found) != 1 or not isinstance(found[0].type, T.ArrayType):
        raise InputError(
            f"{table.name}: walks need one array column, or one named walk; the columns are {column_list(table)}"
        )
    check_id_type(table.name, found[0].name, found[0].type.elementType)
    columns = [f"cast({field.key} as array<string>) as types" for field in types[:1]]
    return table.frame.selectExpr(f"{found[0].key} as walk", *columns)


def _check(name: str, walks: DataFrame) -> None:
    faults = _FAULTS | _TYPE_FAULTS if "types" in walks.columns else _FAULTS
    measures = {f"fault{i}": F.expr(f"count_if({condition})") for i, condition in enumerate(faults.values())}
    counts = measure(walks, {"walks": F.expr("count_if(size(walk) > 0)"), **measures})
    for key, (fault, condition) in zip(measures, faults.items(), strict=True):
        if counts[key]:
            example = walks.where(condition).selectExpr("left(make_valid_utf8(cast(walk as string)), 100)").take(1)
            number = "1 walk has" if counts[key] == 1 else f"{counts[key]:,} walks have"
            raise InputError(f"{name}: {number} {fault} (first: {example[0][0] or 'null'}); fix or remove them")
    if not counts["walks"]:
        raise InputError(f"{name} has no walks")
