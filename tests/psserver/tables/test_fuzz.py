import random

import numpy as np
import psutil
import pytest

from psembed.errors import InputError, TryAgainError
from psembed.psserver.specs import partition_bytes
from psembed.psserver.stores.table import TableStore
from psembed.psserver.wire import tables_pb2 as pb
from psembed.psserver.wire.tier_pb2 import StoreSpec, TableSpec

EDGES = [0, 1, 2, 3, -1, 49, 50, 2**31 - 1, -(2**31), 2**40, 2**62, 2**63 - 1, -(2**63)]


def mutate(message, rng):
    """Spoil one field of a message, at any depth."""
    field = rng.choice([field for field in message.DESCRIPTOR.fields if field.name not in ("route", "parameters")])
    value = getattr(message, field.name)
    if rng.random() < 0.1:
        message.ClearField(field.name)
    elif field.message_type:
        mutate(value, rng)
    elif isinstance(value, bytes):
        spoilt = [value[:-1], value + value, value[::-1], rng.randbytes(len(value)), rng.randbytes(rng.randrange(40))]
        setattr(message, field.name, rng.choice([*spoilt, b"\xff" * len(value), bytes(3 << 20)]))
    elif isinstance(value, bool):
        setattr(message, field.name, not value)
    elif isinstance(value, str | float):
        setattr(message, field.name, rng.choice(["", "os.system", "sum"] if isinstance(value, str) else [0, np.nan]))
    else:
        bits = 31 if field.type == field.TYPE_INT32 else 63
        setattr(message, field.name, rng.choice([edge for edge in EDGES if -(2**bits) <= edge < 2**bits]))


def requests(route, clock, rng):
    keys = rng.choice([pb.Keys(list=np.int32([1, 5, 49]).tobytes()), pb.Keys(span=pb.Keys.Span(first=2, count=3))])
    ones = np.ones(6, np.float32).tobytes()
    rows = rng.choice([pb.Matrix(values=ones), pb.Matrix(values=ones[:8], present=b"\x90")])
    return {
        "Push": pb.PushRequest(route=route, position=pb.Position(clock=clock), keys=keys, update=rows),
        "Pull": pb.PullRequest(route=route, keys=keys),
        "Assign": pb.AssignRequest(route=route, keys=keys, rows=rows),
        "Excuse": pb.ExcuseRequest(route=route),
    }


@pytest.mark.slow
def test_spoilt_requests_get_an_answer_or_a_refusal_and_cost_little_memory(servers, tables):
    rng, tier, outcomes = random.Random(0), tables._tier, []
    bystander = tables.create("bystander", 4, 1)
    bystander.write([3], [[7]])
    processes = [psutil.Process(server.pid) for server in servers.servers]
    before = sum(process.memory_info().rss for process in processes)
    for number in range(20):
        update = {"update": "adagrad", "parameters": {"rate": 1}} if number % 2 else {}
        table = tables.create(f"t{number}", 50, 2, partitions=1, replicas=2, patience=0.01, **update)
        routes = tier.routes(table.name)
        for clock in range(60):
            method, request = rng.choice(list(requests(routes.route(0), clock, rng).items()))
            for _ in range(rng.randint(1, 2)):
                mutate(request, rng)
            try:  # an exception that the server did not mean would arrive as a TierError
                outcomes.append(
                    type(tier.peers.call(routes.primary(0), f"Tables/{method}", request, pb.TableReply, 20))
                )
            except (InputError, TryAgainError) as error:
                outcomes.append(type(error))
        assert np.isfinite(table.read(range(50))).all()
    assert min(outcomes.count(InputError), outcomes.count(pb.TableReply)) > 200
    assert sum(process.memory_info().rss for process in processes) - before < 200 << 20
    assert bystander.read([3]) == 7


def test_a_spoilt_spec_is_refused_or_takes_the_memory_that_the_coordinator_counts():
    rng, made = random.Random(0), 0
    for _ in range(1500):
        spec = StoreSpec(partitions=2, replicas=1, table=TableSpec(keys=50, width=2, update="sum", workers=2))
        spec.table.patience_seconds = 1
        mutate(spec.table, rng)
        try:
            size = partition_bytes(spec)[0]
            if size < 1 << 20:
                assert TableStore(spec, 0).nbytes == size
                made += 1
        except InputError:
            pass
    assert 100 < made < 1400


def test_a_spoilt_summary_is_refused_whole():
    table = TableSpec(keys=5, width=1, update="sum", workers=2, patience_seconds=1)
    rng, refused = random.Random(0), 0
    for _ in range(300):
        store = TableStore(StoreSpec(partitions=1, replicas=1, table=table), 0)
        before, summary = store.summary(), store.clocks.summary()
        mutate(summary, rng)
        try:
            store.restore_summary(summary.SerializeToString())
        except InputError:
            refused += 1
            assert store.summary() == before
    assert refused > 50
