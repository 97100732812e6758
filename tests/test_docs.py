"""The docs against the code."""

import ast
import re
import runpy
import shlex
from pathlib import Path
from unittest.mock import Mock

import pytest

import jaxsaerl
from jaxsaerl.cli.main import main
from jaxsaerl.cli.options import CommandParser
from jaxsaerl.runs import launch

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))]


# Each example's least `result`. Doing nothing scores about 10 on CartPole, -45 on the function,
# and -23 on the tank.
EXAMPLES = {
    "A Gymnasium environment": -3,
    "A Flax policy": 200,
    "Your own surrogate": 200,
    "Any function": -0.1,
    "A trained policy": 475,
    "ONNX": 475,
}


def blocks(language, page):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def examples(page):
    sections = re.split(r"^## ", (ROOT / "docs" / page).read_text(), flags=re.MULTILINE)
    found = (
        (s.partition("\n")[0], re.search(r"```python\n(.*?)```", s, re.DOTALL)) for s in sections
    )
    return {title: code[1] for title, code in found if code}


GUIDES = examples("environments.md") | examples("pe-saerl.md") | examples("deploying.md")


@pytest.mark.parametrize("title", sorted(GUIDES.keys() - {"NCS in evosax"}))
def test_an_example_of_your_own_parts_is_short_and_learns(title, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, names = GUIDES[title], {"__name__": "example"}
    assert code.count("\n") <= 30
    exec(code, names)
    assert names["result"] >= EXAMPLES[title]


def test_the_example_in_the_tutorial_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(examples("index.md")["From Python"], names := {})
    assert names["run"]["test_return"] > 100


def test_ncs_works_as_an_evosax_algorithm():
    exec(GUIDES["NCS in evosax"], names := {})
    assert names["best"].tolist() == pytest.approx([3, 3], abs=0.1)


def test_the_reference_has_every_public_name_and_option():
    page = runpy.run_path(str(ROOT / "docs/reference.py"))["on_page_markdown"](
        (ROOT / "docs/reference.md").read_text()
    )
    assert all(f"### {name}\n" in page for name in jaxsaerl.__all__)
    assert "load_policy(path, *, network=None)" in page
    manual = "".join(path.read_text() for path in PAGES[:1] + PAGES[2:])
    options = re.findall(r"`(--[a-z][\w-]*)", manual)
    assert not {name for name in options if name not in page}


def test_the_commands_and_the_study_in_the_docs_are_valid(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.toml").write_text(blocks("toml", ROOT / "docs/studies.md")[0])
    assert len(jaxsaerl.study("mine.toml", dry_run=True)["runs"]) == 4 * 2 * 5
    text = "\n".join(code for page in PAGES for code in blocks("sh", page)).replace("\\\n", "")
    commands = [shlex.split(x) for x in re.findall(r'jaxsaerl (\w[^"#\n>$]*)', text)]
    assert len(commands) >= 30
    Path("tank.py").write_text("def Tank(leak): ...")
    Path("examples").symlink_to(ROOT / "examples")
    # Training is stopped once its settings have passed their checks, and the rest once parsed.
    stop, read = Mock(side_effect=KeyboardInterrupt), CommandParser.read
    monkeypatch.setattr(launch, "start", stop)
    monkeypatch.setattr(
        CommandParser, "read", lambda own, x: (read(own, x), "train" in own.prog or stop())[0]
    )
    for command in commands:
        assert main(command + ["1/2"] * (command[-1] == "--part")) == 130, command


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down_the_map():
    page = (ROOT / "docs/development.md").read_text()
    rows = re.findall(r"^\| ([^|]*(?:/|\.py)`) \|", page, re.M)
    # The public names are the command line's to use, and the version is anyone's.
    levels = dict.fromkeys(["", "__init__", "__main__", *jaxsaerl.__all__], 0)
    levels |= {name: n for n, row in enumerate(rows) for name in re.findall(r"`(\w+)[/.]", row)}
    levels["__version__"] = len(rows)
    for path in ROOT.glob("jaxsaerl/**/*.py"):
        level = levels[path.relative_to(ROOT).parts[1].removesuffix(".py")]
        for top, name, *_ in (f"{name}.".split(".") for name in imported_by(path)):
            assert top != "jaxsaerl" or levels[name] >= level, f"{path} imports {name}"


def test_each_line_of_algorithm_1_maps_to_a_function_that_exists():
    page = (ROOT / "docs/pe-saerl.md").read_text()
    names = re.findall(r"`js\.(\w+)\.(\w+)`", page)
    assert names and all(name in getattr(jaxsaerl, module).__all__ for module, name in names)
    lines = re.findall(r"^\| ([\d, ]+) \|", page, re.MULTILINE)
    assert {int(n) for row in lines for n in row.split(",")} == set(range(1, 18))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in titles], heading


FUNCTIONAL = blocks("python", ROOT / "docs/functional.md")


@pytest.mark.slow
def test_the_guide_to_the_functional_interface_runs_from_top_to_bottom(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    exec(blocks("python", ROOT / "README.md")[0], names)
    assert names["returns"].shape == (4, 30) and names["returns"].mean() > 100
    for code in FUNCTIONAL:
        exec(code, names)
    assert names["returns"].mean() > -400  # Pendulum has -1200 untrained, and CartPole 20.
    assert (
        names["swept"].shape == (2, 3) and names["swept"][1].mean() > 2 * names["swept"][0].mean()
    )
    assert names["spread"].mean() > 100 and names["waves"].mean() > 100
    assert names["run"]["test_return"] > 100 and names["constant"]["steps"] == 10
