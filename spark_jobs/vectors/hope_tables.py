"""HOPE's vectors and state as tables by the user's ids, and a start from an earlier run's."""

from collections.abc import Callable

import numpy as np
from pyspark.sql import DataFrame

from psembed.learning.hope.series import Stores
from psembed.learning.hope.svd import Factors, start_from
from psembed.psserver.client.slices import SlicesClient
from psembed.spark_jobs.engine.task_tables import TaskTable
from psembed.spark_jobs.engine.tasks import Batches, TierLink, run_on_partitions
from psembed.spark_jobs.graph.numbering import Nodes
from psembed.spark_jobs.refresh.retention import text_key
from psembed.spark_jobs.vectors.columns import binary_matrix
from psembed.spark_jobs.vectors.export import BYTES, VECTOR, Rows, model_tables

ROLES = {"vector": "node", "source": "source", "target": "target"}


def tables(nodes: Nodes, link: TierLink, store: str, factors: Factors) -> tuple[TaskTable, TaskTable]:
    """The vectors and the state. `vector` is the sum of `source` and `target`, since either may be zero."""

    def side(*numbers: int) -> Callable[[Rows], np.ndarray]:
        return lambda rows: np.take(factors.vectors(rows.stored[0]), numbers, axis=0).sum(axis=0)

    roles = {"vector": (VECTOR, side(0, 1)), "source": (VECTOR, side(0)), "target": (VECTOR, side(1))}
    vectors, state = model_tables(nodes, link, store, roles, {"v": (BYTES, side(1))})
    return vectors.drop("index"), state


def load_targets(previous: DataFrame, nodes: Nodes, link: TierLink, stores: Stores) -> None:
    def load(batches: Batches) -> None:
        with link.connect() as tier:
            slices = [SlicesClient(tier, store) for store in stores]
            for batch in batches:
                start_from(slices, batch["index"].to_numpy(), binary_matrix(batch["v"]))

    own = nodes.table.select(*nodes.key_columns, "index")
    both = own.select(text_key(own), "index").join(previous.select(text_key(previous), "v"), "text_key")
    run_on_partitions(both.select("index", "v"), load)
