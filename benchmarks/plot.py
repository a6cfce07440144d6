"""Quality against time for each tool."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.sections.peers import WALKS
from benchmarks.suite import Results
from benchmarks.tools import TOOLS


def draw(results: Results, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for (tool, name), marker in zip(TOOLS.items(), "os^Dv", strict=True):
        runs = [run for walks in WALKS[tool] if (run := results.get(f"{tool}/{walks}"))]
        axes.plot([run["command_seconds"] for run in runs], [run["micro_f1"] for run in runs], f"{marker}-", label=name)
        for run in runs:
            point = run["command_seconds"], run["micro_f1"]
            axes.annotate(run["walks"], point, xytext=(0, 6), textcoords="offset points", ha="center", size=8)
    axes.margins(y=0.1)
    axes.set(title="BlogCatalog, by walks a node", xlabel="Whole command, seconds", ylabel="Micro-F1", xlim=0)
    axes.grid(alpha=0.3)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)
