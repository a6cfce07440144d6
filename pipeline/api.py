"""The Python API: a DataFrame of edges in, a DataFrame of vectors out."""

import math
import tempfile
from pathlib import Path
from typing import Any

from pyspark.sql import DataFrame

from psembed.errors import InputError, require
from psembed.pipeline.embedding import flow
from psembed.pipeline.embedding.context import open_context
from psembed.pipeline.settings.schema import RefreshSettings, Settings, load_settings
from psembed.runs.layout import Run, new_run_id
from psembed.runs.publish import publish_run
from psembed.runs.storage.places import LocalPlace
from psembed.spark_jobs.engine.parquet import read_parquet
from psembed.spark_jobs.engine.tasks import runs_locally


def embed(edges: DataFrame, out: str | Path | None = None, **settings: Any) -> DataFrame:
    """Embed the graph in `edges` on its own Spark session, and return `id`, `vector`, and `type` if it is typed.

    `settings` are the flags of `psembed run`, with underscores. With `out`, the run is published there and the
    result reads from it. Without, the result lives in the executors' storage for as long as the session.
    """
    checked = _check(edges, settings)
    if unused := sorted(checked.model_fields_set & RefreshSettings.model_fields.keys()):
        raise InputError(f"{unused[0]} is a setting of psembed.refresh, and psembed.embed would ignore it")
    if out is not None:
        return _publish("run", edges, out, checked)
    spark = edges.sparkSession
    if not runs_locally(spark):  # no folder is shared with the executors, so there are no checkpoints
        checked = checked.model_copy(update={"checkpoint_seconds": math.inf})
    kept: list[DataFrame] = []
    with tempfile.TemporaryDirectory(prefix="psembed-") as scratch, open_context(spark, checked) as context:
        run = Run(LocalPlace(Path(scratch)), new_run_id())
        flow.embed_edges(context, edges, run, lambda model, _: kept.append(model.embeddings.localCheckpoint()))
    return kept[-1]


def refresh(edges: DataFrame, out: str | Path, **settings: Any) -> DataFrame:
    """As `psembed refresh`: follow the live run in `out`, publish there if the gates pass, and return the vectors."""
    return _publish("refresh", edges, out, _check(edges, settings, refresh=True))


def _check(edges: DataFrame, settings: dict[str, Any], refresh: bool = False) -> Settings:
    require(isinstance(edges, DataFrame), "`edges` should be a Spark DataFrame of a classic session, not Spark Connect")
    return load_settings(settings, refresh=refresh)


def _publish(command: str, edges: DataFrame, out: str | Path, settings: Settings) -> DataFrame:
    spark, origin = (
        edges.sparkSession,
        {"command": command, "inputs": [f"DataFrame {edges.semanticHash() & 0xFFFFFFFF:08x}"]},
    )
    run = publish_run(spark, out, settings, origin, lambda context, *rest: flow.embed_edges(context, edges, *rest))
    return read_parquet(spark, run.folder / "embeddings")
