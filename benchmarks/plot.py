"""Quality against time for each tool."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.sections.peers import WALKS
from benchmarks.sections.products import LARGEST
from benchmarks.suite import Figures, Results
from benchmarks.tools import TOOLS, WITHOUT_WALKS


def draw(peers: Results, products: Results, path: Path) -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    for (tool, name), marker in zip(TOOLS.items(), "os^Dv", strict=True):
        runs = [run for walks in WALKS[tool] if (run := peers.get(f"{tool}/{walks}"))]
        _line(left, runs, marker, name)
        for run in runs:
            point = run["command_seconds"], run["micro_f1"]
            left.annotate(run["walks"], point, xytext=(0, 6), textcoords="offset points", ha="center", size=8)
    for (tool, name), marker in zip(WITHOUT_WALKS.items(), "os^", strict=True):
        _line(right, [run for case, run in products.items() if case == f"{LARGEST}/{tool}"], marker, name)
    for axes, title, corner in (left, "BlogCatalog, by walks a node", "lower right"), (right, "DBLP", "lower left"):
        axes.margins(y=0.1)
        axes.set(title=title, xlabel="Whole command, seconds", ylabel="Micro-F1", xlim=0)
        axes.grid(alpha=0.3)
        axes.legend(frameon=False, loc=corner)
    figure.savefig(path, dpi=110)


def _line(axes: Axes, runs: list[Figures], marker: str, name: str) -> None:
    axes.plot([run["command_seconds"] for run in runs], [run["micro_f1"] for run in runs], f"{marker}-", label=name)
