"""The warm start: the previous run's rows go back onto the slices by id, and each node's change is measured."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from psembed.learning.skipgram.recipe import Recipe
from psembed.psserver.arrays import blocks
from psembed.psserver.client.graph import GraphClient
from psembed.psserver.client.product import neighbour_means
from psembed.psserver.client.slices import SlicesClient
from psembed.psserver.specs import FIRST_HISTORY
from psembed.runs.storage.places import Place
from psembed.spark_jobs.engine.parquet import read_parquet, write_parquet
from psembed.spark_jobs.engine.tasks import Batches, TierLink, run_on_partitions
from psembed.spark_jobs.graph.numbering import Nodes
from psembed.spark_jobs.refresh.retention import text_key
from psembed.spark_jobs.vectors.columns import binary_matrix
from psembed.spark_jobs.vectors.export import STATE_COLUMNS, STATE_FIELDS, push_rows, state_columns


@dataclass(frozen=True)
class WarmStart:
    state: DataFrame  # the previous run's
    scratch: Place  # a folder that every executor can reach
    salt: int  # for this refresh's seeds


class Changes(NamedTuple):
    """A node's need of training is its change squared, times its degree over the mean degree."""

    table: DataFrame  # `index` and `need` of the nodes that are new or have changed
    nodes: int
    mean_need: float  # over all nodes, so from 0 to 1


def measure_change(now: np.ndarray, then: np.ndarray, recipe: Recipe) -> np.ndarray:
    """From 0 to 1, given each node's mean of neighbours in both graphs, by the same vectors.

    Means see what a count of edges does not: that new neighbours who are like the old ones change little.
    """
    lengths = np.hypot(np.linalg.norm(now, axis=1), np.linalg.norm(then, axis=1))
    distance = np.linalg.norm(now - then, axis=1) / lengths.clip(1e-30)
    return ((distance - recipe.unchanged) / (recipe.replaced - recipe.unchanged)).clip(0, 1).astype(np.float32)


def restarted(
    graph: GraphClient, slices: SlicesClient, nodes: np.ndarray, change: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The nodes' values and histories, drawn toward their neighbours' mean and a fresh history by change squared."""
    values, history = slices.read(nodes)
    means = np.stack([neighbour_means(graph, slices, nodes, *factors) for factors in ((1, 0), (0, 1))], axis=1)
    pull = change[:, None] ** 2
    return values + pull[:, :, None] * (means - values), history * (FIRST_HISTORY / history) ** pull


def load_previous(
    previous: WarmStart, nodes: Nodes, link: TierLink, graph: str, store: str, recipe: Recipe
) -> Changes | None:
    """Load the slices in `store`. None if the two graphs have no node in common, and nothing was loaded."""

    def forgetting(history: np.ndarray) -> np.ndarray:
        return FIRST_HISTORY + (history - FIRST_HISTORY) * (1 - recipe.forgotten)

    facts = "index", "fingerprint", "degree"
    own, state = nodes.table.select(*nodes.key_columns, *facts), previous.state
    near = F.col("near") if "near" in state.columns else F.lit(None).cast("binary")
    old = state.select(text_key(state), *STATE_COLUMNS, near.alias("near"), F.col("fingerprint").alias("then"))
    both = own.select(text_key(own), *facts).join(old, "text_key", "left").drop("text_key").persist()
    try:
        if not push_rows(both.where("u is not null").select("index", *STATE_COLUMNS), link, store, forgetting):
            return None
        # Stored before any is pushed: a task that ran again would else measure against half-restarted rows.
        folder = previous.scratch / "changes"
        folder.remove()
        write_parquet(_changed_rows(both, link, graph, store, recipe), folder)
    finally:
        both.unpersist()
    rows = read_parquet(own.sparkSession, folder)
    count = push_rows(rows, link, store)
    with link.connect() as tier:
        mean_degree = tier.routes(graph).store.spec.graph.entries / nodes.count
    need = F.col("change") ** 2 * F.col("degree") / mean_degree
    table = rows.select("index", need.cast("float").alias("need"))
    total = sum(run_on_partitions(table, lambda batches: sum(batch[1].to_numpy().sum() for batch in batches)))
    # Rounded, so that it is the same in a resumed run, whatever the order of the sum.
    return Changes(table, count, float(f"{total / nodes.count:.3g}"))


def _changed_rows(both: DataFrame, link: TierLink, graph_store: str, store: str, recipe: Recipe) -> DataFrame:
    assumed = F.when(F.col("u").isNull(), 1).when(F.col("then") != F.col("fingerprint"), recipe.unmeasured_change)

    def find(batches: Batches) -> Batches:
        with link.connect() as tier:
            graph, slices = GraphClient(tier, graph_store), SlicesClient(tier, store)
            for batch in (whole[block] for whole in batches for block in blocks(len(whole), 2 * slices.dim)):
                nodes, change = batch["index"].to_numpy(), batch["change"].to_numpy().copy()
                if (known := batch["near"].is_valid().to_numpy(zero_copy_only=False)).any():
                    then = binary_matrix(batch["near"].drop_null(), np.float16).astype(np.float32)
                    change[known] = measure_change(neighbour_means(graph, slices, nodes[known]), then, recipe)
                if (kept := change > 0).any():
                    rows = state_columns(*restarted(graph, slices, nodes[kept], change[kept]))
                    columns = [pa.array(nodes[kept]), pa.array(change[kept]), batch["degree"].filter(kept), *rows]
                    yield pa.RecordBatch.from_arrays(columns, ["index", "change", "degree", *STATE_COLUMNS])

    differing = both.withColumn("change", assumed.cast("float")).where("change is not null")
    columns = differing.selectExpr("index", "change", "degree", "near")
    return columns.mapInArrow(find, f"index int, change float, degree long, {STATE_FIELDS}")
