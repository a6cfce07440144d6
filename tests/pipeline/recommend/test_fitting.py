import numpy as np
import pandas as pd

from psembed.pipeline.ranges.workers import WITH_GRAPH, Census
from psembed.pipeline.recommend import Features, Log, Recipe
from psembed.pipeline.recommend.fitting import Question, RankerTrial, scores_of
from psembed.pipeline.recommend.histories import LogSurvey
from psembed.pipeline.recommend.spark import choose, earlier_questions
from psembed.pipeline.recommend.targets import ProfileLayout, SideBuilder
from tests.pipeline.recommend.logs import rows_of_log, workers_of


def test_a_small_log_is_also_fitted_on_earlier_spans_which_see_no_later_event():
    random = np.random.default_rng(0)
    events = pd.DataFrame({"src": 200 + random.integers(60, size=3000), "dst": random.integers(200, size=3000)})
    events["time"] = 1.7e9 + np.arange(3000)
    workers = workers_of(events)
    survey = LogSurvey.of(workers, Log("two-sided"))
    events["held_out"] = events.time > choose(workers, survey, 0).time
    (question,) = earlier_questions(survey)
    rows = rows_of_log(events)
    seen, asked = (rows["time"].to_numpy()[rule(rows)] for rule in (question.seen, question.asked))
    assert seen.max() < asked.min()
    assert asked.max() < events.time[events.held_out].min()
    assert len(seen) + len(asked) == 2 * (~events.held_out).sum()

    workers = workers_of(events)
    builder = SideBuilder(Recipe(), survey.log, Census.of(workers))
    vectors = random.normal(size=(260, 4))
    last, earlier = (
        RankerTrial.of(workers, builder, ProfileLayout((4,)), lambda _, places: [vectors[places]], WITH_GRAPH, 0, each)
        for each in (Question(), question)
    )
    assert last.fit(0).network is None
    network, cases = last.fit(0, earlier=[earlier])
    assert cases > 60
    weights = network.layers[0][0]
    assert weights.any()
    assert not weights[Features(survey.log).of_vectors].any()


def test_the_ranker_is_as_good_as_the_baselines_for_visitors_with_one_or_two_clicks():
    """Each next click is one of five items that follow the last, or else any item."""
    random = np.random.default_rng(0)
    clicks = [random.integers(400, size=6000)]
    for _ in range(3):
        following = (clicks[-1] * 7 + random.integers(5, size=6000)) % 400
        clicks.append(np.where(random.random(6000) < 0.7, following, random.integers(400, size=6000)))
    events = pd.DataFrame({"src": 400 + np.arange(6000).repeat(4), "dst": np.column_stack(clicks).ravel()})
    events = events.assign(time=1.7e9 + events.index, held_out=events.src >= 4400)
    events = events[events.index % 4 <= 1 + events.src % 3]
    workers = workers_of(events)
    log = LogSurvey.of(workers, Log("two-sided")).log
    builder = SideBuilder(Recipe(), log, Census.of(workers))
    trial = RankerTrial.of(
        workers, builder, ProfileLayout((4,)), lambda _, places: [np.zeros((len(places), 4))], WITH_GRAPH, 0, Question()
    )
    cases = trial.cases.tested.attainable(False)
    found = scores_of(trial.picks(trial.fit(0).network, cases, False), cases, 400, 20)
    assert [group.events for group in found.histories] == ["1", "2", "3 to 5"]
    ranker, *baselines = (np.array(scores.by_history) for scores in found.scores.values())
    assert (ranker > 0.6).all()
    assert (ranker >= np.max(baselines, axis=0) - 0.02).all()
