"""MultiDiscrete and MultiBinary actions, action masks, info, and users' own controllers."""

import csv
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from folders import metrics
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from puzzles import Doors, Mixed
from toys import compiled_walk, pooled_walk
from toys import spaces as toy_spaces

import jaxsaerl
from jaxsaerl.cli.main import main
from jaxsaerl.envs import raw
from jaxsaerl.envs.base import Discrete, masked
from jaxsaerl.envs.spaces import actions_of, layout_of
from jaxsaerl.learner.critic import Critic
from jaxsaerl.learner.networks import Layers
from jaxsaerl.learner.replay import Batch
from jaxsaerl.policies.baselines import ConstantActor
from jaxsaerl.rollout import make_collector
from jaxsaerl.rollout.base import Request
from jaxsaerl.runs import baselines
from jaxsaerl.settings.environment import EnvSettings

SMALL = {"hidden": [16], "test_episodes": 20, "workers": 1}


@given(st.lists(st.integers(1, 4), min_size=1, max_size=3), st.integers(0, 99), st.booleans())
def test_a_mask_is_read_back_from_its_observation_and_never_lets_a_forbidden_choice_win(
    branches, seed, picture
):
    random, space = np.random.default_rng(seed), Discrete.several(branches)
    mask = [(random.random(n) < 0.5) | (np.arange(n) == random.integers(n)) for n in branches]
    own = random.random((2, 2, 3) if picture else (3,), np.float32)
    seen = raw.with_mask(own, mask, branches)
    env = toy_spaces(seen.shape, space)
    env.raw.update(masked=branches, observations={"shape": list(own.shape), "scale": 1})
    assert env.allowed(seen[None])[0].tolist() == np.concatenate(mask).tolist()
    np.testing.assert_array_equal(env.newest(seen), own)
    outputs = 1e6 * random.normal(size=(1, space.size))
    with jax.disable_jit():
        chosen = space.argmax(masked(outputs, env.allowed(seen[None])))[0]
    parts = np.split(outputs[0], np.cumsum(branches)[:-1])
    pairs = zip(mask, parts, strict=True)
    assert chosen.tolist() == [np.where(m, x, -np.inf).argmax() for m, x in pairs]


@pytest.mark.parametrize(
    ("mask", "cause"), [([1, 0], "2 values for 3"), ([0, 0, 0], "allows nothing"), ("ab", "str")]
)
def test_a_wrong_mask_is_named(mask, cause):
    with pytest.raises(ValueError, match=cause):
        raw.with_mask(np.zeros(1), mask, [3])


@given(st.integers(0, 999))
def test_an_observation_of_any_space_is_restored_and_a_batch_reads_like_its_rows(seed):
    space = Mixed.observation_space
    space.seed(seed)
    layout, rows = layout_of(space, EnvSettings(env="")), [space.sample() for _ in range(2)]
    seen = np.stack([raw.observation(layout, row) for row in rows])
    stacked = jax.tree.map(lambda *x: np.stack(x), *rows)
    np.testing.assert_array_equal(raw.observations(layout, stacked, (2,)), seen)
    jax.tree.map(np.testing.assert_array_equal, raw.restored(layout, seen[0]), rows[0])


@pytest.mark.parametrize(
    "space",
    [
        spaces.MultiDiscrete([[2, 3]], start=[[5, -1]]),
        spaces.MultiBinary([2, 1]),
        spaces.Box(np.array([3, -2]), np.array([4, 0]), dtype=np.int32),
    ],
)
def test_the_first_and_last_choices_are_a_spaces_own(space):
    actions, form = actions_of(space, "")
    first, last = (raw.action(form, x * (np.array(actions.branches) - 1)) for x in (0, 1))
    assert space.contains(first) and space.contains(last)
    assert not space.contains(first - 1) and not space.contains(last + 1)


