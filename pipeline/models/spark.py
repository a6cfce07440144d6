"""Examples in Spark: vectors joined, negatives sampled, parts drawn, and a model applied to them in tasks."""

import json
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce
from operator import add
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, BooleanType, DoubleType, StructType
from scipy.optimize import minimize
from scipy.special import expit

from psembed.errors import require
from psembed.pipeline.job import Context
from psembed.pipeline.models.examples import Columns
from psembed.pipeline.models.networks import Category, Features, Inputs, Moments, Number, RawFeatures
from psembed.pipeline.models.options import FitSettings
from psembed.spark_jobs.engine.tasks import Batches, measure, run_on_partitions, slots
from psembed.spark_jobs.training.weights import Weights
from psembed.spark_jobs.vectors import vector_column
from psembed.spark_jobs.vectors.published import RunVectors, node_hash

log = logging.getLogger(__name__)

UNKNOWN_ADVICE = "check how they are spelt, or name the nodes' columns with --node, or with --src and --dst"
VALIDATION_SHARE = 0.1
FEWEST_ROWS, MOST_ROWS = 1000, 200_000  # of a partition
MAX_VALUES = 10_000  # of one category
MIN_COUNT = 5  # rarer values share a code

ENDS = "src", "dst", "src_type", "dst_type"
BUCKET_ROWS = 10_000  # the destinations are numbered within buckets of this size, so no task sorts them all

Scorer = Callable[[Inputs], np.ndarray]

BINS = 2**14
LARGEST_LOGIT = 16.0
PRIOR = 10.0


class Part(IntEnum):
    TRAINING = 0
    VALIDATION = 1  # for stopping early, for calibration, or for whether to use the vectors
    HELD_OUT = 2


class LabelCounts(NamedTuple):
    negative: int
    positive: int

    @property
    def rate(self) -> float:
        return self.positive / sum(self)

    @property
    def logit(self) -> float:
        return math.log(self.positive / self.negative)


@dataclass(frozen=True)
class ExampleCounts:
    """The counts of the prepared rows, and the scale of each numeric column. One pass finds them."""

    by_part: list[int]  # by part, and within that by label
    unknown: list[int]  # the rows without a vector, for each end
    numbers: list[Number]

    @classmethod
    def of(cls, rows: DataFrame, columns: Columns) -> Self:
        """A number's centre is its median. Its spread is that between the quartiles, or failing that its deviation."""
        counts = (f"count_if(part = {part.value} and label = {label})" for part in Part for label in (0, 1))
        unknown = (f"count_if(vector{end} is null)" for end in range(len(columns.ends)))
        known = (f"if(part != {Part.HELD_OUT.value}, {key}, null)" for key in columns.numbers)
        spreads = (f"array_append(percentile_approx({x}, array(0.25, 0.5, 0.75)), stddev_pop({x}))" for x in known)
        lists = {"counts": counts, "unknown": unknown, "spreads": spreads}
        texts = {name: ", ".join(items) for name, items in lists.items()}
        measures = {name: F.expr(f"to_json(array({text}))") for name, text in texts.items() if text}
        found = {name: json.loads(text) for name, text in measure(rows, measures).items()}
        numbers = []
        for (key, name), spread in zip(columns.numbers.items(), found.get("spreads", []), strict=True):
            low, median, high, deviation = spread or (0, 0, 0, 0)
            numbers.append(Number(name=name, key=key, centre=median, spread=high - low or deviation or 1))
        return cls(found["counts"], found["unknown"], numbers)

    @property
    def total(self) -> int:
        return sum(self.by_part)

    def labels(self, part: Part) -> LabelCounts:
        return LabelCounts(*self.by_part[2 * part : 2 * part + 2])


def with_vectors(rows: DataFrame, vectors: RunVectors, types: Sequence[str | None]) -> DataFrame:
    """Add `vector0`, and `vector1` for a pair: null for a node that the run lacks, or of another type."""
    columns = [F.col(name) for name in vectors.pair] if len(types) == 2 else [vectors.whole]
    for end, (node_type, column) in enumerate(zip(types, columns, strict=True)):
        rows = with_node(rows, vectors.nodes(node_type).select("id", column.alias("vector")), end, types, vectors)
    return rows


