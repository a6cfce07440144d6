"""Where a command that uses a run reads and works, and where its rows go: to a new table, or else to the terminal.

On one machine, a session starts Spark only for a path that needs it.
"""

import logging
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import click
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from psembed.errors import InputError, PsembedError, require
from psembed.pipeline import printable
from psembed.pipeline.ranges import TierSpace
from psembed.pipeline.ranges.workers import RETAINED, Census, LocalWorkers, Need, Result, Table, Workers
from psembed.pipeline.settings import Settings
from psembed.psserver.machine import free_memory, replacing, usable_cores
from psembed.runs.erased import Erased
from psembed.runs.graph import GRAPH, RunRanges
from psembed.runs.layout import OLD_EDGES, Run
from psembed.runs.reader import RunReader
from psembed.runs.storage import DirectLocation, DiskLocation, Location
from psembed.runs.storage.objects import has_client, open_location, scheme_of
from psembed.spark_jobs.sources import SourceSettings
from psembed.spark_jobs.sources.cells import NUMBER

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from psembed.spark_jobs.sources.features import CatalogueTable
    from psembed.spark_jobs.sources.reader import Reader


log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_PRINTED = 1_000_000  # rows, which pass through the driver
FORMULA = r"'*[-+=@\t\r]"  # the apostrophes make the escape one that can be undone


def open_session(start: Callable[[], "SparkSession"], started: bool, settings: Settings) -> "Session":
    """`started` says that there is a session of Spark, or one to connect to. So may the environment."""
    if started or {"SPARK_REMOTE", "PYSPARK_GATEWAY_PORT"} & set(os.environ):
        from psembed.pipeline.ranges.spark import ClusterSession, is_elsewhere

        if is_elsewhere(start()):
            return ClusterSession(start, settings)
    return Session(start, settings)


def input_settings(run: RunReader, given: dict[str, Any]) -> SourceSettings:
    """The run's settings of the input, less its table or query, and overridden by those `given`."""
    stored = {name: value for name, value in run.manifest.config.items() if name in SourceSettings.model_fields}
    return SourceSettings(**stored | {"table": None, "sql": None} | given)


def later_settings(run: RunReader, given: dict[str, Any]) -> SourceSettings:
    """For edges that came after the run's, to which its period of time does not apply."""
    return input_settings(run, dict.fromkeys(["since", "until", "half_life"]) | given)


def training_edges(
    read: Callable[[Sequence[str], SourceSettings], T],
    run: RunReader,
    paths: Sequence[str],
    settings: SourceSettings,
    advice: str,
) -> T:
    """The edges that `paths` or `settings` name, or else the run's own input. `advice` says how to name them.

    A stored query is never run unasked: whoever can write to the run's folder could have put any statement there.
    """
    if paths or settings.table or settings.sql:
        return read(paths, settings)
    table, query = (run.manifest.config.get(name) for name in ("table", "sql"))
    require(
        not query,
        f"{run.name} was made from a query, and a stored query is never run unasked; {advice}. "
        f"To run that query again, pass --sql {shlex.quote(str(query))}",
    )
    require(run.manifest.command != "train", f"{run.name} was trained on walks; {advice}")
    in_memory = any(re.fullmatch(r"DataFrame [0-9a-f]{8}", name) for name in run.manifest.inputs)
    require((run.manifest.inputs or table) and not in_memory, f"{run.name} was made from a DataFrame; {advice}")
    try:
        return read(run.manifest.inputs, settings.model_copy(update={"table": table}))
    except InputError as error:
        raise InputError(f"the edges of {run.name} cannot be read again ({error}); {advice}") from None


def _not_erased(erased: Erased, rows: pa.Table) -> np.ndarray:
    gone = erased.among(rows)
    return ~(gone | erased.among(rows, "other_id", "other_type") if "other_id" in rows.column_names else gone)


class Later(NamedTuple):
    """Edges that came after a run."""

    rows: Table  # as `Workers.linked` has them
    now: float | None  # their latest time, but for any that lie far past all others


