"""Each range of a graph in a Spark task. A task gets its range as bundles, or opens the range's files itself."""

import logging
import re
import shutil
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial, reduce
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, Observation, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import to_arrow_schema
from pyspark.sql.types import NumericType

from psembed.pipeline.job import Context, open_context
from psembed.pipeline.ranges import ArrayLookup, LookupSizes, MappedTables, Rows, TierSpace
from psembed.pipeline.ranges.session import FORMULA, Session, csv_header, is_csv, new_table, warn_of_formulas
from psembed.pipeline.ranges.workers import (
    NODES_ALONE,
    InProcess,
    LocalWorkers,
    Need,
    Part,
    Read,
    Result,
    Scope,
    Shared,
    Workers,
    range_numbers,
)
from psembed.psserver.client import Job
from psembed.psserver.machine import scratch_beside
from psembed.runs.graph import RunRanges
from psembed.runs.reader import ABSENT, RunReader
from psembed.runs.storage import DirectLocation, DiskLocation, Location
from psembed.runs.storage.objects import ObjectLocation
from psembed.spark_jobs.engine.bundles import FIELDS, Received, dealt, in_groups, shuffled
from psembed.spark_jobs.engine.executors import check_shared
from psembed.spark_jobs.engine.failures import task_errors
from psembed.spark_jobs.engine.hadoop import locate
from psembed.spark_jobs.engine.internals import cache_frame, executor_folder
from psembed.spark_jobs.engine.parquet import FileGroups, read_parquet, write_tables
from psembed.spark_jobs.engine.tasks import (
    AnyTable,
    Batches,
    TaskTable,
    as_task_table,
    number_array,
    partition_number,
    partition_numbers,
    run_on_partitions,
    run_tasks,
    runs_locally,
    slots,
    spark_schema,
    union_of,
)
from psembed.spark_jobs.hashing import node_keys
from psembed.spark_jobs.sources import SourceSettings
from psembed.spark_jobs.sources.cells import NUMBER
from psembed.spark_jobs.sources.edges import EdgeTable, read_edges
from psembed.spark_jobs.sources.nodes import read_id_list, read_labels
from psembed.spark_jobs.sources.reader import Reader, on_spark

log = logging.getLogger(__name__)

T = TypeVar("T")
Parts = Callable[[Batches, Scope], Iterator[Part]]
Work = Callable[[Part], Iterable[pa.Table]]

MAPPED_BYTES = 2 << 30  # of look-up tables, that a host maps from a file; larger ones go to the tier
SENT_BYTES = 32 << 20  # of those that no task can make alone, and that are sent along with the function
_NOTE = "note"

_FORMULA = f"^(?!{NUMBER}$){FORMULA}"
_CSV = {"escape": '"', "ignoreLeadingWhiteSpace": "false", "ignoreTrailingWhiteSpace": "false"}


@dataclass(frozen=True)
class Bundled:
    """A graph's tables as tasks get them."""

    bounds: np.ndarray
    bundles: Callable[[Sequence[str]], DataFrame]  # of these tables; partition K has those of range K
    open: Callable[[Received], Read]

    def beside(self, tables: Mapping[str, AnyTable], until: ExitStack) -> "Bundled":
        """With further tables, whose sources have an `index`. A task makes the rows that it reads, from its share."""
        if not tables:
            return self
        count = len(self.bounds) - 1
        own = self.bundles
        open_own = self.open
        made = {name: as_task_table(table) for name, table in tables.items()}
        further = {name: bundles_of(name, table.source, self.bounds, count) for name, table in made.items()}
        makers = {name: _maker(name, table) for name, table in made.items()}
        if count > 1:  # several passes read them
            further = {name: cache_frame(bundles, until) for name, bundles in further.items()}

        def bundles(names: Sequence[str]) -> DataFrame:
            wanted = [further[name] for name in names if name in further]
            return shuffled(count, own(names), *wanted) if wanted else own(names)

        def opened(received: Received) -> Read:
            read = open_own(received)
            return lambda name, columns: makers[name](received, columns) if name in makers else read(name, columns)

        return Bundled(self.bounds, bundles, opened)


