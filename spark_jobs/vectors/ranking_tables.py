"""A ranking run's vectors and state as tables by the user's ids."""

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, FloatType, StructField, StructType

from psembed.learning.ranking.vectors import ROLES, published
from psembed.psserver.arrays import blocks, unit_rows
from psembed.psserver.client.slices import SlicesClient
from psembed.spark_jobs.engine.tasks import Batches, TierLink
from psembed.spark_jobs.graph.interactions import Interactions
from psembed.spark_jobs.graph.numbering import Nodes
from psembed.spark_jobs.vectors.columns import binary_column, vector_column
from psembed.spark_jobs.vectors.export import with_rows


def roles(data: Interactions) -> dict[str, str]:
    """One column serves where a filter by type keeps the sources out of the candidates."""
    return {"vector": ROLES["vector"]} if data.sides_are_types else ROLES


def embeddings(data: Interactions, link: TierLink, store: str, popularity: float, doubt: float) -> DataFrame:
    nodes, sides, names = data.graph.nodes, data.targets if data.two_sided else None, list(roles(data))
    keys = nodes.table.select(*nodes.key_columns).schema
    schema = StructType([*keys, *(StructField(name, ArrayType(FloatType())) for name in names)])

    def pull(batches: Batches) -> Batches:
        with link.connect() as tier:
            slices = SlicesClient(tier, store)
            for batch in (whole[block] for whole in batches for block in blocks(len(whole), 2 * slices.dim)):
                index, trust, bias = (column.to_numpy() for column in batch.columns[-3:])
                vectors = published(slices.read(index)[0][:, 0], trust, bias, sides.holds(index) if sides else None)
                columns = [*batch.columns[:-3], *(vector_column(vectors[name]) for name in names)]
                yield pa.RecordBatch.from_arrays(columns, schema.names)

    trust = 1 / (1 + doubt / F.sqrt("degree"))
    bias = popularity * F.log1p(F.col("visits") / data.mean_weight)
    return nodes.table.select(*nodes.key_columns, "index", trust.alias("trust"), bias.alias("bias")).mapInArrow(
        pull, schema
    )


def state(nodes: Nodes, link: TierLink, store: str) -> DataFrame:
    """`u` is the node's direction, with a zero in place of the last column."""

    def make(rows: np.ndarray, *_: object) -> list[pa.Array]:
        return [binary_column(unit_rows(rows[:, 0]))]

    keys = nodes.table.select(*nodes.key_columns, "fingerprint", "index")
    return with_rows(keys, link, store, "u binary", make).drop("index")
