"""Skip-gram as a stage of any algorithm that has walks, and on the user's own sequences."""

from collections.abc import Callable

import numpy as np
from pyspark.sql import DataFrame

from psembed.learning.skipgram.lane import Lane
from psembed.learning.skipgram.recipe import IN_FLIGHT_SHARE
from psembed.pipeline.algorithms.base import Model
from psembed.pipeline.cli.progress import Reading
from psembed.pipeline.embedding.context import Context
from psembed.pipeline.embedding.sizing import Requirements
from psembed.pipeline.refresh.gates import typical_length
from psembed.pipeline.settings.schema import Settings
from psembed.psserver.client.job import Job
from psembed.psserver.client.slices import SlicesClient
from psembed.psserver.specs import BLOCK_BYTES, NEGATIVES, default_slices
from psembed.psserver.wire.tier_pb2 import SlicesSpec, StoreSpec
from psembed.spark_jobs.graph.numbering import Nodes
from psembed.spark_jobs.refresh.focus import WARM_RATE, FocusedWalks
from psembed.spark_jobs.refresh.warm import warm_start
from psembed.spark_jobs.training.checkpoints import Checkpoints
from psembed.spark_jobs.training.corpus import Corpus, GraphWalks
from psembed.spark_jobs.training.rounds import Training
from psembed.spark_jobs.training.sequences import Sequences
from psembed.spark_jobs.vectors import export

LEARNING_RATE = 0.2
SAMPLED_ROWS = 1024
MESSAGE_COPIES = 8  # of a batch's products and logits, that a session's thread has in memory at its peak


def skipgram_needs(
    settings: Settings, nodes: int, tokens: int, longest: int, servers: int, workers: int
) -> Requirements:
    slices = settings.slices or default_slices(settings.dim, servers)
    shape = SlicesSpec(nodes=nodes, dim=settings.dim, seed=settings.seed, ship_seconds=settings.sync_seconds)
    slots = NEGATIVES + 2 * min(settings.window, longest - 1)
    in_flight = min(int(tokens * IN_FLIGHT_SHARE) * slots, workers * BLOCK_BYTES)
    return Requirements(
        {"vectors": StoreSpec(partitions=slices, replicas=settings.replicas, slices=shape)},
        {"train": tokens * slices * (2 * slots + 4), "export": nodes * settings.dim * 16},
        in_flight * MESSAGE_COPIES * -(-slices // servers),
    )


def train_skipgram(
    context: Context,
    job: Job,
    needs: Requirements,
    checkpoints: Checkpoints,
    nodes: Nodes,
    corpus: Corpus,
    graph: str | None = None,
    make_lane: Callable[..., Lane] = Lane,
    usual_rate: float = LEARNING_RATE,
) -> Model:
    """With the store of the nodes' `graph`, the vectors are smoothed, and walks on the tier start warm in a refresh."""
    settings, link = context.settings, context.link
    store = job.create_store("vectors", needs.stores["vectors"])
    changes = share = None
    if context.previous and graph and isinstance(corpus, GraphWalks):
        with context.stage("warm start"):
            changes = warm_start(context.previous, nodes, link, graph, store)
        if changes:
            corpus = FocusedWalks(corpus, changes, context.previous.salt)
            share = corpus.focus.share
    training = Training(link, store, corpus, checkpoints, context.workers, share, make_lane=make_lane)
    slices = SlicesClient(context.tier, store)

    def gauge() -> Reading | None:
        if seen := training.progress(slices):
            return Reading(seen[0], seen[0] * training.expected_tokens, "tokens", f"loss {seen[1]:.3f}")
        return None

    rate = (settings.learning_rate or usual_rate) * (WARM_RATE if changes else 1)
    with context.stage("train", gauge):
        figures = training.run(settings.window, rate, settings.seed)
    figures["slices"] = needs.stores["vectors"].partitions
    figures["length"] = _typical_length(slices, nodes.count)
    if changes:
        figures["changed"] = changes.nodes
    vectors = export.embeddings(nodes, link, store, graph, settings.smooth)
    return Model(vectors, export.state(nodes, link, store, graph), "cosine", figures, warm=changes is not None)


def _typical_length(slices: SlicesClient, nodes: int) -> float:
    """Of U + V, in a sample. Smoothed vectors all have one length, and so cannot show it creeping over the nights."""
    sample = np.linspace(0, nodes - 1, min(nodes, SAMPLED_ROWS)).astype(np.int32)
    return typical_length(slices.read(sample)[0].sum(axis=1))


class SkipGram:
    """The algorithm of `psembed train`."""

    def __init__(self, walks: DataFrame, name: str, settings: Settings) -> None:
        self._settings, self._corpus = settings, Sequences(walks, name, settings.window, settings.seed)
        self.facts, self.fingerprint = self._corpus.facts, self._corpus.nodes.fingerprint

    def needs(self, servers: int, workers: int) -> Requirements:
        corpus = self._corpus
        return skipgram_needs(self._settings, corpus.nodes.count, corpus.tokens, corpus.longest, servers, workers)

    def train(self, context: Context, job: Job, needs: Requirements, checkpoints: Checkpoints) -> Model:
        self._corpus.link = context.link
        return train_skipgram(context, job, needs, checkpoints, self._corpus.nodes, self._corpus)

    def release(self) -> None:
        self._corpus.release()
