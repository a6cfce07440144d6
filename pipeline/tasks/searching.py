"""The order of stages in `lookalike` and `recommend`."""

import logging
from collections.abc import Sequence
from typing import Any

from pyspark.sql import DataFrame

from psembed.pipeline.cli.printing import Destination
from psembed.pipeline.tasks.run_input import count_matches, input_settings, read_training_edges, with_node_types
from psembed.spark_jobs.search.lookalike import lookalikes
from psembed.spark_jobs.search.neighbours import Neighbours, Side, seen_pairs
from psembed.spark_jobs.sources.edges import EdgeTable
from psembed.spark_jobs.sources.id_lists import read_id_list
from psembed.spark_jobs.vectors.run_vectors import RunVectors, node_hash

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
    advice = "name the edges to leave out with --edges, --table or --sql, or pass --keep-edges"
    return read_training_edges(run, paths, input_settings(run, {"half_life": None} | given), advice)


def recommend(
    run: RunVectors, of: str | None, among: str | None, top: int, recall: float, seen: EdgeTable | None, to: Destination
) -> None:
    """Leaves out the edges in `seen`, and releases them."""
    try:
        queries = Side.of(run.present(of), run.pair[0], run.count(of))
        search = _search(run, queries, among, _pairs(run, seen) if seen else None)
        to.take(_without_null_types(run, search.top(top, recall)))
    finally:
        if seen:
            seen.release()
    if (measured := search.measured_recall) is None:
        log.info("search: exact")
    else:
        log.info("search: approximate; on a sample, it found %.1f%% of what an exact search finds", 100 * measured)


def top_k(run: RunVectors, sources: DataFrame, among: str | None, top: int, seen: DataFrame | None) -> DataFrame:
    """What `recommend` gives the `sources`, which have `id` and `type`, by exact search. `seen_pairs` makes `seen`."""
    nodes = run.table.withColumn("key", node_hash()).join(sources.select(node_hash().alias("key")), "key", "left_semi")
    search = _search(run, Side.of(nodes, run.pair[0], sources.count()), among, seen)
    return _without_null_types(run, search.top(top, recall=1))


def _search(run: RunVectors, queries: Side, among: str | None, seen: DataFrame | None) -> Neighbours:
    candidates = Side.of(run.present(among), run.pair[1], run.count(among))
    return Neighbours(queries, candidates, seen, run.dim, run.metric == "cosine")


def _without_null_types(run: RunVectors, found: DataFrame) -> DataFrame:
    return found if run.typed else found.drop("src_type", "dst_type")


def _pairs(run: RunVectors, edges: EdgeTable) -> DataFrame:
    directed = run.manifest.config.get("directed", run.directed) and not edges.symmetric
    matched = count_matches(run, edges)
    message = "leaving out the edges of %s: %s of its %s rows join two nodes of %s"
    log.info(message, edges.name, f"{matched:,}", f"{edges.rows_kept:,}", run.name)
    return seen_pairs(with_node_types(run, edges), directed)
