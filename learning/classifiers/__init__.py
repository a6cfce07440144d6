"""Classifiers of examples about nodes, from their vectors and the columns of the user."""

from typing import Literal

Cross = Literal["product", "difference", "cosine"]  # here, so that the settings can name it without importing NumPy
