"""Iceberg tables. `pyiceberg` plans the scan, and each data file is read here, a batch at a time.

A table's folder also holds failed commits and dropped tables, so only its catalog knows what is live.
"""

import os
import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.catalog import load_catalog
from pyiceberg.exceptions import NoSuchIcebergTableError, NoSuchTableError
from pyiceberg.io import InputFile
from pyiceberg.io.pyarrow import PyArrowFileIO, _read_all_delete_files, pyarrow_to_schema, schema_to_pyarrow
from pyiceberg.manifest import FileFormat
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import DataScan, FileScanTask
from pyiceberg.table.metadata import TableMetadata, TableMetadataUtil
from pyiceberg.transforms import IdentityTransform
from pyiceberg.utils.config import Config

from psembed.errors import InputError, library_error, require
from psembed.runs.storage.objects import has_client, open_location
from psembed.spark_jobs.sources.columnar import fields_of, open_orc, orc_batches, parquet_batches
from psembed.spark_jobs.sources.files import short_name
from psembed.spark_jobs.sources.tables import Batch, Field, File, Files, Table


class _Object(InputFile):
    def __len__(self) -> int:
        with self.open() as file:
            return file.seek(0, os.SEEK_END)

    def exists(self) -> bool:
        return open_location(self.location).exists()

    def open(self, seekable: bool = True) -> Any:
        return open_location(self.location).reading()


class _Files(PyArrowFileIO):
    """An object store through its Python client, as for any other input. Arrow's own cannot open an abfss:// URI."""

    def new_input(self, location: str) -> Any:
        return _Object(location) if has_client(location) else super().new_input(location)


def current_metadata(root: str, versions: dict[str, int]) -> str:
    """The live metadata file of the table at `root`. `versions` numbers those in its folder."""
    newest = max(versions, key=versions.__getitem__, default=None)
    if newest and all(short_name(file).startswith("v") for file in versions):
        return newest  # a Hadoop table, which has no other catalog: a rename is the commit
    config = Config()
    for name in config.get_known_catalogs():
        catalog = load_catalog(name, **(config.get_catalog_config(name) or {}))  # type: ignore[arg-type]
        for namespace in catalog.list_namespaces():
            with suppress(NoSuchTableError, NoSuchIcebergTableError):
                table = catalog.load_table((*namespace, short_name(root)))
                if _address(table.location()) == _address(root):
                    return table.metadata_location
    raise InputError(
        f"only its catalog knows which rows of the Iceberg table {root} are live, and PyIceberg is configured with "
        "none that has it; add the catalog to ~/.pyiceberg.yaml, use --table, or pass the .metadata.json file that the "
        "catalog names" + (f" (the highest number here is {newest.removeprefix('file:')})" if newest else "")
    )


def _address(path: str) -> str:
    """The same for each spelling of a folder."""
    path = re.sub(r"^file:/+", "/", path)
    return os.path.realpath(path) if path.startswith("/") else path.partition("://")[2].rstrip("/")


def open_snapshot(metadata_file: str) -> Table:
    """The rows that this metadata file calls current."""
    metadata = FromInputFile.table_metadata(_Files().new_input(metadata_file))
    name = f"the Iceberg table {re.sub('^file:/+', '/', metadata.location)}"
    tasks = {task.file.file_path: task for task in DataScan(metadata, _Files()).plan_files()}
    require(tasks, f"{name} has no rows")
    avro = any(task.file.file_format == FileFormat.AVRO for task in tasks.values())
    require(not avro, f"{name} has Avro files; read it with --table or --sql")
    files = [File(path, task.file.file_size_in_bytes) for path, task in tasks.items()]
    source = Files(files, partial(_read, name, metadata.model_dump_json(), tasks))
    fields = fields_of(schema_to_pyarrow(metadata.schema(), include_field_ids=False))
    return Table(short_name(metadata.location), source, fields, f"Iceberg table, {short_name(metadata_file)}")


def _read(
    name: str, metadata: str, tasks: dict[str, FileScanTask], file: File, fields: Sequence[Field]
) -> Iterator[Batch]:
    task = tasks[file.path]
    try:
        deletes = _read_all_delete_files(_Files(), [task]).get(file.path, [])
        deleted = np.unique(np.concatenate([np.empty(0, np.int64), *deletes]))
        start = 0
        for batch in _stored_rows(TableMetadataUtil.parse_raw(metadata), task, fields):
            first, last = np.searchsorted(deleted, [start, start + len(batch)])
            live = np.delete(np.arange(len(batch)), deleted[first:last] - start)
            start += len(batch)
            if len(live):
                yield Batch(len(live), {position: column.take(live) for position, column in batch.columns.items()})
    except (OSError, ValueError, pa.ArrowException) as error:
        raise library_error(error, f"{name}: {file.path} cannot be read: {error}") from None


def _stored_rows(metadata: TableMetadata, task: FileScanTask, fields: Sequence[Field]) -> Iterator[Batch]:
    """A column is found by its id, whatever its name was when the file was written."""
    columns = {field: metadata.schema().fields[field.position] for field in fields}
    is_orc = task.file.file_format == FileFormat.ORC
    with _Files().new_input(task.file.file_path).open() as stream:
        physical = open_orc(stream).schema if is_orc else pq.read_schema(stream)
        stored = pyarrow_to_schema(physical, metadata.name_mapping(), downcast_ns_timestamp_to_us=True)
        by_id = {column.field_id: column.name for column in stored.fields}
        names = {field: by_id[column.field_id] for field, column in columns.items() if column.field_id in by_id}
        absent = {field: _constant(metadata, task, columns[field]) for field in fields if field not in names}
        constants = {field.position: pa.scalar(value, field.type) for field, value in absent.items()}
        whole = File(task.file.file_path, stream.seek(0, os.SEEK_END), constants=constants)
        yield from whole.completed((orc_batches if is_orc else parquet_batches)(stream, whole, names))


def _constant(metadata: TableMetadata, task: FileScanTask, column: Any) -> Any:
    """The value of a column that a file lacks: that of its partition, or else the column's default."""
    value = column.initial_default
    for position, part in enumerate(metadata.specs()[task.file.spec_id].fields):
        if part.source_id == column.field_id and isinstance(part.transform, IdentityTransform):
            value = task.file.partition[position]
    return str(value) if isinstance(value, uuid.UUID) else value
