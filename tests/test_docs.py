"""The docs against the code."""

import ast
import re
import runpy
import shlex
from pathlib import Path
from unittest.mock import Mock

import gymnasium
import pytest

import jaxsaerl
from jaxsaerl.cli.main import main
from jaxsaerl.cli.options import CommandParser
from jaxsaerl.runs import launch

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language, page):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    text = "\n".join(blocks("sh", page)).replace("\\\n", "")
    return [shlex.split(x) for x in re.findall(r"jaxsaerl (\w[^#\n]*)", text)]


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    Path("mine.toml").write_text(blocks("toml", ROOT / "docs/studies.md")[0])


def cartpole_return(act):
    env = gymnasium.make("CartPole-v1")
    observation, _ = env.reset(seed=0)
    total, ended = 0.0, []
    while not any(ended):
        observation, reward, *ended, _ = env.step(act(observation))
        total += reward
    return total


# What each page's program must have learnt. Doing nothing scores about 20 on CartPole, and -23 on
# the tank.
def readme(returns, **_):
    assert returns.shape == (4, 30) and returns.mean() > 100


def functional(returns, swept, spread, waves, guided, climbed, **_):
    assert swept.shape == (2, 3) and swept[1].mean() > 2 * swept[0].mean()
    assert waves.shape == (8, 30) and min(returns.mean(), spread.mean(), waves.mean()) > 100
    assert guided["test_return"] > 200 and climbed["test_return"] > 100


def environments(result, **_):
    assert result["mean"] >= -3


def deploying(policy, session, **_):
    assert cartpole_return(policy) >= 475
    assert cartpole_return(lambda x: session.run(None, {"observations": x[None]})[0][0]) >= 475


def evolution(best, **_):
    assert ((best - 3) ** 2).sum() <= 0.1


def meta_rl(policy, **_):
    assert policy.returns[-1] > policy.returns[0]
    # A speed of 0.5 takes a quarter of the mass.
    assert jaxsaerl.load_policy("heavy.npz")([0.0]) == pytest.approx(0.7, abs=0.1)


CHECKS = {"README": readme, "functional": functional, "meta-rl": meta_rl}
CHECKS |= {"environments": environments, "deploying": deploying, "evolution": evolution}
SLOW = ("README", "functional", "meta-rl")


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.slow] * (page.stem in SLOW))
        for page in PAGES
        if blocks("python", page)
    ],
)
def test_a_pages_python_runs_from_top_to_bottom_and_learns(page, elsewhere):
    names = {"__name__": "example"}
    for code in blocks("python", page):
        assert code.count("\n") <= 30
        exec(code, names)
    CHECKS[page.stem](**names)


# By a word of a command: options that replace its own, so that it takes a step or two.
TINY = {
    "train": "--frames 1 --max-episode-frames 4 --test-episodes 1 --hidden 4",
    "--distributed": "--no-distributed --population 2",
    "resume": "--max-seconds 1e-6",
    "goal-search": "--frames 1 --hidden 4 --critic-hidden 4",
    "--warm-start": "--iterations 2 --warm-start 1 --depth 1 --meta-batch 2 --rollouts 2",
    "meta-test": "--test-tasks 2 --rollouts 2",
    "study": "--part 40/40",
}


@pytest.mark.slow
@pytest.mark.parametrize("page", [x for x in PAGES if commands(x)], ids=lambda page: page.stem)
def test_a_pages_commands_run_in_turn_on_tiny_budgets(page, elsewhere):
    Path("mine.toml").write_text(Path("mine.toml").read_text().replace('"100k"', "1"))
    for command in commands(page):
        tiny = " ".join(TINY.get(word, "") for word in command)
        assert main(command + tiny.split()) == 0, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_block_is_in_a_language_that_is_tested(page):
    opening = re.findall(r"^```(.*)", page.read_text(), re.MULTILINE)[::2]
    assert {*opening} <= {"python", "sh", "toml", "bibtex"}


def test_the_reference_has_every_public_name_and_option():
    page = runpy.run_path(str(ROOT / "docs/reference.py"))["on_page_markdown"](
        (ROOT / "docs/reference.md").read_text()
    )
    assert all(f"### {name}\n" in page for name in jaxsaerl.__all__)
    assert "blows_up_at: " in page and "load_policy(path, *, network=None)" in page
    manual = "".join(path.read_text() for path in PAGES[:1] + PAGES[2:])
    options = re.findall(r"`(--[a-z][\w-]*)", manual)
    assert not {name for name in options if name not in page}


def test_the_commands_and_the_study_are_valid_as_written(elsewhere, monkeypatch):
    assert len(jaxsaerl.study("mine.toml", dry_run=True)["runs"]) == 4 * 2 * 5
    written = [command for page in PAGES for command in commands(page)]
    assert len(written) >= 20
    # Training is stopped once its settings have passed their checks, and the rest once parsed.
    stop, read = Mock(side_effect=KeyboardInterrupt), CommandParser.read
    monkeypatch.setattr(launch, "start", stop)
    monkeypatch.setattr(
        CommandParser, "read", lambda own, x: (read(own, x), "train" in own.prog or stop())[0]
    )
    for command in written:
        assert main(command) == 130, command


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


@pytest.mark.parametrize("paper", ["pe-saerl", "esnps"])
def test_each_equations_function_is_public(paper):
    names = re.findall(r"`js\.(\w+)\.(\w+)`", (ROOT / f"docs/{paper}.md").read_text())
    assert len(names) >= 10
    assert all(name in getattr(jaxsaerl, module).__all__ for module, name in names)


def test_each_line_of_algorithm_1_is_in_its_table():
    page = (ROOT / "docs/pe-saerl.md").read_text()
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
