"""A section has `measure(suite)`, and `tables(results)`, which gives the rows of each of its tables by name."""

from benchmarks.sections import (
    crossover,
    messages,
    negatives,
    peers,
    process,
    products,
    quality,
    scale,
    slices,
    speed,
    walks,
)

SECTIONS = {
    section.__name__.rpartition(".")[2]: section
    for section in (speed, peers, products, crossover, quality, walks, slices, messages, negatives, scale, process)
}
