"""`psembed serve`: one process opens the port and loads the run, and then forks the workers and replaces any that end.

Forked, they share its libraries and compiled kernels. Each follows the folder for itself, as a forked `LoadedRun`
does, and all map one copy of each run and catalogue. So a new run needs no new worker, and closes no connection.

What they map is stored with its arrays apart. A short-lived process makes it, so that reading a run neither slows a
worker down nor leaves garbage in it.
"""

import fcntl
import gc
import hashlib
import logging
import mmap
import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import uvicorn

from psembed.errors import InputError, PsembedError, local_error, require
from psembed.pipeline.recommend.rules import as_rules
from psembed.pipeline.serving import ServeOptions
from psembed.pipeline.serving.loaded import Follower, Loader
from psembed.pipeline.serving.routes import BoundedHeads, Gateway, Metrics, make_app
from psembed.psserver.access import is_loopback, own_token, own_token_file, token_in
from psembed.psserver.machine import is_private, scratch_beside

log = logging.getLogger(__name__)

RETRY_SECONDS = 30  # for which a failure to make one version stands
_PREFIX = "psembed-serve-"
_ALIGNMENT = 64
_LENGTH_BYTES = 8

BACKLOG = 2048
KEEP_ALIVE_SECONDS = 75  # longer than a load balancer's usual 60, so that it is the one to close a connection
FINISH_SECONDS = 5  # for the calls in hand, once it stops
_TOKEN_NAME = "serve-token"  # not the tier's, which never leaves the machine
_STOPPING = signal.SIGINT, signal.SIGTERM


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A private one. Those of services that were killed go, since they may hold nodes that have been erased since."""
    for old in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if is_private(old.lstat()):
                with (old / "owner").open() as owner:
                    fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(old)
    with tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as name:
        folder = Path(name)
        with (folder / "claim").open("w") as owner:
            fcntl.flock(owner, fcntl.LOCK_SH)
            (folder / "claim").rename(folder / "owner")
            yield folder


@dataclass(frozen=True)
class MappedObjects:
    """The `folder` keeps the latest version of each kind. An older one lasts as long as a process has it mapped."""

    folder: Path

    def __call__(self, kind: str, version: str, make: Callable[..., Any], *arguments: Any) -> Any:
        file = self.folder / f"{kind}-{hashlib.sha256(version.encode()).hexdigest()[:32]}"
        with (self.folder / f"{kind}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not file.exists():
                for older in self.folder.glob(f"{kind}-*"):
                    older.unlink()
                _make_apart(file, make, arguments)
            made = _mapped(file)
            if isinstance(made, PsembedError):
                if time.time() > file.stat().st_mtime + RETRY_SECONDS:
                    file.unlink()
                raise made
        return made


def _make_apart(file: Path, make: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    command = [sys.executable, "-P", "-m", __name__, str(file)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, env=environment) as child:
        assert child.stdin
        assert child.stderr
        with suppress(BrokenPipeError):
            pickle.dump((make, arguments), child.stdin)
            child.stdin.flush()
        said = child.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
    if not file.exists():
        cause = f"ended by signal {-child.returncode}, perhaps for want of memory" if child.returncode < 0 else said
        _store(file, PsembedError(f"reading the {file.name.partition('-')[0]} failed: {cause[:500]}"))


def _store(file: Path, made: Any) -> None:
    """The file has the arrays, then the pickle with the span of each array, and then where that starts."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(made, 5, buffer_callback=buffers.append)
    try:
        with scratch_beside(file) as draft:
            with draft.open("wb") as stream:
                starts: dict[tuple[int, int], int] = {}  # by address and size, since two views may show one array
                spans = []
                for raw in (buffer.raw() for buffer in buffers):
                    key = np.frombuffer(raw, np.uint8).ctypes.data, raw.nbytes
                    if key not in starts:
                        starts[key] = stream.seek(-stream.tell() % _ALIGNMENT, os.SEEK_CUR)
                        stream.write(raw)
                    spans.append((starts[key], raw.nbytes))
                end = stream.tell()
                pickle.dump((pickled, spans), stream)
                stream.write(end.to_bytes(_LENGTH_BYTES))
            draft.rename(file)
    except OSError as error:
        raise local_error(error, f"cannot write to {file.parent}, which is in $TMPDIR") from None


def _mapped(file: Path) -> Any:
    """The map is private and writable, though nothing writes: numba would compile again for read-only arrays."""
    with file.open("rb") as stream:
        memory = memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_COPY))
    pickled, spans = pickle.loads(memory[int.from_bytes(memory[-_LENGTH_BYTES:]) :])
    return pickle.loads(pickled, buffers=[memory[start : start + size] for start, size in spans])


def _main(file: Path) -> NoReturn:
    def end_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    make, arguments = pickle.load(sys.stdin.buffer)
    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        _store(file, make(*arguments))
    except PsembedError as error:
        _store(file, error)
    os._exit(0)


