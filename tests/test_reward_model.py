"""Learning from whole returns, where episodes are paid only at their ends."""

from functools import partial

import gymnasium
import jax
import numpy as np
import pytest
from folders import metrics, results
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from hypothesis import given
from hypothesis import strategies as st

import jaxsaerl as js
from jaxsaerl.learner.reward_model import ridge

SMALL = {"hidden": [32], "learning_rate": 3e-3, "workers": 1, "test_episodes": 4}


class Quiz(gymnasium.Env):
    """Forty cues of ±1, whose sign is the right answer. The score comes after the last."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)
    spec = EnvSpec("Quiz", max_episode_steps=40)

    def __init__(self, unit=1, offset=0, ends=False, timely=False):
        self.unit, self.offset, self.ends, self.timely = unit, offset, ends, timely

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.asked = self.owed = 0
        return self.ask(0), {}

    def ask(self, mark):
        self.cue = self.np_random.integers(2)
        return np.float32([2 * self.cue - 1, mark])

    def step(self, action):
        right, self.asked = action == self.cue, self.asked + 1
        self.owed += self.unit * right + self.offset
        last, paid = self.asked == 40, 0.0
        if last or self.timely:
            paid, self.owed = self.owed, 0
        return self.ask(right), paid, last and self.ends, last and not self.ends, {}


@pytest.mark.parametrize(
    "task", [{}, {"ends": True}, {"unit": 1e-6}, {"unit": 1e6}, {"offset": 1000}], ids=str
)
def test_a_reward_that_comes_at_the_end_is_traced_to_its_steps(task, tmp_path):
    js.train("dqn", env=partial(Quiz, **task), frames=3000, **SMALL, out=tmp_path)
    policy = js.load_policy(tmp_path)
    assert [policy([cue, mark]) for cue in (-1, 1) for mark in (0, 1)] == [0, 0, 1, 1]
    assert metrics(tmp_path)[-1]["reward_model"]


@pytest.mark.parametrize(
    "env", [partial(Quiz, timely=True), "gymnasium:FrozenLake-v1(is_slippery=False)"]
)
def test_timely_rewards_and_a_goals_reward_are_left_as_they_are(env, tmp_path):
    js.train("dqn", env=env, frames=4000, random_frames=2000, **SMALL, out=tmp_path)
    lines = metrics(tmp_path)
    assert any(x["return_mean"] for x in lines) and not any(x["reward_model"] for x in lines)


def test_it_resumes_exactly_and_works_when_the_buffer_has_wrapped_round(tmp_path):
    settings = {"env": "CartPole-v1(delay_reward=True)", "hidden": [32], "replay_size": 1100}
    settings |= {"max_episode_frames": 50, "schedule_frames": 4000}
    whole = js.train("dqn", **settings, frames=4000, out=tmp_path / "whole")
    js.train("dqn", **settings, frames=2000, out=tmp_path / "parts")
    js.resume(tmp_path / "parts", frames=4000)
    assert results(tmp_path / "parts")[1] == results(tmp_path / "whole")[1]
    wrapped = [line for line in metrics(tmp_path / "whole") if line["frames"] > 2000]
    assert whole["test_return"] > 45 and all(line["reward_model"] for line in wrapped)


@pytest.mark.slow
def test_saerl_swings_up_a_pendulum_that_is_paid_at_the_end(tmp_path):
    run = js.train("saerl", env="Pendulum-v1(delay_reward=True)", frames="20k", out=tmp_path)
    assert run["test_return"] > -300


@given(st.integers(0, 2**16))
def test_ridge_finds_a_linear_law_and_its_error_on_rows_left_out_is_the_noises(seed):
    random = np.random.default_rng(seed)
    inputs, law = np.c_[np.ones(200), random.normal(size=(200, 3))], random.normal(size=4)
    targets = inputs @ law + random.normal(0, 0.01, 200)
    weights, error = jax.jit(ridge)(inputs, targets)
    others = [np.arange(200) != i for i in range(200)]
    left_out = [
        targets[~rest] - inputs[~rest] @ np.linalg.lstsq(inputs[rest], targets[rest])[0]
        for rest in others
    ]
    np.testing.assert_allclose(weights, law, atol=0.01)
    assert error == pytest.approx(np.sum(np.square(left_out)), rel=0.05)
