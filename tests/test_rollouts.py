"""Both kinds of rollout on a toy whose episodes can be worked out by hand."""

from contextlib import closing

import jax
import numpy as np
import pytest
from jaxsaerl.rollout.play import make_player, reference_batch
from toys import compiled_walk, pooled_walk

from jaxsaerl.policies.blind import ConstantActor
from jaxsaerl.rollout import heats
from jaxsaerl.rollout.base import Request, Stream, Team

NAN = np.nan
both_kinds = pytest.mark.parametrize("walk", [compiled_walk, pooled_walk])


def player(env, members, episodes=2, seed=0, stream=Stream.TRAIN, **more):
    request = Request(seed=seed, stream=stream, members=members, episodes=episodes, **more)
    return closing(make_player(env, ConstantActor(), request))


def play(env, speeds, round_=0, **request):
    with player(env, len(speeds), **request) as own:
        return jax.device_get(own.play(np.float32(speeds)[:, None], None, round_))


@both_kinds
@pytest.mark.parametrize("chunk", [None, 1, 4])
def test_returns_and_steps_stop_with_the_episode_and_failures_stay_apart(walk, chunk):
    played = play(walk(), [1, 0.25, NAN, -1, 0.75, np.inf], chunk=chunk)
    np.testing.assert_array_equal(played.returns.T, [[3, 1.5, NAN, NAN, 3, NAN]] * 2)
    np.testing.assert_array_equal(played.steps.T, [[3, 6, 0, 1, 4, 0]] * 2)


@pytest.mark.parametrize("spread", [0.0, 1.0])
def test_heats_play_the_same_episodes_as_one_batch(monkeypatch, spread):
    speeds, keep = [0.25, 1, NAN, 3, 0.75, 0.5, 0.25], {"transitions": True, "moments": True}
    whole, sizes = play(compiled_walk(spread=spread), speeds, **keep), []
    monkeypatch.setattr(heats, "_FIRST_LAP", 1)
    monkeypatch.setattr(heats, "_heat_size", lambda team, members: sizes.append(members) or 3)
    regrouped = play(compiled_walk(spread=spread), speeds, **keep)
    assert sizes == [7]
    jax.tree.map(np.testing.assert_array_equal, regrouped, whole)
    if not spread:
        np.testing.assert_array_equal(regrouped.steps.T, [[6, 3, 0, 1, 4, 6, 6]] * 2)


@pytest.mark.parametrize(
    ("members", "weights", "size"),
    [(6, 2**20, 6), (15, 2**20, 15), (17, 2**20, 9), (2048, 1024, 64), (100, 1024, 100)],
)
def test_a_heat_fits_the_cache_but_is_never_tiny(monkeypatch, members, weights, size):
    team = Team(np.broadcast_to(np.float32(0), (members, weights)), None)
    monkeypatch.setattr(heats.hardware, "on_cpu", lambda: True)
    assert heats._heat_size(team, members) == size
    monkeypatch.setattr(heats.hardware, "on_cpu", lambda: False)
    assert heats._heat_size(team, members) == members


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
    with player(env, 1, transitions=True) as own:
        rounds = [first_positions(own.play(members, None, round_)) for round_ in (0, 1, 2, 3, 1)]
    np.testing.assert_array_equal(rounds[1], rounds[4])
    np.testing.assert_array_equal(rounds[3], first_positions(play(env, [1], 3, transitions=True)))


@both_kinds
def test_a_reference_batch_holds_only_real_states_and_counts_its_frames(walk):
    observations, frames = reference_batch(walk(max_steps=2, spread=1.0), seed=0, size=20)
    assert (observations.shape, frames) == ((20, 1), 4 * 2)
    assert observations.all() and 1 < len(np.unique(observations)) <= frames
