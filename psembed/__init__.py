"""Node embeddings from edge tables, on Spark and a parameter server.

The names in `__all__` are the public API; docs/reference.md lists them. Everything else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from psembed.errors import BusyError, DivergedError, GateError, InputError, PsembedError, StorageError, TierError

if TYPE_CHECKING:
    from psembed.pipeline.api import embed, refresh
    from psembed.psserver.client.tables import Tables

__all__ = [
    "BusyError",
    "DivergedError",
    "GateError",
    "InputError",
    "PsembedError",
    "StorageError",
    "Tables",
    "TierError",
    "embed",
    "refresh",
]

# Imported on first use, so that a server never loads Spark.
_LAZY = {"Tables": "psembed.psserver.client.tables", "embed": "psembed.pipeline.api", "refresh": "psembed.pipeline.api"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'psembed' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
