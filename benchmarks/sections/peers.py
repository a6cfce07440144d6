"""Every tool on BlogCatalog, for node2vec at p = q = 0.25, and on generated graphs either side of its size."""

import numpy as np

from benchmarks.cells import Tables, calibration, cell, ratio, seconds
from benchmarks.graphs import power_law_graph
from benchmarks.scoring import micro_f1, same_length
from benchmarks.suite import Figures, Results, Suite
from benchmarks.tools import TOOLS, Task, embed, make_walks, vectors_of

GRAPH, TASK = "blogcatalog", Task(p=0.25, q=0.25)
WALKS = dict.fromkeys(TOOLS, (10, 2)) | {"mllib": (2,), "grape": (40, 10, 2)}  # the slowest, and the fastest
GENERATED, EDGES_EACH = {"small": 1000, "large": 50_000}, 32  # as BlogCatalog has
ON_LARGE = "psembed", "fastnode2vec", "grape"  # PecanPy is behind at a fifth of that size


def measure(suite: Suite) -> None:
    suite.time("walking", _walking, suite)
    for tool, counts in WALKS.items():
        for walks in suite.size(counts, [2]):
            suite.time(f"{tool}/{walks}", _scored, suite, tool, TASK._replace(walks=walks))
        if TASK.walks in counts:
            suite.time(f"{tool}/small", _generated, suite, tool, suite.size(GENERATED["small"], 100))
    for tool in suite.size(ON_LARGE, []):
        suite.time(f"{tool}/large", _generated, suite, tool, GENERATED["large"])


def _generated(suite: Suite, tool: str, nodes: int) -> Figures:
    return embed(tool, power_law_graph(nodes, nodes * EDGES_EACH), TASK, suite.work)


def _walking(suite: Suite) -> Figures:
    walks, took, _ = make_walks(suite.graph(GRAPH).by_degree(), TASK)
    return {"tokens": walks.size, "walking_seconds": round(took, 2)}


def _scored(suite: Suite, tool: str, task: Task) -> Figures:
    figures = embed(tool, suite.graph(GRAPH), task, suite.work)
    return figures | {"micro_f1": micro_f1(same_length(vectors_of(tool, suite.work)), suite.labels(GRAPH))}


def _overtaken(theirs: list[Figures], ours: list[Figures]) -> str:
    """Where the lead first changes hands, on a straight line between the graphs on either side."""
    pairs = [(peer, own) for peer, own in zip(theirs, ours, strict=True) if peer and own]
    sizes = [own["nodes"] for _, own in pairs]
    lead = [peer["command_seconds"] - own["command_seconds"] for peer, own in pairs]
    first = next((at for at, gain in enumerate(lead) if gain > 0), None)
    if not first:
        return f"not up to {sizes[-1]:,} nodes" if first is None else f"under {sizes[0]:,} nodes"
    around = slice(first - 1, first + 1)
    return f"about {np.interp(0, lead[around], sizes[around]).round(-2):,.0f} nodes"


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
    sized = {tool: [results.get(f"{tool}/{case}", {}) for case in ("small", TASK.walks, "large")] for tool in TOOLS}
    small, large = (f"{nodes:,} nodes" for nodes in GENERATED.values())
    crossover = [["Whole command", small, "BlogCatalog", large, "psembed is faster from"]]
    for tool, runs in sized.items():
        if runs[0] and sized["psembed"][0]:
            overtaken = "" if tool == "psembed" else _overtaken(runs, sized["psembed"])
            crossover.append([TOOLS[tool], *(seconds(run.get("command_seconds")) for run in runs), overtaken])
    return {"peers": rows, "walking": walking, "crossover": crossover}
