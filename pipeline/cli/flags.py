"""What commands share: flags made from the settings' schema, the handling of failures, and Spark on first use."""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

import click
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from psembed.pipeline.cli import console
from psembed.pipeline.settings import Options, RefreshSettings, Settings, fields_of, file_keys, flag, load_into
from psembed.psserver.machine import tune_malloc_for_tables, usable_cores

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from psembed.pipeline.ranges.session import Session


Command = Callable[..., None]


def command(function: Command) -> click.Command:
    """A command whose failures end in one message and an exit code."""

    @functools.wraps(function)
    def guarded(verbose: bool, **arguments: Any) -> None:
        click.get_current_context().obj = verbose
        with console.one_message(verbose):
            function(**arguments)

    registered = click.command()(guarded)
    registered.params.append(click.Option(["--verbose"], is_flag=True, help="Show Spark's log, and whole traces."))
    return registered


def spark_command(function: Command) -> click.Command:
    """One that runs on Spark, which may be a Spark Connect server."""

    def keep(context: click.Context, _: object, url: str | None) -> None:
        context.meta["remote"] = url

    registered = command(function)
    about = "Run on this Spark Connect server, as sc://HOST:PORT (default: $SPARK_REMOTE)."
    registered.params.append(click.Option(["--remote"], metavar="URL", expose_value=False, callback=keep, help=about))
    return registered


def with_settings(*groups: type[BaseModel], schema: type[BaseModel] = Settings) -> Callable[[Command], Command]:
    """Give a command a flag for each setting of `groups`, and `--config`; it receives the checked `settings`."""
    fields = fields_of(groups)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def checked(config: Path | None, **arguments: Any) -> None:
            given = {name: value for name in fields if (value := arguments.pop(name)) is not None}
            if schema is Settings and not {*fields, *file_keys(config)} <= schema.model_fields.keys() - {"algorithm"}:
                from psembed.pipeline.algorithms.registry import load_settings  # imports Spark, as a server must not

                command(settings=load_settings(given, config, RefreshSettings in groups), **arguments)
            else:
                command(settings=load_into(schema, given, config), **arguments)

        for name, field in reversed(fields.items()):
            checked = _option(name, field)(checked)
        about = "YAML or JSON file of these settings, which flags override."
        return click.option("--config", type=click.Path(path_type=Path), metavar="FILE", help=about)(checked)

    return decorate


def with_options(schema: type[Options]) -> Callable[[Command], Command]:
    """Give a command the flags of `schema`; it receives the checked `options`, and the `settings` of any groups."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def checked(**arguments: Any) -> None:
            given = {name: value for name in schema.model_fields if (value := arguments.pop(name, None)) is not None}
            if "reading" in schema.model_fields:
                given["reading"] = arguments["settings"].reading()
            command(options=load_into(schema, given, None), **arguments)

        flagged = with_settings(*schema.groups)(checked) if schema.groups else checked
        for name, field in reversed(schema.model_fields.items()):
            if field.annotation is bool:  # no config file sets it, so it needs no opposite
                flagged = click.option(flag(name), is_flag=True, help=field.description)(flagged)
            elif field.description:
                flagged = _option(name, field)(flagged)
        return flagged

    return decorate


def _option(name: str, field: FieldInfo) -> Any:
    """Values stay text here, so that the schema alone converts and checks them."""
    kinds = get_args(field.annotation) or (field.annotation,)
    about = str(field.description)
    metavar = field.title or {int: "N", float: "X"}.get(kinds[0], "TEXT")
    if bool in kinds:
        return click.option(f"{flag(name)}/{flag(f'no_{name}')}", default=None, help=about)
    if get_origin(field.annotation) in (tuple, Sequence):
        return click.option(flag(name), metavar=metavar, multiple=True, callback=lambda _, __, v: v or None, help=about)
    if isinstance(field.default, str | int | float):
        about += f"  [default: {field.default}]"
    option = partial(click.option, flag(name), required=field.is_required(), help=about)
    choices = kinds[0] if type(None) in kinds else field.annotation
    return option(type=click.Choice(get_args(choices))) if get_origin(choices) is Literal else option(metavar=metavar)


def spark_for(workers: int | None = None, graph: Sequence[str] = ()) -> "SparkSession":
    from psembed.spark_jobs.engine.session import flags_for, start_spark

    context = click.get_current_context()
    tune_malloc_for_tables()
    return start_spark(
        workers or usable_cores(), verbose=context.obj, flags=flags_for(graph), remote=context.meta.get("remote")
    )


def session_for(settings: "Settings", workers: int | None = None) -> "Session":
    """For a command that starts Spark only if it was submitted to it, or if a path needs it."""
    from psembed.pipeline.ranges.session import open_session

    remote = click.get_current_context().meta.get("remote")
    settings = settings.model_copy(update={"workers": workers or settings.workers})
    return open_session(partial(spark_for, settings.workers), bool(remote), settings)


def session_on(spark: "SparkSession") -> "Session":
    """For the results of a command that has started Spark."""
    from psembed.pipeline.ranges.session import open_session

    return open_session(lambda: spark, True, Settings())
