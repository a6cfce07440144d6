"""The cost of a default run on a billion nodes, extrapolated linearly from the sections that it is given."""

from benchmarks.cells import Tables, cell
from benchmarks.suite import Results
from benchmarks.tools import Task
from psembed.psserver.launcher import CORES_PER_PROCESS
from psembed.psserver.specs import partition_bytes
from psembed.psserver.wire.tier_pb2 import SlicesSpec, StoreSpec

NODES, EDGES, SLICES = 10**9, 10**11, 8
TOKENS = NODES * Task().walks * Task().length
MEASURED_CORES, CORES_EACH, LINK_GBITS = 2, 32, 25
HOUR, GB, TB = 3600, 1e9, 1e12


def tables(scale: Results, slices: Results, process: Results, walks: Results) -> Tables:
    large, eight = scale.get("largest"), slices.get(f"generated/{SLICES}")
    narrow, walked = process.get(f"one/{Task().dim // SLICES}"), walks.get("generated")
    if not (large and eight and narrow and walked):
        return {}
    eight, stages = eight["slices"], large["stages"]
    shape = SlicesSpec(nodes=NODES, dim=Task().dim, ship_seconds=5)
    vectors = partition_bytes(StoreSpec(partitions=SLICES, replicas=1, slices=shape))
    graph = 9 * NODES + 2 * 4 * EDGES
    training = MEASURED_CORES * eight["loopback_seconds"] / eight["tokens"] * TOKENS / HOUR
    walking = MEASURED_CORES * walked["walking_seconds"] / walked["tokens"] * TOKENS / HOUR
    walk_traffic = walked["bytes"] / walked["tokens"] * TOKENS
    outside = large["seconds"] - stages["train"] - stages["export"]
    in_spark = MEASURED_CORES * outside / large["edges"] * EDGES / HOUR
    export = MEASURED_CORES * stages["export"] / large["edges"] * EDGES / HOUR
    traffic = eight["bytes"] / eight["tokens"] * TOKENS
    on_link = traffic / SLICES / 2 * 8 / (LINK_GBITS * GB) / HOUR
    cores, processes = SLICES * CORES_EACH, CORES_EACH // CORES_PER_PROCESS
    in_slices = traffic / narrow["bytes"] * narrow["cpu_seconds"] / HOUR
    under_lock = traffic / SLICES / narrow["bytes"] * narrow["locked_seconds"] / HOUR
    rows = [
        ["Memory of each slice", cell(max(vectors) / GB, ",.0f", "GB"), "Its arrays"],
        ["Memory of the graph", cell(graph / GB, ",.0f", "GB"), "Likewise, over any number of servers"],
        ["Building and storing the graph", cell(round(in_spark, -1), ",.0f", "core-hours"), "Measured time per edge"],
        ["Export", cell(round(export, -1), ",.0f", "core-hours"), "Measured time per edge, on one slice"],
        ["Walks", cell(round(walking, -1), ",.0f", "core-hours"), "Measured time per token, on two servers"],
        ["Training, without its walks", cell(round(training, -1), ",.0f", "core-hours"), "Measured time per token"],
        [f"Both on {cores} cores", cell((walking + training) / cores, ".1f", "hours"), "If all cores stay busy"],
        ["The walks' traffic", cell(walk_traffic / TB, ",.0f", "TB"), "Bytes per token"],
        ["Training's traffic", cell(round(traffic / TB, -1), ",.0f", "TB"), f"Bytes per token on {SLICES} servers"],
        [f"A slice's link, at {LINK_GBITS} Gbit/s", cell(on_link, ".1f", "hours"), "Its traffic, half each way"],
        ["The slices' own arithmetic", cell(round(in_slices, -1), ",.0f", "core-hours"), "Measured bytes a core"],
        [
            f"The interpreter's lock, with {processes} processes a slice",
            cell(under_lock / processes, ".1f", "hours"),
            f"Measured time under the lock; {under_lock:.0f} hours with one process",
        ],
    ]
    return {"estimate": [["Need", "Estimate", "Basis"], *rows]}
