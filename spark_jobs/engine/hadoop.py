"""Files and folders on any file system that Hadoop knows, and which kind of `Location` a user's path is."""

import re
import tempfile
import time
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

from py4j.protocol import Py4JError, Py4JJavaError
from pyspark.errors import PySparkException
from pyspark.sql import Column, SparkSession
from pyspark.sql import functions as F

from psembed.errors import InputError, NotFoundError, PsembedError, StorageError, require, require_extra
from psembed.runs.storage import DiskLocation, Location, in_threads
from psembed.runs.storage.objects import CLIENTS, ObjectLocation, has_client, scheme_of, without_secrets
from psembed.spark_jobs.engine.failures import storage_error, task_errors
from psembed.spark_jobs.engine.internals import is_remote
from psembed.spark_jobs.engine.parquet import LITERAL_PATHS
from psembed.spark_jobs.engine.tasks import run_tasks, slots

# On these, an object appears whole when it is closed, and a rename is a copy and a delete.
_OBJECT_STORES = {"s3", "s3a", "s3n", "gs", "oss", "cosn"}
# These can overwrite a file by a rename. Others, such as abfs, wasb and adl, must delete it first.
_RENAME_OVERWRITES = {"hdfs", "webhdfs", "swebhdfs", "viewfs"}
_SUCCESSOR = re.compile(r"(.*/|)\.([^/]+)\.next")
RENAME_PAUSES = (0.2, 1.0)

FEW_FILES = 8  # the driver reads so many sooner than a job would


