"""Real servers on loopback, and the command as a process of its own."""

import json
import os
import random
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path

import psutil
import pytest

from tests.processes import eventually

KEY, SECRET = "test-key", "a-secret-that-no-file-may-hold"
# Rival writes of one key wait in SeaweedFS for its lock, with pauses that can pass s3fs's 15 seconds. It carries out
# a write that its client has given up on, even after the key's removal, so the clients here wait for every answer.
READ_SECONDS = 300


def free_ports(count):
    """From below the kernel's own range, or it could give one to another test before a server binds it."""
    ports = random.SystemRandom().sample(range(20_000, 30_000), 1000)
    return list(islice(filter(_can_bind, ports), count))


def _can_bind(port):
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


def listens(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def program(name):
    """From the folder `$TOOLS_BIN` or the PATH."""
    return shutil.which(name, path=f"{os.environ.get('TOOLS_BIN', '')}:{os.environ['PATH']}") or pytest.skip(
        f"there is no {name} in $TOOLS_BIN or on the PATH"
    )


@contextmanager
def running(command, log, **options):
    with log.open("a") as output, subprocess.Popen(command, stdout=output, stderr=output, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for own in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):  # it ended with its parent
                        own.kill()


def psembed(*arguments, code=0, **environment):
    """Returns all that it printed."""
    command = [sys.executable, "-m", "psembed", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout + done.stderr


class S3Server:
    """SeaweedFS. `environment` leads a client there and nowhere else."""

    def __init__(self, folder):
        self._folder, self._ports, self._running = folder, free_ports(8), ExitStack()
        identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._ports[0]}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "FSSPEC_S3": json.dumps({"config_kwargs": {"read_timeout": READ_SECONDS}}),
            "NO_PROXY": "127.0.0.1",
        }

    def start(self):
        """Returns once it takes a write to the bucket `vectors`."""
        import s3fs

        folder, parts = self._folder, ("s3", "master", "volume", "filer")
        names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
        command = [program("weed"), "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
        command += [f"-s3.config={folder}/s3.json", "-master.volumeSizeLimitMB=64", "-volume.max=32"]
        command += ["-master.telemetry=false", "-master.peers=none", "-s3.port.iceberg=0"]
        command += [f"-{name}={port}" for name, port in zip(names, self._ports, strict=True)]
        self.process = self._running.enter_context(running(command, folder / "log", cwd=folder))
        eventually(lambda: self.process.poll() is not None or listens(self._ports[0]))
        assert self.process.poll() is None, (folder / "log").read_text()[-2000:]
        s3fs.S3FileSystem().makedirs("vectors", exist_ok=True)
        s3fs.S3FileSystem().pipe_file("vectors/ready", b"yes")

    def stop(self):
        self._running.close()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("s3"))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment.items():
            patch.setenv(name, value)
        patch.setattr("s3fs.S3FileSystem.read_timeout", READ_SECONDS)  # this process may have read the environment
        try:
            server.start()
            yield server
        finally:
            server.stop()


@pytest.fixture(scope="session")
def bucket(s3_server):
    return "s3://vectors"


@pytest.fixture(scope="session")
def connect_server(bucket, tmp_path_factory):
    """The URL of a Spark Connect server, whose executors reach the bucket."""
    from psembed.spark_jobs.engine.session import SHORT_LIFE, archive_flags

    folder, (port,) = tmp_path_factory.mktemp("connect"), free_ports(1)
    config = {
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": port,
        "spark.sql.shuffle.partitions": 2,
        "spark.ui.enabled": "false",
        "spark.driver.extraJavaOptions": " ".join([SHORT_LIFE, *archive_flags()]),
        "spark.python.daemon.module": "psembed.spark_jobs.daemon",
    }
    command = [Path(sys.executable).with_name("spark-submit"), "--master", "local[2]"]
    command += [part for name, value in config.items() for part in ("--conf", f"{name}={value}")]
    command += ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer", "spark-internal"]
    python = {"PYSPARK_PYTHON": sys.executable, "PYSPARK_DRIVER_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
    with running(command, folder / "log", cwd=folder, env=os.environ | python) as server:
        eventually(lambda: server.poll() is not None or listens(port))
        assert server.poll() is None, (folder / "log").read_text()[-2000:]
        yield f"sc://127.0.0.1:{port}"
