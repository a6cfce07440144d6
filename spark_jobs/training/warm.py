"""The warm start: a graph's nodes matched with an earlier run's rows, those rows back on the tier, and what changed.

Only keys are shuffled for the match.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql.pandas.types import to_arrow_schema
from pyspark.sql.types import StructType

from psembed.psserver.arrays import blocks
from psembed.psserver.client import Tier
from psembed.psserver.client.graph import GraphClient, neighbour_means
from psembed.psserver.client.slices import SlicesClient
from psembed.psserver.specs import FIRST_HISTORY
from psembed.runs.reader import ABSENT
from psembed.runs.storage import Location
from psembed.spark_jobs.engine import bundles
from psembed.spark_jobs.engine.bundles import Received
from psembed.spark_jobs.engine.internals import cache_frame
from psembed.spark_jobs.engine.parquet import FileGroups, parquet_names, read_rows, write_tables
from psembed.spark_jobs.engine.tasks import (
    BATCH_ROWS,
    Batches,
    TaskTable,
    TierLink,
    as_frame,
    partitions_for,
    spark_schema,
    sum_on_tier,
)
from psembed.spark_jobs.graph.blocks import Nodes
from psembed.spark_jobs.graph.merging import names_in
from psembed.spark_jobs.hashing import node_keys
from psembed.spark_jobs.training.export import STATE_COLUMNS, STATE_FIELDS, push_rows, state_columns, write_state
from psembed.spark_jobs.training.lanes import SkipGramRecipe
from psembed.spark_jobs.vectors import binary_matrix

STATE = "state"
_FACTS = "index", "fingerprint", "degree"


class Matching:
    """An integer id matches a text id with the same digits. It is cached `until` that stack closes.

    `counts` has the nodes of the earlier graph (`before`), of which some are `departed`; the graph's `new` nodes, which
    have no earlier row; and the earlier rows that are `unmatched`, among them those of retained nodes.
    """

    def __init__(self, folder: Location, nodes: Nodes, until: ExitStack) -> None:
        spark = nodes.rows.source.sparkSession
        self.folder = folder
        self.schema = read_rows(spark, folder / STATE).schema
        self._facts = nodes.rows.select(*_FACTS).schema
        groups = [[f"{STATE}/{name}"] for name in parquet_names(folder / STATE)]
        self._files, self._sources = files, sources = FileGroups.of(spark, folder, groups)
        columns = [name for name in self.schema.names if name in ("id", "type", ABSENT)]
        buckets = partitions_for(spark, nodes.count, least_each=1_000_000)
        read_nodes = nodes.rows.select("key", *_FACTS).reader

        def deal_rows(received: Received) -> Batches:
            rows = files.read(received, STATE, columns)
            absent = rows[ABSENT].fill_null(0).to_numpy() if ABSENT in columns else np.zeros(len(rows), np.int32)
            places = {"file": np.full(len(rows), received.number), "row": np.arange(len(rows))}
            keyed = pa.table({"key": node_keys(rows.select(names_in(rows))), ABSENT: absent} | places)
            return bundles.by_hash("earlier", keyed, "key", buckets)

        def deal_nodes(batches: Batches) -> Batches:
            for own in bundles.in_groups(read_nodes(batches)):
                yield from bundles.by_hash("nodes", own, "key", buckets)

        def match(received: Received) -> Batches:
            own = received.get("nodes", nodes_schema)
            earlier = received.get("earlier", _EARLIER)
            found = pc.index_in(own["key"], earlier["key"].combine_chunks())
            places = earlier.take(found.drop_null())
            known = own.filter(found.is_valid()).append_column("row", places["row"])
            new = own.filter(found.is_null())
            unmatched = earlier.filter(pc.invert(pc.is_in(earlier["key"], own["key"].combine_chunks())))
            yield from bundles.dealt("known", known, places["file"].to_numpy(), len(groups))
            yield from bundles.by_hash("new", new, "key", len(groups))
            yield from bundles.bundled("unmatched", unmatched, 0, 1)
            before, departed = (int((rows[ABSENT].to_numpy() == 0).sum()) for rows in (earlier, unmatched))
            counts = Counter(before=before, departed=departed, new=len(new), unmatched=len(unmatched))
            yield from bundles.note("counts", counts)

        nodes_schema = to_arrow_schema(nodes.rows.select("key", *_FACTS).schema)
        both = bundles.mapped(sources, deal_rows), nodes.rows.source.mapInArrow(deal_nodes, bundles.FIELDS)
        self._matched = cache_frame(bundles.mapped(bundles.shuffled(buckets, *both), match), until)
        self.counts: Counter[str] = sum(bundles.notes(self._matched, "counts"), Counter())

    def rows(self, *columns: str) -> TaskTable:
        """Each node's `index`, `fingerprint` and `degree`, with columns of its earlier row, or nulls if it is new.

        The earlier fingerprint is called `then`. A column that the state lacks is left out.
        """
        files = self._files
        read = [name for name in columns if name in self.schema.names]
        renamed = ["then" if name == "fingerprint" else name for name in read]
        earlier = StructType()
        for name, stored in zip(renamed, read, strict=True):
            earlier.add(name, self.schema[stored].dataType)
        nulls = to_arrow_schema(earlier)

        def join(batches: Batches) -> Iterator[pa.Table]:
            received = Received(batches)
            if "known" in received:
                known = received["known"].sort_by("row")
                wanted = known["row"].to_numpy()
                first = 0
                for batch in files.batches(received, STATE, read):
                    own = slice(*np.searchsorted(wanted, [first, first + len(batch)]))
                    taken = batch.take(wanted[own] - first)
                    yield pa.table([*known[own].select(_FACTS).columns, *taken.columns], [*_FACTS, *renamed])
                    first += len(batch)
            for batch in received["new"].combine_chunks().to_batches(BATCH_ROWS) if "new" in received else ():
                missing = (pa.nulls(len(batch), field.type) for field in nulls)
                yield pa.table([*batch.select(_FACTS).columns, *missing], [*_FACTS, *renamed])

        placed = self._matched.where("kind in ('known', 'new')")
        source = bundles.shuffled(len(files.groups), self._sources, placed)
        return TaskTable.of(source, join, StructType([*self._facts, *earlier]))

    def unmatched(self) -> DataFrame:
        """The `key` of each earlier row whose node the graph lacks, and for how many refreshes it had been `absent`."""

        def read(batches: Batches) -> list[pa.Table]:
            return [Received(batches).get("unmatched", _EARLIER)]

        source = bundles.of_kind(self._matched, "unmatched")
        return as_frame(TaskTable.of(source, read, spark_schema(f"key long, {ABSENT} int")))


_EARLIER = pa.schema({"key": pa.int64(), ABSENT: pa.int32(), "file": pa.int64(), "row": pa.int64()})


@dataclass(frozen=True)
class WarmStart:
    matching: Matching  # of the graph's nodes with the previous run's state
    scratch: Location  # a folder that every executor can reach
    salt: int  # for this refresh's seeds


class Changes(NamedTuple):
    """A node's need of training is its change squared, times its degree over the mean degree."""

    table: DataFrame  # `index` and `need` of the nodes that are new or have changed
    nodes: int
    mean_need: float  # over all nodes, so from 0 to 1
    partners: np.ndarray | None = None  # as in `Focus`


