"""`mf`'s settings and steps: rows as ratings, shards in Spark's cache, and rounds under stale synchronous parallelism.

A task that is run again, after a failure or to rebuild a lost shard, starts from the shard as it was before the
round and goes through the same clocks. The table skips the pushes that it has, so only the users are trained again.
"""

import logging
import math
import pickle
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import StructField, StructType

from psembed.errors import require
from psembed.pipeline import settings
from psembed.pipeline.algorithms.base import Algorithm, Model, TrainingJob
from psembed.pipeline.algorithms.mf import RECIPE, FactorisationPlan, clocks_for
from psembed.pipeline.algorithms.mf.shard import Shard
from psembed.pipeline.job import Reading, Requirements
from psembed.psserver.arrays import KEY_CACHE_BYTES, blocks
from psembed.psserver.client import Tier
from psembed.psserver.client.tables import Table
from psembed.psserver.specs import BLOCK_BYTES
from psembed.runs.graph import Block
from psembed.runs.manifest import Weighting
from psembed.runs.report import InputSummary, TrainingFigures
from psembed.spark_jobs.engine import bundles
from psembed.spark_jobs.engine.internals import cache_frame
from psembed.spark_jobs.engine.tasks import Batches, TaskTable, TierLink, partition_number, sum_on_tier, union_of
from psembed.spark_jobs.graph import links_in_order, merged_ratings
from psembed.spark_jobs.graph.blocks import Graph
from psembed.spark_jobs.graph.build import build_graph, weighting_for
from psembed.spark_jobs.graph.holdout import mark_ratings
from psembed.spark_jobs.sources.edges import RATING_TYPES, EdgeTable
from psembed.spark_jobs.training.export import VECTOR
from psembed.spark_jobs.training.lanes import diverged
from psembed.spark_jobs.training.rounds import Checkpoint, TableRows
from psembed.spark_jobs.vectors import binary_column, binary_matrix, vector_column

log = logging.getLogger(__name__)

DEFAULT_TYPES = dict(zip(("src", "dst"), RATING_TYPES, strict=True))
MAX_RATING = 1e30  # vectors are float32

SHARD_FIELDS = "shards binary, noise double"
_NAMES = ["id", "type", "fingerprint", "index", "route"]
_STATE = "factors", "history"  # little-endian float32, a value for each column of a row

SHARD_BYTES = 256 << 20
SLOW_VALUES_PER_SECOND = 10_000_000  # ratings times width, of one task; sizes a round to the time between checkpoints
MAX_ROUNDS_UNSAVED = 20  # each adds a link to the shards' lineage, and only a checkpoint cuts that
TOLERATED_ERROR = 1.5  # on the training ratings, where always predicting their mean gives 1

MESSAGE_COPIES = 8  # of a push's rows, that a server has in memory while it applies and ships them


@dataclass(frozen=True)
class ItemKeys:
    """The table has the items alone, in the order of their indexes. That is by hash, which spreads the popular ones."""

    type_ends: np.ndarray
    users_before: np.ndarray  # for each type

    def __call__(self, indexes: np.ndarray) -> np.ndarray:
        return indexes - self.users_before[np.searchsorted(self.type_ends, indexes, "right")]


@dataclass(frozen=True)
class Ratings:
    graph: Graph
    item_types: list[str]
    item_keys: ItemKeys
    users: int
    items: int
    training: int
    held_out: int
    mean: float  # and standard deviation, of the training ratings
    scale: float


def ratings_in(block: Block) -> pa.Table:
    """Of the block's items: `user`, `item`, the `rating`, whether it is `held` out, and the item's `count` of them."""
    rows = block.rows.filter(block.rows["mirror"])
    link, firsts = links_in_order(rows)
    item, user, held = (rows[name].to_numpy()[firsts] for name in ("src", "dst", "held_out"))
    counts = np.unique(item, return_counts=True)[1]
    rating = merged_ratings(link, len(firsts), rows)
    return pa.table({"user": user, "item": item, "rating": rating, "held": held, "count": np.repeat(counts, counts)})


def typed_rows(table: EdgeTable) -> DataFrame:
    """The rows, with sources as users and destinations as items unless they have types of their own."""
    types = {f"{end}_type": F.lit(kind) for end, kind in DEFAULT_TYPES.items()}
    return table.rows if table.typed else table.rows.withColumns(types)


