"""HOPE (Ou et al., 2016): a source and a target vector for each node, whose dot product is a proximity."""

import logging

from psembed.learning.adjacency import Sweep
from psembed.learning.hope import series, svd
from psembed.pipeline.algorithms.base import Model
from psembed.pipeline.embedding.context import Context
from psembed.pipeline.embedding.sizing import Requirements
from psembed.pipeline.settings.schema import Settings
from psembed.psserver.client.job import Job
from psembed.psserver.specs import BLOCK_BYTES, default_slices
from psembed.psserver.wire.tier_pb2 import SlicesSpec, StoreSpec
from psembed.spark_jobs.graph.build import build_graph
from psembed.spark_jobs.graph.lists import SparkSweep, list_table, mean_weight
from psembed.spark_jobs.sources.edges import EdgeTable
from psembed.spark_jobs.training.checkpoints import Checkpoints
from psembed.spark_jobs.vectors import export
from psembed.spark_jobs.vectors import hope as tables

log = logging.getLogger(__name__)

USUAL_PRODUCTS = 6  # with the series, for the estimate of traffic
MESSAGE_COPIES = 4  # of a block of rows, that a server has in memory while it answers


class Hope:
    def __init__(self, table: EdgeTable, settings: Settings) -> None:
        self._settings, self._graph = settings, build_graph(table, settings.directed, settings.repeats)
        self.facts, self.fingerprint = self._graph.facts, self._graph.nodes.fingerprint

    def needs(self, servers: int, workers: int) -> Requirements:
        settings, graph, width = self._settings, self._graph, svd.basis_width(self._settings.dim)

        def spec(dim: int, slices: int) -> StoreSpec:
            shape = SlicesSpec(nodes=graph.nodes.count, dim=dim, seed=settings.seed, ship_seconds=settings.sync_seconds)
            return StoreSpec(partitions=slices, replicas=settings.replicas, slices=shape)

        basis, probe = spec(width, settings.slices or default_slices(width, servers)), spec(1, 1)
        matrix, lists = graph.nodes.count * width * 4, graph.edges * (8 if graph.directed else 16) * basis.partitions
        terms = series.terms_for(series.DECAY) if settings.proximity == "katz" else 2
        return Requirements(
            {"probe0": probe, "probe1": probe, "basis0": basis, "basis1": basis},
            {"train": USUAL_PRODUCTS * (terms * (lists + 2 * matrix) + 6 * matrix), "export": 4 * matrix},
            workers * BLOCK_BYTES * MESSAGE_COPIES * -(-basis.partitions // servers),
        )

    def train(self, context: Context, job: Job, needs: Requirements, checkpoints: Checkpoints) -> Model:
        settings, nodes, link = self._settings, self._graph.nodes, context.link

        def after(products: int) -> None:
            if checkpoints.due():
                checkpoints.save(export.pull_rows(link, stores[0], nodes.count), {"products": products})

        with context.stage("train"):
            unit = mean_weight(self._graph)
            with SparkSweep(list_table(self._graph, unit), link, context.workers) as sweep:
                proximity = self._series(sweep, job, needs, unit)
                stores = _pair(job, needs, "basis")
                done = self._start(context, checkpoints, stores)
                factors = svd.factorise(sweep, stores, proximity, settings.dim, settings.svd_tolerance, done, after)
        if factors.change > settings.svd_tolerance:
            log.warning("singular values still change by %.2g after %d products", factors.change, factors.products)
        figures = {
            "products": factors.products,
            "resumed_at_product": done,
            "terms": proximity.terms,
            "katz_beta": proximity.beta and proximity.beta / unit,
            "mean_weight": unit,
            "singular_values": [float(f"{value:.6g}") for value in factors.values],
            "slices": needs.stores["basis0"].partitions,
        }
        # Singular vectors come in any sign and order, so even from a warm start they are to be rotated.
        vectors, state = (table(nodes, link, stores[0], factors) for table in (tables.embeddings, tables.state))
        return Model(vectors, state, "dot", figures, tables.ROLES)

    def release(self) -> None:
        self._graph.release()

    def _series(self, sweep: Sweep, job: Job, needs: Requirements, unit: float) -> series.Series:
        probes, beta = _pair(job, needs, "probe"), self._settings.katz_beta
        ratios = series.measure_growth(sweep, probes, series.STEPS_TO_CHECK_BETA if beta else series.PROBED_STEPS)
        for store in probes:
            job.drop_store(store)
        if self._settings.proximity == "katz":
            return series.katz(ratios, beta, unit, min(series.LEFT_OUT, self._settings.svd_tolerance))
        return series.common_neighbours(ratios)

    def _start(self, context: Context, checkpoints: Checkpoints, stores: series.Stores) -> int:
        """Load the basis from a checkpoint or the previous run, if there is one. Returns the products done."""
        if saved := checkpoints.load():
            log.info("resuming from the checkpoint after product %d", saved.cursor["products"])
            for store in stores:
                export.push_rows(saved.rows, context.link, store)
            return saved.cursor["products"]
        if context.previous:
            tables.load_targets(context.previous.state, self._graph.nodes, context.link, stores)
        return 0


def _pair(job: Job, needs: Requirements, name: str) -> series.Stores:
    first, second = (job.create_store(f"{name}{k}", needs.stores[f"{name}{k}"]) for k in range(2))
    return first, second