class Session:
    """In this process. Its tables are Arrow's."""

    def __init__(self, start: Callable[[], "SparkSession"], settings: Settings) -> None:
        self.start = cache(start)
        self.settings = settings

    def locate(self, text: str | Path) -> Location:
        require(str(text), "the path is empty")
        if has_client(text) or scheme_of(text) in (None, "file"):
            return open_location(text)
        from psembed.spark_jobs.engine.hadoop import locate

        return locate(self.start(), text)

    def run(self, out: str | os.PathLike[str], run_id: str | None) -> RunReader:
        return RunReader(Run.published(self.locate(os.fspath(out)), run_id))

    @contextmanager
    def workers(self, run: RunReader) -> Iterator[Workers]:
        with ExitStack() as tier, self._workers(run) as workers:
            workers.tier = cache(partial(self._tier, tier))
            if self.settings.memory_gib is not None:
                workers.most_bytes = self.settings.memory_gib * 2**30
            if not run.manifest.graph and (retained := self._retained(run)) is not None:
                workers.attached[RETAINED] = workers.indexed(retained)
            yield workers

    def attach_graph(self, workers: Workers, run: RunReader) -> bool:
        """Whether the run has its graph. The workers' parts then have its rows."""
        if run.manifest.holds(OLD_EDGES):
            rows = self.stored(run, OLD_EDGES)
            workers.attached[GRAPH] = workers.linked(self._with_types(rows, None if run.typed else (None, None)))
        return run.manifest.holds(GRAPH) or GRAPH in workers.attached

    def attach_input(
        self, workers: Workers, run: RunReader, paths: Sequence[str], given: dict[str, Any], advice: str
    ) -> Any:
        """For a run that stores no graph: the edges that are named, or else its own input. Returns them as read."""
        edges = training_edges(partial(self._edges, workers), run, paths, input_settings(run, given), advice)
        workers.attached[GRAPH] = workers.linked(self._as_edges_of(run, edges))
        joining = sum(workers.map(lambda part: pc.count(part.given[GRAPH]["other"]).as_py(), Need())) // 2
        require(
            joining,
            f"none of the {edges.rows_kept:,} rows of {edges.name} joins two nodes of {run.name}; check its columns "
            "and types, and that its ids are spelt as in the run",
        )
        log.info(f"{edges.name}: {joining:,} of its {edges.rows_kept:,} rows join two nodes of {run.name}")
        return edges

    def later(self, workers: Workers, run: RunReader, paths: Sequence[str], given: dict[str, Any]) -> Later:
        edges = self._edges(workers, paths, later_settings(run, given))
        for line in edges.understood:
            log.info(line)
        run.check_kinds(edges.events, edges.name, "pass --event none")
        rows = workers.linked(self._as_edges_of(run, edges))
        return Later(workers.filtered(rows, partial(_not_erased, run.erased)) if run.erased else rows, edges.now)

    def learnt(self, workers: Workers, run: RunReader, *tables: str) -> dict[str, Table]:
        """Those that it has of the run's tables of pairs, as `Workers.linked` has them."""
        return {name: workers.linked(self.stored(run, name)) for name in tables if run.manifest.holds(name)}

    def lists(self, workers: Workers, run: RunReader, path: str) -> Table:
        """Recommendations, as `Workers.linked` has them. Their weight is their `rank`, if they have one."""
        own = input_settings(run, {}).model_dump(include={"src_type", "dst_type", "nodes", "encoding"})
        plain = own | {"time": "none", "event": "none"}
        try:
            edges = self._edges(workers, [path], SourceSettings(**plain, weight="rank"))
        except InputError as error:
            if "no column 'rank'" not in str(error):
                raise
            edges = self._edges(workers, [path], SourceSettings(**plain, weight="none"))
        return workers.linked(self._as_edges_of(run, edges, with_zeros=True))

    def listed(self, workers: Workers, run: RunReader, path: str, encoding: str, types: Sequence[str | None]) -> Table:
        """A list of ids, `indexed`. They are of one of the `types`, unless the list says otherwise."""
        ids = workers.indexed(self._id_list(workers, path, encoding), types[0] if len(types) == 1 else None)
        return workers.filtered(ids, partial(_not_erased, run.erased)) if run.erased else ids

    def catalogue(self, workers: Workers, census: Census, path: str, encoding: str) -> "CatalogueTable":
        """Its rows are `indexed`."""
        from psembed.spark_jobs.sources.features import read_catalogue

        reader, nodes = self._reader_and_nodes(workers)
        table = read_catalogue(reader, path, encoding, nodes, *census.catalogued_types)
        return table._replace(rows=workers.indexed(self._kept_rows(reader, table.rows)))

    def labels(self, path: str, encoding: str) -> Table:
        from psembed.spark_jobs.sources.nodes import read_labels
        from psembed.spark_jobs.sources.reader import Reader

        return read_labels(Reader(self.start), path, encoding)

    def stored(self, run: RunReader, name: str) -> Table:
        """One of the run's tables that is not stored by ranges."""
        return run.read(name)

    def _as_edges_of(self, run: RunReader, edges: Any, with_zeros: bool = False) -> Table:
        """With the types as the run has them, and only the rows that it would take for edges."""
        from psembed.spark_jobs.sources.edges import RATING_TYPES

        ratings = run.manifest.infers_by == "ratings"
        advice = "pass --src-type and --dst-type, or --nodes"
        require(
            edges.typed or ratings or not run.typed, f"{run.name} has node types, and {edges.name} has none; {advice}"
        )
        types = (None, None) if not run.typed else None if edges.typed else RATING_TYPES
        rows = edges.rows if with_zeros or run.counts_zeros else self._positive(edges.rows)
        return self._with_types(rows, types, edges.weighted)

    def _workers(self, run: RunReader) -> Workers:
        ranges = RunRanges(run.run, run.manifest)
        workers = LocalWorkers(ranges.bounds, ranges.read, self.settings.workers or usable_cores())
        workers.most_bytes = free_memory() / 2 if self.settings.ps else float("inf")
        return workers

    def _tier(self, until: ExitStack) -> TierSpace:
        from psembed.psserver.client import Job, Tier

        settings = self.settings
        require(settings.ps, "the look-up tables are larger than --memory-gib; name a tier to hold them with --ps")
        connect = partial(Tier, str(settings.ps), settings.timeout, settings.access())
        return TierSpace(until.enter_context(Job(until.enter_context(connect()), "rows")), connect, settings.replicas)

    def _retained(self, run: RunReader) -> Table | None:
        return run.retained() or None

    def _edges(self, workers: Workers, paths: Sequence[str], settings: SourceSettings) -> Any:
        """The run has settled whether their ends differ."""
        from psembed.spark_jobs.sources.edges import load_edges

        return load_edges(self.start, paths, settings, ends_differ=True, timed=True)

    def _id_list(self, workers: Workers, path: str, encoding: str) -> Table:
        from psembed.spark_jobs.sources.nodes import load_id_list

        assert isinstance(workers, LocalWorkers)
        return load_id_list(self.start, path, encoding, workers.named()["id"].combine_chunks())

    def _reader_and_nodes(self, workers: Workers) -> tuple["Reader", Table]:
        from psembed.spark_jobs.sources.reader import Reader

        assert isinstance(workers, LocalWorkers)
        return Reader(self.start), workers.named()

    def _kept_rows(self, reader: Any, rows: Any) -> Table:
        return rows

    def _positive(self, rows: Table) -> Table:
        return rows.filter(pc.field("weight") > 0)

    def _with_types(self, rows: Table, types: Sequence[str | None] | None, weighted: bool = True) -> Table:
        columns = {name: rows[name] for name in rows.column_names if weighted or name != "weight"}
        if "time" in columns and columns["time"].null_count:
            del columns["time"]
        for end, kind in zip(("src", "dst"), types or (), strict=False):
            columns[f"{end}_type"] = pa.repeat(pa.scalar(kind, pa.string()), len(rows))
        return pa.table(columns)


