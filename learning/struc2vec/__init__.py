"""struc2vec: distances between degree sequences, and the multilayer graph that they make."""

from dataclasses import dataclass

from psembed.learning.skipgram.recipe import Recipe


@dataclass(frozen=True)
class RoleRecipe(Recipe):
    rate: float = 0.05  # a walk comes back to a few close peers many times, and their steps add up
    bins: int = 32  # of a histogram of degrees
    sharpness: float = 3.0  # an edge weighs exp(-sharpness * distance)
    stay: float = 0.5  # the chance that a step is within its layer


RECIPE = RoleRecipe()
