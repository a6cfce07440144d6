"""The samples that a run is scored on: test edges that it did not train on, non-edges for each, and labelled nodes."""

import logging
import unicodedata
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from psembed.errors import require
from psembed.pipeline.ranges.session import Session
from psembed.pipeline.ranges.workers import Census, Need, NodeSet, Part, Workers
from psembed.pipeline.recommend.histories import draws
from psembed.runs.graph import EMBEDDINGS, GRAPH, NODES
from psembed.runs.layout import EXAMPLES, FORMER
from psembed.runs.reader import RunReader

log = logging.getLogger(__name__)

TRIES = 8  # for each edge
BANDS = 4  # for each doubling of the degree, so that matched degrees differ by under a fifth

MIN_EDGES = 10
TEST = "test"  # the name of the given table

MAX_SAMPLE = 50_000  # labelled nodes, or test edges
MAX_SAMPLE_FLOATS = 256 * MAX_SAMPLE  # so wider vectors make the sample smaller
MAX_LABELS = 500


def uniform(edges: np.ndarray, types: np.ndarray, eligible: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """[edge, try, end]: both ends are replaced by any eligible nodes of their types."""
    return _draw_alike(np.repeat(edges[:, None], TRIES, axis=1), types, np.flatnonzero(eligible), random)


def matched(edges: np.ndarray, types: np.ndarray, degrees: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """[edge, try, end]: one end is replaced by a node of its type and about its degree.

    `degrees` is [node, end]: a node's edges as a source, and as a destination.
    """
    tries = np.repeat(edges[:, None], TRIES, axis=1)
    bands = np.floor(BANDS * np.log2(np.maximum(degrees, 0.5))).astype(np.int64) + BANDS
    replaced = random.integers(2, size=tries.shape[:2])
    for end in (0, 1):
        groups = types * (bands.max() + 1) + bands[:, end]
        tries[replaced == end, end] = _draw_alike(tries[replaced == end, end], groups, np.arange(len(types)), random)
    return tries


def first_free(tries: np.ndarray, free: np.ndarray, directed: bool) -> tuple[np.ndarray, np.ndarray]:
    """The edges that have a try which is no edge, and that try. No pair is given twice."""
    free = free & (tries[..., 0] != tries[..., 1])
    found = np.flatnonzero(free.any(axis=1))
    pairs = tries[found, free[found].argmax(axis=1)]
    _, once = np.unique(pairs if directed else np.sort(pairs, axis=1), axis=0, return_index=True)
    once.sort()
    return found[once], pairs[once]


def _draw_alike(nodes: np.ndarray, groups: np.ndarray, among: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """For each node, one of `among` that is in its group."""
    among = among[np.argsort(groups[among], kind="stable")]
    first, end = (np.searchsorted(groups[among], groups[nodes], side) for side in ("left", "right"))
    return among[random.integers(first, end)]


class LinkSample(NamedTuple):
    """An edge is two rows of `sources`, `targets` and `degrees`."""

    sources: np.ndarray
    targets: np.ndarray
    degrees: np.ndarray  # [node, end]: its training edges as a source, and as a destination
    pairs: dict[str, tuple[np.ndarray, np.ndarray]]  # for each kind of non-edge: edges, and as many non-edges
    counts: dict[str, int]  # of distinct test edges
    types: tuple[int, int]  # the numbers of the commonest two at the ends of the usable ones


def has_edges(part: Part) -> np.ndarray:
    return part.nodes["outward"].to_numpy() + part.nodes["inward"].to_numpy() > 0


def learnt_pairs(part: Part, directed: bool) -> np.ndarray:
    """Those that the vectors have learnt from beside the graph's, as `pair_keys` has them."""
    tables = (part.given[name] for name in (FORMER, EXAMPLES) if name in part.given)
    found = (_pairs(rows.filter(pc.field("index") != pc.field("other")), directed, "index", "other") for rows in tables)
    return np.concatenate([np.zeros(0, np.int64), *found])


def link_sample(
    workers: Workers, census: Census, need: Need, columns: tuple[str, str], directed: bool, size: int, seed: int
) -> LinkSample:
    """`need` has the test edges, as `Workers.linked` gives them."""
    ends, counts, types = _test_edges(workers, census, need, directed, size, seed)
    nodes, drawn, degrees, vectors = _pool(workers, census, np.unique(ends), columns, directed, size, seed)
    edges = np.searchsorted(nodes, ends)
    numbers = census.type_numbers(nodes)
    random = np.random.default_rng(seed)
    tries = {
        "uniform": uniform(edges, numbers, drawn | ~np.isin(numbers, numbers[drawn]), random),
        "degree_matched": matched(edges, numbers, degrees, random),
    }
    tried = pair_keys(*np.moveaxis(nodes[np.stack(list(tries.values()))], -1, 0))
    asked = np.unique(tried)

    def are_edges(part: Part) -> np.ndarray:
        tested = part.given[TEST].filter(pc.is_valid(part.given[TEST]["other"]))
        known = _pairs(part.rows, directed), learnt_pairs(part, directed), _pairs(tested, directed, "index", "other")
        return np.intersect1d(asked, np.concatenate(known))

    taken = np.isin(tried, np.concatenate(workers.map(are_edges, need._replace(strangers=False))))
    scored = {}
    for (kind, own), edge in zip(tries.items(), taken, strict=True):
        kept, negatives = first_free(own, ~edge, directed)
        scored[kind] = edges[kept], negatives
    return LinkSample(vectors[0], vectors[-1], degrees, scored, counts, types)


def pair_keys(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return one.astype(np.int64) << 32 | other


def _pairs(rows: pa.Table, directed: bool, own: str = "src", other: str = "dst") -> np.ndarray:
    rows = rows.filter(pc.invert(rows["mirror"])) if directed else rows
    return pair_keys(rows[own].to_numpy(), rows[other].to_numpy())


def _test_edges(
    workers: Workers, census: Census, need: Need, directed: bool, size: int, seed: int
) -> tuple[np.ndarray, dict[str, int], tuple[int, int]]:
    """The sampled edges' ends, what became of all test edges, and the commonest types."""
    linked = NodeSet.joined(workers.map(lambda part: NodeSet.of(part.indexes[has_edges(part)])))

    def lowest(edges: np.ndarray) -> np.ndarray:
        return edges[np.argsort(draws(*np.sort(edges, axis=1).T, seed=seed), kind="stable")[:size]]

    def sample(part: Part) -> tuple[np.ndarray, Counter[Any]]:
        rows = part.given[TEST]
        mirror = pc.field("mirror")
        own, other = (pc.coalesce(pc.field(name), -1) for name in ("index", "other"))
        same = pc.field("id") == pc.field("other_id")
        first = ~mirror if directed else (pc.field("id") < pc.field("other_id")) | (same & (own < other))
        edges = rows.filter(first & ~(same & (own == other)))
        edges = edges.group_by(["id", "index", "other_id", "other"], use_threads=False).aggregate([("mirror", "min")])
        counts = Counter[Any]({"test_edges": len(edges)})
        if not part.read:
            return np.zeros((0, 2), np.int32), counts
        edges = edges.filter(pc.is_valid(edges["other"]))
        ends = np.column_stack([edges["index"].to_numpy(), edges["other"].to_numpy()])
        trained = np.isin(pair_keys(*ends.T), np.r_[_pairs(part.rows, directed), learnt_pairs(part, directed)])
        usable = ~trained & part.scope.once(linked, linked.marker)(ends).all(axis=1)
        ends = np.where(edges["mirror_min"].to_numpy()[:, None], ends[:, ::-1], ends)[usable]
        kinds, numbers = np.unique(census.type_numbers(ends), axis=0, return_counts=True)
        counts.update({"trained_on": int(trained.sum()), "usable": len(ends)})
        return lowest(ends), counts + Counter(dict(zip(map(tuple, kinds.tolist()), numbers.tolist(), strict=True)))

    ends, counts = workers.fold(sample, lambda one, other: (lowest(np.r_[one[0], other[0]]), one[1] + other[1]), need)
    total, trained, left = (counts.pop(name, 0) for name in ("test_edges", "trained_on", "usable"))
    require(
        left >= MIN_EDGES,
        f"{left} of the {total:,} test edges can be used, and {MIN_EDGES} are needed: the run trained on {trained:,}, "
        f"and {total - trained - left:,} have a node that it lacks; `psembed split` holds edges out before training",
    )
    figures = {"test_edges": total, "trained_on": trained, "unknown_node": total - trained - left, "sampled": len(ends)}
    return ends, figures, min(counts, key=lambda kinds: (-counts[kinds], kinds))


def _pool(
    workers: Workers, census: Census, ends: np.ndarray, columns: tuple[str, str], directed: bool, size: int, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[np.ndarray]]:
    """The `ends` and a uniform sample of each type, by rising index: which are drawn, their degrees and vectors."""
    shares = size / len(census.nodes) / np.array(list(census.nodes.values()))

    def fetch(part: Part) -> list[np.ndarray] | None:
        drawn = has_edges(part) & (draws(part.indexes, seed=seed) < shares[census.type_numbers(part.indexes)])
        chosen = drawn | np.isin(part.indexes, ends)
        if not chosen.any():
            return None
        degrees = np.column_stack([part.nodes["outward"], part.nodes["inward"]])
        if not directed:
            owners = np.searchsorted(part.indexes, np.unique(_pairs(part.rows, False)) >> 32)
            degrees[:] = np.bincount(owners, minlength=len(degrees))[:, None]
        vectors = [part.vectors(column)[chosen] for column in dict.fromkeys(columns)]
        return [part.indexes[chosen], drawn[chosen], degrees[chosen], *vectors]

    parts = filter(None, workers.map(fetch, Need((NODES, GRAPH, EMBEDDINGS))))
    nodes, drawn, degrees, *vectors = map(np.concatenate, zip(*parts, strict=True))
    return nodes, drawn, degrees, vectors


def sample_size(run: RunReader) -> int:
    return min(MAX_SAMPLE, MAX_SAMPLE_FLOATS // (run.dim * len({"vector", *run.pair})))


class Labelled(NamedTuple):
    vectors: np.ndarray  # a row a node, in the order of their ids; zero where the run has none
    labels: np.ndarray  # bool: a row a node, and a column a label
    total: int  # labelled nodes, before sampling
    missing: int  # those of them that have no vector


class _Sample(NamedTuple):
    nodes: pa.Table  # `id`, `type`, `labels` and `draw`
    vectors: np.ndarray
    names: set[str]
    counts: np.ndarray  # rows, nodes, nodes that have a vector, and rows whose nodes tuned the run

    def cut(self, size: int) -> "_Sample":
        kept = np.argsort(self.nodes["draw"].to_numpy(), kind="stable")[:size]
        return _Sample(
            self.nodes.take(kept), self.vectors[kept], set(sorted(self.names)[: MAX_LABELS + 1]), self.counts
        )

    def plus(self, other: "_Sample") -> "_Sample":
        nodes = pa.concat_tables([self.nodes, other.nodes])
        vectors = np.vstack([self.vectors, other.vectors])
        return _Sample(nodes, vectors, self.names | other.names, self.counts + other.counts)


def read_labelled(
    session: Session, workers: Workers, run: RunReader, path: str, encoding: str, node_type: str | None, seed: int
) -> Labelled:
    labels = session.labels(path, encoding)
    size = sample_size(run)
    dim = run.dim

    def sample(part: Part) -> _Sample:
        rows = part.given["labels"]
        own = rows if node_type is None else rows.filter(pc.field("type") == node_type)
        tuning = 0
        if part.read and EXAMPLES in part.given:
            taught = part.given[EXAMPLES].filter(pc.field("index") == pc.field("other"))["index"]
            seen = np.isin(own["index"].to_numpy(), taught.to_numpy())
            tuning = int(seen.sum())
            own = own.filter(~seen)
        nodes = own.group_by(["id", "type", "index"], use_threads=False).aggregate([("label", "distinct")])
        hashes = np.array([zlib.crc32(text.encode()) for text in nodes["id"].to_pylist()], np.int64)
        vectors = np.zeros((len(nodes), dim), np.float32)
        if part.read and len(nodes):
            vectors = part.vectors("vector")[np.searchsorted(part.indexes, nodes["index"].to_numpy())]
        table = nodes.drop_columns("index").rename_columns({"label_distinct": "labels"})
        counts = np.array([len(rows), len(nodes), len(nodes) * bool(part.read), tuning])
        names = set(own["label"].unique().to_pylist())
        return _Sample(table.append_column("draw", [draws(hashes, seed=seed)]), vectors, names, counts).cut(size)

    given = {"labels": workers.indexed(labels, node_type)} | session.learnt(workers, run, EXAMPLES)
    need = Need((NODES, EMBEDDINGS), given, strangers=True, only_given=True)
    nodes, vectors, found_names, counts = workers.fold(sample, lambda a, b: a.plus(b).cut(size), need)
    rows, total, found, tuning = counts
    if tuning:
        require(found, f"{path}: labels of all its nodes have tuned {run.name}; score it on other nodes")
        log.info("%s: %s rows are left out, since their nodes' labels tuned %s", path, f"{tuning:,}", run.name)
    among = "" if node_type is None else f" of the type {node_type!r}"
    names = sorted(found_names)
    require(len(names) <= MAX_LABELS, f"{path} has more labels than the limit of {MAX_LABELS}; keep the commonest")
    require(len(names) > 1, f"{path} has {len(names)} distinct labels{among}, and classification needs two")
    if pair := spelt_alike(names):
        log.warning("%s: %r and %r count as two labels; if they are one, spell them alike", path, *pair)
    require(
        rows == workers.count(labels),
        f"{path}: some ids name nodes of several types; pass --type, or add a column named type",
    )
    order = pc.sort_indices(nodes, [("id", "ascending"), ("type", "ascending")]).to_numpy()
    require(found, f"{path}: its ids, such as {nodes['id'][order[0]].as_py()!r}, name no node{among} in the run")
    log.info("%s: %s of its %s labelled nodes are in %s", path, f"{found:,}", f"{total:,}", run.name)
    lists = nodes["labels"].take(order).combine_chunks()
    indicator = np.zeros((len(nodes), len(names)), bool)
    indicator[lists.value_parent_indices(), pc.index_in(lists.flatten(), pa.array(names))] = True
    return Labelled(vectors[order], indicator, int(total), int(total - found))


def spelt_alike(labels: Sequence[str]) -> tuple[str, str] | None:
    """Two labels that differ only in letter case, Unicode form or a final full stop."""
    seen: dict[str, str] = {}
    for label in labels:
        first = seen.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip(". "), label)
        if first != label:
            return first, label
    return None
