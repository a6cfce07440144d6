"""Matrix factorisation of ratings. Its constants are here: ratings are standardised, so none depends on their scale."""

import math
from dataclasses import dataclass

import numpy as np

from psembed.psserver.wire.tier_pb2 import StoreSpec
from psembed.spark_jobs.training.weights import weights_spec

MIN_CLOCKS = 16  # in a shard's epoch
BATCH_VALUES = 2 << 20  # ratings times width in one clock, at most


@dataclass(frozen=True)
class FactorisationRecipe:
    rate: float = 0.2  # unless the user gives one
    first_history: float = 0.3  # Adagrad's sum of squares at the start
    first_length: float = 0.3  # of a user's random factors; an item's start at zero
    bias_penalty: float = 3.0
    # Pure noise in a row of n ratings can pull factors with a strength of about noise * sqrt(n). A penalty just above
    # that leaves only real structure, whatever the number of dimensions. The offset restrains rows of few ratings.
    factor_penalty: float = 1.2
    count_offset: int = 30
    # The noise is measured on one rating in `probe_every`, which is kept out of this share of the epochs. The training
    # error would not do: it falls as the model overfits, which would lower the penalty further.
    probe_every: int = 20
    probed_share: float = 0.6
    release_share: float = 0.2  # of the epochs, that follow on all ratings once the held-out ones are scored


RECIPE = FactorisationRecipe()


@dataclass(frozen=True)
class FactorisationPlan:
    """The sizes and settings of one run."""

    width: int  # of a row: the bias, then the factors
    epochs: int
    clocks: int  # in one epoch of one shard
    rate: float = RECIPE.rate
    regularisation: float = 1.0
    seed: int = 0

    def decay(self, counts: np.ndarray, noise: float) -> np.ndarray:
        """For rows with these numbers of ratings, one rating's share of the L2 penalties on bias and factors."""
        bias = np.full(len(counts), RECIPE.bias_penalty * noise**2)
        factors = self.regularisation * RECIPE.factor_penalty * noise * np.sqrt(counts + RECIPE.count_offset)
        return (np.stack([bias, factors], axis=1) / np.maximum(counts, 1)[:, None]).astype(np.float32)

    def probes(self, epoch: int, ratings: int) -> int:
        """How many of a batch's ratings measure the noise in this epoch, and are not trained on."""
        return ratings // RECIPE.probe_every if epoch < int(RECIPE.probed_share * self.epochs) else 0

    def item_table(self, items: int, workers: int, staleness: int | None, servers: int, replicas: int) -> StoreSpec:
        spec = weights_spec(items, workers, servers, replicas, staleness, self.rate, self.width, RECIPE.first_history)
        spec.partitions = min(servers, items)  # unlike a network's, even a small table is spread
        return spec


def clocks_for(ratings: float, width: int) -> int:
    """The clocks in an epoch of a shard with so many ratings."""
    return max(MIN_CLOCKS, math.ceil(ratings * width / BATCH_VALUES))
