"""Turns text into batches: delimited text, JSON Lines, adjacency lists, and NetworkX's edge lists.

A file is read in blocks of whole lines. Arrow splits the lines and takes the quotes off. It forgives a stray quote, and
would join rows at one, so lines with quotes are first held to the grammar in `_Grammar`.
"""

import codecs
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json

from psembed.errors import InputError
from psembed.spark_jobs.sources.cells import JSON, NULL, json_text, mask, matches, numbers, only
from psembed.spark_jobs.sources.files import opened, short_name
from psembed.spark_jobs.sources.names import TIMES, WEIGHTS, any_of
from psembed.spark_jobs.sources.tables import BATCH_ROWS, MAX_ID_BYTES, TEXT, Batch, Field, File

BLOCK_BYTES = 2 << 20
MAX_LINE_BYTES = 16 << 20
MAX_KEYS = 1000
SPACES = " "  # as a delimiter: any run of spaces and tabs
PLAIN_COMMENT = r"^\s*[#%]([\s#%]|$)"  # unlike `#tag`, which may be an id
ATTRIBUTED_EDGE = r"^(?P<src>[^\s,;]+)[ \t,;](?P<dst>[^\s,;]+)[ \t,;](?P<attributes>\{(?:'.*)?\})\s*$"
ENCODING_ADVICE = "save the text as UTF-8, or pass --encoding, such as ISO-8859-1 or UTF-16"
_PADDING = "".join(map(chr, range(33)))

Blocks = Iterator[pa.Array]  # of lines
Decode = Callable[[Blocks, File, Sequence[Field]], Iterator[Batch]]


def read_text(decode: Decode, encoding: str, file: File, fields: Sequence[Field]) -> Iterator[Batch]:
    """The lines that start within a piece of a file."""
    name = short_name(file.path)
    with opened(file.path) as stream:
        chunks: Iterable[bytes] = iter(partial(stream.read, BLOCK_BYTES), b"")
        if file.splittable:
            start, end = (_line_start(stream, position) for position in (file.start, file.end))
            stream.seek(start)
            chunks = (stream.read(min(BLOCK_BYTES, end - at)) for at in range(start, end, BLOCK_BYTES))
        if not is_utf8(encoding):
            chunks = (text.encode() for text in codecs.iterdecode(chunks, encoding))
        try:
            yield from decode(blocks_of(chunks, name), file, fields)
        except UnicodeError:
            raise InputError(f"{name} is not {encoding} text; {ENCODING_ADVICE}") from None


def is_utf8(encoding: str) -> bool:
    return codecs.lookup(encoding).name == "utf-8"


def _line_start(stream: Any, position: int) -> int:
    """The first at or after this position."""
    stream.seek(max(position - 1, 0))
    while position and (chunk := stream.read(1 << 16)):
        if found := re.search(rb"[\r\n]", chunk):
            return stream.tell() - len(chunk) + found.end()
    return stream.tell()


def blocks_of(chunks: Iterable[bytes], name: str) -> Blocks:
    """The lines of UTF-8, which end in LF, CRLF or CR."""
    rest = b""
    for chunk in chunks:
        data = rest + chunk
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        rest = data[end:]
        if len(rest) > MAX_LINE_BYTES:
            raise InputError(f"{name}: a line is longer than the limit of {MAX_LINE_BYTES >> 20} MiB: {rest[:60]!r}")
        if end:
            yield _lines(data[:end], name)
    if rest:
        yield _lines(rest + b"\n", name)


def _lines(data: bytes, name: str) -> pa.Array:
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if not data.isascii():  # files that were joined keep their byte-order marks
        data = data.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
    try:
        return pc.split_pattern(pa.array([data.decode()]), "\n").values[:-1]
    except UnicodeDecodeError as error:
        line = data[data.rfind(b"\n", 0, error.start) + 1 : data.find(b"\n", error.start)].decode(errors="replace")
        raise InputError(f"{name}: {line[:80]!r} has bytes that are not text in UTF-8; {ENCODING_ADVICE}") from None


