"""What every `DirectLocation` promises: on a disk, on SeaweedFS's S3, and by real clients on mocks of GCS and Azure.

Each client is given its server's address and made-up credentials, so that it looks for neither.
"""

import base64
import gc
import os
import random
import threading
import uuid
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from psembed import BusyError, InputError, StorageError, load
from psembed.pipeline.ranges.session import new_table
from psembed.runs import storage
from psembed.runs.layout import Run
from psembed.runs.storage import DiskLocation
from psembed.runs.storage.objects import ObjectLocation, client_error, open_location
from psembed.spark_jobs.sources import SourceSettings
from psembed.spark_jobs.sources.edges import load_edges
from tests.outputs import ROOT
from tests.platforms.conftest import KEY, SECRET
from tests.platforms.stores import BUCKET, AzureMock, GcsMock, S3Proxy, Server

STORES = ["s3", "gcs", "azure", "azure-hierarchical"]
on_object_stores = pytest.mark.parametrize("store", STORES, indirect=True)
NO_RETRIES = {"retries": {"total_max_attempts": 1}}


@pytest.fixture(scope="module", autouse=True)
def clients():
    """They retry without a pause, and can reach nothing but loopback until a test gives them a server."""

    async def no_pause(_):
        pass

    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "NO_PROXY": "127.0.0.1",
            "NO_GCE_CHECK": "true",
            "AWS_EC2_METADATA_DISABLED": "true",
        }.items():
            patch.setenv(name, value)
        patch.setattr("gcsfs.retry.asyncio", SimpleNamespace(sleep=no_pause))
        patch.setattr("google.auth._exponential_backoff.time", SimpleNamespace(sleep=lambda _: None))
        patch.setattr("azure.storage.blob._shared.policies_async.ExponentialRetry.get_backoff_time", lambda *_: 0)
        yield


@pytest.fixture(params=["disk", *STORES])
def store(request, monkeypatch, tmp_path):
    """`root` is the URI of a bucket or a folder, and `server` is what answers for it."""
    if request.param == "disk":
        yield SimpleNamespace(root=str(tmp_path), server=None)
        return
    if request.param == "s3":
        scheme = "s3"
        server = S3Proxy(request.getfixturevalue("s3_server").environment["AWS_ENDPOINT_URL"])
        options = {"endpoint_url": server.url, "key": KEY, "secret": SECRET, "config_kwargs": NO_RETRIES}
    elif request.param == "gcs":
        scheme = "gs"
        server = GcsMock()
        options = {"endpoint_url": server.url, "token": "anon", "project": "test"}
    else:
        scheme = "abfs"
        server = AzureMock(hierarchical=request.param == "azure-hierarchical")
        account = f"AccountName=test;AccountKey={base64.b64encode(SECRET.encode()).decode()}"
        options = {"connection_string": f"DefaultEndpointsProtocol=http;{account};BlobEndpoint={server.url}/test"}
    monkeypatch.setitem(fsspec.config.conf, scheme, options)
    with server:
        yield SimpleNamespace(root=f"{scheme}://{BUCKET}", server=server, options=options)


@pytest.fixture
def out(store):
    place = open_location(f"{store.root}/{uuid.uuid4().hex}/a b")
    place.make_folder()
    return place


def write(folder, path, data):
    if "/" in path:
        (folder / path.rpartition("/")[0]).make_folder()
    with (folder / path).writing() as file:
        file.write(data)


def contents(folder):
    return {path: (folder / path).read() for path in folder.sizes()}


def every_call(out):
    file = out / "file"

    def read_a_table():
        with file.reading() as source:
            pq.read_table(source)

    def write_a_file():
        with file.writing() as target:
            target.write(b"new")

    reads = [file.exists, file.read, out.names, out.sizes, read_a_table]
    reads += [lambda: out.checksums(["file"]), lambda: out.row_counts(["file"])]
    writes = [write_a_file, lambda: file.replace("new"), lambda: (out / "new").create("new"), file.remove, out.remove]
    return [*reads, *writes, lambda: file.move_over(out / "new"), lambda: file.replace_if_still("new", lambda: None)]


def test_files_and_folders_behave_as_on_a_disk(out):
    absent = out / "absent"
    assert (absent.exists(), absent.names(), absent.sizes()) == (False, [], {})
    absent.remove()
    for call in (absent.read, lambda: absent.reading().__enter__(), lambda: absent.move_over(out / "other")):
        with pytest.raises(FileNotFoundError) as raised:
            call()
        assert raised.value.exit_code == 2
    assert [(out / "file").create(text) for text in ("één", "other")] == [True, False]
    file = out / "file"
    assert (file.exists(), file.names(), file.sizes(), file.read()) == (True, ["file"], {}, "één".encode())
    (out / "_SUCCESS").replace("")
    assert contents(out) == {"file": "één".encode(), "_SUCCESS": b""}


