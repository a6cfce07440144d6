"""Fits the ranker on the held-out events of some sources, and scores it on those of the others, beside the baselines.

The run's report and `evaluate` both score here. Recall and NDCG follow the LightGCN paper.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from psembed.pipeline.ranges import Lists
from psembed.pipeline.ranges.workers import WITH_GRAPH, WITH_VECTORS, Need, Part, Scope, Workers
from psembed.pipeline.recommend import COUNTS, MANY_REPEATS, Features, Log
from psembed.pipeline.recommend.histories import (
    FIRST_KIND,
    FRESH,
    IS_CONTEXT,
    IS_INBOUND,
    IS_TARGET,
    SLOW,
    Events,
    Histories,
    LogSurvey,
    draws,
    roles_of,
    rows_of,
)
from psembed.pipeline.recommend.network import Examples, RankerNetwork, fit, fixed_order
from psembed.pipeline.recommend.ranker import SOURCES_AT_ONCE, Described, Describer, Offer, best
from psembed.pipeline.recommend.search import EVERY_NODE, Index, Picks, Vectors, in_order, no_keys, sorted_lists
from psembed.pipeline.recommend.targets import SOURCES, Leaders, ProfileLayout, SideBuilder, Spaces, TargetSide
from psembed.psserver.arrays import unit_rows
from psembed.runs.report import (
    HistoryGroup,
    MethodScores,
    PastEvent,
    RankerFigures,
    RankingScores,
    ShownPick,
    ShownSource,
)
from psembed.runs.storage import in_threads
from psembed.spark_jobs.graph import HoldOutRule

TOP = 20  # of the report's figures
TESTED_SHARE = 0.2  # of the sources that have a held-out event
MOST_CASES = 24_000  # to fit on
ENOUGH_CASES = 6000  # below which earlier spans of time give more
FEWEST_CASES = 60  # with a wanted target among their candidates, that a network is fitted on
SHORTENED_SHARE, LONGEST_SHORTENED = 0.2, 4  # of the cases, whose histories are cut to so many events
ALWAYS_KEPT = 16  # of a case's candidates by the fixed order; the n-th of the rest has the chance of this over n
OWN_CHANCE = 0.25  # at least, for a source's own targets

MOST_SOURCES = 5000
MOST_PICKS = 500_000  # of one method; so a long list makes the sample smaller
LONGEST_HISTORY = 20_000  # events, beyond which a source is taken for a robot, and is not sampled
# The plain cosine has 0.5, and found a fifth less on validation edges of Gowalla and MovieTweetings.
KNN_DISCOUNT = 0.25

SHOWN_SOURCES = 6
SHOWN_EVENTS = 5
SHOWN_PICKS = 5


def is_held_out(rows: pa.Table) -> np.ndarray:
    return rows["held_out"].to_numpy()


def is_trained_on(rows: pa.Table) -> np.ndarray:
    return ~is_held_out(rows)


class Question(NamedTuple):
    """Which rows the ranker is asked to find, and from which."""

    asked: HoldOutRule = is_held_out
    seen: HoldOutRule = is_trained_on
    tested_share: float = TESTED_SHARE


class Cases(NamedTuple):
    """Some sources, with what is known of them, and the distinct targets that they went on to take."""

    draws: np.ndarray  # by which the lowest are sampled
    histories: Histories
    wanted: Lists

    def plus(self, other: "Cases") -> "Cases":
        histories = Histories.joined([self.histories, other.histories])
        return Cases(np.concatenate([self.draws, other.draws]), histories, Lists.joined([self.wanted, other.wanted]))

    def take(self, numbers: np.ndarray) -> "Cases":
        return Cases(self.draws[numbers], self.histories.take(numbers), self.wanted.take(numbers))

    def lowest(self, count: int) -> "Cases":
        return self.take(np.argsort(self.draws, kind="stable")[:count])

    def wanting(self, kept: np.ndarray) -> "Cases":
        """With only some of the wanted targets, and the sources that still have one."""
        wanted = self.wanted.where(kept)
        return self._replace(wanted=wanted).take(np.flatnonzero(wanted.sizes))

    def attainable(self, repeats: bool) -> "Cases":
        return self.wanting(~are_in(self.wanted, self.histories.barred(repeats)))

    @property
    def size(self) -> int:
        return len(self.draws)


class HeldCases(NamedTuple):
    fitted: Cases
    tested: Cases
    pairs: int  # that are held out

    def plus(self, other: "HeldCases") -> "HeldCases":
        return HeldCases(self.fitted.plus(other.fitted), self.tested.plus(other.tested), self.pairs + other.pairs).cut()

    def cut(self) -> "HeldCases":
        return HeldCases(self.fitted.lowest(MOST_CASES), self.tested.lowest(sample_size(TOP)), self.pairs)


def held_cases(part: Part, log: Log, question: Question, seed: int) -> HeldCases:
    """A source none of whose events is seen, as a new visitor, is asked for its last visit, given the others."""
    held = part.rows.filter(question.asked(part.rows))
    once = held.filter(pc.invert(held["mirror"]))
    pairs = len(np.unique(once["src"].to_numpy().astype(np.int64) << 32 | once["dst"].to_numpy()))
    sources = np.unique((held if log.shape == "undirected" else once)["src"].to_numpy())
    sources = np.sort(sources[np.argsort(draws(sources, seed=seed))[: 2 * MOST_CASES]])
    rows, owners = rows_of(part.rows, sources)
    events = Events.own(rows, owners, log)
    marked, seen = question.asked(rows), question.seen(rows)
    roles = roles_of(events.kind, log)
    wanted = marked & (roles == IS_TARGET)
    telling = roles <= IS_CONTEXT
    last = np.full(len(sources), -np.inf)
    np.maximum.at(last, owners[wanted], events.time[wanted])
    is_new = np.bincount(owners, seen & telling, len(sources)) == 0
    known = seen | (marked & is_new[owners] & (events.time < last[owners]))
    lists = distinct(owners[wanted & ~known], events.target[wanted & ~known], len(sources))
    usable = (np.bincount(owners, known & telling, len(sources)) > 0) & (lists.sizes > 0)
    usable &= np.bincount(owners, minlength=len(sources)) <= LONGEST_HISTORY
    cases = Cases(draws(sources, seed=seed), Histories.of(sources, events.where(known), log), lists)
    is_tested = draws(sources, seed=seed + 1) < question.tested_share
    return HeldCases(
        cases.take(np.flatnonzero(usable & ~is_tested)), cases.take(np.flatnonzero(usable & is_tested)), pairs
    ).cut()


def examples_of(describer: Describer, cases: Cases, unlaunched: float, seed: int, threads: int) -> list[Examples]:
    """Some histories are cut short, since the sources that come to be served include visitors with a click or two.

    A candidate with no source stands for so many more that are `unlaunched`: that have features, and never an event.
    """
    repeats = describer.log.repeats > 0
    prior = fixed_order(describer.features)
    cases = cases.attainable(repeats)
    barred = cases.histories.barred(repeats)
    histories = cases.histories
    wanted = cases.wanted
    random = np.random.default_rng(seed)
    count = min(cases.size, int(SHORTENED_SHARE * MOST_CASES), int(SHORTENED_SHARE * 1.5 * cases.size))
    short = random.permutation(np.flatnonzero(histories.targets.sizes > 1))[:count]
    cut = histories.take(short)
    lengths = (LONGEST_SHORTENED + 1) ** random.random(len(short))
    cut = cut.where(cut.targets.positions + 1 <= lengths[cut.targets.owners])._replace(
        sources=np.full(len(short), -1, np.int32)
    )
    histories = Histories.joined([histories, cut])
    barred, wanted = (Lists.joined([lists, lists.take(short)]) for lists in (barred, wanted))

    def batch(first: int) -> Examples:
        stop = first + SOURCES_AT_ONCE
        described = describer(histories.part(first, stop), barred.part(first, stop), TOP)
        found = described.candidates.lists
        owners = found.owners
        hits = are_in(found, wanted.part(first, stop))
        ranks = np.empty(len(owners))
        ranks[np.argsort(owners * 1e4 - prior(described.features))] = found.positions + 1
        chances = np.maximum(ALWAYS_KEPT / ranks, np.maximum(hits, OWN_CHANCE * (described.candidates.own >= 0))).clip(
            0, 1
        )
        useful = np.bincount(owners, hits, len(found.sizes)) > 0
        kept = useful[owners] & (np.random.default_rng([seed, first]).random(len(owners)) < chances)
        features = Lists.sized(found.where(kept).sizes[useful], described.features[kept])
        is_new = describer.counts(found.values[kept])[:, SOURCES] == 0
        return Examples(features, hits[kept], np.log((1 + unlaunched * is_new) / chances[kept], dtype=np.float32))

    return in_threads(batch, range(0, max(1, len(histories.sources)), SOURCES_AT_ONCE), threads)


class FittedRanker(NamedTuple):
    network: RankerNetwork | None  # None if there were too few cases
    cases: int  # that it was fitted on


@dataclass(frozen=True)
class RankerTrial:
    """The targets' side without the held-out events, and a sample of the sources that have some."""

    workers: Workers
    log: Log
    cases: HeldCases
    leaders: Leaders
    describer: Callable[[Scope], Describer]

    @classmethod
    def of(
        cls,
        workers: Workers,
        builder: SideBuilder,
        layout: ProfileLayout,
        spaces: Spaces,
        with_spaces: Need,
        seed: int,
        question: Question,
    ) -> "RankerTrial":
        recipe = builder.recipe
        log = builder.log
        if log.clock:  # the present is where the hold-out begins
            then = LogSurvey.of(workers, log, question.seen).log
            log = replace(log, now=then.now, usual_age=then.usual_age, recent=then.recent) if then.clock else log
        builder = replace(builder, log=log, seen=question.seen)
        cases = workers.fold(lambda part: held_cases(part, log, question, seed), HeldCases.plus, WITH_GRAPH)
        leaders = builder.leaders(workers, builder.are_targets)
        side = builder.shared(workers, layout, spaces, with_spaces)
        known = leaders if log.content else leaders.where(leaders.sources > 0)
        offer = Offer(EVERY_NODE, known.popular(recipe.searched), known.new(recipe.newest * log.content))

        def describer(scope: Scope) -> Describer:
            return Describer(recipe, log, layout, TargetSide(*scope.open(side)), offer)

        return cls(workers, log, cases, known, describer)

    def fit(
        self, seed: int, edgeless: int = 0, ignored: Sequence[int] = (), earlier: Iterable["RankerTrial"] = ()
    ) -> FittedRanker:
        """So many `edgeless` targets have features, and are not in the graph. Some features may be `ignored`.

        A few cases from one span of time teach that span's hits, so then those of `earlier` trials are added. Those
        have no vectors, and all cases then do without them, or the network would tell the last span by its vectors.
        """
        trials = [self, *(earlier if self.cases.fitted.size < ENOUGH_CASES else ())]
        sets = [(trial.describer, trial.cases.fitted) for trial in trials if trial.cases.fitted.size]
        unlaunched = edgeless / max(1, int((self.leaders.sources == 0).sum()))
        unused = [*ignored, *(Features(self.log).of_vectors if len(sets) > 1 else ())]
        if sum(cases.size for _, cases in sets) < FEWEST_CASES:
            return FittedRanker(None, 0)

        def work(scope: Scope) -> FittedRanker:
            parts = (examples_of(describer(scope), cases, unlaunched, seed, scope.threads) for describer, cases in sets)
            examples = Examples.joined([*chain(*parts)])
            if examples.size < FEWEST_CASES:
                return FittedRanker(None, 0)
            examples.features.values[:, unused] = 0
            return FittedRanker(fit(examples, seed, scope.threads), examples.size)

        return self.workers.once(work)

    def picks(self, network: RankerNetwork, cases: Cases, repeats: bool) -> dict[str, Lists]:
        describer = self.describer
        leaders = self.leaders
        return self.workers.once(
            lambda scope: picks_by_paths(describer(scope), network, leaders, cases, TOP, repeats, scope.threads)
        )


