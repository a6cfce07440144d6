"""The Python API: a DataFrame of edges in, a DataFrame of vectors out."""

import math
import tempfile
from pathlib import Path
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql.classic.dataframe import DataFrame as ClassicDataFrame

from psembed.errors import InputError, require
from psembed.pipeline.embedding.context import open_context
from psembed.pipeline.embedding.flow import make_run
from psembed.pipeline.embedding.ingest import Request, ingest
from psembed.pipeline.embedding.training import training_attempts
from psembed.pipeline.settings.algorithms import load_settings
from psembed.pipeline.settings.schema import RefreshSettings, Settings
from psembed.runs.layout import Run, new_run_id
from psembed.runs.storage.places import LocalPlace
from psembed.spark_jobs.engine.parquet import read_parquet
from psembed.spark_jobs.engine.tasks import runs_locally


def embed(edges: DataFrame, out: str | Path | None = None, **settings: Any) -> DataFrame:
    """Embed the graph in `edges` on its own Spark session, and return `id`, `vector`, and `type` if it is typed.

    `settings` are the flags of `psembed run`, with underscores. With `out`, the run is published there and the
    result reads from it. Without, the result lives in the executors' storage for as long as the session.
    """
    checked, spark, request = _check(edges, settings), edges.sparkSession, Request("run", edges)
    if unused := sorted(checked.model_fields_set & RefreshSettings.model_fields.keys()):
        raise InputError(f"{unused[0]} is a setting of psembed.refresh, and psembed.embed would ignore it")
    if out is not None:
        return read_parquet(spark, make_run(spark, request, out, checked).folder / "embeddings")
    if not runs_locally(spark):  # no folder is shared with the executors, so there are no checkpoints
        checked = checked.model_copy(update={"checkpoint_seconds": math.inf})
    with tempfile.TemporaryDirectory(prefix="psembed-") as scratch, open_context(spark, checked) as context:
        with context.stage("ingest"):
            algorithm = ingest(spark, request, checked)[0]
        with algorithm:
            for attempt in training_attempts(context, algorithm, Run(LocalPlace(Path(scratch)), new_run_id())):
                with attempt as job:
                    model = algorithm.train(job)
                    with context.stage("export"):
                        vectors = model.embeddings.localCheckpoint()
    return vectors


def refresh(edges: DataFrame, out: str | Path, **settings: Any) -> DataFrame:
    """As `psembed refresh`: follow the live run in `out`, publish there if the gates pass, and return the vectors."""
    checked, spark = _check(edges, settings, refresh=True), edges.sparkSession
    return read_parquet(spark, make_run(spark, Request("refresh", edges), out, checked).folder / "embeddings")


def _check(edges: DataFrame, settings: dict[str, Any], refresh: bool = False) -> Settings:
    kind = f"{type(edges).__module__.partition('.')[0]}.{type(edges).__name__}"
    require(isinstance(edges, DataFrame), f"`edges` should be a Spark DataFrame, and is a {kind}; see createDataFrame")
    require(
        isinstance(edges, ClassicDataFrame), "`edges` belongs to a Spark Connect session; psembed needs a classic one"
    )
    return load_settings(settings, refresh=refresh)
