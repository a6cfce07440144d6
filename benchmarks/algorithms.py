"""The figures of docs/algorithms.md, as rows of its tables. One Spark session and two servers do all the runs."""

import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from benchmarks.commands import in_process, report, vectors
from benchmarks.scoring import micro_f1, same_length
from psembed.psserver.launcher import LocalTier

METAPATHS = "--metapath author,paper,author --metapath author,paper,subject,paper,author"
LONG_PATH = "--metapath " + "paper,author," * 4 + "paper,subject,paper"


class Bench:
    def __init__(self, data: Path, work: Path, tier: str) -> None:
        self.data, self.work, self._tier = data, work, tier

    def edges(self, graph: str) -> Path:
        return self.data / graph / "edges.tsv.gz"

    def table(self, graph: str) -> pd.DataFrame:
        return pd.read_csv(self.edges(graph), sep="\t", dtype={"src": str, "dst": str})

    def reading(self, graph: str) -> list[object]:
        nodes = self.data / graph / "nodes.tsv.gz"
        return ["--nodes", nodes] if nodes.exists() else []

    def run(self, edges: Path, method: str, *more: object) -> tuple[Path, str]:
        """`method` is an algorithm and its flags. Returns the output folder and the seconds taken."""
        out, began = Path(tempfile.mkdtemp(prefix=f"{method.split()[0]}-", dir=self.work)), time.perf_counter()
        in_process("run", edges, "--out", out, "--ps", self._tier, "--algorithm", *method.split(), *more)
        return out, f"{time.perf_counter() - began:.0f}"

    def default_run(self, graph: str, file: str = "edges") -> Path:
        """node2vec with its defaults, made once."""
        if not ((out := self.work / f"{graph}-{file}") / "LATEST").exists():
            in_process("run", self.data / graph / f"{file}.tsv.gz", "--out", out, "--ps", self._tier)
        return out

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.work))

    def seconds(self, *arguments: object) -> float:
        """Of a command that uses the tier."""
        began = time.perf_counter()
        in_process(*arguments, "--ps", self._tier)
        return time.perf_counter() - began

    def classify(self, graph: str, methods: list[str], share: float = 0.5, splits: int = 5) -> None:
        for method in methods:
            out, seconds = self.run(self.edges(graph), method, *self.reading(graph))
            score = micro_f1(vectors(out), self.data / graph / "labels.tsv.gz", share, splits)
            row(graph, method, score, f"{report(out)['training']['tokens'] / 1e6:.1f}", seconds)

    def links(self, out: Path, test: Path) -> Callable[[str], list[float]]:
        """A lookup from a row of `psembed evaluate` to its AUCs against uniform and degree-matched non-edges."""
        found = json.loads(in_process("evaluate", out, "--test-edges", test, "--json"))["links"]
        return lambda name: [found[kind]["auc"][name] for kind in ("uniform", "degree_matched")]


def row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def line(bench: Bench) -> None:
    bench.classify("blogcatalog", ["line", "node2vec"])
    bench.classify("ppi", ["line", "line --order first", "line --order second", "node2vec"])


def metapath2vec(bench: Bench) -> None:
    choices = METAPATHS, f"{METAPATHS} --typed-negatives", LONG_PATH
    bench.classify("acm", [*(f"metapath2vec {flags}" for flags in choices), "node2vec"])


def hope(bench: Bench) -> None:
    parts = bench.new_folder()
    in_process("split", bench.edges("cora_large"), "--out", parts, "--directed", "--test-share", 0.15)
    for method, metric in ("hope", "dot"), ("hope --proximity common-neighbours", "dot"), ("node2vec", "cosine"):
        out, seconds = bench.run(parts / "train", method, "--directed")
        auc = bench.links(out, parts / "test")
        row(method, *auc(metric), seconds)
    row("popularity", *auc("popularity"), "")