def distinct(owners: np.ndarray, targets: np.ndarray, count: int) -> Lists:
    pairs = np.unique(owners.astype(np.int64) << 32 | targets)
    return Lists.sized(np.bincount(pairs >> 32, minlength=count), pairs.astype(np.int32))


def are_in(lists: Lists, others: Lists) -> np.ndarray:
    """For each value, whether the same list of the others has it."""
    keys = lists.owners << 32 | lists.values
    known = np.sort(others.owners << 32 | others.values)
    return np.append(known, -1)[np.searchsorted(known, keys)] == keys


def sample_size(top: int) -> int:
    return min(MOST_SOURCES, max(1, MOST_PICKS // top))


def picks_by_paths(
    describer: Describer,
    network: RankerNetwork | None,
    leaders: Leaders,
    cases: Cases,
    top: int,
    repeats: bool,
    threads: int,
) -> dict[str, Lists]:
    """Those of the ranker, if there is a `network`, and of each baseline that suits the log."""
    log = describer.log
    histories = cases.histories
    barred = cases.histories.barred(repeats)
    scorers: dict[str, Callable[[Describer, Described], np.ndarray]] = {}
    if network:
        scorers["ranker"] = lambda _, described: network(described.features)
    scorers |= {"item_knn": _item_knn} if log.two_sided else {"adamic_adar": _adamic_adar}
    if repeats or "context" in log.roles:
        scorers["own_history"] = _own_history

    def batch(first: int) -> list[Lists]:
        stop = first + SOURCES_AT_ONCE
        described = describer(histories.part(first, stop), barred.part(first, stop), top)
        return [best(described.candidates.lists, score(describer, described), top).lists for score in scorers.values()]

    parts = in_threads(batch, range(0, cases.size, SOURCES_AT_ONCE), threads)
    picks = {name: Lists.joined(lists) for name, lists in zip(scorers, zip(*parts, strict=True), strict=True)}
    for name, lately in {"popularity": False, "recent_popularity": True}.items():
        if log.clock or not lately:
            picks[name] = in_order(leaders.popular(len(leaders.targets), lately), sorted_lists(barred), top).lists
    return picks


def _path(describer: Describer, described: Described, weight: str, emphasis: str) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(described.candidates.paths[:, describer.features.paths.index((weight, emphasis))])


def _item_knn(describer: Describer, described: Described) -> np.ndarray:
    """The sum over a source's targets i of shared sources / (degree(i) ** 0.75 * degree(candidate) ** 0.25)."""
    degrees = np.log(describer.counts(described.candidates.targets)[:, SOURCES].clip(1))
    return (
        _path(describer, described, "share", "root")
        + np.float32(describer.recipe.hub_discount - KNN_DISCOUNT) * degrees
    )


def _adamic_adar(describer: Describer, described: Described) -> np.ndarray:
    return _path(describer, described, "after", "inverse_log")


def _own_history(describer: Describer, described: Described) -> np.ndarray:
    """A source's own targets, and then the popular. A rarer kind of event counts for more, and so does a later one."""
    log = describer.log
    traits = described.tastes.traits
    own = described.candidates.own
    kinds = traits[:, FIRST_KIND:] > 0
    rarity = (kinds * np.float32(4) ** np.arange(kinds.shape[1])).max(axis=1, initial=0)
    worth = rarity * traits[:, FRESH if log.clock else SLOW]
    popular = describer.counts(described.candidates.targets)[:, COUNTS.index("recent" if log.clock else "sources")]
    # Having looked at a rare item says more, but of one basket's items the popular ones are taken again.
    ties = np.where((own >= 0) & ("context" in log.roles), -1e-5, 1e-3) * np.log1p(popular)
    return (np.log(np.append(worth, 0)[own] + 1e-12) + ties).astype(np.float32)


def picks_by_vectors(
    workers: Workers,
    columns: tuple[str, str],
    cosine: bool,
    offered: Callable[[Part], np.ndarray],
    histories: Histories,
    repeats: bool,
    top: int,
) -> Lists:
    """Exactly, in two passes: one fetches the sources' vectors, and the other takes them past every range."""
    wanted, positions = np.unique(histories.sources, return_inverse=True)

    def fetch(part: Part) -> list[np.ndarray]:
        own = np.isin(part.indexes, wanted)
        return [part.vectors(columns[0])[own]] if own.any() else []

    queries = np.concatenate([*chain(*workers.map(fetch, WITH_VECTORS))])[positions]
    queries = unit_rows(queries) if cosine else queries
    barred = sorted_lists(histories.barred(repeats))

    def search(part: Part) -> np.ndarray:
        heaps = no_keys(len(queries), top)
        if len(positions := np.flatnonzero(offered(part))):
            vectors = Vectors.of(part.indexes[positions], part.vectors(columns[1]), positions, cosine)
            Index(vectors).add_best(heaps, queries, barred, threads=part.scope.threads)
        return heaps

    keys = workers.fold(search, lambda *heaps: np.sort(np.hstack(heaps), axis=1)[:, -top:], WITH_VECTORS)
    return Picks.of(keys).lists


ORDER = "ranker", "vectors", "against", "popularity", "recent_popularity", "item_knn", "adamic_adar", "own_history"
HISTORY_LENGTHS = 1, 2, 3, 6, 21, 101  # in events, at which each group of sources begins


def scores_of(picks: Mapping[str, Lists], cases: Cases, candidates: int, top: int) -> RankingScores:
    """Each source has a wanted target. A lead is that of the first method."""
    wanted = cases.wanted
    names = sorted(picks, key=ORDER.index)
    groups = np.searchsorted(HISTORY_LENGTHS, cases.histories.targets.sizes, "right").clip(1) - 1
    used, sizes = np.unique(groups, return_counts=True)
    ideal = np.cumsum(1 / np.log2(np.arange(top) + 2))[np.minimum(wanted.sizes, top) - 1]
    recalls = {}
    scores = {}
    for name in names:
        own = picks[name]
        hits = are_in(picks[name], wanted)
        recalls[name] = found = np.bincount(own.owners, hits, cases.size) / wanted.sizes
        gains = np.bincount(own.owners, hits / np.log2(own.positions + 2), cases.size)
        scores[name] = MethodScores(
            recall=round(found.mean(), 4),
            recall_error=_error(found),
            ndcg=round((gains / ideal).mean(), 4),
            coverage=round(len(np.unique(own.values)) / candidates, 4),
            by_history=(np.bincount(groups, found)[used] / sizes).round(4).tolist(),
        )
        if name != names[0]:
            leads = recalls[names[0]] - found
            scores[name].lead = round(float(leads.mean()), 4)
            scores[name].lead_error = _error(leads)
    histories = [HistoryGroup(events=_span(group), sources=size) for group, size in zip(used, sizes, strict=True)]
    return RankingScores(scores=scores, histories=histories)


def _error(values: np.ndarray) -> float:
    """Of their mean."""
    return round(float(values.std()) / math.sqrt(len(values)), 4)


def _span(group: int) -> str:
    if group + 1 == len(HISTORY_LENGTHS):
        return f"over {HISTORY_LENGTHS[-1] - 1}"
    first = HISTORY_LENGTHS[group]
    last = HISTORY_LENGTHS[group + 1] - 1
    return str(first) if first == last else f"{first} to {last}"


def figures_of(
    trial: RankerTrial, builder: SideBuilder, network: RankerNetwork, columns: tuple[str, str] | None
) -> RankerFigures:
    """`columns` has the sources' and the targets' vectors, if those can be scored."""
    figures = RankerFigures(held_out=trial.cases.pairs, fitted_sources=0, top=TOP)
    candidates = sum(trial.workers.map(lambda part: int(builder.are_targets(part).sum())))
    for repeats in (False, True)[: 1 + (builder.log.repeats >= MANY_REPEATS)]:
        cases = trial.cases.tested.attainable(repeats)
        if not cases.size:
            continue
        picks = trial.picks(network, cases, repeats)
        if columns:
            picks["vectors"] = picks_by_vectors(
                trial.workers, columns, False, builder.are_targets, cases.histories, repeats, TOP
            )
        scores = scores_of(picks, cases, candidates, TOP)
        if repeats:
            figures.with_repeats = scores
        else:
            figures.scores = scores.scores
            figures.histories = scores.histories
            figures.tested_sources = cases.size
            figures.shown = _shown(trial, network, cases.lowest(SHOWN_SOURCES))
    return figures


def _shown(trial: RankerTrial, network: RankerNetwork, cases: Cases) -> list[ShownSource]:
    histories = cases.histories
    describer_in = trial.describer

    def explained(scope: Scope) -> tuple[Picks, np.ndarray, tuple[str, ...]]:
        describer = describer_in(scope)
        described = describer(histories, histories.barred(False), SHOWN_PICKS)
        picks = best(described.candidates.lists, network(described.features), SHOWN_PICKS)
        return picks, describer.reasons(described, picks), describer.log.kinds

    picks, reasons, kinds = trial.workers.once(explained)
    latest = histories.where((histories.targets.positions < SHOWN_EVENTS) & (histories.role != IS_INBOUND))
    wanted = np.concatenate([latest.sources, latest.target, picks.targets, reasons])

    def named(part: Part) -> pa.Table:
        nodes = part.nodes.filter(np.isin(part.indexes, wanted))
        return nodes.select([name for name in ("index", "id", "type") if name in nodes.column_names])

    nodes = {node.pop("index"): node for node in pa.concat_tables(trial.workers.map(named)).to_pylist()}
    shown = [
        ShownSource(**nodes[source], events=size, latest=[], picks=[])
        for source, size in zip(latest.sources, histories.targets.sizes, strict=True)
    ]
    for owner, target, kind in zip(latest.targets.owners, latest.target, latest.kind, strict=True):
        shown[owner].latest.append(PastEvent(**nodes[target], kind=kinds[kind]))
    taken = are_in(picks.lists, cases.wanted)
    for owner, target, reason, hit in zip(picks.lists.owners, picks.targets, reasons, taken, strict=True):
        shown[owner].picks.append(ShownPick(**nodes[target], reasons=[nodes[reason]] if reason >= 0 else [], taken=hit))
    return shown
