import pytest

from psembed.errors import InputError
from psembed.spark_jobs.sources.edges import read_edges
from psembed.spark_jobs.sources.settings import SourceSettings

BAD_ROWS = {
    "negative_weight": ["a,b,-1", "a,b,-1e-9"],
    "unreadable_weight": ["a,b,", "a,b,NaN", "a,b,Inf", "a,b,1d", "a,b,0x1p3", "a,b,1e-999"],
    "extreme_weight": ["a,b,1e301", "a,b,1e999", "a,b,1e-301"],
    "comma_in_weight": ['a,b,"1,5"'],
    "empty_id": [",b,1", "a,,1", '" ",b,1'],
    "long_id": ["a," + "é" * 2049 + ",1"],
    "wrong_field_count": ["a,b", "a", "a,b,1,2"],
    "broken_quotes": ['a,"b"c,1', '"a\\"x",b,1'],
}
GOOD_ROWS = [("a", "a", 1.0), ("a", "b", 0.0), ("a", "b", 1e-30), ("a", "b", 1e30), ("a", "é" * 2048, 1.0)]


@pytest.fixture
def mixed(write):
    rows = [",".join(map(str, row)) for row in GOOD_ROWS] + [row for rows in BAD_ROWS.values() for row in rows]
    return write("\n".join(["src,dst,weight", *rows]))


def test_bad_rows_are_dropped_and_counted_on_request(read, mixed):
    table = read(mixed, bad_rows="drop")
    assert table.edges == GOOD_ROWS
    assert table.dropped == {reason: len(rows) for reason, rows in BAD_ROWS.items()}


def test_bad_rows_are_refused_with_counts_and_samples(spark, read, mixed):
    cached = spark.sparkContext._jsc.getPersistentRDDs().size()
    with pytest.raises(InputError) as refusal:
        read(mixed)
    message = str(refusal.value)
    assert "2 rows have a negative weight (first: a,b,-1 | a,b,-1e-9)" in message
    assert "3 rows have too few or too many fields (first: a,b | a | a,b,1,2)" in message
    assert "1 row has an id longer than the limit of 4,096 bytes" in message
    assert message.endswith("--bad-rows drop")
    assert len(message) < 1500
    assert spark.sparkContext._jsc.getPersistentRDDs().size() <= cached


@pytest.mark.slow
@pytest.mark.parametrize("row", ["a,b,-1", "a,b,", "a,b,NaN", "a,b,Inf"])
def test_a_bad_weight_is_not_taken_for_a_header(read, write, row):
    with pytest.raises(InputError, match=rf"1 row has a .*weight.*\(first: {row}\)"):
        read(write(row), bad_rows="drop")


@pytest.mark.slow
def test_bad_values_in_a_typed_table(spark, read):
    frame = spark.sql(
        "select * from values (1, 2, 1d), (1, null, 1d), (1, 2, double('nan')), (1, 2, null), (1, 2, double('inf')) "
        "as t(src, dst, weight)"
    )
    assert read(frame, bad_rows="drop").dropped == {"empty_id": 1, "unreadable_weight": 2, "extreme_weight": 1}
    with pytest.raises(InputError, match=r"the DataFrame: 1 row has an empty id \(first: 1,null,1.0\)"):
        read(frame)


def test_a_plain_table_takes_one_job(spark, write):
    path = write("src\tdst\tweight\ttime\na\tb\t1\t2024-01-01\n", "e.tsv")
    context = spark.sparkContext
    context.addJobTag("one-read")
    try:
        read_edges(spark, [path], SourceSettings()).release()
    finally:
        context.removeJobTag("one-read")
    assert len(context._jsc.sc().statusTracker().getJobIdsForTag("one-read")) == 1


@pytest.mark.slow
def test_public_graphs_have_their_published_counts(read, data):
    ratings = read(str(data / "movietweetings/edges.tsv.gz"), src_type="user", dst_type="movie").edges
    assert (len(ratings), sum(edge[2] == 0 for edge in ratings)) == (100_000, 12)
    assert (len({edge[0] for edge in ratings}), len({edge[1] for edge in ratings})) == (16_554, 10_506)

    messages = read(str(data / "collegemsg/edges.tsv.gz"))
    assert (messages.rows_read, len({edge[:2] for edge in messages.edges})) == (59_835, 20_296)
    assert messages.latest_time == max(edge[3] for edge in messages.edges)

    links = read(str(data / "acm/edges.tsv.gz"), nodes=str(data / "acm/nodes.tsv.gz")).edges
    kinds = [edge[3:] for edge in links]
    assert (kinds.count(("paper", "author")), kinds.count(("paper", "subject"))) == (13_407, 4_019)
