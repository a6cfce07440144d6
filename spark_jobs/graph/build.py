"""Edge rows to a graph for walking: loops and zero weights dropped, repeats merged, nodes numbered."""

import sys
from dataclasses import dataclass
from decimal import Decimal

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from psembed.errors import InputError
from psembed.runs.report import Hub, InputSummary, RowCounts
from psembed.spark_jobs.engine.tasks import partitions_for
from psembed.spark_jobs.graph.numbering import Nodes, key_hash, node_key, number_nodes
from psembed.spark_jobs.sources.edges import EdgeTable

MERGES = {"sum": F.sum, "max": F.max, "mean": F.avg}
HUBS_SHOWN = 3


@dataclass
class Graph:
    """`nodes.table` also has `sink`, and `degree`: the length of the node's list on the tier."""

    nodes: Nodes
    # One row for two nodes that a row of the input joins: `key`, `other`, and the merged weights of the edges
    # `outward` and `inward`, null where there is none.
    links: DataFrame
    directed: bool
    weighted: bool  # false if all edges weigh the same
    edges: int
    entries: int
    summary: InputSummary

    @property
    def pairs(self) -> DataFrame:
        """Each link as each of its ends sees it."""
        return _from_both_ends(self.links)

    def release(self) -> None:
        self.nodes.release()
        self.links.unpersist()


def build_graph(table: EdgeTable, directed: bool, repeats: str, power: float = 1) -> Graph:
    """An edge's weight is that of its merged repeats, to a `power` of at most 1."""
    directed = directed and not table.symmetric
    links = _links(table, directed, repeats, power).persist()
    edge = F.xxhash64(
        key_hash(F.col("other"), table.typed),
        *(F.coalesce(F.col(name), F.lit(0)).cast("float") for name in ("outward", "inward")),
    )
    linked = F.coalesce("outward", "inward").isNotNull()
    out_degree, sink = F.count("outward"), (F.count("outward") == 0) & (F.count("inward") > 0)
    per_node = (
        _from_both_ends(links)
        .groupBy("key")
        .agg(
            # A node that nothing points to is still visited by the walks that start from it.
            F.when(F.bool_or(linked), F.coalesce(F.sum("inward"), F.lit(sys.float_info.min))).alias("visits"),
            F.bit_xor(F.when(linked, edge)).alias("fingerprint"),
            sink.alias("sink"),
            F.when(sink, F.count("inward")).otherwise(out_degree).alias("degree"),
            F.count_if(linked).alias("neighbours"),
            F.min("outward").alias("lightest"),
            F.max("outward").alias("heaviest"),
            F.sum("loops").alias("loops"),
            F.sum("zeros").alias("zeros"),
        )
    )
    aggregates = {
        "entries": F.sum("degree"),
        "arcs": F.sum(F.when(~F.col("sink"), F.col("degree"))),
        "sinks": F.count_if("sink"),
        "lightest": F.min("lightest"),
        "heaviest": F.max("heaviest"),
        "loops": F.sum("loops"),
        "zeros": F.sum("zeros"),
    }
    nodes = number_nodes(per_node, table.typed, table.rows_kept, aggregates)
    edges, loops, zeros = nodes.total("arcs") // (1 if directed else 2), nodes.total("loops"), nodes.total("zeros")
    weights = {piece[name] for piece in nodes.pieces for name in ("lightest", "heaviest")} - {None}
    if not edges:
        nodes.release()
        links.unpersist()
        raise InputError(f"{table.name}: no edge is left, after {loops:,} self loops and {zeros:,} zero weights")
    dropped = {
        why: count for why, count in (table.dropped | {"self_loop": loops, "zero_weight": zeros}).items() if count
    }
    summary = InputSummary(
        nodes=nodes.count,
        edges=edges,
        directed=directed,
        weighted=len(weights) > 1,
        node_types=nodes.by_type,
        nodes_left_out=nodes.left_out,
        sinks=nodes.total("sinks"),
        hubs=_hubs(nodes),
        degrees=_degrees(nodes),
        rows=RowCounts(
            read=table.rows_read, used=edges, merged=table.rows_kept - loops - zeros - edges, dropped=dropped
        ),
    )
    return Graph(nodes, links, directed, summary.weighted, edges, nodes.total("entries"), summary)


def _links(table: EdgeTable, directed: bool, repeats: str, power: float) -> DataFrame:
    src, dst = (node_key(end, f"{end}_type" if table.typed else None) for end in ("src", "dst"))
    ends = [F.least(src, dst).alias("key"), F.greatest(src, dst).alias("other"), (src <= dst).alias("forward")]
    forward, weight, loop = F.col("forward"), F.col("weight"), F.col("key") == F.col("other")

    def merged(wanted: Column) -> Column:
        total = MERGES[repeats](F.when(wanted & ~loop & (weight > 0), weight))
        return F.when(total > sys.float_info.max, sys.float_info.max).otherwise(total) ** power

    return (
        table.rows.select(*ends, "weight")
        .repartition(partitions_for(table.rows.sparkSession, table.rows_kept), "key", "other")
        .groupBy("key", "other")
        .agg(
            merged(forward if directed else F.lit(True)).alias("outward"),
            merged(~forward if directed else F.lit(True)).alias("inward"),
            F.count_if(loop).alias("loops"),
            F.count_if(~loop & (weight == 0)).alias("zeros"),
        )
    )


def _from_both_ends(links: DataFrame) -> DataFrame:
    mirrored = "other as key, key as other, inward as outward, outward as inward, 0L as loops, 0L as zeros"
    return links.selectExpr(f"inline(array(struct(key, other, outward, inward, loops, zeros), struct({mirrored})))")


def _hubs(nodes: Nodes) -> list[Hub]:
    """The nodes with the most neighbours."""
    largest = nodes.table.select(*nodes.key_columns, "neighbours").orderBy(F.desc("neighbours"), "id")
    hubs = [row.asDict() for row in largest.take(HUBS_SHOWN)]
    return [Hub(**hub | {"id": int(hub["id"])} if isinstance(hub["id"], Decimal) else hub) for hub in hubs]


def _degrees(nodes: Nodes) -> list[dict[str, int]]:
    """How many nodes have 1, 2 to 3, 4 to 7 neighbours, and so on."""
    counts = {row[0]: row[1] for row in nodes.table.groupBy(F.length(F.bin("neighbours"))).count().collect()}
    return [{"from": 2 ** (n - 1), "to": 2**n - 1, "nodes": counts.get(n, 0)} for n in range(1, max(counts) + 1)]
