"""What is learnt must not depend on the unit or the origin of observations and rewards."""

import shutil
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from folders import results
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from levels import Cliff, Levels

import jaxsaerl
from jaxsaerl.base import files
from jaxsaerl.learner.experience import RewardStatistics
from jaxsaerl.rollout.base import Transition

LEARNER = {"frames": 2000, "hidden": [32], "learning_rate": 3e-3}
SETTINGS = {
    "saerl": LEARNER | {"frames": 3000},
    "sac": LEARNER | {"critic_hidden": [32, 32]},
    "dqn": LEARNER | {"frames": 4000},
    # With less entropy, some seeds settle on three of the four levels.
    "ppo": {"frames": 16_000, "learning_rate": 0.01, "segment": 32, "discount": 0.8}
    | {"entropy_weight": 0.1},
    "ncs": {"frames": 15_000},
}
SMALL, LARGE, SHIFTED = (1e-6, 0), (1e6, 0), (1, 1000)


def levels_named(algorithm, out, settings=None, **task):
    make = partial(Levels, continuous=algorithm == "sac", **task)
    settings = settings or SETTINGS[algorithm]
    jaxsaerl.train(algorithm, env=make, **settings, workers=1, test_episodes=1, out=out)
    return make().named_by(jaxsaerl.load_policy(out))


@pytest.mark.parametrize("algorithm", SETTINGS)
@pytest.mark.parametrize(("shown", "paid"), [(SMALL, LARGE), (LARGE, SHIFTED), (SHIFTED, SMALL)])
def test_a_task_is_learnt_in_any_units(algorithm, shown, paid, tmp_path):
    named = levels_named(algorithm, tmp_path, shown=shown, paid=paid)
    # In any units, some seeds of NCS settle on three of the four.
    assert np.equal(named, range(4)).sum() >= (3 if algorithm == "ncs" else 4)


@pytest.mark.parametrize(
    ("algorithm", "task"),
    [
        ("dqn", {"once": -1e9}),
        ("sac", {"once": -1e4}),
        ("ppo", {"once": 1e9}),
        ("dqn", {"paid": (1, -1000), "ends": True}),
    ],
)
def test_neither_an_outlier_nor_an_offset_hides_the_rest(algorithm, task, tmp_path):
    assert levels_named(algorithm, tmp_path, **task) == [0, 1, 2, 3]


def test_pictures_are_standardised_and_replayed_with_all_their_digits(tmp_path):
    task = {"shape": (4, 4, 1), "shown": (5, 101_325)}
    assert levels_named("dqn", tmp_path, {"frames": 3000}, **task) == [0, 1, 2, 3]


def test_pe_saerl_leaves_the_units_of_your_own_environment_to_the_normaliser(tmp_path):
    assert levels_named("pe-saerl", tmp_path, {"frames": 6000}, shown=LARGE) == [0, 1, 2, 3]


@pytest.mark.parametrize(("wage", "action"), [(1000, 0), (-1000, 1)])
def test_an_offset_still_counts_where_episodes_can_be_ended(wage, action, tmp_path):
    jaxsaerl.train("dqn", env=partial(Cliff, wage), **LEARNER, workers=1, out=tmp_path)
    assert jaxsaerl.load_policy(tmp_path)([0]) == action


def test_an_offset_still_counts_where_an_episode_is_cut_as_soon_as_others_end(tmp_path):
    """The action 0 would go on being paid, but for the time limit."""
    settings = LEARNER | {"max_episode_frames": 1, "workers": 1}
    jaxsaerl.train("dqn", env=partial(Cliff, 1000), **settings, out=tmp_path)
    assert jaxsaerl.load_policy(tmp_path)([0]) == 0


@given(st.integers(0, 2**16), st.sampled_from([1e-6, 1, 1e6]), st.sampled_from([0, 1000]))
def test_reward_statistics_are_numpys_without_the_outlier(seed, unit, offset):
    usual = np.float32(unit * (np.random.default_rng(seed).normal(size=63) + offset))
    statistics, no = RewardStatistics.empty(), np.zeros(32, bool)
    for rewards in np.split(np.insert(usual, seed % 64, -1e9 * unit), 2):
        steps = Transition(None, None, jnp.asarray(rewards), no, no, ~no)
        statistics = statistics.after(steps, np.arange(32), ~no)
    found = statistics.standard()
    assert found.offset == pytest.approx(usual.mean() if offset else 0, rel=1e-5)
    wanted = usual.std() if offset else np.sqrt(np.mean(usual.astype(float) ** 2))
    assert found.scale == pytest.approx(wanted, rel=1e-3)


class Bytes(Levels):
    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Box(0, 255, (4, 4, 1), np.uint8)

    def show(self, level):
        return np.full((4, 4, 1), 3 + level, np.uint8)


def test_small_codes_in_bytes_are_told_apart_and_take_a_byte_each(tmp_path):
    jaxsaerl.train("dqn", env=Bytes, frames=3000, workers=1, test_episodes=1, out=tmp_path)
    assert Bytes().named_by(jaxsaerl.load_policy(tmp_path)) == [0, 1, 2, 3]
    stored = np.load(max(tmp_path.glob("checkpoints/*")))[
        "inner/experience/store/rows/observations"
    ]
    assert stored.dtype == np.uint8 and set(np.unique(stored)) == {0, 3, 4, 5, 6}


def test_the_replay_buffer_fits_the_budget_and_grows_with_it(tmp_path):
    settings = {"env": "CartPole-v1", "hidden": [4], "critic_updates": 0.05, "test_episodes": 1}
    jaxsaerl.train("dqn", **settings, frames=3000, out=tmp_path)
    before = dict(np.load(max(tmp_path.glob("checkpoints/*"))))
    jaxsaerl.resume(tmp_path, frames=9000)
    after = dict(np.load(max(tmp_path.glob("checkpoints/*"))))
    old, new = (
        x["inner/experience/store/rows/observations"].reshape(4, -1, 4) for x in (before, after)
    )
    assert old.shape[1] < 2000 < new.shape[1] < 6000
    for lane, rows in enumerate(before["inner/experience/store/filled"]):
        assert rows > 750 and np.array_equal(old[lane, :rows], new[lane, :rows])
    assert after["inner/experience/store/rows/acted"].sum() == results(tmp_path)[0][-1]["frames"]


def test_a_policy_of_format_2_still_leaves_a_tiny_variance_unscaled(tmp_path):
    run = shutil.copytree(Path(__file__).parent / "saved_runs/2-sac", tmp_path / "run")
    header, arrays = files.read_arrays(run / "policy.npz")
    actions = []
    for variance in (1, 1e-11):
        arrays["observations/variance"][0] = variance
        files.write_arrays(run / "policy.npz", header, arrays)
        actions.append(jaxsaerl.load_policy(run)([0.99, 0.1, -0.3]))
    assert header["format_version"] == 2 and actions[0] == actions[1]
