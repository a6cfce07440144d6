"""The Python functions that use Spark. docs/python.md describes them."""

import psembed.spark_jobs.engine  # noqa: F401 (it refuses a Spark that is too old, before other imports fail on it)
