"""One column slice of the matrices U and V: the batches that train it, and how far each lane has come."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from psembed.errors import require
from psembed.psserver.arrays import blocks, pack, unpack, unpack_indexes
from psembed.psserver.kernels import line, products, ranking, skipgram
from psembed.psserver.kernels.line import U, V
from psembed.psserver.kernels.simd import LINE
from psembed.psserver.specs import (
    DRAWS,
    EDGE_SLOTS,
    FIRST_HISTORY,
    MAX_MESSAGE_BYTES,
    MAX_PIECE,
    MAX_WINDOW,
    NEGATIVES,
    slice_columns,
    softmax_bytes,
    whole_lines,
)
from psembed.psserver.stores import Layout, Memory, Store, parse_summary
from psembed.psserver.stores.graph import GraphStore
from psembed.psserver.wire import slices_pb2 as pb
from psembed.psserver.wire.slices_pb2 import SliceProgress
from psembed.psserver.wire.tier_pb2 import StoreSpec

MAX_LANES = 2**16
PAST_THE_END = 2**62
_LANE = np.dtype([(name, np.int64) for name in ("round", "position", "tokens", "sessions")])
_SLICE = np.dtype([("round", np.int64), ("peak", np.int64), ("loss", np.float64), ("closed", np.int64)])
LAYOUT: Layout = {"lanes": (_LANE, (MAX_LANES,)), "slice": (_SLICE, (1,))}

MAX_TARGETS = 64
MAX_NEGATIVES = 1024
LEAST_TEMPERATURE = 0.02  # below which a softmax's powers could overflow


class Progress:
    """The caller holds the lane's lock for `position`, `advance` and `count_session`."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self._lanes = arrays["lanes"]
        self._slice = arrays["slice"][0]

    def begin(self, round: int) -> None:
        if round > self._slice["round"]:
            self._slice["round"] = round

    def position(self, round: int, lane: int) -> int:
        """The lane's walks that are trained already. An earlier round is over."""
        if round != self._slice["round"]:
            return PAST_THE_END
        own = self._lanes[lane]
        return int(own["position"]) if own["round"] == round else 0

    def advance(self, round: int, lane: int, position: int, tokens: int, loss: float) -> None:
        own = self._lanes[lane]
        before = self._slice["loss"]
        own["tokens"] = tokens + own["tokens"] * (own["round"] == round)
        own["position"] = position
        own["round"] = round  # last, so that no reader takes the position of an earlier round for this one's
        self._slice["loss"] = before + (loss - before) * (0.05 if before else 1)

    def admit(self, stage: int, closes: int) -> None:
        """Of a write of rows, for which the caller holds the store's lock."""
        require(not 0 < stage <= self._slice["closed"], f"stage {stage} is over, so this copy of its task is too late")
        self._slice["closed"] = max(self._slice["closed"], closes)

    def count_session(self, lane: int, change: int) -> None:
        self._lanes[lane]["sessions"] += change
        self._slice["peak"] = max(self._slice["peak"], self._lanes["sessions"].sum())

    def message(self) -> SliceProgress:
        round = int(self._slice["round"])
        lanes = np.flatnonzero((self._lanes["round"] == round) & (self._lanes["position"] > 0))
        own = self._lanes[lanes]
        return SliceProgress(
            round=round,
            positions=dict(zip(lanes.tolist(), own["position"].tolist(), strict=True)),
            tokens=int(own["tokens"].sum()),
            loss=self._slice["loss"],
            peak_sessions=self._slice["peak"],
            closed=self._slice["closed"],
        )

    def restore(self, message: SliceProgress) -> None:
        lanes = list(message.positions)
        require(all(0 <= lane < MAX_LANES for lane in lanes), "the summary names a lane that cannot be")
        self._lanes["position"] = self._lanes["tokens"] = 0
        self._lanes["round"][lanes] = message.round
        self._lanes["position"][lanes] = [message.positions[lane] for lane in lanes]
        self._lanes["tokens"][lanes[:1]] = message.tokens
        self._slice["round"] = message.round
        self._slice["peak"] = message.peak_sessions
        self._slice["loss"] = message.loss
        self._slice["closed"] = message.closed


