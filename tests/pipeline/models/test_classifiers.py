"""`fit` and `predict` on clicks that follow a known rule."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score

import psembed as api
from psembed.pipeline.models.learners import LEARNERS
from psembed.pipeline.models.networks import SavedModel
from tests.stored_runs import store_run, unit

pytestmark = pytest.mark.usefixtures("spark")
NODES = 200  # of each type, and both have the same ids
MATRIX = np.random.default_rng(0).normal(size=(2 * NODES, 6))
RUN = {"id": [*range(NODES)] * 2, "type": ["user"] * NODES + ["item"] * NODES, "vector": MATRIX}
TYPES = "--src-type", "user", "--dst-type", "item"
SCORE_WITHOUT_SPARK = """
import json, sys, pathlib, pyarrow.parquet, scipy.special
from psembed.pipeline.models.learners import LEARNERS
from psembed.pipeline.models.networks import SavedModel
model = SavedModel.from_json(pathlib.Path(sys.argv[1]).read_bytes(), sys.argv[1])
(batch,) = pyarrow.parquet.read_table(sys.argv[2]).to_batches()
logits = LEARNERS[model.model].scorer(model.features, model.weights)(model.features.encode(batch))
print(json.dumps(scipy.special.expit(logits).tolist()))
"""


def clicks(count, seed):
    """The examples, and each one's true chance. Users from NODES up are unknown, and some prices are missing."""
    rng = np.random.default_rng(seed)
    users, items = rng.integers(NODES + 10, size=count), rng.integers(NODES, size=count)
    price, device = rng.normal(size=count) * (rng.random(count) > 0.05), rng.integers(3, size=count)
    cosine = (unit(MATRIX)[users] * unit(MATRIX)[NODES + items]).sum(axis=1) * (users < NODES)
    chance = expit(4 * cosine - 0.8 * price + 0.8 * device - 2.5)
    columns = {"user": users, "item": items, "price": np.where(price, 50 + 10 * price, np.nan)}
    columns |= {"device": np.array(["tv", "phone", "007"])[device], "clicked": (rng.random(count) < chance) * 1}
    return pd.DataFrame(columns), chance


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = store_run(tmp_path_factory.mktemp("models"), RUN, data_time=1.6e9)
    clicks(5000, seed=1)[0].to_parquet(folder / "clicks.parquet")
    return folder


@pytest.fixture(scope="module")
def fresh(spark):
    """Other examples as a model's tasks see them, and their true chances."""
    rows, chance = clicks(1000, seed=2)
    hashes = dict(spark.sql("select col, xxhash64(col) from explode(array('tv', 'phone', '007'))").collect())
    vectors = list(MATRIX.astype(np.float32))
    batch = {
        "number0": rows.price,
        "category0": rows.device.map(hashes),
        "vector0": [vectors[user] if user < NODES else None for user in rows.user],
        "vector1": [vectors[NODES + item] for item in rows.item],
    }
    return rows, pd.DataFrame(batch), chance


@pytest.mark.parametrize("name", [name for name in LEARNERS if name != "lr"])
@pytest.mark.slow
def test_each_saved_model_comes_near_the_true_chances(psembed, folder, fresh, name):
    (rows, batch, chance), file = fresh, folder / f"{name}.json"
    flags = ["--epochs", 3, "--staleness", 1] * LEARNERS[name].uses_tier
    arguments = folder, folder / "clicks.parquet", *TYPES, "--model", name, "--holdout", 0, "--to", file
    result = psembed("fit", *arguments, *flags)
    assert ("(workers: 2)" in result.stderr) == LEARNERS[name].uses_tier
    model = SavedModel.from_json(file.read_bytes(), str(file))
    inputs = model.features.encode(pa.RecordBatch.from_pandas(batch))
    found = expit(LEARNERS[name].scorer(model.features, model.weights)(inputs))
    assert roc_auc_score(rows.clicked, found) > roc_auc_score(rows.clicked, chance) - 0.03
    assert log_loss(rows.clicked, found) < log_loss(rows.clicked, chance) + 0.04


