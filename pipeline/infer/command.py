"""`infer`: vectors for the nodes that a run lacks. `spark.py` has the same rounds for a cluster."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from psembed.errors import InputError, require
from psembed.pipeline.features import WIDTH
from psembed.pipeline.features.encoder import Cells
from psembed.pipeline.features.model import FeatureModel
from psembed.pipeline.infer import ROUNDS, NewNodes, feature_model, report_placed
from psembed.pipeline.ranges.session import Session, Sink, input_settings, later_settings
from psembed.pipeline.ranges.workers import Census, LocalWorkers, Result, Scope, Table, as_ids
from psembed.runs.graph import have_role, training_weights
from psembed.runs.manifest import Weighting
from psembed.runs.reader import RunReader
from psembed.spark_jobs.sources import SourceSettings
from psembed.spark_jobs.sources.features import load_feature_table
from psembed.spark_jobs.sources.times import Period
from psembed.spark_jobs.vectors import vector_column

NODES_AT_ONCE = 2000
_KEYS = ["id", "type"]


def infer(
    session: Session, run: RunReader, edges: Sequence[str], features: Sequence[str], given: dict[str, Any], to: Sink
) -> None:
    """`given` has the settings of the input that differ from the run's."""
    settings = later_settings(run, given)
    model = feature_model(run)
    has_edges = bool(edges or settings.table or settings.sql)
    require(has_edges or features, "give the new nodes' edges, their --features, or both")
    lacks = "is tuned" if run.manifest.command == "tune" else "was made without features"
    require(model or not features, f"{run.name} {lacks}, so it cannot use any")
    with session.workers(run) as workers:
        census = Census.of(workers)
        rows, now = session.later(workers, run, edges, given) if has_edges else (None, None)
        if rows is not None and run.manifest.graph:
            rows = workers.filtered(rows, partial(_not_negative, run.manifest.graph.weighting))
        if now is not None and (half_life := Period.of(input_settings(run, given)).half_life):
            rows = _decayed(rows, Weighting(half_life=half_life, now=now))
        if not isinstance(workers, LocalWorkers):
            from psembed.pipeline.infer.spark import infer_on_spark

            infer_on_spark(session.start(), workers, run, census, rows, features, settings, to)
            return
        named = [pa.schema(dict.fromkeys(_KEYS, pa.string())).empty_table() if rows is None else rows.select(_KEYS)]
        coded = _codes(session, workers, run, model, features, settings, named)
        nodes = (
            pa.concat_tables([*named, *(table for table, _ in coded)]).group_by(_KEYS, use_threads=False).aggregate([])
        )
        nodes = workers.indexed(nodes).filter(pc.is_null(pc.field("index"))).select(_KEYS)
        codes = np.zeros((len(nodes), WIDTH), np.float32)
        for table, matrix in coded:
            places = _places(table, nodes)
            codes[places[places >= 0]] = matrix[places >= 0]
        new_nodes = NewNodes.shared(workers, run, census)(Scope(1))
        vectors, placed = _place(new_nodes, int(workers.bounds[-1]), nodes, rows, codes)
    lost = nodes["id"].filter(~placed)
    report_placed(run, int(placed.sum()), len(lost), pc.min(lost).as_py())
    to.expect(int(placed.sum()))
    nodes = nodes.filter(placed)
    ids = as_ids(nodes["id"], census.id_type)
    columns = {"id": nodes["id"] if ids is None else ids} | ({"type": nodes["type"]} if run.typed else {})
    table = pa.table(columns | {name: vector_column(vectors[placed, n]) for n, name in enumerate(run.manifest.vectors)})
    to.take(Result(table.schema, iter([table])))


def _not_negative(weighting: Weighting, rows: pa.Table) -> np.ndarray:
    return ~have_role(rows, weighting, "negative")


def _decayed(rows: Table, weighting: Weighting) -> Table:
    if "time" not in rows.schema.names:
        return rows

    def decayed(table: pa.Table) -> pa.Table:
        others = [name for name in table.column_names if name != "weight"]
        return table.select(others).append_column("weight", pa.array(training_weights(table, weighting)))

    if isinstance(rows, pa.Table):
        return decayed(rows)
    schema = rows.drop("weight").selectExpr("*", "double(null) as weight").schema
    return rows.mapInArrow(lambda batches: (b for one in batches for b in decayed(pa.table(one)).to_batches()), schema)


