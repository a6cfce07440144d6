"""A lane whose negatives are drawn within the type of the context that they stand against (metapath2vec++).

A piece shares its negatives, so each range of them is drawn within the type of one of the piece's tokens. A token then
weighs a range by its type's share of the token's contexts, over the chance of drawing that type. The slices need know
nothing of it: they are sent the logit whose sigmoid is the weighed error.
"""

from dataclasses import dataclass

import numpy as np

from psembed.learning.lanes import Pieces
from psembed.learning.skipgram.lane import Lane
from psembed.learning.skipgram.loss import LossWatch
from psembed.psserver.arrays import pack
from psembed.psserver.specs import NEGATIVES, STEPS_PER_LOGIT
from psembed.psserver.wire import slices_pb2 as pb

_SIGMOID = (1 / (1 + np.exp(-np.arange(256).astype(np.int8) / STEPS_PER_LOGIT))).astype(np.float32)


@dataclass(frozen=True)
class TypedLane(Lane):
    type_sizes: tuple[int, ...]

    def noise(self, batch: Pieces) -> tuple[np.ndarray, np.ndarray]:
        """The type and the first row of each range, as [piece, range]."""
        schedule, bounds = self.schedule, np.cumsum([0, *self.type_sizes])
        size = schedule.recipe.range_size
        random = np.random.default_rng([schedule.seed, self.round, self.number, batch.position])
        tokens, buckets, rows = random.random((3, len(batch.lengths), NEGATIVES // size))
        picked = (np.cumsum(batch.lengths) - batch.lengths)[:, None] + (tokens * batch.lengths[:, None]).astype(int)
        kinds = self._types(batch.tokens[picked])
        shares, edges = np.r_[0, schedule.noise_shares], schedule.noise_bounds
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
        own, drawn = self._types(batch.tokens), self.noise(batch)[0][piece]
        near, reach = np.zeros(drawn.shape, np.float32), np.zeros((len(own), 1), np.float32)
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
        logits, sizes = np.frombuffer(update.logits, np.uint8).copy(), [NEGATIVES, 2 * self.schedule.window]
        negative = np.repeat(np.tile([True, False], len(batch.lengths)), np.outer(batch.lengths, sizes).ravel())
        errors = (_SIGMOID[logits[negative]] * self.weights(batch).ravel()).clip(_SIGMOID[-127], _SIGMOID[127])
        logits[negative] = np.rint(np.log(errors / (1 - errors)) * STEPS_PER_LOGIT).astype(np.int8).view(np.uint8)
        update.logits = logits.tobytes()
        return update
