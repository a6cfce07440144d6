"""`spectral`'s starting rows from the nodes' ids, and its vectors by those ids."""

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from psembed.psserver.client.slices import SlicesClient, U
from psembed.psserver.kernels.hashing import uniform_rows
from psembed.spark_jobs.engine.tasks import Batches, TierLink, run_on_partitions
from psembed.spark_jobs.graph.numbering import Nodes, key_hash
from psembed.spark_jobs.vectors.columns import vector_column
from psembed.spark_jobs.vectors.export import smoothed, with_rows


def load_start(nodes: Nodes, link: TierLink, store: str, seed: int) -> None:
    """A node's row depends on its id and the seed alone, so a graph that changes little gets similar vectors."""

    def load(batches: Batches) -> None:
        with link.connect() as tier:
            slices = SlicesClient(tier, store)
            for batch in batches:
                rows = uniform_rows(seed, batch["hash"].to_numpy(), slices.dim)
                slices.write(batch["index"].to_numpy(), np.stack([rows, rows], axis=1), np.ones((len(rows), 2)))

    run_on_partitions(nodes.table.select("index", key_hash(F.col("key"), nodes.typed).alias("hash")), load)


def embeddings(nodes: Nodes, link: TierLink, store: str, graph: str, length: float) -> DataFrame:
    """With `index`. A vector is the direction of U plus its neighbours' mean."""

    def make(values: np.ndarray, _: np.ndarray, near: np.ndarray | None) -> list[pa.Array]:
        assert near is not None
        return [vector_column(smoothed(values[:, U], near, 1, length))]

    keys = nodes.table.select(*nodes.key_columns, "index")
    return with_rows(keys, link, store, "vector array<float>", make, graph, v=0)
