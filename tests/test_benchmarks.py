"""The benchmark's page, and the held-out edges that it scores by."""

import json
import re

import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

from benchmarks.graphs import hold_out, power_law_graph
from benchmarks.page import filled, saved_tables
from benchmarks.suite import FORMAT, ROOT, CannotRunError, Suite, load_results


def test_the_page_shows_the_saved_results():
    text = (ROOT / "docs/performance.md").read_text(encoding="utf-8")
    tables = saved_tables(ROOT / "benchmarks/results")
    assert {*tables, "end"} == set(re.findall(r"<!-- (\S+) -->", text))
    assert filled(text, tables) == text


def test_times_of_two_machines_are_not_compared(tmp_path):
    cases = {tool: {"calibration": [70, 70], "machine": f"that of {tool}"} for tool in ("pecanpy", "psembed")}
    (tmp_path / "speed.json").write_text(json.dumps({"format": FORMAT, "cases": cases}))
    with pytest.raises(SystemExit, match="different machines"):
        saved_tables(tmp_path)


def test_a_case_that_the_machine_cannot_run_keeps_its_saved_result(tmp_path, capsys):
    def dies():
        raise CannotRunError("it needs another processor")

    suite = Suite(tmp_path, tmp_path, tmp_path / "peers.json", quick=True, only="", missing=False)
    suite.measure("peer", lambda: {"seconds": 1})
    suite.measure("peer", dies)
    assert load_results(suite.results)["peer"]["seconds"] == 1
    assert "skipped, as it needs another processor" in capsys.readouterr().err


def test_held_out_edges_are_unseen_and_their_non_edges_are_as_popular():
    graph = power_law_graph(3000, 12000)
    kept, held_out, non_edges = hold_out(graph)
    assert len(held_out) == len(graph.edges) // 10 == len(graph.edges) - len(kept.edges)
    assert not kept.adjacency()[*held_out.T].any()
    assert not graph.adjacency()[*non_edges.T].any()
    assert connected_components(kept.adjacency())[0] == connected_components(graph.adjacency())[0]
    popularity = np.log(np.bincount(kept.edges.ravel()))
    assert popularity[non_edges].mean() == pytest.approx(popularity[held_out].mean(), rel=0.1)
