"""Skip-gram without Spark: its recipe, its schedule, its loss, and the lanes that train it.

A lane is one worker's share of a round: batches go out to the slices, partial products come in, and updates go out.
A slice that has every column needs only the batches.
docs/training.md and docs/refresh.md give the reasons for the recipe's constants.
"""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from typing import ClassVar, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from psembed.errors import DivergedError, TryAgainError
from psembed.psserver.arrays import pack
from psembed.psserver.client import Routes, Tier
from psembed.psserver.client.slices import Session
from psembed.psserver.kernels import skipgram
from psembed.psserver.kernels.skipgram import LOSS_SAMPLE, NEGATIVE_LOSS, POSITIVE_LOSS, draw_ranges, sum_parts
from psembed.psserver.specs import BLOCK_BYTES, EDGE_SLOTS, FIRST_HISTORY, NEGATIVES, STEPS_PER_LOGIT
from psembed.psserver.wire import slices_pb2 as pb

MAX_HUBS = 100_000
BUCKETS = 512

POINTS = 50  # of the curve
UNTRAINED = math.log(2)  # the loss of a pair whose dot product is 0
# Noise, and graphs with nothing to learn, keep the loss near its start; only a clear excess that lasts is divergence.
TOLERATED = 1.15 * UNTRAINED
PATIENCE = 50

# These go as one to a slice that has every column, where no token is in flight. It would refuse more of the largest.
WHOLE_BATCHES = 4

_SIGMOID = (1 / (1 + np.exp(-np.arange(256).astype(np.int8) / STEPS_PER_LOGIT))).astype(np.float32)


@dataclass(frozen=True)
class SkipGramRecipe:
    rate: float = 0.2  # at the start, unless the user gives one
    last_rate_share: float = 0.01
    decay: float = 0.022  # for each unit of context weight: 0.13 for a token with a full window of 10
    noise_power: float = 0.75  # negatives are drawn by their frequency to this power
    range_size: int = 8  # adjacent rows that are drawn as negatives together
    in_flight_share: float = 1e-3  # of the run's tokens

    # The published vectors.
    smoothed_length: float = 3.0  # about that of trained vectors; a linear model's usual penalty is too strong for 1
    smoothed_v: float = 0.25  # V's weight beside U's; in full, it costs link prediction on a bipartite graph

    # A warm refresh.
    warm_rate: float = 0.7  # of a cold run's learning rate
    least_walks: float = 0.11  # as a share of a cold run's; the nodes' mean need adds to it
    most_triples: float = 0.08  # as a share of a cold run's tokens
    forgotten: float = 0.2  # of each Adagrad history, so that steps do not shrink refresh after refresh
    unchanged: float = 0.1  # the distance between a node's old and new mean of neighbours that counts as no change
    replaced: float = 0.6  # and the one that counts as a full change; unrelated means are at about 1
    unmeasured_change: float = 0.2  # of a node whose edges differ, where the previous run stored no mean
    release_walks: float = 0.03  # as a share of a cold run's, after a trial; a warm one makes that many fewer

    # Compiled into the servers' kernels, and only recorded here.
    negatives: int = field(default=NEGATIVES, init=False)
    steps_per_logit: int = field(default=STEPS_PER_LOGIT, init=False)
    steps_per_walk: int = field(default=1, init=False)  # of a node, however often it occurs there
    first_history: float = field(default=FIRST_HISTORY, init=False)


@dataclass(frozen=True)
class TemporalRecipe(SkipGramRecipe):
    token_share: float = 0.5  # to make, of the tokens that the walks would have if none ended early


