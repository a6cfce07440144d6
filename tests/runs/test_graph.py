"""Reading a stored graph by ranges, and the weights that its rows train with."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from psembed.errors import InputError
from psembed.runs.graph import LIGHTEST, RunRanges, training_weights
from psembed.runs.layout import Run, describe
from psembed.runs.manifest import GraphLayout, Manifest, Weighting
from psembed.runs.storage import DiskLocation
from tests.stored_runs import MANIFEST


@pytest.fixture
def stored(tmp_path):
    """Range 0 has its nodes in two files, and range 1 has no rows."""
    run = Run(DiskLocation(tmp_path), "one")
    files = {
        "nodes/part-00000-000-b.parquet": {"index": [0], "id": ["a"]},
        "nodes/part-00000-001-a.parquet": {"index": [1], "id": ["b"]},
        "nodes/part-00001-000-c.parquet": {"index": [2], "id": ["c"]},
        "graph/part-00000-000-d.parquet": {"src": [0, 1], "dst": [1, 0]},
    }
    for path, columns in files.items():
        (run.folder / path).path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), (run.folder / path).path)
    layout = GraphLayout(bounds=[0, 2, 3], nodes=2, types={}, directed=False, two_sided=True, weighting=Weighting())
    own = {"format": 3, "refreshes": 0, "backfill": False, "previous": None, "data_time_from": "clock"}
    Manifest(**MANIFEST | own, graph=layout, files=describe(run.folder)).save(run.manifest_file)
    return RunRanges(run, run.manifest())


def test_a_range_is_its_files_in_order(stored):
    assert len(stored) == 2
    assert stored.read(0, "nodes")["id"].to_pylist() == ["a", "b"]
    assert stored.read(0, "graph")["dst"].to_pylist() == [1, 0]
    assert stored.read(1, "nodes")["id"].to_pylist() == ["c"]
    assert stored.read(1, "graph").to_pydict() == {"src": [], "dst": []}


def test_a_damaged_file_is_named_and_spoils_no_other_range(stored):
    file = (stored.run.folder / "nodes/part-00001-000-c.parquet").path
    file.write_bytes(file.read_bytes().replace(b"c", b"d"))
    assert len(stored.read(0, "nodes")) == 2
    with pytest.raises(InputError, match=r"part-00001-000-c\.parquet has the wrong checksum"):
        stored.read(1, "nodes")


def test_weights_halve_with_age_and_only_a_zero_that_counts_weighs_anything():
    rows = pa.table({"weight": [8.0, 8.0, 0.0, 1.0], "time": [100.0, 80.0, 90.0, -1e9]})
    assert training_weights(rows, Weighting()).tolist() == [8, 8, 0, 1]
    assert training_weights(rows, Weighting(half_life=10, now=100)).tolist() == [8, 2, 0, LIGHTEST]
    assert training_weights(rows, Weighting(half_life=10, now=100, zero=1))[2] == 0.5
    assert training_weights(rows.select(["time"]), Weighting(half_life=10, now=100))[1] == 0.25
