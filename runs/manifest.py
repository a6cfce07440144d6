"""`manifest.json`: what a run is. docs/runs.md describes each key."""

import json
import zlib
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from psembed.errors import InputError, require
from psembed.runs.storage import Location

FORMAT = 4

TimeSource = Literal["given", "edges", "clock", "unknown"]
Metric = Literal["cosine", "dot"]
Inference = Literal["neighbours", "mean", "softmax", "ratings", "none"]  # how a new node's edges give it a vector
_INFERENCE_IN_FORMAT_2: dict[str, Inference] = {"hope": "mean", "mf": "ratings", "struc2vec": "none"}


class Record(BaseModel):
    """Stored JSON, checked when it is read. A key that was never set is not written, and an unknown one is kept."""

    model_config = ConfigDict(extra="allow")

    @classmethod
    def load(cls, file: Location, advice: str = "") -> Self:
        try:
            return cls.model_validate(cls._migrated(file, json.loads(file.read())))
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, problem["loc"]))
            raise InputError(f"{file} is damaged: {key}: {problem['msg']}{advice}") from None
        except (ValueError, FileNotFoundError):
            raise InputError(f"{file} is missing or damaged{advice}") from None

    @classmethod
    def _migrated(cls, file: Location, stored: Any) -> Any:
        return stored

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)

    def save(self, file: Location) -> None:
        file.replace(json.dumps(self.as_dict(), indent=2, ensure_ascii=False) + "\n")


class DataTime(Record):
    """The time that a run's data is as of, in Unix seconds, and how that is known."""

    data_time: float
    data_time_from: TimeSource


class StoredFile(Record):
    bytes: int
    rows: int | None  # of a Parquet file
    crc32: int
    replaces: "StoredFile | None" = None  # the version that is still there, if a rewrite was interrupted

    @property
    def versions(self) -> list["StoredFile"]:
        return [self, *filter(None, [self.replaces])]


Role = Literal["target", "context", "negative"]


class Weighting(Record):
    """How a graph's rows become the weights of its edges. `runs.graph.training_weights` does the part for each row."""

    zero: float | None = None  # what a weight of 0 counts as; with None, such a row is no edge
    half_life: float | None = None  # in the unit of the times
    now: float = 0  # from which ages are counted
    repeats: Literal["sum", "max", "mean"] = "sum"  # how the rows of one edge merge
    heaviest: float | None = None  # that a merged weight may be
    power: float = 1  # of the merged weight
    roles: dict[str, Role] = Field(default_factory=dict)  # by kind of event, the commonest first; a negative weighs 0
    context: float = 1  # multiplies the weight of an event of that role
    dislike: float | None = None  # a row that is rated at most this weighs 0,
    unrated: bool = False  # unless its rating is 0, and that means none


class GraphLayout(Record):
    """Of `nodes/`, `graph/` and the tables that are stored by the same ranges."""

    bounds: list[int]  # range K has the indexes from bounds[K] up to bounds[K + 1]
    nodes: int  # the indexes below this are the graph's; the rest are retained, or were placed by their features
    types: dict[str, int]  # how many of the graph's indexes each type has, in their order; empty if untyped
    directed: bool  # training followed each row from its source to its destination only
    two_sided: bool  # no node is both a source and a destination
    weighting: Weighting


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
    files: dict[str, StoredFile] | None = None  # by their paths in the run's folder; None before format 3
    inference: Inference | None = None  # older runs lack it
    graph: GraphLayout | None = None  # from format 4 on
    unlisted_edges: bool = False  # it goes back by warm starts to a run that stored no graph
    erased: str | None = None  # the revision of the folder's list of erased nodes that it is clean of

    @property
    def algorithm(self) -> str:
        return self.config["algorithm"]

    @property
    def infers_by(self) -> Inference:
        return self.inference or _INFERENCE_IN_FORMAT_2.get(self.algorithm, "neighbours")

    def holds(self, part: str) -> bool:
        """Whether the run has this file or table, which is one that not every run has."""
        return any(name.partition("/")[0] == part for name in self.files or ())

    def save(self, file: Location) -> None:
        stored = self.as_dict()
        Record(**stored, **({"crc32": checksum(stored)} if self.format > 2 else {})).save(file)

    @classmethod
    def _migrated(cls, file: Location, stored: Any) -> Any:
        require(isinstance(stored, dict) and "format" in stored, f"{file} is damaged, or is not a psembed manifest")
        version = stored["format"]
        require(
            version in range(1, FORMAT + 1),
            f"{file} has format {version}, and this psembed reads {FORMAT}; upgrade psembed",
        )
        if version > 2 or "crc32" in stored:
            require("files" in stored, f"{file} is damaged: it lacks the key files")
            require(stored.pop("crc32", None) == checksum(stored), f"{file} is damaged: it has the wrong checksum")
        if version > 1:
            return stored
        # A run of format 1 was not smoothed, retained no departed node, and followed no other run.
        config = stored.get("config", {})
        if config.get("algorithm") == "node2vec":
            config = config | {"smooth": 0.0}
        added = {"data_time_from": "unknown", "previous": None, "refreshes": 0, "backfill": False, "config": config}
        return stored | added


def checksum(stored: dict[str, Any]) -> int:
    """Of the content, so that white space and the order of the keys do not matter."""
    return zlib.crc32(json.dumps(stored, sort_keys=True).encode())
