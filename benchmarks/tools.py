"""psembed and its peers, each as one whole command from an edge list to a file of vectors."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.commands import run_psembed, stage_seconds, timed, vectors
from benchmarks.graphs import Graph, power_law_graph
from benchmarks.standing import Walked, walk
from benchmarks.suite import CORES, CannotRunError, Figures
from psembed.spark_jobs.training.walks import Walker

TOOLS = {
    "psembed": "psembed",
    "pecanpy": "PecanPy with gensim",
    "fastnode2vec": "fastnode2vec",
    "grape": "GRAPE",
    "mllib": "Spark MLlib's Word2Vec",
}
WITHOUT_WALKS = {"spectral": "psembed, spectral", "prone": "ProNE", "cleora": "Cleora"}
REQUIREMENTS = {
    "pecanpy": ["pecanpy==2.0.9", "gensim==4.4.0", "numpy<2"],
    "fastnode2vec": ["fastnode2vec==0.0.7", "gensim==4.4.0"],
    "grape": ["ensmallen==0.8.100"],
    "prone": ["nodevectors==0.1.23"],
    "cleora": ["pycleora==3.2.1", "numpy", "scipy"],
    "py-spy": ["py-spy>=0.4"],
}


class Task(NamedTuple):
    """The hyperparameters that every tool is given."""

    walks: int = 10
    p: float = 1
    q: float = 1
    length: int = 80
    window: int = 10
    dim: int = 128
    workers: int = CORES

    def of_walks(self) -> Figures:
        """The walk settings for psembed. `repeats` keeps a graph unweighted if it lists an edge both ways."""
        walks = {"walks_per_node": self.walks, "walk_length": self.length, "p": self.p, "q": self.q}
        return walks | {"workers": self.workers, "repeats": "max"}

    def of_run(self) -> Figures:
        return self.of_walks() | {"dim": self.dim, "window": self.window}


def embed(tool: str, graph: Graph, task: Task, work: Path) -> Figures:
    about = {"nodes": len(graph.ids), "edges": len(graph.edges), "walks": task.walks}
    if tool == "psembed":
        return about | _psembed(tool, graph, task.of_run(), work)
    if tool == "defaults":
        return about | _psembed(tool, graph, {"workers": task.workers, "repeats": "max"}, work)
    if tool == "spectral":
        settings = {"algorithm": tool, "dim": task.dim, "workers": task.workers, "repeats": "max"}
        return about | _psembed(tool, graph, settings, work)
    if tool == "mllib":  # MLlib cannot make walks, so it gets psembed's, untimed
        walks = make_walks(graph, task).walks
        pq.write_table(pa.table({"walk": list(graph.ids[walks])}), work / "walks.parquet")
        return about | _peer(tool, work / "walks.parquet", task, work)
    return about | _peer(tool, graph.write(work / "edges.edg", header=False), task, work)


def vectors_of(tool: str, work: Path) -> pd.DataFrame:
    """The vectors of the tool's latest run, indexed by id."""
    if tool in ("psembed", "defaults", "spectral"):
        return vectors(work / tool)
    saved = np.load(work / f"{tool}.npz")
    return pd.DataFrame(saved["data"], index=saved["IDs"])


def make_walks(graph: Graph, task: Task) -> Walked:
    return walk(graph, Walker(task.length, task.p, task.q, 0), task.walks * len(graph.ids))


@cache
def compile_kernels(work: Path) -> None:
    """Compile psembed's kernels. numba caches them on disk, so only the first run after an install pays for this."""
    edges = power_law_graph(200, 2000).write(work / "tiny.tsv")
    shutil.rmtree(work / "tiny", ignore_errors=True)
    for settings in Task(walks=1, length=8, p=0.5, q=0.5).of_run(), {"algorithm": "spectral", "steps": 1}:
        run_psembed(edges, work / "tiny", **settings)


def _psembed(tool: str, graph: Graph, settings: Figures, work: Path) -> Figures:
    compile_kernels(work)
    shutil.rmtree(work / tool, ignore_errors=True)
    seconds, report = run_psembed(graph.write(work / "edges.tsv"), work / tool, **settings)
    train = report["stages"]["train"]
    return {
        "command_seconds": round(seconds, 2),
        "training_seconds": train["seconds"],
        "tokens": report["training"].get("tokens"),
        "bytes_by_call": train["bytes_by_call"],
        "stages": stage_seconds(report),
    }


def environment(peer: str) -> Path:
    """Each peer gets its own environment, since their numpy and numba versions clash. MLlib comes with Spark."""
    if peer not in REQUIREMENTS:
        return Path(sys.prefix)
    folder = Path(sys.prefix, "peers", peer)
    mark, wanted = folder / "installed", " ".join(REQUIREMENTS[peer])
    if not mark.exists() or mark.read_text() != wanted:
        timed(sys.executable, "-m", "venv", folder)
        timed(folder / "bin/pip", "install", *REQUIREMENTS[peer])
        mark.write_text(wanted)
    return folder


def _peer(peer: str, source: Path, task: Task, work: Path) -> Figures:
    """A script in `peers` writes `IDs` and `data` to an .npz file, and prints its own figures as JSON."""
    script, out = Path(__file__).with_name("peers") / f"run_{peer}.py", work / f"{peer}.npz"
    command = [environment(peer) / "bin/python", script, source, out, json.dumps(task._asdict())]
    out.unlink(missing_ok=True)
    began, used = time.perf_counter(), _children_seconds()
    done = subprocess.run(command, capture_output=True, text=True, cwd=work)
    if done.returncode == -signal.SIGILL:
        raise CannotRunError(f"{peer} is built with an instruction that this processor lacks")
    if done.returncode:
        sys.exit(f"{peer} ended with status {done.returncode}:\n{done.stderr}")
    times = {"command_seconds": time.perf_counter() - began}
    if peer != "mllib":  # MLlib's JVM outlives the script, so it is not counted
        times["cpu_seconds"] = _children_seconds() - used
    return {name: round(value, 2) for name, value in times.items()} | json.loads(done.stdout.splitlines()[-1])


def _children_seconds() -> float:
    return os.times().children_user + os.times().children_system
