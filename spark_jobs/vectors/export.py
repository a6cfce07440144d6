"""Rows of U and V between the tier and Spark: the vectors, the stored state, and checkpoints."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from psembed.learning.skipgram.loss import diverged
from psembed.learning.skipgram.recipe import Recipe
from psembed.psserver.arrays import blocks
from psembed.psserver.client.graph import GraphClient
from psembed.psserver.client.product import neighbour_means
from psembed.psserver.client.slices import SlicesClient
from psembed.spark_jobs.engine.tasks import Batches, TierLink, partitions_for, run_on_partitions
from psembed.spark_jobs.graph.numbering import Nodes
from psembed.spark_jobs.vectors.columns import binary_column, binary_matrix, vector_column

# U and V are little-endian float32 in one value each, which Parquet writes several times faster than a list.
STATE_FIELDS = "u binary, v binary, history_u float, history_v float"
STATE_COLUMNS = [field.split()[0] for field in STATE_FIELDS.split(",")]

# From rows' values, their histories, and their neighbours' mean if there is a graph.
Make = Callable[[np.ndarray, np.ndarray, np.ndarray | None], list[pa.Array]]


def smoothed(own: np.ndarray, near: np.ndarray, smooth: float, length: float) -> np.ndarray:
    """The direction of own + smooth * near. The sum's length would mostly tell how alike the neighbours are."""
    sums = own + smooth * near.astype(np.float64)
    return (sums * (length / np.linalg.norm(sums, axis=-1, keepdims=True).clip(1e-300))).astype(np.float32)


def embeddings(nodes: Nodes, link: TierLink, store: str, graph: str | None, smooth: float, recipe: Recipe) -> DataFrame:
    """`id`, `type` if there is one, `index`, and `vector`: `smoothed` over `graph`, or U + V if `smooth` is 0."""

    def make(values: np.ndarray, _: np.ndarray, near: np.ndarray | None) -> list[pa.Array]:
        u, v = values[:, 0], values[:, 1]
        return [
            vector_column(
                u + v if near is None else smoothed(u + recipe.smoothed_v * v, near, smooth, recipe.smoothed_length)
            )
        ]

    keys = nodes.table.select(*nodes.key_columns, "index")
    return with_rows(keys, link, store, "vector array<float>", make, graph if smooth else None, recipe.smoothed_v)


def state(nodes: Nodes, link: TierLink, store: str, graph: str | None = None) -> DataFrame:
    """All that training needs to go on from here, by the user's ids."""
    keys = nodes.table.select(*nodes.key_columns, "fingerprint", "index")
    return with_rows(keys, link, store, STATE_FIELDS + (", near binary" if graph else ""), state_columns, graph).drop(
        "index"
    )


def pull_rows(link: TierLink, store: str, nodes: int) -> DataFrame:
    """The state by `index`."""
    spark = SparkSession.active()
    indexes = spark.range(0, nodes, 1, partitions_for(spark, nodes)).select(F.col("id").cast("int").alias("index"))
    return with_rows(indexes, link, store, STATE_FIELDS, state_columns)


def push_rows(
    rows: DataFrame, link: TierLink, store: str, adjust: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> int:
    """Load what `pull_rows` gave into any number of slices, with the histories adjusted, and count the rows."""

    def push(batches: Batches) -> int:
        count = 0
        with link.connect() as tier:
            slices = SlicesClient(tier, store)
            for batch in batches:
                values = np.stack([binary_matrix(batch[name]) for name in ("u", "v")], axis=1)
                history = np.stack([batch[name].to_numpy() for name in ("history_u", "history_v")], axis=1)
                slices.write(batch["index"].to_numpy(), values, adjust(history))
                count += len(batch)
        return count

    return sum(run_on_partitions(rows, push))


def state_columns(values: np.ndarray, history: np.ndarray, near: np.ndarray | None = None) -> list[pa.Array]:
    rows = [binary_column(values[:, 0]), binary_column(values[:, 1]), pa.array(history[:, 0]), pa.array(history[:, 1])]
    return rows + ([] if near is None else [binary_column(near.astype(np.float16))])


def with_rows(
    keys: DataFrame, link: TierLink, store: str, added: str, make: Make, graph: str | None = None, v: float = 1
) -> DataFrame:
    """`keys`, with the columns `added` that `make` builds from the rows at `index`. Means are of U + v * V."""
    fields = StructType.fromDDL(added)
    assert isinstance(fields, StructType)
    schema = StructType([*keys.schema, *fields])

    def pull(batches: Batches) -> Batches:
        with link.connect() as tier:
            slices = SlicesClient(tier, store)
            for batch in (whole[block] for whole in batches for block in blocks(len(whole), 2 * slices.dim)):
                nodes = batch["index"].to_numpy()
                values, history = slices.read(nodes)
                if not (np.isfinite(values).all() and np.isfinite(history).all()):
                    raise diverged("some vectors are not finite")
                near = neighbour_means(GraphClient(tier, graph), slices, nodes, v=v) if graph else None
                yield pa.RecordBatch.from_arrays([*batch.columns, *make(values, history, near)], schema.names)

    return keys.mapInArrow(pull, schema)
