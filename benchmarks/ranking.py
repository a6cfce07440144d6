"""The figures of docs/ranking.md for `run --algorithm ranking` and `recommend`, each as whole commands.

python -m benchmarks.ranking DATA FOLDER [--step quality|spread|warm|time|scale] [--graph NAME] [--released CHECKOUT]

quality  recall and NDCG at 20 over all test sources, by the ranker and by the vectors
spread   the same on Gowalla, with 4 servers and 8 workers
warm     the same on Gowalla, after a refresh from 95% of its edges to all
time     `run` and `recommend` on Gowalla, against the default algorithm's (in CHECKOUT, if one is named)
scale    seconds and the driver's memory, on generated logs of 1M and 10M events
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from benchmarks.commands import report
from psembed.learning.metrics.ranking import top_scores

TOP = 20
GRAPHS = {"gowalla": False, "github": True, "deezer_hu": True, "movietweetings": False}  # whether each is undirected
RANKING = "--algorithm", "ranking"


class Bench:
    def __init__(self, data: Path, folder: Path, graphs: list[str], released: Path | None, events: int) -> None:
        self.data, self.folder, self.graphs, self.released, self.events = data, folder, graphs, released, events
        self.gowalla = data / "gowalla/train.tsv.gz"
        folder.mkdir(parents=True, exist_ok=True)

    def quality(self) -> None:
        for graph in self.graphs:
            out = self._new(graph)
            show(f"{graph} run", self._psembed("run", self.data / graph / "train.tsv.gz", "--out", out, *RANKING))
            self._score(graph, out)
            self._score(graph, out, "--by", "vectors")

    def spread(self) -> None:
        out = self._new("spread")
        self._psembed("run", self.gowalla, "--out", out, *RANKING, "--servers", 4, "--workers", 8)
        self._score("gowalla", out)

    def warm(self) -> None:
        out, earlier = self._new("warm"), self.folder / "earlier.parquet"
        pd.read_csv(self.gowalla, sep="\t").sample(frac=0.95, random_state=0).to_parquet(earlier, index=False)
        for edges in (earlier, self.gowalla):
            cost = self._psembed("refresh", edges, "--out", out, *RANKING)
            show(f"{report(out)['refresh']['start']} refresh", cost)
        self._score("gowalla", out)

    def time(self) -> None:
        """Each pair of commands is made on a few edges first, which compiles its kernels."""
        few, seconds = self.folder / "few.parquet", []
        pd.read_csv(self.gowalla, sep="\t", nrows=20_000).to_parquet(few, index=False)
        for flags, checkout in (((), self.released), (RANKING, None)):
            self._both(few, flags, checkout)
            costs = self._both(self.gowalla, flags, checkout)
            show(f"gowalla {' '.join(flags) or 'default'}", costs)
            seconds.append(sum(cost["seconds"] for cost in costs.values()))
        show("time", {"ratio": round(seconds[1] / seconds[0], 2)})

    def scale(self) -> None:
        seconds = []
        for events in (self.events // 10, self.events):
            generated_log(events).to_parquet(log := self.folder / "log.parquet", index=False)
            costs = self._both(log, RANKING, None)
            stages = {name: stage["seconds"] for name, stage in report(self.folder / "timed")["stages"].items()}
            show(f"{events:,} events", costs | {"stages": stages})
            seconds.append(sum(cost["seconds"] for cost in costs.values()))
        show("scale", {"ratio": round(seconds[1] / seconds[0], 2)})

    def _new(self, name: str) -> Path:
        shutil.rmtree(self.folder / name, ignore_errors=True)
        return self.folder / name

    def _both(self, edges: Path, flags: tuple[str, ...], checkout: Path | None) -> dict[str, dict[str, float]]:
        out, types = self._new("timed"), ("--src-type", "user", "--dst-type", "item")
        among = "--type", "user", "--among", "item", "--top", TOP, "--to", self._new("top")
        return {
            "run": self._psembed("run", edges, "--out", out, *types, *flags, checkout=checkout),
            "recommend": self._psembed("recommend", out, *among, checkout=checkout),
        }

    def _score(self, graph: str, out: Path, *flags: str) -> None:
        top = self._new(f"{out.name}-top{''.join(flags)}")
        cost = self._psembed("recommend", out, "--top", TOP, "--to", top, *flags)
        test = pd.read_csv(self.data / graph / "test.tsv.gz", sep="\t", dtype=str, usecols=[0, 1])
        test.columns = ["src", "dst"]
        if GRAPHS[graph]:
            test = pd.concat([test, test.rename(columns={"src": "dst", "dst": "src"})])
        picks = pd.read_parquet(top, columns=["src", "rank", "dst"]).astype({"src": str, "dst": str})
        show(" ".join([out.name, "recommend", *flags]), scores_of(picks, test.drop_duplicates()) | cost)

    def _psembed(self, *arguments: object, checkout: Path | None = None) -> dict[str, float]:
        """Wall seconds, the CPU seconds of all its processes, and the peak memory of the Python driver."""
        environment = os.environ | ({"PYTHONPATH": str(checkout)} if checkout else {})
        command, log = [sys.executable, "-m", "psembed", *map(str, arguments)], self.folder / "last.log"
        began, peak, used = time.perf_counter(), 0, {}
        with log.open("w") as errors, subprocess.Popen(command, stderr=errors, env=environment, cwd=self.folder) as run:
            driver = psutil.Process(run.pid)
            while run.poll() is None:
                with suppress(psutil.Error):
                    peak = max(peak, driver.memory_info().rss)
                    used |= {each.pid: sum(each.cpu_times()[:2]) for each in [driver, *driver.children(recursive=True)]}
                time.sleep(0.5)
        if run.returncode:
            sys.exit(log.read_text())
        seconds = round(time.perf_counter() - began, 1)
        return {"seconds": seconds, "cpu_seconds": round(sum(used.values())), "driver_mib": peak >> 20}


def generated_log(events: int) -> pd.DataFrame:
    """A user for each 25 events and an item for each 100. Both have hubs: the top item has about 3% of the events.

    Users keep to one of many tastes in four events of five.
    """
    random, users, items = np.random.default_rng(0), events // 25, events // 100
    user, tastes = (random.random(events) ** 2.5 * users).astype(np.int64), max(1, items // 200)
    liked = (random.random(events) ** 2 * (items // tastes)).astype(np.int64) * tastes + user % tastes
    item = np.where(random.random(events) < 0.8, liked, (random.random(events) ** 6 * items).astype(np.int64))
    return pd.DataFrame({"user": user, "item": item, "time": 1_700_000_000 + random.integers(90 * 86400, size=events)})


def scores_of(picks: pd.DataFrame, test: pd.DataFrame) -> dict[str, float]:
    """Every test source counts, and scores 0 if it got nothing."""
    wanted, found = test.groupby("src").size(), picks.merge(test)
    hits = np.zeros((len(wanted), TOP), bool)
    hits[wanted.index.get_indexer(found.src), found["rank"] - 1] = True
    scores = top_scores(hits, wanted.to_numpy(), picks.dst.to_numpy(), picks.dst.nunique())
    return scores.model_dump(include={"recall", "ndcg"}) | {"distinct_picks": picks.dst.nunique()}


def show(name: str, figures: object) -> None:
    print(f"{name}: {json.dumps(figures)}", flush=True)


if __name__ == "__main__":
    steps = "quality", "spread", "warm", "time", "scale"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--step", choices=steps, action="append", help="do only these steps")
    parser.add_argument("--graph", choices=GRAPHS, action="append", help="measure quality only on these")
    parser.add_argument("--released", type=lambda text: Path(text).absolute(), help="a checkout to time against")
    parser.add_argument("--events", type=int, default=10_000_000, help="in the larger generated log")
    given = parser.parse_args()
    bench = Bench(
        given.data.absolute(), given.folder.absolute(), given.graph or [*GRAPHS], given.released, given.events
    )
    for step in given.step or steps:
        getattr(bench, step)()
