"""HOPE: the truncated SVD of a matrix of proximities that is never formed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HopeRecipe:
    decay: float = 0.3  # by default, the size of each of Katz's terms against the one before
    left_out: float = 0.01  # the size, against the first, of the first term that is left out
    probed_steps: int = 4  # products that measure the adjacency matrix's largest eigenvalue
    spare_columns: int = 10  # they speed up the last of the wanted ones
    most_products: int = 30
    noise: float = 1e-5  # a singular value below this share of the largest is rounding, and its column is left zero


RECIPE = HopeRecipe()
