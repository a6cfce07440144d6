import re
import subprocess
import sys
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from psembed import InputError, Tables, TierError
from psembed.psserver.arrays import RecentLists
from psembed.psserver.client import Tier
from tests.processes import eventually


def moved(tables, call):
    """The bytes that a call exchanges with the servers."""
    traffic = tables._tier.peers.traffic
    before = traffic["Push"] + traffic["Pull"]
    call().result()
    return traffic["Push"] + traffic["Pull"] - before


def test_ranges_and_lists_larger_than_a_message(tables):
    table, rng = tables.create("t", 30_001, 70, partitions=3, replicas=2), np.random.default_rng(0)
    expected = np.zeros((30_001, 70), np.float32)
    with table.worker(0) as worker:
        for keys in (range(30_001), np.flatnonzero(rng.random(30_001) < 0.9), range(5, 20_000, 7), [30_000], []):
            rows = rng.integers(-1, 2, (len(keys), 70))
            worker.push(keys, rows)
            expected[list(keys)] += rows
            assert_array_equal(worker.pull(keys).result(), expected[list(keys)])
    assert_array_equal(table.read(range(30_001)), expected)


def test_a_call_takes_its_arguments_at_once_and_waits_for_those_it_depends_on(tables):
    first, second, gate, rows = tables.create("a", 4, 1), tables.create("b", 4, 1), Future(), np.ones((4, 1))
    with first.worker(0) as one, second.worker(0) as other:
        pushed = one.push(range(4), rows, after=[gate])
        pulled = other.pull(range(4), after=[pushed])
        rows[:] = 7
        assert not first.read(range(4)).any()
        assert not pulled.done()
        gate.set_result(None)
        pulled.result()
        assert (first.read(range(4)) == 1).all()


def test_a_failed_dependency_stops_the_worker_before_its_clock_moves(tables):
    table, gate = tables.create("t", 4, 1), Future()
    worker = table.worker(0)
    worker.push([0], [[1]], after=[gate])
    gate.set_exception(ValueError("upstream"))
    with pytest.raises(ValueError, match="upstream"):
        worker.close()
    assert table.clock() == 0
    assert not table.read([0]).any()


GRADIENTS = np.array([[1.0, -2, 0.01], [3, 0.5, 0.02]])


def shrunk(x):
    return np.sign(x) * np.maximum(np.abs(x) - 0.5 * 0.1, 0) / (1 + 0.5 * 2)


@pytest.mark.parametrize(
    ("update", "parameters", "expected"),
    [
        ("sum", {}, GRADIENTS.sum(axis=0)),
        ("sgd", {"rate": 0.5}, -0.5 * GRADIENTS.sum(axis=0)),
        ("adagrad", {"rate": 0.5, "epsilon": 1}, -0.5 * (GRADIENTS / (1 + (GRADIENTS**2).cumsum(0)) ** 0.5).sum(0)),
        ("proximal", {"rate": 0.5, "l1": 0.1, "l2": 2}, shrunk(shrunk(-0.5 * GRADIENTS[0]) - 0.5 * GRADIENTS[1])),
    ],
)
def test_update_functions(tables, update, parameters, expected):
    with tables.create("t", 2, 3, update=update, parameters=parameters).worker(0) as worker:
        for gradient in GRADIENTS:
            worker.pull([0, 1])  # the cache must not hide the push
            worker.push([1], [gradient])
        assert_allclose(worker.pull([0, 1]).result(), [[0, 0, 0], expected], rtol=1e-5)


def test_a_function_that_only_the_servers_have(tables):
    table = tables.create("t", 2, 1, update="largest", parameters={"cap": 8}, state_width=2)
    table.write([1], [[10, 20]], state=True)
    with table.worker(0) as worker:
        worker.push([0, 1], [[5], [9]])
        worker.push([0, 1], [[3], [1]])
    assert table.read([0, 1]).tolist() == [[5], [8]]
    assert table.read([0, 1], state=True).tolist() == [[2, 2], [12, 22]]


@pytest.mark.parametrize(("update", "value", "message"), [("fussy", 13, "not thirteen"), ("sum", 3e38, "not finite")])
def test_a_refused_push_changes_nothing(tables, update, value, message):
    table = tables.create("t", 1, 1, update=update)
    table.write([0], [[2.0**127]])
    with pytest.raises(InputError, match=message), table.worker(0) as worker:
        worker.push([0], [[value]])
    assert table.read([0]) == 2.0**127


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"update": "my_updates:largest"}, "no update function 'my_updates:largest', only adagrad, broken"),
        ({"update": "broken"}, "could not be loaded"),
        ({"update": "sgd"}, "rate"),
        ({"update": "sgd", "parameters": {"rate": -1}}, "positive"),
        ({"keys": 0}, "at least one key"),
        ({"keys": 2**31, "width": 2**16}, "does not fit"),
        ({"width": 1.5}, "right kind"),
        ({"staleness": -1}, "staleness"),
        ({"replicas": 3}, "as many servers"),
    ],
)
def test_a_bad_table_is_refused_and_leaves_nothing_behind(tables, settings, message):
    with pytest.raises(InputError, match=message):
        tables.create("t", **{"keys": 10, "width": 2} | settings)
    assert not tables.create("t", 10, 2).read([0]).any()


