"""The `psembed` command. Spark is imported only by the commands that need it."""

import functools
import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from rich.console import Console

from psembed.pipeline import config, console
from psembed.pipeline.config import Settings
from psembed.pipeline.flags import Command, with_settings
from psembed.pipeline.runs import Run, local_path
from psembed.psserver.errors import require
from psembed.psserver.specs import DEAD_AFTER_SECONDS, SERVER_THREADS
from psembed.spark_jobs.sources.settings import SourceSettings

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from psembed.pipeline.context import Context

log = logging.getLogger(__name__)

_WALKING = config.GraphSettings, config.WalkSettings, config.JobSettings, SourceSettings
_RUNNING = config.AlgorithmSettings, *_WALKING[:2], config.TrainSettings, *_WALKING[2:]
_edges = click.argument("edges", nargs=-1)
_out = click.option("--out", required=True, metavar="OUT", help="Folder to publish the run in.")
_run_id = click.option("--run-id", help="Read this run instead of the latest.")
_ps = click.option("--ps", required=True, metavar="HOST:PORT", help="Address of the coordinator.")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="psembed")
def main() -> None:
    """Turn edge tables into node embeddings."""
    console.start_logging()


def command(function: Command) -> Command:
    """Register a command whose failures end in one message and an exit code."""

    @functools.wraps(function)
    def guarded(verbose: bool, **arguments: Any) -> None:
        click.get_current_context().obj = verbose
        with console.one_message(verbose):
            function(**arguments)

    registered = main.command()(guarded)
    registered.params.append(click.Option(["--verbose"], is_flag=True, help="Show Spark's log, and whole traces."))
    return registered


def _spark(settings: Settings) -> "SparkSession":
    from psembed.pipeline.session import start_spark

    spark = start_spark(settings.workers or usable_cores(), verbose=click.get_current_context().obj)
    for stop in (signal.SIGINT, signal.SIGTERM):  # in place of Spark's handler, which needs a JVM that has just ended
        signal.signal(stop, signal.default_int_handler)
    return spark


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def _context(settings: Settings) -> Iterator["Context"]:
    from psembed.pipeline.context import open_context

    with open_context(settings, lambda: _spark(settings), console.terminal()) as context:
        yield context


def _require_edges(edges: tuple[str, ...], settings: Settings) -> None:
    require(edges or settings.table or settings.sql, "name the edges: a file, a folder or a glob, or --table or --sql")


@command
@_edges
@_out
@with_settings(*_RUNNING)
def run(edges: tuple[str, ...], out: str, settings: Settings) -> None:
    """Embed the graph in EDGES, and publish the vectors in OUT."""
    from psembed.pipeline.jobs import embed_edges
    from psembed.pipeline.publishing import publish_run

    _require_edges(edges, settings)
    origin = {"command": "run", "inputs": list(edges)}
    publish_run(out, settings, origin, _context(settings), lambda context, *rest: embed_edges(context, edges, *rest))


@command
@_edges
@with_settings(*_RUNNING)
def plan(edges: tuple[str, ...], settings: Settings) -> None:
    """Show how EDGES is understood and what a run would need, without training."""
    from psembed.pipeline import jobs

    _require_edges(edges, settings)
    jobs.plan(_spark(settings), edges, settings, lambda line: click.echo(console.printable(line)))


@command
@_edges
@click.option("--out", required=True, metavar="DIR", help="New folder for the walks, as Parquet.")
@with_settings(*_WALKING)
def walk(edges: tuple[str, ...], out: str, settings: Settings) -> None:
    """Write random walks on the graph in EDGES."""
    from psembed.pipeline import jobs

    _require_edges(edges, settings)
    folder = local_path(out).resolve()
    require(not folder.exists() or (folder.is_dir() and not any(folder.iterdir())), f"{out} exists; name a new folder")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _context(settings) as context:
        jobs.walk(context, edges, folder)


