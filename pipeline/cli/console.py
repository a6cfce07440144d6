"""How the command speaks: log lines on standard error, and one message and an exit code for a failure."""

import errno
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from rich.console import Console

from psembed.errors import PsembedError, local_error
from psembed.pipeline.cli import signals


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time: while a progress bar shows, this is a stand-in that prints above it.
        print(printable(self.format(record)), file=sys.stderr, flush=True)


def printable(text: str, one_cell: bool = False) -> str:
    """Spell out control characters, so that a user's id cannot drive the terminal. In a cell, tabs and newlines too."""
    controls = r"[\x00-\x1f\x7f-\x9f]" if one_cell else r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"
    return re.sub(controls, lambda match: repr(match[0])[1:-1], text)


def terminal() -> Console | None:
    return Console(stderr=True) if sys.stderr.isatty() else None


def start_logging(timestamps: bool = False) -> None:
    handler, logger = _Lines(), logging.getLogger("psembed")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s" if timestamps else "%(message)s"))
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


@contextmanager
def one_message(verbose: bool) -> Iterator[None]:
    """End the process with one message if the block fails; with `verbose`, an unforeseen failure is shown whole."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        if signals.received():
            raise
        notes = getattr(error, "__notes__", [])
        if isinstance(error, KeyboardInterrupt):
            _fail(["interrupted", *notes], signals.INTERRUPTED)
        if known := _known(error):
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
        from psembed.spark_jobs.engine.storage_errors import storage_error_in_job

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
