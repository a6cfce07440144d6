"""HOPE's vectors and state as tables by the user's ids, and a start from an earlier run's."""

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from psembed.learning.hope.series import Stores
from psembed.learning.hope.svd import Factors, start_from
from psembed.psserver.client.slices import SlicesClient
from psembed.spark_jobs.engine.tasks import Batches, TierLink, run_on_partitions
from psembed.spark_jobs.graph.numbering import Nodes
from psembed.spark_jobs.refresh.retention import text_key
from psembed.spark_jobs.vectors.columns import binary_column, binary_matrix, vector_column
from psembed.spark_jobs.vectors.export import with_rows

ROLES = {"vector": "node", "source": "source", "target": "target"}


def embeddings(nodes: Nodes, link: TierLink, store: str, factors: Factors) -> DataFrame:
    """`vector` is the sum of `source` and `target`, since either may be zero."""

    def make(rows: np.ndarray, *_: object) -> list[pa.Array]:
        source, target = factors.vectors(rows)
        return [vector_column(matrix) for matrix in (source + target, source, target)]

    keys, added = nodes.table.select(*nodes.key_columns, "index"), ", ".join(f"{name} array<float>" for name in ROLES)
    return with_rows(keys, link, store, added, make).drop("index")


def state(nodes: Nodes, link: TierLink, store: str, factors: Factors) -> DataFrame:
    """`v` is the target vector."""

    def make(rows: np.ndarray, *_: object) -> list[pa.Array]:
        return [binary_column(factors.vectors(rows)[1])]

    keys = nodes.table.select(*nodes.key_columns, "fingerprint", "index")
    return with_rows(keys, link, store, "v binary", make).drop("index")


def load_targets(previous: DataFrame, nodes: Nodes, link: TierLink, stores: Stores) -> None:
    def load(batches: Batches) -> None:
        with link.connect() as tier:
            slices = [SlicesClient(tier, store) for store in stores]
            for batch in batches:
                start_from(slices, batch["index"].to_numpy(), binary_matrix(batch["v"]))

    own = nodes.table.select(*nodes.key_columns, "index")
    both = own.select(text_key(own), "index").join(previous.select(text_key(previous), "v"), "text_key")
    run_on_partitions(both.select("index", "v"), load)
