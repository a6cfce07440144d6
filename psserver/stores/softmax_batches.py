"""A slice's side of a sampled softmax: checking a batch, and the errors that the worker sends for it."""

from typing import NamedTuple

import numpy as np

from psembed.errors import require
from psembed.psserver.arrays import unpack, unpack_indexes
from psembed.psserver.kernels.simd import LINE
from psembed.psserver.specs import MAX_MESSAGE_BYTES, MAX_PIECE, softmax_bytes
from psembed.psserver.wire import slices_pb2 as pb

MAX_TARGETS, MAX_NEGATIVES = 64, 1024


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
    lengths = unpack_indexes(request.lengths, np.uint16, "lengths", MAX_PIECE + 1)
    require(len(lengths) and lengths.all(), "a batch has at least one piece, and a piece at least one source")
    require(0 <= request.position < 2**62, "the batch's position is out of range")
    require(not (request.ranges or request.targets), "a batch for a softmax has all its nodes in `tokens`")
    sources, each, count = int(lengths.sum()), request.softmax.targets, request.softmax.negatives
    require(0 < each <= MAX_TARGETS, f"a source has 1 to {MAX_TARGETS} targets")
    require(0 < count <= MAX_NEGATIVES and not count % LINE, f"negatives come in {LINE}s, up to {MAX_NEGATIVES}")
    require(softmax_bytes(sources, len(lengths), each, count) <= MAX_MESSAGE_BYTES // 2, "the batch is too large")
    tokens = unpack_indexes(request.tokens, np.int32, "tokens", nodes, sources * (1 + each) + len(lengths) * count)
    return SoftmaxBatch(request.position, tokens, lengths, each, count)


def check_errors(batch: SoftmaxBatch, update: pb.Update) -> tuple[np.ndarray, np.ndarray]:
    errors = unpack(update.errors, np.uint8, "errors", int(batch.lengths.sum()) * batch.shared)
    factors = unpack(update.factors, np.float32, "factors", 3 * len(batch.nodes))
    require(np.isfinite(factors).all(), "a factor is not a finite number")
    return errors, factors.reshape(3, -1)
