import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from psembed.errors import InputError
from psembed.spark_jobs.sources.nodes import read_labels
from psembed.spark_jobs.sources.reader import Reader
from tests.spark_jobs.sources.conftest import tuples

PAIRS = [("007", "a b"), ("007", "c"), ("7", "NA")]


def pairs(path):
    return tuples(read_labels(Reader(None), str(path), "UTF-8"))


@pytest.mark.parametrize(
    "text",
    ["007\ta b\n007\tc\n7\tNA\n", '\ufeffLabel;Note;Node ID\r\n"a b";;007\r\nc;x;007\r\n\r\nNA;;7\r\n;;8\r\n'],
    ids=["no header", "from a spreadsheet"],
)
def test_text(tmp_path, text):
    (tmp_path / "labels.txt").write_bytes(text.encode())
    assert pairs(tmp_path / "labels.txt") == PAIRS


@pytest.mark.parametrize(
    "text",
    [
        "id,label\n007,\"['a b', 'c']\"\n7,NA\n8,[]\n",
        '{"id": "007", "labels": ["a b", "c"]}\n{"id": 7, "labels": ["NA"]}\n{"id": 8}',
    ],
    ids=["pandas", "json"],
)
def test_lists_of_labels_in_text(write, text):
    assert pairs(write(text)) == PAIRS


def test_a_range_is_one_label(write):
    assert pairs(write("node\tlabel\n1\t[0, 10]\n")) == [("1", "[0, 10]")]


def test_lists_of_labels(tmp_path):
    table = pa.table({"id": ["007", "7", "8"], "labels": [["a b", "c"], ["NA"], None]})
    pq.write_table(table, tmp_path / "labels.parquet")
    assert pairs(tmp_path / "labels.parquet") == PAIRS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("alice,red\nbob,blue\n", "cannot tell whether the first line"),
        ("Export 2024,\nnode,label\n1,red\n", "below other text"),
        ("id,red,blue\n1,0,1\n", "need columns named node and label"),
        ("node,label\n1,red\n2,red,blue\n3,red\n", "1 row has too few or too many fields"),
    ],
)
def test_refusals(tmp_path, text, message):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        pairs(tmp_path / "labels.csv")
