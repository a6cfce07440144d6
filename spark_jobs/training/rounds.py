"""The driver's side of training: checkpoints, bounded rounds of lanes between them, and sweeps over every node.

A checkpoint is a Parquet folder of rows, and one small file names the latest whole one.
"""

import logging
import math
import pickle
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructField, StructType
from threadpoolctl import threadpool_limits

from psembed.errors import InputError, require
from psembed.psserver.arrays import blocks
from psembed.psserver.client import Tier
from psembed.psserver.client.slices import SlicesClient
from psembed.psserver.client.tables import Table
from psembed.runs.graph import Block
from psembed.runs.layout import compare, seal
from psembed.runs.manifest import Record, StoredFile
from psembed.runs.storage import Location
from psembed.spark_jobs.engine.internals import cache_frame
from psembed.spark_jobs.engine.parquet import read_parquet, write_tables
from psembed.spark_jobs.engine.tasks import (
    AnyTable,
    Batches,
    TierLink,
    as_frame,
    partitions_for,
    run_on_partitions,
    runs_locally,
    spark_schema,
    sum_on_tier,
    sum_over_blocks,
)
from psembed.spark_jobs.graph.blocks import Graph
from psembed.spark_jobs.training import export
from psembed.spark_jobs.training.corpus import Corpus, LaneWork
from psembed.spark_jobs.training.lanes import BaseLane, Lane, P, Schedule, SkipGramRecipe, empty_curve, mean_losses
from psembed.spark_jobs.training.propagation import Adjacency, Propagation, Sweep
from psembed.spark_jobs.vectors import binary_column, binary_matrix

log = logging.getLogger(__name__)

FORMAT = 2
_START_AGAIN = "; delete the checkpoint's folder to start again"

LANE_TOKENS = 30_000_000  # in a round, at most
SLOW_TOKENS_PER_SECOND = 250_000  # of one lane; shortens rounds where checkpoints are wanted more often

BLOCK_VALUES = 1 << 20  # of the rows that a sweep works on at once
LARGER_BLOCKS = 4  # times that, where there are plenty: a square matrix goes each way with every block
BLOCK_NODES = 1 << 19  # at most, since one message names them all
# A graph's partitions take nodes in turn too, so a stride that shares a factor with their number asks fewer of them.
STRIDE_FACTOR = 8

PIECE_NODES, PIECE_LINKS = 8192, 100_000  # a piece ends at whichever comes first


class _Pointer(Record):
    """`checkpoint.json`."""

    format: int
    rows: str  # the name of the folder
    files: int
    checked: dict[str, StoredFile] | None = None  # older checkpoints only count their files
    identity: dict[str, Any]
    cursor: dict[str, Any]
    trial: dict[str, Any] | None = None  # its results, once the rows have trained on the hold-out too


class Checkpoint(NamedTuple):
    rows: DataFrame
    cursor: dict[str, Any]


