"""The figures of docs/python.md for `psembed.load`: time, memory and latency, beside FAISS alone.

python -m benchmarks.serving OUT [--nodes 1000000] [--folder FOLDER]

With --folder, the run in OUT is first copied there until it has so many nodes: each copy is rotated, so the copies
have the structure of real vectors and are not each other's neighbours. Without, OUT is measured as it is, and
`recommend` too.
"""

import argparse
import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import faiss
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import psembed
from benchmarks.commands import published, vectors
from benchmarks.ranking import show
from psembed.runs import integrity
from psembed.runs.layout import Run
from psembed.runs.storage.places import LocalPlace

QUERIES, TOP = 2000, 10


def enlarge(out: Path, folder: Path, nodes: int) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(out, folder)
    base, random, place = vectors(out).to_numpy(), np.random.default_rng(0), published(folder)
    for table in ("embeddings", "state"):
        shutil.rmtree(place / table)
        (place / table).mkdir()
    for first in range(0, nodes, len(base)):
        rotation = np.linalg.qr(random.normal(size=(base.shape[1],) * 2))[0].astype(np.float32)
        rows = base[: nodes - first] @ rotation
        ids = [f"n{first + row}" for row in range(len(rows))]
        pq.write_table(pa.table({"id": ids, "vector": list(rows)}), place / f"embeddings/{first}.parquet")
        pq.write_table(pa.table({"id": ids}), place / f"state/{first}.parquet")
    run = Run.published(LocalPlace(folder))
    manifest = run.manifest().model_copy(update={"nodes": nodes, "files": integrity.describe(run.folder)})
    manifest.save(run.manifest_file)


def latency(call: Callable, arguments: Iterable) -> dict[str, float]:
    seconds = []
    for argument in arguments:
        began = time.perf_counter()
        call(argument)
        seconds.append(time.perf_counter() - began)
    return {f"p{share} ms": round(1000 * float(np.percentile(seconds, share)), 3) for share in (50, 99)}


def measure(out: Path) -> None:
    load, before, began = psembed.load, psutil.Process().memory_info().rss, time.perf_counter()
    run = load(out)
    seconds, memory = time.perf_counter() - began, psutil.Process().memory_info().rss - before
    show("load", {"nodes": len(run), "seconds": round(seconds, 1), "MiB": memory >> 20})
    nodes, ranker = run._live
    kind = ranker.source_types[0] if ranker else next(iter(nodes.spans))
    rows = np.random.default_rng(0).choice(nodes.spans[kind], QUERIES)
    ids = [(nodes.ids[row], kind) if kind else nodes.ids[row] for row in rows]
    show("vector", latency(run.vector, ids))
    if ranker:
        show("recommend, first call for a source", latency(run.recommend, ids[:500]))
        show("recommend, again", latency(run.recommend, ids[:500]))
        show("recommend by vectors", latency(lambda node: run.recommend(node, by="vectors"), ids[:500]))
        edges = [[nodes.ids[other] for other in ranker.seen(row)] for row in rows[:500]]
        show("recommend to a new node", latency(lambda own: run.recommend(edges=own), edges))
        return
    show("similar", ours := latency(run.similar, ids))
    show("similar to a new node of 10 edges", latency(lambda n: run.similar(edges=ids[n : n + 10]), range(500)))
    shelf = nodes.shelves["vector", kind]
    exact = faiss.knn(shelf.vectors[rows], shelf.vectors, TOP + 1, faiss.METRIC_INNER_PRODUCT)[1][:, 1:]
    found = [[nodes.find(match.id) for match in run.similar(node)] for node in ids]
    show("share of the exact top found", accuracy := _share(found, exact))
    _faiss_alone(shelf, rows, exact, accuracy, ours)


def _faiss_alone(shelf, rows: np.ndarray, exact: np.ndarray, accuracy: float, ours: dict[str, float]) -> None:
    """The same index called directly, at the quickest of many settings that are as accurate."""
    index, queries, best = shelf._index._coded, shelf.vectors[rows], None
    lists = faiss.extract_index_ivf(index.base_index)
    for rescored in (2, 3, 4, 6, 8, 12, 16, 32):
        for probes in sorted({round(1.2**power) for power in range(30)}):
            index.k_factor, lists.nprobe = rescored, probes
            if _share(index.search(queries, TOP + 1)[1], exact) >= accuracy:
                figures = latency(lambda query: index.search(query[None], TOP + 1), queries)
                best = min(best or figures, figures, key=lambda each: each["p50 ms"])
                break
    show("FAISS alone", best | {"ratio of medians": round(ours["p50 ms"] / best["p50 ms"], 2)})


def _share(found: Iterable, exact: np.ndarray) -> float:
    return round(float(np.mean([np.isin(row, own).mean() for own, row in zip(found, exact, strict=True)])), 4)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--nodes", type=int, default=1_000_000)
    parser.add_argument("--folder", type=Path)
    given = parser.parse_args()
    if given.folder:
        enlarge(given.out, given.folder.absolute(), given.nodes)
    measure(given.folder or given.out)
