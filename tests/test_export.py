"""A deployed policy acts alike when it is called singly, in a batch, and as an ONNX model."""

import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium
import jax
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from puzzles import Doors, Mixed

import jaxsaerl
from jaxsaerl.base.files import write_policy
from jaxsaerl.cli.main import main
from jaxsaerl.envs.load import load
from jaxsaerl.policies.module import make_policy
from jaxsaerl.settings import own
from jaxsaerl.settings.environment import EnvSettings, PolicySettings

COUNT = 60
SAVED = Path(__file__).parent / "saved_runs"


class Shows(gymnasium.Env):
    """Random observations from any space."""

    spec = EnvSpec("Shows", max_episode_steps=1)

    def __init__(self, observations, actions):
        self.observation_space, self.action_space = observations, actions

    def reset(self, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, True, {}


class Masks(spaces.MultiBinary):
    def sample(self):
        return super().sample() | np.eye(self.n, dtype=np.int8)[self.np_random.integers(self.n)]


def showing(observations, actions=None):
    return {"env": partial(Shows, observations, actions or spaces.Box(-1, 2, (2,)))}


def pictures(*shape):
    return showing(spaces.Box(0, 255, shape, np.uint8))


def stacked(rows):
    return jax.tree.map(lambda *parts: np.stack(parts), *rows)


def named(tree, name="observations"):
    if not isinstance(tree, dict | tuple):
        return {name: np.float32(tree)}
    parts = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {k: v for key, part in parts for k, v in named(part, f"{name}.{key}").items()}


def screens(shape, random):
    blocks = random.integers(256, size=(*shape[:2], 3, 3), dtype=np.uint8)
    return blocks.repeat(28, axis=2).repeat(28, axis=3)


def disturbed(name, array, random):
    """Nothing is left at 0 or 1, where leaving it out would not show."""
    if array.dtype == np.uint8:
        return screens(array.shape, random)
    low, high = (-0.01, 0.01) if name.startswith("params") else (0.1, 0.3)
    return (array + random.uniform(low, high, array.shape)).astype(array.dtype)


class Deployed:
    """A random policy for an environment, with some of its raw observations and masks."""

    def __init__(self, folder, world, network):
        with closing(load(EnvSettings(**own.adopt(world)))) as env:
            policy, random = make_policy(PolicySettings(**network), env), np.random.default_rng(0)
        saved = policy.save(policy.initial(jax.random.key(0), 0), policy.blank_context())
        arrays = {name: disturbed(name, x, random) for name, x in saved.arrays.items()}
        write_policy(folder / "policy.npz", saved._replace(arrays=arrays))
        assert main(["export", str(folder / "policy.npz")]) == 0
        self.policy = jaxsaerl.load_policy(folder / "policy.npz")
        self.session = onnxruntime.InferenceSession(folder / "policy.onnx")
        self.remembers = "history" in world or network.get("network") == "gru"
        if callable(world["env"]):
            self.rows, infos = zip(
                *(world["env"]().reset(seed=i) for i in range(COUNT)), strict=True
            )
            self.masks = [info.get("action_mask") for info in infos]
        else:
            shape = (COUNT, *env.observation_shape)
            self.rows = list(screens(shape, random) if env.screen else random.normal(size=shape))
            self.masks = [None] * COUNT

    def in_batches(self, rows, masks):
        """One batch, or with memory an episode of batches of one."""
        act = jax.jit(self.policy.batch)
        if not self.remembers:
            return np.asarray(act(stacked(rows), action_mask=stacked(masks)))
        memory, actions = self.policy.initial_memory(1), []
        for row, mask in zip(rows, masks, strict=True):
            action, memory = act(stacked([row]), action_mask=stacked([mask]), memory=memory)
            actions.append(action[0])
        return np.array(actions)

    def in_onnx(self, rows, masks):
        given = named(stacked(rows))
        given |= {} if masks[0] is None else {"action_mask": np.array(masks, bool)}
        if not self.remembers:
            return self.session.run(["actions"], given)[0]
        kept = [x for x in self.session.get_inputs() if x.name not in given]
        state, actions = {x.name: np.zeros((1, *x.shape[1:]), "f") for x in kept}, []
        for t in range(len(rows)):
            now = {name: values[t : t + 1] for name, values in given.items()}
            outputs = ["actions", *(f"next_{name}" for name in state)]
            action, *after = self.session.run(outputs, now | state)
            state = dict(zip(state, after, strict=True))
            actions.append(action[0])
        return np.array(actions)


WORLDS = {
    "mlp": ({"env": "Pendulum-v1"}, {"compress_observations": True}),
    "dict": ({"env": Mixed}, {"activation": "relu", "layer_norm": True}),
    "discrete": (showing(spaces.Discrete(9, start=-2), spaces.Discrete(5, start=-1)), {}),
    "multi-discrete": (showing(spaces.MultiDiscrete([[2, 3], [3, 2]])), {}),
    "bytes": (pictures(3, 8, 7), {}),
    "grey": (pictures(9, 8), {}),
    "stacked": (pictures(2, 9, 8, 3), {}),
    "picture-and-numbers": (
        showing(
            spaces.Dict(eye=spaces.Box(0, 255, (3, 16, 17), np.uint8), gear=spaces.Discrete(3))
        ),
        {},
    ),
    "mask-inside": (
        showing(
            spaces.Dict(action_mask=Masks(4), level=spaces.Box(-9, 9, (2,))), spaces.Discrete(4)
        ),
        {},
    ),
    "masks": ({"env": Doors}, {}),
    "history": ({"env": partial(Doors, seen=(3, 4, 2)), "history": 2}, {}),
    "gru": ({"env": partial(Doors, 5)}, {"network": "gru", "hidden": [5, 4]}),
    "patch-cnn": ({"env": "atari:Alien"}, {"network": "patch-cnn"}),
    "nature-cnn": ({"env": "atari:Alien"}, {}),
}


@pytest.mark.parametrize("name", WORLDS)
def test_a_batch_and_onnx_give_the_actions_of_single_calls(name, tmp_path):
    deployed = Deployed(tmp_path, *WORLDS[name])
    given = deployed.rows, deployed.masks
    wanted = np.array(list(map(deployed.policy, *given)))
    assert len(np.unique(wanted, axis=0)) > 1
    for actions in (deployed.in_batches(*given), deployed.in_onnx(*given)):
        assert actions.shape == wanted.shape
        np.testing.assert_allclose(actions, wanted, atol=2e-5)


@pytest.mark.parametrize(
    ("name", "wrong", "no_action"),
    [
        ("mlp", [([np.nan, 0, 0], None), ([0, -np.inf, 0], None)], np.nan),
        ("discrete", [(value, None) for value in (-3, 7, 0.5, np.nan)], -2),
        ("masks", [([0, np.inf], [1] * 7), ([0, 0], [1, 1, 1, 0, 0, 0, 0])], 0),
        ("gru", [([np.nan, 0], [1] * 5), ([0, 0], [0] * 5)], 0),
    ],
)
def test_what_a_single_call_refuses_gets_no_action_and_spoils_no_other(
    name, wrong, no_action, tmp_path
):
    deployed = Deployed(tmp_path, *WORLDS[name])
    wrong = [(np.array(row), mask and np.array(mask)) for row, mask in wrong]
    for row, mask in wrong:
        with pytest.raises(jaxsaerl.InputError, match=r"NaN|outside its space|allows nothing"):
            deployed.policy(row, mask)
    right = list(zip(deployed.rows, deployed.masks, strict=True))
    wanted, given = [deployed.policy(*x) for x in right], list(zip(*wrong, *right, strict=True))
    for actions in (deployed.in_batches(*given), deployed.in_onnx(*given)):
        np.testing.assert_array_equal(actions[: len(wrong)], no_action)
        np.testing.assert_allclose(actions[len(wrong) :], wanted, atol=2e-5)


def test_a_batch_works_under_vmap_and_refuses_what_does_not_fit(tmp_path):
    deployed = Deployed(tmp_path, *WORLDS["masks"])
    batch, rows, masks = deployed.policy.batch, stacked(deployed.rows), stacked(deployed.masks)
    by_branch = jax.vmap(lambda x, mask: batch(x, action_mask=(mask[:, :3], mask[:, 3:])))
    halves = by_branch(rows.reshape(2, -1, 2), masks.reshape(2, -1, 7))
    np.testing.assert_array_equal(np.concatenate(halves), batch(rows, action_mask=masks))
    for given, mask, cause in [
        (rows, None, "trained with action masks"),
        (rows[0], masks[0], r"shape \(2,\), stacked"),
        (rows, masks[:, 1:], "masks of 7 values"),
    ]:
        with pytest.raises(jaxsaerl.InputError, match=cause):
            batch(given, action_mask=mask)


def test_a_model_runs_without_jax_and_a_wrong_target_is_refused(tmp_path, capsys):
    run = SAVED / "1-ppo"
    assert main(["export", str(run), "--out", f"{run}/policy.npz"]) == 2
    assert "must name a .onnx file" in capsys.readouterr().err
    result = jaxsaerl.export(run, out=tmp_path / "new/cart.onnx")
    assert result["inputs"] == {"observations": ["batch", 4]}
    assert result["outputs"] == {"actions": ["batch"]}
    code = (
        "import sys; sys.modules['jax'] = None; import onnxruntime as o\n"
        "print(*o.InferenceSession(sys.argv[1]).run(None, {'observations': [[0., 0, 1, 1]]})[0])"
    )
    action = subprocess.check_output([sys.executable, "-c", code, result["path"]])
    assert int(action) == jaxsaerl.load_policy(run)([0, 0, 1, 1])
