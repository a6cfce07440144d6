"""Publishing with the training left out, so that its every step can be tried quickly, and in many processes."""

import os
import signal
import sys
from contextlib import nullcontext
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq

from psembed.pipeline.algorithms.registry import load_settings
from psembed.pipeline.refresh.previous_run import data_time
from psembed.pipeline.run import flow
from psembed.pipeline.run.ingest import Request
from psembed.runs import locks
from psembed.runs.manifest import FORMAT, Manifest
from psembed.runs.report import Report
from psembed.runs.storage import DiskLocation
from tests.stored_runs import MANIFEST


def publish(out, run_id, day, outcome="passed", command="refresh", meanwhile=lambda: None, **settings):
    def build(settings, request, run, previous, began, cached):
        locks.clear(run)
        for table in ("embeddings", "state"):
            (run.folder / table).make_folder()
            pq.write_table(pa.table({"id": [run.id]}), (run.folder / table / "part.parquet").path)
        meanwhile()
        rows, gates = (
            {"read": 1, "used": 1, "merged": 0, "dropped": {}},
            [{"name": "size", "outcome": outcome, "detail": "why"}],
        )
        own = {"format": FORMAT, "run_id": run.id, "command": command, "refreshes": 0, "backfill": False}
        own |= {"space": previous.manifest.space if previous else run.id, "previous": previous and previous.run.id}
        manifest = Manifest(**MANIFEST | own | data_time(settings, 1.7e9 + 86400 * day, began).as_dict())
        return Report(nodes=1, edges=1, rows=rows, stages={}, training={}, tier={}, gates=gates), manifest

    stand_ins = {"_build": build, "locate": lambda _, path: DiskLocation(path)}
    with patch.multiple(flow, **stand_ins, open_context=lambda spark, settings, terminal: nullcontext(settings)):
        flow.make_run(None, Request(command, []), out, load_settings({"run_id": run_id} | settings))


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
