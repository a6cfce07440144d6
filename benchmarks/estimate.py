"""The cost of a default run on a billion nodes, extrapolated linearly from the sections `scale` and `slices`."""

from benchmarks.cells import Tables, cell
from benchmarks.suite import Results
from benchmarks.tools import Task
from psembed.psserver.specs import partition_bytes
from psembed.psserver.wire.tier_pb2 import SlicesSpec, StoreSpec

NODES, EDGES, SLICES = 10**9, 10**11, 8
TOKENS = NODES * Task().walks * Task().length
MEASURED_CORES, CORES_EACH, LINK_GBITS = 2, 32, 25
HOUR, GB, TB = 3600, 1e9, 1e12


def tables(scale: Results, slices: Results) -> Tables:
    large, two, eight = scale.get("large"), slices.get("generated/2"), slices.get(f"generated/{SLICES}")
    if not (large and two and eight):
        return {}
    two, eight, stages = two["slices"], eight["slices"], large["stages"]
    overhead = (large["server_bytes"] - large["idle_server_bytes"]) / large["array_bytes"]
    shape = SlicesSpec(nodes=NODES, dim=Task().dim, ship_seconds=5)
    vectors = partition_bytes(StoreSpec(partitions=SLICES, replicas=1, slices=shape))
    graph = 9 * NODES + 2 * 4 * EDGES
    narrowing = eight["loopback_seconds"] / two["loopback_seconds"]
    training = MEASURED_CORES * stages["train"] / large["tokens"] * TOKENS * narrowing / HOUR
    in_spark = MEASURED_CORES * (large["command_seconds"] - stages["train"]) / large["edges"] * EDGES / HOUR
    traffic = eight["bytes"] / eight["tokens"] * TOKENS
    on_link = traffic / SLICES / 2 * 8 / (LINK_GBITS * GB) / HOUR
    cores = SLICES * CORES_EACH
    rows = [
        ["Memory of each slice", cell(max(vectors) * overhead / GB, ",.0f", "GB"), "Its arrays, plus overhead"],
        ["Memory of the graph", cell(graph * overhead / GB, ",.0f", "GB"), "Likewise, over any number of servers"],
        ["All stages but training", cell(round(in_spark, -1), ",.0f", "core-hours"), "Measured time per edge"],
        [
            "Walks and training",
            cell(round(training, -1), ",.0f", "core-hours"),
            f"Measured time per token, times {narrowing:.1f} for {SLICES} slices instead of 2",
        ],
        [f"The same on {cores} cores", cell(training / cores, ".1f", "hours"), "If all cores stay busy"],
        ["Training's traffic", cell(round(traffic / TB, -1), ",.0f", "TB"), f"Bytes per token on {SLICES} servers"],
        [f"A slice's link, at {LINK_GBITS} Gbit/s", cell(on_link, ".1f", "hours"), "Its traffic, half each way"],
        ["A slice's process, at 1 GB/s", cell(traffic / SLICES / GB / HOUR, ".0f", "hours"), "Its traffic, both ways"],
    ]
    return {"estimate": [["Need", "Estimate", "Basis"], *rows]}
