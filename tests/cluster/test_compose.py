"""The mini-cluster of docker-compose.yml, with every role in a container of its own."""

import json
import os
import re
import subprocess
import uuid
from contextlib import contextmanager

import httpx
import numpy as np
import pyarrow.parquet as pq
import pytest

import psembed
from tests.cluster.images import IMAGE, build_image, call, obstacle, succeeds
from tests.graphs import communities
from tests.outputs import ROOT, communities_found, latest, micro_f1, report, write_edges
from tests.processes import eventually

pytestmark = pytest.mark.timeout(1500)
STANDING = "--ps", "coordinator:7600", "--token-file", "/secrets/token"


class Cluster:
    def __init__(self):
        self.project = f"psembed-test-{uuid.uuid4().hex[:6]}"
        settings = {
            "PSEMBED_IMAGE": IMAGE,
            "PSEMBED_PS_PORT": "",
            "PSEMBED_SPARK_UI_PORT": "",
            "PSEMBED_SERVE_PORT": "",
        }
        self.environment = os.environ | settings | {"COMPOSE_PROJECT_NAME": self.project, "COMPOSE_HTTP_TIMEOUT": "300"}
        self.program = ["docker", "compose"] if succeeds("docker", "compose", "version") else ["docker-compose"]

    def compose(self, *arguments):
        return call(*self.program, *arguments, cwd=ROOT, env=self.environment)

    def container(self, service):
        return self.compose("ps", "-q", service).strip()

    def inside(self, service, *command):
        return call("docker", "exec", self.container(service), *command)

    @contextmanager
    def job(self, out, *flags):
        """Submit blogcatalog, give a function that waits for its log to match, and copy the run to `out`."""
        log, remote = out.with_suffix(".log"), f"/data/{uuid.uuid4().hex}"
        command = [*self.program, "run", "--rm", "-T", "submit", "run", "/data/edges.tsv.gz", "--out", remote, *flags]
        with log.open("w") as file:
            driver = subprocess.Popen(command, cwd=ROOT, env=self.environment, stdout=file, stderr=file)

        def until(pattern):
            eventually(lambda: re.search(pattern, log.read_text()) or driver.poll() is not None, 600)
            assert driver.poll() is None, log.read_text()

        try:
            yield until
            assert driver.wait(900) == 0, log.read_text()
        finally:
            driver.kill()
        call("docker", "cp", f"{self.container('master')}:{remote}", out)


@pytest.fixture(scope="module")
def cluster():
    if reason := obstacle():
        pytest.skip(reason)
    build_image()
    made = Cluster()
    yield made
    made.compose("--profile", "nightly", "kill")
    made.compose("--profile", "nightly", "down", "--volumes", "--remove-orphans", "--timeout", "0")


def check_token_unseen(cluster, *texts):
    interface = cluster.inside("master", "curl", "--silent", "http://master:8080/json/")
    tokens = cluster.inside("master", "cat", "/secrets/token", "/secrets/serve-token").split()
    said = "".join([*texts, cluster.compose("logs"), interface])
    assert [token in said for token in set(tokens)] == [False, False]


@pytest.mark.slow
def test_the_containers_come_up_unprivileged_and_train_on_the_standing_tier(cluster, tmp_path):
    cluster.compose("up", "--detach")
    edges, out = write_edges(tmp_path / "edges.csv", communities(800, outside=0.15)), tmp_path / "out"
    call("docker", "cp", edges, f"{cluster.container('master')}:/data/")
    flags = "--out", "/data/small", "--dim", "48", "--walk-length", "20", *STANDING
    said = cluster.compose("run", "--rm", "-T", "submit", "run", "/data/edges.csv", *flags)
    call("docker", "cp", f"{cluster.container('master')}:/data/small", out)
    assert communities_found(out) > 0.9
    assert report(out)["tier"]["servers"] == report(out)["training"]["slices"] == 3
    for container in json.loads(call("docker", "inspect", *cluster.compose("ps", "-q").split())):
        assert container["Config"]["User"] == "10001"
        published = [entry for entries in container["NetworkSettings"]["Ports"].values() for entry in entries or []]
        assert all(entry["HostIp"] == "127.0.0.1" for entry in published)
    check_token_unseen(cluster, said)


@pytest.mark.exhaustive
def test_the_demo_runs_across_containers_and_leaves_its_result_on_the_host(cluster, tmp_path):
    said = call(ROOT / "deploy/cluster-demo.sh", tmp_path, env=cluster.environment)
    ours, popular = map(int, re.search(r"(\d+)% of all picks .* (\d+)% would", said).groups())
    assert popular < 25 < 75 < ours
    assert "DAGScheduler" not in said
    figures = report(tmp_path)
    assert pq.read_table(latest(tmp_path) / "embeddings").num_rows == figures["nodes"] == 1248
    assert figures["tier"]["servers"] == 3
    check_token_unseen(cluster, said, *(path.read_text() for path in tmp_path.rglob("*.json")))


