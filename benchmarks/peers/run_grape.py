"""GRAPE's skip-gram, through its engine ensmallen, with word2vec's five negatives."""

import json
import sys
import time

import numpy as np
from ensmallen import Graph, models

edges, out, task = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
graph = Graph.from_csv(
    edge_path=edges,
    edge_list_separator="\t",
    edge_list_header=False,
    sources_column_number=0,
    destinations_column_number=1,
    directed=False,
    verbose=False,
)
model = models.SkipGram(
    embedding_size=task["dim"],
    walk_length=task["length"],
    iterations=task["walks"],
    window_size=task["window"],
    return_weight=1 / task["p"],
    explore_weight=1 / task["q"],
    number_of_negative_samples=5,
    epochs=1,
    verbose=False,
)
began = time.perf_counter()
central, _ = model.fit_transform(graph)
print(json.dumps({"training_seconds": round(time.perf_counter() - began, 2)}))
np.savez(out, IDs=graph.get_node_names(), data=central)
