"""The baselines and their scores against dense NumPy."""

import numpy as np
import pandas as pd
import pytest
from pyspark.sql import functions as F

from psembed.learning.metrics.ranking import top_scores
from psembed.spark_jobs.evaluation import baselines, ranking
from psembed.spark_jobs.evaluation.ranking import RankingTest
from psembed.spark_jobs.vectors.run_vectors import node_hash

pytestmark = pytest.mark.slow
SIZE, TOP = 70, 5


def draw(seed):
    """Training and test edges, in groups and with skewed popularity. Every node has a training edge at each end."""
    rng, nodes = np.random.default_rng(seed), np.arange(SIZE)
    chance = np.where(nodes[:, None] % 4 == nodes % 4, 0.5, 0.1) * rng.random(SIZE)
    training, test = rng.random((2, SIZE, SIZE)) < chance
    training[nodes, (nodes + 1) % SIZE] = True
    return training, test


def frame(spark, matrix, types=(None, None)):
    rows = spark.createDataFrame(pd.DataFrame(np.argwhere(matrix), columns=["src", "dst"]))
    return rows.withColumns({"src_type": F.lit(types[0]).cast("string"), "dst_type": F.lit(types[1]).cast("string")})


def hashes(spark, kind):
    """Ties go to the lower hash."""
    return np.ravel(spark.range(SIZE).withColumn("type", F.lit(kind).cast("string")).select(node_hash()).collect())


def expected(scores, excluded, wanted, ties):
    scores, rows = np.where(excluded, 0, scores).round(5), wanted.any(axis=1)
    picks = np.lexsort((np.broadcast_to(ties, scores.shape), -scores))[rows, :TOP]
    given = np.take_along_axis(scores[rows], picks, 1) > 0
    found = top_scores(np.take_along_axis(wanted[rows], picks, 1) & given, wanted[rows].sum(axis=1), picks[given], SIZE)
    return found.model_dump()


def test_users_and_items_with_times(spark, monkeypatch):
    monkeypatch.setattr(baselines, "TASK_ENTRIES", 500)  # so that the products take several tasks
    monkeypatch.setattr(baselines, "ITEM_NEIGHBOURS", SIZE)
    (training, test), types = draw(0), ("user", "item")
    late = training & ((np.arange(SIZE)[:, None] + 2 * np.arange(SIZE)) % 7 == 0)
    trained = frame(spark, training, types).withColumn("time", F.expr("if((src + 2 * dst) % 7 = 0, 2d, 1d)"))
    strangers = spark.sql("select * from values (1, 999, 'user', 'item'), (999, 1, 'user', 'item'), (1, 2, 'a', 'b')")
    with RankingTest(trained, frame(spark, test, types).union(strangers), False, TOP, seed=0) as scored:
        first = scored.sources.selectExpr("id src", "type src_type", "2 rank", "3 dst", "'item' dst_type")
        found = scored.score({"item 3": first})
    wanted, ties, degrees = test & ~training, hashes(spark, "item"), training.sum(axis=0)
    assert (found.src_type, found.dst_type, found.sampled) == (*types, wanted.any(axis=1).sum())
    counts = wanted.sum(axis=1)
    assert found.scores.pop("item 3").recall == pytest.approx(
        (wanted[:, 3] / counts.clip(1))[counts > 0].mean(), abs=1e-4
    )
    oracles = {
        "popularity": degrees,
        "recent_popularity": SIZE * late.sum(axis=0) + degrees,
        "item_knn": training @ ((training / degrees**0.75).T @ (training / degrees**0.25)),
    }
    scores = {name: expected(score, training, wanted, ties) for name, score in oracles.items()}
    assert found.model_dump()["scores"] == scores


def test_an_undirected_graph(spark):
    training, test = draw(1)
    with RankingTest(frame(spark, training), frame(spark, test), False, TOP, seed=0) as scored:
        found = scored.score({})
    own, ties = np.eye(SIZE, dtype=bool), hashes(spark, None)
    training, test = (training | training.T) & ~own, (test | test.T) & ~own
    degrees = training.sum(axis=0)
    oracles = {"popularity": degrees, "adamic_adar": training / np.log(degrees) @ training}
    scores = {name: expected(score, training | own, test & ~training, ties) for name, score in oracles.items()}
    assert found.model_dump()["scores"] == scores


def test_the_sample_and_the_paths_through_a_hub_are_bounded(spark, monkeypatch):
    monkeypatch.setattr(baselines, "MAX_DEGREE", 10)
    monkeypatch.setattr(ranking, "MAX_SOURCES", 30)
    star = spark.range(1, 200).selectExpr("0 src", "id dst").union(spark.sql("select 1, 2"))
    test = spark.range(3, 103).selectExpr("id src", "id + 50 dst")
    with RankingTest(star, test, False, 100, seed=0) as scored:
        found = scored.score({})
    assert (found.sources, found.sampled, found.candidates) == (150, 30, 200)
    assert 0 < found.scores["adamic_adar"].coverage * 200 < 25
