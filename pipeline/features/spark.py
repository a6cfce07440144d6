"""Features in Spark: a code for each node, its blend with trained vectors, and vectors for nodes with no edge.

An encoder or a predictor is fitted on a sample, and applied in tasks.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql.types import DataType

from psembed.errors import InputError, require
from psembed.pipeline.features import SAMPLE_NODES, WIDTH, model
from psembed.pipeline.features.encoder import Cells, Encoder
from psembed.pipeline.features.model import Layer, Predictor, code_transform, joined
from psembed.psserver.arrays import blocks, unit_rows
from psembed.psserver.client import Tier
from psembed.psserver.client.graph import GraphClient, neighbour_means
from psembed.psserver.client.slices import SlicesClient, U, V
from psembed.runs.erased import NOBODY, Erased
from psembed.runs.report import FeatureFigures
from psembed.spark_jobs.engine.failures import task_errors
from psembed.spark_jobs.engine.internals import cache_frame, try_cast
from psembed.spark_jobs.engine.tasks import Batches, TierLink, run_on_partitions, sum_on_tier, union_of
from psembed.spark_jobs.graph.blocks import Nodes
from psembed.spark_jobs.sources import SourceSettings
from psembed.spark_jobs.sources.edges import EdgeTable
from psembed.spark_jobs.sources.features import MOST_ROWS, FeatureReader, FeatureTable
from psembed.spark_jobs.sources.reader import on_spark
from psembed.spark_jobs.training.export import load_rows
from psembed.spark_jobs.vectors import binary_column, binary_matrix, float_matrix, optional_matrix, vector_column
from psembed.spark_jobs.vectors.published import node_hash, with_key

log = logging.getLogger(__name__)

T = TypeVar("T")

SAMPLE_BYTES = 128 << 20  # of cells, that one task fits an encoder on
NODES_AT_ONCE = 2000
_SCHEMA = "id string, type string, code binary, fault string"

GRAM_TASKS = 8  # at most, since each sends the driver a matrix


@dataclass(frozen=True)
class NodeFeatures:
    """The tables are cached until `cached` closes."""

    rows: DataFrame  # `id` as text, `type`, `key`, and `code`: null for a node with no term that its encoder knows
    names: DataFrame | None  # `id` as text, `type` and `name`
    encoders: dict[str | None, Encoder]  # by type
    figures: dict[str | None, FeatureFigures]
    cached: ExitStack

    @property
    def codes(self) -> DataFrame:
        return self.rows.where("code is not null")

    def fit_by_type(self, rows: DataFrame, fit: Callable[[str | None, pa.Table], T]) -> dict[str | None, T]:
        """For each type, `fit` in one task on a sample of those `rows` whose `key` has a code, with `code` added."""
        coded = rows.join(self.codes.select("key", F.col("type").alias("coded_type"), "code"), "key")

        def work(node_type: str | None, batches: Batches) -> list[T]:
            held = list(batches)
            return [fit(node_type, pa.Table.from_batches(held))] if held else []

        found = {}
        for kind in self.encoders:
            sample = coded.where(_is("coded_type", kind)).orderBy("key").limit(SAMPLE_NODES).repartition(1)
            for one in run_on_partitions(sample, partial(work, kind))[0]:
                found[kind] = one
        return found


def nodes_of(edges: DataFrame) -> DataFrame:
    """`id` as text, and `type`."""
    ends = (
        F.struct(
            F.col(end).cast("string").alias("id"),
            (F.col(f"{end}_type") if "src_type" in edges.columns else F.lit(None).cast("string")).alias("type"),
        )
        for end in ("src", "dst")
    )
    return edges.select(F.inline(F.array(*ends))).distinct()


def read_features(
    given: Sequence[str],
    settings: SourceSettings,
    nodes: DataFrame,
    cached: ExitStack,
    seed: int = 0,
    encoders: Mapping[str | None, Encoder] | None = None,
    edges: EdgeTable | None = None,
    erased: Erased = NOBODY,
) -> NodeFeatures:
    """`nodes` has the graph's `id` as text, and `type`. Encoders are fitted, unless a run's own are given."""
    spark = nodes.sparkSession
    types = {row[0] for row in nodes.select("type").distinct().collect()}
    named = {kind for kind in types if kind is not None}
    parts = []
    names = []
    fitted = {}
    figures = dict[str | None, FeatureFigures]()
    reader = on_spark(spark)
    cached.callback(reader.release)
    for path in given:
        usable = named.intersection(encoders or named)
        table = FeatureReader(reader, path, settings, nodes, named, usable, edges, encoders is not None, erased).read()
        table = replace(table, rows=reader.frame(table.rows))
        for kind in table.types:
            if kind in figures:
                raise InputError(
                    f"{figures[kind].table} and {table.name} both have features of {kind or 'the'} nodes; join them"
                )
            if encoders is None:
                rows = cache_frame(_by_node(table, kind, table.columns), cached)
                encoder = _fit_encoder(table, rows, seed)
            else:
                require(kind in encoders, f"{table.name} has features of {kind} nodes, and the run was made with none")
                encoder = encoders[kind]
                rows = _by_node(table, kind, [column.name for column in encoder.columns])
            codes = cache_frame(rows.mapInArrow(partial(_encode, encoder, table.decimal_comma), _SCHEMA), cached)
            figures[kind] = _count(table, kind, encoder, codes, nodes, settings.bad_rows, new=encoders is not None)
            fitted[kind] = encoder
            parts.append(codes.select("id", "type", node_hash().alias("key"), "code"))
        if table.has_names:
            names.append(table.rows.select("id", "type", "name"))
    every_name = union_of(names) if names else None
    nothing = spark.createDataFrame([], "id string, type string, key long, code binary")
    return NodeFeatures(union_of(parts or [nothing]), every_name, fitted, figures, cached)


def describe(figures: FeatureFigures) -> list[str]:
    kinds: dict[str, list[str]] = {}
    for column, kind in figures.columns.items():
        kinds.setdefault(kind, []).append(column[:40])
    more = {kind: f" and {len(columns) - 10:,} more" * (len(columns) > 10) for kind, columns in kinds.items()}
    read = "; ".join(f"{kind} = {', '.join(columns[:10])}{more[kind]}" for kind, columns in kinds.items())
    whose = f"{figures.type} " if figures.type else ""
    dropped = f"; {figures.dropped:,} bad rows or cells dropped" if figures.dropped else ""
    return [
        f"{figures.table}: {read}",
        f"features: {figures.nodes:,} {whose}nodes have some, of which {figures.with_edges:,} have edges{dropped}",
    ]


def _is(column: str, node_type: str | None) -> Column:
    return F.col(column).eqNullSafe(F.lit(node_type))


def _by_node(table: FeatureTable, node_type: str | None, columns: Sequence[str]) -> DataFrame:
    """As `FeatureTable.by_node`, in Spark. A node past MOST_ROWS has one row more."""
    cells = F.transform(F.lit(table.positions(columns)), lambda position: F.col("cells")[position])
    rows = table.rows.where(_is("type", node_type)).select("id", "type", cells.alias("cells"))
    place = F.row_number().over(Window.partitionBy("id", "type").orderBy("cells"))
    bounded = rows.withColumn("place", place).where(F.col("place") <= MOST_ROWS + 1)
    return bounded.groupBy("id", "type").agg(F.sort_array(F.collect_list("cells")).alias("rows"))


def _fit_encoder(table: FeatureTable, rows: DataFrame, seed: int) -> Encoder:
    table = replace(table, rows=None)  # a task cannot be sent a DataFrame

    def fit(batches: Batches) -> Encoder:
        held = []
        size = 0
        for piece in _pieces(batches):
            held.append(piece["rows"])
            if (size := size + piece.nbytes) > SAMPLE_BYTES:
                break
        cells = Cells.of(pa.concat_arrays(held), len(table.columns), table.decimal_comma)
        return Encoder.fit(table.columns, cells, seed, table.categories)

    sample = rows.withColumn("key", node_hash())
    chosen = sample.select("key").orderBy("key").limit(SAMPLE_NODES)
    return run_on_partitions(sample.join(F.broadcast(chosen), "key").repartition(1).sortWithinPartitions("key"), fit)[0]


def _pieces(batches: Batches) -> Iterator[pa.RecordBatch]:
    return (batch[first : first + NODES_AT_ONCE] for batch in batches for first in range(0, len(batch), NODES_AT_ONCE))


def _encode(encoder: Encoder, decimal_comma: bool, batches: Batches) -> Batches:
    for batch in _pieces(batches):
        for row in np.flatnonzero(batch["rows"].value_lengths().to_numpy() > MOST_ROWS):
            raise InputError(f"node {batch['id'][row].as_py()[:60]!r} has more than {MOST_ROWS:,} rows of features")
        codes, faults = encoder(Cells.of(batch["rows"], len(encoder.columns), decimal_comma))
        known = binary_column(codes).take(pa.array(np.arange(len(codes)), mask=~codes.any(axis=1)))
        fault = pa.array([faults.get(row) for row in range(len(batch))], pa.string())
        yield pa.record_batch([batch["id"], batch["type"], known, fault], ["id", "type", "code", "fault"])


def _count(
    table: FeatureTable, kind: str | None, encoder: Encoder, codes: DataFrame, nodes: DataFrame, bad: str, new: bool
) -> FeatureFigures:
    """Refuses cells that cannot be read, and a table that is about none of the nodes unless they may all be `new`."""
    linked = nodes.where(_is("type", kind)).select("id", F.lit(True).alias("linked"))
    coded = F.isnotnull("code")
    first_fault = F.min(F.when(F.isnotnull("fault"), F.struct("id", "fault")))
    measures = F.count("code"), F.count_if(coded & F.col("linked")), F.count("linked"), F.count("fault"), first_fault
    with task_errors():
        count, with_edges, matched, faults, fault, example = (
            codes.join(linked, "id", "left").agg(*measures, F.min("id")).collect()[0]
        )
    if not (matched or new):
        raise InputError(
            f"{table.name}: none of its ids is a node of the graph (one is {example[:60]!r}, and a node is "
            f"{linked.take(1)[0].id[:60]!r}); name the column of ids `id`, and spell them as in the edges"
        )
    if faults and bad != "drop":
        raise InputError(
            f"{table.name}: the features of {faults:,} nodes cannot be read (first, node {fault.id[:60]!r}: "
            f"{fault.fault}); fix them, or pass --bad-rows drop to leave such cells out"
        )
    if not count:
        log.warning("%s: no feature is of use, since none is shared by some nodes and not by all", table.name)
    return FeatureFigures(
        type=kind,
        table=table.name,
        columns={table.id_column: "id"} | {column.name: column.kind for column in encoder.columns},
        nodes=count,
        with_edges=with_edges,
        dropped=table.dropped + faults,
    )


@dataclass(frozen=True)
class CodeStore:
    """Slices whose U is each node's code, or zeros, and whose V is the mean of its neighbours' U in `graph`."""

    link: TierLink
    store: str
    graph: str | None

    def load(self, features: NodeFeatures, nodes: Nodes, by_type: Mapping[str | None, np.ndarray] | None) -> None:
        """Each code is multiplied by its type's matrix, if those are given."""

        def own_codes(batch: pa.RecordBatch, width: int) -> dict[int, np.ndarray]:
            codes = optional_matrix(batch["code"], width)
            types = batch["type"].to_numpy(zero_copy_only=False)
            for kind, matrix in (by_type or {}).items():
                codes[types == kind] = codes[types == kind] @ matrix
            return {U: codes, V: np.zeros_like(codes)}

        def write_means(tier: Tier, batch: pa.RecordBatch) -> None:
            slices = SlicesClient(tier, self.store)
            own = batch["index"].to_numpy()
            slices.write_matrix(own, V, neighbour_means(GraphClient(tier, str(self.graph)), slices, own, v=0))

        indexed = nodes.table.select("key", "index")
        coded = indexed.join(features.codes, "key", "left").select("index", "type", "code")
        load_rows(coded, self.link, self.store, own_codes)
        if self.graph:
            sum_on_tier(indexed.select("index"), self.link, write_means)

    def joined(self, batches: Batches) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
        """Pieces of batches that have `index` and `vector`, each with its `joined` rows."""
        with self.link.connect() as tier:
            slices = SlicesClient(tier, self.store)
            for batch in (whole[block] for whole in batches for block in blocks(len(whole), 2 * WIDTH)):
                own = batch["index"].to_numpy()
                codes, means = slices.read(own)[0].swapaxes(0, 1)
                far = neighbour_means(GraphClient(tier, self.graph), slices, own, u=0) if self.graph else 0 * means
                yield batch, joined(float_matrix(batch["vector"]), codes, means, far)


