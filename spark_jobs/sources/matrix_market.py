"""Reads a sparse matrix in Matrix Market's coordinate format."""

import re

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from psembed.errors import InputError
from psembed.spark_jobs.sources.delimited import split_lines
from psembed.spark_jobs.sources.dialect import SPACES
from psembed.spark_jobs.sources.table import Field, Table

_BANNER = r"%%?matrixmarket\s+matrix\s+coordinate\s+(real|double|integer|pattern)\s+(general|symmetric)\s*"


def read_matrix_market(name: str, head: list[str], lines: DataFrame) -> Table:
    """The entries of one file. Rows and columns of a matrix that is not square are nodes of two types."""
    first = head[0] if head else ""
    banner = re.fullmatch(_BANNER, first.lower())
    if not banner:
        raise InputError(
            f"{name} starts with {first[:80]!r}; a Matrix Market graph starts with %%MatrixMarket matrix coordinate, "
            "then real, integer or pattern, then general or symmetric"
        )
    place, size_line = next(((i, line) for i, line in enumerate(head) if line.strip()[:1] not in ("", "%")), (0, ""))
    size = re.fullmatch(r"\s*(\d+)\s+(\d+)\s+(\d+)\s*", size_line)
    if not size:
        raise InputError(f"{name}: the Matrix Market size line (rows, columns, entries) is missing")
    rows, columns, entries = map(int, size.groups())
    width = 2 if banner[1] == "pattern" else 3
    line = F.col("line")
    inside = F.expr(f"try_cast(c0 as long) between 1 and {rows} and try_cast(c1 as long) between 1 and {columns}")
    verdict = (
        F.when(line.rlike(r"^\s*$"), "blank")
        .when(line.rlike(r"^\s*%"), "comment")
        # An entry may equal the size line. In one file, the first partition numbers its lines from 0.
        .when((F.col("place") <= place) & (line == size_line), "header")
        .when(F.col("malformed").isNotNull(), "wrong_field_count")
        .when(~inside.eqNullSafe(True), "outside_matrix")
    )
    frame = split_lines(lines.withColumn("place", F.monotonically_increasing_id()), SPACES, width)
    return Table(
        name,
        frame.withColumn("verdict", verdict),
        [Field(str(i + 1), f"c{i}") for i in range(width)],
        f"Matrix Market, {rows:,} by {columns:,}, {banner[1]}, {banner[2]}",
        unnamed=width,
        roles={"weight": 2} if width == 3 else {},
        types=None if rows == columns else ("row", "column"),
        symmetric=banner[2] == "symmetric",
        headers=1,
        declared_rows=entries,
    )
