"""Reads edges the way that a published run read its own."""

from collections.abc import Sequence
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from psembed.errors import InputError, require
from psembed.pipeline.algorithms import ALGORITHMS
from psembed.spark_jobs.sources.edges import EdgeTable, read_edges
from psembed.spark_jobs.sources.settings import SourceSettings
from psembed.spark_jobs.training.factorisation.ratings import DEFAULT_TYPES
from psembed.spark_jobs.vectors.run_vectors import RunVectors


def input_settings(run: RunVectors, given: dict[str, Any]) -> SourceSettings:
    """The run's settings of the input, less its table or query, and overridden by those `given`."""
    stored = {name: value for name, value in run.manifest.config.items() if name in SourceSettings.model_fields}
    return SourceSettings(**stored | {"table": None, "sql": None} | given)


def read_training_edges(run: RunVectors, paths: Sequence[str], settings: SourceSettings, advice: str) -> EdgeTable:
    """The edges that `paths` or `settings` name, or else the run's own inputs. `advice` says how to name them."""
    if paths or settings.table or settings.sql:
        return read_edges(run.spark, paths, settings, ends_differ=True)  # the run has settled whether they do
    require(run.manifest.command != "train", f"{run.name} was trained on walks; {advice}")
    require(run.manifest.inputs, f"{run.name} was not made from files; {advice}")
    try:
        return read_edges(run.spark, run.manifest.inputs, settings, ends_differ=True)
    except InputError as error:
        raise InputError(f"the edges of {run.name} cannot be read again ({error}); {advice}") from None


def reads_ratings(run: RunVectors) -> bool:
    return ALGORITHMS[run.manifest.algorithm].reads_ratings


def with_node_types(run: RunVectors, edges: EdgeTable) -> DataFrame:
    """The rows with `src_type` and `dst_type` as the run has them, so null if its nodes have no types."""
    if run.typed and edges.typed:
        return edges.rows
    advice = "pass --src-type and --dst-type, or --nodes"
    require(not run.typed or reads_ratings(run), f"{run.name} has node types, and {edges.name} has none; {advice}")
    types = DEFAULT_TYPES if run.typed else dict.fromkeys(DEFAULT_TYPES)
    return edges.rows.withColumns({f"{end}_type": F.lit(kind).cast("string") for end, kind in types.items()})
