"""From rows to lists on the tier, in real Spark."""

import zlib
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import replace
from decimal import Decimal
from itertools import count, pairwise
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pytest
from pyspark.sql import functions as F

from psembed.errors import InputError
from psembed.pipeline.algorithms.registry import ALGORITHMS, load_settings
from psembed.pipeline.run.ingest import walk_table
from psembed.psserver.client.graph import GraphClient
from psembed.runs.manifest import Weighting
from psembed.spark_jobs.engine.tasks import TierLink, partition_numbers
from psembed.spark_jobs.graph import build, merging
from psembed.spark_jobs.graph.push import graph_shape, push_graph, spread
from psembed.spark_jobs.hashing import murmur3, node_keys, xxhash64
from psembed.spark_jobs.sources import SourceSettings
from psembed.spark_jobs.sources.edges import read_edges
from psembed.spark_jobs.training.walks import Walker


@pytest.fixture
def until():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def in_many_tasks(monkeypatch):
    monkeypatch.setattr(build, "ONE_TASK_ROWS", 0)
    monkeypatch.setattr(build, "partitions_for", lambda *_: 3)
    monkeypatch.setattr(build, "RANGE_ROWS", 600)


@pytest.fixture
def graph_of(spark, tmp_path, until):
    numbers = count()

    def make(rows, directed=False, repeats="sum", **settings):
        if isinstance(rows, str):
            path = tmp_path / f"edges{next(numbers)}.csv"
            header = "src,dst,weight" if rows.split(";")[0].count(",") == 2 else "src,dst"
            path.write_text("\n".join([header, *rows.split("; ")]) + "\n")
            rows = [str(path)]
        table = read_edges(spark, rows, SourceSettings(**settings))
        until.callback(table.release)
        return build.build_graph(table, Weighting(repeats=repeats), directed, until)

    return make


def pushed(graph, job, servers=1):
    link = TierLink(job.tier.address, 60)
    store = job.create_store(f"graph{id(graph)}", spread(graph_shape(graph), servers, 1))
    push_graph(graph, link, store)
    return link, store


@pytest.fixture
def walks_of(job):
    def walk(graph, walker, per_node=1, servers=1):
        return walk_table(graph.nodes, *pushed(graph, job, servers), walker, graph.nodes.count * per_node).collect()

    return walk


def ids_of(graph):
    return [row.id for row in graph.nodes.table.collect()]


def arcs_of(graph):
    ids = ids_of(graph)
    return {
        (ids[links.nodes[owner]], ids[other]): weight
        for links in graph.blocks.each(graph.linker)
        for owner, other, weight in zip(links.owners, links.others, links.outward, strict=True)
        if weight
    }


def test_sinks_end_walks_and_a_source_is_a_node(graph_of, walks_of):
    graph = graph_of("47800587,1; 1,2", directed=True)
    assert [graph.summary.as_dict()[name] for name in ("nodes", "edges", "sinks")] == [3, 2, 1]
    walks = sorted(row.walk for row in walks_of(graph, Walker(5, 1, 1, 0)))
    assert walks == [["1", "2"], ["2"], ["47800587", "1", "2"]]


def test_loops_and_zero_weights_are_dropped_and_counted_with_the_nodes_that_they_leave_alone(graph_of):
    graph = graph_of("a,a,1; a,b,0; a,c,0; b,c,1; z,z,2; b,b,0")
    assert arcs_of(graph) == {("b", "c"): 1, ("c", "b"): 1}
    assert graph.summary.as_dict()["rows"] == {
        "read": 6,
        "used": 1,
        "merged": 0,
        "dropped": {"self_loop": 3, "zero_weight": 2},
    }
    assert (graph.nodes.count, graph.summary.as_dict()["nodes_left_out"]) == (2, 2)


def test_an_input_with_no_edge_left_is_refused(graph_of):
    with pytest.raises(InputError, match=r"edges0\.csv: no edge is left, after 1 self loops and 1 zero weights"):
        graph_of("a,a,1; a,b,0")