class Checkpoints:
    """`identity` is what must be the same for a checkpoint to be of use: the data, the settings and the recipe.

    Rows that have seen the hold-out must never be scored on it. So a checkpoint of such rows holds the results of the
    `trial` that came before, and is only loaded by the training that follows a trial.
    """

    def __init__(self, spark: SparkSession, folder: Location, every: float, identity: dict[str, Any]) -> None:
        self._spark = spark
        self._folder = folder
        self.every = every
        self._identity = identity
        self._pointer = folder / "checkpoint.json"
        self._saved_at = time.monotonic()
        self.trial: dict[str, Any] | None = None
        self.rewind()  # which refuses another run's checkpoint before any work

    def rewind(self) -> None:
        """Forget a trial that the last checkpoint precedes."""
        record = self._latest()
        self.trial = record.trial if record else None

    def chosen(self, name: str, choose: Callable[[], Any]) -> Any:
        """A setting as the user gave it, or else as the checkpoint has it, or else as `choose` says."""
        if name not in self._identity:
            record = self._latest()
            self._identity = self._identity | {name: record.identity[name] if record else choose()}
        return self._identity[name]

    def due(self, early: bool = False) -> bool:
        """With `early`, at once, unless checkpoints are off."""
        return (early and self.every < math.inf) or time.monotonic() - self._saved_at >= self.every

    def save(self, rows: AnyTable, cursor: dict[str, Any]) -> None:
        """`cursor` says, in JSON, how far the work has come."""
        name = f"rows-{uuid.uuid4().hex[:8]}"
        write_tables({self._folder / name: rows}, self._identity["dim"])
        files = seal(self._folder / name)
        record = _Pointer(
            format=FORMAT,
            rows=name,
            files=len(files),
            checked=files,
            identity=self._identity,
            cursor=cursor,
            trial=self.trial,
        )
        record.save(self._pointer)
        for older in self._folder.names():
            if older.startswith("rows-") and older != name:
                (self._folder / older).remove()
        self._saved_at = time.monotonic()
        log.info("saved a checkpoint in %s", self._folder)

    def save_slices_if_due(self, link: TierLink, store: str, nodes: int, cursor: dict[str, Any]) -> None:
        if self.due():
            self.save(export.pull_rows(link, store, nodes), cursor)

    def load(self) -> Checkpoint | None:
        record = self._latest()
        if record and (record.trial is None) != (self.trial is None):
            record = None
        if record and record.checked and (problems := compare(self._folder / record.rows, record.checked)):
            raise InputError(f"the checkpoint in {self._folder} is damaged: {problems[0]}{_START_AGAIN}")
        self._saved_at = time.monotonic()
        return Checkpoint(read_parquet(self._spark, self._folder / record.rows), record.cursor) if record else None

    def _latest(self) -> _Pointer | None:
        if not self._pointer.exists():
            return None
        record = _Pointer.load(self._pointer, _START_AGAIN)
        require(record.format <= FORMAT, f"{self._pointer} has format {record.format}; this psembed reads {FORMAT}")
        changed = _differing(record.identity, self._identity)
        outdated = self._identity.get("held_out") or (changed and self._identity["algorithm"] == "ranking")
        if record.format == 1 and outdated and set(changed) <= {"input"}:
            log.warning(
                "the checkpoint in %s held out or weighed edges otherwise, so training starts again", self._folder
            )
            self._pointer.remove()
            return None
        require(
            not changed,
            f"{self._folder} holds a checkpoint that differs in: {', '.join(changed)}; "
            "choose another --run-id, or delete that folder to start again",
        )
        found = sum(name.endswith(".parquet") for name in (self._folder / record.rows).names())
        require(found == record.files, f"the checkpoint in {self._folder} has lost files{_START_AGAIN}")
        return record


def _differing(stored: dict[str, Any], own: dict[str, Any]) -> list[str]:
    """Of the names that both have, since a later release may add a setting, or a constant to a recipe."""

    def same(name: str) -> bool:
        nested = isinstance(stored[name], dict) and isinstance(own[name], dict)
        return not _differing(stored[name], own[name]) if nested else stored[name] == own[name]

    return [name for name in stored if name in own and not same(name)]


@dataclass(frozen=True)
class TableRows:
    """Moves a table's rows and their Adagrad history to and from two binary `columns`, as checkpoints hold them."""

    link: TierLink
    store: str
    columns: tuple[str, str]
    by: str  # the column that says which row is meant,
    keys_of: Callable[[np.ndarray], np.ndarray] = np.asarray  # and its keys, which rise with it
    first_history: float = 0  # that the column includes, and the table does not

    def pull(self, rows: DataFrame) -> DataFrame:
        """`rows`, which rise within each partition, with the two columns added."""

        def add(batches: Batches) -> Batches:
            with self.link.connect() as tier:
                table = Table(tier, self.store)
                for batch in (whole[block] for whole in batches for block in blocks(len(whole), 2 * table.width)):
                    keys = self.keys_of(batch[self.by].to_numpy())
                    matrices = table.read(keys), table.read(keys, state=True) + self.first_history
                    yield pa.record_batch([*batch.columns, *map(binary_column, matrices)], schema.names)

        schema = StructType([*rows.schema, *(StructField(name, export.BYTES) for name in self.columns)])
        return rows.mapInArrow(add, schema)

    def push(self, rows: DataFrame) -> None:
        def write(tier: Tier, batch: pa.RecordBatch) -> None:
            table = Table(tier, self.store)
            keys = self.keys_of(batch[self.by].to_numpy())
            values, history = (binary_matrix(batch[name]) for name in self.columns)
            table.write(keys, values)
            table.write(keys, np.maximum(history - self.first_history, 0), state=True)

        sum_on_tier(rows.sortWithinPartitions(self.by), self.link, write)


