"""The object that `psembed.load` returns, and keeping its run current. docs/python.md describes it.

It follows `LATEST`, erasures and the catalogue, in a forked child too.
"""

import logging
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa

from psembed.errors import BusyError, InputError, PsembedError, require
from psembed.pipeline.ranges.workers import named
from psembed.pipeline.recommend.recommender import repeats_of
from psembed.pipeline.recommend.rules import NO_RULES, GivenRules, Rules, as_rules
from psembed.pipeline.serving.arguments import Edges, as_list, as_node, as_number, as_switch
from psembed.pipeline.serving.queries import (
    Match,
    Options,
    Query,
    destination_type,
    goes_with,
    matches,
    recommend,
    similar,
    source_type,
    warm_up,
)
from psembed.pipeline.serving.snapshot import Snapshot, Stock, open_run
from psembed.runs.erased import NOTICE_SECONDS, Erased, head_of
from psembed.runs.reader import RunReader
from psembed.spark_jobs.sources.features import stamp_of

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 2.0  # that calls wait for an overdue look at the erased nodes, before the storage counts as down

__all__ = ["LoadedRun", "Match", "load"]


def _made_here(kind: str, version: str, make: Callable[..., Any], *arguments: Any) -> Any:
    return make(*arguments)


@dataclass(frozen=True)
class Loader:
    """Makes snapshots. `made` gives a version of the run or of the catalogue, which another process may have read."""

    recall: float
    catalogue: str | pa.Table | None = None
    rules: Rules = NO_RULES
    made: Callable[..., Any] = _made_here

    def load(self, run: RunReader, last: Stock | None = None) -> Snapshot:
        """With the `last` catalogue, if there was one and the present one is of no use."""
        snapshot = self.made("run", run.manifest.model_dump_json(), Snapshot, run, self.recall)
        try:
            snapshot = snapshot.stocked(self._stock(snapshot, last), self.rules)
        except PsembedError:
            if not last:
                raise
            snapshot = snapshot.stocked(last, self.rules)
        warm_up(snapshot)
        return snapshot

    def restocked(self, snapshot: Snapshot) -> Snapshot:
        """The same one, unless the catalogue has changed."""
        stock = self._stock(snapshot, snapshot.stock)
        return snapshot if stock is snapshot.stock else snapshot.stocked(stock, self.rules)

    def _stock(self, snapshot: Snapshot, last: Stock | None) -> Stock | None:
        given = self.catalogue
        census = snapshot.census
        if given is None:
            return None
        stamp = stamp_of(given, census.nodes) if isinstance(given, str) else ""
        if last and last.stamp == stamp:
            return last
        version = f"{snapshot.run.run.id} {stamp}"
        stock = self.made("catalogue", version, Stock.read, given, stamp, named(snapshot.by_type()), census)
        if isinstance(given, str) and stamp_of(given, census.nodes) != stamp:
            raise BusyError(f"{given} was changed while it was being read; try again")
        return stock


