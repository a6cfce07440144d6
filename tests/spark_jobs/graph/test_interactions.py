"""Which graphs have two sides, which nodes are targets, and what an interaction weighs."""

import pytest

from psembed.learning.ranking.recipe import RankingRecipe
from psembed.spark_jobs.graph.interactions import Interactions, counting_zeros
from psembed.spark_jobs.sources.edges import read_edges
from psembed.spark_jobs.sources.settings import SourceSettings

pytestmark = pytest.mark.slow


@pytest.fixture
def prepare(spark):
    made = []

    def make(rows, columns="src string, dst string", directed=False):
        table = read_edges(spark, spark.createDataFrame(rows, columns), SourceSettings())
        data = Interactions.of(counting_zeros(table), directed, "sum", RankingRecipe())
        made.extend([table, data.graph])
        return data, {
            row.id: row for row in data.graph.nodes.table.select(*data.graph.nodes.key_columns, "*").collect()
        }

    yield make
    for each in made:
        each.release()


def test_weights_are_tempered_and_decay_and_a_loop_makes_no_second_side(prepare):
    rows = [("a", "x", 16.0, 100), ("b", "y", 0.0, 100), ("b", "z", 4.0, 0), ("b", "b", 4.0, 0)]
    data, nodes = prepare(rows, "src string, dst string, weight double, time long")
    assert (data.two_sided, data.sides_are_types, data.targets.counts.tolist()) == (True, False, [3])
    assert [nodes[name].visits for name in "xyz"] == pytest.approx([4, 2, 2 / 2**4])
    assert data.mean_weight == pytest.approx((4 + 2 + 2 / 2**4) / 3)


def test_the_targets_of_a_directed_graph_are_the_first_of_each_type(prepare):
    rows = [("a", "b", "user", "user"), ("b", "x", "user", "item"), ("c", "x", "user", "item")]
    data, nodes = prepare(rows, "src string, dst string, src_type string, dst_type string", directed=True)
    assert not data.two_sided
    assert {name for name, node in nodes.items() if data.targets.holds(node["index"])} == {"b", "x"}
