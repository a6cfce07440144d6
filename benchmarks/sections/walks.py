"""node2vec walks on BlogCatalog at p = q = 0.25: bytes on the tier against Spark joins. `peers` times them.

`estimate` takes the time of default walks on a graph that is too large for the processor's cache.
"""

from benchmarks.baselines import joins
from benchmarks.cells import Tables, cell, ratio
from benchmarks.graphs import power_law_graph
from benchmarks.sections.peers import GRAPH, TASK
from benchmarks.standing import WORKERS
from benchmarks.suite import Figures, Results, Suite
from benchmarks.tools import Task, make_walks
from benchmarks.workload import LARGE
from psembed.spark_jobs.engine.session import start_spark

LENGTH = 10  # short, since each step of the baseline is several Spark jobs


def measure(suite: Suite) -> None:
    suite.measure("tier", _on_tier, suite, suite.size(LENGTH, 3))
    suite.measure("joins", _by_joins, suite, suite.size(LENGTH, 3))
    suite.time("generated", _on_large, suite.size(LARGE, 2000))


def _on_large(nodes: int) -> Figures:
    walks, seconds, moved = make_walks(power_law_graph(nodes, 10 * nodes).by_degree(), Task(walks=1))
    return {"tokens": walks.size, "walking_seconds": round(seconds, 2), "bytes": moved}


def _on_tier(suite: Suite, length: int) -> Figures:
    walks, _, moved = make_walks(suite.graph(GRAPH).by_degree(), TASK._replace(length=length))
    return {"steps": walks[:, 1:].size, "bytes": moved}


def _by_joins(suite: Suite, length: int) -> Figures:
    graph = suite.graph(GRAPH).by_degree()
    walks, moved = joins.walk(start_spark(WORKERS), graph.arcs(), TASK.walks * len(graph.ids), length, TASK.p, TASK.q)
    return {"steps": walks[:, 1:].size, "bytes": sum(moved.values()), **moved}


def tables(results: Results) -> Tables:
    if not {"tier", "joins"} <= results.keys():
        return {}
    ours, theirs = (results[case] for case in ("tier", "joins"))
    each = {
        "On the tier": ours["bytes"] / ours["steps"],
        "By Spark joins": theirs["bytes"] / theirs["steps"],
        "The same, before the steps are grouped into walks": theirs["stepping_bytes"] / theirs["steps"],
    }
    rows = [[name, cell(moved), ratio(each["On the tier"], moved, ".2f")] for name, moved in each.items()]
    return {"walks": [["Walks", "Bytes per step", "psembed / this"], *rows]}
