"""Pushing a graph's adjacency lists to the tier, and counting them there."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from psembed.errors import TierError
from psembed.psserver.client.graph import GraphClient, push_lists
from psembed.psserver.specs import MAX_PARTITIONS
from psembed.psserver.wire.tier_pb2 import GraphSpec, StoreSpec
from psembed.spark_jobs.engine.tasks import Batches, TierLink, partitions_for, run_on_partitions
from psembed.spark_jobs.graph.build import Graph

PARTITIONS_PER_SERVER = 4  # so that a server which joins has a share to take


def graph_spec(graph: Graph, servers: int, replicas: int) -> StoreSpec:
    return spread(GraphSpec(nodes=graph.nodes.count, entries=graph.entries, weighted=graph.weighted), servers, replicas)


def spread(shape: GraphSpec, servers: int, replicas: int) -> StoreSpec:
    return StoreSpec(partitions=min(servers * PARTITIONS_PER_SERVER, MAX_PARTITIONS), replicas=replicas, graph=shape)


def push_graph(graph: Graph, link: TierLink, store: str) -> None:
    nodes = graph.nodes.table
    # Both joins have the same table on the right, which Spark then prepares once.
    one, two = (
        nodes.select("key", "index", "sink").toDF(end, f"{end}_index", f"{end}_sink") for end in ("key", "other")
    )
    entries = (
        f"struct({own}_index as node, {far}_index as neighbour, if({own}_sink, {entering}, {leaving}) as weight)"
        for own, far, leaving, entering in (
            ("key", "other", "outward", "inward"),
            ("other", "key", "inward", "outward"),
        )
    )
    lists = (
        graph.links.join(one, "key")
        .join(two, "other")
        .selectExpr(f"inline(array({', '.join(entries)}))")
        .where("weight is not null")
        .repartition(partitions_for(nodes.sparkSession, graph.entries), "node")
        .sortWithinPartitions(F.expr("shiftleft(bigint(node), 32) + neighbour"))  # one number takes a radix sort
    )
    push_tables(nodes.select("index", "degree", "sink"), lists, link, store)


def push_tables(degrees: DataFrame, lists: DataFrame, link: TierLink, store: str) -> None:
    """`degrees` has (node, length of its list, whether it is a sink), and `lists` the columns of `push_lists`."""

    def push_degrees(batches: Batches) -> None:
        with link.connect() as tier:
            client = GraphClient(tier, store)
            for batch in batches:
                client.push_degrees(*(column.to_numpy(zero_copy_only=False) for column in batch.columns))

    def push_entries(batches: Batches) -> None:
        with link.connect() as tier:
            push_lists(GraphClient(tier, store), ([column.to_numpy() for column in batch.columns] for batch in batches))

    run_on_partitions(degrees, push_degrees)
    run_on_partitions(lists, push_entries)
    seal(link, store)


def seal(link: TierLink, store: str) -> None:
    """Open a graph to queries, if the servers hold all that its spec promised."""
    with link.connect() as tier:
        shape, counted = tier.routes(store).store.spec.graph, GraphClient(tier, store).seal()
    if counted != (shape.nodes, shape.entries):
        raise TierError(
            f"the servers counted {counted[0]:,} nodes and {counted[1]:,} list entries, "
            f"and Spark {shape.nodes:,} and {shape.entries:,}; did the input change during the run?"
        )
