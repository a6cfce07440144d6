"""Which run a refresh follows, which settings it takes from that run, and whether it may then become the live one."""

import logging
import time
from collections.abc import Collection
from typing import Any, NamedTuple

from psembed.errors import BusyError, require
from psembed.pipeline.algorithms.registry import ALGORITHMS, all_settings, load_settings
from psembed.pipeline.settings import TABLES, TONIGHTS, Settings, flag
from psembed.runs import catalogue
from psembed.runs.catalogue import Entry, has_older_data
from psembed.runs.layout import WITHDRAWN, Run, damage, latest_id
from psembed.runs.manifest import DataTime, Manifest
from psembed.runs.storage import Location
from psembed.spark_jobs.sources.edges import EdgeTable
from psembed.spark_jobs.sources.times import Period, instant

log = logging.getLogger(__name__)


class PreviousRun(NamedTuple):
    """The run whose space a refresh keeps."""

    run: Run
    manifest: Manifest
    backfill: bool = False  # the flags say that the live run has newer data than the refresh
    later: bool = False  # this run too has newer data, so the refresh takes its space and nothing else

    def lends_state(self, settings: Settings) -> bool:
        """Whether the refresh may start warm from it."""
        return not (settings.cold or self.later)


def choose_previous(out: Location, settings: Settings) -> PreviousRun | None:
    """The live run. For a backfill, the newest run in the same space whose data is no later than the backfill's."""
    catalogue.require_latest_unless_new(out)
    if latest_id(out) is None:
        return None
    live = Run.published(out)  # refuses a LATEST that names no run: a cold start would break the space unasked
    manifest = live.manifest()
    horizon = _horizon(settings)
    if not (horizon and has_older_data(horizon, manifest)):
        return PreviousRun(live, manifest)
    related = [one for one in catalogue.survey(out).entries if one.good and one.manifest.space == manifest.space]
    if earlier := [one for one in related if one.manifest.data_time <= horizon.data_time and _whole(one)]:
        chosen = max(earlier, key=lambda one: one.age)
        return PreviousRun(chosen.run, chosen.manifest, backfill=True)
    return PreviousRun(live, manifest, backfill=True, later=True)


def inherit(settings: Settings, config: dict[str, Any]) -> Settings:
    """Fill in whatever decides the model from an earlier run's `config`, unless it is given or reset."""
    defaults = all_settings()()
    deciding = defaults.of_result().keys() - TONIGHTS | {"retain"}
    for name in settings.reset:
        require(name in deciding, f"--reset names {flag(name)}, which is no setting that a refresh takes from a run")
    given = settings.model_dump(exclude_unset=True)
    stored = {name: config[name] for name in deciding - TABLES - set(settings.reset) if name in config}
    algorithm = (stored | given).get("algorithm", defaults.algorithm)
    if algorithm != config.get("algorithm"):
        shared = Settings.model_fields.keys() - ALGORITHMS[algorithm].ignores - {"learning_rate"}
        stored = {name: value for name, value in stored.items() if name in shared}
    usual = defaults.model_dump(mode="json")
    if taken := sorted(name for name in stored.keys() - given if stored[name] != usual[name]):
        log.info("inherited: %s", ", ".join(f"{flag(name)} {stored[name]}" for name in taken))
    return load_settings(stored | given)


def require_compatible(settings: Settings, previous: PreviousRun) -> None:
    name = f"run {previous.run.id}"
    dim = previous.manifest.dim
    algorithm = previous.manifest.algorithm
    advice = "`psembed run` starts a new space"
    require(settings.dim == dim, f"{name} has {dim} dimensions, and --dim is {settings.dim}; {advice}")
    require(
        settings.cold or settings.algorithm == algorithm,
        f"{name} was made by {algorithm}; pass --cold to rotate {settings.algorithm}'s vectors onto its space",
    )
    require(
        previous.manifest.command != "tune",
        f"{name} is tuned, and a refresh would undo that; refresh the run that it was tuned from and tune again",
    )
    for table in sorted(TABLES):
        if previous.manifest.config.get(table) and not getattr(settings, table):
            cold = table == "features"  # which are mixed into the vectors, and not into the state
            require(
                table in settings.reset and (settings.cold or not cold),
                f"{name} was made with {flag(table)}; pass {flag(table)} again, or "
                f"{'--cold ' * cold}--reset {table} to go on without",
            )


def require_same_features(types: Collection[str | None], settings: Settings, previous: PreviousRun) -> None:
    """`types` are those that have features now."""
    for figures in previous.run.report().features:
        require(
            figures.type in types or "features" in settings.reset,
            f"run {previous.run.id} has features of {figures.type or 'its'} nodes, from {figures.table}; pass "
            "--features for those again, or --reset features to go on without",
        )


def require_same_typing(table: EdgeTable, typed: bool, previous: PreviousRun) -> None:
    require(
        typed == previous.manifest.typed,
        f"the nodes of {table.name} have {'' if typed else 'no '}types, unlike those of run {previous.run.id}; "
        "read the input as that run did, or start a new space with `psembed run`",
    )


def data_time(settings: Settings, newest_edge: float | None, began: float) -> DataTime:
    if settings.data_time is not None:
        return DataTime(data_time=instant("--data-time", settings.data_time), data_time_from="given")
    if newest_edge is not None:
        return DataTime(data_time=newest_edge, data_time_from="edges")
    return DataTime(data_time=began, data_time_from="clock")


def require_still_current(previous: PreviousRun | None, live: Entry | None) -> None:
    """Publishing a refresh that overlapped a change of space or a rollback would undo that."""
    if live and (previous is None or live.manifest.space != previous.manifest.space):
        raise BusyError(f"run {live.run.id} has begun a new space meanwhile; run this refresh again to follow it")
    # An interrupted rollback leaves a run both withdrawn and live.
    if previous and previous.run.has(WITHDRAWN) and not (live and live.run.id == previous.run.id):
        raise BusyError(f"run {previous.run.id}, which this refresh follows, was rolled back meanwhile; run it again")


def _whole(found: Entry) -> bool:
    return not damage(found.run, found.manifest, read=False)


def _horizon(settings: Settings) -> DataTime | None:
    """The latest time that the data can have, if the flags tell it before the input is read."""
    until = Period.of(settings).until
    return data_time(settings, until, time.time()) if settings.data_time is not None or until is not None else None
