"""Exported policies against `load_policy`, in a process that cannot import JAX."""

import subprocess
import sys
from contextlib import closing
from functools import partial

import jax
import numpy as np
import pytest
from puzzles import Doors, Mixed

import jaxsaerl
from jaxsaerl.cli.main import main
from jaxsaerl.envs import raw
from jaxsaerl.envs.load import load
from jaxsaerl.policies.blind import RandomActor
from jaxsaerl.policies.module import make_policy
from jaxsaerl.policies.normaliser import pooled_with
from jaxsaerl.policies.policy import Context
from jaxsaerl.policies.saved import write_policy
from jaxsaerl.rollout.base import Request
from jaxsaerl.rollout.collectors import make_collector
from jaxsaerl.settings import own
from jaxsaerl.settings.environment import EnvSettings, PolicySettings

COUNT = 1000
DEPLOYED = """
import sys
sys.modules["jax"] = sys.modules["jaxsaerl"] = None
import numpy as np, onnxruntime
session, given = onnxruntime.InferenceSession("policy.onnx"), dict(np.load("given.npz"))
kept = [x for x in session.get_inputs() if x.name not in given]
state, actions = {x.name: np.zeros((1, *x.shape[1:]), "f") for x in kept}, []
for t in range(len(next(iter(given.values()))) if kept else 0):
    now = {name: values[t : t + 1] for name, values in given.items()}
    action, *after = session.run(["actions", *(f"next_{x}" for x in state)], now | state)
    state = dict(zip(state, after))
    actions.append(action[0])
np.save("actions.npy", actions if kept else session.run(["actions"], given)[0])
"""


def visited(env):
    """Observations from random play."""
    request = Request(actor=RandomActor(env), episodes=COUNT // env.max_steps + 1, transitions=True)
    with closing(make_collector(env, 0)) as collector:
        rounds = (collector.episodes(request, jax.random.key(i)[None], None, i) for i in range(99))
        seen = np.zeros((0, *env.observation_shape), env.observation_dtype)
        while len(seen) < COUNT:
            steps = jax.device_get(next(rounds).transitions)
            seen = np.concatenate([seen, steps.observations[:, :, :-1][steps.live]])
    return seen[:COUNT]


def named(tree, name):
    if not isinstance(tree, dict | tuple):
        return {name: tree}
    parts = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {k: v for key, part in parts for k, v in named(part, f"{name}.{key}").items()}


@pytest.mark.parametrize(
    ("world", "network"),
    [
        ({"env": "Pendulum-v1"}, {"compress_observations": True}),
        ({"env": Mixed}, {"activation": "relu", "layer_norm": True}),
        ({"env": partial(Doors, seen=(3, 4, 2)), "history": 2}, {}),
        ({"env": partial(Doors, 5)}, {"network": "gru", "hidden": [5, 4]}),
        ({"env": "atari:Alien", "max_episode_frames": 2004}, {"network": "patch-cnn"}),
        pytest.param(
            {"env": "atari:Alien", "max_episode_frames": 2004}, {}, marks=pytest.mark.slow
        ),
    ],
    ids=["mlp", "dict", "small-cnn", "gru", "patch-cnn", "nature-cnn"],
)
def test_onnxruntime_gives_the_loaded_policys_actions(world, network, tmp_path):
    with closing(load(EnvSettings(**own.adopt(world)))) as env:
        seen, policy = visited(env), make_policy(PolicySettings(**network), env)
    moments, reference = policy.blank_context()
    context = Context(
        moments and pooled_with(moments, policy.view(seen)),
        None if reference is None else seen[::7][: len(reference)],
    )
    vector = policy.initial(jax.random.key(0), 0 if env.screen else 0.5)
    write_policy(tmp_path / "policy.npz", policy.save(vector, context))
    assert main(["export", str(tmp_path / "policy.npz")]) == 0

    rows, masks = [raw.restored(env.layout, x) for x in env.newest(seen)], env.allowed(seen)
    given = named(jax.tree.map(lambda *x: np.float32(x), *rows), "observations")
    np.savez(tmp_path / "given.npz", **given, **({} if masks is None else {"action_mask": masks}))
    subprocess.run([sys.executable, "-c", DEPLOYED], cwd=tmp_path, check=True)
    loaded, actions = (
        jaxsaerl.load_policy(tmp_path / "policy.npz"),
        np.load(tmp_path / "actions.npy"),
    )
    wanted = np.array([loaded(x, None if masks is None else masks[t]) for t, x in enumerate(rows)])
    assert len(np.unique(wanted, axis=0)) > 1 and actions.shape == wanted.shape
    np.testing.assert_allclose(actions, wanted, atol=2e-5)
    if network.get("network") == "gru":  # Even NaN leads to no forbidden action.
        broken = {name: values * np.nan for name, values in given.items()}
        np.savez(tmp_path / "given.npz", **broken, action_mask=masks)
        subprocess.run([sys.executable, "-c", DEPLOYED], cwd=tmp_path, check=True)
        chosen = np.load(tmp_path / "actions.npy") - env.raw["first_action"]
        assert masks[np.arange(COUNT), chosen].all() and not masks[:, 0].all()


def test_a_wrong_target_is_refused_and_the_run_is_untouched(tmp_path, capsys):
    run = "tests/saved_runs/1-ppo"
    assert main(["export", run, "--out", f"{run}/policy.npz"]) == 2
    assert "must name a .onnx file" in capsys.readouterr().err
    result = jaxsaerl.export(run, out=tmp_path / "new/cart.onnx")
    assert result["inputs"] == {"observations": ["batch", 4]}
    assert result["outputs"] == {"actions": ["batch"]}
