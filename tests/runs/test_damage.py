"""A damaged output folder: the damage is named, it blocks no other run, and no command makes it worse."""

import json
import shutil

import pytest

from psembed import InputError
from psembed.runs.layout import Run
from psembed.runs.storage import DiskLocation
from psembed.spark_jobs.training.rounds import Checkpoints
from tests.outputs import latest
from tests.runs.stand_in import publish
from tests.runs.test_publishing import files, statuses


@pytest.fixture
def out(tmp_path):
    for day in (1, 2, 3):
        publish(tmp_path / "out", f"n{day}", day)
    return tmp_path / "out"


def cut_short(path):
    path.write_bytes(path.read_bytes()[:50])


def test_a_lost_latest_stops_refresh_and_prune_and_the_advice_restores_it(offline, out):
    (out / "LATEST").unlink()
    with pytest.raises(InputError, match=r"psembed rollback \S+ --to n3"):
        publish(out, "n4", 4, keep=1)
    assert "no LATEST" in offline("prune", out, "--keep", 1, code=2).stderr
    assert "no LATEST" in offline("verify", out, code=2).stderr
    assert list(statuses(offline, out)) == ["n1", "n2", "n3"]
    offline("rollback", out, "--to", "n3")
    publish(out, "n4", 4, keep=1)
    assert json.loads((latest(out) / "manifest.json").read_text())["space"] == "n1"


@pytest.mark.parametrize("name", ["manifest.json", "report.json"])
def test_a_run_with_a_file_cut_short_is_listed_as_damaged_and_blocks_nothing(offline, out, name):
    cut_short(out / "runs/n2" / name)
    assert statuses(offline, out) == {"n1": "published", "n2": "damaged", "n3": "live"}
    assert name in offline("runs", out).stderr
    assert name in offline("rollback", out, "--to", "n2", code=2).stderr
    assert "passing over run n2" in offline("rollback", out).stderr
    assert latest(out).name == "n1"
    offline("rollback", out, "--to", "n3")
    publish(out, "n4", 4, keep=2)
    assert {name for name, status in statuses(offline, out).items() if status != "damaged"} == {"n3", "n4"}


def test_a_damaged_live_run_is_not_followed_or_pruned_around_and_can_be_rolled_back(offline, out):
    cut_short(out / "runs/n3/manifest.json")
    with pytest.raises(InputError, match=r"n3/manifest\.json is missing or damaged"):
        publish(out, "n4", 4, keep=1)
    offline("prune", out, "--keep", 1, code=2)
    offline("rollback", out)
    assert statuses(offline, out) == {"n1": "published", "n2": "live", "n3": "damaged"}


def test_a_run_that_has_lost_its_vectors_is_not_made_live_or_counted_as_kept(offline, out):
    shutil.rmtree(out / "runs/n2/embeddings")
    for flags in (), ("--to", "n2"):
        assert "embeddings/part.parquet is missing" in offline("rollback", out, *flags, code=2).stderr
    assert offline("prune", out, "--keep", 2).stdout == ""
    assert statuses(offline, out) == {"n1": "published", "n2": "damaged", "n3": "live"}


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda stored: stored.pop("files"), "lacks the key files"),
        (lambda stored: stored.update(dim=127), "wrong checksum"),
        (lambda stored: (stored.update(format=2), stored.pop("crc32"), stored.pop("space")), "space: Field required"),
    ],
)
def test_a_manifest_that_is_still_json_is_checked_too(offline, out, edit, problem):
    file = out / "runs/n1/manifest.json"
    stored = json.loads(file.read_text())
    edit(stored)
    file.write_text(json.dumps(stored))
    assert problem in offline("verify", out, code=2).stdout
    assert offline("verify", out, "--run-id", "n2").stdout == "n2: whole\n"


def test_a_file_that_joins_a_table_is_damage(offline, out):
    shutil.copy(out / "runs/n1/state/part.parquet", out / "runs/n2/state/late.parquet")
    assert "state/late.parquet is not one of its files" in offline("verify", out, code=2).stdout


def test_a_damaged_note_of_an_unfinished_run_is_named_and_costs_no_published_run(offline, out, caplog):
    folder = out / "checkpoints/crashed"
    folder.mkdir()
    for name in ("unfinished-run.txt", "attempt.json", "checkpoint.json"):
        (folder / name).write_text('{"began": 17')
    assert "attempt.json is missing or damaged; delete it" in offline("prune", out, "--keep", 1, code=2).stderr
    with pytest.raises(InputError, match=r"checkpoint\.json is missing or damaged; delete the checkpoint's folder"):
        Checkpoints(None, Run(DiskLocation(out), "crashed").checkpoints, 1, {})
    publish(out, "n4", 4, keep=1)  # it went live, so it does not fail
    assert list(statuses(offline, out)) == ["n1", "n2", "n3", "n4"]


def test_pruning_a_linked_run_removes_the_link_alone(offline, out, tmp_path):
    target = shutil.move(out / "runs/n1", tmp_path / "archive")
    (out / "runs/n1").symlink_to(target)
    before = files(target)
    assert offline("prune", out, "--keep", 2).stdout == "n1\n"
    assert not (out / "runs/n1").is_symlink()
    assert files(target) == before


def test_pruning_needs_no_space(offline, out, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    for name in ("replace", "create", "make_folder"):
        monkeypatch.setattr(DiskLocation, name, full)
    assert offline("prune", out, "--keep", 1).stdout == "n1\nn2\n"
    assert [run.name for run in (out / "runs").iterdir()] == ["n3"]


def test_the_retry_of_an_old_run_does_not_take_the_place_of_a_lost_or_damaged_live_one(offline, out):
    cut_short(out / "runs/n3/manifest.json")
    publish(out, "n1", 1, keep=1)
    assert latest(out).name == "n3"
    (out / "LATEST").unlink()
    with pytest.raises(InputError, match="no LATEST"):
        publish(out, "n1", 1, keep=1)
    assert list(statuses(offline, out)) == ["n1", "n2", "n3"]


def test_a_first_run_that_could_not_write_latest_blocks_no_other(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Run, "make_latest", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            publish(tmp_path, "first", 1)
    publish(tmp_path, "second", 1)
    assert latest(tmp_path).name == "second"


def test_pruning_keeps_a_whole_run_to_fall_back_on(offline, out):
    file = out / "runs/n2/embeddings/part.parquet"
    file.write_bytes(file.read_bytes().replace(b"n2", b"n9"))
    assert offline("prune", out, "--keep", 2).stdout == ""