def build_ratings(table: EdgeTable, weighting: Weighting, holdout: float, until: ExitStack) -> Ratings:
    require(
        table.weighted,
        f"{table.name} has no ratings, which --algorithm mf needs; name their column with --weight, "
        "or use node2vec for edges that have none",
    )
    marked = replace(table, rows=mark_ratings(typed_rows(table), holdout), typed=True, symmetric=False)
    graph = build_graph(marked, weighting, True, until, ratings=True)
    user_types = graph.totals.sources
    item_types = graph.totals.destinations
    shared = user_types.keys() & item_types.keys()
    require(
        not shared,
        f"{table.name}: nodes of type {min(shared, default='')!r} both give and get ratings, and --algorithm mf "
        "needs them apart; pass two different types to --src-type and --dst-type",
    )
    parts = np.array(graph.blocks.each(_moments))
    counts, means, variances, held, lowest, highest = parts.T
    require(highest.max() <= MAX_RATING, f"{table.name}: a rating of {highest.max():g} is too large; rescale them")
    require(
        lowest.min() < highest.max(),
        f"{table.name}: every rating is {lowest.min():g}, so there is nothing to predict; "
        "use node2vec for edges that have no ratings",
    )
    shares = counts / max(1, counts.sum())
    mean = float(shares @ means)
    scale = float(np.sqrt(shares @ (variances + (means - mean) ** 2)))
    require(
        scale > 1e-12 * mean, f"{table.name}: the ratings that --holdout leaves to train on do not differ; lower it"
    )

    figures = {
        "lowest": float(lowest.min()),
        "highest": float(highest.max()),
        "mean": mean,
        "deviation": scale,
        "held_out": int(held.sum()),
        "repeats": "latest" if "time" in table.rows.columns else "mean",
    }
    types = {name: graph.nodes.by_type[name] for name in (*sorted(user_types), *sorted(item_types))}
    summary = InputSummary(
        nodes=graph.nodes.count, edges=graph.edges, node_types=types, rows=graph.summary.rows, ratings=figures
    )
    users_each = [user_types[name] for name in graph.nodes.by_type]
    return Ratings(
        graph=replace(graph, summary=summary),
        item_types=sorted(item_types),
        item_keys=ItemKeys(np.cumsum(graph.nodes.type_sizes), np.cumsum(users_each)),
        users=user_types.total(),
        items=item_types.total(),
        training=int(counts.sum()),
        held_out=int(held.sum()),
        mean=mean,
        scale=scale,
    )


def _moments(block: Block) -> list[float]:
    """The count, mean and variance of its training ratings, the count of the others, and the extremes of all."""
    table = ratings_in(block)
    ratings = table["rating"].to_numpy()
    training = ratings[~table["held"].to_numpy()].clip(0, MAX_RATING)
    spread = [training.mean(), training.var()] if len(training) else [0, 0]
    return [len(training), *spread, len(ratings) - len(training), ratings.min(initial=np.inf), ratings.max(initial=0)]


def make_shards(
    ratings: Ratings, waves: int, lanes: int, plan: FactorisationPlan, saved: Checkpoint | None, cached: ExitStack
) -> list[DataFrame]:
    """For each wave, `lanes` partitions with a row of `SHARD_FIELDS` each. A lost one is made again just as it was."""
    nodes = ratings.graph.nodes
    users = nodes.table.where("outward > 0").select(*_NAMES)
    if saved:
        users = users.join(saved.rows.select("id", "type", *_STATE), ["id", "type"])
    noise = saved.cursor["noise"] if saved else 1.0
    item_keys = ratings.item_keys
    mean = ratings.mean
    scale = ratings.scale
    open_block = ratings.graph.blocks.open

    def deal(kind: str, rows: pa.Table, user_column: str) -> Batches:
        wave_of, lane_of = np.divmod(rows[user_column].to_numpy() % (waves * lanes), lanes)
        for wave in range(waves):
            yield from bundles.dealt(f"{wave} {kind}", rows.filter(wave_of == wave), lane_of[wave_of == wave], lanes)

    def deal_users(batches: Batches) -> Batches:
        for rows in bundles.in_groups(batches):
            yield from deal("users", rows, "index")

    def build(wave: int, batches: Batches) -> Batches:
        received = bundles.Received(batches)
        shards = []
        if received.data:
            table = received[f"{wave} users"].sort_by("index")
            own = received[f"{wave} ratings"].sort_by([("user", "ascending"), ("item", "ascending")])
            user, item, rating, held, count = (column.to_numpy() for column in own.columns)
            columns = [item_keys(item), (rating - mean) / scale, held, count]
            lists = pa.StructArray.from_arrays(columns, own.column_names[1:])
            shard = Shard.deal(table.select(_NAMES), np.searchsorted(table["index"].to_numpy(), user), lists, plan)
            if "factors" in table.column_names:
                shard.users[:] = binary_matrix(table["factors"])
                shard.history[:] = binary_matrix(table["history"])
            shard.noise = noise
            shards.append(shard)
        yield shard_row(shards)

    rated = bundles.mapped(
        ratings.graph.blocks.bundles, lambda got: deal("ratings", ratings_in(open_block(got)), "user")
    )
    dealt = rated.union(users.mapInArrow(deal_users, bundles.FIELDS))
    dealt = cache_frame(dealt, cached) if waves > 1 else dealt
    own = (dealt.where(F.col("kind").startswith(f"{wave} ")).repartition(lanes, "route") for wave in range(waves))
    return [cache_frame(rows.mapInArrow(partial(build, wave), SHARD_FIELDS), cached) for wave, rows in enumerate(own)]