def _maker(kind: str, table: TaskTable) -> Callable[[Received, Sequence[str] | None], pa.Table]:
    make = table.make
    given = to_arrow_schema(table.source.schema)
    schema = to_arrow_schema(table.schema)

    def made(received: Received, columns: Sequence[str] | None) -> pa.Table:
        names = columns or schema.names
        batches = received.get(kind, given).sort_by("index").to_batches()
        parts = [pa.table({name: part[name] for name in names}) for part in make(iter(batches), names)]
        return pa.concat_tables(parts or [schema.empty_table().select(names)])

    return made


class TaskWorkers(Workers):
    def __init__(self, spark: SparkSession, ranges: Bundled) -> None:
        super().__init__()
        self.spark = spark
        self.bounds = ranges.bounds
        self.ranges = ranges

    def map(self, work: Callable[[Part], T], need: Need = NODES_ALONE) -> list[T]:
        frame, task = self.tasks(lambda part: [(part.number, work(part))], need)
        numbered = chain(*run_on_partitions(frame, lambda batches: list(task(batches))))
        return [result for _, result in sorted(numbered, key=lambda pair: pair[0])]

    def fold(self, work: Callable[[Part], T], combine: Callable[[T, T], T], need: Need = NODES_ALONE) -> T:
        frame, task = self.tasks(lambda part: [work(part)], need)
        totals = run_on_partitions(frame, lambda batches: deque(accumulate(task(batches), combine), maxlen=1))
        return reduce(combine, chain(*totals))

    def table(self, work: Work, schema: pa.Schema, need: Need) -> Result:
        def noted(part: Part) -> Batches:
            for table in filter(len, work(part)):
                notes = np.full(len(table), np.nan)
                notes[0] = part.scope.notes.pop() if part.scope.notes else np.nan
                yield from table.cast(schema).append_column(_NOTE, pa.array(notes, from_pandas=True)).to_batches()

        frame, task = self.tasks(noted, need)
        rows = frame.mapInArrow(task, spark_schema(schema).add(_NOTE, "double"))
        seen = Observation()
        return Result(schema, rows.observe(seen, F.avg(_NOTE).alias(_NOTE)).drop(_NOTE), lambda: seen.get.get(_NOTE))

    def tasks(
        self, work: Callable[[Part], Iterable[T]], need: Need
    ) -> tuple[DataFrame, Callable[[Batches], Iterator[T]]]:
        """A frame, and the function that gives what `work` makes of the parts in one of its partitions."""
        frame, parts = self._dealt(need)

        def task(batches: Batches) -> Iterator[T]:
            with Scope(1) as scope:
                for part in parts(batches, scope):
                    yield from work(part)

        return frame, task

    def once(self, work: Callable[[Scope], T]) -> T:
        def task(_: int) -> T:
            with Scope(1) as scope:
                return work(scope)

        return run_tasks(self.spark, 1, task)[0]

    def _share_nearby(
        self, work: Callable[[Part], Sequence[Rows]], sizes: Sequence[LookupSizes], size: int, need: Need
    ) -> Shared | None:
        if size > SENT_BYTES:
            return None
        return InProcess(ArrayLookup.filled(int(self.bounds[-1]), sizes, self.map(work, need)))

    def _dealt(self, need: Need) -> tuple[DataFrame, Parts]:
        """A frame, and how a task makes its parts of a partition."""
        given = {**self.attached, **need.given}
        count = len(self.bounds) - 1
        frame = self.ranges.bundles(need.tables)
        if given:
            total = count + need.strangers * slots(self.spark)
            own = frame.withColumn("route", number_array(partition_numbers(total))[F.col("number")])
            frame = shuffled(
                total, own, *(bundles_of(f"given {name}", rows, self.bounds, total) for name, rows in given.items())
            )
        schemas = {name: to_arrow_schema(rows.schema) for name, rows in given.items()}
        open_range = self.ranges.open
        needed = [f"given {name}" for name in need.given] if need.only_given else None

        def parts(batches: Batches, scope: Scope) -> Iterator[Part]:
            received = Received(batches)
            if received.data and (needed is None or any(name in received for name in needed)):
                tables = {name: received.get(f"given {name}", schema).cast(schema) for name, schema in schemas.items()}
                yield Part(received.number, open_range(received) if received.number < count else None, scope, tables)

        return frame, parts


