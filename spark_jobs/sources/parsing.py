"""Parses a table's columns by their roles, and gives each row a verdict."""

from dataclasses import dataclass

from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import DataType

from psembed.spark_jobs.sources.accounting import with_example
from psembed.spark_jobs.sources.columns import Roles
from psembed.spark_jobs.sources.node_types import look_up_types
from psembed.spark_jobs.sources.settings import SourceSettings
from psembed.spark_jobs.sources.table import Table
from psembed.spark_jobs.sources.times import Period, parse_time
from psembed.spark_jobs.sources.values import id_verdict, parse_weight, weight_verdict


@dataclass(frozen=True)
class RowParser:
    """What all the tables of one read have in common."""

    settings: SourceSettings
    period: Period
    src_id: DataType
    dst_id: DataType
    types: tuple[str, str] | None
    nodes: DataFrame | None

    def parse(self, table: Table, roles: Roles) -> DataFrame:
        """Every row, with the columns of an edge, `verdict` and `example`, and `spelling` beside any `time`."""
        settings = self.settings
        values = {
            "src": F.col(roles.src.key).cast(self.src_id),
            "dst": F.col(roles.dst.key).cast(self.dst_id),
            "weight": parse_weight(table.name, roles.weight, settings.decimal_comma) if roles.weight else F.lit(1.0),
        }
        # The first verdict counts, so a row outside the period is left out whatever its ids and weight.
        verdicts = [F.col("verdict")] if table.text else []
        if roles.time:
            values["time"], values["spelling"] = parse_time(table.name, roles.time, settings.time_format)
            verdicts.append(self.period.verdict())
        verdicts += [id_verdict("src", self.src_id), id_verdict("dst", self.dst_id)]
        if roles.weight:
            verdicts.append(weight_verdict(roles.weight, settings.decimal_comma))

        if types := self.types or (self.nodes is None and table.types):
            values |= {"src_type": F.lit(types[0]), "dst_type": F.lit(types[1])}
        elif roles.src_type and roles.dst_type:
            values["src_type"] = F.expr(f"nullif(trim(cast({roles.src_type.key} as string)), '')")
            values["dst_type"] = F.expr(f"nullif(trim(cast({roles.dst_type.key} as string)), '')")
        rows, columns = table.frame.withColumns(values), list(values)
        if self.nodes is not None:
            rows = look_up_types(rows, self.nodes, settings.sequences)
            columns += ["src_type", "dst_type"]
        if "src_type" in columns:
            verdicts.append(F.expr("case when src_type is null or dst_type is null then 'untyped_node' end"))
        rows = rows.withColumn("verdict", F.coalesce(*verdicts))

        if table.text:
            shown, file = F.col("line"), F.col("file")
        else:
            cells = ", ".join(
                f"coalesce(cast({field.key} as string), 'null')" for field in vars(roles).values() if field
            )
            shown, file = F.expr(f"concat_ws(',', {cells})"), F.lit(table.name)
        return with_example(rows, shown, file).select(*columns, "verdict", "example")