@dataclass(frozen=True)
class Dialect:
    """How to parse delimited text. Files with equal dialects are read together."""

    delimiter: str
    width: int
    header: tuple[str, ...] | None = None
    header_line: str | None = None  # None also where the names come from a comment
    konect: str | None = None  # sym, asym or bip
    quotes: str = "double"
    preamble: frozenset[str] = field(default=frozenset(), compare=False)
    rows: list[list[str]] = field(default_factory=list, compare=False)  # the first few
    spare: int = field(default=0, compare=False)  # of the last fields, which are empty in every good row


class _Grammar:
    """Patterns for lines whose fields end at any of the characters in `marks`."""

    def __init__(self, marks: str) -> None:
        marks = "".join(rf"\x{{{ord(mark):x}}}" for mark in marks)
        quoted = r'"(?:[^"]|"")*"'
        padding = rf"[^\x21-\x{{10ffff}}{marks}]*"
        solid = rf"[^\x00-\x20{marks}]"
        first = rf'[^"\x00-\x20{marks}]'
        tidy = rf"{quoted}|{first}(?:[^{marks}]*{solid})?"
        self.tidy = rf"^(?:{tidy})?(?:[{marks}](?:{tidy})?)*$"
        self.tidy_spaced = rf"^(?:{tidy})(?: (?:{tidy}))*$"
        self.padded_field = rf"{padding}({quoted}|[^{marks}]*?){padding}[{marks}]"
        self.left_open = rf'^(?:{padding}(?:{quoted}{padding}|{first}[^{marks}]*)?[{marks}])*{padding}"(?:[^"]|"")*$'


def _has_quote(lines: pa.Array) -> bool:
    return b'"' in bytes(lines.buffers()[2] or b"")


def _marked(lines: pa.Array, delimiter: str) -> tuple[pa.Array, str]:
    """The lines with a delimiter of one byte, as Arrow needs, and the characters that end their fields."""
    if len(delimiter.encode()) > 1:
        return pc.replace_substring(lines, delimiter, "\x1f"), "\x1f"
    return lines, " \t" if delimiter == SPACES else delimiter


def records(blocks: Blocks, quotes: str, delimiter: str | None = None) -> Blocks:
    """The lines, with those joined that a quoted field spans. A quote that is never closed joins none."""
    held = pa.array([], TEXT)
    for lines in blocks:
        if quotes == "backslash":
            for written, meant in (("\\\\", "\x1e"), ('\\"', '""'), ("\x1e", "\\")):
                lines = pc.replace_substring(lines, written, meant)
        if quotes == "none" or not (len(held) or _has_quote(lines)):
            yield lines
            continue
        lines = pa.concat_arrays([held, lines])
        marked, marks = _marked(lines, delimiter) if delimiter else (lines, "\t;|,")
        left_open = _Grammar(marks).left_open
        opening = np.flatnonzero(matches(marked, left_open) & ~matches(lines, PLAIN_COMMENT))
        starts = np.ones(len(lines) + 1, bool)
        done = len(lines)
        if len(opening):
            closing = np.flatnonzero(~matches(pc.binary_join_element_wise('"', marked, ""), left_open))
            for first, last in zip(opening, np.searchsorted(closing, opening, "right"), strict=True):
                if starts[first] and last == len(closing):
                    done = int(first) if lines[first:].nbytes < MAX_LINE_BYTES else done
                    break
                if starts[first]:
                    starts[first + 1 : closing[last] + 1] = False
        held = lines[done:]
        yield pc.binary_join(pa.ListArray.from_arrays(np.flatnonzero(starts[: done + 1]), lines), "\n")
    yield held


def read_delimited(dialect: Dialect, blocks: Blocks, file: File, fields: Sequence[Field]) -> Iterator[Batch]:
    spare = range(dialect.width - dialect.spare, dialect.width)
    # A header such as `0,1` is also a row, so only the first such line of a file is the header.
    once = not re.search(r"[^\W\d]", dialect.header_line or "")
    due = file.start == 0 or not once
    for lines in filter(len, records(blocks, dialect.quotes, dialect.delimiter)):
        split = _split_quoted if dialect.quotes != "none" and _has_quote(lines) else _split_plain
        columns, fitting, broken = split(lines, dialect, [*(one.position for one in fields), *spare])
        batch = Batch(len(lines), {at: _without_nulls(cells) for at, cells in columns.items()}, lines)
        for position in spare:
            fitting &= mask(batch.columns.pop(position).is_null())
        if due and (headers := mask(pc.equal(lines, pa.scalar(dialect.header_line, TEXT)))).any():
            batch.judge("header", np.arange(len(lines)) == headers.argmax() if once else headers)
            due = not once
        _judge_comments(batch, dialect, fitting)
        if split is _split_quoted:
            _judge_quotes(batch, dialect, fitting, broken)
        batch.judge("wrong_field_count", ~fitting)
        yield batch