class RunningWorkers:
    """On the graph of a run that is being made. All the passes over a graph of one range take a single task."""

    def __init__(self, context: Context, ranges: Bundled, tables: Sequence[str]) -> None:
        self._context = context
        self._ranges = ranges
        self._tables = tables

    def result(self, work: Callable[[Workers], T]) -> T:
        if len(self._ranges.bounds) > 2:
            with self._in_tasks() as workers:
                return work(workers)
        alone = self._alone()

        def task(batches: Batches) -> T:
            with alone(batches) as workers:
                return work(workers)

        return run_on_partitions(self._ranges.bundles(self._tables), task)[0]

    @contextmanager
    def table(self, plan: Callable[[Workers], Work], schema: pa.Schema) -> Iterator[TaskTable]:
        """What the function that `plan` gives makes of each range."""
        need = Need(self._tables)
        alone = self._alone()

        def whole(batches: Batches) -> Iterator[pa.Table]:
            with alone(batches) as own:
                yield from own.table(plan(own), schema, need).rows

        with self._in_tasks() as workers:
            if len(workers.bounds) > 2:
                yield TaskTable.of(*workers.tasks(plan(workers), need), spark_schema(schema))
            else:
                yield TaskTable.of(self._ranges.bundles(self._tables), whole, spark_schema(schema))

    def _alone(self) -> Callable[[Batches], LocalWorkers]:
        spark = self._context.spark
        bounds = self._ranges.bounds
        open_range = self._ranges.open
        threads = slots(spark) if runs_locally(spark) else 1

        def workers(batches: Batches) -> LocalWorkers:
            read = open_range(Received(batches))
            return LocalWorkers(bounds, lambda _, table, columns: read(table, columns), threads)

        return workers

    @contextmanager
    def _in_tasks(self) -> Iterator[TaskWorkers]:
        with ExitStack() as tier, TaskWorkers(self._context.spark, self._ranges) as workers:
            workers.tier = cache(partial(_tier_space, self._context, tier))
            yield workers


class RunWorkers(TaskWorkers):
    """On a published run."""

    def __init__(self, spark: SparkSession, run: RunReader) -> None:
        self._ranges = ranges = RunRanges(run.run, run.manifest)
        self._folder = run.run.folder
        self._direct = isinstance(self._folder, DirectLocation)
        super().__init__(spark, Bundled(ranges.bounds, self._files, partial(_opened, ranges)))
        self._typed = run.typed
        self.most_bytes = MAPPED_BYTES

    def indexed(self, ids: DataFrame, node_type: str | None = None) -> DataFrame:
        given = F.col("type") if self._typed and "type" in ids.columns else F.lit(None)
        ids = ids.withColumns(
            {"id": F.col("id").cast("string"), "type": F.coalesce(given, F.lit(node_type)).cast("string")}
        )
        same = (F.col("id") == F.col("node")) & F.coalesce(F.col("type") == F.col("node_type"), F.lit(True))
        found = ids.join(self.nodes.toDF("node", "node_type", "index"), same, "left")
        return cache_frame(found.withColumn("type", F.coalesce("node_type", "type")).drop("node", "node_type"), self)

    def linked(self, edges: DataFrame) -> DataFrame:
        rest = [name for name in edges.columns if name not in ("src", "dst", "src_type", "dst_type")]
        edges = edges.withColumn("row", F.monotonically_increasing_id())
        for end in ("src", "dst"):
            same = (F.col(end) == F.col("node")) & F.col(f"{end}_type").eqNullSafe(F.col("node_type"))
            nodes = self.nodes.toDF("node", "node_type", f"{end}_index")
            edges = edges.withColumn(end, F.col(end).cast("string")).join(nodes, same, "left").drop("node", "node_type")
        edges = cache_frame(edges, self)
        return union_of(
            edges.select(
                own,
                f"{own}_type",
                f"{own}_index",
                f"{other}_index",
                other,
                f"{other}_type",
                F.lit(own == "dst"),
                *rest,
                "row",
            ).toDF("id", "type", "index", "other", "other_id", "other_type", "mirror", *rest, "row")
            for own, other in (("src", "dst"), ("dst", "src"))
        )

    @cached_property
    def nodes(self) -> DataFrame:
        """`id` as text, `type` and `index`."""
        schema = pa.schema({"id": pa.string(), "type": pa.string(), "index": pa.int32()})
        typed = self._typed

        def named(part: Part) -> list[pa.Table]:
            nodes = part.table("nodes")
            return [(nodes if typed else nodes.append_column("type", pa.nulls(len(nodes)))).select(schema.names)]

        # Spark takes a table to be as small as the range of numbers that it comes from, and would broadcast it.
        return cache_frame(self.table(named, schema, NODES_ALONE).rows, self).hint("shuffle_hash")

    def _share_nearby(
        self, work: Callable[[Part], Sequence[Rows]], sizes: Sequence[LookupSizes], size: int, need: Need
    ) -> Shared | None:
        if self.attached or need.given or not self._direct:
            return super()._share_nearby(work, sizes, size, need)
        ranges = self._ranges

        def make() -> Iterator[Sequence[Rows]]:
            with Scope(1) as scope:
                for number in range(len(ranges)):
                    yield work(Part(number, partial(ranges.read, number), scope))

        name = f"psembed-{uuid.uuid4().hex}"
        return MappedTables(lambda: executor_folder() / name, make, int(self.bounds[-1]), sizes)

    def _dealt(self, need: Need) -> tuple[DataFrame, Parts]:
        """Where nothing has to be sent, a task takes several ranges, and so opens what is shared only once."""
        if not self._direct or self.attached or need.given:
            return super()._dealt(need)
        count = len(self._ranges)
        return self.spark.range(0, count, 1, min(count, slots(self.spark))), partial(_own_parts, self._ranges)

    def _files(self, tables: Sequence[str]) -> DataFrame:
        groups = [self._ranges.paths(number, *tables) for number in range(len(self._ranges))]
        return FileGroups.of(self.spark, self._folder, groups)[1]


