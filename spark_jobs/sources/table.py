"""The table that every format is read into, before its columns are given roles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import DataType, StringType


@dataclass(frozen=True)
class Field:
    """A column. `name` is the user's, and never enters a query; `key` is its name in the frame."""

    name: str
    key: str
    type: DataType = field(default_factory=StringType)


@dataclass
class Table:
    """Rows with columns. Beside the fields' keys, the frame has three columns:

    `file` and, for text, `line`, to show in messages; and `verdict`: null for a well-formed row, else why it is none.
    """

    name: str
    frame: DataFrame
    fields: list[Field]
    description: str
    text: bool = True  # every field is a string in the frame, whatever its type
    unnamed: int = 0  # how many of the first fields have only a position
    delimiter: str | None = None
    sample: list[list[str]] = field(default_factory=list)  # the first rows of delimited text, of any width
    multiline: Callable[[], DataFrame] | None = None  # the frame, if quoted fields turn out to span lines
    roles: dict[str, int] | None = None  # positions of weight and time, where the format fixes them
    types: tuple[str, str] | None = None  # of sources and destinations, where the format tells them apart
    symmetric: bool = False
    headers: int = 0  # how many header lines there should be
    declared_rows: int | None = None
    rereadable: bool = False  # another read gives the same rows, and costs less than a cache would

    def cells(self, position: int) -> list[str]:
        """A column of the sample."""
        return [row[position] for row in self.sample if position < len(row) and row[position]]


def partition_fields(keys: Sequence[str]) -> list[Field]:
    return [Field(key, f"p{position}") for position, key in enumerate(keys)]


def from_frame(name: str, frame: DataFrame, description: str) -> Table:
    """A table that has its own schema."""
    fields = [Field(column.name, f"c{i}", column.dataType) for i, column in enumerate(frame.schema.fields)]
    null = F.lit(None).cast("string")
    frame = frame.toDF(*(column.key for column in fields)).withColumns({"file": null, "line": null, "verdict": null})
    return Table(name, frame, fields, description, text=False)


def joint_name(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")
