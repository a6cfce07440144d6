"""Obeying the rules: what they make of each node by a catalogue's columns, and lists from any order of candidates.

A list is filled in stages: first the places of each reserve, and then the rest. A stage takes its candidates by falling
score, and passes over one that would break a cap. If it runs out of candidates, it asks for more among the items whose
values still have room. So a list is short only if nothing is left that fits.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from psembed.errors import InputError, require
from psembed.pipeline.ranges import Lists, RowFormat, starts_of
from psembed.pipeline.recommend.ranker import Described, Describer, Offer, best
from psembed.pipeline.recommend.rules import Condition, Rules
from psembed.pipeline.recommend.search import Picks, bitmap_of, in_order, scrambled
from psembed.spark_jobs.sources.cells import lists, mask, matches, trimmed
from psembed.spark_jobs.sources.features import Heading, Kind, are_missing, measured
from psembed.spark_jobs.sources.tables import listed

NO_VALUE = 0  # as the key of a value
_HOLDS = {"number": "numbers", "time": "times", "switch": "true and false", "text": "text", "list": "lists"}
_WHOLE_DAY = 86400 - 1e-3  # that a date covers, as the end of a range

NARROW_SHARE = 0.25  # of the candidates, below which few paths may lead to those that are allowed
CAPPED_DEPTH = 8  # times the length of a list, that a search gives at once, so that caps seldom need another

_Full = frozenset[tuple[int, int]]  # the values that have no room left: the number of a cap, and a key


@dataclass(frozen=True, eq=False)
class Column:
    """Row n has the value `values[codes[n]]`. The last value is null, and the row -1 has it."""

    heading: Heading
    codes: np.ndarray
    values: pa.Array  # as text
    measures: np.ndarray | None  # of the values, if they are numbers, times or switches
    items: pa.Array | None  # of the values, if they are lists

    @classmethod
    def of(cls, heading: Heading, cells: pa.Array) -> "Column":
        values = cells.unique().drop_null()
        values = values if heading.kind == "text" else values.filter(~are_missing(values))
        codes = np.append(pc.index_in(cells, values).fill_null(len(values)).to_numpy(), np.int32(len(values)))
        values = pa.concat_arrays([values, pa.nulls(1, values.type)])
        measures = measured(values, heading.kind) if heading.kind in ("number", "time", "switch") else None
        items = lists(values, pattern=r"^\[") if heading.kind == "list" else None
        return cls(heading, codes, values, measures, items)

    def meets(self, condition: Condition, rows: np.ndarray) -> np.ndarray:
        passing = np.ones(len(self.values), bool)
        if condition.one_of is not None:
            passing &= self._among(condition.one_of)
        if condition.none_of is not None:
            passing &= ~self._among(condition.none_of)
        if (condition.min, condition.max) != (None, None):
            passing &= self._between(condition.min, condition.max)
        return passing[self.codes[rows]]

    @cached_property
    def keys(self) -> np.ndarray:
        """Hashes of the values, which therefore agree between the ranges of a run."""
        require(self.items is None, f"the column {self.heading.name!r} holds lists, and a cap needs single values")
        texts = self.values[:-1].cast(pa.binary()).to_pylist()
        digests = b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in texts)
        return np.append(np.frombuffer(digests, np.int64), NO_VALUE)

    def cell(self, row: int) -> Any:
        """As JSON would have it."""
        code = int(self.codes[row])
        text = self.values[code].as_py()
        if text is None or self.heading.kind in ("text", "time"):
            return text
        if self.measures is None:
            return self.items and self.items[code].as_py()
        number = float(self.measures[code])
        if self.heading.kind == "switch":
            return bool(number)
        plain = str(int(number)) if abs(number) < 2**53 else None
        return int(number) if text == plain else text if text.isdigit() or np.isinf(number) else number

    def commonest(self, count: int) -> list[str]:
        values = self.values.take(self.codes)
        values = values if self.items is None else pc.list_flatten(self.items.take(self.codes))
        found, counts = values.drop_null().value_counts().flatten()
        return found.take(np.argsort(-counts.to_numpy(), kind="stable")[:count]).to_pylist()

    def _among(self, wanted: Sequence[str]) -> np.ndarray:
        texts = trimmed(pa.array(wanted, pa.string()))
        if self.items is not None:
            found = pc.list_parent_indices(self.items).filter(pc.is_in(pc.list_flatten(self.items), texts))
            return np.bincount(found.to_numpy(), minlength=len(self.values)) > 0
        same = mask(pc.is_in(self.values, texts))
        if self.measures is None or not wanted:
            return same
        measures = self._measured(texts)
        return same | np.isin(self.measures, measures[np.abs(measures) < 2**53])  # longer codes would collide

    def _between(self, low: str | None, high: str | None) -> np.ndarray:
        name, kind, odd = self.heading
        if kind == "empty":
            return np.zeros(len(self.values), bool)
        if self.measures is None:
            example = f", such as {odd!r}" if odd else ""
            raise InputError(
                f"the column {name!r} holds {_HOLDS[kind]}{example}, and min and max need numbers or times"
            )
        least = -np.inf if low is None else self._measured(trimmed(pa.array([low])))[0]
        most = np.inf if high is None else self._measured(trimmed(pa.array([high])))[0]
        if kind == "time" and high is not None and not matches(pa.array([high]), r"\d(:|T)\d")[0]:
            most += _WHOLE_DAY
        require(least <= most, f"the range of {name!r} has the min {low!r:.60} above its max {high!r:.60}")
        return (self.measures >= least) & (self.measures <= most)

    def _measured(self, texts: pa.Array) -> np.ndarray:
        """A column of 0 and 1 takes true and false too."""
        kind: Kind = self.heading.kind
        measures = measured(texts, kind)
        if kind == "number":
            measures = np.where(matches(texts, "^(?i:true|false)$"), measured(texts, "switch"), measures)
        for wrong in texts.filter(np.isnan(measures))[:1].to_pylist():
            raise InputError(f"the column {self.heading.name!r} holds {_HOLDS[kind]}, and {wrong[:60]!r} is not one")
        return measures


@dataclass(frozen=True, eq=False)
class Catalogue:
    name: str
    columns: dict[str, Column]

    @classmethod
    def of(
        cls, name: str, headings: Sequence[Heading], rows: pa.Table, only: Sequence[str] | None = None
    ) -> "Catalogue":
        """From rows of a `CatalogueTable`, perhaps with `only` the columns that some rules name."""
        cells = pc.list_flatten(rows["cells"]).cast(pa.large_string()).combine_chunks()
        wanted = None if only is None else {_heading(name, headings, column) for column in only}
        columns = {
            heading.name: Column.of(heading, cells.take(np.arange(number, len(cells), len(headings))).cast(pa.string()))
            for number, heading in enumerate(headings)
            if wanted is None or heading in wanted
        }
        return cls(name, columns)

    def __getitem__(self, name: str) -> Column:
        found = self.columns.get(name)
        return found or self.columns[_heading(self.name, [one.heading for one in self.columns.values()], name).name]

    def rows_of(self, nodes: np.ndarray, indexes: pa.ChunkedArray, ids: pa.ChunkedArray) -> np.ndarray:
        """The row of each of the rising `nodes`, or -1. The rows have these `indexes` and `ids`."""
        rows = np.flatnonzero(indexes.is_valid())
        known = indexes.drop_null().to_numpy()
        positions = np.searchsorted(nodes, known)
        found = np.full(len(nodes), -1, np.int32)
        found[positions] = rows
        for row in rows[found[positions] != rows][:1]:
            raise InputError(f"{self.name} has several rows for the id {ids[int(row)].as_py()[:60]!r}; keep one")
        return found


def _heading(table: str, headings: Sequence[Heading], name: str) -> Heading:
    found = [heading for heading in headings if heading.name.casefold() == name.strip().casefold()]
    require(found, f"{table} has no column {name[:60]!r}; its columns are {listed([one.name for one in headings])}")
    return found[0]


class Verdicts(NamedTuple):
    """The nodes that some rules allow, by rising index, and what the other rules say of each."""

    nodes: np.ndarray
    factors: np.ndarray  # of its boosts together
    reserves: np.ndarray  # a bit for each that it meets
    keys: np.ndarray  # [node, cap]: of its value

    @classmethod
    def of(cls, rules: Rules, catalogue: Catalogue | None, nodes: np.ndarray, rows: np.ndarray) -> "Verdicts":
        """The rules' lists of ids leave these `nodes`, which have these `rows` of the catalogue."""
        require_catalogue(rules.columns, catalogue)
        columns: Any = catalogue
        for condition in rules.where:
            passing = columns[condition.column].meets(condition, rows)
            nodes = nodes[passing]
            rows = rows[passing]
        factors = np.ones(len(nodes))
        for boost in rules.boosts:
            factors[columns[boost.column].meets(boost, rows)] *= boost.factor
        reserves = np.zeros(len(nodes), np.int64)
        for bit, reserve in enumerate(rules.reserve):
            reserves[columns[reserve.column].meets(reserve, rows)] |= 1 << bit
        keys = np.empty((len(nodes), len(rules.caps)), np.int64)
        for number, cap in enumerate(rules.caps):
            column = columns[cap.column]
            keys[:, number] = column.keys[column.codes[rows]]
        return cls(nodes, factors.clip(1e-12, 1e12), reserves, keys)

    @staticmethod
    def record(rules: Rules) -> RowFormat:
        return RowFormat(np.int64, 2 + len(rules.caps))

    def records(self) -> np.ndarray:
        """For a look-up table."""
        return np.column_stack([self.factors.view(np.int64), self.reserves, self.keys])

    @classmethod
    def of_records(cls, nodes: np.ndarray, records: np.ndarray) -> "Verdicts":
        return cls(nodes, records[:, 0].copy().view(np.float64), records[:, 1], records[:, 2:])


