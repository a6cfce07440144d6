"""Remote storage that fails: nothing is lost, and the error says whether trying again may help."""

import os

import pyarrow.parquet as pq
import pytest

from psembed import InputError, StorageError
from psembed.spark_jobs.engine import hadoop
from psembed.spark_jobs.engine.failures import storage_error_in_job, task_errors
from psembed.spark_jobs.engine.hadoop import locate
from psembed.spark_jobs.engine.parquet import read_parquet, write_tables

DENIED = "java.nio.file.AccessDeniedException"


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(hadoop, "RENAME_PAUSES", (0, 0))


def test_an_object_stays_if_reading_its_replacement_fails(spark, remote, tmp_path):
    old, new, out = os.urandom(90_000), os.urandom(90_000), locate(spark, remote.s3a)
    (tmp_path / "live").write_bytes(old)
    (tmp_path / "draft").write_bytes(new)
    remote.fail("read .*/draft")
    with pytest.raises(StorageError, match="live: read was made to fail"):
        (out / "draft").move_over(out / "live")
    assert (tmp_path / "live").read_bytes() == old
    remote.mend()
    (out / "draft").move_over(out / "live")
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"live": new}


@pytest.mark.parametrize(
    ("calls", "times", "left"),
    [("rename .*", 99, "old"), ("delete .*", 99, "old"), ("create .*", 99, "old"), ("rename .*/LATEST", 2, "new")],
)
def test_a_file_is_the_old_or_the_new_after_a_failed_replacement(spark, remote, tmp_path, calls, times, left):
    (tmp_path / "LATEST").write_text("old")
    latest = locate(spark, remote.wasb) / "LATEST"
    remote.fail(calls, times=times)
    if left == "old":
        with pytest.raises(StorageError):
            latest.replace("new")
    else:
        latest.replace("new")
    assert (tmp_path / "LATEST").read_text() == left
    remote.mend()
    latest.replace("newer")
    assert latest.read() == b"newer"


@pytest.mark.parametrize(
    "look",
    [
        lambda out: (out / "LATEST").exists(),
        lambda out: (out / "LATEST").read(),
        lambda out: out.names(),
        lambda out: out.sizes(),
    ],
)
def test_the_next_look_restores_a_file_that_an_outage_left_deleted(spark, remote, tmp_path, look):
    (tmp_path / "LATEST").write_text("old")
    out = locate(spark, remote.wasb)
    remote.fail("rename .*/LATEST")
    with pytest.raises(StorageError):
        (out / "LATEST").replace("new")
    with pytest.raises(StorageError):  # and never an answer as if there were no such file
        look(out)
    remote.mend()
    assert look(out) in (True, b"new", ["LATEST"], {"LATEST": 3})
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"LATEST": "new"}


def test_a_removed_file_does_not_come_back_from_a_failed_replacement(spark, remote, tmp_path):
    (tmp_path / "file").write_text("old")
    file = locate(spark, remote.wasb) / "file"
    remote.fail("delete .*/file")
    with pytest.raises(StorageError):
        file.replace("new")
    remote.mend()
    file.remove()
    assert not file.exists()


@pytest.mark.parametrize(
    ("exception", "ours"),
    [("java.net.ConnectException", StorageError), ("java.io.IOException", StorageError), (DENIED, InputError)],
)
@pytest.mark.parametrize("scheme", ["s3a", "wasb"])
def test_each_call_tells_a_passing_fault_from_a_refusal(spark, remote, scheme, exception, ours):
    file = locate(spark, getattr(remote, scheme)) / "file"
    remote.fail(".*", exception)
    writes = [lambda: file.replace(""), lambda: file.create(""), lambda: file.move_over(file)]
    for call in (
        file.exists,
        file.names,
        file.sizes,
        file.read,
        file.reading().__enter__,
        file.make_folder,
        file.remove,
        *writes,
    ):
        with pytest.raises(ours, match=r"/file: .* was made to fail"):
            call()


@pytest.mark.parametrize(("exception", "code"), [("java.net.ConnectException", 4), (DENIED, 2)])
def test_a_command_exits_4_only_if_the_fault_may_pass(offline, remote, exception, code):
    remote.fail(".*", exception)
    said = offline("runs", remote.s3a, code=code).stderr
    assert said.count("\n") == 1
    assert remote.s3a in said


def test_faults_in_sparks_own_reads_and_writes_are_told_from_damage(spark, remote, tmp_path):
    rows, out = spark.range(0, 1000, 1, 1), locate(spark, remote.wasb)
    for number, calls in enumerate(["create .*parquet", "rename .*"]):
        remote.fail(calls)
        with pytest.raises(StorageError, match="was made to fail; try again later"):
            write_tables({out / f"failed{number}": rows})
    remote.mend()
    write_tables({out / "table": rows})
    table = read_parquet(spark, out / "table")
    for calls in ("list .*", "open .*"):
        remote.fail(calls)
        with pytest.raises(StorageError):
            read_parquet(spark, out / "table")
    remote.fail("read .*")
    with pytest.raises(StorageError), task_errors():
        table.collect()

    def verdict():
        with pytest.raises(Exception, match="FAILED_READ_FILE") as failed, task_errors():
            table.collect()
        return storage_error_in_job(failed.value)

    remote.fail("open .*", DENIED)
    assert isinstance(verdict(), InputError)
    remote.mend()
    (part,) = (tmp_path / "table").glob("*.parquet")
    part.write_bytes(b"PAR1" + b"\xff" * 64 + part.read_bytes()[68:])
    assert verdict() is None


def test_a_table_is_read_in_this_process(spark, remote):
    table = locate(spark, remote.wasb) / "table"
    write_tables({table: spark.range(0, 5, 1, 1)})
    (part,) = table.parquet_files()
    with part.reading() as file:
        assert pq.read_table(file)["id"].to_pylist() == [0, 1, 2, 3, 4]
    with pytest.raises(FileNotFoundError), (table / "absent").reading():
        pass


@pytest.mark.parametrize("scheme", ["", "s3a", "wasb"])
def test_colons_and_brackets_are_plain_characters_in_a_path(spark, remote, tmp_path, monkeypatch, scheme):
    monkeypatch.chdir(tmp_path)
    out = locate(spark, f"{getattr(remote, scheme)}/a:b[1]" if scheme else "a:b[1]")
    write_tables({out / "c:{d}*": spark.range(0, 5, 1, 1)})
    assert read_parquet(spark, out / "c:{d}*").count() == 5
    for text in ("old", "new"):
        (out / "e:f").replace(text)
    assert sorted(out.names()) == ["c:{d}*", "e:f"]
    assert (tmp_path / "a:b[1]/e:f").read_text() == "new"