def with_node(rows: DataFrame, nodes: DataFrame, end: int, types: Sequence[str | None], run: RunVectors) -> DataFrame:
    """Add the columns that `nodes` has after its `id`, each with the number of the `end` after its name."""
    key, *added = (f"{name}{end}" for name in nodes.columns)
    rows = rows.join(nodes.withColumn("id", F.col("id").cast("string")).toDF(key, *added), key, "left")
    if types[end] is None:
        return rows
    same = F.coalesce(F.col(f"type{end}") == F.lit(types[end]), F.lit(True))
    if len(types) == 1:  # a column named `type` may as well be a feature
        same |= ~F.col("type0").isin(*run.counts)
    return rows.withColumns({name: F.when(same, F.col(name)) for name in added})


def joined_width(vectors: RunVectors, ends: int) -> int:
    """Of each vector that `with_vectors` adds."""
    return vectors.dim * (2 if vectors.directed and ends == 1 else 1)


def report_unknown(ends: Sequence[str], unknown: Sequence[int], count: int, run: str, advice: str | None) -> None:
    """With `advice` on what to do about it, a column that has no known id is refused."""
    for name, missing in zip(ends, unknown, strict=True):
        require(missing < count or not advice, f"{run} knows none of the {count:,} ids in column {name!r}; {advice}")
    shares = (f"{missing:,} in {name} ({missing / count:.1%})" for name, missing in zip(ends, unknown, strict=True))
    log.info("rows with an id that has no vector: %s", ", ".join(shares))
    for name, missing in zip(ends, unknown, strict=True):
        if 2 * missing > count:
            log.warning("most ids in %r have no vector; check that it is the right column, spelt as in the edges", name)


def report_rare(raw: RawFeatures, rare: Sequence[int], count: int, advice: str) -> None:
    """Warn of each category in which most rows have the code that rare and new values share."""
    for category, rows in zip(raw.categories, rare, strict=True):
        if 2 * rows > count:
            message = "column %r is a category, and in %.0f%% of the rows its value is too rare or new to be of use; %s"
            log.warning(message, category.name, 100 * rows / count, advice)


def split_columns(rows: DataFrame, ends: int, holdout: float, seed: int) -> dict[str, Column]:
    """`part` and `draw`. The latest rows are held out, or without times all those of some nodes or pairs.

    A row that is not `fair` to score is never held out.
    """
    ids = F.array_sort(F.array(*(f"id{end}" for end in range(ends))))

    def draw(purpose: str, by: Column = ids) -> Column:
        return F.pmod(F.xxhash64(F.lit(purpose), F.lit(seed), by), F.lit(2**52)) / 2**52

    held = draw("held out") < holdout
    if "time" in rows.columns and holdout:
        earliest, cut = rows.approxQuantile("time", [0.0, 1 - holdout], 1e-4)
        held = (F.col("time") >= cut) & (F.col("time") > earliest)
    validation = F.when(draw("validation") < VALIDATION_SHARE, Part.VALIDATION.value).otherwise(Part.TRAINING.value)
    part = F.when(held & F.col("fair"), Part.HELD_OUT.value).otherwise(validation)
    return {"part": part, "draw": draw("order", F.col("row"))}


