"""From a node's rows of a table to its code: what each column holds, the terms of its cells, and their reduction.

A cell is text, or None. A term is a 64-bit hash of the column's name and of a word or a position, so a stored model
holds no cell. The terms of numbers are negative, and those of words are not.
"""

import hashlib
import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy
from pydantic import BaseModel

from psembed.errors import InputError, require
from psembed.pipeline.features import FEWEST_HOLDERS, WIDTH, StoredArray, StoredIntegers
from psembed.spark_jobs.sources.cells import DATE_LIKE, LONG, MISSING, NUMBER_LIKE, dates, numbers

# A long table's values are `mixed` if some are words. Whole numbers among those are codes, and weigh nothing.
Kind = Literal["number", "vector", "words", "feature", "value", "mixed"]
FEW_NUMBERS = 4  # so that a lone column of numbers does not weigh as much as all the words

# Also in spellings that need a flag, such as 1,5 and 01/02/2024, which are refused and not taken for words.
_MEASURE = re.compile(f"{NUMBER_LIKE}|{DATE_LIKE}")
_WEIGHT = re.compile(rf"{NUMBER_LIKE}|\d{{4}}[-/]\d\d[-/]\d\d([T ]\d.*)?")
_CODE = re.compile(r"(?i:(^|[_ .]|user|item|product|customer|shop|store|brand|category)(id|key|zip)|code)$|[a-z]I[dD]$")
_CATEGORY = re.compile(rf"{_CODE.pattern}|(?i:[_ .](no|nr)|:token(_seq)?|^(brand|category|department))$")
_NUMBER = (
    "a number such as 1234.5 (or 1.234,5 with --decimal-comma, or 1,234 with --thousands-comma) "
    "or a date such as 2024-01-15 (or 15/01/2024 with --feature-time-format dd/MM/yyyy)"
)
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese, where each character counts as a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")

MOST_TERMS = 16_384  # the commonest are kept


class Column(BaseModel):
    """A number becomes asinh((x - centre) / spread), and a vector (x - centre) / spread."""

    name: str
    kind: Kind
    centre: list[float] = []
    spread: float = 1


class Terms(NamedTuple):
    rows: np.ndarray
    hashes: np.ndarray
    values: np.ndarray


def is_long(names: Sequence[str]) -> bool:
    return tuple(names) in (LONG, LONG[:1])


def describe_columns(
    names: Sequence[str], cells: np.ndarray, decimal_comma: bool, categories: Collection[str] = ()
) -> list[Column]:
    """`cells` is a sample, [row, column]. A name such as `shop_id` makes a category of what looks like numbers."""
    known = [own[pd.notna(own)] for own in cells.T]
    if is_long(names):
        mixed = "value" in map(str.lower, categories) or not all(map(_WEIGHT.fullmatch, known[-1]))
        both = [Column(name=names[0], kind="feature"), Column(name=names[-1], kind="mixed" if mixed else "value")]
        return both[: len(names)]
    return [
        Column(name=name, kind="words")
        if name in categories or _CATEGORY.search(name) or not len(own)
        else _describe(name, own, decimal_comma)
        for name, own in zip(names, known, strict=True)
    ]


def parse(columns: Sequence[Column], cells: np.ndarray, decimal_comma: bool) -> tuple[Terms, dict[int, str]]:
    """With the faults by row: a cell that could not be read, and has no term."""
    parts = []
    faults = dict[int, str]()
    if columns[-1].kind in ("value", "mixed"):
        cells = _with_categories(cells, columns[-1].kind == "mixed")
    share = max(FEW_NUMBERS, sum(column.kind == "number" for column in columns)) ** -0.5
    for column, own in zip(columns, cells.T, strict=True):
        rows = np.flatnonzero(pd.notna(own))
        if column.kind in ("words", "feature"):
            parts.append(_word_terms(column, rows, own[rows]))
            continue
        width = len(column.centre) or 1
        values = _vectors(own[rows], width) if column.kind == "vector" else _numbers(own[rows], decimal_comma)[:, None]
        good = (np.abs(values) < 1e150).all(axis=1)
        wanted = f"a vector of {width} numbers" if column.kind == "vector" else _NUMBER
        faults |= {row: f"{own[row][:40]!r} in column {column.name!r} is not {wanted}" for row in rows[~good].tolist()}
        rows = rows[good]
        values = (values[good] - (column.centre or 0)) / column.spread
        if column.kind in ("value", "mixed"):
            factors = np.ones(len(cells))
            factors[rows] = np.arcsinh(values[:, 0]) / np.arcsinh(1)
            parts[0] = parts[0]._replace(values=factors[parts[0].rows])
        else:
            values = values if column.kind == "vector" else share * np.arcsinh(values)
            hashes = ~_hashes(column.name, [str(position) for position in range(width)])
            parts.append(Terms(rows.repeat(width), np.tile(hashes, len(rows)), values.clip(-10, 10).ravel()))
    return Terms(*map(np.concatenate, zip(*parts, strict=True))), faults