def bundles_of(kind: str, frame: DataFrame, bounds: np.ndarray, total: int) -> DataFrame:
    """For `total` tasks. Rows with no `index` are dealt by their ids to those after the ranges, if there are any."""
    count = len(bounds) - 1

    def deal(batches: Batches) -> Batches:
        for rows in in_groups(batches):
            numbers = range_numbers(rows, bounds)
            if total > count:
                strange = numbers == count
                numbers[strange] += node_keys(rows.select(["id"]).filter(strange)) % (total - count)
            yield from dealt(kind, rows.filter(numbers < total), numbers[numbers < total], total)

    return frame.mapInArrow(deal, FIELDS)


def is_elsewhere(spark: SparkSession) -> bool:
    """Whether its tasks, or the paths that have no scheme, are not this machine's."""
    return not runs_locally(spark) or not isinstance(locate(spark, "."), DiskLocation)


class ClusterSession(Session):
    """Its tables are DataFrames."""

    def locate(self, text: str | Path) -> Location:
        return locate(self.start(), text)

    def labels(self, path: str, encoding: str) -> DataFrame:
        reader = on_spark(self.start(), cache=False)
        return reader.frame(read_labels(reader, path, encoding))

    def stored(self, run: RunReader, name: str) -> DataFrame:
        return read_parquet(self.start(), run.table_folder(name))

    def _workers(self, run: RunReader) -> Workers:
        return RunWorkers(self.start(), run)

    def _tier(self, until: ExitStack) -> TierSpace:
        context = until.enter_context(open_context(self.start(), self.settings))
        context.ensure_servers(context.tier)
        return _tier_space(context, until)

    def _retained(self, run: RunReader) -> DataFrame | None:
        state = self.stored(run, "state")
        rows = state.where(F.col(ABSENT) > 0).select(run.keys) if ABSENT in state.columns else None
        return None if rows is None or rows.isEmpty() else rows

    def _edges(self, workers: Workers, paths: Sequence[str], settings: SourceSettings) -> EdgeTable:
        edges = read_edges(self.start(), paths, settings, ends_differ=True, timed=True)
        workers.callback(edges.release)
        return edges

    def _id_list(self, workers: Workers, path: str, encoding: str) -> DataFrame:
        assert isinstance(workers, RunWorkers)
        ids = read_id_list(self.start(), path, encoding, known=workers.nodes)
        workers.callback(ids.unpersist)
        return ids

    def _reader_and_nodes(self, workers: Workers) -> tuple[Reader, DataFrame]:
        assert isinstance(workers, RunWorkers)
        reader = on_spark(self.start())
        workers.callback(reader.release)
        return reader, workers.nodes.select("id", "type")

    def _kept_rows(self, reader: Any, rows: Any) -> DataFrame:
        return reader.frame(rows)

    def _positive(self, rows: DataFrame) -> DataFrame:
        return rows.where("weight > 0")

    def _with_types(self, rows: DataFrame, types: Sequence[str | None] | None, weighted: bool = True) -> DataFrame:
        if "time" in rows.columns and rows.select("time").first() == (None,):
            rows = rows.drop("time")
        named = {
            f"{end}_type": F.lit(kind).cast("string") for end, kind in zip(("src", "dst"), types or (), strict=False)
        }
        return (rows if weighted else rows.drop("weight")).withColumns(named)


