"""Rows of U and V between the tier and Spark: the vectors, the stored state, and checkpoints."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
from pyspark.sql import SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, BinaryType, DataType, FloatType, IntegerType, StructField, StructType

from psembed.psserver.client import Tier
from psembed.psserver.client.graph import GraphClient, neighbour_means_of_each
from psembed.psserver.client.slices import SlicesClient, U, V
from psembed.psserver.specs import BLOCK_BYTES
from psembed.spark_jobs.engine.bundles import in_groups
from psembed.spark_jobs.engine.tasks import (
    AnyTable,
    Batches,
    Columns,
    TaskTable,
    TierLink,
    as_task_table,
    partitions_for,
    sum_on_tier,
)
from psembed.spark_jobs.graph.blocks import Nodes
from psembed.spark_jobs.training.lanes import SkipGramRecipe, diverged
from psembed.spark_jobs.vectors import binary_column, binary_matrix, vector_column

# U and V are little-endian float32 in one value each, which Parquet writes several times faster than a list.
STATE_FIELDS = "u binary, v binary, history_u float, history_v float"
STATE_COLUMNS = [field.split()[0] for field in STATE_FIELDS.split(",")]
VECTOR = ArrayType(FloatType())
BYTES = BinaryType()


class Rows:
    """Some nodes' rows on the tier. Each kind is fetched once, if a column asks for it."""

    def __init__(self, slices: SlicesClient, graph: GraphClient | None, nodes: np.ndarray) -> None:
        self.slices = slices
        self.graph = graph
        self.nodes = nodes

    @cached_property
    def stored(self) -> tuple[np.ndarray, np.ndarray]:
        """The values and the histories."""
        values, history = self.slices.read(self.nodes)
        return _require_finite(values), _require_finite(history)

    @cached_property
    def u(self) -> np.ndarray:
        """For a table that needs no more."""
        return _require_finite(self.slices.read_matrix(self.nodes, U))

    @cached_property
    def means(self) -> list[np.ndarray]:
        """Of the neighbours' U, and of their V."""
        assert self.graph
        return neighbour_means_of_each(self.graph, self.slices, self.nodes, [(1, 0), (0, 1)])


@dataclass(frozen=True, eq=False)
class ByNode:
    """The `make` of a table that has a row from the tier for each of the nodes that it reads."""

    pull: Callable[[Batches, Sequence[str]], Iterator[Columns]]
    read: Callable[[Batches], Batches] = iter
    keys: np.ndarray | None = None  # of the only nodes that are wanted

    def __call__(self, batches: Batches, names: Sequence[str]) -> Iterator[Columns]:
        nodes = self.read(batches)
        if (keys := self.keys) is not None:
            nodes = (batch.filter(np.isin(batch["key"].to_numpy(), keys)) for batch in nodes)
        return self.pull(nodes, names)


def among(table: AnyTable, keys: np.ndarray) -> AnyTable:
    """Where a table is made `ByNode`, spare it the work for all other nodes."""
    if isinstance(table, TaskTable) and isinstance(table.make, ByNode):
        return replace(table, make=replace(table.make, keys=keys))
    return table


# Each column's type, and how its values are made. A matrix becomes a vector or bytes for each row.
Fields = Mapping[str, tuple[DataType, Callable[[Rows], np.ndarray]]]
_STATE: Fields = {
    "u": (BYTES, lambda rows: rows.stored[0][:, U]),
    "v": (BYTES, lambda rows: rows.stored[0][:, V]),
    "history_u": (FloatType(), lambda rows: rows.stored[1][:, U]),
    "history_v": (FloatType(), lambda rows: rows.stored[1][:, V]),
}


def smoothed(own: np.ndarray, near: np.ndarray, smooth: float, length: float) -> np.ndarray:
    """The direction of own + smooth * near. The sum's length would mostly tell how alike the neighbours are."""
    sums = own + np.float32(smooth) * near
    lengths = np.sqrt(np.einsum("ij,ij->i", sums, sums, dtype=np.float64))
    sums *= (length / lengths.clip(1e-30)).astype(np.float32)[:, None]
    return sums


