"""The functions that make, use or look after a run. Each does what its command does, with flags as keywords.

One that gives a table returns it, in the kind of table that it was given. With `to`, it writes the table instead.
"""

import math
import os
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Literal

from psembed.errors import InputError
from psembed.pipeline import upkeep
from psembed.pipeline.algorithms.registry import load_settings
from psembed.pipeline.api.call import LOOKUP_KEYS, Call, Graph, Ids, Own, PathLike, Table, python_call
from psembed.pipeline.erase import erase_or_lift
from psembed.pipeline.evaluate import EvaluateOptions, SplitOptions
from psembed.pipeline.evaluate import command as evaluating
from psembed.pipeline.evaluate.split import split_edges
from psembed.pipeline.infer import command
from psembed.pipeline.job import open_context
from psembed.pipeline.models.options import FitSettings, PredictSettings, TuneSettings
from psembed.pipeline.recommend import command as recommending
from psembed.pipeline.recommend import lookalike as likening
from psembed.pipeline.recommend.lookalike import LookalikeOptions
from psembed.pipeline.recommend.rules import GivenRules
from psembed.pipeline.run.commands import PlanOptions, TrainOptions, WalkOptions, train_on_walks, tune_run
from psembed.pipeline.run.flow import edgeless_vectors, make_run
from psembed.pipeline.run.ingest import Request, ingest, write_walks
from psembed.pipeline.run.ingest import plan as plan_run
from psembed.pipeline.run.training import training_attempts
from psembed.pipeline.serving.arguments import as_number, as_switch, as_top
from psembed.pipeline.settings import RefreshSettings, Settings, load_into
from psembed.pipeline.social import CircleOptions, KeyNodeOptions, SocialOptions
from psembed.pipeline.social import spark as social
from psembed.runs import catalogue
from psembed.runs.layout import Run, new_run_id
from psembed.runs.reader import RunReader
from psembed.runs.storage import DiskLocation, Location
from psembed.spark_jobs.engine.hadoop import locate
from psembed.spark_jobs.engine.parquet import read_parquet
from psembed.spark_jobs.engine.tasks import as_frame, runs_locally
from psembed.spark_jobs.sources import SourceSettings


def embed(edges: "Graph | None", out: PathLike | None = None, **settings: Any) -> Any:
    """Embed the graph in `edges`, and return a table of `id`, `vector`, and `type` if it is typed.

    `edges` are paths, a Spark, pandas, Polars or Arrow table, a networkx graph or a SciPy sparse matrix. A table is
    answered in its own kind. `settings` are the flags of `psembed run`, with underscores; `features` and `nodes` take
    tables too. With `out`, the run is published there, for `load`, `recommend` and `refresh`.
    """
    with python_call(edges, settings=settings) as call:
        request = Request("run", call.paths(edges, "edges"))
        checked = load_settings(call.settings(settings))
        if unused := sorted(checked.model_fields_set & RefreshSettings.model_fields.keys()):
            raise InputError(f"{unused[0]} is a setting of psembed.refresh, and psembed.embed would ignore it")
        if out is None:
            _embed_unpublished(call, request, checked)
        else:
            _publish(call, request, out, checked)
        return call.result


def refresh(edges: "Graph | None", out: PathLike, **settings: Any) -> Any:
    """As `psembed refresh`: follow the live run in `out`, publish there if the gates pass, and return the vectors.

    It takes and returns what `embed` does.
    """
    with python_call(edges, settings=settings) as call:
        request = Request("refresh", call.paths(edges, "edges"))
        if call.implied and (live := catalogue.live_entry(locate(call.spark, os.fspath(out)))):
            call.keep_types_of(live.manifest)
        _publish(call, request, out, load_settings(call.settings(settings), refresh=True))
        return call.result


def _publish(call: Call, request: Request, out: PathLike, settings: Settings) -> None:
    run = make_run(call.spark, request, out if isinstance(out, str) else Path(out), settings)
    call.take(read_parquet(call.spark, run.folder / "embeddings"), stored=True)


