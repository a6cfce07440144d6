"""Both kinds of lease: a lock on a local file, and a renewed file behind Hadoop."""

import threading
import uuid

import pytest

from psembed import BusyError
from psembed.runs.storage import leases
from psembed.runs.storage.places import LocalPlace
from psembed.spark_jobs.engine.hadoop import locate


@pytest.fixture
def remote(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "LAPSE_SECONDS", 1.5)
    table = uuid.uuid4().hex
    spark.sparkContext._jsc.hadoopConfiguration().set(f"fs.viewfs.mounttable.{table}.link./team", tmp_path.as_uri())
    return locate(spark, f"viewfs://{table}/team/lease")


def test_holders_of_a_lock_take_turns(tmp_path):
    counter = tmp_path / "counter"
    counter.write_text("0")

    def add():
        for _ in range(20):
            with leases.lease(LocalPlace(tmp_path / "lease"), "busy", 60):
                counter.write_text(str(int(counter.read_text()) + 1))

    threads = [threading.Thread(target=add) for _ in range(4)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert counter.read_text() == "80"


def test_a_renewed_lease_is_refused_while_it_lives_and_taken_once_it_is_silent(remote):
    with leases.lease(remote, "busy") as first:
        with pytest.raises(BusyError, match="busy"), leases.lease(remote, "busy"):
            pass
        first._released.set()  # as a stalled process, it renews no more
        first._renewer.join()
        with leases.lease(remote, "busy") as second:
            second.confirm()
            with pytest.raises(BusyError, match="another has taken its lease"):
                first.confirm()
    assert not remote.exists()
