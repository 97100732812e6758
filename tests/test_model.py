"""`pe-saerl --surrogate model`. tests/test_algorithms.py drives it as it does every algorithm."""

from contextlib import closing
from functools import partial

import gymnasium
import jax
import numpy as np
import pytest
from folders import results
from gymnasium import spaces

import jaxsaerl as js

MODEL = {"surrogate": "model", "workers": 1, "test_episodes": 1}
STEPS, GROWTH, COST = 20, 1.1, 4.0


class Regulator(gymnasium.Env):
    """x' = 1.1 x + u, at a cost of x² + 4 u². Its units are a scale and an origin."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self, shown, paid):
        self.shown, self.paid = shown, paid

    def show(self, x):
        return np.float32([self.shown[0] * x + self.shown[1]])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1)
        return self.show(self.x), {}

    def step(self, action):
        cost = self.x**2 + COST * float(action[0]) ** 2
        self.x = np.clip(GROWTH * self.x + float(action[0]), -3, 3)
        return self.show(self.x), self.paid[1] - self.paid[0] * cost, False, False, {}

    def cost_of(self, policy, x):
        total = 0.0
        for _ in range(STEPS):
            u = float(policy(self.show(x))[0])
            total, x = total + x**2 + COST * u**2, GROWTH * x + u
        return total


@pytest.mark.slow
@pytest.mark.parametrize(("shown", "paid"), [((1e-6, 0), (1e6, 0)), ((1, 1000), (1, -1000))])
def test_a_linear_system_is_regulated_nearly_as_riccati_says_in_any_units(shown, paid, tmp_path):
    make = partial(Regulator, shown, paid)
    settings = {"frames": 500, "max_episode_frames": STEPS, "hidden": [], "step_size": 0.05}
    js.train("pe-saerl", env=make, **MODEL, **settings, surrogate_generations=40, out=tmp_path)
    least = 0.0  # The cost from x = 1.
    for _ in range(STEPS):
        least = 1 + GROWTH**2 * least * COST / (COST + least)
    policy = js.load_policy(tmp_path)
    assert least <= np.mean([make().cost_of(policy, x) for x in (-1, 1)]) < 1.15 * least


class Ledge(gymnasium.Env):
    """A step costs 1. Five to the right end the episode with 20, and two to the left with -20."""

    observation_space, action_space = spaces.Box(-2, 5, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.x = 0
        return np.float32([0]), {}

    def step(self, action):
        self.x += 2 * action - 1
        reward = {5: 20, -2: -20}.get(self.x, -1)
        return np.float32([self.x]), reward, reward != -1, False, {}


def test_ends_are_learnt_and_a_run_resumes_exactly(tmp_path):
    settings = MODEL | {"env": Ledge, "frames": 260, "max_episode_frames": 12, "hidden": []}
    settings |= {"search": "snes", "population": 8}
    run = js.train("pe-saerl", **settings, out=tmp_path / "whole")
    assert run["test_return"] == 20 - 4 and run["frames"] < 260 + 12
    js.train("pe-saerl", **settings | {"frames": 225}, out=tmp_path / "parts")
    js.resume(tmp_path / "parts", frames=260, env=Ledge)
    (log, policy), (again, same) = (results(tmp_path / name) for name in ("whole", "parts"))
    assert [x["return_mean"] for x in log] == [x["return_mean"] for x in again] and policy == same


class Lanes(gymnasium.Env):
    """The first action is for a lane. Lane 0 pays 0.5 a step. Lane 1 pays `first` at once, and then
    one of `later` at random, most often more."""

    observation_space, action_space = spaces.Box(0, 1, (2,)), spaces.Discrete(2)

    def __init__(self, first, later):
        self.first, self.later = first, later

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.lane = None
        return np.float32([0, 0]), {}

    def step(self, action):
        reward = self.first if self.lane is None else self.np_random.choice(self.later)
        self.lane = action if self.lane is None else self.lane
        return np.float32([1, self.lane]), reward if self.lane else 0.5, False, False, {}


@pytest.mark.slow
@pytest.mark.parametrize(("first", "later"), [(-1000, [1]), (1, [2, 2, -10])])
def test_no_challenger_takes_a_huge_toll_or_a_gamble_that_usually_pays(first, later):
    settings = MODEL | {"frames": 400, "max_episode_frames": 20, "surrogate_generations": 30}
    with closing(js.algorithms.pe_saerl(partial(Lanes, first, later), **settings)) as algorithm:
        for seed in range(2):
            state, returns = algorithm.init(jax.random.key(seed)), []
            while state.frames < 400:
                state, row = algorithm.step(state)
                returns.append(float(row["return_mean"]))
            assert returns[-3:] == [20 * 0.5] * 3


def test_a_long_episode_is_stored_whole_however_small_the_budget():
    settings = {"frames": 1, "max_episode_frames": 5000, "hidden": []}
    with closing(js.algorithms.pe_saerl(partial(Lanes, 0.5, [0.5]), **MODEL, **settings)) as made:
        state = made.run(jax.random.key(0))
    assert state.inner.experience.store.rows.acted.sum() == state.frames == 5000


@pytest.mark.slow
def test_a_run_is_refused_where_xla_says_that_a_step_would_not_fit(monkeypatch):
    settings = {"frames": "20M", "replay_size": "20M", "surrogate": "model"}
    make = partial(js.algorithms.pe_saerl, "Pendulum-v1", **settings)
    made = make()
    step = jax.jit(made.step).lower(jax.eval_shape(made.init, jax.random.key(0)))
    sizes = step.compile().memory_analysis()
    needed = sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + sizes.output_size_in_bytes
    monkeypatch.setattr("jaxsaerl.runtime.memory.host_bytes", lambda: needed)
    with pytest.raises(js.InputError, match="lower --replay-size"):
        make()


def test_imagined_episodes_need_no_memory_for_simulators(monkeypatch):
    monkeypatch.setattr("jaxsaerl.runtime.memory.host_bytes", lambda: int(2e9))
    settings = MODEL | {"frames": 100, "max_episode_frames": 12, "population": 2000, "episodes": 8}
    js.algorithms.pe_saerl(Ledge, **settings).close()
    with pytest.raises(js.InputError, match="the environments"):
        js.algorithms.pe_saerl(Ledge, **settings | {"surrogate": "none"})


@pytest.mark.slow
def test_only_a_real_return_on_the_same_start_replaces_the_elite():
    small = {"hidden": [], "population": 4, "surrogate_generations": 2, "max_episode_frames": 50}
    algorithm = js.algorithms.pe_saerl("Pendulum-v1", frames=1200, surrogate="model", **small)
    state, outcomes, best = algorithm.init(jax.random.key(0)), set(), -np.inf
    for _ in range(24):
        before, searches = algorithm.current_policy(state)[0], state.inner.searches
        state, row = algorithm.step(state)
        changed = not np.array_equal(before, algorithm.current_policy(state)[0])
        if state.inner.trials <= 1:  # Random play, or the elite on a new start.
            assert not changed and row["return_mean"] != best
            best = row["return_mean"]
            outcomes |= {"no challenger"} if state.inner.searches > searches else set()
        else:
            assert changed == (row["return_mean"] >= best)
            best, outcomes = max(best, row["return_mean"]), outcomes | {changed}
        assert row["frames"] == 50
    assert outcomes == {False, True, "no challenger"}


@pytest.mark.slow
def test_validation_follows_the_elites_returns_and_not_those_of_random_play_or_a_loser():
    small = {"hidden": [], "population": 4, "surrogate_generations": 2, "max_episode_frames": 50}
    algorithm = js.algorithms.pe_saerl(
        "Pendulum-v1", frames=5000, surrogate="model", validation_episodes=1, **small
    )
    state, level = algorithm.init(jax.random.key(0)), np.nan
    for _ in range(12):
        state, row = algorithm.step(state)
        own = row["elite_return"]
        level = own if np.isnan(level) else level + (own - level) / 5
        np.testing.assert_allclose(state.validation.trend.level, level, rtol=1e-5)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"env": "Breakout-MinAtar"}, "predicts vectors"),
        ({"env": "Pendulum-v1(delay_reward=True)"}, "needs each step's reward"),
        ({"search": "ncs"}, "cannot rank a kept population"),
        ({"surrogate_generations": 0}, "at least 1"),
        ({"network": "gru"}, "use --history"),
        ({"follow_gradient": True}, "needs the critic"),
        ({"candidates": 4}, "reads --candidates"),
        ({"spoil": "flip"}, "reads --spoil"),
        ({"critic_hidden": [8]}, "reads --critic-hidden"),
        ({"embedding": "behaviour"}, "reads --embedding"),
    ],
)
def test_what_a_model_cannot_do_or_does_not_read_is_refused(settings, cause):
    with pytest.raises(js.InputError, match=cause):
        js.algorithms.pe_saerl(
            **{"env": "Pendulum-v1", "frames": 1, "surrogate": "model"} | settings
        )


def test_a_model_is_only_for_pe_saerl_on_an_environment():
    with pytest.raises(js.InputError, match="is for the algorithm pe-saerl"):
        js.algorithms.ces("Pendulum-v1", frames=1, surrogate="model")
    with pytest.raises(js.InputError, match="need policies that play"):
        js.Optimiser("pe-saerl", np.zeros(2), surrogate="model")
