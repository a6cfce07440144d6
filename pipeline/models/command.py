"""The order of stages in `fit` and in `predict`, and the checks that the vectors have not seen the labels."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from psembed.errors import DivergedError, InputError, require
from psembed.pipeline.job import open_context
from psembed.pipeline.models.examples import Columns, Examples, choose_columns, node_types, open_examples, read_examples
from psembed.pipeline.models.learners import learner_for
from psembed.pipeline.models.networks import End, Features, FitReport, RawFeatures, SavedModel, Score, choose_features
from psembed.pipeline.models.options import FitSettings, LearningSettings, PredictSettings
from psembed.pipeline.models.spark import (
    ENDS,
    UNKNOWN_ADVICE,
    ExampleCounts,
    Learner,
    Part,
    TrainingData,
    as_pairs,
    describe_categories,
    joined_width,
    pair_hash,
    probabilities,
    report_rare,
    report_unknown,
    shuffled,
    split_columns,
    sum_moments,
    with_negatives,
    with_vectors,
)
from psembed.pipeline.published import read_training_edges, with_node_types
from psembed.pipeline.ranges.session import Sink, input_settings, require_new
from psembed.psserver.machine import release
from psembed.runs.graph import GRAPH, NODES
from psembed.runs.layout import EXAMPLES, FORMER, timestamp
from psembed.runs.storage import DiskLocation
from psembed.spark_jobs.engine.hadoop import locate
from psembed.spark_jobs.engine.internals import cache_frame
from psembed.spark_jobs.engine.tasks import measure, union_of
from psembed.spark_jobs.graph.stored import named_rows
from psembed.spark_jobs.sources.tables import Table
from psembed.spark_jobs.sources.times import SMALLEST_EPOCH
from psembed.spark_jobs.training.weights import Weights
from psembed.spark_jobs.vectors.published import RunVectors

log = logging.getLogger(__name__)

_UNRELATED = "or pass --no-leak-check if the run's edges say nothing of the labels"


class Leaks:
    """`paths` name further edges to check against. All is cached `until` that stack closes.

    After `screen`, `doubt` says why some examples cannot be scored, if any cannot.
    """

    def __init__(self, run: RunVectors, settings: FitSettings, until: ExitStack, paths: Sequence[str] = ()) -> None:
        self._run = run
        self._settings = settings
        self._until = until
        self._paths = paths
        self.doubt: str | None = None

    @cached_property
    def edges(self) -> DataFrame | None:
        """Every edge that the run has trained on, as `ENDS`. None if it stores none, and its input is gone."""
        run = self._run
        tables = [run.stored(FORMER)] if run.manifest.holds(FORMER) else []
        if run.manifest.holds(GRAPH):
            tables.append(named_rows(run.stored(NODES), run.stored(GRAPH)))
        if self._paths or not run.manifest.holds(GRAPH):
            try:
                read = read_training_edges(run, self._paths, input_settings(run, {"half_life": None}), advice="")
            except InputError:
                log.warning("%s stores no edges, and its input cannot be read again", run.name)
                return None
            self._until.callback(read.release)
            tables.append(with_node_types(run, read))
        return union_of(table.select([F.col(name).cast("string") for name in ENDS]) for table in tables)

    def screen(self, examples: Examples, types: Sequence[str | None]) -> Examples:
        """Leave out the pairs that the run trained on. Add `fair`, which says whether a row may be scored."""
        run = self._run
        if not self._settings.leak_check:
            return Examples(examples.rows.withColumn("fair", F.lit(True)), examples.count)
        rows = as_pairs(examples.rows, types)
        later, earlier = self._order(rows)
        doubts = {}
        if earlier is not None:
            advice = "take later examples, make the run with --until, pass --time none if the times are not the labels'"
            doubts[f"{run.name} has edges from after them; {advice}, {_UNRELATED}"] = earlier
        if run.manifest.holds(EXAMPLES):
            rows = _marked(rows, run.stored(EXAMPLES), "tuned", one_way=False)
            doubts[f"they have tuned {run.name}; use others, or the same --holdout, --time and --seed"] = F.col("tuned")
        elif (tuned := run.manifest.config.get("tuned")) and not self._splits_as(tuned):
            doubts[f"they may have tuned {run.name}; use the same --holdout, --time and --seed"] = F.lit(True)
        leaked = F.lit(False)
        checks_edges = len(types) == 2 and not rows.where(~later).isEmpty()
        if checks_edges and self.edges is None:
            doubts[f"they may be edges of {run.name}; make the run again, {_UNRELATED}"] = ~later
        elif checks_edges and self.edges is not None:
            layout = run.manifest.graph
            one_way = bool(layout and layout.directed and not layout.two_sided and types[0] == types[1])
            rows = _marked(rows, self.edges, "edge", one_way)
            leaked = F.col("edge") & ~later
        fair = ~F.greatest(F.lit(False), F.lit(False), *doubts.values())
        columns = [*map(F.col, examples.rows.columns), fair.alias("fair")]
        if not (doubts or checks_edges):
            return Examples(rows.select(columns), examples.count)
        rows = cache_frame(rows, self._until)
        left = rows.where(~leaked)
        count, *doubted = left.agg(F.count("*"), *map(F.count_if, doubts.values())).collect()[0]
        self.doubt = next((doubt for doubt, number in zip(doubts, doubted, strict=True) if number), None)
        if count < examples.count:
            advice = f"take examples from after its edges, with their times, {_UNRELATED}"
            require(count, f"every example is an edge that {run.name} trained on; {advice}")
            message = "%s of the %s examples are edges that %s trained on, and are left out; to use them, %s"
            log.warning(message, f"{examples.count - count:,}", f"{examples.count:,}", run.name, advice)
        return Examples(left.select(columns), count)

    def excuse_scores(self) -> bool:
        """For when too few examples are held out. Whether a leak is the cause, which it then tells."""
        if self.doubt:
            log.warning("no score is given, since the vectors may know the held-out labels: %s", self.doubt)
        return bool(self.doubt)

    def _order(self, rows: DataFrame) -> tuple[Column, Column | None]:
        """Whether an example is known to be later than every edge; and if edges have times, to be no later."""
        manifest = self._run.manifest
        if "time" not in rows.columns:
            return F.lit(False), None
        newest = manifest.data_time if manifest.data_time_from == "edges" else None
        if newest is None and manifest.graph:
            newest = manifest.graph.weighting.now or None
        horizon = manifest.data_time if newest is None else newest
        one_clock = (F.abs("time") >= SMALLEST_EPOCH) == F.lit(abs(horizon) >= SMALLEST_EPOCH)
        later = F.col("time") > horizon
        return one_clock & later, None if newest is None else one_clock & ~later

    def _splits_as(self, tuned: dict) -> bool:
        """An older release did not list the examples that tuned a run, but the same flags hold out the same."""
        own = self._settings
        then = tuned["holdout"], tuned["time"], self._run.manifest.config["seed"]
        return (own.holdout, own.time, own.seed) == then


def _marked(rows: DataFrame, pairs: DataFrame, name: str, one_way: bool) -> DataFrame:
    """With a column that says whether a row is one of the `pairs`."""
    rows = rows.withColumn("pair", pair_hash(one_way))
    found = pairs.select(pair_hash(one_way)).join(rows, "pair", "semi").distinct().withColumn(name, F.lit(True))
    return rows.join(found, "pair", "left").fillna(False, name).drop("pair")


class LabelledExamples(NamedTuple):
    rows: DataFrame  # as `Examples` has them, with `part` and `draw`
    given: int  # of the rows, that are the user's and were not sampled
    columns: Columns
    types: list[str | None]  # of each end
    leaks: Leaks


def labelled_examples(
    run: RunVectors,
    inputs: Sequence[str],
    settings: FitSettings,
    until: ExitStack,
    edges: Sequence[str] = (),
    tuning: bool = False,
) -> LabelledExamples:
    """What `fit` and `tune` learn from. A log gets negatives, of which none is a pair of the log or a known edge."""
    tables = open_examples(run.spark, inputs, settings.source())
    columns = choose_columns(run.spark, tables, settings, tuning)
    log.info(columns.describe())
    examples = until.enter_context(read_examples(run.spark, tables, columns, settings.source()))
    types = node_types(run, examples.rows, columns, settings)
    leaks = Leaks(run, settings, until, edges)
    examples = leaks.screen(examples, types)
    rows = examples.rows
    split = split_columns(rows, len(types), settings.holdout, settings.seed)
    if columns.label is None:
        known = None if leaks.edges is None else leaks.edges.select(pair_hash())
        late = split["part"] == Part.HELD_OUT.value if "time" in rows.columns else F.lit(True)
        rows = with_negatives(rows, types, known, late, settings.negatives, settings.seed)
    return LabelledExamples(rows.withColumns(split), examples.count, columns, types, leaks)


def fit_and_save(
    vectors: RunVectors, inputs: Sequence[str], settings: FitSettings, learner: Learner, to: str | None
) -> SavedModel:
    spark = vectors.spark
    if place := None if to is None else locate(spark, to):
        require_new(place)
        if isinstance(place, DiskLocation):
            DiskLocation(place.path.parent).make_folder()
    with ExitStack() as stack:
        # The servers start while the examples are read.
        context = stack.enter_context(open_context(spark, settings.job())) if learner.uses_tier else None
        rows, given, columns, types, leaks = labelled_examples(vectors, inputs, settings, stack)
        size = given if columns.label else given * (1 + settings.negatives)
        rows = shuffled(with_vectors(rows, vectors, types), size).persist()
        stack.callback(rows.unpersist)
        counts = ExampleCounts.of(rows, columns)
        sampled = None if columns.label else report_sampled(counts.total - given, given, columns)
        scored = settings.holdout and (all(counts.labels(Part.HELD_OUT)) or not leaks.excuse_scores())
        _check(counts, columns, vectors, settings.holdout if scored else 0)
        full, plain = _features(rows, columns, counts, vectors, settings, learner)
        data = TrainingData(rows, full, counts.labels(Part.TRAINING), settings, context)
        without = replace(data, features=plain)
        if learner.tries_without_vectors and plain.names() and not _vectors_help(data, without, learner):
            log.warning("the model does without the vectors, which made it no better on the validation rows")
            data = without
        log.info("fitting %s on %s features", settings.model, f"{len(data.features.names()):,}")
        weights = learner.fit(data)
        scores = {}
        if scored:
            own = scores["with_vectors"] = _score(data, learner, weights)
            scores["without_vectors"] = own if data is without else _baseline(without, learner, counts)
    model = SavedModel(
        psembed=release(),
        created=timestamp(time.time()),
        model=settings.model,
        run_id=vectors.run.id,
        space=vectors.manifest.space,
        ends=[End(column=column, type=node_type) for column, node_type in zip(columns.ends, types, strict=True)],
        config=settings.model_dump(mode="json", include={*LearningSettings.model_fields, "seed"}),
        report=FitReport(
            examples={part.name.lower(): counts.labels(part)._asdict() for part in Part},
            unknown=dict(zip(columns.ends, counts.unknown, strict=True)),
            features=data.features.names(),
            held_out=scores,
            negatives_per_positive=sampled,
        ),
        features=data.features,
        weights=weights,
    )
    if place:
        require(not place.exists(), f"another process has made {place} meanwhile")
        place.replace(model.to_json())
        log.info("wrote %s", place)
    return model


def _check(counts: ExampleCounts, columns: Columns, vectors: RunVectors, holdout: float) -> None:
    """Refuse examples that nothing can be learnt from, and say what may mislead."""
    report_unknown(columns.ends, counts.unknown, counts.total, vectors.name, UNKNOWN_ADVICE)
    training = counts.labels(Part.TRAINING)
    held = counts.labels(Part.HELD_OUT)
    require(
        all(training),
        f"the examples to train on have {training.positive:,} positive and {training.negative:,} negative labels; "
        "a model needs both, so check --label and --positive",
    )
    require(any(counts.labels(Part.VALIDATION)), f"{counts.total:,} examples are too few to set any aside to validate")
    require(
        all(held) or not holdout,
        f"the held-out examples have {held.positive:,} positive and {held.negative:,} negative labels, which gives "
        f"no AUC; change --holdout, or pass {'--time none' if columns.time else '--holdout 0'}",
    )
    if columns.time and sum(held) > 1.5 * holdout * counts.total:
        message = "%.0f%% of the rows are held out and not trained on, since so many share one time in %r"
        log.warning(message, 100 * sum(held) / counts.total, columns.time)


def _features(
    rows: DataFrame,
    columns: Columns,
    counts: ExampleCounts,
    vectors: RunVectors,
    settings: FitSettings,
    learner: Learner,
) -> tuple[Features, Features]:
    """With the vectors, and without."""
    known = rows.where(f"part != {Part.HELD_OUT.value}")
    ends = len(columns.ends)
    raw = RawFeatures(
        numbers=counts.numbers,
        categories=describe_categories(known, columns),
        ends=ends,
        width=joined_width(vectors, ends),
        metric=vectors.metric,
        crosses=settings.crosses,
    )
    moments = sum_moments(known, raw)
    rare = [by_code[:, 0].sum() for by_code in moments.categories]
    count = counts.total - sum(counts.labels(Part.HELD_OUT))
    report_rare(raw, rare, count, "if it holds numbers, write them without units")
    faint = learner.penalty * settings.regularisation / count
    full, plain = (choose_features(raw, moments, settings.select, vectors=used, faint=faint) for used in (True, False))
    require(full.names(), "no feature varies among the examples to train on")
    if settings.select:
        log.info("selected: %s%s", ", ".join(full.names()[:40]), ", ..." * (len(full.names()) > 40))
    return full, plain


def _vectors_help(data: TrainingData, without: TrainingData, learner: Learner) -> bool:
    def loss(own: TrainingData) -> float:
        weights = learner.fit(replace(own, rows=own.rows.where(f"part = {Part.TRAINING.value}")))
        return _score(own, learner, weights, Part.VALIDATION).log_loss

    return loss(data) <= loss(without)


def _score(data: TrainingData, learner: Learner, weights: Weights, part: Part = Part.HELD_OUT) -> Score:
    quality = learner.quality(data, weights, part)
    if not math.isfinite(quality.log_loss):
        raise DivergedError("the model's predictions are not finite; raise --regularisation")
    return Score(auc=quality.auc, log_loss=quality.log_loss)


def _baseline(data: TrainingData, learner: Learner, counts: ExampleCounts) -> Score:
    """The same model on the user's columns alone. With none, every example gets the base rate."""
    if data.features.names():
        log.info("fitting again without the vectors")
        return _score(data, learner, learner.fit(data))
    held = counts.labels(Part.HELD_OUT).rate
    rate = data.labels.rate
    return Score(auc=0.5, log_loss=-held * math.log(rate) - (1 - held) * math.log(1 - rate))


