from psembed.psserver.wire import tier_pb2 as _tier_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class TrainRequest(_message.Message):
    __slots__ = ("open", "update", "batch")
    OPEN_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    open: OpenSession
    update: Update
    batch: Batch
    def __init__(self, open: _Optional[_Union[OpenSession, _Mapping]] = ..., update: _Optional[_Union[Update, _Mapping]] = ..., batch: _Optional[_Union[Batch, _Mapping]] = ...) -> None: ...

class OpenSession(_message.Message):
    __slots__ = ("route", "round", "lane", "window", "range_size", "decay")
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    LANE_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    RANGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    DECAY_FIELD_NUMBER: _ClassVar[int]
    route: _tier_pb2.Route
    round: int
    lane: int
    window: int
    range_size: int
    decay: float
    def __init__(self, route: _Optional[_Union[_tier_pb2.Route, _Mapping]] = ..., round: _Optional[int] = ..., lane: _Optional[int] = ..., window: _Optional[int] = ..., range_size: _Optional[int] = ..., decay: _Optional[float] = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ("position", "tokens", "lengths", "ranges", "targets", "first_order_columns", "softmax", "rate")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    RANGES_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    FIRST_ORDER_COLUMNS_FIELD_NUMBER: _ClassVar[int]
    SOFTMAX_FIELD_NUMBER: _ClassVar[int]
    RATE_FIELD_NUMBER: _ClassVar[int]
    position: int
    tokens: bytes
    lengths: bytes
    ranges: bytes
    targets: bytes
    first_order_columns: int
    softmax: Softmax
    rate: float
    def __init__(self, position: _Optional[int] = ..., tokens: _Optional[bytes] = ..., lengths: _Optional[bytes] = ..., ranges: _Optional[bytes] = ..., targets: _Optional[bytes] = ..., first_order_columns: _Optional[int] = ..., softmax: _Optional[_Union[Softmax, _Mapping]] = ..., rate: _Optional[float] = ...) -> None: ...

class Softmax(_message.Message):
    __slots__ = ("targets", "negatives", "temperature")
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    NEGATIVES_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    targets: int
    negatives: int
    temperature: float
    def __init__(self, targets: _Optional[int] = ..., negatives: _Optional[int] = ..., temperature: _Optional[float] = ...) -> None: ...

class Update(_message.Message):
    __slots__ = ("logits", "rate", "loss", "errors", "factors")
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    RATE_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    FACTORS_FIELD_NUMBER: _ClassVar[int]
    logits: bytes
    rate: float
    loss: float
    errors: bytes
    factors: bytes
    def __init__(self, logits: _Optional[bytes] = ..., rate: _Optional[float] = ..., loss: _Optional[float] = ..., errors: _Optional[bytes] = ..., factors: _Optional[bytes] = ...) -> None: ...

class TrainReply(_message.Message):
    __slots__ = ("dots", "scales", "position", "squares", "loss", "weight")
    DOTS_FIELD_NUMBER: _ClassVar[int]
    SCALES_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    SQUARES_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    dots: bytes
    scales: bytes
    position: int
    squares: bytes
    loss: float
    weight: float
    def __init__(self, dots: _Optional[bytes] = ..., scales: _Optional[bytes] = ..., position: _Optional[int] = ..., squares: _Optional[bytes] = ..., loss: _Optional[float] = ..., weight: _Optional[float] = ...) -> None: ...

class RowsRequest(_message.Message):
    __slots__ = ("route", "nodes")
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    route: _tier_pb2.Route
    nodes: bytes
    def __init__(self, route: _Optional[_Union[_tier_pb2.Route, _Mapping]] = ..., nodes: _Optional[bytes] = ...) -> None: ...

class Rows(_message.Message):
    __slots__ = ("route", "nodes", "values", "history", "only_v", "only_u", "stage", "closes")
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    ONLY_V_FIELD_NUMBER: _ClassVar[int]
    ONLY_U_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    CLOSES_FIELD_NUMBER: _ClassVar[int]
    route: _tier_pb2.Route
    nodes: bytes
    values: bytes
    history: bytes
    only_v: bool
    only_u: bool
    stage: int
    closes: int
    def __init__(self, route: _Optional[_Union[_tier_pb2.Route, _Mapping]] = ..., nodes: _Optional[bytes] = ..., values: _Optional[bytes] = ..., history: _Optional[bytes] = ..., only_v: bool = ..., only_u: bool = ..., stage: _Optional[int] = ..., closes: _Optional[int] = ...) -> None: ...

class SliceProgress(_message.Message):
    __slots__ = ("round", "positions", "loss", "peak_sessions", "tokens", "closed")
    class PositionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    ROUND_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    PEAK_SESSIONS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    CLOSED_FIELD_NUMBER: _ClassVar[int]
    round: int
    positions: _containers.ScalarMap[int, int]
    loss: float
    peak_sessions: int
    tokens: int
    closed: int
    def __init__(self, round: _Optional[int] = ..., positions: _Optional[_Mapping[int, int]] = ..., loss: _Optional[float] = ..., peak_sessions: _Optional[int] = ..., tokens: _Optional[int] = ..., closed: _Optional[int] = ...) -> None: ...

class Product(_message.Message):
    __slots__ = ("route", "counts", "neighbours", "weights", "u", "v")
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    NEIGHBOURS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    U_FIELD_NUMBER: _ClassVar[int]
    V_FIELD_NUMBER: _ClassVar[int]
    route: _tier_pb2.Route
    counts: bytes
    neighbours: bytes
    weights: bytes
    u: float
    v: float
    def __init__(self, route: _Optional[_Union[_tier_pb2.Route, _Mapping]] = ..., counts: _Optional[bytes] = ..., neighbours: _Optional[bytes] = ..., weights: _Optional[bytes] = ..., u: _Optional[float] = ..., v: _Optional[float] = ...) -> None: ...

class Propagation(_message.Message):
    __slots__ = ("route", "graph", "mixing", "rows", "reads_v")
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    MIXING_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    READS_V_FIELD_NUMBER: _ClassVar[int]
    route: _tier_pb2.Route
    graph: _tier_pb2.Route
    mixing: bytes
    rows: Rows
    reads_v: bool
    def __init__(self, route: _Optional[_Union[_tier_pb2.Route, _Mapping]] = ..., graph: _Optional[_Union[_tier_pb2.Route, _Mapping]] = ..., mixing: _Optional[bytes] = ..., rows: _Optional[_Union[Rows, _Mapping]] = ..., reads_v: bool = ...) -> None: ...

class Sums(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: bytes
    def __init__(self, values: _Optional[bytes] = ...) -> None: ...
