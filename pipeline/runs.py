"""Published runs: `OUT/runs/<run-id>/`, its manifest, and the pointer `OUT/LATEST`. Needs no Spark."""

import fcntl
import json
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from psembed.pipeline.config import RUN_ID
from psembed.psserver.errors import InputError, require
from psembed.psserver.files import replace_text

FORMAT = 1


def local_path(text: str | Path) -> Path:
    """A path on this machine, perhaps given as a file: URI."""
    name = re.sub(r"^file:(//)?", "", str(text))
    require(
        name and not re.match(r"\w+:/", name), f"'{text}' is not a local or mounted path, and only those are written"
    )
    return Path(name).expanduser()


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{uuid.uuid4().hex[:4]}"


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds")


@dataclass(frozen=True)
class Run:
    out: Path
    id: str

    @classmethod
    def published(cls, out: str | Path, run_id: str | None = None) -> "Run":
        """The run with this id, or else the latest."""
        root = local_path(out)
        if run_id is None:
            require((root / "LATEST").is_file(), f"{root} has no LATEST file; give the folder that was passed as --out")
            run_id = (root / "LATEST").read_text(encoding="utf-8-sig", errors="replace").strip()
        run = cls(root, run_id)
        require(re.match(RUN_ID, run_id) and run.manifest(), f"{root} has no finished run {run_id!r}")
        return run

    @property
    def folder(self) -> Path:
        return self.out / "runs" / self.id

    @property
    def checkpoints(self) -> Path:
        return self.out / "checkpoints" / self.id

    def manifest(self) -> dict[str, Any] | None:
        """None unless the run is whole."""
        path = self.folder / "manifest.json"
        if not path.is_file():
            return None
        try:
            manifest = json.loads(path.read_bytes())
            version = manifest["format"]
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged, or is not a psembed manifest") from None
        require(version == FORMAT, f"{path} has format {version}, and this psembed reads {FORMAT}; upgrade psembed")
        return manifest

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other processes off this run id. The kernel ends the claim however this process ends."""
        try:
            self.checkpoints.mkdir(parents=True, exist_ok=True)
            lock = (self.checkpoints / "lock").open("w")
        except OSError as error:
            raise InputError(f"cannot write to {self.out}: {error.strerror}") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another process is working on run {self.id} in {self.out}") from None
            try:
                yield
            finally:
                if not (self.folder / "manifest.json").exists():
                    self.clear()
                if self.folder.exists() or not (self.checkpoints / "checkpoint.json").exists():
                    shutil.rmtree(self.checkpoints, ignore_errors=True)
                    with suppress(OSError):  # other runs have checkpoints there
                        self.checkpoints.parent.rmdir()

    def clear(self) -> None:
        """Remove what an unfinished attempt wrote."""
        shutil.rmtree(self.folder, ignore_errors=True)

    def publish(self, report: dict[str, Any], manifest: dict[str, Any]) -> None:
        """Finish a run whose tables are written, and only then make it the latest."""
        for name, content in (("report", report), ("manifest", {"format": FORMAT, "run_id": self.id, **manifest})):
            replace_text(self.folder / f"{name}.json", json.dumps(content, indent=2, ensure_ascii=False) + "\n")
        self.make_latest()

    def make_latest(self) -> None:
        replace_text(self.out / "LATEST", f"{self.id}\n")

    def finish_publishing(self) -> None:
        """Make a whole run the latest if it stopped short of that, but never in place of a newer one."""
        latest = Run.published(self.out).manifest() if (self.out / "LATEST").exists() else None
        own = self.manifest()
        if own and (latest is None or latest["created"] < own["created"]):
            self.make_latest()
