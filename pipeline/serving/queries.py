"""A call to a run in memory: the node that it is about, and the answer to each kind of call."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa

from psembed.errors import InputError, require
from psembed.pipeline.ranges import Lists
from psembed.pipeline.recommend.histories import IS_NEGATIVE, Events, roles_of
from psembed.pipeline.recommend.recommender import (
    Recommended,
    Repeats,
    Sources,
)
from psembed.pipeline.recommend.rules import NO_RULES, Rules
from psembed.pipeline.recommend.search import Picks
from psembed.pipeline.serving.arguments import Edge, Edges, as_edges, as_list, as_node, as_top
from psembed.pipeline.serving.snapshot import Snapshot


class UnknownNodeError(InputError):
    """The run lacks the node, and cannot place it."""


class Match(NamedTuple):
    """A node in an answer. `type` is None in a graph without types, and `name` where no table gave one."""

    id: Any
    type: str | None
    score: float
    name: str | None


def matches(run: Snapshot, picks: Picks) -> list[Match]:
    found = zip(picks.targets.tolist(), picks.scores.tolist(), strict=True)
    staying = [(index, score) for index, score in found if not run.is_erased(index)]
    return [Match(run.ids[index], run.types[index], score, run.name(index)) for index, score in staying]


@dataclass(frozen=True)
class Query:
    run: Snapshot
    node: Hashable
    index: int | None  # if the run has the node
    type: str | None
    edges: Events | None  # that were given, to nodes of the run
    code: np.ndarray | None  # of the features that were given
    excluded: list[int]

    @classmethod
    def of(
        cls,
        run: Snapshot,
        node: Hashable,
        node_type: str | None,
        edges: Edges | None = None,
        features: Mapping[str, Any] | None = None,
        exclude: Iterable[Hashable] | None = None,
    ) -> "Query":
        described = edges is not None or features is not None
        require(node is not None or described, "give a node's id, or the `edges` or `features` of a new one")
        index = None if node is None else run.find(node, node_type)
        if node is not None:
            node_type = as_node(node)[1] or node_type if index is None else run.types[index]
        if described and node_type is None and run.run.typed:
            types = run.census.types
            require(len(types) == 1, f"give the new node's `type`: one of {', '.join(map(str, types))}")
            node_type = types[0]
        run.run.check_type(node_type, run.census.nodes)
        unwanted = [as_node(one) for one in (() if exclude is None else as_list(exclude, "exclude"))]
        excluded = []
        for kind in {kind for _, kind in unwanted}:
            run.run.check_type(kind, run.census.nodes)
            found = run.by_id.find_all([text for text, own in unwanted if own == kind]).tolist()
            excluded += [other for other in found if kind is None or run.types[other] == kind]
        events = None if edges is None else _events(run, as_edges(edges), node_type)
        return cls(
            run, node, index, node_type, events, None if features is None else run.code(features, node_type), excluded
        )

    def known(self) -> int:
        return self._missing() if self.index is None else self.index

    def vector(self, column: str) -> np.ndarray:
        """Edges or features that are given take the place of what the run knows of the node."""
        run = self.run
        edges = self.edges or Events.none()
        if self.edges is None and self.code is None:
            return run.vectors(np.array([self.known()]), column)[0]
        edges = edges.where(roles_of(edges.kind, run.log) != IS_NEGATIVE)
        if not len(edges.owner) and (self.code is None or not self.code.any()):
            self._missing()
        placed = run.new_nodes.place(self.type_numbers, edges.owner, edges.target, edges.weight, self.codes)
        return placed[0, run.columns.index(column)]

    @property
    def type_numbers(self) -> np.ndarray:
        types = self.run.census.types
        return np.array([types.index(self.type) if self.type in types else 0])

    @property
    def codes(self) -> np.ndarray | None:
        return None if self.code is None else self.code[None]

    def barred(self, *more: int | None) -> Lists:
        values = np.array([*self.excluded, *(index for index in more if index is not None)], np.int32)
        return Lists(np.array([0, len(values)]), values)

    def _missing(self) -> NoReturn:
        what = "the new node" if self.node is None else f"the {self.type or 'node'} {self.node!r}"
        raise UnknownNodeError(
            f"{self.run.run.name} has no vector for {what}, and was given no edge or feature that it knows"
        )


def _events(run: Snapshot, edges: list[Edge], node_type: str | None) -> Events:
    """Those to nodes that the run has, as rows of a table would be read."""
    log = run.log
    name = run.run.name
    method = run.run.manifest.infers_by
    weighted = all(edge.weight is not None for edge in edges)
    require(weighted or method != "ratings", f"{name} predicts ratings, so give `edges` as {{id: rating}}")
    run.run.check_kinds({edge.event for edge in edges if edge.event is not None}, "`edges`", "leave out `event`")
    found = [
        (run.find_beside(edge.node, node_type), edge) for edge in edges if edge.weight != 0 or run.run.counts_zeros
    ]
    found = [(index, edge) for index, edge in found if index is not None]
    columns = {"other": np.array([index for index, _ in found], np.int32), "mirror": np.zeros(len(found), bool)}
    if any(edge.weight is not None for _, edge in found):
        unrated = max(log.usual_weight or 1, math.nextafter(log.dislike or 0, math.inf))
        columns["weight"] = np.array([unrated if edge.weight is None else edge.weight for _, edge in found], float)
    if any(edge.time is not None for _, edge in found):
        columns["time"] = np.array([edge.time for _, edge in found])
    if any(edge.event is not None for _, edge in found):
        columns["event"] = pa.array([edge.event for _, edge in found], pa.string())
    return Events.later(pa.table(columns), np.zeros(len(found), np.int32), log)


def source_type(run: Snapshot, node: Hashable) -> str | None:
    """That of a node to recommend to, if the graph leaves no doubt."""
    types = run.census.source_types
    if not (run.log.two_sided and len(types) == 1 and run.run.typed):
        return None
    (node_type,) = types
    found = {} if node is None else run.namesakes(as_node(node)[0])
    return None if found and node_type not in found and not run.shares_ids else node_type


def destination_type(run: Snapshot, node: Hashable) -> str | None:
    types = run.census.destination_types & run.namesakes(as_node(node)[0]).keys()
    return types.pop() if run.log.two_sided and len(types) == 1 else None


def similar(query: Query, top: int, among: str | None, rules: Rules = NO_RULES) -> Picks:
    run = query.run
    vector = query.vector("vector")
    run.run.check_type(among, run.census.nodes)
    top = min(as_top(top), len(run.nodes))
    if not (found := run.likeness(vector, among or query.type)):
        return Picks.none(1)
    search, pool = found
    return search(vector[None], query.barred(query.index), top, 1, run.ruling(rules, pool))


class Options(NamedTuple):
    """Of a call to `recommend`. `of` and `among` are as the command's `--type` and `--among`."""

    top: int
    of: str | None = None
    among: str | None = None
    by: str | None = None
    repeats: Repeats = "never"
    reasons: bool = False
    rules: Rules = NO_RULES


