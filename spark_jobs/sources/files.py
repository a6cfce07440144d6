"""Finds the files behind a path and reads their first bytes, on any file system that Hadoop knows."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, TypeVar
from urllib.parse import unquote

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrameReader, SparkSession

from psembed.errors import InputError
from psembed.spark_jobs.sources.failures import explained

T = TypeVar("T")
HEAD_BYTES = 1 << 16
_AT_ONCE = 16
_MANY_PATHS = 8
_GLOB_CHARACTER = re.compile(r"[\\*?\[\]{}]")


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
    matches: list[str]  # the files and folders that it matches
    files: list[str]
    base: str  # the folder below which `key=value` folders are partitions
    partitions: dict[str, set[str]]

    def reader(self, spark: SparkSession) -> DataFrameReader:
        """A reader that skips no file, whatever the session's defaults."""
        nesting = {"basePath": self.base} if self.partitions else {"recursiveFileLookup": "true"}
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
            pattern = base = self.qualified(os.path.expanduser(argument))
            matches = [base]
            if self._is_there(base):
                pattern = literal(base)
            elif matches := self.glob(pattern):
                base = "/".join(takewhile(lambda part: not _GLOB_CHARACTER.search(part), pattern.split("/")))
            else:
                raise InputError(f"{argument}: there is no such file or folder")
            found = self.spark.read.load(pattern, "binaryFile", recursiveFileLookup="true").inputFiles()
        files = sorted(unquote(uri).replace(":///", ":/", 1) for uri in found)  # as Hadoop prints a path
        return Listing(short_name(argument), pattern, matches, files, base, _partitions(base, files))

    def qualified(self, argument: str) -> str:
        path = self._path(argument)
        return path.getFileSystem(self._conf).makeQualified(path).toString()

    def _is_there(self, file: str) -> bool:
        path = self._path(file)
        return path.getFileSystem(self._conf).exists(path)

    def glob(self, pattern: str) -> list[str]:
        path = self._path(pattern)
        return [status.getPath().toString() for status in path.getFileSystem(self._conf).globStatus(path) or ()]

    def exists(self, file: str) -> bool:
        """False too where access is denied, as it may be above the folder that the user named."""
        try:
            return self._is_there(file)
        except (Py4JJavaError, PySparkException) as error:
            if not re.search("AccessDenied|AccessControl|403", str(getattr(error, "java_exception", error))):
                raise
            return False

    def head(self, file: str) -> bytes:
        """The first HEAD_BYTES of a file, decompressed if its extension names a codec."""
        with explained(file, any_failure=True), closing(self._open(self._conf, self._path(file))) as stream:
            return bytes(stream.readNBytes(HEAD_BYTES))

    def parquet_footer(self, file: str) -> bytes:
        path = self._path(file)
        system = path.getFileSystem(self._conf)
        with explained(file, any_failure=True), closing(system.open(path)) as stream:
            size = system.getFileStatus(path).getLen()
            stream.seek(max(size - 8, 0))
            length = min(int.from_bytes(stream.readNBytes(4), "little") + 8, size)
            stream.seek(size - length)
            return bytes(stream.readNBytes(length))

    @staticmethod
    def each(ask: Callable[[str], T], paths: Sequence[str]) -> Iterator[tuple[str, T]]:
        """Each path with its answer. A few are asked for at once, and only those are held."""
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            for start in range(0, len(paths), _AT_ONCE):
                batch = paths[start : start + _AT_ONCE]
                yield from zip(batch, (pool.map if len(paths) > _MANY_PATHS else map)(ask, batch), strict=True)


def _partitions(base: str, files: list[str]) -> dict[str, set[str]]:
    """The values of each key of `key=value` folders, if all files lie in such folders and nowhere else."""
    paths = {tuple(folder.partition("=") for folder in file[len(base) :].split("/")[1:-1]) for file in files}
    nestings = {tuple(key if equals else "" for key, equals, _ in path) for path in paths}
    keys = nestings.pop() if len(nestings) == 1 else ()
    return {key: {path[level][2] for path in paths} for level, key in enumerate(keys) if all(keys)}
