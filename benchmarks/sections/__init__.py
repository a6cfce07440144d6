"""A section has `measure(suite)`, and `tables(results)`, which gives the rows of each of its tables by name."""

from benchmarks.sections import (
    messages,
    negatives,
    nightly,
    peers,
    process,
    products,
    quality,
    scale,
    slices,
    speed,
    walks,
)

_IN_ORDER = speed, nightly, peers, products, quality, walks, slices, messages, negatives, scale, process
SECTIONS = {section.__name__.rpartition(".")[2]: section for section in _IN_ORDER}
