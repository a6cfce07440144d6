"""Running commands: timed from launch to exit, or in this process."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
from click.testing import CliRunner

from psembed.pipeline import cli
from psembed.pipeline.settings import flag
from psembed.psserver.machine import usable_cores
from psembed.spark_jobs.engine.session import start_spark

PSEMBED = Path(sys.prefix, "bin/psembed")


def timed(*command: object) -> tuple[float, str]:
    began = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - began, done.stderr


def python_of(checkout: Path | None) -> str:
    return str(checkout / ".venv/bin/python") if checkout else sys.executable


def costs_of(folder: Path, *arguments: object, checkout: Path | None = None) -> dict[str, float]:
    """A command's wall seconds, the CPU seconds of all its processes, and the highest peak memory in each role."""
    command = [python_of(checkout), "-P", "-m", "psembed", *map(str, arguments)]
    log = folder / "last.log"
    peaks = dict.fromkeys(["driver_mib", "jvm_mib", "task_mib", "server_mib"], 0)
    used = {}
    began = time.perf_counter()
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors, stdout=errors, cwd=folder) as run:
        driver = psutil.Process(run.pid)
        while run.poll() is None:
            for each in [driver, *driver.children(recursive=True)]:
                with suppress(psutil.Error, OSError):  # it is starting or ending
                    used[each.pid] = sum(each.cpu_times()[:2])
                    if role := "driver_mib" if each is driver else _role(each):
                        peaks[role] = max(peaks[role], _peak_mib(each.pid))
            with suppress(subprocess.TimeoutExpired):
                run.wait(0.5)
    if run.returncode:
        sys.exit(log.read_text())
    return {"seconds": round(time.perf_counter() - began, 1), "cpu_seconds": round(sum(used.values()))} | peaks


def _role(process: psutil.Process) -> str | None:
    roles = {
        "pyspark.worker": "task_mib",
        "psembed.psserver": "server_mib",
        "org.apache.spark.deploy.SparkSubmit": "jvm_mib",
    }
    return next((roles[word] for word in process.cmdline() if word in roles), None)


def _peak_mib(pid: int) -> int:
    """The operating system's high-water mark of resident memory. A process that has ended has none."""
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) >> 10 if found else 0


def in_process(*arguments: object) -> str:
    """Run a psembed command in this process, on one shared Spark session, and return its output."""
    start_spark(usable_cores())  # or the first command would choose the JVM's flags for its own input
    result = CliRunner().invoke(cli.main, list(map(str, arguments)), catch_exceptions=False)
    if result.exit_code:
        sys.exit(result.output)
    return result.stdout


def probe(name: str, *arguments: object, **environment: str) -> dict[str, Any]:
    """Run a module of `probes`, and return the figures that it prints."""
    command = [sys.executable, "-m", f"benchmarks.probes.{name}", *map(str, arguments)]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


def flags(settings: dict[str, object]) -> list[str]:
    return [f"{flag(name)}={value}" for name, value in settings.items()]


def published(out: Path) -> Path:
    return out / "runs" / (out / "LATEST").read_text().strip()


def report(out: Path) -> dict[str, Any]:
    return json.loads((published(out) / "report.json").read_text())


def stage_seconds(told: dict[str, Any]) -> dict[str, float]:
    return {name: stage["seconds"] for name, stage in told["stages"].items()}


def vectors(out: Path) -> pd.DataFrame:
    """The live run's vectors, indexed by id as text."""
    table = pd.read_parquet(published(out) / "embeddings")
    return pd.DataFrame(np.stack(table["vector"]), table["id"].astype(str))


def run_psembed(edges: Path, out: Path, **settings: object) -> tuple[float, dict[str, Any]]:
    """Run the installed `psembed run`, and return its wall time in seconds and its report."""
    seconds, _ = timed(PSEMBED, "run", edges, "--out", out, *flags(settings))
    return seconds, report(out)
