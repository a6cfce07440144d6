"""Cleora with its defaults: 40 whitened means over neighbours."""

import json
import sys
import time

import numpy as np
import pycleora

edges, out, task = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
with open(edges) as lines:
    graph = pycleora.SparseMatrix.from_iterator((" ".join(line.split()) for line in lines), "complex::reflexive::node")
began = time.perf_counter()
vectors = pycleora.embed(graph, task["dim"], num_workers=task["workers"])
print(json.dumps({"training_seconds": round(time.perf_counter() - began, 2)}))
np.savez(out, IDs=graph.entity_ids, data=vectors)
