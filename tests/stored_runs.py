"""Runs with chosen vectors, written out as docs/runs.md describes them."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

MANIFEST = {"format": 1, "run_id": "night", "psembed": "0.1.0", "created": "2024-01-01T00:00:00+00:00", "data_time": 0}
MANIFEST |= {
    "space": "first",
    "nodes": 1,
    "dim": 128,
    "typed": False,
    "metric": "cosine",
    "vectors": {"vector": "node"},
}
MANIFEST |= {"command": "run", "inputs": [], "config": {"algorithm": "node2vec"}}


def store_run(out, columns, *, name="night", absent=None, **manifest):
    """`columns` has `id`, perhaps `type`, and matrices."""
    keys = {key: columns[key] for key in ("id", "type") if key in columns}
    matrices = {key: list(np.asarray(matrix, np.float32)) for key, matrix in columns.items() if key not in keys}
    tables = {"embeddings": keys | matrices, "state": keys | ({} if absent is None else {"absent": absent})}
    for folder, table in tables.items():
        (out / "runs" / name / folder).mkdir(parents=True)
        pq.write_table(pa.table(table), out / "runs" / name / folder / "part-0.parquet")
    facts = {"nodes": len(keys["id"]), "dim": len(matrices["vector"][0]), "typed": "type" in keys}
    (out / "runs" / name / "manifest.json").write_text(json.dumps(MANIFEST | {"run_id": name} | facts | manifest))
    (out / "LATEST").write_text(f"{name}\n")
    return out


def unit(matrix):
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True)
