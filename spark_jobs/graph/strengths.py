"""The nodes by the weight of their outward edges, as a graph on the tier from which LINE draws its sources."""

import numpy as np
from pyspark.sql import functions as F

from psembed.psserver.wire.tier_pb2 import GraphSpec
from psembed.spark_jobs.engine.tasks import TierLink, partitions_for
from psembed.spark_jobs.graph.build import Graph
from psembed.spark_jobs.graph.push import push_tables

GROUPS = 4096
NEVER = 1e-300  # the strength of a sink, since a list's weights are positive


def strengths_shape(graph: Graph) -> GraphSpec:
    """Node n is in the list of the group n % groups."""
    count = graph.nodes.count
    return GraphSpec(nodes=min(GROUPS, count), entries=count, weighted=True, listed=count)


def push_strengths(graph: Graph, link: TierLink, store: str) -> tuple[float, ...]:
    """Returns each group's share of all weight."""
    nodes, groups, spark = graph.nodes, strengths_shape(graph).nodes, graph.nodes.table.sparkSession
    heaviest = float(graph.links.totals.heaviest)
    strength = F.greatest(F.sum(F.col("outward") / heaviest), F.lit(NEVER)).alias("weight")
    lists = (
        graph.links.rows()
        .groupBy("hash")
        .agg(strength)
        .join(nodes.table.select("hash", "index"), "hash")
        .select((F.col("index") % groups).alias("group"), "index", "weight")
        .repartition(partitions_for(spark, nodes.count), "group")
        .sortWithinPartitions("group", "index")
        .persist()
    )
    try:
        sizes = spark.range(0, groups, 1, 1).selectExpr("id", f"({nodes.count - 1} - id) div {groups} + 1", "false")
        push_tables(sizes, lists, link, store)
        totals = np.array([total for _, total in sorted(lists.groupBy("group").sum("weight").collect())])
    finally:
        lists.unpersist()
    return tuple((totals / totals.sum()).tolist())