def shard_row(shards: list[Shard]) -> pa.RecordBatch:
    """`shards` has one, or none where a lane has no user."""
    noise = pa.array([float(shards[0].noise) if shards else None], pa.float64())
    return pa.RecordBatch.from_pydict({"shards": [pickle.dumps(shards)], "noise": noise})


def shards_in(batches: Iterable[pa.RecordBatch]) -> list[Shard]:
    return [shard for batch in batches for row in batch["shards"] for shard in pickle.loads(row.as_buffer())]


def user_rows(batches: Batches) -> Batches:
    for shard in shards_in(batches):
        for block in blocks(len(shard.users), 8 * shard.users.shape[1]):
            named = [column.combine_chunks() for column in shard.names[block].columns]
            columns = [*named, binary_column(shard.users[block]), binary_column(shard.history[block])]
            yield pa.RecordBatch.from_arrays(columns, [*_NAMES, *_STATE])


def squared_errors(store: str, tier: Tier, batch: pa.RecordBatch) -> np.ndarray:
    """Of the shards' training ratings, and of their held-out ones."""
    table = Table(tier, store)
    errors = [[one.squared_error(table, part) for part in (one.training, one.held_out)] for one in shards_in([batch])]
    return np.sum(errors, axis=0)


def fold(rows: np.ndarray, is_item: np.ndarray, mean: float, scale: float) -> np.ndarray:
    """Vectors one column wider than the rows, such that a user's times an item's is the rating on its own scale.

    A user is (factors, mean + bias, 1) and an item is (factors, 1, bias).
    """
    bias = rows[:, 0] * scale
    ends = np.where(is_item, 1, mean + bias), np.where(is_item, bias, 1)
    return np.column_stack([rows[:, 1:] * math.sqrt(scale), *ends]).astype(np.float32)


def tables(ratings: Ratings, state: DataFrame) -> tuple[TaskTable, TaskTable]:
    """The vectors with their `index`, and the state, by range."""
    mean = ratings.mean
    scale = ratings.scale

    def with_vectors(batches: Batches, _: Sequence[str]) -> Batches:
        for batch in batches:
            folded = fold(binary_matrix(batch["factors"]), batch["is_item"].to_numpy(False), mean, scale)
            yield batch.append_column("vector", vector_column(folded))

    added = {"is_item": F.col("type").isin(ratings.item_types), "absent": F.lit(0)}
    rows = ratings.graph.nodes.in_ranges(state.withColumns(added))
    both = TaskTable(rows, with_vectors, StructType([*rows.schema, StructField("vector", VECTOR)]))
    return both.select("id", "type", "index", "vector"), both.select("id", "type", "fingerprint", *_STATE, "absent")


def count_shards(ratings: Ratings, width: int, lanes: int) -> int:
    """Enough that each fits a task's memory. They train in waves of `lanes`."""
    size = 40 * (ratings.training + ratings.held_out) + 8 * width * ratings.users
    return lanes * math.ceil(size / SHARD_BYTES / lanes)


@dataclass(frozen=True)
class Round:
    """Several epochs if all shards train at once, and otherwise one."""

    link: TierLink
    store: str
    plan: FactorisationPlan
    lanes: int
    epochs: range
    first_clock: int
    released: bool  # the held-out ratings are trained on too

    def __call__(self, index: int, shards: Iterable[Shard]) -> list[Shard]:
        wave, lane = divmod(index, self.lanes)
        clocks = len(self.epochs) * self.plan.clocks
        held = list(shards)
        # With no users, go straight to the end, so that no one waits.
        clock = self.first_clock + wave * clocks + (0 if held else clocks)
        with (
            self.link.connect() as tier,
            # Every row that is read is pushed next, which would only evict it from a cache.
            Table(tier, self.store).worker(lane, clock=clock, cache=False, stay=True) as worker,
        ):
            for shard in held:
                if self.released:
                    shard.release()
                for epoch in self.epochs:
                    shard.train(worker, self.plan, epoch)
        return held

    def of_wave(self, wave: int, batches: Batches) -> Batches:
        yield shard_row(self(wave * self.lanes + partition_number(), shards_in(batches)))