def test_a_target_sums_each_branchs_best_allowed_value():
    env = toy_spaces((1,), Discrete.several([2, 2]))
    critic = Critic(env, Layers((), (), 5, False, None), 1, 0.0, huber_delta=100)
    state = critic.init(jax.random.key(0))
    # A value of 4, and advantages whose means are 0: the choices are worth 3, 1 and 0, 4.
    params = jnp.array([[4.0, 1, -1, -2, 2, *[0] * 5]])  # The biases, and then the kernel.
    state, seen, one = state._replace(params=params, targets=params), jnp.zeros((1, 1)), jnp.ones(1)
    batch = Batch(seen, jnp.array([[1, 0]]), 0 * one, one, seen, one > 0)
    assert critic.update(state, batch, 0.0)[1] == (7 - 1) ** 2 / 2
    allowed = jnp.array([[True, True, True, False]])
    assert critic.update(state, batch._replace(next_allowed=allowed), 0.0)[1] == (3 - 1) ** 2 / 2


# With (3, 4) the best play scores 4 · (5/3 + 11/4) = 17.7, and random play 10.
@pytest.mark.parametrize(
    ("algorithm", "made", "settings", "least"),
    [
        ("saerl", {}, {"frames": 2000, "random_frames": 200, "discount": 0}, 16),
        ("ppo", {}, {"frames": 5000, "learning_rate": 0.01}, 16),
        ("pe-saerl", {"actions": 5}, {"frames": 800}, 12),
        ("a3c", {"actions": "binary"}, {"frames": 1}, 0),
        ("pe-fcps-ncs", {"seen": (3, 3, 1)}, {"frames": 1, "virtual_batch_norm": True}, 0),
    ],
)
def test_no_algorithm_takes_a_forbidden_action(algorithm, made, settings, least, tmp_path):
    """`Doors` raises if one is, in exploration, validation, tests or a reference batch."""
    env = partial(Doors, **made)
    run = jaxsaerl.train(algorithm, env=env, **SMALL, **settings, out=tmp_path)
    assert run["test_return"] >= least
    policy, own = jaxsaerl.load_policy(tmp_path), env()
    seen, info = own.reset(seed=0)
    for _ in range(50):
        seen, _, _, _, info = own.step(policy(seen, action_mask=info["action_mask"]))
    with pytest.raises(jaxsaerl.InputError, match="trained with action masks"):
        policy(seen)


def highest(observation, action_mask):
    return [np.flatnonzero(part)[-1] + 1 for part in np.split(action_mask, [3])]


def test_info_and_a_controller_reach_the_log_evaluate_and_the_report(tmp_path, capsys):
    jaxsaerl.train("ncs", env=Doors, frames=1, **SMALL, out=tmp_path)
    logged = {k: v for k, v in metrics(tmp_path)[-1].items() if k.startswith("test_info/toll")}
    assert logged == {
        "test_info/toll/last": 0.5,
        "test_info/toll/sum": 2,
        "test_info/toll/episodes": 20,
    }
    best = jaxsaerl.evaluate(tmp_path, env=Doors, episodes=20, controller=highest)
    assert best["info"]["success"] == {"last": 1, "sum": 4, "episodes": 20}
    parts = ["--env", "puzzles:Doors", "--controller", "test_choices:highest", "--floors"]
    assert main(["report", str(tmp_path), *parts]) == 0
    scores, info = (
        list(csv.reader(next(tmp_path.glob(f"report/**/{name}-*.csv")).open()))
        for name in ("scores", "info")
    )
    means = {row[0]: float(row[1]) for row in scores[1:]}
    assert means["test_choices:highest"] == pytest.approx(best["mean"])
    assert means["Best constant action"] == means["test_choices:highest"] > means["Random play"]
    assert ["toll", "summed over the steps", "ncs", "2"] in [row[:4] for row in info]
    assert ["success", "at the end", "test_choices:highest", "1"] in [row[:4] for row in info]
    assert baselines.measure(tmp_path, {"env": Doors})["constant"][2]["action"] == [2, 3]
    with pytest.raises(jaxsaerl.InputError, match=r"controller failed.*outside"):
        jaxsaerl.evaluate(tmp_path, env=Doors, episodes=2, controller=lambda seen: [9, 9])


@pytest.mark.parametrize("walk", [compiled_walk, pooled_walk])
def test_info_is_summed_over_an_episodes_own_steps(walk):
    env = walk()
    request = Request(actor=ConstantActor(env), members=2, info=True)
    played = make_collector(env, 0).episodes(request, jnp.array([[1.0], [0.25]]), None, 0)
    assert played.info["position"]["last"].tolist() == [[3], [1.5]]
    assert played.info["position"]["sum"].tolist() == [[1 + 2 + 3], [0.25 * 21]]
