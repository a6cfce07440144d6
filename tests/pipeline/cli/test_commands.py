"""`run`, `walk`, `train` and `plan`, on real Spark and real servers."""

import json
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import psembed as api
from psembed.pipeline.algorithms.registry import load_settings
from psembed.runs.layout import Run
from psembed.runs.locks import claimed
from psembed.runs.storage import DiskLocation
from tests.graphs import communities, new_slices
from tests.outputs import check_smoothing, communities_found, latest, report, vectors, write_edges

QUICK = "--dim", 32, "--walk-length", 20, "--window", 5


@pytest.fixture
def edges(tmp_path):
    return write_edges(tmp_path / "edges.csv", communities(800, outside=0.15))


def test_a_run_is_published_whole_and_a_failed_one_leaves_it_in_place(psembed, edges, tmp_path, tier):
    out = tmp_path / "out [1] *"
    flags = "--q", 0.5, "--checkpoint-seconds", 0.2, "--slices", 2
    psembed("run", edges, "--out", out, "--run-id", "first", *QUICK, *flags)
    assert communities_found(out) > 0.9
    folder, figures = out / "runs/first", report(out)
    assert (out / "LATEST").read_text() == "first\n"
    assert pq.read_table(folder / "embeddings").schema.field("vector").type.value_type == pa.float32()
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["format"], manifest["metric"], manifest["vectors"]) == (4, "cosine", {"vector": "node"})
    assert load_settings(manifest["config"]).q == 0.5
    assert (figures["nodes"], figures["edges"]) == (800, len(communities(800, outside=0.15)))
    assert list(figures["stages"]) == ["ingest", "push", "train", "export", "store", "check"]
    assert all(stage["seconds"] > 0 for stage in figures["stages"].values())
    training = figures["training"]
    assert (training["tokens"], training["peak_sessions"], training["rounds"]) == (160_000, 2, 2)
    assert 2 * 2 * 42 < figures["stages"]["train"]["bytes_by_call"]["Train"] / training["tokens"] < 200
    check_smoothing(folder, communities(800, outside=0.15))
    assert min(pq.read_table(folder / "state")["history_u"].to_pylist()) > 0.3

    failed = psembed("run", edges, "--out", out, "--run-id", "second", *QUICK, "--learning-rate", 1e30, code=3)
    assert failed.stderr.splitlines()[-1].startswith("psembed: training diverged")
    assert not any((out / "checkpoints").iterdir())
    assert list((out / "runs").iterdir()) == [latest(out)] == [folder]
    assert not tier.status().map.stores

    (out / "LATEST").unlink()  # as if the first had been killed just before switching it
    again = psembed("run", edges, "--out", out, "--run-id", "first", *QUICK, "--q", 0.5)
    assert "published already" in again.stderr
    assert latest(out) == folder
    assert "differs in: q" in psembed("run", edges, "--out", out, "--run-id", "first", *QUICK, code=2).stderr
    with claimed(Run(DiskLocation(out), "third")):
        assert "another process" in psembed("run", edges, "--out", out, "--run-id", "third", code=4).stderr


@pytest.mark.parametrize("folder", ["runs", "checkpoints"])
def test_the_users_own_folders_are_never_cleared(psembed, edges, tmp_path, folder):
    (tmp_path / folder / "exp1").mkdir(parents=True)
    (tmp_path / folder / "exp1/weights").write_text("precious")
    assert "not psembed's" in psembed("run", edges, "--out", tmp_path, "--run-id", "exp1", code=2).stderr
    assert (tmp_path / folder / "exp1/weights").read_text() == "precious"


@pytest.mark.slow
def test_walk_and_train_apart_learn_what_run_does(psembed, standing, edges, tmp_path):
    api.walk(edges, tmp_path / "walks", walk_length=20, ps=standing.address)
    walks = pq.read_table(tmp_path / "walks")
    assert (walks.column_names, len(walks)) == (["walk"], 8000)
    assert "exists" in psembed("walk", edges, "--out", tmp_path / "walks", code=2).stderr
    psembed("train", tmp_path / "walks", "--out", tmp_path / "out", "--dim", 32, "--checkpoint-seconds", 0.2)
    assert communities_found(tmp_path / "out") > 0.9
    assert [report(tmp_path / "out")["training"][name] for name in ("tokens", "rounds")] == [160_000, 2]


