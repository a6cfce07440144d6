"""Reads an Iceberg table: `pyiceberg` plans the scan on the driver, and reads each data file on an executor."""

import pickle
import re
from collections import Counter
from collections.abc import Iterator

import pyarrow as pa
from pyiceberg.expressions import AlwaysTrue
from pyiceberg.io.pyarrow import ArrowScan, PyArrowFileIO, schema_to_pyarrow
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import DataScan
from pyiceberg.table.metadata import TableMetadata, TableMetadataUtil
from pyspark.sql import DataFrame
from pyspark.sql import types as T
from pyspark.sql.pandas.types import to_arrow_schema

from psembed.errors import require
from psembed.spark_jobs.engine.storage_errors import library_error
from psembed.spark_jobs.engine.versions import (
    distributed,
)
from psembed.spark_jobs.sources.columnar import restored, stored_type
from psembed.spark_jobs.sources.files import FileSystems, literal, short_name
from psembed.spark_jobs.sources.lakes.discovery import ICEBERG_METADATA, local_path, part_refusal


def read_live_rows(systems: FileSystems, root: str, parts: list[str]) -> tuple[DataFrame, str]:
    """The rows of the current snapshot, and the metadata file that names it."""
    file, name = _current_metadata(systems, root, parts), f"the Iceberg table {local_path(root)}"
    metadata = _load(file)
    tasks = [pickle.dumps(task) for task in DataScan(metadata, PyArrowFileIO()).plan_files()]
    require(tasks, f"{name} has no rows")
    kinds = schema_to_pyarrow(metadata.schema(), include_field_ids=False)
    stored = T.StructType([T.StructField(f"c{i}", stored_type(kind)) for i, kind in enumerate(kinds.types)])
    target, text = to_arrow_schema(stored), metadata.model_dump_json()

    def read(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        known = TableMetadataUtil.parse_raw(text)
        scan = ArrowScan(known, PyArrowFileIO(), known.schema(), AlwaysTrue())
        for task in (pickle.loads(task) for batch in batches for task in batch["task"].to_pylist()):
            try:
                for rows in scan.to_record_batches([task]):
                    yield pa.record_batch(list(map(_cast, rows.columns, target.types)), schema=target)
            except (OSError, ValueError, pa.ArrowException) as error:
                raise library_error(error, f"{name}: {task.file.file_path} cannot be read: {error}") from None

    spark = systems.spark
    plan = distributed(spark, pa.table({"task": pa.array(tasks, pa.binary())})).repartition(len(tasks))
    columns = [restored(key, kind) for key, kind in zip(stored.names, kinds.types, strict=True)]
    return plan.mapInArrow(read, stored).select(columns).toDF(*kinds.names), short_name(file)


def _cast(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """A type that Spark lacks becomes binary: its text, or null if it has none."""
    column = column.storage if isinstance(column, pa.ExtensionArray) else column
    if pa.types.is_time(column.type):
        column = column.cast(pa.string())
    return pa.nulls(len(column), kind) if pa.types.is_nested(column.type) and kind == pa.binary() else column.cast(kind)


def _load(file: str) -> TableMetadata:
    return FromInputFile.table_metadata(PyArrowFileIO().new_input(local_path(file)))


def _current_metadata(systems: FileSystems, root: str, parts: list[str]) -> str:
    """The file with the highest version. Only a catalog knows which is current once the history has forked."""
    files = systems.glob(f"{literal(root)}/metadata/*.metadata.json")
    versions = {file: int(found[1]) for file in files if (found := re.fullmatch(ICEBERG_METADATA, short_name(file)))}
    latest, counts = max(versions, key=versions.__getitem__), Counter(versions.values())
    current = _load(latest)
    rivals = ((file, _load(file)) for file, version in versions.items() if counts[version] > 1 and file != latest)
    forked = any(
        versions[file] == versions[latest]
        or rival.table_uuid != current.table_uuid
        or rival.last_updated_ms > current.last_updated_ms
        for file, rival in rivals
    )
    if "" not in parts:
        if len(parts) > 1 or (named := f"{root}/{parts[0]}") not in (versions if forked else [latest]):
            raise part_refusal("Iceberg", root, parts[0])
        return named
    require(
        not forked,
        f"the Iceberg table {local_path(root)} has several metadata files of one version; "
        "pass the .metadata.json file that its catalog names, or use --table",
    )
    return latest