def blended(
    features: NodeFeatures, nodes: Nodes, vectors: DataFrame, codes: CodeStore, dim: int, length: float
) -> DataFrame:
    """`vectors`, which have `index` too, with the features mixed in and scaled to `length`. They leave their space."""
    vectors = cache_frame(vectors, features.cached)
    keyed = with_key(vectors)
    transforms = features.fit_by_type(
        keyed.select("key", "vector"),
        lambda _, rows: code_transform(binary_matrix(rows["code"]), float_matrix(rows["vector"])),
    )
    codes.load(features, nodes, transforms)

    def gram(batches: Batches) -> np.ndarray | int:
        return sum(rows.T.astype(np.float64) @ rows for _, rows in codes.joined(batches))

    sample = keyed.where(F.pmod("key", F.lit(nodes.count)) < SAMPLE_NODES).coalesce(GRAM_TASKS)
    projection = model.projection(np.asarray(sum(run_on_partitions(sample, gram))), dim)

    def project(batches: Batches) -> Batches:
        for batch, rows in codes.joined(batches):
            mixed = vector_column(np.float32(length) * unit_rows(rows @ projection))
            yield batch.set_column(batch.schema.get_field_index("vector"), "vector", mixed)

    return vectors.mapInArrow(project, vectors.schema)


