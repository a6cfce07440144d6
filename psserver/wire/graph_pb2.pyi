from psembed.psserver.wire import tier_pb2 as _tier_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Degrees(_message.Message):
    __slots__ = ("route", "nodes", "degrees", "sinks")
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    DEGREES_FIELD_NUMBER: _ClassVar[int]
    SINKS_FIELD_NUMBER: _ClassVar[int]
    route: _tier_pb2.Route
    nodes: bytes
    degrees: bytes
    sinks: bytes
    def __init__(self, route: _Optional[_Union[_tier_pb2.Route, _Mapping]] = ..., nodes: _Optional[bytes] = ..., degrees: _Optional[bytes] = ..., sinks: _Optional[bytes] = ...) -> None: ...

class Entries(_message.Message):
    __slots__ = ("route", "nodes", "starts", "counts", "neighbours", "weights", "times")
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    NEIGHBOURS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    TIMES_FIELD_NUMBER: _ClassVar[int]
    route: _tier_pb2.Route
    nodes: bytes
    starts: bytes
    counts: bytes
    neighbours: bytes
    weights: bytes
    times: bytes
    def __init__(self, route: _Optional[_Union[_tier_pb2.Route, _Mapping]] = ..., nodes: _Optional[bytes] = ..., starts: _Optional[bytes] = ..., counts: _Optional[bytes] = ..., neighbours: _Optional[bytes] = ..., weights: _Optional[bytes] = ..., times: _Optional[bytes] = ...) -> None: ...

class GraphCount(_message.Message):
    __slots__ = ("nodes", "entries")
    NODES_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    nodes: int
    entries: int
    def __init__(self, nodes: _Optional[int] = ..., entries: _Optional[int] = ...) -> None: ...

class StepRequest(_message.Message):
    __slots__ = ("seed", "first_walk", "draw", "p", "q", "queries", "type_bounds", "more_steps")
    SEED_FIELD_NUMBER: _ClassVar[int]
    FIRST_WALK_FIELD_NUMBER: _ClassVar[int]
    DRAW_FIELD_NUMBER: _ClassVar[int]
    P_FIELD_NUMBER: _ClassVar[int]
    Q_FIELD_NUMBER: _ClassVar[int]
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    TYPE_BOUNDS_FIELD_NUMBER: _ClassVar[int]
    MORE_STEPS_FIELD_NUMBER: _ClassVar[int]
    seed: int
    first_walk: int
    draw: int
    p: float
    q: float
    queries: _containers.RepeatedCompositeFieldContainer[Queries]
    type_bounds: bytes
    more_steps: int
    def __init__(self, seed: _Optional[int] = ..., first_walk: _Optional[int] = ..., draw: _Optional[int] = ..., p: _Optional[float] = ..., q: _Optional[float] = ..., queries: _Optional[_Iterable[_Union[Queries, _Mapping]]] = ..., type_bounds: _Optional[bytes] = ..., more_steps: _Optional[int] = ...) -> None: ...

class Queries(_message.Message):
    __slots__ = ("route", "nodes", "walkers", "previous", "draws", "sources", "targets", "types", "after")
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    WALKERS_FIELD_NUMBER: _ClassVar[int]
    PREVIOUS_FIELD_NUMBER: _ClassVar[int]
    DRAWS_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    TYPES_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    route: _tier_pb2.Route
    nodes: bytes
    walkers: bytes
    previous: bytes
    draws: bytes
    sources: bytes
    targets: bytes
    types: bytes
    after: bytes
    def __init__(self, route: _Optional[_Union[_tier_pb2.Route, _Mapping]] = ..., nodes: _Optional[bytes] = ..., walkers: _Optional[bytes] = ..., previous: _Optional[bytes] = ..., draws: _Optional[bytes] = ..., sources: _Optional[bytes] = ..., targets: _Optional[bytes] = ..., types: _Optional[bytes] = ..., after: _Optional[bytes] = ...) -> None: ...

class StepReply(_message.Message):
    __slots__ = ("answers",)
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    answers: _containers.RepeatedCompositeFieldContainer[Answers]
    def __init__(self, answers: _Optional[_Iterable[_Union[Answers, _Mapping]]] = ...) -> None: ...

class Answers(_message.Message):
    __slots__ = ("nodes", "unsure", "exists", "times")
    NODES_FIELD_NUMBER: _ClassVar[int]
    UNSURE_FIELD_NUMBER: _ClassVar[int]
    EXISTS_FIELD_NUMBER: _ClassVar[int]
    TIMES_FIELD_NUMBER: _ClassVar[int]
    nodes: bytes
    unsure: bytes
    exists: bytes
    times: bytes
    def __init__(self, nodes: _Optional[bytes] = ..., unsure: _Optional[bytes] = ..., exists: _Optional[bytes] = ..., times: _Optional[bytes] = ...) -> None: ...

class ListsRequest(_message.Message):
    __slots__ = ("route", "nodes", "first")
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    route: _tier_pb2.Route
    nodes: bytes
    first: int
    def __init__(self, route: _Optional[_Union[_tier_pb2.Route, _Mapping]] = ..., nodes: _Optional[bytes] = ..., first: _Optional[int] = ...) -> None: ...

class Lists(_message.Message):
    __slots__ = ("counts", "neighbours", "shares", "more")
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    NEIGHBOURS_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    counts: bytes
    neighbours: bytes
    shares: bytes
    more: bool
    def __init__(self, counts: _Optional[bytes] = ..., neighbours: _Optional[bytes] = ..., shares: _Optional[bytes] = ..., more: bool = ...) -> None: ...
