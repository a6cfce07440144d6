"""`psembed warm-up`: one tiny job, whose compiled kernels and loaded classes are kept for later ones."""

import logging
import tempfile
from pathlib import Path

from psembed.pipeline.embedding.flow import make_run
from psembed.pipeline.embedding.ingest import Request
from psembed.pipeline.settings.algorithms import load_settings
from psembed.spark_jobs.engine import class_archive
from psembed.spark_jobs.engine.session import SHORT_LIFE, start_spark

log = logging.getLogger(__name__)

NODES = 100


def warm_up(verbose: bool) -> None:
    with class_archive.recording() as flags, tempfile.TemporaryDirectory(prefix="psembed-") as scratch:
        edges, spark = Path(scratch, "ring.csv"), start_spark(2, verbose=verbose, flags=[*flags, SHORT_LIFE])
        edges.write_text("src,dst\n" + "".join(f"n{node},n{(node + 1) % NODES}\n" for node in range(NODES)))
        make_run(spark, Request("run", [str(edges)]), Path(scratch, "out"), load_settings({}))
        log.info("saving Spark's classes in %s, which takes about a minute", class_archive.ARCHIVE)
