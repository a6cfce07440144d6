"""What psembed makes of a managed cluster's settings."""

from collections import Counter

import pytest

from psembed import GateError, TierError
from psembed.runs.locks import failing_once
from psembed.runs.storage import DiskLocation
from psembed.spark_jobs.engine.executors import Site, deal_servers
from psembed.spark_jobs.engine.session import WORKER_BYTES, Grant

GIB = 1 << 30


@pytest.mark.parametrize(
    ("master", "settings", "spare"),
    [
        ("spark://master:7077", {"memoryOverhead": "8g"}, None),
        ("yarn", {"memoryOverhead": "8192", "cores": "2"}, 8 * GIB - 2 * WORKER_BYTES),
        ("yarn", {"memoryOverhead": "8G", "pyspark.memory": "1g"}, 8 * GIB),
        ("k8s://https://api", {"memoryOverheadFactor": "0.5"}, 2 * GIB - WORKER_BYTES),
        ("yarn", {"cores": "4"}, 0),
    ],
)
def test_servers_get_what_a_container_has_beside_the_heap_and_the_workers(master, settings, spare):
    config = {f"spark.executor.{name}": value for name, value in (settings | {"memory": "4g"}).items()}
    assert Grant.of((config | {"spark.master": master}).get) == (4 * GIB, spare)


def test_servers_go_to_empty_containers_and_among_those_to_empty_hosts():
    a1, a2, a3, b1 = (Site(name[0], "", name) for name in ("a1", "a2", "a3", "b1"))
    assert +deal_servers({a1: 0, a2: 0, a3: 0, b1: 0}, 2) == Counter([a1, b1])
    assert deal_servers({a1: 1, a2: 0, a3: 0, b1: 1}, 2) == Counter([a1, a2, a3, b1])


def test_yarns_second_attempt_repeats_a_passing_failure_and_no_final_one(tmp_path, monkeypatch):
    def attempt(application, number, failure):
        monkeypatch.setenv("CONTAINER_ID", f"container_e03_1700000000000_{application:04}_{number:02}_000001")
        worked = False
        with pytest.raises((GateError, TierError)) as raised, failing_once(DiskLocation(tmp_path)):  # noqa: PT012
            worked = True
            raise failure("failed")
        return worked, raised.type

    assert [attempt(1, number, TierError) for number in (1, 2)] == [(True, TierError)] * 2
    assert [attempt(2, 1, GateError), attempt(2, 2, TierError)] == [(True, GateError), (False, GateError)]
    assert attempt(3, 2, TierError) == (True, TierError)
