"""Files and folders on S3, GCS and Azure, through fsspec. Each client finds its credentials by its own usual chain."""

import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq

from psembed.errors import InputError, NotFoundError, PsembedError, StorageError, require, require_extra
from psembed.runs.storage.places import DirectPlace, LocalPlace

Spread = Callable[[Callable[[Any], int], Sequence[Any]], list[int]]  # a `map`, on threads or on executors

_S3, _GCS, _AZURE = ("s3fs", "s3"), ("gcsfs", "gcs"), ("adlfs", "azure")  # a client, and the extra that installs it
CLIENTS = {"s3": _S3, "s3a": _S3, "gs": _GCS, "abfs": _AZURE, "abfss": _AZURE, "az": _AZURE}
_LIBRARIES = {"botocore", "aiobotocore", "aiohttp", "gcsfs", "google", "azure", "adlfs", "fsspec"}
_REFUSED = re.compile(r"Credential|Authentication|Forbidden|Authoriz|ProfileNotFound|ParamValidation|RefreshError")
_CONDITION_FAILED = re.compile(r"pre-?condition|ConditionalRequestConflict|BlobAlreadyExists", re.I)
# A user and a password, which may hold a slash, but not a host and a port; or a signed query, but not a glob's `?`.
_SECRET = re.compile(r"(?<=://)[^/@:\[]*:(?!\d+/)[^@]*@|\?(?:[^?]*&)?[\w-]*(?i:sig|token|credential|key)[\w-]*=.*")


def in_threads(work: Callable[[Any], int], items: Sequence[Any]) -> list[int]:
    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(work, items))


def scheme_of(text: str | Path) -> str | None:
    return found[1] if (found := re.match(r"([\w+.-]+):/", str(text))) else None


def has_client(text: str | Path) -> bool:
    """Whether it is a URI that Spark's commands reach without Hadoop. `s3a` is the name of Hadoop's own client."""
    scheme = scheme_of(text)
    return scheme in CLIENTS and scheme != "s3a" and find_spec(CLIENTS[str(scheme)][0]) is not None


def without_secrets(text: str) -> str:
    """A URI without a password or a signed query."""
    return _SECRET.sub("", text) if scheme_of(text) else text


def open_place(text: str | Path) -> DirectPlace:
    """For the commands that need no Java."""
    return ObjectPlace.of(str(text)) if scheme_of(text) in CLIENTS else LocalPlace.of(without_secrets(str(text)))


