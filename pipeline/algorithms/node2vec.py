"""node2vec, and DeepWalk as its case p = q = 1: walks on the tier, streamed into skip-gram."""

from collections.abc import Callable

from pyspark.sql import DataFrame

from psembed.learning.skipgram.lane import Lane
from psembed.learning.walks.walker import Walker
from psembed.pipeline.algorithms.base import Model
from psembed.pipeline.algorithms.skipgram import skipgram_needs, train_skipgram
from psembed.pipeline.embedding.context import Context
from psembed.pipeline.embedding.sizing import Requirements
from psembed.pipeline.settings.schema import Settings
from psembed.psserver.client.job import Job
from psembed.spark_jobs.graph.build import build_graph
from psembed.spark_jobs.graph.push import graph_spec, push_graph
from psembed.spark_jobs.graph.walk_table import walk_table
from psembed.spark_jobs.sources.edges import EdgeTable
from psembed.spark_jobs.training.checkpoints import Checkpoints
from psembed.spark_jobs.training.corpus import GraphWalks


class Node2Vec:
    """A subclass that walks the graph in another way replaces `_walker`, or `_corpus` if that needs the tier."""

    def __init__(self, table: EdgeTable, settings: Settings) -> None:
        self._settings, self._graph = settings, build_graph(table, settings.directed, settings.repeats)
        self._walker = Walker(settings.walk_length, settings.p, settings.q, settings.seed)
        self._walks = self._graph.nodes.count * settings.walks_per_node
        self._make_lane: Callable[..., Lane] = Lane
        self.facts, self.fingerprint = self._graph.facts, self._graph.nodes.fingerprint

    def needs_to_walk(self, servers: int) -> Requirements:
        graph, settings = self._graph, self._settings
        pushed = (graph.nodes.count * 21 + graph.entries * (12 if graph.weighted else 4)) * settings.replicas
        traffic = {"push": pushed, "walk": self._walks * (self._walker.length - 1) * self._walker.bytes_per_step}
        return Requirements({"graph": graph_spec(graph, servers, settings.replicas)}, traffic)

    def needs(self, servers: int, workers: int) -> Requirements:
        length, walking = self._walker.length, self.needs_to_walk(servers)
        training = skipgram_needs(
            self._settings, self._graph.nodes.count, self._walks * length, length, servers, workers
        )
        return Requirements(
            walking.stores | training.stores, walking.traffic | training.traffic, training.working_bytes
        )

    def walks(self, context: Context, job: Job, needs: Requirements) -> DataFrame:
        return walk_table(self._graph.nodes, context.link, self._push(context, job, needs), self._walker, self._walks)

    def train(self, context: Context, job: Job, needs: Requirements, checkpoints: Checkpoints) -> Model:
        nodes, corpus = self._graph.nodes, self._corpus(context, job, needs)
        return train_skipgram(context, job, needs, checkpoints, nodes, corpus, corpus.store, self._make_lane)

    def release(self) -> None:
        self._graph.release()

    def _corpus(self, context: Context, job: Job, needs: Requirements) -> GraphWalks:
        store = self._push(context, job, needs)
        return GraphWalks(context.link, store, self._walker, self._walks, self._graph.nodes.type_sizes)

    def _push(self, context: Context, job: Job, needs: Requirements) -> str:
        with context.stage("push"):
            store = job.create_store("graph", needs.stores["graph"])
            push_graph(self._graph, context.link, store)
        return store
