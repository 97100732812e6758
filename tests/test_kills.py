"""Real Atari runs, stopped by real signals."""

import os
import signal
import subprocess
import sys
import time

import pytest
from folders import metrics, results

pytestmark = pytest.mark.slow
PATIENCE = 600
PROGRAM = [sys.executable, "-m", "jaxsaerl"]
# Episodes long enough for a score, and phases short enough for a resume to cross one.
TRAIN = (
    "train pe-fcps-ncs --env Seaquest --frames 48k --max-episode-frames 1000 --population 2 "
    "--episodes 2 --code-size 8 --phase 3 --hidden 64 --test-episodes 2 --resume-if-exists "
    "--validation-episodes 2"
)


def wait_for(condition, child):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the run hangs"
        assert child.poll() is None, "the run ended before it could be stopped"
        time.sleep(0.001)


def lines(folder):
    log = folder / "metrics.jsonl"
    return log.read_text().count("\n") if log.exists() else 0


@pytest.fixture
def start():
    children = []

    def start(*arguments):
        children.append(subprocess.Popen([*PROGRAM, *map(str, arguments)]))
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.wait()


@pytest.mark.parametrize("sticky", [0, 0.25])
def test_a_run_that_is_killed_again_and_again_equals_an_unbroken_one(start, tmp_path, sticky):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    command = [*TRAIN.split(), "--sticky-actions", sticky, "--out"]
    assert start(*command, whole).wait(PATIENCE) == 0

    def frozen_in_a_checkpoint():
        if lines(broken) < 2 or not any(broken.glob("checkpoints/*.partial")):
            return False
        child.send_signal(signal.SIGSTOP)
        os.waitpid(child.pid, os.WUNTRACED)
        if not (caught := any(broken.glob("checkpoints/*.partial"))):
            child.send_signal(signal.SIGCONT)
        return caught

    child = start(*command, broken, "--checkpoint-seconds", 1e-6)
    wait_for(frozen_in_a_checkpoint, child)
    assert start("resume", broken).wait(PATIENCE) == 2  # The folder is still locked.
    child.kill()
    child.wait()

    # With rare checkpoints the log runs ahead of them.
    before, child = lines(broken), start(*command, broken)
    wait_for(lambda: lines(broken) > before, child)
    child.kill()
    child.wait()

    number = signal.SIGTERM if sticky else signal.SIGINT
    before, child = lines(broken), start("resume", broken)
    wait_for(lambda: lines(broken) > before, child)
    child.send_signal(number)
    assert child.wait(10) == 128 + number
    assert (broken / f"checkpoints/step-{lines(broken):012d}.npz").exists()
    assert lines(broken) < lines(whole)

    assert start("resume", broken).wait(PATIENCE) == 0
    assert results(broken) == results(whole)
    assert len({tuple(line["returns"]) for line in metrics(whole)}) > 1


def test_a_script_that_gets_sigterm_inside_xla_exits_with_143():
    script = """
import os, signal, jax
from jaxsaerl.runs.signals import Watch

spin = jax.jit(lambda n: jax.lax.fori_loop(0, n, lambda _, x: jax.numpy.sin(x) + 1, 0.0))
spin(1)

def step():
    os.kill(os.getpid(), signal.SIGTERM)
    for _ in range(100):
        spin(500_000).block_until_ready()
    print("the step ended")

with Watch() as watch:
    watch.call(step)
"""
    script = "from jaxsaerl.runs import signals; signals._GRACE_SECONDS = 0" + script
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (143, "the step ended\n")
