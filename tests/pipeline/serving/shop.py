"""A ranking run of a made-up shop, stored as a real one is but built on arrays, and its catalogue."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from psembed.pipeline.ranges.workers import WITH_GRAPH, Census
from psembed.pipeline.recommend import Features, Log
from psembed.pipeline.recommend.histories import LogSurvey
from psembed.pipeline.recommend.network import fixed_order
from psembed.pipeline.recommend.stored import Ranker, StoredRanker, target_table
from psembed.pipeline.recommend.targets import ProfileLayout, SideBuilder
from psembed.runs.layout import describe
from psembed.runs.manifest import Manifest, Weighting
from psembed.runs.storage import DiskLocation
from tests.pipeline.recommend.logs import RECIPE, workers_of
from tests.pipeline.serving.test_loaded import REPORT
from tests.stored_runs import MANIFEST, unit

USERS, SHELVES, DIM = 300, 6, 8
WEIGHTING = Weighting(roles={"view": "context", "buy": "target"})
HOSTILE = [
    "<img src=x onerror=window.harmed=1>",
    '"><script>window.harmed=1</script>',
    "'; ${window.harmed=1} &amp; %s",
    "\u202eevil \U0001f4a5",
    "W" * 300,
]


def catalogue_of(items):
    """The last item of the run is not in it, and some cells are empty. NA is a country."""
    random = np.random.default_rng(1)
    table = pd.DataFrame(
        {
            "id": [f"i{n}" for n in range(items)],
            "name": [f"Item {n}" for n in range(items)],
            "brand": random.choice(["acme", "bolt", "NA", "dune", ""], items, p=[0.5, 0.25, 0.1, 0.1, 0.05]),
            "shelf": np.arange(items) % SHELVES,
            "price": np.where(random.random(items) < 0.1, np.nan, random.integers(1, 40, items) / 2),
            "in_stock": random.random(items) < 0.7,
            "added": [f"2024-01-{day:02} 12:00:00" for day in random.integers(1, 29, items)],
            "tags": [json.dumps(random.choice(["red", "eco", "big"], n % 3, False).tolist()) for n in range(items)],
        }
    )
    return table[:-1]


def store_shop(out, items):
    """The run `n0`, in two ranges. The users `u0`, `u1`... keep to one shelf of the items `i0`, `i1`..."""
    random = np.random.default_rng(0)
    users = np.r_[np.arange(USERS), np.arange(items) % USERS, random.integers(USERS, size=8 * USERS)]
    taken = (random.random(len(users)) ** 2 * (items // SHELVES)).astype(int) * SHELVES + users % SHELVES
    taken[USERS : USERS + items] = np.arange(items)
    events = pd.DataFrame({"src": items + users, "dst": taken, "time": 1.7e9 + 600 * random.permutation(len(users))})
    events["event"] = random.choice(["view", "buy"], len(events))
    directions = random.normal(size=(SHELVES, DIM - 1))[np.r_[np.arange(items), np.arange(USERS)] % SHELVES]
    directions = unit(directions + random.normal(0, 0.4, directions.shape))
    vectors = np.c_[directions, np.r_[random.random(items) / 5, np.ones(USERS)]].astype(np.float32)

    workers = workers_of(events, ranges=2)
    layout = ProfileLayout((DIM - 1,))
    log = LogSurvey.of(workers, Log.of("two-sided", WEIGHTING)).log
    builder = SideBuilder(RECIPE, log, Census.of(workers)).prepared(workers)
    ids = [f"i{n}" for n in range(items)] + [f"u{n}" for n in range(USERS)]
    keys = pa.table({"id": ids, "type": ["item"] * items + ["user"] * USERS})
    folder = out / "runs/n0"

    def write(part):
        own = keys.take(part.indexes)
        counts = {name: part.nodes[name].cast(pa.int32()) for name in ("index", "outward", "inward")}
        marks = {name: part.nodes[name] for name in ("is_source", "retained")}
        tables = {
            "nodes": pa.table(counts | {"id": own["id"], "type": own["type"]} | marks),
            "graph": part.rows.replace_schema_metadata(),
            "embeddings": own.append_column("vector", pa.array(list(vectors[part.indexes]))),
            "state": own,
            "targets": target_table(*builder.build(part, layout, lambda _, at: [directions[part.indexes[at]]])),
        }
        for name, table in tables.items():
            (folder / name).mkdir(parents=True, exist_ok=True)
            pq.write_table(table, folder / name / f"part-{part.number:05}-0.parquet")

    workers.map(write, WITH_GRAPH)
    place = DiskLocation(folder)
    StoredRanker.of(Ranker(RECIPE, log, layout, fixed_order(Features(log)))).save(place / "ranker.json")
    (folder / "report.json").write_text(json.dumps(REPORT | {"training": {"two_sided": True}}))
    graph = {"bounds": workers.bounds.tolist(), "nodes": len(ids), "types": {"item": items, "user": USERS}}
    graph |= {"directed": False, "two_sided": True, "weighting": WEIGHTING}
    facts = {"format": 4, "run_id": "n0", "nodes": len(ids), "dim": DIM, "typed": True, "metric": "dot", "graph": graph}
    facts |= {"previous": None, "refreshes": 0, "backfill": False, "data_time_from": "edges", "inference": "softmax"}
    facts |= {"config": {"algorithm": "ranking"}, "files": describe(place)}
    Manifest(**MANIFEST | facts).save(place / "manifest.json")
    (out / "LATEST").write_text("n0\n")
    return out
