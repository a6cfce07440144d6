"""Vectors for retrieval: a sampled softmax over cosines from a propagated start, and a column for popularity.

This module has the constants that decide them, one run's schedule, and the published vectors: a node's direction, and
a last column by which a dot product adds the target's popularity. docs/ranking.md gives the reasons.
"""

from dataclasses import dataclass, field

import numpy as np

from psembed.psserver.arrays import unit_rows
from psembed.psserver.specs import DRAWS
from psembed.spark_jobs.training import propagation

PASSES, POPULARITY = 30, 0.03  # the defaults of two settings

ROLES = {"vector": "node", "source": "source", "target": "target"}
NEVER = -2.0  # a score below any cosine


@dataclass(frozen=True)
class RankingRecipe:
    # The edges' weights.
    weight_power: float = 0.5  # of an edge's merged weight
    recency: float = 2.0  # times that the result halves over the rows' mean age
    most_repeats: int = 16  # an edge weighs at most so many times the heaviest row, so that no robot makes a bestseller
    context: float = 0.25  # what a view or the like weighs, beside an event to predict

    # The start.
    propagation_steps: int = 8
    ridge: float = propagation.RIDGE
    jitter: float = propagation.JITTER

    # The objective.
    temperature: float = 0.07
    targets: int = 4  # drawn for each source, so that they share its products with the negatives
    negatives: int = 256
    draws: int = field(default=DRAWS, init=False)  # of those, that a step moves; compiled into the kernels
    piece: int = 256  # sources that share their negatives
    rate: float = 0.02  # at the start, unless the user gives one
    last_rate_share: float = 0.01
    first_history: float = 1e-3
    least_pieces: int = 200  # in a cold run, however small the graph
    in_flight_share: float = 5e-3  # of a cold run's pieces
    batch_pieces: int = 8  # at most

    # The published vectors.
    doubt: float = 3.5  # a source of d edges has a direction of length 1 / (1 + doubt / sqrt(d))
    feature_pull: float = 2.0  # and this over sqrt(d) times the direction that its features predict is added

    # A hold-out. The release starts from the trial as a warm refresh does from the previous run.
    trial_share: float = 0.4  # of the samples; the release has the rest
    trial_last_rate: float = 0.5  # as a share of its first, since so short a training loses by going lower
    held_weight: float = 4.0  # multiplies the weight of a held-out row in the release

    # A warm refresh.
    warm_pull: float = 1.5  # of the neighbours' mean, added to each row
    warm_share: float = 0.4  # of a cold run's samples; the share of nodes that are new adds to it

    @property
    def piece_tokens(self) -> int:
        return self.piece * (1 + self.targets)


@dataclass(frozen=True)
class RankingSchedule:
    """A token is a source or a target."""

    recipe: RankingRecipe
    rate: float
    seed: int
    in_flight: int
    last_rate_share: float = 0  # that the rate falls towards

    @classmethod
    def derive(
        cls, recipe: RankingRecipe, cold_pieces: int, rate: float, seed: int, workers: int, last_rate_share: float = 0
    ) -> "RankingSchedule":
        pieces = max(1, min(int(cold_pieces * recipe.in_flight_share), workers * recipe.batch_pieces))
        return cls(recipe, rate, seed, pieces * recipe.piece_tokens, last_rate_share)

    def lanes(self, workers: int) -> int:
        """As many of the workers as the budget has a piece for."""
        return min(workers, self.in_flight // self.recipe.piece_tokens)

    def batch_tokens(self, lanes: int) -> int:
        return min(self.in_flight // lanes, self.recipe.batch_pieces * self.recipe.piece_tokens)

    def rate_at(self, progress: float) -> float:
        return self.rate * max(self.recipe.last_rate_share, 1 - progress * (1 - self.last_rate_share))


def trust_in(degrees: np.ndarray, doubt: float) -> np.ndarray:
    return np.asarray(np.sqrt(degrees) / (np.sqrt(degrees) + doubt))


def leaning(rows: np.ndarray, expected: np.ndarray, degrees: np.ndarray, pull: float) -> np.ndarray:
    """Directions that edges gave, drawn towards what the nodes' features predict."""
    return np.asarray(unit_rows(rows) + expected * (pull / np.sqrt(degrees.clip(1)))[:, None], np.float32)


def published(
    rows: np.ndarray, trust: np.ndarray, popularity: np.ndarray, is_target: np.ndarray | None
) -> dict[str, np.ndarray]:
    """The vectors by column: source . target = the source's trust * cosine + the target's popularity.

    `rows` end in a zero. In a two-sided graph, which has `is_target`, `vector` is the one for the node's own side, and
    a source is no one's candidate. Elsewhere it is the direction alone, for likeness.
    """
    direction = unit_rows(rows)
    source = direction * trust[:, None].astype(np.float32)
    target = direction.copy()
    source[:, -1] = 1
    target[:, -1] = popularity
    if is_target is None:
        return {"vector": direction, "source": source, "target": target}
    target[~is_target, :-1] = 0
    target[~is_target, -1] = NEVER
    return {"vector": np.where(is_target[:, None], target, source), "source": source, "target": target}
