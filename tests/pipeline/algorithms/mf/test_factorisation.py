"""The ratings here are of rank 2 with noise of 2, on a scale around 50; biases alone leave an error of about 11."""

import os
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import psembed
from psembed import DivergedError, InputError
from psembed.pipeline.algorithms.mf import spark as rounds
from psembed.pipeline.algorithms.mf.spark import Factorisation, MatrixFactorisation, Round, ratings_in
from psembed.pipeline.algorithms.registry import load_settings
from psembed.psserver.launcher import LocalTier
from psembed.runs.layout import Run
from psembed.runs.storage import DiskLocation
from psembed.spark_jobs.graph import build
from psembed.spark_jobs.sources.edges import read_edges
from psembed.spark_jobs.training.rounds import Checkpoints
from tests import outputs

GOOD = 4.0


@pytest.fixture(scope="module")
def rated():
    rng = np.random.default_rng(0)
    full = (
        50 + rng.normal(0, 4, (200, 1)) + rng.normal(0, 4, 120) + rng.normal(0, 8, (200, 2)) @ rng.normal(size=(2, 120))
    )
    users, items = np.nonzero(rng.random(full.shape) < 0.5)
    ratings = np.maximum(0, full[users, items] + rng.normal(0, 2, len(users)))
    return pd.DataFrame({"user_id": users, "item_id": items, "rating": ratings})  # the two share ids


@pytest.fixture
def run(spark, standing, rated, tmp_path):
    """Publish a run, and return its report."""

    def publish(**given):
        usual = {"algorithm": "mf", "dim": 8, "epochs": 8, "ps": standing.address, "run_id": "r"}
        psembed.embed(rated, tmp_path, **usual | given)
        published = Run.published(DiskLocation(tmp_path), (usual | given)["run_id"])
        return published, published.report().as_dict()

    return publish


def prepare(spark, rows, schema="src string, dst string, weight double", holdout=0.0, **given):
    """The input's summary, and its merged ratings by their ids."""
    settings = load_settings({"algorithm": "mf", "holdout": holdout} | given)
    with ExitStack() as until:
        table = read_edges(spark, spark.createDataFrame(rows, schema), settings, ends_differ=True)
        until.callback(table.release)
        graph = MatrixFactorisation(table, settings, until).graph
        ids = [row.id for row in graph.nodes.table.collect()]
        ratings = [row for table in graph.blocks.each(ratings_in) for row in table.to_pylist()]
        return graph.summary.as_dict(), {(ids[row["user"]], ids[row["item"]]): row for row in ratings}


@pytest.mark.slow
def test_published_vectors_predict_the_ratings_with_the_reported_error(run, rated, monkeypatch):
    monkeypatch.setattr(build, "RANGE_ROWS", 10_000)
    published, report = run(replicas=2, staleness=0)
    vectors = pd.read_parquet(published.folder.path / "embeddings").set_index(["type", "id"]).vector
    users, items = (np.stack(vectors[kind][rated[f"{kind}_id"]].to_numpy()) for kind in ("user", "item"))
    squares = ((users * items).sum(axis=1) - rated.rating) ** 2
    held, figures = report["ratings"]["held_out"], report["training"]
    assert users.shape[1] == 8
    assert held == pytest.approx(0.05 * len(rated), rel=0.2)
    assert figures["training_rmse"] < figures["held_out_rmse"] < GOOD
    assert squares.mean() == pytest.approx(figures["training_rmse"] ** 2, rel=1e-3)
    assert outputs.stored_rows(published.folder.path).held_out.sum() == held
    assert published.manifest().metric == "dot"
    assert report["node_types"] == {"user": 200, "item": 120}
    assert len(pd.read_parquet(published.folder.path / "state")) == 320


@pytest.mark.slow
def test_it_survives_killed_workers_lost_shards_and_tasks_without_a_slot(run, monkeypatch, tmp_path):
    class Dying(Round):
        def __call__(self, index, shards):
            shards, marker = list(shards), tmp_path / f"killed{index}"
            if index < 2 and not marker.exists():
                marker.touch()
                super(Dying, replace(self, epochs=self.epochs[:2])).__call__(index, iter(shards))
                os._exit(1)
            return super().__call__(index, iter(shards))

    def errors_after_losing_the_cache(self, errors=Factorisation._errors):
        self._waves[-1].unpersist(blocking=True).cache()
        return errors(self)

    monkeypatch.setattr(rounds, "Round", Dying)
    monkeypatch.setattr(Factorisation, "_errors", errors_after_losing_the_cache)
    monkeypatch.setattr("psembed.spark_jobs.training.weights.PATIENCE_SECONDS", 1.0)
    monkeypatch.setattr("psembed.pipeline.job.Context.workers", lambda self: 3)  # Spark has two slots
    figures = run()[1]["training"]
    assert len(list(tmp_path.glob("killed*"))) == 2
    assert figures["workers"] == 3
    assert figures["held_out_rmse"] < GOOD


