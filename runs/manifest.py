"""`manifest.json`: what a run is. docs/runs.md describes each key."""

import json
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from psembed.errors import InputError, require
from psembed.runs.storage.places import Place

FORMAT = 2

TimeSource = Literal["given", "edges", "clock", "unknown"]
Metric = Literal["cosine", "dot"]


class Record(BaseModel):
    """Stored JSON, checked when it is read. A key that was never set is not written, and an unknown one is kept."""

    model_config = ConfigDict(extra="allow")

    @classmethod
    def load(cls, file: Place) -> Self:
        try:
            return cls.model_validate(cls._migrated(file, json.loads(file.read())))
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(f"{file} is damaged: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
        except (ValueError, FileNotFoundError):
            raise InputError(f"{file} is missing or damaged") from None

    @classmethod
    def _migrated(cls, file: Place, stored: Any) -> Any:
        return stored

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)

    def save(self, file: Place) -> None:
        file.replace(json.dumps(self.as_dict(), indent=2, ensure_ascii=False) + "\n")


class DataTime(Record):
    """The time that a run's data is as of, in Unix seconds, and how that is known."""

    data_time: float
    data_time_from: TimeSource


class Manifest(DataTime):
    format: int
    run_id: str
    psembed: str
    created: str
    space: str
    previous: str | None
    refreshes: int
    backfill: bool
    nodes: int
    dim: int
    typed: bool
    metric: Metric
    vectors: dict[str, str]  # the role of each vector column: "node", "source" or "target"
    command: str
    inputs: list[str]
    config: dict[str, Any]
    recipe: dict[str, Any] | None = None  # the algorithm's constants; older runs lack them

    @property
    def algorithm(self) -> str:
        return self.config["algorithm"]

    @classmethod
    def _migrated(cls, file: Place, stored: Any) -> Any:
        require(isinstance(stored, dict) and "format" in stored, f"{file} is damaged, or is not a psembed manifest")
        version = stored["format"]
        require(
            version in (1, FORMAT), f"{file} has format {version}, and this psembed reads {FORMAT}; upgrade psembed"
        )
        if version > 1:
            return stored
        # A run of format 1 was not smoothed, retained no departed node, and followed no other run.
        config = stored.get("config", {})
        if config.get("algorithm") == "node2vec":
            config = config | {"smooth": 0.0}
        added = {"data_time_from": "unknown", "previous": None, "refreshes": 0, "backfill": False, "config": config}
        return stored | added
