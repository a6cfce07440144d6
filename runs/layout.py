"""Where a run's files are in an output folder: `OUT/runs/<run-id>/`, its checkpoints, and the pointer `OUT/LATEST`."""

import re
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime

from psembed.errors import InputError, require
from psembed.runs.manifest import Manifest
from psembed.runs.report import Report
from psembed.runs.storage.places import Place

RUN_ID = r"^[A-Za-z0-9][A-Za-z0-9_.+=-]{0,127}$"
MANIFEST, REJECTED, WITHDRAWN, REPORT = "manifest.json", "rejected.json", "withdrawn.txt", "report.json"


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{uuid.uuid4().hex[:4]}"


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds")


def latest_id(out: Place) -> str | None:
    pointer = out / "LATEST"
    return pointer.read().decode("utf-8-sig", errors="replace").strip() if pointer.exists() else None


@dataclass(frozen=True)
class Run:
    out: Place
    id: str

    @classmethod
    def published(cls, out: Place, run_id: str | None = None) -> "Run":
        """The run with this id, or else the live one."""
        if run_id is None:
            run_id = latest_id(out)
        if run_id is None:
            raise InputError(f"{out} has no LATEST file; give the folder that was passed as --out")
        run = cls(out, run_id)
        require(re.match(RUN_ID, run_id) and run.has(MANIFEST), f"{out} has no published run {run_id!r}")
        return run

    @property
    def folder(self) -> Place:
        return self.out / "runs" / self.id

    @property
    def checkpoints(self) -> Place:
        return self.out / "checkpoints" / self.id

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def manifest(self, name: str = MANIFEST) -> Manifest:
        """A run that failed a gate has its manifest under the name REJECTED."""
        return Manifest.load(self.folder / name)

    def report(self) -> Report:
        return Report.load(self.folder / REPORT)

    def make_latest(self) -> None:
        (self.out / "LATEST").replace(f"{self.id}\n")
