"""`erase` removes exactly the listed nodes, from everything, or says what it could not clean."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from psembed import BusyError, load
from psembed.runs import layout
from psembed.runs.erased import Erased
from psembed.runs.layout import Run
from psembed.runs.reader import LocalVectors, export_word2vec
from psembed.runs.storage import DiskLocation
from tests.stored_runs import store_run


def stored(out, ids, types=None, name="night", edges=None):
    """A run of today's format, with its last node in files of its own."""
    store_run(out, {"id": ids, **({"type": types} if types else {}), "vector": np.eye(len(ids))}, name=name)
    folder, run = out / "runs" / name, Run(DiskLocation(out), name)
    for file in [*folder.glob("*/part-0.parquet")]:
        table = pq.read_table(file)
        pq.write_table(table[:-1], file)
        pq.write_table(table[-1:], file.with_name("part-1.parquet"))
    if edges:
        (folder / "edges").mkdir()
        pq.write_table(pa.table(edges), folder / "edges/part-0.parquet")
    hubs = [
        {"id": node, "type": kind, "neighbours": 1} for node, kind in zip(ids, types or [None] * len(ids), strict=True)
    ]
    report = {"nodes": len(ids), "edges": 1, "rows": {"read": 1, "used": 1, "merged": 0, "dropped": {}}, "hubs": hubs}
    (folder / "report.json").write_text(json.dumps(report | {"stages": {}, "training": {}, "tier": {}}))
    (folder / "report.html").write_text(str(hubs))
    manifest = run.manifest()
    manifest.format, manifest.files = 3, layout.seal(run.folder)
    manifest.save(run.manifest_file)
    return folder


def nodes(folder):
    """Those of the vectors, after checking that the state and the report have the same."""
    tables = [pq.read_table(folder / table).to_pylist() for table in ("embeddings", "state")]
    tables.append(json.loads((folder / "report.json").read_text())["hubs"])
    first, *others = ({":".join(filter(None, [row.get("type"), str(row["id"])])) for row in rows} for rows in tables)
    assert others == [first, first]
    return first


@pytest.fixture
def erase(offline, tmp_path):
    def call(text, *flags, code=0):
        (tmp_path / "ids.csv").write_text(text)
        return offline("erase", tmp_path / "out", "--ids", tmp_path / "ids.csv", *flags, code=code).stderr

    return call


def test_a_column_of_types_counts_in_tables_of_nodes_and_of_edges(erase, offline, tmp_path):
    edges = {"src": [5, 6, 7], "src_type": ["user"] * 3, "dst": [5, 7, 7], "dst_type": ["item"] * 3}
    folder = stored(tmp_path / "out", [5, 7, 5, 6, 7], ["item"] * 2 + ["user"] * 3, edges=edges)
    assert "disagrees" in erase("id,type\n5,user\n7,user\n", "--type", "item", code=2)
    assert "2 nodes erased" in erase("id,type\n5,user\n7,user\n")
    assert nodes(folder) == {"item:5", "item:7", "user:6"}
    assert pq.read_table(folder / "edges")["src"].to_pylist() == [6]
    assert offline("verify", tmp_path / "out").stdout == "night: whole, and holds none of the 2 erased ids\n"


def test_exactly_the_listed_ids_go_and_pandas_header_is_a_question(erase, tmp_path):
    folder = stored(tmp_path / "out", ["node", "# x", " pad ", "pad", "0", "5"])
    assert "0" in erase("0\n5\n", code=2)
    erase("node\n# x\n pad \n")
    assert nodes(folder) == {"pad", "0", "5"}


def test_what_cannot_be_cleaned_is_named_after_the_rest_is_clean(erase, tmp_path):
    out = tmp_path / "out"
    lost, whole = stored(out, list("abc"), name="n1"), stored(out, list("abc"), name="n2")
    (lost / "manifest.json").unlink()
    shutil.copytree(whole, out / "runs/n2 (copy)")
    shutil.copytree(whole, out / "backup")
    said = erase("b\n", code=2).splitlines()[-1]
    assert "run n1 (" in said
    assert "backup (not a run)" in said
    assert "n2 (copy) (not a run)" in said
    assert nodes(whole) == {"a", "c"}


