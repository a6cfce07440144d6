"""What this machine and this installation have to offer."""

import ctypes
import platform
import resource
import sys
from importlib.metadata import version
from pathlib import Path

import psutil

MACHINE = platform.node()
_M_ARENA_MAX = -8
_CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


def free_memory() -> int:
    """The bytes that are free, up to the limit of the container if there is one."""
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    return min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit.isdigit())])


def peak_memory() -> int:
    """The most bytes that this process has had resident. On Linux, getrusage would count its parent's too."""
    if sys.platform == "linux":
        return int(Path("/proc/self/status").read_bytes().partition(b"VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def limit_malloc_arenas() -> None:
    """glibc gives threads heaps of their own, each of which keeps the messages that it has freed."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 2)


def release() -> str:
    return version("psembed")