@pytest.mark.slow
def test_a_model_is_scored_saved_and_applied_the_same_in_a_new_process(offline, folder, fresh, tmp_path):
    (rows, batch, chance), file = fresh, tmp_path / "new/model.json"
    examples = clicks(5000, seed=1)[0].assign(date=lambda rows: np.repeat(pd.date_range("2025-01-01", periods=10), 500))
    examples.assign(dt=examples.date).to_csv(tmp_path / "clicks.csv", sep=";", decimal=",")
    result = offline("fit", folder, tmp_path / "clicks.csv", *TYPES, "--decimal-comma", "--time", "date", "--to", file)
    assert "nodes = user, item; label = clicked; time = date; numbers = price; categories = device\n" in result.stderr
    assert f"no vector: {(examples.user >= NODES).sum()} in user" in result.stderr
    saved = json.loads(file.read_text())
    assert (saved["format"], saved["run_id"], saved["space"]) == (1, "night", "first")
    held, scores = saved["report"]["examples"]["held_out"], saved["report"]["held_out"]
    latest = examples.clicked[-sum(held.values()) :]
    assert len(latest) in (1000, 1500)
    assert held["positive"] == latest.sum()
    assert scores["with_vectors"]["auc"] > scores["without_vectors"]["auc"] + 0.1 > 0.75
    assert f"{scores['with_vectors']['auc']:.4f}" in result.stdout

    store_run(tmp_path, RUN, name="refreshed")
    # The last row is about an item with a user's id, and so about no user that the run knows.
    typed = pd.concat([rows.assign(src_type="user"), rows[rows.user < NODES][:1].assign(src_type="item")])
    typed.rename(columns={"user": "src", "item": "dst"}).iloc[:, ::-1].to_csv(tmp_path / "new.csv", index=False)
    result = offline("predict", tmp_path, tmp_path / "new.csv", "--model", file, "--to", tmp_path / "scored.csv")
    assert f"no vector: {(rows.user >= NODES).sum() + 1} in src" in result.stderr
    scored = pd.read_csv(tmp_path / "scored.csv")
    assert scored.drop(columns="probability").equals(pd.read_csv(tmp_path / "new.csv"))
    assert np.abs(scored.probability[:-1] - chance).mean() < 0.04
    batch.to_parquet(tmp_path / "batch")
    again = subprocess.check_output([sys.executable, "-c", SCORE_WITHOUT_SPARK, file, tmp_path / "batch"])
    assert json.loads(again) == pytest.approx(list(scored.probability[:-1]), abs=1e-6)

    assert "is a category" not in result.stderr
    assert "most ids" not in result.stderr
    rows[:4].assign(device=["TV", "TV", "Phone", "tv"], item=1.0).to_csv(tmp_path / "new.csv")
    refused = offline("predict", tmp_path, tmp_path / "new.csv", "--model", file, code=2)
    assert "knows none of the 4 ids in column 'item'" in refused.stderr
    result = offline("predict", tmp_path, tmp_path / "new.csv", "--model", file, "--new-ids")
    assert "column 'device' is a category, and in 75% of the rows" in result.stderr
    assert "most ids in 'item' have no vector" in result.stderr
    assert [line.split("\t")[0] for line in result.stdout.splitlines()] == ["_row", "0", "1", "2", "3"]

    store_run(tmp_path, RUN, name="anew", space="second")
    arguments = "predict", tmp_path, tmp_path / "new.csv", "--model", file
    assert "fitted on run night, and run anew is in an unrelated space" in offline(*arguments, code=2).stderr
    store_run(tmp_path, RUN, name="other", metric="dot")
    assert "run other has vectors of another kind" in offline(*arguments, code=2).stderr
    rows.drop(columns="price").to_csv(tmp_path / "new.csv", index=False)
    assert "has no column 'price'" in offline(*arguments, "--run-id", "refreshed", code=2).stderr

    flipped = saved["weights"]["input"] | {"base64": "AAAA" + saved["weights"]["input"]["base64"][4:]}
    for text, message in (
        (json.dumps(saved | {"format": 2}), "has format 2, and this psembed reads 1"),
        (json.dumps(saved | {"weights": saved["weights"] | {"input": flipped}}), "is damaged"),
        (json.dumps(saved)[:-9], "is damaged"),
    ):
        file.write_text(text)
        assert message in offline(*arguments, code=2).stderr


@pytest.mark.slow
def test_examples_about_one_node_select_the_features_that_matter(offline, tmp_path):
    store_run(tmp_path, {"id": [f"0{n}" for n in range(2 * NODES)], "vector": MATRIX})
    kind = np.where(MATRIX[:, 1] > MATRIX[:, 4], "Buyer", np.where(MATRIX[:, 0] > 0, "visitor", "none"))
    noise = np.random.default_rng(3).integers(4, size=2 * NODES)
    table = pd.DataFrame({"id": [f"0{n}" for n in range(2 * NODES)], "shop_id": noise, "age": noise, "kind": kind})
    table["height"] = [f"{n} cm" for n in range(2 * NODES)]
    table.to_csv(tmp_path / "people.tsv", sep="\t", index=False)
    flags = "--label", "kind", "--positive", "buyer", "--select", 2, "--to", tmp_path / "model.json"
    result = offline("fit", tmp_path, tmp_path / "people.tsv", *flags)
    assert "numbers = age; categories = shop_id, height" in result.stderr
    assert "column 'height' is a category, and in 100% of the rows its value is too rare" in result.stderr
    assert "'shop_id' is a category" not in result.stderr
    report = json.loads((tmp_path / "model.json").read_text())["report"]
    assert report["features"] == ["node[1]", "node[4]"]
    assert report["held_out"]["with_vectors"]["auc"] > 0.97 > 0.7 > report["held_out"]["without_vectors"]["auc"]
    (tmp_path / "ids.txt").write_text("id\n00\n0\n")
    lines = offline("predict", tmp_path, tmp_path / "ids.txt", "--model", tmp_path / "model.json").stdout.splitlines()
    assert [line.split("\t")[0] for line in lines] == ["id", "00", "0"]
    assert float(lines[2].split("\t")[1]) == pytest.approx(np.mean(kind == "Buyer"), abs=0.1)


