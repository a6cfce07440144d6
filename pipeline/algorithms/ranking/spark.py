"""`ranking`'s settings and steps: what a log's events mean, its two sides, training, and the tables that it writes."""

import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, model_validator
from pyspark.sql import functions as F
from pyspark.sql.types import ArrayType, FloatType, StructField, StructType

from psembed.errors import InputError, require
from psembed.pipeline import settings
from psembed.pipeline.algorithms.base import Algorithm, Model, TrainingJob, vectors_spec
from psembed.pipeline.algorithms.line import EdgeSampler
from psembed.pipeline.algorithms.ranking import (
    PASSES,
    POPULARITY,
    ROLES,
    RankingRecipe,
    RankingSchedule,
    leaning,
    published,
    trust_in,
)
from psembed.pipeline.algorithms.ranking.lane import RankingLane, Targets
from psembed.pipeline.algorithms.sampled import MESSAGE_COPIES
from psembed.pipeline.features import WIDTH
from psembed.pipeline.features.model import Predictor
from psembed.pipeline.features.spark import NodeFeatures
from psembed.pipeline.job import Requirements
from psembed.psserver.arrays import blocks, unit_rows
from psembed.psserver.client import Tier
from psembed.psserver.client.slices import SlicesClient, U, V
from psembed.psserver.specs import softmax_bytes
from psembed.runs.graph import Block
from psembed.runs.manifest import Role, Weighting
from psembed.runs.report import TrainingFigures
from psembed.spark_jobs.engine.tasks import Batches, Columns, TaskTable, TierLink, run_on_tier
from psembed.spark_jobs.graph.blocks import Graph, Nodes
from psembed.spark_jobs.graph.build import BuiltGraph, build_graph, weighting_for
from psembed.spark_jobs.sources.edges import Edges, EdgeTable
from psembed.spark_jobs.training.export import BYTES, ByNode, load_rows, model_tables
from psembed.spark_jobs.training.lanes import LossCurve
from psembed.spark_jobs.training.propagation import PropagatedStart, Propagation, step_bytes
from psembed.spark_jobs.training.rounds import Rounds, TaskSweep
from psembed.spark_jobs.training.walks import EdgeWalker
from psembed.spark_jobs.training.warm import Matching
from psembed.spark_jobs.vectors import binary_matrix, optional_matrix, vector_column

DISLIKED_SHARE = 0.4  # of the highest rating: 2 of 5, and 4 of 10
UNRATED_SHARE = 0.25  # of the rows, above which a rating of 0 means that none was given

# Each is matched against whole words of a name, in lower case and joined by spaces.
_NEGATIVE = (
    r"dis ?like[sd]?|hid(e|den)|not interested|thumbs? ?down|down ?voted?|block(ed)?|dismiss(ed)?|reject(ed)?|ban(ned)?"
    r"|hated?"
)
_UNDONE = r"remove[d]?|cancel(l?ed)?|return(ed)?|refund(ed)?|abandon(ed)?|fail(ed)?|begin|start(ed)?|view(ed)?|add"
_TARGET = r"buy|bought|purchase[sd]?|order(s|ed)?|transaction|sale|pay|paid|book(ing|ed)|conversion"
_SHOWN = r"impressions?|shown?|exposure|served|displayed|skip(ped)?"
_RATINGS = r"ratings?|rated?|stars?|overall|grade|liked|thumbs?|vote"
_COUNTS = r"counts?|cnt|clicks?|clicked|plays|views|quantity|qty|times|n|num"
_AMOUNTS = r"amount|hours|minutes|seconds|price|revenue"

EDGES_FOR_A_STRAY = 1000  # a graph with fewer strays than one in so many edges was meant to have two sides


class RatingScale(NamedTuple):
    dislike: float  # a rating of at most this,
    unrated: bool  # unless it is 0 and that means no rating


