from types import SimpleNamespace

import pytest

from psembed.errors import InputError
from psembed.pipeline.algorithms.sampled import SkipGram
from psembed.pipeline.job import Capacity, Reading, check_fit, describe, laid_out, server_bytes
from psembed.pipeline.settings import Settings
from psembed.psserver.specs import MAX_NODES
from psembed.psserver.wire.tier_pb2 import Server, TierMap


def needs(nodes, servers, **settings):
    graph = SimpleNamespace(nodes=SimpleNamespace(count=nodes))
    sampler = SimpleNamespace(graph=graph, tokens=nodes * 800, longest=80)
    return SkipGram(Settings(servers=servers, **settings)).requirements(sampler, servers, 8)


@pytest.mark.parametrize(("servers", "replicas"), [(1, 1), (2, 1), (4, 2)])
def test_twenty_million_nodes_are_sized_before_loading(servers, replicas):
    matrices = 20_000_000 * 128 * 2 * 4 * replicas / servers
    wanted = needs(20_000_000, servers, replicas=replicas)
    assert matrices < server_bytes(wanted, servers) < 1.1 * matrices
    check_fit(wanted, Capacity(servers, int(1.1 * matrices)), replicas, print)
    with pytest.raises(InputError, match="does not fit"):
        check_fit(wanted, Capacity(servers, int(matrices)), replicas, print)


def standing(gib, hosts):
    servers = [Server(name=f"host{k % hosts}:{k}/a", capacity=gib << 30) for k in range(4)]
    return Capacity.of_tier(TierMap(servers=servers))


@pytest.mark.parametrize(
    ("capacity", "given", "slices"),
    [
        (standing(2, hosts=1).owned(local=True), {}, 1),
        (standing(1, hosts=1).owned(local=True), {}, 4),
        (standing(8, hosts=1).owned(local=False), {}, 4),
        (standing(8, hosts=1), {}, 1),
        (standing(2, hosts=1), {}, 4),
        (standing(8, hosts=2), {}, 4),
        (standing(8, hosts=1), {"replicas": 2}, 4),
        (standing(8, hosts=1), {"slices": 2}, 2),
    ],
)
def test_one_host_gets_one_slice_if_that_fits_a_server_and_leaves_room_for_other_jobs(capacity, given, slices):
    wanted = laid_out(lambda servers: needs(1_000_000, servers, ps="a:1", **given), capacity, Settings(**given))
    assert wanted.stores["vectors"].partitions == slices


def test_too_many_nodes_are_refused():
    with pytest.raises(InputError, match=f"{MAX_NODES:,} nodes"):
        server_bytes(needs(2**31, 8), 8)


def test_progress_gives_the_rate_and_the_time_left():
    text = describe(Reading(0.3, 3e6, "tokens", "loss 0.5"), Reading(0.1, 1e6, "tokens"), 20)
    assert text == "100,000 tokens/s, 0:01:10 left, loss 0.5"
