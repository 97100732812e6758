"""However a run ends, it saves its latest policy, unless an earlier one is known to be better."""

import time
from functools import partial

import gymnax
import jax
import jax.numpy as jnp
import pytest
from folders import metrics
from levels import Levels

import jaxsaerl

QUICK = {"hidden": [32, 32], "critic_hidden": [32, 32], "learning_rate": 3e-3}
# A validation takes 400 frames, so only the first few steps are followed by one.
LEVELS = {"env": partial(Levels, continuous=True), "validation_episodes": 40, "workers": 1}
LEVELS |= QUICK | {"test_episodes": 10, "random_frames": 200}


def latest(run):
    return metrics(run)[-1]["return_mean"]


@pytest.mark.parametrize("algorithm", ["saerl", "sac"])
@pytest.mark.parametrize("end", ["budget", "raised budget", "time", "signal"])
def test_a_run_that_ends_long_after_a_validation_saves_what_it_has_learnt(algorithm, end, tmp_path):
    def interrupt(line):
        if line["frames"] >= 2000 and end == "signal":
            raise KeyboardInterrupt
        if line["frames"] >= 2000:
            time.sleep(max(3 - line["seconds"], 0))

    settings = LEVELS | {"schedule_frames": 6000, "out": tmp_path}
    settings |= {"population_share": 0} if algorithm == "saerl" else {}
    if end == "budget":
        jaxsaerl.train(algorithm, **settings, frames=2000)
    elif end == "raised budget":
        jaxsaerl.train(algorithm, **settings | {"schedule_frames": None}, frames=500)
        jaxsaerl.resume(tmp_path, frames=1900, env=LEVELS["env"])
    elif end == "time":
        jaxsaerl.train(algorithm, **settings, frames=6000, max_seconds=3, callback=interrupt)
    else:
        with pytest.raises(KeyboardInterrupt):
            jaxsaerl.train(
                algorithm, **settings, frames=6000, checkpoint_seconds=1e-6, callback=interrupt
            )
    # The best return is 10, and an untrained policy has 0.
    saved = jaxsaerl.evaluate(tmp_path, env=LEVELS["env"], episodes=10)["mean"]
    assert saved > latest(tmp_path) - 1 > 4


class Faulty(type(gymnax.make("CartPole-v1")[0])):
    """Whatever is played, a fifth of its starts pay NaN."""

    def reset_env(self, key, params):
        observation, state = super().reset_env(key, params)
        return observation, state.replace(time=jnp.where(jax.random.uniform(key) < 0.2, -9, 0))

    def step_env(self, key, state, action, params):
        observation, after, reward, *rest = super().step_env(key, state, action, params)
        return observation, after, jnp.where(state.time < 0, jnp.nan, reward), *rest


@pytest.mark.parametrize(("algorithm", "frames"), [("ppo", 30_000), ("ncs", 60_000)])
def test_starts_that_fail_for_every_policy_do_not_keep_the_first_one(algorithm, frames, tmp_path):
    settings = {"frames": frames, "validation_episodes": 20, "max_episode_frames": 100}
    run = jaxsaerl.train(algorithm, env=Faulty(), **settings, out=tmp_path)
    assert run["test_return"] > 80 and metrics(tmp_path)[-1]["validation_return"] > 80


@pytest.fixture(scope="module")
def swinging(tmp_path_factory):
    out = tmp_path_factory.mktemp("swinging")
    return jaxsaerl.train("sac", env="Pendulum-v1", frames="14k", **QUICK, out=out)


def test_a_new_critic_does_not_ruin_a_trained_actor(swinging, tmp_path):
    settings = {"frames": "4k", "test_every": 400, "validation_episodes": 0, "out": tmp_path}
    jaxsaerl.train("sac", env="Pendulum-v1", start_from=swinging["folder"], **settings)
    tests = [line["test_return"] for line in metrics(tmp_path)]
    assert min(tests) > swinging["test_return"] - 150 > -450 and tests[-1] != tests[0]


def test_a_run_never_saves_a_worse_policy_than_it_started_from(swinging, tmp_path):
    ruinous = {"learning_rate": 1.0, "frames": "12k", "out": tmp_path}
    run = jaxsaerl.train("ppo", env="Pendulum-v1", start_from=swinging["folder"], **ruinous)
    assert latest(tmp_path) < -900
    assert run["test_return"] == pytest.approx(swinging["test_return"], abs=1)


def test_a_run_whose_weights_become_nan_does_not_end_as_if_it_had_learnt(tmp_path):
    settings = {"frames": 400, "hidden": [4, 4], "critic_hidden": [4], "learning_rate": 1e30}
    with pytest.raises(jaxsaerl.RunError, match="weights are NaN"):
        jaxsaerl.train("sac", env="Pendulum-v1", **settings, out=tmp_path)
    assert not (tmp_path / "summary.json").exists()