def bucket_bounds(type_sizes: list[int]) -> np.ndarray:
    """Cut each type's indexes into buckets that grow geometrically. A bucket's nodes are about equally frequent."""
    starts = np.cumsum([0, *type_sizes])
    each = max(32, BUCKETS // len(type_sizes))
    cuts = [
        start + np.geomspace(1, size + 1, each).round() - 1 for start, size in zip(starts, type_sizes, strict=False)
    ]
    return np.unique(np.concatenate(cuts).astype(np.int64))


@dataclass(frozen=True)
class Profile:
    tokens: float  # expected in the whole run
    longest: int  # the tokens of the longest walk
    bounds: np.ndarray  # of the buckets
    bucket_shares: np.ndarray  # of all tokens
    hubs: np.ndarray  # the most frequent nodes
    hub_shares: np.ndarray

    @classmethod
    def from_sample(cls, tokens: np.ndarray, lengths: np.ndarray, walks: int, type_sizes: list[int]) -> "Profile":
        """From a sample of a run of `walks` walks that start equally often from every node.

        A sample sees what degrees do not: the traps of a directed graph, and the effects of p and q.
        """
        bounds = bucket_bounds(type_sizes)
        nodes, counts = np.unique(tokens, return_counts=True)
        in_buckets = np.bincount(np.searchsorted(bounds, nodes, "right") - 1, counts, len(bounds) - 1)
        in_buckets = np.maximum(in_buckets, np.diff(bounds) * len(lengths) / bounds[-1])
        top = np.argsort(-counts, kind="stable")[:MAX_HUBS]
        shares = in_buckets / in_buckets.sum()
        return cls(walks * lengths.mean(), int(lengths.max()), bounds, shares, nodes[top], counts[top] / len(tokens))

    def noise_shares(self, power: float) -> np.ndarray:
        """The buckets' cumulative probability when a node is drawn by its frequency ** power."""
        sizes = np.diff(self.bounds)
        weights = sizes * (self.bucket_shares / sizes) ** power
        return np.cumsum(weights) / weights.sum()

    def damping(self, in_flight: int) -> tuple[np.ndarray, np.ndarray]:
        """The hubs and their starting histories.

        A row that is in flight f times takes f steps before it sees the result of one. Starting its history
        (f / 2) ** 2 times higher keeps their sum at about the size of two.
        """
        factors = (self.hub_shares * in_flight / 2) ** 2
        return self.hubs[factors > 1], np.repeat(FIRST_HISTORY * factors[factors > 1, None], 2, axis=1)


def piece_length(window: int) -> int:
    """Longer walks train in pieces, since a piece shares one set of negatives and one scale for its products."""
    return max(128, 8 * window)


def piece_counts(lengths: np.ndarray, window: int) -> np.ndarray:
    return -(-lengths // piece_length(window))


def cut_into_pieces(lengths: np.ndarray, window: int) -> np.ndarray:
    """The lengths after each walk is cut into the fewest pieces, of equal length to within one."""
    counts = piece_counts(lengths, window)
    whole, parts = np.repeat(lengths, counts), np.repeat(counts, counts)
    return whole // parts + (np.arange(len(whole)) - np.repeat(np.cumsum(counts) - counts, counts) < whole % parts)


@dataclass(frozen=True)
class Schedule:
    recipe: SkipGramRecipe
    window: int
    rate: float
    seed: int
    in_flight: int  # the budget of tokens that all workers together may have between products and update
    longest_piece: int
    noise_bounds: np.ndarray
    noise_shares: np.ndarray

    @classmethod
    def derive(
        cls, recipe: SkipGramRecipe, profile: Profile, window: int, rate: float, seed: int, workers: int
    ) -> "Schedule":
        window = min(window, profile.longest - 1)
        longest = min(profile.longest, piece_length(window))
        in_flight = max(longest, min(int(profile.tokens * recipe.in_flight_share), workers * _largest_batch(window)))
        return cls(
            recipe, window, rate, seed, in_flight, longest, profile.bounds, profile.noise_shares(recipe.noise_power)
        )

    @property
    def slots(self) -> int:
        """The dot products of a token."""
        return NEGATIVES + 2 * self.window

    def lanes(self, workers: int) -> int:
        """As many of the workers as the budget has a walk for."""
        return min(workers, self.in_flight // self.longest_piece)

    def batch_tokens(self, lanes: int) -> int:
        return min(self.in_flight // lanes, _largest_batch(self.window))

    def rate_at(self, progress: float) -> float:
        return self.rate * max(self.recipe.last_rate_share, 1 - progress)


def _largest_batch(window: int) -> int:
    return BLOCK_BYTES // (NEGATIVES + 2 * window)


def diverged(cause: str) -> DivergedError:
    return DivergedError(f"training diverged: {cause}; lower --learning-rate")


def empty_curve() -> np.ndarray:
    """For each stretch of the run, the float64 sums of the pairs' losses and of their weights. Curves add up."""
    return np.zeros((POINTS, 2))


def mean_losses(curve: np.ndarray) -> list[float]:
    return [round(float(total / weight), 5) for total, weight in curve if weight]


class LossWatch:
    """Follows one lane's loss."""

    def __init__(self, tolerated: float = TOLERATED) -> None:
        self.curve = empty_curve()
        self._tolerated = tolerated
        self._recent: deque[float] = deque(maxlen=PATIENCE)

    def add(self, progress: float, total: float, weight: float) -> float:
        """Record a batch, and return its mean."""
        self.curve[min(POINTS - 1, int(progress * POINTS))] += total, weight
        self._recent.append(total / weight)
        if len(self._recent) == PATIENCE:
            self.check()
        return total / weight

    def check(self) -> None:
        mean = sum(self._recent) / max(1, len(self._recent))
        if mean > self._tolerated:
            raise diverged(f"the loss stays at {mean:.2f}, above the {UNTRAINED:.2f} at which it starts")


class Pieces(NamedTuple):
    """Consecutive pieces: walks, or parts of long ones. A piece has the same position in every attempt at a lane."""

    position: int
    tokens: np.ndarray
    lengths: np.ndarray


# Gives a lane's pieces, in runs that are always the same, from the run that holds a position on.
Feed = Callable[[int], Iterator[Pieces]]
LossCurve = np.ndarray  # as `skipgram.loss.empty_curve` makes it


def one_ahead(runs: Iterator[Pieces]) -> Generator[Pieces, None, None]:
    """Make the next run on another thread while the caller trains on this one, so that its session never idles."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(lambda: next(runs, None))
        while (run := coming.result()) is not None:
            coming = thread.submit(lambda: next(runs, None))
            yield run


def _batches(runs: Iterator[Pieces], start: int, size: int) -> Iterator[Pieces]:
    """From the position `start` on, with up to `size` tokens or a single piece each."""
    for run in runs:
        ends = np.r_[0, np.cumsum(run.lengths)]
        first = max(0, start - run.position)
        while first < len(run.lengths):
            last = max(first + 1, int(np.searchsorted(ends, ends[first] + size, "right")) - 1)
            yield Pieces(run.position + first, run.tokens[ends[first] : ends[last]], run.lengths[first:last])
            first = last


class Pace(Protocol):
    """What rounds and lanes ask of an objective's schedule."""

    @property
    def in_flight(self) -> int:
        """The budget of tokens that all workers together may have between products and update."""

    def lanes(self, workers: int) -> int: ...

    def batch_tokens(self, lanes: int) -> int: ...

    def rate_at(self, progress: float) -> float: ...


P = TypeVar("P", bound=Pace)


@dataclass(frozen=True)
class BaseLane(ABC, Generic[P]):
    """A subclass is an objective: it says what to send the slices, and how to answer their products."""

    store: str
    schedule: P
    round: int
    rounds: int
    number: int
    lanes: int
    # A store takes rounds in rising order only, so those of a second training go on from the first one's numbers.
    first_round: int = field(default=0, kw_only=True)

    # Whether a slice that has every column knows how to answer its own products.
    leaves_update: ClassVar[bool] = True

    def train(self, tier: Tier, feed: Feed, end: int) -> LossCurve:
        """Train on the feed's pieces, whose positions are below `end`.

        After a failover or in a retried task, this goes on from the slice that is furthest behind. The others skip
        what they have trained, so a replica that took over makes up the updates that it had missed. The lane ends only
        when every replica has its updates, since nothing would make them up later.
        """
        watch = self._watch()
        size = self.schedule.batch_tokens(self.lanes)
        whole = self.leaves_update and tier.routes(self.store).store.spec.partitions == 1
        reached = 0

        def attempt(routes: Routes) -> bool:
            nonlocal reached
            before = reached
            update = None
            try:
                position = session.connect(routes)
                with closing(one_ahead(feed(position))) as runs:
                    for batch in _batches(runs, position, size * WHOLE_BATCHES if whole else size):
                        progress = (self.round + batch.position / end) / self.rounds
                        if whole:
                            self._train_whole(session, batch, progress, watch)
                        else:
                            replies = session.exchange(update, self._message(batch))
                            update = self._update(batch, replies, progress, watch)
                        reached = max(reached, batch.position + len(batch.lengths))
                session.exchange(update, None)
                session.flush(routes)
            except TryAgainError:
                if reached == before:
                    raise
                return False  # it got somewhere, so the time-out starts afresh
            return True

        opening = self._opening()
        opening.round += self.first_round
        with Session(tier, opening) as session:
            while not tier.retrying(self.store, attempt):
                tier.refresh()
        watch.check()
        return watch.curve

    def _train_whole(self, session: Session, batch: Pieces, progress: float, watch: LossWatch) -> None:
        message = self._message(batch)
        message.rate = self.schedule.rate_at(progress)
        (reply,) = session.exchange(None, message)
        if math.isnan(reply.loss):
            raise diverged("dot products are no longer finite")
        if reply.weight:
            watch.add(progress, reply.loss, reply.weight)

    def _watch(self) -> LossWatch:
        return LossWatch()

    @abstractmethod
    def _opening(self) -> pb.OpenSession: ...

    @abstractmethod
    def _message(self, batch: Pieces) -> pb.Batch: ...

    @abstractmethod
    def _update(self, batch: Pieces, replies: list[pb.TrainReply], progress: float, watch: LossWatch) -> pb.Update: ...


@dataclass(frozen=True)
class Lane(BaseLane[Schedule]):
    def _opening(self) -> pb.OpenSession:
        opening = pb.OpenSession(round=self.round, lane=self.number, window=self.schedule.window)
        opening.range_size = self.schedule.recipe.range_size
        opening.decay = self.schedule.recipe.decay
        return opening

    def _message(self, batch: Pieces) -> pb.Batch:
        schedule = self.schedule
        draws = (self.round << 16 | self.number) << 28
        ranges = draw_ranges(
            schedule.seed,
            draws + batch.position,
            len(batch.lengths),
            schedule.recipe.range_size,
            schedule.noise_bounds,
            schedule.noise_shares,
        )
        tokens = pack(batch.tokens, np.int32)
        lengths = pack(batch.lengths, np.uint16)
        return pb.Batch(position=batch.position, tokens=tokens, lengths=lengths, ranges=ranges.tobytes())

    def _update(self, batch: Pieces, replies: list[pb.TrainReply], progress: float, watch: LossWatch) -> pb.Update:
        logits = summed_logits(replies, batch.lengths, self.schedule.slots)
        loss = watch.add(progress, *skipgram.loss(logits, batch.lengths, self.schedule.window, LOSS_SAMPLE))
        return pb.Update(logits=logits.tobytes(), rate=self.schedule.rate_at(progress), loss=loss)


def summed_logits(replies: list[pb.TrainReply], lengths: np.ndarray, slots: int) -> np.ndarray:
    """The allreduce. The result is int8, viewed as uint8."""
    size = int(lengths.sum()) * slots
    parts = [
        (np.frombuffer(reply.dots, np.int8, size), np.frombuffer(reply.scales, np.float32, len(lengths)))
        for reply in replies
    ]
    if not all(np.isfinite(scales).all() for _, scales in parts):
        raise diverged("dot products are no longer finite")
    return sum_parts(parts, lengths, slots)


def decay_for(mean_degree: float) -> float:
    """Decay removes all that is weaker than itself, and chance structure weakens with the root of the degree."""
    return min(0.15, 0.4 / mean_degree**0.5)


@dataclass(frozen=True)
class EdgeLane(Lane):
    first_order_columns: int

    leaves_update = False

    def _message(self, batch: Pieces) -> pb.Batch:
        message = super()._message(Pieces(batch.position, batch.tokens[::2], batch.lengths // 2))
        message.targets = pack(batch.tokens[1::2], np.int32)
        message.first_order_columns = self.first_order_columns
        return message

    def _update(self, batch: Pieces, replies: list[pb.TrainReply], progress: float, watch: LossWatch) -> pb.Update:
        logits = summed_logits(replies, batch.lengths // 2, EDGE_SLOTS)
        sample = logits.reshape(-1, EDGE_SLOTS)[::LOSS_SAMPLE]
        total = POSITIVE_LOSS[sample[:, -1]].sum() + NEGATIVE_LOSS[sample[:, :-1]].mean(axis=1).sum()
        loss = watch.add(progress, total, 2 * len(sample))
        return pb.Update(logits=logits.tobytes(), rate=self.schedule.rate_at(progress), loss=loss)


@dataclass(frozen=True)
class TypedLane(Lane):
    type_sizes: tuple[int, ...]

    leaves_update = False

    def noise(self, batch: Pieces) -> tuple[np.ndarray, np.ndarray]:
        """The type and the first row of each range, as [piece, range]."""
        schedule = self.schedule
        bounds = np.cumsum([0, *self.type_sizes])
        size = schedule.recipe.range_size
        random = np.random.default_rng([schedule.seed, self.round, self.number, batch.position])
        tokens, buckets, rows = random.random((3, len(batch.lengths), NEGATIVES // size))
        picked = (np.cumsum(batch.lengths) - batch.lengths)[:, None] + (tokens * batch.lengths[:, None]).astype(int)
        kinds = self._types(batch.tokens[picked])
        shares = np.r_[0, schedule.noise_shares]
        edges = schedule.noise_bounds
        first, end = (np.searchsorted(edges, bounds[kinds + side]) for side in (0, 1))
        point = shares[first] + buckets * (shares[end] - shares[first])
        bucket = (np.searchsorted(shares, point, "right") - 1).clip(first, end - 1)
        row = edges[bucket] + (rows * np.diff(edges)[bucket]).astype(int)
        aligned = np.minimum(row - (row - bounds[kinds]) % size, bounds[kinds + 1] - size)
        return kinds, np.maximum(aligned, bounds[kinds])

    def weights(self, batch: Pieces) -> np.ndarray:
        """Of each negative, as [token, negative]. They average 1 over the draws."""
        piece = np.repeat(np.arange(len(batch.lengths)), batch.lengths)
        size = self.schedule.recipe.range_size
        own = self._types(batch.tokens)
        drawn = self.noise(batch)[0][piece]
        near = np.zeros(drawn.shape, np.float32)
        reach = np.zeros((len(own), 1), np.float32)
        for d in range(1, self.schedule.window + 1):
            weight = (piece[d:] == piece[:-d])[:, None] / np.float32(d)
            for token, context in (slice(d, None), slice(-d)), (slice(-d), slice(d, None)):
                near[token] += weight * (drawn[token] == own[context, None])
                reach[token] += weight
        chance = np.add.reduceat(drawn == own[:, None], np.cumsum(batch.lengths) - batch.lengths, dtype=int)
        rows = np.minimum(self.type_sizes, size)[drawn][:, :, None]  # a small type fills only part of a range
        weights = (near / reach * (batch.lengths[:, None] / chance)[piece])[:, :, None] * size / rows
        return (weights.astype(np.float32) * (np.arange(size) < rows)).reshape(-1, NEGATIVES)

    def _types(self, nodes: np.ndarray) -> np.ndarray:
        return np.searchsorted(np.cumsum(self.type_sizes), nodes, "right")

    def _message(self, batch: Pieces) -> pb.Batch:
        message = super()._message(batch)
        message.ranges = pack(self.noise(batch)[1], np.int32)
        return message

    def _update(self, batch: Pieces, replies: list[pb.TrainReply], progress: float, watch: LossWatch) -> pb.Update:
        update = super()._update(batch, replies, progress, watch)
        logits = np.frombuffer(update.logits, np.uint8).copy()
        sizes = [NEGATIVES, 2 * self.schedule.window]
        negative = np.repeat(np.tile([True, False], len(batch.lengths)), np.outer(batch.lengths, sizes).ravel())
        errors = (_SIGMOID[logits[negative]] * self.weights(batch).ravel()).clip(_SIGMOID[-127], _SIGMOID[127])
        logits[negative] = np.rint(np.log(errors / (1 - errors)) * STEPS_PER_LOGIT).astype(np.int8).view(np.uint8)
        update.logits = logits.tobytes()
        return update