class Meanings(NamedTuple):
    """As the fields of `Weighting`."""

    roles: dict[str, Role]
    zero: float | None
    dislike: float | None = None
    unrated: bool = False

    @classmethod
    def of(
        cls,
        edges: Edges[Any],
        targets: Sequence[str],
        negatives: Sequence[str],
        dislike: float | Literal["none"] | None,
    ) -> "Meanings":
        """From an input's figures, and the settings that the user gave."""
        roles = roles_for(edges.events, targets, negatives)
        name = edges.weight_name
        rows = edges.weights
        if not edges.weighted:
            require(dislike in (None, "none"), "--dislike is a rating, and no column has those; name it with --weight")
            return cls(roles, None)
        ratings = ratings_in(name, rows, None if dislike == "none" else dislike)
        if ratings is None or dislike == "none":
            return cls(roles, None if not ratings and counts_events(name, rows) else edges.least_weight or 1.0)
        require(
            ratings.dislike < edges.greatest_weight, f"with --dislike {ratings.dislike:g}, every rating is a dislike"
        )
        return cls(roles, edges.greatest_weight / 2, *ratings)

    def described(self) -> list[str]:
        words = {"target": "to predict", "negative": "negative", "context": "context"}
        kinds = {word: [name for name, own in self.roles.items() if own == role] for role, word in words.items()}
        listed = "; ".join(f"{word}: {', '.join(names)}" for word, names in kinds.items() if names)
        lines = [f"kinds of event {listed} (see --target and --negative)"] * bool(listed)
        if self.dislike is not None:
            lines.append(
                f"a rating of {self.dislike:g} or less is a dislike{', but for 0' * self.unrated} (see --dislike)"
            )
        return lines


def _says(name: str, pattern: str) -> bool:
    words = re.sub(r"[\W_]+", " ", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)).lower()
    return bool(re.search(rf"\b({pattern})\b", words))


def roles_for(kinds: Mapping[str, int], targets: Sequence[str], negatives: Sequence[str]) -> dict[str, Role]:
    """From the rows of each kind, the commonest first. Where none is a purchase, all that a source did are targets."""
    names = sorted(kinds, key=lambda name: (-kinds[name], name))
    for flag, given in ("--target", targets), ("--negative", negatives):
        require(names or not given, f"{flag} names kinds of event, and no column has those; name it with --event")
        for name in given:
            require(name in kinds, f"{flag}: no event is of the kind {name!r}; the kinds are {', '.join(names)}")
    for name in set(targets) & set(negatives):
        require(False, f"{name!r} is given to both --target and --negative")
    negatives = negatives or [name for name in names if _says(name, _NEGATIVE) and name not in targets]
    rest = [name for name in names if name not in negatives]
    targets = targets or [name for name in rest if _says(name, _TARGET) and not _says(name, _UNDONE)]
    targets = targets or [name for name in rest if not _says(name, _SHOWN)] or rest
    require(targets or not names, "every kind of event is negative; name those to predict with --target")
    return {name: "target" if name in targets else "negative" if name in negatives else "context" for name in names}


def ratings_in(name: str | None, rows: Mapping[float, int] | None, dislike: float | None) -> RatingScale | None:
    """From the name of the weights' column, the rows with each value if those are few, and the threshold if given.

    Counts fall off from their lowest value, while most ratings are in the upper half of their scale.
    """
    total = sum(rows.values()) if rows else 0
    unrated = rows is not None and len(rows) > 2 and rows.get(0, 0) > UNRATED_SHARE * total
    if dislike is not None:
        return RatingScale(dislike, unrated and dislike > 0)
    if not rows or len(rows) < 2 or _says(name or "", f"{_COUNTS}|{_AMOUNTS}"):
        return None
    rated = {value: count for value, count in rows.items() if value or not unrated}
    top = max(rated)
    threshold = round(DISLIKED_SHARE * top, 6)
    low = sum(count for value, count in rated.items() if value <= threshold) / sum(rated.values())
    if _says(name or "", _RATINGS):
        return RatingScale(threshold, unrated) if top in (1, 100) or (top <= 10 and low < 0.6) else None
    return RatingScale(threshold, unrated) if top in (5, 10) and len(rated) > 3 and low < 0.35 else None


def counts_events(name: str | None, rows: Mapping[float, int] | None) -> bool:
    """Whether a weight of 0 means that nothing happened, as it does not in a column of prices."""
    return _says(name or "", _COUNTS) or set(rows or ()) == {0, 1}


