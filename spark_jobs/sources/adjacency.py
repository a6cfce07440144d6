"""Reads adjacency lists: a node, then its neighbours, on each line."""

import re

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from psembed.spark_jobs.sources.dialect import PLAIN_COMMENT, SPACES, given_delimiter
from psembed.spark_jobs.sources.table import Field, Table


def read_adjacency(name: str, lines: DataFrame, delimiter: str | None) -> Table:
    """One row for each neighbour, and one for a line that has none."""
    delimiter = given_delimiter(delimiter) or SPACES
    gap = r"[ \t]+" if delimiter == SPACES else rf" *{re.escape(delimiter)} *"
    line = F.col("line")
    verdict = (
        F.when(F.expr("not is_valid_utf8(line)"), "undecodable")
        .when(line.rlike(r"^\s*$"), "blank")
        .when(line.rlike(PLAIN_COMMENT), "comment")
    )
    if delimiter == SPACES:  # such as `1: 2 3` and `1 2,3`
        verdict = verdict.when(line.rlike(r"^\s*\S+:(\s|$)|[,;]"), "punctuated_list")
    ids = F.split(F.btrim(line, F.lit(" \t")), gap)
    # The line itself is left behind: a hub's would be copied for each of its neighbours.
    lists = lines.select("file", verdict.alias("verdict"), ids.alias("ids")).selectExpr(
        "file", "verdict", "ids[0] as c0", "if(verdict is null, slice(ids, 2, size(ids)), null) as neighbours"
    )
    frame = lists.selectExpr("file", "verdict", "c0", "explode_outer(neighbours) as c1").selectExpr(
        "file",
        "c0",
        "c1",
        "concat_ws(' ', c0, c1) as line",
        "coalesce(verdict, if(c1 is null, 'no_neighbours', null)) as verdict",
    )
    return Table(name, frame, [Field("1", "c0"), Field("2", "c1")], "adjacency lists", text=True, unnamed=2, roles={})
