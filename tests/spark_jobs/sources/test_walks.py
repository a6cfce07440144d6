import pyarrow as pa
import pytest
from pyarrow import parquet

from psembed.errors import InputError
from psembed.spark_jobs.sources.nodes import read_walks
from psembed.spark_jobs.sources.reader import Reader
from tests.spark_jobs.sources.conftest import tuples


def walks(*paths):
    return tuples(read_walks(Reader(None), paths))


def test_text_has_one_walk_a_line(write):
    path = write("\ufeff007 7\t北京\r\n\r\n  nan  #tag \r\nalone", "walks.txt")
    assert walks(path) == [(["007", "7", "北京"],), (["alone"],), (["nan", "#tag"],)]


def test_parquet_keeps_id_type_and_types(tmp_path):
    table = pa.table({"start": [0], "walk": [[2**53 + 1, 2]], "types": [["user", "item"]]})
    parquet.write_table(table, tmp_path / "w.parquet")
    assert walks(str(tmp_path)) == [([2**53 + 1, 2], ["user", "item"])]


def test_a_sole_array_column_is_the_walk(write):
    path = write('{"user": "u", "my.items": [1, 2]}\n{"user": "v", "my.items": []}\n', "w.jsonl")
    assert walks(path) == [([1, 2],)]
    assert walks(path, write("a b", "w.txt")) == [(["1", "2"],), (["a", "b"],)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"walk": [1, null]}', r"1 walk has a null or empty id \(first: .*\[1, null\]"),
        ('{"walk": ["a", ""]}', "null or empty id"),
        ('{"walk": ["a"]}\n{"walk": ["a"', "no list of ids"),
        ('{"walk": [1.5]}', "holds double values"),
        ('{"walk": [1, 2], "types": ["user"]}', "types that do not match"),
        ('{"walk": []}', "has no walks"),
        ('{"src": 1, "dst": 2}', "one array column"),
        ("a,b,c\nb,c\n", "spaces between the ids"),
        ("a " + "b" * 5000, "longer than the limit"),
        (b"a b\n" * 20_000 + b"Jos\xe9 b", "not text in UTF-8"),
        (b"Jos\xe9 b", "save the walks as UTF-8"),
        ("", "is empty"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_refusals_name_the_cause(write, content, message):
    with pytest.raises(InputError, match=message):
        walks(write(content, "walks"))
