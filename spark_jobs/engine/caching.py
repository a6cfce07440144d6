"""Caching a frame that many later plans read."""

from contextlib import ExitStack

from pyspark.sql import DataFrame

from psembed.spark_jobs.engine.tasks import is_remote


def kept(frame: DataFrame, until: ExitStack) -> DataFrame:
    """The frame's rows, cached until the stack closes, behind a plan of one node. Its shuffles run at once.

    Spark walks a cached frame's whole plan again wherever that frame is read, and such plans multiply when they nest.
    Nor does it merge the small partitions of a cached plan's last shuffle, of which a cluster has 200 by default.
    `localCheckpoint` would cut the plan too, but could not recompute a lost executor's rows. Spark Connect
    cannot cut it.
    """
    if is_remote(frame.sparkSession):
        until.callback(frame.persist().unpersist)
        return frame
    spark, java = frame.sparkSession, frame._jdf
    rows = spark._jsparkSession.internalCreateDataFrame(java.queryExecution().toRdd(), java.schema(), False)
    cached = DataFrame(rows, spark).persist()
    until.callback(cached.unpersist)
    return cached
