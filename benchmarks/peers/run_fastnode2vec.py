"""fastnode2vec, which walks inside gensim's worker threads."""

import json
import sys
import time

import numpy as np
from fastnode2vec import Graph, Node2Vec

edges, out, task = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
with open(edges) as lines:
    graph = Graph((line.split() for line in lines), directed=False, weighted=False, verbose=False)
model = Node2Vec(graph, task["dim"], task["length"], task["window"], task["p"], task["q"], task["workers"])
began = time.perf_counter()
model.train(epochs=task["walks"], verbose=False)
print(json.dumps({"training_seconds": round(time.perf_counter() - began, 2)}))
np.savez(out, IDs=model.wv.index_to_key, data=model.wv.vectors)
