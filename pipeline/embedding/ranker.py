"""A run's ranker: the edges held out for it, and the stage that fits it, stores it, and gates on its recall."""

import logging
from contextlib import ExitStack

from pyspark.sql import functions as F

from psembed.learning.ranker.ordering import fixed_order
from psembed.pipeline.algorithms.base import Model
from psembed.pipeline.embedding.context import Context
from psembed.pipeline.refresh import gates
from psembed.pipeline.refresh.previous_run import PreviousRun
from psembed.pipeline.settings.schema import Settings
from psembed.runs.layout import CODES, Run
from psembed.runs.ranker import EDGES, RANKER, Shape
from psembed.runs.report import MethodScores, RankerFigures, Report
from psembed.spark_jobs.engine.parquet import read_parquet, write_parquet
from psembed.spark_jobs.features.codes import NodeFeatures
from psembed.spark_jobs.features.placing import stored_codes
from psembed.spark_jobs.ranker.fitting import TOP, Fitted, fit_ranker
from psembed.spark_jobs.ranker.holdout import Split, hold_out
from psembed.spark_jobs.ranker.stored import read_edges, save_ranker, with_content, write_edges
from psembed.spark_jobs.search.neighbours import Side
from psembed.spark_jobs.sources.edges import EdgeTable

log = logging.getLogger(__name__)


def hold_out_for_ranker(
    table: EdgeTable, settings: Settings, warm: PreviousRun | None, cached: ExitStack
) -> tuple[EdgeTable, Split]:
    """`warm` is the run whose vectors this one starts from."""
    trained = read_edges(table.rows.sparkSession, warm.run.folder / EDGES).where("not held_out") if warm else None
    return hold_out(table, settings.directed and not table.symmetric, settings.repeats, trained, cached)


def add_ranker(
    context: Context,
    run: Run,
    split: Split,
    features: NodeFeatures | None,
    model: Model,
    report: Report,
    previous: PreviousRun | None,
) -> None:
    """The run's vectors are written, and are finite."""
    settings, nodes = context.settings, read_parquet(context.spark, run.folder / "embeddings")
    typed, columns = "type" in nodes.columns, {role: name for name, role in model.vectors.items()}
    named = nodes if typed else nodes.withColumn("type", F.lit(None).cast("string"))
    sources, targets = (Side.of(named, columns.get(role, "vector"), report.nodes).rows for role in ("source", "target"))
    shape: Shape = "two-sided" if report.training.two_sided else "directed" if report.directed else "undirected"
    with context.stage("ranker"):
        write_edges(split.edges, run.folder / EDGES, typed)
        if features:  # with those of the nodes that have no edge, which get their vectors later
            write_parquet(stored_codes(features.codes, nodes), run.folder / CODES)
            codes = read_parquet(context.spark, run.folder / CODES)
            sources, targets = with_content(sources, codes), with_content(targets, codes)
        edges, fitted = read_edges(context.spark, run.folder / EDGES), Fitted(fixed_order(bool(features)), 0, None)
        if split.held:
            fitted = fit_ranker(edges, split.cut, shape, sources, targets, settings.dim, settings.seed)
        network, count, tested = fitted
        save_ranker(run.folder / RANKER, network, shape, bool(features))
    figures = report.ranker = RankerFigures(held_out=split.held, fitted_sources=count, top=TOP)
    if not count:
        log.warning("too few edges can be held out to fit a ranker, so `recommend` will use a fixed order")
    if tested:
        figures.tested_sources = tested.sampled
        figures.scores = {method: MethodScores(**scores.model_dump()) for method, scores in tested.scores.items()}
        report.nights[-1].recall = figures.scores["ranker"].recall
        listed = (f"{method.replace('_', ' ')} {scores.recall:.3f}" for method, scores in figures.scores.items())
        log.info("recall@%d on the held-out edges of %s sources: %s", TOP, f"{tested.sampled:,}", ", ".join(listed))
    if previous and not previous.later:
        report.gates.append(gates.recall(figures, previous.run.report().ranker))
