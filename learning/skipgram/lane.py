"""A lane of skip-gram: walks and ranges of negatives out, partial products in, logits out."""

from dataclasses import dataclass

import numpy as np

from psembed.learning.lanes import BaseLane, Pieces
from psembed.learning.skipgram.loss import LossWatch, diverged
from psembed.learning.skipgram.schedule import Schedule
from psembed.psserver.arrays import pack
from psembed.psserver.kernels import allreduce
from psembed.psserver.wire import slices_pb2 as pb

LOSS_SAMPLE = 16  # the loss is measured on one walk in this many


@dataclass(frozen=True)
class Lane(BaseLane[Schedule]):
    def _opening(self) -> pb.OpenSession:
        opening = pb.OpenSession(round=self.round, lane=self.number, window=self.schedule.window)
        opening.range_size, opening.decay = self.schedule.recipe.range_size, self.schedule.recipe.decay
        return opening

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
