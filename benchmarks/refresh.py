"""The quality and cost of a refresh against a cold run: `python -m benchmarks.refresh DATA [GRAPH...]`."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import SparkSession

import psembed
from benchmarks.commands import published
from benchmarks.nights import Nights, edge_auc
from psembed.psserver.launcher import LocalTier
from psembed.spark_jobs.engine.session import start_spark

NIGHTS, FIRST_DAYS, HELD = 30, 14, 0.15


def refreshed(edges: pd.DataFrame, out: Path, count: int, **settings: Any) -> tuple[np.ndarray, dict[str, Any]]:
    """Refresh `out` with `edges`, and return the live vectors by node number and the report."""
    psembed.refresh(SparkSession.active().createDataFrame(pa.table(dict(edges))), out, **settings)
    folder = published(out)
    rows = pd.read_parquet(folder / "embeddings")
    vectors = np.zeros((count, len(rows["vector"][0])), np.float32)
    vectors[rows["id"]] = np.stack(rows["vector"])
    return vectors, json.loads((folder / "report.json").read_text())


def one_night(folder: Path, work: Path, ps: str) -> dict[str, Any]:
    nights = Nights.of(folder)
    before, tonight = (pd.DataFrame(edges, columns=["src", "dst"]) for edges in (nights.before, nights.tonight))
    earlier, _ = refreshed(before, work / "warm", len(nights.labels), ps=ps)
    warm, report = refreshed(tonight, work / "warm", len(nights.labels), ps=ps)
    cold, cold_report = refreshed(tonight, work / "cold", len(nights.labels), ps=ps, seed=1)
    return {
        "tokens": round(report["training"]["tokens"] / cold_report["training"]["tokens"], 3),
        "refresh": nights.scores(warm, earlier),
        "cold": nights.scores(cold),
        "copy": nights.scores(earlier),
    }


def many_nights(folder: Path, work: Path, ps: str) -> dict[str, Any]:
    """Each refresh reads all messages so far, except those of the held-out pairs that score the last refresh."""
    events = pd.read_csv(folder / "edges.tsv.gz", sep="\t").set_axis(["src", "dst", "time"], axis=1)
    pairs, pair = np.unique(np.sort(events[["src", "dst"]], axis=1), axis=0, return_inverse=True)
    held, count = np.random.default_rng(0).random(len(pairs)) < HELD, pairs.max() + 1
    events, lengths, shares, failed = events[~held[pair]], [], [], []
    for until in np.linspace(events["time"].min() + FIRST_DAYS * 86400, events["time"].max(), NIGHTS + 1):
        edges = events.loc[events["time"] <= until, ["src", "dst"]]
        warm, report = refreshed(edges, work / "warm", count, ps=ps, force=True)
        lengths.append(round(report["nights"][-1]["norm"], 3))
        shares.append(report["training"].get("share_of_cold", 1))
        failed += [
            f"night {len(shares) - 1}: {gate['name']}" for gate in report["gates"] if gate["outcome"] == "failed"
        ]
    colds = [refreshed(edges, work / f"cold{seed}", count, ps=ps, seed=seed) for seed in range(2)]
    return {
        "auc": round(edge_auc(warm, pairs[held], pairs[~held]), 4),
        "cold_auc": [round(edge_auc(cold, pairs[held], pairs[~held]), 4) for cold, _ in colds],
        "lengths": lengths,
        "cold_length": round(colds[0][1]["nights"][-1]["norm"], 3),
        "tokens": shares,
        "failed_gates": failed,
    }


def main(data: str, *names: str) -> None:
    start_spark(workers=2)
    with LocalTier(2) as tier:
        tier.wait_until_ready()
        for name in names or ("blogcatalog", "github", "collegemsg"):
            measure = one_night if Path(data, name, "labels.tsv.gz").exists() else many_nights
            with tempfile.TemporaryDirectory() as work:
                print(name, json.dumps(measure(Path(data, name), Path(work), tier.address)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
