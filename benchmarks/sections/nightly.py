"""What is paid whatever changed: `plan` on ten million rows of text, and a refresh with 2% more rows."""

import shutil
from pathlib import Path

import pandas as pd
import pyarrow.csv as csv
import pyarrow.parquet as pq

from benchmarks.cells import Tables, seconds
from benchmarks.commands import costs_of, report, stage_seconds
from benchmarks.graphs import write_power_law
from benchmarks.suite import Figures, Results, Suite

CASES = {
    "plan": "`plan` on ten million generated rows of text",
    "cold": "A first `refresh`, on 98% of Slashdot's rows",
    "warm": "The next, on all of them",
}


def measure(suite: Suite) -> None:
    suite.time("plan", _plan, suite)
    if suite.wanted("cold", "warm"):
        shutil.rmtree(out := suite.work / "nightly", ignore_errors=True)
        rows = pd.read_csv(suite.edges("slashdot"), sep="\t")
        for case, share in ("cold", 0.98), ("warm", 1):
            edges = suite.work / f"{case}.tsv"
            rows.sample(frac=share, random_state=0).sort_index().to_csv(edges, sep="\t", index=False)
            suite.time(case, _refresh, edges, out)


def _plan(suite: Suite) -> Figures:
    edges = write_power_law(suite.work, suite.size(600_000, 600), suite.size(10_000_000, 10_000))
    csv.write_csv(pq.read_table(edges), text := edges.with_suffix(".csv"))
    return costs_of(suite.work, "plan", text)


def _refresh(edges: Path, out: Path) -> Figures:
    costs = costs_of(out.parent, "refresh", edges, "--out", out)
    return costs | {"stages": stage_seconds(report(out))}


def tables(results: Results) -> Tables:
    rows = [["Command", "Whole", "Reading and building", "Training"]]
    for case, title in CASES.items():
        if run := results.get(case):
            stages = run.get("stages", {})
            rows.append([title, seconds(run["seconds"]), seconds(stages.get("ingest")), seconds(stages.get("train"))])
    return {"nightly": rows}
