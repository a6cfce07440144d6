"""Reads JSON Lines, keeping every number and string as it is written."""

import json

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from psembed.errors import InputError, require
from psembed.spark_jobs.sources.lines import Head, line_verdict
from psembed.spark_jobs.sources.table import Field, Table

MAX_KEYS = 1000
_NESTED: dict[type, T.DataType] = {list: T.ArrayType(T.StringType()), dict: T.MapType(T.StringType(), T.StringType())}


def distinct_keys(name: str, lines: DataFrame, keys: Column) -> list[str]:
    """Writers leave out null values, so any line may be the first to show a key."""
    found = lines.select(F.explode(keys)).distinct().limit(MAX_KEYS + 1).collect()
    require(
        len(found) <= MAX_KEYS, f"{name} has over {MAX_KEYS:,} different keys, so its lines are not rows of a table"
    )
    return sorted(row[0] for row in found)


def read_json_lines(name: str, head: Head, lines: DataFrame) -> Table:
    start = next((line for line in head.lines if line.strip()), "{}")  # it may be longer than the head
    try:
        first = {**json.loads(start)}
    except (ValueError, TypeError, RecursionError):
        raise InputError(
            f"{head.name} is not JSON Lines, which has one whole object a line; it starts with {start[:60]!r}"
        ) from None
    keys = list(dict.fromkeys([*first, *distinct_keys(name, lines, F.json_object_keys("line"))]))
    fields = [Field(key, f"c{i}", _NESTED.get(type(first.get(key)), T.StringType())) for i, key in enumerate(keys)]
    schema = T.StructType([T.StructField(name, T.StringType()) for name in (*keys, "\0malformed")])
    parsed = F.from_json("line", schema, {"columnNameOfCorruptRecord": "\0malformed"})
    frame = lines.select("*", F.inline(F.array(parsed))).toDF(*lines.columns, *(f.key for f in fields), "malformed")
    # Spark would read the first of several objects and ignore the rest. In brackets, only one makes an array of one.
    several = F.col("line").rlike(r"\}\s*,?\s*\{") & F.expr("not json_array_length(concat('[', line, ']')) <=> 1")
    verdict = line_verdict().when(F.col("malformed").isNotNull() | several, "invalid_json")
    return Table(name, frame.withColumn("verdict", verdict), fields, "JSON Lines")
