"""One call from Python: its Spark session, the tables that it was given, and the kind of table that it returns.

Tables go to and from Arrow. A library is imported only if the caller's table is of its kind.
"""

import logging
import os
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.errors import PySparkRuntimeError
from pyspark.sql import DataFrame, SparkSession
from rich.console import Console
from scipy import sparse

from psembed.errors import InputError, require
from psembed.pipeline.algorithms.registry import load_settings
from psembed.pipeline.ranges.session import Destination, Session, Sink, open_session
from psembed.pipeline.ranges.workers import Result
from psembed.pipeline.serving.arguments import as_list, as_node
from psembed.pipeline.settings import LookupSettings, Options, Settings, fields_of, load_into
from psembed.psserver.machine import usable_cores
from psembed.runs.manifest import Manifest
from psembed.runs.reader import RunReader
from psembed.spark_jobs.engine.failures import task_errors
from psembed.spark_jobs.engine.internals import SPARK_4, collected, distributed, is_remote
from psembed.spark_jobs.engine.session import APP_NAME, start_spark
from psembed.spark_jobs.sources import UNORIENTED
from psembed.spark_jobs.sources.reader import IN_MEMORY
from psembed.spark_jobs.vectors.published import RunVectors

if TYPE_CHECKING:
    import networkx
    import polars


log = logging.getLogger(__name__)

PathLike: TypeAlias = str | os.PathLike[str]
Table: TypeAlias = "PathLike | DataFrame | pd.DataFrame | polars.DataFrame | polars.LazyFrame | pa.Table"
Graph: TypeAlias = "Table | Iterable[PathLike] | networkx.Graph | sparse.sparray | sparse.spmatrix"
Ids: TypeAlias = "Table | Iterable[str | int]"
Own = TypeVar("Own", bound=Options)

LOOKUP_KEYS = {"workers", *LookupSettings.model_fields}


class Converted(NamedTuple):
    table: pa.Table
    settings: dict[str, Any]  # that its form implies


def library_of(value: object) -> str | None:
    """Of its class, or of one that its class is derived from."""
    modules = (kind.__module__.partition(".")[0] for kind in type(value).__mro__)
    return next((name for name in modules if name in ("pandas", "polars", "pyarrow", "networkx")), None)


def to_arrow(value: Any, role: str) -> Converted:
    """`role` is the argument's name, for messages."""
    try:
        table, settings = _convert(value, role)
        plain = pa.table([_plain(column) for column in table.columns], table.column_names)
        return Converted(plain.replace_schema_metadata({UNORIENTED: ""}) if _is_unoriented(value) else plain, settings)
    except (pa.ArrowException, OverflowError, TypeError, ValueError) as error:
        detail = "; ".join(map(str, error.args))
        raise InputError(
            f"`{role}` cannot be read as a table ({detail}); give each column values of one type"
        ) from None


def from_arrow(table: pa.Table, library: str | None) -> Any:
    if library == "polars":
        import polars

        return polars.from_arrow(table)
    return table if library == "pyarrow" else table.to_pandas(integer_object_nulls=True)


def _convert(value: Any, role: str) -> Converted:
    library = library_of(value)
    if library == "networkx":
        return _of_graph(value)
    if sparse.issparse(value) and value.ndim == 2:
        cells = sparse.coo_array(value)
        square = value.shape[0] == value.shape[1]
        table = pa.table({"src": cells.row, "dst": cells.col, "weight": cells.data.astype(float)})
        if role == "features":
            return Converted(table.rename_columns(["node", "feature", "value"]), {})
        return Converted(table, {} if square else {"src_type": "row", "dst_type": "column"})
    if isinstance(value, pd.DataFrame):  # an index with no name only numbers the rows
        named = [name for name in value.index.names if name is not None and name not in value.columns]
        frame = (value.reset_index(named) if named else value).rename(columns=str)
        table = pa.Table.from_pandas(
            pd.concat([_ordinary(column) for _, column in frame.items()], axis=1), preserve_index=False
        )
        if role == "features" and not named:  # as in a CSV file, so that the reader asks if the index has the ids
            table = table.add_column(0, "", pa.nulls(len(table)))
        return Converted(table, {})
    if library == "polars" and hasattr(value, "collect"):
        value = value.collect()
    kind = f"{type(value).__module__.partition('.')[0]}.{type(value).__name__}"
    require(
        hasattr(value, "__arrow_c_stream__") and not isinstance(value, pd.Series),
        f"`{role}` is a {kind}; give a path, or a Spark, pandas, Polars or Arrow table",
    )
    return Converted(pa.table(value), {})