def as_id(kind: DataType) -> Column:
    """The text in `id` as an id of this type, or null if it is none, or would be spelt otherwise."""
    cast = try_cast(F.col("id"), kind)
    return F.when(cast.cast("string") == F.col("id"), cast)


def fit_predictors(
    features: NodeFeatures,
    vectors: DataFrame,
    columns: Sequence[str],
    cosine: bool,
    hidden: Mapping[str | None, list[Layer]],
) -> dict[str | None, Predictor]:
    """Of the `columns` side by side, for each type that has a node with both. `vectors` have `key`."""

    def fit(node_type: str | None, rows: pa.Table) -> Predictor:
        whole = np.hstack([float_matrix(rows[name]) for name in columns])
        return Predictor.fit(binary_matrix(rows["code"]), whole, hidden.get(node_type, []), cosine)

    return features.fit_by_type(vectors.select("key", *columns), fit)


def predicted(codes: DataFrame, predictors: Mapping[str | None, Predictor], columns: Sequence[str]) -> DataFrame:
    """`id`, `type` and the vector `columns`, for the `codes` whose type has a predictor."""

    def predict(batches: Batches) -> Batches:
        for batch in batches:
            types = batch["type"].to_numpy(zero_copy_only=False)
            for kind, predictor in predictors.items():
                if len(rows := batch.filter(types == kind)):
                    parts = np.hsplit(predictor(binary_matrix(rows["code"])), len(columns))
                    yield pa.record_batch(
                        [rows["id"], rows["type"], *map(vector_column, parts)], ["id", "type", *columns]
                    )

    schema = ", ".join([f"id {codes.schema['id'].dataType.simpleString()}", "type string"])
    return codes.mapInArrow(predict, schema + "".join(f", {name} array<float>" for name in columns))
