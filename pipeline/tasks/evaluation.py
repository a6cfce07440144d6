"""The order of steps in `evaluate` and `split`, and the checks that keep a score honest."""

import json
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from pyspark.sql import DataFrame, Observation, SparkSession
from pyspark.sql import functions as F
from sklearn.preprocessing import normalize

from psembed.errors import InputError, require
from psembed.learning.metrics import scores
from psembed.pipeline.algorithms import ALGORITHMS
from psembed.pipeline.settings.schema import Settings
from psembed.runs.layout import Run
from psembed.runs.storage.places import Place
from psembed.spark_jobs.engine.executors import check_shared
from psembed.spark_jobs.engine.parquet import read_parquet, write_parquet
from psembed.spark_jobs.evaluation.links import MIN_EDGES, link_sample
from psembed.spark_jobs.evaluation.nodes import Embeddings, labelled_sample
from psembed.spark_jobs.evaluation.split import mark_test_rows
from psembed.spark_jobs.sources.edges import EdgeTable, read_edges
from psembed.spark_jobs.sources.labels import read_labels
from psembed.spark_jobs.sources.settings import SourceSettings
from psembed.spark_jobs.training.factorisation.ratings import DEFAULT_TYPES

log = logging.getLogger(__name__)

SAME_LENGTH = 3.0  # under a fixed penalty, vectors of length 1 are fitted too weakly


class Evaluation:
    """`given` holds the input's flags, which override those that the run was made with."""

    def __init__(self, spark: SparkSession, run: Run, given: Settings, seed: int) -> None:
        manifest = run.manifest().as_dict()
        assert manifest
        self._spark, self._run, self._manifest, self._seed = spark, run, manifest, seed
        self._report = json.loads((run.folder / "report.json").read())
        table = read_parquet(spark, run.folder / "embeddings")
        self._embeddings = Embeddings(table, manifest["vectors"], manifest["dim"])
        # A stored query is never run unasked.
        reading = set(SourceSettings.model_fields)
        stored = {name: value for name, value in manifest["config"].items() if name in reading - {"table", "sql"}}
        self._ratings = manifest["config"].get("algorithm") == "mf"
        self._settings = Settings(**stored | given.model_dump(include=reading, exclude_unset=True))

    def classify(
        self, path: str, node_type: str | None, share: float, splits: int, same_length: bool
    ) -> dict[str, Any]:
        labels = read_labels(self._spark, path, self._settings.encoding)
        sample = labelled_sample(self._embeddings, labels, path, node_type, self._seed)
        count = len(sample.labels)
        require(int(share * count) > 1, f"--train-share {share} of {count} labelled nodes leaves too few to fit on")
        vectors = SAME_LENGTH * normalize(sample.vectors) if same_length else sample.vectors
        counts = {
            "nodes": sample.total,
            "no_vector": sample.missing,
            "sampled": count,
            "labels": sample.labels.shape[1],
        }
        return counts | {"scores": scores.classification(vectors, sample.labels, share, splits, self._seed)}

    def predict_links(self, training: Sequence[str], test: Sequence[str]) -> dict[str, Any]:
        directed = self._ratings or self._report.get("directed", False)
        # Without its `until`, the run's own input is a test set: the edges that came later.
        testing = self._settings.model_copy(update=dict.fromkeys(["table", "sql", "until", "half_life"]))
        with ExitStack() as tables:
            trained = self._training_edges(training)
            tables.callback(trained.release)
            self._check_is_input(trained)
            tested = self._read(test, testing)
            tables.callback(tested.release)
            links = link_sample(self._embeddings, self._edges(trained), self._edges(tested), directed, self._seed)
        if (self._report.get("refresh") or {}).get("start") == "warm":
            log.warning("run %s started warm, so it may also know edges that only earlier runs had", self._run.id)
        found: dict[str, Any] = {}
        for kind, contest in links.contests.items():
            count, arrays = len(contest[0]), (links.sources, links.targets, links.degrees)
            auc = scores.link_prediction(*arrays, contest, self._manifest["metric"]) if count >= MIN_EDGES else {}
            found[kind] = {"edges": count, "auc": auc}
        require(any(kind["auc"] for kind in found.values()), "the graph is too dense: hardly any pair is not an edge")
        return links.counts | found

    def _read(self, paths: Sequence[str], settings: Settings) -> EdgeTable:
        return read_edges(self._spark, paths, settings, self._ratings)

    def _training_edges(self, given: Sequence[str]) -> EdgeTable:
        if given or self._settings.table or self._settings.sql:
            return self._read(given, self._settings)
        advice = f"name the edges that run {self._run.id} trained on, after OUT or with --table or --sql"
        require(self._manifest["command"] != "train" and self._manifest["inputs"], advice)
        try:
            return self._read(self._manifest["inputs"], self._settings)
        except InputError as error:
            raise InputError(f"{error}; if the run's input has moved, {advice}") from None

    def _check_is_input(self, table: EdgeTable) -> None:
        """Test edges are only known to be new if these are all the edges that the run had."""
        if self._manifest["command"] == "train":
            log.warning("run %s trained on walks; taking it on trust that they came from %s", self._run.id, table.name)
            return
        rows = self._report["rows"]
        had = rows["read"] - sum(rows["dropped"].get(reason, 0) for reason in {*table.dropped, "from_until_on"})
        require(
            table.rows_kept == had,
            f"{table.name} has {table.rows_kept:,} rows to train on, and run {self._run.id} had {had:,}; name the "
            "edges that it trained on after OUT, since only they show which test edges it has seen",
        )

    def _edges(self, table: EdgeTable) -> DataFrame:
        """A rating of 0 is an edge, and a weight of 0 is none."""
        if self._ratings and not table.typed:
            return table.rows.withColumns({f"{end}_type": F.lit(kind) for end, kind in DEFAULT_TYPES.items()})
        require(
            table.typed or not self._embeddings.typed,
            f"run {self._run.id} has node types, and {table.name} has none; pass --src-type and --dst-type, or --nodes",
        )
        return table.rows if self._ratings else table.rows.where("weight > 0")


def split_edges(
    spark: SparkSession, edges: Sequence[str], out: Place, settings: Settings, share: float, directed: bool, seed: int
) -> None:
    """Write `train` and `test` in a new folder, as Parquet that needs no flag of the input to be read."""
    require(not out.names(), f"{out} exists; name a new folder")
    table, counts = read_edges(spark, edges, settings, ALGORITHMS[settings.algorithm].reads_ratings), {}
    marked = mark_test_rows(table, share, directed and not table.symmetric, seed).persist()
    try:
        for line in table.understood:
            log.info(line)
        out.make_folder()
        check_shared(spark, out)
        for name, wanted in (("test", "test"), ("train", "not test")):
            seen = Observation()
            rows = marked.where(wanted).drop("test").observe(seen, F.count("*").alias("rows"))
            write_parquet(rows, out / name, floats=False)
            counts[name] = seen.get["rows"]
            require(counts[name], f"{table.name} has no edge to spare for {name}ing at --test-share {share}")
    except BaseException:
        for name in ("test", "train"):
            (out / name).remove()
        raise
    finally:
        marked.unpersist()
        table.release()
    log.info(
        "wrote %s rows to %s, and %s to %s", f"{counts['train']:,}", out / "train", f"{counts['test']:,}", out / "test"
    )
