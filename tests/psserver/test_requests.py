"""Malformed, oversized and too many requests, sent to real servers."""

from collections import Counter
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message_factory import GetMessageClass

from psembed.errors import InputError, TierError, TryAgainError
from psembed.psserver.arrays import pack
from psembed.psserver.client import Job, Tier
from psembed.psserver.client.graph import GraphClient
from psembed.psserver.client.slices import Session, tasks_by_server
from psembed.psserver.launcher import LocalTier
from psembed.psserver.specs import MAX_MESSAGE_BYTES
from psembed.psserver.transport import SERVICES, address_of
from psembed.psserver.wire import graph_pb2, replication_pb2, slices_pb2, tier_pb2
from psembed.spark_jobs.training.walks import Walker
from tests.graphs import both_ways, communities, load_graph, new_slices

METHODS = {method.name: method for service in SERVICES.values() for method in service.methods}
NUMBERS = [0, 1, -1, 2, 7, 33, 129, 65536, 2**31 - 1, -(2**31), 2**62, -(2**63), 2**63 - 1]
FLOATS = [0.0, -1.0, 1e-300, 1e300, float("inf"), float("nan")]


@pytest.fixture(scope="module")
def small():
    with LocalTier(2, restart=False, threads=8) as local, Tier(local.address, timeout=30) as tier:
        local.wait_until_ready()
        yield local, tier


def ints(*values):
    return pack(np.array(values), np.int32)


def opening(route=None):
    return slices_pb2.OpenSession(route=route, window=2, range_size=8, decay=0.01)


def valid_calls(job):
    """(server, method, messages) for well-formed calls on fresh stores. Partition 0 holds the even nodes."""
    tier, edges = job.tier, both_ways(communities(64))
    sealed = tier.routes(load_graph(job, edges, np.ones(len(edges)), partitions=2, replicas=2))
    shape = tier_pb2.GraphSpec(nodes=4, entries=8, weighted=True)
    loading = tier.routes(job.create_store("open", tier_pb2.StoreSpec(partitions=2, replicas=2, graph=shape)))
    slices = tier.routes(new_slices(job, 64, replicas=2).store)
    walkers = {"route": sealed.route(0), "nodes": ints(0, 2), "walkers": pack(np.arange(2), np.uint16)}
    second = graph_pb2.Queries(**walkers, previous=ints(1, 3), draws=ints(2, 2), sources=ints(4), targets=ints(5))
    entries = graph_pb2.Entries(route=loading.route(0), nodes=ints(0, 2), starts=ints(0, 0), counts=ints(1, 1))
    entries.neighbours, entries.weights = ints(1, 3), pack(np.ones(2), float)
    batch = slices_pb2.Batch(tokens=ints(1, 2, 3), lengths=pack(np.array([3]), np.uint16), ranges=ints(0, 8, 16, 56))
    update = slices_pb2.Update(logits=bytes(3 * 36), rate=0.1)
    train = [
        slices_pb2.TrainRequest(**part)
        for part in ({"open": opening(slices.route(0))}, {"batch": batch}, {"update": update})
    ]
    rows = slices_pb2.Rows(
        route=slices.route(0), nodes=ints(5), values=bytes(128), history=pack(np.ones(2), np.float32)
    )
    product = slices_pb2.Product(route=slices.route(0), counts=ints(1, 1), neighbours=ints(0, 63), u=1, v=1)
    product.weights = pack(np.ones(2), np.float32)
    whole = tier.routes(new_slices(job, 64, dim=4, slices=1).store)
    softmax = slices_pb2.Batch(tokens=ints(*range(18)), lengths=pack([1], np.uint16), position=1, rate=0.1)
    softmax.softmax.CopyFrom(slices_pb2.Softmax(targets=1, negatives=16, temperature=0.1))
    walk = slices_pb2.Batch(tokens=batch.tokens, lengths=batch.lengths, ranges=batch.ranges, rate=0.1)
    parts = {"open": opening(whole.route(0))}, {"batch": walk}, {"batch": softmax}
    written = slices_pb2.Rows(nodes=ints(5, 6), history=pack(np.ones(4), np.float32), only_v=True)
    mixing = pack(np.eye(4), np.float32)
    beside = tier.routes(load_graph(job, edges, partitions=1))
    calls = [
        (whole, "Train", [slices_pb2.TrainRequest(**part) for part in parts]),
        (
            whole,
            "Propagate",
            [slices_pb2.Propagation(route=whole.route(0), graph=beside.route(0), mixing=mixing, rows=written)],
        ),
        (
            loading,
            "PushDegrees",
            [graph_pb2.Degrees(route=loading.route(0), nodes=ints(0, 2), degrees=ints(1, 1), sinks=bytes(2))],
        ),
        (loading, "PushEntries", [entries]),
        (loading, "Seal", [loading.route(0)]),
        (sealed, "Step", [graph_pb2.StepRequest(p=2, q=0.5, queries=[graph_pb2.Queries(**walkers), second])]),
        (sealed, "ReadLists", [graph_pb2.ListsRequest(route=sealed.route(0), nodes=ints(0, 2), first=1)]),
        (slices, "Multiply", [product]),
        (slices, "Train", train),
        (slices, "ReadRows", [slices_pb2.RowsRequest(route=slices.route(0), nodes=ints(0, 63))]),
        (slices, "WriteRows", [rows]),
        (slices, "Progress", [slices.route(0)]),
        (slices, "Flush", [slices.route(0)]),
    ]
    calls = [(routes.primary(0), method, messages) for routes, method, messages in calls]
    backup = slices.store.partitions[1].copies[1]
    sender = replication_pb2.Sender(route=slices.route(1), epoch=1, serial=backup.serial, number=2**63 - 1, parts=2)
    block = replication_pb2.Block(array="history", rows=pack(np.array([3]), np.int64), data=bytes(8))
    shipment = [replication_pb2.Shipment(**part) for part in ({"sender": sender}, {"block": block}, {"summary": b""})]
    server = tier_pb2.Server(name=backup.server, capacity=2**33)
    filled = tier_pb2.Filled(store=slices.store.name, partition=1, epoch=1, copy=backup)
    return [
        *calls,
        (backup.server, "Ship", shipment),
        (backup.server, "TakeOver", [sender]),
        (tier.address, "CreateStore", [tier_pb2.Store(name=f"{job.name}/more", spec=slices.store.spec)]),
        (tier.address, "OpenJob", [tier_pb2.Job(name="other", lease_seconds=1)]),
        (tier.address, "Heartbeat", [tier_pb2.HeartbeatRequest(server=server, filled=[filled])]),
    ]


