"""What earlier releases stored opens whole, through the commands. `stored/README.md` describes the files."""

import csv
import gzip
import json
import re
import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from psembed import load
from psembed.runs.erased import Erased
from psembed.runs.storage import DiskLocation
from tests.outputs import latest, report

STORED = Path(__file__).with_name("stored")  # inputs are read from here, since Spark's JVM has its own working folder
EXPECTED = json.loads((STORED / "expected.json").read_text())
LATER = json.loads((STORED / "expected_138f27b.json").read_text())
FOURTH = json.loads((STORED / "run_4/expected.json").read_text())
RUNS = {f"run_2/{name}": run for name, run in EXPECTED["runs"].items()} | LATER["runs"]
CHECKPOINTS = EXPECTED["checkpoints"] | LATER["checkpoints"]
FITTED = ["ranker_1/shop", "ranker_1/friends"]
RECALL_LOST = 0.003  # at most


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_but(quick, names):
    return [name if name == quick else slow(name) for name in names]


def arguments(line):
    return line.replace("inputs/", f"{STORED}/inputs/").split()


def vectors_in(folder, table="embeddings"):
    """By the keys that `export` gives them."""
    rows = pq.read_table(Path(folder, table)).to_pylist()
    return {":".join(str(row[name]) for name in ("type", "id") if name in row): row["vector"] for row in rows}


def mean_cosine(old, new):
    a, b = (np.array([vectors[key] for key in sorted(old.keys() & new.keys())]) for vectors in (old, new))
    return np.mean((a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))


def recall(out, picks):
    """The mean share of a source's unseen edges that are among `picks(source)`."""
    unseen = defaultdict(set)
    with gzip.open(RUNS[out]["test"], "rt") as file:
        for source, target in list(csv.reader(file))[1:]:
            unseen[source].add(target)
            if out == "ranker_1/friends":
                unseen[target].add(source)
    return np.mean([len(targets.intersection(picks(source))) / len(targets) for source, targets in unseen.items()])


def recommended(offline, out, *flags):
    offline("recommend", out, *flags, "--to", "picks")
    picks = defaultdict(list)
    for row in pq.read_table("picks").to_pylist():
        picks[row["src"]].append(row["dst"])
    return picks


def files_naming(out, node):
    def names(file):
        if file.suffix == ".parquet":
            return any(node in column.to_pylist() for column in pq.read_table(file).columns)
        return re.search(rf"[\"'>]{node}[\"'<]".encode(), file.read_bytes())

    return [file for file in Path(out).rglob("*") if file.is_file() and names(file)]


@pytest.mark.parametrize("out", RUNS)
def test_runs_are_listed_verified_and_searched_as_the_release_did(offline, stored, out):
    expected = RUNS[out]
    offline("verify", out)
    listed = map(json.loads, offline("runs", out, "--json").stdout.splitlines())
    for now, then in zip(listed, expected["listed"], strict=True):
        assert {key: now[key] for key in then} == then
    assert offline("similar", out, *expected["query"].split(), "--top", 5).stdout.splitlines() == expected["similar"]