@dataclass
class Rounds:
    """Trains any objective's lanes."""

    link: TierLink
    store: str
    corpus: LaneWork
    checkpoints: Checkpoints
    workers: Callable[[], int]  # asked before each round, since executors come and go
    trial: dict[str, Any] | None = field(default=None, kw_only=True)  # the figures of one that this goes on from
    expected_tokens: float = field(default=0, init=False)
    _lane: BaseLane[Any] | None = field(default=None, init=False)

    def train(
        self,
        tokens: float,
        derive: Callable[[int], P],
        make_lane: Callable[..., BaseLane[P]],
        prepare: Callable[[SlicesClient, P], None] = lambda slices, schedule: None,
    ) -> dict[str, Any]:
        """Train from the last checkpoint, or from the rows as they are, and return the figures for the report.

        `derive` gives the schedule for a number of workers, and `prepare` is called before each round.
        """
        self.expected_tokens = tokens
        saved = self.checkpoints.load()
        if saved:
            cursor = saved.cursor
            log.info("resuming from the checkpoint after round %d of %d", cursor["round"], cursor["rounds"])
        else:
            cursor = {"round": 0, "workers": self.workers(), "tokens": 0, "curve": empty_curve().tolist()}
        schedule = derive(cursor["workers"])
        lanes = schedule.lanes(cursor["workers"])
        lane_tokens = min(LANE_TOKENS, self.checkpoints.every * SLOW_TOKENS_PER_SECOND)
        rounds = cursor.setdefault("rounds", math.ceil(tokens / lanes / max(lane_tokens, schedule.in_flight)))
        resumed_at = cursor["round"]
        peak = 0
        first_round = self.trial["rounds"] if self.trial else 0
        with self.link.connect() as tier:
            slices = SlicesClient(tier, self.store)
            if saved:
                export.push_rows(saved.rows, self.link, self.store)
            for number in range(resumed_at, rounds):
                workers = self.workers() if self.corpus.elastic else cursor["workers"]
                schedule = derive(workers)
                lanes = schedule.lanes(workers)
                prepare(slices, schedule)
                self._lane = make_lane(self.store, schedule, number, rounds, 0, lanes, first_round=first_round)
                curves = self.corpus.train_round(self._lane)
                seen = slices.progress()  # the slices count the tokens, since a retried task sees only the rest
                peak = max(peak, seen.peak_sessions)
                cursor["round"] = number + 1
                cursor["tokens"] += seen.tokens
                cursor["curve"] = np.sum([cursor["curve"], *curves], axis=0).tolist()
                self.checkpoints.save_slices_if_due(self.link, self.store, slices.nodes, cursor)
        losses = mean_losses(np.array(cursor["curve"]))
        figures = {
            "tokens": cursor["tokens"],
            "loss": losses[-1] if losses else None,
            "loss_curve": losses,
            "rounds": rounds,
            "resumed_at_round": resumed_at,
            "tokens_in_flight": schedule.in_flight,
            "workers": lanes,
            "peak_sessions": peak,
        }
        return _after(self.trial, figures) if self.trial else figures

    def progress(self, slices: SlicesClient) -> tuple[float, float] | None:
        """The share of the run that is done and the recent loss, as the first slice sees them. For another thread."""
        lane = self._lane
        seen = slices.progress()
        if lane is None:
            return None
        current = seen.round == lane.first_round + lane.round
        within = sum(seen.positions.values()) / max(1, self.corpus.positions(lane)) if current else 0
        return (lane.round + min(1, within)) / lane.rounds, seen.loss


@dataclass
class Training(Rounds):
    """Skip-gram's rounds, whose schedule follows from a profile of the walks."""

    corpus: Corpus
    recipe: SkipGramRecipe
    share: float | None = None  # of the profile's tokens that the corpus has, if the slices hold trained rows
    make_lane: Callable[..., Lane] = Lane

    def run(self, window: int, rate: float, seed: int) -> dict[str, Any]:
        profile = self.corpus.profile()
        damped_for = 0

        def damp_hubs(slices: SlicesClient, schedule: Schedule) -> None:
            nonlocal damped_for
            if schedule.in_flight > damped_for:
                _raise_histories(slices, *profile.damping(schedule.in_flight))
                damped_for = schedule.in_flight

        derive = partial(Schedule.derive, self.recipe, profile, window, rate, seed)
        figures = self.train(profile.tokens * (self.share or 1), derive, self.make_lane, damp_hubs)
        warm = "share_of_cold" in self.trial if self.trial else self.share
        return figures | ({"share_of_cold": round(figures["tokens"] / profile.tokens, 4)} if warm else {})