class Factorisation:
    """The shards stay `cached` in that stack, which it closes whenever it has newer ones."""

    def __init__(self, ratings: Ratings, plan: FactorisationPlan, job: TrainingJob, cached: ExitStack) -> None:
        self._ratings = ratings
        self._plan = plan
        self._link = job.context.link
        self._store = job.store("items")
        self._lanes = job.requirements.stores["items"].table.workers
        self._checkpoints = job.checkpoints
        self._cached = cached
        self._count = count_shards(ratings, plan.width, self._lanes)
        self._epoch_clocks = self._count // self._lanes * plan.clocks
        self._items = ratings.graph.nodes.table.where("inward > 0").select(*_NAMES)
        self._item_rows = TableRows(self._link, self._store, _STATE, "index", ratings.item_keys, RECIPE.first_history)
        self._resumed_at = self._done = self._rounds = 0
        self._released = False
        self._waves: list[DataFrame] = []  # of the model's shards

    def start(self, saved: Checkpoint | None) -> None:
        if saved:
            self._resumed_at = self._done = saved.cursor["epoch"]
            log.info("resuming from the checkpoint after epoch %d", self._done)
            self._item_rows.push(saved.rows.join(self._items, ["id", "type"]).select("index", *_STATE))
        self._start_from(saved)

    def run(self, last: int, released: bool) -> dict[str, Any]:
        """Train up to the `last` epoch, and return the figures for the report."""
        self._released = released
        step = self._epochs_per_round()
        unsaved = 0
        for first in range(self._done, last, step):
            self._done = min(first + step, last)
            noise = self._train(range(first, self._done))
            self._rounds += 1
            unsaved += 1
            if self._done < last and self._checkpoints.due(early=unsaved == MAX_ROUNDS_UNSAVED):
                self._checkpoints.save(self.state().drop("index", "route"), {"epoch": self._done, "noise": noise})
                self._start_from(self._checkpoints.load())  # saving deleted the files that the lineage began with
                unsaved = 0
        shape = {"epochs": self._plan.epochs, "rounds": self._rounds, "workers": self._lanes, "shards": self._count}
        return self._errors() | shape | {"resumed_at_epoch": self._resumed_at}

    def state(self) -> DataFrame:
        """A row for each user and item, with all that training needs to go on."""
        items = self._item_rows.pull(self._items)
        return union_of(self._waves).mapInArrow(user_rows, items.schema).union(items)

    def epochs_done(self, table: Table) -> float:
        """For another thread."""
        return self._resumed_at + table.clock() / self._epoch_clocks

    def _start_from(self, saved: Checkpoint | None) -> None:
        self._cached.close()
        waves = self._count // self._lanes
        self._waves = make_shards(self._ratings, waves, self._lanes, self._plan, saved, self._cached)

    def _epochs_per_round(self) -> int:
        if self._count > self._lanes:
            return 1
        seconds = self._ratings.training / self._count * self._plan.width / SLOW_VALUES_PER_SECOND
        return max(1, int(min(self._plan.epochs, self._checkpoints.every / max(seconds, 0.1))))

    def _train(self, epochs: range) -> float:
        """Returns the shards' mean noise."""
        first_clock = (epochs.start - self._resumed_at) * self._epoch_clocks
        work = Round(self._link, self._store, self._plan, self._lanes, epochs, first_clock, self._released)
        trained = []
        noises = []
        with ExitStack() as cached:
            for wave, shards in enumerate(self._waves):
                trained.append(cache_frame(shards.mapInArrow(partial(work.of_wave, wave), SHARD_FIELDS), cached))
                noises += [row[0] for row in trained[-1].select("noise").collect() if row[0] is not None]
            self._cached.close()
            self._cached.push(cached.pop_all())
        self._waves = trained
        return sum(noises) / len(noises)

    def _errors(self) -> dict[str, float | None]:
        ratings = self._ratings
        training, held_out = sum_on_tier(union_of(self._waves), self._link, partial(squared_errors, self._store))
        error = math.sqrt(training / (ratings.training + ratings.held_out * self._released))
        if not error <= TOLERATED_ERROR:
            raise diverged(f"its error is {error:.3g} times that of always predicting the mean rating")
        errors: dict[str, float | None] = {"training_rmse": ratings.scale * error}
        if not self._released:
            errors["held_out_rmse"] = ratings.scale * math.sqrt(held_out / ratings.held_out)
        return errors


