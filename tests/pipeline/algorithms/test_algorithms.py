"""Each algorithm as a user runs it: alone, as a refresh that has to pass the gates, and with a server lost."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.graphs import agreement, communities
from tests.outputs import latest, report, stored_rows, vectors
from tests.pipeline.run.test_faults import EARLY_CHECKPOINT, Running

EDGES = communities(400, degree=16, outside=0.15)
WALKS = "--walk-length", 20, "--window", 5


@pytest.fixture(
    params=[pytest.param("run", marks=pytest.mark.exhaustive), pytest.param("refresh", marks=pytest.mark.slow)]
)
def embed(request, psembed, tmp_path):
    """A refresh follows a night without every tenth row, and names no algorithm. Gives the folder."""

    def make(columns, algorithm, *method, start="warm"):
        out, edges, table = tmp_path / "out", tmp_path / "edges.parquet", pa.table(columns)
        flags = "--algorithm", algorithm, "--dim", 16, *method
        if request.param == "refresh":
            pq.write_table(table.filter(np.arange(len(table)) % 10 > 0), edges)
            psembed("refresh", edges, "--out", out, "--run-id", "one", *flags)
            flags = method[-2:]
        pq.write_table(table, edges)
        psembed(request.param, edges, "--out", out, *flags)
        figures = report(out)
        rows = figures["rows"]
        assert len(table) == rows["read"] == rows["used"] + rows["merged"] + sum(rows["dropped"].values())
        assert {gate["outcome"] for gate in figures["gates"]} == {"passed"}
        stored = stored_rows(latest(out))
        assert len(stored) == rows["used"] + rows["merged"]
        assert stored.held_out.any() == bool(figures["tested_edges"])
        if request.param == "refresh":
            assert figures["refresh"]["start"] == start
            assert figures["nights"][-1]["cosine"] > 0.85
            assert ("auc" in figures["nights"][-1]) == (algorithm != "struc2vec")
        return out

    return make


def ends(edges):
    return {"src": edges[:, 0], "dst": edges[:, 1]}


def test_line(embed):
    out = embed(ends(EDGES) | {"weight": 1.0 + EDGES.sum(axis=1) % 3}, "line", "--samples-per-node", 200)
    ids, matrix = vectors(out)
    assert min(agreement(ids, half) for half in np.split(matrix, 2, axis=1)) > 0.85


def test_metapath2vec(embed):
    """Users share items within their groups. Their ties to cities are noise, and on no path."""
    homes = np.c_[np.arange(400), np.random.default_rng(0).integers(5, size=400)]
    kinds = {"src_type": ["user"] * (len(EDGES) + 400), "dst_type": ["item"] * len(EDGES) + ["city"] * 400}
    method = "metapath2vec", "--metapath", "user,item,user", "--typed-negatives"
    out = embed(ends(np.r_[EDGES, homes]) | kinds, *method, *WALKS)
    assert agreement(*vectors(out)) > 0.85
    assert report(out)["node_types"].keys() == {"user", "item"}
    assert report(out)["rows"]["dropped"]["off_metapath"] == 400


def test_hope(embed):
    """Each edge leads from a group to the next, which one vector a node could not tell from the way back."""
    edges = np.random.default_rng(0).permuted(EDGES, axis=1)
    edges[:, 1] = (edges[:, 1] + 1) % 400
    out = embed(ends(edges), "hope", "--directed", "--svd-tolerance", 0.1, start="aligned")
    assert json.loads((latest(out) / "manifest.json").read_text())["metric"] == "dot"
    table = pq.read_table(latest(out) / "embeddings").sort_by("id")
    source, target = (np.array(table[name].to_pylist()) for name in ("source", "target"))
    scores = source @ target.T
    assert np.mean(scores[tuple(edges.T)] > scores.T[tuple(edges.T)]) > 0.9
    values = np.linalg.svd(scores, compute_uv=False)[:16]
    np.testing.assert_allclose(values, report(out)["training"]["singular_values"], rtol=1e-3)


def test_spectral(embed):
    """A refresh inherits the seed, and so the starting rows."""
    out = embed(ends(EDGES), "spectral", "--seed", 5, "--steps", 6, start="aligned")
    ids, matrix = vectors(out)
    assert agreement(ids, matrix) > 0.9
    np.testing.assert_allclose(np.linalg.norm(matrix, axis=1), 3, rtol=1e-5)
    assert report(out)["nights"][-1].get("cosine", 1) > 0.95


@pytest.mark.slow
def test_spectral_embeds_a_typed_graph(psembed, tmp_path):
    pq.write_table(pa.table(ends(EDGES)), tmp_path / "edges.parquet")
    flags = "--algorithm", "spectral", "--steps", 6, "--dim", 16, "--src-type", "user", "--dst-type", "item"
    psembed("run", tmp_path / "edges.parquet", "--out", tmp_path / "out", *flags)
    assert report(tmp_path / "out")["node_types"].keys() == {"user", "item"}
    assert agreement(*vectors(tmp_path / "out")) > 0.9


@pytest.mark.exhaustive
def test_spectral_is_the_same_to_the_bit_with_any_number_of_workers(psembed, tmp_path):
    pq.write_table(pa.table(ends(communities(20_000))), tmp_path / "edges.parquet")
    found = []
    for workers in 1, 2:
        out = tmp_path / str(workers)
        psembed("run", tmp_path / "edges.parquet", "--out", out, "--algorithm", "spectral", "--workers", workers)
        found.append(pq.read_table(latest(out) / "embeddings").sort_by("id"))
    assert found[0].equals(found[1])


def test_sdne(embed):
    ids, matrix = vectors(embed(ends(EDGES), "sdne", "--passes", 40, start="aligned"))
    assert agreement(ids, matrix) > 0.85
    np.testing.assert_allclose(np.linalg.norm(matrix, axis=1), 3, rtol=1e-4)


def test_struc2vec(embed):
    """Forty stars of nine leaves, four of which are joined in a ring. Each node's role is its id modulo 3."""
    ring = [(1, 4), (4, 7), (7, 10), (10, 1)]
    shape = np.array([(0, leaf) for leaf in (1, 4, 7, 10, 2, 5, 8, 11, 14)] + ring)
    out = embed(ends(np.concatenate([shape + 15 * k for k in range(40)])), "struc2vec", *WALKS)
    assert agreement(*vectors(out), groups=3) > 0.95


