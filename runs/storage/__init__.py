"""A `Location` is a file or a folder on any storage. Processes that share one take turns by leases.

The local kind is here, object stores are in `objects`, and Hadoop's file systems in `spark_jobs.engine.hadoop`.
"""

import fcntl
import os
import re
import shutil
import stat
import threading
import time
import uuid
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from psembed.errors import BusyError, InputError, NotFoundError, local_error, require
from psembed.psserver.machine import rename_over, replace_text, scratch_beside

T = TypeVar("T")
Spread = Callable[[Callable[[Any], int], Sequence[Any]], list[int]]  # a `map`, on threads or on executors

_BLOCK_BYTES = 8 << 20

LAPSE_SECONDS = 60.0  # without a renewal, after which another process may take a lease over
_RENEWALS = 6  # in that time


def in_threads(work: Callable[[Any], T], items: Sequence[Any], threads: int = 8) -> list[T]:
    if threads == 1 or len(items) < 2:
        return list(map(work, items))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))


class Location(ABC):
    """A call that fails raises NotFoundError, another InputError if the storage refuses it, or else StorageError."""

    @property
    @abstractmethod
    def uri(self) -> str:
        """As Spark takes it: with its scheme, and nothing escaped."""

    @abstractmethod
    def __truediv__(self, name: str) -> Self: ...

    def absolute(self) -> Self:
        """The same location, for a process that has another working folder."""
        return self

    @abstractmethod
    def exists(self) -> bool: ...

    @abstractmethod
    def names(self) -> list[str]:
        """What a folder holds; nothing if it is absent, and a file's own name."""

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """The bytes of each file below a folder, by its path from there. Nothing if the folder is absent."""

    @abstractmethod
    def checksums(self, paths: list[str]) -> dict[str, int]:
        """The CRC-32 of these files below a folder. Raises InputError if the storage finds one corrupt."""

    @abstractmethod
    def row_counts(self, paths: list[str]) -> dict[str, int]:
        """The rows of these Parquet files below a folder. Raises InputError for one that is not Parquet."""

    @abstractmethod
    def read(self) -> bytes: ...

    @abstractmethod
    def reading(self) -> AbstractContextManager[Any]:
        """A binary file that can seek."""

    @abstractmethod
    def writing(self) -> AbstractContextManager[Any]:
        """A binary file that appears, whole, when the block ends. If the block fails, nothing has changed."""

    @contextmanager
    def reading_parquet(self) -> Iterator[pq.ParquetFile]:
        with self.reading() as source:
            yield pq.ParquetFile(source)

    @contextmanager
    def writing_parquet(self, schema: pa.Schema, plain: bool = False) -> Iterator[pq.ParquetWriter]:
        """A `plain` file skips the dictionary and compression, which for floats only cost time."""
        ranged = [field.name for field in schema if field.type != pa.binary()]
        options = {"compression": "none", "use_dictionary": False} if plain else {}
        with (
            self.writing() as sink,
            pq.ParquetWriter(sink, schema, write_statistics=ranged, store_schema=False, **options) as writer,
        ):
            yield writer

    def parquet_files(self) -> dict[Self, int]:
        """Of a table's folder, with their sizes."""
        sizes = sorted(self.sizes().items())
        return {self / name: size for name, size in sizes if re.fullmatch(r"[^._/][^/]*\.parquet", name)}

    @abstractmethod
    def replace(self, text: str) -> None:
        """Write a small file so that a reader finds the old one or the new one, whole."""

    def replace_if_still(self, text: str, confirm: Callable[[], None]) -> bool:
        """Call `confirm`, and then `replace`. Where the storage can tell, not if the file has changed meanwhile."""
        confirm()
        self.replace(text)
        return True

    @abstractmethod
    def make_folder(self) -> None: ...

    @abstractmethod
    def remove(self) -> None:
        """Remove a file, or a folder with all in it, if it is there. Raises unless all of that has gone."""

    @abstractmethod
    def create(self, text: str) -> bool:
        """Write a small file, unless there is one. A store may take one that has the same text for its own."""

    @abstractmethod
    def move_over(self, target: Self) -> None:
        """Put this file in the place of another, so that a reader finds the one or the other, whole."""


