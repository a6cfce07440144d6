"""The order of stages in `lookalike` and `recommend`."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from psembed.errors import InputError, require
from psembed.pipeline.cli.printing import Destination
from psembed.spark_jobs.search.lookalike import lookalikes
from psembed.spark_jobs.search.neighbours import Neighbours, seen_pairs
from psembed.spark_jobs.sources.edges import EdgeTable, read_edges
from psembed.spark_jobs.sources.id_lists import read_id_list
from psembed.spark_jobs.sources.settings import SourceSettings
from psembed.spark_jobs.vectors.run_vectors import RunVectors

log = logging.getLogger(__name__)

_NAME_THE_EDGES = "name the edges to leave out with --edges, --table or --sql, or pass --keep-edges"


class KnownEdges(NamedTuple):
    inputs: Sequence[str]
    settings: SourceSettings
    of_run: bool  # whether the manifest named them, and not the user


def lookalike(
    vectors: RunVectors, path: str, encoding: str, of: str | None, among: str | None, top: int, to: Destination
) -> None:
    top = min(top, vectors.count(among or of))
    to.expect(top)
    seeds = read_id_list(vectors.spark, path, encoding, "seed")
    try:
        to.take(lookalikes(vectors, seeds, of, among, top))
    finally:
        seeds.unpersist()


def known_edges(vectors: RunVectors, paths: Sequence[str], given: dict[str, Any], keep: bool) -> KnownEdges | None:
    """Where the edges are and how they are read: as the run had it, but for what is `given`."""
    if keep:
        require(not (paths or given), "--keep-edges reads no edges, so it goes with no --edges and no input flag")
        return None
    config = vectors.manifest.get("config", {})
    stored = {name: config[name] for name in SourceSettings.model_fields if name in config} | {"half_life": None}
    if paths or given.get("table") or given.get("sql"):
        return KnownEdges(paths, SourceSettings(**stored | {"table": None, "sql": None} | given), of_run=False)
    require(vectors.manifest.get("command") != "train", f"{vectors.name} was trained on walks; {_NAME_THE_EDGES}")
    return KnownEdges(vectors.manifest.get("inputs", []), SourceSettings(**stored | given), of_run=True)


def recommend(
    vectors: RunVectors,
    of: str | None,
    among: str | None,
    top: int,
    recall: float,
    known: KnownEdges | None,
    to: Destination,
) -> None:
    top = min(top, vectors.count(among))
    to.expect(vectors.count(of) * top)
    edges = _read(vectors, known) if known else None
    try:
        search = Neighbours(vectors, of, among, _seen(vectors, edges) if edges else None)
        to.take(search.top(top, recall))
    finally:
        if edges:
            edges.release()
    measured = search.measured_recall
    log.info("search: %s", "exact" if measured is None else f"approximate, with recall {measured:.3f} on a sample")


def _read(vectors: RunVectors, known: KnownEdges) -> EdgeTable:
    try:
        return read_edges(vectors.spark, known.inputs, known.settings, ends_differ=True)  # the run has settled that
    except InputError as error:
        if not known.of_run:
            raise
        raise InputError(f"the edges of {vectors.name} cannot be read again ({error}); {_NAME_THE_EDGES}") from None


def _seen(vectors: RunVectors, edges: EdgeTable) -> DataFrame:
    config, rows = vectors.manifest.get("config", {}), edges.rows
    if not vectors.typed:
        rows = rows.withColumns(dict.fromkeys(("src_type", "dst_type"), F.lit(None).cast("string")))
    elif not edges.typed:
        advice = "pass --src-type and --dst-type, or --nodes"
        require(
            config.get("algorithm") == "mf", f"the nodes of {vectors.name} have types, and the edges none; {advice}"
        )
        rows = rows.withColumns({"src_type": F.lit("user"), "dst_type": F.lit("item")})
    seen = seen_pairs(rows, directed=config.get("directed", vectors.directed) and not edges.symmetric)
    require(vectors.knows_any(seen), f"{edges.name} names no node of {vectors.name}; check its columns and types")
    log.info("leaving out the %s edges of %s", f"{edges.rows_kept:,}", edges.name)
    return seen
