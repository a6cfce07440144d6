"""An erased id is in no file and no answer, whatever follows its erasure and wherever a command is killed."""

import json
import re
import shutil
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import psembed as api
from psembed.pipeline.cli import main
from psembed.pipeline.features.encoder import Cells
from psembed.pipeline.features.model import from_json
from psembed.runs.erased import Erased
from psembed.runs.storage import DiskLocation
from psembed.spark_jobs.sources import SourceSettings
from psembed.spark_jobs.sources.edges import read_edges
from psembed.spark_jobs.sources.nodes import read_walks
from psembed.spark_jobs.sources.reader import Reader
from tests.outputs import latest, report, stored_rows

USERS = [f"user{n:03}" for n in range(240)]
ITEMS = [f"item{n:03}" for n in range(60)]  # the last five have features and no edge
NODE = re.compile(r"(?:user|item)\d{3}")
TYPES = "--src-type", "user", "--dst-type", "item"


def named_in(folder):
    """The ids in its files, also as a part of a name."""
    found = set()
    for file in filter(lambda path: path.is_file(), folder.rglob("*")):
        found.update(NODE.findall(file.read_bytes().decode("latin-1")))
        if file.suffix == ".parquet":
            for column in pq.read_table(file).columns:
                found.update(NODE.findall(str(column.to_pylist())) if column.type == pa.string() else ())
    return found


@contextmanager
def killed_after(changes):
    """Once so many changes are made to the disk, none is: not even by the code that tidies up after a failure."""

    def counted(change):
        def call(*arguments):
            nonlocal changes
            changes -= 1
            if changes < 0:
                raise KeyboardInterrupt
            return change(*arguments)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "move_over", "remove", "create"):
            patch.setattr(DiskLocation, name, counted(getattr(DiskLocation, name)))
        yield


def attempt(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


class Shop:
    """An output folder, whose input goes on naming every node."""

    def __init__(self, inputs, out, tier):
        self.inputs = inputs
        self.out = out
        self.features = "--features", f"item={inputs}/items.csv", "--features", f"user={inputs}/users.csv"
        self.job = "--ps", tier, "--algorithm", "ranking", "--dim", 8, "--samples-per-edge", 2, *TYPES, *self.features

    def refresh(self, *flags):
        return attempt("refresh", self.inputs / "log.csv", "--out", self.out, *self.job, *flags)

    def erase(self, ids, *flags):
        (self.out.parent / "ids").write_text("".join(f"{node}\n" for node in ids))
        return attempt("erase", self.out, "--ids", self.out.parent / "ids", *flags)

    def listed(self):
        nodes = np.array(USERS + ITEMS)
        return set(nodes[Erased.of(DiskLocation(self.out)).holds(pa.array(nodes))])

    def answers(self):
        """The ids that the readers give, when they are told of every node."""
        (self.out.parent / "sources").write_text("\n".join(USERS))
        strangers = pd.DataFrame({"user": [*USERS, "new"], "item": ITEMS[:55] * 4 + ITEMS[:21], "time": 2e9})
        run = api.load(self.out)
        items = [item for item in ITEMS if item in run]
        tables = [
            api.recommend(self.out, 60, edges=strangers, sources=self.out.parent / "sources", reasons=True),
            api.infer(self.out, strangers, features={"item": self.inputs / "items.csv"}).drop(columns="vector"),
        ]
        matches = run.similar(items[0], 60), run.goes_with(items[0], 60), run.recommend(None, 60, edges=ITEMS[:9])
        return set(NODE.findall(str([*(table.to_csv() for table in tables), matches]))) | set(items)


@pytest.fixture(scope="module")
def first_night(spark, standing, tmp_path_factory):
    inputs, random = tmp_path_factory.mktemp("shop"), np.random.default_rng(0)
    rows = [
        (user, ITEMS[number % 5 + 5 * item], 1.7e9 + 86400 * random.random())
        for number, user in enumerate(USERS)
        for item in random.choice(11, 6, replace=False)
    ]
    pd.DataFrame(rows, columns=["user", "item", "time"]).to_csv(inputs / "log.csv", index=False)
    shelves = [f"shelf{n % 5}" for n in range(60)]
    pd.DataFrame({"item": ITEMS, "title": ITEMS, "shelf": shelves}).to_csv(inputs / "items.csv", index=False)
    people = {"user": USERS, "name": USERS, "club": ["rare", "rare", *(f"club{n % 5}" for n in range(2, 240))]}
    pd.DataFrame(people).to_csv(inputs / "users.csv", index=False)
    made = Shop(inputs, inputs / "out", standing.address).refresh("--run-id", "first")
    assert made.exit_code == 0, made.output
    return inputs


@pytest.fixture
def shop(first_night, standing, offline, tmp_path):
    return Shop(first_night, shutil.copytree(first_night / "out", tmp_path / "out"), standing.address)


@pytest.mark.slow
def test_wherever_an_erasure_is_killed_the_nodes_are_served_as_before_or_not_at_all(shop, first_night):
    shown = report(shop.out)["ranker"]["shown"][0]
    ids = {shown["id"], shown["picks"][0]["id"], shown["latest"][0]["id"], "item057", "user000"}
    assert ids <= named_in(shop.out) & shop.answers()
    for changes in range(0, 1000, 2):
        shutil.rmtree(shop.out)
        shutil.copytree(first_night / "out", shop.out)
        with killed_after(changes):
            if shop.erase(ids).exit_code == 0:
                break
        if not shop.listed():
            assert attempt("verify", shop.out).exit_code == 0
            continue
        if ids & named_in(shop.out):
            assert "unfinished" in attempt("verify", shop.out).stdout
            assert attempt("similar", shop.out, "user100").exit_code == 4
        assert attempt("erase", shop.out).exit_code == attempt("verify", shop.out).exit_code == 0
        assert not ids & named_in(shop.out)
        stored_rows(latest(shop.out))
    assert 20 < changes < 998
    assert not ids & (named_in(shop.out) | shop.answers())

    def knows_the_club(out):
        encoder = from_json((latest(out) / "features.json").read_bytes(), "")["user"].encoder
        return [encoder(Cells.of_one({"club": club}, ["name", "club"])).codes.any() for club in ("rare", "club1")]

    assert (knows_the_club(first_night / "out"), knows_the_club(shop.out)) == ([True, True], [False, True])


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in (1, 2, 3))])
def test_no_mix_of_refreshes_rollbacks_erasures_and_kills_brings_a_node_back(shop, seed):
    assert shop.erase([*USERS[:80], "item058", "item059"]).exit_code == 0
    assert shop.erase(["user005", "item059"], "--lift").exit_code == 0
    refreshed = shop.refresh()  # whose gates allow for what was erased
    assert refreshed.exit_code == 0, refreshed.output
    assert report(shop.out)["rows"]["dropped"] == {"erased": 79 * 6}
    assert named_in(latest(shop.out)) == {*USERS[80:], "user005", *ITEMS} - {"item058"}

    random = np.random.default_rng(seed)
    for step in random.permutation(["refresh", "killed refresh", *["erase", "killed erase", "rollback"] * 3]):
        runs = [json.loads(line) for line in attempt("runs", shop.out, "--json").stdout.splitlines()]
        unfinished = {run["run_id"] for run in runs if run["unfinished_erasure"]}
        with killed_after(random.integers(3, 12 if "refresh" in step else 60) if "killed" in step else np.inf):
            if "erase" in step:
                ids = {*random.choice(USERS[80:], 3), random.choice(ITEMS)}
                done = shop.erase(ids)
            elif step == "rollback":
                needed = random.choice([run["run_id"] for run in runs])
                done = attempt("rollback", shop.out, "--to", needed, "--force")
            else:
                needed = latest(shop.out).name
                done = shop.refresh("--force")
        if "killed" not in step:
            assert done.exit_code == (4 if step != "erase" and needed in unfinished else 0), done.output
        assert step != "erase" or ids <= shop.listed()
        verified = attempt("verify", shop.out)
        assert verified.exit_code == 0 or ("unfinished" in verified.stdout and (unfinished or step == "killed erase"))
        assert verified.exit_code or not shop.listed() & named_in(shop.out)
        try:
            assert not shop.listed() & shop.answers()
        except api.BusyError:
            assert verified.exit_code
    attempt("erase", shop.out)
    assert not shop.listed() & named_in(shop.out)
    (shop.out / "erased.json").unlink()
    assert "which keeps them out, is missing" in shop.refresh().output


