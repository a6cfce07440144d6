"""Through a real Spark Connect server, from a client that has no Java, with OUT on a real S3 server."""

import json
import os
import subprocess
import sys

import pytest

import psembed as api
from psembed.runs.storage.objects import open_location
from tests.cluster.images import call
from tests.outputs import ROOT
from tests.platforms.conftest import SECRET, free_ports, psembed
from tests.platforms.journey import share_within_groups

pytestmark = pytest.mark.slow

NO_JAVA = {"JAVA_HOME": os.devnull}


KILLING = """
import os, signal, sys
from psembed.pipeline.cli import main
from psembed.runs.layout import Run

switch, server = Run.make_latest, int(sys.argv.pop())
Run.make_latest = lambda *arguments: (os.kill(server, signal.SIGKILL), switch(*arguments))
main()
"""


def test_nights_on_an_object_store(connect_server, s3_server, bucket, standing, offline, monkeypatch, tmp_path):
    out, remote = f"{bucket}/nightly", ("--remote", connect_server)
    command = [sys.executable, "-m", "tests.platforms.journey", tmp_path, out, standing.address, *remote]
    call(*command, env=os.environ | NO_JAVA, cwd=ROOT)
    assert share_within_groups(tmp_path / "picks.csv") > 0.9
    assert share_within_groups(tmp_path / "ranked.csv") > 0.8
    assert (tmp_path / "model.json").exists()

    monkeypatch.setenv("JAVA_HOME", os.devnull)
    listed = [json.loads(line) for line in offline("runs", out, "--json").stdout.splitlines()]
    assert [(run["status"], run["start"]) for run in listed] == [("published", "cold"), ("live", "warm")]
    similar = [line.split("\t")[0] for line in offline("similar", out, 9, "--top", 5).stdout.splitlines()]
    assert [int(node) % 8 for node in similar] == [1] * 5
    assert [match.id for match in api.load(out).similar("9", top=5)] == similar

    (tmp_path / "gone.txt").write_text(f"{similar[0]}\n")
    said = psembed("erase", out, "--ids", tmp_path / "gone.txt", *remote, **NO_JAVA)
    assert said.count("1 nodes erased") == 2
    offline("rollback", out)
    offline("export", out, "--to", tmp_path / "vectors.txt")
    ids = [line.split()[0] for line in (tmp_path / "vectors.txt").read_text().splitlines()[1:]]
    assert (len(ids), similar[0] in ids) == (399, False)
    offline("rollback", out, "--to", "tuesday")
    assert offline("prune", out, "--keep", 1).stdout == "monday\n"
    whole = "tuesday: whole, and holds none of the 1 erased ids\n"
    assert offline("verify", out).stdout == whole
    place = open_location(out)
    assert {name.partition("/")[0] for name in place.sizes()} == {"LATEST", "erased.json", "runs"}
    assert not any(SECRET.encode() in (place / name).read() for name in place.sizes())
    traffic = json.loads((place / "runs/tuesday/report.json").read())["stages"]["train"]["bytes_by_call"]
    assert traffic["Train"] > 0

    night = (
        "refresh",
        tmp_path / "tuesday.csv",
        "--out",
        out,
        "--run-id",
        "wednesday",
        "--ps",
        standing.address,
        *remote,
    )
    command = [sys.executable, "-c", KILLING, *map(str, (*night, s3_server.process.pid))]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"AWS_MAX_ATTEMPTS": "1"})
    s3_server.stop()
    s3_server.start()
    assert (done.returncode, "try again later" in done.stderr) == (4, True), done.stderr
    assert (place / "LATEST").read() == b"tuesday\n"
    assert offline("verify", out, "--run-id", "tuesday").stdout == whole


def test_every_source_is_read(connect_server, tmp_path):
    call(sys.executable, "-m", "tests.platforms.reading", tmp_path, connect_server, env=os.environ | NO_JAVA, cwd=ROOT)


def test_a_job_without_a_standing_tier_is_refused_before_any_work(connect_server, tmp_path):
    said = psembed("run", "absent.csv", "--out", tmp_path / "out", "--remote", connect_server, code=2, **NO_JAVA)
    assert "pass --ps" in said
    assert not (tmp_path / "out").exists()


def test_a_server_that_is_away_is_named_without_its_token(monkeypatch):
    from psembed.spark_jobs.engine import session

    monkeypatch.setattr(session, "CONNECT_SECONDS", 0.2)
    (port,) = free_ports(1)
    with pytest.raises(api.TierError, match=f"answers at 127.0.0.1:{port}$"):
        session.connect_to(f"sc://127.0.0.1:{port}/;token=hidden")
