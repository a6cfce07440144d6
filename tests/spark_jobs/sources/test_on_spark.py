"""Spark's tasks give what this process gives, from files that they open and from those that Hadoop opens for them."""

import gzip
import random
import subprocess
import sys
from dataclasses import fields

import pyarrow as pa
import pytest
from deltalake import write_deltalake
from pyarrow import orc, parquet

from psembed.errors import InputError
from psembed.spark_jobs.engine.tasks import as_frame
from psembed.spark_jobs.sources import SourceSettings
from psembed.spark_jobs.sources import spark as spark_reader
from psembed.spark_jobs.sources.edges import Edges, read_edges
from psembed.spark_jobs.sources.nodes import load_id_list, read_id_list, read_labels
from psembed.spark_jobs.sources.reader import Reader, on_spark
from tests.spark_jobs.sources.conftest import CASES, tuples

TYPES = {"src_type": "user", "dst_type": "item"}


def log(count=3000):
    draw = random.Random(0)
    return [
        (f"u{draw.randrange(50)}", f"i{draw.randrange(80)}", draw.randrange(-1, 6), 10**9 + draw.randrange(10**7), kind)
        for kind in draw.choices(["view", "buy"], k=count)
    ]


def text(rows, note="fine"):
    return "# a note\nuser,item,rating,time,action,note\n" + "".join(
        f"{','.join(map(str, row))},{note}\n" for row in rows
    )


def arrow(rows):
    return pa.table(list(map(list, zip(*rows, strict=True))), ["user", "item", "rating", "time", "action"])


def facts(table):
    found = {field.name: getattr(table, field.name) for field in fields(Edges) if field.name != "rows"}
    return found | {"edges": table.edges}


def test_text_in_pieces_takes_one_job(spark, read, read_in_tasks, write, monkeypatch):
    monkeypatch.setattr(spark_reader, "LEAST_PIECE_BYTES", 1)
    path = write(text(log()))
    assert facts(read_in_tasks(path, bad_rows="drop", **TYPES)) == facts(read(path, bad_rows="drop", **TYPES))
    context = spark.sparkContext
    context.addJobTag("one-read")
    try:
        table = read_edges(spark, [path], SourceSettings(bad_rows="drop"))
    finally:
        context.removeJobTag("one-read")
    assert len(context._jsc.sc().statusTracker().getJobIdsForTag("one-read")) == 1
    assert table.tasks.source.rdd.getNumPartitions() > 1
    table.release()


def test_one_id_that_is_no_plain_number_keeps_all_as_text(read, read_in_tasks, write):
    plain = write("src,dst\n7,0\n", "plain.csv")
    assert read(plain).numerals
    for odd in ("07", "-7", "+7", "0x7", "2147483648"):
        table = read(plain, write(f"src,dst\n{odd},7\n"))
        assert (table.numerals, table.edges) == (False, sorted([(odd, "7", 1.0), ("7", "0", 1.0)]))
    assert facts(read_in_tasks(plain, write(f"src,dst\n{odd},7\n"))) == facts(table)


def test_a_refusal_is_the_same_and_leaves_nothing_cached(spark, read, read_in_tasks, write):
    cached = spark.sparkContext._jsc.getPersistentRDDs().size()
    for content in (text(log()).encode(), text(log()).encode() + b"\xe9", b"user,item\n1,2\n2,3\n"):
        messages = []
        for reader in (read, read_in_tasks):
            with pytest.raises(InputError) as refusal:
                reader(write(content))
            messages.append(str(refusal.value))
        assert messages[0] == messages[1]
    assert spark.sparkContext._jsc.getPersistentRDDs().size() <= cached


@pytest.mark.slow
def test_sequences_of_typed_nodes_from_memory(read, read_in_tasks, write):
    nodes = write("node,type\n" + "".join(f"i{n},{'ab'[n % 2]}\n" for n in range(75)))
    settings = {"nodes": nodes, "sequences": True, "bad_rows": "drop"}
    here = read(arrow(log()), **settings)
    assert here.dropped.keys() == {"negative_weight", "untyped_node", "first_in_sequence"}
    assert facts(read_in_tasks(arrow(log()), **settings)) == facts(here)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["text", "line breaks", "utf-16", "parquet", "orc", "uuids"])
def test_files_that_only_hadoop_opens(unusual_session, remote, read, read_in_tasks, write, tmp_path, form):
    settings = {"bad_rows": "drop", "encoding": "UTF-16" if form == "utf-16" else "UTF-8", "weight": "w"}
    for part in (1, 2):
        rows = log(500 * part)
        name = f"a b/w={part}/part"
        if form in ("parquet", "orc"):
            times = pa.array([row[3] * 10**9 for row in rows], pa.timestamp("ns"))
            (parquet if form == "parquet" else orc).write_table(
                arrow(rows).set_column(3, "time", times), write("", name)
            )
        elif form == "uuids":
            write((CASES / "uuid_ids.parquet").read_bytes(), name)
        else:
            content = text(rows, '"one\n\ntwo"' if form == "line breaks" else "fine").encode(settings["encoding"])
            write(*[(content, name), (gzip.compress(content), f"{name}.gz")][part - 1])
    expected = facts(read(str(tmp_path / "a b"), **settings))
    assert facts(read_in_tasks(f"{remote.s3a}/a b", **settings)) == expected
    assert read(f"{remote.s3a}/a b/w=*", **settings).edges == expected["edges"]


@pytest.mark.slow
def test_a_delta_table_whose_files_spark_reads(spark, read, read_in_tasks, tmp_path, monkeypatch):
    write_deltalake(tmp_path / "a b+c", arrow(log()), partition_by=["action"])
    monkeypatch.setattr(spark_reader, "Storage", lambda: spark_reader.Hadoop(spark))
    path = str(tmp_path / "a b+c")
    assert facts(read_in_tasks(path, bad_rows="drop")) == facts(read(path, bad_rows="drop"))


@pytest.mark.slow
def test_id_lists_and_labels(spark, write):
    known = pa.table({"id": ["node", "# x", " pad ", "7"]})
    path = write("node\n# x\n pad \n# note\n7 \n7\n")
    ids = read_id_list(spark, path, known=spark.createDataFrame(known), strict=True)
    assert tuples(ids.toArrow()) == tuples(load_id_list(None, path, known=known["id"], strict=True))
    ids.unpersist()
    path = write("id,label,type\n007,\"['a b', 'c']\",user\n7,NA,item\n8,[],user\n")
    assert tuples(as_frame(read_labels(on_spark(spark, cache=False), path, "UTF-8")).toArrow()) == tuples(
        read_labels(Reader(None), path, "UTF-8")
    )


def test_reading_in_this_process_imports_no_spark(write):
    code = """
import sys, pyarrow as pa
from psembed.spark_jobs.sources import SourceSettings, edges, features, nodes, reader
usual = SourceSettings()
assert edges.load_edges(None, sys.argv[1:2], usual).rows_kept == 18
assert edges.load_edges(None, pa.table({"src": [1], "dst": [2]}), usual).rows_kept == 1
assert len(nodes.load_id_list(None, sys.argv[2])) == 1
assert len(nodes.read_labels(reader.Reader(None), sys.argv[2], "UTF-8")) == 1
graph = pa.table({"id": ["a"], "type": ["user"]})
rows = features.load_feature_table(None, sys.argv[2], usual, graph).by_node("user", ["label"])
assert rows.to_pylist() == [{"id": "a", "type": "user", "rows": [["x"]]}]
sys.exit("pyspark" in sys.modules or "py4j" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", code, CASES / "delta_table", write("id,label\na,x\n")], check=True)
