"""The Helm chart: as Helm renders it, and installed on the one-node Kubernetes of kubernetes.sh."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

import psutil
import pytest
import trustme
import yaml

from psembed.pipeline.cli import main
from tests.cluster.images import BASE, IMAGE, build_image, call, obstacle
from tests.cluster.test_schedulers import FINAL, refresh_settings
from tests.outputs import ROOT, latest, micro_f1, report
from tests.platforms.conftest import program, running
from tests.processes import eventually

CHART = ROOT / "deploy/chart"
TAGGED = f"{IMAGE}:chart"  # Kubernetes would pull `latest`
SERVE = "shop-serve(-token)?"
PROGRAMS = "etcd", "kube-apiserver", "kubelet", "kubectl", "helm", "coredns", "containerd"


def rendered(named=".*", **values):
    """By kind, the last of those whose names match."""
    flags = [f"--set-json={name}={json.dumps(value)}" for name, value in ({"image": IMAGE} | values).items()]
    made = yaml.safe_load_all(call(program("helm"), "template", "shop", CHART, *flags))
    return {one["kind"]: one for one in made if re.fullmatch(named, one["metadata"]["name"])}


def test_the_pods_commands_are_ones_that_psembed_takes():
    nightly = {
        "edges": "s3a://a b/#e",
        "out": "s3://b/out",
        "arguments": ["--samples", 20_000_000, "--sql", "select 'a': {b}"],
    }
    made = rendered(tlsSecret="tls", servers={"cores": 8, "memoryGiB": 0.5}, nightly=nightly)
    for kind in ("StatefulSet", "Deployment"):
        (container,) = made[kind]["spec"]["template"]["spec"]["containers"]
        _, name, *rest = container["command"] + container["args"]
        given = main.get_command(None, name).make_context(name, rest).params
        assert (given["token_file"], given["tls_name"]) == ("/secrets/token", "psembed")
    assert (given["memory_gib"], given["processes"], container["resources"]["limits"]) == (0.5, 2, {"memory": "2048Mi"})
    job = made["CronJob"]["spec"]["jobTemplate"]["spec"]
    assert job["podFailurePolicy"]["rules"][1]["onExitCodes"]["values"] == FINAL
    words = job["template"]["spec"]["containers"][0]["args"]
    settings = refresh_settings(word.replace("$(JOB_NAME)", "job-1") for word in words)
    assert (words[1], settings.samples, settings.sql) == (nightly["edges"], 20_000_000, nightly["arguments"][-1])
    assert (settings.ps, settings.replicas) == ("shop-coordinator.default.svc:7600", 2)


def test_the_service_follows_the_nightly_run_with_a_token_of_its_own():
    rules = {"where": [{"column": "it's: {a}", "one_of": [True]}]}
    serve = {"replicas": 2, "catalogue": "/data/a b.csv", "rules": rules, "arguments": ["--queue", 9]}
    made = rendered(SERVE, serve=serve, nightly={"dataClaim": "data"}, tokenSecret="tier", tlsSecret="tier-tls")
    template = made["Deployment"]["spec"]["template"]
    (container,) = template["spec"]["containers"]
    _, name, *rest = container["command"] + container["args"]
    given = main.get_command(None, name).make_context(name, rest).params
    assert (name, given["out"], given["catalogue"], given["queue"]) == ("serve", "/data/vectors", "/data/a b.csv", "9")
    assert json.loads(made["ConfigMap"]["data"][Path(given["rules"]).name]) == rules
    volumes = {volume["name"]: volume for volume in template["spec"]["volumes"]}
    assert volumes["secrets"]["projected"]["sources"] == [{"secret": {"name": made["Secret"]["metadata"]["name"]}}]
    assert {mount["name"] for mount in container["volumeMounts"]} == volumes.keys()
    assert made["Service"]["spec"]["selector"] == template["metadata"]["labels"]
    assert (container["readinessProbe"]["httpGet"]["scheme"], given["tls_cert"]) == ("HTTP", None)

    made = rendered(SERVE, serve={"replicas": 1, "tlsSecret": "t", "tokenSecret": "k"}, nightly={"out": "s3://b"})
    (container,) = made["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert (container["readinessProbe"]["httpGet"]["scheme"], "Secret" in made) == ("HTTPS", False)
    assert "--tls-key=/secrets/tls.key" in container["args"]


def test_a_tier_alone_with_the_users_token_has_no_job_and_no_secret():
    assert set(rendered(tokenSecret="own")) == {"Service", "StatefulSet", "Deployment", "PodDisruptionBudget"}


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"image": ""}, "image"),
        ({"servers.memoryGiB": "8Gi"}, "memoryGiB"),
        ({"nightly.edges": "/data/edges"}, "dataClaim"),
        ({"serve.replicas": 1}, "dataClaim"),
        *(
            ({"nightly": {"edges": "/data/edges", "dataClaim": "data", "out": out}}, "ends with the pod")
            for out in ("vectors", "data/vectors", "/data/../tmp/vectors", "file:///tmp/vectors", "")
        ),
    ],
)
def test_values_that_cannot_work_are_refused(values, named):
    with pytest.raises(AssertionError, match=named):
        rendered(**values)


@pytest.mark.parametrize("out", ["/data/vectors", "file:///data/vectors"])
def test_a_run_may_be_published_on_the_claim(out):
    assert "CronJob" in rendered(nightly={"edges": "/data/edges", "dataClaim": "data", "out": out})


class Node:
    def __init__(self, folder, first_process):
        self.folder, self._enter = folder, ["nsenter", f"--target={first_process}", "--net"]

    def run(self, name, *arguments, **options):
        return call(*self._enter, program(name), f"--kubeconfig={self.folder}/kubeconfig", *arguments, **options)

    def kubectl(self, *arguments, **options):
        return self.run("kubectl", *arguments, **options)

    def pods(self, component):
        found = self.kubectl("get", "pods", "-o", "json", "-l", f"app.kubernetes.io/component={component}")
        return {pod["metadata"]["name"]: pod["status"] for pod in json.loads(found)["items"]}

    def status(self):
        access = "--token-file=/secrets/token", "--tls-ca=/secrets/ca.crt", "--tls-name=psembed"
        return self.kubectl("exec", "t-coordinator-0", "--", "psembed", "status", "--ps=t-coordinator:7600", *access)

    def install(self, **nightly):
        values = {"image": TAGGED, "tlsSecret": "tls", "servers": {"cores": 0.1, "memoryGiB": 0.5}}
        values["nightly"] = {"edges": "/data/edges.tsv.gz", "dataClaim": "data", "schedule": "0 0 29 2 *"} | nightly
        values["nightly"] |= {"heapGiB": 1, "coreRequest": "100m"}
        self.run("helm", "upgrade", "--install", "t", CHART, "--values=-", "--wait", input=json.dumps(values))

    def refresh(self, name):
        """Start the nightly job now. Gives a function that waits for its log to match, or else for its exit code."""
        self.kubectl("create", "job", name, "--from=cronjob/t-nightly")

        def until(pattern=None):
            def seen():
                pods = [status for pod, status in self.pods("nightly").items() if pod.startswith(name)]
                state = pods[0].get("containerStatuses", [{}])[0].get("state", {}) if pods else {}
                said = self.kubectl("logs", f"job/{name}") if state.keys() & {"running", "terminated"} else ""
                ended = state.get("terminated", {}).get("exitCode")
                return (ended, said) if ended is not None or (pattern and re.search(pattern, said)) else None

            return eventually(seen, 1200, pause=2)

        return until


def volume(name, folder, claim):
    folder.mkdir(mode=0o777)
    folder.chmod(0o777)
    spec = {"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": str(folder)}}
    spec["claimRef"] = {"namespace": "default", "name": claim}
    return {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}


def provide(node):
    """What the chart expects of a cluster and its user: volumes, and a certificate."""
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    authority = trustme.CA()
    own = authority.issue_cert("psembed")
    files = {"ca.crt": authority.cert_pem, "tls.crt": own.cert_chain_pems[0], "tls.key": own.private_key_pem}
    texts = {name: blob.bytes().decode() for name, blob in files.items()}
    items = [
        volume("state", node.folder / "state", "state-t-coordinator-0"),
        volume("data", node.folder / "data", "data"),
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": claim},
        {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "tls"}, "stringData": texts},
    ]
    node.kubectl("apply", "--filename=-", input=yaml.safe_dump_all(items))


@pytest.fixture(scope="module")
def node(data):
    tools = ":".join(str(Path(program(name)).parent) for name in PROGRAMS)
    if reason := obstacle() or (not Path("/usr/lib/cni/bridge").exists() and "containernetworking-plugins is missing"):
        pytest.skip(reason)
    build_image()
    call("docker", "tag", IMAGE, TAGGED)
    call("docker", "build", "--tag=psembed-test-pause", "-", input=f'FROM {BASE}\nCMD ["sleep", "infinity"]')
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        call("docker", "save", "--output", folder / "images.tar", TAGGED, "psembed-test-pause")
        apart = ["unshare", "--net", "--mount", "--uts", "--pid", "--mount-proc", "--kill-child"]
        command = [*apart, Path(__file__).with_name("kubernetes.sh"), folder]
        with running(command, folder / "out", env={"PATH": f"{tools}:{os.environ['PATH']}", "HOME": scratch}) as outer:
            eventually(lambda: (folder / "ready").exists() or outer.poll() is not None, 400)
            assert outer.poll() is None, (folder / "out").read_text()
            made = Node(folder, psutil.Process(outer.pid).children()[0].pid)
            provide(made)
            shutil.copy(data / "blogcatalog/edges.tsv.gz", folder / "data")
            yield made


@pytest.mark.exhaustive
@pytest.mark.timeout(3000)
def test_a_job_with_executor_pods_loses_nothing_when_a_servers_pod_is_deleted(node, data):
    """With one copy of each partition, so only draining can save the deleted server's."""
    node.install(executors=2, cores=1, arguments=["--replicas", "1"])
    servers, until = node.pods("server"), node.refresh("first")
    code, said = until(r"train: [1-7]\d%")
    assert code is None, said
    assert len(node.pods("executor")) == 2
    node.kubectl("delete", "pod", min(servers))
    assert "train: done" not in until("train")[1]
    code, said = until()
    assert code == 0, said
    out = node.folder / "data/vectors"
    score = micro_f1(data, "blogcatalog", out)
    print(f"\nmicro-F1 {score}, {report(out)['tier']}\n{said}")
    assert (latest(out).name, report(out)["tier"]["reloads"]) == ("first", 0)
    assert score >= 0.42


