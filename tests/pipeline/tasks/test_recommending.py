"""`recommend` on runs that have a ranker, and its lists on any run."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from psembed.pipeline.cli import main
from psembed.pipeline.refresh import gates
from psembed.runs.report import MethodScores, RankerFigures
from tests.graphs import communities
from tests.outputs import latest, report, write_edges
from tests.stored_runs import store_run

pytestmark = pytest.mark.usefixtures("spark")
USERS, ITEMS, NEWEST = 1500, 200, 199
FLAGS = "--algorithm", "ranking", "--dim", 16


def shop(events=14_000):
    """Users keep to one of 10 kinds of item. Late in the log, a third of them turn to an item that is new."""
    random = np.random.default_rng(0)
    user, time = random.integers(USERS, size=events), np.arange(events)
    item = (random.random(events) ** 2 * 19).astype(int) * 10 + user % 10
    item[(time > 0.93 * events) & (random.random(events) < 0.3)] = NEWEST
    return pd.DataFrame({"user": user, "item": item, "time": 1_700_000_000 + 600 * time})


LOG = shop()


@pytest.fixture(scope="module")
def out(spark, standing, tmp_path_factory):
    """A run whose input is gone."""
    folder = tmp_path_factory.mktemp("shop")
    LOG.to_parquet(edges := folder / "log.parquet")
    flags = *FLAGS, "--src-type", "user", "--dst-type", "item", "--ps", standing.address
    result = CliRunner().invoke(
        main, [*map(str, ["run", edges, "--out", folder / "out", *flags])], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    edges.unlink()
    return folder / "out"


def recommended(offline, out, to, *flags):
    result = offline("recommend", out, "--to", to, *flags)
    return pd.read_parquet(to), result.stderr


@pytest.mark.slow
def test_the_report_has_the_latest_edges_held_out_and_the_baselines(out):
    figures, edges = report(out), pd.read_parquet(latest(out) / "edges")
    assert len(edges) == len(LOG.drop_duplicates(["user", "item"])) == figures["edges"] + figures["held_out_edges"]
    assert edges[edges.held_out].time.min() >= edges.time.quantile(0.949)
    scores = {method: scores["recall"] for method, scores in figures["ranker"]["scores"].items()}
    assert list(scores) == ["ranker", "vectors", "popularity", "recent_popularity", "item_knn"]
    assert figures["ranker"]["fitted_sources"] > 200
    assert scores["ranker"] > max(0.9, scores["recent_popularity"], scores["popularity"])
    assert f"{scores['ranker']:.3f}" in (latest(out) / "report.html").read_text().partition("The ranker</td>")[2][:60]


@pytest.mark.slow
def test_every_user_gets_unseen_items_with_reasons(out, offline, tmp_path):
    found, _ = recommended(offline, out, tmp_path / "top", "--top", 5, "--reasons")
    assert list(found) == ["src", "src_type", "rank", "dst", "dst_type", "score", "reason", "reason_type"]
    assert found.groupby("src")["rank"].agg(list).to_dict() == dict.fromkeys(LOG.user, [1, 2, 3, 4, 5])  # noqa: RUF024
    assert ({*found.src_type}, {*found.dst_type}) == ({"user"}, {"item"})
    assert found.merge(LOG, left_on=["src", "dst"], right_on=["user", "item"]).empty
    assert ((found.dst % 10 == found.src % 10) | (found.dst == NEWEST)).mean() > 0.9
    assert (found.dst == NEWEST).sum() > 0.9 * (LOG.user.nunique() - LOG.user[LOG.item == NEWEST].nunique())
    because = found.merge(LOG.drop_duplicates(["user", "item"]), left_on=["src", "reason"], right_on=["user", "item"])
    assert len(because) == found.reason.count() > 0.9 * len(found)


@pytest.mark.slow
def test_lists_apply_before_the_cut_and_a_stranger_gets_what_is_popular_lately(out, offline, tmp_path):
    allowed = [*range(150, 190), NEWEST]
    (sources := tmp_path / "sources").write_text("3\n4\n99999\n")
    (candidates := tmp_path / "candidates").write_text("".join(f"{item}\n" for item in [*allowed, 777]))
    found, said = recommended(
        offline, out, tmp_path / "top", "--top", 30, "--sources", sources, "--candidates", candidates
    )
    assert found.groupby("src").size().to_dict() == {3: 30, 4: 30, 99999: 30}
    assert set(found.dst) <= set(allowed)
    stranger = found[found.src == 99999].sort_values("rank")
    assert (stranger.dst.iloc[0], {*stranger.src_type}, stranger.score.count()) == (NEWEST, {"user"}, 0)
    assert "1 ids, such as '777', are no candidates" in said
    assert "such as '99999', are no sources" in said


@pytest.mark.slow
def test_by_vectors_is_the_dot_product_and_items_get_no_ranker(out, offline, tmp_path):
    found, _ = recommended(offline, out, tmp_path / "top", "--top", 1, "--by", "vectors", "--keep-edges")
    table = pd.read_parquet(latest(out) / "embeddings")
    users, items = (table[table.type == kind].set_index("id").vector for kind in ("user", "item"))
    np.testing.assert_allclose(found.score, (np.stack(users[found.src]) @ np.stack(items).T).max(axis=1), atol=1e-5)
    assert "only the destinations of edges" in offline("recommend", out, "--type", "item", "--reasons", code=2).stderr


@pytest.mark.exhaustive
def test_an_erased_item_is_neither_a_pick_nor_a_reason_and_evaluate_scores_the_ranker(out, offline, tmp_path):
    out = shutil.copytree(out, tmp_path / "out")
    (ids := tmp_path / "ids").write_text("0\n1\n")
    offline("erase", out, "--ids", ids, "--type", "item")
    found, _ = recommended(offline, out, tmp_path / "top", "--reasons")
    assert not {0, 1} & {*found.dst, *found.reason, *pd.read_parquet(latest(out) / "edges").dst}
    LOG.to_parquet(tmp_path / "train.parquet")
    pd.DataFrame({"user": range(500), "item": NEWEST}).to_parquet(tmp_path / "test.parquet")
    shown = offline("evaluate", out, tmp_path / "train.parquet", "--test-edges", tmp_path / "test.parquet", "--json")
    assert json.loads(shown.stdout)["ranking"]["scores"]["ranker"]["recall"] > 0.9


@pytest.mark.exhaustive
def test_a_warm_refresh_holds_out_nothing_that_it_trained_on_and_a_fall_in_recall_is_rejected(psembed, tmp_path):
    edges, out = (
        np.random.default_rng(0).permutation(communities(800, groups=20, degree=24, outside=0.1)),
        tmp_path / "o",
    )
    psembed("refresh", write_edges(tmp_path / "1.csv", edges), "--out", out, *FLAGS)
    first = pd.read_parquet(latest(out) / "edges")
    psembed("refresh", write_edges(tmp_path / "2.csv", edges[500:]), "--out", out)
    second = pd.read_parquet(latest(out) / "edges")
    assert second[second.held_out].merge(first, on=["src", "dst"]).held_out_y.all()
    assert {gate["name"]: gate["outcome"] for gate in report(out)["gates"]}["recall"] == "passed"
    assert "adamic_adar" in report(out)["ranker"]["scores"]
    noise = np.random.default_rng(1).integers(800, size=edges.shape)
    assert "recall@20 is 0.0" in psembed("refresh", write_edges(tmp_path / "3.csv", noise), "--out", out, code=5).stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", [(), ("--directed",)])
def test_a_small_graph_gets_the_fixed_order_and_mutual_friends_as_reasons(psembed, offline, tmp_path, flags):
    edges = write_edges(tmp_path / "edges.csv", np.array([[1, 2], [2, 3], [3, 4], [4, 5], [5, 6]]))
    assert "will use a fixed order" in psembed("run", edges, "--out", tmp_path / "out", *FLAGS, *flags).stderr
    found, _ = recommended(offline, tmp_path / "out", tmp_path / "top", "--top", 2, "--reasons")
    assert found.groupby("src").size().tolist() == [2] * 6
    assert found.query("src == '1' and dst == '3'").reason.tolist() == ["2"]


@pytest.mark.slow
def test_the_lists_work_for_a_run_without_a_ranker(offline, tmp_path):
    vectors = np.random.default_rng(0).normal(size=(30, 4))
    edges = write_edges(
        tmp_path / "edges.csv", np.array([[1, 20], [2, 20], [3, 20], [2, 21], [4, 21], [1, 22], [9, 5]])
    )
    store_run(tmp_path, {"id": [*range(30)], "vector": vectors}, metric="dot", inputs=[str(edges)])
    (sources := tmp_path / "sources").write_text("1\n77\n")
    (candidates := tmp_path / "candidates").write_text("".join(f"{n}\n" for n in range(20, 30)))
    found, said = recommended(
        offline, tmp_path, tmp_path / "top", "--top", 3, "--sources", sources, "--candidates", candidates
    )
    picks = found.sort_values("rank").groupby("src").dst.agg(list)
    assert picks[1] == sorted([21, *range(23, 30)], key=lambda n: -vectors[1] @ vectors[n])[:3]
    assert picks[77] == [20, 21, 22]
    assert "--algorithm ranking" in said
    (guest := tmp_path / "guest").write_text("1\nguest\n")
    for flags, message in (
        (["--sources", guest], "'guest' cannot be an id of this run"),
        (["--sources", sources, "--keep-edges"], "reads no edges to tell what is popular"),
        (["--by", "ranker"], "has no ranker"),
    ):
        assert message in offline("recommend", tmp_path, *flags, code=2).stderr


@pytest.mark.parametrize(
    ("recall", "sources", "outcome"), [(0.26, 900, "passed"), (0.25, 900, "failed"), (0, 9, "skipped")]
)
def test_the_gate_allows_a_fall_of_three_standard_errors(recall, sources, outcome):
    def figures(recall):
        scores = MethodScores(recall=recall, recall_error=0.01, ndcg=0, coverage=0)
        return RankerFigures(held_out=1, fitted_sources=1, top=20, tested_sources=sources, scores={"ranker": scores})

    assert gates.recall(figures(recall), figures(0.3)).outcome == outcome