def test_unweighted_repeats_add_up_unless_asked_not_to(graph_of):
    assert arcs_of(graph_of("a,b; a,b; a,c; b,a")) == {("a", "b"): 3, ("b", "a"): 3, ("a", "c"): 1, ("c", "a"): 1}
    assert not graph_of("a,b; a,b; a,c; b,a", repeats="max").sizes.weighted


@pytest.mark.parametrize(("seed", "directed", "repeats"), [(0, False, "mean"), (1, True, "sum"), (2, True, "max")])
def test_random_rows_give_the_graph_that_the_rules_say(spark, graph_of, seed, directed, repeats):
    random = np.random.default_rng(seed)
    rows = [(int(a), int(b), float(w)) for a, b, w in random.integers([30, 36, 4], size=(200, 3))]
    graph = graph_of(spark.createDataFrame(rows, "src long, dst long, weight double"), directed, repeats)
    weights = defaultdict(list)
    for a, b, weight in (row for row in rows if row[0] != row[1] and row[2]):
        for arc in [(a, b)] if directed else [(a, b), (b, a)]:
            weights[arc].append(weight)
    merge = {"sum": sum, "max": max, "mean": np.mean}[repeats]
    assert arcs_of(graph) == pytest.approx({arc: merge(values) for arc, values in weights.items()})
    account = graph.summary.as_dict()["rows"]
    assert account["used"] == len(weights) // (1 if directed else 2)
    assert account["used"] + account["merged"] + sum(account["dropped"].values()) == account["read"] == 200
    nodes = graph.nodes.table.orderBy("index").collect()
    assert [node["index"] for node in nodes] == list(range(len({end for arc in weights for end in arc})))
    visits = [sum(merge(values) for arc, values in weights.items() if arc[1] == node.id) for node in nodes]
    assert (np.diff(visits) < 1e-5).all()


@pytest.mark.slow
def test_walks_are_the_same_whatever_the_order_and_partitioning_of_rows(spark, graph_of, walks_of):
    random, walker = np.random.default_rng(0), Walker(10, 0.5, 2, 7)
    rows = [(f"n{a}", f"n{b}", (w + 1) / 10) for a, b, w in random.integers([40, 40, 9], size=(500, 3)).tolist()]
    graphs = [
        graph_of(spark.createDataFrame(ordered, "src string, dst string, weight double").repartition(parts))
        for ordered, parts in ((rows, 1), (rows[::-1], 5))
    ]
    first, second = (sorted(walks_of(graph, walker, 3, servers)) for graph, servers in zip(graphs, (1, 3), strict=True))
    assert first == second
    assert len(first) == 120
    assert graphs[0].nodes.fingerprint() == graphs[1].nodes.fingerprint()
    assert {step for row in first for step in pairwise(row.walk)} <= set(arcs_of(graphs[0]))


@pytest.mark.slow
def test_the_order_of_a_sum_never_changes_the_indexes(graph_of):
    orders = [(0.1, 0.2, 0.7), (0.7, 0.2, 0.1), (0.5, 0.25, 0.25)]
    indexes = []
    for weights in (orders, orders[::-1]):
        rows = "; ".join(f"s,{node},{w}" for node, own in zip("abc", weights, strict=True) for w in own)
        indexes.append({row.id: row["index"] for row in graph_of(rows, directed=True).nodes.table.collect()})
    assert indexes[0] == indexes[1]


@pytest.mark.slow
def test_walks_follow_the_weights_that_were_read(graph_of, walks_of):
    walks = walks_of(graph_of("a,b,1; a,c,3; a,d,1e-30", directed=True), Walker(2, 1, 1, 0), 2000)
    steps = Counter(row.walk[1] for row in walks if row.walk[0] == "a")
    assert steps.keys() == {"b", "c"}
    assert steps["c"] / 2000 == pytest.approx(0.75, abs=0.04)


@pytest.mark.slow
def test_types_number_apart_and_travel_with_the_walks(graph_of, walks_of):
    graph = graph_of("42,42; 42,7", src_type="user", dst_type="item")
    assert graph.summary.as_dict()["node_types"] == {"item": 2, "user": 1}
    assert graph.nodes.table.where("index = 2").first()[:2] == ("42", "user")
    for row in walks_of(graph, Walker(4, 1, 1, 0)):
        assert row.types in (["user", "item"] * 2, ["item", "user"] * 2)


