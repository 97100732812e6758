"""Several devices, several processes, and lowering for accelerators that are not here."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import jax
import numpy as np
import pytest
from folders import metrics

import jaxsaerl
from jaxsaerl.cli.main import main
from jaxsaerl.runtime import hardware, hosts
from jaxsaerl.settings.run import DeviceSettings

slow = pytest.mark.slow
PATIENCE = 600
# Neither 7 members nor 5 tasks divide among 2 or 4.
COMMANDS = {
    "compiled": "train ces --env Pendulum-v1 --population 7 --hidden 4 --max-episode-frames 20 "
    "--test-episodes 2 --frames 700",
    "pooled": "train pe-saerl --env mujoco:Hopper-v4 --search snes --population 7 --hidden 4 "
    "--surrogate gaussian-process --candidates 2 --max-episode-frames 10 --test-episodes 2 "
    "--frames 280",
    "maml": "meta-train esnps --tasks navigation --depth 1 --meta-batch 5 --rollouts 4 --hidden 4 "
    "--cg-iterations 3 --iterations 2",
}


@pytest.fixture
def start():
    children = []

    def start(*arguments, devices=1):
        variables = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
        command = [sys.executable, "-m", "jaxsaerl", *map(str, arguments)]
        children.append(subprocess.Popen(command, env=variables))
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.wait()


def pair(start, first, second):
    with socket.create_server(("127.0.0.1", 0)) as server:
        place = f"127.0.0.1:{server.getsockname()[1]}"
    shared = ("--distributed", "--coordinator", place, "--processes", 2, "--process")
    return start(*first, *shared, 0), start(*second, *shared, 1)


def assert_agree(folder, expected):
    for ours, theirs in zip(metrics(folder), metrics(expected), strict=True):
        assert ours["frames"] == theirs["frames"]
        for key in ours.keys() & theirs.keys() & {"returns", "model_returns", "test_return"}:
            np.testing.assert_allclose(ours[key], theirs[key], rtol=1e-3)
    ours, theirs = (np.load(place / "policy.npz") for place in (folder, expected))
    for name in (name for name in theirs if name.startswith("params")):
        np.testing.assert_allclose(ours[name], theirs[name], atol=2e-3)


@slow
@pytest.mark.parametrize("kind", COMMANDS)
def test_one_device_four_devices_and_two_processes_agree(kind, start, tmp_path):
    command, (one, four, two, other) = COMMANDS[kind].split(), (tmp_path / x for x in "1420")
    assert main([*command, "--devices", "1", "--device", "cpu", "--out", str(one)]) == 0
    # All but the last step run on four devices, and that one is resumed on one.
    last = metrics(one)[-2]
    budget = last["step"] if kind == "maml" else last["frames"]
    assert start(*command[:-1], budget, "--out", four, devices=4).wait(PATIENCE) == 0
    assert main(["resume", str(four), *command[-2:], "--devices", "1", "--device", "cpu"]) == 0
    assert_agree(four, one)
    children = pair(start, [*command, "--out", two], [*command, "--out", other])
    assert [child.wait(PATIENCE) for child in children] == [0, 0]
    assert_agree(two, one)
    assert not other.exists()


ON_TWO_DEVICES = """
import jax, jaxsaerl

def look(line):
    print(max(len(array.devices()) for array in jax.live_arrays()))

for algorithm in ("ppo", "ces"):
    more = {"population": 4} if algorithm == "ces" else {}
    jaxsaerl.train(algorithm, env="CartPole-v1", frames=1, hidden=[], callback=look, **more)
"""


@slow
def test_an_algorithm_for_one_device_keeps_its_state_off_the_others(tmp_path):
    variables = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    command = [sys.executable, "-c", ON_TWO_DEVICES]
    assert subprocess.check_output(command, cwd=tmp_path, env=variables).split() == [b"1", b"2"]


SEEDS_ON_TWO_DEVICES = """
import json, sys, jax, jaxsaerl
from jaxsaerl.runtime.loops import Blocks

advance, homes = jaxsaerl.Algorithm.advance, set()

def watched(*arguments):
    results = advance(*arguments)
    for state, _ in results:
        arrays = [x for x in jax.tree.leaves(state) if isinstance(x, jax.Array)]
        homes.update((int(state.seed), device.id) for x in arrays for device in x.devices())
    return results

