"""Turns events into edges between consecutive items."""

from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F


def link_events(events: DataFrame) -> DataFrame:
    """Replace `src`, the owner of a sequence, with the item before `dst` in it: null for the first.

    An edge has the weight and time of its later event. Events of one instant go in order of id, so that
    partitioning changes nothing, and `tied` marks the edges between them.
    """
    order = Window.partitionBy("src").orderBy("time", "dst", "weight")
    linked = {"src": F.lag("dst").over(order), "tied": F.lag("time").over(order) == F.col("time")}
    if "dst_type" in events.columns:
        linked["src_type"] = F.lag("dst_type").over(order)
    return events.withColumns(linked)
