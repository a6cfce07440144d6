"""struc2vec's walks, on a graph that has every node once in each layer."""

from dataclasses import dataclass

import numpy as np

from psembed.learning.struc2vec import RECIPE
from psembed.learning.walks.walker import Walker
from psembed.psserver.client.graph import GraphClient
from psembed.psserver.wire.graph_pb2 import StepRequest


@dataclass(frozen=True)
class LayeredWalker(Walker):
    """Node n of layer k is k * nodes + n. A walk starts in layer 0, and a change of layer adds no token to it.

    The graph that it is given has each node once. The steps are taken beside that, in the store `layered`.
    """

    layered: str = ""

    @property
    def bytes_per_step(self) -> float:
        return 10 / RECIPE.stay

    def advance(self, graph: GraphClient, header: StepRequest, steps: np.ndarray) -> None:
        layered, nodes = graph.beside(self.layered), graph.nodes
        walkers, here, made = np.arange(steps.shape[1]), steps[0], np.ones(steps.shape[1], np.int64)
        while len(walkers):
            header.draw += 1
            there = layered.step(header, {"nodes": here, "walkers": walkers}).nodes
            steps[made, walkers] = there % nodes  # after a change of layer, the next step writes over this
            made += there // nodes == here // nodes
            going = made < len(steps)
            walkers, here, made = walkers[going], there[going], made[going]
