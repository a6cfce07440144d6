"""Running a section's cases, and saving their results in the section's file."""

import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
from threadpoolctl import threadpool_limits

from benchmarks.graphs import Graph
from tests.graphs import communities

ROOT = Path(__file__).resolve().parents[1]
FORMAT = 1
SEEDS = range(3)
CORES = len(os.sched_getaffinity(0))

Figures = dict[str, Any]
Results = dict[str, Figures]  # by case, such as "slashdot/pecanpy"


class CannotRunError(Exception):
    """This machine cannot run a case. Its saved result stays, and the benchmark continues."""


def load_results(path: Path) -> Results:
    if not path.exists():
        return {}
    saved = json.loads(path.read_text())
    if saved["format"] != FORMAT:
        sys.exit(f"{path} has format {saved['format']}, not {FORMAT}; delete it and measure again")
    return saved["cases"]


@threadpool_limits.wrap(limits=1)
def calibration() -> float:
    """The GFLOP/s of one core on a fixed matrix product, so that a change in the machine's speed shows."""
    matrix, repeats, began = np.ones((512, 512), np.float32), 50, time.perf_counter()
    for _ in range(repeats):
        matrix @ matrix
    return round(repeats * 2 * 512**3 / (time.perf_counter() - began) / 1e9, 1)


def _origin() -> Figures:
    commit = subprocess.run(["git", "-C", ROOT, "rev-parse", "--short", "HEAD"], capture_output=True, text=True)
    processor = Path("/proc/cpuinfo").read_text()
    model = re.search(r"model name\s*: (.*)", processor)
    memory = psutil.virtual_memory().total / 2**30
    machine = f"{CORES} cores of {model[1] if model else platform.machine()}, {memory:.0f} GiB"
    machine += ", AVX-512" * ("avx512f" in processor)
    return {"commit": commit.stdout.strip(), "machine": machine}


@dataclass(frozen=True)
class Suite:
    data: Path
    work: Path
    results: Path  # the section's file
    quick: bool
    only: str
    missing: bool

    def wanted(self, *cases: str) -> bool:
        """Whether any of these cases is to be measured."""
        kept = load_results(self.results) if self.missing else {}
        return any(re.search(self.only, case) and case not in kept for case in cases)

    def time(self, case: str, run: Callable[..., Figures], *arguments: Any, **keywords: Any) -> None:
        """Measure a timed case, and record the machine's speed before and after it."""

        def calibrated() -> Figures:
            before = calibration()
            return run(*arguments, **keywords) | {"calibration": [before, calibration()]}

        self.measure(case, calibrated)

    def measure(self, case: str, run: Callable[..., Figures], *arguments: Any, **keywords: Any) -> None:
        """Measure a case and save it at once, so that an interrupted benchmark loses only the current case."""
        if not self.wanted(case):
            return
        try:
            figures = run(*arguments, **keywords)
        except CannotRunError as cause:
            print(f"{self.results.stem} {case}: skipped, as {cause}", file=sys.stderr, flush=True)
            return
        print(f"{self.results.stem} {case}: {json.dumps(figures)}", file=sys.stderr, flush=True)
        cases = load_results(self.results) | {case: figures | _origin()}
        lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(cases[name])}" for name in sorted(cases))
        self.results.parent.mkdir(parents=True, exist_ok=True)
        self.results.write_text(f'{{"format": {FORMAT}, "cases": {{\n{lines}\n}}}}\n')

    def size(self, full: Any, quick: Any) -> Any:
        return quick if self.quick else full

    def edges(self, name: str) -> Path:
        return self._folder(name) / "edges.tsv.gz"

    def labels(self, name: str) -> Path:
        return self._folder(name) / "labels.tsv.gz"

    def graph(self, name: str) -> Graph:
        return Graph.read(self.edges(name))

    def _folder(self, name: str) -> Path:
        if self.quick:
            return _stand_in(self.work / "stand-in")
        if not (self.data / name / "edges.tsv.gz").exists():
            sys.exit(f"{self.data / name} has no edges.tsv.gz; name the folder of the public graphs with --data")
        return self.data / name


def _stand_in(folder: Path, nodes: int = 160) -> Path:
    """A tiny labelled graph, which replaces every public graph under --quick."""
    folder.mkdir(exist_ok=True)
    labels = pd.DataFrame({"node": range(nodes), "label": [node % 8 for node in range(nodes)]})
    for name, table in (("edges", pd.DataFrame(communities(nodes), columns=["src", "dst"])), ("labels", labels)):
        table.to_csv(folder / f"{name}.tsv.gz", sep="\t", index=False)
    return folder