def _joined(lines: pa.Array) -> pa.Buffer:
    return pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")[0].as_buffer()


def _without_nulls(cells: pa.Array) -> pa.Array:
    return only(cells, mask(pc.and_(pc.greater(pc.binary_length(cells), 0), pc.not_equal(cells, NULL))))


Split = tuple[dict[int, pa.Array], np.ndarray, np.ndarray]  # columns; lines of the right width; with broken quotes


def _split_plain(lines: pa.Array, dialect: Dialect, positions: list[int]) -> Split:
    if dialect.delimiter == SPACES:
        rows = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines), max_splits=dialect.width)
    else:
        rows = pc.split_pattern(lines, dialect.delimiter, max_splits=dialect.width)
    offsets = rows.offsets.to_numpy()
    fitting = np.diff(offsets) == dialect.width
    cells = {at: rows.values.take(pa.array(offsets[:-1] + at, mask=~fitting)) for at in positions}
    return {at: pc.ascii_trim(column, _PADDING) for at, column in cells.items()}, fitting, np.zeros(len(lines), bool)


def _split_quoted(lines: pa.Array, dialect: Dialect, positions: list[int]) -> Split:
    lines, marks = _marked(lines, dialect.delimiter)
    grammar = _Grammar(marks)
    spaced = dialect.delimiter == SPACES
    pattern = grammar.tidy_spaced if spaced else grammar.tidy
    if not (tidy := matches(lines, pattern)).all():
        odd = pc.ascii_trim_whitespace(lines.filter(~tidy)) if spaced else lines.filter(~tidy)
        ended = pc.binary_join_element_wise(odd, marks[0], "")
        mended = pc.replace_substring_regex(ended, grammar.padded_field + "+" * spaced, rf"\1{marks[0]}")
        lines = pc.replace_with_mask(lines, ~tidy, pc.utf8_slice_codeunits(mended, 0, -1))
        tidy = matches(lines, pattern)
    fed = np.flatnonzero(tidy & mask(pc.not_equal(lines, "")))
    text = _joined(lines.take(fed))
    names = [str(position) for position in range(dialect.width)]
    wanted = [names[position] for position in positions] or names[:1]
    misfits: list[int] = []

    def skip(row: Any) -> str:
        misfits.append(row.number - 1)
        return "skip"

    parsed = pa.csv.read_csv(
        pa.BufferReader(text if len(fed) else b"\n"),
        pa.csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=names),
        pa.csv.ParseOptions(delimiter=marks[0], newlines_in_values=True, invalid_row_handler=skip),
        pa.csv.ConvertOptions(column_types=dict.fromkeys(wanted, TEXT), include_columns=wanted),
    )
    fitting = np.zeros(len(lines), bool)
    fitting[np.delete(fed, misfits)] = True
    rows = parsed.take(pa.array(fitting.cumsum() - 1, mask=~fitting))
    cells = {position: rows[names[position]].combine_chunks() for position in positions}
    if marks == "\x1f":
        cells = {at: pc.replace_substring(column, marks, dialect.delimiter) for at, column in cells.items()}
    return cells, fitting, ~tidy


def _judge_comments(batch: Batch, dialect: Dialect, fitting: np.ndarray) -> None:
    filler = rf'[\s,;"]|{re.escape(dialect.delimiter)}'
    if dialect.preamble:
        batch.judge("comment", mask(pc.is_in(batch.lines, pa.array(dialect.preamble))))
    if not matches(batch.lines, rf"^(?:{filler}|[#%]|$)").any():
        return
    batch.judge("blank", matches(batch.lines, f"^(?:{filler})*$"))
    # Among numbers, `#N/A` is no id, and `# 1 2` and `#1 2` are edges that someone commented out.
    firsts = [row[0] for row in dialect.rows if not row[0].startswith(("#", "%"))]
    numeric = len(firsts) >= len(dialect.rows) / 2 > 0 and all(map(str.isdigit, firsts))
    marked = matches(batch.lines, r"^\s*[#%]" if numeric else PLAIN_COMMENT)
    surely = matches(batch.lines, r"^\s*[#%][\s#%\d]" if numeric else r"^\s*(##|%%)")
    batch.judge("comment", marked & (surely | ~fitting))
    batch.judge("comment_or_edge", marked)


