"""Both kinds of rollout on a toy whose episodes can be worked out by hand."""

from contextlib import closing
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import WalkPool, compiled_walk, pooled_walk

from jaxsaerl.policies.baselines import ConstantActor
from jaxsaerl.rollout import compiled, make_collector, reference_batch
from jaxsaerl.rollout.base import Request, Stream, Team

NAN = np.nan
both_kinds = pytest.mark.parametrize("walk", [compiled_walk, pooled_walk])


def request_for(members, episodes=2, **more):
    return Request(actor=ConstantActor(compiled_walk()), members=members, episodes=episodes, **more)


def play(env, speeds, round_=0, seed=0, playing=None, **more):
    members, request = np.float32(speeds)[:, None], request_for(len(speeds), **more)
    with closing(make_collector(env, seed)) as collector:
        return jax.device_get(collector.episodes(request, members, None, round_, playing))


@both_kinds
@pytest.mark.parametrize("chunk", [None, 1, 4])
def test_returns_and_steps_stop_with_the_episode_and_failures_stay_apart(walk, chunk):
    played = play(walk(), [1, 0.25, NAN, -1, 0.75, np.inf], chunk=chunk)
    np.testing.assert_array_equal(played.returns.T, [[3, 1.5, NAN, NAN, 3, NAN]] * 2)
    np.testing.assert_array_equal(played.steps.T, [[3, 6, 0, 1, 4, 0]] * 2)


@pytest.mark.parametrize("chunk", [None, 2])
def test_a_state_may_hold_empty_arrays_as_mujocos_do(monkeypatch, chunk):
    walk, empty = compiled_walk(), (jnp.zeros(0), jnp.zeros((0, 3)))

    def step(key, state, action):
        seen, position, *rest = walk.step(key, state[0], action)
        return seen, (position, empty), *rest

    env = replace(walk, reset=lambda key: (jnp.zeros(1), (jnp.zeros(1), empty)), step=step)
    monkeypatch.setattr(compiled, "_FIRST_PASS", 1)
    monkeypatch.setattr(compiled, "_batch_size", lambda team, members: 2)
    played = play(env, [1, 0.25, 0.75], chunk=chunk)
    np.testing.assert_array_equal(played.returns.T, [[3, 1.5, 3]] * 2)


@pytest.mark.parametrize("spread", [0.0, 1.0])
def test_compaction_plays_the_same_episodes_as_one_batch(monkeypatch, spread):
    speeds, keep = [0.25, 1, NAN, 3, 0.75, 0.5, 0.25], {"transitions": True, "moments": True}
    whole, sizes = play(compiled_walk(spread=spread), speeds, **keep), []
    monkeypatch.setattr(compiled, "_FIRST_PASS", 1)
    monkeypatch.setattr(compiled, "_batch_size", lambda team, members: sizes.append(members) or 3)
    regrouped = play(compiled_walk(spread=spread), speeds, **keep)
    assert sizes == [7]
    jax.tree.map(np.testing.assert_array_equal, regrouped, whole)
    if not spread:
        np.testing.assert_array_equal(regrouped.steps.T, [[6, 3, 0, 1, 4, 6, 6]] * 2)


@pytest.mark.parametrize(
    ("members", "weights", "size"),
    [(6, 2**20, 6), (15, 2**20, 15), (17, 2**20, 9), (2048, 1024, 64), (100, 1024, 100)],
)
def test_a_compacted_batch_fits_the_cache_but_is_never_tiny(monkeypatch, members, weights, size):
    team = Team(np.broadcast_to(np.float32(0), (members, weights)), None)
    monkeypatch.setattr(compiled.hardware, "on_cpu", lambda: True)
    assert compiled._batch_size(team, members) == size
    monkeypatch.setattr(compiled.hardware, "on_cpu", lambda: False)
    assert compiled._batch_size(team, members) == members


@both_kinds
def test_transitions_tell_termination_from_truncation(walk):
    kept = play(walk(), [1, 0.25, 0.5], episodes=1, transitions=True).transitions
    observations, actions, rewards, terminated, truncated, live = (part[:, 0] for part in kept)
    assert observations[0].ravel().tolist() == [0, 1, 2, 3, 0, 0, 0]
    assert observations[1].ravel().tolist() == [0, 0.25, 0.5, 0.75, 1, 1.25, 1.5]
    assert (
        actions[0].ravel().tolist() == rewards[0].tolist() == live[0].tolist() == [1] * 3 + [0] * 3
    )
    # The last member ends just as time runs out, which is a termination.
    assert np.argwhere(terminated).tolist() == [[0, 2], [2, 5]]
    assert np.argwhere(truncated).tolist() == [[1, 5]]


@both_kinds
def test_moments_cover_the_observations_that_were_acted_on(walk):
    played = play(walk(), [1, 0.25], episodes=1, moments=True)
    seen = [np.arange(3), np.arange(6) / 4]
    np.testing.assert_allclose(played.observation_mean.ravel(), [s.mean() for s in seen], 1e-6)
    np.testing.assert_allclose(played.observation_variance.ravel(), [s.var() for s in seen], 1e-6)


def first_positions(played):
    return np.asarray(played.transitions.observations[:, :, 0, 0])


@both_kinds
def test_members_share_starts_but_episodes_rounds_seeds_and_streams_do_not(walk):
    variants = [{}, {"round_": 1}, {"seed": 1}, {"stream": Stream.TEST}]
    starts = [
        first_positions(play(walk(spread=1.0), [1, 0.5, 0.25], transitions=True, **variant))
        for variant in variants
    ]
    assert all((own == own[0]).all() for own in starts)
    assert len(np.unique(starts)) == 2 * len(variants)


