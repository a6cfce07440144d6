"""Walks that may take only some of a node's edges: those to the next type on a path, or those later in time."""

from dataclasses import dataclass

import numpy as np

from psembed.learning.walks.walker import Walker
from psembed.psserver.arrays import pack
from psembed.psserver.client.graph import GraphClient
from psembed.psserver.wire.graph_pb2 import StepRequest

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class TypedWalker(Walker):
    """Types are numbered in the order of the indexes. Each path ends with its first type, and every type is on one.

    A walk starts at any of the places that its first node's type has on the paths, and goes round that path. It ends
    at a node with no neighbour of the next type.
    """

    paths: tuple[tuple[int, ...], ...]
    type_sizes: tuple[int, ...]

    @property
    def bytes_per_step(self) -> float:
        return 11

    def advance(self, graph: GraphClient, header: StepRequest, steps: np.ndarray) -> None:
        bounds = np.cumsum([0, *self.type_sizes])
        header.type_bounds = pack(bounds, np.int32)
        types, following = self._places()
        walkers, here = np.arange(steps.shape[1]), steps[0]
        own, counts = np.searchsorted(bounds, here, "right") - 1, np.bincount(types)
        scattered = ((header.first_walk + walkers).astype(np.uint64) * _GOLDEN >> np.uint64(32)).astype(np.int64)
        place = np.argsort(types, kind="stable")[(np.cumsum(counts) - counts)[own] + (scattered * counts[own] >> 32)]
        for step in range(1, len(steps)):
            header.draw, place = step, following[place]
            here = graph.step(header, {"nodes": here, "walkers": walkers, "types": types[place]}).nodes
            steps[step, walkers], going = here, here >= 0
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

    @property
    def bytes_per_step(self) -> float:
        return 26

    def advance(self, graph: GraphClient, header: StepRequest, steps: np.ndarray) -> None:
        walkers, here, after = np.arange(steps.shape[1]), steps[0], np.full(steps.shape[1], -np.inf)
        for step in range(1, len(steps)):
            header.draw = step
            answers = graph.step(header, {"nodes": here, "walkers": walkers, "after": after})
            steps[step, walkers], going = answers.nodes, answers.nodes >= 0
            walkers, here, after = walkers[going], answers.nodes[going], answers.times[going]
            if not len(walkers):
                break
        _step_anywhere_if_stuck(graph, header, steps)


def _step_anywhere_if_stuck(graph: GraphClient, header: StepRequest, steps: np.ndarray) -> None:
    """Give each walk that could not start one plain step, or at a sink the node to enter it from."""
    if len(stuck := np.flatnonzero(steps[1] < 0)):
        header.draw = 0
        steps[1, stuck] = graph.step(header, {"nodes": steps[0, stuck], "walkers": stuck}).nodes
