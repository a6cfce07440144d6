"""The edges that a refresh keeps from training."""

import numpy as np
import pyarrow as pa

from psembed.spark_jobs.refresh.holdout import WANTED_EDGES, hold_out
from psembed.spark_jobs.sources.edges import EdgeTable
from tests.graphs import communities


def test_a_log_that_repeats_its_pairs_gives_enough_of_them_with_all_their_rows(spark):
    edges = np.tile(communities(1500, degree=16), (10, 1))
    rows = spark.createDataFrame(pa.table({"src": edges[:, 0], "dst": edges[:, 1], "weight": np.ones(len(edges))}))
    rest, held = hold_out(EdgeTable(rows, "log", False, False, False, [], len(edges), len(edges), {}, None), 0.01)
    assert 0.75 * WANTED_EDGES < len(held.edges) < 1.25 * WANTED_EDGES
    assert len(edges) - rest.rows.count() == rest.dropped["held_out"] >= 10 * len(held.edges)
