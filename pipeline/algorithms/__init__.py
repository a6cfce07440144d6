"""The algorithms of `psembed run`. A new one is a module, a line here, and its name in the settings."""

from collections.abc import Callable

from psembed.pipeline.algorithms.base import Algorithm
from psembed.pipeline.algorithms.mf import MatrixFactorisation
from psembed.pipeline.algorithms.node2vec import Node2Vec
from psembed.pipeline.config import Settings
from psembed.spark_jobs.sources.edges import EdgeTable

ALGORITHMS: dict[str, Callable[[EdgeTable, Settings], Algorithm]] = {
    "node2vec": Node2Vec,
    "mf": MatrixFactorisation,
}
