"""`circles` and `key-nodes` as a user runs them."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest

import psembed as api
from tests.outputs import write_edges
from tests.stored_runs import store_run

FAMILY, WORK = ["f1", "f2", "f3"], ["w1", "w2", "w3", "=w4"]
IDS = ["me", *FAMILY, *WORK, "pen pal"]


@pytest.fixture
def out(tmp_path):
    """The edges also have a node that was erased from the run."""
    edges = [("me", other) for other in [*IDS[1:], "erased"]] + [
        *combinations([*FAMILY, "erased"], 2),
        *combinations(WORK, 2),
    ]
    columns = {"id": IDS, "vector": np.eye(3)[[0, 0, 0, 0, 1, 1, 1, 1, 2]]}
    return store_run(tmp_path / "out", columns, inputs=[str(write_edges(tmp_path / "edges.csv", edges))])


@pytest.mark.slow
def test_circles_of_all_nodes_and_of_listed_ones(psembed, standing, out, tmp_path):
    table = api.circles(out, ps=standing.address)
    assert (list(table), len(table)) == (["ego", "circle", "node", "strength"], 2 * (8 + 3 + 6))
    mine = table[table.ego == "me"].astype({"circle": float})
    assert mine.fillna(-1).groupby("circle").node.agg(set).to_dict() == {0: {*WORK}, 1: {*FAMILY}, -1: {"pen pal"}}
    assert mine.set_index("node").strength[["f1", "w1"]].tolist() == pytest.approx([(2 / 7 + 1) / 2, 3 / 7 / 2])

    (tmp_path / "egos.txt").write_text("me\nerased\n")
    result = psembed("circles", out, "--egos", tmp_path / "egos.txt", "--min-size", 4)
    assert [line.split("\t")[:2] for line in result.stdout.splitlines()[1:]] == [["me", "0"]] * 4 + [["me", ""]] * 4
    assert "1 ids, such as 'erased'" in result.stderr


@pytest.mark.slow
def test_a_bridge_is_the_node_whose_neighbours_are_unlike(spark, standing, out):
    table = api.key_nodes(out, "bridge", top=100, edges=pd.read_csv(out.parent / "edges.csv"), ps=standing.address)
    scores = table.set_index("id").score
    assert (list(table), table.id[0], len(table)) == (["id", "score"], "me", 9)
    assert [float(scores[node]) for node in ("me", "w1", "f1")] == pytest.approx(
        [1 - 26 / 64, 1 - 10 / 16, 0], abs=1e-6
    )


@pytest.mark.parametrize("algorithm", ["mf", "struc2vec"])
def test_bridges_are_refused_where_the_vectors_show_no_communities(psembed, tmp_path, algorithm):
    store_run(tmp_path, {"id": IDS, "vector": np.eye(len(IDS))}, config={"algorithm": algorithm})
    said = psembed("key-nodes", tmp_path, "--by", "bridge", code=2).output
    assert f"made by {algorithm}, whose vectors show no communities; use a run of node2vec" in said


@pytest.mark.slow
def test_reach_follows_direction_and_counts_no_node_twice(psembed, tmp_path):
    """User 0 reaches 30 items surely, and through user 1, who alone would reach 21. User 2 reaches 10 others."""
    arcs = [(1, item, "item") for item in range(20)] + [(0, item, "item") for item in range(20, 30)] + [(0, 1, "user")]
    arcs += [(2, item, "item") for item in range(30, 40)]
    pd.DataFrame(arcs, columns=["src", "dst", "dst_type"]).assign(src_type="user").to_csv(
        tmp_path / "e.csv", index=False
    )
    columns = {"id": [0, 1, 2, *range(40)], "type": ["user"] * 3 + ["item"] * 40, "vector": np.ones((43, 2))}
    out = store_run(tmp_path / "out", columns, config={"algorithm": "node2vec", "directed": True})
    assert "--edges" in psembed("key-nodes", out, "--by", "reach", code=2).output
    flags = "--by", "reach", "--top", 3, "--edges", tmp_path / "e.csv", "--to", tmp_path / "top.csv"
    assert "expected reach of the 3 nodes: 43.0" in psembed("key-nodes", out, *flags).output
    top = pd.read_csv(tmp_path / "top.csv")
    assert top[["id", "type"]].to_numpy().tolist()[:2] == [[0, "user"], [2, "user"]]
    assert top.score.tolist() == pytest.approx([32, 11, 0], abs=0.4)
