"""Checking flags and a config file against a schema of settings."""

import difflib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, get_origin

import yaml
from pydantic import BaseModel, ValidationError

from psembed.errors import InputError, require
from psembed.pipeline.settings.schema import flag

Schema = TypeVar("Schema", bound=BaseModel)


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
            close = difflib.get_close_matches(name, schema.model_fields, 1)
            raise InputError(f"{where} is not a setting" + (f"; did you mean {close[0]}?" if close else "")) from None
        raise InputError(f"{where} is {problem['input']!r}: {problem['msg'][0].lower()}{problem['msg'][1:]}") from None


def _read_config(file: Path | None, schema: type[BaseModel]) -> dict[str, Any]:
    """Values are read as text and converted by the schema: YAML's own guesses would turn a run id 010 into 8."""
    values: dict[str, Any] = {}
    for key, value in _entries(file):
        name, line = str(key.value).replace("-", "_"), f"{file}, line {key.start_mark.line + 1}"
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