def test_random_changes_leave_what_they_would_in_a_dict(out):
    """The names begin alike, as `features/` and `features.json` do."""
    paths = ["a.json", "a/b.json", "a/b/c", "a/b/d=1 +%20", "ab", "a-b/c"]
    draw = random.Random(0)
    expected = {}
    for step in range(40):
        path = draw.choice(paths)
        action = draw.choice(["write", "write", "move", "remove"])
        if action == "write":
            expected[path] = draw.randbytes(step % 5)
            write(out, path, expected[path])
        elif action == "move":
            expected[path] = b"moved"
            write(out, f"{path}.draft", b"moved")
            (out / f"{path}.draft").move_over(out / path)
        else:
            gone = draw.choice([path, "a", "a/b"])
            (out / gone).remove()
            assert not (out / gone).exists()
            expected = {path: data for path, data in expected.items() if not f"{path}/".startswith(f"{gone}/")}
        assert out.sizes() == {path: len(data) for path, data in expected.items()}
    assert contents(out) == expected
    assert out.checksums(list(expected)) == {path: zlib.crc32(data) for path, data in expected.items()}


def test_a_table_is_read_in_parts_and_damage_is_no_fault_of_the_storage(out):
    table = pa.table({"id": range(50_000)})
    with (out / "part.parquet").writing() as file:
        pq.write_table(table, file, row_group_size=10_000)
    with (out / "part.parquet").reading() as file:
        assert pq.ParquetFile(file).read_row_group(3) == table.slice(30_000, 10_000)
    assert out.row_counts(["part.parquet"]) == {"part.parquet": 50_000}
    whole = (out / "part.parquet").read()
    for damaged in (whole[:-1], whole[:-600] + b"\xff" * 592 + whole[-8:]):
        write(out, "part.parquet", damaged)
        with pytest.raises(InputError, match="not a whole Parquet file"):
            out.row_counts(["part.parquet"])


@pytest.mark.parametrize("size", [1000, 6 << 20], ids=["one upload", "several parts"])
@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_a_write_that_is_cancelled_changes_nothing(out, size, failure):
    def cancel(name):
        with (out / name).writing() as file:
            file.blocksize = 5 << 20
            file.write(bytes(size))
            assert (out / "whole.csv").read() == b"every row"
            raise failure

    write(out, "whole.csv", b"every row")
    for name in ("whole.csv", "new.csv"):
        with pytest.raises(failure):
            cancel(name)
    gc.collect()
    assert contents(out) == {"whole.csv": b"every row"}


@pytest.mark.parametrize("finished", [False, True])
def test_a_result_that_fails_is_removed_but_not_one_that_another_process_finished(out, finished):
    with suppress(KeyboardInterrupt), new_table(out / "picks") as draft:
        draft.make_folder()
        write(draft, "part", b"half")
        if finished:
            (out / "picks").make_folder()
            write(out, "picks/_SUCCESS", b"")
        raise KeyboardInterrupt
    assert (out / "picks").exists() == finished


def test_a_removed_folder_leaves_nothing_in_the_store(store, out):
    for path in ("features/deep/part", "features/part", "features.json"):
        write(out / "run", path, b"x")
    (out / "run").remove()
    assert out.names() == []
    assert not [name for name in getattr(store.server, "objects", ()) if "/run" in name]


@on_object_stores
@pytest.mark.parametrize(("status", "error"), [(403, InputError), (503, StorageError), (None, StorageError)])
@pytest.mark.parametrize("removed", ["run", "run/kept"])
def test_a_removal_fails_if_one_object_stays(store, out, removed, status, error):
    """With no status, the store says that it has deleted the object."""
    for name in ("gone", "kept"):
        write(out / "run", name, b"x")
    store.server.fail("DELETE .*/kept", status or (202 if isinstance(store.server, AzureMock) else 204))
    with pytest.raises(error, match="cannot remove"):
        (out / removed).remove()