class Follower:
    """One thread loads runs and catalogues, which takes long. Another looks at the erased nodes, which go at once.

    `erase` returns no sooner than NOTICE_SECONDS after it has listed its nodes, and no call is answered from a look
    that began longer ago than that.
    """

    def __init__(self, out: str, run_id: str | None, loader: Loader, seconds: float | None) -> None:
        self._out = out
        self._run_id = run_id
        self._loader = loader
        self._seconds = seconds
        self._head = b""
        self._trusted_until = math.inf
        self.behind = False  # the latest reload failed
        self.snapshot = loader.load(open_run(out, run_id))
        self._start()
        _FOLLOWERS[id(self)] = self

    def current(self) -> Snapshot:
        if time.monotonic() > self._trusted_until:
            with self._looked:
                if not self._looked.wait_for(lambda: time.monotonic() <= self._trusted_until, PATIENCE_SECONDS):
                    self._trusted_until = math.inf
        return self.snapshot

    def reload(self) -> bool:
        """A run that cannot be read does not hold a new catalogue back, nor the other way round."""
        with self._loading:
            before = self.snapshot
            try:
                try:
                    self._renew_run()
                finally:
                    self._renew_catalogue()
            except Exception:
                self.behind = True
                raise
            self.behind = False
            return self.snapshot is not before

    def close(self) -> None:
        self._seconds = None
        self._closed.set()
        self._trust(math.inf)

    def _renew_run(self) -> None:
        self._look()
        run = open_run(self._out, self._run_id)
        if run.manifest != self.snapshot.run.manifest:
            self._switch_to(self._loader.load(run, self.snapshot.stock))
            log.info("serving %s", run.name)

    def _renew_catalogue(self) -> None:
        if (snapshot := self._loader.restocked(self.snapshot)) is not self.snapshot:
            self._switch_to(snapshot)
            log.info("serving %s with a new catalogue", snapshot.run.name)

    def _start(self) -> None:
        self._loading = threading.RLock()
        self._looking = threading.RLock()
        self._looked = threading.Condition()
        self._closed = threading.Event()
        self._trusted_until = -math.inf if self._seconds else math.inf
        if self._seconds:
            self._in_thread(self.reload, self._seconds, self._seconds)
            self._in_thread(self._look, 0, NOTICE_SECONDS / 2)

    def _in_thread(self, step: Callable[[], object], first: float, seconds: float) -> None:
        threading.Thread(target=self._repeat, args=[step, first, seconds], name="psembed-follow", daemon=True).start()

    def _repeat(self, step: Callable[[], object], wait: float, seconds: float) -> None:
        said = None
        while not self._closed.wait(wait):
            wait = seconds
            try:
                step()
                said = None
            except Exception as error:  # whatever it is, the application goes on with the run that it has
                if said != (said := str(error)):
                    log.warning("still serving %s: %s", self.snapshot.run.name, error)

    def _look(self) -> None:
        with self._looking:
            until = math.inf  # if the storage fails
            try:
                began = time.monotonic()
                self._hide_erased(self.snapshot)
                until = began + NOTICE_SECONDS
            finally:
                self._trust(until)

    def _switch_to(self, snapshot: Snapshot) -> None:
        """An erasure may have begun while it was being loaded."""
        with self._looking:
            self._head = b""
            self._hide_erased(snapshot)
            self.snapshot = snapshot

    def _hide_erased(self, snapshot: Snapshot) -> None:
        out = snapshot.run.run.out
        if (head := head_of(out)) != self._head:
            if (erased := Erased.of(out)).is_unfinished_in(snapshot.run.manifest):
                snapshot.erased = erased
            self._head = head

    def _trust(self, until: float) -> None:
        with self._looked:
            self._trusted_until = until if self._seconds else math.inf
            self._looked.notify_all()


_FOLLOWERS = weakref.WeakValueDictionary[int, Follower]()
_forking = threading.local()


def _before_fork() -> None:
    """Wait for any reload. The locks that it holds in Python and in other libraries would stay locked in the child."""
    _forking.followers = [follower for reference in _FOLLOWERS.valuerefs() if (follower := reference())]
    for follower in _forking.followers:
        follower._loading.acquire()
        follower._looking.acquire()


def _after_fork_in_parent() -> None:
    for follower in vars(_forking).pop("followers", ()):
        follower._looking.release()
        follower._loading.release()


def _after_fork_in_child() -> None:
    followers = vars(_forking).pop("followers", ())
    if followers and (faiss := sys.modules.get("faiss")):
        faiss.omp_set_num_threads(1)  # in this thread, which would wait for ever for the parent's team of OpenMP
    for follower in followers:
        follower._start()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)