jaxsaerl.Algorithm.advance, Blocks.vectorises = watched, lambda _: True
jaxsaerl.train(**json.loads(sys.argv[1]), seeds="0-2", seeds_at_once=3, devices=2, out="all")
print(sorted(homes))
"""
SMALL = {"frames": 300, "hidden": [], "max_episode_frames": 20, "test_episodes": 2}


@slow
@pytest.mark.parametrize(
    "run",
    [
        {"algorithm": "ppo", "env": "Pendulum-v1"},
        {"algorithm": "ppo", "env": "envpool:Pendulum-v1"},
        {"algorithm": "ces", "env": "Pendulum-v1", "population": 4},
    ],
)
def test_seeds_take_the_devices_in_turn_and_learn_as_they_would_alone(run, tmp_path):
    variables = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    command = [sys.executable, "-c", SEEDS_ON_TWO_DEVICES, json.dumps(run | SMALL)]
    homes = subprocess.check_output(command, cwd=tmp_path, env=variables, text=True)
    assert homes.strip() == "[(0, 0), (1, 1), (2, 0)]"
    for seed in (1, 2):
        jaxsaerl.train(**run, **SMALL, seed=seed, device="cpu", out=tmp_path / str(seed))
        assert_agree(tmp_path / f"all/seed{seed}", tmp_path / str(seed))


@slow
@pytest.mark.parametrize("victim", [0, 1])
def test_when_a_process_is_killed_the_other_ends_and_the_run_resumes(victim, start, tmp_path):
    command = [*COMMANDS["compiled"].split()[:-1], "1B", "--checkpoint-seconds", "0.05"]
    children = pair(start, *([*command, "--out", tmp_path / "run"],) * 2)
    deadline = time.monotonic() + PATIENCE
    while len(list(tmp_path.glob("run/checkpoints/*.npz"))) < 2:
        assert time.monotonic() < deadline and children[0].poll() is None
        time.sleep(0.01)
    children[victim].send_signal(signal.SIGKILL)
    assert children[1 - victim].wait(2 * hosts.SILENCE_SECONDS) != 0
    saved = int(max(tmp_path.glob("run/checkpoints/*.npz")).stem.removeprefix("step-"))
    before = (tmp_path / "run/metrics.jsonl").read_text().splitlines()[:saved]
    again = ["resume", tmp_path / "run", "--max-seconds", 1e-6]
    assert [child.wait(PATIENCE) for child in pair(start, again, again)] == [0, 0]
    assert (tmp_path / "run/metrics.jsonl").read_text().splitlines()[:-1] == before


@slow
@pytest.mark.parametrize("name", jaxsaerl.algorithms.__all__)
def test_every_step_suits_accelerators_and_never_calls_the_host(name, monkeypatch):
    """With JAX's plugin for CUDA, which needs no GPU for that, it is compiled too."""
    monkeypatch.syspath_prepend(benchmarks := Path(__file__).parents[1] / "benchmarks")
    monkeypatch.setattr(hardware, "on_cpu", lambda: False)
    made = import_module("launches").make(name := name.replace("_", "-"))
    step = jax.jit(made.step).trace(jax.eval_shape(made.init, jax.random.key(0)))
    text = step.lower(lowering_platforms=("cuda", "tpu")).as_text()
    assert "stablehlo.while" in text and "callback" not in text and "lapack" not in text
    if find_spec("jax_cuda12_plugin") or find_spec("jax_cuda13_plugin"):
        command = [sys.executable, benchmarks / "launches.py", name, "--sizes", "default"]
        assert "launches a frame" in subprocess.check_output(command, text=True)


def test_a_gpu_that_jax_cannot_use_is_named(tmp_path, monkeypatch, caplog):
    if jax.default_backend() != "cpu":
        pytest.skip("JAX has an accelerator here")
    monkeypatch.setattr(hardware, "_NVIDIA", tmp_path)
    run = partial(jaxsaerl.train, "ncs", env="CartPole-v1", frames=1, out=tmp_path / "run")
    with pytest.raises(jaxsaerl.InputError, match="finds no gpu"):
        run(device="gpu")
    (tmp_path / "nvidia0").touch()
    with pytest.raises(jaxsaerl.InputError, match=r"cannot use this machine's GPU.*cuda12"):
        run(device="gpu")
    with pytest.raises(jaxsaerl.InputError, match="more than the"):
        run(devices=999)
    monkeypatch.setitem(jax.config.values, "jax_platforms", None)
    with hardware.using(DeviceSettings()):
        assert "a GPU that JAX cannot use" in caplog.text
    assert not (tmp_path / "run").exists()
