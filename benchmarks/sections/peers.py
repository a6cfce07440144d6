"""Every tool on BlogCatalog, for node2vec at p = q = 0.25."""

from benchmarks.cells import Tables, calibration, cell, ratio, seconds
from benchmarks.scoring import micro_f1, same_length
from benchmarks.suite import Figures, Results, Suite
from benchmarks.tools import TOOLS, Task, embed, make_walks, vectors_of

GRAPH, TASK = "blogcatalog", Task(p=0.25, q=0.25)
WALKS = dict.fromkeys(TOOLS, (10, 2)) | {"mllib": (2,), "grape": (40, 10, 2)}  # the slowest and fastest tools


def measure(suite: Suite) -> None:
    suite.time("walking", _walking, suite)
    for tool, counts in WALKS.items():
        for walks in suite.size(counts, [2]):
            suite.time(f"{tool}/{walks}", _scored, suite, tool, TASK._replace(walks=walks))


def _walking(suite: Suite) -> Figures:
    walks, took, _ = make_walks(suite.graph(GRAPH).by_degree(), TASK)
    return {"tokens": walks.size, "walking_seconds": round(took, 2)}


def _scored(suite: Suite, tool: str, task: Task) -> Figures:
    figures = embed(tool, suite.graph(GRAPH), task, suite.work)
    return figures | {"micro_f1": micro_f1(same_length(vectors_of(tool, suite.work)), suite.labels(GRAPH))}


def tables(results: Results) -> Tables:
    rows = [["Tool", "Walks per node", "Whole command", "Training", "Micro-F1", "GFLOP/s"]]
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
    return {"peers": rows, "walking": walking}
