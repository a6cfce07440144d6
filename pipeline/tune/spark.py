"""`psembed tune`, as a step of making a run: its examples, gathered by node, and the order of its stages."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import create_model
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from psembed.errors import require
from psembed.pipeline.algorithms.base import Algorithm, Model, TrainingJob
from psembed.pipeline.algorithms.registry import all_settings
from psembed.pipeline.evaluate import scores
from psembed.pipeline.evaluate.samples import MAX_LABELS, sample_size, spelt_alike
from psembed.pipeline.job import Requirements
from psembed.pipeline.models.command import labelled_examples, report_sampled
from psembed.pipeline.models.options import TuneSettings
from psembed.pipeline.models.spark import ENDS, UNKNOWN_ADVICE, Part, as_pairs, report_unknown, with_node
from psembed.pipeline.published import RunGraph
from psembed.pipeline.settings import JobSettings, Settings
from psembed.pipeline.tune import TuningRecipe
from psembed.pipeline.tune.tuner import ClassTask, NodeExamples, PairTask, Stores, Tuner, class_rows, store_widths
from psembed.psserver.arrays import unit_rows
from psembed.psserver.client import Tier
from psembed.psserver.client.graph import GraphClient
from psembed.psserver.client.slices import SlicesClient, U
from psembed.psserver.specs import slices_spec
from psembed.runs import catalogue
from psembed.runs.erased import Erased, names_any
from psembed.runs.graph import GRAPH, NODES
from psembed.runs.layout import EXAMPLES, FORMER, NAMES
from psembed.runs.manifest import DataTime, GraphLayout
from psembed.runs.reader import ABSENT
from psembed.runs.report import TaskScores, TrainingFigures
from psembed.runs.storage import Location
from psembed.runs.storage.objects import without_secrets
from psembed.spark_jobs.engine.hadoop import locate
from psembed.spark_jobs.engine.internals import cache_frame, collected, distributed
from psembed.spark_jobs.engine.parquet import write_tables
from psembed.spark_jobs.engine.tasks import AnyTable, Batches, TaskTable, TierLink, as_task_table, sum_on_tier, union_of
from psembed.spark_jobs.graph.blocks import Graph
from psembed.spark_jobs.graph.stored import append_nodes, named_rows
from psembed.spark_jobs.training.rounds import TaskSweep
from psembed.spark_jobs.vectors import float_matrix, vector_column
from psembed.spark_jobs.vectors.published import RunVectors, with_key, with_sides

log = logging.getLogger(__name__)

RECIPE = TuningRecipe()
MOST_EXAMPLES = 2000  # of one node. So many pin its mean down.
FEWEST_NODES = 10  # with a label to train on
Vectors = Callable[[np.ndarray], np.ndarray]  # by index


def by_node(rows: DataFrame) -> DataFrame:
    """From `index`, `other`, `label` and a random `draw`, to `index` and its `examples` in the order of the draws."""
    place = F.row_number().over(Window.partitionBy("index").orderBy("draw", "other"))
    some = rows.withColumn("place", place).where(F.col("place") <= MOST_EXAMPLES)
    examples = F.sort_array(F.collect_list(F.struct("place", "other", F.col("label").cast("float").alias("label"))))
    return some.groupBy("index").agg(examples.alias("examples"))


def node_examples(column: pa.Array) -> NodeExamples:
    """A null is a node with none."""
    counts = column.value_lengths().fill_null(0).to_numpy()
    entries = column.flatten()
    return NodeExamples(counts, *(entries.field(name).to_numpy() for name in ("other", "label")))


def load_targets(tuner: Tuner, tier: Tier, nodes: pa.RecordBatch) -> None:
    tuner.load(tier, nodes["index"].to_numpy(), np.asarray(nodes["degree"]), node_examples(nodes["examples"]))


class ClassExamples:
    """`rows` has `index0`, `classes`, `held` and `draw`. A class's number follows its name among those trained on."""

    metric = "micro_f1"

    def __init__(self, rows: DataFrame, graph: RunGraph, label: str, until: ExitStack) -> None:
        rows = rows.select(F.col("index0").alias("index"), F.explode("classes").alias("name"), "held", "draw")
        names = sorted(row[0] for row in rows.where("not held").select("name").distinct().take(MAX_LABELS + 1))
        require(len(names) <= MAX_LABELS, f"column {label!r} has more than {MAX_LABELS} classes; keep the commonest")
        require(len(names) > 1, f"the examples to train on have {len(names)} class in {label!r}, and tuning needs two")
        if pair := spelt_alike(names):
            log.warning("%r and %r count as two classes; if they are one, spell them alike", *pair)
        numbers = pa.table({"name": names, "other": np.arange(len(names), dtype=np.int32)})
        rows = rows.join(F.broadcast(distributed(rows.sparkSession, numbers)), "name", "left")
        rows = rows.fillna(len(names), "other").withColumn("label", F.lit(1))  # one more for all that are only held out
        self.training = cache_frame(by_node(rows.where("not held")), until)
        self.columns = len(names)
        self._fitted = self._sample(self.training, sample_size(graph.run))
        self._asked = self._sample(by_node(rows.where("held")), sample_size(graph.run))
        self.sample = self._fitted[0][: RECIPE.sample]
        self.scored = len(self._asked[0])

    def task(self, vectors: Vectors) -> ClassTask:
        return ClassTask.of(vectors(self.sample), self._fitted[1][: len(self.sample), :-1], RECIPE)

    def score(self, vectors: Vectors | None) -> float:
        """With no vectors, that of the most common classes."""
        known, truth = self._fitted[1] == 1, self._asked[1] == 1
        if vectors is None:
            return scores.f1(np.broadcast_to(known.sum(axis=0), truth.shape), truth)[0]
        return scores.f1(scores.class_odds(vectors(self._fitted[0]), known, vectors(self._asked[0])), truth)[0]

    def _sample(self, nodes: DataFrame, size: int) -> tuple[np.ndarray, np.ndarray]:
        rows = collected(nodes.orderBy(F.xxhash64("index")).limit(size))
        return rows["index"].to_numpy(), class_rows(node_examples(rows["examples"].combine_chunks()), self.columns + 1)


