"""One run's tables between training and publishing: aligned, written, checked by the gates, and joined by old nodes."""

import logging
import zlib
from functools import cached_property

import numpy as np
from pyspark.sql import DataFrame

from psembed.errors import require
from psembed.pipeline.algorithms import ALGORITHMS
from psembed.pipeline.algorithms.base import Model
from psembed.pipeline.embedding.context import Context
from psembed.pipeline.embedding.flow import Trained
from psembed.pipeline.refresh import gates
from psembed.pipeline.refresh.previous_run import Base
from psembed.pipeline.report.sample import glimpse
from psembed.runs import locks
from psembed.runs.layout import Json, Run
from psembed.spark_jobs.engine.parquet import read_parquet, write_parquet
from psembed.spark_jobs.graph.metapaths import along_metapaths
from psembed.spark_jobs.refresh.holdout import HeldOut, hold_out
from psembed.spark_jobs.refresh.inspection import NO_NODES, Inspection, inspect, sample_share
from psembed.spark_jobs.refresh.retention import Turnover, retain_departed, with_absence
from psembed.spark_jobs.refresh.rotation import best_rotation, rotated
from psembed.spark_jobs.refresh.warm import Previous
from psembed.spark_jobs.sources.edges import EdgeTable

log = logging.getLogger(__name__)

NIGHTS_SHOWN = 60
MEMORY = 3  # refreshes for which vectors still score too well on the held-out edges that a run once trained on


