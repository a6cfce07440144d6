"""Ending a command on SIGINT, SIGTERM or SIGHUP: one line, exit code 130, and no process left behind.

The command gets a few seconds to clean up, but nothing depends on that. Whatever it stores must allow a retry after
SIGKILL too, and its child processes end by themselves when their standard input closes.
"""

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import psutil

INTERRUPTED = 130
# Together they stay under the 10 s after which Docker sends SIGKILL.
CLEANUP_SECONDS, CHILDREN_SECONDS = 5.0, 3.0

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