class Sink(Protocol):
    def expect(self, rows: int) -> None:
        """May refuse so many rows, before they are computed."""

    def take(self, rows: Any) -> None:
        """Compute a `Result` or a DataFrame now, since what it reads is kept only so long."""


class Destination:
    def __init__(self, session: Session, to: str | None, header: bool = True) -> None:
        self._session = session
        self._to = None if to is None else session.locate(to)
        self._header = header
        if self._to:
            require_new(self._to)

    def expect(self, rows: int) -> None:
        require(self._to or rows <= MAX_PRINTED, f"up to {rows:,} rows are too many to print; pass --to")

    def take(self, rows: Any) -> None:
        local = isinstance(rows, Result) and rows.local
        if local and not self._to:
            self._print(rows.schema.names, zip(*(column.to_pylist() for column in rows.whole().columns), strict=True))
        elif local and isinstance(self._to, DirectLocation):
            _write(rows, self._to)
        else:
            from psembed.pipeline.ranges.spark import write_result
            from psembed.spark_jobs.engine.failures import task_errors
            from psembed.spark_jobs.engine.internals import distributed

            frame = rows.rows if isinstance(rows, Result) else rows
            if local:
                frame = distributed(self._session.start(), rows.whole())
            with task_errors():
                if self._to:
                    write_result(frame, self._to)
                else:
                    self._print(frame.columns, frame.collect())

    def _print(self, columns: list[str], rows: Iterable[tuple[Any, ...]]) -> None:
        ours = "probability" if "probability" in columns else "score"  # other numbers are the user's
        for row in [columns] * self._header + list(rows):
            click.echo("\t".join(_cell(value, name == ours) for name, value in zip(columns, row, strict=True)))