def struc2vec(bench: Bench) -> None:
    for graph in "airports_brazil", "airports_europe":
        bench.classify(graph, ["struc2vec", "node2vec"], 0.8, 20)
        degrees = bench.table(graph).query("src != dst").stack().value_counts()
        features = pd.concat([degrees, np.log(degrees)], axis=1)
        row(graph, "degree alone", micro_f1(features, bench.data / graph / "labels.tsv.gz", 0.8, 20), "", "")


def temporal(bench: Bench) -> None:
    events = bench.table("collegemsg")
    until, ends = int(events["time"].quantile(0.8)), np.sort(events[["src", "dst"]], axis=1)
    known, later = (set(map(tuple, ends[part])) for part in (events["time"] < until, events["time"] >= until))
    for method in "temporal", "node2vec":
        out, seconds = bench.run(bench.edges("collegemsg"), method, "--until", until)
        auc, rows = bench.links(out, bench.edges("collegemsg")), same_length(vectors(out))
        first, second = (rows.loc[list(end)].to_numpy() for end in zip(*known, strict=True))
        again = roc_auc_score([pair in later for pair in known], (first * second).sum(axis=1))
        row(method, again, *auc("cosine"), *auc("average"), seconds)
    row("popularity", "", *auc("popularity"), "", "", "")


def sdne(bench: Bench) -> None:
    """Also the share of edges among the pairs with the highest cosine, and among each node's nearest."""
    edges, labels = bench.table("blogcatalog"), bench.data / "blogcatalog/labels.tsv.gz"
    ids = pd.Index(edges.stack().unique())
    linked, (src, dst) = np.zeros((len(ids), len(ids)), bool), (ids.get_indexer(edges[end]) for end in ("src", "dst"))
    linked[src, dst] = linked[dst, src] = True
    degrees = linked.sum(axis=1)

    def precisions(scores: np.ndarray) -> list[float]:
        np.fill_diagonal(scores, -np.inf)
        best = np.argpartition(-scores, 2 * 100_000, axis=None)[: 2 * 100_000]  # each pair is there twice
        hits = linked.ravel()[best[np.argsort(-scores.ravel()[best])]]
        nearest = np.take_along_axis(linked, np.argpartition(-scores, 10, axis=1)[:, :10], axis=1)
        return [*(float(hits[: 2 * k].mean()) for k in (1000, 10_000, 100_000)), float(nearest.mean())]

    for method in "sdne", "node2vec":
        out, seconds = bench.run(bench.edges("blogcatalog"), method)
        rows = same_length(vectors(out)).loc[ids].to_numpy()
        row(method, micro_f1(vectors(out), labels), *precisions(rows @ rows.T), seconds)
    row("popularity", "", *precisions(np.outer(degrees, degrees).astype(np.float32)), "")


def sdne_dblp(bench: Bench) -> None:
    out, seconds = bench.run(bench.edges("com_dblp"), "sdne")
    row("com_dblp", "sdne", micro_f1(vectors(out), bench.data / "com_dblp/labels.tsv.gz", splits=1), seconds)


SECTIONS = {section.__name__: section for section in (line, metapath2vec, hope, struc2vec, temporal, sdne, sdne_dblp)}


def command(about: str | None, known: dict[str, Callable[[Bench], None]]) -> click.Command:
    """One that runs some of the `known` sections."""

    @click.command(help=about)
    @click.argument("data", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path))
    @click.argument("sections", nargs=-1, type=click.Choice(list(known)))
    @click.option("--keep", type=click.Path(exists=True, resolve_path=True), help="Folder to keep and reuse runs in.")
    def main(data: Path, sections: list[str], keep: str | None) -> None:
        with LocalTier(2) as tier, tempfile.TemporaryDirectory() as scratch:
            tier.wait_until_ready()
            bench = Bench(data, Path(keep or scratch), tier.address)
            bench.run(bench.edges("airports_brazil"), "line --samples-per-node 10")  # starts Spark, loads the kernels
            for name in sections or known:
                print(f"\n{name}")
                known[name](bench)

    return main


if __name__ == "__main__":
    command(__doc__, SECTIONS)()