@dataclass(frozen=True)
class Interactions:
    graph: Graph  # directed, if it is two-sided
    targets: Targets

    @classmethod
    def of(cls, table: EdgeTable, weighting: Weighting, directed: bool, until: ExitStack) -> "Interactions":
        graph = build_graph(table, weighting, directed or None, until)
        nodes = graph.nodes
        if not (table.typed or table.symmetric) and 0 < graph.totals.strays * EDGES_FOR_A_STRAY <= graph.edges:
            raise _stray_error(table.name, graph)
        counts = [graph.totals.destinations[name] for name in nodes.by_type or [""]]
        bounds = np.cumsum([0, *nodes.type_sizes])
        return cls(graph, Targets(bounds, np.array(counts if graph.directed else nodes.type_sizes)))

    @property
    def sides_are_types(self) -> bool:
        """Whether a node's type alone tells a source from a target."""
        counts = self.targets.counts
        return self.graph.two_sided and bool(((counts == 0) | (counts == np.diff(self.targets.bounds))).all())


def _stray_error(name: str, graph: BuiltGraph) -> InputError:
    """Names a row in which a node is on its rarer side, or one of each side if neither is rarer."""

    def find(block: Block) -> list[tuple[int, int]]:
        both = block.nodes.filter((pc.field("outward") > 0) & (pc.field("inward") > 0))
        found = []
        for node in both[:1].to_pylist():
            own = block.rows.filter(pc.field("src") == node["index"])
            for mirror, rarer in (False, node["outward"] <= node["inward"]), (True, node["inward"] <= node["outward"]):
                other = own.filter(pc.field("mirror") == mirror)["dst"][0].as_py()
                found += [(other, node["index"]) if mirror else (node["index"], other)] * rarer
        return found

    rows = next(found for found in graph.blocks.each(find) if found)
    named = graph.nodes.table.where(F.col("index").isin([end for row in rows for end in row]))
    ids = {node["index"]: repr(str(node["id"])[:60]) for node in named.collect()}
    shown = " or ".join(f"{ids[src]},{ids[dst]}" for src, dst in rows)
    return InputError(
        f"{name}: sources and destinations are different nodes in all but {graph.totals.strays:,} of "
        f"{graph.edges:,} edges (first: the row {shown}), so sources would be recommended to each other; remove such "
        "rows, or pass --src-type and --dst-type: two names if the two are different kinds of node, and one if not"
    )


def load_directions(previous: Matching, link: TierLink, store: str) -> None:
    """Put the previous run's rows in U, and zeros for new nodes."""

    def make(batch: pa.RecordBatch, dim: int) -> dict[int, np.ndarray]:
        rows = unit_rows(optional_matrix(batch["u"], dim))
        return {U: rows, V: 0 * rows}

    load_rows(previous.rows("u"), link, store, make)


def clear_edgeless(graph: Graph, link: TierLink, store: str) -> None:
    """Zero the rows of the nodes that have no edge in this graph, so that they tell nothing."""
    linker = graph.linker

    def clear(tier: Tier, block: Block) -> None:
        links = linker(block)
        slices = SlicesClient(tier, store)
        edgeless = links.nodes[links.degrees()[0] == 0]
        for part in blocks(len(edgeless), slices.dim):
            slices.write_matrix(edgeless[part], U, np.zeros((len(edgeless[part]), slices.dim), np.float32))

    graph.blocks.each_on_tier(link, clear)


@dataclass(frozen=True)
class RankingWork:
    """The `LaneWork` of lanes that draw their own samples."""

    link: TierLink
    elastic: bool = True

    def positions(self, lane: RankingLane) -> int:
        return lane.pieces * lane.stride // (lane.chunk * lane.rounds)

    def train_round(self, lane: RankingLane) -> list[LossCurve]:
        return run_on_tier(self.link, lane.lanes, lambda tier, n: replace(lane, number=n).run(tier))


def roles(data: Interactions) -> dict[str, str]:
    """One column serves where a filter by type keeps the sources out of the candidates."""
    return {"vector": ROLES["vector"]} if data.sides_are_types else ROLES


