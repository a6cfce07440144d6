"""Walks that never go back in time (Nguyen et al., 2018), and that favour recent edges."""

import math
from dataclasses import replace

from psembed.learning.walks.constrained import TemporalWalker
from psembed.pipeline.algorithms.node2vec import Node2Vec
from psembed.pipeline.embedding.context import Context
from psembed.pipeline.embedding.sizing import Requirements
from psembed.pipeline.settings.schema import Settings
from psembed.psserver.client.job import Job
from psembed.spark_jobs.graph.events import Events, favour_recent
from psembed.spark_jobs.graph.push import spread
from psembed.spark_jobs.sources.edges import EdgeTable
from psembed.spark_jobs.training.corpus import GraphWalks

TOKEN_SHARE = 0.5  # of the tokens that the walks would have if none ended early


class Temporal(Node2Vec):
    def __init__(self, table: EdgeTable, settings: Settings) -> None:
        table = favour_recent(table, 0 if settings.half_life else settings.recency)
        super().__init__(table, settings)
        self._events = Events.of(table, self._graph)
        self._walker = TemporalWalker(settings.walk_length, 1, 1, settings.seed)
        self.fingerprint ^= self._events.fingerprint
        rows = self.facts["rows"]
        rows["used"], rows["merged"] = rows["used"] + rows["merged"], 0

    def needs(self, servers: int, workers: int) -> Requirements:
        needs, shape, replicas = super().needs(servers, workers), self._events.shape, self._settings.replicas
        stores = needs.stores | {"graph": spread(shape, servers, replicas)}
        pushed = (shape.nodes * 21 + shape.entries * 20) * replicas
        return replace(needs, stores=stores, traffic=needs.traffic | {"push": pushed})

    def release(self) -> None:
        self._events.release()
        super().release()

    def _corpus(self, context: Context, job: Job, needs: Requirements) -> GraphWalks:
        """Most walks run out of later events within a few steps, so more of them are started."""
        corpus = super()._corpus(context, job, needs)
        times = math.ceil(TOKEN_SHARE * corpus.total * self._walker.length / corpus.profile().tokens)
        return replace(corpus, total=corpus.total * times)

    def _push(self, context: Context, job: Job, needs: Requirements) -> str:
        with context.stage("push"):
            store = job.create_store("graph", needs.stores["graph"])
            self._events.push(context.link, store)
        return store
