"""Time and memory on a generated graph, and on one ten times its size."""

import re
import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.cells import Tables, cell, ratio
from benchmarks.commands import PSEMBED, run_psembed
from benchmarks.graphs import write_power_law
from benchmarks.suite import Figures, Results, Suite
from benchmarks.tools import Task, compile_kernels
from psembed.psserver.client import Tier
from psembed.psserver.launcher import LocalTier

SIZES = {"small": (300_000, 5_000_000), "large": (3_000_000, 50_000_000)}
MIB = 2**20


def measure(suite: Suite) -> None:
    for case, size in SIZES.items():
        suite.time(case, _run, suite, *(count // suite.size(1, 1000) for count in size))


def _run(suite: Suite, nodes: int, edges: int) -> Figures:
    """Run on a standing tier, so that the servers can be asked for their arrays' size during the run."""
    path, out, peaks = write_power_law(suite.work, nodes, edges), suite.work / "psembed", Counter[str]()
    compile_kernels(suite.work)
    shutil.rmtree(out, ignore_errors=True)
    with LocalTier(2) as local, Tier(local.address) as tier, ThreadPoolExecutor(1) as pool:
        local.wait_until_ready()
        idle = sum(usage.resident_bytes for usage in tier.status().usage.values())
        running = pool.submit(run_psembed, path, out, ps=local.address, slices=2, **Task(walks=1).of_run())
        while not running.done():
            peaks |= _of_servers(tier) + _of_driver()
            time.sleep(0.5)
    seconds, report = running.result()
    shutil.rmtree(out)
    return {
        "nodes": report["nodes"],
        "edges": report["edges"],
        "tokens": report["training"]["tokens"],
        "command_seconds": round(seconds, 2),
        "stages": {name: stage["seconds"] for name, stage in report["stages"].items()},
        "idle_server_bytes": idle,
        **peaks,
    }


def _of_servers(tier: Tier) -> Counter[str]:
    usages = tier.status().usage.values()
    return Counter(array_bytes=sum(u.array_bytes for u in usages), server_bytes=sum(u.peak_bytes for u in usages))


def _of_driver() -> Counter[str]:
    """The peak resident memory of the command's own process, and of the JVM that it started."""
    with suppress(psutil.Error, OSError, TypeError):  # a process is starting or ending
        for child in psutil.Process().children():
            if str(PSEMBED) in child.cmdline():
                jvm = sum(_peak(process.pid) for process in child.children() if process.name() == "java")
                return Counter(driver_bytes=_peak(child.pid), jvm_bytes=jvm)
    return Counter()


def _peak(pid: int) -> int:
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


def _column(run: Figures) -> dict[str, tuple[float, str, str]]:
    arrays, servers = run["array_bytes"], run["server_bytes"]
    return {
        "Nodes": (run["nodes"], ",", ""),
        "Distinct edges": (run["edges"], ",", ""),
        "Whole command": (run["command_seconds"], ",.0f", "s"),
        "Training": (run["stages"]["train"], ",.0f", "s"),
        "Both servers' arrays": (arrays / MIB, ",.0f", "MiB"),
        "Both servers' peak": (servers / MIB, ",.0f", "MiB"),
        "Peak / arrays": (servers / arrays, ".2f", ""),
        "(Peak - idle memory) / arrays": ((servers - run["idle_server_bytes"]) / arrays, ".2f", ""),
        "The driver's Python, peak": (run["driver_bytes"] / MIB, ",.0f", "MiB"),
        "Local Spark's JVM, peak": (run["jvm_bytes"] / MIB, ",.0f", "MiB"),
    }


def tables(results: Results) -> Tables:
    small, large = (_column(results[case]) if case in results else {} for case in SIZES)
    rows = []
    for name in small | large:
        first, second = small.get(name, [None]), large.get(name, [None])
        rows.append([name, cell(*first), cell(*second), ratio(second[0], first[0])])
    return {"scale": [["", "Small", "Large", "Ratio"], *rows]}
