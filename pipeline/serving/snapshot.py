"""One run in memory, by its indexes, with the searches and the rules that its calls share.

But for `erased`, a snapshot never changes, so any number of threads may read it.
"""

import copy
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from psembed.errors import InputError, require
from psembed.pipeline.features.encoder import Cells
from psembed.pipeline.infer import NewNodes, feature_model
from psembed.pipeline.ranges import Fetched, Lists, starts_of
from psembed.pipeline.ranges.session import Session
from psembed.pipeline.ranges.workers import ByType, Census, Scope, Workers, indexes_of
from psembed.pipeline.recommend import Log
from psembed.pipeline.recommend.histories import Events
from psembed.pipeline.recommend.ranker import Describer
from psembed.pipeline.recommend.recommender import (
    Choice,
    Recommender,
    VectorSearch,
    shape_of,
)
from psembed.pipeline.recommend.rules import NO_RULES, Rules
from psembed.pipeline.recommend.ruling import Catalogue, Ruling, Verdicts
from psembed.pipeline.recommend.search import TUNING_QUERIES, Index, Vectors, bitmap_of
from psembed.pipeline.recommend.stored import open_ranker
from psembed.pipeline.serving.arguments import as_node
from psembed.pipeline.settings import Settings
from psembed.psserver.arrays import unit_rows
from psembed.runs.erased import NOBODY
from psembed.runs.layout import NAMES
from psembed.runs.reader import RunReader
from psembed.spark_jobs.sources.features import read_catalogue
from psembed.spark_jobs.sources.reader import IN_MEMORY, Reader

TUNED_TOP = 10
RULED_NODES = 2_000_000  # over all the rules that are kept ready for their next call


def _no_spark() -> NoReturn:
    raise InputError("`load` and `serve` read from a disk or an object store, and this path needs Spark")


def open_run(out: str, run_id: str | None) -> RunReader:
    return Session(_no_spark, Settings()).run(out, run_id)


class ByIndex:
    """A column of the nodes, which gives Python's values."""

    def __init__(self, array: pa.Array) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: int) -> Any:
        return self.array[index].as_py()


class IdIndex:
    """Finds indexes by id. Its sorted keys have an id's checksum in their upper half, and the index in their lower."""

    def __init__(self, texts: pa.Array) -> None:
        self.texts = texts
        indexes = np.flatnonzero(texts.is_valid())
        pieces = (texts[first : first + 65536].drop_null().to_pylist() for first in range(0, len(texts), 65536))
        checksums = np.fromiter((_checksum(text) for piece in pieces for text in piece), np.int64, len(indexes))
        self._keys = np.sort(checksums | indexes)

    def find(self, text: str) -> list[int]:
        key = _checksum(text)
        first, stop = self._keys.searchsorted((key, key | 0xFFFFFFFF))
        indexes = [own - key for own in self._keys[first:stop].tolist()]
        return [index for index in indexes if self.texts[index].as_py() == text]

    def find_all(self, texts: Sequence[str]) -> np.ndarray:
        """The nodes of any type that have one of these ids, by rising index."""
        keys = np.fromiter(map(_checksum, texts), np.int64, len(texts))
        spans = Fetched(self._keys.searchsorted(keys), self._keys.searchsorted(keys | 0xFFFFFFFF), self._keys)
        indexes = np.unique(spans.lists().values.astype(np.int32))
        same = pc.is_in(self.texts.take(indexes), pa.array(texts, self.texts.type))
        return indexes[same.to_numpy(zero_copy_only=False)]


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace")) >> 1 << 32


@dataclass(frozen=True, eq=False)
class Pool:
    """The candidates of some calls, by rising index."""

    nodes: np.ndarray
    allowed: np.ndarray  # as a bitmap
    only_sources: bool  # of a two-sided graph
    describer: Describer | None = None  # if the ranker serves them

    def popular(self) -> np.ndarray:
        return self.describer.offer.popular if self.describer else self.nodes[:0]


class Served(NamedTuple):
    """What answers the calls that choose their candidates alike."""

    choice: Choice
    pool: Pool

    @property
    def describer(self) -> Describer | None:
        return self.pool.describer