@pytest.mark.parametrize("store", ["azure"], indirect=True)
def test_on_azure_a_live_file_is_never_empty_and_a_source_outlasts_its_copy(store, out):
    write(out, "draft", b"new")
    write(out, "live", b"old")
    store.server.copies_fail = True
    with pytest.raises(StorageError, match="status failed"):
        (out / "draft").move_over(out / "other")
    assert contents(out) == {"draft": b"new", "live": b"old"}
    (out / "draft").move_over(out / "live")
    assert contents(out) == {"live": b"new"}


@on_object_stores
def test_a_move_that_fails_keeps_both_files(store, out):
    write(out, "draft", b"new")
    write(out, "live", b"old")
    store.server.fail("(PUT|POST) ", 503)
    with pytest.raises(StorageError):
        (out / "draft").move_over(out / "live")
    assert contents(out) == {"draft": b"new", "live": b"old"}


@on_object_stores
@pytest.mark.parametrize("before", [None, "monday\n"])
def test_a_holder_that_stalls_after_its_last_check_does_not_undo_anothers_switch(out, before):
    if before:
        (out / "LATEST").replace(before)
    with pytest.raises(BusyError, match="has changed LATEST"):
        Run(out, "tuesday").make_latest(SimpleNamespace(confirm=lambda: (out / "LATEST").replace("wednesday\n")))
    assert (out / "LATEST").read() == b"wednesday\n"
    Run(out, "thursday").make_latest(SimpleNamespace(confirm=lambda: None))
    assert (out / "LATEST").read() == b"thursday\n"


def race(place, racers):
    """How many of them hold the lease at once."""
    tried = threading.Barrier(racers)

    def hold(_):
        with ExitStack() as stack:
            try:
                stack.enter_context(storage.lease(place, "busy")).confirm()
            except BusyError:
                tried.wait()
                return False
            tried.wait()
            return True

    with ThreadPoolExecutor(racers) as threads:
        return sum(threads.map(hold, range(racers)))


def test_of_those_who_race_for_a_lease_one_wins(out, monkeypatch):
    for name in "LAPSE_SECONDS", "_RENEWALS":  # a sign of life each second, and no lapse while the server pauses
        monkeypatch.setattr(storage, name, 120)
    assert race(out / "lease", 4) == 1
    assert out.sizes() == {}


@on_object_stores
def test_a_lease_is_taken_though_its_write_had_to_be_sent_again(out, monkeypatch):
    put = ObjectLocation._put
    monkeypatch.setattr(ObjectLocation, "_put", lambda *asked, **condition: all(put(*asked, **condition) for _ in "12"))
    assert race(out / "lease", 1) == 1
    assert out.sizes() == {}


@on_object_stores
def test_a_losers_write_that_lands_after_the_release_lapses(out, monkeypatch):
    monkeypatch.setattr(storage, "LAPSE_SECONDS", 0.1)
    assert (out / "lease" / "1").create("a token")
    assert race(out / "lease", 1) == 1
    assert out.sizes() == {}


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_two_never_hold_a_lease_where_creating_a_file_is_not_exclusive(out, monkeypatch):
    """As with Hadoop's client, or an old botocore. Here the rival takes the lease between a look and a write."""
    first = storage._Renewed(out)
    second = storage._Renewed(out)

    def create(place, text):
        monkeypatch.setattr(ObjectLocation, "create", lambda place, text: place._put(text))
        assert first.take()
        return place.create(text)

    monkeypatch.setattr(ObjectLocation, "create", create)
    assert not second.take()
    assert first.held()
    assert not second.held()
    first.release()


@on_object_stores
@pytest.mark.parametrize(("status", "code"), [(403, 2), (503, 4)])
def test_each_call_tells_a_passing_fault_from_a_refusal(store, out, offline, status, code):
    write(out, "file", b"old")
    store.server.fail("", status)
    for call in every_call(out):
        with pytest.raises((InputError, StorageError), match="cannot ") as raised:
            call()
        assert raised.value.exit_code == code
        assert not isinstance(raised.value, FileNotFoundError)
    said = offline("runs", out, code=code).stderr
    assert said.count("\n") == 1
    assert SECRET not in said
    store.server.mend()
    assert contents(out) == {"file": b"old"}


@pytest.mark.parametrize("store", ["gcs", "azure"], indirect=True)
def test_an_outage_within_a_table_is_not_taken_for_damage(store, out):
    write(out, "file", b"x" * 100)
    store.server.fail("GET /(download|test)/.*/file", 503)
    with pytest.raises(StorageError):
        out.row_counts(["file"])


