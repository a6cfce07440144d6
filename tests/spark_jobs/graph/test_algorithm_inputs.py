"""What the algorithms ask of their input, in real Spark."""

import pyarrow as pa
import pytest

from psembed.errors import InputError
from psembed.spark_jobs.graph.events import favour_recent
from psembed.spark_jobs.graph.metapaths import along_metapaths
from psembed.spark_jobs.sources.edges import EdgeTable


@pytest.fixture
def table_of(spark):
    def make(**columns):
        rows = pa.table({"src": [1, 2, 3], "dst": [4, 5, 6], "weight": [1.0, 1.0, 1.0]} | columns)
        typed, newest = "src_type" in columns, max(columns.get("time", [None]))
        return EdgeTable(spark.createDataFrame(rows), "edges", False, typed, False, [], 3, 3, {}, newest)

    return make


@pytest.mark.parametrize(
    ("path", "directed", "cause"),
    [
        ("author,Paper,author", False, ": no node has the type 'Paper'; the types are author, paper, venue"),
        ("author,venue,author", False, " cannot be followed: no edge leads from author to venue$"),
        ("author,paper,author", True, " cannot be followed: no edge leads from paper to author; without --directed"),
    ],
)
def test_a_path_that_cannot_be_followed_is_refused_by_name(table_of, path, directed, cause):
    table = table_of(src_type=["author", "author", "paper"], dst_type=["paper", "paper", "venue"])
    with pytest.raises(InputError, match=f"^--metapath {path}{cause}"):
        along_metapaths(table, [tuple(path.split(","))], directed)


def test_missing_types_and_times_are_refused(table_of):
    with pytest.raises(InputError, match="--metapath needs node types"):
        along_metapaths(table_of(), [("a", "b", "a")], False)
    with pytest.raises(InputError, match="needs a time column"):
        favour_recent(table_of(), 2)
    with pytest.raises(InputError, match="all edges have the same time"):
        favour_recent(table_of(time=[7.0] * 3), 2)


def test_a_weight_halves_as_often_as_asked_over_the_mean_age(table_of):
    rows = favour_recent(table_of(time=[100.0, 150.0, 200.0], weight=[1.0, 1.0, 3.0]), 2).rows
    assert [row.weight for row in rows.collect()] == pytest.approx([1 / 16, 1 / 4, 3])