def embeddings(
    data: Interactions,
    graph: Graph,
    link: TierLink,
    store: str,
    popularity: float,
    recipe: RankingRecipe,
    features: NodeFeatures | None,
) -> TaskTable:
    """By range, with `index`. `graph` is the one that was trained on. A node with no edge there has no direction.

    With `features`, a node's direction leans to the one that they predict: the more, the fewer edges it has.
    """
    nodes = graph.nodes
    sides = data.targets if graph.two_sided else None
    names = list(roles(data))
    keys = nodes.rows.select(*nodes.names, "index").schema
    schema = StructType([*keys, *(StructField(name, ArrayType(FloatType())) for name in names)])
    rows = nodes.table.select(*keys.names, "key", "route", "degree", "visits")

    def fit(_: str | None, sample: pa.Table) -> Predictor:
        with link.connect() as tier:
            directions = unit_rows(SlicesClient(tier, store).read_matrix(sample["index"].to_numpy(), U))
        return Predictor.fit(binary_matrix(sample["code"]), directions, [], cosine=False)

    predictors = features.fit_by_type(rows.where("degree > 0").select("key", "index"), fit) if features else {}
    if features:
        codes = features.codes.select("key", "code", F.col("type").alias("coded_type"))
        rows = nodes.in_ranges(rows.join(codes, "key", "left"))

    def pull(batches: Batches, _: Sequence[str]) -> Iterator[Columns]:
        with link.connect() as tier:
            slices = SlicesClient(tier, store)
            for batch in (whole[block] for whole in batches for block in blocks(len(whole), 2 * slices.dim)):
                index, degree, bias = (batch[name].to_numpy() for name in ("index", "degree", "bias"))
                own = slices.read_matrix(index, U) * (degree > 0)[:, None]
                for kind, predictor in predictors.items():
                    codes = optional_matrix(batch["code"], WIDTH)
                    at = codes.any(axis=1) & (batch["coded_type"].to_numpy(zero_copy_only=False) == kind)
                    own[at] = leaning(own[at], predictor.expected(codes[at]), degree[at], recipe.feature_pull)
                vectors = published(own, trust_in(degree, recipe.doubt), bias, sides.holds(index) if sides else None)
                columns = [
                    *batch.select(schema.names[: -len(names)]).columns,
                    *(vector_column(vectors[name]) for name in names),
                ]
                yield pa.RecordBatch.from_arrays(columns, schema.names)

    bias = popularity * F.log1p(F.col("visits") / graph.sizes.mean_weight)
    return TaskTable(rows.withColumn("bias", bias), ByNode(pull), schema)


def state(nodes: Nodes, link: TierLink, store: str) -> TaskTable:
    """`u` is the node's direction, with a zero in place of the last column."""
    return model_tables(nodes, link, store, {}, {"u": (BYTES, lambda rows: unit_rows(rows.u))})[1]


