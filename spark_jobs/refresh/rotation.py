"""Rotating freshly trained vectors onto an earlier run's space, which changes no length and no dot product."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from psembed.spark_jobs.engine.task_tables import AnyTable, Columns, as_task_table
from psembed.spark_jobs.engine.tasks import Batches
from psembed.spark_jobs.vectors.columns import binary_column, binary_matrix, float_matrix, vector_column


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
