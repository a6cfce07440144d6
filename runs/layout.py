"""One run in an output folder: `OUT/runs/<run-id>/`, its manifest, and the pointer `OUT/LATEST`. Needs no Spark."""

import json
import re
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from psembed.errors import InputError, require
from psembed.pipeline.settings.schema import RUN_ID
from psembed.runs.storage.places import Place

FORMAT = 2
MANIFEST, REJECTED, WITHDRAWN = "manifest.json", "rejected.json", "withdrawn.txt"

Json = dict[str, Any]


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
        require(re.match(RUN_ID, run_id) and run.manifest(), f"{out} has no published run {run_id!r}")
        return run

    @property
    def folder(self) -> Place:
        return self.out / "runs" / self.id

    @property
    def checkpoints(self) -> Place:
        return self.out / "checkpoints" / self.id

    @property
    def withdrawn(self) -> bool:
        return (self.folder / WITHDRAWN).exists()

    def manifest(self, name: str = MANIFEST) -> Json | None:
        """In the newest format. None unless the run is whole, and has passed its gates or `name` is REJECTED."""
        path = self.folder / name
        if not path.exists():
            return None
        stored = self.read(name)
        require("format" in stored, f"{path} is damaged, or is not a psembed manifest")
        version = stored["format"]
        require(
            version in (1, FORMAT), f"{path} has format {version}, and this psembed reads {FORMAT}; upgrade psembed"
        )
        return _from_format_1(stored) if version == 1 else stored

    def report(self) -> Json:
        return self.read("report.json")

    def read(self, name: str) -> Json:
        try:
            content = json.loads((self.folder / name).read())
        except (ValueError, FileNotFoundError):
            content = None
        require(isinstance(content, dict), f"{self.folder / name} is missing or damaged")
        return content

    def write(self, name: str, content: Json) -> None:
        (self.folder / name).replace(json.dumps(content, indent=2, ensure_ascii=False) + "\n")

    def write_report(self, report: Json, manifest: Json) -> None:
        from psembed.pipeline.report import render

        self.write("report.json", report)
        (self.folder / "report.html").replace(render(report, manifest))

    def make_latest(self) -> None:
        (self.out / "LATEST").replace(f"{self.id}\n")


def _from_format_1(stored: Json) -> Json:
    """Such a run was not smoothed, kept no departed node, and followed no other."""
    config = stored.get("config", {})
    if config.get("algorithm") == "node2vec":
        config = config | {"smooth": 0.0}
    added = {"data_time_from": "unknown", "previous": None, "refreshes": 0, "backfill": False, "config": config}
    return stored | added
