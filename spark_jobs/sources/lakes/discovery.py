"""Finds the tables that a path leads into or holds, and has each read by its log."""

import os
import re
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec

from psembed.errors import InputError, PsembedError, require
from psembed.spark_jobs.engine.storage_errors import library_error
from psembed.spark_jobs.sources.files import FileSystems, Listing, literal, short_name
from psembed.spark_jobs.sources.formats import extension
from psembed.spark_jobs.sources.table import Table, from_frame

ICEBERG_METADATA = r"v?(\d+)(-.*)?(\.gz)?\.metadata\.json"
_LIBRARIES = {"Delta": "deltalake", "Iceberg": "pyiceberg"}


def open_lake_tables(systems: FileSystems, listing: Listing) -> list[Table]:
    """No tables if the listing is plain files."""
    files = [_real(file) for file in listing.files if extension(file) not in ("csv", "tsv", "txt")]
    if listing.files and not files:
        return []
    matches = [_real(match) for match in listing.matches]
    folders = {folder for path in (*files, *matches) for folder in _folders_above(path)}
    folders |= {_real(match) for match in set(listing.matches) - set(listing.files)}
    roots = {folder: kind for folder, kind in systems.each(lambda at: _kind(systems, at), sorted(folders)) if kind}
    if not roots:
        return []
    inside: dict[str, list[str]] = {}
    for match in matches:
        root = next((folder for folder in (match, *_folders_above(match)) if folder in roots), None)
        other = next((table for table in roots if table.startswith(f"{match}/")), None)
        if root is None or other:
            table = other or min(roots)
            raise InputError(
                f"{listing.name} holds the {roots[table]} table {local_path(table)}, whose files also hold old rows; "
                "pass the table's folder as an input of its own"
            )
        inside.setdefault(root, []).append(match[len(root) + 1 :])
    return [_open(systems, roots[root], root, parts) for root, parts in inside.items()]


def local_path(path: str) -> str:
    """A local file by its path, and any other by its URI, as both libraries and users name them."""
    return path.removeprefix("file:")


def part_refusal(kind: str, root: str, part: str) -> InputError:
    return InputError(
        f"{part} is a part of the {kind} table {local_path(root)}, and only the table's log tells which rows are live; "
        "pass the table's folder, with --since and --until for a span of time"
    )


def _real(path: str) -> str:
    """A symbolic link may lead into a table."""
    return f"file:{os.path.realpath(local_path(path))}" if path.startswith("file:") else path


def _folders_above(path: str) -> Iterator[str]:
    while re.search(r"[^:/]/[^/]", path):
        path = path.rpartition("/")[0]
        yield path


def _kind(systems: FileSystems, folder: str) -> str | None:
    if systems.exists(f"{folder}/_delta_log"):
        return "Delta"
    if systems.exists(f"{folder}/.hoodie"):
        return "Hudi"
    found = systems.exists(f"{folder}/metadata") and systems.glob(f"{literal(folder)}/metadata/*.metadata.json")
    return "Iceberg" if any(re.fullmatch(ICEBERG_METADATA, short_name(file)) for file in found or ()) else None


def _open(systems: FileSystems, kind: str, root: str, parts: list[str]) -> Table:
    """`parts` are the paths that the user gave, below the root."""
    what, extra = f"{local_path(root)} is {'an' if kind == 'Iceberg' else 'a'} {kind} table", kind.lower()
    require(kind in _LIBRARIES, f"{what}, not plain files; read it with --table or --sql")
    require(
        find_spec(_LIBRARIES[kind]),
        f"{what}, which needs {_LIBRARIES[kind]}: in psembed's checkout, run `pip install '.[{extra}]'`"
        + (", on the driver and the executors" if kind == "Iceberg" else ""),
    )
    try:
        frame, version = import_module(f"{__package__}.{extra}").read_live_rows(systems, root, parts)
    except PsembedError:
        raise
    except Exception as error:  # neither library has one class for a damaged log, a missing file or a new feature
        reason = " ".join(str(error).split())[:300]
        message = f"{what} that cannot be read by its path ({reason}); try --table or --sql"
        raise library_error(error, message) from error
    return from_frame(short_name(root), frame, f"{kind} table, {version}")
