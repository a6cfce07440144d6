"""Bundles, and the lists that are built from them, with the shuffle done by hand."""

from collections import defaultdict

import numpy as np
import pyarrow as pa
import pytest

from psembed.learning.graph.lists import BucketLists
from psembed.learning.graph.merging import Merger, both_ends
from psembed.spark_jobs.engine import bundles


def shuffle(rows, buckets, parts):
    """Each bucket's groups of rows."""
    dealt = pa.table(bundles.bundled(rows, buckets, parts)).sort_by([("bucket", "ascending"), ("part", "ascending")])
    batches = iter(dealt.to_batches(max_chunksize=7))
    return [[bundles.unbundled(group, rows.schema) for group in groups] for groups in bundles.by_bucket(batches)]


@pytest.fixture(autouse=True)
def small_groups(monkeypatch):
    monkeypatch.setattr(bundles, "GROUP_BYTES", 600)
    monkeypatch.setattr(bundles, "BUNDLE_BYTES", 100)


@pytest.mark.parametrize("seed", range(3))
def test_every_row_arrives_once_with_all_of_its_part(seed):
    random = np.random.default_rng(seed)
    keys, parts = random.integers(-50, 50, 400), random.integers(bundles.PARTS, size=400)
    rows = pa.table({"key": keys, "text": [random.bytes(n) for n in random.integers(9, size=400)], "own": parts})
    arrived = shuffle(rows, 3, parts)
    assert [len({key % 3 for group in groups for key in group["key"].to_pylist()}) for groups in arrived] == [1] * 3
    for groups in arrived:
        assert len(groups) > 1
        seen = [part for group in groups for part in sorted(set(group["own"].to_pylist()))]
        assert seen == sorted(set(seen))
    order = [(name, "ascending") for name in rows.column_names]
    assert pa.concat_tables(group for groups in arrived for group in groups).sort_by(order) == rows.sort_by(order)


@pytest.mark.parametrize(("directed", "repeats"), [(False, "sum"), (True, "mean"), (True, "max")])
def test_a_hubs_list_is_whole_though_no_group_holds_all_of_it(directed, repeats):
    random = np.random.default_rng(1)
    src, dst, weight = random.integers([3, 90, 4], size=(600, 3)).T
    ends = both_ends(pa.table({"src": src, "dst": dst, "src_name": src, "dst_name": dst, "weight": weight * 1.0}))
    merger, (groups,) = Merger(directed, repeats, 1), shuffle(ends, 1, ends["other"].to_numpy() % bundles.PARTS)
    links = pa.concat_tables(map(merger.links, groups))
    nodes, totals = merger.nodes()
    lists = BucketLists(pa.table({"key": nodes["hash"], "index": nodes["name"], "sink": nodes["sink"]}))
    mirrored, found = lists.mirrored(links), defaultdict(dict)
    for group in shuffle(mirrored, 1, mirrored["neighbour"].to_numpy() * bundles.PARTS // 90)[0]:
        for node, place, *entry in zip(*lists.entries(group), strict=True):
            found[node][place] = tuple(entry)

    arcs, wanted = defaultdict(list), defaultdict(list)
    for a, b, w in zip(src, dst, weight, strict=True):
        for arc in ([(a, b)] if directed else [(a, b), (b, a)]) if a != b and w else []:
            arcs[arc].append(w)
    for (a, b), weights in arcs.items():
        for node, neighbour in [(a, b)] + [(b, a)] * int(directed and b >= 3):
            wanted[node].append((neighbour, getattr(np, repeats)(weights)))
    assert found == {node: dict(enumerate(sorted(entries))) for node, entries in wanted.items()}
    assert (totals.arcs, totals.entries, totals.loops) == (
        len(arcs),
        sum(map(len, wanted.values())),
        2 * sum(src == dst),
    )
