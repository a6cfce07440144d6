"""The commands that make and read runs. Spark is imported only by those that need it."""

import logging
from typing import TYPE_CHECKING

import click

from psembed.errors import require
from psembed.pipeline.cli import console
from psembed.pipeline.cli.flags import command, with_settings
from psembed.pipeline.cli.spark import spark_for
from psembed.pipeline.settings import schema
from psembed.pipeline.settings.schema import Settings
from psembed.spark_jobs.engine.hadoop import locate
from psembed.spark_jobs.sources.settings import SourceSettings

if TYPE_CHECKING:
    pass

log = logging.getLogger(__name__)

_WALKING = schema.GraphSettings, schema.WalkSettings, schema.JobSettings, SourceSettings
_RUNNING = schema.AlgorithmSettings, *_WALKING[:2], schema.TrainSettings, *_WALKING[2:]
_edges = click.argument("edges", nargs=-1)
_out = click.option(
    "--out", required=True, metavar="OUT", help="Folder to publish the run in: a path, or any URI that Spark can write."
)
_run_id = click.option("--run-id", help="Read this run instead of the latest.")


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
@with_settings(schema.RefreshSettings, *_RUNNING)
def refresh(edges: tuple[str, ...], out: str, settings: Settings) -> None:
    """Bring the vectors in OUT up to date with the whole graph in EDGES, and publish them if they pass the gates.

    The method's settings default to those of the live run. With no run yet, this starts cold.
    """
    _embed("refresh", edges, out, settings)


def _embed(name: str, edges: tuple[str, ...], out: str, settings: Settings) -> None:
    from psembed.pipeline.embedding.flow import embed_edges
    from psembed.runs.publish import publish_run

    _require_edges(edges, settings)
    origin = {"command": name, "inputs": list(edges)}
    publish_run(
        spark_for(settings.workers),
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
    from psembed.pipeline.embedding import flow

    _require_edges(edges, settings)
    flow.plan(spark_for(settings.workers), edges, settings, lambda line: click.echo(console.printable(line)))


@command
@_edges
@click.option("--out", required=True, metavar="DIR", help="New folder for the walks, as Parquet.")
@with_settings(*_WALKING)
def walk(edges: tuple[str, ...], out: str, settings: Settings) -> None:
    """Write random walks on the graph in EDGES."""
    from psembed.pipeline.embedding import flow
    from psembed.pipeline.embedding.context import open_context

    _require_edges(edges, settings)
    _require_node2vec(settings, "walk")
    spark = spark_for(settings.workers)
    with open_context(spark, settings, console.terminal()) as context:
        flow.walk(context, edges, locate(spark, out))


@command
@click.argument("walks", nargs=-1, required=True)
@_out
@with_settings(schema.TrainSettings, schema.JobSettings)
def train(walks: tuple[str, ...], out: str, settings: Settings) -> None:
    """Embed the ids in WALKS, which are any sequences, and publish the vectors in OUT."""
    from psembed.pipeline.embedding.flow import embed_walks
    from psembed.runs.publish import publish_run

    _require_node2vec(settings, "train")
    origin = {"command": "train", "inputs": list(walks)}
    publish_run(
        spark_for(settings.workers),
        out,
        settings.model_copy(update={"smooth": 0.0}),  # there is no graph to smooth over
        origin,
        lambda context, *rest: embed_walks(context, walks, *rest),
        console.terminal(),
    )
