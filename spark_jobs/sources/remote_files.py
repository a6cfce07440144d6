"""`FileSystems` for Spark Connect, where the client has no Hadoop and can only ask Spark to read."""

import os
import re
from urllib.parse import unquote

from pyspark.errors import AnalysisException
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from psembed.runs.storage.objects import scheme_of
from psembed.spark_jobs.sources.failures import explained
from psembed.spark_jobs.sources.files import HEAD_BYTES, FileSystems, literal

_LINES = 256, 8192, HEAD_BYTES + 1  # to ask for, until they fill the head


class RemoteFileSystems(FileSystems):
    def __init__(self, spark: SparkSession) -> None:
        self.spark = spark

    def qualified(self, argument: str) -> str:
        """A path with no scheme is on a disk that the cluster shares with the client, as OUT is."""
        uri = argument if scheme_of(argument) else f"file:{os.path.abspath(argument)}"
        return re.sub(r"^file:/+", "file:/", uri).rstrip("/")

    def glob(self, pattern: str) -> list[str]:
        """The matches that hold a file which Spark reads."""
        depth = pattern.count("/") + 1
        return sorted({"/".join(file.split("/")[:depth]) for file in self._files(pattern, True) or ()})

    def _is_there(self, file: str) -> bool:
        return self._files(literal(file), False) is not None

    def head(self, file: str) -> bytes:
        """By Spark's reader of text, which decompresses, and stops early."""
        with explained(file, any_failure=True):
            lines = self.spark.read.text(literal(file), lineSep="\n").where("_metadata.file_block_start = 0")
            start = lines.select(F.substring(F.col("value").cast("binary"), 1, HEAD_BYTES))
            for count in _LINES:
                found = [bytes(row[0]) for row in start.take(count)]
                if len(head := b"\n".join(found)) >= HEAD_BYTES or len(found) < count:
                    break
        # The reader drops a last \n, which in big-endian UTF-16 is half a character.
        return (head + b"\n" * (len(head) % 2))[:HEAD_BYTES]

    def parquet_footer(self, file: str) -> bytes:
        digits = ", ".join(f"hex(substring(content, {place}, 1))" for place in range(-5, -9, -1))
        length = f"int(conv(concat({digits}), 16, 10)) + 8"
        with explained(file, any_failure=True):
            whole = self.spark.read.load(literal(file), "binaryFile")
            return b"".join(row[0] for row in whole.selectExpr(f"substring(content, -({length}))").collect())

    def _files(self, pattern: str, below: bool) -> list[str] | None:
        try:
            found = self.spark.read.load(pattern, "binaryFile", recursiveFileLookup=below).inputFiles()
        except AnalysisException as error:
            if "PATH_NOT_FOUND" in str(error):
                return None
            raise
        return [unquote(uri).replace(":///", ":/", 1) for uri in found]
