"""Node features: from a table's cells to short codes, and from codes to a run's space. See docs/features.md."""

import base64
import zlib
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator

WIDTH = 128  # of a code
SAMPLE_NODES = 20_000  # of a type, those with the lowest keys, that an encoder or a predictor is fitted on
FEWEST_HOLDERS = 2  # of a term that is kept


def _stored(array: np.ndarray) -> dict[str, Any]:
    dtype = "|u1" if array.dtype == np.uint8 else "<f4"
    data = array.astype(dtype).tobytes()
    return {"dtype": dtype, "shape": array.shape, "crc32": zlib.crc32(data), "base64": base64.b64encode(data).decode()}


def _loaded(stored: np.ndarray | dict[str, Any]) -> np.ndarray:
    if isinstance(stored, np.ndarray):
        return stored
    data = base64.b64decode(stored["base64"])
    if stored["dtype"] not in ("<f4", "|u1") or zlib.crc32(data) != stored["crc32"]:
        raise ValueError("the array is damaged")
    return np.frombuffer(data, stored["dtype"]).reshape(stored["shape"])


# Arrays as a stored model has them in JSON: floats or bytes with a checksum, and integers as a list.
StoredArray = Annotated[np.ndarray, PlainValidator(_loaded), PlainSerializer(_stored)]
StoredIntegers = Annotated[
    np.ndarray, PlainValidator(lambda items: np.fromiter(items, np.int64)), PlainSerializer(lambda own: own.tolist())
]
