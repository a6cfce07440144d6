"""One core's time for each method of drawing negatives: `python -m benchmarks.probes.negatives WALKS NEGATIVES`.

The number of shared negatives is compiled into the kernels, so give each number its own NUMBA_CACHE_DIR.
Drawing is not timed. Each figure is the median over batches, with the methods interleaved.
"""

import json
import os
import sys
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from psembed.psserver import specs

BATCHES = 12


def main(path: str) -> None:
    from benchmarks.baselines import word2vec
    from benchmarks.workload import LENGTH, WINDOW, Workload, negatives_of, step_on_whole_rows
    from psembed.psserver.stores.slices import SliceStore

    workload, random, seconds = Workload.load(path), np.random.default_rng(0), defaultdict(list)
    arrays, schedule = SliceStore(workload.spec(1), 0).arrays, workload.schedule()
    rows, history = arrays["rows"], arrays["history"]
    # Each method has its own walks, or the first would warm the CPU cache for the others.
    own = [replace(workload, walks=walks) for walks in np.array_split(workload.walks, 3)]
    streams = own[0].batches(schedule, 0), own[1].batches(schedule, 0, range_size=1), own[2].batches(schedule, 0)
    for ranges, scattered, plain in islice(zip(*streams, strict=False), BATCHES):
        pairs = word2vec.pairs_of(plain.tokens.reshape(-1, LENGTH), WINDOW, random)
        buckets = np.searchsorted(schedule.noise_shares[:-1], random.random((len(pairs), word2vec.DRAWS)), "right")
        draws = random.integers(schedule.noise_bounds[buckets], schedule.noise_bounds[buckets + 1])
        steps = {"independent": (plain, partial(word2vec.train, rows, np.c_[pairs, draws].astype(np.int32), 0.025))}
        for name, batch in (("scattered", scattered), ("ranges", ranges)):
            negatives = negatives_of(batch.ranges, len(batch.lengths), workload.nodes)
            steps[name] = batch, partial(step_on_whole_rows, rows, history, batch, negatives)
        for name, (batch, step) in steps.items():
            began = time.perf_counter()
            step()
            seconds[name].append((time.perf_counter() - began) / len(batch.tokens))
    print(json.dumps({f"{name}_microseconds": round(np.median(each) * 1e6, 3) for name, each in seconds.items()}))


if __name__ == "__main__":
    if "NUMBA_CACHE_DIR" not in os.environ:
        sys.exit(__doc__)
    specs.NEGATIVES = int(sys.argv[2])  # before anything imports it
    main(sys.argv[1])
