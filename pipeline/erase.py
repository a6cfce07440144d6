"""`psembed erase`: taking nodes out of every run in an output folder, reports and unfinished runs included."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from psembed.errors import StorageError, require
from psembed.pipeline.features import SAMPLE_NODES
from psembed.pipeline.features.model import from_json, to_json
from psembed.pipeline.ranges.session import Session
from psembed.pipeline.ranges.spark import ClusterSession
from psembed.pipeline.recommend.stored import TARGETS, without_nodes
from psembed.pipeline.report import rewrite_report
from psembed.pipeline.upkeep import EraseOptions
from psembed.runs import catalogue, locks
from psembed.runs.catalogue import Entry
from psembed.runs.erased import NO_INDEXES, NOTICE_SECONDS, Erased, Erasure, find, names_any, recounted
from psembed.runs.graph import GRAPH, NODES, files_by_range
from psembed.runs.layout import ERASED, FEATURE_MODEL, TABLES, Run, damage, replace_files
from psembed.runs.report import Report
from psembed.runs.storage import DirectLocation, Location, in_threads
from psembed.spark_jobs.engine.hadoop import on_executors
from psembed.spark_jobs.engine.internals import collected
from psembed.spark_jobs.engine.parquet import DRAFTS, parquet_names, read_parquet
from psembed.spark_jobs.engine.tasks import union_of
from psembed.spark_jobs.hashing import node_keys
from psembed.spark_jobs.sources.nodes import load_id_list, read_id_list

log = logging.getLogger(__name__)

# By table: for one that holds indexes inside its cells. It takes the erased indexes and a file's rows, of which those
# whose `id` or `index` is erased are gone already, and gives the rows to keep.
CLEANERS: dict[str, Callable[[np.ndarray, pa.Table], pa.Table]] = {TARGETS: without_nodes}


class _Plan(NamedTuple):
    """Of one run."""

    erasure: Erasure
    nodes: pa.Table  # the `id`, and any `type`, of those that go
    staying: int


def erase_or_lift(session: Session, out: str, options: EraseOptions) -> dict[str, int]:
    """How many nodes go from each run."""
    if options.lift:
        lift(session, session.locate(out), options)
        return {}
    return erase(session, session.locate(out), options)


def erase(session: Session, out: Location, options: EraseOptions) -> dict[str, int]:
    """Add to the folder's erased nodes, clean every whole run of them all, and fail if `out` may still hold any."""
    catalogue.require_output(out)
    dry_run = options.dry_run
    listed = options.ids is not None
    with locks.publishing_lease(out) as turn, ExitStack() as held:
        begun = [Run(out, name) for name in (out / "checkpoints").names() if locks.is_unfinished(Run(out, name))]
        for run in begun:  # one in progress has read the nodes already, and would publish them again
            held.enter_context(locks.run_lease(run))
        found = catalogue.survey(out)
        left = found.unreadable | {one.run.id: damage(one.run, one.manifest) for one in found.entries}
        whole = sorted((one for one in found.entries if not left[one.run.id]), key=lambda one: one.status != "live")
        require(whole, f"{out} holds no whole run to erase from; `psembed verify` says what is wrong")
        earlier = Erased.of(out)
        require(listed or earlier.revision, f"{out} has no erasure to finish; name the nodes to erase with --ids")
        ids = _with_type(_load_ids(session, options, whole), options.type, whole, out) if listed else None
        erased = earlier if ids is None else earlier.plus(ids)
        plans = [_plan(session, one, erased) for one in whole]
        if ids is not None:
            _warn_of_unknown(ids.filter(~earlier.among(ids)), whole, plans)
        if not dry_run:
            for run in {*begun, *found.half_removed}:  # first, since nothing would tell that they are not clean
                if run.id not in left:
                    locks.clear(run)
                    log.info("removed the unfinished run %s", run.id)
                if run in begun:
                    locks.unmark(run)
            turn.confirm()
            erased.save(out)
        noticed = time.monotonic() + NOTICE_SECONDS
        for one, plan in zip(whole, plans, strict=True):
            if not dry_run:
                turn.confirm()
                _erase_from(session, one, plan)
            log.info(f"run {one.run.id}: {len(plan.nodes):,} nodes {'would be erased' if dry_run else 'erased'}")
        problems = [f"run {name} ({problem})" for name, problem in left.items() if problem]
        problems += _unknown_folders(out, {*left, *(run.id for run in (*begun, *found.half_removed))}, begun)
    time.sleep(0 if dry_run else max(0, noticed - time.monotonic()))
    require(
        not problems,
        f"these could not be cleaned, and may still hold the nodes: {'; '.join(problems)}. Delete or restore them, "
        "and erase again",
    )
    return {one.run.id: len(plan.nodes) for one, plan in zip(whole, plans, strict=True)}


