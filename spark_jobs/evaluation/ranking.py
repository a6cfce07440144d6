"""Scores top-k recommendations against test edges, for a sample of their sources, beside the baselines."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Self

import numpy as np
import pyarrow as pa
from pydantic import BaseModel
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from psembed.learning.metrics.ranking import TopScores, top_scores
from psembed.spark_jobs.engine.caching import kept
from psembed.spark_jobs.engine.versions import (
    collected,
    distributed,
)
from psembed.spark_jobs.evaluation.baselines import Baselines
from psembed.spark_jobs.vectors.run_vectors import node_hash

MAX_SOURCES = 5000
MAX_PICKS = 500_000  # of one method, which the driver holds; so a long list makes the sample smaller
PAIR = ["key", "other"]


class RankingScores(BaseModel):
    top: int
    src_type: str | None
    dst_type: str | None
    sources: int  # that have a usable test edge
    sampled: int
    candidates: int
    scores: dict[str, TopScores]  # by method


class RankingTest:
    """A sample of sources, and the test edges that should be recommended to them. Use it in a `with` block.

    `training` and `test` have `src`, `dst`, `src_type` and `dst_type` (null if untyped), and perhaps `time`. Only edges
    between the commonest two types among the test edges count. A test edge is usable if it is no training edge, and
    both its ends have one. If none is usable, `sampled` is 0 and there is nothing to score.
    """

    of: str | None  # the type of the sources
    among: str | None  # the type of the candidates

    def __init__(self, training: DataFrame, test: DataFrame, directed: bool, top: int, seed: int) -> None:
        self._training, self._test, self._directed = _hashed(training), _hashed(test), directed
        self._top, self._seed, self._cached = top, seed, ExitStack()

    def __enter__(self) -> Self:
        with self._cached:  # released at once if this fails
            self._prepare_edges()
            self._draw_sources()
            self._cached = self._cached.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cached.close()

    def _cache(self, frame: DataFrame) -> DataFrame:
        return kept(frame, self._cached)

    def _prepare_edges(self) -> None:
        """Make every edge lead from a source to a candidate."""
        kinds = self._test.join(self._training, PAIR, "left_anti").groupBy("src_type", "dst_type").count()
        commonest = kinds.orderBy(F.desc("count"), "src_type", "dst_type").take(1)
        self.of, self.among = commonest[0][:2] if commonest else (None, None)
        fits = (
            F.col("src_type").eqNullSafe(F.lit(self.of))
            & F.col("dst_type").eqNullSafe(F.lit(self.among))
            & F.expr("key != other")
        )
        given = self._training.where(fits)
        self.two_sided = self.of != self.among or given.select("key").intersect(given.select("other")).isEmpty()
        if self.of != self.among or not (self.two_sided or self._directed):
            self._training, self._test = _both_ways(self._training), _both_ways(self._test)
        time = [F.max("time").alias("time")] if "time" in given.columns else []
        trained = self._training.where(fits)
        self._edges = self._cache(trained.groupBy(PAIR).agg(*time) if time else trained.select(PAIR).distinct())
        ends = self._edges.select("other") if self.two_sided else self._edges.select(F.explode(F.array(*PAIR)))
        self._candidates = self._cache(ends.toDF("other").distinct())
        new = self._test.where(fits).select(*PAIR, "src").distinct().join(self._edges, PAIR, "left_anti")
        known = self._edges.select("key") if self.two_sided else self._candidates.toDF("key")
        self._wanted = self._cache(new.join(self._candidates, "other", "left_semi").join(known, "key", "left_semi"))

    def _draw_sources(self) -> None:
        counts = self._wanted.groupBy("key", F.col("src").alias("id")).count()
        order, size = F.xxhash64(F.lit(self._seed), "key"), min(MAX_SOURCES, max(1, MAX_PICKS // self._top))
        self._sample: pa.Table = collected(counts.orderBy(order).limit(size)).sort_by("key")
        self.sampled = len(self._sample)
        self._total = counts.count() if self.sampled == size else self.sampled
        sample = distributed(self._edges.sparkSession, self._sample)
        self.sources = sample.select("key", "id", F.lit(self.of).cast("string").alias("type"))
        self.seen = self._cache(self._edges.join(F.broadcast(self.sources), "key", "left_semi").select(PAIR))

    def score(self, recommended: Mapping[str, DataFrame]) -> RankingScores:
        """Each frame is what `recommend` gives `sources`, from the type `among` and without the edges in `seen`."""
        methods = {name: _hashed(frame).select("key", "rank", "other") for name, frame in recommended.items()}
        baselines = Baselines(self._edges, self.sources, self.seen, self._top, self._cache)
        methods["popularity"] = baselines.popularity(recent=False)
        if "time" in self._edges.columns:
            methods["recent_popularity"] = baselines.popularity(recent=True)
        methods |= {"item_knn": baselines.item_knn()} if self.two_sided else {"adamic_adar": baselines.adamic_adar()}
        candidates = self._candidates.count()
        return RankingScores(
            top=self._top,
            src_type=self.of,
            dst_type=self.among,
            sources=self._total,
            sampled=self.sampled,
            candidates=candidates,
            scores={name: self._score(picks, candidates) for name, picks in methods.items()},
        )

    def _score(self, picks: DataFrame, candidates: int) -> TopScores:
        picks = picks.where(F.col("rank") <= self._top).join(self._candidates, "other", "left_semi")
        marked = collected(
            picks.join(self._wanted, PAIR, "left").select(*PAIR, "rank", F.isnotnull("src").alias("hit"))
        )
        hits = np.zeros((self.sampled, self._top), bool)
        rows = np.searchsorted(self._sample["key"].to_numpy(), marked["key"].to_numpy())
        hits[rows, marked["rank"].to_numpy() - 1] = marked["hit"].to_numpy()
        return top_scores(hits, self._sample["count"].to_numpy(), marked["other"].to_numpy(), candidates)


def _hashed(pairs: DataFrame) -> DataFrame:
    """With the ids as text, and their hashes as `key` and `other`."""
    absent = {name: F.lit(None).cast("string") for name in ("src_type", "dst_type") if name not in pairs.columns}
    ids = {end: F.col(end).cast("string") for end in ("src", "dst")}
    hashes = {"key": node_hash("src", "src_type"), "other": node_hash("dst", "dst_type")}
    return pairs.withColumns(absent | ids).withColumns(hashes)


def _both_ways(edges: DataFrame) -> DataFrame:
    swapped = {"key": "other", "src": "dst", "src_type": "dst_type"}
    swapped |= {second: first for first, second in swapped.items()}
    return edges.union(edges.select([swapped.get(name, name) for name in edges.columns]))
