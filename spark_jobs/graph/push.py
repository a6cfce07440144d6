"""Pushing a graph's adjacency lists to the tier, and counting them there."""

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from psembed.errors import TierError
from psembed.learning.graph.lists import BucketLists
from psembed.psserver.client.graph import GraphClient, push_lists
from psembed.psserver.specs import MAX_PARTITIONS
from psembed.psserver.wire.tier_pb2 import GraphSpec, StoreSpec
from psembed.spark_jobs.engine import bundles
from psembed.spark_jobs.engine.tasks import Batches, TierLink, arrow_schema, run_on_partitions
from psembed.spark_jobs.graph.build import Graph

PARTITIONS_PER_SERVER = 4  # so that a server which joins has a share to take
_NODES = pa.schema({"key": pa.int64(), "index": pa.int32(), "sink": pa.int8()})


def graph_spec(graph: Graph, servers: int, replicas: int) -> StoreSpec:
    return spread(GraphSpec(nodes=graph.nodes.count, entries=graph.entries, weighted=graph.weighted), servers, replicas)


def spread(shape: GraphSpec, servers: int, replicas: int) -> StoreSpec:
    return StoreSpec(partitions=min(servers * PARTITIONS_PER_SERVER, MAX_PARTITIONS), replicas=replicas, graph=shape)


def push_graph(graph: Graph, link: TierLink, store: str) -> None:
    """Two shuffles of bundles: see `learning.graph.lists`. Each bucket's nodes come first in both."""
    buckets, count, links = graph.links.buckets, graph.nodes.count, graph.links.schema(graph.weighted)
    mirrored = links.set(1, pa.field("neighbour", pa.int32()))
    fields = bundles.bundle_schema(mirrored, _NODES)
    schema = arrow_schema(fields)

    def deal_nodes(batches: Batches) -> Batches:
        for nodes in bundles.in_groups(batches):
            yield pa.RecordBatch.from_pydict(bundles.bundled(nodes, buckets, bundles.FIRST_PART))

    def mirror(batches: Batches) -> Batches:
        for groups in bundles.by_bucket(batches):
            lists = BucketLists(bundles.unbundled(nodes := next(groups), _NODES))
            yield from bundles.padded(nodes.select(["bucket", "part", *_NODES.names]), schema)
            for group in groups:
                rows = lists.mirrored(bundles.unbundled(group, links))
                parts = rows["neighbour"].to_numpy().astype(np.int64) * bundles.PARTS // count
                yield from bundles.padded(bundles.bundled(rows, buckets, parts), schema)

    def push(batches: Batches) -> None:
        with link.connect() as tier:
            client = GraphClient(tier, store)
            for groups in bundles.by_bucket(batches):
                lists = BucketLists(bundles.unbundled(next(groups), _NODES))
                for group in groups:
                    client.push_entries(*lists.entries(bundles.unbundled(group, mirrored)))

    _push_degrees(graph.nodes.table.select("index", "degree", "sink"), link, store)
    nodes = graph.nodes.table.selectExpr("hash as key", "`index`", "tinyint(sink) as sink")
    own = nodes.mapInArrow(deal_nodes, bundles.bundle_schema(_NODES))
    both = own.unionByName(graph.links.bundles(graph.weighted), allowMissingColumns=True)
    run_on_partitions(bundles.shuffled(bundles.shuffled(both, buckets).mapInArrow(mirror, fields), buckets), push)
    seal(link, store)


def push_tables(degrees: DataFrame, lists: DataFrame, link: TierLink, store: str) -> None:
    """`degrees` has (node, length of its list, whether it is a sink), and `lists` the columns of `push_lists`."""

    def push(batches: Batches) -> None:
        with link.connect() as tier:
            push_lists(GraphClient(tier, store), ([column.to_numpy() for column in batch.columns] for batch in batches))

    _push_degrees(degrees, link, store)
    run_on_partitions(lists, push)
    seal(link, store)


def _push_degrees(degrees: DataFrame, link: TierLink, store: str) -> None:
    def push(batches: Batches) -> None:
        with link.connect() as tier:
            client = GraphClient(tier, store)
            for rows in bundles.in_groups(batches):
                client.push_degrees(*(column.to_numpy() for column in rows.columns))

    run_on_partitions(degrees, push)


def seal(link: TierLink, store: str) -> None:
    """Open a graph to queries, if the servers hold all that its spec promised."""
    with link.connect() as tier:
        shape, counted = tier.routes(store).store.spec.graph, GraphClient(tier, store).seal()
    if counted != (shape.nodes, shape.entries):
        raise TierError(
            f"the servers counted {counted[0]:,} nodes and {counted[1]:,} list entries, "
            f"and Spark {shape.nodes:,} and {shape.entries:,}; did the input change during the run?"
        )