class Ranking(Algorithm):
    class Settings(settings.Settings):
        samples_per_edge: int = Field(
            PASSES, ge=1, le=10_000, description="ranking: edges to draw, divided by the edges."
        )
        popularity: float = Field(
            POPULARITY,
            ge=0,
            le=100,
            description="ranking: the weight in a score of the log of popularity.",
        )
        target: tuple[str, ...] = Field((), description="ranking: a kind of event to predict (default: by its name).")
        negative: tuple[str, ...] = Field(
            (), description="ranking: a kind of event that speaks against an item (default: by its name)."
        )
        dislike: float | Literal["none"] | None = Field(
            None, description="ranking: the highest rating that is a dislike, or none (default: 40% of the top rating)."
        )

        @model_validator(mode="after")
        def _check(self) -> Self:
            require(self.dim > 1, "--algorithm ranking needs a --dim of 2, since one column holds popularity")
            return self

    fits_ranker = True
    inference = "softmax"
    recipe: RankingRecipe

    def __init__(self, table: EdgeTable, settings: Settings, until: ExitStack) -> None:
        recipe = self.recipe = RankingRecipe(recency=0) if settings.half_life else RankingRecipe()
        power = recipe.weight_power
        meanings = Meanings.of(table, settings.target, settings.negative, settings.dislike)
        weighting = weighting_for(table, settings, settings.repeats, power=power, recency=recipe.recency / power)
        heaviest = min(recipe.most_repeats * table.greatest_weight, sys.float_info.max) or None
        weighting = weighting.model_copy(update=meanings._asdict() | {"context": recipe.context, "heaviest": heaviest})
        self.understood = meanings.described()
        self._settings = settings
        self._data = Interactions.of(table, weighting, settings.directed, until)
        super().__init__(self._data.graph)
        pieces = math.ceil(self.graph.sizes.arcs * settings.samples_per_edge / (recipe.piece * recipe.targets))
        self._pieces = max(pieces, recipe.least_pieces)
        walker = EdgeWalker(2 * recipe.piece, 1, 1, settings.seed)
        self._sampler = EdgeSampler(self._favouring(self.graph), walker, self._pieces, settings)

    def requirements(self, servers: int, workers: int) -> Requirements:
        settings = self._settings
        recipe = self.recipe
        graph = self.graph
        vectors = vectors_spec(settings, graph.nodes.count, settings.dim, servers)
        slices = vectors.partitions
        matrix = graph.nodes.count * settings.dim * 4
        piece = softmax_bytes(recipe.piece, 1, recipe.targets, recipe.negatives)
        step = step_bytes(vectors, graph.sizes.entries, servers) / (1 + graph.two_sided)  # whose sides take turns
        traffic = {
            "start": recipe.propagation_steps * step + 2 * matrix,
            "walk": self._pieces * recipe.piece * (10 + 11 * recipe.targets),
            "train": self._pieces * (slices * piece if slices > 1 else 4 * (recipe.piece_tokens + recipe.negatives)),
            "export": 4 * matrix,
        }
        return self._sampler.requirements(servers) | Requirements(
            {"vectors": vectors},
            traffic,
            workers * recipe.batch_pieces * piece * MESSAGE_COPIES * -(-slices // servers),
        )

    def train(self, job: TrainingJob) -> Model:
        context = job.context
        settings = self._settings
        recipe = self.recipe
        data = self._data
        corpus = self._sampler.load(replace(job, graph=self._favouring(job.graph)) if job.trial else job)
        store = job.store("vectors")
        assert isinstance(corpus.walker, EdgeWalker)
        start = PropagatedStart(Propagation(corpus.store, store, settings.dim - 1, recipe.first_history), settings.seed)
        known = self.nodes.count - job.warm.matching.counts["new"] if job.warm else 0
        with context.stage("start"):
            self._start(job, start, known)
        share = min(1, recipe.warm_share + 1 - known / self.nodes.count)
        part = {"whole": 1, "trial": recipe.trial_share, "release": 1 - recipe.trial_share}[job.phase]
        pieces = math.ceil(self._pieces * share * part)
        seed = settings.seed ^ bool(job.trial)
        last_rate_share = recipe.trial_last_rate if job.phase == "trial" else 0
        rate = settings.learning_rate or recipe.rate
        derive = partial(RankingSchedule.derive, recipe, self._pieces, rate, seed, last_rate_share=last_rate_share)
        walker = replace(corpus.walker, seed=seed)
        make_lane = partial(RankingLane, graph=corpus.store, walker=walker, targets=data.targets, pieces=pieces)
        workers = partial(context.workers, store)
        rounds = Rounds(context.link, store, RankingWork(context.link), job.checkpoints, workers, trial=job.trial)
        with context.stage("train", job.gauge_of(rounds)):
            figures = rounds.train(pieces * recipe.piece_tokens, derive, make_lane)
            if job.phase == "trial":
                clear_edgeless(job.graph, context.link, store)
        figures |= {"slices": job.requirements.stores["vectors"].partitions, "two_sided": self.graph.two_sided}
        return Model(
            embeddings(data, job.graph, context.link, store, settings.popularity, recipe, job.features),
            state(self.nodes, context.link, store),
            "dot",
            TrainingFigures(**figures, **({"share_of_cold": round(share, 4)} if known else {})),
            roles(data),
            start="warm" if known else "cold",
            cuts=(settings.dim - 1,),
            store=store,
        )

    def _favouring(self, graph: Graph) -> Graph:
        """The rows that the trial lacked are drawn more often. Such a graph is weighted, and so the larger one."""
        sizes = replace(graph.sizes, heaviest=min(graph.sizes.heaviest * self.recipe.held_weight, sys.float_info.max))
        return replace(graph, linker=replace(graph.linker, held_weight=self.recipe.held_weight), sizes=sizes)

    def _start(self, job: TrainingJob, start: PropagatedStart, known: int) -> None:
        """Fill the slices, unless a checkpoint will. So many nodes are `known` to the previous run."""
        context = job.context
        sweep = TaskSweep.for_steps(context.link, context.tier, start.rows, context.workers)
        if job.checkpoints.load():
            return
        if job.trial:
            start.from_known(sweep, self.recipe.warm_pull)
        elif job.warm and known:
            load_directions(job.warm.matching, context.link, start.rows.store)
            start.from_known(sweep, self.recipe.warm_pull)
        else:
            sides = self._data.targets.holds if self.graph.two_sided else None
            start.from_random(sweep, self.recipe.propagation_steps, sides)
