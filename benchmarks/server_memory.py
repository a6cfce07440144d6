"""Compare `psembed plan`'s estimate of a server's memory with its measured peak, on a million nodes.

python -m benchmarks.server_memory
"""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.commands import run_psembed

NODES, EDGES_EACH = 1_000_000, 4
CASES = [{"servers": 2, "slices": 2}, {"servers": 3, "replicas": 2, "dim": 48, "weight": "strength"}]


def main() -> None:
    random, src = np.random.default_rng(0), np.repeat(np.arange(NODES), EDGES_EACH)
    dst = (random.random(len(src)) ** 3 * NODES).astype(np.int64)  # degrees follow a power law
    with tempfile.TemporaryDirectory() as scratch:
        edges = Path(scratch, "edges.parquet")
        pq.write_table(pa.table({"src": src, "dst": dst, "strength": 1 + random.random(len(src))}), edges)
        for case in CASES:
            settings = {"weight": "none", "repeats": "max", "walks_per_node": 1, "walk_length": 10} | case
            _, report = run_psembed(edges, Path(scratch, "out"), **settings)
            estimate, peak = (report["tier"][name] / 2**20 for name in ("estimated_bytes", "peak_bytes"))
            print(f"{case}: estimated {estimate:.0f} MiB, measured {peak:.0f} MiB, ratio {estimate / peak:.2f}")


if __name__ == "__main__":
    main()