class PairExamples:
    """`rows` has `index0`, `index1`, `degree0`, `degree1`, `label`, `held` and `draw`."""

    metric = "auc"

    def __init__(self, rows: DataFrame, graph: RunGraph, until: ExitStack) -> None:
        training = rows.where("not held")
        self._rate = training.agg(F.avg("label")).collect()[0][0] or 0
        shown = "index0", "index1", "label", (F.col("degree0") * F.col("degree1")).alias("popularity")
        self._fitted, self._asked = (
            collected(part.orderBy("draw").limit(sample_size(graph.run)).select(*shown))
            for part in (training, rows.where("held"))
        )
        advice = "check --label and --positive"
        require(_has_both(self._fitted), f"the pairs to train on need both positive and negative labels; {advice}")
        ends = (training.selectExpr(f"index{k} as index", f"index{1 - k} as other", "label", "draw") for k in (0, 1))
        self.training = cache_frame(by_node(next(ends).union(next(ends))), until)
        chosen = self.training.select("index").orderBy(F.xxhash64("index")).limit(RECIPE.sample)
        self.sample = collected(chosen)["index"].to_numpy()
        self.columns = min(graph.run.dim, 1 + RECIPE.partner_columns)
        self.scored = len(self._asked) if _has_both(self._asked) else 0

    def task(self, vectors: Vectors) -> PairTask:
        return PairTask.of(vectors(self.sample), self._rate, RECIPE)

    def score(self, vectors: Vectors | None) -> float:
        """With no vectors, that of the product of the two degrees."""
        known, truth = (part["label"].to_numpy() for part in (self._fitted, self._asked))
        if vectors is None:
            return scores.auc(self._asked["popularity"].to_numpy(), truth)
        fitted, asked = ([vectors(part[end].to_numpy()) for end in (0, 1)] for part in (self._fitted, self._asked))
        return scores.auc(scores.pair_odds(fitted, known, asked), truth)


def read_task(
    graph: RunGraph, inputs: Sequence[str], edges: Sequence[str], settings: TuneSettings, until: ExitStack
) -> tuple[ClassExamples | PairExamples, DataFrame]:
    """With the `ENDS` of the examples to train on. The split is `fit`'s, given the same --holdout and --seed."""
    run = graph.run
    reading = settings.fitting()
    rows, given, columns, types, leaks = labelled_examples(run, inputs, reading, until, edges, tuning=True)
    rows = rows.withColumn("held", F.col("part") == Part.HELD_OUT.value)
    for end, node_type in enumerate(types):
        run.count(node_type)  # refuses a type that the run lacks
        nodes = graph.nodes if node_type is None else graph.nodes.where(F.col("type") == node_type)
        rows = with_node(rows, nodes.select("id", "index", "degree"), end, types, run)
    rows = cache_frame(rows, until)
    total, *found = rows.agg(F.count("*"), *(F.count(f"index{end}") for end in range(len(types)))).collect()[0]
    if not columns.label:
        report_sampled(total - given, given, columns)
    report_unknown(columns.ends, [total - n for n in found], total, f"the graph of {run.name}", UNKNOWN_ADVICE)
    rows = rows.dropna(subset=[f"index{end}" for end in range(len(types))])
    task = (
        ClassExamples(rows, graph, str(columns.label), until) if columns.classes else PairExamples(rows, graph, until)
    )
    count = len(task.sample)
    require(count >= FEWEST_NODES, f"{count} nodes have an example to train on, and tuning needs {FEWEST_NODES}")
    require(
        task.scored or not reading.holdout or leaks.excuse_scores(),
        f"the held-out examples are too few to give a score; change --holdout, or pass "
        f"{'--time none' if columns.time else '--holdout 0'}",
    )
    return task, as_pairs(rows.where("not held"), types).select(*ENDS)


