"""HOPE (Ou et al., 2016): a source and a target vector for each node, whose dot product is a proximity.

The proximities are a series in the adjacency matrix, and are never formed. Their truncated SVD is randomised, by
subspace iteration (Halko, Martinsson and Tropp, 2011), so the driver sees only small matrices.

A tall matrix X is the U of two stores alike. A product's partial sums go back and forth between their V, so no sweep
writes what it reads, and a task that runs twice does no harm.
"""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator

from psembed.errors import DivergedError, require
from psembed.pipeline import settings
from psembed.pipeline.algorithms.base import Algorithm, Model, TrainingJob, graph_of, vectors_spec
from psembed.pipeline.job import Requirements
from psembed.psserver.client import Tier
from psembed.psserver.client.slices import SlicesClient, V
from psembed.psserver.specs import BLOCK_BYTES, MAX_DIM, slices_spec, whole_lines
from psembed.runs.report import TrainingFigures
from psembed.spark_jobs.engine.tasks import TaskTable, TierLink, sum_on_tier
from psembed.spark_jobs.graph.blocks import Nodes
from psembed.spark_jobs.sources.edges import EdgeTable
from psembed.spark_jobs.training import export
from psembed.spark_jobs.training.export import BYTES, VECTOR, Rows, model_tables
from psembed.spark_jobs.training.propagation import Adjacency, Sweep
from psembed.spark_jobs.training.rounds import sweeping
from psembed.spark_jobs.training.warm import Matching
from psembed.spark_jobs.vectors import binary_matrix

log = logging.getLogger(__name__)

STEPS_TO_CHECK_BETA = 16
LARGEST_DECAY = 0.9

Stores = tuple[str, str]

ROLES = {"vector": "node", "source": "source", "target": "target"}

USUAL_PRODUCTS = 6  # with the series, for the estimate of traffic
MESSAGE_COPIES = 4  # of a block of rows, that a server has in memory while it answers


@dataclass(frozen=True)
class HopeRecipe:
    decay: float = 0.3  # by default, the size of each of Katz's terms against the one before
    left_out: float = 0.01  # the size, against the first, of the first term that is left out
    probed_steps: int = 4  # products that measure the adjacency matrix's largest eigenvalue
    spare_columns: int = 10  # they speed up the last of the wanted ones
    most_products: int = 30
    noise: float = 1e-5  # a singular value below this share of the largest is rounding, and its column is left zero


RECIPE = HopeRecipe()


@dataclass(frozen=True)
class Series:
    """Katz's A + beta A^2 + ... + beta^(terms - 1) A^terms, or without a beta, A^terms alone."""

    terms: int
    beta: float | None
    growth: float  # by which a product with A lengthens a vector, at most

    @property
    def scale(self) -> float:
        """What `multiply` divides by, to stay within float32."""
        return self.growth ** (1 if self.beta else self.terms)

    def multiply(self, sweep: Sweep, stores: Stores, transposed: bool) -> np.ndarray:
        """Put the series or its transpose, times X over `scale`, into the first store's V. Returns its Gram matrix."""
        for term in range(1, self.terms + 1):
            target, source = stores if (self.terms - term) % 2 == 0 else stores[::-1]
            last = term == self.terms
            factor = self.beta if self.beta and not last else 1 / self.growth
            u = factor * (term == 1 or bool(self.beta))
            v = factor * (term > 1)
            gram = sweep(partial(_multiply, source, target, transposed, u, v, last))
        return gram


def measure_growth(sweep: Sweep, stores: Stores, steps: int = RECIPE.probed_steps) -> list[float]:
    """By how much each of the first products with A lengthens a vector of ones. The last is 0 if no path is so long.

    The stores have one column. The ratios tend to A's largest eigenvalue.
    """
    length = math.sqrt(sweep(partial(_fill, stores[0])))
    ratios = []
    for step in range(steps):
        source = stores[step % 2]
        target = stores[1 - step % 2]
        length = math.sqrt(sweep(partial(_multiply, source, target, False, 0, 1 / length, True)).item())
        ratios.append(length)
        if not length:
            break
    return ratios


def terms_for(decay: float, left_out: float = RECIPE.left_out) -> int:
    return math.ceil(math.log(left_out) / math.log(max(decay, 1e-30)))


def katz(ratios: list[float], beta: float | None, unit: float, left_out: float = RECIPE.left_out) -> Series:
    """`beta` is the user's, for weights that are `unit` times those of A."""
    growth = max(ratios)
    decay = RECIPE.decay if beta is None else beta * unit * growth
    require(
        decay <= LARGEST_DECAY,
        f"--katz-beta {beta} is too large for this graph: long paths would outweigh short ones; "
        f"give at most {0.99 * LARGEST_DECAY / growth / unit:.3g}, or leave it out",
    )
    terms = terms_for(decay, left_out)
    return Series(terms if ratios[-1] else min(terms, len(ratios) - 1), max(decay, 1e-30) / growth, growth)


