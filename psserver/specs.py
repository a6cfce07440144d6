"""The shapes, sizes and limits of stores, on which clients, the coordinator and servers agree."""

from collections import Counter
from collections.abc import Callable, Iterable

from psembed.errors import InputError, require
from psembed.psserver.wire.tier_pb2 import SlicesSpec, Store, StoreSpec

MAX_NODES = 2**31 - 16  # indexes are int32, with room for a range of negatives to run past the end
MAX_DIM = 4096
MAX_WINDOW = 128
MAX_PIECE = 1024  # tokens of a walk that train together
MAX_PARTITIONS = 4096
MAX_REPLICAS = 5
MAX_TABLE_WIDTH = 2**16
MAX_TABLE_WORKERS = 4096
MAX_WALKERS = 2**16  # in one Step request
BLOCK_BYTES = 2 << 20  # what senders cut their messages to
BLOCK_ENTRIES = BLOCK_BYTES // 8  # of adjacency lists, with their weights
MAX_MESSAGE_BYTES = 16 << 20
MAX_SHIPMENT_BYTES = 2 << 30

LOOPBACK = "127.0.0.1"
SERVER_THREADS = 256
DEAD_AFTER_SECONDS = 6.0  # of silence, before the coordinator gives up on a server

NEGATIVES = 32  # shared by the tokens of a walk
EDGE_SLOTS = NEGATIVES + 1  # the dot products of one of LINE's edges
STEPS_PER_LOGIT = 12  # a one-byte logit spans about -10.6 .. 10.6
FIRST_HISTORY = 0.3
_LINE = 16  # floats in a cache line
DRAWS = _LINE  # of a softmax's negatives, that a source's step moves


def whole_lines(columns: int) -> int:
    """The width to which a slice pads its rows."""
    return -(-columns // _LINE) * _LINE


def softmax_bytes(sources: int, pieces: int, targets: int, negatives: int) -> int:
    """Of a slice's messages, both ways, for one batch of a softmax."""
    return sources * (negatives + targets + 2 * DRAWS) + 20 * (sources * (1 + targets) + pieces * negatives)


def default_slices(dim: int, servers: int) -> int:
    """One a server, but few and wide: traffic grows with the slices, and a narrow one wastes its cache lines."""
    return min(servers, 8, whole_lines(dim) // _LINE)


def slices_spec(
    nodes: int,
    dim: int,
    servers: int,
    replicas: int,
    ship_seconds: float = 5.0,
    seed: int = 0,
    slices: int | None = None,
) -> StoreSpec:
    """Of a store of U and V. Without `slices`, it has the usual number for so many servers."""
    shape = SlicesSpec(nodes=nodes, dim=dim, seed=seed, ship_seconds=ship_seconds)
    return StoreSpec(partitions=slices or default_slices(dim, servers), replicas=replicas, slices=shape)


def mixes_rows(slices: StoreSpec) -> bool:
    """Whether one slice has every column, and a square matrix of them fits a message."""
    return slices.partitions == 1 and 4 * slices.slices.dim**2 <= BLOCK_BYTES


def slice_columns(dim: int, slices: int, index: int) -> range:
    """Slices are cut between cache lines where there are enough of those, so that little is padding."""
    unit = _LINE if whole_lines(dim) // _LINE >= slices else 1
    units = -(-dim // unit)
    first, end = (min(dim, -(-units * k // slices) * unit) for k in (index, index + 1))
    return range(first, end)


def graph_rows(nodes: int, partitions: int, index: int) -> int:
    return len(range(index, nodes, partitions))


def table_keys(keys: int, partitions: int, index: int) -> range:
    return range(keys * index // partitions, keys * (index + 1) // partitions)


def _graph_bytes(spec: StoreSpec, index: int) -> int:
    graph = spec.graph
    require(0 < graph.nodes <= MAX_NODES, f"a graph has 1 to {MAX_NODES:,} nodes, not {graph.nodes:,}")
    require(graph.entries >= graph.nodes, "a graph has at least one entry a node")
    require(0 <= graph.listed <= MAX_NODES, f"lists name up to {MAX_NODES:,} nodes, not {graph.listed:,}")
    rows = graph_rows(graph.nodes, spec.partitions, index)
    return rows * 9 + graph.entries * (4 + 8 * graph.weighted + 8 * graph.timed) // spec.partitions


def _slice_bytes(spec: StoreSpec, index: int) -> int:
    slices = spec.slices
    require(0 < slices.nodes <= MAX_NODES, f"slices hold 1 to {MAX_NODES:,} nodes, not {slices.nodes:,}")
    require(0 < slices.dim <= MAX_DIM, f"vectors have 1 to {MAX_DIM} dimensions, not {slices.dim}")
    require(spec.partitions <= slices.dim, f"{slices.dim} dimensions cannot be cut into {spec.partitions} slices")
    require(0 < slices.ship_seconds <= 86400, "slices ship their changes at least once a day")
    width = whole_lines(len(slice_columns(slices.dim, spec.partitions, index)))
    return slices.nodes * (2 * 4 * width + 2 * 4 + 1)  # U and V, their histories, and a mark of change


def _table_bytes(spec: StoreSpec, index: int) -> int:
    table = spec.table
    require(spec.partitions <= table.keys, f"{table.keys:,} keys cannot be cut into {spec.partitions} partitions")
    require(table.keys <= MAX_NODES * spec.partitions, f"a table's partition has at most {MAX_NODES:,} keys")
    require(0 < table.width <= MAX_TABLE_WIDTH, f"a table is 1 to {MAX_TABLE_WIDTH:,} wide, not {table.width:,}")
    require(0 <= table.state_width <= MAX_TABLE_WIDTH, f"a table's state is 0 to {MAX_TABLE_WIDTH:,} wide")
    require(0 < table.workers <= MAX_TABLE_WORKERS, f"a table has 1 to {MAX_TABLE_WORKERS:,} workers")
    require(table.staleness >= 0, "staleness is 0 or more")
    require(0 < table.patience_seconds <= 86400, "patience is more than 0 seconds, and at most a day")
    require(table.ByteSize() <= 4096, "the update function's name and parameters are too long")
    return len(table_keys(table.keys, spec.partitions, index)) * (4 * (table.width + table.state_width) + 1)


_SIZES: dict[str, Callable[[StoreSpec, int], int]] = {
    "graph": _graph_bytes,
    "slices": _slice_bytes,
    "table": _table_bytes,
}


def partition_bytes(spec: StoreSpec) -> list[int]:
    """The size of one copy of each partition. Refuses a spec that no server could hold."""
    require(0 < spec.partitions <= MAX_PARTITIONS, f"a store has 1 to {MAX_PARTITIONS} partitions")
    require(0 < spec.replicas <= MAX_REPLICAS, f"a partition has 1 to {MAX_REPLICAS} copies")
    kind = spec.WhichOneof("kind")
    if kind is None:
        raise InputError("the store's spec names no kind of store")
    return [_SIZES[kind](spec, index) for index in range(spec.partitions)]


def bytes_by_server(stores: Iterable[Store]) -> Counter[str]:
    """The size of the copies that each server holds or is being given."""
    held: Counter[str] = Counter()
    for store in stores:
        for placement, size in zip(store.partitions, partition_bytes(store.spec), strict=True):
            held.update({copy.server: size for copy in (*placement.copies, *placement.joining)})
    return held
