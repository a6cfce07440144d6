"""Detects the delimiter and the header of a text file from its first lines, or asks for the flag that gives them."""

import csv
import re
from collections import Counter
from dataclasses import dataclass, field

from psembed.errors import InputError
from psembed.spark_jobs.sources import names
from psembed.spark_jobs.sources.formats import extension
from psembed.spark_jobs.sources.settings import SourceSettings
from psembed.spark_jobs.sources.values import NUMBER

SPACES = " "  # as a delimiter: any run of spaces and tabs
DELIMITERS = {"\t": "tab", "::": "::", ";": "semicolon", "|": "pipe", ",": "comma", SPACES: "space"}
# These patterns mean the same to Python and to Java.
SPACED_FIELD = r'(?:"[^"]*")+(?![^ \t])|[^ \t]+'
PLAIN_COMMENT = r"^\s*[#%]([\s#%]|$)"  # unlike `#tag`, which may be an id
_SAMPLE_LINES = 200
_BLANK = re.compile(r'[\s,;"]*')


class OneColumnError(InputError):
    """No delimiter was found."""


@dataclass(frozen=True)
class Dialect:
    """How to parse a file. Files with equal dialects are read together."""

    delimiter: str
    width: int
    header: tuple[str, ...] | None
    header_line: str | None = None  # None also where the names come from a comment
    konect: str | None = None  # sym, asym or bip
    preamble: frozenset[str] = field(default=frozenset(), compare=False)
    rows: list[list[str]] = field(default_factory=list, compare=False)

    @property
    def numeric_ids(self) -> bool:
        """Whether rows start with a number, so that no id starts with # or %."""
        unmarked = [row for row in self.rows if not _is_marked(row[0])]
        return len(unmarked) >= len(self.rows) / 2 > 0 and all(row[0].isdigit() for row in unmarked)


def split(line: str, delimiter: str) -> list[str]:
    if delimiter == SPACES:
        line, delimiter = "\t".join(re.findall(SPACED_FIELD, line)), "\t"
    elif len(delimiter) > 1:
        line, delimiter = line.replace(delimiter, "\x1f"), "\x1f"
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))] or [""]


def is_value(cell: str) -> bool:
    """Whether a cell is a number or a date in any spelling, and so no name of a column."""
    return bool(re.fullmatch(rf"{NUMBER}|[-+]?\d[\d\s.,:/TZ+-]*|(?i:[-+]?(nan|inf|infinity))", cell))


def detect_dialect(file: str, name: str, lines: list[str], settings: SourceSettings) -> Dialect | None:
    """The dialect of a file that starts with these lines, or None if it holds only comments and blanks."""
    lines = [line for line in lines if not _BLANK.fullmatch(line)]
    delimiter = given_delimiter(settings.delimiter)
    preamble = []
    if lines and (excel := re.fullmatch(r'"?sep=(.)"?', lines[0])):
        delimiter = delimiter or excel[1]
        preamble.append(lines.pop(0))
    while lines and re.match(PLAIN_COMMENT, lines[0]):
        preamble.append(lines.pop(0))
    if not lines:
        return None
    unmarked = [line for line in lines if not _is_marked(line)][:_SAMPLE_LINES] or lines[:_SAMPLE_LINES]
    delimiter = delimiter or _detect_delimiter(file, name, unmarked)
    body = [split(line, delimiter) for line in unmarked]
    width = Counter(map(len, body)).most_common(1)[0][0]
    numeric = sum(row[0].isdigit() for row in body) > len(body) / 2
    while len(lines) > 1 and _is_marked(lines[0]):
        cells = split(lines[0], delimiter)
        named = len(cells) == width and (settings.header or names.has_ends(cells))
        may_be_edge = len(cells) == width and not names.has_ends(body[0])
        if named or (may_be_edge and (not numeric or is_value(cells[-1]))):
            break
        preamble.append(lines.pop(0))

    first = split(lines[0], delimiter)
    rest = body[1:] if unmarked[0] == lines[0] else body
    konect = re.match(r"%\s*(sym|asym|bip)\b", preamble[0]) if preamble else None
    commented = split(preamble[-1].lstrip("#% \t"), delimiter) if preamble else []
    skipped = frozenset(preamble)
    names_columns = len(commented) == width and names.has_ends(commented) and names.is_column_like(commented[0])
    if settings.header is None and names_columns and not any(map(names.is_column_like, first)):
        return Dialect(delimiter, width, tuple(commented), None, None, skipped, [first, *rest])
    if _has_header(name, first, rest, settings):
        header = (first[0].lstrip("#% "), *first[1:])
        return Dialect(delimiter, len(first), header, lines[0], None, skipped, rest)
    rows = [first, *rest]
    if settings.delimiter is None:
        _refuse_other_splits(name, unmarked, rows, delimiter)
    return Dialect(delimiter, width, None, None, konect[1] if konect else None, skipped, rows)


def _is_marked(line: str) -> bool:
    return line.lstrip().startswith(("#", "%"))


