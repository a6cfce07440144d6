"""Ranges of shared negatives against scattered ones, and against word2vec's five for each pair."""

from benchmarks.baselines.word2vec import DRAWS
from benchmarks.cells import Tables, cell, ratio
from benchmarks.commands import probe
from benchmarks.suite import Figures, Results, Suite
from benchmarks.workload import LARGE, save_large
from psembed.psserver.specs import NEGATIVES

COUNTS = NEGATIVES, 2 * NEGATIVES
WAYS = {"scattered": "Shared, scattered", "ranges": "Shared, in ranges"}


def measure(suite: Suite) -> None:
    for count in COUNTS:
        suite.time(str(count), _time, suite, count)


def _time(suite: Suite, count: int) -> Figures:
    walks = save_large(suite.work, suite.size(LARGE, 2000))
    return probe("negatives", walks, count, NUMBA_CACHE_DIR=str(suite.work / f"kernels-{count}"))


def tables(results: Results) -> Tables:
    theirs = min(run["independent_microseconds"] for run in results.values())
    times = [("Independent, as in word2vec", str(DRAWS), theirs)]
    times += [(name, count, run[f"{way}_microseconds"]) for count, run in results.items() for way, name in WAYS.items()]
    rows = [[name, count, cell(own, ".2f", "µs"), ratio(own, theirs, ".2f")] for name, count, own in times]
    return {"negatives": [["Negatives", "Per pair", "Time per token", "Relative to word2vec"], *rows]}