def test_an_interrupted_erasure_shows_everywhere_until_it_is_finished(erase, offline, tmp_path, monkeypatch):
    out = tmp_path / "out"
    folder, move = stored(out, list("abcd")), DiskLocation.move_over

    def interrupted(self, target):
        if target.path == folder / "embeddings/part-1.parquet":
            raise KeyboardInterrupt
        move(self, target)

    assert "no erasure to finish" in offline("erase", out, code=2).stderr
    with monkeypatch.context() as patch:
        patch.setattr(DiskLocation, "move_over", interrupted)
        erase("a\nd\n", code=130)
    assert offline("verify", out, code=2).stdout.startswith("night: an erasure is unfinished")
    assert "live, erasure unfinished" in offline("runs", out).stdout
    assert json.loads(offline("runs", out, "--json").stdout)["unfinished_erasure"]
    for command, *rest in (
        ["similar", "b"],
        ["export", "--format", "word2vec", "--to", tmp_path / "x"],
        ["recommend", "--keep-edges", "--to", tmp_path / "x"],
        ["rollback", "--to", "night"],
        ["erase", "--lift", "--ids", tmp_path / "ids.csv"],
    ):
        assert "is unfinished" in offline(command, out, *rest, code=4).stderr
    with pytest.raises(BusyError, match="is unfinished"):
        load(out)
    offline("erase", out)
    assert nodes(folder) == {"b", "c"}
    assert "replaces" not in (folder / "manifest.json").read_text()
    assert len(load(out)) == 2


def test_a_run_that_comes_back_from_a_backup_is_unfinished(erase, offline, tmp_path):
    out = tmp_path / "out"
    old = stored(out, list("abc"), name="n1")
    stored(out, list("abc"), name="n2")
    shutil.move(old, tmp_path / "backup")
    erase("b\n")
    shutil.move(tmp_path / "backup", old)
    assert "n1: an erasure is unfinished" in offline("verify", out, code=2).stdout
    offline("rollback", out, code=4)

    run = Run(DiskLocation(out), "n1")
    manifest = run.manifest()
    manifest.erased = Erased.of(run.out).revision
    manifest.save(run.manifest_file)
    assert "n1: an erasure is unfinished" in offline("verify", out, code=2).stdout  # it goes by the ids
    offline("erase", out)
    assert nodes(old) == {"a", "c"}


def test_a_rewrite_that_the_storage_drops_is_no_success(erase, tmp_path, monkeypatch):
    stored(tmp_path / "out", list("abc"))
    move = DiskLocation.move_over
    monkeypatch.setattr(DiskLocation, "move_over", lambda self, to: to.path.suffix == ".parquet" or move(self, to))
    assert "still holds erased nodes" in erase("b\n", code=4)


def test_an_erasure_is_lifted_as_it_was_made(erase, offline, tmp_path):
    out = tmp_path / "out"
    stored(out, [5, 7, 5, 6, 7], ["item"] * 2 + ["user"] * 3)
    erase("5\n")
    erase("7\n99\n", "--type", "user")

    def kept_out():
        ids, types = pa.array([5, 5, 7, 7, 99]), pa.array(["item", "user", "item", "user", "user"])
        return Erased.of(DiskLocation(out)).holds(ids, types).tolist()

    assert kept_out() == [True, True, False, True, True]
    assert "in every type" in erase("5\n", "--lift", "--type", "user", code=2)
    assert "none of the ids" in erase("7\n", "--lift", "--type", "item", code=2)
    erase("5\n7\n", "--lift", "--dry-run")
    assert kept_out() == [True, True, False, True, True]
    erase("5\n7\n", "--lift")
    assert kept_out() == [False, False, False, False, True]
    offline("verify", out)


def test_a_list_that_is_damaged_or_lost_is_noticed(erase, offline, tmp_path):
    out = tmp_path / "out"
    stored(out, list("abc"))
    erase("b\n")
    listed = json.loads((out / "erased.json").read_text())
    (out / "erased.json").write_text(json.dumps(listed | {"hashes": []}))
    assert "erased.json is missing or damaged" in offline("verify", out, code=2).stderr
    (out / "erased.json").unlink()
    assert "which keeps them out, is missing" in offline("verify", out, code=2).stderr
    erase("b\n")
    offline("verify", out)


def test_an_export_that_an_erasure_overtakes_fails_and_leaves_no_file(tmp_path):
    file = stored(tmp_path / "out", list("abcd")) / "embeddings/part-0.parquet"

    class Overtaken(LocalVectors):
        def blocks(self, node_type):
            yield from super().blocks(node_type)
            pq.write_table(pq.read_table(file)[1:], file)

    with pytest.raises(BusyError, match="changed while"):
        export_word2vec(Overtaken(str(tmp_path / "out"), None), tmp_path / "vectors.txt", None, False)
    assert not (tmp_path / "vectors.txt").exists()