class Night:
    """Making one tells `context` what to hold out and what to start from. Only a refresh has a `base`."""

    def __init__(self, context: Context, run: Run, refresh: bool, base: Base | None) -> None:
        self._spark, self._settings, self._run, self._base = context.spark, context.settings, run, base
        self._held: HeldOut | None = None
        self._refresh, self._aligned, self._nodes = refresh, False, 0
        if refresh:
            context.sift = self._sift
        if base and not (self._settings.cold or base.later):
            context.previous = Previous(
                self._table(base.run, "state"), run.checkpoints, zlib.crc32(base.run.id.encode())
            )

    def write(self, model: Model, nodes: int) -> None:
        embeddings, state, self._nodes = model.embeddings, model.state, nodes
        if self._base and not model.warm:
            own, target = inspect(embeddings, list(model.vectors), self._share).shared_with(self._before)
            self._aligned = len(own) > 0
            if self._aligned:
                own, target = (side.reshape(-1, self._settings.dim) for side in (own, target))
                rotation = best_rotation(own, target, model.cuts)
                embeddings = rotated(embeddings, list(model.vectors), rotation)
                state = rotated(state, [name for name in model.turning if name in state.columns], rotation)
        locks.clear(self._run)
        write_parquet(embeddings, self._run.folder / "embeddings")
        write_parquet(with_absence(state), self._run.folder / "state")

    def review(self, trained: Trained, data_time: float) -> Json:
        """Check what was written, add the retained nodes, and return the whole report."""
        model, report, base = trained.model, dict(trained.report), self._base
        seen = inspect(self._table(self._run, "embeddings"), list(model.vectors), self._share, self._wanted)
        found = [gates.finite(seen.rows, seen.not_finite), gates.coverage(report["nodes"], seen.rows, seen.zero)]
        sound, earlier = not seen.not_finite, base.run.report() if base else {}
        night = {"run_id": self._run.id, "data_time": data_time, "nodes": report["nodes"], "edges": report["edges"]}
        if sound:
            report["sample"] = glimpse(seen, model.metric)
            night["norm"] = model.training.get("length") or gates.typical_length(seen.vectors["vector"])
        if sound and self._held:
            report["held_out_edges"], scores = len(self._held.edges), self._scores(seen, model)
            found.append(gates.auc(scores, self._settings.min_auc))
            night["auc"] = scores.auc()[0] if scores.enough else None
        if sound and base:
            night["cosine"] = gates.mean_cosine(*seen.shared_with(self._before))
            found += [] if base.later else self._compare(seen, model, report, earlier, night["norm"])
        if self._refresh:
            report["refresh"] = self._start(model, earlier)
        if base:
            turnover = self._retain(base, model)
            report["refresh"] |= {name: getattr(turnover, name) for name in ("new", "departed", "retained")}
            found += (
                [] if base.later else [gates.overlap(turnover.before, turnover.departed, self._settings.max_shrink)]
            )
        nights = [] if base and base.later else earlier.get("nights", [])
        return report | {"gates": [gate._asdict() for gate in found], "nights": [*nights, night][-NIGHTS_SHOWN:]}

    def _sift(self, table: EdgeTable) -> EdgeTable:
        settings, base = self._settings, self._base
        if base:
            typed = table.typed or settings.ends_differ
            require(
                typed == base.manifest["typed"],
                f"the nodes of {table.name} have {'' if typed else 'no '}types, unlike those of run {base.run.id}; "
                "read the input as that run did, or start a new space with `psembed run`",
            )
        if settings.gate_holdout and getattr(ALGORITHMS[settings.algorithm], "predicts_edges", True):
            if settings.metapath:  # first, or an edge that is on no path would pass for a node's last
                table = along_metapaths(table, settings.metapaths, settings.directed)
            table, self._held = hold_out(table, settings.gate_holdout)
        return table

    def _compare(self, seen: Inspection, model: Model, report: Json, earlier: Json, norm: float) -> list[gates.Gate]:
        assert self._base
        settings, before, name = self._settings, self._before, self._base.run.id
        now, then = _sizes(report), _sizes(earlier)
        if self._base.manifest["command"] == "train":  # its rows are sequences, and its edges their steps
            now, then = {"nodes": now["nodes"]}, {"nodes": then["nodes"]}
        new_share = max(0, *(1 - then[what] / now[what] for what in now))
        limit = settings.max_drift * (1 if model.warm else gates.ALIGNED_DRIFT)
        alike = self._base.manifest["config"]["algorithm"] == settings.algorithm
        norm_before = earlier["nights"][-1].get("norm") if alike and earlier.get("nights") else None
        found = [
            gates.size(now, then, name, settings.max_shrink),
            gates.drift(*seen.shared_with(before), limit, new_share, norm / norm_before if norm_before else None),
        ]
        if self._held and (_memory(earlier) or before.vectors.keys() != seen.vectors.keys()):
            why = f"run {name} learnt from edges that are held out tonight, or has other kinds of vectors"
            found.append(gates.Gate("auc change", "skipped", why))
        elif self._held:
            own, theirs = (self._scores(side, model, seen, before) for side in (seen, before))
            found.append(gates.auc_change(own, theirs, settings.max_auc_drop))
        errors = [side["training"].get("held_out_rmse") for side in (report, earlier)]
        return found + ([gates.rmse(*errors)] if all(errors) else [])

    def _scores(self, vectors: Inspection, model: Model, *among: Inspection) -> gates.Scores:
        """Of the pairs whose ends have vectors, here and in each of `among`."""
        assert self._held
        by_role = {role: vectors.vectors[name] for name, role in model.vectors.items()}
        ends = [by_role.get(role, vectors.vectors["vector"]) for role in ("source", "target")]
        sources, targets = map(gates.unit_rows, ends) if model.metric == "cosine" else ends

        def score(pairs: np.ndarray) -> np.ndarray:
            known = np.all([run.find(pairs)[1].all(axis=1) for run in (vectors, *among)], axis=0)
            rows = vectors.find(pairs[known])[0]
            return np.einsum("ij,ij->i", sources[rows[:, 0]], targets[rows[:, 1]])

        return gates.Scores(score(self._held.edges), score(self._held.non_edges))

    def _start(self, model: Model, earlier: Json) -> Json:
        start = "warm" if model.warm else "aligned" if self._aligned else "cold"
        memory = max(0, _memory(earlier) - 1) if model.warm else 0
        previous = self._base.run.id if self._base and start != "cold" else None
        work = {name: model.training[name] for name in ("changed", "share_of_cold") if name in model.training}
        return {"start": start, "previous": previous, "memory": memory if self._held else MEMORY} | work

    def _retain(self, base: Base, model: Model) -> Turnover:
        fits = (model.warm or self._aligned) and base.manifest["vectors"] == model.vectors and not base.later
        found = retain_departed(self._run.folder, base.run.folder, self._spark, self._settings.retain if fits else 0)
        log.info(f"nodes: {found.new:,} new, {found.departed:,} departed, {found.retained:,} retained with no edge")
        return found

    @property
    def _share(self) -> float:
        return sample_share(max(self._nodes, self._base.manifest["nodes"] if self._base else 0), self._settings.dim)

    @property
    def _wanted(self) -> np.ndarray:
        return self._held.nodes if self._held else NO_NODES

    @cached_property
    def _before(self) -> Inspection:
        assert self._base
        table = self._table(self._base.run, "embeddings")
        return inspect(table, list(self._base.manifest["vectors"]), self._share, self._wanted)

    def _table(self, run: Run, name: str) -> DataFrame:
        names = (run.folder / name).names()
        require(any(file.endswith(".parquet") for file in names), f"{run.folder / name} has lost its files")
        return read_parquet(self._spark, run.folder / name)


def _memory(report: Json) -> int:
    return report.get("refresh", {}).get("memory", MEMORY)


def _sizes(report: Json) -> dict[str, int]:
    rows = report["rows"]
    kept = rows["used"] + rows["merged"] + rows["dropped"].get("held_out", 0)
    return {"nodes": report["nodes"], "edges": report["edges"] + report.get("held_out_edges", 0), "rows": kept}