@pytest.mark.parametrize(
    "env", [compiled_walk(spread=1), pooled_walk(spread=1), pooled_walk(spread=1, replayable=False)]
)
def test_a_round_does_not_depend_on_what_was_played_before(env):
    members = np.ones((1, 1), np.float32)
    request = request_for(1, transitions=True)
    with closing(make_collector(env, 0)) as own:
        rounds = [
            first_positions(own.episodes(request, members, None, round_))
            for round_ in (0, 1, 2, 3, 1)
        ]
    np.testing.assert_array_equal(rounds[1], rounds[4])
    np.testing.assert_array_equal(rounds[3], first_positions(play(env, [1], 3, transitions=True)))


@both_kinds
def test_a_reference_batch_holds_only_real_states_and_counts_its_frames(walk):
    observations, frames = reference_batch(walk(max_steps=2, spread=1.0), seed=0, size=20)
    assert (observations.shape, frames) == ((20, 1), 4 * 2)
    assert observations.all() and 1 < len(np.unique(observations)) <= frames


@both_kinds
def test_members_that_are_not_playing_cost_no_frames(walk):
    played = play(walk(), [1, 0.5, 1], playing=np.array([False, True, False]))
    np.testing.assert_array_equal(played.returns.T, [[NAN, 3, NAN]] * 2)
    np.testing.assert_array_equal(played.steps.T, [[0, 6, 0]] * 2)


@both_kinds
def test_an_episode_without_rewards_is_truncated_as_stalled(walk):
    played = play(walk(), [0, 0.25], episodes=1, stall_steps=2, transitions=True)
    assert played.steps.ravel().tolist() == [2, 6] and not played.transitions.terminated.any()
    assert np.argwhere(played.transitions.truncated[:, 0]).tolist() == [[0, 1], [1, 5]]


def test_testing_the_predicate_once_a_block_plays_the_same_episodes(monkeypatch):
    arguments = compiled_walk(max_steps=21, spread=1.0), [0.1, 1, NAN, 0.15]
    each_step = play(*arguments, transitions=True, moments=True)
    monkeypatch.setattr(compiled.hardware, "on_cpu", lambda: False)
    in_blocks = play(*arguments, transitions=True, moments=True)
    jax.tree.map(np.testing.assert_array_equal, in_blocks, each_step)
    assert each_step.steps.max() == 21


def walking(t, observations, ages):
    """One ends in three steps, one meets a time limit of four, and one blows up."""
    return jnp.array([[1.0], [0.5], [-1.0]]), t


def stretches(env, *lengths, envs=None):
    """The `Envs` at the end, and the last stretch's steps."""
    with closing(make_collector(env, 0)) as collector:
        envs = envs or collector.start(jax.random.key(0), 3)
        for length in lengths:
            envs, played = collector.steps(envs, walking, length, jax.random.key(1))
    return envs, jax.device_get(played)


@both_kinds
def test_steps_restart_episodes_and_keep_the_observation_that_ended_each(walk):
    steps, following, ages, returns, extras, _ = stretches(walk(4), 5)[1]
    assert steps.observations[..., 0].T.tolist() == [[0, 1, 2, 0, 1], [0, 0.5, 1, 1.5, 0], [0] * 5]
    assert following[:, :2, 0].T.tolist() == [[1, 2, 3, 1, 2], [0.5, 1, 1.5, 2, 0.5]]
    assert steps.terminated.T.tolist() == [[0, 0, 1, 0, 0], [0] * 5, [1] * 5]
    assert np.argwhere(steps.truncated).tolist() == [[3, 1]]
    assert ages.T.tolist() == [[0, 1, 2, 0, 1], [0, 1, 2, 3, 0], [0] * 5]
    assert np.nan_to_num(returns.T).tolist() == [[0, 0, 3, 0, 0], [0, 0, 0, 2, 0], [0] * 5]
    assert steps.live.all(axis=0).tolist() == [1, 1, 0] and not steps.rewards[:, 2].any()
    assert extras.tolist() == [0, 1, 2, 3, 4]


def test_a_lost_life_ends_what_is_learnt_from_but_not_the_episode():
    class Mortal(WalkPool):
        def step(self, actions, envs):
            outcome = super().step(actions, envs)
            return outcome._replace(lives=np.where(outcome.observations[:, 0] < 1.5, 3, 2))

    played = stretches(replace(pooled_walk(9), make_pool=lambda seeds, _: Mortal(seeds, 0)), 6)[1]
    assert played.transitions.terminated[:, 1].tolist() == [0, 0, 1, 0, 0, 1]
    assert np.nan_to_num(played.returns[:, 1]).tolist() == [0, 0, 0, 0, 0, 3]


def test_a_new_pool_returns_to_the_middle_of_an_episode_or_says_that_it_cannot(caplog):
    env = pooled_walk(4, spread=1.0)
    paused, expected = stretches(env, 7)[0], stretches(env, 7, 6)
    assert paused.steps.any() and paused.states.resets.min() > 1
    jax.tree.map(np.testing.assert_array_equal, stretches(env, 6, envs=paused), expected)
    assert not caplog.text
    played = stretches(pooled_walk(4, spread=0.5), 1, envs=paused)[1]
    assert not played.ages.any() and "will not repeat" in caplog.text
