"""The settings that all algorithms share, the base of a command's options, and checking flags and a config file."""

import difflib
import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeVar, get_origin

import yaml
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

from psembed.errors import InputError, require
from psembed.psserver.specs import MAX_DIM, MAX_REPLICAS
from psembed.runs.layout import RUN_ID
from psembed.runs.storage.objects import without_secrets
from psembed.spark_jobs.sources import FEATURE_FLAGS, SourceSettings

if TYPE_CHECKING:
    from psembed.psserver.access import Access


# A refresh inherits every setting that decides the result, except these.
TONIGHTS = frozenset({"table", "sql", "until", "bad_rows"})  # they are about one night's edges
TABLES = frozenset({"features", "nodes"})  # inputs, like the edges: it must be given them again

Schema = TypeVar("Schema", bound=BaseModel)


class GraphSettings(BaseModel):
    directed: bool = Field(False, description="Follow edges from src to dst only.")
    repeats: Literal["sum", "max", "mean"] = Field("sum", description="How the weights of a repeated edge merge.")


class FeatureSettings(BaseModel):
    features: tuple[str, ...] = Field(
        (), description="Table of node features, as PATH or TYPE=PATH. May be given once for each node type."
    )

    @field_validator("features", mode="before")
    @classmethod
    def _one_or_several(cls, value: object) -> object:
        return () if value is None else (value,) if isinstance(value, str) else value


class TrainSettings(BaseModel):
    dim: int = Field(128, ge=1, le=MAX_DIM, description="Dimensions of a vector.")
    learning_rate: float | None = Field(None, gt=0, le=1e38, description="Starting rate (default: the algorithm's).")
    slices: int | None = Field(
        None, ge=1, le=64, description="Column slices (default: one a server, up to 8; on one host, one if that fits)."
    )
    run_id: str | None = Field(
        None, pattern=RUN_ID, description="Name of the run; giving it again resumes the run (default: the time)."
    )
    checkpoint_seconds: float = Field(600, gt=0, description="Time between checkpoints.")
    sync_seconds: float = Field(5, gt=0, le=86400, description="Time between updates of a slice's other copies.")


class RefreshSettings(BaseModel):
    cold: bool = Field(False, description="Train from nothing, then rotate the vectors onto the live run's space.")
    reset: tuple[str, ...] = Field(
        (), description="A setting not to inherit from the live run, such as half-life. May be given again."
    )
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

    @field_validator("reset", mode="before")
    @classmethod
    def _as_names(cls, value: object) -> object:
        names = () if value is None else (value,) if isinstance(value, str) else value
        if not isinstance(names, list | tuple):
            return names
        return [str(name).lstrip("-").replace("-", "_") for name in names]


class AccessSettings(BaseModel):
    token_file: str | None = Field(
        None, description="File that holds the tier's token (default, on loopback: your own)."
    )
    tls_ca: str | None = Field(None, description="Use TLS, and trust peers by the authority in this PEM file.")
    tls_cert: str | None = Field(None, description="PEM file of this side's certificate.")
    tls_key: str | None = Field(None, description="PEM file of that certificate's key.")
    tls_name: str | None = Field(None, description="Name that peers' certificates must have (default: their host).")
    mutual_tls: bool = Field(False, description="As a server, refuse clients without a trusted certificate.")

    def access(self) -> "Access":
        from psembed.psserver.access import Access  # gRPC is slow to import

        return Access.load(**self.model_dump(include=set(AccessSettings.model_fields)))


class TierSettings(AccessSettings):
    servers: int = Field(2, ge=1, le=256, description="Parameter servers that the job starts for itself.")
    ps: str | None = Field(
        None, pattern=r"^\S+:\d{1,5}$", description="HOST:PORT of a standing tier's coordinator, to use instead."
    )
    replicas: int = Field(1, ge=1, le=MAX_REPLICAS, description="Copies of each partition, each on another server.")
    timeout: float = Field(120, ge=1, le=86400, description="Seconds to wait for a server before giving up.")

    def access(self) -> "Access":
        return super().access().calling(self.ps) if self.ps else super().access()


class JobSettings(TierSettings):
    seed: int = Field(0, ge=0, lt=2**63, description="Seed of all randomness.")
    workers: int | None = Field(None, ge=1, le=4096, description="Tasks that work at once (default: Spark's cores).")


class LookupSettings(TierSettings):
    """Of a command that looks up rows of a run."""

    memory_gib: float | None = Field(
        None, ge=0, description="A larger look-up table goes to the tier (default: 2 on a cluster, else what is free)."
    )


