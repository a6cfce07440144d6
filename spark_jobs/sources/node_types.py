"""Gives each end of an edge its type, and notices ids that need one."""

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from psembed.errors import InputError
from psembed.spark_jobs.sources import names
from psembed.spark_jobs.sources.columns import by_name, column_list
from psembed.spark_jobs.sources.failures import explained
from psembed.spark_jobs.sources.inputs import open_inputs
from psembed.spark_jobs.sources.settings import SourceSettings
from psembed.spark_jobs.sources.table import Table
from psembed.spark_jobs.sources.values import check_id_type


def given_types(settings: SourceSettings) -> tuple[str, str] | None:
    """The types that the flags give to all sources and all destinations."""
    if settings.nodes and (settings.src_type or settings.dst_type):
        raise InputError("give node types either with --nodes or with --src-type and --dst-type, not both")
    if settings.sequences:  # both ends of an edge come from the dst column
        return (settings.dst_type, settings.dst_type) if settings.dst_type else None
    if settings.src_type and settings.dst_type:
        return settings.src_type, settings.dst_type
    if settings.src_type or settings.dst_type:
        raise InputError("--src-type and --dst-type go together; pass both")
    return None


def read_node_types(spark: SparkSession, path: str, encoding: str) -> DataFrame:
    """One row a node, with the strings `node` and `type`. A row that lacks either gives no type."""
    first, *others = (_pairs(t) for t in open_inputs(spark, [path], SourceSettings(header=True, encoding=encoding)))
    for other in others:
        first = first.union(other)
    nodes = first.groupBy("node").agg(F.min("type").alias("type"), F.max("type").alias("other"))
    with explained(path):
        clashes = nodes.where("type != other").take(1)
    if clashes:
        node, one, other = clashes[0]
        raise InputError(
            f"{path}: node {node!r} is both {one!r} and {other!r}; where types share ids, "
            "use --src-type and --dst-type, or src_type and dst_type columns in the edges"
        )
    return nodes.select("node", "type")


def _pairs(table: Table) -> DataFrame:
    node = by_name(table, names.NODES, "a table that has only one", table.fields)
    kind = by_name(table, names.NODE_TYPES, "a table that has only one", table.fields)
    if not (node and kind):
        raise InputError(f"{table.name}: --nodes needs columns named node and type, and found {column_list(table)}")
    check_id_type(table.name, node.name, node.type)
    frame = table.frame.where("verdict is null") if table.text else table.frame
    pairs = frame.selectExpr(f"cast({node.key} as string) as node", f"cast({kind.key} as string) as type")
    return pairs.where("node is not null and trim(type) != ''")


def look_up_types(rows: DataFrame, nodes: DataFrame, sequences: bool) -> DataFrame:
    """Add `src_type` and `dst_type`, null for a node that the table lacks."""
    for end in ("dst",) if sequences else ("src", "dst"):
        known = nodes.toDF("node", f"{end}_type")
        rows = rows.join(known, F.col(end).cast("string") == F.col("node"), "left").drop("node")
    return rows.withColumn("src_type", F.col("dst_type")) if sequences else rows


def refuse_shared_ids(name: str, rows: DataFrame, source: str, destination: str) -> None:
    """Refuse to merge, say, user 42 with item 42."""
    if shared := rows.select("src").intersect(rows.select("dst")).take(1):
        raise InputError(
            f"{name}: id {shared[0][0]!r} occurs in both {source} and {destination}; pass "
            f"--src-type {names.stem(source)} --dst-type {names.stem(destination)} to keep them apart, "
            "or the same type twice if they are one node"
        )