def report_sampled(sampled: int, rows: int, columns: Columns) -> float:
    require(
        sampled, f"no negative can be sampled: each {columns.ends[0]} is paired with nearly every {columns.ends[1]}"
    )
    log.info(
        f"no label: the {rows:,} rows are positive, and {sampled:,} negatives ({sampled / rows:.3g} for each) were "
        "sampled, each with a random second id from the log; probabilities are relative to that rate"
    )
    return sampled / rows


def load_model(spark: SparkSession, path: str) -> SavedModel:
    file = locate(spark, path)
    require(file.exists(), f"{file}: there is no such model")
    try:
        return SavedModel.from_json(file.read(), str(file))
    except OSError as error:
        raise InputError(f"cannot read the model {file}: {error.strerror}") from None


def predict_rows(
    model: SavedModel, vectors: RunVectors, inputs: Sequence[str], settings: PredictSettings, to: Sink
) -> None:
    """The rows keep their order and their columns."""
    _require_related(model, vectors)
    if rate := model.report.negatives_per_positive:
        log.info("the model's probabilities are relative to the %.3g negatives that were sampled for each pair", rate)
    load = partial(learner_for(model.model, fitting=False).scorer, model.features, model.weights)
    tables = open_examples(vectors.spark, inputs, settings.source())
    raw = model.features.raw
    columns = Columns(
        ends=_ends(model, tables[0], settings),
        numbers={number.key: number.name for number in raw.numbers},
        categories={category.key: category.name for category in raw.categories},
        carried={f"carried{i}": field.name for i, field in enumerate(tables[0].fields) if field.name or not i},
    )
    taken = "probability" in map(str.casefold, columns.carried.values())
    require(not taken, f"{tables[0].name} has a column named probability already; rename it")
    with read_examples(vectors.spark, tables, columns, settings.source()) as examples:
        to.expect(examples.count)
        flags = {f"unknown{end}": F.isnull(f"vector{end}") for end in range(len(model.ends))}
        rows = with_vectors(examples.rows, vectors, [end.type for end in model.ends]).withColumns(flags)
        scored = probabilities(rows, model.features, load, ["row", *flags, *columns.carried]).persist()
        try:
            rare = {key: F.count_if(F.col("rare")[position]) for position, key in enumerate(columns.categories)}
            found = measure(scored, {flag: F.count_if(flag) for flag in flags} | rare)
            advice = None if settings.new_ids else "check how they are spelt, or pass --new-ids if they are all new"
            report_unknown(columns.ends, [found[flag] for flag in flags], examples.count, vectors.name, advice)
            spelling = "check that it is spelt as it was for fit"
            report_rare(raw, [found[key] for key in rare], examples.count, spelling)
            names = [name or "_row" for name in columns.carried.values()]  # pandas and R give their index no name
            to.take(scored.orderBy("row").drop("row", "rare", *flags).toDF(*names, "probability"))
        finally:
            scored.unpersist()


