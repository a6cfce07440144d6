"""The defaults' quality: on whole graphs, and against PecanPy on graphs with some edges held out. Nothing is timed."""

import shutil
from pathlib import Path
from statistics import mean

import pandas as pd

from benchmarks.cells import Tables, cell
from benchmarks.commands import in_process
from benchmarks.graphs import Split, hold_out
from benchmarks.scoring import SPLITS, edge_auc, micro_f1, same_length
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
LARGEST = "com_dblp"  # scored on one split
WHOLE = GRAPHS | {LARGEST: "DBLP", "airports_brazil": "Airports of Brazil", "airports_europe": "Airports of Europe"}
METHODS = "node2vec", "spectral"
WALKS = {"chosen": [], "ten": ["--walks-per-node=10"]}


def measure(suite: Suite) -> None:
    for name in suite.size(WHOLE, ["cora"]):
        suite.measure(f"{name}/commonest/0", _commonest, suite, name)
    for seed in suite.size(SEEDS, [0]):
        for name in suite.size(WHOLE, ["cora"]):
            for method in METHODS:
                suite.measure(f"{name}/whole-{method}/{seed}", _whole, suite, name, seed, method)
        for name in suite.size(GRAPHS, ["cora"]):
            suite.measure(f"{name}/psembed/{seed}", _held_out, suite, name, seed)
            suite.measure(f"{name}/spectral/{seed}", _links, suite, name, seed, ["--algorithm=spectral"])
        for case, flags in WALKS.items():
            suite.measure(f"slashdot/{case}/{seed}", _links, suite, "slashdot", seed, flags)
        for name in suite.size(GRAPHS, ["cora"]):
            suite.measure(f"{name}/pecanpy/{seed}", _pecanpy, suite, name)


def _psembed(edges: Path, work: Path, seed: int, *flags: str) -> pd.DataFrame:
    """Run psembed in this process, so that Spark starts once."""
    shutil.rmtree(work / "psembed", ignore_errors=True)
    in_process("run", edges, "--out", work / "psembed", "--seed", seed, *flags)
    return vectors_of("psembed", work)


def _whole(suite: Suite, name: str, seed: int, method: str) -> Figures:
    vectors = _psembed(suite.edges(name), suite.work, seed, f"--algorithm={method}")
    return {"micro_f1": micro_f1(vectors, suite.labels(name), splits=1 if name == LARGEST else SPLITS)}


def _commonest(suite: Suite, name: str) -> Figures:
    """With no vectors, the classifier gives every node the commonest labels."""
    nothing = pd.DataFrame({0: []}, dtype=float)
    return {"micro_f1": micro_f1(nothing, suite.labels(name), splits=1 if name == LARGEST else SPLITS)}


def _held_out(suite: Suite, name: str, seed: int) -> Figures:
    split = hold_out(suite.graph(name))
    return scores(_psembed(split.kept.write(suite.work / "kept.tsv"), suite.work, seed), suite.labels(name), split)


def _links(suite: Suite, name: str, seed: int, flags: list[str]) -> Figures:
    split = hold_out(suite.graph(name))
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


def _mean(results: Results, prefix: str, score: str) -> float | None:
    return mean(values) if (values := _values(results, prefix, score)) else None


def _compared(results: Results, name: str, score: str) -> list[str]:
    theirs, ours = (_mean(results, f"{name}/{tool}/", score) for tool in ("pecanpy", "psembed"))
    return [cell(theirs, ".3f"), cell(ours, ".3f"), cell(theirs and ours and ours - theirs, "+.3f")]


def tables(results: Results) -> Tables:
    cases = "commonest", *(f"whole-{method}" for method in METHODS)
    whole = [
        [title, *(cell(_mean(results, f"{name}/{case}/", "micro_f1"), ".3f") for case in cases)]
        for name, title in WHOLE.items()
    ]
    header = ["Graph", "Micro-F1: PecanPy", "node2vec", "Lead", "AUC: PecanPy", "node2vec", "Lead", "AUC: `spectral`"]
    compared = [
        [
            title,
            *_compared(results, name, "micro_f1"),
            *_compared(results, name, "auc"),
            cell(_mean(results, f"{name}/spectral/", "auc"), ".3f"),
        ]
        for name, title in GRAPHS.items()
    ]
    aucs = [cell(_mean(results, f"slashdot/{case}/", "auc"), ".4f") for case in WALKS]
    return {
        "quality": [["Micro-F1", "The commonest labels", "node2vec", "`spectral`"], *whole],
        "against-pecanpy": [header, *compared],
        "fewer-walks": [["Graph", "AUC: the walks chosen for it", "10 walks a node"], ["Slashdot", *aucs]],
    }