def _cell(value: object, shorten: bool) -> str:
    text = "" if value is None else f"{value:.7g}" if shorten and isinstance(value, float) else str(value)
    return printable(text, one_cell=True)


def require_new(location: Location) -> None:
    require(not location.exists(), f"{location} exists; remove it, or give --to a new name")


def is_csv(to: Location) -> bool:
    return to.uri.lower().endswith(".csv")


@contextmanager
def new_table(to: Location) -> Iterator[Location]:
    """Where to write it. On a disk it appears whole or not at all. Elsewhere `_SUCCESS` marks a folder as whole."""
    require_new(to)
    if isinstance(to, DiskLocation):
        DiskLocation(to.path.parent).make_folder()
        with replacing(to.path) as draft:
            yield DiskLocation(draft)
            require_new(to)
    else:
        try:
            yield to
        except BaseException:
            with suppress(PsembedError):  # the first failure is the one to report
                if not (to / "_SUCCESS").exists():  # else another process has written it meanwhile
                    to.remove()
            raise
    log.info("wrote %s", to)


def _write(result: Result, to: DirectLocation) -> None:
    """A folder, unless it is CSV on a disk."""
    with new_table(to) as draft:
        if is_csv(to) and isinstance(to, DiskLocation):
            _write_csv(result, draft)
            return
        draft.make_folder()
        if is_csv(to):
            _write_csv(result, draft / "part-00000.csv")
        else:
            with (draft / "part-00000.parquet").writing_parquet(result.schema) as writer:
                for table in result.rows:
                    writer.write_table(table)
        (draft / "_SUCCESS").replace("")


def _write_csv(result: Result, to: Location) -> None:
    for field in result.schema:
        require(
            not pa.types.is_nested(field.type), f"CSV cannot hold the column {field.name}; give --to another ending"
        )
    escaped = 0
    with to.writing() as file:
        file.write(csv_header(result.schema.names))
        for table in result.rows:
            lines, count = csv_lines(table)
            file.write(lines)
            escaped += count
    warn_of_formulas(escaped)


def warn_of_formulas(cells: int) -> None:
    if cells:
        log.warning("%s cells start like a formula, and were given a leading '; Parquet keeps them exact", f"{cells:,}")


def csv_header(names: list[str]) -> bytes:
    return csv_lines(pa.table([[name] for name in names], names))[0]


def csv_lines(table: pa.Table) -> tuple[bytes, int]:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front. Also returns how many cells did."""
    cells = []
    escaped = 0
    for column in table.columns:
        text = column.cast(pa.string())
        if column.type == pa.string():
            risky = pc.and_not(
                pc.match_substring_regex(text, f"^{FORMULA}"), pc.match_substring_regex(text, f"^{NUMBER}$")
            )
            escaped += pc.sum(risky, min_count=0).as_py()
            text = pc.if_else(risky, pc.binary_join_element_wise("'", text, ""), text)
            quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
            text = pc.if_else(pc.match_substring_regex(text, '^$|[",\r\n]'), quoted, text)
        cells.append(text.fill_null(""))
    lines = pc.binary_join_element_wise(*cells, ",")
    return "".join(f"{line}\n" for line in lines.to_pylist()).encode(), escaped
