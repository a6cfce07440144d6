"""One-byte dot products against float32, and sessions against resending the batch, on BlogCatalog."""

from statistics import mean

import numpy as np
import pandas as pd

from benchmarks.baselines import slices
from benchmarks.cells import Tables, cell, ratio
from benchmarks.scoring import micro_f1
from benchmarks.standing import SERVERS, standing_job
from benchmarks.suite import SEEDS, Figures, Results, Suite
from benchmarks.workload import Workload

GRAPH = "blogcatalog"
WAYS = {"psembed": "One byte, with sessions", "float32": "Float32", "resending": "Resending the batch"}
BASELINES = {"float32": slices.Float32, "resending": slices.Resending}


def measure(suite: Suite) -> None:
    for seed in suite.size(SEEDS, [0]):
        for way in ("psembed", "float32"):
            suite.measure(f"{way}/{seed}", _train, suite, way, seed)
    suite.measure("resending/0", _train, suite, "resending", 0)


def _train(suite: Suite, way: str, seed: int) -> Figures:
    graph = suite.graph(GRAPH).by_degree()
    workload = Workload.on(graph, seed=seed)
    if way in BASELINES:
        rows, moved = slices.train(BASELINES[way], workload, SERVERS)
    else:
        with standing_job() as job:
            own = workload.new_slices(job, SERVERS)
            moved = workload.train_slices(own, workload.schedule())
            rows, _ = own.read(np.arange(workload.nodes))
    score = micro_f1(pd.DataFrame(rows.sum(axis=1), index=graph.ids), suite.labels(GRAPH))
    return {"bytes": moved, "tokens": workload.walks.size, "micro_f1": score}


def tables(results: Results) -> Tables:
    rows, ours = [["Messages", "Bytes per token", "psembed / this", "Micro-F1", "Seeds"]], None
    for way, name in WAYS.items():
        if runs := [run for case, run in results.items() if case.startswith(f"{way}/")]:
            moved, score = mean(run["bytes"] / run["tokens"] for run in runs), mean(run["micro_f1"] for run in runs)
            ours = ours if way in BASELINES else moved
            rows.append([name, cell(moved), ratio(ours, moved, ".3f"), cell(score, ".4f"), str(len(runs))])
    return {"messages": rows}