@pytest.mark.slow
def test_train_takes_ragged_sequences_and_leaves_out_ids_that_it_cannot_train(spark, standing, tmp_path):
    big = 2**63 - 1
    walks = pa.table({"walk": [[big, -1], [5], [1, 2, 3] * 400, [2]]})
    table = api.train(walks, tmp_path / "out", dim=5, ps=standing.address)
    assert sorted(table["id"].to_pylist()) == sorted(vectors(tmp_path / "out")[0]) == [-1, 1, 2, 3, big]
    figures = report(tmp_path / "out")
    assert (figures["nodes_left_out"], figures["rows"]["dropped"]) == (1, {"too_short": 2})
    assert figures["training"]["tokens"] == 1202


@pytest.mark.slow
def test_ids_come_out_as_they_went_in(psembed, offline, tmp_path):
    ids = ["007", "7", "nan", "NA", "null", "New York", "北京", "Doe, J.", "9007199254740993", "-1", "=1+1"]
    edges = write_edges(tmp_path / "edges.csv", [(f'"{a}"', f'"{b}"') for a, b in pairwise(ids)] + [("z", "z")])
    psembed("run", edges, "--out", tmp_path / "out", "--directed", "--dim", 3)
    found, matrix = vectors(tmp_path / "out")
    assert sorted(found) == sorted(ids)
    assert np.isfinite(matrix).all()
    assert [report(tmp_path / "out")[name] for name in ("sinks", "nodes_left_out")] == [1, 1]
    assert len(offline("similar", tmp_path / "out", "--top", 50, "--", "-1").stdout.splitlines()) == len(ids) - 1


@pytest.mark.slow
def test_one_edge_between_two_id_spaces_embeds(psembed, tmp_path):
    edges, largest = tmp_path / "edges.parquet", 2**64 - 1
    pq.write_table(pa.table({end: pa.array([largest], pa.uint64()) for end in ("src", "dst")}), edges)
    psembed("run", edges, "--out", tmp_path / "out", "--src-type", "user", "--dst-type", "item")
    for table in ("embeddings", "state"):
        rows = pq.read_table(latest(tmp_path / "out") / table).to_pylist()
        assert sorted((row["type"], row["id"]) for row in rows) == [("item", largest), ("user", largest)]


@pytest.mark.exhaustive
def test_a_star_of_two_million_leaves_embeds(psembed, tmp_path):
    leaves, out = 2_000_000, tmp_path / "out"
    pq.write_table(pa.table({"src": np.zeros(leaves, int), "dst": np.arange(1, leaves + 1)}), tmp_path / "star.parquet")
    short = "--dim", 4, "--walk-length", 3, "--walks-per-node", 1
    psembed("run", tmp_path / "star.parquet", "--out", out, "--p", 0.5, "--q", 2, *short)
    assert report(out)["hubs"][0] == {"id": 0, "neighbours": leaves}
    values = pq.read_table(latest(out) / "embeddings")["vector"].combine_chunks().flatten().to_numpy()
    assert len(values) == 4 * (leaves + 1)
    assert np.isfinite(values).all()


@pytest.mark.slow
def test_plan_says_what_it_understood_and_run_refuses_what_cannot_fit(offline, spark, tmp_path, monkeypatch):
    path = tmp_path / "edges.csv"
    path.write_text("Source,Target,Label,Weight\na,b,x,1\na,b,x,2\na,c,x,1\nc,c,x,1\n")
    said = offline("plan", path, "--directed").stdout
    assert api.plan(path, directed=True).partition("memory:")[0] == said.partition("memory:")[0]
    for part in (
        "src = Source",
        "rows: 4 read: 2 used, 1 merged, 1 dropped (self loop)",
        "'a' (2)",
        "sinks: 2",
        "memory:",
    ):
        assert part in said
    monkeypatch.setattr("psembed.psserver.launcher.local_capacity", lambda *_: 2**20)
    refused = offline("run", path, "--out", tmp_path / "out", code=2).stderr
    assert "the job does not fit" in refused
    assert "push" not in refused.replace("(push", "")


def test_bad_input_is_one_message(psembed, tmp_path):
    (tmp_path / "edges.csv").write_text("src,dst,weight\na,b,1\na,c,-1\n")
    (message,) = psembed("run", tmp_path / "edges.csv", "--out", tmp_path / "out", code=2).stderr.splitlines()
    assert "a,c,-1" in message
    assert "--bad-rows drop" in message


def test_status_shows_servers_jobs_and_partitions(offline, standing, job):
    new_slices(job, 1000).read(np.arange(3))
    shown = offline("status", "--ps", standing.address).stdout
    assert all(str(server.pid) in shown for server in standing.servers)
    assert shown.count(job.name) == 3
    assert shown.count("whole") == 2
