"""The commands that rank a published run's nodes in Spark."""

import click

from psembed.errors import require
from psembed.pipeline.cli.evaluation import given_input
from psembed.pipeline.cli.flags import command, with_settings
from psembed.pipeline.cli.spark import spark_for
from psembed.pipeline.cli.vectors import run_id_option
from psembed.pipeline.settings.schema import Settings
from psembed.spark_jobs.sources.settings import SourceSettings

MAX_TOP = 10_000  # for each node

result_option = click.option(
    "--to", metavar="TABLE", help="New table to write: CSV if its name ends in .csv, else Parquet (default: print)."
)
_workers = click.option(
    "--workers", type=click.IntRange(1, 4096), metavar="N", help="Slots of local Spark (default: the cores)."
)


@command
@click.argument("out")
@click.option("--seeds", required=True, metavar="FILE", help="The seed nodes: one id a line, or a table with `id`.")
@click.option("--top", type=click.IntRange(1, 10**9), default=100, show_default=True, help="How many nodes to give.")
@click.option("--type", "node_type", help="Type of the seeds, where several types have their ids.")
@click.option("--among", metavar="TYPE", help="Type of the nodes to give (default: that of the seeds).")
@click.option("--encoding", default="UTF-8", show_default=True, help="Encoding of the seeds' file.")
@result_option
@run_id_option
@_workers
def lookalike(
    out: str,
    seeds: str,
    top: int,
    node_type: str | None,
    among: str | None,
    encoding: str,
    to: str | None,
    run_id: str | None,
    workers: int | None,
) -> None:
    """Rank the nodes in OUT that are most like a seed set: id, type if any, and score."""
    from psembed.pipeline.cli.printing import Destination
    from psembed.pipeline.tasks import searching
    from psembed.spark_jobs.vectors.run_vectors import RunVectors

    spark = spark_for(workers)
    destination, vectors = Destination(spark, to, header=False), RunVectors(spark, out, run_id)
    searching.lookalike(vectors, seeds, encoding, node_type, among, top, destination)


@command
@click.argument("out")
@click.option("--top", type=click.IntRange(1, MAX_TOP), default=10, show_default=True, help="How many for each node.")
@click.option("--type", "node_type", help="Recommend to the nodes of this type (default: all).")
@click.option("--among", metavar="TYPE", help="Recommend nodes of this type (default: that of --type).")
@click.option("--edges", multiple=True, metavar="PATH", help="The edges to leave out (default: the run's inputs).")
@click.option("--keep-edges", is_flag=True, help="Leave no edge out.")
@click.option(
    "--recall",
    type=click.FloatRange(0.5, 1),
    default=0.97,
    show_default=True,
    help="Share of an exact search's results that a large search is tuned to find; 1 searches exactly.",
)
@result_option
@run_id_option
@_workers
@with_settings(SourceSettings)
def recommend(
    out: str,
    top: int,
    node_type: str | None,
    among: str | None,
    edges: tuple[str, ...],
    keep_edges: bool,
    recall: float,
    to: str | None,
    run_id: str | None,
    workers: int | None,
    settings: Settings,
) -> None:
    """Give every node in OUT its best candidates, leaving out those that it has an edge to.

    The edges are read with the run's own input settings, unless a flag says otherwise.
    """
    given = given_input(settings)
    require(not (keep_edges and (edges or given)), "--keep-edges reads no edges, so it takes no --edges or input flag")
    from psembed.pipeline.cli.printing import Destination
    from psembed.pipeline.tasks import searching
    from psembed.spark_jobs.vectors.run_vectors import RunVectors

    spark = spark_for(workers)
    destination, vectors = Destination(spark, to), RunVectors(spark, out, run_id)
    top = min(top, vectors.count(among or node_type))
    destination.expect(vectors.count(node_type) * top)
    known = None if keep_edges else searching.known_edges(vectors, edges, given)
    searching.recommend(vectors, node_type, among or node_type, top, recall, known, destination)