def shuffled(rows: DataFrame, count: int) -> DataFrame:
    """In the order of `draw`, which is the same when a task is run again, and in partitions of about one size."""
    workers = max(1, min(slots(rows.sparkSession), count // FEWEST_ROWS))
    return rows.repartition(workers * math.ceil(count / workers / MOST_ROWS), "draw").sortWithinPartitions("draw")


def describe_categories(rows: DataFrame, columns: Columns) -> list[Category]:
    if not columns.categories:
        return []
    cells = rows.select(F.posexplode(F.array(*columns.categories)))
    counts = cells.groupBy("pos", "col").count().where(F.col("count") >= MIN_COUNT)
    rank = F.row_number().over(Window.partitionBy("pos").orderBy(F.desc("count"), "col"))
    common = counts.withColumn("rank", rank).where(F.col("rank") <= MAX_VALUES)
    found = {row[0]: row[1] for row in common.groupBy("pos").agg(F.collect_list("col")).collect()}
    named = enumerate(columns.categories.items())
    return [Category(name=name, key=key, hashes=sorted(found.get(position, []))) for position, (key, name) in named]


def sum_moments(rows: DataFrame, raw: RawFeatures) -> Moments:
    def task(batches: Batches) -> Moments | None:
        total = None
        for batch in batches:
            total = Moments.of(raw, batch) if total is None else total + Moments.of(raw, batch)
        return total

    few = rows.select("label", *raw.columns).coalesce(slots(rows.sparkSession))  # each sends the driver its sums
    return reduce(add, filter(None, run_on_partitions(few, task)))


def pair_hash(one_way: bool = False) -> Column:
    """Of the `ENDS`. It is the same for both directions of a pair, unless that leads `one_way`."""
    ends = node_hash("src", "src_type"), node_hash("dst", "dst_type")
    return F.xxhash64(*(ends if one_way else (F.least(*ends), F.greatest(*ends)))).alias("pair")


def as_pairs(rows: DataFrame, types: Sequence[str | None]) -> DataFrame:
    """Add the `ENDS` of each example, whose nodes have the `types`. A lone node is both ends."""
    kinds = (F.lit(types[end]).cast("string") for end in (0, -1))
    return rows.withColumns(dict(zip(ENDS, [F.col("id0"), F.col(f"id{len(types) - 1}"), *kinds], strict=True)))


def with_pair(rows: DataFrame, types: Sequence[str | None]) -> DataFrame:
    return as_pairs(rows, types).withColumn("pair", pair_hash()).drop(*ENDS)


def with_negatives(
    log: DataFrame, types: Sequence[str | None], known: DataFrame | None, late: Column, count: int, seed: int
) -> DataFrame:
    """The rows of the log with the `label` 1, and for each up to `count` copies with another destination and a 0.

    Destinations are drawn uniformly from those of the log, and for a row that is not `late` only from such rows. A
    copy is dropped if it pairs a node with itself, or if its `pair` is in the log or is `known`.
    """
    log = log.withColumn("late", late)
    ends = log.select(
        F.explode(F.array_distinct(F.array("late", F.lit(True)))).alias("late"), "id1", "type1"
    ).distinct()
    buckets = F.lit(math.ceil(ends.groupBy("late").count().select(F.min("count")).collect()[0][0] / BUCKET_ROWS))
    ends = ends.withColumn("bucket", F.pmod(F.xxhash64("id1"), buckets))
    numbered = ends.withColumn(
        "place", F.row_number().over(Window.partitionBy("late", "bucket").orderBy("id1", "type1"))
    )
    copies = log.drop("id1", "type1").select("*", F.explode(F.sequence(F.lit(1), F.lit(count))).alias("copy"))
    copies = copies.withColumn("row", F.xxhash64(F.lit(seed), "row", "copy"))
    sizes = ends.groupBy("late", "bucket").agg(F.count("*").alias("size"))
    drawn = copies.withColumn("bucket", F.pmod("row", buckets)).join(sizes, ["late", "bucket"])
    drawn = drawn.withColumn("place", F.pmod(F.xxhash64("row"), "size") + 1).join(numbered, ["late", "bucket", "place"])
    if types[0] == types[1]:
        drawn = drawn.where("id0 != id1")
    pairs = with_pair(log, types).select("pair")
    negatives = with_pair(drawn, types).join(pairs if known is None else pairs.union(known), "pair", "left_anti")
    label = [F.lit(value).cast("float") for value in (0, 1)]
    both = log.withColumn("label", label[1]).union(negatives.select(log.columns).withColumn("label", label[0]))
    return both.drop("late")


@dataclass(frozen=True)
class TrainingData:
    """`rows` is cached in random order, with what `features` encodes, `label`, `part` and a random `draw`."""

    rows: DataFrame
    features: Features
    labels: LabelCounts  # of the training part
    settings: FitSettings
    context: Context | None  # for a learner that uses the tier

    @property
    def count(self) -> int:
        return sum(self.labels)

    def part(self, *parts: Part) -> DataFrame:
        rows = self.rows.where(F.col("part").isin([part.value for part in parts]))
        return rows.select("label", "part", "draw", *self.features.raw.columns)


@dataclass
class Quality:
    """The summed loss, and for each label a histogram of the logits. Those of parts add up to that of the whole."""

    loss: float
    counts: np.ndarray

    @classmethod
    def of(cls, logits: np.ndarray, labels: np.ndarray) -> Self:
        logits = logits.astype(np.float64)
        bins = ((np.nan_to_num(logits) / LARGEST_LOGIT + 1) * BINS / 2).clip(0, BINS - 1).astype(int)
        counts = np.stack([np.bincount(bins[labels == label], minlength=BINS) for label in (0, 1)])
        return cls(float((np.logaddexp(0, logits) - labels * logits).sum()), counts)

    def __add__(self, other: Self) -> Self:
        return type(self)(self.loss + other.loss, self.counts + other.counts)

    @property
    def log_loss(self) -> float:
        return self.loss / int(self.counts.sum())

    @property
    def auc(self) -> float:
        """Two logits in one bin count as a tie."""
        negatives, positives = self.counts / self.counts.sum(axis=1, keepdims=True).clip(1)
        return float(positives @ (negatives.cumsum() - negatives / 2))

    def calibration(self) -> tuple[float, float]:
        """The scale and the shift of the logits that give the least loss (Platt), held near 1 and 0 by a prior."""
        logits = ((np.arange(BINS) + 0.5) * 2 / BINS - 1) * LARGEST_LOGIT
        total = self.counts.sum(axis=0)

        def loss(line: np.ndarray) -> float:
            moved = line[0] * logits + line[1]
            return total @ np.logaddexp(0, moved) - self.counts[1] @ moved + PRIOR * ((line - (1, 0)) ** 2).sum()

        scale, shift = minimize(loss, (1, 0), bounds=[(0.01, None), (None, None)]).x
        return float(scale), float(shift)


class Learner(ABC):
    # The module that is needed, and the extra of psembed that installs it.
    to_fit: tuple[str, str] | None = None
    to_predict: tuple[str, str] | None = None
    uses_tier = False
    tries_without_vectors = False  # and keeps them only if they help on the validation part
    penalty = 0.0  # L2 on the summed loss, if its solver cannot bear columns that are faint beside that

    @abstractmethod
    def fit(self, data: TrainingData) -> Weights: ...

    @abstractmethod
    def scorer(self, features: Features, weights: Weights) -> Scorer:
        """Called in each task."""

    def quality(self, data: TrainingData, weights: Weights, part: Part) -> Quality:
        features = data.features
        nothing = Quality.of(np.empty(0), np.empty(0))

        def task(batches: Batches) -> Quality:
            logits = self.scorer(features, weights)
            return sum((Quality.of(logits(features.encode(one)), one["label"].to_numpy()) for one in batches), nothing)

        return sum(run_on_partitions(data.part(part).coalesce(slots(data.rows.sparkSession)), task), nothing)


def probabilities(rows: DataFrame, features: Features, load: Callable[[], Scorer], carried: list[str]) -> DataFrame:
    """The `carried` columns, `probability`, and `rare`: for each category, whether the model lacks its value."""

    def task(batches: Batches) -> Batches:
        logits = load()
        for batch in batches:
            inputs = features.encode(batch)
            chances = pa.array(expit(logits(inputs).astype(np.float64)))
            rare = vector_column(inputs.codes == 0)
            yield batch.select(carried).append_column("probability", chances).append_column("rare", rare)

    kept = StructType([rows.schema[name] for name in carried])
    return rows.mapInArrow(task, kept.add("probability", DoubleType()).add("rare", ArrayType(BooleanType())))
