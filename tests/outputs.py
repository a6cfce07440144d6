"""Writing inputs and reading published runs as a user would, with no help from psembed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from tests.graphs import agreement

COMMAND = Path(sys.executable).with_name("psembed")
ROOT = Path(__file__).resolve().parents[1]


def write_edges(path, edges):
    path.write_text("src,dst\n" + "".join(f"{a},{b}\n" for a, b in edges), encoding="utf-8")
    return path


def latest(out):
    return out / "runs" / (out / "LATEST").read_text().strip()


def report(out):
    return json.loads((latest(out) / "report.json").read_text())


def vectors(out):
    table = pq.read_table(latest(out) / "embeddings")
    return table["id"].to_pylist(), np.array(table["vector"].to_pylist(), np.float32)


def check_smoothing(folder, edges):
    """A run's vectors, and its state's `near`, follow from its U and V and the undirected edges."""
    state, published = (
        {int(row["id"]): row for row in pq.read_table(folder / table).to_pylist()} for table in ("state", "embeddings")
    )
    u, v = ({node: np.frombuffer(row[name], "<f4") for node, row in state.items()} for name in "uv")
    arcs = np.r_[edges, edges[:, ::-1]]
    for node in np.unique(edges):
        near_u, near_v = (np.mean([rows[other] for other in arcs[arcs[:, 0] == node, 1]], axis=0) for rows in (u, v))
        np.testing.assert_allclose(np.frombuffer(state[node]["near"], "<f2"), near_u + near_v, atol=3e-3)
        total = u[node] + near_u + (v[node] + near_v) / 4
        np.testing.assert_allclose(published[node]["vector"], 3 * total / np.linalg.norm(total), atol=1e-4)


def communities_found(out):
    return agreement(*vectors(out))


def micro_f1(data, name, out):
    scorer = [sys.executable, data.parent / "tools/score.py", out, data / name / "labels.tsv.gz"]
    return json.loads(subprocess.check_output(scorer, env=os.environ | {"OPENBLAS_NUM_THREADS": "1"}))["micro_f1"]
