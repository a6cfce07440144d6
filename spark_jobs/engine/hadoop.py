"""Files and folders on any file system that Hadoop knows, reached through Spark's JVM."""

import re
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import Column, SparkSession
from pyspark.sql import functions as F

from psembed.errors import InputError, require
from psembed.runs.storage.places import LocalPlace, Place
from psembed.spark_jobs.engine.parquet import literal_path

# On these, an object appears whole when it is closed, and a rename is a copy and a delete.
_OBJECT_STORES = {"s3", "s3a", "s3n", "gs", "oss", "cosn"}


@dataclass(frozen=True)
class HadoopPlace(Place):
    _spark: Any
    _files: Any  # org.apache.hadoop.fs.FileSystem
    _path: Any

    def __str__(self) -> str:
        return self.uri

    @property
    def uri(self) -> str:
        return self._path.toString()

    def __truediv__(self, name: str) -> Self:
        return type(self)(self._spark, self._files, self._path.suffix(f"/{name}"))

    def exists(self) -> bool:
        return self._files.exists(self._path)

    def names(self) -> list[str]:
        return [found.getPath().getName() for found in self._files.listStatus(self._path)] if self.exists() else []

    def sizes(self) -> dict[str, int]:
        sizes, listing = {}, self._files.listFiles(self._path, True) if self.exists() else None
        while listing and listing.hasNext():
            file = listing.next()
            sizes[self._below(file.getPath().toString())] = file.getLen()
        return sizes

    def checksums(self, paths: list[str]) -> dict[str, int]:
        """On the executors. Spark gives no row for an empty file."""
        return self._by_file("binaryFile", paths, F.first(F.crc32("content")))

    def row_counts(self, paths: list[str]) -> dict[str, int]:
        return self._by_file("parquet", paths, F.count("*"))

    def _by_file(self, form: str, paths: list[str], value: Column) -> dict[str, int]:
        if not paths:
            return {}
        reader = self._spark.read.format(form)
        reader = reader.schema("unused int") if form == "parquet" else reader  # the tables' columns differ
        files = reader.load([literal_path(self / path) for path in paths]).groupBy("_metadata.file_path").agg(value)
        try:
            return dict.fromkeys(paths, 0) | {self._below(unquote(uri)): found for uri, found in files.collect()}
        except (Py4JJavaError, PySparkException) as error:
            if corrupt := re.search(r"Checksum error: \S+|\S+ is not a Parquet file", str(error)):
                raise InputError(corrupt[0]) from None
            raise

    def _below(self, uri: str) -> str:
        """A file's path from this folder. Hadoop spells a URI's scheme and authority in several ways."""
        return re.sub(r"^[^:/]+:(//[^/]*)?", "", uri).removeprefix(self._path.toUri().getPath()).lstrip("/")

    def read(self) -> bytes:
        with closing(self._files.open(self._path)) as stream:
            return bytes(stream.readAllBytes())

    def replace(self, text: str) -> None:
        draft = self._path.getParent().suffix(f"/.{uuid.uuid4().hex}") if self._renames else self._path
        with closing(self._files.create(draft, True)) as stream:
            stream.write(text.encode())
        if self._renames:
            type(self)(self._spark, self._files, draft).move_over(self)

    def create(self, text: str) -> bool:
        try:
            with closing(self._files.create(self._path, False)) as stream:
                stream.write(text.encode())
        except Py4JJavaError as error:
            if self.exists():
                return False
            raise InputError(f"cannot write to {self}: {error.java_exception.getMessage()}") from None
        return True

    def move_over(self, target: Self) -> None:
        hadoop, config = self._spark._jvm.org.apache.hadoop.fs, _config(self._spark)
        if self._renames:  # FileSystem.rename refuses to overwrite
            overwrite = self._spark.sparkContext._gateway.new_array(hadoop.Options.Rename, 1)
            overwrite[0] = hadoop.Options.Rename.OVERWRITE
            hadoop.FileContext.getFileContext(self._path.toUri(), config).rename(self._path, target._path, overwrite)
        else:
            hadoop.FileUtil.copy(self._files, self._path, self._files, target._path, True, True, config)

    @property
    def _renames(self) -> bool:
        """Whether a rename is the way to replace a file."""
        scheme = self._path.toUri().getScheme()
        return scheme not in _OBJECT_STORES and bool(_config(self._spark).get(f"fs.AbstractFileSystem.{scheme}.impl"))

    def make_folder(self) -> None:
        with _refusing(self.uri):
            require(self._files.mkdirs(self._path), f"cannot write to {self}")

    def remove(self) -> None:
        self._files.delete(self._path, True)


def locate(spark: SparkSession, text: str | Path) -> Place:
    """Resolve a path as Spark does: one with no scheme is on the cluster's default file system."""
    require(str(text), "the output path is empty")
    with _refusing(str(text)):
        assert spark._jvm
        path = spark._jvm.org.apache.hadoop.fs.Path(str(text))
        files = path.getFileSystem(_config(spark))
        path = files.makeQualified(path)
    return LocalPlace.of(text) if path.toUri().getScheme() == "file" else HadoopPlace(spark, files, path)


def _config(spark: Any) -> Any:
    return spark._jsparkSession.sessionState().newHadoopConf()


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except (Py4JJavaError, PySparkException) as error:
        cause = error.java_exception.getMessage() if isinstance(error, Py4JJavaError) else str(error)
        raise InputError(f"cannot write to {name}: {str(cause).splitlines()[0]}") from None
