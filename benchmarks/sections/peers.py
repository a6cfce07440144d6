"""Every tool on BlogCatalog, for node2vec at p = q = 0.25, and on a graph so small that starting Spark loses."""

import numpy as np

from benchmarks.cells import Tables, calibration, cell, ratio, seconds
from benchmarks.graphs import power_law_graph
from benchmarks.scoring import micro_f1, same_length
from benchmarks.suite import Figures, Results, Suite
from benchmarks.tools import TOOLS, Task, embed, make_walks, vectors_of

GRAPH, TASK = "blogcatalog", Task(p=0.25, q=0.25)
WALKS = dict.fromkeys(TOOLS, (10, 2)) | {"mllib": (2,), "grape": (40, 10, 2)}  # the slowest, and the fastest
SMALL, EDGES_EACH = 1000, 32  # as BlogCatalog has


def measure(suite: Suite) -> None:
    suite.time("walking", _walking, suite)
    for tool, counts in WALKS.items():
        for walks in suite.size(counts, [2]):
            suite.time(f"{tool}/{walks}", _scored, suite, tool, TASK._replace(walks=walks))
        if TASK.walks in counts:
            nodes = suite.size(SMALL, 100)
            suite.time(f"{tool}/small", embed, tool, power_law_graph(nodes, nodes * EDGES_EACH), TASK, suite.work)


def _walking(suite: Suite) -> Figures:
    walks, took, _ = make_walks(suite.graph(GRAPH).by_degree(), TASK)
    return {"tokens": walks.size, "walking_seconds": round(took, 2)}


def _scored(suite: Suite, tool: str, task: Task) -> Figures:
    figures = embed(tool, suite.graph(GRAPH), task, suite.work)
    return figures | {"micro_f1": micro_f1(same_length(vectors_of(tool, suite.work)), suite.labels(GRAPH))}


def _overtaken(theirs: list[Figures], ours: list[Figures]) -> str:
    """Where the lead changes hands, on a straight line between the two graphs."""
    sizes = [run["nodes"] for run in ours]
    lead = [peer["command_seconds"] - own["command_seconds"] for peer, own in zip(theirs, ours, strict=True)]
    if lead[0] > 0 or lead[1] <= 0:
        return f"under {sizes[0]:,} nodes" if lead[0] > 0 else f"over {sizes[1]:,} nodes"
    return f"about {np.interp(0, lead, sizes).round(-2):,.0f} nodes"


def tables(results: Results) -> Tables:
    rows = [["Tool", "Walks a node", "Whole command", "Training", "Micro-F1", "GFLOP/s"]]
    for walks in sorted({count for counts in WALKS.values() for count in counts}, reverse=True):
        for tool, name in TOOLS.items():
            if run := results.get(f"{tool}/{walks}"):
                times = seconds(run["command_seconds"]), seconds(run["training_seconds"])
                rows.append([name, str(walks), *times, cell(run["micro_f1"], ".3f"), calibration(run)])
    theirs, ours = (results.get(case, {}).get("walking_seconds") for case in ("pecanpy/10", "walking"))
    walking = [
        ["BlogCatalog", "PecanPy", "psembed", "Ratio"],
        ["Walks", *map(seconds, (theirs, ours)), ratio(theirs, ours)],
    ]
    both = {tool: [results.get(f"{tool}/{case}") for case in ("small", TASK.walks)] for tool in TOOLS}
    crossover = [["Whole command", f"{SMALL:,} nodes", "BlogCatalog", "psembed is faster from"]]
    for tool, runs in both.items():
        if all(runs) and all(both["psembed"]):
            overtaken = "" if tool == "psembed" else _overtaken(runs, both["psembed"])
            crossover.append([TOOLS[tool], *(seconds(run["command_seconds"]) for run in runs), overtaken])
    return {"peers": rows, "walking": walking, "crossover": crossover}
