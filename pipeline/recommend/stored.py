"""What a run keeps of its ranker (`ranker.json`, which names no node, and the table `targets/`), and opening that.

A ranker of format 1 is fitted again as it is opened, on the edges that its run kept.
"""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from pydantic import FiniteFloat, model_validator

from psembed.errors import require
from psembed.pipeline.ranges import Lists, RowFormat, Rows
from psembed.pipeline.ranges.session import Session
from psembed.pipeline.ranges.workers import Census, Need, Part, Scope, Shared, Workers
from psembed.pipeline.recommend import Features, Log, Recipe, Shape
from psembed.pipeline.recommend.fitting import Question, RankerTrial
from psembed.pipeline.recommend.histories import LogSurvey
from psembed.pipeline.recommend.network import RankerNetwork, fixed_order
from psembed.pipeline.recommend.ranker import Describer, Offer
from psembed.pipeline.recommend.targets import (
    RELATED,
    Leaders,
    ProfileLayout,
    SideBuilder,
    TargetSide,
    counts_of,
    side_sizes,
)
from psembed.runs.graph import EMBEDDINGS, NODES
from psembed.runs.layout import CODES, RANKER
from psembed.runs.manifest import Record
from psembed.runs.reader import RunReader
from psembed.runs.storage import Location

log = logging.getLogger(__name__)

FORMAT = 2
TARGETS = "targets"
TARGET_SCHEMA = pa.schema({"index": pa.int32(), "profile": pa.binary(), "related": pa.binary()})

# Format 1 knew nothing of order, and held out too few edges to learn it from.
_OF_ORDER = r"last|fast|slow|after|before|visits"
_CODE = RowFormat(np.float16, 128)


class _Layer(Record):
    weights: list[list[FiniteFloat]]  # [input][output]
    biases: list[FiniteFloat]


class Versioned(Record):
    format: int

    @classmethod
    def _migrated(cls, file: Location, stored: Any) -> Any:
        version = stored.get("format", FORMAT) if isinstance(stored, dict) else FORMAT
        require(
            version in (1, FORMAT), f"{file} has format {version}, and this psembed reads {FORMAT}; upgrade psembed"
        )
        return stored


class StoredRanker(Versioned):
    recipe: Recipe
    log: Log
    dims: list[int]
    features: list[str]
    low: list[FiniteFloat]
    high: list[FiniteFloat]
    layers: list[_Layer]

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        widths = [len(self.features), *(len(layer.biases) for layer in self.layers)]
        found = [[len(row) for row in layer.weights] for layer in self.layers]
        whole = found == [[outputs] * inputs for inputs, outputs in pairwise(widths)]
        if not (whole and widths[-1] == 1 and len(self.low) == len(self.high) == widths[0]):
            raise ValueError("the sizes of its layers do not agree")
        if self.features != Features(self.log).names:
            raise ValueError(f"its features are not those of format {FORMAT}")
        return self

    @classmethod
    def of(cls, ranker: "Ranker") -> Self:
        network = ranker.network
        return cls(
            format=FORMAT,
            recipe=ranker.recipe,
            log=ranker.log,
            dims=list(ranker.layout.dims),
            features=Features(ranker.log).names,
            low=network.low.tolist(),
            high=network.high.tolist(),
            layers=[_Layer(weights=weights.tolist(), biases=biases.tolist()) for weights, biases in network.layers],
        )

    def opened(self) -> "Ranker":
        layers = [(np.array(layer.weights, np.float32), np.array(layer.biases, np.float32)) for layer in self.layers]
        network = RankerNetwork(np.array(self.low, np.float32), np.array(self.high, np.float32), layers)
        return Ranker(self.recipe, self.log, ProfileLayout(tuple(self.dims)), network)


@dataclass(frozen=True)
class Ranker:
    recipe: Recipe
    log: Log
    layout: ProfileLayout
    network: RankerNetwork

    @classmethod
    def load(cls, file: Location) -> "Ranker":
        return StoredRanker.load(file).opened()


def version_of(file: Location) -> int:
    return Versioned.load(file).format


def target_table(profiles: Rows, related: Rows) -> pa.Table:
    return pa.table([profiles.nodes, profiles.lists.as_bytes(), related.lists.as_bytes()], schema=TARGET_SCHEMA)


