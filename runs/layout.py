"""Where a run's files are in an output folder, and the proof that they are whole.

A run is `OUT/runs/<run-id>/`. Its manifest lists each file with its size, its rows and its checksum.
"""

import re
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from psembed.errors import BusyError, InputError, require
from psembed.runs.manifest import Manifest, StoredFile
from psembed.runs.report import Report
from psembed.runs.storage import Lease, Location

RUN_ID = r"^[A-Za-z0-9][A-Za-z0-9_.+=-]{0,127}$"
MANIFEST = "manifest.json"
REPORT = "report.json"
PAGE = "report.html"
WITHDRAWN = "withdrawn.txt"
HOLDOUT = "holdout.json"  # up to format 3
OLD_EDGES = "edges"  # the table in which a ranking run of format 3 has its graph, by ids
# Tables of pairs, by ids, that the vectors have learnt from beside the graph: edges that only the runs before a warm
# start had, and the examples that tuned them, where a lone node is paired with itself.
FORMER = "former"
EXAMPLES = "examples"
RANKER = "ranker.json"
ERASED = "erased.json"  # beside LATEST
FEATURE_MODEL, CODES, NAMES = "features.json", "features", "names"  # a file and two tables
REJECTED, REMOVED = "rejected.json", "removed.json"  # the manifest's name if a gate failed, and while a run is pruned

TABLES = "embeddings", "state"  # that every run has
PROBLEMS_SHOWN = 3


def new_run_id() -> str:
    return f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{uuid.uuid4().hex[:4]}"


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds")


def latest_id(out: Location) -> str | None:
    pointer = out / "LATEST"
    return pointer.read().decode("utf-8-sig", errors="replace").strip() if pointer.exists() else None


@dataclass(frozen=True)
class Run:
    out: Location
    id: str

    @classmethod
    def published(cls, out: Location, run_id: str | None = None) -> "Run":
        """The run with this id, or else the live one."""
        if run_id is None:
            run_id = latest_id(out)
        if run_id is None:
            raise InputError(
                f"{out} has no LATEST file; give the folder that was passed as --out, or if LATEST is lost, restore it "
                "with `psembed rollback --to`"
            )
        require(isinstance(run_id, str), f"the run's id is {run_id!r}; give it as text")
        run = cls(out, run_id)
        require(
            re.match(RUN_ID, run_id) and run.has(MANIFEST), f"{out} has no published run {run_id!r}; see `psembed runs`"
        )
        return run

    @property
    def folder(self) -> Location:
        return self.out / "runs" / self.id

    @property
    def checkpoints(self) -> Location:
        return self.out / "checkpoints" / self.id

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    @property
    def manifest_file(self) -> Location:
        return self.folder / (REJECTED if self.has(REJECTED) and not self.has(MANIFEST) else MANIFEST)

    def manifest(self) -> Manifest:
        return Manifest.load(self.manifest_file, "; restore it from a backup, or use another run")

    def report(self) -> Report:
        return Report.load(self.folder / REPORT)

    def make_latest(self, turn: Lease) -> None:
        """`turn` is the publishing lease."""
        if not (self.out / "LATEST").replace_if_still(f"{self.id}\n", turn.confirm):
            raise BusyError(f"another process has changed LATEST in {self.out} meanwhile; run this again")


def describe(folder: Location, names: Iterable[str] | None = None) -> dict[str, StoredFile]:
    """The files with these paths below `folder`, or all that a manifest lists."""
    sizes = _contents(folder)
    names = sorted(sizes if names is None else names)
    checksums = folder.checksums(names)
    rows = folder.row_counts([name for name in names if name.endswith(".parquet")])
    return {name: StoredFile(bytes=sizes[name], rows=rows.get(name), crc32=checksums[name]) for name in names}


def seal(folder: Location) -> dict[str, StoredFile]:
    """Describe a new folder's files. Hadoop's own checksum files go, since damage to one would block a sound table."""
    for name in folder.sizes():
        if name.endswith(".crc") and _hidden(name):
            (folder / name).remove()
    return describe(folder)


