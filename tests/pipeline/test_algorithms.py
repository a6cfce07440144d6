"""Each algorithm as a user runs it: a first night, and a refresh that has to pass the gates."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.graphs import agreement, communities
from tests.pipeline.outputs import latest, report, vectors

EDGES = communities(400, degree=16, outside=0.15)
WALKS = "--walk-length", 20, "--window", 5

pytestmark = pytest.mark.exhaustive


@pytest.fixture
def nights(psembed, tmp_path):
    """Refreshes without every twentieth row, then with all of them and no flag of the method. Gives the folder."""

    def run(columns, *method, start="warm"):
        out, table = tmp_path / "out", pa.table(columns)
        for name, rows, flags in ("one", np.arange(len(table)) % 20 > 0, ("--dim", 16, *method)), ("two", None, ()):
            pq.write_table(table if rows is None else table.filter(rows), tmp_path / f"{name}.parquet")
            psembed("refresh", tmp_path / f"{name}.parquet", "--out", out, "--run-id", name, *flags)
        figures = report(out)
        assert figures["refresh"]["start"] == start
        assert {gate["outcome"] for gate in figures["gates"]} == {"passed"}
        assert figures["nights"][-1]["cosine"] > 0.85
        rows = figures["rows"]
        assert len(table) == rows["read"] == rows["used"] + rows["merged"] + sum(rows["dropped"].values())
        return out

    return run


def ends(edges):
    return {"src": edges[:, 0], "dst": edges[:, 1]}


def test_line(nights):
    out = nights(ends(EDGES) | {"weight": 1.0 + EDGES.sum(axis=1) % 3}, "--algorithm", "line")
    ids, matrix = vectors(out)
    assert min(agreement(ids, half) for half in np.split(matrix, 2, axis=1)) > 0.85
    assert report(out)["training"]["share_of_cold"] < 0.5


def test_metapath2vec(nights):
    """Users share items within their groups. Their ties to cities are noise, and on no path."""
    homes = np.c_[np.arange(400), np.random.default_rng(0).integers(5, size=400)]
    kinds = {"src_type": ["user"] * (len(EDGES) + 400), "dst_type": ["item"] * len(EDGES) + ["city"] * 400}
    method = "--algorithm", "metapath2vec", "--metapath", "user,item,user", "--typed-negatives"
    out = nights(ends(np.r_[EDGES, homes]) | kinds, *method, *WALKS)
    assert agreement(*vectors(out)) > 0.85
    assert report(out)["node_types"].keys() == {"user", "item"}
    assert report(out)["rows"]["dropped"]["off_metapath"] > 360  # the rest are held out


def test_hope(nights):
    """Each edge leads from a group to the next, which one vector a node could not tell from the way back."""
    edges = np.random.default_rng(0).permuted(EDGES, axis=1)
    edges[:, 1] = (edges[:, 1] + 1) % 400
    out = nights(ends(edges), "--algorithm", "hope", "--directed", "--svd-tolerance", 0.1, start="aligned")
    assert json.loads((latest(out) / "manifest.json").read_text())["metric"] == "dot"
    table = pq.read_table(latest(out) / "embeddings").sort_by("id")
    source, target = (np.array(table[name].to_pylist()) for name in ("source", "target"))
    scores = source @ target.T
    assert np.mean(scores[tuple(edges.T)] > scores.T[tuple(edges.T)]) > 0.9
    values = np.linalg.svd(scores, compute_uv=False)[:16]
    np.testing.assert_allclose(values, report(out)["training"]["singular_values"], rtol=1e-3)


def test_struc2vec(nights):
    """Forty stars of nine leaves, four of which are joined in a ring. Each node's role is its id modulo 3."""
    ring = [(1, 4), (4, 7), (7, 10), (10, 1)]
    shape = np.array([(0, leaf) for leaf in (1, 4, 7, 10, 2, 5, 8, 11, 14)] + ring)
    out = nights(ends(np.concatenate([shape + 15 * k for k in range(40)])), "--algorithm", "struc2vec", *WALKS)
    assert agreement(*vectors(out), groups=3) > 0.95
    assert "auc" not in {gate["name"] for gate in report(out)["gates"]}


def test_temporal(nights):
    """Long ago the nodes were in other groups."""
    random = np.random.default_rng(0)
    edges = np.r_[random.permutation(400)[EDGES], EDGES]
    times = np.r_[random.integers(100, size=len(EDGES)), random.integers(900, 1000, len(EDGES))]
    out = nights(ends(edges) | {"time": 1_700_000_000 + times}, "--algorithm", "temporal", *WALKS)
    assert agreement(*vectors(out)) > 0.9
