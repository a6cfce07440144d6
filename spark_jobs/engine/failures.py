"""Spark's failures as our errors: those that a task raised, of a worker, of the storage, and that an input caused."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import unquote

from py4j.protocol import Py4JError, Py4JJavaError
from pyspark.errors import AnalysisException, IllegalArgumentException, PySparkException

from psembed import errors
from psembed.errors import InputError, NotFoundError, PsembedError, StorageError

_NOT_FOUND = re.compile(r"(FileNotFound|PathNotFound|NoSuchFile|UnknownStore|NotInMountpoint)Exception")
_REFUSED = re.compile(
    r"(AccessDenied|AccessControl|PathPermission|NoAuthWithAWS|UnsupportedFileSystem|ClassNotFound|URISyntax"
    r"|InvalidPath|ParentNotDirectory|FileAlreadyExists)Exception"
    r"|Permission denied|Read-only file system|Illegal file pattern"
)
_DAMAGED = re.compile(r"(EOF|Checksum)Exception")
# Every store's client has such a package in its stack, and so has the committer that moves a task's files.
_STORAGE_FRAME = re.compile(r"\.hadoop\.(fs|hdfs|mapreduce\.lib\.output)\.")

_OUR_ERROR = re.compile(rf"^\s*{re.escape(errors.__name__)}\.(\w+): (.*)$", re.MULTILINE)
# The cause of both is an EOFException, as it is for a file that is cut short.
_WORKER_ENDED = "Python worker exited unexpectedly"
_WORKER_UNSTARTED = re.compile(r"^(.*)\nPYTHONPATH was:|(Cannot run program .*)|while reading the port number", re.M)

# SQLSTATE classes 22 and 42 are faults of the data and of the query.
_CAUSED_BY_INPUT = re.compile(
    r"FAILED_READ_FILE|CANNOT_READ_FILE|CANNOT_MERGE|CONFLICTING_|USER_RAISED|SQLSTATE: (22|42)|EOFException"
    r"|FileNotFound|AccessDenied|AccessControl|UnsupportedFileSystem|ClassNotFound|Illegal file pattern|orc\.FileFormat"
)
_UNREADABLE_FILE = re.compile(r"(?:reading file|footer for file:?) (\S+?)\.?(?:\s|$)")


def storage_error(error: BaseException, what: str) -> PsembedError:
    """Our error for a failed call to the storage. Any fault may pass, unless it is known not to."""
    texts = _messages(error)
    whole = "\n".join(texts)
    reason = re.sub(r"^([\w.$]+(Exception|Error): )+", "", texts[-1]).partition("\n")[0]
    if _REFUSED.search(whole) or re.match(r"java\.lang\.IllegalArgumentException", texts[-1]):
        return InputError(f"{what}: {reason}")
    if _NOT_FOUND.search(whole):
        return NotFoundError(f"{what}: {reason}")
    return StorageError(f"{what}: {reason}; try again later")


def storage_error_in_job(error: BaseException) -> PsembedError | None:
    """The same for a failed Spark job, if the storage failed it, and not a damaged file or a lost worker."""
    with suppress(Py4JError, OSError):  # the JVM may be gone
        for cause in _causes(error):
            if _is_io_exception(cause) and not _DAMAGED.search(cause.toString()):
                frames = (frame.getClassName() for frame in cause.getStackTrace())
                if any(map(_STORAGE_FRAME.search, frames)):
                    return storage_error(error, "the storage failed")
    return None


def _causes(error: BaseException) -> Iterator[Any]:
    cause = getattr(error, "java_exception", None) or getattr(error, "_origin", None)
    while cause is not None:
        yield cause
        cause = cause.getCause()


def _is_io_exception(cause: Any) -> bool:
    kind = cause.getClass()
    while kind is not None and kind.getName() != "java.io.IOException":
        kind = kind.getSuperclass()
    return kind is not None


def _lost_worker(message: str) -> str | None:
    if _WORKER_ENDED in message:
        return "a Python worker of Spark was killed or crashed; if memory ran out, give it more, or use fewer workers"
    if found := _WORKER_UNSTARTED.search(message):
        return f"a Python worker of Spark did not start: {(found[1] or found[2] or 'it gave no reason').strip()}"
    return None


@contextmanager
def task_errors() -> Iterator[None]:
    """Unwrap an error of ours that failed a Spark job, and name a lost worker or a passing fault of the storage."""
    try:
        yield
    except (PySparkException, Py4JJavaError) as failure:
        found = _OUR_ERROR.findall(str(failure))
        if found:
            raise getattr(errors, found[-1][0])(found[-1][1]) from None
        if lost := _lost_worker(str(failure)):
            raise PsembedError(lost) from failure
        if isinstance(fault := storage_error_in_job(failure), errors.StorageError):
            raise fault from None
        raise


@contextmanager
def explained(name: str, any_failure: bool = False) -> Iterator[None]:
    """Raise InputError for a failure that the input `name` caused. Others, such as a lost executor, pass through."""
    try:
        with task_errors():
            yield
    except (PySparkException, Py4JJavaError) as error:
        messages = _messages(error)
        whole = "\n".join(messages)
        refused = isinstance(error, AnalysisException | IllegalArgumentException)
        if "ExecutorLostFailure" in whole or not (any_failure or refused or _CAUSED_BY_INPUT.search(whole)):
            raise
        if "INVALID_PARAMETER_VALUE.CHARSET" in whole:
            raise InputError(f"{name}: Spark cannot read this --encoding: {_reason(messages[-1])}") from error
        if file := _UNREADABLE_FILE.search(whole):
            raise InputError(
                f"{unquote(file[1])} cannot be read; it may be damaged, cut short or unlike the other files: "
                f"{_reason(messages[-1])}"
            ) from error
        raise InputError(f"{name} cannot be read: {_reason(messages[-1])}") from error


def _messages(error: BaseException) -> list[str]:
    """The text of each exception in the JVM's chain of causes, outermost first."""
    return [cause.toString() for cause in _causes(error)] or [str(error)]


def _reason(message: str) -> str:
    """The sentence in a JVM message, without class names, codes and query plans."""
    line = re.sub(r"^([\w.$]+(Exception|Error): |\[[A-Z_.\d]+\] |\s)+", "", message).partition("\n")[0]
    return re.sub(r"\s*SQLSTATE: \w+", "", line).rstrip(" ;")[:400]
