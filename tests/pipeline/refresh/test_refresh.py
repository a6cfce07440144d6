"""`refresh` and `erase` over a few nights of one graph, on real Spark and real servers."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import psembed as api
from psembed.pipeline.refresh.gates import mean_cosine
from psembed.runs.layout import Run
from psembed.runs.locks import claimed
from psembed.runs.storage import DiskLocation
from psembed.spark_jobs.graph import build
from tests.graphs import agreement, communities
from tests.outputs import check_smoothing, latest, report, stored_rows, vectors, write_edges

GRAPH = communities(800, degree=16, outside=0.15)
NEW, DEPARTED, MOVED = np.arange(784, 800), np.arange(700, 708), np.arange(600, 616)


def without(edges, nodes):
    return edges[~np.isin(edges, nodes).any(axis=1)]


def second_night():
    """Each moved node has left its group for the next."""
    joined = [(node, 8 * k + (node + 1) % 8) for node in MOVED for k in range(node % 5, 70, 5)]
    return np.r_[without(GRAPH, np.r_[DEPARTED, MOVED]), joined]


def by_id(folder, table="embeddings", column="vector"):
    rows = pq.read_table(folder / table)
    return dict(zip(map(str, rows["id"].to_pylist()), rows[column].to_pylist(), strict=True))


def cosine(one, other):
    first, second = by_id(one), by_id(other)
    return mean_cosine(*(np.array([side[node] for node in first if node in second]) for side in (first, second)))


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def failed_gates(folder):
    gates = json.loads((folder / "report.json").read_text())["gates"]
    return {gate["name"] for gate in gates if gate["outcome"] == "failed"}


@pytest.fixture(scope="module")
def two_nights(spark, standing, tmp_path_factory):
    """The first has integer ids on two slices. The second has the same ids as text, one slice and other ranges."""
    out = tmp_path_factory.mktemp("nights")
    first = spark.createDataFrame(pa.table(dict(zip(("src", "dst"), without(GRAPH, NEW).T, strict=True))))
    quick = {"dim": 32, "walk_length": 20, "window": 5, "ps": standing.address}
    with patch.object(build, "RANGE_ROWS", 10_000):
        api.refresh(first, out, run_id="one", data_time="2024-01-01", slices=2, **quick)
    second = spark.createDataFrame(pa.table(dict(zip(("src", "dst"), second_night().astype(str).T, strict=True))))
    with patch.object(build, "RANGE_ROWS", 15_000):
        api.refresh(second, out, run_id="two", data_time="2024-01-03", slices=1, ps=standing.address)
    return out


@pytest.fixture
def out(two_nights, tmp_path):
    return Path(shutil.copytree(two_nights, tmp_path / "out [x]"))


@pytest.mark.slow
def test_a_refresh_keeps_the_space_and_works_where_the_graph_changed(two_nights):
    one, two = two_nights / "runs/one", latest(two_nights)
    figures = report(two_nights)
    turnover = figures["refresh"]
    assert [turnover[name] for name in ("start", "previous", "new", "departed", "retained")] == [
        "warm",
        "one",
        16,
        8,
        8,
    ]
    assert figures["training"]["tokens"] < 0.3 * json.loads((one / "report.json").read_text())["training"]["tokens"]
    assert {gate["outcome"] for gate in figures["gates"]} == {"passed"}
    assert [manifest(two)[name] for name in ("space", "dim", "nodes")] == [manifest(one)["space"], 32, 800]
    assert cosine(one, two) > 0.93
    earlier, rows = (stored_rows(folder).astype({"src": int, "dst": int}) for folder in (one, two))
    assert sorted(zip(rows.src, rows.dst, strict=True)) == sorted((a, b) for a, b in second_night() if a != b)
    tested = {frozenset(pair) for pair in rows[rows.held_out][["src", "dst"]].to_numpy()}
    assert len(tested) == figures["tested_edges"] >= 100
    assert not tested & {frozenset(pair) for pair in earlier[["src", "dst"]].to_numpy()}
    assert set(pd.read_parquet(two / "nodes").query("retained").id.astype(int)) == set(DEPARTED)
    total = len(np.unique(np.sort(second_night(), axis=1), axis=0))
    assert figures["edges"] == figures["nights"][-1]["edges"] == total
    assert f"<dt>Edges</dt><dd>{total:,}</dd>" in (two / "report.html").read_text()
    assert f"to {total:,} " in next(gate["detail"] for gate in figures["gates"] if gate["name"] == "size")
    assert [night["run_id"] for night in figures["nights"]] == ["one", "two"]
    u, v = (np.frombuffer(b"".join(by_id(two, "state", name).values()), "<f4").reshape(-1, 32) for name in "uv")
    assert figures["nights"][-1]["norm"] == pytest.approx(np.median(np.linalg.norm(u + v, axis=1)), rel=0.01)
    assert sum(band["nodes"] for band in figures["degrees"]) == 792
    assert all(f'id="{part}"' in (two / "report.html").read_text() for part in ("map", "nights", "loss", "degrees"))

    ids, matrix = vectors(two_nights)
    ids = np.array(ids, int)
    groups = ids + np.isin(ids, MOVED)
    for some in (NEW, MOVED):
        assert agreement(groups, matrix, among=np.isin(ids, some)) > 0.9
    absent = by_id(two, "state", "absent")
    assert {int(node): nights for node, nights in absent.items() if nights} == dict.fromkeys(DEPARTED, 1)
    assert all(by_id(two)[node] == by_id(one)[node] for node in map(str, DEPARTED))


@pytest.mark.slow
def test_a_bad_night_is_never_published_unless_forced(psembed, offline, out, tmp_path):
    edges, random = second_night(), np.random.default_rng(0)
    half = write_edges(tmp_path / "half.csv", random.permutation(edges)[::2])
    said = psembed("refresh", half, "--out", out, "--run-id", "half", code=5).stderr
    assert "size: since run two" in said
    shuffled = write_edges(tmp_path / "shuffled.csv", np.c_[edges[:, 0], random.permutation(edges[:, 1])])
    psembed("refresh", shuffled, "--out", out, "--run-id", "shuffled", code=5)
    assert "drift" in failed_gates(out / "runs/shuffled")
    assert json.loads((out / "runs/shuffled/report.json").read_text())["nights"][-1]["auc"] < 0.56
    assert "Rejected" in (out / "runs/shuffled/report.html").read_text()
    assert latest(out).name == "two"
    assert "no published run" in offline("similar", out, 1, "--run-id", "half", code=2).stderr
    assert "--force" in offline("rollback", out, "--to", "half", code=2).stderr
    offline("rollback", out, "--to", "half", "--force")
    assert report(out)["forced"]
    assert offline("similar", out, 1).stdout.count("\n") == 10


@pytest.mark.slow
def test_a_cold_backfill_is_turned_onto_the_run_before_it_and_leaves_latest(psembed, out, tmp_path):
    edges = write_edges(tmp_path / "edges.csv", without(GRAPH, DEPARTED))
    command = (
        "refresh",
        edges,
        "--out",
        out,
        "--run-id",
        "between",
        "--data-time",
        "2024-01-02",
        "--cold",
        "--retain=0",
        "--gate-holdout=0",
    )
    assert "LATEST stays at run two" in psembed(*command).stderr
    assert "published already" in psembed(*command).stderr
    between = out / "runs/between"
    assert latest(out).name == "two"
    assert [manifest(between)[name] for name in ("previous", "backfill", "nodes")] == ["one", True, 792]
    assert cosine(between, out / "runs/one") > 0.7
    # The state is turned too, so that the next night starts in this space.
    check_smoothing(between, without(GRAPH, DEPARTED))


@pytest.mark.slow
def test_what_would_break_the_space_is_refused_before_training(psembed, out, tmp_path):
    edges = write_edges(tmp_path / "edges.csv", GRAPH[:9])
    for flags, cause in (
        (("--dim", 8), "has 32 dimensions"),
        (("--algorithm", "mf"), "pass --cold"),
        (("--src-type", "a", "--dst-type", "b"), "have types, unlike"),
        (("--data-time", "soon"), "is not a time"),
    ):
        assert cause in psembed("refresh", edges, "--out", out, *flags, code=2).stderr
    assert sorted(path.name for path in (out / "runs").iterdir()) == ["one", "two"]


@pytest.mark.slow
def test_a_run_of_format_1_is_refreshed_and_both_are_erased_from(psembed, offline, tmp_path):
    out = Path(shutil.copytree(Path(__file__).parents[2] / "release/stored/run_1", tmp_path / "out"))
    old, ids = out / "runs/old", tmp_path / "ids.txt"
    assert offline("runs", out).stdout.splitlines()[1].split()[:2] == ["old", "live"]
    pairs = ["ab", "bc", "ca", "cd", "de", "ef", "fd", "fg"]
    psembed("refresh", write_edges(tmp_path / "edges.csv", pairs), "--out", out, "--run-id", "new")
    new = latest(out)
    assert [report(out)["refresh"][name] for name in ("start", "new", "retained")] == ["warm", 1, 1]
    assert [report(out)["tested_edges"], report(out)["nights"][-1]["auc"]] == [0, None]
    assert (manifest(new)["space"], manifest(new)["config"]["smooth"]) == (manifest(old)["space"], 0)

    before = {folder: by_id(folder) for folder in (old, new)}
    ids.write_text("007\nc\n7\n")
    with claimed(Run(DiskLocation(out), "busy")):
        assert "working on run busy" in offline("erase", out, "--ids", ids, code=4).stderr
    said = offline("erase", out, "--ids", ids).stderr
    assert "run old: 2 nodes erased" in said
    assert "no run holds 1 of the 3 ids, such as '7'" in said
    for folder, rows in before.items():
        assert by_id(folder) == {node: vector for node, vector in rows.items() if node not in ("007", "c")}
        assert by_id(folder, "state", "u").keys() == by_id(folder).keys()
        assert manifest(folder)["nodes"] == len(rows) - 2
        assert not any(mark in (folder / "report.json").read_text() for mark in ('"007"', '"c"'))
        assert not any(mark in (folder / "report.html").read_text() for mark in (">007<", ">c<"))
    assert len(offline("similar", out, "a", "--run-id", "old").stdout.splitlines()) == 4
    assert not any((out / "checkpoints").iterdir())


@pytest.mark.slow
def test_after_a_plain_run_only_edges_that_came_later_count_as_held_out(psembed, tmp_path):
    out, flags = tmp_path / "out", ("--dim", 16, "--walk-length", 10, "--window", 3)
    edges = write_edges(tmp_path / "edges.csv", GRAPH)
    psembed("run", edges, "--out", out, *flags)
    psembed("refresh", edges, "--out", out)
    figures = report(out)
    assert (figures["tested_edges"], figures["nights"][-1]["auc"]) == (0, None)
    assert {gate["outcome"] for gate in figures["gates"] if gate["name"].startswith("auc")} == {"skipped"}
