"""Time PecanPy with gensim and psembed, back to back on one undirected graph, with the same walks and cores.

    python -m benchmarks.against_pecanpy EDGES.tsv.gz [--keep FOLDER]

EDGES has a header and two columns. PecanPy needs numpy 1, so it is installed into an environment of its own.
"""

import argparse
import gzip
import json
import os
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.commands import run_psembed, timed

PEERS = Path(sys.prefix, "peers")
DIM, WALKS, LENGTH, WINDOW = 128, 10, 80, 10
# PecanPy's own command, with gensim's log on, since that gives the time of training alone.
PECANPY = """
import logging, pecanpy.cli
logging.basicConfig()
logging.getLogger("gensim").setLevel("INFO")
pecanpy.cli.main()
"""


def pecanpy(edges: Path, folder: Path, cores: int) -> dict[str, float]:
    if not (PEERS / "bin/pecanpy").exists():
        timed(sys.executable, "-m", "venv", PEERS)
        timed(PEERS / "bin/pip", "install", "numpy<2", "pecanpy==2.0.9")
    (folder / "graph.edg").write_bytes(gzip.decompress(edges.read_bytes()).partition(b"\n")[2])
    flags = {
        "input": folder / "graph.edg",
        "output": folder / "pecanpy.npz",
        "mode": "FirstOrderUnweighted",
        "dimensions": DIM,
        "num-walks": WALKS,
        "walk-length": LENGTH - 1,  # it counts steps, not nodes
        "window-size": WINDOW,
        "epochs": 1,
        "workers": cores,
    }
    seconds, log = timed(PEERS / "bin/python", "-c", PECANPY, *(f"--{name}={value}" for name, value in flags.items()))
    ((tokens, training),) = re.findall(r"'msg': 'training on (\d+) raw words .*? took ([\d.]+)s", log)
    saved = np.load(folder / "pecanpy.npz")
    pq.write_table(pa.table({"id": saved["IDs"], "vector": list(saved["data"])}), folder / "pecanpy.parquet")
    return {"command_seconds": seconds, "training_seconds": float(training), "tokens": int(tokens)}


def psembed(edges: Path, folder: Path, cores: int, walks: int = WALKS, length: int = LENGTH) -> dict[str, float]:
    seconds, report = run_psembed(
        edges, folder / "psembed", dim=DIM, walks_per_node=walks, walk_length=length, window=WINDOW, workers=cores
    )
    stage, tokens = report["stages"]["train"], report["training"]["tokens"]
    return {
        "command_seconds": seconds,
        "training_seconds": stage["seconds"],
        "tokens": tokens,
        "bytes_a_token": stage["bytes"] / tokens,
        "bytes_a_token_without_walks": stage["bytes_by_call"]["Train"] / tokens,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("edges", type=Path)
    parser.add_argument("--keep", type=Path, help="leave both tools' vectors in this folder, to be scored")
    arguments, cores = parser.parse_args(), len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        psembed(arguments.edges, Path(scratch), cores, walks=1, length=3)  # compiles the kernels
        theirs, ours = pecanpy(arguments.edges, folder, cores), psembed(arguments.edges, folder, cores)
    ratios = {name: theirs[f"{name}_seconds"] / ours[f"{name}_seconds"] for name in ("training", "command")}
    print(json.dumps({"cores": cores, "pecanpy": theirs, "psembed": ours, "times_as_fast": ratios}, indent=2))


if __name__ == "__main__":
    main()
