"""Published runs: `OUT/runs/<run-id>/`, its manifest, and the pointer `OUT/LATEST`. Needs no Spark."""

import json
import logging
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from psembed.pipeline.config import RUN_ID
from psembed.psserver.errors import InputError, require
from psembed.spark_jobs.storage import Place

FORMAT = 1
_MARK = "unfinished-run.txt"

log = logging.getLogger(__name__)


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{uuid.uuid4().hex[:4]}"


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds")


@dataclass(frozen=True)
class Run:
    out: Place
    id: str

    @classmethod
    def published(cls, out: Place, run_id: str | None = None) -> "Run":
        """The run with this id, or else the latest."""
        if run_id is None:
            require((out / "LATEST").exists(), f"{out} has no LATEST file; give the folder that was passed as --out")
            run_id = (out / "LATEST").read().decode("utf-8-sig", errors="replace").strip()
        run = cls(out, run_id)
        require(re.match(RUN_ID, run_id) and run.manifest(), f"{out} has no finished run {run_id!r}")
        return run

    @property
    def folder(self) -> Place:
        return self.out / "runs" / self.id

    @property
    def checkpoints(self) -> Place:
        return self.out / "checkpoints" / self.id

    def manifest(self) -> dict[str, Any] | None:
        """None unless the run is whole."""
        path = self.folder / "manifest.json"
        if not path.exists():
            return None
        try:
            manifest = json.loads(path.read())
            version = manifest["format"]
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged, or is not a psembed manifest") from None
        require(version == FORMAT, f"{path} has format {version}, and this psembed reads {FORMAT}; upgrade psembed")
        return manifest

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other processes off this run id, and afterwards remove all that neither a reader nor a rerun needs."""
        if _MARK not in self.checkpoints.names():  # so the folders that would be cleared below are not an earlier try's
            for folder in (self.checkpoints, *([] if self.manifest() else [self.folder])):
                require(not folder.names(), f"{folder} holds files that are not psembed's; choose another --run-id")
        self.checkpoints.make_folder()
        (self.checkpoints / _MARK).replace("psembed removes this folder when the run is published.\n")
        with self.checkpoints.locked() as alone:
            require(alone, f"another process is working on run {self.id} in {self.out}")
            try:
                yield
            finally:
                whole = (self.folder / "manifest.json").exists()
                if not whole:
                    self.clear()
                if whole or not (self.checkpoints / "checkpoint.json").exists():
                    self.checkpoints.remove()
                else:
                    log.warning("--run-id %s resumes from the checkpoint in %s", self.id, self.checkpoints)

    def clear(self) -> None:
        """Remove what an unfinished attempt wrote."""
        require(not (self.folder / "manifest.json").exists(), f"another process has published run {self.id} meanwhile")
        self.folder.remove()

    def publish(self, report: dict[str, Any], manifest: dict[str, Any]) -> None:
        """Finish a run whose tables are written, and only then make it the latest."""
        for name, content in (("report", report), ("manifest", {"format": FORMAT, "run_id": self.id, **manifest})):
            (self.folder / f"{name}.json").replace(json.dumps(content, indent=2, ensure_ascii=False) + "\n")
        self.make_latest()

    def make_latest(self) -> None:
        (self.out / "LATEST").replace(f"{self.id}\n")

    def finish_publishing(self) -> None:
        """Make a whole run the latest if it stopped short of that, but never in place of a newer one."""
        latest = Run.published(self.out).manifest() if (self.out / "LATEST").exists() else None
        own = self.manifest()
        if own and (latest is None or latest["created"] < own["created"]):
            self.make_latest()
