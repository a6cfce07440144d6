"""A lane of LINE, whose tokens are the two ends of one edge after another."""

from dataclasses import dataclass

import numpy as np

from psembed.learning.lanes import Pieces
from psembed.learning.skipgram.lane import LOSS_SAMPLE, Lane, summed_logits
from psembed.learning.skipgram.loss import LossWatch
from psembed.psserver.arrays import pack
from psembed.psserver.kernels.allreduce import NEGATIVE_LOSS, POSITIVE_LOSS
from psembed.psserver.specs import EDGE_SLOTS
from psembed.psserver.wire import slices_pb2 as pb


def decay_for(mean_degree: float) -> float:
    """Decay removes all that is weaker than itself, and chance structure weakens with the root of the degree."""
    return min(0.15, 0.4 / mean_degree**0.5)


@dataclass(frozen=True)
class EdgeLane(Lane):
    first_order_columns: int

    def _message(self, batch: Pieces) -> pb.Batch:
        message = super()._message(Pieces(batch.position, batch.tokens[::2], batch.lengths // 2))
        message.targets, message.first_order_columns = pack(batch.tokens[1::2], np.int32), self.first_order_columns
        return message

    def _update(self, batch: Pieces, replies: list[pb.TrainReply], progress: float, watch: LossWatch) -> pb.Update:
        logits = summed_logits(replies, batch.lengths // 2, EDGE_SLOTS)
        sample = logits.reshape(-1, EDGE_SLOTS)[::LOSS_SAMPLE]
        total = POSITIVE_LOSS[sample[:, -1]].sum() + NEGATIVE_LOSS[sample[:, :-1]].mean(axis=1).sum()
        loss = watch.add(progress, total, 2 * len(sample))
        return pb.Update(logits=logits.tobytes(), rate=self.schedule.rate_at(progress), loss=loss)
