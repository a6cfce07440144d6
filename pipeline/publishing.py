"""Making a run: write its tables, then its report and manifest, and only then switch `LATEST`."""

import logging
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pyspark.sql import SparkSession
from rich.console import Console

from psembed.pipeline.algorithms.base import Model
from psembed.pipeline.config import Settings
from psembed.pipeline.context import Context, open_context
from psembed.pipeline.jobs import Trained
from psembed.pipeline.runs import Run, new_run_id, timestamp
from psembed.psserver.errors import require
from psembed.psserver.machine import release
from psembed.spark_jobs.executors import check_shared
from psembed.spark_jobs.parquet import write_parquet
from psembed.spark_jobs.storage import locate

log = logging.getLogger(__name__)


def publish_run(
    spark: SparkSession,
    out: str | Path,
    settings: Settings,
    origin: dict[str, Any],
    train: Callable[[Context, Run, Callable[[Model], None]], Trained],
    terminal: Console | None = None,
) -> Run:
    """`origin` is the command and its inputs."""
    run, began = Run(locate(spark, out), settings.run_id or new_run_id()), time.time()

    def write(model: Model) -> None:
        run.clear()
        write_parquet(model.embeddings, run.folder / "embeddings")
        write_parquet(model.state, run.folder / "state")

    with run.claimed():
        if earlier := run.manifest():
            asked, stored = origin | settings.of_result(), earlier | earlier["config"]
            changed = [name for name, value in asked.items() if stored.get(name, value) != value]
            require(
                not changed, f"run {run.id} is published, and differs in: {', '.join(changed)}; choose another --run-id"
            )
            run.finish_publishing()
            log.info("run %s is published already, in %s", run.id, run.folder)
            return run
        with open_context(spark, settings, terminal) as context:
            check_shared(spark, run.checkpoints)
            model, report, data_time = train(context, run, write)
        manifest = {
            "psembed": release(),
            "created": timestamp(time.time()),
            "data_time": began if data_time is None else data_time,
            "space": uuid.uuid4().hex,
            "nodes": report["nodes"],
            "dim": settings.dim,
            "typed": "type" in model.embeddings.columns,
            "metric": model.metric,
            "vectors": model.vectors,
            **origin,
            "config": settings.model_dump(mode="json"),
        }
        run.publish(report | {"seconds": round(time.time() - began, 3)}, manifest)
    log.info("published %s: %s vectors", run.folder, f"{report['nodes']:,}")
    return run
