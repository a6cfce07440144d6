"""Rows by key, for the few keys of a table that one worker has in hand."""

import numpy as np
from numpy.typing import DTypeLike


class RowMap:
    """`rows[n]` belongs to `keys[n]`. All keys, given and held, are in rising order."""

    def __init__(self, row_type: DTypeLike) -> None:
        self.keys, self.rows = np.zeros(0, np.int64), np.zeros(0, row_type)

    def find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whether each key is held, and the places of those that are."""
        places = np.searchsorted(self.keys, keys)
        held = places < len(self.keys)
        held[held] = self.keys[places[held]] == keys[held]
        return held, places[held]

    def places(self, keys: np.ndarray) -> np.ndarray:
        """The place of each key, after adding a row of zeros for those that had none."""
        new = keys[~self.find(keys)[0]]
        if len(new):
            before = np.searchsorted(self.keys, new)
            self.keys, self.rows = np.insert(self.keys, before, new), np.insert(self.rows, before, 0, axis=0)
        return np.searchsorted(self.keys, keys)

    def remove(self, places: np.ndarray) -> None:
        if len(places):
            self.keys, self.rows = np.delete(self.keys, places), np.delete(self.rows, places, axis=0)
