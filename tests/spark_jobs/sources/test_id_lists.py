import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from psembed import InputError
from psembed.spark_jobs.sources.id_lists import read_id_list


def ids_in(spark, path, encoding="UTF-8"):
    frame = read_id_list(spark, str(path), encoding)
    ids = sorted(id for (id,) in frame.collect())
    frame.unpersist()
    return ids


def test_a_line_is_an_id_whatever_it_holds(spark, write):
    text = '\ufeff007\r\n7\r\n\r\n# a comment\r\n#tag\r\n New York \r\nDoe, J.\r\n"a ""b"""\r\nnull\r\n北京\r\n7'
    assert ids_in(spark, write(text)) == ["#tag", "007", "7", "Doe, J.", "New York", 'a "b"', "null", "北京"]


def test_a_table_gives_its_id_column(spark, write, tmp_path):
    assert ids_in(spark, write("score;ID\n0,5;São\n;\n1;b\n".encode("utf-16")), "UTF-16") == ["São", "b"]
    assert ids_in(spark, write('\ufeff"ID"\r\n"Doe, J."\r\nnode\r\n')) == ["Doe, J.", "node"]
    assert ids_in(spark, write("sep=|\nid|why\na|left\n")) == ["a"]
    pq.write_table(pa.table({"user": [9007199254740993, None]}), tmp_path / "ids.parquet")
    assert ids_in(spark, tmp_path / "ids.parquet") == ["9007199254740993"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n \n", "is empty"),
        ("# none\n", "has no ids"),
        (b"a\n" * 40_000 + b"\xe9\n", "bytes that are not text"),
        ("Leavers,\n,\nid,why\na,left\n", "below other text"),
        ("user_id,why\na,left\n", "needs a column named id"),
    ],
    ids=["blank", "comments", "undecodable", "title", "other columns"],
)
def test_a_list_without_sure_ids_is_refused(spark, write, content, message):
    with pytest.raises(InputError, match=message):
        ids_in(spark, write(content))
