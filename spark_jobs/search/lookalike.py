"""The nodes most like a seed set.

A node's score is its mean similarity to the seeds, less its mean similarity to all the nodes of their type. That is
one dot product with the difference of two means, so two passes give the exact ranking and no index is needed.
"""

import logging

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from psembed.errors import require
from psembed.psserver.arrays import unit_rows
from psembed.spark_jobs.engine.tasks import Batches, run_on_partitions
from psembed.spark_jobs.vectors.columns import float_matrix
from psembed.spark_jobs.vectors.run_vectors import RunVectors

log = logging.getLogger(__name__)


def lookalikes(vectors: RunVectors, seeds: DataFrame, of: str | None, among: str | None, top: int) -> DataFrame:
    """`id`, `type` if there is one, and `score`, best first. `seeds` is as `read_id_list` gives it."""
    cosine = vectors.metric == "cosine"

    def marked(nodes: DataFrame) -> DataFrame:
        joined = nodes.join(seeds, F.col("id").cast("string") == F.col("seed"), "left")
        is_seed = F.col("seed").isNotNull() & F.col("type").eqNullSafe(F.lit(of))
        return joined.select("id", "type", vectors.whole.alias("vector"), is_seed.alias("is_seed"))

    if vectors.typed and of is None:
        listed = [row[0] for row in seeds.select("type").distinct().take(2) if row[0] is not None]
        require(len(listed) < 2, f"the seeds are of several types, such as {' and '.join(listed)}; pass --type")
        of = listed[0] if listed else vectors.type_of(seeds.toDF("seed", "listed"), "seed", "the seeds", "--type")
    seeds = seeds.where(F.coalesce(F.col("type") == F.lit(of), F.lit(True))).selectExpr("id as seed").distinct()
    rows = marked(vectors.nodes(of)).select("vector", "is_seed")
    parts = run_on_partitions(rows, lambda batches: sum(_sums(batch, cosine) for batch in batches))
    of_seeds, of_all = np.asarray(sum(parts))
    _report_seeds(vectors, seeds, of, int(of_seeds[-1]))
    direction = (of_seeds[:-1] / of_seeds[-1] - of_all[:-1] / of_all[-1]).astype(np.float32)

    def score(batches: Batches) -> Batches:
        for batch in batches:
            yield batch.select(["id", "type"]).append_column("score", pa.array(_matrix(batch, cosine) @ direction))

    candidates = marked(vectors.present(among or of)).where("not is_seed")
    scored = candidates.mapInArrow(score, candidates.select("id", "type", F.lit(0).cast("float").alias("score")).schema)
    best = scored.orderBy(F.desc("score"), "id").limit(top)
    return best if vectors.typed else best.drop("type")


def _matrix(batch: pa.RecordBatch, cosine: bool) -> np.ndarray:
    matrix = float_matrix(batch["vector"])
    return unit_rows(matrix) if cosine else matrix


def _sums(batch: pa.RecordBatch, cosine: bool) -> np.ndarray:
    """The sum of the seeds' vectors and that of all, each followed by its count."""
    shares = np.stack([batch["is_seed"].to_numpy(zero_copy_only=False), np.ones(len(batch))])
    return np.column_stack([shares @ _matrix(batch, cosine), shares.sum(axis=1)])


def _report_seeds(vectors: RunVectors, seeds: DataFrame, node_type: str | None, known: int) -> None:
    given, note = seeds.count(), ""
    if known < given:
        ids = vectors.nodes(node_type).select(F.col("id").cast("string").alias("seed"))
        shown = ", ".join(repr(row[0][:60]) for row in seeds.join(ids, "seed", "left_anti").take(3))
        require(known, f"{vectors.name} knows none of the {given:,} seeds (such as {shown}); give one id a line")
        note = f", and {given - known:,} unknown ones left out (such as {shown})"
    log.info("seeds: %s used%s", f"{known:,}", note)