def damage(run: Run, manifest: Manifest, *parts: str, read: bool = True) -> str | None:
    """What is wrong with these files or folders of the run, or with any but its page. Unless `read`, by sizes alone."""

    def wanted(name: str) -> bool:
        return name.partition("/")[0] in parts if parts else name != PAGE

    if manifest.files is None:
        problems = _count_rows(run, manifest, filter(wanted, TABLES)) + (_read_report(run) if wanted(REPORT) else [])
    else:
        problems = compare(run.folder, {name: file for name, file in manifest.files.items() if wanted(name)}, read)
    more = [f"and {len(problems) - PROBLEMS_SHOWN:,} more"] if len(problems) > PROBLEMS_SHOWN else []
    return ", ".join(problems[:PROBLEMS_SHOWN] + more) or None


def require_whole(run: Run, manifest: Manifest, *parts: str) -> None:
    if problem := damage(run, manifest, *parts):
        if not run.manifest_file.exists() or run.manifest().files != manifest.files:
            raise BusyError(f"run {run.id} in {run.out} was changed while it was being read; try again")
        raise InputError(
            f"{run.folder} is damaged: {problem}; restore it from a backup, or use another run "
            "(`psembed verify` shows those that are whole, and `psembed rollback` makes one live)"
        )


def replace_files(run: Run, manifest: Manifest, drafts: Location, names: Mapping[str, str]) -> None:
    """Move files from `drafts` over the run's own, which are whole. `names` has each draft's path in the run.

    Meanwhile the manifest accepts both versions of each, so the run is whole wherever this is interrupted.
    """
    if manifest.files is not None:
        manifest.files |= describe(run.folder, [name for name, file in manifest.files.items() if file.replaces])
        for draft, file in describe(drafts, names).items():
            manifest.files[names[draft]] = file.model_copy(update={"replaces": manifest.files.get(names[draft])})
    manifest.save(run.manifest_file)
    for draft, name in names.items():
        (drafts / draft).move_over(run.folder / name)
    if manifest.files is not None:
        for name in names.values():
            manifest.files[name] = StoredFile(**manifest.files[name].model_dump(exclude={"replaces"}))
        manifest.save(run.manifest_file)


def compare(folder: Location, listed: dict[str, StoredFile], read: bool = True) -> list[str]:
    """How the files below `folder` differ from those listed. A file that joins a listed table would be read with it."""
    sizes = _contents(folder)
    tables = {name.rpartition("/")[0] for name in listed if name.endswith(".parquet")}
    problems = {name: "is not one of its files" for name in sizes.keys() - listed if name.rpartition("/")[0] in tables}
    for name, file in listed.items():
        if name not in sizes:
            problems[name] = "is missing"
        elif sizes[name] not in (version.bytes for version in file.versions):
            problems[name] = f"has {sizes[name]:,} of its {file.bytes:,} bytes"
    try:
        checksums = folder.checksums(sorted(listed.keys() - problems) if read else [])
    except InputError as error:
        return [str(error)]
    for name, checksum in checksums.items():
        if checksum not in (version.crc32 for version in listed[name].versions):
            problems[name] = "has the wrong checksum"
    return [f"{name} {problem}" for name, problem in sorted(problems.items())]


def _contents(folder: Location) -> dict[str, int]:
    markers = MANIFEST, REJECTED, WITHDRAWN
    return {name: size for name, size in folder.sizes().items() if not _hidden(name) and name not in markers}


def _hidden(path: str) -> bool:
    """As Spark and Arrow see it."""
    return any(part.startswith((".", "_")) for part in path.split("/"))


def _count_rows(run: Run, manifest: Manifest, tables: Iterable[str]) -> list[str]:
    """A manifest before format 3 lists no files. A table may have more rows than it says, during an erasure."""
    problems = []
    names = _contents(run.folder)
    for table in tables:
        try:
            files = [name for name in names if name.startswith(f"{table}/") and name.endswith(".parquet")]
            if (found := sum(run.folder.row_counts(files).values())) < manifest.nodes:
                problems.append(f"{table} has {found:,} of its {manifest.nodes:,} rows")
        except InputError as error:
            problems.append(str(error))
    return problems


def _read_report(run: Run) -> list[str]:
    try:
        run.report()
    except InputError as error:
        return [str(error)]
    return []
