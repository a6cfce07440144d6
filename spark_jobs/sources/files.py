"""Finds the files behind a path, opens them, and tells their format from their names and first bytes."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any, TypeVar
from urllib.parse import unquote

import pyarrow as pa

from psembed.errors import InputError, local_error, require
from psembed.runs.storage.objects import open_location, scheme_of
from psembed.spark_jobs.sources import Format
from psembed.spark_jobs.sources.tables import TEXT, Field, File

T = TypeVar("T")
HEAD_BYTES = 1 << 16
HADOOP_CODECS = (".lz4", ".snappy")  # whose framing is Hadoop's own
_CODECS = {"gz": "gzip", "gzip": "gzip", "deflate": "gzip", "bz2": "bz2", "zst": "zstd", "zstd": "zstd"}
_AT_ONCE = 16
_MANY_PATHS = 8
_GLOB_CHARACTER = re.compile(r"[\\*?\[\]{}]")
_HIDDEN = re.compile(r"(^|/)(\.|_[^=/]*(/|$))|\._COPYING_$")  # as Spark has it

_EXPORT = "export its edges as CSV or Parquet"
_UNPACK = "unpack it first"
# What it is, what to do, its extensions, and how it starts.
_UNSUPPORTED = [
    ("GraphML", _EXPORT, "graphml", rb"\s*(<[?!].*)?<graphml"),
    ("GEXF", _EXPORT, "gexf", rb"\s*(<[?!].*)?<gexf"),
    ("XML or HTML", _EXPORT, "xml html", rb"\s*<(\?xml|!(?i:doctype)|html)"),
    ("GML", _EXPORT, "gml", rb"\s*(Creator [^\n]*\s*)?graph\s*\["),
    ("Graphviz DOT", _EXPORT, "dot gv", rb"\s*(strict )?(di)?graph\b[^\n,;]*\{"),
    ("Pajek", _EXPORT, "", rb"(%[^\n]*\n)*\*(?i:vertices|network) "),
    ("METIS", _EXPORT, "metis", None),
    ("an Excel workbook (xlsx)", "save the sheet as CSV", "xlsx xlsm", rb"PK\x03\x04.*xl/workbook"),
    ("a spreadsheet", "save the sheet as CSV", "xls ods", rb"\xd0\xcf\x11\xe0"),
    ("a NumPy file", _EXPORT, "npy npz", rb"\x93NUMPY"),
    ("a MATLAB file", _EXPORT, "mat", rb"MATLAB \d"),
    ("a Python pickle", _EXPORT, "pkl pickle gpickle", rb"\x80[\x02-\x05]"),
    ("an Arrow file", _EXPORT, "arrow feather", rb"ARROW1\x00"),
    ("an Avro file", "read it with --table or --sql", "avro", rb"Obj\x01"),
    ("a SQLite database", _EXPORT, "sqlite", rb"SQLite format 3"),
    ("a zip archive", _UNPACK, "zip", rb"PK\x03\x04"),
    ("a tar archive", _UNPACK, "tar tgz", rb".{257}ustar[\x00 ][0 ][0\x00]"),
    ("an xz or 7z archive", _UNPACK, "xz 7z", rb"\xfd7zXZ"),
    ("gzip data", "give it a name that ends in .gz, and compress it once only", "", rb"\x1f\x8b"),
    ("a Git LFS pointer", "fetch the data with git lfs pull", "", rb"version https://git-lfs"),
    ("a Markdown code block", "remove the ``` lines", "", rb"```"),
    ("a JSON array", "write one object a line (JSON Lines)", "", rb"\s*\[\s*[\[{]"),
]
_BY_START: dict[Format, bytes] = {
    "parquet": rb"PAR1\x15",
    # Not every codec leaves ORC's first bytes distinct from text, but no text holds a NUL so early.
    "orc": rb"ORC([\x00-\x08\x0b\x0e-\x1f\x80-\xff]|(?s:.{0,60})\x00)",
    "mtx": rb"%%?(?i:MatrixMarket)",
    "jsonl": rb'\s*\{\s*"',
}
_BY_EXTENSION: dict[str, Format] = {"ndjson": "jsonl", "json": "jsonl"}
_BY_EXTENSION.update({name: name for name in _BY_START})


def short_name(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2] or path


def literal(path: str) -> str:
    """The glob that matches just this path."""
    return _GLOB_CHARACTER.sub(r"\\\g<0>", path)


def codec_of(path: str) -> str | None:
    return None if ".parquet." in short_name(path) else _CODECS.get(path.rpartition(".")[2].lower())


def extension(path: str) -> str:
    """In lower case, ignoring that of a codec."""
    parts = short_name(path).lower().split(".")[1:]
    return "".join((parts[:-1] if codec_of(path) or path.endswith(HADOOP_CODECS) else parts)[-1:])


def detect_format(name: str, head: bytes) -> Format:
    """`csv` stands for any other text."""
    head = head.removeprefix(b"\xef\xbb\xbf")
    for format, start in _BY_START.items():
        if re.match(start, head):
            return format
    for what, advice, extensions, mark in _UNSUPPORTED:
        if extension(name) in extensions.split() or (mark and re.match(mark, head, re.DOTALL)):
            raise InputError(f"{name} is {what}, not a table that psembed reads; {advice}")
    return _BY_EXTENSION.get(extension(name), "csv")


@contextmanager
def opened(path: str) -> Iterator[Any]:
    """A binary file, decompressed if its extension names a codec."""
    try:
        with open_location(path).reading() as file:
            try:
                yield pa.CompressedInputStream(file, codec) if (codec := codec_of(path)) else file
            except (OSError, pa.ArrowException) as error:
                if not (isinstance(error, pa.ArrowException) or (type(error) is OSError and error.errno is None)):
                    raise  # the storage's fault, and not the file's
                reason = " ".join(str(error).split())[:300]
                raise InputError(f"{path} cannot be read; it may be damaged or cut short: {reason}") from None
    except OSError as error:
        raise local_error(error, f"{path} cannot be read") from None


def each(ask: Callable[[str], T], paths: Sequence[str]) -> Iterator[tuple[str, T]]:
    """Each path with its answer. A few are asked for at once, and only those are held."""
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        for start in range(0, len(paths), _AT_ONCE):
            some = paths[start : start + _AT_ONCE]
            yield from zip(some, (pool.map if len(paths) > _MANY_PATHS else map)(ask, some), strict=True)


class Storage:
    """A disk, or an object store through its Python client. `spark.Hadoop` stands for every other file system."""

    direct = True

    def qualified(self, argument: str) -> str:
        uri = argument if scheme_of(argument) else f"file:{os.path.abspath(argument)}"
        return re.sub(r"^file:/+", "file:/", uri).rstrip("/")

    def exists(self, path: str) -> bool:
        return (path.startswith("file:") or not _GLOB_CHARACTER.search(path)) and open_location(path).exists()

    def glob(self, pattern: str) -> list[str]:
        """In Hadoop's syntax."""
        if braces := re.search(r"(?<!\\)\{([^{}]*)\}", pattern):
            choices = (pattern[: braces.start()] + one + pattern[braces.end() :] for one in braces[1].split(","))
            return sorted({found for choice in choices for found in self.glob(choice)})
        if not _GLOB_CHARACTER.search(re.sub(r"\\.", "", pattern)):
            return list(filter(self.exists, [re.sub(r"\\(.)", r"\1", pattern)]))
        above, _, name = pattern.rpartition("/")
        name = re.sub(r"\\(.)", r"[\1]", name.replace("[^", "[!"))
        named = (f"{at}/{one}" for at in self.glob(above) for one in fnmatch.filter(open_location(at).names(), name))
        return sorted(path for path, there in each(self.exists, list(named)) if there)

    def sizes(self, matches: Sequence[str]) -> dict[str, int]:
        """Of these files, and of the data files below these folders."""
        found: dict[str, int] = {}
        for match, below in each(lambda path: open_location(path).sizes(), matches):
            found |= {f"{match}/{name}": size for name, size in below.items() if not _HIDDEN.search(name)}
            if not below and not (match.startswith("file:") and os.path.isdir(match.removeprefix("file:"))):
                with open_location(match).reading() as file:
                    found[match] = file.seek(0, os.SEEK_END)
        return found

    def head(self, path: str) -> bytes:
        with opened(path) as file:
            return file.read(HEAD_BYTES)