@pytest.mark.parametrize(
    ("keys", "rows", "message"),
    [
        ([2, 1], [[1], [1]], "rising"),
        ([1, 1], [[1], [1]], "rising"),
        ([0.5], [[1]], "integers"),
        ([-1], [[1]], "0 to 9"),
        (range(10**15), [[1]], "0 to 9"),
        ([1], [1], "shape"),
        ([1], [[np.nan]], "NaN"),
        ([1], [["one"]], "numbers"),
    ],
)
def test_a_bad_push_is_refused_at_once(tables, keys, rows, message):
    with tables.create("t", 10, 1).worker(0) as worker, pytest.raises(InputError, match=message):
        worker.push(keys, rows)


def test_key_lists_go_once_and_again_if_the_server_forgot_them(tables):
    table, keys, rows = tables.create("t", 4000, 1, partitions=1), np.arange(0, 4000, 2), np.ones((2000, 1))
    with table.worker(0) as worker:
        worker.tick().result()
        first, second = (moved(tables, lambda: worker.push(keys, rows)) for _ in range(2))
        assert first - second == pytest.approx(4 * 2000, abs=30)
        table._ranges[0]._sent.get = lambda digest: True  # as after a failover: the client is wrong about the server
        worker.push(keys + 1, rows)
    assert table.read(range(4000)).ravel().tolist() == [2, 1] * 2000


def test_the_oldest_key_lists_are_forgotten():
    lists = RecentLists()
    for name in (b"a", b"b", b"c"):
        lists.add(name, name, 3 << 20)
        lists.get(b"a")
    assert [lists.get(name) for name in (b"a", b"b", b"c")] == [b"a", None, b"c"]


def test_zeros_are_left_out_both_ways(tables):
    rows = np.eye(200)
    with tables.create("t", 200, 200).worker(0) as worker:
        assert moved(tables, lambda: worker.push(range(200), rows)) < rows.size * 4 / 20
        assert moved(tables, lambda: worker.pull(range(200))) < rows.size * 4 / 20
        assert_array_equal(worker.pull(range(200)).result(), rows)


@pytest.mark.parametrize(
    ("significant", "seen"),
    [
        (lambda keys, pending: np.abs(pending) >= 2, [[2, 9], [0, 0]]),
        (lambda keys, pending: np.abs(pending).max(axis=1) >= 2, [[3, 9], [0, 0]]),
    ],
)
def test_a_filter_holds_updates_back_but_loses_none(tables, significant, seen):
    table = tables.create("t", 2, 2)
    with table.worker(0, significant=significant) as worker:
        for _ in range(3):
            worker.push([0, 1], [[1, 3], [0.5, 0]])
        assert worker.pull([0, 1]).result().tolist() == [[3, 9], [1.5, 0]]
        assert table.read([0, 1]).tolist() == seen
    assert table.read([0, 1]).tolist() == [[3, 9], [1.5, 0]]


def test_jobs_are_apart_and_freed_when_they_end_or_their_process_dies(servers, tables):
    mine = tables.create("t", 2, 1)
    mine.write([0], [[1]])
    with Tables(servers.address) as other:
        ended = other.create("t", 2, 1)
        assert not ended.read([0]).any()
    script = "import os, sys, psembed; psembed.Tables(sys.argv[1], lease=4).create('t', 10**6, 1); os._exit(0)"
    subprocess.run([sys.executable, "-c", script, servers.address], check=True)
    with Tier(servers.address) as tier:
        eventually(lambda: list(tier.status().map.stores) == [mine.name])
        eventually(lambda: sum(usage.array_bytes for usage in tier.status().usage.values()) == 10)
    with pytest.raises(TierError, match="its job ended"):
        tables.open(ended.name)
    assert mine.read([0]) == 1


def test_the_example_in_the_manual(servers):
    manual = (Path(__file__).parents[3] / "docs" / "tables.md").read_text()
    example, names = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], {}
    exec(example.replace("127.0.0.1:7600", servers.address), names)
    assert names["totals"].tolist() == [[20, 20], [0, 0], [20, 20]]
