"""Files as people's tools write them. Each is read rightly, or refused with advice that leads to the right reading."""

import csv
from functools import partial

import pytest

from psembed.errors import InputError
from psembed.spark_jobs.sources.nodes import node_types, read_labels, read_walks
from psembed.spark_jobs.sources.reader import Reader
from tests.spark_jobs.sources.conftest import CASES, following_advice, tuples


def nodes_of(table):
    return {(edge[end], edge[end - 2] if table.typed else None) for edge in table.edges for end in (0, 1)}


@pytest.mark.parametrize(
    ("name", "flags", "nodes", "edges", "weighted"),
    [
        ("triples_numeric.txt", "src=1 dst=3", 12, 24, False),
        ("triples_text.tsv", "src=1 dst=3", 12, 24, False),
        ("typed_header.inter", "src_type=user dst_type=item", 20, 33, True),
        ("user_anime.csv", "src_type=user dst_type=anime", 20, 33, True),
        ("user_asin.csv", "", 20, 33, True),
        ("ratings.dat", "weight=3 time=4 src_type=user dst_type=item", 20, 33, True),
        ("user_then_list.tsv", "format=adjacency", 20, 33, False),
        ("header_0_1.csv", "", 12, 24, False),
        ("index_no_header.csv", "src=2 dst=3", 12, 24, False),
        ("line_break_in_review.csv", "", 20, 33, True),
        ("uuid_unused.parquet", "", 12, 24, False),
        ("uuid_ids.parquet", "", 12, 24, False),
        ("networkx_default.edgelist", "", 12, 24, True),
    ],
)
def test_following_the_advice_gives_the_graph(read, name, flags, nodes, edges, weighted):
    table, taken = following_advice(partial(read, str(CASES / name)))
    assert " ".join(f"{flag}={value}" for flag, value in taken.items()) == flags
    assert (len(nodes_of(table)), table.rows_read, table.dropped, table.weighted) == (nodes, edges, {}, weighted)


def test_uuids_are_their_usual_text(read):
    edge = ("cfcd2084-95d5-65ef-66e7-dff9f98764da", "8f14e45f-ceea-167a-5a36-dedd4bea2543", 1.0)
    assert edge in read(str(CASES / "uuid_ids.parquet")).edges


def test_ids_that_became_floats_in_one_file(read, write, tmp_path):
    with pytest.raises(InputError, match=r"like \d+ in some rows and like \d+\.0 in others.*write all as integers"):
        read(str(CASES / "float_ids_one_day"))
    for day in (CASES / "float_ids_one_day").iterdir():
        write(day.read_text().replace(".0", ""), day.name)
    assert len(nodes_of(read(str(tmp_path)))) == 12


def test_partition_values_stay_text(read):
    targets = {edge[1] for edge in read(str(CASES / "partitioned_by_id")).edges}
    assert targets == {f"{number:03}" for number in range(2, 12)}


def test_a_null_marker_is_a_bad_row(read):
    with pytest.raises(InputError, match=r"3 rows have an empty id.*--bad-rows drop"):
        read(str(CASES / "hive_null.tsv"))
    table = read(str(CASES / "hive_null.tsv"), bad_rows="drop")
    assert (len(nodes_of(table)), table.rows_kept, table.dropped) == (12, 24, {"empty_id": 3})


def test_a_header_after_a_hash(read):
    with pytest.raises(InputError, match=r"among BioGRID Interaction ID, Entrez.*name them with --src and --dst"):
        read(str(CASES / "hash_header.txt"))
    ends = {"src": "Official Symbol Interactor A", "dst": "Official Symbol Interactor B"}
    table = read(str(CASES / "hash_header.txt"), **ends, weight="none")
    assert ({node for node, _ in nodes_of(table)}, table.rows_read) == ({f"G{n}" for n in range(12)}, 24)


def test_a_node_with_a_line_break():
    with (CASES / "nodes_line_break.csv").open(newline="") as file:
        written = sorted(map(tuple, list(csv.reader(file))[1:]))
    assert tuples(node_types(Reader(None), str(CASES / "nodes_line_break.csv"), "UTF-8")) == written


def test_walks_in_a_list_column_and_below_a_comment():
    listed, commented = (
        tuples(read_walks(Reader(None), [str(CASES / name)])) for name in ("walks_list_column.csv", "walks_comment.txt")
    )
    assert listed == commented
    assert {node for (walk,) in listed for node in walk} == {f"p{n}" for n in range(8)}


def test_a_broken_line_of_walks_is_shown():
    with pytest.raises(
        InputError, match=r'broken_line.jsonl: 1 walk has no list.*first: \{"walk": \["gamma".*"third",\}'
    ):
        read_walks(Reader(None), [str(CASES / "walks_broken_line.jsonl")])


def test_labels_with_a_trailing_tab_and_several_a_line():
    labels = read_labels(Reader(None), str(CASES / "labels_trailing_tab.tsv"), "UTF-8")
    assert tuples(labels) == [("101", "1"), ("102", "2"), ("103", "1"), ("104", "3"), ("105", "2")]
    with pytest.raises(InputError, match="such as '1 3 5'; write one node and one label a row") as refusal:
        read_labels(Reader(None), str(CASES / "labels_several.txt"), "UTF-8")
    assert "--" not in str(refusal.value)
