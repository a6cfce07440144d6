"""The figures of docs/ranking.md for `run --algorithm ranking` and `recommend`, each as whole commands.

python -m benchmarks.ranking DATA FOLDER [--step quality|warm|time|scale] [--graph NAME] [--released CHECKOUT]

quality  recall and NDCG over all test sources, by the ranker and by the vectors; and beside the baselines on a
         sample, with whole histories and with those cut to one event and to two
warm     the same on Gowalla, after a refresh from 95% of its edges to all
time     `run`, `recommend`, `recommend` for one source and a call to `load` on Gowalla; in CHECKOUT first, if named
scale    seconds and memory, on generated logs of 1M and 10M events; the larger in CHECKOUT too
"""

import argparse
import json
import shutil
import subprocess
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import psembed
from benchmarks.commands import costs_of, python_of, report, stage_seconds
from psembed.pipeline.recommend import Recipe
from psembed.pipeline.recommend.fitting import Cases, picks_by_paths
from psembed.pipeline.recommend.histories import Events, Histories
from psembed.pipeline.recommend.recommender import following
from psembed.pipeline.serving.queries import Query

TOP = 20
SAMPLED = 5000  # sources on which the baselines are scored beside the ranker
RANKING = "--algorithm", "ranking"
TYPES = "--src-type", "user", "--dst-type", "item"
CALLS = """
import sys, time, psembed, numpy as np, pandas as pd
run, users = psembed.load(sys.argv[1]), pd.read_parquet(sys.argv[2]).iloc[:, 0].unique()[:1000].tolist()
for _ in range(2):
    began = time.perf_counter()
    for user in users:
        run.recommend(user, 20, type="user")
print((time.perf_counter() - began) / len(users))
"""


class Task(NamedTuple):
    top: int = TOP
    repeats: bool = False
    undirected: bool = False


GRAPHS = {
    "gowalla": Task(),
    "github": Task(undirected=True),
    "deezer_hu": Task(undirected=True),
    "movietweetings": Task(),
    "beauty": Task(10),
    "diginetica": Task(20, repeats=True),
    "tafeng": Task(10, repeats=True),
    "online_retail": Task(10, repeats=True),
    "taobao": Task(10),
}


