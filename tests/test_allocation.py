"""Who gets `saerl`'s frames: the learner or the population."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxsaerl.rollout.base import Steps, Transition
from jaxsaerl.search.allocation import LEARNER, NOBODY, Owners, Standing, population_share


def standing_after(curve):
    """Each step of the `curve` has so many episodes that earlier ones hardly count."""
    standing, owner = Standing(), jnp.full((4000, 1), LEARNER)
    for value in curve:
        standing = standing.after(owner, jnp.full((4000, 1), float(value)), 1)
    return standing


@pytest.mark.parametrize(
    ("curve", "step"),
    [([0, 10, 20, 30], 4), ([0, 0, 0, 0], 1), ([0, 100, 114, 125], 2), ([0, 100, 114, 127], 4)],
)
def test_a_record_needs_a_gain_that_grows_as_the_cube_root_of_the_frames(curve, step):
    assert standing_after(curve).record_at == 4000 * step


@pytest.mark.parametrize(
    ("tried", "record_at", "fitness", "share"),
    [
        (0, 100, -np.inf, 0.05),
        (0, 20, -np.inf, 0.8**2),
        (80, 20, 900, 0.8**2),
        (80, 20, 60, 0.5 * 0.8**2),
        (80, 20, -50, 0.2 * 0.8**2),
        (20, 20, -50, 0.5 * 0.8**2),
        (99, 1, -50, 0.05),
    ],
)
def test_the_share_by_hand(tried, record_at, fitness, share):
    standing = Standing(100 - tried, tried, first=10, record=110, record_at=record_at)
    assert population_share(standing, fitness) == pytest.approx(share)


@given(st.sampled_from([1e-6, 1, 1e6]), st.integers(-1000, 1000))
def test_the_share_has_no_unit_and_no_origin(unit, origin):
    *curve, fitness = unit * (origin + np.array([0, 100, 110, 120, 90]))
    standing = standing_after(curve)._replace(learner_frames=0, population_frames=16_000)
    assert population_share(standing, fitness) == pytest.approx(0.75 * 0.5**2, rel=0.01)


def test_the_learners_level_leaves_out_the_members_and_episodes_under_way():
    owner = jnp.array([LEARNER, LEARNER, LEARNER, NOBODY, 0])
    returns = jnp.array([1, 3, jnp.nan, 50, 99])
    standing = Standing().after(owner, returns, 4)
    assert standing == (16, 4, (2, 2, 1), 2, 2, 20)


def played(owners, rewards, ages):
    never = jnp.zeros_like(owners, bool)
    return Steps(Transition(None, None, rewards, never, never, ~never), None, ages, None, owners)


def test_members_take_turns_in_their_share_of_the_environments_until_they_have_had_too_much():
    queue, zeros = jnp.array([7, 8, 9]), jnp.zeros((1, 4), int)
    owners = Owners.none(4).redrawn(queue, 0.3)
    assert owners.following.tolist() == [7, 8, LEARNER, LEARNER]
    assert owners.at(2, jnp.array([2, 3, 0, 9])).tolist() == [7, LEARNER, LEARNER, LEARNER]
    owners = owners.after(played(owners.following[None], zeros, zeros), 0, 0.3)
    assert owners.owed == pytest.approx(4 * 0.3 - 2)
    assert (owners.redrawn(queue, 0.3).following == LEARNER).all()
    restarted = owners.without_members()
    assert restarted.current.tolist() == [NOBODY, NOBODY, LEARNER, LEARNER]
    assert restarted.owed == owners.owed
    assert owners._replace(owed=0).redrawn(queue, 0.3).following[:2].tolist() == [9, 7]


def test_only_a_member_stalls_and_a_reward_starts_the_count_again():
    steps = played(jnp.array([[0, 0, LEARNER]] * 2), jnp.array([[0, 1, 0], [0, 0, 0]]), 1)
    owners = Owners.none(3)._replace(unrewarded=jnp.full(3, 8)).after(steps, 10, 0.5)
    assert owners.unrewarded.tolist() == [10, 1, 10]
    assert owners.stalled.tolist() == [True, False, False]
