"""Dense indexes for nodes: by type, then by falling expected visits, then by a hash of the id."""

from collections import Counter
from dataclasses import dataclass
from itertools import accumulate

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from psembed.errors import require
from psembed.psserver.specs import MAX_NODES
from psembed.spark_jobs.engine.tasks import ROWS_FOR_A_CORE, number_array, partitions_for

MAX_TYPES = 256
_PARTITION_SHIFT = 33  # monotonically_increasing_id is (partition << 33) + row


def node_key(id_column: str, type_column: str | None) -> Column:
    """A node is its id, or in a typed graph the struct (type, id)."""
    if type_column is None:
        return F.col(id_column)
    return F.struct(F.col(type_column).alias("type"), F.col(id_column).alias("id"))


def key_hash(key: Column, typed: bool) -> Column:
    """The same for an id whether its column is text or any kind of integer."""
    return F.xxhash64(key["type"], key["id"].cast("string")) if typed else F.xxhash64(key.cast("string"))


@dataclass
class Nodes:
    """`table` has a row a node: `key`, `index`, `fingerprint`, and whatever else the caller put in."""

    table: DataFrame
    typed: bool
    count: int
    by_type: dict[str, int]  # in the order of the indexes; empty if untyped
    left_out: int
    fingerprint: int  # of all nodes, their edges and their order
    _cached: DataFrame

    @property
    def key_columns(self) -> list[Column]:
        """`id`, and `type` if there is one, as users see them."""
        key = F.col("key")
        return [key["id"].alias("id"), key["type"].alias("type")] if self.typed else [key.alias("id")]

    @property
    def type_sizes(self) -> list[int]:
        return list(self.by_type.values()) or [self.count]

    def release(self) -> None:
        self._cached.unpersist()


def number_nodes(nodes: DataFrame, typed: bool, rows: int) -> Nodes:
    """Number the rows of `nodes`, which has `key`, `fingerprint` and `visits`. Null visits leave a node out.

    `rows` is a rough bound on their number. The order is total, so the indexes depend on the graph alone, and
    a lost partition is recomputed as it was.
    """
    key, left_out = F.col("key"), F.col("visits").isNull()
    kind = key["type"] if typed else F.lit("")
    # Rounded, because the last bits of a sum depend on the order of its terms.
    rarity = F.rint(F.greatest(-F.log("visits"), F.lit(-1000)) * 1e6).cast("long")
    order = [left_out, kind, rarity, key_hash(key, typed), key]
    ranked = (
        nodes.repartitionByRange(partitions_for(nodes.sparkSession, rows, least_each=ROWS_FOR_A_CORE), *order)
        .sortWithinPartitions(*order)
        .withColumn("rank", F.monotonically_increasing_id())
        .persist()
    )
    partition = F.shiftright("rank", _PARTITION_SHIFT).cast("int")
    pieces = (
        ranked.groupBy(partition.alias("partition"), kind.alias("kind"))
        .agg(
            F.count("*").alias("all"),
            F.count("visits").alias("numbered"),
            F.bit_xor(F.xxhash64(key_hash(key, typed), "fingerprint", rarity)).alias("hash"),
        )
        .collect()
    )
    sizes, by_type, fingerprint = Counter[int](), Counter[str](), 0
    for piece in sorted(pieces, key=lambda piece: piece.kind):
        sizes[piece.partition] += piece.numbered
        by_type[piece.kind] += piece.numbered
        fingerprint ^= piece.hash
    count = sizes.total()
    require(count <= MAX_NODES, f"the graph has {count:,} nodes, and the limit is {MAX_NODES:,}")
    require(len(by_type) <= MAX_TYPES, f"the graph has {len(by_type):,} node types, and the limit is {MAX_TYPES}")
    firsts = accumulate((sizes[k] for k in range(max(sizes, default=0))), initial=0)
    first = number_array(firsts)[partition]
    index = (first + F.col("rank").bitwiseAND(2**_PARTITION_SHIFT - 1)).cast("int")
    table = ranked.where(~left_out).withColumn("index", index).drop("rank")
    left = sum(piece["all"] for piece in pieces) - count
    return Nodes(table, typed, count, dict(+by_type) if typed else {}, left, fingerprint, ranked)
