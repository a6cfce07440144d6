"""Both kinds of lease: a lock on a local file, and a renewed file behind Hadoop."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from psembed import BusyError
from psembed.runs import storage
from psembed.runs.storage import DiskLocation
from psembed.spark_jobs.engine.hadoop import locate


@pytest.fixture
def renewed(spark, remote, monkeypatch):
    monkeypatch.setattr(storage, "LAPSE_SECONDS", 6)
    monkeypatch.setattr(storage, "_RENEWALS", 24)
    return locate(spark, f"{remote.wasb}/lease")


def test_holders_of_a_lock_take_turns(tmp_path):
    counter = tmp_path / "counter"
    counter.write_text("0")

    def add():
        for _ in range(20):
            with storage.lease(DiskLocation(tmp_path / "lease"), "busy", 60):
                counter.write_text(str(int(counter.read_text()) + 1))

    threads = [threading.Thread(target=add) for _ in range(4)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert counter.read_text() == "80"


def test_a_renewed_lease_is_refused_while_it_lives_and_taken_once_it_is_silent(renewed, monkeypatch):
    with storage.lease(renewed, "busy") as first:
        with pytest.raises(BusyError, match="busy"), storage.lease(renewed, "busy"):
            pass
        first._released.set()  # as a stalled process, it renews no more
        first._renewer.join()
        monkeypatch.setattr(storage, "LAPSE_SECONDS", 1)
        with storage.lease(renewed, "busy") as second:
            second.confirm()
            with pytest.raises(BusyError, match="another has taken its lease"):
                first.confirm()
    assert not renewed.exists()


def test_a_waiter_takes_a_lease_that_is_released_while_it_is_listed(renewed, remote, tmp_path):
    (tmp_path / "lease").mkdir()
    remote.fail("list .*/lease", "java.io.FileNotFoundException", times=1)
    with storage.lease(renewed, "busy") as taken:
        taken.confirm()


def test_a_renewed_lease_is_handed_over_again_and_again(renewed):
    def take_turns():
        for _ in range(20):
            with storage.lease(renewed, "busy", 60) as own:
                own.confirm()

    with ThreadPoolExecutor() as threads:
        for thread in [threads.submit(take_turns) for _ in range(2)]:
            thread.result()
    assert not renewed.names()