@dataclass(frozen=True)
class HadoopLocation(Location):
    """Where a rename replaces a file, its successor waits as `.NAME.next`, whole, before the old file is touched.

    If a fault then comes between the deletion and the rename, the next look at the file or its folder finishes the job.
    """

    _spark: Any
    _files: Any  # org.apache.hadoop.fs.FileSystem
    _path: Any

    def __str__(self) -> str:
        return self.uri

    @property
    def uri(self) -> str:
        return self._path.toString()

    def __truediv__(self, name: str) -> Self:
        return self._within(self._path, name)

    def exists(self) -> bool:
        with _failing(f"cannot read {self}"):
            return self._files.exists(self._path) or self._recover()

    def names(self) -> list[str]:
        try:
            with _failing(f"cannot list {self}"):
                names = [found.getPath().getName() for found in self._files.listStatus(self._path)]
        except NotFoundError:
            return []
        return self.names() if self._recover_among(names) else names

    def sizes(self) -> dict[str, int]:
        with _failing(f"cannot list {self}"):
            sizes = {}
            listing = self._files.listFiles(self._path, True) if self.exists() else None
            while listing and listing.hasNext():
                file = listing.next()
                sizes[self._below(file.getPath().toString())] = file.getLen()
        return self.sizes() if self._recover_among(sizes) else sizes

    def checksums(self, paths: list[str]) -> dict[str, int]:
        """On the executors. Spark gives no row for an empty file."""
        return self._by_file("binaryFile", paths, F.first(F.crc32("content")))

    def row_counts(self, paths: list[str]) -> dict[str, int]:
        return self._by_file("parquet", paths, F.count("*"))

    def _by_file(self, form: str, paths: list[str], value: Column) -> dict[str, int]:
        if not paths:
            return {}
        reader = self._spark.read.format(form).options(**LITERAL_PATHS)
        reader = reader.schema("unused int") if form == "parquet" else reader  # the tables' columns differ
        try:
            with task_errors():
                files = reader.load([(self / path).uri for path in paths])
                rows = files.groupBy("_metadata.file_path").agg(value).collect()
        except (Py4JJavaError, PySparkException) as error:
            if corrupt := re.search(r"Checksum error: \S+|\S+ is not a Parquet file", str(error)):
                raise InputError(corrupt[0]) from None
            raise
        return dict.fromkeys(paths, 0) | {self._below(unquote(uri)): found for uri, found in rows}

    def _below(self, uri: str) -> str:
        """A file's path from this folder. Hadoop spells a URI's scheme and authority in several ways."""
        return re.sub(r"^[^:/]+:(//[^/]*)?", "", uri).removeprefix(self._path.toUri().getPath()).lstrip("/")

    def read(self) -> bytes:
        self.exists()  # which recovers it
        with _failing(f"cannot read {self}"), closing(self._files.open(self._path)) as stream:
            return bytes(self._streams.toByteArray(stream))

    @contextmanager
    def reading(self) -> Iterator[Any]:
        """A local copy, since a call to the JVM for each read would be slow."""
        self.exists()
        with ExitStack() as stack:
            with _failing(f"cannot read {self}"):
                local = stack.enter_context(self._downloaded())
            yield stack.enter_context(DiskLocation(Path(local)).reading())

    @contextmanager
    def writing(self) -> Iterator[Any]:
        """By way of a local file, as in `reading`."""
        with tempfile.NamedTemporaryFile(prefix="psembed-") as local:
            yield local.file
            local.flush()
            with _failing(f"cannot write to {self}"):
                self._upload(local.name)

    def replace(self, text: str) -> None:
        draft = self._beside(f".{uuid.uuid4().hex}") if self._renames else self
        try:
            with _failing(f"cannot write to {self}"), draft._writing(overwrite=True) as stream:
                stream.write(text.encode())
            if draft is not self:
                draft.move_over(self)
        except PsembedError:
            if draft is not self:
                with suppress(PsembedError):
                    draft.remove()
            raise

    def create(self, text: str) -> bool:
        with _failing(f"cannot write to {self}"):
            try:
                with self._writing(overwrite=False) as stream:
                    stream.write(text.encode())
            except Py4JJavaError as error:
                if "AlreadyExists" in error.java_exception.toString() or self.exists():
                    return False
                raise
        return True

    def move_over(self, target: Self) -> None:
        with _failing(f"cannot replace {target}"):
            if not self._renames:
                with self._downloaded() as local:  # so that the target is not touched until all has been read
                    target._upload(local)
                self.remove()
                return
            if not target.exists():
                self._rename(target)
                return
            self._rename_over(target._successor)
        for pause in (*RENAME_PAUSES, None):  # other programs cannot recover the file, so do not give up at once
            try:
                with _failing(f"cannot replace {target}"):
                    if self._files.exists(target._successor._path):  # else a reader has finished the job
                        target._successor._rename_over(target)
                return
            except PsembedError:
                if pause is None:
                    raise
                time.sleep(pause)

    def make_folder(self) -> None:
        with _failing(f"cannot write to {self}"):
            require(self._files.mkdirs(self._path), f"cannot write to {self}")

    def remove(self) -> None:
        with _failing(f"cannot remove {self}"):
            for location in (self._successor, self) if self._renames else (self,):
                if not self._files.delete(location._path, True) and self._files.exists(location._path):
                    raise StorageError(f"cannot remove {location}: the storage gave no reason; try again later")

    def _recover_among(self, paths: Collection[str]) -> bool:
        """Restore the files of which this folder's listing has only the successor. Returns whether there were any."""
        succeeded = (match[1] + match[2] for match in map(_SUCCESSOR.fullmatch, paths) if match)
        return self._renames and sum((self / path).exists() for path in succeeded if path not in paths) > 0

    def _recover(self) -> bool:
        """Give a missing file its successor, unless its writer or another reader has just done so."""
        if not self._renames or self._path.isRoot():
            return False
        if self._files.exists(self._successor._path):
            try:
                with _failing(f"cannot restore {self}"):
                    self._successor._rename(self)
            except PsembedError:
                if not self._files.exists(self._path):
                    raise
        return self._files.exists(self._path)

    def _rename(self, target: Self) -> None:
        if not self._files.rename(self._path, target._path):
            raise StorageError(f"cannot rename {self} to {target}: the storage gave no reason; try again later")

    def _rename_over(self, target: Self) -> None:
        if self._path.toUri().getScheme() in _RENAME_OVERWRITES:
            hadoop = self._spark._jvm.org.apache.hadoop.fs
            config = self._files.getConf()
            overwrite = self._spark.sparkContext._gateway.new_array(hadoop.Options.Rename, 1)
            overwrite[0] = hadoop.Options.Rename.OVERWRITE
            hadoop.FileContext.getFileContext(self._path.toUri(), config).rename(self._path, target._path, overwrite)
        else:
            self._files.delete(target._path, False)
            self._rename(target)

    def _upload(self, local: str) -> None:
        with closing(self._spark._jvm.java.io.FileInputStream(local)) as source, self._writing(overwrite=True) as to:
            self._streams.copyLarge(source, to)

    @contextmanager
    def _downloaded(self) -> Iterator[str]:
        """The path of a copy that only this user can read."""
        with tempfile.NamedTemporaryFile(prefix="psembed-") as local:
            with (
                closing(self._files.open(self._path)) as source,
                closing(self._spark._jvm.java.io.FileOutputStream(local.name)) as to,
            ):
                self._streams.copyLarge(source, to)
            yield local.name

    @property
    def _streams(self) -> Any:
        """Spark 3.5 may run on Java 8, whose own streams can neither be copied nor read whole."""
        return self._spark._jvm.org.apache.commons.io.IOUtils

    @contextmanager
    def _writing(self, overwrite: bool) -> Iterator[Any]:
        """Closing an object's stream publishes what it holds, so one that failed is aborted instead."""
        stream = self._files.create(self._path, overwrite)
        try:
            yield stream
        except BaseException:
            with suppress(Py4JError, PySparkException):  # not every store can
                stream.abort()
            raise
        stream.close()

    @property
    def _renames(self) -> bool:
        """Whether a rename is the way to replace a file."""
        scheme = self._path.toUri().getScheme()
        return scheme not in _OBJECT_STORES and bool(self._files.getConf().get(f"fs.AbstractFileSystem.{scheme}.impl"))

    @property
    def _successor(self) -> Self:
        return self._beside(f".{self._path.getName()}.next")

    def _beside(self, name: str) -> Self:
        return self._within(self._path.getParent(), name)

    def _within(self, folder: Any, name: str) -> Self:
        path = self._spark._jvm.org.apache.hadoop.fs.Path
        return type(self)(self._spark, self._files, path(folder, path(None, None, name)))


