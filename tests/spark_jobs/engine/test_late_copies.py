"""A copy of a task that outlives its job, as under Spark's speculation."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

import psembed
from psembed.psserver.client import Tier
from psembed.spark_jobs.training.rounds import TaskSweep
from tests.graphs import communities


@pytest.mark.slow
def test_late_copies_of_every_step_change_no_vector(spark, standing, monkeypatch, tmp_path):
    edges = pd.DataFrame(communities(200, outside=0.1), columns=["src", "dst"])
    ended = []

    def embed():
        table = psembed.embed(edges, algorithm="spectral", dim=8, steps=3, ps=standing.address)
        return np.stack(table.sort_values("id").vector)

    def sweep(self, work, sweep=TaskSweep.__call__):
        def noting(tier, nodes):
            (tmp_path / "stage").write_text(str(tier.stage))
            return work(tier, nodes)

        result = sweep(self, noting)
        ended.append((work, int((tmp_path / "stage").read_text())))
        for late, stage in ended:
            with Tier(standing.address) as tier, suppress(psembed.InputError):
                tier.stage = stage
                late(tier, np.arange(self.nodes, dtype=np.int32))
        return result

    expected = embed()
    for module in "training.rounds", "engine.tasks":  # so that steps are Spark jobs, as on a cluster
        monkeypatch.setattr(f"psembed.spark_jobs.{module}.runs_locally", lambda _: False)
    monkeypatch.setattr(TaskSweep, "__call__", sweep)
    np.testing.assert_array_equal(embed(), expected)
    assert len(ended) == 4
    assert all(stage for _, stage in ended)
