"""The order of stages in `lookalike` and `recommend`."""

import logging
from collections.abc import Sequence
from typing import Any

from pyspark.sql import DataFrame

from psembed.errors import require
from psembed.pipeline.cli.printing import Destination
from psembed.pipeline.tasks.run_input import input_settings, read_training_edges, with_node_types
from psembed.spark_jobs.search.lookalike import lookalikes
from psembed.spark_jobs.search.neighbours import Neighbours, seen_pairs
from psembed.spark_jobs.sources.edges import EdgeTable
from psembed.spark_jobs.sources.id_lists import read_id_list
from psembed.spark_jobs.vectors.run_vectors import RunVectors

log = logging.getLogger(__name__)


def lookalike(
    run: RunVectors, path: str, encoding: str, of: str | None, among: str | None, top: int, to: Destination
) -> None:
    top = min(top, run.count(among or of))
    to.expect(top)
    seeds = read_id_list(run.spark, path, encoding, known=run.table)
    try:
        to.take(lookalikes(run, seeds, of, among, top))
    finally:
        seeds.unpersist()


def known_edges(run: RunVectors, paths: Sequence[str], given: dict[str, Any]) -> EdgeTable:
    """The edges to leave out, read as the run read its own, except for the settings `given`."""
    if not (paths or given.get("table") or given.get("sql")):
        given = {name: run.manifest.config.get(name) for name in ("table", "sql")} | given
    advice = "name the edges to leave out with --edges, --table or --sql, or pass --keep-edges"
    return read_training_edges(run, paths, input_settings(run, {"half_life": None} | given), advice)


def recommend(
    run: RunVectors, of: str | None, among: str | None, top: int, recall: float, seen: EdgeTable | None, to: Destination
) -> None:
    """Leaves out the edges in `seen`, and releases them."""
    try:
        search = Neighbours(run, of, among, _pairs(run, seen) if seen else None)
        to.take(search.top(top, recall))
    finally:
        if seen:
            seen.release()
    measured = search.measured_recall
    log.info("search: %s", "exact" if measured is None else f"approximate, with recall {measured:.3f} on a sample")


def _pairs(run: RunVectors, edges: EdgeTable) -> DataFrame:
    directed = run.manifest.config.get("directed", run.directed) and not edges.symmetric
    seen = seen_pairs(with_node_types(run, edges), directed)
    require(run.knows_any(seen), f"{edges.name} names no node of {run.name}; check its columns and types")
    log.info("leaving out the %s edges of %s", f"{edges.rows_kept:,}", edges.name)
    return seen
