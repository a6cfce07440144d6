"""The machine's rates, and the least time that each of them leaves a stage."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from statistics import mean

import numpy as np

from benchmarks.cells import Tables, ratio, seconds
from benchmarks.standing import standing_job
from benchmarks.suite import CORES, Figures, Results
from benchmarks.tools import Task
from psembed.pipeline.algorithms.spectral import STEPS
from psembed.psserver.client.slices import SlicesClient
from psembed.psserver.specs import NEGATIVES, slices_spec

DIM = Task().dim
ROW_BYTES = 4 * DIM
TOKEN_FLOPS = 3 * 2 * DIM * (NEGATIVES + 2 * Task().window)  # each pair's product, and a gradient for both its rows
SHUFFLED_BYTES = 16 + 8 + 8 + 16  # of an edge: both ends, the row for each end's index, and both copies


def rates() -> Figures:
    """The bytes a second that all cores read from memory, and from a server over loopback."""
    arrays, nodes = [np.ones(1 << 26, np.int64) for _ in range(CORES)], np.arange(100_000, dtype=np.int32)
    with standing_job() as job:
        slices = SlicesClient(job.tier, job.create_store("rows", slices_spec(len(nodes), DIM, 1, 1)))
        link = _rate(lambda _: slices.read(nodes)[0].nbytes)
    return {"memory": _rate(lambda core: int(arrays[core].max()) * arrays[core].nbytes), "link": link}


def _rate(move: Callable[[int], int]) -> int:
    """The best of five."""
    found = []
    with ThreadPoolExecutor(CORES) as threads:
        for _ in range(5):
            began = time.perf_counter()
            found.append(sum(threads.map(move, range(CORES))) / (time.perf_counter() - began))
    return round(max(found))


def building_seconds(run: Figures) -> float:
    """The last step of building a graph is done when the push asks for it."""
    return run["stages"]["ingest"] + run["stages"]["push"]


def tables(scale: Results, products: Results) -> Tables:
    machine, run, spectral = scale.get("rates"), scale.get("large"), products.get("com_dblp/spectral")
    if not (machine and run and spectral):
        return {}
    took, sent, edges, tokens = run["stages"], run["bytes"], run["edges"], run["tokens"]
    shuffled = 2 * SHUFFLED_BYTES * edges  # into the JVM, and out of it
    touched = 2 * ROW_BYTES * (2 + NEGATIVES / Task().length) * tokens  # read and written
    stages = {  # seconds, then operations, bytes of memory and bytes between processes
        "Reading, building and pushing": (building_seconds(run), 0, shuffled, shuffled + sent["push"]),
        "Walks and training": (took["train"], TOKEN_FLOPS * tokens, touched, sent["train"]),
        "Export": (took["export"], 2 * edges * 4 * DIM, 2 * edges * 2 * ROW_BYTES, sent["export"]),
        "Storing the graph": (took["store"], 0, 16 * edges, 16 * edges),
        "`spectral`'s steps on DBLP": (
            spectral["training_seconds"],
            STEPS * 3 * DIM**2 * spectral["nodes"],
            STEPS * ROW_BYTES * (2 * spectral["edges"] + spectral["nodes"]),
            sum(spectral["bytes_by_call"].values()),
        ),
    }
    speeds = CORES * mean(machine["calibration"]) * 1e9, machine["memory"], machine["link"]
    units = "GFLOP/s", "GB/s", "GB/s"
    names = "Arithmetic", "Memory", "Link"
    titles = (f"{name}, at {speed / 1e9:.3g} {unit}" for name, speed, unit in zip(names, speeds, units, strict=True))
    rows = [["Stage", "Time", *titles, "Time / limit"]]
    for name, (spent, *amounts) in stages.items():
        least = [amount / speed for amount, speed in zip(amounts, speeds, strict=True)]
        rows.append([name, seconds(spent), *(seconds(one or None) for one in least), ratio(spent, max(least))])
    return {"limits": rows}
