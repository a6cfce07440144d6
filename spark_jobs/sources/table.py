"""The table that every format is read into, before its columns are given roles."""

from dataclasses import dataclass, field

from pyspark.sql import DataFrame
from pyspark.sql.types import DataType, StringType


@dataclass(frozen=True)
class Field:
    """A column. `name` is the user's, and never enters a query; `key` is its name in the frame."""

    name: str
    key: str
    type: DataType = field(default_factory=StringType)


@dataclass
class Table:
    """Rows with columns. Beside the fields' keys, the frame of a text file has three columns:

    `file` and `line`, to show in messages, and `verdict`: null for a well-formed row, else why it is none.
    """

    name: str
    frame: DataFrame
    fields: list[Field]
    description: str
    text: bool = False
    unnamed: int = 0  # how many of the first fields have only a position
    sample: list[list[str]] = field(default_factory=list)  # the first rows of delimited text
    spaced: bool = False  # whether spaces or tabs separate them, as in adjacency lists
    roles: dict[str, int] | None = None  # positions of weight and time, where the format fixes them
    types: tuple[str, str] | None = None  # of sources and destinations, where the format tells them apart
    symmetric: bool = False
    headers: int = 0  # how many header lines there should be
    declared_rows: int | None = None
    may_have_header: bool = False  # read as an edge, though nothing in the head proves it one


def partition_fields(keys: tuple[str, ...]) -> list[Field]:
    return [Field(key, f"p{position}") for position, key in enumerate(keys)]


def from_frame(name: str, frame: DataFrame, description: str) -> Table:
    """A table that has its own schema."""
    fields = [Field(column.name, f"c{i}", column.dataType) for i, column in enumerate(frame.schema.fields)]
    return Table(name, frame.toDF(*(column.key for column in fields)), fields, description)
