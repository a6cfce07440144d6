"""The report's sample of the vectors: a map in two dimensions, and some nodes' nearest."""

import numpy as np

from psembed.psserver.arrays import unit_rows
from psembed.runs.report import NamedNode, Sample, SampledNode
from psembed.spark_jobs.refresh.inspection import Inspection

MAPPED, QUERIES, NEAREST = 1000, 8, 5


def describe_sample(seen: Inspection, metric: str) -> Sample:
    """The nodes are those with the lowest hashes, so that a refresh's report shows the same nodes as the last one's."""
    matrix, names = seen.vectors["vector"][seen.drawn].astype(np.float64), seen.names.filter(seen.drawn)
    rows, types = unit_rows(matrix) if metric == "cosine" else matrix, names["type"].to_numpy()
    centred = rows[:MAPPED] - rows[:MAPPED].mean(axis=0)
    plane, axes = np.zeros((len(centred), 2)), np.linalg.svd(centred, full_matrices=False)[2][:2]
    plane[:, : len(axes)] = centred @ axes.T
    mapped = zip(names[:MAPPED].to_pylist(), plane.round(4).tolist(), strict=True)

    def nearest(row: int) -> list[NamedNode]:
        scores = rows @ rows[row]
        ranked = np.argsort(-scores, kind="stable")
        best = ranked[(ranked != row) & (types[ranked] == types[row])][:NEAREST]
        return [
            NamedNode(**names.slice(other, 1).to_pylist()[0], score=round(float(scores[other]), 4)) for other in best
        ]

    return Sample(
        size=len(rows),
        map=[NamedNode(**name, x=x, y=y) for name, (x, y) in mapped],
        neighbours=[SampledNode(**name, nearest=nearest(row)) for row, name in enumerate(names[:QUERIES].to_pylist())],
    )
