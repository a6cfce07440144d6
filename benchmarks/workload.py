"""Walks to train on without Spark, in the same batches for psembed's slices and for each baseline."""

import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.graphs import Graph, power_law_graph
from psembed.psserver.client import Job
from psembed.psserver.client.slices import SlicesClient
from psembed.psserver.kernels import skipgram
from psembed.psserver.specs import NEGATIVES
from psembed.psserver.wire import slices_pb2 as pb
from psembed.psserver.wire.tier_pb2 import SlicesSpec, StoreSpec
from psembed.spark_jobs.training.lanes import Lane, Pieces, Profile, Schedule, SkipGramRecipe

WALKS_EACH, LENGTH, WINDOW, RATE = 10, 80, 10, 0.2
LARGE, SAMPLE = 1_000_000, 50_000  # nodes of a graph too large for the CPU cache, and the number of its walks kept


class SlicedLane(Lane):
    """Exchanges products even with a lone slice, which stands for one of several."""

    leaves_update = False


class Batch(NamedTuple):
    tokens: np.ndarray
    lengths: np.ndarray
    ranges: np.ndarray
    rate: float

    def message(self) -> pb.Batch:
        return pb.Batch(tokens=self.tokens.tobytes(), lengths=self.lengths.tobytes(), ranges=self.ranges.tobytes())


@dataclass(frozen=True)
class Workload:
    """`walks` are some or all of a default run's walks. Batches have the same size as in the full run."""

    nodes: int
    walks: np.ndarray
    seed: int = 0
    dim: int = 128
    lanes: int = 2

    @classmethod
    def on(cls, graph: Graph, count: int | None = None, seed: int = 0, **shape: int) -> "Workload":
        """`graph` must be numbered by descending degree."""
        nodes, random, lists = len(graph.ids), np.random.default_rng(seed), graph.adjacency()
        steps = [np.concatenate([random.permutation(nodes) for _ in range(WALKS_EACH)])[:count]]
        for _ in range(LENGTH - 1):
            steps.append(lists.indices[random.integers(lists.indptr[steps[-1]], lists.indptr[steps[-1] + 1])])
        return cls(nodes, np.stack(steps, axis=1).astype(np.int32), seed, **shape)

    @classmethod
    def load(cls, path: str | Path) -> "Workload":
        saved = np.load(path)
        return cls(int(saved["nodes"]), saved["walks"])

    def profile(self) -> Profile:
        sample = self.walks[:8192]
        return Profile.from_sample(sample.ravel(), np.full(len(sample), LENGTH), self.nodes * WALKS_EACH, [self.nodes])

    def schedule(self) -> Schedule:
        return Schedule.derive(SkipGramRecipe(), self.profile(), WINDOW, RATE, self.seed, self.lanes)

    def spec(self, slices: int) -> StoreSpec:
        shape = SlicesSpec(nodes=self.nodes, dim=self.dim, seed=self.seed, ship_seconds=5)
        return StoreSpec(partitions=slices, replicas=1, slices=shape)

    def batches(self, schedule: Schedule, lane: int, range_size: int = SkipGramRecipe.range_size) -> Iterator[Batch]:
        """One worker's batches, with the negatives and learning rates that real training would use."""
        walks, size = self.walks[lane :: self.lanes], max(1, schedule.batch_tokens(self.lanes) // LENGTH)
        for first in range(0, len(walks), size):
            part, noise = walks[first : first + size], (schedule.noise_bounds, schedule.noise_shares)
            ranges = skipgram.draw_ranges(self.seed, (lane << 28) + first, len(part), range_size, *noise)
            yield Batch(
                part.ravel(), np.full(len(part), LENGTH, np.uint16), ranges, schedule.rate_at(first / len(walks))
            )

    def in_lanes(self, work: Callable[[int], object]) -> None:
        with ThreadPoolExecutor(self.lanes) as pool:
            list(pool.map(work, range(self.lanes)))

    def new_slices(self, job: Job, count: int) -> SlicesClient:
        slices = SlicesClient(job.tier, job.create_store(uuid.uuid4().hex, self.spec(count)))
        hubs, history = self.profile().damping(self.schedule().in_flight)
        slices.write(hubs, None, history)
        return slices

    def train_slices(self, slices: SlicesClient, schedule: Schedule, turn: int = 0, turns: int = 1) -> int:
        """Train as psembed does, and return the bytes of the messages."""

        def work(number: int) -> None:
            walks, lane = (
                self.walks[number :: self.lanes],
                SlicedLane(slices.store, schedule, turn, turns, number, self.lanes),
            )
            lane.train(slices.tier, lambda _: iter([Pieces(0, walks.ravel(), np.full(len(walks), LENGTH))]), len(walks))

        before = slices.tier.peers.traffic["Train"]
        self.in_lanes(work)
        return slices.tier.peers.traffic["Train"] - before


def save_large(folder: Path, nodes: int) -> Path:
    """Walks on a generated graph, for `Workload.load`. An existing file is reused."""
    path = folder / f"walks-{nodes}.npz"
    if not path.exists():
        graph = power_law_graph(nodes, 10 * nodes).by_degree()
        np.savez(path, nodes=nodes, walks=Workload.on(graph, min(nodes, SAMPLE)).walks)
    return path


def negatives_of(ranges: np.ndarray, walks: int, nodes: int) -> np.ndarray:
    """Each walk's negatives, from the first rows of its ranges."""
    size = NEGATIVES * walks // ranges.size
    return ((ranges.reshape(-1, 1) + np.arange(size, dtype=np.int32)) % np.int32(nodes)).reshape(walks, NEGATIVES)


def step_on_whole_rows(rows: np.ndarray, history: np.ndarray, batch: Batch, negatives: np.ndarray) -> None:
    """One training step with psembed's kernels, in a process that holds every column."""
    kept = rows, history, batch.tokens, batch.lengths, negatives, WINDOW
    logits = skipgram.sum_parts([skipgram.dots(*kept)], batch.lengths, NEGATIVES + 2 * WINDOW)
    skipgram.adjust(*kept, logits, np.float32(1 / 128), np.float32(batch.rate), np.float32(SkipGramRecipe.decay))
