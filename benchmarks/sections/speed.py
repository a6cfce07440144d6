"""psembed against PecanPy with gensim, for DeepWalk on Slashdot as an undirected graph."""

from benchmarks.cells import Tables, calibration, ratio, seconds
from benchmarks.suite import Results, Suite
from benchmarks.tools import TOOLS, Task, embed

PAIR = "pecanpy", "psembed"
TIMES = {"training_seconds": "Training", "command_seconds": "Whole command"}


def measure(suite: Suite) -> None:
    for tool in PAIR:
        suite.time(tool, embed, tool, suite.graph("slashdot"), Task(), suite.work)


def tables(results: Results) -> Tables:
    if len(results) < len(PAIR):
        return {}
    theirs, ours = (results[tool] for tool in PAIR)
    rows = [["Slashdot", *(TOOLS[tool] for tool in PAIR), "Ratio"]]
    rows += [[name, seconds(theirs[k]), seconds(ours[k]), ratio(theirs[k], ours[k])] for k, name in TIMES.items()]
    rows.append(["GFLOP/s", calibration(theirs), calibration(ours), ""])
    stages = {"start and exit": ours["command_seconds"] - sum(ours["stages"].values())} | ours["stages"]
    return {"speed": rows, "stages": [["Stage", *stages], ["psembed", *map(seconds, stages.values())]]}
