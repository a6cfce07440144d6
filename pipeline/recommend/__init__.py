"""`recommend` and its ranker. This module has what decides the ranker's inputs: its recipe, its log and its features.

A run stores its `Recipe` and its `Log` with its network, so a later change of a default leaves stored rankers as they
are. docs/ranking.md gives the reasons for the numbers.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from psembed.psserver.kernels.simd import LINE
from psembed.runs.manifest import Role, Weighting

Shape = Literal["two-sided", "directed", "undirected"]

LOW_RATING = "low rating"  # the kind of a row that is rated as a dislike
MANY_REPEATS = 0.05  # the share of a log from which its repeats are scored too


@dataclass(frozen=True)
class Recipe:
    # The related lists.
    sampled_sources: int = 300  # of a target, the latest, whose histories are read
    listed_events: int = 1000  # of a source, the latest, that count for the lists
    window: int = 300  # events around a target's own in a history, that are taken together with it
    longest_gap: int = 10  # visits between two events, up to which one comes soon after the other
    related: int = 160  # kept for each target
    hub_discount: float = 0.3  # a related target's weights are divided by this power of its degree

    # A source's candidates.
    followed: int = 300  # distinct targets of a source, the latest, whose related lists are read
    by_paths: int = 160
    by_search: int = 40
    by_popularity: int = 30
    searched: int = 65_536  # targets that the search by vector looks at: the most popular
    few_paths: int = 320  # entries of related lists, below which a source gets that search
    newest: int = 4096  # targets that the search by features looks at: those with the fewest sources
    compared: int = 24  # of a source's latest targets, whose vectors each candidate's is compared with


@dataclass(frozen=True)
class Log:
    """What a run's events say. A kind's number is its position in `kinds`."""

    shape: Shape
    ordered: bool = False  # there are times
    now: float | None = None  # if those are a clock: the present,
    usual_age: float = 1  # the median age of an event, which is the unit of ages,
    recent: float | None = None  # and the time from which the latest tenth of the events came
    kinds: tuple[str, ...] = ("",)
    roles: tuple[Role, ...] = ("target",)
    dislike: float | None = None  # a rating of at most this is of the last kind, which is negative,
    unrated: bool = False  # but for 0, if that means no rating
    usual_weight: float | None = None  # the geometric mean, if weights differ
    repeats: float = 0  # the share of the target events that repeat a pair
    content: bool = False  # nodes have features

    @classmethod
    def of(cls, shape: Shape, weighting: Weighting, content: bool = False) -> "Log":
        """Before its rows have been surveyed."""
        roles: dict[str, Role] = weighting.roles or {"": "target"}
        if weighting.dislike is not None:
            roles = roles | {LOW_RATING: "negative"}
        log = cls(shape, kinds=tuple(roles), roles=tuple(roles.values()), content=content)
        return replace(log, dislike=weighting.dislike, unrated=weighting.unrated)

    def continued(self, later: "Log") -> "Log | None":
        """A later log as a network that was fitted on this one must read it, if it can."""
        if dict(zip(self.kinds, self.roles, strict=True)) != dict(zip(later.kinds, later.roles, strict=True)):
            return None
        repeats = later.repeats or self.repeats if self.repeats or later.repeats >= MANY_REPEATS else 0
        log = replace(later, kinds=self.kinds, roles=self.roles, repeats=repeats)
        return log if (log.shape, Features(log).names) == (self.shape, Features(self).names) else None

    @property
    def clock(self) -> bool:
        return self.now is not None

    @property
    def two_sided(self) -> bool:
        return self.shape == "two-sided"


# The weights of a target j in the related list of a target m. The first four are stored.
#   walk    the chance to go from m to one of its sources, and on to j
#   share   the share of m's sources that have j
#   after   how often j comes soon after m, and
#   before  soon before.
# Where sources are targets too, `after` is 1 if an edge leads from m to j. Where events have kinds and no order, it is
# `share` counting only j's target events, and `before` counts only the target events of both.
WEIGHTS = "walk", "share", "after", "before", "share_squared", "one"
WALK, SHARE, AFTER, BEFORE, SHARE_SQUARED, ONE = range(len(WEIGHTS))

# What a source's events with one target m come to. The first LINE are emphases, by which m's related list counts.
TRAITS = (
    "any",  # 1, unless the source's events speak against m
    "events",
    "last",  # those of the source's latest visit
    "fast",  # halved for each visit back
    "slow",  # less a tenth for each visit back
    "fresh",  # by the clock
    "target",
    "negative",
    "strength",  # by their weights
    "inbound",  # 1 if an edge leads from m to the source
    "root",  # `any`, times the fourth root of m's degree
    "degree",
    "inverse",
    "inverse_log",
    "visits_ago",  # 1 / (1 + the visits since the latest event)
    "time_ago",
    *(f"kind_{number}" for number in range(8)),
)
COUNTED_KINDS = len(TRAITS) - LINE

HALF_LIVES = 1 / 64, 1 / 16, 1 / 4  # of a source's part in a target's popularity, in usual ages
# What is counted of a target. Each source counts once, however many events it has with the target.
COUNTS = (
    "sources",
    "repeaters",
    "last_visits",  # sources whose latest visit has it
    "out_degree",
    "age",  # of its first event
    "recent",  # sources among the latest tenth of the events
    *(f"popularity_{number}" for number in range(len(HALF_LIVES))),
    "negative",
    *(f"kind_{number}" for number in range(COUNTED_KINDS)),
)
SOURCE_FACTS = "targets", "visits", "idle"


class Columns(NamedTuple):
    """Where a kernel finds each feature. A row of features has, in this order: the logarithms of `paths`; for each
    space of vectors, the cosines to the `means` and the two highest to single targets; how far each of all those is
    below the source's best; and the logarithms of `own`, `counts` and `source`.
    """

    paths: np.ndarray  # weight * LINE + emphasis
    means: np.ndarray  # emphases; -1 for the source's own vector
    own: np.ndarray  # positions in TRAITS
    counts: np.ndarray  # in COUNTS
    source: np.ndarray  # in SOURCE_FACTS


@dataclass(frozen=True)
class Features:
    """The features that can tell something in this log."""

    log: Log

    @cached_property
    def emphases(self) -> list[str]:
        log = self.log
        return _those(
            any=True,
            last=log.ordered,
            fast=log.ordered,
            slow=log.ordered,
            target="context" in log.roles,
            negative="negative" in log.roles,
            strength=log.usual_weight is not None,
            inbound=log.shape == "directed",
        )

    @cached_property
    def paths(self) -> list[tuple[str, str]]:
        log = self.log
        onward = log.ordered or not log.two_sided or "context" in log.roles
        weights = _those(walk=True, share=True, after=onward, before=onward and log.shape != "undirected")
        pairs = [(weight, emphasis) for weight in weights for emphasis in self.emphases]
        pairs += [("walk", "root"), ("share", "root"), ("share_squared", "degree"), ("one", "any")]
        return pairs + [("after", "inverse"), ("after", "inverse_log")] * (not log.two_sided)

    @cached_property
    def means(self) -> list[str]:
        return self.emphases + ["self"] * (not self.log.two_sided)

    @cached_property
    def own(self) -> list[str]:
        log = self.log
        if not (log.repeats or "context" in log.roles or log.shape == "directed"):
            return []
        when = _those(events=True, visits_ago=log.ordered, fresh=log.clock, time_ago=log.clock)
        return [*self.emphases, *when, *self._kinds]

    @cached_property
    def counts(self) -> list[str]:
        log = self.log
        counts = _those(sources=True, repeaters=log.repeats > 0, last_visits=log.ordered)
        counts += _those(out_degree=log.shape == "directed", negative="negative" in log.roles, age=log.clock)
        return counts + [name for name in COUNTS if name.startswith("popularity") and log.clock] + self._kinds

    @cached_property
    def source(self) -> list[str]:
        return _those(targets=True, visits=self.log.ordered, idle=self.log.clock)

    @cached_property
    def of_pair(self) -> list[str]:
        spaces = ["vector", "content"][: 1 + self.log.content]
        paths = [f"{weight}*{emphasis}" for weight, emphasis in self.paths]
        return paths + [f"{space}~{other}" for space in spaces for other in (*self.means, "nearest", "second_nearest")]

    @cached_property
    def names(self) -> list[str]:
        return [
            *self.of_pair,
            *(f"{name} below best" for name in self.of_pair),
            *(f"own {name}" for name in self.own),
            *(f"count {name}" for name in self.counts),
            *(f"source {name}" for name in self.source),
        ]

    @property
    def of_vectors(self) -> list[int]:
        """The positions of those that the trained vectors give."""
        return [position for position, name in enumerate(self.names) if name.startswith("vector~")]

    @cached_property
    def columns(self) -> Columns:
        positions = (
            [WEIGHTS.index(weight) * LINE + TRAITS.index(emphasis) for weight, emphasis in self.paths],
            [-1 if name == "self" else TRAITS.index(name) for name in self.means],
            [TRAITS.index(name) for name in self.own],
            [COUNTS.index(name) for name in self.counts],
            [SOURCE_FACTS.index(name) for name in self.source],
        )
        return Columns(*(np.array(each, np.int64) for each in positions))

    @property
    def _kinds(self) -> list[str]:
        count = min(len(self.log.kinds), COUNTED_KINDS)
        return [f"kind_{number}" for number in range(count) if count > 1]


def _those(**wanted: bool) -> list[str]:
    return [name for name, yes in wanted.items() if yes]