def require_catalogue(columns: Sequence[str], catalogue: object) -> None:
    for column in () if catalogue else columns:
        raise InputError(f"the column {column[:60]!r} would be one of the catalogue, and none was given")


class Subset:
    """Some of the nodes that the rules allow. `members` marks them among those."""

    def __init__(self, allowed: np.ndarray, members: np.ndarray) -> None:
        self.members = members
        self.size = int(np.count_nonzero(members))
        self.bitmap = bitmap_of(allowed[members])
        self.offer: Offer | None = None  # once a ranker has needed it
        self.by_factor: list[tuple[float, np.ndarray]] | None = None  # bitmaps, once a search has needed them


# For some sources, their candidates in a subset by falling boosted score: all, or at least as many as a list holds.
Ranking = Callable[[np.ndarray, Subset], Picks]


class Ruling:
    """Rules as they bear on so many `candidates`. `popular` gives the first of those, or all, in that order."""

    def __init__(self, rules: Rules, verdicts: Verdicts, candidates: int, popular: Callable[[], np.ndarray]) -> None:
        self._rules = rules
        self._verdicts = verdicts
        self._candidates = candidates
        self._leaders = popular
        nodes, factors, reserves, _ = verdicts
        self._whole = Subset(nodes, np.ones(len(nodes), bool))
        self._reserved = [Subset(nodes, reserves >> bit & 1 == 1) for bit in range(len(rules.reserve))]
        raised = [Subset(nodes, members) for members in (factors > 1, factors >= 1)] if rules.boosts else []
        raised = list({subset.size: subset for subset in raised}.values())
        # The ranker seeks candidates in each of these too, since its usual ones may have none of them.
        self._favoured = [subset for subset in raised + self._reserved if 0 < subset.size < len(nodes)]

    def by_ranker(
        self,
        describer: Describer,
        scored: Callable[[np.ndarray | None, Offer, list[Offer]], tuple[Described, np.ndarray]],
        count: int,
        top: int,
    ) -> tuple[Described, Picks]:
        """`scored` describes and scores the candidates of some sources, or of all. A boost multiplies a share."""
        offer, *further = (self._offer(subset, describer) for subset in (self._whole, *self._favoured))
        described, scores = scored(None, offer, further)
        if not self._rules.arranges:
            return described, best(described.candidates.lists, scores, top)

        def boosted(found: Lists, scores: np.ndarray) -> Picks:
            picks = best(found, scores, max(1, int(found.sizes.max())))
            factors = self._verdicts.factors[self._positions(picks.targets)]
            return _sorted(picks.lists.owners, picks.targets, picks.scores + np.log(factors), len(found.sizes))

        usual = boosted(described.candidates.lists, scores)

        def ranking(sources: np.ndarray, subset: Subset) -> Picks:
            if subset is self._whole or subset in self._reserved:
                picks = usual.take(sources)
            else:
                again, scores = scored(sources, offer, [*further, self._offer(subset, describer)])
                picks = boosted(again.candidates.lists, scores)
            return picks.where(subset.members[self._positions(picks.targets)])

        return described, self._arranged(ranking, count, top)

    def by_vectors(self, search: Callable[[np.ndarray, np.ndarray, int], Picks], count: int, top: int) -> Picks:
        """`search` takes some sources, a bitmap and a count. A boost multiplies a score, or divides a negative one."""
        if not self._rules.arranges:
            return search(np.arange(count), self._whole.bitmap, top)
        depth = self._depth(top)

        def ranking(sources: np.ndarray, subset: Subset) -> Picks:
            found = []
            for factor, bitmap in self._by_factor(subset):
                picks = search(sources, bitmap, depth)
                scores = picks.scores * np.where(picks.scores > 0, factor, 1 / factor)
                found.append((picks.lists.owners, picks.targets, scores))
            owners, targets, scores = map(np.concatenate, zip(*found, strict=True))
            merged = _sorted(owners, targets, scores, len(sources))
            return merged.where(merged.lists.positions < depth)

        return self._arranged(ranking, count, top)

    def by_popularity(self, barred: Lists, top: int) -> Picks:
        """The `barred` lists are sorted. A boost divides a position in that order."""
        order, merits = self._boosted_popular

        def ranking(sources: np.ndarray, subset: Subset) -> Picks:
            positions = order if subset is self._whole else order[subset.members[order]]
            depth = self._depth(top)
            positions = positions[: depth + barred.sizes.max()]
            picks = in_order(self._verdicts.nodes[positions], barred.take(sources), depth)
            return picks._replace(scores=merits[self._positions(picks.targets)])

        picks = self._arranged(ranking, len(barred.sizes), top)
        return picks._replace(scores=np.full_like(picks.scores, np.nan))

    def _arranged(self, ranking: Ranking, count: int, top: int) -> Picks:
        mosts = [cap.most for cap in self._rules.caps]
        lists = [_Filling(mosts, top) for _ in range(count)]
        quotas = [math.ceil(reserve.share * top - 1e-9) for reserve in self._rules.reserve]
        for stage, quota in zip([*self._reserved, self._whole], [*quotas, top], strict=True):
            waiting: dict[_Full, list[int]] = {frozenset(): list(range(count))}
            while waiting:
                short = defaultdict(list)
                for full, sources in waiting.items():
                    subset = self._with_room(stage, full)
                    picks = ranking(np.array(sources), subset) if subset.size else Picks.none(len(sources))
                    positions = self._positions(picks.targets)
                    for source, first, stop in zip(sources, picks.starts, picks.starts[1:], strict=False):
                        own = positions[first:stop]
                        done = lists[source].fill(own, picks.scores[first:stop], self._verdicts.keys, stage, quota)
                        if not done and len(own) >= top:
                            short[lists[source].full_values()].append(source)
                waiting = short
        owners = np.arange(count).repeat([len(one.scores) for one in lists])
        positions = np.array([position for one in lists for position in one.scores], np.int64)
        scores = np.array([score for one in lists for score in one.scores.values()])
        return _sorted(owners, self._verdicts.nodes[positions], scores, count)

    def _depth(self, top: int) -> int:
        return max(top, min(CAPPED_DEPTH * top, self._whole.size)) if self._rules.caps else top

    def _positions(self, targets: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._verdicts.nodes, targets)

    def _with_room(self, subset: Subset, full: _Full) -> Subset:
        if not full:
            return subset
        members = subset.members.copy()
        for cap, keys in enumerate(self._verdicts.keys.T):
            members &= ~np.isin(keys, [key for own, key in full if own == cap])
        return Subset(self._verdicts.nodes, members)

    def _offer(self, subset: Subset, describer: Describer) -> Offer:
        if subset.offer is None:
            popular = self._verdicts.nodes[self._popular[subset.members[self._popular]]]
            subset.offer = describer.narrowed(subset.bitmap, popular, subset.size < NARROW_SHARE * self._candidates)
        return subset.offer

    def _by_factor(self, subset: Subset) -> list[tuple[float, np.ndarray]]:
        if subset.by_factor is None:
            nodes, factors = (column[subset.members] for column in self._verdicts[:2])
            subset.by_factor = [(factor, bitmap_of(nodes[factors == factor])) for factor in np.unique(factors)]
        return subset.by_factor

    @cached_property
    def _popular(self) -> np.ndarray:
        """The positions of all the allowed nodes. Those that are not among the leaders come last."""
        nodes = self._verdicts.nodes
        leaders = self._leaders()
        positions = np.full(max(nodes.max(initial=0), leaders.max(initial=0)) + 1, -1, np.int32)
        positions[nodes] = np.arange(len(nodes))
        leading = positions[leaders]
        positions[leaders] = -1
        order = np.concatenate([leading, positions[nodes]])
        return order[order >= 0]

    @cached_property
    def _boosted_popular(self) -> tuple[np.ndarray, np.ndarray]:
        """The positions in their order, and a score for each position that gives that order."""
        order = self._popular
        order = order[np.argsort(np.arange(1, len(order) + 1) / self._verdicts.factors[order], kind="stable")]
        merits = np.empty(len(order), np.float32)
        merits[order] = -np.arange(len(order))
        return order, merits


