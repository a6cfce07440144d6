"""The process from which local Spark forks its Python workers: PySpark's own, with the imports done once.

It is not in `engine`, which imports PySpark before `main` could choose where from.
"""

import gc
import os
import re
import sys
from importlib import import_module

from psembed.psserver.machine import tune_malloc_for_tables

# None of these opens a channel or runs a kernel, so they are safe to fork.
PRELOADED = (
    "pyspark.worker",
    "pandas",
    "psembed.spark_jobs.training.rounds",
    "psembed.spark_jobs.graph.build",
    "psembed.spark_jobs.graph.push",
    "psembed.spark_jobs.graph.stored",
    "pyarrow.acero",
)
_SPARK_ARCHIVE = re.compile(r"/(pyspark|py4j-[^/]*|spark-core[^/]*)\.(zip|jar)$")


def main() -> None:
    # Spark puts archives of PySpark's source first on the path. Python would compile them in every worker, and
    # read their listings again before every task. The installed package is the same, and is compiled.
    sys.path[:] = [entry for entry in sys.path if not _SPARK_ARCHIVE.search(entry)]
    sys.path_importer_cache.clear()
    tune_malloc_for_tables()
    gc.disable()
    for name in PRELOADED:
        import_module(name)
    import_module("psembed.psserver.kernels").prepare()
    sys.path.insert(0, os.getcwd())  # for a caller's own modules, now that it can hide none of these
    gc.freeze()  # a worker collects after every task, and need not visit these
    gc.enable()
    import_module("pyspark.daemon").manager()


if __name__ == "__main__":
    main()
