"""The object that `psembed.load` returns. docs/python.md describes it."""

import logging
import math
import os
import threading
from collections.abc import Container, Hashable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, NoReturn, Self

import numpy as np

from psembed.errors import InputError, require
from psembed.pipeline.serving.ranker import LocalRanker
from psembed.pipeline.serving.snapshot import Edges, Snapshot, listed
from psembed.runs.ranker import RANKER
from psembed.runs.reader import LocalVectors

log = logging.getLogger(__name__)


class Match(NamedTuple):
    """A node in an answer. `type` is None in a graph without types, and `name` where no table gave one."""

    id: Any
    type: str | None
    score: float
    name: str | None


class _Query(NamedTuple):
    """The node that a call is about: one of the run's, in `row`, or a new one."""

    row: int | None
    type: str | None
    placed: np.ndarray | None  # [column, dim], if it is new and can be placed
    edges: dict[int, float]
    code: np.ndarray | None
    barred: set[int]
    namesake: int | None  # the row of its id, even if it is described anew


def load(
    out: str | os.PathLike[str], run_id: str | None = None, *, follow: float | None = None, recall: float = 0.95
) -> "LoadedRun":
    """Read the live run in `out`, or the run `run_id`, into memory. It needs no Java.

    With `follow`, a thread looks for a newer live run every so many seconds, until `close`. A type of more than
    50,000 nodes gets an index that is tuned to find the share `recall` of an exact top ten; 1 searches exactly.
    """
    return LoadedRun(out, run_id, follow=follow, recall=recall)


class LoadedRun:
    """A run in memory. Any thread may call it, and each call is answered from one run.

    A `node` is an id, or a pair (id, type). A node that the run lacks is described by its `edges`, its `features` or
    both: a list of neighbours or a dict of their weights, and a dict by column.
    """

    def __init__(
        self,
        out: str | os.PathLike[str],
        run_id: str | None = None,
        *,
        follow: float | None = None,
        recall: float = 0.95,
    ) -> None:
        require(0.5 <= recall <= 1, f"`recall` is {recall!r}; give a share from 0.5 to 1")
        require(follow is None or 0 < follow < math.inf, f"`follow` is {follow!r}; give the seconds between looks")
        self._out, self._run_id, self._recall = os.fspath(out), run_id, recall
        self._loading, self._closed = threading.Lock(), threading.Event()
        self._live = self._read(LocalVectors(self._out, run_id))
        if follow:
            threading.Thread(target=self._follow, args=[follow], name="psembed-follow", daemon=True).start()

    @property
    def run_id(self) -> str:
        return self._live[0].run.run.id

    def __len__(self) -> int:
        return len(self._live[0].ids)

    def __contains__(self, node: Hashable) -> bool:
        nodes = self._live[0]
        return any(nodes.find(node, kind) is not None for kind in nodes.spans)

    def __repr__(self) -> str:
        run = self._live[0].run
        return f"<psembed {run.name}: {len(self):,} vectors of {run.dim} dimensions, by {run.manifest.algorithm}>"

    def vector(
        self,
        node: Hashable = None,
        *,
        type: str | None = None,
        edges: Edges | None = None,
        features: Mapping[str, Any] | None = None,
    ) -> np.ndarray:
        """The node's vector, in float32."""
        nodes = self._live[0]
        return _vector(nodes, _query(nodes, node, type, edges, features, None), "vector", node).copy()

    def vectors(self, nodes: Iterable[Hashable], *, type: str | None = None) -> np.ndarray:
        """A row for each of these nodes of the run."""
        run = self._live[0]
        rows = [
            _missing(run, node, type) if (row := run.find(node, type)) is None else row
            for node in listed(nodes, "nodes")
        ]
        return run.take(rows, ["vector"])[:, 0]

    def similar(
        self,
        node: Hashable = None,
        top: int = 10,
        *,
        type: str | None = None,
        among: str | None = None,
        edges: Edges | None = None,
        features: Mapping[str, Any] | None = None,
        exclude: Iterable[Hashable] | None = None,
    ) -> list[Match]:
        """The nodes of the type `among`, or else of the node's own, that are nearest by the run's metric."""
        nodes = self._live[0]
        query = _query(nodes, node, type, edges, features, exclude, among)
        vector = _vector(nodes, query, "vector", node)
        barred = query.barred, nodes.other_side(vector)
        return _matches(nodes, nodes.best(vector, "vector", [among or query.type], _top(top), *barred))

    def recommend(
        self,
        node: Hashable = None,
        top: int = 10,
        *,
        type: str | None = None,
        among: str | None = None,
        edges: Edges | None = None,
        features: Mapping[str, Any] | None = None,
        exclude: Iterable[Hashable] | None = None,
        by: Literal["ranker", "vectors"] | None = None,
    ) -> list[Match]:
        """The best candidates, by the run's ranker if it has one, without those in `edges` and `exclude`.

        A run with a ranker also leaves out the node's own edges, and gives the popular ones to a node that it cannot
        place, with the score NaN.
        """
        (nodes, ranker), top = self._live, _top(top)
        require(by in (None, "ranker", "vectors"), f"`by` is {by!r}; give 'ranker' or 'vectors'")
        if type is None and ranker and ranker.two_sided and len(ranker.source_types) == 1:
            type = ranker.source_types[0]
        query = _query(nodes, node, type, edges, features, exclude, among)
        types = (among or query.type,) if among or not (ranker and ranker.two_sided) else tuple(ranker.target_types)
        barred = query.barred | set(query.edges)
        if ranker and query.namesake is not None:
            barred.update(ranker.seen(query.namesake).tolist())
        lost = query.row is None and query.placed is None
        serves = ranker is not None and ranker.serves(query.row, query.type, query.edges, lost, types)
        require(serves or by != "ranker", f"{nodes.run.name} has no ranker for this node and these candidates")
        if ranker and serves and lost:
            return _matches(nodes, [(row, math.nan) for row in ranker.popular(types, top, barred)])
        vector = _vector(nodes, query, nodes.run.pair[0], node)
        if ranker and serves and by != "vectors":
            return _matches(nodes, ranker.top(query.row, query.edges, query.code, vector, types, top, barred))
        sources: Container[int] = ranker.sources_only if ranker and serves else ()
        return _matches(nodes, nodes.best(vector, nodes.run.pair[1], types, top, barred, sources))

    def reload(self) -> bool:
        """Switch to the run that is live now, or to what `erase` has left of this one. Returns whether it changed.

        Other threads are answered from the old run meanwhile, and still are if this fails.
        """
        with self._loading:
            run = LocalVectors(self._out, self._run_id)
            if changed := run.manifest != self._live[0].run.manifest:
                self._live = self._read(run)
                log.info("serving %s", run.name)
            return changed

    def close(self) -> None:
        """Stop following. Calls are still answered."""
        self._closed.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read(self, run: LocalVectors) -> tuple[Snapshot, LocalRanker | None]:
        nodes = Snapshot(run, self._recall)
        return nodes, LocalRanker(nodes) if run.manifest.holds(RANKER) else None

    def _follow(self, seconds: float) -> None:
        said = None
        while not self._closed.wait(seconds):
            try:
                self.reload()
                said = None
            except Exception as error:  # whatever it is, the application goes on with the run that it has
                if said != (said := str(error)):
                    log.warning("still serving run %s: %s", self.run_id, error)