@pytest.mark.exhaustive
def test_the_scheduled_service_refreshes_and_outlives_a_bad_night_and_its_run_is_served(cluster, data, tmp_path):
    edges, out = np.loadtxt(data / "cora/edges.tsv.gz", int, skiprows=1), tmp_path / "out"

    def deliver(rows):
        call("docker", "cp", write_edges(tmp_path / "edges.csv", rows), f"{cluster.container('master')}:/data/")

    cluster.environment["PSEMBED_EVERY"] = "10"  # less than a night takes, so that each follows the last at once
    cluster.compose("up", "--detach", "nightly", "serve")
    follow, nights = ["docker", "logs", "--follow", cluster.container("nightly")], []
    with subprocess.Popen(follow, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as log:
        try:
            for line in log.stdout:
                print(line, end="", flush=True)
                if ended := re.match(r"run (\w+) ended with code (\d+)", line):
                    nights.append(ended.groups())
                    if len(nights) == 3:
                        break
                    # The first night had no input. This arrives while the next one's Spark is still starting.
                    deliver(edges[np.arange(len(edges)) % 20 > 0] if len(nights) == 1 else edges)
        finally:
            cluster.compose("stop", "nightly")
    ids, codes = zip(*nights, strict=True)
    assert codes == ("2", "0", "0")
    call("docker", "cp", f"{cluster.container('master')}:/data/nightly", out)
    assert latest(out).name == ids[2]
    assert [report(out)["refresh"][key] for key in ("start", "previous")] == ["warm", ids[1]]
    assert micro_f1(data, "cora", out) > 0.78

    eventually(lambda: "listening on" in cluster.compose("logs", "serve"), 600, pause=2)
    url = f"http://{cluster.compose('port', 'serve', '8000').strip()}"
    token = cluster.inside("serve", "cat", "/secrets/serve-token").strip()
    node = int(edges[0, 0])
    with httpx.Client(
        base_url=url, headers={"authorization": f"Bearer {token}"}, trust_env=False, timeout=60
    ) as client:
        eventually(lambda: client.get("/run").json()["run_id"] == ids[2], pause=1)
        found = client.post("/similar", json={"id": node}).json()["items"]
        assert [item["id"] for item in found] == [str(match.id) for match in psembed.load(out).similar(node)]
        assert client.get("/run", headers={"authorization": ""}).status_code == 401
        assert "explorer" in client.get("/").text
    check_token_unseen(cluster)


@pytest.fixture
def blogcatalog(cluster, data, tmp_path, request):
    """A whole cluster with the graph on it. Checks the quality of the run that the test leaves in the folder."""
    cluster.compose("up", "--detach")
    call("docker", "cp", data / "blogcatalog/edges.tsv.gz", f"{cluster.container('master')}:/data/")
    yield tmp_path / "out"
    score = micro_f1(data, "blogcatalog", tmp_path / "out")
    print(f"\n{request.node.name}: micro-F1 {score}, {report(tmp_path / 'out')['tier']}")
    assert score >= 0.41


@pytest.mark.exhaustive
def test_blogcatalog_on_the_standing_tier(cluster, blogcatalog):
    with cluster.job(blogcatalog, *STANDING):
        pass
    assert report(blogcatalog)["tier"]["servers"] == 3


@pytest.mark.exhaustive
def test_blogcatalog_on_servers_that_the_job_starts_and_ends(cluster, blogcatalog):
    def servers():
        return [cluster.inside(f"worker-{n}", "ps", "-eww", "-o", "args").count("psserver server") for n in (1, 2)]

    with cluster.job(blogcatalog) as until:
        until("push: done")
        assert servers() == [1, 1]
    eventually(lambda: servers() == [0, 0])


@pytest.mark.exhaustive
@pytest.mark.parametrize(("fault", "service"), [("kill", "server-1"), ("kill", "worker-2"), ("cut", "server-2")])
def test_blogcatalog_with_a_container_lost_in_training(cluster, blogcatalog, fault, service):
    victim = cluster.container(service)
    harm = ["kill", victim] if fault == "kill" else ["network", "disconnect", f"{cluster.project}_default", victim]
    try:
        with cluster.job(blogcatalog, *STANDING, "--replicas", "2") as until:
            until(r"train: [2-7]\d%")
            call("docker", *harm)
            assert "train: done" not in blogcatalog.with_suffix(".log").read_text()
    finally:
        call("docker", "rm", "--force", victim)
    assert report(blogcatalog)["tier"]["reloads"] == 0
