"""The installed command, with its own servers, while its processes are killed, paused, added and drained."""

import json
import re
import subprocess
from contextlib import ExitStack, suppress

import psutil
import pytest

from psembed.psserver.access import Access
from psembed.psserver.client import Tier
from psembed.psserver.client.slices import SlicesClient
from tests.graphs import communities
from tests.outputs import COMMAND, communities_found, micro_f1, report, write_edges
from tests.processes import all_ended, eventually

TWO_COPIES = "--servers", 3, "--replicas", 2
EARLY_CHECKPOINT = "--checkpoint-seconds", 0.5  # well before the end, which a fast machine reaches in two seconds


class Running:
    """`psembed run` in a child process, and the faults that can be done to what it started."""

    def __init__(self, edges, out, *flags):
        self.out, self._log, self._stack = out, out.with_suffix(".log"), ExitStack()
        with self._log.open("w") as log:
            self.driver = psutil.Popen([COMMAND, "run", edges, "--out", out, *map(str, flags)], stdout=log, stderr=log)

    def __enter__(self):
        self.until_said("ingest: done")
        arguments = json.loads(self.processes("server")[0].cmdline()[-1])
        self.token_file = arguments["access"]["token_file"]
        self.tier = self._stack.enter_context(Tier(arguments["coordinator"], 30, Access.load(self.token_file)))
        return self

    def __exit__(self, *_):
        self._stack.close()
        with suppress(psutil.NoSuchProcess):
            for process in [*self.driver.children(recursive=True), self.driver]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    @property
    def said(self):
        return self._log.read_text()

    def until(self, condition):
        def met():
            assert self.driver.poll() is None, self.said
            return condition()

        return eventually(met, 300)

    def until_said(self, text):
        self.until(lambda: text in self.said)

    def until_pushing(self):
        self.until(lambda: any(usage.array_bytes for usage in self.tier.status().usage.values()))

    def until_walking(self):
        self.until(self._vectors)

    def until_trained(self, walks):
        """Wait for this many walks of the current round."""
        slices = SlicesClient(self.tier, self.until(self._vectors))
        self.until(lambda: sum(slices.progress().positions.values()) >= walks)

    def finish(self):
        assert self.driver.wait(400) == 0, self.said
        return report(self.out)

    def processes(self, word):
        return [child for child in self.driver.children(recursive=True) if word in _arguments(child)]

    def leader(self, index=0):
        """The server that leads a slice, or else the graph's partition of that number."""

        def pid():  # 0 until a restarted coordinator has heard from the server
            status = self.tier.status()
            store = status.map.stores[max(status.map.stores)]
            return status.usage[store.partitions[index].copies[0].server].pid

        return psutil.Process(self.until(pid))

    def until_whole(self):
        def whole():
            stores = self.tier.status().map.stores.values()
            return all(len(p.copies) == 2 and not p.joining for store in stores for p in store.partitions)

        self.until(whole)

    def kill_server(self, index=0):
        victim = self.leader(index)
        victim.kill()
        self._until_gone(victim)

    def pause_server(self):
        victim = self.leader()
        victim.suspend()
        self._until_gone(victim)
        victim.resume()

    def kill_worker(self):
        workers = [process for process in self.processes("pyspark.worker") if not process.children()]
        max(workers, key=lambda process: (bool(process.net_connections()), sum(process.cpu_times()))).kill()

    def restart_coordinator(self):
        self.processes("coordinator")[0].kill()
        self.until_said("restarting it")

    def join_and_drain(self):
        command = [COMMAND, "server", "--ps", self.tier.address, "--token-file", self.token_file]
        server = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        self._stack.callback(server.wait)
        self._stack.callback(server.kill)
        self.until(lambda: any(u.pid == server.pid and u.array_bytes for u in self.tier.status().usage.values()))
        leaver = self.leader()
        leaver.terminate()
        self.until(lambda: all_ended([leaver]))

    def _until_gone(self, server):
        self.until(lambda: all(usage.pid != server.pid for usage in self.tier.status().usage.values()))

    def _vectors(self):
        return next((name for name in self.tier.status().map.stores if name.endswith("/vectors")), None)


