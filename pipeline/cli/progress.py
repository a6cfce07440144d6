"""Showing how far a stage has come: a bar on a terminal, and plain log lines anywhere else."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import NamedTuple

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from psembed.errors import PsembedError

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
FIRST_LINE_SECONDS, LONGEST_LINE_SECONDS = 2.0, 60.0  # lines come less often as a stage goes on


class Reading(NamedTuple):
    share: float  # of the stage that is done
    done: float  # in `unit`
    unit: str
    note: str = ""


Gauge = Callable[[], Reading | None]


def describe(reading: Reading, first: Reading, seconds: float) -> str:
    """Rate and time left, from the progress since a first reading `seconds` ago."""
    gained = reading.share - first.share
    if gained <= 0:
        return reading.note
    left = timedelta(seconds=round(seconds * (1 - reading.share) / gained))
    rate = (reading.done - first.done) / seconds
    speed = f"{rate:,.0f}" if rate >= 100 else f"{rate:.2g}"
    return ", ".join(filter(None, [f"{speed} {reading.unit}/s", f"{left} left", reading.note]))


@contextmanager
def showing(stage: str, gauge: Gauge, terminal: Console | None) -> Iterator[None]:
    """Read `gauge` from another thread while the block runs."""
    finished = threading.Event()
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    bar = Progress(*columns, TextColumn("{task.fields[text]}"), console=terminal, transient=True, refresh_per_second=2)
    task = bar.add_task(stage, total=None, text="")

    def watch() -> None:
        began = last_line = time.monotonic()
        first: tuple[Reading, float] | None = None
        while not finished.wait(POLL_SECONDS):
            now, reading = time.monotonic(), None
            with suppress(PsembedError):  # the stage itself reports a tier in trouble
                reading = gauge()
            if reading is None or finished.is_set():
                continue
            # The rate counts from the first progress, so that getting going does not drag it down.
            if first is None or not 0 < first[0].share <= reading.share:
                first = reading, now
            text = describe(reading, first[0], now - first[1])
            bar.update(task, total=1, completed=reading.share, text=text)
            pause = min(LONGEST_LINE_SECONDS, max(FIRST_LINE_SECONDS, (now - began) / 4))
            if not terminal and reading.share > first[0].share and now - last_line >= pause:
                log.info("%s: %.0f%%, %s", stage, 100 * reading.share, text)
                last_line = now

    threading.Thread(target=watch, daemon=True).start()
    try:
        with bar if terminal else nullcontext():
            yield
    finally:
        finished.set()
