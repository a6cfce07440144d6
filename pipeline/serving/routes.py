"""The routes of `psembed serve`, and what stands before them: the token, limits of size, time and load, and metrics.

A call for one node takes under a millisecond, so it runs on the event loop: a thread would cost as much again.
"""

import asyncio
import hmac
import json
import logging
import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from fastapi import FastAPI, Request, Response
from fastapi import Query as Parameter
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Histogram, generate_latest, values
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector
from pydantic import BaseModel, BeforeValidator, Field
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from psembed.errors import InputError, require
from psembed.pipeline.recommend.recommender import repeats_of
from psembed.pipeline.recommend.rules import NO_RULES, Id, Rules, Strict, Value, described
from psembed.pipeline.recommend.ruling import Column, require_catalogue
from psembed.pipeline.recommend.search import Picks
from psembed.pipeline.serving import queries
from psembed.pipeline.serving.loaded import Follower
from psembed.pipeline.serving.queries import Options, Query, UnknownNodeError, destination_type, source_type
from psembed.pipeline.serving.snapshot import Snapshot

log = logging.getLogger(__name__)

MOST_PICKS = 1000  # in a list
MOST_NODES = 1000  # in a batch
MOST_EVENTS = 1000  # of a source
MOST_BATCH_PICKS = 100_000
SHOWN_VALUES = 50  # of a column, the commonest

# The explorer's files hold nothing of the run, and a browser asks for them without a token.
PAGES = {
    "/": ("index.html", "text/html"),
    "/explorer.js": ("explorer.js", "text/javascript"),
    "/explorer.css": ("explorer.css", "text/css"),
}
OPEN_PATHS = {*PAGES, "/health", "/ready"}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}

MOST_BODY_BYTES = 1 << 20
MOST_HEAD_BYTES = 64 << 10
REQUEST_SECONDS = 10  # in which a head must have come, and likewise a body
_SECONDS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.1, 0.5, 2)
_JSON = b"content-type", b"application/json"


class Event(Strict):
    id: Id
    type: str | None = None
    weight: float | None = Field(None, ge=0, le=1e300)
    time: Value | None = Field(None, description="ISO 8601, or Unix seconds. Give every event one, or none.")
    event: str | None = Field(None, description="Its kind, in a run that has kinds (default: the one to predict).")


GivenEvent = Annotated[
    Event, BeforeValidator(lambda one: one if isinstance(one, dict) else {"id": one}, json_schema_input_type=Id | Event)
]


class Source(Strict):
    id: Id | None = Field(None, description="Leave it out for a visitor.")
    events: list[GivenEvent] | None = Field(None, max_length=MOST_EVENTS, description="Since the run, the latest last.")
    exclude: list[Id] | None = Field(None, description="Ids to leave out of this list.")


class Listing(Strict):
    type: str | None = Field(None, description="Of the node, where types share ids.")
    among: str | None = Field(None, description="The type of the nodes to list.")
    top: int = Field(10, ge=1, le=MOST_PICKS)
    rules: Rules = NO_RULES
    columns: list[str] = Field([], max_length=64, description="Of the catalogue, to give with each node.")


class Described(Source):
    features: dict[str, Value | list[Value] | None] | None = Field(None, description="Of a new node, by column.")


class Recommending(Listing):
    reasons: bool = Field(False, description="Give the source's own item that counted most for each pick.")
    by: Literal["ranker", "vectors"] | None = None
    keep_edges: bool = Field(False, description="Mix in what the source has taken before.")
    only_edges: bool = Field(False, description="Give only that.")


class RecommendCall(Recommending, Described):
    pass


class BatchCall(Recommending):
    sources: list[Source] = Field(min_length=1, max_length=MOST_NODES)


class SimilarCall(Listing, Described):
    pass


class GoesWithCall(Listing):
    id: Id
    exclude: list[Id] | None = None


class VectorsCall(Strict):
    ids: list[Id] = Field(max_length=MOST_NODES)
    type: str | None = None


