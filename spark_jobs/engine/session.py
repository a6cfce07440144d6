"""The Spark session that a command runs on: starting or joining it, and what a cluster's settings grant its servers.

Local Spark starts sooner with an archive of the JVM's classes, which `psembed warm-up` records. The JVM checks an
archive against its own build and Spark's jars, and ignores one that does not match. This module imports little, so that
a command can launch the JVM before it imports the rest.
"""

import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import pyspark
from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkException, PySparkRuntimeError
from pyspark.sql import SparkSession

from psembed.errors import InputError, TierError, local_error, require, require_extra
from psembed.psserver.machine import is_private, total_memory
from psembed.spark_jobs.engine import VERSION

Setting = Callable[[str], str | None]

WORKER_BYTES = 400 << 20  # of the Python process of one task
LEAST_OVERHEAD = 384 << 20
IDLE_TIMEOUT = "spark.dynamicAllocation.executorIdleTimeout"
KEEP_EXECUTORS = dict.fromkeys([IDLE_TIMEOUT, "spark.dynamicAllocation.cachedExecutorIdleTimeout"], "30d")

ARCHIVE = Path(sys.prefix, "var/cache/psembed/spark-classes.jsa")

APP_NAME = "psembed"  # of a session that psembed started
CONNECT_SECONDS = 20.0
TASK_ATTEMPTS = 4  # as on a cluster; local Spark's default is one
SMALL_BYTES = 16 << 20  # of input, below which the optimising compiler costs more time than it saves
SHORT_LIFE = "-XX:TieredStopAtLevel=1"  # turns that compiler off
_JVM_FLAGS = [
    "-XX:+IgnoreUnrecognizedVMOptions",
    "-XX:+UseParallelGC",
    "-XX:-UsePerfData",
    "-XX:MetaspaceSize=512m",  # or loading classes sets off several full collections
    "-XX:+UseTransparentHugePages",
    # Fresh pages cost more than the work done in them, so a small young generation is used again and again.
    # As shares, these also suit a heap that the user has capped.
    "-XX:NewRatio=23",
    "-XX:NewSize=128m",
    "-XX:InitialRAMPercentage=12.5",
    # Spark loads some 20,000 classes of its own, which need no checking.
    "-XX:+UnlockDiagnosticVMOptions",
    "-XX:-BytecodeVerificationRemote",
    # The optimising compiler is for the loops over rows. By default it spends more on the planner than it saves.
    "-XX:Tier4InvocationThreshold=150000",
    "-XX:Tier4MinInvocationThreshold=20000",
    "-XX:Tier4CompileThreshold=300000",
    "-XX:Tier4BackEdgeThreshold=300000",
]
# These cut the fixed cost of each of a command's many small queries, and change no result.
_CHEAP_QUERIES = {
    "spark.sql.artifact.isolation.enabled": "false",  # or each class of generated code is looked for over RPC
    "spark.sql.codegen.cache.maxEntries": "2000",  # a run compiles more classes than the default of 100
    "spark.sql.execution.arrow.maxBytesPerBatch": "2m",  # or each batch for Python takes, and faults in, fresh memory
    "spark.sql.ui.explainMode": "simple",
    "spark.python.sql.dataFrameDebugging.enabled": "false",
}
_GET_JAVA = "`sudo apt-get install default-jre-headless` (Debian, Ubuntu) or `brew install openjdk@17` (macOS)"


class Grant(NamedTuple):
    heap: int  # of each executor's JVM
    spare: int | None  # what a container has left for servers; None where the cluster grants no memory by container

    @classmethod
    def of(cls, setting: Setting) -> "Grant":
        heap = _bytes(setting("spark.executor.memory") or "1g")
        master = setting("spark.master") or ""
        if not master.startswith(("yarn", "k8s")):
            return cls(heap, None)
        factor = setting("spark.executor.memoryOverheadFactor") or setting("spark.kubernetes.memoryOverheadFactor")
        given = setting("spark.executor.memoryOverhead")
        overhead = _bytes(given) if given else max(LEAST_OVERHEAD, int(heap * float(factor or 0.1)))
        workers = 0 if setting("spark.executor.pyspark.memory") else int(setting("spark.executor.cores") or 1)
        return cls(heap, max(0, overhead - workers * WORKER_BYTES))


def is_dynamic(setting: Setting) -> bool:
    return (setting("spark.dynamicAllocation.enabled") or "").lower() == "true"


def _bytes(text: str) -> int:
    """As Spark reads an amount of memory: in MiB, unless it has a unit."""
    number, unit = re.findall(r"(\d+)\s*([a-z]?)", text.lower())[0]
    return int(number) << 10 * "bkmgtp".index(unit or "m")


