"""The commands that make and read runs. Spark is imported only by those that need it."""

import logging
import os
import signal
from typing import TYPE_CHECKING

import click

from psembed.pipeline import config, console
from psembed.pipeline.commands.flags import command, with_settings
from psembed.pipeline.config import Settings
from psembed.psserver.errors import require
from psembed.spark_jobs.sources.settings import SourceSettings
from psembed.spark_jobs.storage import LocalPlace, locate

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

log = logging.getLogger(__name__)

_WALKING = config.GraphSettings, config.WalkSettings, config.JobSettings, SourceSettings
_RUNNING = config.AlgorithmSettings, *_WALKING[:2], config.TrainSettings, *_WALKING[2:]
_edges = click.argument("edges", nargs=-1)
_out = click.option(
    "--out", required=True, metavar="OUT", help="Folder to publish the run in: a path, or any URI that Spark can write."
)
_run_id = click.option("--run-id", help="Read this run instead of the latest.")


def spark_for(settings: Settings) -> "SparkSession":
    from psembed.pipeline.session import start_spark

    spark = start_spark(settings.workers or usable_cores(), verbose=click.get_current_context().obj)
    for stop in (signal.SIGINT, signal.SIGTERM):  # in place of Spark's handler, which needs a JVM that has just ended
        signal.signal(stop, signal.default_int_handler)
    return spark


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _require_node2vec(settings: Settings, name: str) -> None:
    """A config file may name any algorithm."""
    algorithm = settings.algorithm
    require(algorithm == "node2vec", f"psembed {name} would ignore the algorithm {algorithm}; use psembed run")


def _require_edges(edges: tuple[str, ...], settings: Settings) -> None:
    require(edges or settings.table or settings.sql, "name the edges: a file, a folder or a glob, or --table or --sql")


@command
@_edges
@_out
@with_settings(*_RUNNING)
def run(edges: tuple[str, ...], out: str, settings: Settings) -> None:
    """Embed the graph in EDGES, and publish the vectors in OUT."""
    _embed("run", edges, out, settings)


@command
@_edges
@_out
@with_settings(config.RefreshSettings, *_RUNNING)
def refresh(edges: tuple[str, ...], out: str, settings: Settings) -> None:
    """Bring the vectors in OUT up to date with the whole graph in EDGES, and publish them if they pass the gates.

    The method's settings default to those of the live run. With no run yet, this starts cold.
    """
    _embed("refresh", edges, out, settings)


def _embed(name: str, edges: tuple[str, ...], out: str, settings: Settings) -> None:
    from psembed.pipeline.jobs import embed_edges
    from psembed.pipeline.publishing import publish_run

    _require_edges(edges, settings)
    origin = {"command": name, "inputs": list(edges)}
    publish_run(
        spark_for(settings),
        out,
        settings,
        origin,
        lambda context, *rest: embed_edges(context, edges, *rest),
        console.terminal(),
    )


@command
@_edges
@with_settings(*_RUNNING)
def plan(edges: tuple[str, ...], settings: Settings) -> None:
    """Show how EDGES is understood and what a run would need, without training."""
    from psembed.pipeline import jobs

    _require_edges(edges, settings)
    jobs.plan(spark_for(settings), edges, settings, lambda line: click.echo(console.printable(line)))


@command
@_edges
@click.option("--out", required=True, metavar="DIR", help="New folder for the walks, as Parquet.")
@with_settings(*_WALKING)
def walk(edges: tuple[str, ...], out: str, settings: Settings) -> None:
    """Write random walks on the graph in EDGES."""
    from psembed.pipeline import jobs
    from psembed.pipeline.context import open_context

    _require_edges(edges, settings)
    _require_node2vec(settings, "walk")
    spark = spark_for(settings)
    with open_context(spark, settings, console.terminal()) as context:
        jobs.walk(context, edges, locate(spark, out))


@command
@click.argument("walks", nargs=-1, required=True)
@_out
@with_settings(config.TrainSettings, config.JobSettings)
def train(walks: tuple[str, ...], out: str, settings: Settings) -> None:
    """Embed the ids in WALKS, which are any sequences, and publish the vectors in OUT."""
    from psembed.pipeline.jobs import embed_walks
    from psembed.pipeline.publishing import publish_run

    _require_node2vec(settings, "train")
    origin = {"command": "train", "inputs": list(walks)}
    publish_run(
        spark_for(settings),
        out,
        settings.model_copy(update={"smooth": 0.0}),  # there is no graph to smooth over
        origin,
        lambda context, *rest: embed_walks(context, walks, *rest),
        console.terminal(),
    )


@command
@click.argument("out")
@click.option(
    "--format", "form", type=click.Choice(["word2vec", "word2vec-binary"]), default="word2vec", show_default=True
)
@click.option("--to", required=True, metavar="FILE", help="File to write.")
@click.option("--type", "node_type", help="Write only the nodes of this type, under their bare ids.")
@_run_id
def export(out: str, form: str, to: str, node_type: str | None, run_id: str | None) -> None:
    """Write the latest vectors in OUT in another format. Reads and writes local paths and file: URIs."""
    from psembed.pipeline.vectors import Vectors
    from psembed.pipeline.word2vec import export_word2vec

    vectors = Vectors(out, run_id)
    count, escaped = export_word2vec(vectors, LocalPlace.of(to).path, node_type, binary=form == "word2vec-binary")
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
    """Show the nodes most like ID in the latest run in OUT: id, type if any, and score, between tabs.

    Reads local paths and file: URIs.
    """
    from psembed.pipeline.vectors import Vectors

    for found in Vectors(out, run_id).similar(node, node_type, among, top):
        names = (console.printable(name).replace("\t", r"\t").replace("\n", r"\n") for name in found[:2] if name)
        click.echo("\t".join([*names, f"{found.score:.4f}"]))
