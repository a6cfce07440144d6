"""Reads Parquet and ORC, including columns of the types that Spark lacks."""

import re
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.errors import PySparkException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_type

from psembed.errors import InputError
from psembed.spark_jobs.sources.failures import explained
from psembed.spark_jobs.sources.files import FileSystems, Listing
from psembed.spark_jobs.sources.table import Table, from_frame

COLUMNAR = {"parquet": "Parquet", "orc": "ORC"}
_UNSIGNED = {8: T.ShortType(), 16: T.IntegerType(), 32: T.LongType(), 64: T.DecimalType(20)}


def read_columnar(systems: FileSystems, listing: Listing, format: str) -> Table:
    def load(schema: T.StructType | None = None) -> DataFrame:
        return listing.reader(systems.spark).load(listing.pattern, format, schema, mergeSchema="true")

    name, types = f"{listing.name} ({COLUMNAR[format]})", {}
    try:
        with explained(name, any_failure=True):
            frame = load()
    except InputError as error:
        if format != "parquet" or not re.search("PARQUET_TYPE|Parquet type|CANNOT_MERGE", str(error.__cause__)):
            raise
        types = _arrow_types(systems, listing.files)
        frame = load(T.StructType([T.StructField(column, stored_type(kind)) for column, kind in types.items()]))
    # Spark would read the folder `id=007` as 7, and `id=1e5` as a float.
    texts = {key for key, values in listing.partitions.items() if not all(map(_is_spelt_as_inferred, values))}
    if texts:
        frame = load(
            T.StructType([T.StructField(f.name, T.StringType()) if f.name in texts else f for f in frame.schema])
        )
    names, keys = frame.columns, [f"c{i}" for i in range(len(frame.columns))]
    columns = [restored(key, types.get(name, pa.null())) for name, key in zip(names, keys, strict=True)]
    table = from_frame(listing.name, frame.toDF(*keys).select(columns).toDF(*names), COLUMNAR[format])
    return replace(table, rereadable=True)


def _is_spelt_as_inferred(value: str) -> bool:
    return bool(re.fullmatch(r"0|-?[1-9]\d*|\d{4}-\d\d-\d\d.*|__HIVE_DEFAULT_PARTITION__", value))


def _arrow_types(systems: FileSystems, files: list[str]) -> dict[str, pa.DataType]:
    """The type of each column, from the footers. Where files disagree, Spark fails only if the column is used."""
    types: dict[str, pa.DataType] = {}
    for file, footer in systems.each(systems.parquet_footer, files):
        try:
            schema = pq.read_metadata(pa.BufferReader(b"PAR1" + footer)).schema if footer else None
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{file} cannot be read; it may be damaged or cut short: {error}") from None
        leaves = {leaf.path: leaf for leaf in schema or ()}
        for column in schema.to_arrow_schema() if schema else ():
            if leaf := leaves.get(column.name):
                special = {"UUID": pa.uuid(), "INT96": pa.timestamp("us", "UTC")}
                column = column.with_type(
                    special.get(leaf.logical_type.type, special.get(leaf.physical_type, column.type))
                )
            both = [pa.schema([column]), pa.schema([(column.name, types.setdefault(column.name, column.type))])]
            if not pa.types.is_timestamp(column.type):
                with suppress(pa.ArrowException):
                    types[column.name] = pa.unify_schemas(both, promote_options="permissive").types[0]
            elif column.type != types[column.name]:  # one unit would be read as the other
                types[column.name] = pa.binary()
    return types


def stored_type(kind: pa.DataType) -> T.DataType:
    """The type as which Spark can read a column: binary if there is no better one."""
    if pa.types.is_duration(kind) or (pa.types.is_timestamp(kind) and kind.unit == "ns"):
        return T.LongType()
    if pa.types.is_unsigned_integer(kind):
        return _UNSIGNED[kind.bit_width]
    try:
        return T.BinaryType() if pa.types.is_time(kind) else from_arrow_type(kind, prefer_timestamp_ntz=True)
    except PySparkException:
        return T.BinaryType()


def restored(key: str, kind: pa.DataType) -> Column:
    """A column of its `stored_type`, with UUIDs as text and nanoseconds as timestamps."""
    if kind == pa.uuid():
        return F.regexp_replace(F.lower(F.hex(key)), "(.{8})(.{4})(.{4})(.{4})", "$1-$2-$3-$4-")
    if pa.types.is_timestamp(kind) and kind.unit == "ns":
        micros = f"({key} - pmod({key}, 1000)) div 1000"
        local = f"timestamp_ntz'1970-01-01 00:00:00' + interval '0.000001' second * ({micros})"
        return F.expr(f"timestamp_micros({micros})" if kind.tz else local)
    return F.col(key)
