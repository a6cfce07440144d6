"""How one run's training is cut into pieces and batches, which follows from the recipe and from its walks."""

from dataclasses import dataclass

import numpy as np

from psembed.learning.skipgram.profile import Profile
from psembed.learning.skipgram.recipe import Recipe
from psembed.psserver.specs import BLOCK_BYTES, NEGATIVES


def piece_length(window: int) -> int:
    """Longer walks train in pieces, since a piece shares one set of negatives and one scale for its products."""
    return max(128, 8 * window)


def piece_counts(lengths: np.ndarray, window: int) -> np.ndarray:
    return -(-lengths // piece_length(window))


def cut_into_pieces(lengths: np.ndarray, window: int) -> np.ndarray:
    """The lengths after each walk is cut into the fewest pieces, of equal length to within one."""
    counts = piece_counts(lengths, window)
    whole, parts = np.repeat(lengths, counts), np.repeat(counts, counts)
    return whole // parts + (np.arange(len(whole)) - np.repeat(np.cumsum(counts) - counts, counts) < whole % parts)


@dataclass(frozen=True)
class Schedule:
    recipe: Recipe
    window: int
    rate: float
    seed: int
    in_flight: int  # the budget of tokens that all workers together may have between products and update
    longest_piece: int
    noise_bounds: np.ndarray
    noise_shares: np.ndarray

    @classmethod
    def derive(cls, recipe: Recipe, profile: Profile, window: int, rate: float, seed: int, workers: int) -> "Schedule":
        window = min(window, profile.longest - 1)
        longest = min(profile.longest, piece_length(window))
        in_flight = max(longest, min(int(profile.tokens * recipe.in_flight_share), workers * _largest_batch(window)))
        return cls(
            recipe, window, rate, seed, in_flight, longest, profile.bounds, profile.noise_shares(recipe.noise_power)
        )

    @property
    def slots(self) -> int:
        """The dot products of a token."""
        return NEGATIVES + 2 * self.window

    def lanes(self, workers: int) -> int:
        """As many of the workers as the budget has a walk for."""
        return min(workers, self.in_flight // self.longest_piece)

    def batch_tokens(self, lanes: int) -> int:
        return min(self.in_flight // lanes, _largest_batch(self.window))

    def rate_at(self, progress: float) -> float:
        return self.rate * max(self.recipe.last_rate_share, 1 - progress)


def _largest_batch(window: int) -> int:
    return BLOCK_BYTES // (NEGATIVES + 2 * window)
