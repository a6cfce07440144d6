"""Rows from the tier to Spark, and the blocks in which a sweep takes them."""

from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pytest

from psembed.psserver.specs import MAX_MESSAGE_BYTES, MAX_NODES
from psembed.spark_jobs.engine.tasks import TierLink, run_on
from psembed.spark_jobs.graph.blocks import number_nodes
from psembed.spark_jobs.training.export import VECTOR, among, model_tables
from psembed.spark_jobs.training.rounds import stride_for
from psembed.spark_jobs.vectors import float_matrix
from tests.graphs import new_slices


def test_a_table_among_some_keys_has_their_rows_and_fetches_no_others(spark, job):
    slices, link = new_slices(job, 500), TierLink(job.tier.address, 30)
    given = spark.range(0, 500, 1, 1).selectExpr("id", "id * 7 as key", "0L as fingerprint", "1 as visits")
    with ExitStack() as until:
        nodes = number_nodes(given, until)
        vectors, _ = model_tables(nodes, link, slices.store, {"vector": (VECTOR, lambda rows: rows.u)}, {})
        (found,) = run_on(among(vectors, np.array([21, 70, 1])), list)
        assert run_on(among(vectors, np.array([1])), list) == [[]]
    found = pa.Table.from_batches(found)
    assert sorted(found["id"].to_pylist()) == [3, 10]
    np.testing.assert_array_equal(float_matrix(found["vector"]), slices.read(found["index"].to_numpy())[0][:, 0])
    assert 0 < link.traffic(job.tier)["Multiply"] < 1000


@pytest.mark.parametrize("nodes", [1, 10**5, 12_000_000, MAX_NODES])
@pytest.mark.parametrize("dim", [2, 3, 128])
def test_the_nodes_of_a_sweeps_block_fit_a_message_with_their_histories(nodes, dim):
    assert 12 * -(-nodes // stride_for(nodes, dim)) <= MAX_MESSAGE_BYTES // 2