@pytest.mark.parametrize("out", ["run_1", *RUNS])
def test_export_gives_the_stored_vectors(offline, stored, out):
    for run in Path(out, "runs").iterdir():
        offline("export", out, "--run-id", run.name, "--to", f"{run.name}.txt")
        _, *lines = map(str.split, Path(f"{run.name}.txt").read_text().splitlines())
        expected = vectors_in(run)
        assert sorted(key for key, *_ in lines) == sorted(expected)
        for key, *numbers in lines:
            np.testing.assert_allclose(np.array(numbers, float), expected[key], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("out", LATER["runs"])
def test_a_loaded_run_has_the_stored_vectors_and_names(stored, out):
    expected = RUNS[out]["loaded"]
    run = load(out)
    rows = pq.read_table(latest(Path(out)) / "embeddings").to_pylist()
    assert len(run) == len(rows)
    for row in rows:
        np.testing.assert_allclose(run.vector(row["id"], type=row.get("type")), row["vector"], atol=1e-6)
    found = run.similar(expected["node"], 5, type=expected["type"], among=expected["type"] and "item")
    for match, then in zip(found, expected["similar"], strict=True):
        assert list(match) == pytest.approx(then, abs=1e-3)


@pytest.mark.parametrize("name", FOURTH["picks"])
def test_a_run_of_format_4_is_whole_and_gives_its_picks(offline, stored, name):
    out = Path("run_4", name)
    offline("verify", out)
    run = load(out)
    for node, expected in FOURTH["picks"][name].items():
        for match, then in zip(run.recommend(node, 5), expected, strict=True):
            assert [match.id, match.score] == pytest.approx(then, abs=1e-3)


@pytest.mark.parametrize("out", slow_but("run_3/features", LATER["runs"]))
def test_new_nodes_get_the_vectors_that_the_release_gave(offline, spark, stored, out):
    offline("infer", out, *arguments(RUNS[out]["infer"]), "--to", "new")
    inferred = vectors_in(".", "new")
    assert inferred.keys() == RUNS[out]["inferred"].keys()
    for key, vector in RUNS[out]["inferred"].items():
        assert np.linalg.norm(np.subtract(inferred[key], vector)) < 0.1 * np.linalg.norm(vector)


@pytest.mark.parametrize("by", [slow("ranker"), "vectors"])
@pytest.mark.parametrize("out", FITTED)
def test_a_loaded_ranker_keeps_its_recall(stored, out, by):
    run = load(out)
    found = recall(out, lambda source: [match.id for match in run.recommend(source, 20, by=by)])
    assert found >= RUNS[out]["recall"][by] - RECALL_LOST


@pytest.mark.slow
@pytest.mark.parametrize("by", ["ranker", "vectors"])
@pytest.mark.parametrize("out", FITTED)
def test_the_command_keeps_a_stored_rankers_recall(offline, spark, stored, out, by):
    picks = recommended(offline, out, "--top", 20, "--by", by)
    assert recall(out, picks.__getitem__) >= RUNS[out]["recall"][by] - RECALL_LOST


@pytest.mark.slow
@pytest.mark.parametrize(
    ("out", "flags"), [("ranker_1/follows", "--by ranker"), ("run_3/spectral", "--edges inputs/monday.csv")]
)
def test_a_small_run_recommends_new_neighbours_in_a_nodes_community(offline, spark, stored, out, flags):
    """A node's community is its number modulo 3."""
    picks = recommended(offline, out, "--top", 2, *arguments(flags))
    pairs = {(source, target) for source in picks for target in picks[source]}
    assert len(pairs) >= 2 * 31
    assert not pairs & set(map(tuple, csv.reader(Path("inputs/monday.csv").read_text().splitlines())))
    assert np.mean([int(source[1:]) % 3 == int(target[1:]) % 3 for source, target in pairs]) > 0.7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("out", "node", "other"),
    [("run_3/features", "n3", "n0"), ("ranker_1/shop", "i12", "u0"), ("ranker_1/friends", "p16", "p0")],
)
def test_a_node_is_erased_from_stored_runs(offline, stored, out, node, other):
    assert files_naming(out, node)
    nodes = len(load(out))
    Path("ids.txt").write_text(f"{node}\n")
    offline("erase", out, "--ids", Path("ids.txt").absolute())
    offline("verify", out)
    assert not files_naming(out, node)
    run = load(out)
    assert len(run) == nodes - 1
    assert node not in run
    assert len(run.recommend(other, 5)) == 5


def test_a_stored_list_of_erased_nodes_keeps_them_out():
    erased = Erased.of(DiskLocation(STORED / "erased_1"))
    ids = pa.array(["n3", "Zoë", "Zoe", "12", "12"])
    assert erased.holds(ids, pa.array(["user"] * 4 + ["item"])).tolist() == [True, True, False, False, True]
    assert erased.holds(pa.array([12, 13]), "item").tolist() == [True, False]


def test_a_later_attempt_on_yarn_fails_as_the_stored_note_says(psembed, stored, monkeypatch):
    monkeypatch.setenv("CONTAINER_ID", "container_e03_1700000000000_0001_02_000001")
    assert "attempt 1 " in psembed(*arguments("run inputs/monday.csv --out failure_1"), code=2).stderr


def test_runs_are_rolled_back_and_pruned(offline, stored):
    out = Path("run_2/plain")
    offline("rollback", out)
    assert latest(out).name == "monday"
    offline("rollback", out, "--to", "tuesday")
    assert offline("prune", out, "--keep", 1).stdout == "monday\n"
    assert [run.name for run in (out / "runs").iterdir()] == ["tuesday"]


