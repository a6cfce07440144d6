"""An archive of the JVM's loaded classes, with which local Spark starts sooner. `psembed warm-up` makes it.

The JVM checks an archive against its own build and Spark's jars, and ignores one that does not match.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pyspark import SparkContext

from psembed.errors import local_error, require

ARCHIVE = Path(sys.prefix, "var/cache/psembed/spark-classes.jsa")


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
