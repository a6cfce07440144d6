"""struc2vec (Ribeiro, Saverese and Figueiredo, 2017): walks among nodes whose surroundings look alike."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from pyspark.sql import functions as F

from psembed.learning.struc2vec.layers import Layers
from psembed.learning.struc2vec.sequences import BINS, DegreeSequences
from psembed.learning.walks.layered import LayeredWalker
from psembed.pipeline.algorithms.base import Model
from psembed.pipeline.algorithms.skipgram import skipgram_needs, train_skipgram
from psembed.pipeline.embedding.context import Context
from psembed.pipeline.embedding.sizing import Requirements
from psembed.pipeline.settings.schema import Settings
from psembed.psserver.client.job import Job
from psembed.psserver.client.tier import Tier
from psembed.psserver.specs import default_slices
from psembed.psserver.wire.tier_pb2 import SlicesSpec, StoreSpec
from psembed.spark_jobs.engine.tasks import run_tasks
from psembed.spark_jobs.graph.build import build_graph
from psembed.spark_jobs.graph.lists import SparkSweep, list_table
from psembed.spark_jobs.graph.push import seal, spread
from psembed.spark_jobs.sources.edges import EdgeTable
from psembed.spark_jobs.training.checkpoints import Checkpoints
from psembed.spark_jobs.training.corpus import GraphWalks

LEARNING_RATE = 0.05  # a walk comes back to a few close peers many times, and their steps add up


class Struc2Vec:
    predicts_edges = False

    def __init__(self, table: EdgeTable, settings: Settings) -> None:
        # With every edge weighing 1, nodes are numbered by degree, which the choice of candidates relies on.
        unweighted = replace(table, rows=table.rows.withColumn("weight", F.signum("weight")))
        self._settings, self._graph = settings, build_graph(unweighted, False, "max")
        self._layers = Layers(self._graph.nodes.count, settings.layers)
        self._walker = LayeredWalker(settings.walk_length, 1, 1, settings.seed)
        self._walks = self._graph.nodes.count * settings.walks_per_node
        self._histograms = [f"degrees{k}" for k in range(math.ceil(settings.layers / 2))]
        self.facts, self.fingerprint = self._graph.facts, self._graph.nodes.fingerprint

    def needs(self, servers: int, workers: int) -> Requirements:
        settings, layers, length = self._settings, self._layers, self._walker.length
        training = skipgram_needs(settings, layers.nodes, self._walks * length, length, servers, workers)
        shape = SlicesSpec(nodes=layers.nodes, dim=BINS, ship_seconds=settings.sync_seconds)
        histograms = StoreSpec(partitions=default_slices(BINS, servers), replicas=settings.replicas, slices=shape)
        layered, peers = (spread(shape, servers, settings.replicas) for shape in layers.shapes())
        stores = dict.fromkeys(self._histograms, histograms) | {"layered": layered, "peers": peers}
        traffic = {
            "degrees": layers.count * (layers.nodes * BINS * 12 + self._graph.entries * 8 * histograms.partitions),
            "push": layers.rows_read * layers.count * BINS * 4
            + (layered.graph.entries + peers.graph.entries) * 12 * settings.replicas,
            "walk": self._walks * (length - 1) * self._walker.bytes_per_step,
        }
        return Requirements(stores | training.stores, traffic | training.traffic, training.working_bytes)

    def train(self, context: Context, job: Job, needs: Requirements, checkpoints: Checkpoints) -> Model:
        nodes, layers = self._graph.nodes, self._layers
        with context.stage("degrees"):
            histograms = tuple(job.create_store(name, needs.stores[name]) for name in self._histograms)
            sequences = DegreeSequences(histograms, layers.count, self.facts["hubs"][0]["neighbours"])
            with SparkSweep(list_table(self._graph), context.link, context.workers) as sweep:
                sequences.fill(sweep)
        with context.stage("push"):
            stores = layered, peers = tuple(job.create_store(name, needs.stores[name]) for name in ("layered", "peers"))
            with context.link.connect() as tier:
                means = layers.mean_weights(tier, sequences)
            _for_each_block(context, layers.blocks, partial(layers.push_degrees, (layered, peers)))
            _for_each_block(context, layers.blocks, partial(layers.push_entries, sequences, means, (layered, peers)))
            for store in stores:
                seal(context.link, store)
            for store in histograms:
                job.drop_store(store)
        corpus = GraphWalks(context.link, peers, replace(self._walker, layered=layered), self._walks, nodes.type_sizes)
        return train_skipgram(context, job, needs, checkpoints, nodes, corpus, peers, usual_rate=LEARNING_RATE)

    def release(self) -> None:
        self._graph.release()


def _for_each_block(context: Context, blocks: int, work: Callable[[Tier, int], None]) -> None:
    link, tasks = context.link, min(blocks, context.workers())

    def task(number: int) -> None:
        with link.connect() as tier:
            for block in range(number, blocks, tasks):
                work(tier, block)

    run_tasks(context.spark, tasks, task)