def _has_both(pairs: pa.Table) -> bool:
    return len(pairs["label"].unique()) == 2


class TuneRequest(NamedTuple):
    run: RunVectors
    examples: Sequence[str]
    edges: Sequence[str]  # none for the run's own
    settings: TuneSettings

    @property
    def data_time(self) -> DataTime:
        return DataTime(**self.run.manifest.model_dump(include=set(DataTime.model_fields)))

    def require_own_folder(self, out: str) -> None:
        live = catalogue.live_entry(locate(self.run.spark, out))
        require(
            not live or live.manifest.command == "tune",
            f"{out} has a live run that is not tuned, whose refreshes and models would stop; name another folder",
        )

    def require_none_of(self, erased: Erased, out: Location) -> None:
        require(
            not any(names_any(erased, file) for file in self.run.table_folder("embeddings").parquet_files()),
            f"{self.run.name} has nodes that were erased from {out}; erase them from {self.run.run.out} too",
        )

    def run_settings(self) -> Settings:
        """Those of the run that is tuned, by which its edges are read again, with this job's and `tuned`."""
        manifest = self.run.manifest
        given = self.settings
        require(
            manifest.metric == "cosine" and not self.run.directed,
            f"{self.run.name} was made by {manifest.algorithm}, whose vectors score by their dot product, which tuning "
            "would spoil; tune a run of node2vec, or give this one's vectors to `psembed fit`",
        )
        require(
            self.edges or manifest.holds(GRAPH) or not manifest.config.get("sql"),
            f"{self.run.name} was made from a query, and --sql names the examples here; save that query's rows, and "
            "name them with --edges",
        )
        job = set(JobSettings.model_fields)
        stored = {name: manifest.config[name] for name in all_settings()().of_result().keys() & manifest.config.keys()}
        stored |= {"features": (), "dim": manifest.dim} | ({"table": None, "sql": None} if self.edges else {})
        tuned = {"run_id": self.run.run.id, "space": manifest.space, "examples": [*map(without_secrets, self.examples)]}
        tuned |= given.model_dump(mode="json", exclude={*job, "run_id"})
        values = stored | given.model_dump(include=job)
        return create_model("TunedSettings", __base__=all_settings(), tuned=(dict[str, Any], tuned))(**values)


