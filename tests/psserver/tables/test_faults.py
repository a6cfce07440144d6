from contextlib import closing

import pytest

from tests.psserver.tables.faults import Cluster, run_seed

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster():
    with closing(Cluster(dead_after=2.0)) as started:
        yield started


@pytest.mark.parametrize("seed", range(4))
def test_no_acknowledged_push_is_lost_or_applied_twice(cluster, seed):
    assert run_seed(cluster, seed, bounded=False)["pushes"] > 0


@pytest.mark.parametrize("seed", range(4, 8))
def test_every_read_is_within_the_staleness_bound(cluster, seed):
    assert run_seed(cluster, seed, bounded=True)["reads"] > 0