def _ordinary(column: pd.Series) -> pd.Series:
    """Without the types that only pandas has. A column of several types becomes text."""
    kind = column.cat.categories.dtype if isinstance(column.dtype, pd.CategoricalDtype) else column.dtype
    if isinstance(kind, pd.IntervalDtype | pd.PeriodDtype) or (
        pd.api.types.is_object_dtype(column) and _is_mixed(column)
    ):
        return column.astype(str).where(column.notna())
    return column.sparse.to_dense() if isinstance(kind, pd.SparseDtype) else column


def _is_mixed(column: pd.Series) -> bool:
    try:
        pa.array(column)
    except (pa.ArrowException, OverflowError):
        return True
    return False


def _sides(graph: "networkx.Graph") -> dict[Any, int] | None:
    """Of each node, if all have the attribute `bipartite`."""
    sides = dict(graph.nodes(data="bipartite"))
    return sides if set(sides.values()) == {0, 1} and not graph.is_directed() else None


def _is_unoriented(value: Any) -> bool:
    return library_of(value) == "networkx" and not (value.is_directed() or _sides(value))


def _of_graph(graph: "networkx.Graph") -> Converted:
    kinds = {"integers" if isinstance(node, int | np.integer) else type(node).__name__.rstrip("_") for node in graph}
    require(
        kinds <= {"integers"} or kinds == {"str"},
        f"the graph's nodes are {' and '.join(sorted(kinds))}, and ids are all strings or all integers; "
        "see networkx.relabel_nodes",
    )
    if alone := sum(not degree for _, degree in graph.degree):
        log.warning("%s nodes of the graph have no edge, and get a vector only from features", f"{alone:,}")
    sides = _sides(graph) or {}
    rows = [
        (b, a, weight) if sides.get(a) else (a, b, weight) for a, b, weight in graph.edges(data="weight", default=1)
    ]
    edges = pd.DataFrame(rows, columns=["src", "dst", "weight"])
    return Converted(pa.Table.from_pandas(edges), {"directed": True} if graph.is_directed() else {})


def _plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """In a type that Spark has."""
    if pa.types.is_dictionary(column.type):
        values = _plain_type(column.type.value_type)
        return pa.chunked_array([part.dictionary.cast(values).take(part.indices) for part in column.chunks], values)
    if column.type == pa.uint64() and (pc.max(column).as_py() or 0) >= 2**63:
        return column.cast(pa.string())
    return column.cast(_plain_type(column.type), safe=not pa.types.is_timestamp(column.type))


def _plain_type(kind: pa.DataType) -> pa.DataType:
    if kind in (pa.null(), pa.large_string(), pa.string_view()):
        return pa.string()
    if pa.types.is_unsigned_integer(kind):
        return pa.int64()
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz or "UTC")
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(_plain_type(kind.value_type))
    return pa.float32() if kind == pa.float16() else kind