@dataclass(frozen=True)
class Listing:
    """The data files that one argument names."""

    name: str
    storage: Any  # a Storage, or `spark.Hadoop`
    matches: list[str]  # the files and folders that it matches
    sizes: dict[str, int]
    base: str  # the folder below which `key=value` folders are partitions

    def name_of(self, path: str) -> str:
        return path[len(self.base) + 1 :] or self.name

    def partitioned(self, paths: Sequence[str], fields: list[Field], typed: bool) -> tuple[list[File], list[Field]]:
        """The files, and the fields with one more for each key, if all files lie in folders `key=value` alone."""
        folders = {path: [unquote(one).partition("=") for one in self.name_of(path).split("/")[:-1]] for path in paths}
        nestings = {tuple(key if equals else "" for key, equals, _ in above) for above in folders.values()}
        keys = nestings.pop() if len(nestings) == 1 else ()
        named = {one.name: one for one in fields}
        columns = {}
        for level, key in enumerate(keys if all(keys) else ()):
            values = [re.sub("^__HIVE_DEFAULT_PARTITION__$", "", above[level][2]) or None for above in folders.values()]
            whole = typed and all(re.fullmatch(r"0|-?[1-9]\d{0,17}", value) for value in values if value)
            position = named[key].position if key in named else len(fields)
            columns[position] = pa.array(values, TEXT).cast(pa.int64() if whole else TEXT)
            fields = [*fields[:position], Field(key, position, columns[position].type), *fields[position + 1 :]]
        constants = ({position: column[row] for position, column in columns.items()} for row in range(len(paths)))
        return [File(one, self.sizes[one], not codec_of(one), next(constants)) for one in paths], fields


