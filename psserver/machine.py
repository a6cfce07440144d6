"""What this machine and this installation have to offer."""

import platform
from importlib.metadata import version
from pathlib import Path

import psutil

MACHINE = platform.node()
_CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


def free_memory() -> int:
    """The bytes that are free, up to the limit of the container if there is one."""
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    return min([psutil.virtual_memory().available, *(int(limit) for limit in limits if limit.isdigit())])


def release() -> str:
    return version("psembed")