@dataclass(frozen=True)
class ObjectPlace(DirectPlace):
    """A folder exists while it holds an object. An object appears whole, or not at all."""

    root: str  # scheme://bucket
    key: str  # empty, or starting with a slash
    spread: Spread = field(default=in_threads, compare=False)

    @classmethod
    def of(cls, text: str, spread: Spread = in_threads) -> Self:
        shown = without_secrets(text)
        require(shown == text, f"{shown} was given with credentials in it; leave them to the store's usual chain")
        parts = re.fullmatch(r"((\w+)://[^/]+)([^*?\[\]]*)", text)
        if not parts:
            raise InputError(f"{text} is not of the form SCHEME://BUCKET/PATH, with none of * ? [ ] in it")
        require_extra(text, *CLIENTS[parts[2]])
        return cls(parts[1], re.sub("/+", "/", parts[3]).rstrip("/"), spread)

    def __str__(self) -> str:
        return self.uri

    @property
    def uri(self) -> str:
        return self.root + self.key

    def __truediv__(self, name: str) -> Self:
        return replace(self, key=f"{self.key}/{name}")

    def absolute(self) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A task gets it without `spread`, which holds the driver's session."""
        return type(self), (self.root, self.key)

    def exists(self) -> bool:
        return self._is_file() or bool(self.sizes())

    def names(self) -> list[str]:
        """By the objects below, since some stores go on listing a folder that has been emptied."""
        names = dict.fromkeys(path.partition("/")[0] for path in self.sizes())
        return list(names) or [self.key.rpartition("/")[2]] * self._is_file()

    def sizes(self) -> dict[str, int]:
        with suppress(NotFoundError), self._asking("cannot list") as (files, path):
            found = files.find(path, detail=True).items()
            below = {name[len(path) + 1 :]: about["size"] for name, about in found if name.startswith(f"{path}/")}
            return {name: size for name, size in below.items() if name and not name.endswith("/")}
        return {}

    def checksums(self, paths: list[str]) -> dict[str, int]:
        return dict(zip(paths, self.spread(_checksum, [self / path for path in paths]), strict=True))

    def row_counts(self, paths: list[str]) -> dict[str, int]:
        return dict(zip(paths, in_threads(_rows, [self / path for path in paths]), strict=True))

    def read(self) -> bytes:
        with self._asking("cannot read") as (files, path):
            return files.cat_file(path)

    @contextmanager
    def reading(self) -> Iterator[Any]:
        with self._asking("cannot read") as (files, path), files.open(path, "rb", cache_type="none") as file:
            yield file

    @contextmanager
    def writing(self) -> Iterator[Any]:
        with self._asking("cannot write to") as (files, path), files.open(path, "wb") as file:
            yield file

    def replace(self, text: str) -> None:
        self._put(text)

    def create(self, text: str) -> bool:
        return self._put(text, mode="create")

    def replace_if_still(self, text: str, confirm: Callable[[], None]) -> bool:
        """Of the three clients, only S3's can make a write depend on the version that it replaces."""
        version = None
        with suppress(NotFoundError), self._asking("cannot read") as (files, path):
            about = files.info(path)
            version = {"IfMatch": about["ETag"]} if CLIENTS[str(scheme_of(self.root))] == _S3 else {}
        confirm()
        # A write whose answer was lost is sent again, and then fails its own condition.
        return self._put(text, **{"mode": "create"} if version is None else version) or self.read() == text.encode()

    def move_over(self, target: Self) -> None:
        with target._asking("cannot replace") as (files, path):
            own = path.removesuffix(target.key) + self.key
            files.cp_file(own, path)
            files.rm_file(own)

    def make_folder(self) -> None:
        """There are none."""

    def remove(self) -> None:
        with suppress(NotFoundError), self._asking("cannot remove") as (files, path):
            files.rm(path, recursive=True)

    def _is_file(self) -> bool:
        with suppress(NotFoundError), self._asking("cannot read") as (files, path):
            return files.info(path)["type"] == "file"
        return False

    def _put(self, text: str, **condition: str) -> bool:
        try:
            with self._asking("cannot write to") as (files, path):
                try:
                    files.pipe_file(path, text.encode(), **condition)
                except Exception as error:
                    if isinstance(error, FileExistsError) or _CONDITION_FAILED.search(f"{error} {error.__cause__}"):
                        return False
                    raise
        except NotFoundError:
            raise InputError(f"cannot write to {self}: there is no bucket {self.root}") from None
        return True

    @contextmanager
    def _asking(self, failure: str) -> Iterator[tuple[Any, str]]:
        """The client, which fsspec keeps for each process, and this place's path as the client spells it."""
        import fsspec

        options = {"anon": False} if CLIENTS[str(scheme_of(self.root))] == _AZURE else {}
        try:
            files, bucket = fsspec.url_to_fs(self.root, use_listings_cache=False, **options)
            files.invalidate_cache()
            yield files, bucket.rstrip("/") + self.key
        except (PsembedError, pa.ArrowException):
            raise
        except Exception as error:
            if not (isinstance(error, OSError) or type(error).__module__.partition(".")[0] in _LIBRARIES):
                raise
            raise _our_error(error, f"{failure} {self}") from None


def _our_error(error: Exception, what: str) -> PsembedError:
    """Any fault may pass, unless it is known not to."""
    reason = _SECRET.sub("", " ".join(str(error).split()))[:300] or type(error).__name__
    if isinstance(error, FileNotFoundError):
        return NotFoundError(f"{what}: it is not there")
    if isinstance(error, PermissionError) or _REFUSED.search(f"{type(error).__name__} {reason.partition(' ')[0]}"):
        return InputError(f"{what}: {reason}; check the credentials and their rights")
    return StorageError(f"{what}: {reason}; try again later")


def _checksum(place: ObjectPlace) -> int:
    with place.reading() as file:
        return reduce(lambda crc, block: zlib.crc32(block, crc), iter(partial(file.read, 16 << 20), b""), 0)


def _rows(place: ObjectPlace) -> int:
    try:
        with place.reading() as file:
            return pq.read_metadata(file).num_rows
    except pa.ArrowException:
        raise InputError(f"{place} is not a whole Parquet file") from None
