"""Each file of a real output folder is cut short, corrupted or removed in turn, and each command is run on it.

A command gives the answer that it gives on the whole folder, or fails with one message. Either way, it loses nothing.
"""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import psembed as api
from psembed.pipeline.cli import main
from tests.graphs import communities
from tests.outputs import latest, write_edges

GRAPH = communities(200, outside=0.15)
LATER = GRAPH[~np.isin(GRAPH, [190, 191]).any(axis=1)]  # so these two nodes are retained
QUICK = {"dim": 8, "walk_length": 10, "window": 3}


def cut_short(file, chance):
    data = file.read_bytes()
    file.write_bytes(data[: chance.randrange(max(1, len(data) - 1))])


def corrupt(file, chance):
    data = np.frombuffer(file.read_bytes(), np.uint8).copy()
    data[chance.randrange(max(1, len(data))) :][: chance.choice([1, 64])] ^= 4
    file.write_bytes(data.tobytes())


def remove(file, _):
    file.unlink()


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in sorted(folder.rglob("*")) if file.is_file()}


def call(command, out):
    """The exit code, and what was printed or written. An error that psembed did not foresee exits with 1."""
    result = CliRunner().invoke(main, command.format(out=out).split(), catch_exceptions=False)
    assert result.exit_code in (0, 2), result.output
    assert "Traceback" not in result.output
    written = Path(f"{out}.txt")
    answer = written.read_text() if written.exists() else result.stdout
    written.unlink(missing_ok=True)
    return result.exit_code, answer


@pytest.fixture(scope="module")
def whole(spark, standing, tmp_path_factory):
    folder = tmp_path_factory.mktemp("damage")
    for name, edges in ("n1", GRAPH), ("n2", LATER):
        table = spark.createDataFrame(edges.tolist(), "src int, dst int")
        api.refresh(table, folder / "out", run_id=name, ps=standing.address, **QUICK)
    write_edges(folder / "edges.csv", LATER)
    (folder / "ids.txt").write_text("id\n3\n11\n")
    (folder / "labels.csv").write_text("node,label\n" + "".join(f"{node},{node % 2}\n" for node in range(200)))
    (folder / "examples.csv").write_text((folder / "labels.csv").read_text())
    return folder / "out"


@pytest.fixture
def damaged(whole, offline, tmp_path):
    """Gives each harmed file's name and a function that makes a fresh copy of the folder with that harm."""

    def each(wanted=lambda name: True):
        for name in filter(wanted, contents(whole)):
            for harm in cut_short, corrupt, remove:

                def copy(name=name, harm=harm):
                    shutil.rmtree(tmp_path / "out", ignore_errors=True)
                    out = Path(shutil.copytree(whole, tmp_path / "out"))
                    harm(out / name, random.Random(name.partition("part-")[0]))
                    return out

                yield name, copy

    return each


def matters(name):
    return not name.endswith(("_SUCCESS", "report.html"))


@pytest.mark.slow
def test_commands_without_spark(whole, damaged):
    readers = ["similar {out} 182 --top 200", "export {out} --to {out}.txt", "export {out} --run-id n1 --to {out}.txt"]
    right, tried = {command: call(command, whole) for command in readers}, 0
    for name, copy in damaged():
        out, tried = copy(), tried + 1
        before = contents(out)
        for command, expected in right.items():
            code, answer = call(command, out)
            assert (code, answer) in (expected, (2, "")), (name, command)
            assert not code or name == "LATEST" or ("n1" in name) == ("n1" in command), (name, command)
        assert call("runs {out}", out)[0] == 0
        harmed = call("verify {out}", out)[0] == 2
        assert harmed or name.endswith(("_SUCCESS", "manifest.json")), name  # a manifest's white space may change
        assert contents(out) == before

        sound = {run for run in ("n1", "n2") if run not in name or not (harmed and matters(name))}
        if call("rollback {out}", out)[0] == 0:
            assert (latest(out).name, "n1" in sound) == ("n1", True), name
        else:
            assert name == "LATEST" or "n1" not in sound, name
            assert contents(out) == before
        out = copy()
        if call("prune {out} --keep 1", out)[0] == 0:
            assert "n2" in sound, name
            assert contents(out / "runs/n2") == {k[8:]: data for k, data in before.items() if k.startswith("runs/n2/")}
        else:
            assert contents(out) == before
    assert tried >= 3 * 17


@pytest.mark.slow
def test_a_refresh_follows_no_damaged_run(whole, damaged, standing):
    command = f"refresh {whole.parent}/edges.csv --out {{out}} --keep 1 --ps {standing.address}"
    for name, copy in damaged(lambda name: "n1" not in name and matters(name)):
        out = copy()
        before = contents(out)
        if call("verify {out}", out)[0]:
            assert call(command, out)[0] == 2, name
            assert contents(out) == before


@pytest.mark.exhaustive
@pytest.mark.timeout(3600)
def test_commands_on_spark(whole, damaged, tmp_path):
    inputs = whole.parent
    readers = [
        f"lookalike {{out}} --seeds {inputs}/ids.txt --top 200",
        f"recommend {{out}} --edges {inputs}/edges.csv --top 2",
        f"evaluate {{out}} --labels {inputs}/labels.csv --splits 1",
        f"fit {{out}} {inputs}/examples.csv",
        f"predict {{out}} {inputs}/examples.csv --model {tmp_path}/model.json",
    ]
    call(f"fit {{out}} {inputs}/examples.csv --to {tmp_path}/model.json", whole)
    right = {command: call(command, whole) for command in readers}
    assert not any(code for code, _ in right.values())
    for name, copy in damaged(matters):
        out = copy()
        before = contents(out)
        if "n1" not in name and not name.endswith(("report.json", "holdout.json")):  # which these never open
            for command, expected in right.items():
                assert call(command, out) in (expected, (2, "")), (name, command)
        harmed = call("verify {out}", out)[0] == 2 and name != "LATEST"
        assert call(f"erase {{out}} --ids {inputs}/ids.txt --dry-run", out)[0] == 2 * harmed, name
        assert contents(out) == before
