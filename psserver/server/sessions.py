"""The RPC `Train`, which each of a server's processes offers."""

import threading
from collections.abc import Callable, Iterator

from psembed.errors import InputError, TryAgainError, require
from psembed.psserver.stores.slices import SliceStore
from psembed.psserver.wire.slices_pb2 import TrainReply, TrainRequest
from psembed.psserver.wire.tier_pb2 import Route

Train = Callable[[Iterator[TrainRequest]], Iterator[TrainReply]]


def train_method(find: Callable[[Route], SliceStore], long_calls: threading.Semaphore) -> Train:
    """A session holds a thread for minutes, so it must take one of `long_calls`, which leave threads for the rest."""

    def session(requests: Iterator[TrainRequest]) -> Iterator[TrainReply]:
        opening = next(requests, TrainRequest()).open
        require(opening.HasField("route"), "a session begins with `open`")
        store, kept = find(opening.route), None
        with store.session(opening) as position:
            yield TrainReply(position=position)
            for request in requests:
                if not store.leading:
                    raise TryAgainError(f"partition {opening.route.partition} of {opening.route.store} has moved")
                if request.HasField("update"):
                    if kept is None:
                        raise InputError("logits came with no batch kept")
                    store.adjust(opening, kept, request.update)
                kept, reply = None, TrainReply()
                if request.HasField("batch"):
                    kept, reply = store.dots(opening, request.batch)
                yield reply

    def train(requests: Iterator[TrainRequest]) -> Iterator[TrainReply]:
        if not long_calls.acquire(blocking=False):
            raise TryAgainError("the server has no thread free for another session; raise its --threads")
        try:
            yield from session(requests)
        finally:
            long_calls.release()

    return train