@command
@click.argument("walks", nargs=-1, required=True)
@_out
@with_settings(config.TrainSettings, config.JobSettings)
def train(walks: tuple[str, ...], out: str, settings: Settings) -> None:
    """Embed the ids in WALKS, which are any sequences, and publish the vectors in OUT."""
    from psembed.pipeline.jobs import embed_walks
    from psembed.pipeline.publishing import publish_run

    origin = {"command": "train", "inputs": list(walks)}
    publish_run(out, settings, origin, _context(settings), lambda context, *rest: embed_walks(context, walks, *rest))


@command
@click.argument("out")
@click.option(
    "--format", "form", type=click.Choice(["word2vec", "word2vec-binary"]), default="word2vec", show_default=True
)
@click.option("--to", required=True, metavar="FILE", help="File to write.")
@click.option("--type", "node_type", help="Write only the nodes of this type, under their bare ids.")
@_run_id
def export(out: str, form: str, to: str, node_type: str | None, run_id: str | None) -> None:
    """Write the latest vectors in OUT in another format."""
    from psembed.pipeline.vectors import Vectors
    from psembed.pipeline.word2vec import export_word2vec

    vectors = Vectors(Run.published(out, run_id))
    count, escaped = export_word2vec(vectors, local_path(to), node_type, binary=form == "word2vec-binary")
    note = f"; {escaped:,} keys have white space or % escaped as in a URL" if escaped else ""
    log.info("wrote %s vectors to %s%s", f"{count:,}", to, note)


@command
@click.argument("out")
@click.argument("node", metavar="ID")
@click.option("--top", type=click.IntRange(1), default=10, show_default=True, help="How many nodes to show.")
@click.option("--type", "node_type", help="Type of ID, where several types have that id.")
@click.option("--among", metavar="TYPE", help="Type of the nodes to show (default: that of ID).")
@_run_id
def similar(out: str, node: str, top: int, node_type: str | None, among: str | None, run_id: str | None) -> None:
    """Show the nodes most like ID in the latest run in OUT: id, type if any, and score, between tabs."""
    from psembed.pipeline.vectors import Vectors

    for found in Vectors(Run.published(out, run_id)).similar(node, node_type, among, top):
        names = (console.printable(name).replace("\t", r"\t").replace("\n", r"\n") for name in found[:2] if name)
        click.echo("\t".join([*names, f"{found.score:.4f}"]))


def _until_signalled() -> threading.Event:
    """Set by the first SIGTERM or SIGINT; a second ends the process at once."""
    stop = threading.Event()

    def handle(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle)
    console.start_logging(timestamps=True)
    return stop


@command
@click.option(
    "--state", required=True, type=click.Path(dir_okay=False, path_type=Path), help="File to keep the map in."
)
@click.option("--port", type=click.IntRange(0, 65535), default=7600, show_default=True)
@click.option(
    "--dead-after",
    type=click.FloatRange(1),
    default=DEAD_AFTER_SECONDS,
    show_default=True,
    help="Seconds of silence after which a server is given up.",
)
def coordinator(state: Path, port: int, dead_after: float) -> None:
    """Run the coordinator of a standing tier."""
    from psembed.psserver.coordinator.process import run_coordinator

    run_coordinator(port, state, dead_after, _until_signalled(), lambda address: click.echo(f"listening on {address}"))


@command
@_ps
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="Port to listen on (default: any free one).")
@click.option(
    "--memory-gib", type=click.FloatRange(0, 2**20, min_open=True), help="Memory to offer (default: what is free)."
)
@click.option(
    "--threads", type=click.IntRange(8), default=SERVER_THREADS, show_default=True, help="Calls served at once."
)
def server(ps: str, port: int, memory_gib: float | None, threads: int) -> None:
    """Run a server of a standing tier. On SIGTERM it hands its partitions over, then exits."""
    from psembed.psserver.server.process import run_server

    capacity = int(memory_gib * 2**30) if memory_gib else None
    run_server(ps, port, capacity, threads, _until_signalled(), lambda address: click.echo(f"listening on {address}"))


@command
@_ps
def status(ps: str) -> None:
    """Show a tier's servers, jobs, partitions and memory."""
    from psembed.pipeline.status import status_tables, tier_status

    page = Console(markup=False, highlight=False, width=None if console.terminal() else 1000)
    for table in status_tables(tier_status(ps)):
        page.print(table, "")