def _require_related(model: SavedModel, vectors: RunVectors) -> None:
    raw = model.features.raw
    advice = "fit again, or name a related run with --run-id"
    require(
        model.space == vectors.manifest.space,
        f"the model was fitted on run {model.run_id}, and {vectors.name} is in an unrelated space, where its weights "
        f"mean nothing; {advice}",
    )
    require(
        (raw.metric, raw.width) == (vectors.metric, joined_width(vectors, len(model.ends))),
        f"the model was fitted on run {model.run_id}, and {vectors.name} has vectors of another kind; {advice}",
    )


def _ends(model: SavedModel, table: Table, settings: PredictSettings) -> list[str]:
    """The columns that the flags name, or those of the fit, or those that `recommend` and `lookalike` write."""
    pair = len(model.ends) == 2
    flags = "--src and --dst" if pair else "--node"
    given, others = ([settings.src, settings.dst], [settings.node])[:: 1 if pair else -1]
    require(not any(others), f"the model is about {'a pair' if pair else 'one node'}, so it takes {flags}")
    present = {field.name.strip().casefold() for field in table.fields}
    for usual in ([end.column for end in model.ends], ["src", "dst"] if pair else ["id"]):
        if all(flag or name.casefold() in present for flag, name in zip(given, usual, strict=True)):
            return [flag or name for flag, name in zip(given, usual, strict=True)]
    fitted = " and ".join(repr(end.column) for end in model.ends)
    raise InputError(f"the model was fitted on {fitted}, and {table.name} has {table.column_list}; pass {flags}")