def lift(session: Session, out: Location, options: EraseOptions) -> None:
    """Take nodes off the folder's list, so that later runs may have them."""
    catalogue.require_output(out)
    dry_run = options.dry_run
    with locks.publishing_lease(out) as turn:
        erased = Erased.of(out)
        entries = catalogue.survey(out).entries
        for one in entries:  # a run that is half clean of a node must be finished
            erased.require_finished(one.run, one.manifest)
        ids = _with_type(_load_ids(session, options, []), options.type, entries, out)
        left = erased.minus(ids)
        for node in ids.filter(left.among(ids))[:1].to_pylist():
            require(False, f"{node['id'][:80]!r} was erased in every type; lift it without a type")
        require(len(left) < len(erased), f"none of the ids in {options.ids} was erased from {out}")
        if not dry_run:
            turn.confirm()
            left.save(out)
    log.info(f"{len(erased) - len(left):,} ids {'would be' if dry_run else 'are'} let in again; {len(left):,} stay out")


def _load_ids(session: Session, options: EraseOptions, runs: list[Entry]) -> pa.Table:
    """A line that is an id of one of these runs is taken as it is written."""
    tables = [one.run.folder / "embeddings" for one in runs]
    if isinstance(session, ClusterSession):
        spark = session.start()
        frames = [read_parquet(spark, table).selectExpr("string(id) as id") for table in tables]
        ids = read_id_list(spark, str(options.ids), options.encoding, union_of(frames) if frames else None, strict=True)
        try:
            return collected(ids)
        finally:
            ids.unpersist()
    known = pa.array([], pa.string())
    for table in tables:
        known = pa.chunked_array([known, *map(_ids_in, table.parquet_files())]).unique()
    return load_id_list(session.start, str(options.ids), options.encoding, known, strict=True)


def _ids_in(file: Location) -> pa.Array:
    with file.reading_parquet() as parquet:
        return parquet.read(["id"])["id"].cast(pa.string()).combine_chunks()


def _with_type(ids: pa.Table, node_type: str | None, runs: list[Entry], out: Location) -> pa.Table:
    """As `Erased.plus` takes them."""
    typed = any(one.manifest.typed for one in runs)
    own = set(ids["type"].unique().drop_null().to_pylist())
    require(typed or node_type is None, f"the nodes in {out} have no types; leave out --type")
    require(typed or not own, f"the nodes in {out} have no types, and the list has a column of them; remove it")
    require(
        node_type is None or own <= {node_type},
        f"the list's column of types disagrees with --type {node_type}; leave out one of them",
    )
    texts, types = (ids[name].cast(pa.string()) for name in ("id", "type"))
    named = pa.table({"id": texts, "type": types if node_type is None else types.fill_null(node_type)})
    return named.group_by(["id", "type"]).aggregate([])


def _plan(session: Session, found: Entry, erased: Erased) -> _Plan:
    def search(table: str) -> tuple[int, pa.Table]:
        folder = found.run.folder.absolute() / table
        sizes, nodes = zip(*_for_files(session, folder, lambda name: find(erased, folder / name)).values(), strict=True)
        return sum(sizes), pa.concat_tables(nodes, promote_options="permissive")

    size, nodes = search("embeddings")
    require(len(nodes) < size, f"these are all the nodes of run {found.run.id}; delete that run instead")
    indexes = np.sort(search(NODES)[1]["index"].to_numpy()) if found.manifest.graph else NO_INDEXES
    return _Plan(Erasure(erased, indexes), nodes, size - len(nodes))


def _warn_of_unknown(ids: pa.Table, runs: list[Entry], plans: list[_Plan]) -> None:
    """An id that is spelt otherwise than in the runs would be taken for erased."""
    if ids["type"].null_count < len(ids) and (untyped := [one.run.id for one in runs if not one.manifest.typed]):
        log.warning("an id with a type names no node of these runs, which have no types: %s", ", ".join(untyped))
    held = {(str(node["id"]), node.get("type")) for plan in plans for node in plan.nodes.to_pylist()}
    held |= {(text, None) for text, _ in held}
    unknown = [node for node in ids.sort_by("id").to_pylist() if (node["id"], node["type"]) not in held]
    for example in unknown[:1]:
        typed = f" with the type {example['type']!r}" if example["type"] else ""
        log.warning(f"no run holds {len(unknown):,} of the {len(ids):,} ids, such as {example['id'][:80]!r}{typed}")


def _unknown_folders(out: Location, runs: set[str], begun: list[Run]) -> list[str]:
    """Those with Parquet files that belong to no run, such as a renamed or copied one."""
    folders = [out / "runs" / name for name in (out / "runs").names() if name not in runs]
    folders += [out / "checkpoints" / name for name in (out / "checkpoints").names() if Run(out, name) not in begun]
    found = [folder for folder in folders if any(name.endswith(".parquet") for name in folder.sizes())]
    beside = sorted(set(out.names()) - {"runs", "checkpoints", "leases", "LATEST", ERASED})
    found += [out / name for name in beside if any(f"/{TABLES[0]}/" in f"/{path}" for path in (out / name).sizes())]
    if beside:
        log.warning("these are not psembed's, and were not cleaned: %s", ", ".join(beside))
    return [f"{folder} (not a run)" for folder in found]