class Bench:
    def __init__(self, data: Path, folder: Path, graphs: list[str], released: Path | None, events: int) -> None:
        self.data = data
        self.folder = folder
        self.graphs = graphs
        self.checkouts = [released, None] if released else [None]
        self.events = events
        self.gowalla = data / "gowalla/train.tsv.gz"
        folder.mkdir(parents=True, exist_ok=True)

    def quality(self) -> None:
        for graph in self.graphs:
            out, types = self._new(graph), () if GRAPHS[graph].undirected else TYPES
            edges = self.data / graph / "train.tsv.gz"
            show(f"{graph} run", self._psembed("run", edges, "--out", out, *RANKING, *types))
            self._score(graph, out)
            self._score(graph, out, "--by", "vectors")
            self._baselines(graph, out)

    def warm(self) -> None:
        out, earlier = self._new("warm"), self.folder / "earlier.parquet"
        pd.read_csv(self.gowalla, sep="\t").sample(frac=0.95, random_state=0).to_parquet(earlier, index=False)
        for edges in (earlier, self.gowalla):
            cost = self._psembed("refresh", edges, "--out", out, *RANKING)
            show(f"{report(out)['refresh']['start']} refresh", cost)
        self._score("gowalla", out)

    def time(self) -> None:
        """Each pair of commands is made on a few edges first, which compiles its kernels."""
        few, one = self.folder / "few.parquet", self.folder / "one.txt"
        edges = pd.read_csv(self.gowalla, sep="\t", nrows=60_000)
        edges.to_parquet(few, index=False)
        one.write_text(f"{edges.iloc[0, 0]}\n")
        for checkout in self.checkouts:
            self._both(few, checkout)
            costs = self._both(self.gowalla, checkout)
            costs["one source"] = self._psembed("recommend", self.folder / "timed", "--sources", one, checkout=checkout)
            seconds = subprocess.check_output([python_of(checkout), "-c", CALLS, "timed", few], cwd=self.folder)
            show(f"gowalla {checkout or ''}", costs | {"call_ms": round(1000 * float(seconds), 3)})

    def scale(self) -> None:
        for events in (self.events // 10, self.events):
            generated_log(events).to_parquet(log := self.folder / "log.parquet", index=False)
            for checkout in self.checkouts[::-1] if events == self.events else [None]:
                costs = self._both(log, checkout)
                stages = stage_seconds(report(self.folder / "timed"))
                show(f"{events:,} events {checkout or ''}", costs | {"stages": stages})

    def _new(self, name: str) -> Path:
        shutil.rmtree(self.folder / name, ignore_errors=True)
        return self.folder / name

    def _both(self, edges: Path, checkout: Path | None) -> dict[str, dict[str, float]]:
        out = self._new("timed")
        return {
            "run": self._psembed("run", edges, "--out", out, *TYPES, *RANKING, checkout=checkout),
            "recommend": self._psembed("recommend", out, "--top", TOP, "--to", self._new("top"), checkout=checkout),
        }

    def _table(self, graph: str, name: str) -> pd.DataFrame:
        table = pd.read_csv(self.data / graph / f"{name}.tsv.gz", sep="\t", dtype=str, keep_default_na=False)
        table.columns = ["src", "dst", *table.columns[2:]]
        turned = [table.rename(columns={"src": "dst", "dst": "src"})] * GRAPHS[graph].undirected
        return pd.concat([table, *turned])

    def _score(self, graph: str, out: Path, *flags: str) -> None:
        task, top, recent = (
            GRAPHS[graph],
            self._new(f"{out.name}-top{''.join(flags)}"),
            self.data / graph / "recent.tsv.gz",
        )
        more = ["--keep-edges"] * task.repeats + ["--edges", recent] * recent.exists()
        cost = self._psembed("recommend", out, "--top", task.top, "--to", top, *flags, *more)
        picks = pd.read_parquet(top, columns=["src", "rank", "dst"]).astype({"src": str, "dst": str})
        show(" ".join([out.name, "recommend", *flags]), scores_of(picks, self._table(graph, "test"), task.top) | cost)

    def _baselines(self, graph: str, out: Path) -> None:
        """By the function that `evaluate` uses, which cannot be given `recent` events or cut histories."""
        task, test, run = GRAPHS[graph], self._table(graph, "test"), psembed.load(out)
        test = test[test.src.isin(np.random.default_rng(0).permutation(test.src.unique())[:SAMPLED])]
        live, kind = run._live, None if task.undirected else "user"
        recent = self._table(graph, "recent") if (self.data / graph / "recent.tsv.gz").exists() else test[:0]
        visits = (
            recent.assign(time=pd.to_numeric(recent.get("time", 0))).sort_values("time").groupby("src").dst.agg(list)
        )
        sources, parts, indexes = test.src.unique(), [], []
        for number, source in enumerate(sources):
            query = Query.of(live, source, kind, visits.get(source, []))
            stored = live.events(query.index)
            events = Events.joined(stored, following(stored, query.edges, live.log, 1))
            parts.append(events._replace(owner=events.owner + number))
            indexes.append(-1 if query.index is None else query.index)
        whole = Histories.of(np.array(indexes), Events.joined(*parts), live.log)
        describer, ids = live.served(None, None).describer, np.array(live.ids, object).astype(str)
        network, had = live.ranker.ranker.network, np.split(ids[whole.target], whole.starts[1:-1])

        def by_paths(histories: Histories, top: int) -> dict[str, list[Sequence[str]]]:
            cases = Cases(np.zeros(len(sources)), histories, histories.targets)
            found = picks_by_paths(describer, network, live._leaders, cases, top, task.repeats, 2)
            return {name: np.split(ids[lists.values], lists.starts[1:-1]) for name, lists in found.items()}

        def recall(lists: list[Sequence[str]]) -> float:
            rows = [
                (source, rank, target)
                for source, own in zip(sources, lists, strict=True)
                for rank, target in enumerate(own[: task.top], 1)
            ]
            return scores_of(pd.DataFrame(rows, columns=["src", "rank", "dst"]), test, task.top)["recall"]

        show(f"{graph}, all events", {name: recall(lists) for name, lists in by_paths(whole, task.top).items()})
        # No method may offer what was cut away. The run has those events, so they would fill a list and never score.
        for length in (1, 2) * (graph in ("gowalla", "beauty")):
            cut = whole.where(whole.targets.positions < length)._replace(sources=np.full(len(sources), -1, np.int32))
            wide = by_paths(cut, Recipe.by_paths)["item_knn"]
            picks = {"item_knn": [own[~np.isin(own, known)] for own, known in zip(wide, had, strict=True)]}
            for method in "ranker", "vectors":
                ask = partial(run.recommend, None, task.top, by=method)
                matches = (ask(edges=known[:length][::-1].tolist(), exclude=known.tolist()) for known in had)
                picks[method] = [[str(match.id) for match in own] for own in matches]
            show(f"{graph}, {length} events", {name: recall(lists) for name, lists in picks.items()})

    def _psembed(self, *arguments: object, checkout: Path | None = None) -> dict[str, float]:
        return costs_of(self.folder, *arguments, checkout=checkout)


def generated_log(events: int) -> pd.DataFrame:
    """A user for each 25 events and an item for each 100. Both have hubs: the top item has about 3% of the events.

    Users keep to one of many tastes in four events of five.
    """
    random, users, items = np.random.default_rng(0), events // 25, events // 100
    user, tastes = (random.random(events) ** 2.5 * users).astype(np.int64), max(1, items // 200)
    liked = (random.random(events) ** 2 * (items // tastes)).astype(np.int64) * tastes + user % tastes
    item = np.where(random.random(events) < 0.8, liked, (random.random(events) ** 6 * items).astype(np.int64))
    return pd.DataFrame({"user": user, "item": item, "time": 1_700_000_000 + random.integers(90 * 86400, size=events)})


def scores_of(picks: pd.DataFrame, test: pd.DataFrame, top: int = TOP) -> dict[str, float]:
    """As in the LightGCN paper. Every test source counts, and scores 0 if it got nothing."""
    test = test[["src", "dst"]].drop_duplicates()
    wanted, found = test.groupby("src").size(), picks.merge(test)
    gains = 1 / np.log2(np.arange(top) + 2)
    shares = 1 / wanted[found.src].to_numpy()
    ndcg = gains[found["rank"] - 1] / gains.cumsum()[wanted[found.src].clip(upper=top) - 1]
    return {"recall": round(shares.sum() / len(wanted), 4), "ndcg": round(ndcg.sum() / len(wanted), 4)}


def show(name: str, figures: object) -> None:
    print(f"{name}: {json.dumps(figures)}", flush=True)


if __name__ == "__main__":
    steps = "quality", "warm", "time", "scale"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--step", choices=steps, action="append", help="do only these steps")
    parser.add_argument("--graph", choices=GRAPHS, action="append", help="measure quality only on these")
    parser.add_argument("--released", type=lambda text: Path(text).absolute(), help="a checkout with a .venv")
    parser.add_argument("--events", type=int, default=10_000_000, help="in the larger generated log")
    given = parser.parse_args()
    bench = Bench(
        given.data.absolute(), given.folder.absolute(), given.graph or [*GRAPHS], given.released, given.events
    )
    for step in given.step or steps:
        getattr(bench, step)()
