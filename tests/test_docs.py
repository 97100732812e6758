"""The docs against the code."""

import re
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


# Each example's least `result`. Doing nothing scores about 10 on CartPole, -45 on the function,
# and -23 on the tank.
EXAMPLES = {
    "A Gymnasium environment": -3,
    "A Flax policy": 200,
    "A surrogate": 200,
    "Any function": -0.1,
    "A trained policy": 475,
}


def examples(page):
    sections = re.split(r"^## ", (ROOT / "docs" / page).read_text(), flags=re.MULTILINE)
    found = (
        (s.partition("\n")[0], re.search(r"```python\n(.*?)```", s, re.DOTALL)) for s in sections
    )
    return {title: code[1] for title, code in found if code}


@pytest.mark.parametrize("title", examples("your-own.md"))
def test_an_example_of_your_own_parts_is_short_and_learns(title, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, names = examples("your-own.md")[title], {"__name__": "example"}
    assert code.count("\n") <= 30
    exec(code, names)
    assert names["result"] >= EXAMPLES[title]


def test_the_example_in_the_usage_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(examples("usage.md")["From Python"], names := {})
    assert names["run"]["test_return"] > 100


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
