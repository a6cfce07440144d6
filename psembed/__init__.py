"""Node embeddings from edge tables, on Spark and a parameter server.

The names in `__all__` are the public API; docs/reference.md lists them. Everything else may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from psembed.errors import BusyError, DivergedError, GateError, InputError, PsembedError, StorageError, TierError

if TYPE_CHECKING:
    from psembed.pipeline.api.functions import (
        circles,
        embed,
        erase,
        evaluate,
        export,
        fit,
        infer,
        key_nodes,
        list_runs,
        lookalike,
        plan,
        predict,
        prune,
        recommend,
        refresh,
        rollback,
        split,
        train,
        tune,
        verify,
        walk,
    )
    from psembed.pipeline.serving.loaded import LoadedRun, load
    from psembed.pipeline.serving.queries import Match
    from psembed.psserver.client.tables import Tables

__all__ = [
    "BusyError",
    "DivergedError",
    "GateError",
    "InputError",
    "LoadedRun",
    "Match",
    "PsembedError",
    "StorageError",
    "Tables",
    "TierError",
    "circles",
    "embed",
    "erase",
    "evaluate",
    "export",
    "fit",
    "infer",
    "key_nodes",
    "list_runs",
    "load",
    "lookalike",
    "plan",
    "predict",
    "prune",
    "recommend",
    "refresh",
    "rollback",
    "split",
    "train",
    "tune",
    "verify",
    "walk",
]

# Imported on first use, so that a server or an application never loads Spark.
_LAZY = {
    "pipeline.serving.loaded": ["LoadedRun", "Match", "load"],
    "psserver.client.tables": ["Tables"],
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'psembed' has no attribute {name!r}")
    module = next((module for module, names in _LAZY.items() if name in names), "pipeline.api.functions")
    return getattr(import_module(f"psembed.{module}"), name)


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