def _query(
    nodes: Snapshot,
    node: Hashable,
    node_type: str | None,
    edges: Edges | None,
    features: Mapping[str, Any] | None,
    exclude: Iterable[Hashable] | None,
    among: str | None = None,
) -> _Query:
    """Edges or features that are given take the place of what the run knows of the node."""
    if among is not None:
        nodes.run.check_type(among, nodes.spans)
    if isinstance(node, tuple):
        node_type = node[1]
    row = None if node is None else nodes.find(node, node_type)
    barred = set() if row is None else {row}
    if exclude is not None:
        found = (nodes.find(other, kind) for other in listed(exclude, "exclude") for kind in nodes.spans)
        barred |= {other for other in found if other is not None}
    node_type = node_type if row is None else nodes.types[row]
    if edges is None and features is None:
        require(node is not None, "give a node's id, or the `edges` or `features` of a new one")
        return _Query(row, node_type, None, {}, None, barred, row)
    if node_type is None and nodes.run.typed:
        require(len(nodes.spans) == 1, f"give the new node's `type`: one of {', '.join(map(str, nodes.spans))}")
        (node_type,) = nodes.spans
    nodes.run.check_type(node_type, nodes.spans)
    linked = {} if edges is None else nodes.neighbours(edges, node_type)
    code = None if features is None else nodes.code(features, node_type)
    return _Query(None, node_type, nodes.place(node_type, linked, code), linked, code, barred, row)


def _vector(nodes: Snapshot, query: _Query, column: str, node: Hashable) -> np.ndarray:
    if query.row is not None:
        return nodes.vector(query.row, column)
    if query.placed is None:
        _missing(nodes, node, query.type)
    return query.placed[nodes.columns.index(column)]


def _missing(nodes: Snapshot, node: Hashable, node_type: str | None) -> NoReturn:
    what = "the new node" if node is None else f"the {node_type or 'node'} {node!r}"
    raise InputError(f"{nodes.run.name} has no vector for {what}, and was given no edge or feature that it knows")


def _top(top: int) -> int:
    if not 1 <= top <= 2**31:
        raise InputError(f"`top` is {top!r}; give a count from 1 up")
    return int(top)


def _matches(nodes: Snapshot, found: list[tuple[int, float]]) -> list[Match]:
    return [Match(nodes.ids[row], nodes.types[row], score, nodes.names[row]) for row, score in found]
