"""Every setting's default, check and help. Flags, config files and the Python API all come from here."""

import difflib
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator, model_validator

from psembed.errors import InputError, require
from psembed.psserver.specs import MAX_DIM, MAX_REPLICAS, MAX_WINDOW
from psembed.spark_jobs.sources.settings import SourceSettings

if TYPE_CHECKING:
    from psembed.psserver.access import Access

Schema = TypeVar("Schema", bound=BaseModel)

MAX_WALK_LENGTH = 10_000
RUN_ID = r"^[A-Za-z0-9][A-Za-z0-9_.+=-]{0,127}$"


class GraphSettings(BaseModel):
    directed: bool = Field(False, description="Follow edges from src to dst only.")
    repeats: Literal["sum", "max", "mean"] = Field("sum", description="How the weights of a repeated edge merge.")


class WalkSettings(BaseModel):
    walks_per_node: int = Field(10, ge=1, le=100_000, description="Walks that start from each node.")
    walk_length: int = Field(80, ge=2, le=MAX_WALK_LENGTH, description="Nodes in a walk, the start included.")
    p: float = Field(1.0, ge=1e-6, le=1e6, description="node2vec's return parameter: a step back weighs 1/p.")
    q: float = Field(1.0, ge=1e-3, le=1e3, description="node2vec's in-out parameter: a step outward weighs 1/q.")


class TrainSettings(BaseModel):
    dim: int = Field(128, ge=1, le=MAX_DIM, description="Dimensions of a vector.")
    window: int = Field(10, ge=1, le=MAX_WINDOW, description="Context nodes on each side of a node in a walk.")
    learning_rate: float | None = Field(None, gt=0, le=1e38, description="Starting rate (default: the algorithm's).")
    slices: int | None = Field(None, ge=1, le=64, description="Column slices (default: one a server, up to 8).")
    run_id: str | None = Field(
        None, pattern=RUN_ID, description="Name of the run; giving it again resumes the run (default: the time)."
    )
    checkpoint_seconds: float = Field(600, gt=0, description="Time between checkpoints.")
    sync_seconds: float = Field(5, gt=0, le=86400, description="Time between updates of a slice's other copies.")


class AlgorithmSettings(BaseModel):
    algorithm: Literal["node2vec", "line", "metapath2vec", "hope", "struc2vec", "temporal", "mf"] = Field(
        "node2vec", description="The method; node2vec with p = q = 1 is DeepWalk, and mf factorises ratings."
    )
    smooth: float = Field(
        1.0,
        ge=0,
        le=100,
        description="Add this many times its neighbours' mean to each vector, and fix its length. 0: plain U + V.",
    )
    order: Literal["first", "second", "both"] = Field(
        "both", description="line: bring neighbours together, or nodes with the same neighbours, or half of each."
    )
    samples_per_node: int = Field(400, ge=1, le=10**7, description="line: edges to draw, divided by the nodes.")
    metapath: tuple[str, ...] = Field(
        (), description="metapath2vec: types to walk through, such as author,paper,author. May be given several times."
    )
    typed_negatives: bool = Field(False, description="metapath2vec: draw negatives within the context's type.")
    proximity: Literal["katz", "common-neighbours"] = Field(
        "katz", description="hope: count paths of any length, or those of two edges."
    )
    katz_beta: float | None = Field(
        None, gt=0, description="hope: each further edge multiplies a path by this (default: to suit the graph)."
    )
    svd_tolerance: float = Field(
        0.05, ge=1e-6, le=1, description="hope: stop once no singular value changes by more than this share."
    )
    layers: int = Field(4, ge=1, le=6, description="struc2vec: layers; layer k compares the degrees k steps away.")
    recency: float = Field(
        2.0, ge=0, le=1000, description="temporal: times that a weight halves over the edges' mean age."
    )
    epochs: int = Field(20, ge=1, le=100_000, description="mf: passes over the ratings.")
    staleness: Annotated[int, Field(ge=0, lt=2**31)] | Literal["unbounded"] = Field(
        3, description="mf: clocks by which a worker may lead the slowest, or unbounded."
    )
    regularisation: float = Field(1.0, ge=0, le=1e6, description="mf: multiplies the penalty on the factors.")
    holdout: float = Field(0.05, ge=0, le=0.5, description="mf: share of the ratings kept from training, for the RMSE.")

    @field_validator("metapath", mode="before")
    @classmethod
    def _one_or_several(cls, value: object) -> object:
        return (value,) if isinstance(value, str) else () if value is None else value

    @property
    def metapaths(self) -> list[tuple[str, ...]]:
        return [tuple(name.strip() for name in path.split(",")) for path in self.metapath]


