"""Running on Spark: its session, its tasks, and its storage."""

import re

import pyspark

from psembed.errors import require

VERSION = tuple(map(int, re.findall(r"\d+", pyspark.__version__)[:2]))
require(VERSION >= (3, 5), f"this is Spark {pyspark.__version__}, and psembed needs Spark 3.5 or later")
