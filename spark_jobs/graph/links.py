"""A graph's merged edges, in bundles by the bucket of one end. `learning.graph.merging` explains the words."""

import pickle
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import DataType, IntegralType, StringType

from psembed.learning.graph.merging import Merger, Totals, both_ends
from psembed.spark_jobs.engine import bundles
from psembed.spark_jobs.engine.caching import kept
from psembed.spark_jobs.engine.tasks import ROWS_FOR_A_CORE, Batches, arrow_schema, partitions_for
from psembed.spark_jobs.graph.numbering import key_hash, node_key
from psembed.spark_jobs.sources.edges import EdgeTable

_NODE_FIELDS = "hash long, visits double, fingerprint long, sink boolean, degree long, neighbours long"


@dataclass(frozen=True)
class Names:
    """A node's id and type as one value: an integer if it is one, or else bytes, with a type in hex before a colon."""

    id_type: DataType
    typed: bool

    @property
    def spark_type(self) -> str:
        return "long" if isinstance(self.id_type, IntegralType) and not self.typed else "binary"

    def of(self, end: str) -> Column:
        name = F.concat_ws(":", F.hex(f"{end}_type"), F.col(end).cast("string")) if self.typed else F.col(end)
        return name.cast("long") if self.spark_type == "long" else name.cast("string").cast("binary")

    @property
    def key(self) -> Column:
        """The `node_key`, from the column `name`."""
        name = F.col("name") if self.spark_type == "long" else F.col("name").cast("string")
        if not self.typed:
            return name.cast(self.id_type)
        kind = F.unhex(F.substring_index(name, ":", 1)).cast("string")
        own = F.substr(name, F.instr(name, ":") + 1).cast(self.id_type)
        return F.struct(kind.alias("type"), own.alias("id"))

    def parsed(self, name: bytes | int) -> dict[str, str | int]:
        """`id`, and `type` if there is one."""
        if isinstance(name, int):
            return {"id": name}
        kind, own = name.decode(errors="replace").split(":", 1) if self.typed else ("", name.decode(errors="replace"))
        found: dict[str, str | int] = {"id": own if isinstance(self.id_type, StringType) else int(own)}
        return found | ({"type": bytes.fromhex(kind).decode(errors="replace")} if self.typed else {})


@dataclass(frozen=True)
class Links:
    """Each link is there twice: as each of its two nodes sees it."""

    cached: DataFrame  # each row is a bundle of links, or a node, or the `totals` of a bucket
    buckets: int
    directed: bool
    names: Names
    totals: Totals

    def schema(self, weights: bool = True) -> pa.Schema:
        return _link_schema(self.directed, weights)

    def bundles(self, weights: bool = True) -> DataFrame:
        return self.cached.where("bucket is not null").select("bucket", "part", *self.schema(weights).names)

    @property
    def nodes(self) -> DataFrame:
        """A node's `key` is as `node_key` makes it. Its key in the links is called `hash` here."""
        figures = [field.split()[0] for field in _NODE_FIELDS.split(",")]
        return self.cached.where("hash is not null").select(self.names.key.alias("key"), *figures)

    def rows(self) -> DataFrame:
        """`hash`, `other`, `outward` and `inward`, with a Spark row for each link."""
        schema = self.schema()

        def unbundle(batches: Batches) -> Batches:
            for batch in batches:
                yield from bundles.unbundled(batch, schema).to_batches()

        weights = ", ".join(f"{name} double" for name in schema.names[2:])
        rows = self.bundles().mapInArrow(unbundle, f"key long, other long, {weights}")
        return rows.selectExpr("key as hash", "other", "outward", f"{schema.names[-1]} as inward")


def merge_links(table: EdgeTable, directed: bool, repeats: str, power: float, salt: int, until: ExitStack) -> Links:
    """With a `salt` other than 0, the keys are not `key_hash`'s: for a graph in which two names share one of those."""
    names = Names(table.rows.schema["src"].dataType, table.typed)
    buckets = partitions_for(table.rows.sparkSession, 2 * table.rows_kept, least_each=2 * ROWS_FOR_A_CORE)
    ends = arrow_schema(f"key long, other long, name {names.spark_type}, weight double")
    fields = f"{bundles.bundle_schema(_link_schema(directed))}, name {names.spark_type}, {_NODE_FIELDS}, totals binary"
    merged = arrow_schema(fields)

    def key(end: str) -> Column:
        plain = key_hash(node_key(end, f"{end}_type" if table.typed else None), table.typed)
        return (F.xxhash64(F.lit(salt), names.of(end)) if salt else plain).alias(end)

    def deal(batches: Batches) -> Batches:
        for rows in bundles.in_groups(batches):
            both = both_ends(rows).cast(ends)
            columns = bundles.bundled(both, buckets, _part_of(both["other"].to_numpy()))
            yield pa.RecordBatch.from_pydict({n: columns[n] for n in ("bucket", "part", *bundles.bundle_fields(ends))})

    def merge(batches: Batches) -> Batches:
        for groups in bundles.by_bucket(batches):
            merger = Merger(directed, repeats, power)
            for group in groups:
                links = merger.links(bundles.unbundled(group, ends))
                yield from bundles.padded(bundles.bundled(links, buckets, group["part"][0].as_py()), merged)
            nodes, totals = merger.nodes()
            yield from bundles.padded(nodes, merged)
            yield from bundles.padded({"totals": pa.array([pickle.dumps(totals)])}, merged)

    named = (names.of(end).alias(f"{end}_name") for end in ("src", "dst"))
    dealt = table.rows.select(key("src"), key("dst"), *named, F.col("weight").cast("double"))
    gathered = bundles.shuffled(dealt.mapInArrow(deal, bundles.bundle_schema(ends)), buckets)
    cached = kept(gathered.mapInArrow(merge, fields), until)
    found = cached.where("totals is not null").select("totals").collect()
    return Links(cached, buckets, directed, names, sum((pickle.loads(row[0]) for row in found), Totals()))


def _link_schema(directed: bool, weights: bool = True) -> pa.Schema:
    sides = ["outward", "inward"] if directed else ["outward"] * weights
    return pa.schema({"key": pa.int64(), "other": pa.int64()} | dict.fromkeys(sides, pa.float64()))


def _part_of(keys: np.ndarray) -> np.ndarray:
    return keys >> 40 & bundles.PARTS - 1