class Stock(NamedTuple):
    """A catalogue as it was read, which fits any run. `nodes` has the `id`, the `type` and the `name` of its rows."""

    catalogue: Catalogue
    nodes: pa.Table
    stamp: str

    @classmethod
    def read(cls, given: str | pa.Table, stamp: str, named: pa.Table, census: Census) -> "Stock":
        """`named` has the run's `id` as text, and `type`."""
        name = given if isinstance(given, str) else "the catalogue"
        token = IN_MEMORY.set({} if isinstance(given, str) else {name: given})
        try:
            table = read_catalogue(Reader(_no_spark), name, "UTF-8", named, *census.catalogued_types)
        finally:
            IN_MEMORY.reset(token)
        return cls(Catalogue.of(*table), table.rows.select(["id", "type", "name"]).combine_chunks(), stamp)


class Snapshot:
    """`ids`, `types` and `names` go by index. `erased` has nodes that are to go, and that the run may still hold.

    Calls are answered from a copy that is `stocked`.
    """

    stock: Stock | None = None
    rules = NO_RULES  # that hold for every call
    rows: np.ndarray  # of the catalogue, by index; -1 for a node that it lacks
    _ruling: Callable[[Rules, Pool], Ruling]

    def __init__(self, run: RunReader, recall: float) -> None:
        self.run = run
        self.erased = NOBODY
        self.columns = list(run.manifest.vectors)
        session = Session(_no_spark, Settings())
        with session.workers(run) as workers:
            session.attach_graph(workers, run)
            self.census = Census.of(workers)
            self.nodes = pa.concat_tables(workers.map(lambda part: part.nodes))
            self.new_nodes = NewNodes.shared(workers, run, self.census)(Scope(1))
            self.ranker = open_ranker(session, workers, run, self.census)
            self.log = self.ranker.ranker.log if self.ranker else Log(shape_of(run, self.census))
            self._leaders = self.ranker and self.ranker.leaders(
                workers, lambda part: part.indexes >= 0, len(self.nodes)
            )
            self._read_names(workers)
            self._read_graph(workers)
        self._model = feature_model(run)
        self._groups = self._grouped()
        self._indexes = {column: self._indexed(column, recall) for column in {"vector", run.pair[1]}}
        self._served: dict[tuple[str | None, str | None], Served] = {}
        self._pools: dict[Hashable, Pool] = {key: self._pool(own, False) for key, own in self._groups.items()}
        if describer := self.served(None, None).describer:
            for space in range(len(describer.layout.dims)):
                describer.index(space)

    def stocked(self, stock: Stock | None, rules: Rules) -> Self:
        """The same run with this catalogue, and these rules for every call."""
        own = copy.copy(self)
        own.stock = stock
        own.rules = rules
        own.rows = np.full(len(self.ids), -1, np.int32)
        if stock:
            indexes = indexes_of(self.by_type(), stock.nodes["id"], stock.nodes["type"])
            require(indexes.null_count < len(indexes), f"no id in {stock.catalogue.name} is a node of {self.run.name}")
            own.rows = stock.catalogue.rows_of(np.arange(len(self.ids)), indexes, stock.nodes["id"])
        kept = min(256, max(4, RULED_NODES // len(self.nodes)))
        own._ruling = lru_cache(kept)(partial(_ruling, self.by_id, stock and stock.catalogue, own.rows))
        own.ruling(NO_RULES, self.served(None, None).pool)  # refuses a catalogue that the rules do not fit
        return own

    def ruling(self, rules: Rules, pool: Pool) -> Ruling | None:
        """Of a call's rules, and those for every call. The latter are about items, and leave a list of users alone."""
        rules = rules if pool.only_sources else self.rules.plus(rules)
        return self._ruling(rules, pool) if rules else None

    def by_type(self) -> ByType:
        indexes = self.nodes["index"].to_numpy()
        numbers = self.census.type_numbers(indexes)
        groups = {kind: pa.array(indexes[numbers == number]) for number, kind in enumerate(self.census.nodes)}
        return {kind: (self.by_id.texts.take(own).cast(pa.string()), own) for kind, own in groups.items()}

    def name(self, index: int) -> str | None:
        """The catalogue's, which is the newer, or else the run's."""
        listed = self.stock and (row := int(self.rows[index])) >= 0 and self.stock.nodes["name"][row].as_py()
        return listed or self.names[index]

    def find(self, node: Hashable, node_type: str | None = None) -> int | None:
        """The index of an id, of a pair (id, type), or of a `Match`."""
        text, own_type = as_node(node)
        node_type = own_type or node_type
        if node_type is not None or not self.run.typed:
            if node_type not in self.census.nodes:
                self.run.check_type(node_type, self.census.nodes)
            return self.namesakes(text).get(node_type)
        found = self.namesakes(text)
        if len(found) > 1:
            raise InputError(f"{text!r} is an id of the types {', '.join(map(str, found))}; give its `type`")
        return next(iter(found.values()), None)

    def namesakes(self, text: str) -> dict[str | None, int]:
        return dict(sorted((self.types[index], index) for index in self.by_id.find(text) if not self.is_erased(index)))

    def is_erased(self, index: int) -> bool:
        return bool(self.erased.hashes and self.erased.holds(pa.array([str(self.ids[index])]), self.types[index])[0])

    def find_beside(self, node: Hashable, node_type: str | None) -> int | None:
        """A neighbour of a node of this type. Of several types that have a bare id, it has another."""
        text, own_type = as_node(node)
        if own_type is not None or len(self.census.nodes) == 1:
            return self.find(node)
        found = self.namesakes(text)
        others = [kind for kind in found if kind != node_type] or [kind for kind in found if not self.log.two_sided]
        require(len(others) < 2, f"{text!r} is an id of the types {', '.join(map(str, others))}; give it as (id, type)")
        return found[others[0]] if others else None

    def vectors(self, indexes: np.ndarray, column: str) -> np.ndarray:
        return self.new_nodes.vectors[self.columns.index(column)].fetch(indexes).matrix()

    def events(self, index: int | None) -> Events:
        if index is None:
            return Events.none()
        rows = self.edges(index)
        return Events.own(rows, np.zeros(len(rows), np.int32), self.log)

    def edges(self, index: int) -> pa.Table:
        """A node's rows of the graph."""
        first, stop = self._starts[index : index + 2].tolist()
        return self._rows.slice(first, stop - first)

    def is_destination(self, index: int) -> bool:
        """Of a two-sided graph."""
        return self.log.two_sided and not self._are_sources[index]

    def code(self, features: Mapping[str, Any], node_type: str | None) -> np.ndarray:
        """Zeros if the run knows none of the features."""
        whose = "" if node_type is None else f" for the type {node_type}"
        require(node_type in self._model, f"{self.run.name} was made without features{whose}, so it cannot use any")
        encoder = self._model[node_type].encoder
        codes, faults = encoder(Cells.of_one(features, [column.name for column in encoder.columns]))
        for fault in faults.values():
            raise InputError(f"`features` cannot be read: {fault}")
        return codes[0]

    def likeness(self, vector: np.ndarray, among: str | None) -> tuple[VectorSearch, Pool] | None:
        """Where no type tells sources from destinations, it keeps to the side of this vector."""
        key = among, self.run.mixes_sides and bool(self.run.sides(vector))
        index = self._indexes["vector"].get(key)
        return (VectorSearch(lambda *_: [index], self.run.metric == "cosine"), self._pools[key]) if index else None

    def served(self, of: str | None, among: str | None) -> Served:
        if (of, among) not in self._served:
            choice = Choice.make(self.run, self.census, self.log, bool(self.ranker), of, among)
            ranked = choice.only_sources or not self.log.two_sided
            key = tuple(choice.candidate_types), choice.only_destinations, ranked
            if key not in self._pools:
                self._pools[key] = self._pool(self.nodes["index"].to_numpy()[choice.candidates(self.nodes)], ranked)
            self._served[of, among] = Served(choice, self._pools[key])
        return self._served[of, among]

    def recommender(self, served: Served, by_ranker: bool) -> Recommender:
        describer = served.describer
        ranking = (describer, self.ranker.ranker.network) if self.ranker and describer and by_ranker else None
        search = partial(self._search, served.choice, served.pool.allowed)
        return Recommender(self.log, self.census, ranking, search, lambda: self.new_nodes, served.pool.popular)

    def _pool(self, candidates: np.ndarray, ranked: bool) -> Pool:
        allowed = bitmap_of(candidates)
        only_sources = self.log.two_sided and bool(self._are_sources[candidates].all())
        if not (self.ranker and self._leaders and ranked):
            return Pool(candidates, allowed, only_sources)
        leaders = self._leaders.where(np.isin(self._leaders.targets, candidates))
        return Pool(
            candidates, allowed, only_sources, self.ranker.describer(Scope(1), self.ranker.offer(allowed, leaders))
        )

    def _search(self, choice: Choice, allowed: np.ndarray) -> VectorSearch:
        indexes = self._indexes[self.run.pair[1]].items()
        types = choice.candidate_types
        sided = choice.only_destinations
        chosen = [index for (kind, of_sources), index in indexes if kind in types and not (of_sources and sided)]
        return VectorSearch(lambda *_: chosen, self.run.metric == "cosine", allowed)

    def _read_names(self, workers: Workers) -> None:
        size = int(workers.bounds[-1])
        indexes = self.nodes["index"].to_numpy()

        def by_index(column: pa.ChunkedArray, own: np.ndarray) -> pa.Array:
            rows = np.full(size, -1)
            rows[own] = np.arange(len(own))
            column = column.cast(pa.large_string()) if column.type == pa.string() else column
            return column.combine_chunks().take(pa.array(rows, mask=rows < 0))

        self.ids = ByIndex(by_index(self.nodes["id"], indexes))
        self.by_id = IdIndex(self.ids.array.cast(pa.large_string()))
        self.names = ByIndex(pa.nulls(size, pa.string()))
        if self.run.manifest.holds(NAMES):
            named = workers.indexed(self.run.read(NAMES)).select(["index", "name"]).drop_null()
            self.names = ByIndex(by_index(named["name"], named["index"].to_numpy()))
        numbers = self.census.type_numbers(np.arange(size))
        self.types = ByIndex(pa.DictionaryArray.from_arrays(numbers, pa.array(self.census.types, pa.string())))
        self.shares_ids = self.run.typed and pc.count_distinct(self.by_id.texts).as_py() < len(indexes)
        self._are_sources = np.zeros(size, bool)
        self._are_sources[indexes] = ~self.census.at_end(self.nodes, destinations=True)

    def _read_graph(self, workers: Workers) -> None:
        """Only a ranker has use for more than the neighbours."""
        degrees = np.zeros(int(workers.bounds[-1]), np.int64)

        def kept(rows: pa.Table) -> pa.Table:
            np.add.at(degrees, rows["src"].to_numpy(), 1)
            used = ["dst", "mirror", *(["weight", "time", "event"] if self.ranker else [])]
            return rows.select([name for name in used if name in rows.column_names]).combine_chunks()

        self._rows = pa.concat_tables(workers.map(lambda part: kept(part.rows)))
        self._starts = starts_of(degrees)

    def _grouped(self) -> dict[tuple[str | None, bool], np.ndarray]:
        """The nodes that are still in the graph, by their type and by whether their vectors are those of sources."""
        indexes = self.nodes["index"].to_numpy()[~self.nodes["retained"].to_numpy()]
        numbers = self.census.type_numbers(indexes)
        sides = np.zeros(len(indexes), bool)
        if self.run.mixes_sides:
            rows, _, values = self.new_nodes.vectors[self.columns.index("vector")].fetch(indexes)
            sides = self.run.sides(values[rows, -1:])
        groups = {
            (kind, side): indexes[(numbers == number) & (sides == side)]
            for number, kind in enumerate(self.census.nodes)
            for side in (False, True)
        }
        return {key: own for key, own in groups.items() if len(own)}

    def _indexed(self, column: str, recall: float) -> dict[tuple[str | None, bool], Index]:
        """Each is tuned on queries like those to come."""
        cosine = self.run.metric == "cosine"
        indexes = {}
        asking = np.random.default_rng(0).choice(self.nodes["index"].to_numpy(), TUNING_QUERIES)
        queries = self.vectors(asking, "vector" if column == "vector" else self.run.pair[0])
        none = Lists.sized(np.zeros(TUNING_QUERIES, int), asking[:0])
        for key, own in self._groups.items():
            rows, _, values = self.new_nodes.vectors[self.columns.index(column)].fetch(own)
            indexes[key] = Index(Vectors.of(own, values, rows, cosine))
            indexes[key].tune(unit_rows(queries) if cosine else queries, none, TUNED_TOP, recall)
        return indexes


def _ruling(by_id: IdIndex, catalogue: Catalogue | None, rows: np.ndarray, rules: Rules, pool: Pool) -> Ruling:
    nodes = pool.nodes
    if rules.allow is not None:
        named = by_id.find_all(rules.allow)
        nodes = named[np.searchsorted(nodes, named) < np.searchsorted(nodes, named, "right")]
    if rules.exclude:
        nodes = nodes[~np.isin(nodes, by_id.find_all(rules.exclude))]
    return Ruling(rules, Verdicts.of(rules, catalogue, nodes, rows[nodes]), len(pool.nodes), pool.popular)
