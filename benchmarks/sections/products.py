"""The methods that make no walks, each with its defaults."""

from benchmarks.cells import Tables, calibration, cell, seconds
from benchmarks.scoring import SPLITS, micro_f1, same_length
from benchmarks.suite import Figures, Results, Suite
from benchmarks.tools import WITHOUT_WALKS, Task, embed, vectors_of

GRAPHS = {"cora": "Cora", "ppi": "PPI", "blogcatalog": "BlogCatalog", "com_dblp": "DBLP"}
LARGEST = "com_dblp"


def measure(suite: Suite) -> None:
    for name in suite.size(GRAPHS, [LARGEST]):
        for tool in WITHOUT_WALKS:
            (suite.time if name == LARGEST else suite.measure)(f"{name}/{tool}", _scored, suite, name, tool)


def _scored(suite: Suite, name: str, tool: str) -> Figures:
    figures, splits = embed(tool, suite.graph(name), Task(), suite.work), 1 if name == LARGEST else SPLITS
    vectors = same_length(vectors_of(tool, suite.work))
    return figures | {"micro_f1": micro_f1(vectors, suite.labels(name), splits=splits)}


def tables(results: Results) -> Tables:
    titles = (f"Micro-F1: {title}" for title in GRAPHS.values())
    rows = [["Tool", *titles, "DBLP: whole command", "Training", "GFLOP/s"]]
    for tool, title in WITHOUT_WALKS.items():
        if timed := results.get(f"{LARGEST}/{tool}"):
            scores = (cell(results.get(f"{name}/{tool}", {}).get("micro_f1"), ".3f") for name in GRAPHS)
            times = seconds(timed["command_seconds"]), seconds(timed["training_seconds"])
            rows.append([title, *scores, *times, calibration(timed)])
    return {"products": rows}
