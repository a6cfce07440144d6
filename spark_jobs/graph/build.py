"""Edge rows to a graph for walking: loops and zero weights dropped, repeats merged, nodes numbered."""

from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
from pyspark.sql import functions as F

from psembed.errors import InputError, require
from psembed.learning.graph.merging import Totals
from psembed.runs.report import Hub, InputSummary, RowCounts
from psembed.spark_jobs.graph.links import Links, merge_links
from psembed.spark_jobs.graph.numbering import Nodes, number_nodes
from psembed.spark_jobs.sources.edges import EdgeTable

MERGES = {"sum": F.sum, "max": F.max, "mean": F.avg}  # as `--repeats` names them
SALTS = 8  # among a billion ids, two share a 64-bit hash once in 37 tries


@dataclass
class Graph:
    """`nodes.table` also has `sink`, `degree` (the length of the node's list on the tier), and `hash`: see `Links`."""

    nodes: Nodes
    links: Links
    directed: bool
    weighted: bool  # false if all edges weigh the same
    edges: int
    entries: int
    summary: InputSummary
    _cached: ExitStack

    def release(self) -> None:
        self._cached.close()


def build_graph(table: EdgeTable, directed: bool, repeats: str, power: float = 1) -> Graph:
    """An edge's weight is that of its merged repeats, to a `power` of at most 1."""
    directed = directed and not table.symmetric
    with ExitStack() as cached:
        for salt in range(SALTS):
            links = merge_links(table, directed, repeats, power, salt, cached)
            if not links.totals.collisions:
                break
            cached.close()
        else:
            raise InputError(f"{table.name}: some ids have the same hash under every seed; change one of them")
        totals = links.totals
        edges, loops, zeros = totals.arcs // (1 if directed else 2), totals.loops // 2, totals.zeros // 2
        require(edges, f"{table.name}: no edge is left, after {loops:,} self loops and {zeros:,} zero weights")
        nodes = number_nodes(links.nodes, table.typed, table.rows_kept)
        cached.callback(nodes.release)
        dropped = table.dropped | {"self_loop": loops, "zero_weight": zeros}
        summary = InputSummary(
            nodes=nodes.count,
            edges=edges,
            directed=directed,
            weighted=totals.lightest < totals.heaviest,
            node_types=nodes.by_type,
            nodes_left_out=nodes.left_out,
            sinks=totals.sinks,
            hubs=[Hub.model_validate(links.names.parsed(name) | {"neighbours": -most}) for most, name in totals.hubs],
            degrees=_degrees(totals),
            rows=RowCounts(
                read=table.rows_read,
                used=edges,
                merged=table.rows_kept - loops - zeros - edges,
                dropped={why: count for why, count in dropped.items() if count},
            ),
        )
        return Graph(nodes, links, directed, summary.weighted, edges, totals.entries, summary, cached.pop_all())


def _degrees(totals: Totals) -> list[dict[str, int]]:
    """How many nodes have 1, 2 to 3, 4 to 7 neighbours, and so on."""
    counts = np.trim_zeros(totals.degrees[1:], "b").tolist()
    return [{"from": 2**n, "to": 2 ** (n + 1) - 1, "nodes": count} for n, count in enumerate(counts)]