class MatrixFactorisation(Algorithm):
    class Settings(settings.Settings):
        epochs: int = Field(20, ge=1, le=100_000, description="mf: passes over the ratings.")
        staleness: Annotated[int, Field(ge=0, lt=2**31)] | Literal["unbounded"] = Field(
            3, description="mf: clocks by which a worker may lead the slowest, or unbounded."
        )
        regularisation: float = Field(1.0, ge=0, le=1e6, description="mf: multiplies the penalty on the factors.")
        holdout: float = Field(0.05, ge=0, le=0.5, description="mf: share of the ratings held out, for the RMSE.")

        @model_validator(mode="after")
        def _check(self) -> Self:
            require(self.dim >= 3, "--algorithm mf needs a --dim of 3 or more: two columns hold the biases")
            require(not self.half_life, "--half-life would change the ratings of --algorithm mf; use --since")
            require(not self.sequences, "--algorithm mf needs ratings, and --sequences makes edges that have none")
            return self

    ignores = frozenset({"slices", "repeats"})
    starts_warm = False
    reads_ratings = True
    inference = "ratings"
    recipe = RECIPE
    predicts_edges = False  # it holds out ratings itself, and its gate is their RMSE

    def __init__(self, table: EdgeTable, settings: Settings, until: ExitStack) -> None:
        self._settings = settings
        self._ratings = build_ratings(table, weighting_for(table, settings, zeros_count=True), settings.holdout, until)
        super().__init__(self._ratings.graph)
        self.fingerprint = self.nodes.fingerprint(self._ratings.item_types)
        self.marks_rows = bool(self._ratings.held_out)
        self._training: Factorisation | None = None
        self._shards = until.enter_context(ExitStack())
        if (merged := self.summary.rows.merged) and self.summary.ratings:
            rule = self.summary.ratings["repeats"]
            log.info("%s ratings repeat a user and an item; each such pair keeps its %s", f"{merged:,}", rule)

    def requirements(self, servers: int, workers: int) -> Requirements:
        settings = self._settings
        ratings = self._ratings
        workers = min(workers, settings.workers or workers, ratings.users)
        plan = self._plan(workers)
        items = ratings.items
        staleness = None if settings.staleness == "unbounded" else settings.staleness
        batches = plan.clocks * count_shards(ratings, plan.width, workers)
        rows = min(ratings.training, batches * items)  # in an epoch, at most: an item moves once in a batch
        return Requirements(
            {"items": plan.item_table(items, workers, staleness, servers, settings.replicas)},
            {"train": (2 * plan.epochs + 1) * rows * 4 * plan.width, "export": items * 16 * plan.width},
            KEY_CACHE_BYTES + workers * BLOCK_BYTES * MESSAGE_COPIES,
        )

    def train(self, job: TrainingJob) -> Model:
        ratings = self._ratings
        plan = self._plan(job.requirements.stores["items"].table.workers)
        last = plan.epochs + (math.ceil(RECIPE.release_share * plan.epochs) if job.trial else 0)
        table = Table(job.context.tier, job.store("items"))
        saved = job.checkpoints.load()
        fresh = bool(saved or not job.trial)
        if fresh:
            self._training = Factorisation(ratings, plan, job, self._shards)
        training = self._training
        assert training

        def gauge() -> Reading:
            done = training.epochs_done(table)
            return Reading(done / last, done * ratings.training, "ratings")

        with job.context.stage("train", gauge):
            if fresh:
                training.start(saved)
            figures = training.run(last, released=job.phase != "trial")
        if job.phase == "trial":
            log.info("held-out RMSE: %.4g on %s ratings", figures["held_out_rmse"], f"{ratings.held_out:,}")
        elif job.phase == "whole":
            figures["held_out_rmse"] = None
        biases = self._settings.dim - 2, self._settings.dim - 1
        return Model(*tables(ratings, training.state()), "dot", TrainingFigures(**figures), cuts=biases)

    def _plan(self, lanes: int) -> FactorisationPlan:
        settings = self._settings
        width = self._settings.dim - 1
        clocks = clocks_for(self._ratings.training / count_shards(self._ratings, width, lanes), width)
        rate = settings.learning_rate or RECIPE.rate
        return FactorisationPlan(width, settings.epochs, clocks, rate, settings.regularisation, settings.seed)
