"""Local Spark and its servers share a container's memory, and a machine with other users."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest

from psembed.errors import StorageError
from psembed.pipeline import cli
from psembed.psserver import machine
from psembed.psserver.launcher import local_capacity
from psembed.spark_jobs.engine.executors import capacity_for, driver_heap
from psembed.spark_jobs.engine.session import _JVM_FLAGS, SHORT_LIFE, SMALL_BYTES, heap_bytes
from psembed.spark_jobs.engine.tasks import at_hand, partition_number, run_on_partitions, run_tasks

GIB = 1 << 30


@pytest.fixture
def limit(tmp_path, monkeypatch):
    """The file that holds the limit of a container on a host with 256 GiB, of which 100 are free."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=256 * GIB, available=100 * GIB))
    monkeypatch.setattr(machine, "_CONTAINER_LIMITS", [tmp_path / "memory.max"])
    return tmp_path / "memory.max"


@pytest.mark.parametrize(
    ("text", "heap", "each"), [("max", 64, 50), (8 * GIB, 2, 3), (3 * GIB, 1, 1), (GIB, 0.5, 0.25)]
)
def test_the_heap_and_the_servers_stay_within_the_limit(limit, text, heap, each):
    limit.write_text(f"{text}\n")
    assert (heap_bytes(), local_capacity(2, heap_bytes())) == (heap * GIB, each * GIB)


def test_other_users_can_neither_read_nor_fetch_what_local_spark_shuffles(spark):
    folder = Path(spark._jvm.java.lang.System.getProperty("java.io.tmpdir"))
    spark.range(0, 1000, 1, 2).repartition(2).collect()
    assert any(folder.glob("blockmgr-*/*/shuffle_*"))
    assert folder.stat().st_mode & 0o777 == 0o700
    assert spark.sparkContext.getConf().get("spark.authenticate") == "true"


def test_a_plan_leaves_the_running_jvm_its_heap(spark, limit):
    limit.write_text(str(driver_heap(spark) + 2 * GIB))
    assert capacity_for(spark, 2) == GIB


def test_queries_get_their_workers_from_the_daemon_that_was_started_ahead(spark):
    assert run_tasks(spark, 2, lambda _: os.getppid())[:1] == spark.sparkContext.runJob(
        spark.sparkContext.parallelize([0], 1), lambda _: [os.getppid()]
    )


@pytest.mark.slow
def test_tasks_find_a_callers_module_in_the_working_folder_which_hides_none_of_ours(tmp_path):
    (tmp_path / "psembed/runs").mkdir(parents=True)  # as `--out psembed` leaves it
    (tmp_path / "numba.py").write_text("raise ImportError")
    (tmp_path / "own.py").write_text("ANSWER = 42")
    program = """
from psembed.spark_jobs.engine.session import start_spark
from psembed.spark_jobs.engine.tasks import run_tasks
print(run_tasks(start_spark(2), 2, lambda _: __import__("own").ANSWER))
"""
    assert subprocess.check_output([sys.executable, "-P", "-c", program], cwd=tmp_path, text=True) == "[42, 42]\n"


def test_the_jvm_starts_with_a_heap_that_the_user_has_capped():
    subprocess.run(["java", *_JVM_FLAGS, "-Xmx500m", "-version"], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("line", "short"),
    [
        ("run small --out out", True),
        ("run small --out out large", False),
        ("run small --out=o out", False),
        ("run small --directed large", False),
        ("walk small --out out", False),
    ],
)
def test_the_early_jvm_does_without_its_compiler_only_if_every_input_is_small(tmp_path, monkeypatch, line, short):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("psembed.spark_jobs.engine.session.launch_jvm", launch := Mock())
    Path("out").mkdir()
    Path("small").write_bytes(bytes(10))
    Path("large").write_bytes(bytes(SMALL_BYTES))
    name, *arguments = line.split()
    cli._launch_jvm(name, arguments, Mock())
    launch.assert_called_once_with(False, [SHORT_LIFE] * short)


def test_workers_import_pyspark_from_the_compiled_package_and_not_from_its_archive(spark):
    path, _ = run_tasks(spark, 2, lambda _: sys.modules["pyspark"].__file__)
    assert Path(path).is_file()


def test_local_spark_leaves_a_frame_at_hand_to_this_process_unless_the_storage_fails(spark):
    driver, frame = os.getpid(), at_hand(spark.range(0, 5, 1, 1))

    def work(batches, fails=False):
        if fails and os.getpid() == driver:
            raise StorageError("try again later")
        return os.getpid() == driver, partition_number(), sum(map(len, batches))

    assert run_on_partitions(frame, work) == [(True, 0, 5)]
    assert run_on_partitions(frame, lambda batches: work(batches, fails=True)) == [(False, 0, 5)]
