"""Small logs as the tables of a stored graph, for the functions that need no Spark."""

import numpy as np
import pandas as pd
import pyarrow as pa

from psembed.pipeline.ranges.workers import WITH_GRAPH, Census, LocalWorkers
from psembed.pipeline.recommend import Recipe
from psembed.pipeline.recommend.histories import Events, Histories, LogSurvey, rows_of
from psembed.pipeline.recommend.ranker import Describer, Offer
from psembed.pipeline.recommend.search import EVERY_NODE
from psembed.pipeline.recommend.targets import ProfileLayout, SideBuilder, TargetSide

RECIPE = Recipe()


def rows_of_log(events):
    """`events` has `src` and `dst` as indexes, and perhaps `time`, `event`, `weight` and `held_out`."""
    events = events if "held_out" in events else events.assign(held_out=False)
    both = [events.assign(mirror=False), events.assign(src=events.dst, dst=events.src, mirror=True)]
    rows = pd.concat(both).astype({"src": "int32", "dst": "int32"}).sort_values(["src", "dst"], kind="stable")
    return pa.Table.from_pandas(rows, preserve_index=False)


def workers_of(events, ranges=1):
    count = max(events.src.max(), events.dst.max()) + 1
    pairs = events.drop_duplicates(["src", "dst"])
    nodes = pa.table(
        {
            "index": np.arange(count, dtype=np.int32),
            "id": np.arange(count),
            "outward": np.bincount(pairs.src, minlength=count),
            "inward": np.bincount(pairs.dst, minlength=count),
            "is_source": np.bincount(pairs.src, minlength=count) > 0,
            "retained": np.zeros(count, bool),
        }
    )
    tables = {"nodes": nodes, "graph": rows_of_log(events)}
    bounds = np.linspace(0, count, ranges + 1).astype(int)

    def read(number, table, columns):
        first, stop = np.searchsorted(
            tables[table].column(0 if table == "nodes" else "src"), bounds[number : number + 2]
        )
        return tables[table][first:stop]

    return LocalWorkers(bounds, read, 1)


def describer_of(events, known, vectors, ranges=1, recipe=RECIPE):
    workers, layout = workers_of(events, ranges), ProfileLayout(vectors.shape[1:])
    log = LogSurvey.of(workers, known).log
    builder = SideBuilder(recipe, log, Census.of(workers))
    leaders = builder.leaders(workers, builder.are_targets)
    shared = builder.shared(workers, layout, lambda part, positions: [vectors[part.indexes[positions]]], WITH_GRAPH)
    with shared.open() as side:
        return Describer(
            recipe, log, layout, TargetSide(*side), Offer(EVERY_NODE, leaders.popular(1000), leaders.new(0))
        )


def histories_of(events, sources, log):
    sources = np.asarray(sources, np.int32)
    return Histories.of(sources, Events.own(*rows_of(rows_of_log(events), sources), log), log)
