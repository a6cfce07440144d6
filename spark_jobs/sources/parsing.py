"""Parses a table's columns by their roles in an edge, and gives each row a verdict."""

from dataclasses import replace

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import DataType

from psembed.spark_jobs.sources.accounting import with_verdict
from psembed.spark_jobs.sources.columns import Roles
from psembed.spark_jobs.sources.node_types import given_types
from psembed.spark_jobs.sources.settings import SourceSettings
from psembed.spark_jobs.sources.table import Table
from psembed.spark_jobs.sources.times import Period, parse_time
from psembed.spark_jobs.sources.values import id_verdict, parse_weight, weight_verdict


def parse_edges(
    table: Table, roles: Roles, settings: SourceSettings, ids: dict[str, DataType], nodes: DataFrame | None
) -> DataFrame:
    """Every row, with the columns of an edge, and `spelling` beside any `time`. `ids` has the type of each end."""
    values = {end: F.col(getattr(roles, end).key).cast(kind) for end, kind in ids.items()}
    values["weight"] = parse_weight(table.name, roles.weight, settings.decimal_comma) if roles.weight else F.lit(1.0)
    verdicts = [id_verdict(end, kind) for end, kind in ids.items()]
    if roles.time:  # the first verdict counts, so a row outside the period is left out whatever its ids and weight
        values["time"], values["spelling"] = parse_time(table.name, roles.time, settings.time_format)
        verdicts.insert(0, Period.of(settings).verdict())
    if roles.weight:
        verdicts.append(weight_verdict(roles.weight, settings.decimal_comma))
    if nodes is not None:
        for end in ("dst",) if settings.sequences else ids:
            found = values[end].cast("string") == F.col("node")
            table = replace(
                table, frame=table.frame.join(nodes.toDF("node", f"{end}_type"), found, "left").drop("node")
            )
        values |= {"src_type": F.col("dst_type" if settings.sequences else "src_type"), "dst_type": F.col("dst_type")}
    elif types := given_types(settings) or table.types:
        values |= {"src_type": F.lit(types[0]), "dst_type": F.lit(types[1])}
    elif roles.src_type and roles.dst_type:
        values["src_type"] = F.expr(f"nullif(trim(cast({roles.src_type.key} as string)), '')")
        values["dst_type"] = F.expr(f"nullif(trim(cast({roles.dst_type.key} as string)), '')")
    if "src_type" in values:
        verdicts.append(F.expr("case when src_type is null or dst_type is null then 'untyped_node' end"))
    return with_verdict(table, values, verdicts, [field for field in vars(roles).values() if field])