class Settings(
    RefreshSettings, JobSettings, LookupSettings, TrainSettings, FeatureSettings, GraphSettings, SourceSettings
):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    # Unless the user gives one of these, its default is only a bound, and the run chooses the value.
    chosen_from_data: ClassVar[frozenset[str]] = frozenset()

    algorithm: str = Field(
        "node2vec",
        description="The method. To recommend, use ranking. For likeness, use node2vec, which predicts links "
        "better; spectral trains much faster, and mostly classifies nodes as well. mf factorises ratings.",
    )

    @model_validator(mode="after")
    def _agree(self) -> Self:
        require((self.slices or 1) <= self.dim, f"--slices {self.slices} is more than --dim {self.dim}")
        require(
            self.ps or self.replicas <= self.servers, f"--replicas {self.replicas} needs at least as many --servers"
        )
        return self

    @field_serializer("features", "nodes", when_used="json-unless-none")
    def _without_secrets(self, paths: str | tuple[str, ...]) -> str | list[str]:
        def plain(path: str) -> str:
            kind, equals, rest = path.partition("=")
            return without_secrets(path) if "://" in kind else kind + equals + without_secrets(rest)

        return plain(paths) if isinstance(paths, str) else list(map(plain, paths))

    def of_result(self) -> dict[str, Any]:
        """The settings that decide what is computed, as opposed to where and how fast."""
        how = {*JobSettings.model_fields, "memory_gib", "slices", "run_id", "checkpoint_seconds", "sync_seconds"} - {
            "seed"
        }
        left_open = self.chosen_from_data - self.model_fields_set
        return self.model_dump(mode="json", exclude=how | set(RefreshSettings.model_fields) | left_open)

    def reading(self) -> dict[str, Any]:
        """The settings of the input that were given."""
        return self.model_dump(include=set(SourceSettings.model_fields), exclude_unset=True)

    def require_edges(self, paths: Sequence[str]) -> None:
        require(paths or self.table or self.sql, "name the edges: a file, a folder or a glob, or --table or --sql")


class Options(BaseModel):
    """Of one command. Each field with a description is a flag, whose value its `title` names, and a keyword."""

    model_config = Settings.model_config

    # The settings that the command takes too, which a config file may give.
    groups: ClassVar[tuple[type[BaseModel], ...]] = ()

    @field_validator("*", mode="before")
    @classmethod
    def _from_python(cls, value: object, info: ValidationInfo) -> object:
        name = str(info.field_name)
        if isinstance(value, bool):  # which would pass for 0 or 1
            require(cls.model_fields[name].annotation is bool, f"{flag(name)} is {value}, and is no switch")
        return os.fspath(value) if isinstance(value, os.PathLike) else value


class ReadOptions(Options):
    run_id: str | None = Field(None, description="Read this run instead of the latest.")


class ResultOptions(ReadOptions):
    to: str | None = Field(
        None,
        title="TABLE",
        description="New table to write: CSV if its name ends in .csv, else Parquet (default: print).",
    )


class SessionOptions(ResultOptions):
    workers: int | None = Field(
        None, ge=1, le=4096, description="Threads, or slots of local Spark (default: the cores)."
    )


def fields_of(groups: Iterable[type[BaseModel]]) -> dict[str, FieldInfo]:
    """Those that say how features are read go only with `features`."""
    fields = {name: field for group in groups for name, field in group.model_fields.items()}
    return {name: field for name, field in fields.items() if "features" in fields or name not in FEATURE_FLAGS}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def load_into(schema: type[Schema], given: Mapping[str, Any], file: Path | None) -> Schema:
    """The settings in a YAML or JSON file, overridden by those `given`."""
    stored = _read_config(file, schema)
    try:
        return schema.model_validate({**stored, **given})
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        where = flag(name) if name in given else f"{file}: {name}"
        if problem["type"] == "extra_forbidden":
            close = difflib.get_close_matches(name, fields_of([schema, *getattr(schema, "groups", ())]), 1)
            raise InputError(f"{where} is not a setting" + (f"; did you mean {close[0]}?" if close else "")) from None
        raise InputError(f"{where} is {problem['input']!r}: {problem['msg'][0].lower()}{problem['msg'][1:]}") from None


def _read_config(file: Path | None, schema: type[BaseModel]) -> dict[str, Any]:
    """Values are read as text and converted by the schema: YAML's own guesses would turn a run id 010 into 8."""
    values: dict[str, Any] = {}
    for key, value in _entries(file):
        name = str(key.value).replace("-", "_")
        line = f"{file}, line {key.start_mark.line + 1}"
        require(name not in values, f"{line}: {name} is set twice")
        repeatable = name in schema.model_fields and get_origin(schema.model_fields[name].annotation) is tuple
        if repeatable and isinstance(value, yaml.SequenceNode):
            values[name] = [item.value for item in value.value]
            require(all(isinstance(item, str) for item in values[name]), f'{line}: write each {name} like "a,b,a"')
            continue
        require(isinstance(value, yaml.ScalarNode), f"{line}: {name} takes a single value")
        values[name] = None if value.tag.endswith(":null") else value.value
    return values


def file_keys(file: Path | None) -> list[str]:
    return [str(key.value).replace("-", "_") for key, _ in _entries(file)]


def _entries(file: Path | None) -> list[tuple[yaml.Node, yaml.Node]]:
    try:
        document = yaml.compose(file.read_bytes(), yaml.SafeLoader) if file else None
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{file} is not YAML or JSON: {' '.join(str(error).split())}") from None
    if document is None:
        return []
    require(isinstance(document, yaml.MappingNode), f"{file} should hold lines of `setting: value`")
    return document.value