def without_nodes(erased: np.ndarray, targets: pa.Table) -> pa.Table:
    """A table of targets in whose related lists these indexes no longer stand."""
    related = Lists.of_bytes(targets["related"], RELATED)
    return targets.set_column(2, "related", related.where(~np.isin(related.values[:, 0], erased)).as_bytes())


class OpenRanker(NamedTuple):
    """A ranker whose targets' side can be looked up in any task."""

    ranker: Ranker
    side: Shared

    @classmethod
    def of(cls, workers: Workers, run: RunReader, census: Census) -> "OpenRanker":
        ranker = Ranker.load(run.table_folder(RANKER))
        records = {"profile": ranker.layout.record, "related": RELATED}

        def read(part: Part) -> list[Rows]:
            table = part.table(TARGETS)
            return [
                Rows(table["index"].to_numpy(), Lists.of_bytes(table[name], kind)) for name, kind in records.items()
            ]

        sizes = side_sizes(census, ranker.log, ranker.recipe, ranker.layout)
        return cls(ranker, workers.share(read, sizes, Need([TARGETS])))

    def leaders(self, workers: Workers, offered: Callable[[Part], np.ndarray], count: int) -> Leaders:
        """The first `count` in each order, among the nodes of each range that are `offered`."""
        side = self.side

        def leading(part: Part) -> Leaders:
            targets = part.indexes[offered(part)]
            firsts, _, profiles = part.scope.open(side)[0].fetch(targets)
            return Leaders.of(targets[firsts > 0], counts_of(profiles)[firsts[firsts > 0]]).cut(count)

        return workers.fold(leading, lambda one, other: one.plus(other).cut(count), Need([NODES]))

    def offer(self, allowed: np.ndarray, leaders: Leaders, narrow: bool = False) -> Offer:
        new = leaders.new(self.ranker.recipe.newest) if self.ranker.log.content else leaders.targets[:0]
        return Offer(allowed, leaders.popular(len(leaders.targets)), new, narrow)

    def describer(self, scope: Scope, offer: Offer) -> Describer:
        ranker = self.ranker
        return Describer(ranker.recipe, ranker.log, ranker.layout, TargetSide(*scope.open(self.side)), offer)


class _First(Versioned):
    shape: Shape


def open_ranker(session: Session, workers: Workers, run: RunReader, census: Census) -> OpenRanker | None:
    """The `workers` have the run's graph."""
    if not run.manifest.holds(RANKER):
        return None
    if version_of(run.table_folder(RANKER)) == FORMAT:
        return OpenRanker.of(workers, run, census)
    log.info("%s has a ranker of format 1, which is fitted again each time it is opened, until a refresh", run.name)
    coded = run.manifest.holds(CODES)
    column = run.pair[1]
    need = Need((NODES, EMBEDDINGS), {CODES: workers.indexed(session.stored(run, CODES))} if coded else {})

    def spaces(part: Part, positions: np.ndarray) -> list[np.ndarray]:
        directions = part.vectors(column)[:, :-1]
        if not coded:
            return [directions[positions]]
        given = part.given[CODES]
        codes = np.zeros((len(directions), _CODE.width), np.float32)
        codes[np.searchsorted(part.indexes, given["index"].to_numpy())] = Lists.of_bytes(given["content"], _CODE).values
        return [directions[positions], codes[positions]]

    layout = ProfileLayout((run.dim - 1, _CODE.width)[: 1 + coded])
    known = Log(_First.load(run.table_folder(RANKER)).shape, content=coded)
    builder = SideBuilder(Recipe(), LogSurvey.of(workers, known).log, census)
    features = Features(builder.log)
    ignored = [
        number for number, name in enumerate(features.names) if re.search(_OF_ORDER, name) and builder.log.two_sided
    ]
    trial = RankerTrial.of(workers, builder, layout, spaces, need, 0, Question(tested_share=0))
    network = trial.fit(0, ignored=ignored).network or fixed_order(features)
    side = builder.shared(workers, layout, spaces, need)
    return OpenRanker(Ranker(builder.recipe, builder.log, layout, network), side)