def blurred(column: Column, terms: np.ndarray) -> Column:
    """A median may be one node's own number, so it is rounded. A column with no term among these keeps no figure."""
    if not column.centre:
        return column
    if ~_hashes(column.name, ["0"])[0] not in terms:
        return column.model_copy(update={"centre": [0.0] * len(column.centre), "spread": 1.0})
    digits = 1 - math.floor(math.log10(column.spread))
    return (
        column.model_copy(update={"centre": [round(column.centre[0], digits)]}) if column.kind == "number" else column
    )


def _with_categories(cells: np.ndarray, mixed: bool) -> np.ndarray:
    """In a long table, a value that is no measurement makes a feature of its own, such as `colour=red`."""
    cells = cells.copy()
    for row in np.flatnonzero(pd.notna(cells).all(axis=1)):
        name, value = cells[row]
        if _CODE.search(name) or not _WEIGHT.fullmatch(value) or (mixed and _plain(value).isdecimal()):
            cells[row] = f"{name}={_plain(value) if mixed else value}", None
    return cells


def _describe(name: str, cells: np.ndarray, decimal_comma: bool) -> Column:
    """A leading zero makes a category of what looks like numbers."""
    numeric = np.mean([bool(_MEASURE.fullmatch(cell)) for cell in cells]) > 0.5
    if numeric and not any(re.fullmatch(r"0\d+", cell) for cell in cells):
        values = _numbers(cells, decimal_comma)
        values = values[np.abs(values) < 1e150]
        centre = float(np.median(values)) if len(values) else 0
        spread = float(np.abs(values - centre).sum()) / max(1, len(values))
        return Column(name=name, kind="number", centre=[centre], spread=spread or 1)
    require(
        not re.search(r"\d\.\d+(e.\d+)?,?\s+\.\.\.,?\s+-?\d\.\d", cells[0]),
        f"column {name!r} holds vectors whose middle was left out when they were printed ({cells[0][:60]!r}); "
        "save the table as Parquet, or the vectors as lists",
    )
    width = int(np.median([len(_items(cell)) for cell in cells[:100]]))
    vectors = _vectors(cells, width)
    vectors = vectors[(np.abs(vectors) < 1e150).all(axis=1)]
    if width > 1 and len(vectors) > len(cells) / 2 and (vectors % 1).any():  # whole numbers are a list of codes
        spread = float(np.sqrt(vectors.var(axis=0).sum()))
        return Column(name=name, kind="vector", centre=vectors.mean(axis=0).tolist(), spread=spread or 1)
    return Column(name=name, kind="words")


def _numbers(cells: np.ndarray, decimal_comma: bool) -> np.ndarray:
    """NaN where a cell is no number. A date counts its days."""
    text = pa.array(cells, pa.string())
    values = numbers(text, decimal_comma)
    if (unread := np.isnan(values)).any():  # the flag may be meant for the edges alone
        values[unread] = np.fmin(numbers(text.filter(unread)), dates(text.filter(unread)) / 86400)
    return values


def _items(cell: str) -> list[str]:
    """Of a vector as JSON, Python, NumPy or PostgreSQL writes it."""
    return re.findall(r"""[^\s,;|"'()\[\]{}]+""", cell)


def _vectors(cells: np.ndarray, width: int) -> np.ndarray:
    matrix = np.full((len(cells), width), np.nan)
    for row, cell in enumerate(cells):
        if len(items := _items(cell)) == width:
            with suppress(ValueError):
                matrix[row] = items
    return matrix