def _erase_from(session: Session, found: Entry, plan: _Plan) -> None:
    """The vectors tell a second call that the rest has yet to be cleaned, and `nodes/` which indexes are to go."""
    run = found.run
    manifest = found.manifest
    erased = plan.erasure.erased
    for name in run.folder.names():
        if name.startswith("."):  # a draft of a report that a crash left
            (run.folder / name).remove()
    for folder in {name.partition(f"/{DRAFTS}/")[0] for name in run.folder.sizes() if f"/{DRAFTS}/" in name}:
        (run.folder / folder / DRAFTS).remove()  # a late copy of a task wrote there after its table was finished
    manifest.nodes = plan.staying  # first, since a run may have more rows and never fewer
    locks.mark(run)
    drafts = run.checkpoints / "erasure"
    drafts.make_folder()
    if len(plan.nodes):
        rewrite_report(run, _without(run.report(), erased), manifest)
        if manifest.holds(FEATURE_MODEL):
            (drafts / FEATURE_MODEL).replace(_feature_model_without(run, plan.nodes))
            replace_files(run, manifest, drafts, {FEATURE_MODEL: FEATURE_MODEL})
    stored = {"state", *(path.partition("/")[0] for path in manifest.files or () if path.endswith(".parquet"))}
    for table in [*sorted(stored - {"embeddings", NODES}), "embeddings", *stored & {NODES}]:
        drafts.remove()
        drafts.make_folder()
        if names := _clean_table(session, found, table, plan.erasure, drafts):
            replace_files(run, manifest, drafts, {name: f"{table}/{name}" for name in names})
            if _names_any(session, run.folder.absolute() / table, erased):
                raise StorageError(f"{run.folder / table} still holds erased nodes after it was rewritten; try again")
    manifest.erased = erased.revision
    replace_files(run, manifest, drafts, {})
    locks.unmark(run)


def _names_any(session: Session, table: Location, erased: Erased) -> bool:
    return any(_for_files(session, table, lambda name: names_any(erased, table / name)).values())


def _feature_model_without(run: Run, nodes: pa.Table) -> str:
    """The run does not tell which features a node had. An erasure that is repeated counts twice, which is safe."""
    file = run.folder / FEATURE_MODEL
    model = from_json(file.read(), str(file))
    positions = node_keys(nodes) / 2**64 + 0.5  # among the nodes in the order of their keys, from 0 to 1
    types = np.array(nodes["type"].to_pylist() if "type" in nodes.column_names else [None] * len(nodes))
    for figures in run.report().features:
        sampled = positions * figures.nodes < 1.1 * SAMPLE_NODES  # 14 standard deviations past the sample's end
        if figures.type in model and (gone := int((sampled & (types == figures.type)).sum())):
            encoder = model[figures.type].encoder.without(gone, min(figures.nodes, SAMPLE_NODES))
            model[figures.type] = replace(model[figures.type], encoder=encoder)
    return to_json(model)


def _clean_table(session: Session, found: Entry, table: str, erasure: Erasure, drafts: Location) -> list[str]:
    """Write the files that change below `drafts`, and return their names."""
    folder = found.run.folder.absolute()
    drafts = drafts.absolute()
    files = found.manifest.files or {}
    ranges = {path: number for number, paths in files_by_range(files, NODES).items() for path in paths}
    rows = files_by_range(files, GRAPH)
    interrupted = any(file.replaces for file in files.values())

    def clean(name: str) -> bool:
        further = partial(CLEANERS[table], erasure.indexes) if table in CLEANERS else None
        if table == NODES and (len(erasure.indexes) or interrupted):
            further = partial(recounted, [folder / path for path in rows.get(ranges[f"{NODES}/{name}"], [])])
        return erasure.clean(folder / table / name, drafts / name, further)

    return [name for name, changed in _for_files(session, folder / table, clean).items() if changed]


def _for_files(session: Session, table: Location, work: Callable[[str], Any]) -> dict[str, Any]:
    """By the name of each of the table's files: on a cluster's executors, unless only the driver reaches them."""
    names = parquet_names(table)
    spread = partial(on_executors, session.start()) if isinstance(session, ClusterSession) else in_threads
    return dict(zip(names, spread(work, names) if isinstance(table, DirectLocation) else map(work, names), strict=True))


def _without(report: Report, erased: Erased) -> Report:
    for nodes in report.node_lists:
        ids = pa.array([str(node.id) for node in nodes], pa.string())
        types = pa.array([node.type for node in nodes], pa.string())
        nodes[:] = compress(nodes, ~erased.holds(ids, types))
    return report