class DirectLocation(Location):
    """One that Python reaches by itself, so that a task can be sent it and write there."""

    spread: Spread = staticmethod(in_threads)  # for work that reads whole files

    @abstractmethod
    def stamp(self) -> list[tuple[object, ...]]:
        """It changes whenever this file does, or any below this folder, even if its size stays."""

    def checksums(self, paths: list[str]) -> dict[str, int]:
        return dict(zip(paths, self.spread(_checksum, [self / path for path in paths]), strict=True))

    def row_counts(self, paths: list[str]) -> dict[str, int]:
        def rows(path: str) -> int:
            try:
                with (self / path).reading_parquet() as parquet:
                    return parquet.metadata.num_rows
            except NotFoundError:
                raise
            except (pa.ArrowException, OSError):
                raise InputError(f"{path} is not a whole Parquet file") from None

        return dict(zip(paths, in_threads(rows, paths), strict=True))


def _checksum(location: DirectLocation) -> int:
    checksum = 0
    with location.reading() as file:
        while block := file.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum


@dataclass(frozen=True)
class DiskLocation(DirectLocation):
    """Needs no JVM. Hadoop's own local file system does not replace a file in one step."""

    path: Path

    @classmethod
    def of(cls, text: str | Path) -> Self:
        name = re.sub(r"^file:(//)?", "", str(text))
        local = name and not re.match(r"[\w+.-]+:/", name)
        require(local, f"'{text}' is not a local path or a file: URI, and this command cannot reach it without Spark")
        return cls(Path(name).expanduser())

    def __str__(self) -> str:
        return str(self.path)

    @property
    def uri(self) -> str:
        return f"file:{self.path.absolute()}"

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.path / name)

    def absolute(self) -> Self:
        return type(self)(self.path.absolute())

    def exists(self) -> bool:
        return self._status() is not None

    def names(self) -> list[str]:
        with suppress(NotFoundError), self._failing("cannot list"):
            return [self.path.name] if self.path.is_file() else os.listdir(self.path)
        return []

    def sizes(self) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for name in self.names():
            status = (self / name)._status()  # none if it was removed meanwhile, or is a broken link
            if status and stat.S_ISDIR(status.st_mode):
                sizes |= {f"{name}/{path}": size for path, size in (self / name).sizes().items()}
            elif status:
                sizes[name] = status.st_size
        return sizes

    def stamp(self) -> list[tuple[object, ...]]:
        names = sorted(self.sizes()) if self.path.is_dir() else [""]
        statuses = ((name, (self / name)._status()) for name in names)
        return [(name, one.st_size, one.st_mtime_ns, one.st_ino) for name, one in statuses if one]

    def read(self) -> bytes:
        with self._failing("cannot read"):
            return self.path.read_bytes()

    def reading(self) -> AbstractContextManager[Any]:
        with self._failing("cannot read"):
            return pa.OSFile(os.fsencode(self.path))

    @contextmanager
    def writing(self) -> Iterator[Any]:
        with self._failing("cannot write to"), scratch_beside(self.path) as draft:
            with draft.open("wb") as file:
                yield file
            rename_over(draft, self.path)

    def replace(self, text: str) -> None:
        replace_text(self.path, text)

    def create(self, text: str) -> bool:
        with self._failing("cannot write to"), suppress(FileExistsError), self.path.open("x", encoding="utf-8") as file:
            file.write(text)
            return True
        return False

    def move_over(self, target: Self) -> None:
        with target._failing("cannot replace"):
            target.path.with_name(f".{target.path.name}.crc").unlink(missing_ok=True)  # Hadoop's, of the old file
            rename_over(self.path, target.path)

    def make_folder(self) -> None:
        with self._failing("cannot write to"):
            self.path.mkdir(parents=True, exist_ok=True)

    def remove(self) -> None:
        with self._failing("cannot remove"):
            if self.path.is_dir():
                shutil.rmtree(self.path)
            else:
                self.path.unlink(missing_ok=True)

    def _status(self) -> os.stat_result | None:
        with suppress(NotFoundError), self._failing("cannot read"):
            return self.path.stat()
        return None

    @contextmanager
    def _failing(self, failure: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NotADirectoryError) as error:
            raise NotFoundError(f"{failure} {self}: {error.strerror or error}") from None
        except OSError as error:
            raise local_error(error, f"{failure} {self}") from None


