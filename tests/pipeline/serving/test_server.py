"""`psembed serve` as a real process on loopback."""

import json
import signal
import socket
import ssl
import tempfile
from http.client import HTTPResponse
from pathlib import Path

import httpx
import numpy as np
import pytest
import schemathesis
import trustme
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import psembed
from benchmarks.service import TOKEN, served, soak
from psembed.pipeline import erase
from psembed.pipeline.serving import loaded, routes
from psembed.pipeline.serving.server import MappedObjects, scratch_folder
from psembed.pipeline.serving.snapshot import Snapshot, open_run
from psembed.psserver.access import own_token_file
from tests.pipeline.recommend.test_rules import EVERYTHING
from tests.pipeline.serving.shop import HOSTILE, USERS, store_shop
from tests.pipeline.serving.test_loaded import MATRIX, point_at, store
from tests.processes import all_ended, eventually

RULES = json.loads(json.dumps(EVERYTHING, default=str))
HEAD = f"POST /recommend HTTP/1.1\r\nhost: here\r\nauthorization: Bearer {TOKEN}\r\n"


@pytest.fixture(scope="module")
def run(shop):
    return psembed.load(shop / "out", catalogue=shop / "catalogue.parquet", rules=shop / "rules.yaml")


def as_matches(items):
    return [psembed.Match(item["id"], item["type"], item["score"], item["name"]) for item in items]


def status_of(connection):
    response = HTTPResponse(connection)
    response.begin()
    response.read()
    return response.status


@pytest.mark.parametrize("rules", [{}, RULES])
def test_lists_are_those_of_load(client, run, rules):
    def listed(path, **body):
        answer = client.post(path, json=body | {"rules": rules}).raise_for_status().json()
        assert answer["run_id"] == "n0"
        return as_matches(answer["items"]) if "items" in answer else list(map(as_matches, answer["lists"]))

    events = ["i1", {"id": "i7", "event": "view"}]
    sources = [{"id": "u1", "events": events, "exclude": ["i13"]}, {"events": events}, {"id": "u0"}]
    lists = [
        run.recommend(one.get("id"), edges=one.get("events"), exclude=one.get("exclude"), rules=rules)
        for one in sources
    ]
    assert (
        [listed("/recommend", **source) for source in sources] == listed("/recommend/batch", sources=sources) == lists
    )
    assert all(len(picks) > 7 and "i6" not in [match.id for match in picks] for picks in lists)
    assert listed("/recommend", id="u2", by="vectors", top=3) == run.recommend("u2", 3, by="vectors", rules=rules)
    assert listed("/recommend", id="u2", only_edges=True) == run.recommend("u2", only_edges=True, rules=rules)
    assert listed("/similar", id="i2") == run.similar("i2", rules=rules)
    assert listed("/goes-with", id="i2") == run.goes_with("i2", rules=rules)
    popular = [match._replace(score=None) for match in run.recommend("nobody", rules=rules)]
    assert listed("/recommend", id="nobody") == listed("/recommend") == popular


