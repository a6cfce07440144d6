"""Node classification on public graphs, through the installed command."""

import subprocess

import pytest

from tests.outputs import COMMAND, micro_f1, report


def score(data, name, out, *flags):
    subprocess.run(
        [COMMAND, "run", data / name / "edges.tsv.gz", "--out", out, *flags], check=True, capture_output=True
    )
    found = micro_f1(data, name, out)
    print(name, *flags, "micro-F1", found)
    return found


@pytest.mark.parametrize(
    ("name", "least"),
    [
        pytest.param("cora", 0.81, marks=pytest.mark.slow),  # workers race, so one seed gives 0.817 to 0.827
        pytest.param("blogcatalog", 0.42, marks=pytest.mark.exhaustive),
        pytest.param("ppi", 0.22, marks=pytest.mark.exhaustive),
        pytest.param("github", 0.857, marks=pytest.mark.exhaustive),
    ],
)
def test_default_settings_reach_the_stated_quality_and_traffic(data, tmp_path, name, least):
    assert score(data, name, tmp_path) >= least
    assert report(tmp_path)["stages"]["train"]["bytes"] <= 20 * report(tmp_path)["training"]["tokens"]


@pytest.mark.exhaustive
def test_more_servers_or_workers_keep_the_quality(data, tmp_path):
    usual = score(data, "blogcatalog", tmp_path)
    assert abs(score(data, "blogcatalog", tmp_path, "--servers=4", "--slices=4") - usual) <= 0.01
    for workers in (8, 16):
        assert abs(score(data, "blogcatalog", tmp_path, f"--workers={workers}") - usual) <= 0.01
        assert report(tmp_path)["training"]["peak_sessions"] == workers
