"""The numbers that skip-gram trains with. docs/training.md gives the reason for each."""

from dataclasses import dataclass

import numpy as np

from psembed.learning.skipgram.profile import Profile
from psembed.psserver.specs import BLOCK_BYTES, NEGATIVES

IN_FLIGHT_SHARE = 1e-3  # of the run's tokens
RANGE_SIZE = 8
DECAY = 0.022  # for each unit of context weight: 0.13 for a token with a full window of 10
LAST_RATE_SHARE = 0.01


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
class Recipe:
    window: int
    rate: float
    seed: int
    in_flight: int  # the budget of tokens that all workers together may have between products and update
    longest_piece: int
    noise_bounds: np.ndarray
    noise_shares: np.ndarray

    @classmethod
    def derive(cls, profile: Profile, window: int, rate: float, seed: int, workers: int) -> "Recipe":
        window = min(window, profile.longest - 1)
        longest = min(profile.longest, piece_length(window))
        in_flight = max(longest, min(int(profile.tokens * IN_FLIGHT_SHARE), workers * _largest_batch(window)))
        return cls(window, rate, seed, in_flight, longest, profile.bounds, profile.noise_shares())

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
        return self.rate * max(LAST_RATE_SHARE, 1 - progress)


def _largest_batch(window: int) -> int:
    return BLOCK_BYTES // (NEGATIVES + 2 * window)