class RefreshSettings(BaseModel):
    cold: bool = Field(False, description="Train from nothing, then rotate the vectors onto the live run's space.")
    retain: int = Field(7, ge=0, lt=2**31, description="Refreshes for which a node with no edge left keeps its vector.")
    keep: int | None = Field(None, ge=1, description="Afterwards, prune to this many runs (default: keep all).")
    data_time: str | None = Field(
        None, description="Date, time or Unix epoch that the data is as of (default: its newest edge's, or now)."
    )
    force: bool = Field(False, description="Publish even if a gate fails.")
    gate_holdout: float = Field(0.01, ge=0, le=0.5, description="Share of the edges kept from training, for the AUC.")
    max_shrink: float = Field(0.2, ge=0, le=1, description="Gate: share of the nodes, edges or rows that may vanish.")
    max_drift: float = Field(0.2, ge=0, le=1, description="Gate: how far old nodes' mean cosine may fall below 1.")
    min_auc: float = Field(0.55, ge=0, le=1, description="Gate: least AUC on the held-out edges.")
    max_auc_drop: float = Field(0.02, ge=0, le=1, description="Gate: how far that may be below the previous vectors'.")

    @field_validator("data_time", mode="before")
    @classmethod
    def _date_as_text(cls, value: object) -> object:
        return value.isoformat() if isinstance(value, date) else value


class AccessSettings(BaseModel):
    token_file: str | None = Field(None, description="File that holds the tier's token.")
    tls_ca: str | None = Field(None, description="Use TLS, and trust peers by the authority in this PEM file.")
    tls_cert: str | None = Field(None, description="PEM file of this side's certificate.")
    tls_key: str | None = Field(None, description="PEM file of that certificate's key.")
    tls_name: str | None = Field(None, description="Name that peers' certificates must have (default: their host).")
    mutual_tls: bool = Field(False, description="As a server, refuse clients without a trusted certificate.")

    def access(self) -> "Access":
        from psembed.psserver.access import Access  # gRPC is slow to import

        return Access.load(**self.model_dump(include=set(AccessSettings.model_fields)))


class JobSettings(AccessSettings):
    seed: int = Field(0, ge=0, lt=2**63, description="Seed of all randomness.")
    servers: int = Field(2, ge=1, le=256, description="Parameter servers that the job starts for itself.")
    ps: str | None = Field(
        None, pattern=r"^\S+:\d{1,5}$", description="HOST:PORT of a standing tier's coordinator, to use instead."
    )
    replicas: int = Field(1, ge=1, le=MAX_REPLICAS, description="Copies of each partition, each on another server.")
    workers: int | None = Field(None, ge=1, le=4096, description="Tasks that work at once (default: Spark's cores).")
    timeout: float = Field(120, ge=1, le=86400, description="Seconds to wait for a server before giving up.")


_TRAINED = ["slices", "smooth", "learning_rate"]
_WALKED = [*_TRAINED, "walks_per_node", "walk_length", "window"]
# Of the settings that not every algorithm has.
_SETTINGS_OF = {
    "node2vec": [*_WALKED, "directed", "repeats", "p", "q"],
    "line": [*_TRAINED, "directed", "repeats", "order", "samples_per_node"],
    "metapath2vec": [*_WALKED, "directed", "repeats", "metapath", "typed_negatives"],
    "hope": ["slices", "directed", "repeats", "proximity", "katz_beta", "svd_tolerance"],
    "struc2vec": [*_WALKED, "layers"],
    "temporal": [*_WALKED, "directed", "recency"],
    "mf": ["learning_rate", "directed", "epochs", "staleness", "regularisation", "holdout"],
}


def ignored_by(algorithm: str) -> set[str]:
    return {name for names in _SETTINGS_OF.values() for name in names} - set(_SETTINGS_OF[algorithm])