def _embed_unpublished(call: Call, request: Request, settings: Settings) -> None:
    if not runs_locally(call.spark):  # no folder is shared with the executors, so there are no checkpoints
        settings = settings.model_copy(update={"checkpoint_seconds": math.inf})
    with ExitStack() as stack:
        scratch = DiskLocation(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="psembed-"))))
        context = stack.enter_context(open_context(call.spark, settings))
        with context.stage("ingest"):
            ingested = ingest(call.spark, request, settings, stack)
        algorithm = ingested.algorithm
        features = ingested.features
        for attempt in training_attempts(context, algorithm, features, Run(scratch, new_run_id())):
            with attempt as job:
                model = algorithm.train(job)
                with context.stage("export"):
                    vectors = as_frame(model.embeddings.drop("index")).localCheckpoint()
        if features:
            vectors = vectors.union(edgeless_vectors(features, vectors, model)[0])
        call.take(vectors, stored=not features)


def recommend(
    out: PathLike,
    top: int = 10,
    *,
    type: str | None = None,
    among: str | None = None,
    sources: "Ids | None" = None,
    candidates: "Ids | None" = None,
    rules: GivenRules = None,
    catalogue: "Table | None" = None,
    by: Literal["ranker", "vectors"] | None = None,
    reasons: bool = False,
    edges: "Graph | None" = None,
    keep_edges: bool = False,
    only_edges: bool = False,
    recall: float = 0.97,
    to: PathLike | None = None,
    run_id: str | None = None,
    **reading: Any,
) -> Any:
    """Each source's best candidates: `src`, `rank`, `dst` and `score`. `reading` says how `edges` are read."""
    with python_call(sources, candidates, edges, catalogue, settings=reading) as call:
        run = call.session.run(out, run_id)
        options = _options(
            recommending.RecommendOptions,
            top=as_top(top),
            recall=as_number(recall, "recall"),
            type=type,
            among=among,
            by=by,
            sources=None if sources is None else call.ids(sources, "sources", run),
            candidates=None if candidates is None else call.ids(candidates, "candidates", run),
            reasons=as_switch(reasons, "reasons"),
            edges=call.paths(edges, "edges"),
            keep_edges=as_switch(keep_edges, "keep_edges"),
            only_edges=as_switch(only_edges, "only_edges"),
            reading=_reading(call, run, reading),
            rules=rules,
            catalogue=None if catalogue is None else call.path(catalogue, "catalogue"),
        )
        recommending.recommend(call.session, run, options, call.sink(to))
        return call.result


def lookalike(
    out: PathLike,
    seeds: Ids,
    top: int = 100,
    *,
    type: str | None = None,
    among: str | None = None,
    encoding: str = "UTF-8",
    to: PathLike | None = None,
    run_id: str | None = None,
    workers: int | None = None,
) -> Any:
    """The nodes that are most like the `seeds`: `id`, any `type`, and `score`."""
    with python_call(seeds, settings={"workers": workers}) as call:
        run = call.session.run(out, run_id)
        listed = call.ids(seeds, "seeds", run)
        options = _options(LookalikeOptions, seeds=listed, top=as_top(top), type=type, among=among, encoding=encoding)
        likening.lookalike(call.session, run, options, call.sink(to))
        return call.result


def infer(
    out: PathLike,
    edges: "Graph | None" = None,
    features: "Table | list[Table] | dict[str, Table] | None" = None,
    *,
    to: PathLike | None = None,
    run_id: str | None = None,
    **reading: Any,
) -> Any:
    """Vectors for the nodes that the run lacks, from their `edges`, their `features` or both."""
    with python_call(edges, settings=reading | {"features": features}) as call:
        paths = call.paths(edges, "edges")
        tables = call.settings({"features": features})["features"] or ()
        run = call.session.run(out, run_id)
        command.infer(call.session, run, paths, tables, _reading(call, run, reading), call.sink(to))
        return call.result


def evaluate(
    out: PathLike,
    edges: "Graph | None" = None,
    *,
    labels: "Table | None" = None,
    test_edges: "Graph | None" = None,
    against: "Table | None" = None,
    type: str | None = None,
    train_share: float = 0.5,
    splits: int = 5,
    same_length: bool = False,
    top: int = 20,
    seed: int = 0,
    run_id: str | None = None,
    **reading: Any,
) -> dict[str, Any]:
    """The scores that `psembed evaluate --json` prints. `edges` are those of a run that does not store its own."""
    with python_call(edges, labels, test_edges, against, settings=reading) as call:
        run = call.session.run(out, run_id)
        options = _options(
            EvaluateOptions,
            edges=call.paths(edges, "edges"),
            labels=None if labels is None else call.path(labels, "labels"),
            type=type,
            train_share=as_number(train_share, "train_share"),
            splits=splits,
            same_length=as_switch(same_length, "same_length"),
            test_edges=call.paths(test_edges, "test_edges"),
            against=None if against is None else call.path(against, "against"),
            top=as_top(top),
            seed=seed,
            reading=_reading(call, run, reading),
        )
        return evaluating.evaluate(call.session, run, options)


