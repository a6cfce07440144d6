"""Making a run: write its tables, then its report and manifest, and only then switch `LATEST`."""

import logging
import time
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from psembed.pipeline.algorithms.base import Model
from psembed.pipeline.config import Settings
from psembed.pipeline.context import Context
from psembed.pipeline.jobs import Trained
from psembed.pipeline.runs import Run, local_path, new_run_id, timestamp
from psembed.psserver.errors import require
from psembed.spark_jobs.parquet import write_parquet

log = logging.getLogger(__name__)


def publish_run(
    out: str | Path,
    settings: Settings,
    origin: dict[str, Any],
    opening: AbstractContextManager[Context],
    train: Callable[[Context, Run, Callable[[Model], None]], Trained],
) -> Run:
    """`origin` is the command and its inputs. `opening` is entered only if the run has not been published yet."""
    run, began = Run(local_path(out), settings.run_id or new_run_id()), time.time()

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
        with opening as context:
            model, report, data_time = train(context, run, write)
        manifest = {
            "psembed": version("psembed"),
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