def _own_parts(ranges: RunRanges, batches: Batches, scope: Scope) -> Iterator[Part]:
    for number in (number for batch in batches for number in batch[0].to_pylist()):
        yield Part(number, partial(ranges.read, number), scope)


def _opened(ranges: RunRanges, received: Received) -> Read:
    contents = {path: data[0] for path, data in received.data.items() if path.endswith(".parquet")}
    return partial(ranges.read, received.number, contents=contents or None)


def _tier_space(context: Context, until: ExitStack) -> TierSpace:
    return TierSpace(until.enter_context(Job(context.tier, "rows")), context.link.connect, context.settings.replicas)


def write_result(frame: DataFrame, to: Location, csv_by_name: bool = True) -> None:
    as_csv = csv_by_name and is_csv(to)
    with new_table(to) as draft:
        if isinstance(draft, DiskLocation):
            _write_to_disk(frame, draft, as_csv)
        elif as_csv:
            _write_csv(frame, draft, header=True)
        else:
            write_tables({draft: frame}, floats=False)


def _write_to_disk(frame: DataFrame, to: DiskLocation, as_csv: bool) -> None:
    """CSV becomes one file."""
    with scratch_beside(to.path) as scratch:
        DiskLocation(scratch).make_folder()
        check_shared(frame.sparkSession, DiskLocation(scratch))
        if not as_csv:
            write_tables({to: frame}, floats=False)
            return
        _write_csv(frame, DiskLocation(scratch / "parts"), header=False)
        with to.writing() as whole:
            whole.write(csv_header(frame.columns))
            for path in sorted(scratch.glob("parts/part-*")):
                with path.open("rb") as part:
                    shutil.copyfileobj(part, whole)


def _write_csv(frame: DataFrame, folder: Location, header: bool) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    plain = frame.toDF(*(f"c{i}" for i in range(len(frame.columns))))
    texts = {f.name: F.col(f.name).cast("string") for f in plain.schema if not isinstance(f.dataType, NumericType)}
    seen = Observation()
    risky = sum((F.count_if(text.rlike(_FORMULA)) for text in texts.values()), F.count_if(F.lit(False)))
    safe = plain.observe(seen, risky.alias("cells")).withColumns(
        {name: F.regexp_replace(text, _FORMULA, "'$0") for name, text in texts.items()}
    )
    with task_errors():
        if isinstance(folder, ObjectLocation):
            _write_lines(safe.select(F.to_csv(F.struct("*"), _CSV)), folder, csv_header(frame.columns))
        else:
            named = safe.toDF(*(re.sub(_FORMULA, r"'\g<0>", name) for name in frame.columns)) if header else safe
            named.write.options(**_CSV).csv(folder.uri, header=header)
    warn_of_formulas(seen.get["cells"])


def _write_lines(lines: DataFrame, folder: ObjectLocation, header: bytes) -> None:
    """A file for each partition, which another attempt at its task replaces."""

    def write(batches: Batches) -> None:
        with (folder / f"part-{partition_number():05}.csv").writing() as file:
            file.write(header)
            for batch in batches:
                file.write("".join(f"{line}\n" for line in batch[0].to_pylist()).encode())

    run_on_partitions(lines, write)
    (folder / "_SUCCESS").replace("")
