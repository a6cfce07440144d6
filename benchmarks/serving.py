"""The figures of docs/serving.md, for the run in OUT, which is left as it is.

python -m benchmarks.serving OUT [load] [http] [soak] [--seconds 600] [--nodes 1000000] [--folder FOLDER]

load  `psembed.load`: time, memory and latency
http  `psembed serve` on a ranking run, beside `load`: calls a core, latency, narrow rules and memory
soak  so many --seconds of calls through refreshes, rollbacks, erasures, new catalogues and killed workers

With --folder, the run is first copied there until it has so many --nodes: each copy is rotated, so the copies have the
structure of real vectors and are not each other's neighbours.
"""

import argparse
import json
import selectors
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterable
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import psembed
from benchmarks.commands import published, vectors
from benchmarks.ranking import show
from benchmarks.service import CALLERS, TOKEN, Service, served, soak, write_stock
from psembed.runs import layout
from psembed.runs.layout import Run
from psembed.runs.storage import DiskLocation

QUERIES, TOP = 2000, 10
LOAD_SECONDS = 4  # for each rate
ONE_PERCENT = {"where": [{"column": "hundredth", "one_of": [7]}]}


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
    run = Run.published(DiskLocation(folder))
    manifest = run.manifest().model_copy(update={"nodes": nodes, "files": layout.describe(run.folder)})
    manifest.save(run.manifest_file)


def latency(call: Callable, arguments: Iterable) -> dict[str, float]:
    seconds = []
    for argument in arguments:
        began = time.perf_counter()
        call(argument)
        seconds.append(time.perf_counter() - began)
    return _percentiles(seconds)


def _percentiles(seconds: list[float]) -> dict[str, float]:
    return {f"p{share} ms": round(1000 * float(np.percentile(seconds, share)), 3) for share in (50, 99)}


def sample(run: psembed.LoadedRun) -> tuple[list[dict[str, Any]], list[str]]:
    """Calls for some sources, and the ids of all the candidates."""
    live = run._live
    chosen = live.served(None, None)
    sources = np.random.default_rng(0).choice(
        live.nodes["index"].to_numpy()[chosen.choice.sources(live.nodes)], QUERIES
    )
    return [{"id": str(live.ids[index])} for index in sources], [str(live.ids[index]) for index in chosen.pool.nodes]


def measure_load(out: Path) -> None:
    load = psembed.load
    before = psutil.Process().memory_info().rss
    began = time.perf_counter()
    run = load(out)
    seconds = time.perf_counter() - began
    memory = psutil.Process().memory_info().rss - before
    show("load", {"nodes": len(run), "seconds": round(seconds, 1), "MiB": memory >> 20})
    live = run._live
    kind = min(live.census.source_types, default=None) if live.ranker else live.census.types[0]
    ids = [(call["id"], kind) for call in sample(run)[0] if (call["id"], kind) in run]
    show("vector", latency(run.vector, ids))
    if live.ranker:
        show("recommend", latency(run.recommend, ids))
        show("recommend by vectors", latency(lambda node: run.recommend(node, by="vectors"), ids[:500]))
        edges = [[live.ids[other] for other in live.events(live.find(node)).target] for node in ids[:500]]
        show("recommend to a new node", latency(lambda own: run.recommend(edges=own), edges))
        return
    show("similar", latency(run.similar, ids))
    show(
        "similar to a new node of 10 edges",
        latency(lambda n: run.similar(edges=ids[n : n + 10], type=kind), range(500)),
    )
    exact = load(out, recall=1)
    shares = [len({*run.similar(node)} & {*exact.similar(node)}) / TOP for node in ids[:200]]
    show("share of the exact top found", round(float(np.mean(shares)), 4))


