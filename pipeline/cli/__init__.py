"""The `psembed` command."""

import ast
import gc
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.resources import files
from itertools import pairwise, takewhile
from typing import Any

import click

from psembed.pipeline.cli import console
from psembed.pipeline.cli.console import ending_on_signals

# The commands that each module of this package defines.
COMMANDS = {
    "embedding": ["run", "refresh", "plan", "walk", "train", "warm-up"],
    "search": ["similar", "goes-with", "evaluate", "split", "serve"],
    "lists": ["recommend", "lookalike", "infer"],
    "analysis": ["fit", "predict", "tune", "circles", "key-nodes"],
    "runs": ["runs", "verify", "rollback", "prune", "erase", "export"],
    "tier": ["coordinator", "server", "status"],
}
# The sections of --help.
GROUPS = {
    "Make a run": ["plan", "run", "refresh"],
    "Recommend and search": ["recommend", "serve", "goes-with", "similar", "lookalike", "infer", "export"],
    "Learn from labels": ["fit", "predict", "tune"],
    "Analyse a social graph": ["circles", "key-nodes"],
    "Measure quality": ["split", "evaluate"],
    "Look after runs": ["runs", "verify", "rollback", "prune", "erase"],
    "Use walks or sequences of your own": ["walk", "train"],
    "Operate": ["coordinator", "server", "status", "warm-up"],
}
_MODULE_OF = {name: module for module, names in COMMANDS.items() for name in names}
_NOT_LOCAL = {"-h", "--help", "--remote", "SPARK_REMOTE", "PYSPARK_GATEWAY_PORT"}


def _summary(name: str) -> str:
    """The first sentence of a command's help, from its source: importing the module may load Spark."""
    source = (files(__name__) / f"{_MODULE_OF[name]}.py").read_text("utf-8")
    functions = {node.name: node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)}
    return click.Command(name, help=ast.get_docstring(functions[name.replace("-", "_")])).get_short_help_str(200)


class _LazyGroup(click.Group):
    """Imports only the module of the command that is called, so that `similar` or `server` never loads Spark."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_MODULE_OF)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        module = _MODULE_OF.get(cmd_name)
        with console.one_message(verbose=True):  # it may find that Spark is too old
            return getattr(import_module(f"{__name__}.{module}"), cmd_name.replace("-", "_")) if module else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _MODULE_OF))
        for title, names in GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), _summary(name)) for name in names])

    def invoke(self, ctx: click.Context) -> Any:
        with ending_on_signals():  # from before that import
            return super().invoke(ctx)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        name, *rest = args
        if f"{__name__}.{_MODULE_OF.get(name)}" in sys.modules:
            return super().resolve_command(ctx, args)
        gc.disable()  # imports make much that lasts, which neither they nor the exit need go over
        try:
            with ThreadPoolExecutor(1) as thread:
                if _MODULE_OF.get(name) == "embedding" and not ctx.resilient_parsing:
                    _launch_jvm(name, rest, partial(thread.submit, import_module, f"{__name__}.embedding"))
            return super().resolve_command(ctx, args)
        finally:
            gc.freeze()
            gc.enable()


def _launch_jvm(name: str, arguments: list[str], start_import: Callable[[], object]) -> None:
    """If these plainly ask for local Spark. They can be parsed only after an import that takes as long as the JVM.

    The command meets any failure again, and reports it in its turn.
    """
    inputs = list(takewhile(lambda word: not word.startswith("-"), arguments))
    given = {word.partition("=")[0] for word in arguments} | os.environ.keys()
    if inputs and all(map(os.path.exists, inputs)) and not given & _NOT_LOCAL:
        with suppress(Exception):
            from psembed.spark_jobs.engine.session import flags_for, launch_jvm

            start_import()
            launch_jvm("--verbose" in given, flags_for([] if name == "walk" else _likely_inputs(arguments)))


def _likely_inputs(arguments: list[str]) -> list[str]:
    """Every file that they name, and every word that is neither a flag nor after one."""
    return [
        word
        for before, word in pairwise(["", *arguments])
        if os.path.isfile(word) or not (word.startswith("-") or (before.startswith("-") and "=" not in before))
    ]


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="psembed")
def main() -> None:
    """Turn edge tables into node embeddings."""
    console.start_logging()