def given_delimiter(given: str | None) -> str | None:
    if given and re.search(r'["\r\n\\]', given) and given != r"\t":
        raise InputError(f"--delimiter cannot hold a quote, a backslash or a line break: {given!r}")
    return {r"\t": "\t", **{word: mark for mark, word in DELIMITERS.items()}}.get(given or "", given)


def _detect_delimiter(file: str, name: str, lines: list[str]) -> str:
    for delimiter in DELIMITERS:
        if names.has_ends(split(lines[0], delimiter)):
            return delimiter
    if re.match(r"\S+ \S+ \{('.*)?\}$", lines[0]):
        raise InputError(
            f"{name} holds NetworkX attribute dictionaries ({lines[0][:60]}); "
            "write it with write_weighted_edgelist, or with data=False"
        )
    unquoted = [re.sub(r'"[^"]*"', "_", line).strip(" ") for line in lines]
    found = [mark for mark in DELIMITERS if sum(mark in line for line in unquoted) >= len(lines) / 2]
    if not found:
        found = [mark for mark in DELIMITERS if mark in unquoted[0]]
    if not found:
        raise OneColumnError(
            f"{name}: found only one column in {lines[0][:60]!r}; if it has more, name their separator with --delimiter"
        )
    best = found[0]
    if best == "\t":  # tabs beside spaces are one kind of gap if some lines have only spaces
        spaced = [line for line in unquoted if "\t" not in line]
        mixed = spaced and extension(file) != "tsv" and len({len(line.split()) for line in unquoted}) == 1
        return SPACES if mixed else best
    rivals = [mark for mark in found[1:] if mark != SPACES]
    decimal_commas = all("," not in cell or is_value(cell) for line in unquoted for cell in line.split(best))
    in_first_line = [mark for mark in (best, *rivals) if mark in unquoted[0]]
    if len(in_first_line) == 1 and rivals:
        return in_first_line[0]
    if rivals and not (rivals == [","] and decimal_commas):
        raise InputError(
            f"{name}: columns may be separated by {best!r} or by {rivals[0]!r} in {lines[0][:60]!r}; pass --delimiter"
        )
    return best


def _refuse_other_splits(name: str, lines: list[str], rows: list[list[str]], delimiter: str) -> None:
    """Refuse ids such as `1 2`, which are likelier to be two columns with another delimiter."""
    number_lists = any(re.fullmatch(r"\d+:?([ ,;]+\d[\d.]*)+", cell) for row in rows for cell in row[:2])
    decimal_commas = delimiter == "," and all(re.fullmatch(r"[^\s,]+ +[^\s,]+ +\d+(,\d+)?", line) for line in lines)
    if number_lists or decimal_commas:
        raise InputError(
            f"{name}: lines such as {lines[0][:60]!r} can be split in more than one way; "
            "pass --delimiter, or --format adjacency for lists of neighbours"
        )


def _has_header(name: str, first: list[str], rest: list[list[str]], settings: SourceSettings) -> bool:
    if settings.header is not None:
        return settings.header
    if names.has_ends(first):
        return True
    for row in rest[:10]:
        if names.has_ends(row):
            raise InputError(
                f"{name}: the header seems to be {','.join(row)[:60]!r}, below other text; "
                "remove the lines above it or start them with '# ', or pass --no-header if all lines are edges"
            )
    asked = [flag for flag in (settings.src, settings.dst, settings.weight, settings.time) if flag]
    if any(not flag.isdigit() and flag.lower() != "none" for flag in asked):
        return True
    ids = {cell for row in rest for cell in row[:2]}
    if any(map(is_value, first)) or ids.intersection(first[:2]):
        return False
    columns = [(cell, [row[i] for row in rest if len(row) == len(first)]) for i, cell in enumerate(first)]
    unlike = [bool(cell and below) and _is_unlike(cell, below) for cell, below in columns]
    if (pair := names.numbered_pair(first)) and all(unlike[i] for i in pair) and len(first[pair[0]]) > 2:
        return True
    above_values = any(cell and below and all(map(is_value, below)) for cell, below in columns)
    if above_values or all(unlike) or (any(unlike) and len(rest) > 4) or any(map(names.is_column_like, first)):
        raise header_question(name, first)
    if pair and re.match(r"(?i)(node|vertex|id)_?1", first[pair[0]]) and not any(map(_has_digit, ids)):
        raise header_question(name, first)
    return False


def header_question(name: str, first: list[str]) -> InputError:
    return InputError(
        f"{name}: cannot tell whether the first line ({','.join(first)[:80]}) is a header or an edge; "
        "pass --header or --no-header, or name the columns with --src and --dst"
    )


def _has_digit(cell: str) -> bool:
    return bool(re.search(r"\d", cell))


def _is_unlike(cell: str, below: list[str]) -> bool:
    """Whether the cells below are all numbers or codes, of a shape that this one lacks."""
    if not all(map(_has_digit, below)):
        return False
    prefix = re.sub(r"\d.*", "", cell)
    return not _has_digit(cell) or (
        bool(re.fullmatch(r"\D{2,}[12]", cell)) and not any(other.startswith(prefix) for other in below)
    )
