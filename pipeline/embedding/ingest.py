"""The first stage of a run: read the input, hold out the gates' edges, and let the algorithm prepare the rest."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Literal, NamedTuple

from pyspark.sql import DataFrame, SparkSession

from psembed.pipeline.algorithms import ALGORITHMS
from psembed.pipeline.algorithms.base import Algorithm
from psembed.pipeline.algorithms.sequences import OwnSequences
from psembed.pipeline.embedding.ranker import hold_out_for_ranker
from psembed.pipeline.refresh.previous_run import PreviousRun, holdout_history, require_same_typing
from psembed.pipeline.settings.schema import Settings
from psembed.runs.report import InputSummary
from psembed.spark_jobs.ranker.holdout import Split
from psembed.spark_jobs.refresh.holdout import HeldOut, hold_out
from psembed.spark_jobs.sources.edges import read_edges
from psembed.spark_jobs.sources.walks import read_walks

log = logging.getLogger(__name__)


class Request(NamedTuple):
    """What the user asked for. Paths are empty where the settings name a table or a query."""

    command: Literal["run", "refresh", "train"]
    source: Sequence[str] | DataFrame

    @property
    def refresh(self) -> bool:
        return self.command == "refresh"

    @property
    def inputs(self) -> list[str]:
        """As the manifest names them."""
        source = self.source
        return (
            [f"DataFrame {source.semanticHash() & 0xFFFFFFFF:08x}"] if isinstance(source, DataFrame) else list(source)
        )


class Ingested(NamedTuple):
    algorithm: Algorithm  # with its input prepared
    held: HeldOut | None  # for a refresh's gates
    newest_edge: float | None
    split: Split | None  # for the ranker, if the algorithm fits one


def ingest(
    spark: SparkSession,
    request: Request,
    settings: Settings,
    previous: PreviousRun | None = None,
    say: Callable[[str], None] = log.info,
    until: ExitStack | None = None,
) -> Ingested:
    """The ranker's edges stay cached `until` that stack closes."""
    algorithm: Algorithm
    split = None
    if request.command == "train":
        algorithm = OwnSequences(read_walks(spark, request.inputs), ", ".join(request.inputs), settings)
        held = newest_edge = None
    else:
        warm = previous if previous and previous.lends_state(settings) else None
        kind, held = ALGORITHMS[settings.algorithm], None
        with ExitStack() as cached:
            table = read_edges(spark, request.source, settings, ends_differ=kind.reads_ratings)
            cached.callback(table.release)
            for line in table.understood:
                say(line)
            if previous:
                require_same_typing(table, table.typed or kind.reads_ratings, previous)
            table = kind.select_edges(table, settings)  # first, so that holding out leaves each node a usable edge
            if kind.fits_ranker:
                table, split = hold_out_for_ranker(table, settings, warm, until or cached)
            if request.refresh and settings.gate_holdout and kind.predicts_edges:
                table, held = hold_out(table, settings.gate_holdout, holdout_history(warm))
            algorithm, newest_edge = kind(table, settings), table.latest_time
    for line in _describe(algorithm.summary):
        say(line)
    return Ingested(algorithm, held, newest_edge, split)


def _describe(summary: InputSummary) -> list[str]:
    rows = summary.rows
    parts = [f"{rows.used:,} used", *([f"{rows.merged:,} merged"] if rows.merged else [])]
    parts += [f"{count:,} dropped ({reason.replace('_', ' ')})" for reason, count in rows.dropped.items()]
    kinds = ", ".join(f"{count:,} {name}" for name, count in summary.node_types.items())
    nodes = f"nodes: {summary.nodes:,}" + (f" ({kinds})" if kinds else "")
    if summary.nodes_left_out:
        nodes += f"; {summary.nodes_left_out:,} more have no edge left and get no vector"
    lines = [f"rows: {rows.read:,} read: {', '.join(parts)}", nodes]
    if summary.directed is not None:
        manner = f"{'' if summary.directed else 'un'}directed, {'' if summary.weighted else 'un'}weighted"
        lines.append(f"edges: {summary.edges:,}, {manner}")
    if summary.hubs:
        names = (f"{hub.type or ''} {hub.id!r} ({hub.neighbours:,})".lstrip() for hub in summary.hubs)
        lines += [f"hubs (neighbours): {', '.join(names)}", f"sinks: {summary.sinks:,}"]
    return lines