class EdgeBatch(NamedTuple):
    """The layout is in `kernels.line`."""

    position: int
    tokens: np.ndarray  # the edges
    lengths: np.ndarray
    negatives: np.ndarray
    parts: np.ndarray


def _lengths(request: pb.Batch, piece: str, member: str) -> np.ndarray:
    lengths = unpack_indexes(request.lengths, np.uint16, "lengths", MAX_PIECE + 1)
    require(len(lengths) and lengths.all(), f"a batch has at least one {piece}, and a {piece} at least one {member}")
    require(0 <= request.position < PAST_THE_END, "the batch's position is out of range")
    return lengths


def _negatives(opening: pb.OpenSession, request: pb.Batch, nodes: int, pieces: int) -> np.ndarray:
    ranges = unpack_indexes(request.ranges, np.int32, "ranges", nodes, pieces * NEGATIVES // opening.range_size)
    return ((ranges[:, None] + np.arange(opening.range_size, dtype=np.int32)) % np.int32(nodes)).reshape(-1, NEGATIVES)


def check_edges(opening: pb.OpenSession, request: pb.Batch, nodes: int, dim: int, columns: range) -> EdgeBatch:
    lengths = _lengths(request, "piece", "edge")
    count = int(lengths.sum())
    cut = request.first_order_columns
    require(count * EDGE_SLOTS <= MAX_MESSAGE_BYTES // 2, "the batch is too large")
    require(0 <= cut <= dim, f"`first_order_columns` is 0 to {dim}")
    ends = [unpack_indexes(getattr(request, name), np.int32, name, nodes, count) for name in ("tokens", "targets")]
    before = min(max(cut - columns.start, 0), len(columns))
    orders = np.array([(0, before, U)] * (cut > 0) + [(before, len(columns) - before, V)] * (cut < dim))
    parts = orders[(request.position + np.arange(len(lengths))) % len(orders)]
    return EdgeBatch(
        request.position, np.stack(ends), lengths, _negatives(opening, request, nodes, len(lengths)), parts
    )


class SoftmaxBatch(NamedTuple):
    """The layout is in `kernels.ranking`."""

    position: int
    nodes: np.ndarray
    lengths: np.ndarray
    each: int
    shared: int  # the number of a piece's negatives

    @property
    def tokens(self) -> np.ndarray:
        """The sources and targets."""
        return self.nodes[: -len(self.lengths) * self.shared]

    @property
    def negatives(self) -> np.ndarray:
        return self.nodes[-len(self.lengths) * self.shared :]


def check_softmax(request: pb.Batch, nodes: int) -> SoftmaxBatch:
    lengths = _lengths(request, "piece", "source")
    require(not (request.ranges or request.targets), "a batch for a softmax has all its nodes in `tokens`")
    sources = int(lengths.sum())
    each = request.softmax.targets
    count = request.softmax.negatives
    require(0 < each <= MAX_TARGETS, f"a source has 1 to {MAX_TARGETS} targets")
    require(0 < count <= MAX_NEGATIVES and not count % LINE, f"negatives come in {LINE}s, up to {MAX_NEGATIVES}")
    require(softmax_bytes(sources, len(lengths), each, count) <= MAX_MESSAGE_BYTES // 2, "the batch is too large")
    tokens = unpack_indexes(request.tokens, np.int32, "tokens", nodes, sources * (1 + each) + len(lengths) * count)
    return SoftmaxBatch(request.position, tokens, lengths, each, count)


def check_errors(batch: SoftmaxBatch, update: pb.Update) -> tuple[np.ndarray, np.ndarray]:
    errors = unpack(update.errors, np.uint8, "errors", int(batch.lengths.sum()) * 2 * DRAWS)
    require(errors.reshape(-1, 2, DRAWS)[:, 0].max() < batch.shared // DRAWS, "a drawn negative is not in its group")
    factors = unpack(update.factors, np.float32, "factors", 3 * len(batch.nodes))
    require(np.isfinite(factors).all(), "a factor is not a finite number")
    return errors, factors.reshape(3, -1)


class WalkBatch(NamedTuple):
    position: int
    tokens: np.ndarray
    lengths: np.ndarray
    negatives: np.ndarray


def check_walks(opening: pb.OpenSession, request: pb.Batch, nodes: int) -> WalkBatch:
    lengths = _lengths(request, "walk", "token")
    tokens = unpack_indexes(request.tokens, np.int32, "tokens", nodes, int(lengths.sum()))
    require(len(tokens) * (NEGATIVES + 2 * opening.window) <= MAX_MESSAGE_BYTES // 2, "the batch is too large")
    return WalkBatch(request.position, tokens, lengths, _negatives(opening, request, nodes, len(lengths)))


AnyBatch = WalkBatch | EdgeBatch | SoftmaxBatch
# Whether this copy is the primary, and whether there are marks from training, which are too many to list.
_LEADING, _TRAINED = 0, 1


class SliceStore(Store):
    """The layout is in `kernels.skipgram`. Sessions update the rows at once and without locks (Hogwild)."""

    def __init__(self, spec: StoreSpec, index: int, shared: bool = False, descriptor: int | None = None) -> None:
        """A trainer gives the `descriptor` of a `shared` store's memory, and then has the same rows and progress."""
        super().__init__()
        self.spec = spec
        slices = spec.slices
        columns = slice_columns(slices.dim, spec.partitions, index)
        self.ship_seconds = slices.ship_seconds
        self._columns = len(columns)
        self._share = slices.dim, columns
        # A history grows by the whole gradient's squared length over 128, as far as this slice's columns tell it.
        # So a step is as long at any dimension, and with any slicing.
        self._gain = np.float32(slices.dim / len(columns) / 128)
        layout: Layout = {
            "rows": (np.float32, (slices.nodes, 2, whole_lines(len(columns)))),
            "history": (np.float32, (slices.nodes, 2)),
            "changed": (np.bool_, (slices.nodes,)),
            "flags": (np.bool_, (2,)),
        }
        self.memory = Memory({**layout, **LAYOUT}, shared, descriptor)
        self._rows, self._history, self.changed, self._flags = (self.memory.arrays[name] for name in layout)
        self.arrays = {"rows": self._rows, "history": self._history}
        self._progress = Progress(self.memory.arrays)
        self._lane_locks: dict[int, threading.Lock] = {}  # all of a lane's sessions go to one process
        if descriptor is None:
            # The bound is 8 / dim at 128 dimensions, and gives rows the same starting length at any other.
            skipgram.initialise(self._rows, slices.seed, columns.start, len(columns), (0.5 / slices.dim) ** 0.5)
            self._history[:] = FIRST_HISTORY

    @property
    def leading(self) -> bool:
        return bool(self._flags[_LEADING])

    def set_leading(self, leading: bool) -> None:
        self._flags[_LEADING] = leading

    @contextmanager
    def session(self, opening: pb.OpenSession) -> Iterator[int]:
        """Count a session while it is open. Gives the number of its lane's walks that are trained already."""
        require(0 < opening.window <= MAX_WINDOW, f"the window is 1 to {MAX_WINDOW}")
        require(opening.range_size > 0 and NEGATIVES % opening.range_size == 0, f"a range divides {NEGATIVES} rows")
        require(0 <= opening.lane < MAX_LANES, f"lanes are numbered 0 to {MAX_LANES - 1}")
        with self._lane_lock(opening):
            self._progress.begin(opening.round)
            self._progress.count_session(opening.lane, 1)
            position = self._progress.position(opening.round, opening.lane)
        try:
            yield position
        finally:
            with self._lane_lock(opening):
                self._progress.count_session(opening.lane, -1)

    def _lane_lock(self, opening: pb.OpenSession) -> threading.Lock:
        return self._lane_locks.setdefault(opening.lane, threading.Lock())

    def dots(self, opening: pb.OpenSession, request: pb.Batch) -> tuple[AnyBatch, pb.TrainReply]:
        """The checked batch, for the session to keep, and this slice's part of its dot products."""
        nodes = len(self._rows)
        if request.HasField("softmax"):
            kept = check_softmax(request, nodes)
            cosines, squares = ranking.cosines(self._rows, self._history, *kept[1:])
            return kept, pb.TrainReply(dots=cosines.tobytes(), squares=squares.tobytes())
        if request.targets:
            edges = check_edges(opening, request, nodes, *self._share)
            dots, scales = line.dots(self._rows, *edges[1:])
            return edges, pb.TrainReply(dots=dots.tobytes(), scales=scales.tobytes())
        batch = check_walks(opening, request, nodes)
        dots, scales = skipgram.dots(self._rows, self._history, *batch[1:], opening.window)
        return batch, pb.TrainReply(dots=dots.tobytes(), scales=scales.tobytes())

    def adjust(self, opening: pb.OpenSession, batch: AnyBatch, update: pb.Update) -> None:
        """Train on a kept batch."""
        train = self._training(opening, batch, update)
        with self._lane_lock(opening):
            if self._is_next(opening, batch):
                train()
                self._advance(opening, batch, update.loss)

    def train(self, opening: pb.OpenSession, request: pb.Batch) -> pb.TrainReply:
        """Train on a batch that has its rate, with no worker between the products and the update."""
        require(self.spec.partitions == 1, "only a slice that holds every column takes a batch with a `rate`")
        require(not request.targets, "a batch of edges takes no `rate`")
        state = (self._rows, self._history)
        steps = (self._gain, np.float32(request.rate))
        batch: WalkBatch | SoftmaxBatch
        if request.HasField("softmax"):
            temperature = request.softmax.temperature
            require(temperature >= np.float32(LEAST_TEMPERATURE), f"the temperature is {LEAST_TEMPERATURE} or more")
            batch = check_softmax(request, len(self._rows))
            arguments: tuple[Any, ...] = (*state, *batch[1:], temperature, *steps)
            train = partial(ranking.train, *arguments)
        else:
            batch = check_walks(opening, request, len(self._rows))
            train = partial(skipgram.train, *state, *batch[1:], opening.window, *steps, np.float32(opening.decay))
        with self._lane_lock(opening):
            if not self._is_next(opening, batch):
                return pb.TrainReply()
            loss, weight = train()
            self._advance(opening, batch, loss / weight if weight else 0)
        return pb.TrainReply(loss=loss, weight=weight)

    def _is_next(self, opening: pb.OpenSession, batch: AnyBatch) -> bool:
        """It is not if another attempt at the same task got there first."""
        return batch.position >= self._progress.position(opening.round, opening.lane)

    def _advance(self, opening: pb.OpenSession, batch: AnyBatch, loss: float) -> None:
        """Move the lane's position last: a shipment reads it first, and so never claims a batch that it lacks."""
        # No lock spans the processes, so the flag is raised before and after: a shipment may lower it meanwhile.
        self._flags[_TRAINED] = self.changed[batch.tokens] = self.changed[batch.negatives] = True
        self._flags[_TRAINED] = True
        end = batch.position + len(batch.lengths)
        self._progress.advance(opening.round, opening.lane, end, batch.tokens.size, loss)

    def _training(self, opening: pb.OpenSession, batch: AnyBatch, update: pb.Update) -> Callable[[], None]:
        """Check the update, and return the call of the batch's kernel."""
        state = (self._rows, self._history)
        rate = np.float32(update.rate)
        decay = np.float32(opening.decay)
        if isinstance(batch, SoftmaxBatch):
            arguments: tuple[Any, ...] = (*state, *batch[1:], *check_errors(batch, update), self._gain, rate)
            return partial(ranking.adjust, *arguments)
        slots = EDGE_SLOTS if isinstance(batch, EdgeBatch) else NEGATIVES + 2 * opening.window
        logits = unpack(update.logits, np.uint8, "logits", batch.tokens.shape[-1] * slots)
        if isinstance(batch, EdgeBatch):
            return partial(line.adjust, *state, *batch[1:], logits, self._gain, rate, decay)
        return partial(skipgram.adjust, *state, *batch[1:], opening.window, logits, self._gain, rate, decay)

    def take_changed(self) -> np.ndarray:
        if self._flags[_TRAINED]:
            self._flags[_TRAINED] = False
            self._marked = [np.flatnonzero(self.changed)]
        return super().take_changed()

    def read(self, request: pb.RowsRequest) -> pb.Rows:
        nodes = unpack_indexes(request.nodes, np.int32, "nodes", len(self._rows))
        require(len(nodes) * 8 * (self._columns + 1) <= MAX_MESSAGE_BYTES // 2, "too many rows for one reply")
        return pb.Rows(
            values=pack(self._rows[nodes, :, : self._columns], np.float32), history=self._history[nodes].tobytes()
        )

    def write(self, request: pb.Rows) -> None:
        nodes, history = self._check_write(request)
        values = unpack(request.values, np.float32, "values")
        wanted = len(nodes) * (2 - request.only_u - request.only_v) * self._columns
        require(values.size in (0, wanted), f"`values` has {values.nbytes} bytes, which is not {wanted} values")
        self._write(request, nodes, values.reshape(len(nodes), -1, self._columns) if values.size else None, history)

    def _check_write(self, request: pb.Rows) -> tuple[np.ndarray, np.ndarray]:
        nodes = unpack_indexes(request.nodes, np.int32, "nodes", len(self._rows))
        history = unpack(request.history, np.float32, "history", len(nodes) * 2)
        require((history > 0).all(), "a history is a positive number")
        require(not (request.only_u and request.only_v), "a write cannot have both `only_u` and `only_v`")
        return nodes, history.reshape(-1, 2)

    def _write(self, request: pb.Rows, nodes: np.ndarray, values: np.ndarray | None, history: np.ndarray) -> None:
        with self.lock:
            self._progress.admit(request.stage, request.closes)
            if values is not None:
                products.scatter(self._rows, nodes, int(request.only_v), values)
            self._history.view(np.int64)[nodes, 0] = history.view(np.int64)[:, 0]  # a node's two at once
            self.mark_changed(nodes)

    def multiply(self, request: pb.Product) -> pb.Sums:
        neighbours = unpack_indexes(request.neighbours, np.int32, "neighbours", len(self._rows))
        counts = unpack_indexes(request.counts, np.int32, "counts", len(neighbours) + 1)
        require(counts.sum(dtype=np.int64) == len(neighbours), "`counts` does not add up to the number of neighbours")
        require(len(counts) * 4 * self._rows.shape[2] <= MAX_MESSAGE_BYTES // 2, "too many lists for one reply")
        weights = unpack(request.weights, np.float32, "weights", len(neighbours))
        lists = counts, neighbours, weights, np.float32(request.u), np.float32(request.v)
        return pb.Sums(values=products.multiply(self._rows, lists)[:, : self._columns].tobytes())

    def propagate(self, request: pb.Propagation, graph: GraphStore) -> pb.Sums:
        require(self.spec.partitions == 1, "only a slice that holds every column can mix its rows")
        require(request.rows.only_u or request.rows.only_v, "a propagation writes `only_u` or `only_v`")
        mixing = unpack(request.mixing, np.float32, "mixing", self._columns**2).reshape(self._columns, -1)
        nodes, history = self._check_write(request.rows)
        factors = np.float32(not request.reads_v), np.float32(request.reads_v)
        propagator = products.Propagator(self._rows, mixing)
        for part in blocks(len(nodes), 8 * self._rows.shape[2]):  # so that its rows stay in the cache
            rows = propagator((*graph.whole_lists(nodes[part], len(self._rows)), *factors))
            self._write(request.rows, nodes[part], rows[:, None], history[part])
        return pb.Sums(values=propagator.gram().tobytes())

    def progress(self) -> pb.SliceProgress:
        return self._progress.message()

    def summary(self) -> bytes:
        return self.progress().SerializeToString()

    def restore_summary(self, summary: bytes) -> None:
        self._progress.restore(parse_summary(pb.SliceProgress, summary))
