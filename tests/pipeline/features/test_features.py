"""Runs with node features, and what is done with them from the command and from Python."""

import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import psembed as api
from tests.graphs import agreement, communities
from tests.outputs import latest, report, vectors, write_edges
from tests.pipeline.recommend.test_command import ITEMS, LOG, USERS
from tests.stored_runs import unit

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("spark")]

KNOWN = LOG[LOG.user < USERS - 50]
# Users and items have one of ten tastes. The last fifty users and ten items have no edge.
CATALOGUE = pd.DataFrame({"item": range(ITEMS + 10), "title": [f"<b>No. {n}</b>" for n in range(ITEMS + 10)]}).assign(
    shelf=lambda items: "s" + (items["item"] % 10).astype(str)
)
PEOPLE = pd.DataFrame({"id": range(USERS), "likes": [f"t{n % 10}" for n in range(USERS)]})


@pytest.fixture(scope="module")
def shop(spark, standing, tmp_path_factory):
    out, features = tmp_path_factory.mktemp("shop"), {"item": CATALOGUE, "user": PEOPLE[:-25]}
    settings = {"algorithm": "ranking", "dim": 16, "src_type": "user", "dst_type": "item", "ps": standing.address}
    found = api.embed(KNOWN, out, features=features, **settings)
    assert found.groupby("type").size().to_dict() == {"item": ITEMS + 10, "user": USERS - 25}
    return out


def of_own_taste(user, matches):
    return np.mean([match.id % 10 == user % 10 for match in matches])


def test_nodes_with_features_alone_are_recommended_and_recommended_to(shop):
    placed = {each["type"]: each["placed"] for each in report(shop)["features"]}
    assert placed == {"item": ITEMS + 10 - KNOWN["item"].nunique(), "user": USERS - 25 - KNOWN.user.nunique()}
    users, new_items = range(USERS - 50, USERS - 25), range(ITEMS, ITEMS + 10)
    picks = api.recommend(shop, 1, by="vectors", sources=pd.Series(users), candidates=new_items)
    assert len(picks) == 25
    assert (picks.src % 10 == picks.dst % 10).mean() > 0.85  # chance is a tenth


def test_load_ranks_as_the_batch_command_does(shop):
    users = [*range(60), USERS - 30]
    batch, run = api.recommend(shop, sources=pa.table({"id": users})).to_pandas(), api.load(shop)
    same, gaps = [], []
    for user, rows in batch.groupby("src"):
        own, theirs = (
            {match.id: match.score for match in run.recommend(user)},
            dict(zip(rows.dst, rows.score, strict=True)),
        )
        same.append(len(own.keys() & theirs.keys()) / 10)
        gaps += [abs(own[item] - theirs[item]) for item in own.keys() & theirs.keys()]
        assert not own.keys() & set(KNOWN["item"][KNOWN.user == user])
    assert len(same) == len(users)
    assert np.mean(same) > 0.9  # the two break ties among a hub's edges differently
    assert np.median(gaps) < 0.1


def test_a_new_user_is_served_from_edges_features_or_nothing(shop, offline, tmp_path):
    run, before = api.load(shop), {path: path.stat().st_mtime_ns for path in shop.rglob("*")}
    later = LOG[LOG.user >= USERS - 20].drop_duplicates(["user", "item"])
    lonely = pd.DataFrame({"user": [10**6], "item": [10**6], "time": [1_700_000_000]})
    pd.concat([later, lonely]).to_csv(tmp_path / "new.csv", index=False)
    PEOPLE[-25:].to_csv(people := tmp_path / "people.csv", index=False)
    said = offline("infer", shop, tmp_path / "new.csv", "--features", f"user={people}", "--to", tmp_path / "new").stderr
    assert "2 nodes, such as '1000000', get no vector" in said
    inferred, tastes = pd.read_parquet(tmp_path / "new").query("type == 'user'"), []
    assert sorted(inferred.id) == list(range(USERS - 25, USERS))
    for user, _, vector in inferred.itertuples(index=False):
        edges, features = later["item"][later.user == user].tolist(), {"likes": f"t{user % 10}"}
        np.testing.assert_allclose(run.vector(type="user", edges=edges, features=features), vector, atol=0.02)
        picks = run.recommend(top=3, edges=edges) if edges else run.recommend(top=3, features=features, by="vectors")
        tastes.append(of_own_taste(user, picks))
        assert not {pick.id for pick in picks} & set(edges)
    assert np.mean(tastes) > 0.55  # one item is in fashion with all
    assert not {pick.id for pick in run.recommend(0, 100, edges=[1])} & {1, *KNOWN["item"][KNOWN.user == 0]}
    assert run.recommend("stranger", 1)[0].id == ITEMS - 1
    assert before == {path: path.stat().st_mtime_ns for path in shop.rglob("*")}


def test_edges_among_new_nodes_count_and_features_can_start_a_chain(shop):
    edges = pd.DataFrame({"user": [9000, 9000, 9001], "item": [3, 9000, 9001], "time": 1_700_000_000})
    items = pd.DataFrame({"item": [9000, 9001], "title": "New", "shelf": "s4"})
    found = api.infer(shop, edges, {"item": items}).set_index(["type", "id"]).vector
    alone = api.load(shop).vector(type="item", features={"title": "New", "shelf": "s4"})
    assert len(found) == 4
    np.testing.assert_allclose(found["item", 9001], alone, atol=1e-4)
    assert np.abs(found["item", 9000] - alone).max() > 0.05


