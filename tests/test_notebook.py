import nbformat
import pytest
from nbclient import NotebookClient

from tests.outputs import ROOT

CHECKS = """
assert picks["name"].str.startswith("garden").mean() > 0.5
assert for_visitor["name"].str.startswith("music").mean() > 0.5
assert len(vectors) >= len(products) + purchases.customer.nunique() and len(new) == 6
"""


@pytest.mark.slow
def test_the_notebook_starts_spark_shows_progress_and_ends_in_a_plot(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    notebook = nbformat.read(ROOT / "examples/recommendations.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(CHECKS))
    NotebookClient(notebook, timeout=500, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    assert "train: done" in printed
    assert "recall@20" in printed
    assert "image/png" in outputs[-1]["data"]