@on_object_stores
def test_an_absent_bucket_is_final(store):
    if isinstance(store.server, S3Proxy):  # SeaweedFS would make the bucket
        store.server.fail("", 404)
    with pytest.raises(InputError, match="there is no bucket"):
        (open_location(f"{store.root}-absent") / "LATEST").replace("monday")


@contextmanager
def shut_out_of(folder):
    """Root may open anything, so it takes another user's rights meanwhile."""
    user = os.geteuid()
    folder.chmod(0)
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)
        folder.chmod(0o700)


def test_a_local_folder_that_is_denied_does_not_pass_for_an_empty_one(tmp_path):
    out = DiskLocation(tmp_path)
    write(out, "file", b"old")
    with shut_out_of(tmp_path):
        for call in every_call(out):
            with pytest.raises(InputError, match="Permission denied"):
                call()


def test_a_local_file_that_is_replaced_keeps_its_permissions(tmp_path):
    out = DiskLocation(tmp_path)
    (tmp_path / "private").touch(0o600)
    (out / "private").replace("one")
    write(out, "private", b"two")
    write(out, "draft", b"three")
    (out / "draft").move_over(out / "private")
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("store", ["s3", "gcs"], indirect=True)
@pytest.mark.parametrize(("status", "error"), [(503, StorageError), (403, InputError)])
def test_an_outage_of_the_service_that_gives_credentials_may_pass(store, out, monkeypatch, status, error):
    from aiobotocore.credentials import AioContainerProvider, AioCredentialResolver
    from aiobotocore.session import AioSession
    from google.oauth2.credentials import Credentials

    monkeypatch.setattr("aiobotocore.utils.AioContainerMetadataFetcher.SLEEP_TIME", 0)
    with Server() as service:
        service.fail("", status)
        if isinstance(store.server, S3Proxy):
            session = AioSession()
            provider = AioContainerProvider({"AWS_CONTAINER_CREDENTIALS_FULL_URI": service.url})
            session.register_component("credential_provider", AioCredentialResolver([provider]))
            store.options.update(key=None, secret=None, session=session)
        else:
            made_up = dict.fromkeys(["refresh_token", "client_id", "client_secret"], "made-up")
            store.options.update(token=Credentials(None, token_uri=service.url, **made_up))
        with pytest.raises(error):
            (out / "LATEST").read()


def test_a_lack_of_credentials_is_final_only_if_no_service_could_have_given_them(monkeypatch):
    from botocore.exceptions import NoCredentialsError

    assert client_error(NoCredentialsError(), "cannot read").exit_code == 2
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    assert client_error(NoCredentialsError(), "cannot read").exit_code == 4


@pytest.mark.parametrize("store", ["azure-hierarchical"], indirect=True)
def test_an_iceberg_table_is_read_from_azure(store):
    from pyiceberg.catalog.sql import SqlCatalog

    rows = pa.table({"src": [1, 2], "dst": [2, 3]})
    warehouse = f"abfss://{BUCKET}@test.dfs.core.windows.net/lake"
    access = {"adls.connection-string": store.options["connection_string"]}
    with SqlCatalog("test", uri="sqlite:///:memory:", warehouse=warehouse, **access) as catalog:
        catalog.create_namespace("db")
        table = catalog.create_table("db.edges", rows.schema)
        table.append(rows)
    assert load_edges(None, [table.metadata_location], SourceSettings()).rows.select(["src", "dst"]).equals(rows)


@pytest.mark.slow
def test_runs_are_served_rolled_back_and_pruned(out, offline):
    stored = DiskLocation(ROOT / "tests/release/stored/run_3/features")
    for path, data in contents(stored).items():
        write(out, path, data)
    offline("verify", out)
    assert load(out.uri).similar("n0") == load(stored.uri).similar("n0")
    offline("rollback", out)
    assert (out / "LATEST").read() == b"monday\n"
    offline("rollback", out, "--to", "tuesday")
    assert offline("prune", out, "--keep", 1).stdout == "monday\n"
    assert (out / "runs").names() == ["tuesday"]
    offline("verify", out)


def test_a_stamp_changes_with_a_file_whose_size_stays(store):
    folder = open_location(f"{store.root}/{uuid.uuid4().hex}")
    folder.make_folder()
    stamps = []
    for text in "in,1", "in,0":
        (folder / "stock.csv").replace(text)
        stamps.append([folder.stamp(), (folder / "stock.csv").stamp()])
        assert stamps[-1] == [folder.stamp(), (folder / "stock.csv").stamp()]
    assert [before == after for before, after in zip(*stamps, strict=True)] == [False, False]