class HistoryCall(Strict):
    id: Id
    type: str | None = None
    top: int = Field(100, ge=1, le=MOST_EVENTS)


class Node(BaseModel):
    id: str
    type: str | None
    name: str | None


class Item(Node):
    score: float | None = Field(description="Null where popularity alone chose.")
    reason: Node | None = None
    columns: dict[str, Any] | None = None


class Answer(BaseModel):
    run_id: str


class Items(Answer):
    items: list[Item]


class Batch(Answer):
    lists: list[list[Item]]


class Vectors(Answer):
    vectors: list[list[float]]


class Found(Node):
    role: Literal["source", "candidate", "both"]


class Nodes(Answer):
    nodes: list[Found]


class PastEvent(Node):
    event: str | None = None
    time: float | None = None
    weight: float | None = None


class History(Answer):
    count: int
    events: list[PastEvent]


class AboutColumn(BaseModel):
    name: str
    kind: str
    values: list[str]


class About(Answer):
    algorithm: str
    created: str
    nodes: int
    types: list[str]
    ranker: bool
    clock: bool
    kinds: list[str]
    columns: list[AboutColumn]
    rules: dict[str, Any]


class Failure(BaseModel):
    error: str


def as_json(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Not by way of the models above, which would cost more than ranking does."""
    return Response(json.dumps(content, separators=(",", ":")), status, headers, "application/json")


def make_app(follower: Follower, is_ready: Callable[[], bool], metrics: Callable[[], Response]) -> FastAPI:
    failures: dict[int | str, Any] = {"4XX": {"model": Failure}, 422: {"model": Failure}, 503: {"model": Failure}}
    app = FastAPI(
        title="psembed",
        version=version("psembed"),
        docs_url=None,  # these pages would load scripts from the network
        redoc_url=None,
        redirect_slashes=False,
        responses=failures,
        generate_unique_id_function=lambda route: route.name,
    )

    @app.post("/recommend", response_model=Items)
    async def recommend(call: RecommendCall) -> Response:
        """The best candidates for a node of the run, or for a visitor who is known only by events."""
        run = follower.current()
        return _answer(run, items=_recommended(run, call, [call])[0])

    @app.post("/similar", response_model=Items)
    async def similar(call: SimilarCall) -> Response:
        """The nodes whose vectors are nearest."""
        run = follower.current()
        query = _query(run, call, call.type or _item_type(run, call.id))
        return _answer(run, items=_lists(run, queries.similar(query, call.top, call.among, call.rules), call)[0])

    @app.post("/goes-with", response_model=Items)
    async def goes_with(call: GoesWithCall) -> Response:
        """What the sources that take an item also take."""
        run = follower.current()
        query = Query.of(run, call.id, call.type or _item_type(run, call.id), exclude=call.exclude)
        return _answer(
            run, items=_lists(run, queries.goes_with(query, call.top, call.among, call.rules).picks, call)[0]
        )

    @app.post("/recommend/batch", response_model=Batch)
    def recommend_batch(call: BatchCall) -> Response:
        """A list for each of the sources, in their order."""
        limit = f"top times the number of sources may be at most {MOST_BATCH_PICKS:,}"
        require(call.top * len(call.sources) <= MOST_BATCH_PICKS, limit)
        run = follower.current()
        return _answer(run, lists=_recommended(run, call, call.sources))

    @app.post("/vectors", response_model=Vectors)
    def vectors(call: VectorsCall) -> Response:
        run = follower.current()
        indexes = [Query.of(run, node, call.type).known() for node in call.ids]
        return _answer(run, vectors=run.vectors(np.array(indexes, np.int32), "vector").tolist())

    @app.post("/history", response_model=History)
    def history(call: HistoryCall) -> Response:
        """A node's events in the run, the latest first."""
        run = follower.current()
        index = Query.of(run, call.id, call.type or source_type(run, call.id)).known()
        return _answer(run, **_history(run, index, call.top))

    @app.get("/nodes", response_model=Nodes)
    def nodes(
        q: Annotated[str, Parameter(max_length=200)] = "", top: Annotated[int, Parameter(ge=1, le=100)] = 20
    ) -> Response:
        """The nodes whose id is `q`, and then those whose name or id has it, in any case."""
        run = follower.current()
        return _answer(run, nodes=[_node(run, index) | {"role": _role(run, index)} for index in _search(run, q, top)])

    @app.get("/run", response_model=About)
    def about() -> Response:
        """The run that is served, the catalogue's columns, and the rules that hold for every call."""
        run = follower.current()
        columns = run.stock.catalogue.columns if run.stock else {}
        return _answer(
            run,
            algorithm=run.run.manifest.algorithm,
            created=run.run.manifest.created,
            nodes=len(run.nodes),
            types=run.census.catalogued_types[0],
            ranker=bool(run.ranker),
            clock=run.log.clock,
            kinds=list(run.log.kinds) if len(run.log.kinds) > 1 else [],
            columns=[
                {"name": name, "kind": column.heading.kind, "values": column.commonest(SHOWN_VALUES)}
                for name, column in columns.items()
            ],
            rules=run.rules.model_dump(exclude_defaults=True),
        )

    @app.get("/health", openapi_extra={"security": []})
    async def health() -> Response:
        return as_json({"status": "alive"})

    @app.get("/ready", openapi_extra={"security": []})
    async def ready() -> Response:
        return as_json({"status": "ready"}) if is_ready() else as_json({"error": "the service is stopping"}, 503)

    app.get("/metrics", name="metrics", response_class=Response)(metrics)
    for path, (name, kind) in PAGES.items():
        app.get(path, include_in_schema=False)(_page(name, kind))
    for kind_of_error in InputError, RequestValidationError, HTTPException:
        app.add_exception_handler(kind_of_error, _refusal)
    app.add_exception_handler(Exception, lambda *_: as_json({"error": "the call failed; see the service's log"}, 500))
    document = app.openapi()
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    document["security"] = [{"token": []}]
    return app


async def _refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return as_json({"error": error.detail}, error.status_code, dict(error.headers or {}))
    if not isinstance(error, RequestValidationError):
        status = 404 if isinstance(error, UnknownNodeError) else 422
        return as_json({"error": str(error).replace("`edges`", "`events`")}, status)
    problem = error.errors()[0]
    if problem["type"] == "json_invalid" or len(problem["loc"]) < 2:
        return as_json({"error": "the body should be one JSON object"}, 422)
    key = [step for step in problem["loc"][1:] if "function-" not in str(step)]
    return as_json({"error": described([problem | {"loc": key}])}, 422)


def _page(name: str, kind: str) -> Callable[[], Response]:
    content = (files(__package__) / "explorer" / name).read_bytes()
    return lambda: Response(content, headers=_PAGE_HEADERS, media_type=kind)


def _answer(run: Snapshot, **content: Any) -> Response:
    return as_json({"run_id": run.run.run.id} | content)


def _item_type(run: Snapshot, node: str | None) -> str | None:
    return None if node is None else destination_type(run, node)


def _query(run: Snapshot, source: Source, node_type: str | None) -> Query:
    events = None if source.events is None else list(map(vars, source.events))
    features = source.features if isinstance(source, Described) else None
    if source.id is None and events is None and features is None:
        events = []  # a visitor who has done nothing yet
    return Query.of(run, source.id, node_type, events, features, source.exclude)


def _recommended(run: Snapshot, call: Recommending, sources: Sequence[Source]) -> list[list[dict[str, Any]]]:
    repeats = repeats_of(call.keep_edges, call.only_edges)
    options = Options(call.top, call.type, call.among, call.by, repeats, call.reasons, call.rules)
    asked = [_query(run, source, call.type or source_type(run, source.id)) for source in sources]
    picks, reasons = queries.recommend(asked, options)
    return _lists(run, picks, call, reasons if call.reasons else None)


def _lists(run: Snapshot, picks: Picks, call: Listing, reasons: np.ndarray | None = None) -> list[list[dict[str, Any]]]:
    """Without the nodes that are being erased, as picks or as reasons."""
    columns = _columns(run, call.columns)
    lists: list[list[dict[str, Any]]] = [[] for _ in picks.starts[1:]]
    found = zip(picks.lists.owners.tolist(), picks.targets.tolist(), picks.scores.tolist(), strict=True)
    for position, (owner, index, score) in enumerate(found):
        if run.is_erased(index):
            continue
        item = _node(run, index)
        item["score"] = score if math.isfinite(score) else None
        if reasons is not None:
            reason = int(reasons[position])
            item["reason"] = None if reason < 0 or run.is_erased(reason) else _node(run, reason)
        if columns:
            item["columns"] = {name: column.cell(run.rows[index]) for name, column in columns.items()}
        lists[owner].append(item)
    return lists


def _columns(run: Snapshot, names: list[str]) -> dict[str, Column]:
    require_catalogue(names, run.stock)
    return {name: run.stock.catalogue[name] for name in names} if run.stock else {}


def _node(run: Snapshot, index: int) -> dict[str, Any]:
    """An id is always text, since a client may lose the last digits of a long number."""
    return {"id": str(run.ids[index]), "type": run.types[index], "name": run.name(index)}


def _role(run: Snapshot, index: int) -> str:
    return "both" if not run.log.two_sided else "candidate" if run.is_destination(index) else "source"


def _history(run: Snapshot, index: int, top: int) -> dict[str, Any]:
    rows = run.edges(index)
    if run.log.shape == "directed":
        rows = rows.filter(pc.invert(rows["mirror"]))
    if run.erased:
        others = run.by_id.texts.take(rows["dst"].to_numpy())
        rows = rows.filter(~run.erased.holds(others, run.types.array.take(rows["dst"].to_numpy())))
    latest = rows.sort_by([("time", "descending")]) if "time" in rows.column_names else rows
    events = latest[:top].drop_columns("mirror").to_pylist()
    return {"count": len(rows), "events": [_node(run, event.pop("dst")) | event for event in events]}


def _search(run: Snapshot, text: str, top: int) -> list[int]:
    """With no text, some of the sources."""
    found = dict.fromkeys(run.by_id.find(text))

    def having(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
        return np.asarray(pc.match_substring(column, text, ignore_case=True).fill_null(False))

    if text:
        named = having(run.names.array)
        if run.stock:
            named = named | np.append(having(run.stock.nodes["name"]), False)[run.rows]
        matching = [named, having(run.by_id.texts)]
        indexes = np.concatenate([np.flatnonzero(marks)[: 2 * top] for marks in matching])
    else:
        indexes = run.nodes["index"].to_numpy()[run.served(None, None).choice.sources(run.nodes)][: 2 * top]
    found |= dict.fromkeys(indexes.tolist())
    return [index for index in found if not run.is_erased(index)][:top]


class Metrics(Collector):
    """Of all the workers together, each of which counts in a file in `folder`. No label holds what a user named."""

    def __init__(self, folder: Path, follower: Follower) -> None:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(folder)
        values.ValueClass = values.get_value_class()  # it was chosen on import
        self._follower = follower
        self._calls = Counter("psembed_http_calls", "Finished calls.", ["route", "status"], registry=None)
        about = "Time from a call's head to its answer."
        self._seconds = Histogram("psembed_http_seconds", about, ["route"], buckets=_SECONDS, registry=None)
        self._registry = CollectorRegistry()
        self._registry.register(self)
        MultiProcessCollector(self._registry)

    def note(self, route: str, status: int, seconds: float) -> None:
        self._calls.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        run = self._follower.snapshot
        yield GaugeMetricFamily("psembed_run_nodes", "Nodes of the run that is served.", len(run.nodes))
        yield GaugeMetricFamily("psembed_run_data_time_seconds", "Its data time.", run.run.manifest.data_time)
        about = "1 if the live run or the catalogue could not be read, so that an older one is served."
        yield GaugeMetricFamily("psembed_run_behind", about, self._follower.behind)

    def page(self) -> Response:
        """In Prometheus' text format."""
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)


class Gateway:
    """A worker holds at most `queue` calls, which are waiting or being answered."""

    def __init__(self, app: ASGIApp, routes: set[str], token: str, queue: int, metrics: Metrics, traces: bool) -> None:
        self._app = app
        self._routes = routes
        self._token = token.encode()
        self._queue = queue
        self._metrics = metrics
        self._traces = traces
        self._held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.perf_counter()
        route = scope["path"] if scope["path"] in self._routes else "other"
        status = 499  # if the client leaves first

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            if refusal := self._refusal(scope):
                await refusal(scope, receive, noting)
            elif route in OPEN_PATHS:
                await self._app(scope, receive, noting)
            else:
                await self._admitted(scope, receive, noting)
        except Exception as error:  # the app has answered with 500
            log.error("%s failed: %s: %s", route, type(error).__name__, error, exc_info=self._traces)
        finally:
            self._metrics.note(route, status, time.perf_counter() - began)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = dict(scope["headers"])
        if len(scope["query_string"]) + sum(len(name) + len(text) for name, text in scope["headers"]) > MOST_HEAD_BYTES:
            return as_json({"error": f"the head of a request may have {MOST_HEAD_BYTES:,} bytes"}, 431)
        if scope["path"] in OPEN_PATHS:
            return None
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        if not (hmac.compare_digest(token.strip(), self._token) and scheme.lower() == b"bearer"):
            message = "the token is missing or wrong; send the header `Authorization: Bearer TOKEN`"
            return as_json({"error": message}, 401, {"www-authenticate": "Bearer"})
        if int(headers.get(b"content-length", 0)) > MOST_BODY_BYTES:
            return _too_large()
        if self._held >= self._queue and scope["path"] != "/metrics":
            return as_json({"error": "the service is overloaded; try again"}, 503, {"retry-after": "1"})
        return None

    async def _admitted(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._held += 1
        try:
            await asyncio.sleep(0)  # so that all the calls that have come are counted before one is answered
            body = await _body(receive)
            if isinstance(body, Response):
                await body(scope, receive, send)
            elif body is not None:
                messages = [{"type": "http.request", "body": body}]

                async def replayed() -> Message:
                    return messages.pop() if messages else await receive()

                scope["headers"] = [_JSON]  # whatever it says, as curl's -d says otherwise
                await self._app(scope, replayed, send)
        finally:
            self._held -= 1


async def _body(receive: Receive) -> bytes | Response | None:
    """Or the refusal of it. None if the client has left."""
    body = bytearray()
    try:
        async with asyncio.timeout(REQUEST_SECONDS):
            while (message := await receive())["type"] == "http.request":
                body += message["body"]
                if len(body) > MOST_BODY_BYTES:
                    return _too_large()
                if not message["more_body"]:
                    return bytes(body)
    except TimeoutError:
        return as_json({"error": f"the body did not come within {REQUEST_SECONDS} s"}, 408, {"connection": "close"})
    return None


def _too_large() -> Response:
    return as_json({"error": f"the body of a request may have {MOST_BODY_BYTES:,} bytes"}, 413)


class BoundedHeads(HttpToolsProtocol):
    """uvicorn alone would wait for the end of a head for ever, and keep all of it."""

    _in_head = True
    _head_bytes = 0
    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._timer = self.loop.call_later(self.timeout_keep_alive, transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        began_earlier = self._head_bytes > 0
        super().data_received(data)
        if self._in_head and not self.transport.is_closing():
            if not (began_earlier and self._head_bytes):  # these bytes may end an earlier request, and count as one
                self._stop_timer()
                self._timer = self.loop.call_later(REQUEST_SECONDS, self.transport.close)
                self._head_bytes = 1
            elif (size := self._head_bytes + len(data)) > MOST_HEAD_BYTES:
                self.send_400_response(f"The head of a request may have {MOST_HEAD_BYTES:,} bytes.")
            else:
                self._head_bytes = size

    def on_message_begin(self) -> None:
        self._in_head = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._in_head = False
        self._head_bytes = 0
        self._stop_timer()
        super().on_headers_complete()

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