class Lease(ABC):
    @abstractmethod
    def take(self) -> bool:
        """Take the lease, unless a live process has it."""

    @abstractmethod
    def held(self) -> bool: ...

    @abstractmethod
    def release(self) -> None: ...

    def confirm(self) -> None:
        """Call this just before a step that only the holder may take."""
        if not self.held():
            raise BusyError("this process was silent for so long that another has taken its lease; run it again")


@contextmanager
def lease(location: Location, busy: str, patience: float = 0) -> Iterator[Lease]:
    """Hold the lease. If a live process has it for `patience` seconds more, fail with the message `busy`."""
    own = _Lock(location.path) if isinstance(location, DiskLocation) else _Renewed(location)
    deadline = time.monotonic() + patience
    while not own.take():
        if time.monotonic() >= deadline:
            raise BusyError(busy)
        time.sleep(0.1)
    try:
        yield own
    finally:
        own.release()


class _Lock(Lease):
    """A lock on a file, which the kernel frees however its holder ends, and never before."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def take(self) -> bool:
        while True:
            try:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._file = self._path.open("a")
            except OSError as error:
                raise local_error(error, f"cannot write to {self._path.parent}") from None
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._file.close()
                return False
            if self.held():
                return True
            self._file.close()  # its last holder removed it between the opening and the lock

    def held(self) -> bool:
        return self._path.exists() and os.path.samestat(os.fstat(self._file.fileno()), self._path.stat())

    def release(self) -> None:
        if self.held():
            self._path.unlink()
        self._file.close()


class _Renewed(Lease):
    """A folder of numbered files, of which the highest is the holder's. It shows that it lives by files of new names.

    A waiter that sees no change for LAPSE_SECONDS creates the next number, so no two clocks are ever compared.
    No file is ever replaced: on some file systems it would be absent for a moment, and the lease look free.

    Where creating a file is not exclusive, as on S3 through Hadoop, two processes can create the same number. So each
    then writes a file named by its token, and lists the folder. The later one must see the other's file, and gives way.
    """

    def __init__(self, folder: Location) -> None:
        self._folder = folder
        self._token = uuid.uuid4().hex
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def take(self) -> bool:
        seen = names = set(self._folder.names())
        lapse = time.monotonic() + LAPSE_SECONDS
        while _highest(names) and time.monotonic() < lapse:
            time.sleep(LAPSE_SECONDS / 120)
            names = set(self._folder.names())
            if names - seen:
                return False
        self._number = _highest(names) + 1
        try:
            if not (self._folder / str(self._number)).create(self._token):
                return False
            (self._folder / self._token).create("")
        except FileNotFoundError:  # the last holder was still removing the folder, unless the whole store is absent
            self._folder.make_folder()
            return False
        if set(self._folder.names()) - names != {str(self._number), self._token}:
            (self._folder / self._token).remove()
            return False
        self._renewer.start()
        return True

    def held(self) -> bool:
        names = self._folder.names()
        return _highest(names) == self._number and self._token in names

    def release(self) -> None:
        self._released.set()
        self._renewer.join()
        with suppress(Exception):  # the JVM may have gone first; the lease then lapses
            if self.held():
                self._folder.remove()

    def _renew(self) -> None:
        beat = 0
        while not self._released.wait(LAPSE_SECONDS / _RENEWALS):
            with suppress(Exception):  # the next renewal makes up for a failed one, or `confirm` reports the loss
                if self.held():
                    beat += 1
                    (self._folder / f"{self._token}-{beat}").create("")
                    (self._folder / f"{self._token}-{beat - 1}").remove()


def _highest(names: Iterable[str]) -> int:
    return max((int(name) for name in names if name.isdecimal()), default=0)
