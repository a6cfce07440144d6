"""Held-out RMSE of `--algorithm mf` with its defaults, against baselines tuned on the held-out ratings themselves.

python -m benchmarks.mf_quality RATINGS SPLIT.parquet
"""

import sys
import tempfile
from contextlib import ExitStack
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.ml.recommendation import ALS
from pyspark.sql import SparkSession

from benchmarks.commands import report
from benchmarks.mf_split import Split
from psembed import embed
from psembed.pipeline.algorithms.mf.spark import build_ratings, ratings_in
from psembed.pipeline.algorithms.registry import load_settings
from psembed.runs.manifest import Weighting
from psembed.spark_jobs.engine.session import start_spark
from psembed.spark_jobs.sources.edges import read_edges

HOLDOUT = 0.1


def als(spark: SparkSession, split: Split, base: np.ndarray, rank: int, penalty: float) -> np.ndarray:
    """ALS on the residuals of `base`. An unseen user or item gets the mean residual."""
    rest = pd.DataFrame({"user": split.user, "item": split.item, "rating": split.rating - base})[~split.held]
    learner = ALS(rank=rank, regParam=penalty, maxIter=10, numUserBlocks=1, numItemBlocks=1, seed=0)
    model = learner.fit(spark.createDataFrame(rest).coalesce(1))

    def rows(factors: pd.DataFrame, ids: np.ndarray) -> np.ndarray:
        return pd.DataFrame(np.stack(factors.features), factors.id).reindex(ids).to_numpy()

    products = rows(model.userFactors.toPandas(), split.user) * rows(model.itemFactors.toPandas(), split.item)
    return base + np.nan_to_num(products.sum(axis=1), nan=rest.rating.mean())


def main(path: str, split_path: str) -> None:
    spark = start_spark(2)
    edges = read_edges(spark, [path], load_settings({"algorithm": "mf"}), ends_differ=True)
    with ExitStack() as cached:
        graph = build_ratings(edges, Weighting(zero=1), HOLDOUT, cached).graph
        ids = graph.nodes.table.select("id").toPandas().id.to_numpy()
        rated = pa.concat_tables(graph.blocks.each(ratings_in)).to_pandas()
    pairs = rated[["rating", "held"]].assign(src=ids[rated.user], dst=ids[rated["item"]])
    pairs = pairs.sort_values(["src", "dst"], ignore_index=True)
    pairs["user"], pairs["item"] = pd.factorize(pairs.src)[0], pd.factorize(pairs.dst)[0]
    pairs["item"] = np.random.default_rng(0).permutation(pairs["item"].max() + 1)[pairs["item"]]
    pairs.to_parquet(split_path)
    split = Split(pairs)
    mean, biases = np.full(len(pairs), split.mean), split.bias_only()
    print(f"{split.held.sum()} held out; mean {split.rmse(mean):.4f}; biases {split.rmse(biases):.4f}", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        embed(edges.rows, out := Path(scratch, "out"), algorithm="mf", holdout=HOLDOUT)
        trial = report(out)["training"]  # the published vectors have trained on the hold-out too
    print(f"psembed {trial['held_out_rmse']:.4f}", flush=True)

    grids = {
        "less the mean": (mean, [4, 32], [0.15, 0.3, 0.6]),
        "less the biases": (biases, [32], [0.3, 0.6, 1.2]),
    }
    for name, (base, ranks, penalties) in grids.items():
        scores = {pair: round(split.rmse(als(spark, split, base, *pair)), 4) for pair in product(ranks, penalties)}
        print(f"ALS on ratings {name}: {min(scores.values())}, by rank and regParam {scores}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
