"""How a command speaks and ends: log lines, one message and an exit code for a failure, and SIGINT, SIGTERM and SIGHUP.

The command gets a few seconds to clean up, but nothing depends on that. Whatever it stores must allow a retry after
SIGKILL too, and its child processes end by themselves when their standard input closes.
"""

import errno
import logging
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import psutil
from rich.console import Console

from psembed.errors import PsembedError, local_error
from psembed.pipeline import printable

INTERRUPTED = 130
# Together they stay under the 10 s after which Docker sends SIGKILL.
CLEANUP_SECONDS = 5.0
CHILDREN_SECONDS = 3.0

_received: list[signal.Signals] = []
_ending = threading.Lock()


def received() -> bool:
    """Whether a signal came. Any error after it is only its consequence, such as a call to a JVM that got it too."""
    return bool(_received)


@contextmanager
def ending_on_signals() -> Iterator[None]:
    """Raise KeyboardInterrupt in the block at the first signal, and end the process however the block then ends."""
    stderr = os.dup(2)  # the descriptor 2 is redirected while Spark starts

    def interrupt(number: int, _: object) -> None:
        if _received:
            return
        _received.append(signal.Signals(number))
        logging.disable()  # py4j logs a trace for each call that is cut off
        threading.excepthook, sys.unraisablehook = lambda _: None, lambda _: None
        threading.Timer(CLEANUP_SECONDS, _end, [stderr, []]).start()  # a finalizer may swallow the exception
        raise KeyboardInterrupt

    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = [signal.SIGINT, signal.SIGTERM] + ([] if under_nohup else [signal.SIGHUP])
    previous = {number: signal.getsignal(number) for number in numbers}
    notes: list[str] = []
    try:
        for number in numbers:
            signal.signal(number, interrupt)
        yield
    except BaseException as error:
        notes = getattr(error, "__notes__", [])
        raise
    finally:
        if _received:
            _end(stderr, notes)
        for number, handler in previous.items():
            signal.signal(number, handler)
        os.close(stderr)


def _end(stderr: int, notes: list[str]) -> NoReturn:
    _ending.acquire()  # for good: of the command and the timer, only the first gets past
    try:
        with suppress(OSError):  # after SIGHUP the terminal is gone
            os.write(stderr, "; ".join([f"psembed: interrupted by {_received[0].name}", *notes]).encode() + b"\n")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        _end_children()
    finally:
        os._exit(INTERRUPTED)


def _end_children() -> None:
    """SIGTERM comes first, so that the JVM removes its temporary files."""
    children = psutil.Process().children(recursive=True)
    for child in children:
        with suppress(psutil.Error):
            child.terminate()
    for child in psutil.wait_procs(children, CHILDREN_SECONDS)[1] + psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time: while a progress bar shows, this is a stand-in that prints above it.
        print(printable(self.format(record)), file=sys.stderr, flush=True)


def terminal() -> Console | None:
    return Console(stderr=True) if sys.stderr.isatty() else None


def start_logging(timestamps: bool = False) -> None:
    handler = _Lines()
    logger = logging.getLogger("psembed")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s" if timestamps else "%(message)s"))
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO)


@contextmanager
def one_message(verbose: bool) -> Iterator[None]:
    """End the process with one message if the block fails; with `verbose`, an unforeseen failure is shown whole."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if received():
            raise
        notes = getattr(error, "__notes__", [])
        if isinstance(error, KeyboardInterrupt):
            _fail(["interrupted", *notes], INTERRUPTED)
        if (known := _known(error)) and not (verbose and type(known) is PsembedError):
            _fail([str(known), *notes], known.exit_code)
        if verbose or isinstance(error, BrokenPipeError):
            raise
        _fail([f"{_cause(error)} (--verbose shows the details)", *notes], PsembedError.exit_code)


def _known(error: Exception) -> PsembedError | None:
    """The error if it is ours, or ours in its place if it is the storage's."""
    if isinstance(error, PsembedError):
        return error
    if isinstance(error, OSError) and (error.filename or error.errno in (errno.ENOSPC, errno.EDQUOT)):
        return local_error(error, error.filename or "cannot write")
    if "py4j" in sys.modules:  # only a command that uses Spark may import it
        from psembed.spark_jobs.engine.failures import storage_error_in_job

        return storage_error_in_job(error)
    return None


def _cause(error: Exception) -> str:
    """The innermost error in the traces that Spark nests, or else the first line."""
    text = str(error).strip()
    causes = re.findall(r"^\s*(?:Caused by|)[: ]*(?:[\w$]+\.)*(\w+(?:Error|Exception): .+)$", text, re.MULTILINE)
    return (causes[-1] if causes else f"{type(error).__name__}: {text.partition(chr(10))[0]}")[:500]


def _fail(parts: list[str], code: int) -> NoReturn:
    print(f"psembed: {printable('; '.join(parts))}", file=sys.stderr)
    sys.exit(code)