@pytest.mark.slow
def test_a_nodes_fingerprint_changes_with_its_edges_alone(graph_of):
    before, after = (
        {row.id: row.fingerprint for row in graph_of(rows).nodes.table.collect()}
        for rows in ("a,b,1; b,c,1; c,d,1; e,f,1", "f,e,2; c,b,1; a,b,1; c,d,1; d,x,1")
    )
    assert {key for key in before if before[key] != after[key]} == {"d", "e", "f"}


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("collegemsg", {"directed": True}, (59_835, 20_296, 1_899, 0)),
        ("ppi", {}, (38_739, 37_845, 3_860, 30)),
        ("movietweetings", {"src_type": "user", "dst_type": "movie"}, (100_000, 99_988, 27_059, 1)),
    ],
)
@pytest.mark.slow
def test_published_counts_are_accounted_for(data, graph_of, name, settings, expected):
    facts = graph_of([str(data / name / "edges.tsv.gz")], **settings).summary.as_dict()
    assert (facts["rows"]["read"], facts["edges"], facts["nodes"], facts["nodes_left_out"]) == expected


def lists_of(graph, job):
    """Each node's neighbours on the tier, with their shares of its weight."""
    ids = ids_of(graph)
    found = {}
    for lists in GraphClient(job.tier, pushed(graph, job)[1]).lists(np.arange(len(ids), dtype=np.int32)):
        for node, neighbour, share in zip(np.repeat(lists.positions, lists.counts), *lists[2:], strict=True):
            found[ids[node], ids[neighbour]] = share
    return found


@pytest.mark.slow
def test_ids_that_share_a_hash_stay_two_nodes(spark, job, graph_of, monkeypatch):
    class Colliding(build._Merging):
        def merge(self, ends, number):
            with patch.object(
                merging, "_handles", merging._handles if self.salt else lambda names, _: np.ones(len(names))
            ):
                return list(super().merge(ends, number))

    monkeypatch.setattr(build, "_Merging", Colliding)
    graph = graph_of("a,b,1; a,cc,3")
    assert lists_of(graph, job) == {("a", "b"): 0.25, ("a", "cc"): 0.75, ("b", "a"): 1, ("cc", "a"): 1}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["decimal(30,0)", "short", "string"])
def test_many_tasks_give_the_graph_that_one_does(spark, job, graph_of, request, kind):
    arcs = {(int(a), int(b)) for a, b in np.random.default_rng(0).integers([40, 60], size=(300, 2)) if a != b}
    rows = spark.createDataFrame(sorted(arcs), "src long, dst long")
    rows = rows.select(*(F.col(end).cast(kind) for end in rows.columns))
    one = graph_of(rows, directed=True)
    request.getfixturevalue("in_many_tasks")
    graph = graph_of(rows, directed=True)
    assert (one.nodes.ranges, graph.nodes.ranges) == (1, 3)
    assert graph.nodes.table.schema["id"].dataType == rows.schema["src"].dataType
    assert (ids_of(graph), graph.nodes.fingerprint(), graph.summary) == (
        ids_of(one),
        one.nodes.fingerprint(),
        one.summary,
    )
    whole, parts = (pa.concat_tables(each.blocks.each(lambda block: block.rows)) for each in (one, graph))
    assert parts == whole
    into_sinks = {(b, a) for a, b in arcs if b not in {source for source, _ in arcs}}
    assert {(int(a), int(b)) for a, b in lists_of(graph, job)} == arcs | into_sinks
    neighbours = Counter(end for link in {frozenset(arc) for arc in arcs} for end in link)
    assert [hub.neighbours for hub in graph.summary.hubs] == [most for _, most in neighbours.most_common(3)]
    assert all(neighbours[int(hub.id)] == hub.neighbours for hub in graph.summary.hubs)


