import os
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from tests.report.canned import search, typical, write

NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "report.ipynb"


def test_the_notebook_tells_the_reports_story(tmp_path, monkeypatch):
    unknown = search("x", "kill", ["untested"])
    files = [write(tmp_path / f"run {n}.jsonl", typical(slowdown=n) + unknown) for n in (1, 2)]
    monkeypatch.setenv("DURABENCH_RESULTS", os.pathsep.join(map(str, files)))
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    NotebookClient(notebook, timeout=120, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", [])]
    text = "".join(data.get("text/markdown", "") for data in shown)
    assert "durabench.save(state, path)" in text
    assert "2.00x (1.94 to 2.06)" in text
    assert "## Unknown, and what would settle it" in text
    assert sum("image/svg+xml" in data for data in shown) == 6
