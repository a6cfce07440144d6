"""This machine: its memory and cores, the installed release, and local files that no reader finds half written."""

import ctypes
import math
import os
import platform
import resource
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import psutil

from psembed.errors import local_error

MACHINE = platform.node()
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


def total_memory() -> int:
    """The machine's bytes, or the container's limit if that is lower."""
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def free_memory(reserved: int = 0) -> int:
    """The bytes that are free, as far as they leave `reserved` of the total to another process."""
    return max(0, min(psutil.virtual_memory().available, total_memory() - reserved))


def usable_cores() -> int:
    """Those that this process may run on, or the container's quota if that is lower."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota, period = _CPU_QUOTA.read_text().split() if _CPU_QUOTA.exists() else ("max", "")
    return min(cores, math.ceil(int(quota) / int(period))) if quota.isdigit() else cores


def peak_memory() -> int:
    """The most bytes that this process has had resident. On Linux, getrusage would count its parent's too."""
    if sys.platform == "linux":
        return int(Path("/proc/self/status").read_bytes().partition(b"VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def tune_malloc(largest: int = 4 << 20, kept: int = 32 << 20) -> None:
    """Have glibc reuse the memory of freed messages, in few heaps: up to `kept` bytes, in pieces up to `largest`.

    It would give each thread a heap, and hand a large message's pages back only to fault them in for the next.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_M_ARENA_MAX, 2), (_M_MMAP_THRESHOLD, largest), (_M_TRIM_THRESHOLD, kept)):
            ctypes.CDLL(None).mallopt(option, value)


def tune_malloc_for_tables() -> None:
    """For a process that works on the columns of a bucket or a block."""
    tune_malloc(largest=32 << 20, kept=128 << 20)


def release() -> str:
    return version("psembed")


def is_private(status: os.stat_result) -> bool:
    """Whether a file or a folder is this user's, and closed to all others."""
    return status.st_uid == os.geteuid() and not status.st_mode & 0o077


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """An unused hidden name in the same folder. Whatever has that name after the block is removed."""
    scratch = path.with_name(f".psembed-{uuid.uuid4().hex}")
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        with suppress(OSError):
            scratch.unlink()


def rename_over(draft: Path, path: Path) -> None:
    """The new file gets the permissions of the one that it replaces."""
    with suppress(OSError):  # there is none, or the file system has no modes
        shutil.copymode(path, draft)
    draft.replace(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Where to write a draft. If the block succeeds, the draft is synced to disk and renamed to `path`."""
    with scratch_beside(path) as draft:
        yield draft
        if draft.is_file():
            with draft.open("rb") as file:
                os.fsync(file.fileno())
        rename_over(draft, path)


def replace_text(path: Path, text: str, mode: int = 0o666) -> None:
    try:
        with replacing(path) as draft:
            draft.touch(mode)
            draft.write_text(text, encoding="utf-8")
    except OSError as error:
        raise local_error(error, f"cannot write to {path}") from None
