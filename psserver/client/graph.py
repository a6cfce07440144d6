"""A graph on a tier: loading it, asking it for walkers' next steps, and multiplying a store of slices by it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from psembed.psserver.arrays import blocks, pack
from psembed.psserver.client import MakeRequest, Routes, Tier
from psembed.psserver.client.slices import SlicesClient
from psembed.psserver.kernels.adjacency import group_by_partition
from psembed.psserver.specs import BLOCK_BYTES, MAX_WALKERS
from psembed.psserver.transport import Reply
from psembed.psserver.wire import graph_pb2 as pb
from psembed.psserver.wire.tier_pb2 import Empty, Route

_WIRE_TYPES = {
    "nodes": np.int32,
    "walkers": np.uint16,
    "previous": np.int32,
    "draws": np.uint32,
    "sources": np.int32,
    "targets": np.int32,
    "types": np.uint8,
    "after": np.float64,
}


class Answers(NamedTuple):
    """As in graph.proto, in the order of the questions."""

    nodes: np.ndarray
    unsure: np.ndarray
    exists: np.ndarray
    times: np.ndarray


class FetchedLists(NamedTuple):
    """As in graph.proto, for the nodes at `positions` of those asked for. A long list comes in several."""

    positions: np.ndarray
    counts: np.ndarray
    neighbours: np.ndarray
    shares: np.ndarray


class GraphClient:
    def __init__(self, tier: Tier, store: str) -> None:
        self._tier = tier
        self._store = store
        spec = tier.routes(store).store.spec
        self.nodes = spec.graph.nodes
        self.weighted = spec.graph.weighted
        self._partitions = spec.partitions

    def beside(self, store: str) -> "GraphClient":
        """A client of another graph on the same connection."""
        return GraphClient(self._tier, store)

    def push_degrees(self, nodes: np.ndarray, degrees: np.ndarray, sinks: np.ndarray) -> None:
        for block in blocks(len(nodes), 9):
            requests = {
                index: partial(
                    pb.Degrees,
                    nodes=pack(nodes[block][own], np.int32),
                    degrees=pack(degrees[block][own], np.int32),
                    sinks=pack(sinks[block][own], np.uint8),
                )
                for index, own in self._split(nodes[block])
            }
            self._on_every_copy("Graph/PushDegrees", requests, Empty)

    def push_lists(
        self,
        nodes: np.ndarray,
        counts: np.ndarray,
        neighbours: np.ndarray,
        weights: np.ndarray,
        times: np.ndarray | None = None,
        starts: np.ndarray | int = 0,
    ) -> None:
        """The nodes' lists, end to end, or the segments of them at `starts`. An unweighted graph ignores `weights`."""
        bounds = np.r_[0, np.cumsum(counts)]
        shifts = starts - bounds[:-1]  # from an entry's position here to its place in its list
        for block in blocks(len(neighbours), 12 if times is None else 20):
            first = np.searchsorted(bounds, block.start, "right") - 1
            cuts = bounds[first : np.searchsorted(bounds, block.stop) + 1].clip(block.start, block.stop)
            segments = slice(first, first + len(cuts) - 1)
            requests = {}
            for index, own in self._split(nodes[segments]):
                sizes = cuts[own + 1] - cuts[own]
                entries = np.repeat(cuts[own + 1] - np.cumsum(sizes), sizes) + np.arange(sizes.sum())
                requests[index] = partial(
                    pb.Entries,
                    nodes=pack(nodes[segments][own], np.int32),
                    starts=pack(cuts[own] + shifts[segments][own], np.int32),
                    counts=pack(sizes, np.int32),
                    neighbours=pack(neighbours[entries], np.int32),
                    weights=pack(weights[entries], np.float64) if self.weighted else b"",
                    times=b"" if times is None else pack(times[entries], np.float64),
                )
            self._on_every_copy("Graph/PushEntries", requests, Empty)

    def seal(self) -> tuple[int, int]:
        """Open the graph to queries, and return the numbers of nodes and entries that the servers counted."""
        requests = dict.fromkeys(range(self._partitions), lambda route: route)
        counts = self._on_every_copy("Graph/Seal", requests, pb.GraphCount)
        return sum(count.nodes for count in counts), sum(count.entries for count in counts)

    def step(
        self, header: pb.StepRequest, moves: Mapping[str, np.ndarray], checks: Mapping[str, np.ndarray] | None = None
    ) -> Answers:
        """Ask all questions with one request a server. `moves` and `checks` hold fields of `Queries` by name."""
        checks = checks or {"sources": np.zeros(0, np.int32)}
        moving = dict(self._split(moves["nodes"]))
        checking = dict(self._split(checks["sources"]))
        fields: dict[int, dict[str, Any]] = defaultdict(dict)
        for columns, groups in ((moves, moving), (checks, checking)):
            for index, own in groups.items():
                fields[index] |= {name: pack(values.take(own), _WIRE_TYPES[name]) for name, values in columns.items()}

        def attempt(routes: Routes) -> dict[int, pb.Answers]:
            requests: dict[str, pb.StepRequest] = defaultdict(lambda: copy(header))
            for index, own in fields.items():
                requests[routes.primary(index)].queries.add(route=routes.route(index), **own)
            replies = self._tier.gather("Graph/Step", list(requests.items()), pb.StepReply)
            return {
                queries.route.partition: answers
                for request, reply in zip(requests.values(), replies, strict=True)
                for queries, answers in zip(request.queries, reply.answers, strict=True)
            }

        found = self._tier.retrying(self._store, attempt)
        count = len(moves["nodes"])
        exists = np.empty(len(checks["sources"]), np.bool_)
        times = np.empty(count * ("after" in moves))
        out = Answers(np.empty(count, np.int32), np.zeros(count, np.bool_), exists, times)
        for index, own in moving.items():
            out.nodes[own] = np.frombuffer(found[index].nodes, np.int32)
            if "previous" in moves:
                out.unsure[own] = np.frombuffer(found[index].unsure, np.bool_)
            if "after" in moves:
                out.times[own] = np.frombuffer(found[index].times, np.float64)
        for index, own in checking.items():
            out.exists[own] = np.frombuffer(found[index].exists, np.bool_)
        return out

    def steps(self, header: pb.StepRequest, nodes: np.ndarray, walkers: np.ndarray, most: int) -> np.ndarray:
        """Plain first-order steps, as [step, walker]: one, or up to `most` where one partition holds the graph."""
        if self._partitions > 1:
            return self.step(header, {"nodes": nodes, "walkers": walkers}).nodes[None]

        def request(route: Route) -> pb.StepRequest:
            made = copy(header)
            made.more_steps = min(most, BLOCK_BYTES // 4 // len(nodes)) - 1
            made.queries.add(route=route, nodes=pack(nodes, np.int32), walkers=pack(walkers, np.uint16))
            return made

        (reply,) = self._tier.on_primaries(self._store, "Graph/Step", {0: request}, pb.StepReply)
        return np.frombuffer(reply.answers[0].nodes, np.int32).reshape(-1, len(nodes))

    def lists(self, nodes: np.ndarray) -> Iterator[FetchedLists]:
        """The nodes' lists, a message at a time."""
        for index, held in self._split(nodes):
            for own in np.array_split(held, -(-len(held) // MAX_WALKERS)):
                first = 0
                more = True
                while more:
                    request = partial(pb.ListsRequest, nodes=pack(nodes[own], np.int32), first=first)
                    (reply,) = self._tier.on_primaries(self._store, "Graph/ReadLists", {index: request}, pb.Lists)
                    counts = np.frombuffer(reply.counts, np.int32)
                    shares = np.frombuffer(reply.shares, np.float32)
                    yield FetchedLists(
                        own[counts > 0], counts[counts > 0], np.frombuffer(reply.neighbours, np.int32), shares
                    )
                    first = first + len(shares)
                    more = reply.more

    def neighbours(self, nodes: np.ndarray) -> list[np.ndarray]:
        """Each node's whole list."""
        pieces: list[list[np.ndarray]] = [[] for _ in nodes]
        for lists in self.lists(nodes):
            for position, piece in zip(
                lists.positions, np.split(lists.neighbours, lists.counts.cumsum()), strict=False
            ):
                pieces[position].append(piece)
        return [np.concatenate(own) for own in pieces]

    def has_edges(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        found = np.empty(len(sources), np.bool_)
        for part in (slice(first, first + MAX_WALKERS) for first in range(0, len(sources), MAX_WALKERS)):
            checks = {"sources": sources[part], "targets": targets[part]}
            found[part] = self.step(pb.StepRequest(), {"nodes": sources[:0]}, checks).exists
        return found

    def are_sinks(self, nodes: np.ndarray) -> np.ndarray:
        parts = np.array_split(nodes, 1 + len(nodes) // MAX_WALKERS)
        steps = (self.step(pb.StepRequest(), {"nodes": own, "walkers": np.zeros(len(own))}) for own in parts)
        return np.concatenate([answers.nodes < 0 for answers in steps])

    def _split(self, nodes: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each partition that holds some of `nodes`, with their positions."""
        if self._partitions == 1:
            return iter([(0, np.arange(len(nodes)))] if len(nodes) else [])
        order, bounds = group_by_partition(np.require(nodes, np.int32, ["C", "W"]), self._partitions)
        return ((int(k), order[bounds[k] : bounds[k + 1]]) for k in np.flatnonzero(np.diff(bounds)))

    def _on_every_copy(self, rpc: str, requests: Mapping[int, MakeRequest], reply: type[Reply]) -> list[Reply]:
        """A graph is written once, to all its copies. Returns one reply a partition."""

        def attempt(routes: Routes) -> list[Reply]:
            copies = [(index, held.server) for index in requests for held in routes.store.partitions[index].copies]
            calls = [(server, requests[index](route=routes.route(index))) for index, server in copies]
            replies = self._tier.gather(rpc, calls, reply)
            return list({index: found for (index, _), found in zip(copies, replies, strict=True)}.values())

        return self._tier.retrying(self._store, attempt)


def neighbour_means(
    graph: GraphClient, slices: SlicesClient, nodes: np.ndarray, u: float = 1.0, v: float = 1.0
) -> np.ndarray:
    """For each node, the mean of u * U + v * V over its list, by the edges' weights."""
    return neighbour_means_of_each(graph, slices, nodes, [(u, v)])[0]


def neighbour_means_of_each(
    graph: GraphClient, slices: SlicesClient, nodes: np.ndarray, factors: Sequence[tuple[float, float]]
) -> list[np.ndarray]:
    """The same for several pairs of u and v, with one reading of the lists."""
    means = [np.zeros((len(nodes), slices.dim), np.float32) for _ in factors]
    for lists in (lists for lists in graph.lists(nodes) if len(lists.positions)):
        for mean, (u, v) in zip(means, factors, strict=True):
            begun = mean[lists.positions[0]].copy()  # only the first list may have begun in an earlier message
            mean[lists.positions] = slices.multiply(lists.counts, lists.neighbours, lists.shares, u, v)
            mean[lists.positions[0]] += begun
    return means
