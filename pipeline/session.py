"""The Spark session that the command runs on."""

import logging
import os
import shlex
import shutil
import sys
from pathlib import Path

import psutil
from pyspark.sql import SparkSession

from psembed.psserver.errors import InputError

TASK_ATTEMPTS = 4  # as on a cluster; local Spark's default is one


def start_spark(workers: int, verbose: bool = False) -> SparkSession:
    """Start local Spark with one slot a worker, or join the session that spark-submit has set up."""
    builder = SparkSession.builder.appName("psembed")
    if "PYSPARK_GATEWAY_PORT" in os.environ:
        return builder.getOrCreate()
    _require_java()
    os.environ["PYSPARK_PYTHON"] = sys.executable
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    java_options = ["-XX:+UseParallelGC", "-XX:-UsePerfData"]
    if not verbose:
        java_options.append(f"-Dlog4j2.configurationFile={Path(__file__).with_name('log4j2.properties').as_uri()}")
        for name in ("py4j", "DataFrameQueryContextLogger", "SQLQueryContextLogger"):
            logging.getLogger(name).disabled = True
    config = {
        "spark.master": f"local[{workers},{TASK_ATTEMPTS}]",
        "spark.driver.memory": f"{max(1024, psutil.virtual_memory().total // 4 >> 20)}m",
        "spark.driver.extraJavaOptions": shlex.join(java_options),
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": str(min(workers, os.cpu_count() or 1) * 2),
        "spark.sql.session.timeZone": "UTC",
        "spark.python.sql.dataFrameDebugging.enabled": "false",
    }
    return builder.config(map=dict(config)).getOrCreate()


def _require_java() -> None:
    home = os.environ.get("JAVA_HOME")
    if not shutil.which(f"{home}/bin/java" if home else "java"):
        where = f"JAVA_HOME ({home}) holds no bin/java" if home else "there is no java on the PATH"
        raise InputError(
            f"Spark needs Java 17 or later, and {where}; install it with "
            "`sudo apt-get install default-jre-headless` (Debian, Ubuntu) or `brew install openjdk@17` (macOS)"
        )