def test_reasons_columns_vectors_history_and_search(client, run, shop):
    call = {"id": "u1", "reasons": True, "columns": ["price", "in_stock", "tags", "shelf"]}
    items = client.post("/recommend", content=json.dumps(call)).json()["items"]
    batch = psembed.recommend(shop / "out", sources=["u1"], reasons=True, rules=shop / "rules.yaml")
    assert [(item["id"], item["reason"]["id"]) for item in items] == list(zip(batch.dst, batch.reason, strict=True))
    kinds = {name: type(value) for name, value in items[0]["columns"].items() if name != "price"}
    assert (kinds, items[0]["columns"]["shelf"]) == ({"in_stock": bool, "tags": list, "shelf": int}, 1)
    vectors = client.post("/vectors", json={"ids": ["u1", "i3"]}).json()["vectors"]
    np.testing.assert_array_equal(np.float32(vectors), run.vectors(["u1", "i3"]))
    events = client.post("/history", json={"id": "u1"}).json()["events"]
    assert [event["time"] for event in events] == sorted((event["time"] for event in events), reverse=True)
    bought = {event["id"] for event in events if event["event"] == "buy"}
    assert bought == {match.id for match in run.recommend("u1", 100, only_edges=True)} != set()
    assert [node["id"] for node in client.get("/nodes", params={"q": "u29", "top": 2}).json()["nodes"]] == [
        "u29",
        "u290",
    ]
    found = client.get("/nodes", params={"q": "</SCRIPT> 11"}).json()["nodes"]
    assert found[0] == {"id": "i11", "type": "item", "name": f"{HOSTILE[1]} 11", "role": "candidate"}


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/similar", {"id": "nobody"}, 404, "no vector for the node 'nobody'"),
        ("/recommend", {"id": "i1"}, 422, "is a candidate"),
        ("/recommend", {"id": "u1", "top": 1001}, 422, "top is 1001"),
        ("/recommend", {"id": float("nan")}, 422, "id is nan"),
        ("/recommend", {"user": "u1"}, 422, "user is not a known key"),
        ("/recommend", {"events": [{"id": "i1", "weight": -1}]}, 422, "events[0].weight is -1"),
        ("/recommend", {"events": [{"id": "i1", "time": "soon"}]}, 422, "a time of `events` 'soon'"),
        ("/recommend", {"events": ["i1"] * 1001}, 422, "at most 1000"),
        ("/recommend", {"id": "\ud800"}, 422, "id is"),
        ("/recommend", {"rules": {"caps": [{"column": "colour", "most": 1}]}}, 422, "no column 'colour'"),
        ("/recommend", {"rules": {"where": [{"column": "price", "max": "low"}]}}, 422, "'low' is not one"),
        ("/recommend", {"columns": ["colour"]}, 422, "no column 'colour'"),
        ("/recommend/batch", {"sources": [{}] * 101, "top": 1000}, 422, "at most 100,000"),
        ("/recommend", [], 422, "one JSON object"),
        ("/recommend", {"id": "u" * routes.MOST_BODY_BYTES}, 413, "1,048,576 bytes"),
        ("/nowhere", {}, 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_wrong_call_is_told_why(client, path, body, status, message):
    response = client.post(path, content=json.dumps(body))
    assert (response.status_code, message in response.json()["error"]) == (status, True), response.text


def test_only_probes_and_the_explorers_files_need_no_token(client):
    paths = client.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path]] + [("get", "/openapi.json"), ("get", "/")]
    for header in "", f"Bearer {TOKEN[:-1]}", f"Basic {TOKEN}":
        statuses = {path: client.request(method, path, headers={"authorization": header}) for method, path in routes}
        assert {path for path, one in statuses.items() if one.status_code != 401} == {"/", "/health", "/ready"}
    client.get("/secret-name")
    metrics = client.get("/metrics").text
    assert 'psembed_http_calls_total{route="/vectors",status="401"} 3.0' in metrics
    assert ("psembed_run_nodes 420.0" in metrics, "secret-name" in metrics) == (True, False)


