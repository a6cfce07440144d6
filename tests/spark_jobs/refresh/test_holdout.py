"""The edges that a refresh keeps from training."""

import numpy as np
import pyarrow as pa

from psembed.spark_jobs.refresh.holdout import UNTRAINED, WANTED_EDGES, hold_out
from psembed.spark_jobs.sources.edges import EdgeTable
from tests.graphs import communities


def test_a_log_that_repeats_its_pairs_gives_enough_of_them_with_all_their_rows(spark):
    edges = np.tile(communities(1500, degree=16), (10, 1))
    rows = spark.createDataFrame(pa.table({"src": edges[:, 0], "dst": edges[:, 1], "weight": np.ones(len(edges))}))
    rest, held = hold_out(EdgeTable(rows, "log", False, False, False, [], len(edges), len(edges), {}, None), 0.01)
    assert 0.75 * WANTED_EDGES < len(held.edges) < 1.25 * WANTED_EDGES
    assert len(edges) - rest.rows.count() == rest.dropped["held_out"] >= 10 * len(held.edges)


def test_no_pair_that_the_vectors_ever_trained_on_is_held_out(spark):
    """The graph grows, so nodes gain the second edge that lets their first be held out. The last raises the share."""
    edges = np.random.default_rng(0).permutation(communities(3000, degree=4))
    history, trained, counts = UNTRAINED, set(), []
    for size, share in (2000, 0.1), (4000, 0.1), (len(edges), 0.2):
        rows = spark.createDataFrame(
            pa.table({"src": edges[:size, 0], "dst": edges[:size, 1], "weight": np.ones(size)})
        )
        rest, held = hold_out(EdgeTable(rows, "log", False, False, False, [], size, size, {}, None), share, history)
        kept = {(row.src, row.dst) for row in rest.rows.collect()}
        assert not (set(map(tuple, edges[:size].tolist())) - kept) & trained
        history, trained = held.history, trained | kept
        counts.append(len(held.edges))
    assert 0 < counts[0] < counts[1] < counts[2]
