"""Files and folders that psembed writes, on this machine or on any file system that Hadoop knows."""

import re
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from psembed.psserver.errors import InputError, require
from psembed.psserver.files import replace_text

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

# On these, an object appears whole when it is closed, and a rename is a copy and a delete.
_OBJECT_STORES = {"s3", "s3a", "s3n", "gs", "oss", "cosn"}


class Place(ABC):
    @property
    @abstractmethod
    def uri(self) -> str:
        """As Spark takes it: with its scheme, and nothing escaped."""

    @abstractmethod
    def __truediv__(self, name: str) -> Self: ...

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def names(self) -> list[str]:
        """What a folder holds; nothing if it is absent, and a file's own name."""

    @abstractmethod
    def read(self) -> bytes: ...

    @abstractmethod
    def replace(self, text: str) -> None:
        """Write a small file so that a reader finds the old one or the new one, whole."""

    @abstractmethod
    def make_folder(self) -> None: ...

    @abstractmethod
    def remove(self) -> None:
        """Remove a file, or a folder with all in it, if it is there."""

    @abstractmethod
    def create(self, text: str) -> bool:
        """Write a small file, unless there is one."""

    @abstractmethod
    def move_over(self, target: Self) -> None:
        """Put this file in the place of another, so that a reader finds the one or the other, whole."""


@dataclass(frozen=True)
class LocalPlace(Place):
    """Needs no JVM. Hadoop's own local file system does not replace a file in one step."""

    path: Path

    @classmethod
    def of(cls, text: str | Path) -> Self:
        name = re.sub(r"^file:(//)?", "", str(text))
        local = name and not re.match(r"[\w+.-]+:/", name)
        require(
            local, f"'{text}' is not a local path or a file: URI; this command runs without Spark and takes no other"
        )
        return cls(Path(name).expanduser())

    def __str__(self) -> str:
        return str(self.path)

    @property
    def uri(self) -> str:
        return f"file:{self.path.absolute()}"

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.path / name)

    def exists(self) -> bool:
        return self.path.exists()

    def names(self) -> list[str]:
        return [self.path.name] if self.path.is_file() else [path.name for path in self.path.glob("*")]

    def read(self) -> bytes:
        return self.path.read_bytes()

    def replace(self, text: str) -> None:
        replace_text(self.path, text)

    def make_folder(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot write to {self}: {error.strerror}") from None

    def remove(self) -> None:
        if self.path.is_dir():
            shutil.rmtree(self.path)
        else:
            self.path.unlink(missing_ok=True)

    def create(self, text: str) -> bool:
        with suppress(FileExistsError), self.path.open("x", encoding="utf-8") as file:
            file.write(text)
            return True
        return False

    def move_over(self, target: Self) -> None:
        target.path.with_name(f".{target.path.name}.crc").unlink(missing_ok=True)  # Hadoop's checksum of the old one
        self.path.replace(target.path)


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
        from py4j.protocol import Py4JJavaError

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


def locate(spark: "SparkSession", text: str | Path) -> Place:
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
    from py4j.protocol import Py4JJavaError
    from pyspark.errors import PySparkException

    try:
        yield
    except (Py4JJavaError, PySparkException) as error:
        cause = error.java_exception.getMessage() if isinstance(error, Py4JJavaError) else str(error)
        raise InputError(f"cannot write to {name}: {str(cause).splitlines()[0]}") from None