class Settings(
    RefreshSettings, JobSettings, TrainSettings, WalkSettings, AlgorithmSettings, GraphSettings, SourceSettings
):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="after")
    def _agree(self) -> Self:
        require((self.slices or 1) <= self.dim, f"--slices {self.slices} is more than --dim {self.dim}")
        require(
            self.ps or self.replicas <= self.servers, f"--replicas {self.replicas} needs at least as many --servers"
        )
        return self

    @model_validator(mode="after")
    def _suit_the_algorithm(self, info: ValidationInfo) -> Self:
        inherits = info.context == "refresh"
        if inherits and "algorithm" not in self.model_fields_set:
            return self  # it is the live run's, and these checks are made once that is known
        changed = [name for name, field in type(self).model_fields.items() if getattr(self, name) != field.default]
        for name in changed:
            users = [algorithm for algorithm, names in _SETTINGS_OF.items() if name in names]
            require(
                not users or self.algorithm in users,
                f"{flag(name)} is for --algorithm {' or '.join(users)}, and {self.algorithm} would ignore it",
            )
        require(self.dim > 1 or self.algorithm != "line" or self.order != "both", "--order both needs a --dim of 2")
        require(not self.katz_beta or self.proximity == "katz", "--katz-beta is for --proximity katz")
        require(not (self.half_life and "recency" in changed), "--half-life takes the place of --recency; give one")
        require(not self.half_life or self.algorithm != "struc2vec", "struc2vec ignores weights, and so --half-life")
        require(
            inherits or self.metapath or self.algorithm != "metapath2vec",
            "--algorithm metapath2vec needs a --metapath, such as author,paper,author",
        )
        for text, path in zip(self.metapath, self.metapaths, strict=True):
            require(len(path) > 1 and all(path), f"--metapath {text!r} should be node types with commas between them")
            require(
                path[0] == path[-1],
                f"--metapath {text} should end with the type that it starts with, since a walk goes round it; "
                f"try {','.join(path + path[-2::-1])}",
            )
        if self.algorithm == "mf":
            require(self.dim >= 3, "--algorithm mf needs a --dim of 3 or more: two columns hold the biases")
            require(not self.half_life, "--half-life would change the ratings of --algorithm mf; use --since")
            require(not self.sequences, "--algorithm mf needs ratings, and --sequences makes edges that have none")
        return self

    @property
    def ends_differ(self) -> bool:
        return self.algorithm == "mf"

    def of_result(self) -> dict[str, Any]:
        """The settings that decide what is computed, as opposed to where and how fast."""
        how = {*JobSettings.model_fields, "slices", "run_id", "checkpoint_seconds", "sync_seconds"} - {"seed"}
        return self.model_dump(mode="json", exclude=how | set(RefreshSettings.model_fields))


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def load_settings(given: Mapping[str, Any], file: Path | None = None, refresh: bool = False) -> Settings:
    return load_into(Settings, given, file, refresh)


def load_into(schema: type[Schema], given: Mapping[str, Any], file: Path | None, refresh: bool = False) -> Schema:
    """The settings in a YAML or JSON file, overridden by those `given`."""
    stored = _read_config(file) if file else {}
    try:
        return schema.model_validate({**stored, **given}, context="refresh" if refresh else None)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        where = flag(name) if name in given else f"{file}: {name}"
        if problem["type"] == "extra_forbidden":
            close = difflib.get_close_matches(name, schema.model_fields, 1)
            raise InputError(f"{where} is not a setting" + (f"; did you mean {close[0]}?" if close else "")) from None
        raise InputError(f"{where} is {problem['input']!r}: {problem['msg'][0].lower()}{problem['msg'][1:]}") from None


def _read_config(file: Path) -> dict[str, Any]:
    """Values are read as text and converted by the schema: YAML's own guesses would turn a run id 010 into 8."""
    try:
        document = yaml.compose(file.read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{file} is not YAML or JSON: {' '.join(str(error).split())}") from None
    if document is None:
        return {}
    require(isinstance(document, yaml.MappingNode), f"{file} should hold lines of `setting: value`")
    values: dict[str, Any] = {}
    for key, value in document.value:
        name, line = str(key.value).replace("-", "_"), f"{file}, line {key.start_mark.line + 1}"
        require(name not in values, f"{line}: {name} is set twice")
        if name == "metapath" and isinstance(value, yaml.SequenceNode):
            paths = [path.value for path in value.value]
            require(all(isinstance(path, str) for path in paths), f'{line}: write each metapath like "a,b,a"')
            values[name] = paths
            continue
        require(isinstance(value, yaml.ScalarNode), f"{line}: {name} takes a single value")
        values[name] = None if value.tag.endswith(":null") else value.value
    return values
