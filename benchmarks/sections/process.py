"""What one process of a slice can move, and a slice of two processes."""

import re
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import mean

import psutil

from benchmarks.cells import Tables, cell
from benchmarks.commands import run_psembed, vectors
from benchmarks.scoring import micro_f1
from benchmarks.suite import Figures, Results, Suite
from benchmarks.tools import environment
from benchmarks.workload import LARGE, Workload, save_large
from psembed.psserver.client import Job, Tier
from psembed.psserver.launcher import LocalTier

COLUMNS = 16, 64  # of one slice among 8, and among 2
TURNS, SAMPLES_A_SECOND = 3, 200
GRAPH, SEEDS = "blogcatalog", range(3)
MB = 1e6


def measure(suite: Suite) -> None:
    for columns in suite.size(COLUMNS, COLUMNS[:1]):
        suite.time(f"one/{columns}", _one, suite, columns)
    for seed in suite.size(SEEDS, SEEDS[:1]):
        suite.measure(f"two/{seed}", _two, suite, seed, seed == SEEDS[-1])


def _one(suite: Suite, columns: int) -> Figures:
    """py-spy samples whether any thread of the server holds the interpreter's lock."""
    walks = Workload.load(save_large(suite.work, suite.size(LARGE, 2000)))
    workload, spy = Workload(walks.nodes, walks.walks, dim=columns, lanes=4), environment("py-spy") / "bin/py-spy"
    with LocalTier(1, processes=1) as local, Tier(local.address) as tier, Job(tier) as job:
        local.wait_until_ready()
        slices, schedule, server = (
            workload.new_slices(job, 1),
            workload.schedule(),
            psutil.Process(local.servers[0].pid),
        )
        workload.train_slices(slices, schedule, 0, TURNS + 1)
        options = ["--gil", "--nonblocking", "--format=raw", f"--rate={SAMPLES_A_SECOND}", f"--pid={server.pid}"]
        with subprocess.Popen([spy, "record", *options, "-o", suite.work / "gil"], stdout=subprocess.PIPE) as sampler:
            sampler.stdout.readline()
            began, used = time.perf_counter(), sum(server.cpu_times()[:2])
            moved = sum(workload.train_slices(slices, schedule, turn + 1, TURNS + 1) for turn in range(TURNS))
            seconds, used = time.perf_counter() - began, sum(server.cpu_times()[:2]) - used
            sampler.send_signal(signal.SIGINT)
            counts = re.search(rb"Samples: (\d+) Errors: (\d+)", sampler.communicate()[0])
    locked = sum(map(int, counts.groups())) / SAMPLES_A_SECOND  # a failed sample may have been one with the lock
    return {"bytes": moved, "seconds": round(seconds, 2), "cpu_seconds": round(used, 2), "locked_seconds": locked}


def _two(suite: Suite, seed: int, kill: bool) -> Figures:
    shutil.rmtree(out := suite.work / "psembed", ignore_errors=True)
    with LocalTier(2, processes=2) as local, ThreadPoolExecutor(1) as pool:
        local.wait_until_ready()
        (trainer,) = psutil.Process(local.servers[0].pid).children()
        idle = sum(trainer.cpu_times()[:2])
        running = pool.submit(run_psembed, suite.edges(GRAPH), out, ps=local.address, seed=seed, workers=2, slices=2)
        while not running.done() and sum(trainer.cpu_times()[:2]) < idle + 1:
            time.sleep(0.1)
        if kill := kill and not running.done():
            trainer.kill()
        running.result()
    return {"killed": kill, "micro_f1": micro_f1(vectors(out), suite.labels(GRAPH))}


def tables(results: Results) -> Tables:
    rows = [["Columns", "Measured", "For each core's second", "Share of its time under the lock", "Bound of the lock"]]
    for columns in COLUMNS:
        if run := results.get(f"one/{columns}"):
            rates = [cell(run["bytes"] / run[name] / MB, ",.0f", "MB/s") for name in ("seconds", "cpu_seconds")]
            bound = cell(run["bytes"] / max(run["locked_seconds"], 1 / SAMPLES_A_SECOND) / MB, ",.0f", "MB/s")
            rows.append([str(columns), *rates, cell(run["locked_seconds"] / run["cpu_seconds"], ".0%"), bound])
    runs = [run for case, run in results.items() if case.startswith("two/")]
    each = ", ".join(f"{run['micro_f1']:.4f}{' (one process killed)' * run['killed']}" for run in runs)
    both = [
        ["Graph", "Micro-F1", "Each seed"],
        ["BlogCatalog", cell(mean(r["micro_f1"] for r in runs) if runs else None, ".4f"), each],
    ]
    return {"process": rows, "processes": both}