class LoadedRun:
    """The live run in `out`, or the run `run_id`, in memory. It needs no Java.

    Any thread may call it, and each call is answered from one run. With `follow`, a thread looks for a newer live run
    every so many seconds, until `close`. A type of more than 50,000 nodes gets an index that is tuned to find the
    share `recall` of an exact top ten; 1 searches exactly. `catalogue` is the path of a table, which is followed too,
    or a table in memory. `rules` hold for every call.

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
        catalogue: Any = None,
        rules: GivenRules = None,
    ) -> None:
        require(0.5 <= as_number(recall, "recall") <= 1, f"`recall` is {recall!r}; give a share from 0.5 to 1")
        require(
            follow is None or 0 < as_number(follow, "follow") < math.inf,
            f"`follow` is {follow!r}; give the seconds between looks",
        )
        loader = Loader(recall, _as_catalogue(catalogue), as_rules(rules))
        self._follower = Follower(os.fspath(out), run_id, loader, follow)

    @property
    def run_id(self) -> str:
        return self._live.run.run.id

    def __len__(self) -> int:
        return len(self._live.nodes)

    def __contains__(self, node: Hashable) -> bool:
        text, node_type = as_node(node)
        found = self._live.namesakes(text)
        return node_type in found if node_type else bool(found)

    def __repr__(self) -> str:
        run = self._live.run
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
        return Query.of(self._live, node, type, edges, features).vector("vector")

    def vectors(self, nodes: Iterable[Hashable], *, type: str | None = None) -> np.ndarray:
        """A row for each of these nodes of the run."""
        run = self._live
        indexes = [Query.of(run, node, type).known() for node in as_list(nodes, "nodes")]
        return run.vectors(np.array(indexes, np.int32), "vector")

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
        rules: GivenRules = None,
    ) -> list[Match]:
        """The nodes of the type `among`, or else of the node's own, that are nearest by the run's metric."""
        query = Query.of(self._live, node, type, edges, features, exclude)
        return matches(query.run, similar(query, top, among, as_rules(rules)))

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
        keep_edges: bool = False,
        only_edges: bool = False,
        rules: GivenRules = None,
    ) -> list[Match]:
        """The best candidates, by the run's ranker if it has one, without the node's own edges and `exclude`.

        `edges` came after the run's, and are added to them. With `keep_edges`, what the node has is mixed in, and
        with `only_edges` that is all it gets. A run with a ranker gives the popular candidates, with the score NaN, to
        a node of which nothing is known.
        """
        run = self._live
        query = Query.of(run, node, type or source_type(run, node), edges, features, exclude)
        repeats = repeats_of(as_switch(keep_edges, "keep_edges"), as_switch(only_edges, "only_edges"))
        options = Options(top, type, among, by, repeats, rules=as_rules(rules))
        return matches(run, recommend([query], options).picks)

    def goes_with(
        self,
        node: Hashable,
        top: int = 10,
        *,
        type: str | None = None,
        among: str | None = None,
        exclude: Iterable[Hashable] | None = None,
        rules: GivenRules = None,
    ) -> list[Match]:
        """What the sources that take this node also take, by the run's ranker."""
        run = self._live
        query = Query.of(run, node, type or destination_type(run, node), exclude=exclude)
        return matches(run, goes_with(query, top, among, as_rules(rules)).picks)

    def reload(self) -> bool:
        """Switch to the run that is live now, or what `erase` left of it, and a new catalogue. Returns whether so.

        Other threads are answered from the old run meanwhile, and still are if this fails.
        """
        return self._follower.reload()

    def close(self) -> None:
        """Stop following. Calls are still answered."""
        self._follower.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _live(self) -> Snapshot:
        return self._follower.current()


load = LoadedRun


def _as_catalogue(given: Any) -> str | pa.Table | None:
    if given is None or isinstance(given, str | os.PathLike):
        return None if given is None else os.fspath(given)
    try:
        return pa.table(given)
    except (TypeError, ValueError) as error:
        raise InputError(f"`catalogue` is neither a path nor a pandas, Polars or Arrow table: {error}") from None
