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
TRAIN = "train pe-fcps-ncs --frames 1 --max-episode-frames 4 --test-episodes 1 --hidden 8"
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "XLA_FLAGS")
}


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


@pytest.mark.parametrize("version", ["3.11", "3.12"])
def test_a_wheel_and_a_git_url_install_and_train(tmp_path, version):
    python, source, programs = find_python(version), tmp_path / "source", tmp_path / "venv/bin"
    shutil.copytree(ROOT / "jaxsaerl", source / "jaxsaerl")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    run(python, "-m", "venv", "venv", cwd=tmp_path)

    def install_and_train(package, *envs):
        run(programs / "pip", "uninstall", "-y", "jaxsaerl", cwd=tmp_path)
        run(programs / "pip", "install", "--no-compile", package, cwd=tmp_path)
        for env in envs:
            run(programs / "jaxsaerl", *TRAIN.split(), "--env", env, cwd=tmp_path)

    install_and_train(as_git_url(source), "CartPole-v1")
    install_and_train(as_wheel(source), "Pong", "brax:inverted_pendulum")
    folder = "runs/pe-fcps-ncs-gymnax-CartPole-v1-seed0"
    result = run(programs / "jaxsaerl", "evaluate", folder, "--json", cwd=tmp_path)
    assert json.loads(result)["mean"] == 4
    shutil.rmtree(tmp_path / "venv")