def archive_flags() -> list[str]:
    return [f'"-XX:SharedArchiveFile={ARCHIVE}"', "-XX:+VerifySharedSpaces", "-Xlog:cds*=off"] * ARCHIVE.exists()


@contextmanager
def recording() -> Iterator[list[str]]:
    """Gives flags for a JVM that starts in the block. The classes that it loads there become the archive."""
    try:
        ARCHIVE.parent.mkdir(parents=True, exist_ok=True)
        ARCHIVE.unlink(missing_ok=True)
        folder = tempfile.TemporaryDirectory(dir=ARCHIVE.parent)
    except OSError as error:
        raise local_error(error, f"cannot write to {ARCHIVE.parent}") from None
    with folder:
        listed, whole, draft = (Path(folder.name, name) for name in ("listed", "whole", "draft"))
        yield [f'"-XX:DumpLoadedClassList={listed}"']
        require(listed.exists(), "this Java cannot archive its classes, or Spark was running already")
        whole.write_bytes(listed.read_bytes().rpartition(b"\n")[0] + b"\n")  # the JVM is still writing the list
        jvm: Any = SparkContext._jvm
        home, jars = map(jvm.java.lang.System.getProperty, ("java.home", "java.class.path"))
        dump = ["-Xshare:dump", f"-XX:SharedClassListFile={whole}", f"-XX:SharedArchiveFile={draft}", "-cp", jars]
        done = subprocess.run([Path(home, "bin/java"), *dump], capture_output=True, text=True, errors="replace")
        require(not done.returncode, f"Java could not archive its classes: {(done.stdout + done.stderr)[-300:]}")
        draft.replace(ARCHIVE)


def flags_for(inputs: Sequence[str]) -> list[str]:
    """For the JVM of a job that embeds these inputs."""
    small = inputs and all(map(os.path.isfile, inputs)) and sum(map(os.path.getsize, inputs)) < SMALL_BYTES
    return [SHORT_LIFE] if small else []