def serve(out: str, options: ServeOptions, announce: Callable[[str, str], None], traces: bool = False) -> None:
    """Until SIGINT or SIGTERM. `announce` gets the service's URL and its token, once it answers."""
    token = token_in(options.token_file) if options.token_file else own_token(_TOKEN_NAME)
    rules = as_rules(options.rules)
    tls = _tls(options)
    with _bound(options.host, options.port) as listener, scratch_folder() as folder:
        log.info("loading the run; the first start after installing also compiles kernels, for about a minute")
        loader = Loader(options.recall, options.catalogue, rules, MappedObjects(folder))
        with closing(Follower(out, options.run_id, loader, options.follow)) as follower:
            metrics = Metrics(folder, follower)
            app = make_app(follower, lambda: not server.should_exit, metrics.page)
            routes = {getattr(route, "path", "") for route in app.routes}
            gateway = Gateway(app, routes, token, options.queue, metrics, traces)
            server = _Worker(_config(gateway, options, tls))
            listener.listen(BACKLOG)
            log.info("serving %s, of %s nodes", follower.snapshot.run.name, f"{len(follower.snapshot.nodes):,}")
            if not options.token_file:
                log.info("the token is in %s", own_token_file(_TOKEN_NAME))
            if not (tls or is_loopback(options.host)):
                log.warning("without --tls-cert, the token and the answers cross the network in the clear")
            host = f"[{options.host}]" if ":" in options.host else options.host
            url = f"http{'s' * bool(tls)}://{host}:{listener.getsockname()[1]}"
            _supervise(server, listener, options, lambda: announce(url, token))


class _Worker(uvicorn.Server):
    """It stops by itself if the first process is killed."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self._supervisor = os.getpid()

    def work(self, listener: socket.socket) -> None:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        for number in _STOPPING:
            signal.signal(number, lambda *_: setattr(self, "should_exit", True))
        self.run([listener])

    async def on_tick(self, counter: int) -> bool:
        self.should_exit |= os.getppid() != self._supervisor
        return await super().on_tick(counter)


def _supervise(server: _Worker, listener: socket.socket, options: ServeOptions, started: Callable[[], None]) -> None:
    signals: list[int] = []
    for number in _STOPPING:
        signal.signal(number, lambda number, _: signals.append(number))
    workers: list[BaseProcess] = []

    def fill() -> None:
        while len(workers) < options.workers:
            gc.freeze()  # a collection in the worker would write to every object's page, and so copy it
            worker = multiprocessing.get_context("fork").Process(target=server.work, args=[listener])
            worker.start()
            gc.unfreeze()
            workers.append(worker)

    try:
        fill()
        started()
        while not signals:
            fill()
            if wait([worker.sentinel for worker in workers], 0.2):
                time.sleep(0.2)  # in case each new one fails at once
            for worker in [worker for worker in workers if not (worker.is_alive() or signals)]:
                log.warning("worker %s ended with code %s, and is replaced", worker.pid, worker.exitcode)
                workers.remove(worker)
    finally:
        listener.close()
        for worker in workers:
            worker.terminate()
        deadline = time.monotonic() + options.drain + FINISH_SECONDS + 1
        while any(worker.is_alive() for worker in workers) and time.monotonic() < deadline and len(signals) < 2:
            time.sleep(0.05)
        for worker in workers:
            worker.kill()
            worker.join()


def _config(gateway: Gateway, options: ServeOptions, tls: dict[str, Any]) -> uvicorn.Config:
    config = uvicorn.Config(
        gateway,
        http=BoundedHeads,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        log_level=logging.ERROR,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_lame_duck=options.drain,  # type: ignore[arg-type]
        timeout_graceful_shutdown=FINISH_SECONDS,
        **tls,
    )
    config.load()
    return config


def _tls(options: ServeOptions) -> dict[str, Any]:
    """uvicorn's settings, once the files are known to be good."""
    require(bool(options.tls_cert) == bool(options.tls_key), "--tls-cert and --tls-key go together")
    require(options.tls_cert or not options.tls_ca, "--tls-ca needs --tls-cert and --tls-key")
    if not options.tls_cert:
        return {}
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    flags = "--tls-cert and --tls-key"
    try:
        context.load_cert_chain(options.tls_cert, options.tls_key, password="")
        if options.tls_ca:
            flags = "--tls-ca"
            context.load_verify_locations(options.tls_ca)
    except OSError as error:
        raise InputError(f"cannot use the PEM files of {flags}: {error.strerror}") from None
    clients = {"ssl_ca_certs": options.tls_ca, "ssl_cert_reqs": ssl.CERT_REQUIRED} if options.tls_ca else {}
    return {"ssl_certfile": options.tls_cert, "ssl_keyfile": options.tls_key} | clients


def _bound(host: str, port: int) -> socket.socket:
    """It does not listen yet, so until the run is loaded a call is refused, and does not hang."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {host}:{port}: {getattr(error, 'strerror', error)}") from None
    return listener


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