def recommend(queries: Sequence[Query], options: Options) -> Recommended:
    """Only a single query may have features."""
    run = queries[0].run
    by = options.by
    require(by in (None, "ranker", "vectors"), f"`by` is {by!r}; give 'ranker' or 'vectors'")
    served = run.served(options.of, options.among)
    by_ranker = served.describer is not None and by != "vectors"
    for query in queries:
        if served.choice.only_sources and query.index is not None and run.is_destination(query.index):
            advice = "gets no recommendations; ask what `goes_with` it"
            raise InputError(f"{query.node!r} is a candidate of {run.run.name}, and {advice}")
    require(
        by_ranker or (by != "ranker" and options.repeats != "only"),
        f"{run.run.name} has no ranker for this node and these candidates",
    )
    for query in () if served.describer else queries:
        if query.index is None:
            query.vector(run.run.pair[0])  # refuses a node of which nothing is known
    indexes = np.array([-1 if query.index is None else query.index for query in queries], np.int32)
    sources = Sources(
        indexes,
        np.concatenate([query.type_numbers for query in queries]),
        _of_all([run.events(query.index) for query in queries]),
        _of_all([query.edges or Events.none() for query in queries]),
        lambda: run.vectors(indexes, run.run.pair[0]),
        Lists.joined([query.barred() for query in queries]) if any(query.excluded for query in queries) else None,
        queries[0].codes,
    )
    top = min(as_top(options.top), len(run.nodes))
    ruling = run.ruling(options.rules, served.pool)
    return run.recommender(served, by_ranker)(sources, top, options.repeats, options.reasons, ruling)


def _of_all(events: list[Events]) -> Events:
    if len(events) == 1:
        return events[0]
    return Events.joined(*(own._replace(owner=own.owner + number) for number, own in enumerate(events)))


def goes_with(query: Query, top: int, among: str | None, rules: Rules = NO_RULES) -> Recommended:
    """What a visitor would be recommended who had taken just this."""
    run = query.run
    index = query.known()
    require(
        run.ranker, f"{run.run.name} has no ranker; make the run with --algorithm ranking, or ask what is `similar`"
    )
    require(
        run.is_destination(index) or not run.log.two_sided,
        f"{query.node!r} is a source of {run.run.name}; ask what to `recommend` to it",
    )
    taken = _events(run, [Edge((run.ids[index], run.types[index]))], None)
    visitor = replace(query, node=None, index=None, edges=taken)
    among = among if among or run.log.two_sided else query.type
    return recommend([visitor], Options(top, among=among, by="ranker", rules=rules))


def warm_up(run: Snapshot) -> None:
    """So that no caller waits for the kernels to load."""
    index = int(run.nodes["index"][0].as_py())
    query = Query(run, run.ids[index], index, run.types[index], None, None, [])
    similar(query, 1, None)
    visitor = replace(query, node=None, index=None, edges=Events.none())
    if run.ranker and len(popular := run.served(None, None).pool.popular()):
        taken = _events(run, [Edge((run.ids[popular[0]], run.types[popular[0]]))], None)
        recommend([replace(visitor, edges=taken)], Options(1, reasons=True))
