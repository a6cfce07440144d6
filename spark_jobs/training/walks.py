"""Random walks for thousands of walkers at once, with one request a server a step, and how many a graph needs.

There are DeepWalk's and node2vec's, those that follow types or times, and LINE's edges in the shape of walks.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from psembed.psserver.arrays import pack
from psembed.psserver.client.graph import GraphClient
from psembed.psserver.kernels import shuffled
from psembed.psserver.kernels.adjacency import questions, settle
from psembed.psserver.specs import MAX_WALKERS
from psembed.psserver.wire.graph_pb2 import StepRequest
from psembed.spark_jobs.training.lanes import piece_length

CHUNK_TOKENS = 80 * MAX_WALKERS

FEWEST = 2
MOST = 10
LEAST_TOKENS = 12_000_000  # fewer save only seconds
TOKENS_PER_ENTRY = 10  # of the adjacency lists
GAP = 8  # steps, within which a walk returns even in a tree
RETURNS_FOR_MOST = 3e-3

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)

PIECE_EDGES = piece_length(1) // 2  # that share their negatives


class Walks(NamedTuple):
    tokens: np.ndarray  # int32: the walks end to end
    lengths: np.ndarray


@dataclass(frozen=True)
class Walker:
    """Walks are numbered: each run of `nodes` numbers starts one walk from every node, in a shuffled order.

    A walk depends on the graph, the seed and its number, and on nothing else.
    """

    length: int
    p: float
    q: float
    seed: int

    @property
    def chunk(self) -> int:
        """How many walks to make at once."""
        return min(MAX_WALKERS, max(1, CHUNK_TOKENS // self.length))

    def bytes_per_step(self, servers: int) -> float:
        """By the sizes in graph.proto, in a graph with few triangles."""
        if self.p == self.q == 1:
            return 10 if servers > 1 else 4.5
        trials = max(1, self.q)
        checked = 1 - min(self.q, 1 / self.q)
        return trials * (19 + 9 * checked)

    def walk(
        self, graph: GraphClient, first: int, count: int, *, enter_sinks: bool = False, starts: np.ndarray | None = None
    ) -> Walks:
        """Walks first .. first + count, from `starts` if those are given. They end early at a sink.

        One that starts at a sink has a single token, which trains nothing. With `enter_sinks` it becomes a step
        into the sink instead, so that every sink is trained, however rarely other walks reach it.
        """
        header = StepRequest(seed=self.seed, first_walk=first, p=self.p, q=self.q)
        steps = np.full((self.length, count), -1, np.int32)  # negative from a walk's end on
        steps[0] = shuffled(self.seed, first, count, graph.nodes) if starts is None else starts
        self.advance(graph, header, steps)
        if enter_sinks:
            stuck = np.flatnonzero(steps[1] < 0)
            steps[0, stuck], steps[1, stuck] = ~steps[1, stuck], steps[0, stuck]
        by_walk = np.ascontiguousarray(steps.T)
        if steps[-1].min() >= 0:
            return Walks(by_walk.ravel(), np.full(count, self.length))
        made = by_walk >= 0
        return Walks(by_walk[made], np.count_nonzero(made, axis=1))

    def around(self, graph: GraphClient, first: int, centres: np.ndarray, partners: np.ndarray | None = None) -> Walks:
        """Each centre between two neighbours: its partner, if given, and others that are found by walks of one step.

        They take two numbers a centre.
        """
        short = replace(self, length=2)
        sides = [] if partners is None else [partners]
        for number in (first, first + len(centres))[len(sides) :]:
            tokens, lengths = short.walk(graph, number, len(centres), enter_sinks=True, starts=centres)
            ends = np.cumsum(lengths)
            sides.append(np.where(tokens[ends - 1] == centres, tokens[ends - lengths], tokens[ends - 1]))
        rows = np.stack([sides[0], centres, sides[1]], axis=1).astype(np.int32)
        made = (rows != centres[:, None]) | [False, True, False]
        return Walks(rows[made], np.count_nonzero(made, axis=1))

    def advance(self, graph: GraphClient, header: StepRequest, steps: np.ndarray) -> None:
        """Fill in steps[1:], which is [step, walker]. Other kinds of walk override this."""
        second_order = self.p != 1 or self.q != 1
        _first_order(graph, header, steps[:2] if second_order else steps)
        if second_order and self.length > 2:
            _second_order(graph, header, steps)


def _first_order(graph: GraphClient, header: StepRequest, steps: np.ndarray) -> None:
    walkers = np.arange(steps.shape[1])
    here = steps[0]
    step = 1
    while step < len(steps) and len(walkers):
        header.draw = step
        made = graph.steps(header, here, walkers, len(steps) - step)
        steps[step : step + len(made), walkers if len(walkers) < steps.shape[1] else slice(None)] = made
        step += len(made)
        here = made[-1]
        if here.min() < 0:
            walkers, here = walkers[here >= 0], here[here >= 0]


def _second_order(graph: GraphClient, header: StepRequest, steps: np.ndarray) -> None:
    """Rejection sampling, each walker at its own pace: in a request it either asks for a candidate or checks one."""
    walkers = np.flatnonzero(steps[1] >= 0)
    columns = np.broadcast_arrays(walkers, 1, steps[0, walkers], steps[1, walkers], 2, -1)
    state = np.stack(columns, axis=1, dtype=np.int32)
    moves, checks = np.empty((4, len(state)), np.int32), np.empty((2, len(state)), np.int32)
    while len(state):
        moving, checking = questions(state, moves, checks)
        answers = graph.step(
            header,
            dict(zip(("nodes", "previous", "walkers", "draws"), moves[:, :moving], strict=True)),
            dict(zip(("sources", "targets"), checks[:, :checking], strict=True)),
        )
        state = state[: settle(state, steps, answers.nodes, answers.unsure, answers.exists == (header.q > 1))]


PROBE = Walker(length=64, p=1, q=1, seed=0)
PROBE_WALKS = 4096


def excess_returns(walks: Walks) -> float:
    """How much more often a walk is back at a node after more than GAP steps than two walks are at the same one.

    It is near 0 where walks mix quickly, and high where they stay within small communities.
    """
    whole = walks.tokens[np.repeat(walks.lengths == PROBE.length, walks.lengths)].reshape(-1, PROBE.length)
    if len(whole) < len(walks.lengths) / 2:  # most end at a sink, and so give far fewer tokens than they might
        return math.inf
    others = np.roll(whole, 1, axis=0)
    gaps = range(GAP + 1, PROBE.length // 2)
    returns, meetings = (np.mean([np.mean(whole[:, k:] == then[:, :-k]) for k in gaps]) for then in (whole, others))
    return float(returns - meetings)


def walks_needed(nodes: int, entries: int, length: int, probe: Callable[[], float]) -> int:
    """`probe` gives the `excess_returns` of PROBE's walks, and is called only if they matter."""
    wanted = max(FEWEST, max(LEAST_TOKENS, TOKENS_PER_ENTRY * entries) / (nodes * length))
    if wanted < MOST:
        wanted = max(wanted, MOST * probe() / RETURNS_FOR_MOST)
    return math.ceil(min(wanted, MOST))


