"""A refresh's Spark jobs: inspecting vectors, rotating them, choosing new edges to test, and retaining departed nodes.

Only edges that are new since an earlier run can test vectors that started from it.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from psembed.pipeline.algorithms.base import Model
from psembed.pipeline.features.spark import as_id
from psembed.runs.graph import GRAPH, NODES
from psembed.runs.layout import FORMER, HOLDOUT, OLD_EDGES, Run
from psembed.runs.manifest import GraphLayout, Manifest, Record
from psembed.runs.reader import ABSENT
from psembed.runs.storage import Location
from psembed.spark_jobs.engine import bundles
from psembed.spark_jobs.engine.internals import cache_frame, collected, distributed, nullable
from psembed.spark_jobs.engine.parquet import read_parquet, read_rows, write_tables
from psembed.spark_jobs.engine.tasks import AnyTable, Batches, Columns, as_task_table, run_on
from psembed.spark_jobs.graph.blocks import Graph
from psembed.spark_jobs.graph.holdout import (
    Ends,
    Listed,
    Pairs,
    anchored,
    are_linked,
    describe_ends,
    draw_pairs,
    listed_pairs,
    packed,
)
from psembed.spark_jobs.graph.stored import StoredGraph, append_nodes, lost_edges, named_rows
from psembed.spark_jobs.hashing import node_keys, xxhash64
from psembed.spark_jobs.training.warm import STATE, Matching
from psembed.spark_jobs.vectors import binary_column, binary_matrix, float_matrix, vector_column
from psembed.spark_jobs.vectors.published import node_hash, with_key, with_sides

SAMPLE_NODES = 20_000
SAMPLE_FLOATS = 4_000_000
NO_NODES = np.zeros(0, np.int64)

ROTATED_COLUMNS = "u", "v", "near"  # of a state, where it has them

MOST_DRAWN = 500_000  # pairs among which new ones are looked for
_DRAWS = 2**40

WANTED_EDGES = 400
MOST_EDGES = 20_000
LARGEST_SHARE = 0.05  # to which a small graph's share rises, for WANTED_EDGES
NON_EDGES_EACH = 4


@dataclass(frozen=True)
class Inspection:
    rows: int
    not_finite: int
    zero: int
    share: float  # of the nodes that were drawn
    # The nodes that were drawn or asked for, by rising hash of their keys.
    hashes: np.ndarray
    drawn: np.ndarray  # bool
    names: pa.Table  # `id` as text, and `type`
    vectors: dict[str, np.ndarray]

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows of these nodes, and whether each is there at all."""
        rows = np.searchsorted(self.hashes, hashes)
        return rows, np.searchsorted(self.hashes, hashes, "right") > rows

    def shared_with(self, other: "Inspection") -> tuple[np.ndarray, np.ndarray]:
        """The vectors, in the columns that both have, side by side, of the drawn nodes that both have."""
        _, own, theirs = np.intersect1d(self.hashes, other.hashes, return_indices=True)
        both = self.drawn[own] & other.drawn[theirs]
        columns = [name for name in self.vectors if name in other.vectors]
        first, second = (np.hstack([side.vectors[name] for name in columns]) for side in (self, other))
        return first[own[both]], second[theirs[both]]


