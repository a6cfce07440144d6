"""How each model is fitted: the linear ones by Spark MLlib, networks against a table on the tier, and trees by XGBoost.

MLlib's keep a row for each dense input (`input`) and each category's value (`rows`): its weight, then any factors.
"""

import logging
import math
from functools import partial

import numpy as np
import pyarrow as pa
from pyspark.ml.classification import FMClassifier, LogisticRegression
from pyspark.ml.linalg import VectorUDT
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from pyspark.sql.pandas.types import to_arrow_type
from pyspark.sql.types import FloatType, StructType

from psembed.errors import DivergedError, require, require_extra
from psembed.pipeline.job import Context
from psembed.pipeline.models import LR_PENALTY, networks
from psembed.pipeline.models.networks import BATCH, FNN, HNN, Features, Inputs, Network, WideDeep, descend, first_rows
from psembed.pipeline.models.spark import Learner, Part, Scorer, TrainingData
from psembed.psserver.client import Job
from psembed.psserver.client.tables import Table
from psembed.spark_jobs.engine.tasks import Batches, partition_number, run_on_partitions, slots
from psembed.spark_jobs.training.weights import EXTRA, FACTORS, WeightRows, Weights, lane_worker, weights_spec
from psembed.spark_jobs.vectors import vector_column

log = logging.getLogger(__name__)

LR_STEPS = 50
FM_STEPS = 50
FM_BATCH = 4000
FM_RATE = 0.05
FM_DECAY = 0.03
FM_PASSES = 2  # at least: batches grow with the examples
FM_ODDS = 3  # the most examples of one label that it trains on for each of the other

MIN_STEPS = 32  # in a round, over all workers: few examples are gone through several times
BATCHES_A_WORKER = 4  # at least
PATIENCE_ROUNDS = 2  # without a gain, after which training stops
LEAST_GAIN = 1e-3  # as a share of the loss

ROWS_A_WORKER = 5000  # at least, so that each has validation rows and more work than waiting
MAX_TREES = 500
PATIENCE = 15
PENALTY = 10.0


class _Machine(Learner):
    def scorer(self, features: Features, weights: Weights) -> Scorer:
        def logits(inputs: Inputs) -> np.ndarray:
            """bias + sum of w·x + sum over pairs of <v, v'> x x', by Rendle's linear-time form."""
            rows = weights["rows"][inputs.codes + first_rows(features.sizes)]
            sums = inputs.dense @ weights["input"] + rows.sum(axis=1)
            squares = inputs.dense**2 @ weights["input"] ** 2 + (rows**2).sum(axis=1)
            return weights["bias"] + sums[:, 0] + (sums**2 - squares)[:, 1:].sum(axis=1) / 2

        return logits


class Logistic(_Machine):
    """MLlib scales each column to a variance of 1, and its penalty inversely. A faint one would stall its steps."""

    tries_without_vectors = True
    penalty = LR_PENALTY

    def fit(self, data: TrainingData) -> Weights:
        penalty = self.penalty * data.settings.regularisation / data.count
        learner = LogisticRegression(regParam=penalty, standardization=False, maxIter=LR_STEPS, tol=1e-5)
        model = learner.fit(_sparse_rows(data.part(Part.TRAINING, Part.VALIDATION), data.features))
        return _weights(data.features, model.intercept, model.coefficients.toArray()[:, None])


class FactorisationMachine(_Machine):
    """MLlib's AdamW decays the bias too, which so cannot reach the logit of a rare label.

    Hence the common label is thinned, and the logits are then shifted and scaled to fit the validation part.
    """

    def fit(self, data: TrainingData) -> Weights:
        kept = [min(count, FM_ODDS * min(data.labels)) for count in data.labels]
        negatives, positives = (some / count for some, count in zip(kept, data.labels, strict=True))
        thinned = data.part(Part.TRAINING).where(
            F.col("draw") < F.when(F.col("label") > 0, positives).otherwise(negatives)
        )
        learner = FMClassifier(
            factorSize=FACTORS,
            maxIter=FM_STEPS,
            miniBatchFraction=min(1.0, max(FM_BATCH / sum(kept), FM_PASSES / FM_STEPS)),
            stepSize=FM_RATE,
            regParam=FM_DECAY * data.settings.regularisation,
            seed=data.settings.seed,
        )
        model = learner.fit(_sparse_rows(thinned, data.features))
        linear = model.linear.toArray()
        factors = model.factors.toArray()

        def weights(scale: float, shift: float) -> Weights:
            bias = scale * model.intercept + shift + math.log(negatives / positives)
            return _weights(data.features, bias, np.column_stack([scale * linear, math.sqrt(scale) * factors]))

        scale, shift = self.quality(data, weights(1, 0), Part.VALIDATION).calibration()
        return weights(scale, shift + (scale - 1) * math.log(negatives / positives))