@dataclass(frozen=True)
class TypedWalker(Walker):
    """Types are numbered in the order of the indexes. Each path ends with its first type, and every type is on one.

    A walk starts at any of the places that its first node's type has on the paths, and goes round that path. It ends
    at a node with no neighbour of the next type.
    """

    paths: tuple[tuple[int, ...], ...]
    type_sizes: tuple[int, ...]

    def bytes_per_step(self, servers: int) -> float:
        return 11

    def advance(self, graph: GraphClient, header: StepRequest, steps: np.ndarray) -> None:
        bounds = np.cumsum([0, *self.type_sizes])
        header.type_bounds = pack(bounds, np.int32)
        types, following = self._places()
        walkers = np.arange(steps.shape[1])
        here = steps[0]
        own = np.searchsorted(bounds, here, "right") - 1
        counts = np.bincount(types)
        scattered = ((header.first_walk + walkers).astype(np.uint64) * _GOLDEN >> np.uint64(32)).astype(np.int64)
        place = np.argsort(types, kind="stable")[(np.cumsum(counts) - counts)[own] + (scattered * counts[own] >> 32)]
        for step in range(1, len(steps)):
            header.draw = step
            place = following[place]
            here = graph.step(header, {"nodes": here, "walkers": walkers, "types": types[place]}).nodes
            steps[step, walkers] = here
            going = here >= 0
            walkers, here, place = walkers[going], here[going], place[going]
            if not len(walkers):
                break
        _step_anywhere_if_stuck(graph, header, steps)

    def _places(self) -> tuple[np.ndarray, np.ndarray]:
        """The places of all the paths, end to end: the type of each, and the place after it."""
        types: list[int] = []
        following: list[int] = []
        for path in self.paths:
            following += [*range(len(types) + 1, len(types) + len(path) - 1), len(types)]
            types += path[:-1]
        return np.array(types), np.array(following)


