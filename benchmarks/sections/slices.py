"""Column slices against pulling and pushing rows: bytes, and time on loopback and at 1 Gbit/s."""

from benchmarks.baselines.rows import row_servers
from benchmarks.cells import Tables, cell, ratio
from benchmarks.commands import probe
from benchmarks.standing import standing_job
from benchmarks.suite import Figures, Results, Suite
from benchmarks.workload import LARGE, Workload, save_large

SERVERS = 2, 4, 8
SMALL = {"blogcatalog": "BlogCatalog", "slashdot": "Slashdot"}


def measure(suite: Suite) -> None:
    for servers in suite.size(SERVERS, [2]):
        suite.time(f"generated/{servers}", _on_links, suite, servers)
    for name in SMALL:
        suite.measure(f"{name}/2", _bytes, suite, name)


def _on_links(suite: Suite, servers: int) -> Figures:
    return probe("link", save_large(suite.work, suite.size(LARGE, 2000)), servers)


def _bytes(suite: Suite, name: str) -> Figures:
    workload = Workload.on(suite.graph(name).by_degree(), 4000)
    with standing_job() as job, row_servers(2, workload) as rows:
        moved = {
            "slices": workload.train_slices(workload.new_slices(job, 2), workload.schedule()),
            "rows": rows.train(workload, workload.schedule()),
        }
    return {way: {"bytes": count, "tokens": workload.walks.size} for way, count in moved.items()}


def tables(results: Results) -> Tables:
    moved = [["Graph", "Servers", "Bytes per token: rows", "Slices", "Slices / rows"]]
    speeds = [["Thousands of tokens per second", "Loopback: rows", "Slices", "1 Gbit/s: rows", "Slices"]]
    for case, run in sorted(results.items(), key=lambda item: item[0].startswith("generated")):
        (name, servers), ways = case.split("/"), (run["rows"], run["slices"])
        theirs, ours = (way["bytes"] / way["tokens"] for way in ways)
        title = SMALL.get(name, "A million nodes")
        moved.append([title, servers, cell(theirs, ",.0f"), cell(ours, ",.0f"), ratio(ours, theirs, ".3f")])
        if name not in SMALL:
            rates = (way["tokens"] / way[f"{link}_seconds"] for link in ("loopback", "limited") for way in ways)
            speeds.append([f"{servers} servers", *(cell(rate / 1000, ",.0f") for rate in rates)])
    return {"slices-bytes": moved, "slices-speed": speeds}