def _weights(features: Features, bias: float, matrix: np.ndarray) -> Weights:
    dense, rows = np.split(matrix.astype(np.float32), [features.width])
    return {"bias": np.array([bias], np.float32), "input": dense, "rows": rows}


def _sparse_rows(rows: DataFrame, features: Features) -> DataFrame:
    """`label`, and as `features` the dense inputs followed by each category one-hot. MLlib caches them itself."""
    width = features.width
    size = features.width + sum(features.sizes)
    kind = to_arrow_type(VectorUDT.sqlType())

    def encode(batches: Batches) -> Batches:
        for batch in batches:
            inputs = features.encode(batch)
            count = len(batch)
            indices = np.hstack(
                [np.tile(np.arange(width), (count, 1)), width + inputs.codes + first_rows(features.sizes)]
            )
            values = np.hstack([inputs.dense, np.ones(inputs.codes.shape)])
            stored = values != 0  # MLlib's factorisation machine fails on a stored zero
            offsets = np.r_[0, stored.sum(axis=1).cumsum()].astype(np.int32)
            parts = [
                pa.array(np.zeros(count, np.int8)),  # the mark of a sparse vector
                pa.array(np.full(count, size, np.int32)),
                pa.ListArray.from_arrays(offsets, indices[stored].astype(np.int32), kind["indices"].type),
                pa.ListArray.from_arrays(offsets, values[stored], kind["values"].type),
            ]
            vectors = pa.StructArray.from_arrays(parts, fields=list(kind))
            yield pa.RecordBatch.from_arrays([batch["label"], vectors], ["label", "features"])

    return rows.mapInArrow(encode, StructType().add("label", FloatType()).add("features", VectorUDT()))


