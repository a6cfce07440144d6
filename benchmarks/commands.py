"""Timing whole commands, from launch to exit."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from psembed.pipeline.config import flag
from psembed.pipeline.runs import Run
from psembed.spark_jobs.storage import LocalPlace


def timed(*command: object) -> tuple[float, str]:
    began = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - began, done.stderr


def run_psembed(edges: Path, out: Path, **settings: object) -> tuple[float, dict[str, Any]]:
    """The seconds and the report of the installed `psembed run`."""
    flags = [f"{flag(name)}={value}" for name, value in settings.items()]
    seconds, _ = timed(Path(sys.prefix, "bin/psembed"), "run", edges, "--out", out, *flags)
    return seconds, json.loads((Run.published(LocalPlace(out)).folder / "report.json").read())
