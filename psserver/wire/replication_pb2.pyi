from psembed.psserver.wire import tier_pb2 as _tier_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Sender(_message.Message):
    __slots__ = ("route", "epoch", "serial", "number", "parts")
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    SERIAL_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    route: _tier_pb2.Route
    epoch: int
    serial: int
    number: int
    parts: int
    def __init__(self, route: _Optional[_Union[_tier_pb2.Route, _Mapping]] = ..., epoch: _Optional[int] = ..., serial: _Optional[int] = ..., number: _Optional[int] = ..., parts: _Optional[int] = ...) -> None: ...

class Block(_message.Message):
    __slots__ = ("array", "rows", "first_row", "data")
    ARRAY_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    array: str
    rows: bytes
    first_row: int
    data: bytes
    def __init__(self, array: _Optional[str] = ..., rows: _Optional[bytes] = ..., first_row: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class Shipment(_message.Message):
    __slots__ = ("sender", "summary", "block")
    SENDER_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    sender: Sender
    summary: bytes
    block: Block
    def __init__(self, sender: _Optional[_Union[Sender, _Mapping]] = ..., summary: _Optional[bytes] = ..., block: _Optional[_Union[Block, _Mapping]] = ...) -> None: ...