def test_temporal(embed):
    """Long ago the nodes were in other groups."""
    random = np.random.default_rng(0)
    edges = np.r_[random.permutation(400)[EDGES], EDGES]
    times = np.r_[random.integers(100, size=len(EDGES)), random.integers(900, 1000, len(EDGES))]
    out = embed(ends(edges) | {"time": 1_700_000_000 + times}, "temporal", *WALKS)
    assert agreement(*vectors(out)) > 0.9


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("algorithm", "moment"),
    [
        ("line", "push: done"),
        ("struc2vec", "degrees: done"),
        ("temporal", "push: done"),
        ("hope", "a checkpoint"),
        ("spectral", "a checkpoint"),
        ("sdne", "a checkpoint"),
    ],
)
def test_a_run_goes_on_after_the_only_copy_is_lost(tmp_path, algorithm, moment):
    pq.write_table(pa.table(ends(EDGES) | {"time": np.arange(len(EDGES)) % 97}), tmp_path / "edges.parquet")
    flags = "--algorithm", algorithm, "--dim", 16, *EARLY_CHECKPOINT
    flags += ("--steps", 300) if algorithm == "spectral" else ()  # or it ends before a server can be killed
    with Running(tmp_path / "edges.parquet", tmp_path / "out", *flags) as run:
        run.until_said(moment)
        for server in run.processes("server"):
            server.kill()
        figures = run.finish()
    assert figures["tier"]["reloads"] >= 1
    assert algorithm != "hope" or figures["training"]["resumed_at_product"] >= 1
    assert algorithm != "spectral" or figures["training"]["resumed_at_step"] >= 1
    assert algorithm != "sdne" or figures["training"]["resumed_at_step"] >= 1
    assert algorithm == "struc2vec" or agreement(*vectors(run.out)) > 0.85
