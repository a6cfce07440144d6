"""A slice's side of LINE: checking a batch of edges, and which of the slice's columns each piece trains."""

from typing import NamedTuple

import numpy as np

from psembed.errors import require
from psembed.psserver.arrays import unpack_indexes
from psembed.psserver.kernels.line import U, V
from psembed.psserver.specs import EDGE_SLOTS, MAX_MESSAGE_BYTES, MAX_PIECE, NEGATIVES
from psembed.psserver.wire import slices_pb2 as pb


class EdgeBatch(NamedTuple):
    """The layout is in `kernels.line`."""

    position: int
    tokens: np.ndarray  # the edges
    lengths: np.ndarray
    negatives: np.ndarray
    parts: np.ndarray


def check_edges(opening: pb.OpenSession, request: pb.Batch, nodes: int, dim: int, columns: range) -> EdgeBatch:
    lengths = unpack_indexes(request.lengths, np.uint16, "lengths", MAX_PIECE + 1)
    require(len(lengths) and lengths.all(), "a batch has at least one piece, and a piece at least one edge")
    require(0 <= request.position < 2**62, "the batch's position is out of range")
    count, size, cut = int(lengths.sum()), opening.range_size, request.first_order_columns
    require(count * EDGE_SLOTS <= MAX_MESSAGE_BYTES // 2, "the batch is too large")
    require(0 <= cut <= dim, f"`first_order_columns` is 0 to {dim}")
    ends = [unpack_indexes(getattr(request, name), np.int32, name, nodes, count) for name in ("tokens", "targets")]
    ranges = unpack_indexes(request.ranges, np.int32, "ranges", nodes, len(lengths) * NEGATIVES // size)
    negatives = (ranges[:, None] + np.arange(size, dtype=np.int32)) % np.int32(nodes)
    before = min(max(cut - columns.start, 0), len(columns))
    orders = np.array([(0, before, U)] * (cut > 0) + [(before, len(columns) - before, V)] * (cut < dim))
    parts = orders[(request.position + np.arange(len(lengths))) % len(orders)]
    return EdgeBatch(request.position, np.stack(ends), lengths, negatives.reshape(-1, NEGATIVES), parts)
