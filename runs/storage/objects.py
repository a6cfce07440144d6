"""Files and folders on S3, GCS and Azure, through fsspec, and what an exception from each client means.

Each client finds its credentials in its own usual way.
"""

import logging
import os
import re
import shutil
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from psembed.errors import InputError, NotFoundError, PsembedError, StorageError, require, require_extra
from psembed.runs.storage import DirectLocation, DiskLocation, Spread, in_threads

# A user and a password, which may hold a slash, but not a host and a port; or a signed query, but not a glob's `?`.
SECRET = re.compile(r"(?<=://)[^/@:\[]*:(?!\d+/)[^@]*@|\?(?:[^?]*&)?[\w-]*(?i:sig|token|credential|key)[\w-]*=.*")

_PACKAGES = {"fsspec", "s3fs", "gcsfs", "adlfs"}
# Of errors that carry no HTTP status, as `TYPE: TEXT`.
_REFUSED = re.compile(
    r"(PermissionError|ValueError|ProfileNotFound|ParamValidationError|PartialCredentialsError|NonRetryableError):"
    r"|OSError: Forbidden|CredentialRetrievalError: .* response 4(?!08|29)"
)
_NO_CREDENTIALS = re.compile(r"NoCredentialsError:|CredentialUnavailableError:|.* DefaultAzureCredential failed")

# A client, and the extra that installs it.
_S3 = "s3fs", "s3"
_GCS = "gcsfs", "gcs"
_AZURE = "adlfs", "azure"
CLIENTS = {"s3": _S3, "s3a": _S3, "gs": _GCS, "abfs": _AZURE, "abfss": _AZURE, "az": _AZURE}
COPY_SECONDS = 600.0  # for which Azure may keep a copy pending

logging.getLogger("gcsfs").addHandler(logging.NullHandler())  # or it prints the trace of each error that it raises