def list_inputs(arguments: Sequence[str], storage_for: Callable[[str], tuple[Any, str]]) -> Iterator[Listing]:
    """`storage_for` gives a path's storage and URI. What a shell made of one glob is put together again."""
    siblings: dict[tuple[str, str], list[str]] = {}
    for argument in arguments:
        require(argument, "the path of an input is empty")
        name = short_name(argument)
        kind = name.partition("=")[0] + "=" if "=" in name else name.partition(".")[2]
        siblings.setdefault((argument.rstrip("/").removesuffix(name), kind), []).append(argument)
    for (_, kind), group in siblings.items():
        together = len(set(group)) == len(group) > (1 if kind.endswith("=") else _MANY_PATHS)
        yield from map(partial(_list, storage_for), [group] if together else [[one] for one in group])


def _list(storage_for: Callable[[str], tuple[Any, str]], arguments: list[str]) -> Listing:
    """Files, folders with all below them, or globs."""
    matches = []
    for argument in arguments:
        storage, base = storage_for(os.path.expanduser(argument))
        found = [base]
        if not storage.exists(base):
            found = [match for match in storage.glob(base) if not _HIDDEN.search(short_name(match))]
            base = "/".join(takewhile(lambda part: not _GLOB_CHARACTER.search(part), base.split("/")))
        elif len(arguments) > 1:
            base = base.rpartition("/")[0]
        require(found, f"{argument}: there is no such file or folder")
        matches += found
    name = short_name(arguments[0]) + f" and {len(arguments) - 1} more" * (len(arguments) > 1)
    return Listing(name, storage, matches, dict(sorted(storage.sizes(matches).items())), base)