def _judge_quotes(batch: Batch, dialect: Dialect, fitting: np.ndarray, broken: np.ndarray) -> None:
    breaks = pc.count_substring(batch.lines, "\n").to_numpy()
    if breaks.any():
        # Two stray quotes can pass for a field that spans lines, but in TSV each of those lines is then a whole row.
        whole_rows = pc.count_substring(batch.lines, "\t").to_numpy() == (breaks + 1) * max(dialect.width - 1, 1)
        batch.judge("open_quote", (breaks > 0) & (whole_rows | ~fitting))
    if broken.any():
        marked, marks = _marked(batch.lines, dialect.delimiter)
        batch.judge("open_quote", broken & matches(marked, _Grammar(marks).left_open))
        batch.judge("broken_quotes", broken)


def read_matrix(
    dialect: Dialect, shape: list[int], blocks: Blocks, file: File, fields: Sequence[Field]
) -> Iterator[Batch]:
    """The entries of a Matrix Market file."""
    ends = [Field("1", 0), Field("2", 1)]
    for batch in read_delimited(dialect, blocks, file, list(dict.fromkeys([*ends, *fields]))):
        batch.verdicts[matches(batch.lines, r"^\s*%")] = 0
        batch.judge("comment", matches(batch.lines, r"^\s*%"))
        for end, size in zip(ends, shape, strict=True):
            places = numbers(only(batch[end], mask(pc.ascii_is_decimal(batch[end]))))
            batch.judge("outside_matrix", ~((places >= 1) & (places <= size)))
        yield batch


def read_lines(blocks: Blocks, file: File, fields: Sequence[Field]) -> Iterator[Batch]:
    """Each line is one cell."""
    for lines in blocks:
        batch = Batch(len(lines), {0: lines}, lines)
        batch.judge("blank", matches(lines, r"^\s*$"))
        batch.judge("comment", matches(lines, PLAIN_COMMENT))
        yield batch


def read_adjacency(delimiter: str, blocks: Blocks, file: File, fields: Sequence[Field]) -> Iterator[Batch]:
    """One row for each neighbour, and one for a line that has none."""
    # Such as `1: 2 3` and `1 2,3`, whatever the delimiter.
    punctuated = r"^\s*\S+:(\s|$)|[,;]" if delimiter == SPACES else r"^\s*\d+:? +\d+\s*([,;|]|$)"
    for lines in read_lines(blocks, file, fields):
        lines.judge("punctuated_list", matches(lines.lines, punctuated))
        text = pc.ascii_trim(lines.lines, " \t")
        if delimiter == SPACES:
            ids = pc.ascii_split_whitespace(text)
        else:
            ids = pc.split_pattern_regex(text, rf" *(?:{re.escape(delimiter)}|\t) *")
        offsets = ids.offsets.to_numpy()
        lines.judge("no_neighbours", np.diff(offsets) == 1)
        owners = pc.utf8_slice_codeunits(ids.values.take(offsets[:-1]), 0, MAX_ID_BYTES + 1)
        step = BATCH_ROWS // 16  # an owner's id is copied for each neighbour
        for first in range(0, offsets[-1], step):
            places = np.arange(first, min(first + step, offsets[-1]))
            rows = np.searchsorted(offsets, places, "right") - 1
            wanted = (places == offsets[rows]) == (lines.verdicts[rows] > 0)
            places, rows = places[wanted], rows[wanted]
            batch = Batch(len(rows), {0: _without_nulls(owners.take(rows)), 1: _without_nulls(ids.values.take(places))})
            batch.verdicts = lines.verdicts[rows]
            if batch.judged("punctuated_list").any():
                batch.lines = pc.utf8_slice_codeunits(text, 0, 100).take(rows)
            yield batch


