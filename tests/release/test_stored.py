"""What earlier releases stored opens whole, through the commands. `stored/README.md` describes the files."""

import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.outputs import latest, report

STORED = Path(__file__).with_name("stored")  # inputs are read from here, since Spark's JVM has its own working folder
EXPECTED = json.loads((STORED / "expected.json").read_text())


def vectors_in(folder):
    """By the keys that `export` gives them."""
    rows = pq.read_table(Path(folder, "embeddings")).to_pylist()
    return {":".join(str(row[name]) for name in ("type", "id") if name in row): row["vector"] for row in rows}


def mean_cosine(old, new):
    a, b = (np.array([vectors[key] for key in sorted(old.keys() & new.keys())]) for vectors in (old, new))
    return np.mean((a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))


@pytest.mark.parametrize("name", EXPECTED["runs"])
def test_runs_are_listed_and_searched_as_the_release_did(offline, stored, name):
    out, expected = f"run_2/{name}", EXPECTED["runs"][name]
    listed = map(json.loads, offline("runs", out, "--json").stdout.splitlines())
    for now, then in zip(listed, expected["listed"], strict=True):
        assert {key: now[key] for key in then} == then
    assert offline("similar", out, *expected["query"].split(), "--top", 5).stdout.splitlines() == expected["similar"]


@pytest.mark.parametrize("out", ["run_1", *(f"run_2/{name}" for name in EXPECTED["runs"])])
def test_export_gives_the_stored_vectors(offline, stored, out):
    for run in Path(out, "runs").iterdir():
        offline("export", out, "--run-id", run.name, "--to", f"{run.name}.txt")
        _, *lines = map(str.split, Path(f"{run.name}.txt").read_text().splitlines())
        expected = vectors_in(run)
        assert sorted(key for key, *_ in lines) == sorted(expected)
        for key, *numbers in lines:
            np.testing.assert_allclose(np.array(numbers, float), expected[key], rtol=1e-5, atol=1e-6)


def test_runs_are_rolled_back_and_pruned(offline, stored):
    out = Path("run_2/plain")
    offline("rollback", out)
    assert latest(out).name == "monday"
    offline("rollback", out, "--to", "tuesday")
    assert offline("prune", out, "--keep", 1).stdout == "monday\n"
    assert [run.name for run in (out / "runs").iterdir()] == ["tuesday"]


@pytest.mark.parametrize("name", EXPECTED["runs"])
def test_the_command_that_made_a_run_still_means_the_same_settings(psembed, stored, name):
    again = psembed(*EXPECTED["runs"][name]["command"].split(), "--out", f"run_2/{name}")
    assert "published already" in again.stderr


@pytest.mark.parametrize(
    ("name", "edges", "turnover"),
    [
        ("plain", "wednesday", {"start": "warm", "previous": "tuesday", "new": 1, "departed": 0, "retained": 1}),
        pytest.param("typed", "ratings", {"start": "warm", "previous": "monday", "new": 0}, marks=pytest.mark.slow),
        pytest.param("hope", "tuesday", {"previous": "monday", "new": 1, "retained": 1}, marks=pytest.mark.slow),
        pytest.param("mf", "ratings", {"previous": "monday", "new": 0}, marks=pytest.mark.slow),
    ],
)
def test_a_refresh_follows_a_stored_run(psembed, stored, name, edges, turnover):
    out = Path("run_2", name)
    old = latest(out)
    types = ("--src-type", "user", "--dst-type", "item") if edges == "ratings" else ()
    psembed("refresh", STORED / f"inputs/{edges}.csv", *types, "--out", out, "--run-id", "next", "--workers", 1)
    assert latest(out).name == "next"
    assert {key: report(out)["refresh"][key] for key in turnover} == turnover
    then, now = (json.loads((run / "manifest.json").read_text()) for run in (old, latest(out)))
    assert [now[key] for key in ("space", "dim", "metric")] == [then[key] for key in ("space", "dim", "metric")]
    before, after = vectors_in(old), vectors_in(latest(out))
    assert before.keys() <= after.keys()
    assert mean_cosine(before, after) > 0.9
    if name == "plain":
        np.testing.assert_allclose(after["n35"], before["n35"], atol=1e-6)


@pytest.mark.parametrize("name", ["skipgram", *(pytest.param(name, marks=pytest.mark.slow) for name in ("hope", "mf"))])
def test_training_resumes_from_a_stored_checkpoint(psembed, stored, name):
    out, expected = Path("checkpoint_1", name), EXPECTED["checkpoints"][name]
    command, edges, *flags = expected["command"].split()
    psembed(command, STORED / edges, *flags, "--out", out)
    assert expected["training"].items() <= report(out)["training"].items()
    finished = vectors_in(latest(out))
    assert finished.keys() == expected["vectors"].keys()
    assert mean_cosine(expected["vectors"], finished) > 0.98


@pytest.mark.parametrize("kind", EXPECTED["models"])
def test_a_stored_model_gives_the_probabilities_that_it_gave(offline, spark, stored, kind):
    examples = STORED / "inputs/candidates.csv"
    offline("predict", "run_2/plain", examples, "--model", f"model_1/{kind}.json", "--to", "p.parquet")
    given = {f"{row['src']} {row['dst']}": row["probability"] for row in pq.read_table("p.parquet").to_pylist()}
    assert given == pytest.approx(EXPECTED["models"][kind], abs=1e-5)


def test_a_coordinator_starts_from_a_stored_state(offline, serve, stored):
    state = Path("coordinator_1.json")
    before = json.loads(state.read_text())
    shown = offline("status", "--ps", serve("coordinator", "--state", state, "--dead-after", "3600")).stdout
    assert all(server["name"].partition("/")[0] in shown for server in before["servers"])
    assert before["jobs"][0]["name"] in shown
    assert "counts, graph, vectors" in shown
    after = json.loads(state.read_text())
    assert [after[part] for part in ("servers", "jobs", "stores")] == [before[p] for p in ("servers", "jobs", "stores")]
