"""The algorithms of `psembed run`. A new one is a module, a line here, and its name in the settings."""

from collections.abc import Callable

from psembed.pipeline.algorithms.base import Algorithm
from psembed.pipeline.algorithms.hope import Hope
from psembed.pipeline.algorithms.line import Line
from psembed.pipeline.algorithms.metapath2vec import Metapath2Vec
from psembed.pipeline.algorithms.mf import MatrixFactorisation
from psembed.pipeline.algorithms.node2vec import Node2Vec
from psembed.pipeline.algorithms.struc2vec import Struc2Vec
from psembed.pipeline.algorithms.temporal import Temporal
from psembed.pipeline.settings.schema import Settings
from psembed.spark_jobs.sources.edges import EdgeTable

ALGORITHMS: dict[str, Callable[[EdgeTable, Settings], Algorithm]] = {
    "node2vec": Node2Vec,
    "line": Line,
    "metapath2vec": Metapath2Vec,
    "hope": Hope,
    "struc2vec": Struc2Vec,
    "temporal": Temporal,
    "mf": MatrixFactorisation,
}
