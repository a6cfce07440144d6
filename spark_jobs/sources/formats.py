"""Tells a file's format from its name and first bytes, and names the formats that are not edge tables."""

import re

from psembed.errors import InputError
from psembed.spark_jobs.sources.settings import Format

_COMPRESSED = re.compile(r"\.(gz|gzip|bz2|zst|zstd|lz4|snappy|deflate)$")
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
_BY_START: list[tuple[Format, bytes]] = [
    ("parquet", rb"PAR1\x15"),
    ("orc", rb"ORC[\x00-\x08\x0b\x0e-\x1f\x80-\xff]"),
    ("mtx", rb"%%?(?i:MatrixMarket)"),
    ("jsonl", rb'\s*\{\s*"'),
]
_BY_EXTENSION: dict[str, Format] = {
    "parquet": "parquet",
    "orc": "orc",
    "mtx": "mtx",
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "jsonl",
}


def extension(file: str) -> str:
    """The extension in lower case, ignoring that of a codec."""
    name = _COMPRESSED.sub("", file.rpartition("/")[2].lower())
    return name.rpartition(".")[2] if "." in name else ""


def detect_format(file: str, name: str, head: bytes) -> Format:
    """The format of a file; `csv` stands for any other text."""
    head = head.removeprefix(b"\xef\xbb\xbf")
    suffix = extension(file)
    for format, start in _BY_START:
        if re.match(start, head):
            return format
    for what, advice, extensions, mark in _UNSUPPORTED:
        if suffix in extensions.split() or (mark and re.match(mark, head, re.DOTALL)):
            raise InputError(f"{name} is {what}, not a table that psembed reads; {advice}")
    # Not every codec leaves ORC's first bytes distinct from text, but no text holds a NUL so early.
    if head.startswith(b"ORC") and b"\0" in head[:64]:
        return "orc"
    return _BY_EXTENSION.get(suffix, "csv")
