"""Business rules: the one model that a file, a Python call and an HTTP request all give. See docs/serving.md."""

import os
from collections.abc import Mapping, Sequence
from datetime import date
from decimal import Decimal
from numbers import Real
from typing import Annotated, Any, Self
from uuid import UUID

import numpy as np
import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WithJsonSchema, model_validator

from psembed.errors import InputError, require
from psembed.runs.storage.objects import open_location


def _as_text(value: Any) -> str:
    """Only the column that a value is compared with tells how to read it."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, float | np.floating):
        if not np.isfinite(value):
            raise ValueError("give a finite number")
        return str(int(value) if float(value).is_integer() and np.spacing(np.abs(value)) <= 1 else value)
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, Real | Decimal | UUID):
        return str(value)
    raise ValueError("give text, a number, a date, true or false")


def _as_several(value: Any) -> Any:
    return [value] if isinstance(value, str | Real | date) else value


Id = Annotated[str, BeforeValidator(_as_text), WithJsonSchema({"type": ["string", "integer"]})]
Value = Annotated[str, BeforeValidator(_as_text), WithJsonSchema({"type": ["string", "number", "boolean"]})]
Values = Annotated[tuple[Value, ...], BeforeValidator(_as_several)]


class Strict(BaseModel):
    # With a limit on its length, pydantic also refuses text that is not Unicode, as JSON's "\ud800" is not.
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, str_max_length=1 << 20)


class Condition(Strict):
    """An item meets it if its value in the catalogue's `column` passes every test that is given."""

    column: str
    one_of: Values | None = None
    none_of: Values | None = None
    min: Value | None = Field(None, description="The lowest number or the earliest time that passes.")
    max: Value | None = Field(None, description="The highest number or the latest time that passes.")

    @model_validator(mode="after")
    def _has_a_test(self) -> Self:
        if (self.one_of, self.none_of, self.min, self.max) == (None,) * 4:
            raise ValueError("give one_of, none_of, min or max")
        return self


class Cap(Strict):
    """A list has at `most` so many items with any one value of the `column`."""

    column: str
    most: int = Field(ge=1, le=2**31)


class Boost(Condition):
    """The items that meet the condition count `factor` times as much. Under 1, they move down."""

    factor: float = Field(ge=0.001, le=1000)


class Reserve(Condition):
    """This `share` of a list, rounded up, is kept for items that meet the condition."""

    share: float = Field(gt=0, le=1)


class Rules(Strict):
    """They apply before a list is cut, so it is full whenever enough items qualify."""

    allow: tuple[Id, ...] | None = Field(None, description="The only ids that may be listed.")
    exclude: tuple[Id, ...] = Field((), description="Ids that may not.")
    where: tuple[Condition, ...] = Field((), max_length=32, description="Conditions that every item must meet.")
    caps: tuple[Cap, ...] = Field((), max_length=8)
    boosts: tuple[Boost, ...] = Field((), max_length=8)
    reserve: tuple[Reserve, ...] = Field((), max_length=8)

    @model_validator(mode="after")
    def _shares_fit(self) -> Self:
        if sum(one.share for one in self.reserve) > 1 + 1e-9:
            raise ValueError("the shares of reserve add up to more than 1")
        return self

    def __bool__(self) -> bool:
        return self.allow is not None or bool(self.exclude or self.where) or self.arranges

    @property
    def arranges(self) -> bool:
        """Whether they do more than say which items may be listed."""
        return bool(self.caps or self.boosts or self.reserve)

    @property
    def columns(self) -> list[str]:
        rules: list[Condition | Cap] = [*self.where, *self.caps, *self.boosts, *self.reserve]
        return list(dict.fromkeys(rule.column for rule in rules))

    def plus(self, other: "Rules") -> "Rules":
        """Both hold."""
        if not (self and other):
            return self or other
        allow = other.allow if self.allow is None else self.allow
        if self.allow is not None and other.allow is not None:
            allow = tuple(sorted(set(self.allow).intersection(other.allow)))
        joined = {name: mine + getattr(other, name) for name, mine in self if name != "allow"}
        return self.model_copy(update=joined | {"allow": allow})


NO_RULES = Rules()
GivenRules = Rules | Mapping[str, Any] | str | os.PathLike[str] | None


def as_rules(given: GivenRules) -> Rules:
    """From a dict, or from the path of a YAML or JSON file."""
    if given is None or isinstance(given, Rules):
        return given or NO_RULES
    name = os.fspath(given) if isinstance(given, str | os.PathLike) else None
    try:
        return Rules.model_validate(given if name is None else _read(name))
    except ValidationError as error:
        raise InputError(f"{name or '`rules`'}: {described(error.errors())}") from None


def described(problems: Sequence[Any]) -> str:
    """The first of pydantic's errors, with the key and the value."""
    problem = problems[0]
    key = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:60]}" for step in problem["loc"]).lstrip(".")
    if problem["type"] in ("extra_forbidden", "missing"):
        return f"{key} is {'missing' if problem['type'] == 'missing' else 'not a known key'}"
    message = problem["msg"].removeprefix("Value error, ").replace("valid tuple", "list")
    message = message[0].lower() + message[1:]
    return f"{key} is {problem['input']!r:.80}: {message}" if key else message


def _read(path: str) -> Any:
    """Every value stays text: YAML's own guesses would turn the id 010 into 8, and Norway's NO into false."""

    def plain(node: yaml.Node) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return list(map(plain, node.value))
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        found: dict[str, Any] = {}
        for key, value in node.value:
            require(str(key.value) not in found, f"{path}, line {key.start_mark.line + 1}: {key.value} is set twice")
            found[str(key.value)] = plain(value)
        return found

    try:
        document = yaml.compose(open_location(path).read(), yaml.SafeLoader)
        return plain(document) if document else {}
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not YAML or JSON: {' '.join(str(error).split())}") from None