def sample_share(nodes: int, dim: int) -> float:
    """At least a few nodes for each dimension, which a rotation needs."""
    return min(1.0, max(4 * dim, min(SAMPLE_NODES, SAMPLE_FLOATS // dim)) / nodes)


def inspect(table: AnyTable, columns: Sequence[str], share: float, wanted: np.ndarray = NO_NODES) -> Inspection:
    """A node is drawn by its key, so two runs' samples at one share hold the same nodes."""
    names = [name for name in ("id", "type") if name in table.columns]

    def is_drawn(hashes: np.ndarray) -> np.ndarray:
        return hashes & 0xFFFFFFFF < share * 2**32

    def look(batches: Batches) -> tuple[np.ndarray, list[pa.Table]]:
        counts = np.zeros(3, np.int64)
        kept = []
        for batch in (batch for batch in batches if len(batch)):
            values = np.hstack([float_matrix(batch[name]) for name in columns])
            counts += len(batch), (~np.isfinite(values).all(axis=1)).sum(), (~values.any(axis=1)).sum()
            hashes = node_keys(batch)
            keyed = {"hash": hashes, "id": batch["id"].cast(pa.string())}
            keyed["type"] = batch["type"].cast(pa.string()) if "type" in names else pa.nulls(len(batch), pa.string())
            rows = pa.table(keyed | {name: batch[name] for name in columns})
            kept.append(rows.filter(is_drawn(hashes) | np.isin(hashes, wanted)))
        return counts, kept

    counts, kept = zip(*run_on(table.select(*names, *columns), look), strict=True)
    sample = pa.concat_tables(rows for part in kept for rows in part).sort_by("hash")
    hashes = sample["hash"].to_numpy()
    vectors = {name: float_matrix(sample[name].combine_chunks()) for name in columns}
    rows, not_finite, zero = np.sum(counts, axis=0).tolist()
    return Inspection(rows, not_finite, zero, share, hashes, is_drawn(hashes), sample.select(["id", "type"]), vectors)


def best_rotation(own: np.ndarray, target: np.ndarray, cuts: Sequence[int] = ()) -> np.ndarray:
    """The orthogonal R that brings own @ R nearest to `target` (Procrustes), and mixes no columns across a cut."""
    rotation = np.zeros((own.shape[1],) * 2, np.float32)
    for part in map(slice, [0, *cuts], [*cuts, None]):
        left, _, right = np.linalg.svd(own[:, part].T.astype(np.float64) @ target[:, part])
        rotation[part, part] = left @ right
    return rotation


def rotated(table: AnyTable, columns: Collection[str], rotation: np.ndarray) -> AnyTable:
    """`columns` hold a row each: as a list of floats, or as bytes of float32 or float16."""

    def turn(column: pa.Array) -> pa.Array:
        if pa.types.is_list(column.type):
            return vector_column(float_matrix(column) @ rotation)
        kind = np.float32 if len(column[0].as_py()) == 4 * len(rotation) else np.float16
        return binary_column((binary_matrix(column, kind) @ rotation).astype(kind))

    def rotate(batches: Batches, wanted: Sequence[str]) -> Iterator[Columns]:
        for made in make(batches, wanted):
            yield {name: turn(made[name]) if name in columns else made[name] for name in wanted}

    make = (unrotated := as_task_table(table)).make
    return replace(unrotated, make=rotate) if columns else table


def align(model: Model, before: Inspection, dim: int) -> Model:
    """`before` is a sample of the previous run. The model stays as it is if the two have no sampled node in common."""
    own, target = inspect(model.embeddings, list(model.vectors), before.share).shared_with(before)
    if not len(own):
        return model
    rotation = best_rotation(own.reshape(-1, dim), target.reshape(-1, dim), model.cuts)
    columns = [name for name in ROTATED_COLUMNS if name in model.state.columns and not model.mixed]
    return replace(
        model,
        embeddings=rotated(model.embeddings, model.vectors, rotation),
        state=rotated(model.state, columns, rotation),
        start="warm" if model.start == "warm" else "aligned",
    )


class HoldoutHistory(Record):
    """`holdout.json` of format 3: its vectors never trained on the pairs drawn at `share`, except those `trained`."""

    format: Literal[1]
    share: float
    trained: list[int]


class NewPairs(NamedTuple):
    """A uniform sample of the new ones, in random order."""

    pairs: Pairs
    ends: Ends
    whole: bool  # every pair of the graph was looked at


def new_pairs(graph: Graph, run: Run, manifest: Manifest, ends_in: Graph | None = None) -> NewPairs:
    """`ends_in` is the graph whose links the ends' `neighbours` count, if that is not `graph`."""
    later = manifest.data_time if manifest.data_time_from == "edges" else np.inf
    drawn = draw_pairs(graph, MOST_DRAWN, later)
    ends = describe_ends(ends_in or graph, drawn.ends)
    new = ~has_seen(graph.blocks.bundles.sparkSession, run, manifest, ends.keys)
    return NewPairs(drawn.take(new), Ends(ends.keys[new], ends.neighbours[new]), graph.edges <= MOST_DRAWN)


def has_seen(spark: SparkSession, run: Run, manifest: Manifest, keys: np.ndarray) -> np.ndarray:
    """Whether the run may have trained on each pair, either way. `keys` are the `Ends.keys` of a bounded number."""

    def hashed(keys: np.ndarray) -> np.ndarray:
        return xxhash64(np.minimum(*keys.T), np.maximum(*keys.T))

    def among(edges: DataFrame, pairs: np.ndarray) -> np.ndarray:
        src, dst = (node_hash(end, f"{end}_type" if manifest.typed else None) for end in ("src", "dst"))
        trained = edges.select(F.xxhash64(F.least(src, dst), F.greatest(src, dst)).alias("pair"))
        listed = F.broadcast(distributed(spark, pa.table({"pair": pairs})))
        return np.isin(pairs, collected(trained.join(listed, "pair", "semi"))["pair"].to_numpy())

    if manifest.graph and manifest.holds(GRAPH):
        seen = _in_graph(spark, run, keys)
        if manifest.holds(FORMER) and not seen.all():
            seen[~seen] = among(read_parquet(spark, run.folder / FORMER), hashed(keys[~seen]))
        return seen
    seen = np.ones(len(keys), np.bool_)
    pairs = hashed(keys)
    if manifest.holds(HOLDOUT):
        history = HoldoutHistory.load(run.folder / HOLDOUT)
        seen = (pairs & _DRAWS - 1 >= int(history.share * _DRAWS)) | np.isin(pairs, np.array(history.trained, np.int64))
    if manifest.holds(OLD_EDGES):
        seen &= among(read_parquet(spark, run.folder / OLD_EDGES).where("not held_out"), pairs)
    return seen


def store_former(spark: SparkSession, folder: Location, layout: GraphLayout, previous: Run, manifest: Manifest) -> None:
    """List the pairs of the nodes in `folder` that the `previous` run had trained on, and that its graph lacks."""
    assert manifest.graph
    before = StoredGraph(previous.folder, manifest.graph, manifest.files or ())
    former = None
    if manifest.holds(FORMER):
        keys = (node_hash(end, f"{end}_type").alias(end) for end in ("src", "dst"))
        former = read_parquet(spark, previous.folder / FORMER).select(*keys)
    with ExitStack() as cached:
        lost = lost_edges(spark, before, former, StoredGraph(folder, layout, folder.sizes()), cached)
        if lost is None:
            return
        nodes = with_key(read_parquet(spark, folder / NODES)).withColumn("index", F.col("key"))
        named = cache_frame(named_rows(nodes, lost.withColumn("mirror", F.lit(False))), cached)
        if named.count():
            write_tables({folder / FORMER: named}, floats=False)


def _in_graph(spark: SparkSession, run: Run, keys: np.ndarray) -> np.ndarray:
    """A retained node's edges are not stored, so all count as seen."""
    wanted = pc.unique(keys.ravel())

    def find_nodes(batches: Batches) -> list[pa.Table]:
        keyed = (rows.append_column("key", [node_keys(rows)]) for rows in bundles.in_groups(batches))
        return [rows.filter(pc.is_in(rows["key"], wanted)).select(["key", "index", "retained"]) for rows in keyed]

    nodes = pa.concat_tables(chain(*run_on(read_rows(spark, run.folder / NODES), find_nodes)))
    ends = nodes.take(pc.index_in(keys.ravel(), nodes["key"].combine_chunks()))
    pairs = ends["index"].fill_null(-1).to_numpy().reshape(-1, 2)
    known = np.flatnonzero((pairs >= 0).all(axis=1))
    known = known[np.argsort(packed(*pairs[known].T))]  # a search in rising order is several times as fast
    asked = pairs[known].astype(np.int32)

    def find_rows(batches: Batches) -> np.ndarray:
        held = list(batches)
        return listed_pairs(pa.Table.from_batches(held), asked) if held else NO_NODES

    seen = ends["retained"].fill_null(False).to_numpy().reshape(-1, 2).any(axis=1)
    for found in run_on(read_rows(spark, run.folder / GRAPH).select("src", "dst"), find_rows):
        seen[known[found]] = True
    return seen


class GateEdges(NamedTuple):
    rule: Listed
    edges: np.ndarray  # the keys of their nodes, as [edge, (source, destination)]
    non_edges: np.ndarray
    new: bool  # the previous run has trained on none of them

    @property
    def nodes(self) -> np.ndarray:
        return np.unique(self.edges)


def count_for(edges: int, share: float) -> int:
    return round(min(max(share * edges, min(LARGEST_SHARE * edges, WANTED_EDGES)), MOST_EDGES))


def choose_edges(
    graph: Graph, rest: Graph, share: float, previous: tuple[Run, Manifest] | None, warm: bool
) -> GateEdges:
    """No node loses its last edge in `rest`, which is the graph without the rows that are held out already.

    The edges are new since the `previous` run, unless too few are and the training does not start `warm` from it.
    At most half of the new ones are taken, so that the trial learns from the others.
    """
    count = count_for(graph.edges, share)
    new = False
    if previous:
        pairs, ends, whole = new_pairs(graph, *previous, rest)
        usable = np.flatnonzero((ends.neighbours > 1).all(axis=1))[: min(count, len(pairs.ends) // (1 + whole))]
        new = warm or len(usable) >= min(count, WANTED_EDGES) // 2
    if not new:
        pairs = draw_pairs(graph, count)
        ends = describe_ends(rest, pairs.ends)
        usable = np.flatnonzero((ends.neighbours > 1).all(axis=1))[:count]
    chosen = usable[anchored(pairs.ends[usable], ends.neighbours[usable])]
    edges = pairs.ends[chosen]
    keys = ends.keys[chosen]

    types = np.searchsorted(np.cumsum(graph.nodes.type_sizes), edges, "right")
    random = np.random.default_rng(0)
    shuffles = [shuffled_within(types[:, 0] << 32 | types[:, 1], random) for _ in range(NON_EDGES_EACH)]
    drawn = np.c_[np.tile(np.arange(len(edges)), NON_EDGES_EACH), np.concatenate(shuffles)]
    others = np.c_[edges[drawn[:, 0], 0], edges[drawn[:, 1], 1]]
    if len(edges):
        drawn = drawn[(others[:, 0] != others[:, 1]) & ~are_linked(graph, others)]
    return GateEdges(Listed(edges, both_ways=True), keys, np.c_[keys[drawn[:, 0], 0], keys[drawn[:, 1], 1]], new)


def shuffled_within(kinds: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """For each edge, one of its kind whose destination it takes: so popularity tells nothing."""
    partners = np.empty(len(kinds), np.int64)
    partners[np.argsort(kinds, kind="stable")] = np.lexsort((random.random(len(kinds)), kinds))
    return partners


def retain_departed(folder: Location, layout: GraphLayout, matching: Matching, refreshes: int, dim: int) -> int:
    """Add the nodes that have been absent for up to `refreshes` to the tables in `folder`, and count them."""
    if not (refreshes and matching.counts["unmatched"]):
        return 0
    staying = matching.unmatched().where(F.col(ABSENT) < refreshes).withColumn(ABSENT, F.col(ABSENT) + 1)
    spark = staying.sparkSession
    state, vectors = (with_key(read_parquet(spark, matching.folder / name)) for name in (STATE, "embeddings"))
    earlier = (
        state.drop(ABSENT).join(staying, "key").join(vectors.join(staying, "key", "semi").drop("id", "type"), "key")
    )

    schemas = {name: read_rows(spark, folder / name).schema for name in ("embeddings", STATE)}
    values = {
        field.name: (F.col(field.name) if field.name in earlier.columns else F.lit(None)).cast(nullable(field.dataType))
        for schema in schemas.values()
        for field in schema
    }
    values |= {"id": as_id(schemas[STATE]["id"].dataType), "retained": F.lit(True)}
    rows = earlier.withColumn("id", F.col("id").cast("string")).withColumns(values).where("id is not null")
    rows = with_sides(rows, matching.folder)
    if layout.two_sided and {"source", "target"} <= set(vectors.columns):  # an older ranking run tells it by a column
        rows = rows.withColumn("is_source", F.col("is_source") | (F.element_at("vector", -1) == 1))
    return append_nodes(folder, layout, rows, {name: schema.names for name, schema in schemas.items()}, dim)
