"""One pass over a table of vectors: counts of the unusable ones, and a bounded sample for the driver."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from psembed.spark_jobs.engine.tasks import Batches, run_on_partitions
from psembed.spark_jobs.graph.numbering import key_hash, node_key
from psembed.spark_jobs.vectors.columns import float_matrix

SAMPLE_NODES, SAMPLE_FLOATS = 20_000, 4_000_000
NO_NODES = np.zeros(0, np.int64)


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
        return np.searchsorted(self.hashes, hashes), np.isin(hashes, self.hashes)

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


def inspect(table: DataFrame, columns: Sequence[str], share: float, wanted: np.ndarray = NO_NODES) -> Inspection:
    """A node is drawn by the hash of its key, so two runs' samples at one share hold the same nodes."""
    typed = "type" in table.columns
    keyed = table.select(
        key_hash(node_key("id", "type" if typed else None), typed).alias("hash"),
        F.col("id").cast("string"),
        (F.col("type") if typed else F.lit(None).cast("string")).alias("type"),
        *columns,
    )

    def is_drawn(hashes: np.ndarray) -> np.ndarray:
        return hashes & 0xFFFFFFFF < share * 2**32

    def look(batches: Batches) -> tuple[np.ndarray, list[pa.RecordBatch]]:
        counts, kept = np.zeros(3, np.int64), []
        for batch in batches:
            values, hashes = np.hstack([float_matrix(batch[name]) for name in columns]), batch["hash"].to_numpy()
            counts += len(batch), (~np.isfinite(values).all(axis=1)).sum(), (~values.any(axis=1)).sum()
            kept.append(batch.filter(is_drawn(hashes) | np.isin(hashes, wanted)))
        return counts, kept

    counts, kept = zip(*run_on_partitions(keyed, look), strict=True)
    sample = pa.Table.from_batches([batch for part in kept for batch in part]).sort_by("hash")
    hashes = sample["hash"].to_numpy()
    vectors = {name: float_matrix(sample[name].combine_chunks()) for name in columns}
    rows, not_finite, zero = np.sum(counts, axis=0).tolist()
    return Inspection(rows, not_finite, zero, share, hashes, is_drawn(hashes), sample.select(["id", "type"]), vectors)
