"""The settings that say how an input is read. Imports no Spark, so that `--help` stays fast."""

from datetime import date
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

Format = Literal["auto", "csv", "adjacency", "mtx", "jsonl", "parquet", "orc"]


class SourceSettings(BaseModel):
    """Where the edges come from, which column is what, and which rows count."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    table: str | None = Field(None, description="Read the edges from this catalog table.")
    sql: str | None = Field(None, description="Read the edges from this Spark SQL query.")
    format: Format = Field("auto", description="Format of the files, where csv is any delimited text.")
    header: bool | None = Field(None, description="Whether text files start with column names (default: detected).")
    delimiter: str | None = Field(
        None, min_length=1, description="Separator in text files: a character, tab or space (default: detected)."
    )
    encoding: str = Field("UTF-8", description="Encoding of text files, such as ISO-8859-1 or UTF-16.")
    decimal_comma: bool = Field(False, description="Read weights written like 1.234,5.")

    src: str | None = Field(None, description="Column of source ids, by name or by position from 1.")
    dst: str | None = Field(None, description="Column of destination ids, by name or by position from 1.")
    weight: str | None = Field(None, description="Column of weights, by name or position, or none to ignore weights.")
    time: str | None = Field(None, description="Column of times, by name or position, or none to ignore times.")
    time_format: str | None = Field(
        None, description="Spelling of times: a pattern such as dd/MM/yyyy, or the epoch unit s, ms, us or ns."
    )

    src_type: str | None = Field(None, min_length=1, description="Type of every source node, such as user.")
    dst_type: str | None = Field(None, min_length=1, description="Type of every destination node, such as item.")
    nodes: str | None = Field(None, description="Path of a table that gives the type of each node.")
    sequences: bool = Field(
        False, description="Read rows as events, and link each dst to the next dst of the same src in time."
    )

    since: str | None = Field(None, description="Keep rows from this date, time or Unix epoch on.")
    until: str | None = Field(None, description="Keep rows before this date, time or Unix epoch.")
    half_life: str | None = Field(None, description="Halve a weight for each such span of its age, such as 30d or 12h.")
    bad_rows: Literal["refuse", "drop"] = Field(
        "refuse", description="Whether rows that cannot be read stop the run, or are dropped and counted."
    )

    @field_validator("src", "dst", "weight", "time", "since", "until", "half_life", mode="before")
    @classmethod
    def _as_text(cls, value: object) -> object:
        """YAML and Python callers give positions and epochs as numbers, and dates as dates."""
        if isinstance(value, date):
            return value.isoformat()
        return str(value) if type(value) in (int, float) else value
