import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

import psembed
from tests.graphs import agreement, communities
from tests.outputs import vectors


@pytest.mark.slow
def test_a_dataframe_of_edges_gives_vectors_that_outlive_the_servers(spark):
    offset = 2**63 - 1000
    edges = spark.createDataFrame((communities(800, outside=0.15) + offset).tolist(), "src long, dst long")
    before = spark.conf.getAll
    result = psembed.embed(edges, dim=32, walk_length=20, servers=1)
    assert result.dtypes == [("id", "bigint"), ("vector", "array<float>")]
    rows = result.collect()
    assert agreement([row.id - offset for row in rows], np.array([row.vector for row in rows])) > 0.9
    assert spark.conf.getAll == before


@pytest.mark.slow
def test_with_out_the_result_is_the_published_run(spark, standing, tmp_path):
    edges = spark.createDataFrame([(1, 2), (2, 3)], "a int, b int")
    result = psembed.embed(edges, tmp_path / "out[0]", src="a", dst="b", dim=4, ps=standing.address)
    ids, matrix = vectors(tmp_path / "out[0]")
    assert dict(result.collect()) == dict(zip(ids, matrix.tolist(), strict=True))
    assert sorted(ids) == [1, 2, 3]


def test_a_mistake_raises_before_any_work(spark):
    with pytest.raises(psembed.InputError, match="did you mean dim"):
        psembed.embed(spark.range(1), dims=8)


@pytest.mark.slow
def test_hne_places_nodes_with_no_edge_and_answers_in_the_kind_of_its_features(spark, standing):
    random, edges = np.random.default_rng(0), communities(400, outside=0.1)
    words = [[f"t{node % 8}-{random.integers(3)}", f"noise{random.integers(30)}"] for node in range(480)]
    features = pl.DataFrame({"id": range(480), "words": words})
    matrix = sparse.coo_array((np.ones(len(edges)), edges.T), shape=(400, 400))
    result = psembed.embed(matrix, algorithm="hne", features=features, dim=16, ps=standing.address).sort("id")
    assert result["id"].to_list() == list(range(480))
    found = np.array(result["vector"].to_list())
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), 3, rtol=1e-3)
    centres = np.array([found[group:400:8].mean(axis=0) for group in range(8)])
    assert np.mean((found[400:] @ centres.T).argmax(axis=1) == np.arange(80) % 8) > 0.8  # chance is an eighth
    with pytest.raises(psembed.InputError, match="name that column, or that index, id"):
        psembed.embed(matrix, features=pd.DataFrame({"age": [30, 40], "city": ["a", "b"]}), ps=standing.address)
    with pytest.raises(psembed.InputError, match="pass --features"):
        psembed.embed(matrix, algorithm="hne")
