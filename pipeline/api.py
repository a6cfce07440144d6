"""The Python API: a DataFrame of edges in, a DataFrame of vectors out."""

import tempfile
from pathlib import Path
from typing import Any

from pyspark.sql import DataFrame

from psembed.pipeline import jobs
from psembed.pipeline.config import load_settings
from psembed.pipeline.context import open_context
from psembed.pipeline.publishing import publish_run
from psembed.pipeline.runs import Run, new_run_id
from psembed.psserver.errors import require
from psembed.spark_jobs.parquet import read_parquet


def embed(edges: DataFrame, out: str | Path | None = None, **settings: Any) -> DataFrame:
    """Embed the graph in `edges` on its own Spark session, and return `id`, `vector`, and `type` if it is typed.

    `settings` are the flags of `psembed run`, with underscores. With `out`, the run is published there and the
    result reads from it. Without, the result lives in the executors' storage for as long as the session.
    """
    require(isinstance(edges, DataFrame), "`edges` should be a Spark DataFrame of a classic session, not Spark Connect")
    checked, spark = load_settings(settings), edges.sparkSession
    opening = open_context(checked, lambda: spark)
    if out is not None:
        origin = {"command": "run", "inputs": []}
        run = publish_run(out, checked, origin, opening, lambda context, *rest: jobs.embed_edges(context, edges, *rest))
        return read_parquet(spark, run.folder / "embeddings")
    kept: list[DataFrame] = []
    with tempfile.TemporaryDirectory(prefix="psembed-") as scratch, opening as context:
        run = Run(Path(scratch), new_run_id())
        jobs.embed_edges(context, edges, run, lambda model: kept.append(model.embeddings.localCheckpoint()))
    return kept[-1]
