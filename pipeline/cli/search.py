"""The commands that search a published run, serve it, and score it."""

import json
import sys
from collections.abc import Iterable
from urllib.parse import quote

import click
from pydantic import Field

from psembed.errors import require_extra
from psembed.pipeline import printable
from psembed.pipeline.cli import console
from psembed.pipeline.cli.flags import command, session_for, spark_command, spark_for, with_options
from psembed.pipeline.evaluate import EvaluateOptions, SplitOptions
from psembed.pipeline.serving import ServeOptions
from psembed.pipeline.settings import ReadOptions, Settings


class NearOptions(ReadOptions):
    """`LoadedRun` has these as the keywords of `similar` and `goes_with`."""

    top: int = Field(10, ge=1, description="How many nodes to show.")
    type: str | None = Field(None, description="Type of ID, where several types have that id.")
    among: str | None = Field(None, title="TYPE", description="Type of the nodes to show (default: that of ID).")
    rules: str | None = Field(
        None, title="FILE", description="YAML or JSON file of filters, caps, boosts and reserves."
    )
    catalogue: str | None = Field(None, title="TABLE", description="The items' columns that rules name, by id.")


class GoesWithOptions(NearOptions):
    among: str | None = Field(
        None, title="TYPE", description="Type of the nodes to show (default: any that is recommended)."
    )


@command
@click.argument("out")
@click.argument("node", metavar="ID")
@with_options(NearOptions)
def similar(out: str, node: str, options: NearOptions) -> None:
    """Show the nodes most like ID in the latest run in OUT: id, type if any, score, and name if any, between tabs."""
    from psembed.runs.reader import LocalVectors

    if options.rules or options.catalogue:
        from psembed.pipeline.serving.loaded import load

        run = load(out, options.run_id, recall=1, catalogue=options.catalogue)
        _show(run.similar(node, options.top, type=options.type, among=options.among, rules=options.rules))
    else:
        _show(LocalVectors(out, options.run_id).similar(node, options.type, options.among, options.top))


@command
@click.argument("out")
@click.argument("node", metavar="ID")
@with_options(GoesWithOptions)
def goes_with(out: str, node: str, options: GoesWithOptions) -> None:
    """Show what the sources that take ID also take, by the ranker of the latest run in OUT."""
    from psembed.pipeline.serving.loaded import load

    run = load(out, options.run_id, recall=1, catalogue=options.catalogue)
    _show(run.goes_with(node, options.top, type=options.type, among=options.among, rules=options.rules))


def _show(nodes: Iterable[tuple[object, str | None, float, str | None]]) -> None:
    for node, node_type, score, name in nodes:
        cells = (cell for cell in (str(node), node_type, f"{score:.4f}", name) if cell)
        click.echo("\t".join(printable(cell, one_cell=True) for cell in cells))


@spark_command
@click.argument("out")
@click.argument("edges", nargs=-1)
@with_options(EvaluateOptions)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
def evaluate(out: str, as_json: bool, options: EvaluateOptions, settings: Settings) -> None:
    """Score the latest run in OUT at classifying nodes, or at predicting links and recommending, beside baselines.

    Test edges that the run trained on are left out. EDGES name those only for a run that stores no graph, such as one
    of `train`. The flags of the input default to the run's.
    """
    from psembed.pipeline.evaluate.command import evaluate, lines

    session = session_for(settings)
    found = evaluate(session, session.run(out, options.run_id), options)
    click.echo(json.dumps(found, indent=2) if as_json else "\n".join(lines(found)))


@spark_command
@click.argument("edges", nargs=-1)
@with_options(SplitOptions)
def split(edges: tuple[str, ...], options: SplitOptions, settings: Settings) -> None:
    """Divide EDGES into edges to train on and edges to evaluate with. Every node keeps one to train on."""
    settings.require_edges(edges)
    from psembed.pipeline.evaluate.split import split_edges

    split_edges(spark_for(settings.workers), edges, options, settings)


@command
@click.argument("out")
@with_options(ServeOptions)
def serve(out: str, options: ServeOptions) -> None:
    """Answer calls to the live run in OUT over HTTP, with a page to explore it."""
    for module in "fastapi", "uvicorn", "httptools":
        require_extra("serve", module, "serve", on_executors=False)
    from psembed.pipeline.serving import server

    def announce(url: str, token: str) -> None:
        click.echo(f"listening on {url}")
        if sys.stdout.isatty() and not options.token_file:  # and so in no log
            click.echo(f"explore the run at {url}/#token={quote(token)}")

    console.start_logging(timestamps=True)
    server.serve(out, options, announce, traces=click.get_current_context().obj)