@dataclass(frozen=True)
class TemporalWalker(Walker):
    """On a timed graph. It draws by weight among the events later than its last, and ends where there is none."""

    def bytes_per_step(self, servers: int) -> float:
        return 26

    def advance(self, graph: GraphClient, header: StepRequest, steps: np.ndarray) -> None:
        walkers = np.arange(steps.shape[1])
        here = steps[0]
        after = np.full(steps.shape[1], -np.inf)
        for step in range(1, len(steps)):
            header.draw = step
            answers = graph.step(header, {"nodes": here, "walkers": walkers, "after": after})
            steps[step, walkers] = answers.nodes
            going = answers.nodes >= 0
            walkers = walkers[going]
            here = answers.nodes[going]
            after = answers.times[going]
            if not len(walkers):
                break
        _step_anywhere_if_stuck(graph, header, steps)


def _step_anywhere_if_stuck(graph: GraphClient, header: StepRequest, steps: np.ndarray) -> None:
    """Give each walk that could not start one plain step, or at a sink the node to enter it from."""
    if len(stuck := np.flatnonzero(steps[1] < 0)):
        header.draw = 0
        steps[1, stuck] = graph.step(header, {"nodes": steps[0, stuck], "walkers": stuck}).nodes


@dataclass(frozen=True)
class EdgeWalker(Walker):
    """A "walk" is source, target, source, target and so on, of length // 2 edges drawn apart, each by its weight.

    The nodes are dealt into groups. The graph in `sources` lists each group's nodes by the weight of their outward
    edges, and `shares` is the groups' parts of all weight. So a draw is a group, a step there, and a step in the graph.
    """

    sources: str = ""
    shares: tuple[float, ...] = ()

    def walk(
        self, graph: GraphClient, first: int, count: int, *, enter_sinks: bool = True, starts: np.ndarray | None = None
    ) -> Walks:
        """A walk of edges has no start."""
        assert starts is None
        return self._edges(graph, self.draw_sources(graph, first, count), first)

    def draw_sources(self, graph: GraphClient, first: int, count: int) -> np.ndarray:
        """Those of the walks first .. first + count."""
        each = self.length // 2
        random = np.random.default_rng([self.seed, first])
        groups = random.permutation(np.repeat(range(len(self.shares)), random.multinomial(count * each, self.shares)))
        return self._step(graph.beside(self.sources), groups, first * each, 0)

    def around(self, graph: GraphClient, first: int, centres: np.ndarray, partners: np.ndarray | None = None) -> Walks:
        """Three edges from every two centres: as many tokens as their triples would have. Or one to each partner."""
        if partners is not None:
            return self._in_pieces(np.random.default_rng([self.seed, first]).permutation(np.c_[centres, partners]))
        sources = np.random.default_rng([self.seed, first]).permutation(np.r_[centres, centres[::2]])
        return self._edges(graph, sources, first)

    def _edges(self, graph: GraphClient, sources: np.ndarray, first: int) -> Walks:
        """One from each source. A sink gives an edge into itself."""
        targets = self._step(graph, sources, first * (self.length // 2), 1)
        edges = np.column_stack([np.where(targets < 0, ~targets, sources), np.where(targets < 0, sources, targets)])
        return self._in_pieces(edges)

    def _in_pieces(self, edges: np.ndarray) -> Walks:
        return Walks(edges.ravel().astype(np.int32), np.diff(np.r_[0 : edges.size : self.length, edges.size]))

    def _step(self, graph: GraphClient, nodes: np.ndarray, first: int, draw: int) -> np.ndarray:
        found = []
        for start in range(0, len(nodes), MAX_WALKERS):
            header = StepRequest(seed=self.seed, first_walk=first + start, draw=draw)
            own = nodes[start:][:MAX_WALKERS]
            found.append(graph.step(header, {"nodes": own, "walkers": np.arange(len(own))}).nodes)
        return np.concatenate(found)
