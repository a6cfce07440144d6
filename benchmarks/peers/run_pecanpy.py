"""PecanPy's own command, in its fastest mode for the case, with timers around its walks and on gensim's training."""

import json
import sys
import time

import pecanpy.cli
from gensim.models import Word2Vec
from pecanpy.pecanpy import Base

edges, out, task = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
figures, walk, train = {}, Base._random_walks, Word2Vec.train


def timed_walk(count, length, seed, starts, *rest):
    walk(1, length, seed, starts[:1], *rest)  # compiles, as it must in every run
    began = time.perf_counter()
    walks = walk(count, length, seed, starts, *rest)
    figures["walking_seconds"] = round(time.perf_counter() - began, 2)
    return walks


def timed_train(*arguments, **keywords):
    began = time.perf_counter()
    kept, figures["tokens"] = train(*arguments, **keywords)
    figures["training_seconds"] = round(time.perf_counter() - began, 2)
    return kept, figures["tokens"]


Base._random_walks, Word2Vec.train = staticmethod(timed_walk), timed_train
flags = {
    "input": edges,
    "output": out,
    "mode": "FirstOrderUnweighted" if task["p"] == task["q"] == 1 else "SparseOTF",
    "p": task["p"],
    "q": task["q"],
    "dimensions": task["dim"],
    "num-walks": task["walks"],
    "walk-length": task["length"] - 1,  # it counts steps, not nodes
    "window-size": task["window"],
    "epochs": 1,
    "workers": task["workers"],
}
sys.argv[1:] = [f"--{name}={value}" for name, value in flags.items()]
pecanpy.cli.main()
print(json.dumps(figures))
