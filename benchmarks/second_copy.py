"""Time `psembed run` with one replica and with two, alternately, on three servers.

python -m benchmarks.second_copy EDGES [TURNS]
"""

import sys
import tempfile
from pathlib import Path

from benchmarks.commands import run_psembed


def main(edges: Path, turns: int) -> None:
    with tempfile.TemporaryDirectory() as out:
        for replicas in (1, 2) * turns:
            seconds, report = run_psembed(edges, Path(out), servers=3, slices=3, replicas=replicas)
            push, train = report["stages"]["push"], report["stages"]["train"]
            print(
                f"replicas: {replicas}, command {seconds:.1f} s, training {train['seconds']:.1f} s, "
                f"pushed {push['bytes'] / 2**20:.1f} MiB, server peak {report['tier']['peak_bytes'] / 2**20:.0f} MiB"
            )


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 1)