def _word_terms(column: Column, rows: np.ndarray, cells: np.ndarray) -> Terms:
    places, distinct = pd.factorize(cells)
    words = [_words(cell) if column.kind == "words" else [_plain(cell)] for cell in distinct]
    sizes = np.array([len(own) for own in words], np.int64)
    hashes = _hashes(column.name, [word for own in words for word in own])
    counts = sizes[places]
    within = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    chosen = hashes[(sizes.cumsum() - sizes)[places].repeat(counts) + within]
    return Terms(rows.repeat(counts), chosen, np.ones(len(chosen)))


def _words(cell: str) -> list[str]:
    """Each item of a list, whole, and each word in it. So categories, lists and text need not be told apart."""
    items = None
    if cell.startswith("["):
        with suppress(ValueError, RecursionError):
            items = [str(item) for item in json.loads(cell) if item is not None]
    if items is None:
        items = [item.strip(" []{}'\"") for item in re.split(r"[|;,]", cell)]
    whole = [item for item in map(_plain, items) if item]
    return list(dict.fromkeys([*whole, *(word for item in whole for word in _WORD.findall(item))]))


def _plain(text: str) -> str:
    """The same however a table was saved: 3.0 is 3, and True is true."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", unicodedata.normalize("NFKC", text).casefold().strip())


def _hashes(column: str, words: list[str]) -> np.ndarray:
    digests = (hashlib.blake2b(f"{column.casefold()}\0{word}".encode(), digest_size=8).digest() for word in words)
    return np.frombuffer(b"".join(digests), "<i8") & np.int64(2**63 - 1)


class Cells(NamedTuple):
    """The rows of `size` nodes."""

    size: int
    owners: np.ndarray  # of each row
    cells: np.ndarray  # [row, column], of text or None
    decimal_comma: bool = False

    @classmethod
    def of(cls, column: pa.Array, width: int, decimal_comma: bool) -> Self:
        """From a list for each node, of rows, of `width` cells."""
        owners = np.arange(len(column)).repeat(column.value_lengths().to_numpy())
        cells = column.flatten().flatten().to_numpy(zero_copy_only=False).reshape(-1, width)
        return cls(len(column), owners, cells, decimal_comma)

    @classmethod
    def of_one(cls, values: Mapping[str, Any] | Iterable[str], columns: Sequence[str]) -> Self:
        """From Python's values: by column, or for a long table its features, alone or with their values."""
        if isinstance(values, pd.Series) and not is_long(columns):  # a row of a table
            values = values.to_dict()
        if isinstance(values, str) or not isinstance(values, Iterable if is_long(columns) else Mapping):
            raise InputError(
                f"`features` is {values!r:.60}; give a dict with some of the keys {', '.join(columns[:20])}"
            )
        pairs = list(values.items() if isinstance(values, Mapping) else ((name, 1) for name in values))
        if is_long(columns):
            rows = [[_cell(name), _cell(value)][: len(columns)] for name, value in pairs if value or len(columns) > 1]
        else:
            given = {str(name).strip().casefold(): _cell(value) for name, value in pairs}
            rows = [[given.pop(name.casefold(), None) for name in columns]]
            require(
                not given,
                f"the run's features have no column {min(given, default='')!r}, but {', '.join(columns[:20])}",
            )
        return cls(1, np.zeros(len(rows), np.int64), np.array(rows, object).reshape(-1, len(columns)))


def _cell(value: Any) -> str | None:
    """As a table would have it."""
    if isinstance(value, list | tuple | set | np.ndarray):
        return json.dumps([item.item() if isinstance(item, np.generic) else item for item in value], default=str)
    return None if pd.isna(value) or (text := str(value).strip()).lower() in MISSING else text


class Encoded(NamedTuple):
    codes: np.ndarray  # float32 [node, WIDTH]; zeros for a node with no term that the encoder knows
    faults: dict[int, str]  # by node: a cell that was left out


