"""Rotating freshly trained vectors onto an earlier run's space, which changes no length and no dot product."""

from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from psembed.spark_jobs.engine.tasks import Batches
from psembed.spark_jobs.vectors.columns import binary_column, binary_matrix, float_matrix, vector_column


def best_rotation(own: np.ndarray, target: np.ndarray, cuts: Sequence[int] = ()) -> np.ndarray:
    """The orthogonal R that brings own @ R nearest to `target` (Procrustes), and mixes no columns across a cut."""
    rotation = np.zeros((own.shape[1],) * 2, np.float32)
    for part in map(slice, [0, *cuts], [*cuts, None]):
        left, _, right = np.linalg.svd(own[:, part].T.astype(np.float64) @ target[:, part])
        rotation[part, part] = left @ right
    return rotation


def rotated(table: DataFrame, columns: Collection[str], rotation: np.ndarray) -> DataFrame:
    """`columns` hold a row each: as a list of floats, or as bytes of float32 or float16."""

    def turn(column: pa.Array) -> pa.Array:
        if pa.types.is_list(column.type):
            return vector_column(float_matrix(column) @ rotation)
        kind = np.float32 if len(column[0].as_py()) == 4 * len(rotation) else np.float16
        return binary_column((binary_matrix(column, kind) @ rotation).astype(kind))

    def rotate(batches: Batches) -> Batches:
        for batch in batches:
            names = batch.schema.names
            yield pa.RecordBatch.from_arrays([turn(batch[n]) if n in columns else batch[n] for n in names], names)

    return table.mapInArrow(rotate, table.schema) if columns else table
