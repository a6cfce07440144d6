"""From sources to their described candidates, in a search by vector and three passes over blocks of nodes.

The first pass finds each middle node's related nodes. The second follows each source's edges to its candidates. The
third brings in the candidates' vectors and counts. A block gets only the rows that its nodes name, which are bounded.
"""

from collections.abc import Callable

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from psembed.learning.ranker import candidates as search
from psembed.learning.ranker.features import COUNTS
from psembed.learning.ranker.network import Network
from psembed.learning.ranker.ordering import Ordering
from psembed.spark_jobs.engine.caching import kept
from psembed.spark_jobs.ranker.blocks import Blocks
from psembed.spark_jobs.ranker.neighbourhoods import Neighbourhoods
from psembed.spark_jobs.search.neighbours import Neighbours, Side
from psembed.spark_jobs.vectors.run_vectors import node_hash

NAMED_ROWS = 200_000  # that one block may name in another table
LISTED = 2_000_000  # entries in one block's own lists
MIDDLES = 100_000  # in one block of the first pass
CANDIDATES = 4_000_000  # of one block's sources


class Passes:
    """`sources` and `targets` are as a `Side`'s rows. `targets` are all the nodes, offered or not.

    Further columns of `sources` are passed on. `seen` has a source's `key`, and an `other` that it may not get.
    """

    def __init__(
        self, graph: Neighbourhoods, sources: DataFrame, targets: DataFrame, seen: DataFrame, top: int
    ) -> None:
        self._graph, self._top, self._columns = graph, top, targets.columns
        sources = sources.join(graph.counts.select("key", "out_degree"), "key", "left").fillna(0, "out_degree")
        self._sources = kept(sources, graph.cached)
        listed = F.coalesce(F.sum(F.least("out_degree", F.lit(search.LIST_LENGTH))), F.lit(0))
        self._count, self._listed = self._sources.agg(F.count("*"), listed).collect()[0]
        self._seen = seen.join(self._sources.select("key"), "key", "semi")
        self._nodes = targets.join(graph.counts.select("key", F.array(*COUNTS).alias("counts"), "offered"), "key")
        each = search.BY_THREE_STEPS + search.BY_POPULARITY + max(top, search.BY_VECTORS)
        self._blocks = self._blocks_for(self._listed, graph.sizes.with_inward, self._count * each / CANDIDATES)

    def near(self, dim: int, recall: float) -> DataFrame:
        """The candidates by vector, as `Neighbours` gives them."""
        queries = Side(self._sources.select(self._columns), self._count)
        offered = Side(self._nodes.where("offered").select(self._columns), max(1, self._graph.sizes.offered))
        return Neighbours(queries, offered, self._seen, dim, cosine=False).top(
            max(self._top, search.BY_VECTORS), recall
        )

    def candidates(self, near: DataFrame, reasons: bool) -> DataFrame:
        """The first two passes: a row a source, as `CandidateSearch` gives it."""
        graph, lists, sizes = self._graph, self._graph.lists, self._graph.sizes
        own, middles = (
            self._sources.join(lists.select("key", "outward", "inward"), "key", "left"),
            lists.where("in_degree > 0"),
        )
        if self._listed < 2 * sizes.with_inward:  # few sources leave many nodes unreached
            middles = middles.join(own.select(F.explode("outward.key").alias("key")), "key", "semi")
        related = self._blocks_for(sizes.inward_listed, sizes.with_outward, sizes.with_inward / MIDDLES).apply(
            search.related_nodes,
            search.RELATED_SCHEMA,
            middles.select("key", "inward"),
            F.col("inward"),
            lists.where("out_degree > 0").select("key", "outward", "out_degree"),
        )
        near = near.select(node_hash("src", "src_type").alias("key"), node_hash("dst", "dst_type").alias("other"))
        passed = [f"{field.name} {field.dataType.simpleString()}" for field in self._sources.schema]
        found = self._blocks.apply(
            search.CandidateSearch(graph.popular(search.LIST_LENGTH), graph.timed, reasons),
            ", ".join([*passed, search.CANDIDATES_SCHEMA]),
            own.join(_listed(near, "near"), "key", "left").join(_listed(self._seen, "seen"), "key", "left"),
            F.col("outward.key"),
            related.join(lists.drop("inward"), "key"),
            named_by=own,
        )
        found = kept(found, graph.cached)
        found.count()  # or both sides of the next pass would compute it
        return found

    def finish(self, work: Callable[[pa.Table, pa.Table], pa.Table], schema: str, found: DataFrame) -> DataFrame:
        """The third pass, over some of the `candidates`. `work` takes the tables that `describe` does."""
        named = F.concat("candidates", "compared", F.coalesce(F.array_distinct("reasons"), F.array()))
        return self._blocks.apply(work, schema, found, named, self._nodes)

    def top(self, network: Network, found: DataFrame) -> DataFrame:
        """`src`, `rank`, `dst`, `score` and `reason`, and a `_type` for each of the three nodes."""
        kind = self._nodes.schema["id"].dataType.simpleString()
        src, dst, reason = (f"{role} {kind}, {role}_type string" for role in ("src", "dst", "reason"))
        return self.finish(Ordering(network, self._top), f"{src}, rank int, {dst}, score float, {reason}", found)

    def _blocks_for(self, entries: float, named: int, least: float) -> Blocks:
        """For lists with so many entries, which name rows of a table. If that is small, no block can name too much."""
        per_block = NAMED_ROWS if named > NAMED_ROWS else LISTED
        return Blocks(self._sources.sparkSession, max(least, entries / per_block))


def _listed(pairs: DataFrame, name: str) -> DataFrame:
    return pairs.repartition("key").groupBy("key").agg(F.collect_list("other").alias(name))
