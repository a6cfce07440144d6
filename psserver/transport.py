"""The one place that makes gRPC channels and servers, and turns errors into statuses and back."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message_factory import GetMessageClass

from psembed.psserver.errors import InputError, PsembedError, TierError, TryAgainError
from psembed.psserver.specs import MAX_MESSAGE_BYTES
from psembed.psserver.wire import graph_pb2, replication_pb2, slices_pb2, tables_pb2, tier_pb2

HOST = "127.0.0.1"
POLL_SECONDS = 0.5  # how often a waiting caller asks whether the wait is still worth it
METHODS: dict[str, MethodDescriptor] = {
    method.name: method
    for module in (tier_pb2, graph_pb2, slices_pb2, tables_pb2, replication_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}

_BOTH_ENDS = [
    # Senders cut their messages well below this; the default of 4 MiB would leave no room for a wide row.
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Notice a peer that vanished without closing its socket, and free the threads of its streams.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_timeout_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_CHANNEL = [
    *_BOTH_ENDS,
    ("grpc.enable_http_proxy", 0),  # a proxy meant for the internet cannot reach the tier
    ("grpc.enable_retries", 0),  # callers retry by the map; gRPC's own retries would buffer every stream
    # Find a restarted coordinator within a second, where the default backs off to two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]
_SERVER = [
    *_BOTH_ENDS,
    ("grpc.so_reuseport", 0),  # or a second process would silently share the port
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),  # accept the clients' keepalive
]
_STATUSES = {
    InputError: grpc.StatusCode.INVALID_ARGUMENT,
    TryAgainError: grpc.StatusCode.UNAVAILABLE,
    TierError: grpc.StatusCode.FAILED_PRECONDITION,
}
_PASSING = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.CANCELLED,
}


def address_of(server: str) -> str:
    """The host and port in a server's name."""
    return server.partition("/")[0]


def _kind(method: MethodDescriptor) -> str:
    return "_".join("stream" if streams else "unary" for streams in (method.client_streaming, method.server_streaming))


class Peers:
    """Channels to other processes, opened on first use, and a count of the message bytes of each method."""

    def __init__(self) -> None:
        self.traffic: Counter[str] = Counter()
        self._channels: dict[str, grpc.Channel] = {}
        self._lock = threading.Lock()

    def method(self, peer: str, name: str) -> Any:
        """The gRPC callable for a method, on a server or at an address."""
        address, method = address_of(peer), METHODS[name]
        with self._lock:
            if address not in self._channels:
                self._channels[address] = grpc.insecure_channel(address, _CHANNEL)
            channel = self._channels[address]
        parse = GetMessageClass(method.output_type).FromString

        def counted(data: bytes) -> bytes:
            with self._lock:
                self.traffic[name] += len(data)
            return data

        return getattr(channel, _kind(method))(
            f"/{method.containing_service.full_name}/{name}",
            request_serializer=lambda message: counted(message.SerializeToString()),
            response_deserializer=lambda data: parse(counted(data)),
        )

    def call(self, peer: str, name: str, request: Any, timeout: float) -> Any:
        with answers_from(peer):
            return self.method(peer, name)(request, timeout=timeout)

    def close(self) -> None:
        for channel in self._channels.values():
            channel.close()


@contextmanager
def answers_from(peer: str) -> Iterator[None]:
    """Raise a failed call's status as one of our errors, naming the peer."""
    try:
        yield
    except grpc.RpcError as error:
        code, address = error.code(), address_of(peer)
        if code == grpc.StatusCode.INVALID_ARGUMENT:
            raise InputError(error.details()) from None
        if code in (grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED):
            raise TryAgainError(f"{address} did not answer in time") from None
        raise (TryAgainError if code in _PASSING else TierError)(f"{address}: {error.details()}") from None


def await_reply(peer: str, future: grpc.Future, still_wanted: Callable[[], bool]) -> Any:
    """The result of a call, given up early if `still_wanted` turns false: a paused server never says no."""
    with answers_from(peer):
        while True:
            try:
                return future.result(POLL_SECONDS)
            except grpc.FutureTimeoutError:
                if not still_wanted():
                    future.cancel()
                    raise TryAgainError(f"{address_of(peer)} stopped answering") from None


@contextmanager
def _as_status(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except PsembedError as error:
        context.abort(next(code for kind, code in _STATUSES.items() if isinstance(error, kind)), str(error))
    except MemoryError:
        context.abort(grpc.StatusCode.FAILED_PRECONDITION, "the server is out of memory")


def _handler(method: MethodDescriptor, function: Callable[[Any], Any]) -> grpc.RpcMethodHandler:
    def unary(request: Any, context: grpc.ServicerContext) -> Any:
        with _as_status(context):
            return function(request)

    def stream(request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
        with _as_status(context):
            yield from function(request)

    return getattr(grpc, f"{_kind(method)}_rpc_method_handler")(
        stream if method.server_streaming else unary,
        request_deserializer=GetMessageClass(method.input_type).FromString,
        response_serializer=lambda message: message.SerializeToString(),
    )


def listen(port: int, threads: int) -> tuple[grpc.Server, str]:
    """A server that is bound but not started, and its address. Calls beyond `threads` are refused, not queued."""
    server = grpc.server(ThreadPoolExecutor(threads), options=_SERVER, maximum_concurrent_rpcs=threads)
    try:
        return server, f"{HOST}:{server.add_insecure_port(f'{HOST}:{port}')}"
    except RuntimeError:
        raise InputError(f"cannot listen on {HOST}:{port}; is the port in use?") from None


def start(server: grpc.Server, functions: Mapping[str, Callable[[Any], Any]]) -> None:
    """Serve each named method with a plain function from its request (or their iterator) to its reply."""
    for name, function in functions.items():
        handlers = {name: _handler(METHODS[name], function)}
        service = METHODS[name].containing_service.full_name
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
    server.start()
