"""The docs against the code."""

import re
from functools import reduce
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_examples_in_the_usage_page_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/usage.md").read_text(), re.DOTALL):
        exec(code, names)
    assert names["run"]["test_return"] > 100
    np.testing.assert_allclose(names["ncs"].get_best_solution(names["state"]), [3, 3], atol=0.1)


def test_each_line_of_algorithm_1_maps_to_a_function_that_exists():
    page = (ROOT / "docs/pe-saerl.md").read_text()
    rows = re.findall(r"^\| ([^|]+) \|.*\| `([\w.]+)` \| `([\w/]+)\.py` \|$", page, re.MULTILINE)
    for _, name, path in rows:
        module = import_module(f"jaxsaerl.{path.replace('/', '.')}")
        assert callable(reduce(getattr, name.split("."), module))
    assert {int(n) for row in rows for n in re.findall(r"\d+", row[0])} == set(range(1, 18))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
