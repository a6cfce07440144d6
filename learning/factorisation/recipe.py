"""The constants of factorisation, and what follows from them. Ratings are standardised, so none has a unit."""

import math
from dataclasses import dataclass

import numpy as np

from psembed.psserver.wire.tier_pb2 import StoreSpec, TableSpec

LEARNING_RATE = 0.2
FIRST_HISTORY = 0.3  # Adagrad's sum of squares at the start
FIRST_LENGTH = 0.3  # of a user's random factors; an item's start at zero
BIAS_PENALTY = 3.0
# Pure noise in a row of n ratings can pull factors with a strength of about noise * sqrt(n). A penalty just above
# that leaves only real structure, whatever the number of dimensions. The offset restrains rows of few ratings.
FACTOR_PENALTY, COUNT_OFFSET = 1.2, 30
# The noise is measured on one rating in PROBE_EVERY, which is kept out of this share of the epochs. The training
# error would not do: it falls as the model overfits, which would lower the penalty further.
PROBE_EVERY, PROBED_SHARE = 20, 0.6

MIN_CLOCKS = 16  # in a shard's epoch
BATCH_VALUES = 2 << 20  # ratings times width in one clock, at most
PATIENCE_SECONDS = 15.0


@dataclass(frozen=True)
class Recipe:
    width: int  # of a row: the bias, then the factors
    epochs: int
    clocks: int  # in one epoch of one shard
    rate: float = LEARNING_RATE
    regularisation: float = 1.0
    seed: int = 0

    def decay(self, counts: np.ndarray, noise: float) -> np.ndarray:
        """For rows with these numbers of ratings, one rating's share of the L2 penalties on bias and factors."""
        bias = np.full(len(counts), BIAS_PENALTY * noise**2)
        factors = self.regularisation * FACTOR_PENALTY * noise * np.sqrt(counts + COUNT_OFFSET)
        return (np.stack([bias, factors], axis=1) / np.maximum(counts, 1)[:, None]).astype(np.float32)

    def probes(self, epoch: int, ratings: int) -> int:
        """How many of a batch's ratings measure the noise in this epoch, and are not trained on."""
        return ratings // PROBE_EVERY if epoch < int(PROBED_SHARE * self.epochs) else 0

    def item_table(self, items: int, workers: int, staleness: int | None, servers: int, replicas: int) -> StoreSpec:
        table = TableSpec(
            keys=items,
            width=self.width,
            update="adagrad",
            parameters={"rate": self.rate, "epsilon": FIRST_HISTORY},
            state_width=self.width,
            workers=workers,
            staleness=staleness,
            patience_seconds=PATIENCE_SECONDS,
        )
        return StoreSpec(partitions=min(servers, items), replicas=replicas, table=table)


def clocks_for(ratings: float, width: int) -> int:
    """The clocks in an epoch of a shard with so many ratings."""
    return max(MIN_CLOCKS, math.ceil(ratings * width / BATCH_VALUES))