@pytest.mark.slow
def test_a_refresh_that_forgets_one_types_features_is_refused(shop, standing):
    command = "refresh", shop.inputs / "log.csv", "--out", shop.out, "--ps", standing.address
    assert "pass --features again" in attempt(*command, "--cold").output
    assert "has features of user nodes" in attempt(*command, *shop.features[:2]).output  # with the inherited types
    assert latest(shop.out).name == "first"


def erased(*nodes):
    return Erased().plus(pa.table(list(zip(*nodes, strict=True)), pa.schema({"id": "string", "type": "string"})))


@pytest.mark.slow
def test_an_erased_id_is_left_out_of_the_type_that_it_has_however_that_is_given(spark, tmp_path):
    (tmp_path / "nodes.csv").write_text("node,type\n1,user\n2,user\n3,item\n4,item\n5,item\n")
    rows = pa.table({"src": [1, 1, 1, 2, 2], "dst": [3, 4, 5, 3, 4], "time": [1, 2, 3, 4, 5]})
    gone = erased(("2", "user"), ("3", "user"), ("4", "item"))

    def pairs(gone, ends_differ=False, **settings):
        table = read_edges(spark, rows, SourceSettings(**settings), ends_differ, erased=gone)
        assert table.rows_read == table.rows_kept + sum(table.dropped.values())
        return sorted((row.src, row.dst) for row in table.rows.collect())

    assert pairs(gone, nodes=str(tmp_path / "nodes.csv")) == pairs(gone, ends_differ=True) == [(1, 3), (1, 5)]
    assert pairs(erased(("4", None), ("1", None)), sequences=True) == [(3, 5)]
    with pytest.raises(api.InputError, match="no edges but those of nodes that were erased"):
        pairs(erased(("1", None), ("2", None)))


def test_walks_skip_an_erased_node(tmp_path):
    walks = {"walk": [[1, 2, 3], [2], [2, 1]], "types": [["a", "b", "a"], ["b"], ["a", "a"]]}
    pq.write_table(pa.table(walks), tmp_path / "walks.parquet")
    left = read_walks(Reader(None), [str(tmp_path / "walks.parquet")], erased(("2", "b")))
    assert left.to_pydict() == {"walk": [[1, 3], [2, 1]], "types": [["a", "a"], ["a", "a"]]}