@pytest.mark.parametrize("settings", [{}, {"src_type": "user", "dst_type": "item"}])
def test_ids_that_travel_as_integers_give_the_graph_of_their_text(spark, until, tmp_path, settings):
    pairs = [*np.random.default_rng(0).integers(120, size=(300, 2)).tolist(), [0, 999_999_999]]
    (tmp_path / "e.csv").write_text("src,dst\n" + "".join(f"{a},{b}\n" for a, b in pairs))
    table = read_edges(spark, [str(tmp_path / "e.csv")], SourceSettings(**settings))
    until.callback(table.release)
    assert table.numerals
    as_text = replace(table, rows=table.rows.select("*"), numerals=False)
    one, other = (build.build_graph(each, Weighting(), False, until) for each in (table, as_text))
    assert (ids_of(one), one.nodes.fingerprint(), one.summary) == (
        ids_of(other),
        other.nodes.fingerprint(),
        other.summary,
    )


@pytest.mark.slow
def test_hashes_made_on_arrays_are_sparks(spark):
    random = np.random.default_rng(0)
    numbers = random.integers(-(2**63), 2**63, 80)
    weights = np.r_[0, 1e300, 1e-300, random.random(77)]
    names = pa.table({"id": ["é9x"[n % 3] * n for n in range(80)], "type": ["user", "item"] * 40})
    rows = spark.createDataFrame(names.append_column("n", [numbers]).append_column("w", [weights]))
    found = rows.selectExpr("xxhash64(n, float(w))", "xxhash64(type, id)", "hash(int(n % 1000), n, w)").collect()
    small = np.fmod(numbers, 1000).astype(np.int32)
    assert np.c_[xxhash64(numbers, weights), node_keys(names), murmur3(small, numbers, weights)].tolist() == [
        *map(list, found)
    ]
    edges = np.r_[numbers, 0, -1, 10, -(2**63), 2**63 - 1]
    assert (node_keys(pa.table({"id": edges})) == node_keys(pa.table({"id": edges.astype(str)}))).all()
    routes = spark.createDataFrame(pa.table({"n": partition_numbers(7)})).selectExpr("pmod(hash(n), 7)")
    assert [row[0] for row in routes.collect()] == list(range(7))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ids", "sided", "given", "fingerprint", "order"),
    [
        ("int", 0, {}, -6452966724784126012, 414408136),
        ("text", 0, {"directed": True, "repeats": "mean"}, -3609818386092448683, 3008290714),
        ("decimal", 0, {"repeats": "max", "half_life": "7d"}, 5832890245962535069, 2465342850),
        ("int", 0, {"src_type": "user", "dst_type": "item"}, -8030550758243868174, 702550805),
        ("int", 0, {"algorithm": "struc2vec"}, -6406587697996531735, 1918811601),
        ("text", 0, {"algorithm": "temporal", "directed": True}, 8741785013187840024, 3672577541),
        ("int", 0, {"algorithm": "temporal"}, -8657211950574941115, 2347356350),
        ("int", 0, {"algorithm": "ranking"}, -3958942324062965907, 4186718525),
        ("text", 1, {"algorithm": "ranking"}, 869208365961377776, 3067743593),
        ("int", 0, {"algorithm": "mf"}, -3846083583338101754, 0),
        ("text", 0, {"algorithm": "mf", "time": "none"}, -4053296260706350348, 0),
    ],
)
def test_indexes_and_fingerprints_are_those_of_138f27b(spark, until, ids, sided, given, fingerprint, order):
    """Checkpoints are keyed by them."""
    n = np.arange(400)
    spelt = {"int": int, "text": lambda k: f"é{k}" * (1 + k % 12), "decimal": lambda k: Decimal(k * 10**20)}[ids]
    ends = {"src": n * n % 37, "dst": n * 7 % 41 + 100 * sided}
    rows = {end: list(map(spelt, own.tolist())) for end, own in ends.items()}
    rows |= {"weight": n % 5 * 1.5, "time": 1.7e9 + n * n % 1009 * 3600.0}
    settings = load_settings(given)
    table = read_edges(spark, spark.createDataFrame(pa.table(rows)), settings, ends_differ=True)
    until.callback(table.release)
    algorithm = ALGORITHMS[settings.algorithm](table, settings, until)
    assert algorithm.fingerprint == fingerprint
    assert not order or zlib.crc32(" ".join(map(str, ids_of(algorithm.graph))).encode()) == order