def common_neighbours(ratios: list[float]) -> Series:
    require(ratios[1], "--proximity common-neighbours needs a path of two edges, and there is none; use katz")
    return Series(2, None, max(ratios))


def _fill(store: str, tier: Tier, block: Adjacency) -> int:
    SlicesClient(tier, store).write_matrix(block.nodes, V, np.ones((len(block.nodes), 1)))
    return len(block.nodes)


def _multiply(
    source: str, target: str, transposed: bool, u: float, v: float, gram: bool, tier: Tier, block: Adjacency
) -> np.ndarray | int:
    sums = SlicesClient(tier, source).multiply(*block.rows(transposed), u, v)
    SlicesClient(tier, target).write_matrix(block.nodes, V, sums)
    exact = sums.astype(np.float64)
    return exact.T @ exact if gram else 0


def basis_width(rank: int) -> int:
    return min(MAX_DIM, whole_lines(rank + RECIPE.spare_columns))


@dataclass(frozen=True)
class Factors:
    """The first store holds an orthonormal X in U, and its product with the series or its transpose in V."""

    values: np.ndarray  # singular, in falling order
    from_u: np.ndarray
    from_v: np.ndarray
    transposed: bool
    products: int
    change: float

    def vectors(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Source and target vectors, whose dot product is the proximity, from rows of the first store."""
        right = (rows[:, 0] @ self.from_u).astype(np.float32)
        left = (rows[:, 1] @ self.from_v).astype(np.float32)
        return (right, left) if self.transposed else (left, right)


def factorise(
    sweep: Sweep,
    stores: Stores,
    series: Series,
    rank: int,
    tolerance: float,
    done: int = 0,
    after: Callable[[int], None] = lambda _: None,
) -> Factors:
    """Multiply by the series and by its transpose in turn, from the X that `done` products have left in the stores.

    It ends once no singular value changes by more than the share `tolerance`.
    `after` is told the number of products whenever the stores hold a new X.
    """
    before = np.zeros(rank)
    products = done
    while True:
        transposed = products % 2 == 1
        products += 1
        gram = series.multiply(sweep, stores, transposed)
        if not (np.isfinite(gram).all() and gram.any()):
            raise DivergedError("the proximities are out of float32's range; bring the edges' weights closer together")
        squares, axes = (part[..., ::-1] for part in np.linalg.eigh(gram))
        values = np.sqrt(np.maximum(squares, squares[0] * 1e-14))
        kept = values[:rank] > RECIPE.noise * values[0]
        change = float(np.abs(1 - before / values[:rank])[kept].max())
        if products > max(2, done + 1) and (change <= tolerance or products >= RECIPE.most_products):
            break
        sweep(partial(_orthonormalise, stores, axes / values))
        after(products)
        before = values[:rank]
    from_u = axes[:, :rank] * kept * np.sqrt(values[:rank] * series.scale)
    return Factors(values[:rank] * kept * series.scale, from_u, from_u / values[:rank], transposed, products, change)


def start_from(slices: list[SlicesClient], nodes: np.ndarray, targets: np.ndarray) -> None:
    """Begin X at an earlier run's target vectors, with enough randomness left to find what is new."""
    dim = slices[0].dim
    start = np.random.default_rng(int(nodes[0])).uniform(-1, 1, (len(nodes), dim)) * (0.5 / dim) ** 0.5
    start[:, : targets.shape[1]] += targets * slices[0].nodes ** 0.5
    for store in slices:
        store.write(nodes, np.stack([start, start], axis=1), np.ones((len(nodes), 2)))


def _orthonormalise(stores: Stores, whitening: np.ndarray, tier: Tier, block: Adjacency) -> int:
    values, history = SlicesClient(tier, stores[0]).read(block.nodes)
    values[:, 0] = values[:, 1] @ whitening
    for store in stores:
        SlicesClient(tier, store).write(block.nodes, values, history)
    return 0


def tables(nodes: Nodes, link: TierLink, store: str, factors: Factors) -> tuple[TaskTable, TaskTable]:
    """The vectors and the state. `vector` is the sum of `source` and `target`, since either may be zero."""

    def side(*numbers: int) -> Callable[[Rows], np.ndarray]:
        return lambda rows: np.take(factors.vectors(rows.stored[0]), numbers, axis=0).sum(axis=0)

    roles = {"vector": (VECTOR, side(0, 1)), "source": (VECTOR, side(0)), "target": (VECTOR, side(1))}
    return model_tables(nodes, link, store, roles, {"v": (BYTES, side(1))})


def load_targets(previous: Matching, link: TierLink, stores: Stores) -> None:
    def load(tier: Tier, batch: pa.RecordBatch) -> None:
        if len(known := batch.filter(batch["v"].is_valid())):
            slices = [SlicesClient(tier, store) for store in stores]
            start_from(slices, known["index"].to_numpy(), binary_matrix(known["v"]))

    sum_on_tier(previous.rows("v"), link, load)


class Hope(Algorithm):
    class Settings(settings.Settings):
        proximity: Literal["katz", "common-neighbours"] = Field(
            "katz", description="hope: count paths of any length, or those of two edges."
        )
        katz_beta: float | None = Field(
            None, gt=0, description="hope: each further edge multiplies a path by this (default: to suit the graph)."
        )
        svd_tolerance: float = Field(
            0.05, ge=1e-6, le=1, description="hope: stop once no singular value changes by more than this share."
        )

        @model_validator(mode="after")
        def _check(self) -> Self:
            require(not self.katz_beta or self.proximity == "katz", "--katz-beta is for --proximity katz")
            return self

    ignores = frozenset({"learning_rate"})
    inference = "mean"
    recipe = RECIPE

    def __init__(self, table: EdgeTable, settings: Settings, until: ExitStack) -> None:
        super().__init__(graph_of(table, settings, until))
        self._settings = settings

    def requirements(self, servers: int, workers: int) -> Requirements:
        settings = self._settings
        graph = self.graph
        width = basis_width(self._settings.dim)
        basis = vectors_spec(settings, graph.nodes.count, width, servers)
        probe = slices_spec(graph.nodes.count, 1, servers, settings.replicas, settings.sync_seconds, settings.seed)
        matrix = graph.nodes.count * width * 4
        lists = graph.edges * (8 if graph.directed else 16) * basis.partitions
        terms = terms_for(RECIPE.decay) if settings.proximity == "katz" else 2
        return Requirements(
            {"probe0": probe, "probe1": probe, "basis0": basis, "basis1": basis},
            {"train": USUAL_PRODUCTS * (terms * (lists + 2 * matrix) + 6 * matrix), "export": 4 * matrix},
            workers * BLOCK_BYTES * MESSAGE_COPIES * -(-basis.partitions // servers),
        )

    def train(self, job: TrainingJob) -> Model:
        settings = self._settings
        nodes = self.nodes
        link = job.context.link

        def after(products: int) -> None:
            job.checkpoints.save_slices_if_due(link, stores[0], nodes.count, {"products": products})

        with job.context.stage("train"):
            unit = job.graph.sizes.mean_weight if job.graph.sizes.weighted else job.graph.sizes.heaviest
            with sweeping(job.graph, link, job.context.workers, unit) as sweep:
                proximity = self._series(sweep, job, unit)
                stores = job.store("basis0"), job.store("basis1")
                done, resumed_at = self._start(job, stores)
                factors = factorise(sweep, stores, proximity, settings.dim, settings.svd_tolerance, done, after)
        if factors.change > settings.svd_tolerance:
            log.warning("singular values still change by %.2g after %d products", factors.change, factors.products)
        figures = {
            "products": factors.products,
            "resumed_at_product": resumed_at,
            "terms": proximity.terms,
            "katz_beta": proximity.beta and proximity.beta / unit,
            "mean_weight": unit,
            "singular_values": [float(f"{value:.6g}") for value in factors.values],
            "slices": job.requirements.stores["basis0"].partitions,
        }
        # Singular vectors come in any sign and order, so even from a warm start they are to be rotated.
        vectors, state = tables(nodes, link, stores[0], factors)
        return Model(vectors, state, "dot", TrainingFigures(**figures), ROLES)

    def _series(self, sweep: Sweep, job: TrainingJob, unit: float) -> Series:
        probes = (job.create_store("probe0"), job.create_store("probe1"))
        beta = self._settings.katz_beta
        ratios = measure_growth(sweep, probes, STEPS_TO_CHECK_BETA if beta else RECIPE.probed_steps)
        for store in probes:
            job.lease.drop_store(store)
        if self._settings.proximity == "katz":
            return katz(ratios, beta, unit, min(RECIPE.left_out, self._settings.svd_tolerance))
        return common_neighbours(ratios)

    def _start(self, job: TrainingJob, stores: Stores) -> tuple[int, int]:
        """Load the basis from any checkpoint or previous run. Returns the products done, and those resumed from."""
        if saved := job.checkpoints.load():
            log.info("resuming from the checkpoint after product %d", saved.cursor["products"])
            for store in stores:
                export.push_rows(saved.rows, job.context.link, store)
            return saved.cursor["products"], saved.cursor["products"]
        if job.trial:  # the basis is as it was before the trial's last product
            return job.trial["products"] - 1, job.trial["resumed_at_product"]
        if job.warm:
            load_targets(job.warm.matching, job.context.link, stores)
        return 0, 0
