from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxsaerl.envs.families import PooledSimulator, Simulator, TaskFamily
from jaxsaerl.envs.locomotion import NAVIGATION
from jaxsaerl.maml import Gaussian, task_samples
from jaxsaerl.rollout.tasks import TaskCollector


def steady(params, observations):
    """The action `params[:-1]` whatever it sees, with the log-std `params[-1]`."""
    mean = jnp.tile(params[:-1], (len(observations), 1))
    return Gaussian(mean, jnp.full(mean.shape[1], params[-1]))


def play(family, params, goals, rollouts=3, chunk=4):
    keys = jax.random.split(jax.random.key(0), len(params))
    return TaskCollector(family, steady, rollouts, chunk).episodes(
        jnp.array(params), jnp.array(goals), keys
    )


def walk(step=lambda x, action: x + action, **changes):
    """A walk along a line, paid its position until that passes the goal."""

    def advance(x, action):
        x = step(x, action)
        return x, x, {"x": x[0]}

    simulator = Simulator(1, lambda key: (jnp.zeros(1), jnp.zeros(1)), advance, **changes)
    return TaskFamily(
        "walk", simulator, 10, (0, 1), lambda g, o, a: o["x"], lambda g, o: o["x"] > g
    )


class WalkPool:
    """The same walk in NumPy. It ends an episode itself past 3.5."""

    def __init__(self, seeds):
        self.size = len(seeds)

    def reset(self):
        self.x = np.zeros((self.size, 1), np.float32)
        return self.x.copy()

    def step(self, actions, ids):
        assert (self.x[ids] <= 3.5).all() and (np.abs(actions) <= 1).all()
        self.x[ids] += actions
        return self.x[ids], self.x[ids, 0] > 3.5


def test_navigation_by_hand():
    # The first policy's action is clipped to (1, 0), and arrives with its third step.
    _, summary = play(NAVIGATION, [[5.0, 0, -30], [0, 0, -30]], [[0.3, 0.005], [0.3, -0.4]])
    arriving = -np.hypot([0.2, 0.1, 0], 0.005).sum()
    assert_allclose(summary.returns, [arriving, -100 * 0.5], rtol=1e-5)
    assert_array_equal(summary.length, [3, 100])
    assert_array_equal(summary.frames, [9, 300])


def test_a_task_plays_the_same_in_any_chunk_and_skipping_ended_episodes_changes_nothing():
    args = [[0.5, 0.0]] * 4, [1.0, 2.0, 3.0, 50.0]
    played, expected = play(walk(), *args)
    assert len(np.unique(played.live.sum(-1))) > 3
    for family, chunk in ((walk(), 1), (walk(block=2), 4)):
        other, summary = play(family, *args, chunk=chunk)
        assert_array_equal(other.live, played.live)
        assert_allclose(other.observations[other.live], played.observations[played.live], 1e-6)
        jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5), summary, expected)


def test_a_pool_steps_only_live_episodes_and_gives_what_a_compiled_simulator_would():
    pooled = PooledSimulator(1, 1, WalkPool, lambda x: x, lambda before, after: {"x": after[0]})
    family = replace(walk(), simulator=pooled)
    args = [[2.0, -30], [0.25, -30], [np.nan, 0], [1, -30]], [50.0, 50.0, 50.0, 1.5]
    _, summary = play(family, *args, chunk=2)
    assert_allclose(summary.returns, [1 + 2 + 3 + 4, 0.25 * 55, np.nan, 1 + 2])
    assert_array_equal(summary.frames, [12, 30, 0, 6])
    assert_array_equal(summary.blown_up, [0, 0, 3, 0])


@pytest.mark.parametrize("wreck", [np.nan, np.inf, -1e30])
def test_an_episode_that_blows_up_is_masked_whole_and_counted(wreck):
    family = walk(lambda x, action: jnp.where(x < -1, wreck, x + action))
    played, summary = play(family, [[0.0, 0.0]], [1e9], rollouts=20)
    wrecked = (played.observations[0] < -1).any((1, 2))
    assert 0 < wrecked.sum() < 20 and summary.blown_up[0] == wrecked.sum()
    assert_array_equal(played.live[0].any(1), ~wrecked)
    assert_allclose(summary.returns[0], played.rewards[0, ~wrecked].sum(1).mean(), rtol=1e-5)
    samples = task_samples(*(x[0] for x in (*played[:3], played.live)), discount=0.99, trace=1.0)
    assert all(np.isfinite(x).all() for x in samples)


def test_blowing_up_after_the_end_does_not_count():
    family = walk(lambda x, action: jnp.where(x > 2.5, np.nan, x + action))
    _, summary = play(family, [[1.0, -30]], [2.5])
    assert (summary.returns[0], summary.blown_up[0]) == (1 + 2 + 3, 0)
