"""Which run is live after crashes, overlaps, backfills, rollbacks and pruning."""

import itertools
import json
import multiprocessing
import shutil

import pytest

from psembed import BusyError, GateError
from psembed.runs.layout import WITHDRAWN
from tests.outputs import latest
from tests.runs import stand_in
from tests.runs.stand_in import publish, publish_and_die

WHOLE = {"embeddings/part.parquet", "state/part.parquet", "report.json", "report.html", "manifest.json"}


def files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def statuses(offline, out):
    return {run["run_id"]: run["status"] for run in map(json.loads, offline("runs", out, "--json").stdout.splitlines())}


@pytest.mark.slow
def test_after_kill_9_at_any_step_latest_is_whole_and_the_rerun_succeeds(tmp_path):
    processes, seen = multiprocessing.get_context("forkserver"), set()
    processes.set_forkserver_preload([stand_in.__name__, "psembed.pipeline.report"])
    publish(tmp_path / "start", "old", 1)
    for step in itertools.count(1):
        out = shutil.copytree(tmp_path / "start", tmp_path / str(step))
        child = processes.Process(target=publish_and_die, args=(step, out, "new", 2), kwargs={"keep": 1})
        child.start()
        child.join()
        assert files(latest(out)) >= WHOLE
        seen.add(latest(out).name)
        publish(out, "new", 2, keep=1)
        assert {name for name in files(out / "runs") if "/." not in name} == {f"new/{name}" for name in WHOLE}
        assert latest(out).name == "new"
        if child.exitcode != -9:
            break
    assert (child.exitcode, seen) == (0, {"old", "new"})
    assert step > 20


def test_of_two_overlapping_refreshes_the_newer_data_stays_live(offline, tmp_path):
    publish(tmp_path, "first", 1)
    publish(tmp_path, "slow", 2, meanwhile=lambda: publish(tmp_path, "fast", 3, keep=1))
    assert statuses(offline, tmp_path) == {"first": "published", "fast": "live", "slow": "backfill"}
    with pytest.raises(BusyError, match="working on run twice"):
        publish(tmp_path, "twice", 4, meanwhile=lambda: publish(tmp_path, "twice", 4))


def test_a_refresh_undoes_neither_a_new_space_nor_a_rollback(offline, tmp_path):
    publish(tmp_path, "first", 1)
    with pytest.raises(BusyError, match="new space"):
        publish(tmp_path, "late", 3, meanwhile=lambda: publish(tmp_path, "anew", 2, command="run"))
    publish(tmp_path, "late", 3)
    with pytest.raises(BusyError, match="rolled back"):
        publish(tmp_path, "later", 4, meanwhile=lambda: offline("rollback", tmp_path))
    publish(tmp_path, "late", 3)  # a scheduler's retry
    assert statuses(offline, tmp_path) == {"first": "published", "anew": "live", "late": "withdrawn"}
    offline("rollback", tmp_path, "--to", "late")
    assert latest(tmp_path).name == "late"


def test_a_rollback_that_was_killed_half_way_does_not_block_the_next_refresh(tmp_path):
    publish(tmp_path, "first", 1)
    (latest(tmp_path) / WITHDRAWN).write_text("Marked, and LATEST has not moved yet.\n")
    publish(tmp_path, "next", 2)
    assert latest(tmp_path).name == "next"


def test_a_rejected_run_is_trained_again_or_forced(offline, tmp_path):
    publish(tmp_path, "first", 1)
    for name in ("mended", "forced"):
        with pytest.raises(GateError, match="size: why"):
            publish(tmp_path, name, 2, "failed")
    assert statuses(offline, tmp_path) == {"first": "live", "mended": "rejected", "forced": "rejected"}
    publish(tmp_path, "mended", 2)
    publish(tmp_path, "forced", 2, "failed", force=True)
    assert statuses(offline, tmp_path) == {"first": "published", "mended": "published", "forced": "live"}
    assert files(latest(tmp_path)) == WHOLE


def test_pruning_spares_the_live_run_and_what_is_not_a_run(offline, tmp_path):
    for day in range(1, 5):
        publish(tmp_path, f"day{day}", day)
    (tmp_path / "runs/notes").mkdir()
    offline("rollback", tmp_path, "--to", "day2")
    assert offline("prune", tmp_path, "--keep", 1, "--dry-run").stdout == "day1\n"
    assert len(statuses(offline, tmp_path)) == 4
    offline("prune", tmp_path, "--keep", 1)
    assert statuses(offline, tmp_path) == {"day2": "live", "day3": "withdrawn", "day4": "withdrawn"}
    assert "was live before" in offline("rollback", tmp_path, code=2).stderr
    publish(tmp_path, "day5", 5, keep=1)
    assert sorted(path.name for path in (tmp_path / "runs").iterdir()) == ["day5", "notes"]
    assert "holds no runs" in offline("prune", tmp_path / "runs", "--keep", 1, code=2).stderr