def start_spark(
    workers: int, *, verbose: bool = False, flags: Sequence[str] = (), remote: str | None = None
) -> SparkSession:
    """Connect to `remote`, or join the session that spark-submit has set up, or start local Spark with these slots."""
    for name in ("py4j", "DataFrameQueryContextLogger", "SQLQueryContextLogger"):
        logging.getLogger(name).disabled = not verbose
    if remote := remote or os.environ.get("SPARK_REMOTE"):
        return connect_to(remote)
    if "PYSPARK_GATEWAY_PORT" in os.environ:
        return _join_submitted(verbose)
    launch_jvm(verbose, flags)
    config = {
        "spark.app.name": APP_NAME,
        "spark.master": f"local[{workers},{TASK_ATTEMPTS}]",
        "spark.driver.maxResultSize": "0",  # a Python caller may ask for the vectors as a pandas table
        "spark.sql.autoBroadcastJoinThreshold": str(heap_bytes() // 48),  # in one JVM, far cheaper than sorting
        "spark.python.daemon.module": "psembed.spark_jobs.daemon",
        "spark.executorEnv.PYTHONSAFEPATH": "1",  # or a folder named psembed in the working folder could hide this one
        "spark.executorEnv.SPARK_SIMPLIFIED_TRACEBACK": "1",  # as queries set it, or an RDD would get its own daemon
        "spark.shuffle.checksum.enabled": "false",  # they tell only whether a disk or the network damaged a block
        "spark.sql.execution.combineAdjacentAggregation": "true",
        "spark.sql.inMemoryColumnarStorage.compressed": "false",
        "spark.authenticate": "true",  # or any user of this machine could call the JVM's ports
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.shuffle.partitions": str(min(workers, os.cpu_count() or 1) * 2),
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.legacy.javaCharsets": "true",  # lets --encoding be any that Java knows, such as windows-1252
    }
    return _session(_CHEAP_QUERIES | config, _start_workers)


def launch_jvm(verbose: bool, flags: Sequence[str]) -> None:
    """For local Spark, unless one is running. This thread only waits meanwhile."""
    _require_java()
    os.environ["PYSPARK_PYTHON"] = sys.executable
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    heap = heap_bytes() >> 20
    flags = [*_JVM_FLAGS, *archive_flags(), f'"-Djava.io.tmpdir={_private_folder()}"', *flags]
    config = SparkConf().setMaster("local")
    config.setAll([("spark.driver.memory", f"{heap}m"), ("spark.driver.extraJavaOptions", " ".join(flags))])
    with nullcontext() if verbose else _silent_children():
        SparkContext._ensure_initialized(conf=config)


def heap_bytes() -> int:
    """For local Spark: a quarter of the memory, or 1 GiB if that is more and leaves half."""
    return max(total_memory() // 4, min(1 << 30, total_memory() // 2))


def _private_folder() -> str:
    """For the JVM's temporary files. Spark lets every user read the folders of its shuffled and cached rows."""
    folder = os.path.join(tempfile.gettempdir(), f"psembed-{os.geteuid()}")
    with suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    return folder if is_private(os.lstat(folder)) else tempfile.mkdtemp(prefix="psembed-")


def _session(config: dict[str, str], meanwhile: Callable[[SparkContext], None] | None = None) -> SparkSession:
    """A new SparkContext takes SIGINT over, with a handler that calls the JVM even in the middle of another call."""
    ours = signal.getsignal(signal.SIGINT)
    context = SparkContext.getOrCreate(SparkConf().setAll(list(config.items())))
    if signal.getsignal(signal.SIGINT) is not ours:
        signal.signal(signal.SIGINT, ours)
    if meanwhile and SparkSession.getActiveSession() is None:
        threading.Thread(target=meanwhile, args=[context], daemon=True).start()
    return SparkSession.builder.config(map=dict(config | _catalog(context))).getOrCreate()


def _catalog(context: SparkContext) -> dict[str, str]:
    """The cluster's metastore, if it has one. Unlike Spark's shells, a session looks there only when it is told to."""
    jvm: Any = context._jvm
    setting = "spark.sql.catalogImplementation"
    loader = jvm.java.lang.Thread.currentThread().getContextClassLoader()
    needed = "hive-site.xml", "org/apache/spark/sql/hive/HiveExternalCatalog.class"
    wanted = not (SparkSession.getActiveSession() or context.getConf().contains(setting))
    return {setting: "hive"} if wanted and all(loader.getResource(name) is not None for name in needed) else {}


def connect_to(url: str) -> SparkSession:
    """A session of Spark Connect. The URL may hold a token, so no message repeats it."""
    require(VERSION >= (4, 0), f"Spark Connect needs pyspark 4 here, and this is {pyspark.__version__}")
    for module in ("grpc_status", "zstandard"):
        require_extra("Spark Connect", module, "connect")
    import grpc
    from pyspark.sql.connect.client import DefaultChannelBuilder

    try:
        builder = DefaultChannelBuilder(url)
        with builder.toChannel() as channel:  # by itself, the session would try for ten minutes
            grpc.channel_ready_future(channel).result(CONNECT_SECONDS)
    except (PySparkException, ValueError):
        raise InputError("--remote is not of the form sc://HOST:PORT, perhaps with /;KEY=VALUE after it") from None
    except grpc.FutureTimeoutError:
        raise TierError(f"no Spark Connect server answers at {builder.endpoint}") from None
    return SparkSession.builder.remote(url).getOrCreate()


def _start_workers(context: SparkContext) -> None:
    """Have Python's workers start on another core, while Spark loads its planner. An RDD's job needs none."""
    with suppress(Exception):  # a command may end first, and one that needs a worker reports for itself
        context.parallelize([0], 1).count()


def _join_submitted(verbose: bool) -> SparkSession:
    """The master and the config are the submitter's, whose settings come before our few defaults."""
    SparkContext._ensure_initialized()
    given = SparkConf()
    defaults = _CHEAP_QUERIES | ({} if verbose else {"spark.log.level": "OFF"})
    config = {key: value for key, value in defaults.items() if not given.contains(key)}
    # The job's servers and its cached graph live on executors that have no task at times.
    return _session(config | (KEEP_EXECUTORS if is_dynamic(given.get) else {}))


@contextmanager
def _silent_children() -> Iterator[None]:
    """Processes started in the block write their errors to a nameless file. No logging setting quiets the JVM."""
    with tempfile.TemporaryFile() as sink:
        ours = os.dup(2)
        os.dup2(sink.fileno(), 2)
        try:
            yield
        except PySparkRuntimeError:
            sink.seek(0)
            said = " ".join(sink.read(400).decode(errors="replace").split())
            raise InputError(f"Spark did not start ({said}); it needs Java 17 or later: {_GET_JAVA}") from None
        finally:
            os.dup2(ours, 2)
            os.close(ours)


def _require_java() -> None:
    home = os.environ.get("JAVA_HOME")
    if not shutil.which(f"{home}/bin/java" if home else "java"):
        where = f"JAVA_HOME ({home}) holds no bin/java" if home else "there is no java on the PATH"
        raise InputError(f"Spark needs Java 17 or later, and {where}; install it with {_GET_JAVA}")