def _codes(
    session: Session,
    workers: LocalWorkers,
    run: RunReader,
    model: FeatureModel,
    paths: Sequence[str],
    settings: SourceSettings,
    named: list[pa.Table],
) -> list[tuple[pa.Table, np.ndarray]]:
    """For each type in each table of features: its nodes, and their codes."""
    known = pa.concat_tables([workers.named(), *named]).group_by(_KEYS).aggregate([]) if paths else None
    usable = [kind for kind in model if kind is not None]
    found = []
    tables = dict[str | None, str]()
    for path in paths:
        table = load_feature_table(session.start, path, settings, known, usable, erased=run.erased)
        for kind in table.types:
            require(kind in model, f"{table.name} has features of {kind} nodes, and the run was made with none")
            require(
                kind not in tables,
                f"{tables.get(kind)} and {table.name} both have features of {kind or 'the'} nodes; join them",
            )
            tables[kind] = table.name
            encoder = model[kind].encoder
            rows = table.by_node(kind, [column.name for column in encoder.columns])
            codes = []
            for batch in rows.to_batches(NODES_AT_ONCE):
                own, faults = encoder(Cells.of(batch["rows"], len(encoder.columns), table.decimal_comma))
                for row, fault in faults.items() if settings.bad_rows != "drop" else ():
                    raise InputError(
                        f"{table.name}: the features of node {batch['id'][row].as_py()[:60]!r} cannot be read "
                        f"({fault}); fix them, or pass --bad-rows drop to leave such cells out"
                    )
                codes.append(own)
            found.append((rows.select(_KEYS), np.concatenate(codes)))
    return found


def _places(table: pa.Table, nodes: pa.Table) -> np.ndarray:
    """Of each row's node among the others, or -1."""
    own, known = (pc.binary_join_element_wise(one["type"].fill_null(""), one["id"], "\0") for one in (table, nodes))
    return pc.index_in(own, known.combine_chunks()).fill_null(-1).to_numpy()


def _place(
    new_nodes: NewNodes, size: int, nodes: pa.Table, rows: pa.Table | None, codes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each node's vectors, and whether it has any. The n-th has the index `size` + n meanwhile.

    Once edges have placed all that they can, a node with a new neighbour is placed again, by all of its neighbours.
    Features alone place only what is left, and the nodes that they place may then place others.
    """
    types = new_nodes.type_numbers(nodes["type"])
    owners = others = np.zeros(0, np.int64)
    weights = np.zeros(0)
    inward = np.zeros(0, bool)
    if rows is not None:
        owners = _places(rows, nodes)
        others = np.roll(np.where(owners < 0, rows["index"].fill_null(0).to_numpy(), size + owners), len(rows) // 2)
        weights = rows["weight"].to_numpy() if "weight" in rows.column_names else np.ones(len(rows))
        inward = rows["mirror"].to_numpy()
    vectors = np.zeros((len(nodes) + 1, len(new_nodes.placer.columns), new_nodes.placer.dim), np.float32)
    placed = np.zeros(len(nodes), bool)

    def fetch(indexes: np.ndarray) -> np.ndarray:
        return new_nodes.fetch(indexes) + vectors[np.where(indexes < size, -1, indexes - size)]

    def add(chosen: np.ndarray, ties: np.ndarray) -> np.ndarray:
        own = np.searchsorted(chosen, owners[ties])
        vectors[chosen] = new_nodes.place(
            types[chosen], own, others[ties], weights[ties], codes[chosen], inward[ties], fetch
        )
        placed[chosen] = True
        return chosen

    def spread(reached: np.ndarray) -> None:
        for _ in range(ROUNDS):
            ties = np.flatnonzero(reached & np.append(~placed & (types >= 0), False)[owners])
            reached = np.isin(others, size + add(np.unique(owners[ties]), ties))

    spread(others < size)
    known = np.r_[True, placed][(others - size + 1).clip(0)]
    again = np.intersect1d(owners[known & (others >= size)], np.flatnonzero(placed))
    add(again, np.flatnonzero(known & np.isin(owners, again)))
    by_features = add(np.flatnonzero(~placed & (types >= 0) & codes.any(axis=1)), owners[:0])
    spread(np.isin(others, size + by_features))
    return vectors[:-1], placed