def skipgram_tables(
    nodes: Nodes, link: TierLink, store: str, graph: str | None, smooth: float, recipe: SkipGramRecipe
) -> tuple[TaskTable, TaskTable]:
    """The vectors with their `index`, and the state: all that training needs to go on from here.

    A vector is `smoothed` over `graph`, or U + V if `smooth` is 0.
    """

    def vector(rows: Rows) -> np.ndarray:
        u, v = rows.stored[0][:, U], rows.stored[0][:, V]
        if not (graph and smooth):
            return u + v
        near = rows.means[U] + recipe.smoothed_v * rows.means[V]
        return smoothed(u + recipe.smoothed_v * v, near, smooth, recipe.smoothed_length)

    near: Fields = {"near": (BYTES, lambda rows: (rows.means[U] + rows.means[V]).astype(np.float16))} if graph else {}
    return model_tables(nodes, link, store, {"vector": (VECTOR, vector)}, {**_STATE, **near}, graph)


def model_tables(
    nodes: Nodes, link: TierLink, store: str, vectors: Fields, state: Fields, graph: str | None = None
) -> tuple[TaskTable, TaskTable]:
    """By the user's ids: the `vectors` with their `index`, and the `state`. Writing both takes one pass."""
    keys = nodes.rows.select(*nodes.names, "key", "fingerprint", "index")
    present: Fields = {"absent": (IntegerType(), lambda rows: np.zeros(len(rows.nodes), np.int32))}
    both = _with_rows(keys, link, store, {**vectors, **state, **present}, graph)
    return both.select(*nodes.names, "index", *vectors), both.select(*nodes.names, "fingerprint", *state, "absent")


def pull_rows(link: TierLink, store: str, nodes: int) -> TaskTable:
    """The state by `index`."""
    spark = SparkSession.active()
    indexes = spark.range(0, nodes, 1, partitions_for(spark, nodes)).select(F.col("id").cast("int").alias("index"))
    return _with_rows(as_task_table(indexes), link, store, _STATE, None)


def push_rows(
    rows: AnyTable, link: TierLink, store: str, adjust: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> None:
    """Load what `pull_rows` gave into any number of slices, with the histories adjusted. Null rows are skipped."""
    sum_on_tier(rows, link, lambda tier, batch: write_state(SlicesClient(tier, store), batch, adjust))


def load_rows(
    rows: AnyTable, link: TierLink, store: str, make: Callable[[pa.RecordBatch, int], Mapping[int, np.ndarray]]
) -> None:
    """Fill U, V or both at each row's `index`, with histories of 1. `make` is given a batch and the store's width."""

    def load(tier: Tier, batch: pa.RecordBatch) -> None:
        slices = SlicesClient(tier, store)
        nodes = batch["index"].to_numpy()
        made = make(batch, slices.dim)
        if len(made) == 1:
            slices.write_matrix(nodes, *next(iter(made.items())))
        else:
            slices.write(nodes, np.stack([made[U], made[V]], axis=1), np.ones((len(nodes), 2)))

    sum_on_tier(rows, link, load)


def write_state(
    slices: SlicesClient, batch: pa.RecordBatch, adjust: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> None:
    if len(batch := batch.filter(batch["u"].is_valid())):
        values = np.stack([binary_matrix(batch[name]) for name in ("u", "v")], axis=1)
        history = np.stack([batch[name].to_numpy() for name in ("history_u", "history_v")], axis=1)
        slices.write(batch["index"].to_numpy(), values, adjust(history))


def state_columns(values: np.ndarray, history: np.ndarray) -> list[pa.Array]:
    return [binary_column(values[:, U]), binary_column(values[:, V]), pa.array(history[:, U]), pa.array(history[:, V])]


def _with_rows(keys: TaskTable, link: TierLink, store: str, fields: Fields, graph: str | None) -> TaskTable:
    """`keys`, with the `fields` of the rows at `index`."""
    forms = {VECTOR: vector_column, BYTES: binary_column, FloatType(): pa.array, IntegerType(): pa.array}
    makers = {name: (forms[kind], make) for name, (kind, make) in fields.items()}

    def pull(batches: Batches, wanted: Sequence[str]) -> Iterator[Columns]:
        with link.connect() as tier:
            slices = SlicesClient(tier, store)
            lists = GraphClient(tier, graph) if graph else None
            groups = (group.combine_chunks() for group in in_groups(batches))
            for batch in (one for group in groups for one in group.to_batches(max(1, BLOCK_BYTES // slices.dim))):
                rows = Rows(slices, lists, batch["index"].to_numpy())
                made = {name: form(make(rows)) for name, (form, make) in makers.items() if name in wanted}
                yield dict(zip(batch.schema.names, batch.columns, strict=True)) | made

    added = (StructField(name, kind) for name, (kind, _) in fields.items())
    return TaskTable(keys.source, ByNode(pull, keys.reader), StructType([*keys.schema, *added]))


def _require_finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise diverged("some vectors are not finite")
    return values
