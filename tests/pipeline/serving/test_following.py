"""A following service sees each erasure at once, and goes on following in a forked child."""

import json
import math
import socket
import subprocess
import sys
import threading
from urllib.request import ProxyHandler, build_opener

import numpy as np
import psutil
import pytest

import psembed
from psembed.errors import StorageError
from psembed.pipeline import erase
from psembed.pipeline.serving import loaded
from psembed.runs.storage import DiskLocation
from tests.outputs import ROOT
from tests.pipeline.serving.test_loaded import MATRIX, point_at, store
from tests.processes import eventually

# The parent has searched an index, whose library keeps threads, and forks while it is reading the next run.
FORKING = """
import faulthandler, os, sys, threading, time
import psembed
from psembed.pipeline.ranges import workers
from psembed.pipeline.recommend import search
from tests.processes import eventually
from pathlib import Path

search.INDEXED_ROWS = 1000
out = Path(sys.argv[1])
run = psembed.load(out, follow=0.02)
reading, read, parent = threading.Event(), workers.Part.table, os.getpid()

def slowly(*arguments):
    if os.getpid() == parent and not reading.is_set():
        reading.set()
        time.sleep(0.3)
    return read(*arguments)

workers.Part.table = slowly
(out / "LATEST").write_text("n1")
reading.wait()
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
    eventually(lambda: run.run_id == "n2")
    sys.exit()
faulthandler.dump_traceback_later(100, exit=True)
assert len(run.similar(0)) == 10
(out / "LATEST").write_text("n2")
eventually(lambda: run.run_id == "n2")
run.close()
eventually(lambda: all(thread.name != "psembed-follow" for thread in threading.enumerate()))
(out / "LATEST").write_text("n0")
assert run.reload() and len(run.similar(0)) == 10
(out / "LATEST").write_text("n2")
"""

SERVICE = """
import json, os, psembed

run = psembed.load("out", follow=0.1)

def app(environment, respond):
    respond("200 OK", [])
    return [json.dumps([os.getpid(), run.run_id, [match.id for match in run.similar(0, 200)]]).encode()]
"""


@pytest.fixture
def out(tmp_path):
    for night in range(2):
        store(tmp_path / "out", {"id": np.arange(200), "vector": MATRIX}, f"n{night}")
    (tmp_path / "ids").write_text("7\n")
    return tmp_path / "out"


@pytest.fixture
def short_notice(monkeypatch):
    for module in loaded, erase:
        monkeypatch.setattr(module, "NOTICE_SECONDS", 0.1)


def test_an_erased_node_is_gone_when_erase_returns_long_before_the_next_reload(out, offline, short_notice):
    with psembed.load(out, follow=3600) as run:
        assert 7 in run
        offline("erase", out, "--ids", out.parent / "ids")
        assert 7 not in run
        assert {match.id for match in run.similar(0, 200)} == set(range(1, 200)) - {7}
        np.testing.assert_array_equal(run.vector(edges=[7, 8]), run.vector(edges=[8]))
        with pytest.raises(psembed.InputError, match="no vector for the node 7"):
            run.vector(7)
        assert (len(run), run.reload(), len(run)) == (200, True, 199)


def test_an_interrupted_erasure_hides_its_nodes_too(out, offline, monkeypatch):
    run = psembed.load(out)
    monkeypatch.setattr(DiskLocation, "move_over", lambda *_: sys.exit(137))
    offline("erase", out, "--ids", out.parent / "ids", code=137)
    with pytest.raises(psembed.BusyError, match="unfinished"):
        run.reload()
    assert (7 in run, 8 in run) == (False, True)


def test_calls_wait_for_a_late_look_but_not_for_storage_that_is_down(out, offline, short_notice, monkeypatch):
    warnings = []
    monkeypatch.setattr(loaded.log, "warning", lambda message, *parts: warnings.append(message % parts))
    asked, answering, head_of = threading.Event(), threading.Event(), loaded.head_of

    def stalled(place):
        asked.set()
        answering.wait()
        return head_of(place)

    def failing(_):
        raise StorageError("out of reach")

    with psembed.load(out, follow=3600) as run:
        monkeypatch.setattr(loaded, "PATIENCE_SECONDS", 60)
        monkeypatch.setattr(loaded, "head_of", stalled)
        asked.wait()
        offline("erase", out, "--ids", out.parent / "ids")
        threading.Timer(0.05, answering.set).start()
        assert 7 not in run

        monkeypatch.setattr(loaded, "PATIENCE_SECONDS", 0.01)
        answering.clear()
        eventually(lambda: 8 in run and run._follower._trusted_until == math.inf)
        monkeypatch.setattr(loaded, "head_of", failing)
        answering.set()
        eventually(lambda: warnings)
        assert warnings == ["still serving run n0: out of reach"]
        assert 8 in run


@pytest.mark.slow
def test_a_child_that_is_forked_during_a_reload_follows(tmp_path):
    random = np.random.default_rng(0)
    matrix = random.normal(size=(30, 16))[random.integers(30, size=4000)] + random.normal(0, 0.5, (4000, 16))
    for night in range(3):
        store(tmp_path, {"id": np.arange(4000), "vector": matrix}, f"n{night}")
    subprocess.run([sys.executable, "-c", FORKING, tmp_path], cwd=ROOT, check=True, timeout=200)


@pytest.mark.slow
def test_every_worker_of_gunicorn_with_preload_follows(out, offline, monkeypatch):
    monkeypatch.setattr(erase, "NOTICE_SECONDS", loaded.NOTICE_SECONDS)
    (out.parent / "service.py").write_text(SERVICE)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        flags = "--preload", "--workers", "2", "--bind", f"fd://{listener.fileno()}", "--no-control-socket"
        command = [sys.executable, "-m", "gunicorn", *flags, "service:app"]
        master = subprocess.Popen(command, cwd=out.parent, pass_fds=[listener.fileno()])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"

    def ask_both():
        """One worker is suspended, so that the other answers."""
        for worker in workers:
            worker.suspend()
            try:
                with build_opener(ProxyHandler({})).open(url, timeout=100) as response:
                    answer = json.load(response)
            finally:
                worker.resume()
            assert answer[0] != worker.pid
            yield answer[1:]

    try:
        eventually(lambda: len(psutil.Process(master.pid).children()) == 2)
        workers = psutil.Process(master.pid).children()
        assert all(run_id == "n0" and 7 in ids for run_id, ids in ask_both())
        point_at(out, "n1")
        eventually(lambda: {run_id for run_id, _ in ask_both()} == {"n1"})
        offline("erase", out, "--ids", out.parent / "ids")
        assert [7 in ids for _, ids in ask_both()] == [False, False]
        offline("rollback", out, "--to", "n0")
        eventually(lambda: {run_id for run_id, _ in ask_both()} == {"n0"})
    finally:
        master.terminate()
        master.wait()