def test_tasks_place_nodes_by_edges_and_features_as_one_process_does(shop, monkeypatch):
    edges = pd.DataFrame({"user": [9000, 9000, 9000, 9001], "item": [3, 3, 9000, 9001], "time": 1_700_000_000})
    items = pd.DataFrame({"item": [9000, 9001, 9002], "title": "New", "shelf": "s4"})
    here = api.infer(shop, edges, {"item": items}).sort_values(["type", "id"])
    monkeypatch.setattr("psembed.pipeline.ranges.spark.is_elsewhere", lambda _: True)
    in_tasks = api.infer(shop, edges, {"item": items}).sort_values(["type", "id"])
    assert in_tasks.id.tolist() == here.id.tolist() == [9000, 9001, 9002, 9000, 9001]
    np.testing.assert_allclose(np.stack(in_tasks.vector), np.stack(here.vector), atol=1e-4)


def test_names_are_shown_as_text_and_erase_covers_them_and_the_features(shop, offline, tmp_path):
    out = shutil.copytree(shop, tmp_path / "out")
    item, _, _, name = offline("similar", out, 0, "--type", "item").stdout.splitlines()[0].split("\t")
    assert name == f"<b>No. {item}</b>"
    assert "&lt;b&gt;No. 0&lt;/b&gt;" in (latest(out) / "report.html").read_text()
    run = api.load(out)
    assert run.similar(0, 1, type="item")[0].name == name
    (tmp_path / "ids").write_text(f"id\n0\n{ITEMS}\n")
    offline("erase", out, "--ids", tmp_path / "ids", "--type", "item")
    for table in ("embeddings", "nodes", "names"):
        items = pd.read_parquet(latest(out) / table).query("type == 'item'").id
        assert sorted(items) == [n for n in range(1, ITEMS + 10) if n != ITEMS]
    items, targets = (
        pd.read_parquet(latest(out) / "nodes").query("type == 'item'"),
        pd.read_parquet(latest(out) / "targets"),
    )
    assert set(np.frombuffer(b"".join(targets.related), np.int32)[::2]) <= set(targets["index"]) == set(items["index"])
    assert not any(
        "No. 0" in (latest(out) / page).read_text().replace("No. 0.", "") for page in ("report.json", "report.html")
    )
    offline("verify", out)
    assert run.reload()
    assert (0, "item") not in run


def test_the_other_commands_are_functions(shop, tmp_path):
    found = api.lookalike(shop, pd.DataFrame({"id": [3, 13, 23, 33, 43]}), 20, type="user")
    assert (found.id % 10 == 3).mean() > 0.8
    people = PEOPLE[:600].assign(label=lambda rows: rows.id % 10 < 5)[["id", "label"]]
    scores = api.evaluate(shop, labels=people, type="user", splits=1)["classification"]["scores"]
    assert scores["vectors"]["micro_f1"] > 0.8
    fitted = api.fit(shop, people, to=tmp_path / "model.json", node="id", type="user")
    assert fitted["held_out"]["with_vectors"]["auc"] > 0.9
    scored = api.predict(shop, people[["id"]], model=tmp_path / "model.json")
    assert ((scored.probability > 0.5) == people.label).mean() > 0.8


def test_features_sharpen_likeness_and_a_refresh_keeps_their_space(psembed, tmp_path):
    edges, out, random = communities(640, degree=4, outside=0.45), tmp_path / "out", np.random.default_rng(0)
    rows = [(node, f"w{node % 8}-{word}") for node in range(720) for word in random.choice(10, 3, replace=False)]
    pd.DataFrame(rows, columns=["node", "feature"]).to_csv(features := tmp_path / "features.csv", index=False)
    flags = "--out", out, "--dim", 32, "--walk-length", 20, "--gate-holdout", 0
    psembed("refresh", write_edges(tmp_path / "edges.csv", edges[:-30]), *flags, "--features", features)
    first = dict(zip(*vectors(out), strict=True))
    assert len(first) == 720
    assert agreement(*vectors(out)) > 0.9
    psembed("refresh", write_edges(tmp_path / "edges.csv", edges), *flags, "--features", features)
    ids, second = vectors(out)
    assert (len(ids), report(out)["refresh"]["start"]) == (720, "warm")
    assert np.sum(unit(second) * unit(np.array([first[node] for node in ids])), axis=1).mean() > 0.9
    assert "pass --features again" in psembed("refresh", tmp_path / "edges.csv", *flags, code=2).stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize("algorithm", ["mf", "hope", "line", "struc2vec", "temporal", "hne", "ranking", "spectral"])
def test_every_algorithm_takes_features_in_a_refresh_and_serves_new_nodes(standing, tmp_path, algorithm):
    log = KNOWN[:3000].assign(rating=lambda rows: 1 + rows["item"] % 5)
    settings = {"src_type": "user", "dst_type": "item", "ps": standing.address, "features": CATALOGUE, "force": True}
    for _ in range(2):
        found = api.refresh(log, tmp_path, algorithm=algorithm, dim=8, **settings)
    assert (found.type == "item").sum() == len(CATALOGUE)
    run, new = api.load(tmp_path), pd.DataFrame({"item": [9000], "title": ["No. 1"], "shelf": ["s3"]})
    alone = run.vector(type="item", features={"title": "No. 1", "shelf": "s3"})
    np.testing.assert_allclose(api.infer(tmp_path, features=new).vector[0], alone, atol=1e-4)
    if algorithm != "struc2vec":
        edges = pd.DataFrame({"user": 9000, "item": [3, 13], "rating": [5, 2]})
        linked = run.vector(type="user", edges={3: 5, 13: 2})
        np.testing.assert_allclose(api.infer(tmp_path, edges).vector[0], linked, atol=1e-3)
