"""One partition of a graph's adjacency lists: written once, sealed, then only read."""

import numpy as np

from psembed.errors import TierError, require
from psembed.psserver.arrays import pack, unpack, unpack_indexes
from psembed.psserver.kernels import adjacency
from psembed.psserver.kernels.adjacency import count_events, sample_later, sample_of_type
from psembed.psserver.specs import BLOCK_BYTES, BLOCK_ENTRIES, MAX_WALKERS, graph_rows
from psembed.psserver.stores import Store
from psembed.psserver.wire import graph_pb2 as pb
from psembed.psserver.wire.replication_pb2 import Block
from psembed.psserver.wire.tier_pb2 import StoreSpec


class GraphStore(Store):
    """The layout is in `kernels.adjacency`. Until the entries come, `offsets[1:]` holds the degrees."""

    def __init__(self, spec: StoreSpec, index: int) -> None:
        super().__init__()
        self._spec = spec.graph
        self._stride = spec.partitions
        self._index = index
        self._listed = spec.graph.listed or spec.graph.nodes
        self._longest = spec.graph.entries if spec.graph.timed else self._listed
        rows = graph_rows(spec.graph.nodes, spec.partitions, index)
        self.arrays = {"offsets": np.zeros(rows + 1, np.int64), "sinks": np.zeros(rows, np.bool_)}
        self._sealed = False
        self._shipped = False  # its arrays come from a sealed copy, not from pushes

    def push_degrees(self, request: pb.Degrees) -> None:
        rows = self._nodes(request.nodes, "nodes") // self._stride
        degrees = unpack_indexes(request.degrees, np.int32, "degrees", self._longest + 1, len(rows))
        sinks = unpack_indexes(request.sinks, np.uint8, "sinks", 2, len(rows))
        with self.lock:
            if "neighbours" not in self.arrays:  # else it is a repeat from a slow task
                self.arrays["offsets"][rows + 1] = degrees
                self.arrays["sinks"][rows] = sinks

    def push_entries(self, request: pb.Entries) -> None:
        rows = self._nodes(request.nodes, "nodes") // self._stride
        neighbours = unpack_indexes(request.neighbours, np.int32, "neighbours", self._listed)
        starts = unpack_indexes(request.starts, np.int32, "starts", self._longest, len(rows))
        counts = unpack_indexes(request.counts, np.int32, "counts", len(neighbours) + 1, len(rows)).astype(np.int64)
        weights = unpack(request.weights, np.float64, "weights", len(neighbours) * self._spec.weighted)
        times = unpack(request.times, np.float64, "times", len(neighbours) * self._spec.timed)
        require(np.isfinite(times).all(), "a time is not a finite number")
        require(counts.sum() == len(neighbours), "`counts` does not add up to the number of neighbours")
        require(((weights > 0) & (weights < np.inf)).all(), "a weight is not a finite positive number")
        with self.lock:
            if self._sealed or self._shipped:
                return
            self._close_degrees()
            offsets = self.arrays["offsets"]
            firsts = offsets[rows] + starts
            require((firsts + counts <= offsets[rows + 1]).all(), "a run goes past the end of its node's list")
            places = np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(len(neighbours))
            self.arrays["neighbours"][places] = neighbours
            self.arrays["cumulative"][places[: len(weights)]] = weights
            self.arrays["times"][places[: len(times)]] = times

    def seal(self) -> pb.GraphCount:
        with self.lock:
            if self._shipped:
                self._adopt()
            self._close_degrees()
            offsets, neighbours, cumulative = (self.arrays[name] for name in ("offsets", "neighbours", "cumulative"))
            if not self._sealed:
                self._require_whole()
                if self._spec.weighted:
                    adjacency.accumulate(offsets, cumulative)
                self._sealed = True
            return pb.GraphCount(nodes=len(offsets) - 1, entries=len(neighbours))

    def answer(self, request: pb.StepRequest, queries: pb.Queries) -> pb.Answers:
        if not self._sealed:
            self._adopt()
        offsets, neighbours = self.arrays["offsets"], self.arrays["neighbours"]
        graph = offsets, neighbours, self.arrays["cumulative"], self.arrays["sinks"], self._stride
        nodes = self._nodes(queries.nodes, "nodes")
        sources = self._nodes(queries.sources, "sources")
        require(len(nodes) + len(sources) <= MAX_WALKERS, f"a query advances up to {MAX_WALKERS} walkers")
        walkers = unpack(queries.walkers, np.uint16, "walkers", len(nodes))
        key = (request.seed, request.first_walk)
        answers = pb.Answers()
        by_index = queries.previous or queries.sources or queries.types
        require(not (self._spec.timed and by_index), "a timed graph answers only first-order queries without `types`")
        if queries.after:
            require(self._spec.timed, "only a timed graph answers queries with `after`")
            times = self.arrays["times"]
            after = unpack(queries.after, np.float64, "after", len(nodes))
            found, when = sample_later(*graph, times, nodes, after, walkers, *key, request.draw)
            answers.nodes, answers.times = found.tobytes(), when.tobytes()
        elif queries.types:
            bounds = unpack(request.type_bounds, np.int32, "type_bounds")
            types = unpack_indexes(queries.types, np.uint8, "types", len(bounds) - 1, len(nodes))
            answers.nodes = sample_of_type(*graph, nodes, types, bounds, walkers, *key, request.draw).tobytes()
        elif queries.previous:
            require(0 < request.p < np.inf and 0 < request.q < np.inf, "p and q are positive numbers")
            previous = unpack(queries.previous, np.int32, "previous", len(nodes))
            draws = unpack(queries.draws, np.uint32, "draws", len(nodes))
            found, unsure = adjacency.propose(*graph, nodes, previous, walkers, draws, *key, request.p, request.q)
            answers.nodes, answers.unsure = found.tobytes(), unsure.tobytes()
        elif len(nodes):
            steps = 1 + request.more_steps
            whole = self._stride == 1 and self._listed <= self._spec.nodes
            require(steps == 1 or whole, "only a partition that holds every listed node takes `more_steps`")
            require(steps == 1 or len(request.queries) == 1, "a request with `more_steps` has one query")
            require(4 * steps * len(nodes) <= BLOCK_BYTES, "too many steps for one reply")
            answers.nodes = adjacency.sample_steps(graph, nodes, walkers, key, request.draw, steps).tobytes()
        if len(sources):
            targets = unpack(queries.targets, np.int32, "targets", len(sources))
            answers.exists = adjacency.has_edges(offsets, neighbours, self._stride, sources, targets).tobytes()
        return answers

    def lists(self, request: pb.ListsRequest) -> pb.Lists:
        rows, entries = self._rows_of(request.nodes)
        require(len(rows) <= MAX_WALKERS, f"a request reads up to {MAX_WALKERS} lists")
        require(0 <= request.first <= entries, "`first` is not an entry of these lists")
        end = min(request.first + BLOCK_ENTRIES, entries)
        counts, neighbours, shares = (array.tobytes() for array in self._read(rows, request.first, end))
        return pb.Lists(counts=counts, neighbours=neighbours, shares=shares, more=end < entries)

    def whole_lists(self, nodes: np.ndarray, among: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """As `adjacency.read_lists`, for a store on this server that has a row for so many nodes."""
        require(self._listed <= among, "the graph lists more nodes than the slice has")
        rows, entries = self._rows_of(nodes.tobytes())
        require(entries <= self._spec.entries, "`nodes` has repeats")
        return self._read(rows, 0, entries)

    def _rows_of(self, nodes: bytes) -> tuple[np.ndarray, int]:
        """With the number of their entries."""
        if not self._sealed:
            self._adopt()
        rows = self._nodes(nodes, "nodes") // self._stride
        offsets = self.arrays["offsets"]
        return rows, int((offsets[rows + 1] - offsets[rows]).sum())

    def _read(self, rows: np.ndarray, first: int, end: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        graph = (self.arrays[name] for name in ("offsets", "neighbours", "cumulative"))
        return adjacency.read_lists(*graph, rows, first, end)

    @property
    def fillable(self) -> bool:
        return self._sealed or self._shipped

    def summary(self) -> bytes:
        return pack(self.arrays["offsets"][-1:], np.int64)

    def restore_summary(self, summary: bytes) -> None:
        (entries,) = unpack_indexes(summary, np.int64, "summary", self._spec.entries + 1, 1)
        if "neighbours" not in self.arrays:
            self._allocate(entries)
            self._shipped = True

    def locate(self, block: Block) -> tuple[np.ndarray, np.ndarray | slice, np.ndarray]:
        require(self._shipped and not self._sealed, "only a new copy of a graph takes blocks")
        return super().locate(block)

    def _adopt(self) -> None:
        """Seal a copy that was filled from a sealed one, checking all that the kernels rely on."""
        with self.lock:
            require(self._sealed or self._shipped, "the graph is not sealed yet")
            offsets, neighbours = self.arrays["offsets"], self.arrays["neighbours"]
            require(offsets[0] == 0 and offsets[-1] == len(neighbours), "the copy's offsets do not span its entries")
            require((offsets[1:] > offsets[:-1]).all(), "the copy's offsets do not rise")
            self._require_whole()
            self._sealed = True

    def _require_whole(self) -> None:
        offsets, neighbours = self.arrays["offsets"], self.arrays["neighbours"]
        if self._spec.timed:
            missing = len(neighbours) - count_events(offsets, neighbours, self.arrays["times"])
        else:
            missing = len(neighbours) - adjacency.count_entries(offsets, neighbours)
        if missing:
            raise TierError(f"graph partition {self._index}: {missing:,} entries are missing or out of order")

    def _close_degrees(self) -> None:
        if "neighbours" in self.arrays:
            return
        offsets = self.arrays["offsets"]
        require(offsets[1:].all(), f"graph partition {self._index}: some nodes have no degree yet")
        require(offsets.sum() <= self._spec.entries, "the degrees add up to more entries than the graph has")
        self._allocate(offsets.sum())
        np.cumsum(offsets, out=offsets)

    def _allocate(self, entries: int) -> None:
        cumulative, times = np.zeros(entries * self._spec.weighted), np.zeros(entries * self._spec.timed)
        self.arrays |= {"neighbours": np.full(entries, -1, np.int32), "cumulative": cumulative, "times": times}

    def _nodes(self, data: bytes, name: str) -> np.ndarray:
        nodes = unpack(data, np.int32, name)
        held = adjacency.all_held(nodes, self._spec.nodes, self._stride, self._index)
        require(held, f"`{name}` has a node that this partition does not hold")
        return nodes
