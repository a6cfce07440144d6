"""Time and memory on generated graphs of up to 300 million edges, with the job's own servers."""

import shutil

from benchmarks.cells import Tables, cell
from benchmarks.commands import costs_of, flags, report, stage_seconds
from benchmarks.graphs import write_power_law
from benchmarks.limits import building_seconds, rates
from benchmarks.suite import Figures, Results, Suite
from benchmarks.tools import Task, compile_kernels

# Nodes, edges and walks a node. Each has 4.8 tokens an edge.
SIZES = {"small": (300_000, 5_000_000, 1), "large": (3_000_000, 50_000_000, 1), "largest": (6_000_000, 300_000_000, 3)}
MIB = 2**20


def measure(suite: Suite) -> None:
    suite.time("rates", rates)
    for case, (nodes, edges, walks) in SIZES.items():
        suite.time(case, _run, suite, nodes // suite.size(1, 1000), edges // suite.size(1, 1000), walks)


def _run(suite: Suite, nodes: int, edges: int, walks: int) -> Figures:
    path, out = write_power_law(suite.work, nodes, edges), suite.work / "psembed"
    compile_kernels(suite.work)
    shutil.rmtree(out, ignore_errors=True)
    costs = costs_of(suite.work, "run", path, "--out", out, *flags(Task(walks).of_run()))
    told = report(out)
    shutil.rmtree(out)
    return costs | {
        "nodes": told["nodes"],
        "edges": told["edges"],
        "tokens": told["training"]["tokens"],
        "stages": stage_seconds(told),
        "bytes": {name: stage["bytes"] for name, stage in told["stages"].items()},
        "estimated_bytes": told["tier"]["estimated_bytes"],
    }


def _column(run: Figures) -> dict[str, str]:
    stages = run["stages"]
    return {
        "Nodes": cell(run["nodes"], ","),
        "Whole command": cell(run["seconds"], ",.0f", "s"),
        "The same, for each edge": cell(run["seconds"] / run["edges"] * 1e6, ".2f", "µs"),
        "Reading, building and pushing, for each edge": cell(building_seconds(run) / run["edges"] * 1e6, ".2f", "µs"),
        "Walks and training, for each token": cell(stages["train"] / run["tokens"] * 1e6, ".2f", "µs"),
        "`plan`'s estimate for the fullest server": cell(run["estimated_bytes"] / MIB, ",.0f", "MiB"),
        "That server's peak": cell(run["server_mib"], ",", "MiB"),
        "The driver's Python, peak": cell(run["driver_mib"], ",", "MiB"),
        "A task's Python, peak": cell(run["task_mib"], ",", "MiB"),
        "Local Spark's JVM, peak": cell(run["jvm_mib"], ",", "MiB"),
    }


def tables(results: Results) -> Tables:
    columns = {edges: _column(results[case]) for case, (_, edges, _) in SIZES.items() if case in results}
    rows = [[name, *(column[name] for column in columns.values())] for name in next(iter(columns.values()), {})]
    return {"scale": [["Edges", *(f"{edges // 10**6} million" for edges in columns)], *rows]}