def through_hadoop(spark: SparkSession, text: str | Path) -> Location:
    """Resolve a path as Spark does: one with no scheme is on the cluster's default file system."""
    with _failing(f"cannot write to {text}"):
        assert spark._jvm
        parse = spark._jvm.org.apache.hadoop.fs.Path
        # From one string, Hadoop would take whatever comes before a colon for a scheme.
        path = parse(str(text)) if re.match(r"[\w+.-]+:/", str(text)) else parse(None, None, str(text))
        files = path.getFileSystem(spark._jsparkSession.sessionState().newHadoopConf())
        path = files.makeQualified(path)
    return DiskLocation.of(text) if path.toUri().getScheme() == "file" else HadoopLocation(spark, files, path)


@contextmanager
def _failing(what: str) -> Iterator[None]:
    try:
        yield
    except (Py4JJavaError, PySparkException) as error:
        raise storage_error(error, what) from None


def locate(spark: SparkSession, text: str | Path) -> Location:
    """An object store goes through its Python client if that is installed, and all else through Hadoop.

    Spark Connect offers no Hadoop, so there a path with no scheme is on a disk that the cluster shares with the client.
    """
    require(str(text), "the output path is empty")
    shown = without_secrets(str(text))
    scheme = scheme_of(text)
    if has_client(text) or (is_remote(spark) and scheme in CLIENTS):
        return ObjectLocation.of(str(text), partial(on_executors, spark))
    require(shown == str(text), f"{shown} was given with credentials in it; put them in Hadoop's configuration")
    if is_remote(spark):
        require(scheme in (None, "file"), f"{text}: through Spark Connect, use S3, GCS, Azure or a mounted folder")
        return DiskLocation.of(text)
    try:
        return through_hadoop(spark, text)
    except InputError as error:
        if scheme in CLIENTS and "No FileSystem for scheme" in str(error):
            require_extra(shown, *CLIENTS[scheme])
        raise


def on_executors(spark: SparkSession, work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    if len(items) <= FEW_FILES:
        return in_threads(work, items)
    count = min(len(items), slots(spark))
    shares = run_tasks(spark, count, lambda number: in_threads(work, items[number::count]))
    return [shares[number % count][number // count] for number in range(len(items))]
