"""Which run a refresh follows, which settings it takes from that run, and whether it may then become the live one."""

import time
from typing import NamedTuple

from psembed.errors import BusyError, require
from psembed.pipeline.settings.schema import GraphSettings, Settings, ignored_by, load_settings
from psembed.runs import catalogue
from psembed.runs.catalogue import Entry, has_older_data
from psembed.runs.layout import Json, Run, latest_id
from psembed.runs.storage.places import Place
from psembed.spark_jobs.sources.settings import SourceSettings
from psembed.spark_jobs.sources.times import Period, instant


class Base(NamedTuple):
    """The run whose space a refresh keeps."""

    run: Run
    manifest: Json
    backfill: bool = False  # the flags say that the live run's data is newer
    later: bool = False  # so is this run's, so it may lend its space and nothing else


def choose_base(out: Place, settings: Settings) -> Base | None:
    """The live run; or for a backfill, the newest run in its space that knew nothing of the time since."""
    if latest_id(out) is None:
        return None
    Run.published(out)  # refuses a LATEST that names no run: a cold start would break the space unasked
    live, horizon = catalogue.live_entry(out), _horizon(settings)
    assert live
    if not (horizon and has_older_data(horizon, live.manifest)):
        return Base(live.run, live.manifest)
    earlier = [
        one
        for one in catalogue.entries(out)
        if one.status in catalogue.GOOD
        and one.manifest["space"] == live.manifest["space"]
        and one.manifest["data_time"] <= horizon["data_time"]
    ]
    chosen = max(earlier, key=lambda one: one.age, default=live)
    return Base(chosen.run, chosen.manifest, backfill=True, later=not earlier)


def inherit(settings: Settings, config: Json) -> Settings:
    """The settings of the method that were not given, from an earlier run's. Those of the input are never taken."""
    given = {name: getattr(settings, name) for name in settings.model_fields_set}
    names = settings.of_result().keys() - SourceSettings.model_fields.keys()
    if given.get("algorithm", config["algorithm"]) != config["algorithm"]:
        names = {"dim", *GraphSettings.model_fields} - {"repeats"} - ignored_by(given["algorithm"])
    return load_settings({name: config[name] for name in names if name in config} | given)


def require_compatible(settings: Settings, base: Base) -> None:
    dim, algorithm = base.manifest["dim"], base.manifest["config"]["algorithm"]
    require(
        settings.dim == dim,
        f"run {base.run.id} has {dim} dimensions, and --dim is {settings.dim}; `psembed run` starts a new space",
    )
    require(
        settings.cold or settings.algorithm == algorithm,
        f"run {base.run.id} was made by {algorithm}; pass --cold to turn {settings.algorithm}'s vectors onto its space",
    )


def data_time(settings: Settings, newest_edge: float | None, began: float) -> Json:
    if settings.data_time is not None:
        return {"data_time": instant("--data-time", settings.data_time), "data_time_from": "given"}
    if newest_edge is not None:
        return {"data_time": newest_edge, "data_time_from": "edges"}
    return {"data_time": began, "data_time_from": "clock"}


def require_still_current(base: Base | None, live: Entry | None) -> None:
    """A refresh that overlapped a change of space or a rollback would undo it."""
    if live and (base is None or live.manifest["space"] != base.manifest["space"]):
        raise BusyError(f"run {live.run.id} has begun a new space meanwhile; run this refresh again to follow it")
    if base and base.run.withdrawn and not (live and live.run.id == base.run.id):  # as an unfinished rollback leaves it
        raise BusyError(f"run {base.run.id}, which this refresh follows, was rolled back meanwhile; run it again")


def _horizon(settings: Settings) -> Json | None:
    """What the flags say, before the input is read, that its time is at most."""
    until = Period.of(settings).until
    return data_time(settings, until, time.time()) if settings.data_time is not None or until is not None else None