def measure_change(now: np.ndarray, then: np.ndarray, recipe: SkipGramRecipe) -> np.ndarray:
    """From 0 to 1, given each node's mean of neighbours in both graphs, by the same vectors.

    Means see what a count of edges does not: that new neighbours who are like the old ones change little.
    """
    lengths = np.hypot(np.linalg.norm(now, axis=1), np.linalg.norm(then, axis=1))
    distance = np.linalg.norm(now - then, axis=1) / lengths.clip(1e-30)
    return ((distance - recipe.unchanged) / (recipe.replaced - recipe.unchanged)).clip(0, 1).astype(np.float32)


def restarted(
    graph: GraphClient, slices: SlicesClient, nodes: np.ndarray, change: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The nodes' values and histories, drawn toward their neighbours' mean and a fresh history by change squared."""
    values, history = slices.read(nodes)
    means = np.stack([neighbour_means(graph, slices, nodes, *factors) for factors in ((1, 0), (0, 1))], axis=1)
    pull = change[:, None] ** 2
    return values + pull[:, :, None] * (means - values), history * (FIRST_HISTORY / history) ** pull


def load_previous(
    warm: WarmStart, nodes: Nodes, link: TierLink, graph: str, store: str, recipe: SkipGramRecipe
) -> Changes | None:
    """Load the slices in `store`. None if the two graphs have no node in common, and nothing was loaded."""

    def forgetting(history: np.ndarray) -> np.ndarray:
        return FIRST_HISTORY + (history - FIRST_HISTORY) * (1 - recipe.forgotten)

    matching = warm.matching
    if matching.counts["new"] == nodes.count:
        return None
    push_rows(matching.rows(*STATE_COLUMNS), link, store, forgetting)
    # Stored before any is pushed: a task that ran again would else measure against half-restarted rows.
    folder = warm.scratch / "changes"
    folder.remove()
    with link.connect() as tier:
        mean_degree = tier.routes(graph).store.spec.graph.entries / nodes.count
    write_tables({folder: _changed_rows(matching, link, graph, store, recipe, mean_degree)})
    rows = read_rows(nodes.rows.source.sparkSession, folder)

    def restart(tier: Tier, batch: pa.RecordBatch) -> np.ndarray:
        write_state(SlicesClient(tier, store), batch)
        return np.array([len(batch), batch["need"].to_numpy().sum(dtype=np.float64)])

    count, total = np.zeros(2) + sum_on_tier(rows, link, restart)
    # Rounded, so that it is the same in a resumed run, whatever the order of the sum.
    return Changes(as_frame(rows.select("index", "need")), int(count), float(f"{total / nodes.count:.3g}"))


def _changed_rows(
    matching: Matching, link: TierLink, graph_store: str, store: str, recipe: SkipGramRecipe, mean_degree: float
) -> TaskTable:
    both = matching.rows("fingerprint", "history_u", "near")
    read = both.reader

    def find(batches: Batches) -> Iterator[pa.Table]:
        with link.connect() as tier:
            graph = GraphClient(tier, graph_store)
            slices = SlicesClient(tier, store)
            differing = (
                rows.filter(pc.not_equal(rows["then"], rows["fingerprint"]).fill_null(True)) for rows in read(batches)
            )
            for batch in (whole[block] for whole in differing for block in blocks(len(whole), 2 * slices.dim)):
                nodes = batch["index"].to_numpy()
                new = batch["history_u"].is_null().to_numpy(zero_copy_only=False)
                change = np.where(new, 1, recipe.unmeasured_change).astype(np.float32)
                if "near" in batch.column_names and len(near := batch["near"].drop_null()):
                    known = batch["near"].is_valid().to_numpy(zero_copy_only=False)
                    then = binary_matrix(near, np.float16).astype(np.float32)
                    change[known] = measure_change(neighbour_means(graph, slices, nodes[known]), then, recipe)
                if (kept := change > 0).any():
                    need = change**2 * batch["degree"].to_numpy() / mean_degree
                    rows = state_columns(*restarted(graph, slices, nodes[kept], change[kept]))
                    yield pa.table(
                        [nodes[kept], need[kept].astype(np.float32), *rows], ["index", "need", *STATE_COLUMNS]
                    )

    return TaskTable.of(both.source, find, spark_schema(f"index int, need float, {STATE_FIELDS}"))
