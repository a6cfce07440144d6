"""The size of graph from which psembed's whole command is faster than a peer's."""

import numpy as np

from benchmarks.cells import Tables, seconds
from benchmarks.graphs import power_law_graph
from benchmarks.sections.peers import TASK
from benchmarks.suite import Figures, Results, Suite
from benchmarks.tools import TOOLS, embed

SIZES, EDGES_EACH = (1000, 10_000, 50_000), 32  # as BlogCatalog has
RUN_ON = {"psembed": SIZES, "pecanpy": SIZES[:2], "fastnode2vec": SIZES, "grape": SIZES}  # PecanPy loses by 10,000


def measure(suite: Suite) -> None:
    for nodes in suite.size(SIZES, SIZES[:1]):
        for tool, sizes in RUN_ON.items():
            if nodes in sizes:
                suite.time(f"{tool}/{nodes}", _generated, suite, tool, suite.size(nodes, 100))


def _generated(suite: Suite, tool: str, nodes: int) -> Figures:
    return embed(tool, power_law_graph(nodes, nodes * EDGES_EACH), TASK, suite.work)


def overtaken(theirs: dict[int, float], ours: dict[int, float]) -> str:
    """The crossover size, from each tool's seconds by size. The ratio of times is interpolated on log scales."""
    sizes = sorted(theirs.keys() & ours.keys())
    if not sizes:
        return ""
    lead = np.log([theirs[nodes] / ours[nodes] for nodes in sizes])
    first = next((at for at, gain in enumerate(lead) if gain > 0), None)
    if not first:
        return f"not up to {sizes[-1]:,} nodes" if first is None else f"under {sizes[0]:,} nodes"
    around = slice(first - 1, first + 1)
    return f"about {np.exp(np.interp(0, lead[around], np.log(sizes[around]))).round(-2):,.0f} nodes"


def tables(results: Results) -> Tables:
    times = {
        tool: {nodes: run["command_seconds"] for nodes in SIZES if (run := results.get(f"{tool}/{nodes}"))}
        for tool in RUN_ON
    }
    rows = [["Whole command", *(f"{nodes:,} nodes" for nodes in SIZES), "psembed is faster from"]]
    for tool, took in times.items():
        if took:
            size = "" if tool == "psembed" else overtaken(took, times["psembed"])
            rows.append([TOOLS[tool], *(seconds(took.get(nodes)) for nodes in SIZES), size])
    return {"crossover": rows}
