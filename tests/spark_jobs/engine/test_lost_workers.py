"""A Python worker that is lost while it reads is no fault of the input."""

import os
import signal

import pytest
from pyspark.errors import PySparkException

from psembed import PsembedError
from psembed.pipeline.cli.console import one_message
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


def test_a_python_that_is_absent_is_named(spark, monkeypatch, tmp_path):
    monkeypatch.setattr(spark.sparkContext, "pythonExec", str(tmp_path / "absent"))
    assert f'did not start: Cannot run program "{tmp_path}/absent"' in failure_of(spark, abs)


def test_a_lost_executor_passes_through():
    with pytest.raises(PySparkException), explained("edges.csv", any_failure=True):
        raise PySparkException("Lost task 0.3 in stage 1.0: ExecutorLostFailure (executor 2 exited)")


def test_verbose_keeps_the_trace_of_a_lost_worker():
    with pytest.raises(SystemExit, match="1"), one_message(verbose=False):
        raise PsembedError("lost")
    with pytest.raises(PsembedError), one_message(verbose=True):
        raise PsembedError("lost")