def _after(trial: dict[str, Any], figures: dict[str, Any]) -> dict[str, Any]:
    """The figures of both trainings as one. The loss curve's points stay about as many tokens apart."""
    step = math.ceil(trial["tokens"] / max(1, figures["tokens"]))
    resumed_at = figures["resumed_at_round"]
    return figures | {
        "tokens": trial["tokens"] + figures["tokens"],
        "loss_curve": trial["loss_curve"] + figures["loss_curve"][::-step][::-1],
        "rounds": trial["rounds"] + figures["rounds"],
        "resumed_at_round": trial["rounds"] + resumed_at if resumed_at else trial["resumed_at_round"],
    }


def _raise_histories(slices: SlicesClient, nodes: np.ndarray, least: np.ndarray) -> None:
    history = slices.read(nodes)[1]
    low = (history < least).any(axis=1)
    slices.write(nodes[low], None, np.maximum(history, least)[low])


def stride_for(nodes: int, dim: int) -> int:
    """The number of blocks. It does not follow the workers, since the result must not."""
    smallest = math.ceil(nodes * dim / BLOCK_VALUES)
    count = max(min(smallest, STRIDE_FACTOR), smallest // LARGER_BLOCKS, math.ceil(nodes / BLOCK_NODES))
    factor = STRIDE_FACTOR if count > STRIDE_FACTOR // 2 else 1
    return math.ceil(count / factor) * factor


@dataclass(frozen=True)
class TaskSweep:
    """An `IndexSweep` as one Spark job. Blocks take nodes in turn, since the first indexes have the longest lists."""

    link: TierLink
    nodes: int
    dim: int
    workers: Callable[[], int]
    store: str | None = None  # that the work writes, if threads of this process do it in place of the job

    @classmethod
    def for_steps(cls, link: TierLink, tier: Tier, rows: Propagation, workers: Callable[[], int]) -> "TaskSweep":
        """A job of local Spark would cost as much as its step, if that is one task or a lone slice's arithmetic."""
        slices = SlicesClient(tier, rows.store)
        one_task = min(workers(), stride_for(slices.nodes, slices.dim)) == 1
        in_threads = runs_locally(SparkSession.active()) and (one_task or slices.can_propagate(rows.graph))
        return cls(link, slices.nodes, slices.dim, workers, rows.store if in_threads else None)

    def __call__(self, work: Callable[[Tier, np.ndarray], Any]) -> Any:
        nodes = self.nodes
        stride = stride_for(nodes, self.dim)

        def on_block(tier: Tier, first: int) -> Any:
            return work(tier, np.arange(first, nodes, stride, dtype=np.int32))

        if not self.store:
            return sum_over_blocks(self.link, stride, self.workers(), on_block)
        with (
            self.link.connect() as tier,
            SlicesClient(tier, self.store).next_stage(),
            threadpool_limits(1),
            ThreadPoolExecutor(self.workers()) as threads,
        ):
            return sum(threads.map(partial(on_block, tier), range(stride)))


@contextmanager
def sweeping(graph: Graph, link: TierLink, workers: Callable[[], int], unit: float = 1) -> Iterator[Sweep]:
    """Each sweep is one Spark job with a task a worker. Weights are in multiples of `unit`."""
    linker = graph.linker

    def cut(block: Block) -> Iterator[pa.Table]:
        links = linker(block)
        starts = np.searchsorted(links.owners, np.arange(len(links.nodes) + 1))
        cuts = np.r_[0 : len(links.nodes) : PIECE_NODES, links.owners[::PIECE_LINKS], len(links.nodes)]
        for first, end in pairwise(np.unique(cuts)):
            own = slice(starts[first], starts[end])
            weights = ((side[own] / unit).astype(np.float32) for side in (links.outward, links.inward))
            piece = Adjacency(links.nodes[first:end], np.diff(starts[first : end + 1]), links.others[own], *weights)
            yield pa.table({"piece": [pickle.dumps(piece)]})

    def sweep(work: Callable[[Tier, Adjacency], Any]) -> Any:
        def task(batches: Batches) -> Any:
            with link.connect() as tier:
                return sum(work(tier, pickle.loads(piece.as_buffer())) for batch in batches for piece in batch[0])

        return sum(run_on_partitions(pieces.coalesce(workers()), task))

    with ExitStack() as cached:
        made = as_frame(graph.blocks.table(spark_schema("piece binary"), cut))
        pieces = cache_frame(made.repartition(partitions_for(made.sparkSession, 2 * graph.edges)), cached)
        yield sweep
