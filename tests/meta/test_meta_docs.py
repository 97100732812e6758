"""The pages on meta-RL, against the code."""

import re
from pathlib import Path

import pytest

import jaxsaerl

ROOT = Path(__file__).parents[2]


def page(name):
    return (ROOT / "docs" / name).read_text()


@pytest.mark.slow
def test_the_examples_run(navigation_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    Path("runs/nav").symlink_to(navigation_run)
    printed = []
    names = {"print": lambda returns, *_: printed.append(returns)}
    for code in re.findall(r"```python\n(.*?)```", page("esnps.md") + page("meta-rl.md"), re.S):
        assert code.count("\n") <= 30
        exec(code, names)
    assert [returns[-1] > returns[0] for returns in printed] == [True] * 3
    assert names["action"].shape == (2,)
    assert names["push"] == pytest.approx(
        0.7, abs=0.1
    )  # A speed of 0.5 takes a quarter of the mass.


def test_each_equations_function_is_public():
    names = re.findall(r"`js\.(\w+)\.(\w+)`", page("esnps.md"))
    assert len(names) > 10
    assert all(name in getattr(jaxsaerl, module).__all__ for module, name in names)
