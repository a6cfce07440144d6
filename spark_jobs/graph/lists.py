"""A graph's lists kept in Spark, for the algorithms that sweep over all of them and make no walk on them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from psembed.learning.adjacency import Block
from psembed.psserver.client.tier import Tier
from psembed.spark_jobs.engine.tasks import Batches, TierLink, partitions_for, run_on_partitions
from psembed.spark_jobs.graph.build import Graph


def mean_weight(graph: Graph) -> float:
    """Each term is divided first, so that the sum cannot overflow."""
    arcs = graph.edges * (1 if graph.directed else 2)
    least, most = graph.links.totals.lightest, graph.links.totals.heaviest
    mean = graph.links.rows().agg(F.sum(F.col("outward") / arcs)).collect()[0][0] if graph.weighted else least
    return float(min(max(mean, least), most))


def list_table(graph: Graph, unit: float = 1.0) -> DataFrame:
    """A row a node, by its index. Weights are in multiples of `unit`."""
    weights = [(F.col(name) / unit).cast("float").alias(name) for name in ("outward", "inward")]
    # Spark takes the links for far fewer than they are, and would broadcast them.
    nodes, entries = graph.nodes.table.select("hash", "index").hint("shuffle_hash"), F.col("entries")
    return (
        graph.links.rows()
        .join(nodes.toDF("hash", "node"), "hash")
        .join(nodes.toDF("other", "neighbour"), "other")
        .repartition(partitions_for(nodes.sparkSession, 2 * graph.edges), "node")
        .groupBy("node")
        .agg(F.sort_array(F.collect_list(F.struct("neighbour", *weights))).alias("entries"))
        .select("node", *(entries[name].alias(name) for name in ("neighbour", "outward", "inward")))
    )


@dataclass(frozen=True)
class SparkSweep:
    """A `Sweep` over a `list_table`, as one Spark job with a task a worker. The table is cached while it is open."""

    table: DataFrame
    link: TierLink
    workers: Callable[[], int]

    def __enter__(self) -> Self:
        self.table.persist()
        return self

    def __exit__(self, *_: object) -> None:
        self.table.unpersist()

    def __call__(self, work: Callable[[Tier, Block], Any]) -> Any:
        link = self.link

        def task(batches: Batches) -> Any:
            with link.connect() as tier:
                return sum(work(tier, _block(batch)) for batch in batches)

        return sum(run_on_partitions(self.table.coalesce(self.workers()), task))


def _block(batch: pa.RecordBatch) -> Block:
    lists = (column.flatten().to_numpy() for column in batch.columns[1:])
    return Block(batch[0].to_numpy(), batch[1].value_lengths().to_numpy(), *lists)
