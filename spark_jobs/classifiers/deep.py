"""The driver's side of a network: rounds of data-parallel Spark tasks against a PS table, until it stops improving."""

import logging
import math
from dataclasses import dataclass
from functools import partial

import numpy as np
from pyspark.sql import functions as F

from psembed.errors import DivergedError
from psembed.learning.classifiers import descent
from psembed.learning.classifiers.descent import BATCH, WeightRows
from psembed.learning.classifiers.features import Features
from psembed.learning.classifiers.networks import FNN, Network, Weights
from psembed.psserver.client.tables import Table
from psembed.spark_jobs.classifiers.learner import Learner, Scorer, TrainingData
from psembed.spark_jobs.classifiers.mllib import FactorisationMachine
from psembed.spark_jobs.classifiers.preparation import Part
from psembed.spark_jobs.classifiers.scoring import evaluate
from psembed.spark_jobs.engine.tasks import Batches, TierLink, partition_number, run_on_partitions
from psembed.spark_jobs.training.weights import EXTRA, lane_worker, weights_spec

log = logging.getLogger(__name__)

MIN_STEPS = 32  # in a round, over all workers: few examples are gone through several times
BATCHES_A_WORKER = 4  # at least
PATIENCE_ROUNDS = 2  # without a gain, after which training stops
LEAST_GAIN = 1e-3  # as a share of the loss


@dataclass(frozen=True)
class Round:
    """A task's pass over its examples. Run again, it pushes in the same clocks, and the table skips what it has."""

    link: TierLink
    store: str
    network: Network
    layout: WeightRows
    features: Features
    passes: int
    decay: float
    seed: int

    def __call__(self, number: int, batches: Batches) -> None:
        lane = partition_number()
        examples = ((self.features.encode(batch), batch["label"].to_numpy()) for batch in batches)
        rng = np.random.default_rng([self.seed, number, lane])
        with self.link.connect() as tier, lane_worker(Table(tier, self.store), lane, number) as worker:
            chunks = examples if self.passes == 1 else list(examples) * self.passes
            descent.descend(worker, self.network, self.layout, chunks, self.decay, rng)


class Deep(Learner):
    to_fit, uses_tier = EXTRA, True

    def __init__(self, kind: type[Network]) -> None:
        self._kind = kind

    def scorer(self, features: Features, weights: Weights) -> Scorer:
        network = self._kind.of(features)
        return lambda inputs: network.logits(
            np, weights, inputs.dense, weights["rows"][network.rows_read(inputs.codes)]
        )

    def fit(self, data: TrainingData) -> Weights:
        assert data.tier
        network, job = self._kind.of(data.features), data.tier.job
        weights = network.start(np.random.default_rng(data.seed), data.labels.logit)
        if self._kind is FNN:
            machine = FactorisationMachine().fit(data)
            weights |= {name: machine[name] for name in ("input", "rows")}
        partitions = data.rows.select(F.spark_partition_id()).distinct().count()
        most = min(data.workers, partitions, data.count // (BATCHES_A_WORKER * BATCH))
        layout, lanes = WeightRows(weights), max(1, most)
        servers = len(job.tier.status().map.servers)
        spec = weights_spec(len(layout.keys), lanes, servers, data.tier.replicas, data.tier.staleness)
        store = job.create_store("weights", spec)
        table = Table(job.tier, store)
        layout.write(table, weights)
        passes = math.ceil(MIN_STEPS / math.ceil(data.count / BATCH))
        decay = descent.PENALTY * data.regularisation / data.count
        work = Round(data.tier.link, store, network, layout, data.features, passes, decay, data.seed)
        return self._train(data, work, table, lanes)

    def _train(self, data: TrainingData, work: Round, table: Table, lanes: int) -> Weights:
        """The weights after the round with the lowest loss on the validation part."""
        training = data.part(Part.TRAINING).coalesce(lanes)
        best, lowest, best_round = {}, math.inf, 0
        for number in range(data.epochs):
            run_on_partitions(training, partial(work, number))
            weights = work.layout.read(table)
            scorer = partial(self.scorer, data.features, weights)
            loss = evaluate(data.part(Part.VALIDATION), data.features, scorer).log_loss
            if not math.isfinite(loss):
                raise DivergedError("the network's loss is not finite; lower --staleness, or raise --regularisation")
            log.info("epoch %d: validation log loss %.4f (workers: %d)", number + 1, loss, lanes)
            if loss < lowest * (1 - LEAST_GAIN):
                best, lowest, best_round = weights, loss, number
            elif number - best_round == PATIENCE_ROUNDS:
                break
        return best