class Tuning(Algorithm):
    """Its input stays cached `until` that stack closes."""

    recipe = RECIPE

    def __init__(self, request: TuneRequest, until: ExitStack) -> None:
        self._run = request.run
        self._replicas = request.settings.replicas
        self._graph = graph = RunGraph(request.run, request.edges, {}, until)
        super().__init__(graph.graph)
        self._examples, self._taught = read_task(graph, request.examples, request.edges, request.settings, until)
        by_type = {kind: count for kind, count in self._run.counts.items() if kind is not None}
        whole = {"nodes": self._run.count(None), "node_types": by_type, "nodes_left_out": 0}
        whole["directed"] = bool(self._run.manifest.config.get("directed"))
        self.inference = self._run.manifest.infers_by
        if edgeless := self._run.count(None) - graph.count:
            log.info("%s nodes have no edge: their labels are not used, and their vectors do not move", f"{edgeless:,}")
        self.summary = graph.graph.summary.model_copy(update=whole)

    @property
    def names(self) -> DataFrame | None:
        run = self._run
        if not run.manifest.holds(NAMES):
            return None
        kind = F.col("type") if run.typed else F.lit(None).cast("string").alias("type")
        return run.stored(NAMES).select(F.col("id").cast("string"), kind, "name")

    def requirements(self, servers: int, workers: int) -> Requirements:
        nodes = self.nodes.count
        recipe = self.recipe
        widths = store_widths(self._run.dim, self._examples.columns, recipe)
        stores = {name: slices_spec(nodes, width, servers, self._replicas) for name, width in widths.items()}
        columns = recipe.smoothing_steps * widths["smoothed"] + recipe.graph_steps * widths["rows"]
        lists = (recipe.smoothing_steps + recipe.graph_steps) * self.graph.sizes.entries * 8 * (1 + servers)
        own = Requirements(stores, {"train": 12 * nodes * columns + lists})
        return self._graph.requirements(servers, self._replicas) | own

    def train(self, job: TrainingJob) -> Model:
        context = job.context
        graph = self._graph
        examples = self._examples
        run = self._run
        link, lists, vectors = graph.load(context, job.lease, job.requirements)
        stores = Stores(lists, vectors, *map(job.create_store, Stores._fields[2:]))
        with context.stage("train"):
            task = examples.task(partial(SlicesClient(context.tier, vectors).read_matrix, matrix=U))
            tuner = Tuner(stores, task, np.cumsum(self.nodes.type_sizes), self.recipe)
            # An index with no edge lists itself on the tier.
            indexes = context.spark.range(self.nodes.count).select(F.col("id").cast("int").alias("index"))
            degrees = indexes.join(graph.nodes, "index", "left").fillna(1, "degree").select("index", "degree")
            sum_on_tier(degrees.join(examples.training, "index", "left"), link, partial(load_targets, tuner))
            widest = max(store_widths(run.dim, examples.columns, self.recipe).values())
            sweep = TaskSweep(link, self.nodes.count, max(widest, self.recipe.landmarks // 8), context.workers)
            tuner = tuner.trained(context.tier, sweep, examples.sample)
        figures = TrainingFigures()
        if examples.scored:
            with context.stage("score"):
                figures.task = TaskScores(
                    metric=examples.metric,
                    held_out=examples.scored,
                    tuned=examples.score(partial(tuner.tuned, context.tier)),
                    frozen=examples.score(partial(tuner.frozen, context.tier)),
                    popularity=examples.score(None),
                )
        return Model(_tuned_table(run, graph.vectors, tuner, link), self._state, "cosine", figures)

    def store_graph(self, folder: Location, graph: Graph) -> GraphLayout:
        """The run's other nodes follow the graph's, and keep their directions."""
        run = self._run
        layout = super().store_graph(folder, graph)
        if self._graph.stored and run.manifest.graph:
            layout = run.manifest.graph.model_copy(update={"bounds": layout.bounds})
        retained = with_key(self._state.where(F.col(ABSENT) > 0)).select("key", F.lit(True).alias("retained"))
        others = with_key(run.table.select(*run.keys, "vector")).join(graph.nodes.table, "key", "anti")
        length = self.recipe.length

        def scale(batches: Batches) -> Batches:
            for batch in batches:
                vectors = vector_column(length * unit_rows(float_matrix(batch["vector"])))
                yield batch.set_column(batch.schema.get_field_index("vector"), "vector", vectors)

        others = with_sides(others, run.run.folder).join(retained, "key", "left").fillna(False, "retained")
        append_nodes(
            folder, layout, others.mapInArrow(scale, others.schema), {"embeddings": [*run.keys, "vector"]}, run.dim
        )
        self._store_pairs(folder)
        return layout

    def _store_pairs(self, folder: Location) -> None:
        """What the vectors have learnt from beside the graph, which must never be scored."""
        run = self._run
        taught = self._taught
        if run.manifest.holds(EXAMPLES):
            taught = taught.union(run.stored(EXAMPLES))
        write_tables({folder / EXAMPLES: taught.distinct()}, floats=False)
        former = [run.stored(FORMER)] if run.manifest.holds(FORMER) else []
        if run.manifest.holds(GRAPH) and not self._graph.stored:
            former.append(named_rows(run.stored(NODES), run.stored(GRAPH)))
        if former:
            write_tables({folder / FORMER: union_of(rows.select(*ENDS) for rows in former)}, floats=False)

    @property
    def _state(self) -> DataFrame:
        state = self._run.stored("state")
        absent = F.col(ABSENT) if ABSENT in state.columns else F.lit(0).alias(ABSENT)
        return state.select(*(name for name in state.columns if name in ("id", "type", "fingerprint")), absent)


def _tuned_table(run: RunVectors, vectors: AnyTable, tuner: Tuner, link: TierLink) -> TaskTable:
    """A node that has no edge keeps its direction."""
    frozen = as_task_table(vectors).select(*run.keys, "index", "vector")
    read = frozen.reader

    def shift(batches: Batches) -> Iterator[pa.Table]:
        with link.connect() as tier:
            graph = GraphClient(tier, tuner.stores.graph)
            for batch in (batch for batch in read(batches) if len(batch)):
                rows = tuner.recipe.length * unit_rows(float_matrix(batch["vector"]))
                indexes = batch["index"].to_numpy()
                if (linked := ~graph.are_sinks(indexes)).any():
                    rows[linked] = tuner.tuned(tier, indexes[linked])
                yield pa.table(batch.drop_columns("vector").append_column("vector", vector_column(rows)))

    return TaskTable.of(frozen.source, shift, frozen.schema)