def _arguments(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


@pytest.fixture
def edges(tmp_path):
    return write_edges(tmp_path / "edges.csv", communities(8000, outside=0.15))


@pytest.mark.slow
def test_two_copies_carry_a_job_through_one_fault_after_another(edges, tmp_path):
    with Running(edges, tmp_path / "out", *TWO_COPIES, "--dim", 48, "--walks-per-node", 20) as job:
        job.until_pushing()
        job.kill_server()
        job.until_trained(5000)
        job.kill_worker()
        job.restart_coordinator()
        job.until_whole()
        job.kill_server()
        figures = job.finish()
    assert figures["tier"]["reloads"] == 0
    assert communities_found(tmp_path / "out") > 0.95
    assert re.search(r"^train: \d+%, [\d,.]+ tokens/s, \d+:\d\d:\d\d left, loss 0\.\d+$", job.said, re.MULTILINE)
    assert not re.search(r"WARN|INFO|log4j|Exception|Traceback|\x1b", job.said)


@pytest.mark.exhaustive
def test_one_copy_resumes_from_its_checkpoint_after_a_stalled_server_and_a_killed_driver(edges, tmp_path):
    out, flags = tmp_path / "out", ("--run-id", "night", "--dim", 32, "--walk-length", 60, *EARLY_CHECKPOINT)
    with Running(edges, out, *flags) as job:
        job.until_said("saved a checkpoint")
        job.leader().suspend()
        job.until_said("resuming from the checkpoint")
        assert re.search(r"server 127\.0\.0\.1:\d+ stopped answering", job.said)
        children = job.driver.children(recursive=True)
        job.driver.kill()
        eventually(lambda: all_ended(children))
    assert not (out / "LATEST").exists()
    with Running(edges, out, *flags, "--servers", 1) as job:
        training = job.finish()["training"]
    assert 0 < training["resumed_at_round"] < training["rounds"]
    assert training["tokens"] == 8000 * 10 * 60
    assert communities_found(out) > 0.95
    assert not any((out / "checkpoints").iterdir())


@pytest.fixture(scope="module")
def undisturbed(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("undisturbed") / "out"
    with Running(data / "blogcatalog/edges.tsv.gz", out, *TWO_COPIES) as job:
        job.finish()
    return micro_f1(data, "blogcatalog", out)


FAULTS = {
    "server killed in the push": lambda job: (job.until_pushing(), job.kill_server(0)),
    "server killed in the walks": lambda job: (job.until_walking(), job.kill_server(1)),
    "server killed in training": lambda job: (job.until_trained(40_000), job.kill_server(2)),
    "server paused, then woken": lambda job: (job.until_trained(30_000), job.pause_server()),
    "Spark worker killed": lambda job: (job.until_trained(40_000), job.kill_worker()),
    "coordinator restarted": lambda job: (job.until_trained(30_000), job.restart_coordinator()),
    "join, then drain": lambda job: (job.until_trained(1000), job.join_and_drain()),
    "one copy, server killed": lambda job: (job.until_said("saved a checkpoint"), job.kill_server()),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("fault", FAULTS)
def test_no_fault_costs_quality_on_blogcatalog(data, undisturbed, tmp_path, fault):
    one_copy = fault.startswith("one copy")
    flags = ("--servers", 3, *EARLY_CHECKPOINT) if one_copy else TWO_COPIES
    with Running(data / "blogcatalog/edges.tsv.gz", tmp_path / "out", *flags) as job:
        FAULTS[fault](job)
        figures = job.finish()
    score = micro_f1(data, "blogcatalog", tmp_path / "out")
    print(f"{fault}: micro-F1 {score} against {undisturbed}, training {figures['stages']['train']['seconds']} s")
    assert figures["tier"]["reloads"] == one_copy == (figures["training"]["resumed_at_round"] > 0)
    assert abs(score - undisturbed) <= 0.01