def fit(
    out: PathLike, examples: "Table | None" = None, *, to: PathLike | None = None, **settings: Any
) -> dict[str, Any]:
    """Fit a classifier to `examples` and the run's vectors, and save it in the file `to`. Returns the fit's report.

    Its `held_out` has the AUC and the log loss, `with_vectors` and `without_vectors`.
    """
    from psembed.pipeline.models.command import fit_and_save
    from psembed.pipeline.models.learners import learner_for

    checked = load_into(FitSettings, settings, None)
    learner = learner_for(checked.model, fitting=True)
    with python_call(examples, settings=settings) as call:
        run = call.run(out, checked.run_id)
        file = None if to is None else os.fspath(to)
        return fit_and_save(run, call.paths(examples, "examples"), checked, learner, file).report.model_dump()


def predict(
    out: PathLike, examples: "Table | None" = None, *, model: PathLike, to: PathLike | None = None, **settings: Any
) -> Any:
    """The `examples` with a column `probability`, by the `model` that `fit` saved."""
    from psembed.pipeline.models.command import load_model, predict_rows

    checked = load_into(PredictSettings, settings, None)
    with python_call(examples, settings=settings) as call:
        saved = load_model(call.spark, os.fspath(model))
        run = call.run(out, checked.run_id)
        predict_rows(saved, run, call.paths(examples, "examples"), checked, call.sink(to))
        return call.result


def tune(
    frozen: PathLike, examples: "Table | None" = None, *, out: PathLike, edges: "Graph | None" = None, **settings: Any
) -> dict[str, Any] | None:
    """Move the vectors in `frozen` by the `examples`, and publish them in `out`. Returns any held-out scores."""
    checked = load_into(TuneSettings, settings, None)
    with python_call(examples, edges, settings=settings) as call:
        inputs = call.paths(examples, "examples"), call.paths(edges, "edges")
        scores = tune_run(call.run(frozen, checked.run_id), *inputs, os.fspath(out), checked)
        return scores.model_dump() if scores else None


def circles(out: PathLike, egos: "Ids | None" = None, *, edges: "Graph | None" = None, **keywords: Any) -> Any:
    """Each node's neighbours, or only those of the `egos`, in circles: `ego`, `circle`, `node` and `strength`."""
    with python_call(egos, edges, settings=keywords) as call:
        listed = None if egos is None else call.ids(egos, "egos")
        return _analyse(call, social.circles, out, edges, *call.checked(CircleOptions, keywords, egos=listed))


def key_nodes(out: PathLike, by: Literal["reach", "bridge"], *, edges: "Graph | None" = None, **keywords: Any) -> Any:
    """The nodes that spread a message furthest together, or that join communities: `id`, any `type`, and `score`."""
    with python_call(edges, settings=keywords) as call:
        return _analyse(call, social.key_nodes, out, edges, *call.checked(KeyNodeOptions, keywords, by=by))


def _analyse(
    call: Call,
    work: Callable[..., None],
    out: PathLike,
    edges: "Graph | None",
    options: SocialOptions,
    settings: Settings,
) -> Any:
    paths = call.paths(edges, "edges")
    run = call.run(out, options.run_id)
    options = options.model_copy(update={"edges": paths, "reading": _reading(call, run, settings.reading())})
    sink = call.sink(options.to)
    with open_context(call.spark, settings) as context:
        work(context, run, options, sink)
    return call.result


def plan(edges: "Graph | None", **keywords: Any) -> str:
    """How `edges` are understood and what `embed` would need, as text."""
    with python_call(edges, settings=keywords) as call:
        paths, _, settings = _with_edges(call, edges, PlanOptions, keywords)
        return _said(partial(plan_run, call.spark, paths, settings))