def measure_http(out: Path, folder: Path) -> None:
    """A rate a core is by CPU time, so the callers' own does not count."""
    calls, items = sample(psembed.load(out))
    write_stock(stock := folder / "stock.csv", items, 0)
    run = psembed.load(out, catalogue=stock)
    kinds = {
        "plain": calls,
        "1% by a column": [call | {"rules": ONE_PERCENT} for call in calls],
        "1% by ids": [call | {"rules": {"allow": items[7::100]}} for call in calls],
    }
    rates = {}
    for name, own in kinds.items():
        began = time.process_time()
        figures = latency(lambda call: run.recommend(call["id"], rules=call.get("rules")), own)
        rates[name] = len(own) / (time.process_time() - began)
        show(f"in process, {name}", {"calls a core-second": round(rates[name])} | figures)
    memory = []
    for workers in 1, 2:
        with served(out, folder, "--workers", workers, "--catalogue", stock) as service:
            found = {name: _under_load(service, own, CALLERS * workers) for name, own in kinds.items()}
            for name, figures in found.items():
                rate = figures["calls a core-second"]
                figures["share of the rate in process"] = round(rate / rates[name], 2)
                figures["times the cost of a plain call"] = round(found["plain"]["calls a core-second"] / rate, 2)
                show(f"HTTP, {workers} workers, {CALLERS * workers} callers, {name}", figures)
            if workers == 1:
                for name, own in kinds.items():
                    show(f"HTTP, one caller, {name}", _under_load(service, own, 1))
            memory.append(service.mebibytes())
    show("MiB", {"one worker": memory[0], "two": memory[1], "added share": round(memory[1] / memory[0] - 1, 2)})


def _under_load(service: Service, calls: list[dict[str, Any]], callers: int) -> dict[str, float]:
    """Each caller sends its next call when it has its answer. Bare sockets leave the CPU to the service."""
    head = "POST /recommend HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {}\r\ncontent-length: {}\r\n\r\n{}"
    requests = cycle([head.format(TOKEN, len(body), body).encode() for body in map(json.dumps, calls)])
    workers = service.workers()
    seconds = []

    def cpu() -> float:
        return sum(sum(worker.cpu_times()[:2]) for worker in workers)

    def send(connection: socket.socket) -> None:
        waiting.modify(connection, selectors.EVENT_READ, (time.perf_counter(), bytearray()))
        connection.sendall(next(requests))

    with selectors.DefaultSelector() as waiting:
        cpu_before = cpu()
        began = time.perf_counter()
        for _ in range(callers):
            connection = socket.create_connection(("127.0.0.1", service.port))
            waiting.register(connection, selectors.EVENT_READ)
            send(connection)
        while waiting.get_map():
            for key, _ in waiting.select():
                sent, answer = key.data
                answer += key.fileobj.recv(1 << 16)
                assert answer.startswith(b"HTTP/1.1 200"), answer
                if answer.endswith(b"]}"):
                    seconds.append(time.perf_counter() - sent)
                    if sent < began + LOAD_SECONDS:
                        send(key.fileobj)
                    else:
                        waiting.unregister(key.fileobj).fileobj.close()
    rates = {"calls a second": time.perf_counter() - began, "calls a core-second": cpu() - cpu_before}
    return {name: round(len(seconds) / spent) for name, spent in rates.items()} | _percentiles(seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("steps", nargs="*", default="load", choices=["load", "http", "soak"])
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--nodes", type=int, default=1_000_000)
    parser.add_argument("--folder", type=Path)
    given = parser.parse_args()
    if given.folder:
        enlarge(given.out, given.folder.absolute(), given.nodes)
    out = given.folder or given.out
    with tempfile.TemporaryDirectory() as scratch:
        if "load" in given.steps:
            measure_load(out)
        if "http" in given.steps:
            measure_http(out, Path(scratch))
        if "soak" in given.steps:
            copy = Path(scratch, "out")
            shutil.copytree(published(out), copy / "runs" / published(out).name)
            shutil.copy(out / "LATEST", copy)
            show("soak", soak(copy, Path(scratch), *sample(psembed.load(copy)), given.seconds))
