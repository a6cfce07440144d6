"""ProNE from nodevectors, with its defaults."""

import json
import sys
import time

import csrgraph
import numpy as np
from nodevectors import ProNE

edges, out, task = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
graph = csrgraph.read_edgelist(edges, directed=False, sep="\t")
began = time.perf_counter()
vectors = ProNE(task["dim"], verbose=False).fit_transform(graph)
print(json.dumps({"training_seconds": round(time.perf_counter() - began, 2)}))
np.savez(out, IDs=np.array(graph.nodes(), str), data=vectors)
