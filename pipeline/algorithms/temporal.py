"""Walks that never go back in time (Nguyen et al., 2018), and that favour recent edges."""

import math
from dataclasses import replace
from typing import Self

from pydantic import Field, model_validator

from psembed.errors import require
from psembed.learning.skipgram.recipe import TemporalRecipe
from psembed.learning.walks.constrained import TemporalWalker
from psembed.pipeline.algorithms.base import TrainingJob
from psembed.pipeline.algorithms.sampled import SampledAlgorithm, WalkSampler, WalkSettings
from psembed.pipeline.algorithms.skipgram import SkipGram, SmoothedSettings, WindowSettings
from psembed.pipeline.embedding.context import Context
from psembed.pipeline.embedding.sizing import Requirements
from psembed.spark_jobs.graph.build import build_graph
from psembed.spark_jobs.graph.events import Events, favour_recent
from psembed.spark_jobs.graph.push import spread
from psembed.spark_jobs.sources.edges import EdgeTable
from psembed.spark_jobs.training.corpus import GraphWalks

RECENCY = 2.0


class EventSampler(WalkSampler):
    """Walks on every event, with no repeats merged."""

    def __init__(self, table: EdgeTable, settings: "Temporal.Settings") -> None:
        graph = build_graph(table, settings.directed, settings.repeats)
        walker = TemporalWalker(settings.walk_length, 1, 1, settings.seed)
        super().__init__(graph, walker, graph.nodes.count * settings.walks_per_node, settings)
        self._events, rows = Events.of(table, graph), self.summary.rows
        self.fingerprint ^= self._events.fingerprint
        rows.used, rows.merged = rows.used + rows.merged, 0

    def requirements(self, servers: int) -> Requirements:
        shape, replicas = self._events.shape, self.settings.replicas
        pushed = (shape.nodes * 21 + shape.entries * 20) * replicas
        return super().requirements(servers) | Requirements(
            {"graph": spread(shape, servers, replicas)}, {"push": pushed}
        )

    def load(self, job: TrainingJob) -> GraphWalks:
        """Most walks run out of later events within a few steps, so more of them are started."""
        corpus = super().load(job)
        times = math.ceil(TemporalRecipe.token_share * self.tokens / corpus.profile().tokens)
        return replace(corpus, total=corpus.total * times)

    def push(self, context: Context, store: str) -> None:
        with context.stage("push"):
            self._events.push(context.link, store)

    def release(self) -> None:
        self._events.release()
        super().release()


class Temporal(SampledAlgorithm[EventSampler]):
    class Settings(SmoothedSettings, WindowSettings, WalkSettings):
        recency: float = Field(
            RECENCY, ge=0, le=1000, description="temporal: times that a weight halves over the edges' mean age."
        )

        @model_validator(mode="after")
        def _check(self) -> Self:
            require(not self.half_life or self.recency == RECENCY, "--half-life takes the place of --recency; give one")
            return self

    ignores = frozenset({"repeats"})

    def __init__(self, table: EdgeTable, settings: Settings) -> None:
        sampler = EventSampler(favour_recent(table, 0 if settings.half_life else settings.recency), settings)
        super().__init__(sampler, SkipGram(settings, settings.window, TemporalRecipe()))