@dataclass(frozen=True)
class Encoder:
    """Over the nodes that it was fitted on, codes have the mean 0 and a mean squared length of 1."""

    columns: list[Column]
    terms: StoredIntegers  # rising
    rarity: StoredArray  # of each term: its inverse document frequency, or 1 for a number
    projection: StoredArray  # [term, at most WIDTH]
    offset: StoredArray
    holders: StoredIntegers | None = None  # the fewest nodes that have each term; an older run does not tell

    @classmethod
    def fit(cls, names: Sequence[str], sample: Cells, seed: int = 0, categories: Sequence[str] = ()) -> Self:
        """A term that only one node has tells nothing of another, and is dropped."""
        from sklearn.utils.extmath import randomized_svd

        columns = describe_columns(names, sample.cells, sample.decimal_comma, categories)
        found = _merged(columns, sample)[0]
        terms, counts = np.unique(found.hashes, return_counts=True)
        kept = np.sort(np.argsort(-counts, kind="stable")[: min(MOST_TERMS, (counts >= FEWEST_HOLDERS).sum())])
        rarity = np.where(terms[kept] < 0, 1, 1 + np.log(sample.size / counts[kept])).astype(np.float32)
        nothing = np.zeros((len(kept), 0), np.float32)
        encoder = cls(columns, terms[kept], rarity, nothing, np.zeros(0, np.float32), counts[kept])
        matrix, known = encoder._matrix(found, sample.size)
        if not matrix.count_nonzero():
            return encoder
        projection = randomized_svd(matrix, min(WIDTH, *matrix.shape), n_iter=4, random_state=seed % 2**32)[2].T
        codes = matrix[known] @ projection
        if (spread := np.sqrt(codes.var(axis=0).sum())) < 1e-5:
            return encoder
        return replace(encoder, projection=projection / spread, offset=codes.mean(axis=0) / spread)

    def without(self, gone: int, size: int) -> Self:
        """Once `gone` of the `size` nodes that it was fitted on are erased. Each may have had any term."""
        holders = (np.rint(size * np.exp(1 - self.rarity)) if self.holders is None else self.holders).astype(int) - gone
        kept = holders >= FEWEST_HOLDERS
        return replace(
            self,
            columns=[blurred(column, self.terms[kept]) for column in self.columns],
            terms=self.terms[kept],
            rarity=self.rarity[kept],
            projection=self.projection[kept],
            holders=holders[kept],
        )

    def __call__(self, nodes: Cells) -> Encoded:
        found, faults = _merged(self.columns, nodes)
        matrix, known = self._matrix(found, nodes.size)
        codes = np.zeros((nodes.size, WIDTH), np.float32)
        codes[known, : len(self.offset)] = matrix[known] @ self.projection - self.offset
        return Encoded(codes, faults)

    def _matrix(self, found: Terms, count: int) -> "tuple[scipy.sparse.csr_array, np.ndarray]":
        """A row a node, whose words together have the length 1; and the nodes that have a known term."""
        places = np.searchsorted(self.terms, found.hashes)
        kept = np.append(self.terms, 0)[places] == found.hashes
        nodes = found.rows[kept]
        places = places[kept]
        is_word = found.hashes[kept] >= 0
        values = found.values[kept] * self.rarity[places]
        values /= np.where(is_word, np.sqrt(np.bincount(nodes, values**2 * is_word, count))[nodes].clip(1e-30), 1)
        shape = count, len(self.terms)
        return scipy.sparse.csr_array((values.astype(np.float32), (nodes, places)), shape), np.unique(nodes)


def _merged(columns: list[Column], nodes: Cells) -> tuple[Terms, dict[int, str]]:
    """Each term of each node once, with its highest value. Two values of one number are a fault."""
    (rows, hashes, values), by_row = parse(columns, nodes.cells, nodes.decimal_comma)
    order = np.lexsort((-values, hashes, nodes.owners[rows]))
    owners = nodes.owners[rows][order]
    hashes = hashes[order]
    values = values[order]
    again = np.zeros(len(order), bool)
    again[1:] = (owners[1:] == owners[:-1]) & (hashes[1:] == hashes[:-1])
    torn = owners[again & (hashes < 0) & (values != np.roll(values, 1))]
    advice = "its rows disagree in a column of numbers; if those are codes, name the column `feature`"
    faults = dict.fromkeys(torn.tolist(), advice) | {int(nodes.owners[row]): fault for row, fault in by_row.items()}
    return Terms(owners[~again], hashes[~again], values[~again]), faults