@pytest.mark.exhaustive
@pytest.mark.timeout(3000)
def test_an_upgrade_keeps_the_token_and_a_final_failure_is_not_tried_again(node):
    node.install()
    token = node.kubectl("get", "secret", "t-token", "-o", "jsonpath={.data.token}")
    node.install(edges="/data/missing.csv", cores=2)
    assert node.kubectl("get", "secret", "t-token", "-o", "jsonpath={.data.token}") == token
    code, said = node.refresh("wrong")()
    assert (code, "missing.csv" in said) == (2, True)
    node.kubectl("wait", "job/wrong", "--for=condition=Failed")
    assert sum(name.startswith("wrong") for name in node.pods("nightly")) == 1
    node.kubectl("apply", "--dry-run=server", "--filename", ROOT / "deploy/cronjob.yaml")


@pytest.mark.exhaustive
@pytest.mark.timeout(3000)
def test_a_new_coordinator_pod_goes_on_from_its_volume(node):
    node.install()
    before = json.loads((node.folder / "state/tier.json").read_text())
    node.kubectl("delete", "pod", "t-coordinator-0")
    node.kubectl("rollout", "status", "statefulset/t-coordinator")
    assert int(json.loads((node.folder / "state/tier.json").read_text())["version"]) >= int(before["version"]) > 1
    said = node.status()
    assert all(status["podIP"] in said for status in node.pods("server").values())
