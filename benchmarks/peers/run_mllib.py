"""Spark MLlib's Word2Vec (skip-gram with a hierarchical softmax) on precomputed walks."""

import json
import sys
import time

import numpy as np
from pyspark.ml.feature import Word2Vec
from pyspark.sql import SparkSession

walks, out, task = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
config = {"spark.driver.memory": "6g", "spark.driver.host": "127.0.0.1", "spark.ui.enabled": "false"}
spark = SparkSession.builder.master(f"local[{task['workers']}]").config(map=config).getOrCreate()
learner = Word2Vec(
    inputCol="walk", vectorSize=task["dim"], windowSize=task["window"], minCount=0, numPartitions=task["workers"]
)
began = time.perf_counter()
model = learner.fit(spark.read.parquet(walks))
print(json.dumps({"training_seconds": round(time.perf_counter() - began, 2)}))
rows = model.getVectors().collect()
np.savez(out, IDs=[row.word for row in rows], data=[row.vector.toArray() for row in rows])
