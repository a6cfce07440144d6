"""`split`: an input as edges to train on and edges to evaluate with."""

import logging
from collections.abc import Sequence

from pyspark.sql import Observation, SparkSession
from pyspark.sql import functions as F

from psembed.errors import require
from psembed.pipeline.algorithms.registry import ALGORITHMS
from psembed.pipeline.evaluate import SplitOptions
from psembed.pipeline.settings import Settings
from psembed.spark_jobs.engine.executors import check_shared
from psembed.spark_jobs.engine.hadoop import locate
from psembed.spark_jobs.engine.parquet import write_tables
from psembed.spark_jobs.graph.build import with_half_life
from psembed.spark_jobs.graph.holdout import mark_split
from psembed.spark_jobs.sources.edges import read_edges

log = logging.getLogger(__name__)


def split_edges(spark: SparkSession, edges: Sequence[str], options: SplitOptions, settings: Settings) -> dict[str, int]:
    """Write `train` and `test` in a new folder, as Parquet that needs no flag of the input to be read."""
    out = locate(spark, options.out)
    share = options.test_share
    require(not out.names(), f"{out} exists; name a new folder")
    table = read_edges(spark, edges, settings, ALGORITHMS[settings.algorithm].reads_ratings)
    counts = {}
    directed = (options.directed or settings.directed) and not table.symmetric
    marked = mark_split(with_half_life(table, settings), share, directed, options.seed).persist()
    try:
        for line in table.understood:
            log.info(line)
        out.make_folder()
        check_shared(spark, out)
        for name, wanted in (("test", "held_out"), ("train", "not held_out")):
            seen = Observation()
            rows = marked.where(wanted).drop("held_out").observe(seen, F.count("*").alias("rows"))
            write_tables({out / name: rows}, floats=False)
            counts[name] = seen.get["rows"]
            require(counts[name], f"{table.name} has no edge to spare for {name}ing at --test-share {share}")
    except BaseException:
        for name in ("test", "train"):
            (out / name).remove()
        raise
    finally:
        marked.unpersist()
        table.release()
    log.info(
        "wrote %s rows to %s, and %s to %s", f"{counts['train']:,}", out / "train", f"{counts['test']:,}", out / "test"
    )
    return counts