def test_a_request_that_is_too_large_is_refused_before_it_ends(service):
    chunk = f"10000\r\n{'x' * 0x10000}\r\n"
    for start, status in [
        ("content-length: 1000000000\r\n\r\n", 413),
        ("transfer-encoding: chunked\r\n\r\n" + 17 * chunk, 413),
        (f"long: {'x' * 70_000}\r\n\r\n", 431),
    ]:
        with socket.create_connection(("127.0.0.1", service.port), 60) as connection:
            connection.sendall((HEAD + start).encode())
            assert status_of(connection) in (status, 400 if status == 431 else status)
    with socket.create_connection(("127.0.0.1", service.port), 60) as connection, pytest.raises(ConnectionError):
        connection.sendall(f"{HEAD}endless: {'x' * 50_000_000}".encode())


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(client, service):
    """Its own examples seldom name a node or a column of the run, so half of them are given some."""
    schema = schemathesis.openapi.from_dict(client.get("/openapi.json").json())
    modes = schemathesis.GenerationMode.POSITIVE, schemathesis.GenerationMode.NEGATIVE
    known = {"id": "u1", "column": "price", "type": None, "among": None}

    def nearer(body):
        if isinstance(body, dict):
            return {key: known.get(key, nearer(value)) for key, value in body.items()}
        return list(map(nearer, body)) if isinstance(body, list) else body

    statuses = set()
    for operation in (result.ok() for result in schema.get_all_operations()):

        @settings(
            max_examples=15,
            deadline=None,
            derandomize=True,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(st.one_of(operation.as_strategy(generation_mode=mode) for mode in modes), st.booleans())
        def check(case, near):
            case.body = nearer(case.body) if near else case.body
            response = case.call(service.url, headers={"Authorization": f"Bearer {TOKEN}"})
            assert response.status_code < 500, service.log.read_text()
            statuses.add(response.status_code)
            if response.status_code == 200 and case.path != "/metrics":
                case.operation.validate_response(response, case=case)

        check()
    assert statuses >= {200, 404, 422}


@pytest.mark.slow
def test_two_workers_lose_no_call_through_every_kind_of_change(tmp_path, offline, monkeypatch):
    """`python -m benchmarks.serving OUT soak` does the same for ten minutes."""
    monkeypatch.setattr(erase, "NOTICE_SECONDS", loaded.NOTICE_SECONDS)
    calls = [{"id": f"u{n}"} for n in range(USERS)]
    found = soak(store_shop(tmp_path / "out", 120), tmp_path, calls, [f"i{n}" for n in range(120)], 0, pause=0.05)
    assert (found["lost otherwise"], found["named an erased node"]) == ([], 0)
    assert 1 <= found["lost with a killed worker"] <= 8 < found["answered"]
    assert "Traceback" not in (tmp_path / "serve.log").read_text()


@pytest.mark.slow
def test_a_likeness_run_behind_tls_sheds_load_outlasts_a_damaged_run_and_drains(tmp_path):
    out = store(tmp_path / "out", {"id": np.arange(200), "vector": MATRIX})
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "own.pem")
    trusting, known = (ssl.create_default_context(cafile=tmp_path / "ca.pem") for _ in range(2))
    known.load_cert_chain(pem)
    flags = "--tls-cert", pem, "--tls-key", pem, "--tls-ca", tmp_path / "ca.pem", "--queue", 1, "--follow", 0.1
    with served(out, tmp_path, *flags, "--drain", 8, own_token=True) as service:
        token = own_token_file("serve-token").read_text().strip()
        headers = {"authorization": f"Bearer {token}"}
        client = httpx.Client(base_url=service.url, headers=headers, verify=known, trust_env=False, timeout=120)
        found = client.post("/similar", json={"id": 5, "rules": {"allow": [1, 2, 3]}}).json()["items"]
        expected = psembed.load(out).similar(5, rules={"allow": [1, 2, 3]})
        assert as_matches(found) == [match._replace(id=str(match.id)) for match in expected]
        assert client.post("/recommend", json={"id": "nobody"}).status_code == 404
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{service.url}/health", verify=trusting, trust_env=False)

        with known.wrap_socket(
            socket.create_connection(("127.0.0.1", service.port)), server_hostname="127.0.0.1"
        ) as slow:
            slow.sendall(f"{HEAD.replace(TOKEN, token)}expect: 100-continue\r\ncontent-length: 9\r\n\r\n".encode())
            assert slow.recv(100).startswith(b"HTTP/1.1 100")  # the worker holds this call now
            assert client.get("/run").status_code == 503
            assert client.get("/health").status_code == 200
            slow.sendall(b'{"id": 5}')
            assert status_of(slow) == client.get("/run").status_code == 200

        store(out, {"id": np.arange(200), "vector": MATRIX}, "damaged")
        (out / "runs/damaged/embeddings/part-0.parquet").write_text("cut")
        point_at(out, "damaged")
        eventually(lambda: "psembed_run_behind 1.0" in client.get("/metrics").text)
        assert client.post("/recommend", json={"id": 5}).json()["run_id"] == "night"

        workers = service.workers()
        service.process.send_signal(signal.SIGTERM)
        eventually(lambda: client.get("/ready", headers={"connection": "close"}).status_code == 503)
        assert client.post("/recommend", json={"id": 5}).status_code == 200
        assert service.process.wait(60) == 0
        assert all_ended(workers)
    said = service.log.read_text()
    assert ("still serving run night" in said, token in said, "Traceback" in said) == (True, False, False)


def test_what_cannot_be_served_is_said_at_once(offline, service, shop, tmp_path):
    for arguments, message in [
        ([shop / "out", "--port", service.port], "cannot listen on"),
        ([tmp_path, "--port", 0], "has no LATEST"),
        ([shop / "out", "--tls-cert", shop / "token"], "go together"),
        ([shop / "out", "--tls-cert", shop / "token", "--tls-key", shop / "token"], "cannot use the PEM files"),
        ([shop / "out", "--rules", shop / "token"], "token: input should be"),
    ]:
        assert message in offline("serve", *arguments, code=2).stderr


def test_processes_map_one_copy_and_a_killed_services_files_go(shop, service, tmp_path, monkeypatch):
    (worker,) = service.workers()
    maps = [[one for one in process.memory_maps() if "/run-" in one.path] for process in (service.process, worker)]
    assert [[(one.path, one.anonymous) for one in own] for own in maps] == [[(maps[0][0].path, 0)]] * 2
    mapped = MappedObjects(Path(maps[0][0].path).parent)
    run = open_run(str(shop / "out"), None)
    assert len(mapped("run", run.manifest.model_dump_json(), pytest.fail).nodes) == len(Snapshot(run, 1).nodes)

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (left := tmp_path / "psembed-serve-killed").mkdir(0o700)
    (left / "owner").touch()
    with scratch_folder() as one, scratch_folder() as other:
        assert set(tmp_path.iterdir()) == {one, other}
    assert not list(tmp_path.iterdir())