@pytest.mark.slow
def test_the_default_model_is_no_worse_with_vectors_that_are_faint_or_noise(tmp_path):
    rng = np.random.default_rng(5)
    faint = rng.normal(size=(4000, 64)) * np.geomspace(1, 1e-4, 64)  # as the unneeded factors of `mf` are
    age = rng.normal(size=4000)
    table = pd.DataFrame({"id": range(4000), "age": age, "label": rng.random(4000) < expit(age + 2 * faint[:, 0])})

    def fitted(name, vectors, **settings):
        out = store_run(tmp_path / name, {"id": range(4000), "vector": vectors}, metric="dot")
        return api.fit(out, table, **settings)

    scores = fitted("faint", faint)["held_out"]
    assert scores["with_vectors"]["log_loss"] < log_loss(table.label, expit(age + 2 * faint[:, 0])) + 0.03
    assert fitted("noise", rng.normal(size=(4000, 256)), regularisation=0)["features"] == ["column age"]


@pytest.mark.slow
def test_a_log_with_no_label_is_fitted_against_sampled_negatives(offline, tmp_path):
    rng, cosines = np.random.default_rng(4), unit(MATRIX[:NODES]) @ unit(MATRIX[NODES:]).T
    log = pd.DataFrame(rng.permutation(np.argwhere(cosines > 0.75)), columns=["user", "item"])
    log[["user", "item"]].to_csv(tmp_path / "edges.csv", index=False)
    log.assign(time=1.7e9 + log.index, price=log.item * 1.5).to_parquet(tmp_path / "log.parquet")
    config = {"algorithm": "node2vec", "src_type": "user", "dst_type": "item"}
    store_run(tmp_path, RUN, inputs=[str(tmp_path / "edges.csv")], config=config, data_time=1.6e9)
    assert "every example is an edge" in offline("fit", tmp_path, tmp_path / "edges.csv", *TYPES, code=2).stderr
    result = offline("fit", tmp_path, tmp_path / "log.parquet", *TYPES, "--negatives", 3, "--to", tmp_path / "m.json")
    for said in ("not used: price", f"the {len(log):,} rows are positive", "relative to that rate"):
        assert said in result.stderr
    report = json.loads((tmp_path / "m.json").read_text())["report"]
    held = report["examples"]["held_out"]
    assert held["positive"] == pytest.approx(0.2 * len(log), abs=2)
    assert 2.8 < held["negative"] / held["positive"] <= 3
    assert 2.8 < report["negatives_per_positive"] < 3
    assert report["held_out"]["with_vectors"]["auc"] > 0.98
    result = offline("predict", tmp_path, tmp_path / "edges.csv", "--model", tmp_path / "m.json")
    assert "relative to the 2.9" in result.stderr


@pytest.mark.slow
def test_a_model_of_one_type_does_not_know_another_types_node_with_the_same_id(offline, folder, tmp_path):
    table = pd.DataFrame({"id": range(NODES), "label": MATRIX[:NODES, 0] > 0})
    table.assign(type=np.repeat(["item", "user", "gold", "user"], NODES // 4)).to_csv(tmp_path / "a.csv", index=False)
    result = offline("fit", folder, tmp_path / "a.csv", "--type", "user", "--holdout", 0, "--to", tmp_path / "m.json")
    assert "no vector: 50 in id" in result.stderr


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("a,b,label\n1,2,1\n", [], "name one with --node, or a pair with --src and --dst"),
        ("id,stars\n1,5\n", [], "name the label"),
        ("user,item,bought\n1,2,1\n1,3,0\n", [], "'bought' has two values, so it may be a label"),
        ("user,item,label\n1,2,1\n", ["--negatives", 2], "--negatives is for a log with no label"),
        ("user,item,label\n1,2,5\n1,3,0\n", [], "1 row has a label that is missing, or is not 0, 1"),
        ('user,item,x,label\n1,2,"1,5",1\n1,3,2,0\n', [], "pass --decimal-comma"),
        ("user,item,label\n1,2,1\n1,3,0\n", [], "could be of the types item, user; pass --src-type"),
        ("user,item,label\n1,2,1\n1,3,1\n", TYPES, "a model needs both"),
        ("", ["--epochs", 3], "--epochs is for the networks"),
    ],
)
def test_examples_that_cannot_be_learnt_from_are_refused(offline, folder, tmp_path, text, flags, message):
    (tmp_path / "bad.csv").write_text(text)
    assert message in offline("fit", folder, tmp_path / "bad.csv", *flags, "--to", tmp_path / "m", code=2).stderr
    assert not (tmp_path / "m").exists()
