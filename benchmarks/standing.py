"""A tier of two servers, and node2vec walks on it, for measurements that need no Spark."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from benchmarks.graphs import Graph
from psembed.psserver.client.graph import GraphClient
from psembed.psserver.client.job import Job
from psembed.psserver.client.tier import Tier
from psembed.psserver.launcher import LocalTier
from psembed.spark_jobs.ingest.push import PARTITIONS_PER_SERVER
from psembed.spark_jobs.walks.walker import Walker
from tests.graphs import load_graph

SERVERS = WORKERS = 2


@contextmanager
def standing_job() -> Iterator[Job]:
    with LocalTier(SERVERS) as local, Tier(local.address) as tier:
        local.wait_until_ready()
        with Job(tier, "benchmark") as job:
            yield job


def push(job: Job, graph: Graph) -> GraphClient:
    return GraphClient(job.tier, load_graph(job, graph.arcs(), partitions=SERVERS * PARTITIONS_PER_SERVER))


def walk(client: GraphClient, walker: Walker, count: int) -> np.ndarray:
    """A row a walk, made by two workers."""
    size = -(-count // (WORKERS * -(-count // (WORKERS * walker.chunk))))
    with ThreadPoolExecutor(WORKERS) as pool:
        parts = pool.map(lambda first: walker.walk(client, first, min(size, count - first)), range(0, count, size))
        return np.concatenate([part.tokens for part in parts]).reshape(count, walker.length)
