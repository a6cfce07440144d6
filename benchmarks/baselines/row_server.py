"""A classic parameter server, which holds whole rows: `python -m benchmarks.baselines.row_server ROWS DIM HOST`.

It uses psembed's gRPC options and messages, but validates nothing. A row is a vector, then its Adagrad accumulator.
"""

import sys

import numpy as np

from psembed.psserver.access import OPEN
from psembed.psserver.serving import Endpoint, Service
from psembed.psserver.specs import FIRST_HISTORY, LOOPBACK
from psembed.psserver.wire import slices_pb2 as pb
from psembed.psserver.wire.tier_pb2 import Empty


def serve(rows: int, dim: int, host: str = LOOPBACK) -> Service:
    table = np.random.default_rng(0).random((rows, dim + 1), np.float32)
    table -= 0.5
    table /= 8
    table[:, -1] = FIRST_HISTORY

    def pull(request: pb.RowsRequest) -> pb.Rows:
        return pb.Rows(values=table.take(np.frombuffer(request.nodes, np.int32), axis=0).tobytes())

    def push(request: pb.Rows) -> Empty:
        table[np.frombuffer(request.nodes, np.int32)] += np.frombuffer(request.values, np.float32).reshape(-1, dim + 1)
        return Empty()

    service = Service(Endpoint(host), OPEN, threads=256)
    service.start(Slices={"ReadRows": pull, "WriteRows": push})
    return service


if __name__ == "__main__":
    serving = serve(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
    print(serving.address, flush=True)
    sys.stdin.read()  # until the parent ends
    serving.stop()