@pytest.mark.parametrize("out", [out for out in RUNS if out != "run_3/tuned"])
def test_the_command_that_made_a_run_still_means_the_same_settings(psembed, stored, out):
    again = psembed(*RUNS[out]["command"].split(), "--out", out)
    assert "published already" in again.stderr


TYPES = "--src-type user --dst-type item"
WARM = {"start": "warm", "previous": "monday"}


@pytest.mark.parametrize(
    ("folder", "given", "turnover"),
    [
        ("run_2/plain", "inputs/wednesday.csv", WARM | {"previous": "tuesday", "new": 1, "departed": 0, "retained": 1}),
        slow("run_2/typed", f"inputs/ratings.csv {TYPES}", WARM | {"new": 0}),
        slow("run_2/hope", "inputs/tuesday.csv", {"previous": "monday", "new": 1, "retained": 1}),
        slow("run_2/mf", f"inputs/ratings.csv {TYPES}", {"previous": "monday", "new": 0}),
        slow(
            "run_3/features",
            "inputs/wednesday.csv --features inputs/nodes.csv",
            WARM | {"previous": "tuesday", "new": 1, "retained": 1},
        ),
        slow("run_4/plain", "inputs/wednesday.csv", WARM | {"previous": "tuesday", "new": 1, "retained": 1}),
        slow("run_3/spectral", "inputs/tuesday.csv", {"previous": "monday", "new": 1, "retained": 1}),
        slow(
            "ranker_1/shop",
            f"inputs/shop.csv.gz inputs/new_shop.csv {TYPES} --features item=inputs/items.csv",
            WARM | {"new": 1},
        ),
        slow("ranker_1/friends", "inputs/friends.csv.gz inputs/new_friends.csv", WARM | {"new": 1}),
    ],
    ids=lambda value: value if value in list(RUNS) else "",
)
def test_a_refresh_follows_a_stored_run(psembed, stored, folder, given, turnover):
    out = Path(folder)
    old = latest(out)
    psembed("refresh", *arguments(given), "--out", out, "--run-id", "next", "--workers", 1)
    assert latest(out).name == "next"
    assert {key: report(out)["refresh"][key] for key in turnover} == turnover
    then, now = (json.loads((run / "manifest.json").read_text()) for run in (old, latest(out)))
    assert [now[key] for key in ("space", "dim", "metric")] == [then[key] for key in ("space", "dim", "metric")]
    before, after = vectors_in(old), vectors_in(latest(out))
    assert before.keys() <= after.keys()
    assert mean_cosine(before, after) > 0.9
    if turnover.get("retained"):
        np.testing.assert_allclose(after["n35"], before["n35"], atol=1e-6)
    if folder in FITTED:
        run = load(out)
        found = recall(folder, lambda source: [match.id for match in run.recommend(source, 20)])
        assert found > RUNS[folder]["recall"]["vectors"]


@pytest.mark.parametrize("name", slow_but("node2vec", CHECKPOINTS))
def test_training_resumes_from_a_stored_checkpoint(psembed, stored, name):
    out, expected = Path("checkpoint_1", name), CHECKPOINTS[name]
    command, edges, *flags = expected["command"].split()
    if name == "ranking":  # its low ratings counted as edges
        again = psembed(command, STORED / edges, *flags, "--out", shutil.copytree(out, "copy"))
        assert "training starts again" in again.stderr
        flags += ["--dislike", "none"]
    psembed(command, STORED / edges, *flags, "--out", out)
    assert expected["training"].items() <= report(out)["training"].items()
    finished = vectors_in(latest(out))
    assert finished.keys() == expected["vectors"].keys()
    assert mean_cosine(expected["vectors"], finished) > 0.98


@pytest.mark.slow
def test_a_stored_release_resumes_with_its_trials_scores(psembed, stored):
    flags = "--run-id monday --dim 8 --walk-length 10 --walks-per-node 4 --workers 1"
    psembed("refresh", STORED / "inputs/friends.csv.gz", *flags.split(), "--out", "checkpoint_2/release")
    figures = report(Path("checkpoint_2/release"))
    assert (figures["training"]["resumed_at_round"], figures["training"]["rounds"]) == (33, 38)
    assert (figures["tested_edges"], figures["nights"][-1]["auc"]) == (260, 0.8436674050874646)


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
