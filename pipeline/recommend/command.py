"""`recommend`: who is served, from which candidates and by what order; then each range's sources, in batches."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, PlainValidator, model_validator

from psembed.errors import InputError, require
from psembed.pipeline.ranges import LookupSizes, RowFormat, Rows
from psembed.pipeline.ranges.session import Session, Sink
from psembed.pipeline.ranges.workers import (
    WITH_VECTORS,
    Census,
    Need,
    NodeSet,
    Part,
    Scope,
    Shared,
    Table,
    Workers,
    as_ids,
    id_rows,
)
from psembed.pipeline.recommend import Log, Recipe
from psembed.pipeline.recommend.histories import Events, LogSurvey, rows_of
from psembed.pipeline.recommend.recommender import (
    INDEXED_QUERIES,
    Choice,
    Recommender,
    Repeats,
    Shards,
    Sources,
    VectorSearch,
    repeats_of,
    shape_of,
)
from psembed.pipeline.recommend.rules import NO_RULES, Rules, as_rules
from psembed.pipeline.recommend.ruling import Catalogue, Ruling, Verdicts, require_catalogue
from psembed.pipeline.recommend.stored import OpenRanker, open_ranker
from psembed.pipeline.recommend.targets import Leaders, SideBuilder
from psembed.pipeline.settings import LookupSettings, SessionOptions
from psembed.runs.graph import EMBEDDINGS, GRAPH, NODES
from psembed.runs.layout import RANKER
from psembed.runs.reader import RunReader
from psembed.spark_jobs.sources import SourceSettings

if TYPE_CHECKING:  # SciPy is slow to import
    from psembed.pipeline.infer import NewNodes

log = logging.getLogger(__name__)

Order = Literal["ranker", "vectors"]
MAX_TOP = 10_000  # for each node
PICKS_AT_ONCE = 2_000_000
_LISTED = "sources"
_LATER = "later"
_CANDIDATES = "candidates"
_CATALOGUE = "catalogue"


class RecommendOptions(SessionOptions):
    groups = SourceSettings, LookupSettings

    top: int = Field(10, description="How many for each node.")
    type: str | None = Field(None, description="Recommend to the nodes of this type (default: all sources).")
    among: str | None = Field(None, title="TYPE", description="Recommend nodes of this type (default: that of --type).")
    sources: str | None = Field(
        None, title="FILE", description="Recommend only to these ids. Unknown ones get the most popular."
    )
    candidates: str | None = Field(None, title="FILE", description="Recommend only these ids.")
    rules: Annotated[Rules, PlainValidator(as_rules)] = Field(
        NO_RULES, title="FILE", description="YAML or JSON file of filters, caps, boosts and reserves."
    )
    catalogue: str | None = Field(None, title="TABLE", description="The items' columns that rules name, by id.")
    by: Order | None = Field(None, description="The order (default: the run's ranker, if any).")
    reasons: bool = Field(False, description="Add the source's neighbour that counted most for each pick.")
    edges: Sequence[str] = Field((), title="PATH", description="Later events, which are added to the run's.")
    keep_edges: bool = Field(False, description="Mix in what a source has taken before.")
    only_edges: bool = Field(False, description="Give only what a source has taken before: a list to buy again.")
    recall: float = Field(
        0.97, description="Share of an exact search's results that a large search is tuned to find; 1 searches exactly."
    )
    reading: dict[str, Any] = Field({})  # the settings of the input that were given

    @model_validator(mode="after")
    def _agree(self) -> Self:
        require(1 <= self.top <= MAX_TOP, f"--top is {self.top!r}; give a count from 1 to {MAX_TOP:,}")
        require(0.5 <= self.recall <= 1, f"--recall is {self.recall!r}; give a share from 0.5 to 1")
        require(
            not (self.needs_ranker and self.by == "vectors"),
            f"{self.needs_ranker} needs the ranker; leave out --by vectors",
        )
        require_catalogue(self.rules.columns, self.catalogue)
        require(self.rules or not self.catalogue, "--catalogue is for --rules, and none are given")
        return self

    @property
    def repeats(self) -> Repeats:
        return repeats_of(self.keep_edges, self.only_edges)

    @property
    def needs_ranker(self) -> str | None:
        """The flag that does."""
        flags = {"--reasons": self.reasons, "--only-edges": self.only_edges, "--by ranker": self.by == "ranker"}
        return next((flag for flag, given in flags.items() if given), None)

    @property
    def has_edges(self) -> bool:
        return bool(self.edges or self.reading.get("table") or self.reading.get("sql"))


class _Tally(NamedTuple):
    sources: int = 0
    edgeless: int = 0  # of those, that only their vectors can serve
    new: int = 0  # that the run lacks,
    strangers: int = 0  # and those of them that nothing is known of
    left_out: int = 0  # listed nodes that are no sources
    later: int = 0  # rows,
    usable: int = 0  # and those that name a node of the run beside their source


def recommend(session: Session, run: RunReader, options: RecommendOptions, to: Sink) -> None:
    with session.workers(run) as workers:
        given = _edges(session, workers, run, options)
        census = Census.of(workers)
        has_ranker = run.manifest.holds(RANKER)
        opened = open_ranker(session, workers, run, census)
        events = opened.ranker.log if opened else Log(shape_of(run, census))
        choice = Choice.make(run, census, events, has_ranker, options.type, options.among)
        opened = _chosen(run, opened, choice, options)
        encoding = options.reading.get("encoding", "UTF-8")
        allowed = _candidates(session, workers, run, choice, options.candidates, encoding)
        if options.sources:
            given[_LISTED] = session.listed(workers, run, options.sources, encoding, choice.source_types)
        need = Need((NODES, GRAPH, EMBEDDINGS), given, strangers=bool(given), only_given=bool(options.sources))
        top = min(options.top, allowed.size)
        require(top, f"{run.name} has no node to recommend")
        judged = _Judged.of(session, workers, run, census, allowed, options, encoding) if options.rules else None
        tally = _count(workers, run, need._replace(tables=[NODES]), choice, events, options)
        to.expect(tally.sources * top)
        job = _Job.prepared(
            workers, run, options.model_copy(update={"top": top}), events, choice, allowed, judged, opened, tally
        )
        result = workers.table(job, job.schema, need)
        to.take(result)
        if (measured := result.mean_note()) is not None:
            log.info("search: approximate; on a sample, it found %.1f%% of what an exact search finds", 100 * measured)
        elif not opened:
            log.info("search: exact")


def _edges(session: Session, workers: Workers, run: RunReader, options: RecommendOptions) -> dict[str, Table]:
    """The later events. For a run that stores no graph, the edges that are given stand in for that."""
    if session.attach_graph(workers, run):
        unused = sorted(options.reading.keys() - {"encoding"})
        require(
            options.has_edges or not unused,
            f"--{''.join(unused[:1]).replace('_', '-')} is for reading --edges, and none are given",
        )
        return {_LATER: session.later(workers, run, options.edges, options.reading).rows} if options.has_edges else {}
    if options.has_edges or not options.keep_edges:
        advice = "name the edges to leave out with --edges, --table or --sql, or pass --keep-edges"
        session.attach_input(workers, run, options.edges, options.reading, advice)
    return {}


def _chosen(run: RunReader, opened: OpenRanker | None, choice: Choice, options: RecommendOptions) -> OpenRanker | None:
    if options.by == "vectors":
        return None
    if opened and (choice.only_sources or not opened.ranker.log.two_sided):
        return opened
    why = f"{run.name} has no ranker; a run made with --algorithm ranking has one, and recommends far better"
    if opened:
        why = f"the ranker of {run.name} recommends only the destinations of edges to their sources"
    require(not options.needs_ranker, f"{options.needs_ranker}: {why}")
    log.info("ranking by the vectors alone: %s", why)
    return None


def _candidates(
    session: Session, workers: Workers, run: RunReader, choice: Choice, path: str | None, encoding: str
) -> NodeSet:
    if path is None:
        return NodeSet.joined(workers.map(lambda part: NodeSet.of(part.indexes[choice.candidates(part.nodes)])))

    def match(part: Part) -> tuple[NodeSet, int, str | None]:
        listed = part.given[_CANDIDATES]
        offered = part.indexes[choice.candidates(part.nodes)] if part.read else np.zeros(0, np.int32)
        missing = listed["id"].filter(pc.invert(pc.is_in(listed["index"], pa.array(offered))))
        return NodeSet.of(np.intersect1d(offered, listed["index"].drop_null())), len(missing), pc.min(missing).as_py()

    listed = session.listed(workers, run, path, encoding, choice.candidate_types)
    sets, counts, examples = zip(*workers.map(match, Need(given={_CANDIDATES: listed}, strangers=True)), strict=True)
    allowed = NodeSet.joined([*sets])
    example = repr(min(filter(None, examples), default="")[:60])
    require(allowed.size, f"{path} names no candidate of {run.name}; one of its ids is {example}")
    if sum(counts):
        log.warning(
            "%s: %s ids, such as %s, are no candidates of %s, and are left out",
            path,
            f"{sum(counts):,}",
            example,
            run.name,
        )
    return allowed


class _Judged(NamedTuple):
    """The candidates that the rules allow, and a table of their `Verdicts` if the rules do more than that."""

    allowed: NodeSet
    verdicts: Shared | None

    @classmethod
    def of(
        cls,
        session: Session,
        workers: Workers,
        run: RunReader,
        census: Census,
        candidates: NodeSet,
        options: RecommendOptions,
        encoding: str,
    ) -> "_Judged":
        rules = options.rules
        name = ""
        need = Need()
        if options.catalogue:
            name, headings, table = session.catalogue(workers, census, options.catalogue, encoding)
            need = Need(given={_CATALOGUE: table})
            nothing = pa.table({"cells": pa.array([], pa.list_(pa.string()))})
            none = np.zeros(0, np.int32)
            Verdicts.of(rules, Catalogue.of(name, headings, nothing), none, none)  # refuses a wrong rule before a task

        def judge(part: Part) -> Verdicts:
            ids = part.nodes["id"].cast(pa.string())
            kept = part.scope.once(candidates, candidates.marker)(part.indexes)
            kept &= ~pc.is_in(ids, pa.array(rules.exclude, pa.string())).to_numpy()
            if rules.allow is not None:
                kept &= pc.is_in(ids, pa.array(rules.allow, pa.string())).to_numpy()
            catalogue = None
            rows = part.indexes  # of no use without one
            if (own := part.given.get(_CATALOGUE)) is not None:
                catalogue = Catalogue.of(name, headings, own, rules.columns)
                rows = catalogue.rows_of(part.indexes, own["index"], own["id"])
            return Verdicts.of(rules, catalogue, part.indexes[kept], rows[kept])

        def count(part: Part) -> tuple[NodeSet, int]:
            return NodeSet.of(judge(part).nodes), len(part.given.get(_CATALOGUE, ()))

        def records(part: Part) -> list[Rows]:
            verdicts = judge(part)
            return [Rows.single(verdicts.nodes, verdicts.records())]

        sets, matched = zip(*workers.map(count, need), strict=True)
        allowed = NodeSet.joined([*sets])
        require(sum(matched) or not options.catalogue, f"no id in {name} is a node of {run.name}")
        require(allowed.size, f"the rules allow none of the {candidates.size:,} candidates of {run.name}")
        log.info("rules: %s of %s candidates qualify", f"{allowed.size:,}", f"{candidates.size:,}")
        sizes = LookupSizes(Verdicts.record(rules), [one.size for one in sets])
        return cls(allowed, workers.share(records, [sizes], need) if rules.arranges else None)

    def opened(self, scope: Scope) -> Verdicts:
        nodes = np.flatnonzero(np.unpackbits(self.allowed.bitmap(), bitorder="little")).astype(np.int32)
        if self.verdicts is None:
            return Verdicts.of(NO_RULES, None, nodes, nodes)
        return Verdicts.of_records(nodes, scope.open(self.verdicts)[0].fetch(nodes).matrix())


class _Served(NamedTuple):
    """The sources of one part."""

    positions: np.ndarray  # among its nodes
    indexes: np.ndarray
    ids: pa.ChunkedArray
    types: pa.ChunkedArray
    later: pa.Table | None  # their usable later rows, in order
    owners: np.ndarray  # of those


def _served(part: Part, choice: Choice, events: Log) -> _Served:
    later, listed = part.given.get(_LATER), part.given.get(_LISTED)
    if later is not None:
        later = later.sort_by("row")
    if part.read:
        if listed is not None:
            chosen = choice.sources(part.nodes, named=True) & np.isin(part.indexes, listed["index"])
        else:
            chosen = choice.sources(part.nodes, named=later is not None and np.isin(part.indexes, later["index"]))
        positions = np.flatnonzero(chosen)
        nodes = part.nodes.take(positions)
        indexes = part.indexes[positions]
        types = nodes["type"] if "type" in nodes.column_names else pa.nulls(len(nodes), pa.string())
        later, owners = (None, indexes[:0]) if later is None else rows_of(_usable(later), indexes, "index")
        return _Served(positions, indexes, nodes["id"], types, later, owners)
    if later is not None:
        wanted = pc.is_in(later["type"], pa.array(choice.source_types, pa.string()))
        later = later.filter(pc.and_not(wanted, later["mirror"]) if events.two_sided else wanted)
    named = later if listed is None and later is not None else part.given[_LISTED]
    named = named.group_by(["id", "type"]).aggregate([]).sort_by([("id", "ascending"), ("type", "ascending")])
    owners = np.zeros(0, np.int32)
    if later is not None:
        later = _usable(later)
        keys = (pc.binary_join_element_wise(one["type"].fill_null(""), one["id"], "\0") for one in (later, named))
        found = pc.index_in(next(keys), next(keys).combine_chunks())
        later = later.filter(pc.is_valid(found))
        owners = found.drop_null().to_numpy()
    return _Served(
        owners[:0], np.full(len(named), -1, np.int32), _as_ids(named["id"], choice), named["type"], later, owners
    )


def _usable(later: pa.Table) -> pa.Table:
    return later.filter(pc.is_valid(later["other"]))


def _as_ids(texts: pa.ChunkedArray, choice: Choice) -> pa.ChunkedArray:
    kind = choice.census.id_type
    if (ids := as_ids(texts, kind)) is None:
        odd = next(texts[row].as_py() for row in range(len(texts)) if as_ids(texts[row : row + 1], kind) is None)
        raise InputError(f"the source {odd[:60]!r} cannot be an id of this run, whose ids are integers")
    return ids


def _count(
    workers: Workers, run: RunReader, need: Need, choice: Choice, events: Log, options: RecommendOptions
) -> _Tally:
    def count(part: Part) -> tuple[_Tally, str | None]:
        """With an example of its strangers."""
        served = _served(part, choice, events)
        silent = np.bincount(served.owners, minlength=len(served.indexes)) == 0
        tally = _Tally(sources=len(silent))
        if (later := part.given.get(_LATER)) is not None:
            forward = later.filter(pc.invert(later["mirror"]))
            usable = pc.count((forward if events.two_sided else later)["other"]).as_py()
            tally = tally._replace(later=len(forward), usable=usable)
        if not part.read:
            unknown = served.ids.filter(silent)
            return tally._replace(new=len(silent), strangers=len(unknown)), pc.min(unknown.cast(pa.string())).as_py()
        degrees = (part.nodes["outward"].to_numpy() + part.nodes["inward"].to_numpy())[served.positions]
        left_out = len(part.given[_LISTED]) - len(silent) if options.sources else 0
        return tally._replace(edgeless=int((silent & (degrees == 0)).sum()), left_out=left_out), None

    tallies, examples = zip(*workers.map(count, need), strict=True)
    tally = _Tally(*map(sum, zip(*tallies, strict=True)))
    require(
        tally.usable or options.sources or _LATER not in need.given,
        f"none of the {tally.later:,} rows of --edges names a candidate of {run.name}; check its columns and types, "
        "and that its ids are spelt as in the run",
    )
    if tally.left_out:
        log.warning(f"{options.sources}: {tally.left_out:,} ids are nodes of {run.name} that get no recommendations")
    if tally.strangers:
        example = min(filter(None, examples), default="")[:60]
        named = options.sources or "--edges"
        unknown = f"{named}: {tally.strangers:,} ids, such as {example!r}, are no sources of {run.name}"
        require(choice.census.source_types, f"{unknown}, and --keep-edges reads no edges to tell what is popular")
        log.warning("%s, and get the most popular candidates", unknown)
    return tally


class _ByVectors(NamedTuple):
    """For the sources that no ranker serves."""

    column: str  # of the sources' vectors
    dim: int
    cosine: bool
    recall: float
    candidates: Shared | None  # their vectors, if any source needs them


@dataclass(frozen=True)
class _Job:
    """What each task is sent."""

    options: RecommendOptions
    events: Log
    choice: Choice
    allowed: NodeSet
    judged: _Judged | None
    opened: OpenRanker | None
    leaders: Leaders | None  # if any source needs them
    ids: Shared
    by_vectors: _ByVectors
    new_nodes: Callable[[Scope], "NewNodes"] | None

    @classmethod
    def prepared(
        cls,
        workers: Workers,
        run: RunReader,
        options: RecommendOptions,
        events: Log,
        choice: Choice,
        allowed: NodeSet,
        judged: _Judged | None,
        opened: OpenRanker | None,
        tally: _Tally,
    ) -> "_Job":
        """It shares whatever the sources will need."""
        census = choice.census
        column = run.pair[1]
        record = RowFormat(np.float32, run.dim)

        def offered(part: Part) -> np.ndarray:
            return part.scope.once(allowed, allowed.marker)(part.indexes)

        def ids(part: Part) -> list[Rows]:
            cited = options.reasons & ((part.nodes["inward"].to_numpy() > 0) | (not choice.only_destinations))
            return [id_rows(part, offered(part) | cited)]

        def vectors(part: Part) -> list[Rows]:
            own = offered(part)
            matrix = part.vectors(column)[own] if own.any() else np.zeros((0, record.width), np.float32)
            return [Rows.single(part.indexes[own], matrix)]

        leaders = shared = new_nodes = None
        if opened:
            leaders = opened.leaders(workers, offered, opened.ranker.recipe.searched)
        elif tally.new:
            surveyed = LogSurvey.of(workers, events).log
            leaders = SideBuilder(Recipe(), surveyed, census).leaders(workers, offered)
        if not opened or tally.edgeless:
            sizes = LookupSizes(record, [min(size.nodes, allowed.size) for size in census.sizes])
            shared = workers.share(vectors, [sizes], WITH_VECTORS)
        if not opened and tally.usable:
            from psembed.pipeline.infer import NewNodes

            new_nodes = NewNodes.shared(workers, run, census)
        recall = options.recall if tally.sources >= INDEXED_QUERIES else 1
        by_vectors = _ByVectors(run.pair[0], run.dim, run.metric == "cosine", recall, shared)
        names = workers.share(ids, [census.id_sizes()], Need())
        return cls(options, events, choice, allowed, judged, opened, leaders, names, by_vectors, new_nodes)

    @property
    def schema(self) -> pa.Schema:
        census = self.choice.census

        def named(role: str) -> dict[str, pa.DataType]:
            return {role: census.id_type} | ({} if None in census.nodes else {f"{role}_type": pa.string()})

        ranked = named("src") | {"rank": pa.int32()} | named("dst") | {"score": pa.float32()}
        return pa.schema(ranked | (named("reason") if self.options.reasons else {}))

    def __call__(self, part: Part) -> Iterator[pa.Table]:
        options = self.options
        census = self.choice.census
        served = _served(part, self.choice, self.events)
        count = len(served.indexes)
        if not count:
            return
        recommender, ruling = part.scope.once(self, partial(self._recommender, part.scope))
        stored = Events.own(*rows_of(part.rows, served.indexes), self.events) if part.read else Events.none()
        later = Events.none() if served.later is None else Events.later(served.later, served.owners, self.events)
        types = pc.index_in(served.types, pa.array(census.types, pa.string())).fill_null(0).to_numpy()
        (ids,) = part.scope.open(self.ids)
        matrix = cache(lambda: part.vectors(self.by_vectors.column))

        def vectors(own: slice) -> np.ndarray:
            return (
                matrix()[served.positions[own]]
                if part.read
                else np.zeros((len(types[own]), self.by_vectors.dim), np.float32)
            )

        step = max(1, PICKS_AT_ONCE // options.top)
        for own in (slice(first, first + step) for first in range(0, count, step)):
            events = stored.of_owners(own), later.of_owners(own)
            sources = Sources(served.indexes[own], types[own], *events, partial(vectors, own))
            picks, reasons = recommender(sources, options.top, options.repeats, options.reasons, ruling)
            rows = own.start + picks.lists.owners
            columns = {"src": served.ids.take(rows), "src_type": served.types.take(rows)}
            columns |= {"rank": picks.lists.positions + 1, "score": pa.array(picks.scores, from_pandas=True)}
            columns["dst"], columns["dst_type"] = census.named(ids, picks.targets)
            if options.reasons:
                columns["reason"], columns["reason_type"] = census.named(ids, reasons)
            yield pa.table({name: columns[name] for name in self.schema.names})

    def _recommender(self, scope: Scope) -> tuple[Recommender, Ruling | None]:
        allowed = self.allowed.bitmap()
        ranking = None
        if self.opened and self.leaders:
            offer = self.opened.offer(allowed, self.leaders, narrow=bool(self.options.candidates))
            ranking = self.opened.describer(scope, offer), self.opened.ranker.network

        @cache
        def search() -> VectorSearch:
            _, dim, cosine, recall, candidates = self.by_vectors
            assert candidates
            return VectorSearch(Shards(scope.open(candidates)[0], allowed, dim, cosine, recall, scope.notes), cosine)

        @cache
        def new_nodes() -> "NewNodes":
            assert self.new_nodes
            return self.new_nodes(scope)

        @cache
        def popular() -> np.ndarray:
            assert self.leaders
            return self.leaders.popular(len(self.leaders.targets))

        recommender = Recommender(self.events, self.choice.census, ranking, search, new_nodes, popular, scope.threads)
        if not self.judged:
            return recommender, None
        verdicts = self.judged.opened(scope)

        def all_popular() -> np.ndarray:
            """The leaders of all the candidates may have few of those that qualify."""
            assert ranking
            return Leaders.of(verdicts.nodes, ranking[0].counts(verdicts.nodes)).popular(len(verdicts.nodes))

        return recommender, Ruling(self.options.rules, verdicts, self.allowed.size, all_popular if ranking else popular)
