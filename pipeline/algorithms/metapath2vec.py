"""metapath2vec (Dong, Chawla and Swami, 2017): walks that go round given paths of node types."""

from functools import partial

from psembed.learning.skipgram.typed_lane import TypedLane
from psembed.learning.walks.constrained import TypedWalker
from psembed.pipeline.algorithms.node2vec import Node2Vec
from psembed.pipeline.settings.schema import Settings
from psembed.spark_jobs.graph.metapaths import along_metapaths
from psembed.spark_jobs.sources.edges import EdgeTable


class Metapath2Vec(Node2Vec):
    def __init__(self, table: EdgeTable, settings: Settings) -> None:
        super().__init__(along_metapaths(table, settings.metapaths, settings.directed), settings)
        types, sizes = list(self._graph.nodes.by_type), tuple(self._graph.nodes.type_sizes)
        paths = tuple(tuple(map(types.index, path)) for path in settings.metapaths)
        self._walker = TypedWalker(settings.walk_length, 1, 1, settings.seed, paths, sizes)
        if settings.typed_negatives:
            self._make_lane = partial(TypedLane, type_sizes=sizes)
