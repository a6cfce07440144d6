"""A copy of a task that outlives its job, as under Spark's speculation, or of a write that was sent twice."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pytest

import psembed
from psembed.spark_jobs.training.rounds import TaskSweep
from tests.graphs import communities


@pytest.mark.slow
@pytest.mark.parametrize(("as_jobs", "slices"), [(True, 2), (False, 2), (False, 1)])
def test_late_copies_of_every_step_change_no_vector(spark, standing, monkeypatch, tmp_path, as_jobs, slices):
    edges = pd.DataFrame(communities(200, outside=0.1), columns=["src", "dst"])
    ended = []

    def embed():
        table = psembed.embed(edges, algorithm="spectral", dim=8, steps=3, ps=standing.address if slices > 1 else None)
        return np.stack(table.sort_values("id").vector)

    def sweep(self, work, sweep=TaskSweep.__call__):
        def noting(tier, nodes):
            (tmp_path / "stage").write_text(str(tier.stage))
            return work(tier, nodes)

        assert bool(self.store) != as_jobs
        result = sweep(self, noting)
        ended.append((work, int((tmp_path / "stage").read_text())))
        for late, stage in ended:
            with self.link.connect() as tier, suppress(psembed.InputError):
                tier.stage = stage
                late(tier, np.arange(self.nodes, dtype=np.int32))
        return result

    expected = embed()
    if as_jobs:  # as on a cluster
        for module in "training.rounds", "engine.tasks":
            monkeypatch.setattr(f"psembed.spark_jobs.{module}.runs_locally", lambda _: False)
    monkeypatch.setattr(TaskSweep, "__call__", sweep)
    np.testing.assert_array_equal(embed(), expected)
    assert len(ended) == 4
    assert all(stage for _, stage in ended)
