from psembed.psserver.wire import tier_pb2 as _tier_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Keys(_message.Message):
    __slots__ = ("span", "list", "digest")
    class Span(_message.Message):
        __slots__ = ("first", "count")
        FIRST_FIELD_NUMBER: _ClassVar[int]
        COUNT_FIELD_NUMBER: _ClassVar[int]
        first: int
        count: int
        def __init__(self, first: _Optional[int] = ..., count: _Optional[int] = ...) -> None: ...
    SPAN_FIELD_NUMBER: _ClassVar[int]
    LIST_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    span: Keys.Span
    list: bytes
    digest: bytes
    def __init__(self, span: _Optional[_Union[Keys.Span, _Mapping]] = ..., list: _Optional[bytes] = ..., digest: _Optional[bytes] = ...) -> None: ...

class Matrix(_message.Message):
    __slots__ = ("values", "present")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    PRESENT_FIELD_NUMBER: _ClassVar[int]
    values: bytes
    present: bytes
    def __init__(self, values: _Optional[bytes] = ..., present: _Optional[bytes] = ...) -> None: ...

class Position(_message.Message):
    __slots__ = ("clock", "push", "piece")
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    PUSH_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    clock: int
    push: int
    piece: int
    def __init__(self, clock: _Optional[int] = ..., push: _Optional[int] = ..., piece: _Optional[int] = ...) -> None: ...

class PushRequest(_message.Message):
    __slots__ = ("route", "worker", "position", "keys", "update")
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    route: _tier_pb2.Route
    worker: int
    position: Position
    keys: Keys
    update: Matrix
    def __init__(self, route: _Optional[_Union[_tier_pb2.Route, _Mapping]] = ..., worker: _Optional[int] = ..., position: _Optional[_Union[Position, _Mapping]] = ..., keys: _Optional[_Union[Keys, _Mapping]] = ..., update: _Optional[_Union[Matrix, _Mapping]] = ...) -> None: ...

class PullRequest(_message.Message):
    __slots__ = ("route", "keys", "clock", "confirm", "state")
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    CONFIRM_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    route: _tier_pb2.Route
    keys: Keys
    clock: int
    confirm: bool
    state: bool
    def __init__(self, route: _Optional[_Union[_tier_pb2.Route, _Mapping]] = ..., keys: _Optional[_Union[Keys, _Mapping]] = ..., clock: _Optional[int] = ..., confirm: bool = ..., state: bool = ...) -> None: ...

class AssignRequest(_message.Message):
    __slots__ = ("route", "keys", "rows", "state")
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    route: _tier_pb2.Route
    keys: Keys
    rows: Matrix
    state: bool
    def __init__(self, route: _Optional[_Union[_tier_pb2.Route, _Mapping]] = ..., keys: _Optional[_Union[Keys, _Mapping]] = ..., rows: _Optional[_Union[Matrix, _Mapping]] = ..., state: bool = ...) -> None: ...

class ExcuseRequest(_message.Message):
    __slots__ = ("route", "worker")
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    route: _tier_pb2.Route
    worker: int
    def __init__(self, route: _Optional[_Union[_tier_pb2.Route, _Mapping]] = ..., worker: _Optional[int] = ...) -> None: ...

class TableReply(_message.Message):
    __slots__ = ("unknown_keys", "clock", "rows", "repeated")
    UNKNOWN_KEYS_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    REPEATED_FIELD_NUMBER: _ClassVar[int]
    unknown_keys: bool
    clock: int
    rows: Matrix
    repeated: bool
    def __init__(self, unknown_keys: bool = ..., clock: _Optional[int] = ..., rows: _Optional[_Union[Matrix, _Mapping]] = ..., repeated: bool = ...) -> None: ...

class VectorClock(_message.Message):
    __slots__ = ("clock", "positions", "excused")
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    EXCUSED_FIELD_NUMBER: _ClassVar[int]
    clock: int
    positions: bytes
    excused: bytes
    def __init__(self, clock: _Optional[int] = ..., positions: _Optional[bytes] = ..., excused: _Optional[bytes] = ...) -> None: ...
