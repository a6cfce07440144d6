"""Publishing with the training left out, so that its every step can be tried quickly, and in many processes."""

import os
import signal
import sys
from unittest.mock import patch

from psembed.pipeline.refresh import previous_run
from psembed.pipeline.settings.schema import Settings
from psembed.runs import publish as publishing
from psembed.runs.layout import FORMAT
from psembed.runs.storage.places import LocalPlace


def publish(out, run_id, day, outcome="passed", command="refresh", meanwhile=lambda: None, **settings):
    def make(spark, run, settings, origin, base, train, began, terminal):
        publishing.claims.clear(run)
        for table in ("embeddings", "state"):
            (run.folder / table).make_folder()
            (run.folder / table / "part.parquet").create(run.id)
        meanwhile()
        report = {"nodes": 1, "edges": 1, "gates": [{"name": "size", "outcome": outcome, "detail": "why"}]}
        return report, {
            "format": FORMAT,
            "run_id": run.id,
            **previous_run.data_time(settings, 1.7e9 + 86400 * day, began),
            "space": base.manifest["space"] if base else run.id,
            "previous": base.run.id if base else None,
            "nodes": 1,
            "dim": settings.dim,
            **origin,
            "config": settings.model_dump(mode="json"),
        }

    with patch.object(publishing, "_make", make), patch.object(publishing, "locate", lambda _, path: LocalPlace(path)):
        publishing.publish_run(None, out, Settings(run_id=run_id, **settings), {"command": command, "inputs": []}, None)


def publish_and_die(step, out, *arguments, **settings):
    """Send this process SIGKILL just before its `step`th opening, making, renaming or removing of a file."""

    def count(event, details):
        nonlocal step
        if event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir") or (event == "open" and details[2] & os.O_CREAT):
            step -= 1
            if not step:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    publish(out, *arguments, **settings)
