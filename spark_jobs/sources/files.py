"""Finds the files behind a path and reads their first bytes, on any file system that Hadoop knows."""

import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

from pyspark.sql import DataFrameReader, SparkSession

from psembed.errors import InputError
from psembed.spark_jobs.sources.failures import explained

HEAD_BYTES = 1 << 16
_HEADS_AT_ONCE = 16
_MANY_PATHS = 8
_GLOB_CHARACTER = re.compile(r"[\\*?\[\]{}]")
# These tables keep superseded rows in their data files, so only their own readers give the right rows.
_TABLE_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi"}


def short_name(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2] or path


def literal(path: str) -> str:
    """The glob that matches just this path."""
    return _GLOB_CHARACTER.sub(r"\\\g<0>", path)


@dataclass(frozen=True)
class Listing:
    """The data files that one argument names."""

    name: str
    pattern: str  # the argument, as Spark takes it
    files: list[str]
    base: str  # the folder below which `key=value` folders are partitions
    partition_keys: tuple[str, ...]

    def reader(self, spark: SparkSession) -> DataFrameReader:
        """A reader that skips no file, whatever the session's defaults."""
        nesting = {"basePath": self.base} if self.partition_keys else {"recursiveFileLookup": "true"}
        return spark.read.options(ignoreCorruptFiles="false", ignoreMissingFiles="false", **nesting)

    def paths(self, files: Sequence[str]) -> list[str]:
        """What to give the reader for some of the files."""
        return [self.pattern] if len(files) == len(self.files) else [literal(file) for file in files]


class FileSystems:
    """Hadoop's file systems, as the session has them configured."""

    def __init__(self, spark: SparkSession) -> None:
        jvm: Any = spark._jvm
        self.spark = spark
        self._conf = spark._jsparkSession.sessionState().newHadoopConf()
        self._path = getattr(jvm, "org.apache.hadoop.fs.Path")
        self._open = getattr(jvm, "org.apache.spark.sql.execution.datasources.CodecStreams").createInputStream

    def list_all(self, arguments: Sequence[str]) -> list[Listing]:
        """List each argument, except that what a shell made of one glob is put together again.

        That keeps the column of `dt=...` folders, and spares Spark a plan for each of many part files.
        """
        siblings: dict[tuple[str, str], list[str]] = {}
        for argument in arguments:
            name = short_name(argument)
            kind = name.partition("=")[0] + "=" if "=" in name else name.partition(".")[2]
            siblings.setdefault((argument.rstrip("/").removesuffix(name), kind), []).append(argument)
        listings = []
        for (folder, kind), group in siblings.items():
            together = len(group) > (1 if kind.endswith("=") else _MANY_PATHS) and self._list_together(folder, group)
            listings += [together] if together else [self.list_one(argument) for argument in group]
        return listings

    def _list_together(self, folder: str, group: list[str]) -> Listing | None:
        """None unless one glob matches exactly these paths."""
        names = [short_name(argument) for argument in group]
        if _GLOB_CHARACTER.search("".join(group)) or re.search("[,:]", "".join(names)):
            return None
        listing = self.list_one(f"{folder}{{{','.join(names)}}}")
        found = {file[len(listing.base) + 1 :].partition("/")[0] for file in listing.files}
        if sorted(found) != sorted(names):
            return None
        return replace(listing, name=f"{names[0]} and {len(names) - 1} more")

    def list_one(self, argument: str) -> Listing:
        """List a file, a folder with all below it, or a glob."""
        if not argument:
            raise InputError("the path of an input is empty")
        with explained(argument, any_failure=True):
            path = self._path(os.path.expanduser(argument))
            system = path.getFileSystem(self._conf)
            pattern = base = system.makeQualified(path).toString()
            if system.exists(path):
                pattern = literal(base)
            elif system.globStatus(path):
                base = "/".join(takewhile(lambda part: not _GLOB_CHARACTER.search(part), pattern.split("/")))
            else:
                raise InputError(f"{argument}: there is no such file or folder")
            found = self.spark.read.load(pattern, "binaryFile", recursiveFileLookup="true").inputFiles()
            files = sorted(self._plain(uri) for uri in found)
            for log, kind in _TABLE_LOGS.items():
                if files != [base] and any(
                    system.globStatus(self._path(f"{at}/{log}")) for at in {literal(base), pattern}
                ):
                    raise InputError(f"{argument} is a {kind} table, not plain files; read it with --table or --sql")
        if not files:
            raise InputError(f"{argument} is empty, or holds only names that Spark skips: those starting with _ or .")
        return Listing(short_name(argument), pattern, files, base, _partition_keys(base, files))

    def head(self, file: str) -> bytes:
        """The first HEAD_BYTES of a file, decompressed if its extension names a codec."""
        with explained(file, any_failure=True):
            stream = self._open(self._conf, self._path(file))
            try:
                return bytes(stream.readNBytes(HEAD_BYTES))
            finally:
                stream.close()

    def heads(self, files: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        """Each file with its head. Only a few are held at a time."""
        if len(files) == 1:
            yield files[0], self.head(files[0])
            return
        with ThreadPoolExecutor(_HEADS_AT_ONCE) as pool:
            for start in range(0, len(files), _HEADS_AT_ONCE):
                batch = files[start : start + _HEADS_AT_ONCE]
                yield from zip(batch, pool.map(self.head, batch), strict=True)

    @staticmethod
    def _plain(uri: str) -> str:
        """A URI as Hadoop prints a path: not escaped, and without an empty authority."""
        return unquote(uri).replace(":///", ":/", 1)


def _partition_keys(base: str, files: list[str]) -> tuple[str, ...]:
    """The keys of the `key=value` folders, if all files lie in such folders and nowhere else."""
    nestings = {
        tuple(folder.partition("=")[0] if "=" in folder else "" for folder in file[len(base) :].split("/")[1:-1])
        for file in files
    }
    keys = nestings.pop()
    return keys if all(keys) and not nestings else ()
