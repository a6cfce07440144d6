"""Reads the two text forms of graph libraries: adjacency lists, and NetworkX's edge lists with attributes."""

import re

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from psembed.spark_jobs.sources.dialect import SPACES, given_delimiter
from psembed.spark_jobs.sources.json_lines import distinct_keys
from psembed.spark_jobs.sources.lines import NULL, line_verdict
from psembed.spark_jobs.sources.table import Field, Table

ATTRIBUTED_EDGE = r"^([^\s,;]+)[ \t,;]([^\s,;]+)[ \t,;](\{(?:'.*)?\})\s*$"


def read_adjacency(name: str, lines: DataFrame, delimiter: str | None) -> Table:
    """One row for each neighbour, and one for a line that has none."""
    delimiter = given_delimiter(delimiter) or SPACES
    gap = r"[ \t]+" if delimiter == SPACES else rf" *(?:{re.escape(delimiter)}|\t) *"
    # Such as `1: 2 3` and `1 2,3`, whatever the delimiter.
    punctuated = r"^\s*\S+:(\s|$)|[,;]" if delimiter == SPACES else r"^\s*\d+:? +\d+\s*([,;|]|$)"
    verdict = line_verdict().when(F.col("line").rlike(punctuated), "punctuated_list")
    ids = F.split(F.btrim(F.col("line"), F.lit(" \t")), gap)
    # The line itself is left behind: a hub's would be copied for each of its neighbours.
    lists = lines.select("file", verdict.alias("verdict"), ids.alias("ids")).selectExpr(
        "file", "verdict", "ids[0] as c0", "if(verdict is null, slice(ids, 2, size(ids)), null) as neighbours"
    )
    frame = lists.selectExpr("file", "verdict", "c0", "explode_outer(neighbours) as c1").withColumns(
        {
            "line": F.concat_ws(" ", "c0", "c1"),
            "verdict": F.expr("coalesce(verdict, if(c1 is null, 'no_neighbours', null))"),
            **{key: F.nullif(key, F.lit(NULL)) for key in ("c0", "c1")},
        }
    )
    return Table(name, frame, [Field("1", "c0"), Field("2", "c1")], "adjacency lists", unnamed=2, roles={})


def read_attributed_edges(name: str, lines: DataFrame) -> Table:
    """Lines such as `a b {'weight': 3}`. Each key is a column, and a missing weight is 1, as it is to NetworkX."""
    src, dst, attributes = (F.regexp_extract("line", ATTRIBUTED_EDGE, group) for group in (1, 2, 3))
    keys = distinct_keys(name, lines, F.regexp_extract_all(attributes, F.lit("(?:^[{]|, )'([^']+)': ")))
    values = {"c0": src, "c1": dst}
    for key in keys:
        value = F.regexp_extract(attributes, rf"(?:^[{{]|, )'{re.escape(key)}': (?:np\.\w+\()?'?([^,')}}]*)", 1)
        values[f"c{len(values)}"] = F.when(value != "", value).otherwise("1" if key == "weight" else None)
    fields = [Field(column, key) for column, key in zip(["1", "2", *keys], values, strict=True)]
    frame = lines.withColumns(values | {"verdict": line_verdict().when(src == "", "wrong_field_count")})
    return Table(name, frame, fields, "NetworkX edge list", unnamed=2, roles={})