def split(edges: "Graph | None", out: PathLike, **keywords: Any) -> dict[str, int]:
    """Divide `edges` into `train` and `test`, in the new folder `out`. Returns how many rows each has."""
    with python_call(edges, settings=keywords) as call:
        paths, options, settings = _with_edges(call, edges, SplitOptions, keywords | {"out": out})
        return split_edges(call.spark, paths, options, settings)


def walk(edges: "Graph | None", out: PathLike, **keywords: Any) -> None:
    """Write random walks on the graph in `edges` to the new folder `out`, as Parquet."""
    with python_call(edges, settings=keywords) as call:
        paths, options, settings = _with_edges(call, edges, WalkOptions, keywords | {"out": out})
        with open_context(call.spark, settings) as context:
            write_walks(context, paths, locate(call.spark, options.out))


def train(walks: "Table | list[PathLike]", out: PathLike, **keywords: Any) -> Any:
    """Embed the ids in `walks`, which are any sequences, publish the vectors in `out`, and return them."""
    with python_call(walks, settings=keywords) as call:
        paths, options, settings = _with_edges(call, walks, TrainOptions, keywords | {"out": out}, "walks")
        run = train_on_walks(call.spark, paths, options.out, settings)
        call.take(read_parquet(call.spark, run.folder / "embeddings"), stored=True)
        return call.result


def list_runs(out: PathLike) -> list[dict[str, Any]]:
    """The runs in `out`, oldest first, as `psembed runs --json` prints them."""
    return upkeep.list_runs(_locate(out))


def verify(out: PathLike, **keywords: Any) -> str:
    """Check every file of every run in `out`, and return a line for each run. A damaged one raises `InputError`."""
    options = _options(upkeep.VerifyOptions, **keywords)
    return _said(partial(catalogue.verify, _locate(out), options.run_id))


def rollback(out: PathLike, **keywords: Any) -> str:
    """Make the run before the live one live, or the run `to`, and return its id."""
    options = _options(upkeep.RollbackOptions, **keywords)
    return upkeep.roll_back(_locate(out), options).id


def prune(out: PathLike, keep: int, **keywords: Any) -> list[str]:
    """Remove all but `keep` of the runs in `out`, and return the ids of those that go."""
    options = _options(upkeep.PruneOptions, keep=keep, **keywords)
    return catalogue.prune(_locate(out), options.keep, dry_run=options.dry_run)


def erase(out: PathLike, ids: "Ids | None" = None, **keywords: Any) -> dict[str, int]:
    """Rewrite every run in `out` without these nodes, for good. Returns how many go from each run."""
    with python_call(ids, settings={}) as call:
        options = _options(upkeep.EraseOptions, ids=None if ids is None else call.ids(ids, "ids"), **keywords)
        return erase_or_lift(call.session, os.fspath(out), options)


def export(out: PathLike, to: PathLike, **keywords: Any) -> int:
    """Write the run's vectors to the local file `to`, in word2vec's format, and return how many they are."""
    return upkeep.export_vectors(os.fspath(out), _options(upkeep.ExportOptions, to=to, **keywords))


def _options(schema: type[Own], /, **keywords: Any) -> Own:
    return load_into(schema, keywords, None)


def _with_edges(
    call: Call, edges: "Graph | None", schema: type[Own], keywords: dict[str, Any], role: str = "edges"
) -> tuple[list[str], Own, Settings]:
    paths = call.paths(edges, role)  # first, since their form may imply settings
    options, settings = call.checked(schema, keywords)
    settings.require_edges(paths)
    return paths, options, settings


def _locate(out: PathLike) -> Location:
    return Call([], {}).session.locate(os.fspath(out))


def _said(work: Callable[[Callable[[str], None]], None]) -> str:
    """The lines that `work` says. If it fails, they are a note on the error."""
    lines: list[str] = []
    try:
        work(lines.append)
    except InputError as error:
        for line in lines:
            error.add_note(line)
        raise
    return "\n".join(lines)


def _reading(call: Call, run: RunReader, given: dict[str, Any]) -> dict[str, Any]:
    """Whether edges are directed is the run's to say."""
    call.implied.pop("directed", None)
    call.keep_types_of(run.manifest)
    own = {name: value for name, value in given.items() if name not in LOOKUP_KEYS}
    return load_into(SourceSettings, call.settings(own), None).model_dump(exclude_unset=True)