def mutate(message, random):
    """Damage one field, at any depth."""
    field = random.choice([f for f in message.DESCRIPTOR.fields if f.message_type is None or getattr(message, f.name)])
    value = getattr(message, field.name)
    if field.message_type:
        mutate(value if hasattr(value, "DESCRIPTOR") else value[random.integers(len(value))], random)
    elif field.type == FieldDescriptor.TYPE_BYTES:
        word, at = np.int64(random.choice(NUMBERS)).tobytes()[:4], 4 * random.integers(len(value) // 4 + 1)
        choices = [b"", value[:-1], value * 2, random.bytes(len(value)), value[:at] + word + value[at + 4 :]]
        setattr(message, field.name, choices[random.integers(len(choices))])
    elif field.type == FieldDescriptor.TYPE_STRING:
        text = str(random.choice(["", "rows", "/", "x" * 5000]))
        setattr(message, field.name, text) if isinstance(value, str) else value.append(text)
    else:
        for number in random.permutation(FLOATS if isinstance(value, float) else NUMBERS).tolist():
            try:
                return setattr(message, field.name, number)
            except ValueError:  # out of the field's range
                continue


def status_of(tier, server, method, messages):
    found = METHODS[method]
    call = tier.peers.method(server, f"{found.containing_service.name}/{method}", GetMessageClass(found.output_type))
    try:
        reply = call(iter(messages) if found.client_streaming else messages[0], timeout=60)
        if found.server_streaming:
            list(reply)
    except grpc.RpcError as error:
        return error.code(), error.details()
    return grpc.StatusCode.OK, ""


@pytest.mark.parametrize("seed", range(8))
def test_fuzzed_requests_get_a_status_and_crash_nothing(small, seed):
    (local, tier), random, seen = small, np.random.default_rng(seed), Counter()
    with Job(tier) as job:
        calls = valid_calls(job)
        if seed == 0:
            assert {status_of(tier, *call)[0] for call in calls} == {grpc.StatusCode.OK}
        for server, method, messages in (calls[k] for k in random.integers(len(calls) - (seed < 7), size=400)):
            damaged = [type(message).FromString(message.SerializeToString()) for message in messages]
            for _ in range(random.integers(3)):
                mutate(damaged[random.integers(len(damaged))], random)
            code, details = status_of(tier, server, method, damaged)
            assert code not in (grpc.StatusCode.UNKNOWN, grpc.StatusCode.DEADLINE_EXCEEDED), (method, details, damaged)
            seen[code] += 1
    assert seen[grpc.StatusCode.INVALID_ARGUMENT] > 30
    assert [process.poll() for process in (*local.servers, local.coordinator)] == [None] * 3


def test_noise_and_oversized_messages_are_refused_on_every_method(small):
    (local, tier), random = small, np.random.default_rng(0)
    server = address_of(tier.status().map.servers[0].name)
    for name, method in METHODS.items():
        address = local.address if method.containing_service.name == "Coordinator" else server
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            call = channel.stream_stream(f"/{method.containing_service.full_name}/{name}")
            for payload in (b"\xff" + random.bytes(40), bytes(MAX_MESSAGE_BYTES + 1)):
                with pytest.raises(grpc.RpcError):
                    list(call(iter([payload]), timeout=30))
    assert [process.poll() for process in (*local.servers, local.coordinator)] == [None] * 3


def test_a_graph_with_entries_missing_is_not_sealed_or_walked(job):
    shape = tier_pb2.GraphSpec(nodes=2, entries=2)
    graph = GraphClient(job.tier, job.create_store("g", tier_pb2.StoreSpec(partitions=1, replicas=1, graph=shape)))
    graph.push_degrees(np.arange(2), np.ones(2), np.zeros(2))
    for _ in range(2):  # a repeat counts once
        graph.push_lists(np.array([0]), np.array([1]), np.array([1]), np.ones(1))
    with pytest.raises(TierError, match="1 entries are missing"):
        graph.seal()
    with pytest.raises(InputError, match="not sealed"):
        Walker(3, 1, 1, 0).walk(graph, 0, 2)


def test_further_steps_are_refused_where_they_could_leave_the_partition_or_outgrow_a_reply(job):
    def step(store, more, queries=1):
        def request(route):
            one = graph_pb2.Queries(route=route, nodes=ints(0), walkers=bytes(2))
            return graph_pb2.StepRequest(more_steps=more, queries=[one] * queries)

        return job.tier.on_primaries(store, "Graph/Step", {0: request}, graph_pb2.StepReply)[0].answers[0].nodes

    whole, part = (load_graph(job, both_ways(communities(64)), partitions=count) for count in (1, 2))
    shape = tier_pb2.GraphSpec(nodes=1, entries=1, listed=2 * 10**9)
    client = GraphClient(
        job.tier, wider := job.create_store("wider", tier_pb2.StoreSpec(partitions=1, replicas=1, graph=shape))
    )
    client.push_degrees(np.array([0]), np.array([1]), np.array([0]))
    client.push_lists(np.array([0]), np.array([1]), np.array([10**9]), np.ones(1))
    client.seal()
    assert len(step(whole, 9)) == 40
    assert step(wider, 0) == ints(10**9)
    for arguments in (part, 1), (wider, 1), (whole, 1, 2), (whole, 2**20):
        with pytest.raises(InputError, match="steps"):
            step(*arguments)


def test_too_many_sessions_wait_for_a_bounded_time_and_leave_room_for_other_calls(small):
    local, tier = small
    with Job(tier) as job, Tier(local.address, timeout=3) as hasty, Session(hasty, opening()) as late:
        slices = new_slices(job, 10, slices=1)
        with ExitStack() as stack:
            for _ in range(6):
                tier.retrying(slices.store, stack.enter_context(Session(tier, opening())).connect)
            with pytest.raises(TierError, match=r"gave up after 3 s: .* no thread free") as caught:
                hasty.retrying(slices.store, late.connect)
            assert not isinstance(caught.value, TryAgainError)
            assert slices.progress().peak_sessions == 6
        assert tier.retrying(slices.store, late.connect) == 0


@pytest.mark.parametrize(("count", "replicas", "tasks"), [(1, 1, 3), (4, 1, 3), (6, 1, 2), (3, 2, 2), (12, 1, 1)])
def test_the_tasks_that_servers_have_threads_for_all_get_their_sessions(small, count, replicas, tasks):
    _, tier = small  # two servers, each with six threads for sessions
    with Job(tier) as job, ExitStack() as stack:
        slices = new_slices(job, 10, slices=count, replicas=replicas)
        assert min(tasks_by_server(tier.status().map, slices.store)) == tasks
        for _ in range(tasks):
            tier.retrying(slices.store, stack.enter_context(Session(tier, opening())).connect)
        assert slices.progress().peak_sessions == tasks
