"""Rows of U and V between the tier and Spark: the vectors, the stored state, and checkpoints."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sql
from pyspark.sql.types import StructType

from psembed.psserver.arrays import blocks
from psembed.psserver.client.slices import SlicesClient
from psembed.spark_jobs.ingest.numbering import Nodes
from psembed.spark_jobs.tasks import Batches, TierLink, partitions_for, run_on_partitions
from psembed.spark_jobs.training.loss import diverged

# U and V are little-endian float32 in one value each, which Parquet writes several times faster than a list.
_STATE = "u binary, v binary, history_u float, history_v float"


def vector_column(matrix: np.ndarray) -> pa.Array:
    """A float32 matrix as Spark's array<float>, a row a value."""
    offsets = np.arange(len(matrix) + 1, dtype=np.int32) * matrix.shape[1]
    return pa.ListArray.from_arrays(offsets, matrix.ravel())


def binary_column(matrix: np.ndarray) -> pa.Array:
    """A float32 matrix as Spark's binary, a row a value."""
    offsets = np.arange(len(matrix) + 1, dtype=np.int32) * matrix.shape[1] * 4
    return pa.Array.from_buffers(
        pa.binary(), len(matrix), [None, pa.py_buffer(offsets), pa.py_buffer(matrix.tobytes())]
    )


def binary_matrix(column: pa.Array) -> np.ndarray:
    """The inverse of `binary_column`."""
    return np.frombuffer(b"".join(column.to_pylist()), np.float32).reshape(len(column), -1)


def embeddings(nodes: Nodes, link: TierLink, store: str) -> DataFrame:
    """`id`, `type` if there is one, and `vector`, which is U + V."""
    keys = nodes.table.select(*nodes.key_columns, "index")
    return _pull(keys, link, store, "vector array<float>", lambda values, _: [vector_column(values.sum(axis=1))]).drop(
        "index"
    )


def state(nodes: Nodes, link: TierLink, store: str) -> DataFrame:
    """All that training needs to go on from here, by the user's ids."""
    keys = nodes.table.select(*nodes.key_columns, "fingerprint", "index")
    return _pull(keys, link, store, _STATE, _state_columns).drop("index")


def pull_rows(link: TierLink, store: str, nodes: int) -> DataFrame:
    """The state by `index`."""
    spark = SparkSession.active()
    indexes = spark.range(0, nodes, 1, partitions_for(spark, nodes)).select(sql.col("id").cast("int").alias("index"))
    return _pull(indexes, link, store, _STATE, _state_columns)


def push_rows(rows: DataFrame, link: TierLink, store: str) -> None:
    """Load what `pull_rows` gave into any number of slices."""

    def push(batches: Batches) -> None:
        with link.connect() as tier:
            slices = SlicesClient(tier, store)
            for batch in batches:
                values = np.stack([binary_matrix(batch[name]) for name in ("u", "v")], axis=1)
                history = np.stack([batch[name].to_numpy() for name in ("history_u", "history_v")], axis=1)
                slices.write(batch["index"].to_numpy(), values, history)

    run_on_partitions(rows, push)


def _state_columns(values: np.ndarray, history: np.ndarray) -> list[pa.Array]:
    return [binary_column(values[:, 0]), binary_column(values[:, 1]), pa.array(history[:, 0]), pa.array(history[:, 1])]


def _pull(
    keys: DataFrame, link: TierLink, store: str, added: str, make: Callable[[np.ndarray, np.ndarray], list[pa.Array]]
) -> DataFrame:
    """`keys`, with the columns `added` that `make` builds from the values and histories of the rows at `index`."""
    fields = StructType.fromDDL(added)
    assert isinstance(fields, StructType)
    schema = StructType([*keys.schema, *fields])

    def pull(batches: Batches) -> Batches:
        with link.connect() as tier:
            slices = SlicesClient(tier, store)
            for batch in batches:
                for block in blocks(len(batch), 2 * slices.dim):
                    values, history = slices.read(batch[block]["index"].to_numpy())
                    if not (np.isfinite(values).all() and np.isfinite(history).all()):
                        raise diverged("some vectors are not finite")
                    yield pa.RecordBatch.from_arrays([*batch[block].columns, *make(values, history)], schema.names)

    return keys.mapInArrow(pull, schema)
