"""Reads JSON Lines, keeping every number and string as it is written."""

import json

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from psembed.errors import InputError
from psembed.spark_jobs.sources.lines import Head
from psembed.spark_jobs.sources.table import Field, Table, partition_fields

MAX_KEYS = 1000


def first_object(head: Head) -> dict[str, object]:
    """The first record of a file, which shows that it is JSON Lines at all."""
    line = next((line for line in head.lines if line.strip()), "{}")  # it may be longer than the head
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise InputError(
            f"{head.name} is not JSON Lines, which has one whole object a line; it starts with {line[:60]!r}"
        )
    return record


def read_json_lines(name: str, first: dict[str, object], lines: DataFrame, partition_keys: tuple[str, ...]) -> Table:
    # Writers leave out null values, so any line may be the first to show a key.
    found = lines.selectExpr("explode(json_object_keys(line))").distinct().limit(MAX_KEYS + 1).collect()
    if len(found) > MAX_KEYS:
        raise InputError(f"{name}: the objects have over {MAX_KEYS:,} different keys, so they are not rows of a table")
    keys = list(dict.fromkeys([*first, *sorted(row[0] for row in found)]))
    nested: dict[type, T.DataType] = {
        list: T.ArrayType(T.StringType()),
        dict: T.MapType(T.StringType(), T.StringType()),
    }
    fields = [Field(key, f"c{i}", nested.get(type(first.get(key)), T.StringType())) for i, key in enumerate(keys)]
    schema = T.StructType([T.StructField(name, T.StringType()) for name in (*keys, "\0malformed")])
    parsed = F.from_json("line", schema, {"columnNameOfCorruptRecord": "\0malformed"})
    frame = lines.select("*", F.inline(F.array(parsed))).toDF(*lines.columns, *(f.key for f in fields), "malformed")
    line = F.col("line")
    verdict = (
        F.when(F.expr("not is_valid_utf8(line)"), "undecodable")
        .when(line.rlike(r"^\s*$"), "blank")
        .when(F.col("malformed").isNotNull() | _holds_several_objects(), "invalid_json")
    )
    return Table(
        name, frame.withColumn("verdict", verdict), fields + partition_fields(partition_keys), "JSON Lines", text=True
    )


def _holds_several_objects() -> Column:
    """Spark would read the first and ignore the rest. In brackets, only one whole value makes an array of one."""
    several = F.expr("not json_array_length(concat('[', line, ']')) <=> 1")
    return F.col("line").rlike(r"\}\s*,?\s*\{") & several
