"""Recall, NDCG, coverage and leads against a worked case and an independent scorer, and the baselines against NumPy."""

import runpy

import numpy as np
import pandas as pd
import pytest

from psembed.pipeline.ranges import Lists
from psembed.pipeline.recommend import Log
from psembed.pipeline.recommend.fitting import Cases, picks_by_paths, scores_of
from psembed.pipeline.recommend.histories import Events, Histories
from psembed.pipeline.recommend.targets import Leaders
from psembed.runs.report import verdict
from tests.pipeline.recommend.logs import describer_of, histories_of
from tests.pipeline.recommend.test_kernels import A_BYTE, ITEMS, SHOP, USERS, VECTORS, dense, shop


def lists(rows):
    return Lists.sized([len(row) for row in rows], np.array([value for row in rows for value in row], np.int32))


def cases(wanted, lengths):
    owners = np.arange(len(wanted)).repeat(lengths)
    events = Events(owners, np.arange(len(owners)) + 100, *np.zeros((3, len(owners)), np.int8))
    return Cases(np.zeros(len(wanted)), Histories.of(np.arange(len(wanted)), events, Log("two-sided")), lists(wanted))


def test_a_worked_case():
    """The first source has 2 test edges and finds one, at rank 2. The second has 5 and finds ranks 1 and 3."""
    picks = {"popularity": lists([[0], [], [5]]), "ranker": lists([[7, 8, 9], [7, 8, 4], [9]])}
    found = scores_of(picks, cases([[0, 8], [1, 2, 3, 4, 7], [5]], [1, 30, 1]), candidates=10, top=3)
    ranker, popular = found.scores.values()
    assert ranker.recall == 0.3  # (1/2 + 2/5 + 0) / 3
    assert ranker.recall_error == 0.1247  # the root of (0.04 + 0.01 + 0.09) / 9
    assert ranker.ndcg == 0.3636  # (0.6309 / 1.6309 + 1.5 / 2.1309 + 0) / 3
    assert ranker.coverage == 0.4
    assert [(group.events, group.sources) for group in found.histories] == [("1", 2), ("21 to 100", 1)]
    assert ranker.by_history == [0.25, 0.4]
    assert verdict(popular.lead, popular.lead_error) == "-0.2000 ± 0.3399, a tie"  # of 0, 0.4 and -1


@pytest.mark.parametrize("top", [1, 5, 20])
def test_recall_and_ndcg_agree_with_the_scorer_of_the_public_splits(data, top):
    score, rng = runpy.run_path(data.parent / "tools/score_top.py")["score"], np.random.default_rng(top)
    wanted = rng.random((200, 60)) < rng.random((200, 1)) ** 2
    wanted[:, 0] = True
    picks = lists([rng.permutation(60)[: min(top, rng.integers(2 * top))] for _ in wanted])  # some are short, or empty
    recommended = pd.DataFrame({"src": picks.owners, "rank": picks.positions + 1, "dst": picks.values})
    expected = score(recommended, pd.DataFrame(np.argwhere(wanted), columns=["src", "dst"]), top)
    found = scores_of({"ranker": picks}, cases([np.flatnonzero(row) for row in wanted], 1), 60, top).scores["ranker"]
    assert (found.recall, found.ndcg) == (expected["recall"], expected["ndcg"])


def test_the_baselines():
    events = shop(0)
    describer = describer_of(events, SHOP, VECTORS)
    histories = histories_of(events, ITEMS + np.arange(USERS), describer.log)
    leaders = Leaders.of(np.arange(ITEMS), describer.counts(np.arange(ITEMS)))
    picks = picks_by_paths(describer, None, leaders, Cases(np.zeros(USERS), histories, histories.targets), 3, False, 1)
    has = dense(events, events.event != "hide")
    degrees = has.sum(axis=0).clip(1)
    expected = {
        "item_knn": has @ (has.T @ has * (1 - np.eye(ITEMS)) / degrees[:, None] ** 0.75 / degrees**0.25),
        "popularity": has.sum(axis=0) + 0 * has,
        "recent_popularity": dense(events, (events.event != "hide") & (events.time >= describer.log.recent)).sum(0)
        + 0 * has,
        "own_history": dense(
            events, (events.event == "view") / (1 + 16 * (describer.log.now - events.time) / describer.log.usual_age)
        ),
    }
    assert picks.keys() == expected.keys()
    for name, scores in expected.items():
        scores = np.where(dense(events, events.event != "view"), -1, scores)[ITEMS:]
        found = scores[picks[name].owners, picks[name].values].reshape(USERS, 3)
        np.testing.assert_allclose(
            found, -np.sort(-scores)[:, :3], rtol=2 * A_BYTE * (name == "item_knn") + 1e-6, err_msg=name
        )


def test_own_history_offers_the_popular_items_of_a_basket_first():
    events = shop(0).drop_duplicates(["src", "dst"])[["src", "dst"]]
    describer = describer_of(events, Log("two-sided"), VECTORS)
    histories = histories_of(events, ITEMS + np.arange(USERS), describer.log)
    leaders = Leaders.of(np.arange(ITEMS), describer.counts(np.arange(ITEMS)))
    picks = picks_by_paths(describer, None, leaders, Cases(np.zeros(USERS), histories, histories.targets), 1, True, 1)
    buyers = events.groupby("dst").size()
    expected = events.dst.map(buyers).groupby(events.src).max()
    assert buyers[picks["own_history"].values].tolist() == expected.tolist()
