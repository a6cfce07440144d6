"""Detects the delimiter and the header of a text file from its first lines, or asks for the flag that gives them."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import product

from psembed.errors import InputError
from psembed.spark_jobs.sources import names
from psembed.spark_jobs.sources.formats import extension
from psembed.spark_jobs.sources.lines import PLAIN_COMMENT, Head
from psembed.spark_jobs.sources.settings import SourceSettings
from psembed.spark_jobs.sources.subjects import EDGES, Subject
from psembed.spark_jobs.sources.values import is_value

SPACES = " "  # as a delimiter: any run of spaces and tabs
DELIMITERS = {"\t": "tab", "::": "::", ";": "semicolon", "|": "pipe", ",": "comma", SPACES: "space"}
SPACED_FIELD = r'(?:"[^"]*")+(?![^ \t])|[^ \t]+'  # means the same to Python and to Java
SAMPLE_ROWS = 200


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


def split(line: str, delimiter: str) -> list[str]:
    if delimiter == SPACES:
        line, delimiter = "\t".join(re.findall(SPACED_FIELD, line)), "\t"
    elif len(delimiter) > 1:
        line, delimiter = line.replace(delimiter, "\x1f"), "\x1f"
    cells = next(csv.reader([line.replace("\n", " ")], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells] or [""]


def records(lines: Iterable[str], delimiters: str = "\t;|,") -> Iterator[str]:
    """The lines, with those joined that a quoted field spans. A quote that is never closed joins none."""
    taken: list[str] = []
    commas = str.maketrans({",": "_"} | dict.fromkeys(delimiters, ","))

    def fed() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            unquoted = len(taken) == 1 and ('"' not in line or re.match(PLAIN_COMMENT, line))
            yield "" if unquoted else line.translate(commas)
        raise csv.Error

    source = fed()
    while True:
        try:
            for _ in csv.reader(source, skipinitialspace=True):
                yield "\n".join(taken)
                taken.clear()
        except csv.Error:  # the end of the lines, or a field over the parser's limit
            if not taken:
                return
            yield from taken
            taken.clear()
        else:
            return


def given_delimiter(given: str | None) -> str | None:
    if given and re.search(r'["\r\n\\]', given) and given != r"\t":
        raise InputError(f"--delimiter cannot hold a quote, a backslash or a line break: {given!r}")
    return {r"\t": "\t", **{word: mark for mark, word in DELIMITERS.items()}}.get(given or "", given)


def header_question(name: str, first: list[str], subject: Subject = EDGES) -> InputError:
    advice = subject.form or "pass --header or --no-header, or name the columns with --src and --dst"
    return InputError(f"{name}: cannot tell whether the first line ({','.join(first)[:80]}) is a header; {advice}")


def detect_dialect(head: Head, settings: SourceSettings, subject: Subject) -> Dialect | None:
    """None if the file holds only comments and blanks, or is whole lines to this subject."""
    lines = [line for line in records(head.lines) if not re.fullmatch(r'[\s,;"]*', line)]
    delimiter, preamble = given_delimiter(settings.delimiter), []
    if lines and (excel := re.fullmatch(r'"?sep=(.)"?', lines[0])):
        delimiter = delimiter or excel[1]
        preamble.append(lines.pop(0))
    while lines and re.match(PLAIN_COMMENT, lines[0]):
        preamble.append(lines.pop(0))
    unmarked = [line for line in lines if not _is_marked(line)][:SAMPLE_ROWS] or lines[:SAMPLE_ROWS]
    marks = [delimiter] if delimiter else list(DELIMITERS if subject.guess_header else "\t;|,")
    top = unmarked if subject.guess_header else lines
    delimiter = _delimiter_of_header(head.name, top, marks, settings.header, subject) or delimiter
    if not lines or not (delimiter or subject.guess_header):
        return None
    delimiter = delimiter or _delimiter_of_rows(head, unmarked, subject)
    body = [split(line, delimiter) for line in unmarked]
    width = Counter(map(len, body)).most_common(1)[0][0]
    flags = [flag.casefold() for flag in (settings.src, settings.dst, settings.weight, settings.time) if flag]
    asked = {flag for flag in flags if not flag.isdigit() and flag != "none"}

    def is_named(line: str) -> bool:
        """Whether a line that starts like a comment names the columns."""
        cells = split(line.lstrip("#% \t"), delimiter)
        wide = width > 3 and delimiter != SPACES and not flags and _has_header(cells, body, subject)
        known = subject.is_header(cells) and (names.is_column_like(cells[0]) or delimiter != SPACES)
        return len(cells) == width and bool(known or wide or (asked and asked <= set(map(str.casefold, cells))))

    header = settings.header
    numeric = sum(row[0].isdigit() for row in body) > len(body) / 2
    while len(lines) > 1 and _is_marked(lines[0]):
        cells = split(lines[0], delimiter)
        if len(cells) == width and (header or is_named(lines[0])):
            header = header is not False
            break
        if len(cells) == width and not subject.is_header(body[0]) and (not numeric or is_value(cells[-1])):
            break  # an id may start with #
        preamble.append(lines.pop(0))
    first, skipped = split(lines[0], delimiter), frozenset(preamble)
    rest = body[1:] if unmarked[0] == lines[0] else body
    is_row = not any(map(names.is_column_like, first)) and not asked & set(map(str.casefold, first))
    if preamble and is_row and is_named(preamble[-1]) and (header is None or (header and any(map(is_value, first)))):
        commented = tuple(split(preamble[-1].lstrip("#% \t"), delimiter))
        return Dialect(delimiter, width, commented, None, None, skipped, [first, *rest])
    if header is None and (header := bool(asked) or _has_header(first, rest, subject)) is None:
        raise header_question(head.name, first, subject)
    if header:
        # pandas' numbers and a spreadsheet's title are skipped, and leave the columns without names.
        nameless = _is_numbering(first) or (subject is EDGES and len(first) > 1 and not any(first[1:]))
        positions = nameless and not (settings.header and (settings.src or settings.dst))
        columns = None if positions and subject.guess_header else (first[0].lstrip("#% "), *first[1:])
        return Dialect(delimiter, len(first), columns, lines[0], None, skipped, rest)
    if settings.delimiter is None:
        _refuse_other_splits(head.name, unmarked, [first, *rest], delimiter, subject)
    konect = re.match(r"%\s*(sym|asym|bip)\b", preamble[0]) if preamble else None
    return Dialect(delimiter, width, None, None, konect[1] if konect else None, skipped, [first, *rest])


def _is_marked(line: str) -> bool:
    return line.lstrip().startswith(("#", "%"))


def _is_numbering(row: list[str]) -> bool:
    """Whether this is 0, 1..., as pandas calls columns that have no names."""
    cells = row[not row[0] :]
    return len(cells) > 1 and cells == [str(position) for position in range(len(cells))]


def _has_header(first: list[str], rest: list[list[str]], subject: Subject) -> bool | None:
    if subject.is_header(first):
        return True
    indexed = not first[0] and len(first) > 2 and all(row[0].isdigit() for row in rest)  # as pandas and R write
    if indexed and (_is_numbering(first) or not any(map(is_value, first))):
        return True
    if _is_numbering(first) and len(rest) > 2:
        words = [not any(row[i].isdigit() for row in rest if i < len(row)) for i in (0, 1)]
        if any(words):
            return all(words) or None
    return subject.guess_header(first, rest) if subject.guess_header else False


def _delimiter_of_header(
    name: str, lines: list[str], marks: list[str], header: bool | None, subject: Subject
) -> str | None:
    """The delimiter that makes the first line a usual header. One further down is refused."""
    for line, mark in product(lines[: 1 if header is False else 11], marks):
        cells = split(line, mark)
        if not subject.is_header(cells) or (len(cells) == 1 and re.search(r"[,;|]", line)):
            continue
        if line == lines[0]:
            return mark
        title = sum(map(bool, split(lines[0], mark))) < len(cells)
        if (title or not header) and not (mark == SPACES and re.search(r"[\t,;|]", line)):
            flag = "" if subject.form or header else ", or pass --no-header if there is no header"
            raise InputError(
                f"{name}: the header seems to be {line[:60]!r}, below other text; "
                f"remove the lines above it or start them with '# '{flag}"
            )
    return None


def _delimiter_of_rows(head: Head, lines: list[str], subject: Subject) -> str:
    unquoted = [re.sub(r'"[^"]*"', "_", line).strip(" ") for line in lines]
    found = [mark for mark in DELIMITERS if sum(mark in line for line in unquoted) >= len(lines) / 2]
    found = found or [mark for mark in DELIMITERS if mark in unquoted[0]] or [","] * subject.one_column
    if not found:
        advice = subject.form or "if it has more, name their separator with --delimiter"
        raise InputError(f"{head.name}: found only one column in {lines[0][:60]!r}; {advice}")
    best = found[0]
    if best == "\t":  # tabs beside spaces are one kind of gap if some lines have only spaces
        spaced = [line for line in unquoted if "\t" not in line]
        mixed = spaced and extension(head.file) != "tsv" and len({len(line.split()) for line in unquoted}) == 1
        return SPACES if mixed else best
    rivals = [mark for mark in found[1:] if mark != SPACES]
    decimal_commas = all("," not in cell or is_value(cell) for line in unquoted for cell in line.split(best))
    in_first_line = [mark for mark in (best, *rivals) if mark in unquoted[0]]
    if len(in_first_line) == 1 and rivals:
        return in_first_line[0]
    if rivals and not (rivals == [","] and decimal_commas):
        raise InputError(
            f"{head.name}: columns may be separated by {best!r} or by {rivals[0]!r} in {lines[0][:60]!r}; "
            f"{subject.form or 'pass --delimiter'}"
        )
    return best


def _refuse_other_splits(name: str, lines: list[str], rows: list[list[str]], delimiter: str, subject: Subject) -> None:
    """Refuse ids such as `1 2`, which are likelier to be two columns with another delimiter."""
    number_lists = any(re.fullmatch(r"\d+:?([ ,;]+\d[\d.]*)+", cell) for row in rows for cell in row[:2])
    decimal_commas = delimiter == "," and all(re.fullmatch(r"[^\s,]+ +[^\s,]+ +\d+(,\d+)?", line) for line in lines)
    if number_lists or decimal_commas:
        advice = subject.form or "pass --delimiter, or --format adjacency for lists of neighbours"
        raise InputError(f"{name}: lines such as {lines[0][:60]!r} can be split in more than one way; {advice}")
