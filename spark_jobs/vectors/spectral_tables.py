"""`spectral`'s starting rows from the nodes' ids, and its vectors by those ids."""

import numpy as np
from pyspark.sql import functions as F

from psembed.psserver.client.product import neighbour_means
from psembed.psserver.client.slices import SlicesClient
from psembed.psserver.kernels.hashing import uniform_rows
from psembed.spark_jobs.engine.task_tables import TaskTable
from psembed.spark_jobs.engine.tasks import Batches, TierLink, run_on_partitions
from psembed.spark_jobs.graph.numbering import Nodes, key_hash
from psembed.spark_jobs.vectors.export import VECTOR, Rows, model_tables, smoothed


def load_start(nodes: Nodes, link: TierLink, store: str, seed: int) -> None:
    """A node's row depends on its id and the seed alone, so a graph that changes little gets similar vectors."""

    def load(batches: Batches) -> None:
        with link.connect() as tier:
            slices = SlicesClient(tier, store)
            for batch in batches:
                rows = uniform_rows(seed, batch["hash"].to_numpy(), slices.dim)
                slices.write(batch["index"].to_numpy(), np.stack([rows, rows], axis=1), np.ones((len(rows), 2)))

    run_on_partitions(nodes.table.select("index", key_hash(F.col("key"), nodes.typed).alias("hash")), load)


def tables(nodes: Nodes, link: TierLink, store: str, graph: str, length: float) -> tuple[TaskTable, TaskTable]:
    """As `model_tables`. A vector is the direction of U plus its neighbours' mean."""

    def vector(rows: Rows) -> np.ndarray:
        assert rows.graph
        return smoothed(rows.u, neighbour_means(rows.graph, rows.slices, rows.nodes, v=0), 1, length)

    return model_tables(nodes, link, store, {"vector": (VECTOR, vector)}, {}, graph)