class _Filling:
    """One source's list. `scores` has its picks, by their positions among the allowed nodes."""

    def __init__(self, mosts: list[int], top: int) -> None:
        self.scores: dict[int, float] = {}
        self._mosts = mosts
        self._top = top
        self._counts = Counter[tuple[int, int]]()

    def fill(self, positions: np.ndarray, scores: np.ndarray, keys: np.ndarray, stage: Subset, quota: int) -> bool:
        """Add candidates until `quota` of the picks are of the `stage`, or the list is full. Returns whether so."""
        lacking = min(quota - sum(stage.members[position] for position in self.scores), self._top - len(self.scores))
        for position, score, own in zip(positions.tolist(), scores.tolist(), keys[positions].tolist(), strict=True):
            if lacking <= 0:
                break
            values = [value for value in enumerate(own) if value[1] != NO_VALUE]
            if position not in self.scores and all(self._counts[value] < self._mosts[value[0]] for value in values):
                self.scores[position] = score
                self._counts.update(values)
                lacking -= 1
        return lacking <= 0

    def full_values(self) -> _Full:
        return frozenset(value for value, count in self._counts.items() if count == self._mosts[value[0]])


def _sorted(owners: np.ndarray, targets: np.ndarray, scores: np.ndarray, count: int) -> Picks:
    """Ties fall as they do without rules."""
    scores = scores.astype(np.float32)
    order = np.lexsort((-scrambled(targets), -scores, owners))
    return Picks(starts_of(np.bincount(owners, minlength=count)), targets[order], scores[order])
