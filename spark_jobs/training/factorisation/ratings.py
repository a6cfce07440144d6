"""Edge rows to ratings: repeats merged, a stable share held out, and the items numbered."""

from dataclasses import dataclass

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from psembed.errors import require
from psembed.runs.report import InputSummary, RowCounts
from psembed.spark_jobs.graph.numbering import MAX_TYPES, Nodes, key_hash, node_key, number_nodes
from psembed.spark_jobs.sources.edges import EdgeTable

DEFAULT_TYPES = {"src": "user", "dst": "item"}
MAX_RATING = 1e30  # vectors are float32
_BUCKETS = 1_000_000


@dataclass
class Ratings:
    pairs: DataFrame  # a row for each user and item: the keys `user` and `item`, `rating`, and whether it is `held` out
    items: Nodes  # its table also has `count`: the item's training ratings
    users: int
    training: int
    held_out: int
    mean: float  # and standard deviation, of the training ratings
    scale: float
    summary: InputSummary

    def by_user(self) -> DataFrame:
        """A row a user: `key`, `fingerprint`, and the standardised `ratings` as `Shard.deal` takes them."""
        items = self.items.table.select(F.col("key").alias("item"), "index", "count")
        standard = ((F.col("rating") - self.mean) / self.scale).cast("float")
        rating = F.struct(F.col("index").alias("item"), standard.alias("rating"), "held", "count")
        grouped = self.pairs.join(items, "item").groupBy(F.col("user").alias("key"))
        return grouped.agg(_fingerprint("item"), F.sort_array(F.collect_list(rating)).alias("ratings"))

    def release(self) -> None:
        self.items.release()
        self.pairs.unpersist()


def build_ratings(table: EdgeTable, holdout: float) -> Ratings:
    require(
        table.weighted,
        f"{table.name} has no ratings, which --algorithm mf needs; name their column with --weight, "
        "or use node2vec for edges that have none",
    )
    pairs = _pairs(table, holdout).persist()
    try:
        return _describe(table, pairs)
    except BaseException:
        pairs.unpersist()
        raise


def typed_rows(table: EdgeTable) -> DataFrame:
    """The rows, with sources as users and destinations as items unless they have types of their own."""
    types = {f"{end}_type": F.lit(kind) for end, kind in DEFAULT_TYPES.items()}
    return table.rows if table.typed else table.rows.withColumns(types)


def _pairs(table: EdgeTable, holdout: float) -> DataFrame:
    """A repeated rating replaces the earlier ones. Without times, repeats give their mean."""
    rows = typed_rows(table)
    merged = F.max(F.struct("time", "weight"))["weight"] if "time" in rows.columns else F.avg("weight")
    ends = node_key("src", "src_type").alias("user"), node_key("dst", "dst_type").alias("item")
    # By the ids alone, so that no seed, order of rows or later data moves a pair into or out of training.
    bucket = F.pmod(F.xxhash64(*(F.col(end)["id"].cast("string") for end in ("user", "item"))), _BUCKETS)
    return rows.groupBy(*ends).agg(merged.alias("rating")).withColumn("held", bucket < round(holdout * _BUCKETS))


def _fingerprint(other: str) -> Column:
    return F.bit_xor(F.xxhash64(key_hash(F.col(other), True), F.col("rating").cast("float"))).alias("fingerprint")


def _describe(table: EdgeTable, pairs: DataFrame) -> Ratings:
    trained = F.when(~F.col("held"), F.col("rating"))
    groups = (
        pairs.withColumn("type", F.col("user.type"))
        .rollup("type")
        .agg(
            F.count_distinct("user").alias("users"),
            F.count(trained).alias("training"),
            F.count_if("held").alias("held_out"),
            F.avg(trained).alias("mean"),
            F.stddev_pop(trained).alias("scale"),
            F.min("rating").alias("lowest"),
            F.max("rating").alias("highest"),
        )
        .take(MAX_TYPES + 2)
    )
    require(len(groups) <= MAX_TYPES + 1, f"{table.name} has more than {MAX_TYPES} types of user")
    by_type = {group.type: group for group in groups}
    whole = by_type.pop(None)
    require(whole.highest <= MAX_RATING, f"{table.name}: a rating of {whole.highest:g} is too large; rescale them")
    require(
        whole.lowest < whole.highest,
        f"{table.name}: every rating is {whole.lowest:g}, so there is nothing to predict; "
        "use node2vec for edges that have no ratings",
    )
    require(whole.scale, f"{table.name}: the ratings that --holdout leaves to train on do not differ; lower it")

    # Equal visits order the items by a hash, which spreads the popular ones over the key ranges.
    per_item = pairs.groupBy(F.col("item").alias("key")).agg(_fingerprint("user"), F.count(trained).alias("count"))
    items = number_nodes(per_item.withColumn("visits", F.lit(1)), True, table.rows_kept)
    if shared := by_type.keys() & items.by_type.keys():
        items.release()
    require(
        not shared,
        f"{table.name}: nodes of type {min(shared, default='')!r} both give and get ratings, and --algorithm mf "
        "needs them apart; pass two different types to --src-type and --dst-type",
    )
    used = whole.training + whole.held_out
    summary = InputSummary(
        nodes=whole.users + items.count,
        edges=used,
        node_types={name: by_type[name].users for name in sorted(by_type)} | items.by_type,
        rows=RowCounts(read=table.rows_read, used=used, merged=table.rows_kept - used, dropped=table.dropped),
        ratings={
            "lowest": whole.lowest,
            "highest": whole.highest,
            "mean": whole.mean,
            "deviation": whole.scale,
            "held_out": whole.held_out,
            "repeats": "latest" if "time" in table.rows.columns else "mean",
        },
    )
    return Ratings(pairs, items, whole.users, whole.training, whole.held_out, whole.mean, whole.scale, summary)
