"""Comparing two stored graphs, in real Spark."""

from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pytest

from psembed.runs.manifest import Weighting
from psembed.spark_jobs.engine.hadoop import locate
from psembed.spark_jobs.engine.internals import collected, distributed
from psembed.spark_jobs.graph import build
from psembed.spark_jobs.graph.stored import StoredGraph, lost_edges, store_nodes, store_rows
from psembed.spark_jobs.hashing import node_keys
from psembed.spark_jobs.sources import SourceSettings
from psembed.spark_jobs.sources.edges import read_edges

pytestmark = pytest.mark.slow

KEYS = node_keys(pa.table({"id": np.arange(120)}))


@pytest.mark.parametrize(("directed", "range_rows"), [(False, (10**6, 900)), (True, (700, 10**6))])
def test_lost_edges_are_the_difference_of_the_sets(spark, tmp_path, monkeypatch, directed, range_rows):
    random = np.random.default_rng(0)
    before, others, added = (
        random.integers(nodes, size=(count, 2)) for nodes, count in [(100, 600), (120, 50), (120, 90)]
    )
    after = np.r_[before[:300], before[300:500, ::-1], others[:20], added]

    def stored(name, pairs, rows):
        monkeypatch.setattr(build, "RANGE_ROWS", rows)
        np.savetxt(path := tmp_path / f"{name}.csv", pairs, "%d", ",", header="src,dst", comments="")
        table = read_edges(spark, [str(path)], SourceSettings())
        until.callback(table.release)
        graph, folder = build.build_graph(table, Weighting(), directed, until), locate(spark, tmp_path / name)
        store_nodes(folder, graph.nodes)
        store_rows(folder, graph.blocks)
        assert (graph.nodes.ranges > 1) == (rows < 10**6)
        return StoredGraph(folder, graph.layout, folder.sizes())

    def as_set(pairs):
        return {tuple(pair if directed else sorted(pair)) for pair in pairs.tolist() if pair[0] != pair[1]}

    with ExitStack() as until:
        first, second = stored("before", before, range_rows[0]), stored("after", after, range_rows[1])
        others = others[others[:, 0] != others[:, 1]]
        listed = distributed(spark, pa.table(list(KEYS[others.T]), ["src", "dst"]))
        lost = np.column_stack(collected(lost_edges(spark, first, listed, second, until)).columns)
        assert len(lost) == len(as_set(lost)) > 100
        assert as_set(lost) == as_set(KEYS[np.r_[before, others]]) - as_set(KEYS[after])
        assert lost_edges(spark, second, None, second, until) is None
