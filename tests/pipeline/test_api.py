import numpy as np
import pandas as pd
import pytest
from pyspark.sql import DataFrame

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


def test_other_kinds_of_table_are_named_for_what_they_are():
    class Connected(DataFrame):
        """Like Spark Connect's, it is a DataFrame and not a classic one."""

    with pytest.raises(psembed.InputError, match="belongs to a Spark Connect session"):
        psembed.embed(object.__new__(Connected))
    with pytest.raises(psembed.InputError, match=r"is a pandas\.DataFrame"):
        psembed.embed(pd.DataFrame({"src": [1], "dst": [2]}))
