import numpy as np
import pyarrow as pa
import pytest

from psembed.learning.ranker import candidates, paths
from psembed.learning.ranker.candidates import FLOOR, NO_REASON, CandidateSearch, related_nodes
from psembed.learning.ranker.features import describe, names
from psembed.learning.ranker.lists import Lists
from psembed.learning.ranker.ordering import Ordering, examples, fit_examples, fixed_order
from tests.learning.ranker.graphs import KEYS, key_of, node_table, path_columns, random_graph, steps

SHAPES = "two-sided", "undirected", "directed"


def search(table, sources=None, popular=()):
    middles = table.append_column("related", related_nodes(table, table)["related"])
    lists = Lists(np.array([0, len(popular)]), key_of(popular))
    return CandidateSearch(lists, timed=True, reasons=True)(table if sources is None else sources, middles)


def nodes_in(found, column, count=40):
    node_of = dict(zip(key_of(range(count)), range(count), strict=True)) | {NO_REASON: None}
    return [[node_of[key] for key in keys] for keys in found[column].to_pylist()]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("seed", range(3))
def test_paths_and_reasons_are_those_of_matrix_products(shape, seed, monkeypatch):
    monkeypatch.setattr(candidates, "_FOLLOWED_AT_ONCE", 1000)
    graph = random_graph(seed, shape)
    found, expected, (three, two, _) = search(node_table(graph)), path_columns(graph), steps(graph)
    for u, (picks, reasons) in enumerate(zip(nodes_in(found, "candidates"), nodes_in(found, "reasons"), strict=True)):
        reached = set(np.flatnonzero(expected[u].any(axis=1) & (graph[u] == 0))) - {u}
        assert sorted(picks) == sorted(reached)
        columns = np.frombuffer(found["paths"][u].as_py(), "<f2").reshape(-1, paths.WIDTH)
        np.testing.assert_allclose(columns, np.log(expected[u, picks] + FLOOR), atol=0.01)
        for j, reason in zip(picks, reasons, strict=True):
            through = two[u, :, j] if two[u, :, j].any() else three[u, :, j]
            assert through[reason] == pytest.approx(through.max()) if through.any() else reason is None


@pytest.mark.parametrize("seed", range(20))
def test_the_cut_keeps_the_highest_scores_whatever_the_ties(seed):
    random = np.random.default_rng(seed)
    scores, count = random.integers(1 + seed, size=random.integers(60)) * 1.0, int(random.integers(40))
    best = paths._best(np.arange(len(scores), dtype=np.int32), scores.copy(), count)
    assert len(set(best)) == len(best)
    assert sorted(scores[best], reverse=True) == sorted(scores, reverse=True)[:count]


def test_the_cut_takes_the_best_allowed_paths_and_the_first_unseen_popular_nodes(monkeypatch):
    monkeypatch.setattr(candidates, "BY_THREE_STEPS", 2)
    monkeypatch.setattr(candidates, "BY_POPULARITY", 1)
    graph, allowed, popular = random_graph(0, "two-sided"), np.arange(40) % 2 == 0, [20, 22, 24, 26, 28, 30]
    scores = steps(graph)[0].sum(axis=1) * np.maximum((graph > 0).sum(axis=0), 1) ** -paths.HUB_DISCOUNT
    for u, picks in enumerate(nodes_in(search(node_table(graph, allowed), popular=popular), "candidates")[:20]):
        best = np.sort(scores[u, allowed & (graph[u] == 0) & (scores[u] > 0)])[-2:]
        np.testing.assert_allclose(np.sort(scores[u, picks[: len(best)]]), best, rtol=1e-5)
        assert {*picks[: len(best)], next(j for j in popular if not graph[u, j])} == set(picks)


def test_a_source_gets_the_same_candidates_in_any_block(monkeypatch):
    monkeypatch.setattr(candidates, "RELATED", 4)
    monkeypatch.setattr(candidates, "BY_THREE_STEPS", 3)
    monkeypatch.setattr(candidates, "BY_TWO_STEPS", 3)
    table, order = node_table(random_graph(1, "undirected")), np.random.default_rng(0).permutation(40)
    whole = nodes_in(search(table), "candidates")
    block = nodes_in(search(table.take(order), table.take(order[:7])), "candidates")
    assert [set(picks) for picks in block] == [set(whole[u]) for u in order[:7]]


def test_features_and_order_are_those_of_numpy():
    graph = random_graph(2, "undirected")
    table = node_table(graph)
    found, vectors = search(table), np.array(table["vector"].to_pylist())[:, :-1]
    ((_, lists, _, rows),) = describe(found, table)
    column = dict(zip(names(False), rows.T, strict=True))
    for n, (u, j) in enumerate(zip(lists.owners, lists.values, strict=True)):
        nearness = vectors[np.flatnonzero(graph[u])[: candidates.COMPARED]] @ vectors[j]
        leading = np.sort(np.r_[nearness, 0, 0, 0])[::-1][:3]
        expected = [vectors[u] @ vectors[j] / np.linalg.norm(vectors[u]), *leading, nearness.mean(), nearness[0]]
        np.testing.assert_allclose(rows[n, paths.WIDTH : paths.WIDTH + 6], expected, atol=1e-4)
        below = column["dot"][n] - column["dot"][lists.owners == u].max()
        assert column["dot_below_best"][n] == pytest.approx(max(below, -5), abs=1e-5)
    result, scores = Ordering(fixed_order(), 3)(found, table).to_pandas(), fixed_order()(rows)
    for u, picks in result.groupby("src"):
        own = scores[lists.owners == u].astype(float)
        assert list(picks["rank"]) == [1, 2, 3][: len(own)]
        assert list(picks.dst) == list(lists.values[lists.owners == u][np.argsort(-own)[:3]])
        np.testing.assert_allclose(picks.score, np.sort(own - np.logaddexp.reduce(own))[::-1][:3], atol=1e-3)
        assert (graph[u, picks.reason] > 0).all()


def test_a_block_whose_sources_lead_nowhere_gives_no_rows():
    table = node_table(np.zeros((3, 3)))
    nothing = pa.Table.from_batches([], table.schema.append(pa.field("related", pa.binary())))
    found = CandidateSearch(Lists(np.zeros(2, int), key_of([])), timed=False, reasons=True)(table, nothing)
    assert len(Ordering(fixed_order(), 3)(found, nothing)) == 0


def test_too_few_examples_give_the_fixed_order():
    table = node_table(random_graph(0, "undirected"))
    found = search(table)
    want = pa.array([keys[:1] if u % 4 else [] for u, keys in enumerate(found["candidates"].to_pylist())], KEYS)
    given = examples(found.append_column("want", want), table)
    assert given["key"].to_pylist() == [key_of([u])[0] for u in range(40) if want[u].as_py()]
    assert all(marks.index(1) == 0 and sum(marks) == 1 for marks in given["wanted"].to_pylist())
    network, sources = fit_examples(given.to_batches(), seed=0)
    assert sources == 0
    np.testing.assert_array_equal(network.layers[0][0], fixed_order().layers[0][0])
