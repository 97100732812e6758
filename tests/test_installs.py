"""Plain installs, with no pins, used outside the checkout on each Python that can be found."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    places = [sys.executable, shutil.which(f"python{version}")]
    for python in filter(None, [*places, *pyenv.glob(f"versions/{version}.*/bin/python")]):
        answer = subprocess.run([python, "--version"], capture_output=True, text=True).stdout
        if answer.startswith(f"Python {version}."):
            return python
    return pytest.skip(f"there is no Python {version} here")


def as_wheel(source):
    run(sys.executable, "-m", "build", cwd=source)
    (wheel,) = source.glob("dist/*.whl")
    return wheel


def as_git_url(source):
    author = ("-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false")
    for command in (("init",), ("add", "."), (*author, "commit", "-m", "Source")):
        run("git", *command, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.parametrize(("version", "package"), [("3.11", as_git_url), ("3.12", as_wheel)])
def test_an_install_trains_on_every_simulator(tmp_path, version, package):
    python, source, programs = find_python(version), tmp_path / "source", tmp_path / "venv/bin"
    shutil.copytree(ROOT / "jaxsaerl", source / "jaxsaerl")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    run(python, "-m", "venv", "venv", cwd=tmp_path)
    run(programs / "pip", "install", "--no-compile", package(source), cwd=tmp_path)
    shutil.rmtree(source)
    short = ("--frames", "1", "--max-episode-frames", "8", "--test-episodes", "1", "--hidden", "8")
    for env in ("Pong", "Hopper-v4", "CartPole-v1", "brax:inverted_pendulum"):
        run(programs / "jaxsaerl", "train", "ncs", "--env", env, *short, cwd=tmp_path)
    folder = "runs/ncs-gymnax-CartPole-v1-seed0"
    result = run(programs / "jaxsaerl", "evaluate", folder, "--json", cwd=tmp_path)
    assert json.loads(result)["mean"] == 8
    shutil.rmtree(tmp_path / "venv")
