"""Many seeds of the tables' two fault tests: `python -m benchmarks.table_faults counters|staleness [SEEDS]`."""

import sys
import time
from collections import Counter
from contextlib import closing

from tests.psserver.tables.faults import Cluster, run_seed


def main(test: str, seeds: int) -> None:
    bounded, began, total = {"counters": False, "staleness": True}[test], time.monotonic(), Counter[str]()
    with closing(Cluster()) as cluster:
        for seed in range(seeds):
            total += run_seed(cluster, seed, bounded)
            print(f"seed {seed} passed at {time.monotonic() - began:.0f} s", file=sys.stderr)
    print(f"{test}: {seeds} seeds passed in {time.monotonic() - began:.0f} s: {dict(sorted(total.items()))}")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 100)
