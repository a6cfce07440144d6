"""The vectors of `--algorithm ranking`, ranked by the plain dot product as any vector store would."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from psembed.errors import InputError
from psembed.pipeline.algorithms.ranking.spark import Ranking
from psembed.pipeline.algorithms.registry import load_settings
from tests.graphs import communities
from tests.outputs import latest, report
from tests.pipeline.run.test_faults import EARLY_CHECKPOINT, Running

NODES, TOP = 800, 20
GOOD = 0.5  # recall; a run gets about 0.57, and the true groups, ordered by degree, only 0.66
FLAGS = "--algorithm", "ranking", "--dim", 24, "--slices", 2
ALL = np.random.default_rng(0).permutation(communities(NODES, groups=20, degree=24, outside=0.1))
EDGES, UNSEEN = ALL[600:], ALL[:600]


@pytest.fixture(autouse=True)
def without_the_ranker(monkeypatch):
    """It takes longer to fit than these vectors do to train, and has its own tests."""
    monkeypatch.setattr(Ranking, "fits_ranker", False)


def write(path, edges, **columns):
    pq.write_table(pa.table({"src": edges[:, 0], "dst": edges[:, 1]} | columns), path)
    return path


def matrix(out, column, size=NODES, kind=None):
    """By id, with zeros for an id that has no vector."""
    table = pq.read_table(latest(out) / "embeddings", filters=kind and [("type", "=", kind)])
    rows = np.zeros((size, len(table[column][0])))
    rows[table["id"].to_numpy().astype(int)] = table[column].to_pylist()
    return rows


def recall(scores, known, wanted):
    scores = scores.copy()
    scores[tuple(known.T)] = -np.inf
    return np.mean((scores[wanted[:, 0]] >= scores[tuple(wanted.T)][:, None]).sum(axis=1) <= TOP)


def social_recall(out):
    known = np.r_[EDGES, EDGES[:, ::-1], np.tile(np.arange(NODES), (2, 1)).T]
    degrees = np.tile(np.bincount(EDGES.ravel()) * 1.0, (NODES, 1))
    found, popular = (
        recall(scores, known, UNSEEN) for scores in (matrix(out, "source") @ matrix(out, "target").T, degrees)
    )
    assert popular < 0.2
    return found


def manifest(out):
    return json.loads((latest(out) / "manifest.json").read_text())


@pytest.mark.slow
def test_a_social_graph_ranks_well_and_as_well_after_a_warm_refresh_with_new_nodes(psembed, tmp_path):
    out, edges = tmp_path / "out", tmp_path / "edges.parquet"
    psembed("refresh", write(edges, EDGES[(EDGES < NODES - 40).all(axis=1)]), "--out", out, *FLAGS)
    psembed("refresh", write(edges, EDGES), "--out", out)
    figures = report(out)
    assert (figures["refresh"]["start"], figures["refresh"]["new"]) == ("warm", 40)
    assert figures["refresh"]["share_of_cold"] == 0.45
    assert "failed" not in {gate["outcome"] for gate in figures["gates"]}
    assert figures["nights"][-1]["cosine"] > 0.85
    assert not figures["training"]["two_sided"]
    assert manifest(out)["metric"] == "dot"
    assert social_recall(out) > GOOD
    np.testing.assert_allclose(np.linalg.norm(matrix(out, "target")[:, :-1], axis=1), 1, rtol=1e-5)


@pytest.mark.slow
def test_users_and_items_that_share_ids_get_one_column(psembed, tmp_path):
    out, edges = tmp_path / "out", write(tmp_path / "edges.parquet", EDGES[:, ::-1])
    psembed("run", edges, "--out", out, "--src-type", "user", "--dst-type", "item", *FLAGS)
    users, items = (matrix(out, "vector", kind=kind) for kind in ("user", "item"))
    assert manifest(out)["vectors"] == {"vector": "node"}
    assert set(users[np.unique(EDGES[:, 1]), -1]) == {1}
    assert np.corrcoef(items[:, -1], np.log1p(np.bincount(EDGES[:, 0], minlength=NODES)))[0, 1] > 0.99
    assert recall(users @ items.T, EDGES[:, ::-1], UNSEEN[:, ::-1]) > 0.6


@pytest.mark.slow
def test_untyped_ratings_count_a_zero_favour_recent_items_and_never_offer_a_user(psembed, tmp_path):
    """Two items have the same raters. One was rated long ago and highly, the other lately and with zeros."""
    old, new, raters = 2 * NODES, 2 * NODES + 1, np.arange(0, NODES, 4)
    edges = np.r_[EDGES[:, ::-1] + [0, NODES], [[user, item] for item in (old, new) for user in raters]]
    random, counts = np.random.default_rng(0), [len(EDGES), len(raters), len(raters)]
    times = np.repeat([500, 0, 990], counts) + 1_700_000_000 + random.integers(10, size=len(edges))
    out, path = tmp_path / "out", write(tmp_path / "e.parquet", edges, weight=np.repeat([1, 5, 0], counts), time=times)
    psembed("run", path, "--out", out, *FLAGS)
    source, target = (matrix(out, column, new + 1) for column in ("source", "target"))
    users, items = np.unique(edges[:, 0]), np.unique(edges[:, 1])
    assert report(out)["training"]["two_sided"]
    assert "zero_weight" not in report(out)["rows"]["dropped"]
    assert target[new, -1] > target[old, -1]
    assert (source[users] @ target[users].T).max() < (source[users] @ target[items].T).min()


@pytest.mark.exhaustive
def test_a_cold_refresh_is_rotated_onto_the_space_and_keeps_its_last_column(psembed, tmp_path):
    out, edges = tmp_path / "out", write(tmp_path / "edges.parquet", EDGES)
    psembed("refresh", edges, "--out", out, *FLAGS)
    for flags, start in (["--cold"], "aligned"), ([], "warm"):
        psembed("refresh", edges, "--out", out, *flags)
        assert report(out)["refresh"]["start"] == start
        assert set(matrix(out, "source")[:, -1]) == {1}
        assert social_recall(out) > GOOD


@pytest.mark.exhaustive
def test_a_run_resumes_from_its_checkpoint_after_the_only_replica_is_lost(psembed, tmp_path):
    edges, flags = write(tmp_path / "edges.parquet", EDGES), (*FLAGS, "--samples-per-edge", 300)
    psembed("run", edges, "--out", tmp_path / "undisturbed", *flags)
    with Running(edges, tmp_path / "out", *flags, *EARLY_CHECKPOINT) as run:
        run.until_said("saved a checkpoint")
        for server in run.processes("server"):
            server.kill()
        figures = run.finish()
    assert figures["tier"]["reloads"] >= 1
    assert 0 < figures["training"]["resumed_at_round"] < figures["training"]["rounds"]
    assert social_recall(run.out) > social_recall(tmp_path / "undisturbed") - 0.04


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"algorithm": "ranking", "dim": 1}, "needs a --dim of 2"),
        ({"algorithm": "ranking", "smooth": 2}, "ranking would ignore it"),
        ({"popularity": 0}, "--popularity is for --algorithm ranking"),
    ],
)
def test_settings_that_cannot_apply_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        load_settings(given)
