"""Separate processes on a real S3 server, and credentials. `test_storage_contract` has the rest."""

import gzip
import subprocess
import sys
import uuid
from contextlib import ExitStack

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from psembed import InputError
from psembed.runs.storage.objects import ObjectLocation, open_location, without_secrets
from psembed.spark_jobs.sources import SourceSettings, tables
from psembed.spark_jobs.sources.edges import load_edges
from tests.platforms.conftest import SECRET, psembed

RACER = """
import sys
from psembed import BusyError
from psembed.runs import storage
from psembed.runs.storage.objects import open_location

storage.LAPSE_SECONDS = storage._RENEWALS = 120
place = open_location(sys.argv[1])
print(place.names(), flush=True)
input()
try:
    with storage.lease(place, "busy"):
        print("won", flush=True)
        input()
except BusyError:
    print("lost", flush=True)
"""


@pytest.fixture
def out(bucket):
    return open_location(f"{bucket}/{uuid.uuid4().hex}/a b")


@pytest.mark.slow
def test_of_eight_processes_that_race_for_a_lease_one_wins(out):
    with ExitStack() as stack:
        command, pipes = [sys.executable, "-c", RACER, out.uri], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        racers = [stack.enter_context(subprocess.Popen(command, **pipes, bufsize=0)) for _ in range(8)]
        assert [racer.stdout.readline() for racer in racers] == [b"[]\n"] * 8
        for racer in racers:
            racer.stdin.write(b"\n")
        results = [racer.stdout.readline() for racer in racers]
        assert sorted(results) == [b"lost\n"] * 7 + [b"won\n"]
        racers[results.index(b"won\n")].stdin.write(b"\n")
    assert out.sizes() == {}


@pytest.mark.slow
def test_inputs_are_read_with_no_jvm(out, monkeypatch):
    monkeypatch.setattr(tables, "PIECE_BYTES", 300)
    text = "".join(f"{n},{n + 1}\n" for n in range(200)).encode()
    for name, content in {"w=1/e.csv": text, "w=2/e.csv.gz": gzip.compress(text), "w=2/_SUCCESS": b""}.items():
        with (out / "text" / name).writing() as file:
            file.write(content)
    with (out / "e.parquet").writing() as file:
        pq.write_table(pa.table({"src": range(200), "dst": range(1, 201)}), file, row_group_size=50)
    assert load_edges(None, [f"{out}/text/w=*"], SourceSettings()).weights == {1: 200, 2: 200}
    assert load_edges(None, [f"{out}/e.parquet"], SourceSettings()).rows["src"].to_pylist() == list(range(200))
    with (out / "cut.csv.gz").writing() as file:
        file.write(gzip.compress(text)[:-20])
    for name, message in ("cut.csv.gz", "damaged or cut short"), ("absent.csv", "no such file"):
        with pytest.raises(InputError, match=message):
            load_edges(None, [f"{out}/{name}"], SourceSettings())


@pytest.mark.slow
def test_wrong_credentials_are_final_and_are_not_shown(bucket):
    said = psembed("runs", f"{bucket}/out", code=2, AWS_SECRET_ACCESS_KEY=f"not-{SECRET}")
    assert "the credentials and their rights" in said
    assert SECRET not in said


@pytest.mark.parametrize("uri", ["s3://key:hid/den@bucket/out", "abfss://box@a.dfs.core.windows.net/out?sig=hidden"])
def test_credentials_in_a_uri_are_refused_and_not_repeated(uri):
    with pytest.raises(InputError, match="with credentials in it") as refusal:
        ObjectLocation.of(uri)
    assert "hid" not in str(refusal.value) + without_secrets(uri)


@pytest.mark.parametrize("uri", ["hdfs://nn:8020/user/alice@CORP.COM/out", "s3a://bucket/logs/d?y=1/x", "a:b@c.csv"])
def test_a_port_or_a_glob_is_not_taken_for_credentials(uri):
    assert without_secrets(uri) == uri
