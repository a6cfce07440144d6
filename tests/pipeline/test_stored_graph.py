"""The commands that need a run's edges, on a run of several ranges whose input is gone."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import psembed as api
from psembed.pipeline import erase
from psembed.runs import layout
from psembed.runs.layout import Run
from psembed.runs.storage import DiskLocation
from psembed.spark_jobs.graph import build
from tests.graphs import communities
from tests.outputs import latest, stored_rows, write_edges

pytestmark = pytest.mark.slow

LEAF = 300  # whose only neighbour is node 0
EDGES = np.r_[[edge for edge in communities(300, degree=12, outside=0.1) if edge[0] != edge[1]], [[0, LEAF]]]
ERASED = {"0", "7"}


@pytest.fixture(scope="module")
def made(spark, standing, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "RANGE_ROWS", 3000)
        edges = write_edges(folder / "edges.csv", EDGES)
        api.embed(edges, folder / "out", algorithm="spectral", dim=16, steps=6, ps=standing.address)
    edges.unlink()
    return folder / "out"


@pytest.fixture
def out(made, tmp_path):
    (tmp_path / "ids").write_text("".join(f"{node}\n" for node in sorted(ERASED, reverse=True)))
    return shutil.copytree(made, tmp_path / "out")


def pairs_in(folder):
    rows = stored_rows(folder)
    return sorted(zip(rows.src.astype(int), rows.dst.astype(int), strict=True))


@pytest.mark.parametrize("storage", ["disk", "hadoop"])
def test_an_erased_node_leaves_a_gap_that_every_command_bears(psembed, offline, remote, out, tmp_path, storage):
    root = tmp_path if storage == "disk" else remote.wasb
    files = sorted(latest(out).rglob("*.parquet"))
    indexes = pd.read_parquet(latest(out) / "nodes").set_index("id")["index"]
    assert len(json.loads((latest(out) / "manifest.json").read_text())["graph"]["bounds"]) > 3
    assert pairs_in(latest(out)) == sorted(map(tuple, EDGES))

    offline("erase", f"{root}/out", "--ids", tmp_path / "ids")
    left = EDGES[~np.isin(EDGES.astype(str), list(ERASED)).any(axis=1)]
    assert pairs_in(latest(out)) == sorted(map(tuple, left))
    assert sorted(latest(out).rglob("*.parquet")) == files
    assert pd.read_parquet(latest(out) / "nodes").set_index("id")["index"].equals(indexes.drop(list(ERASED)))
    assert offline("verify", out).stdout.endswith("whole, and holds none of the 2 erased ids\n")

    linked = set(left.astype(str).ravel())
    psembed("key-nodes", f"{root}/out", "--by", "reach", "--top", 400, "--to", tmp_path / "reach")
    assert set(pd.read_parquet(tmp_path / "reach").id) == linked
    pd.DataFrame({"id": range(1, 200), "topic": np.arange(1, 200) % 8}).to_csv(tmp_path / "labels.csv", index=False)
    psembed("tune", f"{root}/out", tmp_path / "labels.csv", "--label", "topic", "--out", f"{root}/tuned")
    tuned = latest(tmp_path / "tuned")
    assert pairs_in(tuned) == pairs_in(latest(out))
    before, after = (pd.read_parquet(folder / "embeddings").set_index("id").vector for folder in (latest(out), tuned))
    np.testing.assert_allclose(after[str(LEAF)], before[str(LEAF)], atol=1e-5)
    assert np.abs(np.stack(after[before.index]) - np.stack(before)).max() > 0.01


def test_circles_and_fit_know_the_edges(psembed, offline, out, tmp_path):
    (tmp_path / "egos").write_text("5\n")
    psembed("circles", out, "--egos", tmp_path / "egos", "--to", tmp_path / "circles")
    assert set(pd.read_parquet(tmp_path / "circles").node.astype(int)) == {*EDGES[(EDGES == 5).any(axis=1)].ravel()} - {
        5
    }
    said = offline("fit", out, write_edges(tmp_path / "log.csv", EDGES[::2]), code=2).stderr
    assert "every example is an edge that run" in said


def test_a_table_of_indexes_in_cells_cleans_itself_and_an_interrupted_erasure_is_finished(
    offline, spark, out, tmp_path, monkeypatch
):
    run = Run.published(DiskLocation(out))
    (run.folder / "lists").make_folder()
    pd.DataFrame({"related": [list(range(301))]}).to_parquet(latest(out) / "lists/part-00000-a.parquet")
    manifest = run.manifest()
    manifest.files = layout.seal(run.folder)
    manifest.save(run.manifest_file)
    assert "does not know" in offline("erase", out, "--ids", tmp_path / "ids", code=2).stderr

    def without(indexes, rows):
        return rows.set_column(0, "related", [[np.setdiff1d(own, indexes) for own in rows["related"].to_pylist()]])

    def interrupted(self, target, move=DiskLocation.move_over):
        if target.path.parent.name == "nodes":
            raise KeyboardInterrupt
        move(self, target)

    monkeypatch.setitem(erase.CLEANERS, "lists", without)
    with monkeypatch.context() as patch:
        patch.setattr(DiskLocation, "move_over", interrupted)
        offline("erase", out, "--ids", tmp_path / "ids", code=130)
    offline("erase", out, "--ids", tmp_path / "ids")
    related = pd.read_parquet(latest(out) / "lists").related[0]
    assert related.tolist() == pd.read_parquet(latest(out) / "nodes")["index"].tolist()
    assert len(related) == 299
