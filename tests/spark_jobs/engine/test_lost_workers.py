"""A Python worker that is lost while it reads is no fault of the input."""

import os
import signal

import pytest

from psembed import PsembedError
from psembed.spark_jobs.engine.failures import explained
from psembed.spark_jobs.engine.tasks import run_tasks

pytestmark = pytest.mark.slow


def failure_of(spark, work):
    with pytest.raises(PsembedError) as failed, explained("edges.csv", any_failure=True):
        run_tasks(spark, 2, work)
    assert failed.value.exit_code == 1
    return str(failed.value)


def test_a_killed_worker_is_named(spark):
    assert "killed or crashed" in failure_of(spark, lambda _: os.kill(os.getpid(), signal.SIGKILL))
    assert run_tasks(spark, 2, lambda number: number) == [0, 1]


@pytest.mark.parametrize(
    ("said", "reason"), [(r"Traceback\nNo module named x\n", "No module named x"), ("", "no reason")]
)
def test_a_worker_that_does_not_start_is_named(spark, monkeypatch, tmp_path, said, reason):
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\nprintf '{said}' >&2\nexit 1\n")
    python.chmod(0o700)
    monkeypatch.setattr(spark.sparkContext, "pythonExec", str(python))
    message = failure_of(spark, abs)
    assert "did not start" in message
    assert message.endswith(reason)
