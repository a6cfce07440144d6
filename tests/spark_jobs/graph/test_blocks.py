"""From rows to blocks, links, lists and marks, against plain Python."""

from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from psembed.runs.graph import Block
from psembed.runs.manifest import Weighting
from psembed.spark_jobs.graph import Linker, LinkSizes, merging
from psembed.spark_jobs.graph.holdout import After, Listed, Pairs, anchored, listed_pairs
from psembed.spark_jobs.graph.merging import Bucket, both_ends

BOUNDS = np.array([0, 7, 30])


def random_rows(seed):
    random = np.random.default_rng(seed)
    src, dst, weight, time = random.integers([20, 29, 4, 9], size=(150, 4)).T
    rows = {"src": src.astype(np.int32), "dst": dst.astype(np.int32), "held_out": random.random(150) < 0.4}
    rows |= {"weight": weight * 1.0, "time": time * 1.0, "event": random.choice(["view", "buy"], 150)}
    return pa.table(rows).filter(src != dst)


def blocks_of(rows):
    copies = merging.by_source(merging.both_copies(rows))
    parts = copies.filter(pc.field("src") < BOUNDS[1]), copies.filter(pc.field("src") >= BOUNDS[1])
    return [Block(number, None, part) for number, part in enumerate(parts)]


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize(("seed", "repeats"), [(0, "sum"), (1, "max"), (2, "mean")])
def test_a_trials_lists_are_the_merged_rows_that_are_not_held_out(seed, repeats, directed):
    rows = random_rows(seed)
    arcs = defaultdict(list)
    for row in rows.filter((pc.field("weight") > 0) & ~pc.field("held_out")).to_pylist():
        for arc in [(row["src"], row["dst"]), (row["dst"], row["src"])][: 2 - directed]:
            arcs[arc].append(row["weight"])
    weights = {arc: getattr(np, repeats)(own) ** 0.5 for arc, own in arcs.items()}

    linker = Linker(BOUNDS, Weighting(repeats=repeats, power=0.5), directed, held_weight=0)
    entries = 0
    for lists in map(linker.lists, blocks_of(rows)):
        for node, sink, end, degree in zip(
            lists.nodes, lists.sinks, lists.degrees.cumsum(), lists.degrees, strict=True
        ):
            outward = sorted((b, weight) for (a, b), weight in weights.items() if a == node)
            inward = sorted((a, weight) for (a, b), weight in weights.items() if b == node)
            own = np.c_[lists.neighbours, lists.weights][end - degree : end]
            np.testing.assert_allclose(own, outward or inward or [(node, 1)])
            assert sink == (not outward)
            entries += degree
    sizes = sum((linker(block).sizes() for block in blocks_of(rows)), LinkSizes())
    assert (sizes.entries, sizes.arcs) == (entries, len(weights))
    assert sizes.mean_weight == pytest.approx(np.mean(list(weights.values())))


@pytest.mark.parametrize("both_ways", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_a_rule_marks_both_copies_of_the_rows_that_it_names(seed, both_ways):
    rows = random_rows(seed)
    pairs = np.unique(np.c_[rows["src"], rows["dst"]][:60], axis=0)
    since = np.arange(len(pairs)) % 7
    listed = Listed(pairs, both_ways, since, ["buy"])
    for block in blocks_of(rows):
        wanted = []
        for row in block.rows.to_pylist():
            given = [row["dst"], row["src"]] if row["mirror"] else [row["src"], row["dst"]]
            named = (pairs == given).all(axis=1) | ((pairs == given[::-1]).all(axis=1) & both_ways)
            wanted.append(row["event"] == "buy" and (since[named] <= row["time"]).any())
        assert listed(block.rows).tolist() == wanted
        assert any(wanted)
        assert After(6)(block.rows).tolist() == [time in (7, 8) for time in block.rows["time"].to_pylist()]


def test_each_pair_is_drawn_from_one_block_with_the_time_of_its_first_row():
    rows = random_rows(0)
    first = defaultdict(lambda: np.inf)
    for row in rows.filter(pc.field("weight") > 0).to_pylist():
        pair = frozenset([row["src"], row["dst"]])
        first[pair] = min(first[pair], row["time"])
    pairs = Pairs.joined([Pairs.of(block.rows["weight"].to_numpy(), block.rows) for block in blocks_of(rows)])
    assert len(pairs.ends) == len(first)
    assert dict(zip(map(frozenset, pairs.ends.tolist()), pairs.times, strict=True)) == first
    assert set(map(tuple, pairs.ends)) <= set(map(tuple, np.c_[rows["src"], rows["dst"]]))


def test_pairs_are_found_among_the_rows_of_blocks_in_any_order():
    """Spark's own scan puts several files in a partition, the largest first."""
    rows = pa.table({"src": [7, 7, 9, 0, 1], "dst": [0, 3, 1, 7, 9]})
    assert listed_pairs(rows, np.array([[0, 7], [3, 7], [9, 1], [9, 2], [1, 9]])).tolist() == [0, 2, 4]


def test_no_node_loses_its_last_edge():
    pairs = np.array([[0, 1], [0, 2], [3, 4], [5, 4]])
    assert anchored(pairs, np.array([2, 9, 9, 2, 3, 1])[pairs]).tolist() == [False, False, True, False]


@pytest.mark.parametrize("scale", [1, 2**40])
def test_ranges_follow_the_order_and_are_of_like_size_however_large_a_hub(scale):
    random = np.random.default_rng(0)
    dst = (random.random(60_000) ** 3 * 5000).astype(np.int64)
    ends, _ = both_ends(pa.table({"src": random.integers(5000, size=len(dst)) * scale, "dst": dst * scale}))
    nodes, totals = Bucket(ends, Weighting()).merged(False, range_rows=20_000)
    nodes = merging.by_rank(nodes)
    ranges = merging.ranges_of(nodes, totals.census.splitters())
    assert set(np.diff(ranges)) == {0, 1}
    assert (np.diff(nodes["visits"]) <= 0).all()
    sizes = np.bincount(ranges, nodes["rows"].to_numpy() + merging.NODE_ROWS)
    assert len(sizes) == 10
    assert sizes.max() < 1.2 * 20_000
