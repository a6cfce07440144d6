"""LINE (Tang et al., 2015): edges drawn by weight, trained on the column slices."""

import math
from dataclasses import replace
from functools import partial

from psembed.learning.skipgram.edge_lane import EdgeLane, decay_for
from psembed.learning.walks.edges import PIECE_EDGES, EdgeSampler
from psembed.pipeline.algorithms.base import Model
from psembed.pipeline.algorithms.node2vec import Node2Vec
from psembed.pipeline.embedding.context import Context
from psembed.pipeline.embedding.sizing import Requirements
from psembed.pipeline.settings.schema import Settings
from psembed.psserver.client.job import Job
from psembed.psserver.specs import EDGE_SLOTS
from psembed.spark_jobs.graph.push import spread
from psembed.spark_jobs.graph.strengths import push_strengths, strengths_shape
from psembed.spark_jobs.sources.edges import EdgeTable
from psembed.spark_jobs.training.checkpoints import Checkpoints
from psembed.spark_jobs.training.corpus import GraphWalks


class Line(Node2Vec):
    def __init__(self, table: EdgeTable, settings: Settings) -> None:
        super().__init__(table, settings)
        self._cut = {"first": settings.dim, "second": 0, "both": settings.dim // 2}[settings.order]
        self._walker = self._sampler = EdgeSampler(2 * PIECE_EDGES, 1, 1, settings.seed)
        self._walks = math.ceil(self._graph.nodes.count * settings.samples_per_node / PIECE_EDGES)
        decay = decay_for(self._graph.entries / self._graph.nodes.count)
        self._make_lane = partial(EdgeLane, first_order_columns=self._cut, decay=decay)

    def needs(self, servers: int, workers: int) -> Requirements:
        needs = super().needs(servers, workers)
        sources = spread(strengths_shape(self._graph), servers, self._settings.replicas)
        trained = self._walks * PIECE_EDGES * needs.stores["vectors"].partitions * (2 * EDGE_SLOTS + 8)
        return replace(needs, stores=needs.stores | {"sources": sources}, traffic=needs.traffic | {"train": trained})

    def train(self, context: Context, job: Job, needs: Requirements, checkpoints: Checkpoints) -> Model:
        model = super().train(context, job, needs, checkpoints)
        return replace(model, cuts=(self._cut,)) if self._settings.order == "both" else model

    def _corpus(self, context: Context, job: Job, needs: Requirements) -> GraphWalks:
        corpus = super()._corpus(context, job, needs)
        with context.stage("push sources"):
            sources = job.create_store("sources", needs.stores["sources"])
            shares = push_strengths(self._graph, context.link, sources)
        return replace(corpus, walker=replace(self._sampler, sources=sources, shares=shares))