def raised_by_client(error: BaseException) -> bool:
    """By its trace, since the clients raise OSError, ValueError and RuntimeError, as the reader of a file may."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return not isinstance(error, PsembedError) and any(module.partition(".")[0] in _PACKAGES for module in modules)


def failed_its_condition(error: BaseException) -> bool:
    return any(isinstance(cause, FileExistsError) or _status(cause) in (409, 412) for cause in _causes(error))


def client_error(error: BaseException, what: str) -> PsembedError:
    """Any fault may pass, unless it is known not to."""
    causes = list(_causes(error))
    statuses = {_status(cause) for cause in causes}
    reason = SECRET.sub("", " ".join(str(error).split()))[:300] or type(error).__name__
    described = f"{type(error).__name__}: {reason}"
    if isinstance(error, FileNotFoundError) or 404 in statuses:
        return NotFoundError(f"{what}: it is not there")
    # gcsfs reports every failure to renew a token as a refusal, even an outage of the service that gives tokens.
    outage = any(getattr(cause, "retryable", False) or type(cause).__name__ == "TransportError" for cause in causes)
    if not outage and (statuses & {401, 403} or _REFUSED.match(described)):
        return InputError(f"{what}: {reason}; check the path, the credentials and their rights")
    if _NO_CREDENTIALS.match(described):
        # The clients say the same when a cloud machine's service for credentials does not answer.
        if (
            type(error).__name__ == "NoCredentialsError"
            and os.getenv("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
        ):
            return InputError(f"{what}: {reason}; set the credentials")
        return StorageError(f"{what}: {reason}; set the credentials, or try again if this machine should have its own")
    return StorageError(f"{what}: {reason}; try again later")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> object:
    """The HTTP status, where botocore, Azure's library or gcsfs keeps it."""
    if isinstance(response := getattr(error, "response", None), dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(error, "status_code", None) or getattr(error, "code", None)


def scheme_of(text: str | Path) -> str | None:
    return found[1] if (found := re.match(r"([\w+.-]+):/", str(text))) else None


def has_client(text: str | Path) -> bool:
    """Whether it is a URI that Spark's commands reach without Hadoop. `s3a` is the name of Hadoop's own client."""
    scheme = scheme_of(text)
    return scheme in CLIENTS and scheme != "s3a" and find_spec(CLIENTS[str(scheme)][0]) is not None


def without_secrets(text: str) -> str:
    """A URI without a password or a signed query."""
    return SECRET.sub("", text) if scheme_of(text) else text


def open_location(text: str | Path) -> DirectLocation:
    """For the commands that need no Java."""
    return ObjectLocation.of(str(text)) if scheme_of(text) in CLIENTS else DiskLocation.of(without_secrets(str(text)))


@dataclass(frozen=True)
class ObjectLocation(DirectLocation):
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
        files = ((name, about) for name, about in self._below().items() if about["type"] == "file")
        return {name: about["size"] for name, about in files if name and not name.endswith("/")}

    def stamp(self) -> list[tuple[object, ...]]:
        files = self._below() or {"": self._about() or {}}
        keys = "size", "ETag", "etag", "generation"
        return [(name, *map(about.get, keys)) for name, about in sorted(files.items())]

    def read(self) -> bytes:
        with self._asking("cannot read") as (files, path):
            return files.cat_file(path)

    @contextmanager
    def reading(self) -> Iterator[Any]:
        with self._asking("cannot read") as (files, path), files.open(path, "rb", cache_type="none") as file:
            yield file

    @contextmanager
    def writing(self) -> Iterator[Any]:
        with self._asking("cannot write to") as (files, path):
            file = files.open(path, "wb")
            try:
                yield file
            except BaseException:
                with suppress(Exception):  # the store keeps an unfinished upload out of sight
                    file.discard()
                file.closed = True  # fsspec commits what it has when a file is closed, even by the garbage collector
                raise
            file.close()

    def replace(self, text: str) -> None:
        self._put(text)

    def create(self, text: str) -> bool:
        return self._put_if(text, mode="create")

    def replace_if_still(self, text: str, confirm: Callable[[], None]) -> bool:
        condition = self._unchanged()
        confirm()
        return self._put_if(text, **condition)

    def move_over(self, target: Self) -> None:
        if self._client == _AZURE and target._is_file():  # the store's own copy would first empty it
            with self.reading() as source, target.writing() as file:
                shutil.copyfileobj(source, file, 16 << 20)
        else:
            with target._asking("cannot replace") as (files, path):
                files.cp_file(path.removesuffix(target.key) + self.key, path)
            if self._client == _AZURE:
                target._await_copy()
        self._delete()

    def make_folder(self) -> None:
        """There are none."""

    def remove(self) -> None:
        """Object by object, since the clients' bulk deletes hide refusals, and take folders in the wrong order."""
        if self._is_file():
            self._delete()
            left = self._is_file()
        else:
            below = self._below()
            objects = {name for name, about in below.items() if about["type"] == "file"}
            in_threads(ObjectLocation._delete, [self / name for name in objects])
            if self._client == _AZURE:  # with a hierarchical namespace, folders are real, and go once they are empty
                for name in sorted(below.keys() - objects, reverse=True):
                    (self / name)._delete()
                self._delete()
            left = bool(objects and objects & self.sizes().keys())
        if left:
            raise StorageError(f"cannot remove {self}: the store has kept what it was told to delete; try again later")

    @property
    def _client(self) -> tuple[str, str]:
        return CLIENTS[str(scheme_of(self.root))]

    def _below(self) -> dict[str, dict[str, Any]]:
        """What the client says of each object below a folder, and on Azure of each folder, by its path from there."""
        with suppress(NotFoundError), self._asking("cannot list") as (files, path):
            found = files.find(path, detail=True, withdirs=self._client == _AZURE)
            # Of a file, adlfs gives a list of its name.
            return {name[len(path) + 1 :]: found[name] for name in found if name.startswith(f"{path}/")}
        return {}

    def _about(self) -> dict[str, Any] | None:
        with suppress(NotFoundError), self._asking("cannot read") as (files, path):
            return files.info(path)
        return None

    def _is_file(self) -> bool:
        about = self._about()
        return about is not None and about["type"] == "file"

    def _unchanged(self) -> dict[str, Any]:
        """The client's arguments for a write that succeeds only while the file is as it is now."""
        about = self._about()
        if about is None:
            return {"mode": "create"}
        if self._client == _S3:
            return {"IfMatch": about["ETag"]}
        if self._client == _GCS:
            return {"if_generation_match": int(about["generation"])}
        from azure.core import MatchConditions

        return {"etag": about["etag"], "match_condition": MatchConditions.IfNotModified}

    def _put_if(self, text: str, **condition: Any) -> bool:
        """A write whose answer was late or lost is sent again, and then fails its own condition."""
        return self._put(text, **condition) or self.read() == text.encode()

    def _put(self, text: str, **condition: Any) -> bool:
        try:
            with self._asking("cannot write to") as (files, path):
                try:
                    files.pipe_file(path, text.encode(), **condition)
                except Exception as error:
                    if condition and failed_its_condition(error):
                        return False
                    raise
        except NotFoundError:
            raise InputError(f"cannot write to {self}: there is no bucket {self.root}") from None
        return True

    def _delete(self) -> None:
        if self.key:  # never the bucket
            with suppress(NotFoundError), self._asking("cannot remove") as (files, path):
                files.rm_file(path)

    def _await_copy(self) -> None:
        """adlfs only starts a copy, whose target is an empty file until it ends, and stays one if it fails."""
        from fsspec.asyn import sync

        deadline = time.monotonic() + COPY_SECONDS
        with self._asking("cannot replace") as (files, path):
            blob = files.service_client.get_blob_client(*path.split("/", 1))
            while (status := sync(files.loop, blob.get_blob_properties).copy.status) == "pending":
                if time.monotonic() > deadline:
                    break
                time.sleep(0.1)
        if status != "success":
            self._delete()
            raise StorageError(f"cannot write to {self}: the store's copy has the status {status}; try again later")

    @contextmanager
    def _asking(self, failure: str) -> Iterator[tuple[Any, str]]:
        """The client, which fsspec keeps for each process, and this location's path as the client spells it."""
        import fsspec

        options = {"anon": False} if self._client == _AZURE else {}
        try:
            files, bucket = fsspec.url_to_fs(self.root, use_listings_cache=False, **options)
            files.invalidate_cache()
            yield files, bucket.rstrip("/") + self.key
        except Exception as error:
            if not raised_by_client(error):
                raise
            raise client_error(error, f"{failure} {self}") from None
