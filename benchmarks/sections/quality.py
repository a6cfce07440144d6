"""The defaults' quality: on whole graphs, and against PecanPy on graphs with some edges held out. Nothing is timed."""

import shutil
from pathlib import Path
from statistics import mean

import pandas as pd

from benchmarks.cells import Tables, cell
from benchmarks.commands import in_process
from benchmarks.graphs import Split, hold_out
from benchmarks.scoring import edge_auc, micro_f1, same_length
from benchmarks.suite import SEEDS, Figures, Results, Suite
from benchmarks.tools import Task, embed, vectors_of

GRAPHS = {
    "cora": "Cora",
    "ppi": "PPI",
    "blogcatalog": "BlogCatalog",
    "acm": "ACM",
    "cora_large": "Cora, large",
    "github": "GitHub",
    "deezer_hu": "Deezer",
}
WHOLE = "blogcatalog", "ppi", "cora", "github"
WALKS = {"chosen": [], "ten": ["--walks-per-node=10"]}


def measure(suite: Suite) -> None:
    for seed in suite.size(SEEDS, [0]):
        for name in suite.size(GRAPHS, ["cora"]):
            if name in WHOLE:
                suite.measure(f"{name}/whole/{seed}", _whole, suite, name, seed)
            suite.measure(f"{name}/psembed/{seed}", _held_out, suite, name, seed)
        for case, flags in WALKS.items():
            suite.measure(f"slashdot/{case}/{seed}", _slashdot, suite, seed, flags)
        for name in suite.size(GRAPHS, ["cora"]):
            suite.measure(f"{name}/pecanpy/{seed}", _pecanpy, suite, name)


def _psembed(edges: Path, work: Path, seed: int, *flags: str) -> pd.DataFrame:
    """Run psembed in this process, so that Spark starts once."""
    shutil.rmtree(work / "psembed", ignore_errors=True)
    in_process("run", edges, "--out", work / "psembed", "--seed", seed, *flags)
    return vectors_of("psembed", work)


def _whole(suite: Suite, name: str, seed: int) -> Figures:
    return {"micro_f1": micro_f1(_psembed(suite.edges(name), suite.work, seed), suite.labels(name))}


def _held_out(suite: Suite, name: str, seed: int) -> Figures:
    split = hold_out(suite.graph(name))
    return scores(_psembed(split.kept.write(suite.work / "kept.tsv"), suite.work, seed), suite.labels(name), split)


def _slashdot(suite: Suite, seed: int, flags: list[str]) -> Figures:
    split = hold_out(suite.graph("slashdot"))
    return {"auc": edge_auc(_psembed(split.kept.write(suite.work / "kept.tsv"), suite.work, seed, *flags), split)}


def _pecanpy(suite: Suite, name: str) -> Figures:
    """PecanPy is given no seed, so its runs are independent."""
    split = hold_out(suite.graph(name))
    figures = embed("pecanpy", split.kept, Task(), suite.work)
    return figures | scores(vectors_of("pecanpy", suite.work), suite.labels(name), split)


def scores(vectors: pd.DataFrame, labels: Path, split: Split) -> Figures:
    return {"micro_f1": micro_f1(same_length(vectors), labels), "auc": edge_auc(vectors, split)}


def _values(results: Results, prefix: str, score: str) -> list[float]:
    return [run[score] for case, run in results.items() if case.startswith(prefix)]


def _compared(results: Results, name: str, score: str) -> list[str]:
    found = (_values(results, f"{name}/{tool}/", score) for tool in ("pecanpy", "psembed"))
    theirs, ours = (mean(values) if values else None for values in found)
    return [cell(theirs, ".3f"), cell(ours, ".3f"), cell(theirs and ours and ours - theirs, "+.3f")]


def _runs(results: Results, name: str) -> str:
    return " and ".join(str(len(_values(results, f"{name}/{tool}/", "auc"))) for tool in ("pecanpy", "psembed"))


def tables(results: Results) -> Tables:
    whole = [
        [GRAPHS[name], f"{mean(values):.4f}", ", ".join(f"{value:.4f}" for value in values)]
        for name in WHOLE
        if (values := _values(results, f"{name}/whole/", "micro_f1"))
    ]
    header = ["Graph", "Micro-F1: PecanPy", "psembed", "Lead", "AUC: PecanPy", "psembed", "Lead", "Runs"]
    compared = [
        [title, *_compared(results, name, "micro_f1"), *_compared(results, name, "auc"), _runs(results, name)]
        for name, title in GRAPHS.items()
    ]
    aucs = [
        cell(mean(found) if (found := _values(results, f"slashdot/{case}/", "auc")) else None, ".4f") for case in WALKS
    ]
    return {
        "quality": [["Graph", "Micro-F1", "Each seed"], *whole],
        "against-pecanpy": [header, *compared],
        "fewer-walks": [["Graph", "AUC: the walks chosen for it", "10 walks a node"], ["Slashdot", *aucs]],
    }
