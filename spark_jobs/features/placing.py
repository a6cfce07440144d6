"""What a run keeps of its features: a predictor for each type, vectors for nodes with no edge, and codes."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import DataType

from psembed.learning.features.predictor import Layer, Predictor
from psembed.spark_jobs.engine.tasks import Batches
from psembed.spark_jobs.engine.versions import (
    try_cast,
)
from psembed.spark_jobs.features.codes import NodeFeatures
from psembed.spark_jobs.vectors.columns import binary_column, binary_matrix, float_matrix, vector_column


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


def stored_codes(codes: DataFrame, embeddings: DataFrame) -> DataFrame:
    """`id` and any `type` as `embeddings` has them, and the code as the ranker reads it: `content`, in float16."""
    names = [name for name in ("id", "type") if name in embeddings.columns]
    rows = codes.withColumn("id", as_id(embeddings.schema["id"].dataType)).where("id is not null")
    rows = rows.select(*names, F.col("code").alias("content"))

    def halve(batches: Batches) -> Batches:
        for batch in batches:
            yield batch.set_column(len(names), "content", binary_column(binary_matrix(batch["content"]).astype("<f2")))

    return rows.mapInArrow(halve, rows.schema)
