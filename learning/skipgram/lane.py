"""A lane is one worker's share of a round of training: batches out, partial products in, logits out."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from psembed.errors import TryAgainError
from psembed.learning.skipgram.loss import LossWatch, diverged
from psembed.learning.skipgram.schedule import Schedule
from psembed.psserver.arrays import pack
from psembed.psserver.client.session import Session
from psembed.psserver.client.tier import Routes, Tier
from psembed.psserver.kernels import allreduce
from psembed.psserver.wire import slices_pb2 as pb

LOSS_SAMPLE = 16  # the loss is measured on one walk in this many


class Pieces(NamedTuple):
    """Consecutive pieces: walks, or parts of long ones. A piece has the same position in every attempt at a lane."""

    position: int
    tokens: np.ndarray
    lengths: np.ndarray


# Gives a lane's pieces, in runs that are always the same, from the run that holds a position on.
Feed = Callable[[int], Iterator[Pieces]]


class LaneResult(NamedTuple):
    tokens: int
    curve: np.ndarray


@dataclass(frozen=True)
class Lane:
    """A subclass with another objective overrides `_message` and `_update`."""

    store: str
    schedule: Schedule
    round: int
    rounds: int
    number: int
    lanes: int

    def train(self, tier: Tier, feed: Feed, end: int) -> LaneResult:
        """Train on the feed's pieces, whose positions are below `end`.

        After a failover or in a retried task, this goes on from the slice that is furthest behind. The others skip
        what they have trained, so a copy that took over makes up the updates that it had missed. The lane ends only
        when every replica has its updates, since nothing would make them up later.
        """
        opening = pb.OpenSession(round=self.round, lane=self.number, window=self.schedule.window)
        opening.range_size, opening.decay = self.schedule.recipe.range_size, self.schedule.recipe.decay
        watch, reached, tokens = LossWatch(), 0, 0

        def attempt(routes: Routes) -> bool:
            nonlocal reached, tokens
            before, update = reached, None
            try:
                position = session.connect(routes)
                for batch in self._batches(feed(position), position):
                    replies = session.exchange(update, self._message(batch))
                    progress = (self.round + batch.position / end) / self.rounds
                    update = self._update(batch, replies, progress, watch)
                    if batch.position >= reached:
                        reached, tokens = batch.position + len(batch.lengths), tokens + len(batch.tokens)
                session.exchange(update, None)
                session.flush(routes)
            except TryAgainError:
                if reached == before:
                    raise
                return False  # it got somewhere, so the time-out starts afresh
            return True

        with Session(tier, opening) as session:
            while not tier.retrying(self.store, attempt):
                tier.refresh()
        watch.check()
        return LaneResult(tokens, watch.curve)

    def _batches(self, runs: Iterator[Pieces], start: int) -> Iterator[Pieces]:
        size = self.schedule.batch_tokens(self.lanes)
        for run in runs:
            ends, first = np.r_[0, np.cumsum(run.lengths)], max(0, start - run.position)
            while first < len(run.lengths):
                last = max(first + 1, int(np.searchsorted(ends, ends[first] + size, "right")) - 1)
                yield Pieces(run.position + first, run.tokens[ends[first] : ends[last]], run.lengths[first:last])
                first = last

    def _message(self, batch: Pieces) -> pb.Batch:
        schedule, draws = self.schedule, (self.round << 16 | self.number) << 28
        ranges = allreduce.draw_ranges(
            schedule.seed,
            draws + batch.position,
            len(batch.lengths),
            schedule.recipe.range_size,
            schedule.noise_bounds,
            schedule.noise_shares,
        )
        tokens, lengths = pack(batch.tokens, np.int32), pack(batch.lengths, np.uint16)
        return pb.Batch(position=batch.position, tokens=tokens, lengths=lengths, ranges=ranges.tobytes())

    def _update(self, batch: Pieces, replies: list[pb.TrainReply], progress: float, watch: LossWatch) -> pb.Update:
        logits = summed_logits(replies, batch.lengths, self.schedule.slots)
        loss = watch.add(progress, *allreduce.loss(logits, batch.lengths, self.schedule.window, LOSS_SAMPLE))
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
    return allreduce.sum_parts(parts, lengths, slots)