class Call:
    """A table in memory gets a name, by which the readers take it as they would a path."""

    def __init__(self, tables: list[Any], settings: Mapping[str, Any]) -> None:
        frames = [table for table in tables if isinstance(table, DataFrame)]
        connected = any(type(table).__module__.startswith("pyspark.sql.connect") for table in tables)
        require(SPARK_4 or not connected, "the DataFrame belongs to Spark Connect, for which psembed needs pyspark 4")
        try:
            self._active: SparkSession | None = frames[0].sparkSession if frames else SparkSession.active()
        except PySparkRuntimeError:  # there is none
            self._active = None
        remote = self._active and is_remote(self._active)
        require(SPARK_4 or not remote, "this session is Spark Connect, for which psembed needs pyspark 4")
        workers = settings.get("workers")
        self._workers = workers if isinstance(workers, int) and workers > 0 else usable_cores()
        self._lookup = {name: value for name, value in settings.items() if name in LOOKUP_KEYS}
        self.frames: dict[str, DataFrame | pa.Table] = {}
        self.implied: dict[str, Any] = {}  # settings, by the form of the tables
        self.result: Any = None
        first = next((table for table in tables if isinstance(table, DataFrame) or library_of(table)), None)
        own_session = not self._active or self._active.conf.get("spark.app.name", None) == APP_NAME
        self._library = library_of(first)
        self._in_spark = isinstance(first, DataFrame) or (first is None and not own_session)

    @cached_property
    def spark(self) -> SparkSession:
        return self._active or start_spark(self._workers)

    @cached_property
    def session(self) -> Session:
        """For a function that starts Spark only if a path needs it."""
        return open_session(lambda: self.spark, bool(self._active), load_into(Settings, self._lookup, None))

    def paths(self, given: "Graph | None", role: str) -> list[str]:
        if given is None or isinstance(given, str | os.PathLike):
            return [] if given is None else [os.fspath(given)]
        if isinstance(given, list | tuple) and all(isinstance(path, str | os.PathLike) for path in given):
            return [os.fspath(path) for path in given]
        if isinstance(given, DataFrame):
            name = f"DataFrame {given.semanticHash() & 0xFFFFFFFF:08x}"
            frame = given
        else:
            table, implied = to_arrow(given, role)
            require(len(table), f"`{role}` has no rows")
            name = f"DataFrame {_checksum(table):08x}"
            frame = table
            self.implied |= implied
        self.frames[name] = frame
        return [name]

    def path(self, given: "Graph", role: str) -> str:
        paths = self.paths(given, role)
        require(len(paths) == 1, f"`{role}` is one table, and {len(paths)} were given; put the files in one folder")
        return paths[0]

    def ids(self, given: "Ids", role: str, run: RunReader | None = None) -> str:
        if not isinstance(given, str | os.PathLike) and not hasattr(type(given), "columns"):
            nodes = [as_node(node) for node in as_list(given, role)]
            ids, types = (pa.array([node[part] for node in nodes], pa.string()) for part in (0, 1))
            if run is not None and types.null_count < len(types):
                require(run.typed, f"`{role}` has types, and {run.name} has none")
            given = pa.table({"id": ids} | ({"type": types} if types.null_count < len(types) else {}))
        return self.path(given, role)

    def keep_types_of(self, manifest: Manifest) -> None:
        """A matrix's rows and columns have the types that the run gave to its sources and destinations."""
        if manifest.config.get("src_type"):
            self.implied = {name: value for name, value in self.implied.items() if not name.endswith("_type")}

    def settings(self, given: dict[str, Any]) -> dict[str, Any]:
        """With names for the tables among them, and with what the form of the edges implies."""
        settings = self.implied | given
        features = given.get("features")
        if given.get("nodes") is not None:
            settings["nodes"] = self.path(given["nodes"], "nodes")
        if isinstance(features, Mapping):
            settings["features"] = [f"{kind}={self.path(table, 'features')}" for kind, table in features.items()]
        elif features is not None:
            several = features if isinstance(features, list | tuple) else [features]
            settings["features"] = [self.path(table, "features") for table in several]
        return settings

    def checked(self, schema: type[Own], keywords: dict[str, Any], **named: Any) -> tuple[Own, Settings]:
        """A function's keywords, as its command's options and settings."""
        given = self.settings(keywords)
        shared = {name: given.pop(name) for name in fields_of(schema.groups) if name in given}
        return load_into(schema, given | named, None), load_settings(shared)

    def run(self, out: PathLike, run_id: str | None) -> RunVectors:
        return RunVectors(self.spark, os.fspath(out), run_id)

    def sink(self, to: PathLike | None) -> Sink:
        """Without `to`, the rows become `result`."""
        return self if to is None else Destination(self.session, os.fspath(to))

    def expect(self, rows: int) -> None:
        """A caller may ask for any number."""

    def take(self, rows: DataFrame | Result, stored: bool = False) -> None:
        """A frame that is `stored` reads files that outlast the call."""
        if isinstance(rows, Result) and rows.local:
            table = rows.whole()
            self.result = distributed(self.spark, table) if self._in_spark else from_arrow(table, self._library)
            return
        frame = rows.rows if isinstance(rows, Result) else rows
        with task_errors():
            if self._in_spark:
                self.result = frame if stored else frame.localCheckpoint()
            else:
                self.result = from_arrow(collected(frame), self._library)


@contextmanager
def python_call(*tables: Any, settings: Mapping[str, Any]) -> Iterator[Call]:
    """`tables` are the arguments that may be tables. The first that is one decides the kind of the answer."""
    features = settings.get("features")
    several = list(features.values()) if isinstance(features, Mapping) else features
    others = [*(several if isinstance(several, list | tuple) else [several]), settings.get("nodes")]
    with _shown_in_notebook():
        call = Call([*tables, *others], settings)
        token = IN_MEMORY.set(call.frames)
        try:
            yield call
        finally:
            IN_MEMORY.reset(token)


@contextmanager
def _shown_in_notebook() -> Iterator[None]:
    """The log, with its lines of progress, goes to the cell, unless the caller has set up logging."""
    logger = logging.getLogger("psembed")
    handler = logging.StreamHandler(sys.stdout)
    if shown := Console().is_jupyter and not logger.hasHandlers() and logger.level == logging.NOTSET:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        if shown:
            logger.removeHandler(handler)
            logger.setLevel(logging.NOTSET)


def _checksum(table: pa.Table) -> int:
    """So that a run id which is given again is known to be for the same rows."""
    checksum = 0
    for batch in table.combine_chunks().to_batches(100_000):
        checksum = zlib.crc32(batch.serialize(), checksum)
    return checksum
