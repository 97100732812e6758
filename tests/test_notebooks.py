"""The notebooks, in a real kernel at their quick size."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))


def tagged(notebook, tag):
    (cell,) = (cell for cell in notebook.cells if tag in cell.metadata.get("tags", ()))
    return cell


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_through_and_shows_its_plots_and_films(path, tmp_path, monkeypatch):
    # Importing EnvPool sets this, and a kernel that inherits it shows no plots.
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, 4)
    tagged(notebook, "parameters").source += "\nQUICK = True"
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    kinds = {kind for x in outputs for kind in x.get("data", ())}
    assert "image/png" in kinds and ("image/gif" in kinds or ".render(" not in path.read_text())


@pytest.mark.parametrize(
    ("installed", "wanted"),
    [(None, "jax"), ("jax-cuda12-plugin", "jax[cuda12]"), ("libtpu", "jax[tpu]")],
)
def test_the_install_cell_keeps_the_plugin_that_it_finds(installed, wanted, monkeypatch):
    (source,) = {tagged(nbformat.read(path, 4), "install").source for path in NOTEBOOKS}
    commands = []
    monkeypatch.setattr(subprocess, "run", lambda command, check: commands.append(command))
    monkeypatch.setattr(metadata, "distributions", lambda name: [name] * (name == installed))
    exec(source.replace('SOURCE = ""', 'SOURCE = "my clone; ls"'), {})
    assert commands == [[sys.executable, "-m", "pip", "install", "-q", "my clone; ls", wanted]]
