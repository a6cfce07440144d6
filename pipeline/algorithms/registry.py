"""The algorithms by name, and the common settings joined with theirs."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, create_model

from psembed.errors import require
from psembed.pipeline.algorithms import hne, hope, line, metapath2vec, node2vec, sdne, spectral, struc2vec, temporal
from psembed.pipeline.algorithms.base import Algorithm
from psembed.pipeline.algorithms.mf.spark import MatrixFactorisation
from psembed.pipeline.algorithms.ranking.spark import Ranking
from psembed.pipeline.settings import Settings, flag, load_into

ALGORITHMS: dict[str, type[Algorithm]] = {
    "node2vec": node2vec.Node2Vec,
    "line": line.Line,
    "metapath2vec": metapath2vec.Metapath2Vec,
    "hope": hope.Hope,
    "struc2vec": struc2vec.Struc2Vec,
    "temporal": temporal.Temporal,
    "spectral": spectral.Spectral,
    "sdne": sdne.Sdne,
    "hne": hne.Hne,
    "ranking": Ranking,
    "mf": MatrixFactorisation,
}


def algorithm_settings() -> type[BaseModel]:
    """`algorithm` itself, and each setting that an algorithm adds."""
    return _schemas(*ALGORITHMS.items())[0]


def all_settings() -> type[Settings]:
    return _schemas(*ALGORITHMS.items())[1]


@cache
def _schemas(*algorithms: tuple[str, type[Algorithm]]) -> tuple[type[BaseModel], type[Settings]]:
    choice = Settings.model_fields["algorithm"]
    names = tuple(name for name, _ in algorithms)
    fields: dict[str, Any] = {"algorithm": (Literal[names], Field(choice.default, description=choice.description))}
    for _, algorithm in algorithms:
        own = algorithm.Settings.model_fields
        fields |= {name: (field.annotation, field) for name, field in own.items() if name not in Settings.model_fields}
    return create_model("AlgorithmSettings", **fields), create_model("AllSettings", __base__=Settings, **fields)


def load_settings(given: Mapping[str, Any], file: Path | None = None, refresh: bool = False) -> Settings:
    """The chosen algorithm's own settings. A refresh gets `all_settings` until it has inherited the live run's."""
    settings = load_into(all_settings(), given, file)
    values = settings.model_dump(exclude_unset=True)
    if refresh and "algorithm" not in values:
        return settings
    for name in settings.model_dump(exclude_defaults=True):
        users = [key for key, one in ALGORITHMS.items() if name in one.Settings.model_fields.keys() - one.ignores]
        require(
            settings.algorithm in users,
            f"{flag(name)} is for --algorithm {' or '.join(users)}, and {settings.algorithm} would ignore it",
        )
    schema = ALGORITHMS[settings.algorithm].Settings
    return settings if refresh else schema(**{name: values[name] for name in values.keys() & schema.model_fields})


def stored_config(settings: Settings) -> dict[str, Any]:
    """Every setting for the manifest, with the other algorithms' at their defaults."""
    return all_settings()().model_dump(mode="json") | settings.model_dump(mode="json")
