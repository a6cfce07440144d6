"""Pushing a graph's adjacency lists to the tier, and counting them there."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa

from psembed.errors import TierError
from psembed.psserver.client import Tier
from psembed.psserver.client.graph import GraphClient
from psembed.psserver.specs import MAX_PARTITIONS
from psembed.psserver.wire.tier_pb2 import GraphSpec, StoreSpec
from psembed.runs.graph import Block
from psembed.spark_jobs.engine.tasks import TierLink, sum_on_tier
from psembed.spark_jobs.graph import Adjacencies, Linker
from psembed.spark_jobs.graph.blocks import Graph
from psembed.spark_jobs.hashing import murmur3

PARTITIONS_PER_SERVER = 4  # so that a server which joins has a share to take
SOURCE_GROUPS = 4096
NEVER = 1e-300  # the strength of a sink, since a list's weights are positive


def graph_shape(graph: Graph) -> GraphSpec:
    return GraphSpec(nodes=graph.nodes.count, entries=graph.sizes.entries, weighted=graph.sizes.weighted)


def sources_shape(graph: Graph) -> GraphSpec:
    """Of the nodes by the weight of their outward edges, from which edges are drawn. Node n is in list n % groups."""
    count = graph.nodes.count
    return GraphSpec(nodes=min(SOURCE_GROUPS, count), entries=count, weighted=True, listed=count)


def events_shape(graph: Graph) -> tuple[GraphSpec, int]:
    """Of `Linker.events`, and their fingerprint: a sum, in which repeats do not cancel."""
    linker = graph.linker

    def count(block: Block) -> np.ndarray:
        lists = linker.events(block)
        assert lists.times is not None
        hashes = murmur3(np.repeat(lists.nodes, lists.degrees), lists.neighbours, lists.times + 0.0)
        return np.array([len(hashes), hashes.sum(dtype=np.int64)])

    entries, fingerprint = np.sum(graph.blocks.each(count), axis=0).tolist()
    return GraphSpec(nodes=graph.nodes.count, entries=entries, weighted=True, timed=True), fingerprint


def spread(shape: GraphSpec, servers: int, replicas: int) -> StoreSpec:
    partitions = min(servers * PARTITIONS_PER_SERVER, MAX_PARTITIONS) if servers > 1 else 1
    return StoreSpec(partitions=partitions, replicas=replicas, graph=shape)


def push_graph(
    graph: Graph,
    link: TierLink,
    store: str,
    sources: str | None = None,
    lists_of: Callable[[Linker, Block], Adjacencies] = Linker.lists,
) -> tuple[float, ...]:
    """Also fills a store of `sources_shape`, if one is given, and returns its lists' shares of all weight.

    The servers need every degree before any entry, so a graph of several ranges takes two jobs.
    """
    linker = graph.linker
    heaviest = graph.sizes.heaviest
    groups = sources_shape(graph).nodes

    def push(degrees: bool, entries: bool, tier: Tier, block: Block) -> np.ndarray:
        lists = lists_of(linker, block)
        client = GraphClient(tier, store)
        if degrees:
            client.push_degrees(lists.nodes, lists.degrees, lists.sinks)
        if entries:
            client.push_lists(lists.nodes, lists.degrees, lists.neighbours, lists.weights, lists.times)
        if not (entries and sources):
            return np.zeros(0)
        strengths = np.add.reduceat(lists.weights / heaviest, np.cumsum(lists.degrees) - lists.degrees)
        strengths = np.where(lists.sinks, 0, strengths).clip(NEVER)
        places, own = np.divmod(lists.nodes, groups)
        client.beside(sources).push_lists(own, np.ones_like(own), lists.nodes, strengths, starts=places)
        return np.bincount(own, strengths, groups)

    def push_known_degrees(tier: Tier, nodes: pa.RecordBatch) -> None:
        """Where the nodes are cached apart from the rows, which spares a pass over those."""
        indexes, degrees, sinks = (column.to_numpy(zero_copy_only=False) for column in nodes.columns)
        GraphClient(tier, store).push_degrees(indexes, degrees.clip(1), sinks | (degrees == 0))

    if sources:
        with link.connect() as tier:
            numbers = np.arange(groups)
            sizes = (graph.nodes.count - 1 - numbers) // groups + 1
            GraphClient(tier, sources).push_degrees(numbers, sizes, np.zeros(groups))
    at_once = graph.nodes.ranges == 1
    if not at_once and lists_of is Linker.lists and graph.nodes.rows.source is not graph.blocks.bundles:
        sum_on_tier(graph.nodes.rows.select("index", "degree", "sink"), link, push_known_degrees)
    elif not at_once:
        graph.blocks.each_on_tier(link, partial(push, True, False))
    totals = np.sum(graph.blocks.each_on_tier(link, partial(push, at_once, True)), axis=0)
    seal(link, store)
    if not sources:
        return ()
    seal(link, sources)
    return tuple((totals / totals.sum()).tolist())


def seal(link: TierLink, store: str) -> None:
    """Open a graph to queries, if the servers hold all that its spec promised."""
    with link.connect() as tier:
        shape = tier.routes(store).store.spec.graph
        nodes, entries = GraphClient(tier, store).seal()
    if (nodes, entries) != (shape.nodes, shape.entries):
        raise TierError(
            f"the servers counted {nodes:,} nodes and {entries:,} list entries, "
            f"and Spark {shape.nodes:,} and {shape.entries:,}; did the input change during the run?"
        )
