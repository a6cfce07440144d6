"""Reads a Delta table: `deltalake` lists the live files on the driver, and Spark reads them as Parquet."""

import json
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from deltalake import DeltaTable
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from psembed.errors import require
from psembed.spark_jobs.engine.versions import (
    distributed,
)
from psembed.spark_jobs.sources.files import FileSystems, literal
from psembed.spark_jobs.sources.lakes.discovery import local_path, part_refusal

# The reader features that are handled here, or that change nothing in the data files.
_FEATURES = {"columnMapping", "deletionVectors", "timestampNtz", "typeWidening", "v2Checkpoint", "vacuumProtocolCheck"}
_FEATURES |= {"variantType", "variantType-preview", "typeWidening-preview"}


def read_live_rows(systems: FileSystems, root: str, parts: list[str]) -> tuple[DataFrame, str]:
    """The rows of the whole table or of some partition folders, and the version that was read."""
    table, spark = DeltaTable(local_path(root)), systems.spark
    keys, mapping = table.metadata().partition_columns, table.metadata().configuration.get("delta.columnMapping.mode")
    actions = pa.table(table.get_add_actions())
    wanted = [column for column in ("path", "partition", "deletion_vector") if column in actions.column_names]
    live = _within(root, parts, keys, actions.select(wanted).to_pylist())
    lacking = sorted(set(table.protocol().reader_features or ()) - _FEATURES)
    lacking += ["column mapping by id"] * (mapping == "id")
    lacking += ["deletion vectors"] * any(action.get("deletion_vector") for action in live)
    require(
        not lacking,
        f"the Delta table {local_path(root)} uses {' and '.join(lacking)}, which psembed cannot read by path; "
        "read it with --table or --sql on a Spark that has Delta's reader",
    )
    schema = T.StructType.fromJson(json.loads(table.schema().to_json()))
    stored = T.StructType.fromJson(
        json.loads(table.schema().to_json(), object_hook=_stored if mapping == "name" else None)
    )
    paths = [_absolute(root, action["path"]) for action in live]
    require(paths, f"the Delta table {local_path(root)} has no rows{'' if '' in parts else f' in {parts[0]}'}")
    data = {f"c{i}": column for i, column in enumerate(stored) if schema[i].name not in keys}
    reader = spark.read.options(ignoreCorruptFiles="false", ignoreMissingFiles="false", recursiveFileLookup="true")
    rows = reader.schema(T.StructType([*data.values()])).parquet(*map(literal, paths))
    rows = rows.select("*", "_metadata.file_path").toDF(*data, "uri")
    if keys:  # the log has their values, and the folders need not
        typed = actions.schema.field("partition").type
        values = {"path": pa.array(paths)}
        for position in map(schema.names.index, keys):
            field = typed.field(schema[position].name)
            values[f"c{position}"] = pa.array([one["partition"][field.name] for one in live], field.type)
        path = F.regexp_replace(F.url_decode(F.replace("uri", F.lit("+"), F.lit("%2B"))), ":///", ":/")
        rows = rows.join(F.broadcast(distributed(spark, pa.table(values))), path == F.col("path"), "left")
        rows = rows.where(F.assert_true(F.isnotnull("path"), F.concat(F.lit("no log entry for "), "uri")).isNull())
    columns = [F.col(f"c{i}").cast(column.dataType) for i, column in enumerate(schema)]
    return rows.select(columns).toDF(*schema.names), f"version {table.version()}"


def _stored(field: dict[str, Any]) -> dict[str, Any]:
    """With column mapping, the files know a column by another name."""
    physical = isinstance(field.get("metadata"), dict) and field["metadata"].get("delta.columnMapping.physicalName")
    return field | {"name": physical} if physical else field


def _absolute(root: str, path: str) -> str:
    """A shallow clone names the files of another table by their URIs."""
    return unquote(path).replace(":///", ":/", 1) if ":/" in path else f"{root}/{unquote(path)}"


def _within(root: str, parts: list[str], keys: list[str], actions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The files in these folders, which must be partitions of a table that keeps every file in its partition's."""
    if "" in parts:
        return actions

    def keys_of(folders: list[str]) -> list[str]:
        return [unquote(folder.partition("=")[0]) if "=" in folder else "" for folder in folders]

    paths = [unquote(action["path"]) for action in actions]
    in_folders = all(keys_of(path.split("/")[:-1]) == keys for path in paths)
    for part in parts:
        if not (in_folders and keys_of(part.split("/")) == keys[: part.count("/") + 1]):
            raise part_refusal("Delta", root, part)
    prefixes = tuple(f"{part}/" for part in parts)
    return [action for action, path in zip(actions, paths, strict=True) if path.startswith(prefixes)]