def _note_keys(batch: Batch, keys: Iterable[str]) -> None:
    batch.figures.note(
        "keys", list(dict.fromkeys(keys)), lambda some, more: list(dict.fromkeys(some + more))[: MAX_KEYS + 1]
    )


def read_attributed(blocks: Blocks, file: File, fields: Sequence[Field]) -> Iterator[Batch]:
    """Lines such as `a b {'weight': 3}`. Each key is a column, and a missing weight is 1, as it is to NetworkX."""
    for batch in read_lines(blocks, file, fields):
        *ends, attributes = pc.extract_regex(batch.lines, ATTRIBUTED_EDGE).flatten()
        batch.judge("wrong_field_count", mask(attributes.is_null()))
        batch.columns = dict(enumerate(ends))
        if not fields:
            _note_keys(
                batch, re.findall(r"(?:\n\{|, )'([^']+)': ", "\n".join(["", *attributes.drop_null().to_pylist()]))
            )
        for key in (one for one in fields if one.position > 1):
            pattern = rf"(?:^[{{]|, )'{re.escape(key.name)}': (?:np\.\w+\()?'?(?P<value>[^,')}}]+)"
            (values,) = pc.extract_regex(attributes, pattern).flatten()
            batch.columns[key.position] = values.fill_null("1") if key.name == "weight" else values
        yield batch


def read_json(usual: pa.Schema, blocks: Blocks, file: File, fields: Sequence[Field]) -> Iterator[Batch]:
    """Arrow parses a block whose objects all fit the `usual` schema. It cannot skip a line, so Python parses others."""
    for batch in read_lines(blocks, file, fields):
        if usual and (rows := _usual_objects(batch.lines, usual, fields)) is not None:
            batch.columns = {one.position: rows[one.name].combine_chunks().cast(TEXT) for one in fields}
        else:
            objects = [_object(line) for line in batch.lines.to_pylist()]
            batch.judge("invalid_json", np.array([found is None for found in objects]))
            _note_keys(batch, (key for found in objects for key in found or ()))
            cells = ([json_text(found.get(one.name)) if found else None for found in objects] for one in fields)
            batch.columns = {one.position: pa.array(next(cells), TEXT) for one in fields}
        yield batch


def _usual_objects(lines: pa.Array, usual: pa.Schema, fields: Sequence[Field]) -> pa.Table | None:
    """With no `fields`, None if there is another key. Arrow respells fractions, so it gets only weights and times."""
    wanted = [usual.field(one.name) for one in fields if one.name in usual.names]
    exact = all(one.type != pa.float64() or any_of([one.name], WEIGHTS + TIMES) for one in wanted)
    if exact and len(wanted) == len(fields) and matches(lines, r"^\{.*\}$").all():
        text = _joined(lines)
        with suppress(pa.ArrowInvalid):
            rows = pa.json.read_json(
                pa.BufferReader(text),
                pa.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
                pa.json.ParseOptions(
                    pa.schema(wanted or usual), unexpected_field_behavior="ignore" if fields else "error"
                ),
            )
            return rows if len(rows) == len(lines) else None
    return None


def _object(line: str) -> dict[str, Any] | None:
    with suppress(ValueError, ArithmeticError, RecursionError):
        return found if isinstance(found := JSON.decode(line), dict) else None
    return None


def json_columns(name: str, line: str) -> tuple[dict[str, pa.DataType], pa.Schema]:
    """From a file's first line: the type of each of its keys, and the schema of the values that are not nested."""
    if (first := _object(line)) is None:
        raise InputError(f"{name} is not JSON Lines, which has one whole object a line; it starts with {line[:60]!r}")
    nested: dict[type, pa.DataType] = {list: pa.list_(TEXT), dict: pa.map_(TEXT, TEXT)}
    plain: dict[type, pa.DataType] = {str: TEXT, type(None): TEXT, int: pa.int64(), bool: pa.bool_()}
    kinds = {key: nested.get(type(value), TEXT) for key, value in first.items()}
    return kinds, pa.schema({key: plain.get(type(first[key]), pa.float64()) for key in first if kinds[key] == TEXT})