class Deep(Learner):
    to_fit = EXTRA
    uses_tier = True

    def __init__(self, kind: type[Network]) -> None:
        self._kind = kind

    def scorer(self, features: Features, weights: Weights) -> Scorer:
        network = self._kind.of(features)
        return lambda inputs: network.logits(
            np, weights, inputs.dense, weights["rows"][network.rows_read(inputs.codes)]
        )

    def fit(self, data: TrainingData) -> Weights:
        assert data.context
        network = self._kind.of(data.features)
        weights = network.start(np.random.default_rng(data.settings.seed), data.labels.logit)
        if self._kind is FNN:
            machine = FactorisationMachine().fit(data)
            weights |= {name: machine[name] for name in ("input", "rows")}
        data.context.capacity()  # waits for the servers
        for attempt in data.context.attempts("fit"):
            with attempt as job:
                best = self._train(data, data.context, job, weights)
        return best

    def _train(self, data: TrainingData, context: Context, job: Job, start: Weights) -> Weights:
        """The weights after the round with the lowest loss on the validation part."""
        link = context.link
        settings = data.settings
        features = data.features
        network = self._kind.of(features)
        layout = WeightRows(start)
        partitions = data.rows.select(F.spark_partition_id()).distinct().count()
        lanes = max(1, min(context.workers(), partitions, data.count // (BATCHES_A_WORKER * BATCH)))
        servers = len(job.tier.status().map.servers)
        staleness = None if settings.staleness == "unbounded" else settings.staleness
        spec = weights_spec(len(layout.keys), lanes, servers, settings.replicas, staleness)
        store = job.create_store("weights", spec)
        layout.write(table := Table(job.tier, store), start)
        passes = math.ceil(MIN_STEPS / math.ceil(data.count / BATCH))
        decay = networks.PENALTY * settings.regularisation / data.count

        def train_lane(number: int, batches: Batches) -> None:
            """Run again, it pushes in the same clocks, and the table skips what it has."""
            lane = partition_number()
            examples = ((features.encode(batch), batch["label"].to_numpy()) for batch in batches)
            rng = np.random.default_rng([settings.seed, number, lane])
            with link.connect() as tier, lane_worker(Table(tier, store), lane, number) as worker:
                descend(worker, network, layout, examples if passes == 1 else list(examples) * passes, decay, rng)

        training = data.part(Part.TRAINING).coalesce(lanes)
        best = {}
        lowest = math.inf
        best_round = 0
        for number in range(settings.epochs):
            run_on_partitions(training, partial(train_lane, number))
            weights = layout.read(table)
            loss = self.quality(data, weights, Part.VALIDATION).log_loss
            if not math.isfinite(loss):
                raise DivergedError("the network's loss is not finite; lower --staleness, or raise --regularisation")
            log.info("epoch %d: validation log loss %.4f (workers: %d)", number + 1, loss, lanes)
            if loss < lowest * (1 - LEAST_GAIN):
                best = weights
                lowest = loss
                best_round = number
            elif number - best_round == PATIENCE_ROUNDS:
                break
        return best


class Trees(Learner):
    to_fit = to_predict = "xgboost", "xgboost"

    def fit(self, data: TrainingData) -> Weights:
        from xgboost.spark import SparkXGBClassifier

        logging.getLogger("XGBoost-PySpark").setLevel(logging.ERROR)
        features = data.features

        def encode(batches: Batches) -> Batches:
            for batch in batches:
                validation = batch["part"].to_numpy() == Part.VALIDATION
                columns = [batch["label"], validation, vector_column(_matrix(features.encode(batch)))]
                yield pa.RecordBatch.from_arrays(columns, ["label", "validation", "features"])

        free = slots(data.rows.sparkSession)
        learner = SparkXGBClassifier(
            num_workers=max(1, min(data.settings.workers or free, free, data.count // ROWS_A_WORKER)),
            force_repartition=True,
            validation_indicator_col="validation",
            feature_types=_types(features),
            n_estimators=MAX_TREES,
            early_stopping_rounds=PATIENCE,
            learning_rate=0.1,
            max_depth=5,
            max_bin=64,
            reg_lambda=PENALTY * data.settings.regularisation,
            base_score=data.labels.rate,
            random_state=data.settings.seed % 2**31,
            verbose=False,
        )
        rows = data.part(Part.TRAINING, Part.VALIDATION)
        booster = learner.fit(
            rows.mapInArrow(encode, "label float, validation boolean, features array<float>")
        ).get_booster()
        return {"booster": np.frombuffer(booster[: booster.best_iteration + 1].save_raw("ubj"), np.uint8)}

    def scorer(self, features: Features, weights: Weights) -> Scorer:
        import xgboost

        booster = xgboost.Booster({"nthread": 1}, model_file=bytearray(weights["booster"]))

        def logits(inputs: Inputs) -> np.ndarray:
            matrix = xgboost.DMatrix(
                _matrix(inputs), feature_types=_types(features), enable_categorical=True, nthread=1
            )
            return booster.predict(matrix, output_margin=True)

        return logits


def _matrix(inputs: Inputs) -> np.ndarray:
    return np.concatenate(inputs, axis=1, dtype=np.float32)


def _types(features: Features) -> list[str]:
    return ["q"] * features.width + ["c"] * len(features.sizes)


LEARNERS: dict[str, Learner] = {
    "lr": Logistic(),
    "fm": FactorisationMachine(),
    "xgboost": Trees(),
    "wide-deep": Deep(WideDeep),
    "fnn": Deep(FNN),
    "hnn": Deep(HNN),
}


def learner_for(name: str, *, fitting: bool) -> Learner:
    """Refuses a model whose library is not installed."""
    require(name in LEARNERS, f"this psembed has no model {name!r}; upgrade psembed")
    learner = LEARNERS[name]
    if needed := learner.to_fit if fitting else learner.to_predict:
        require_extra(f"the model {name}", *needed)
    return learner