@pytest.mark.slow
def test_shards_in_waves_resume_from_a_checkpoint_when_the_only_copy_is_lost(run, monkeypatch):
    save, due = Checkpoints.save, iter([False, True, True])  # after epochs 1 to 3

    def save_and_then_kill(self, rows, cursor):
        save(self, rows, cursor)
        if cursor["epoch"] == 3:
            local.servers[0].kill()

    monkeypatch.setattr(Checkpoints, "due", lambda self, early: next(due))
    monkeypatch.setattr(Checkpoints, "save", save_and_then_kill)
    monkeypatch.setattr(rounds, "SHARD_BYTES", 200_000)
    with LocalTier(2, restart=False, dead_after=3) as local:
        local.wait_until_ready()
        report = run(epochs=4, ps=local.address)[1]
    assert report["tier"]["reloads"] == 1
    assert {"resumed_at_epoch": 3, "rounds": 2, "shards": 4, "workers": 2}.items() <= report["training"].items()
    assert report["training"]["held_out_rmse"] < GOOD


@pytest.mark.slow
def test_a_second_copy_takes_over_and_the_same_run_id_resumes_after_the_driver_is_lost(run, monkeypatch):
    train, save = Factorisation._train, Checkpoints.save

    def save_and_then_die(self, rows, cursor):
        save(self, rows, cursor)
        raise KeyboardInterrupt

    def kill_and_then_train(self, epochs):
        local.servers[0].kill()
        return train(self, epochs)

    monkeypatch.setattr(Factorisation, "_epochs_per_round", lambda self: 4)
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", save_and_then_die)
        with pytest.raises(KeyboardInterrupt):
            run(checkpoint_seconds=0.01)
    monkeypatch.setattr(Factorisation, "_train", kill_and_then_train)
    with LocalTier(2, restart=False, dead_after=3) as local:
        local.wait_until_ready()
        report = run(ps=local.address, replicas=2)[1]
    assert (report["tier"]["reloads"], report["training"]["resumed_at_epoch"]) == (0, 4)
    assert report["training"]["held_out_rmse"] < GOOD


@pytest.mark.slow
def test_a_refresh_keeps_the_space_and_gates_on_the_error(spark, standing, rated, tmp_path):
    psembed.refresh(
        spark.createDataFrame(rated[rated.index % 10 > 0]),
        tmp_path,
        algorithm="mf",
        dim=8,
        epochs=8,
        ps=standing.address,
    )
    psembed.refresh(spark.createDataFrame(rated), tmp_path, ps=standing.address)
    figures = outputs.report(tmp_path)
    assert (figures["refresh"]["start"], figures["nights"][-1]["cosine"] > 0.85) == ("aligned", True)
    assert {gate["name"]: gate["outcome"] for gate in figures["gates"]}["rmse"] == "passed"
    rows = pd.read_parquet(outputs.latest(tmp_path) / "embeddings")
    assert {vector[-1] for vector in rows.vector[rows.type == "user"]} == {1}


@pytest.mark.slow
def test_too_high_a_rate_is_reported(run):
    with pytest.raises(DivergedError, match="lower --learning-rate"):
        run(learning_rate=1000, epochs=1)


def test_zeros_and_equal_ids_are_data_and_a_repeat_keeps_the_latest_or_the_mean(spark):
    rows = [("a", "a", 0.0, 1_700_000_000), ("a", "b", 5.0, 1_700_000_000), ("a", "b", 2.0, 1_700_000_009)]
    for time, merged in (("time", 2), ("none", 3.5)):
        summary, ratings = prepare(spark, rows, "src string, dst string, weight double, time long", time=time)
        assert {item: row["rating"] for (_, item), row in ratings.items()} == {"a": 0, "b": merged}
        assert summary["rows"] == {"read": 3, "used": 2, "merged": 1, "dropped": {}}
        assert summary["nodes"] == 3


def test_the_hold_out_depends_on_the_ids_alone(spark):
    def held(rows, **given):
        return {pair for pair, row in prepare(spark, rows, holdout=0.3, **given)[1].items() if row["held"]}

    rows = [(f"u{n % 20}", f"i{n // 20}", float(n % 7)) for n in range(200)]
    first = held(rows)
    assert 40 < len(first) < 80
    assert held([*rows[::-1], ("new", "i0", 1.0)], seed=9) - {("new", "i0")} == first


@pytest.mark.parametrize(
    ("second", "given", "message"),
    [
        (2.0, {"weight": "none"}, "has no ratings"),
        (1.0, {}, "every rating is 1"),
        (2.0, {"src_type": "person", "dst_type": "person"}, "both give and get"),
        (2.0, {"half_life": "30d"}, "would change the ratings"),
        (2.0, {"dim": 2}, "3 or more"),
        (2.0, {"staleness": "-1"}, "--staleness"),
    ],
)
def test_refusals(spark, second, given, message):
    with pytest.raises(InputError, match=message):
        prepare(spark, [("a", "b", 1.0), ("b", "c", second)], **given)
