"""Who gets `saerl`'s frames: the learner or the population."""

import jax.numpy as jnp
import numpy as np
import pytest
from folders import metrics
from hypothesis import given
from hypothesis import strategies as st

import jaxsaerl
from jaxsaerl.algorithms.hybrid import Saerl
from jaxsaerl.evolution import allocation
from jaxsaerl.evolution.allocation import (
    LEAST_SHARE,
    MOST_SHARE,
    STALLED_SHARE,
    NextValidation,
    Standing,
)
from jaxsaerl.evolution.validation import Challenge, Validated


def elite_at(mean):
    return Validated(None, np.full((4, 1), mean, np.float32), np.float32(mean))


def share_after(curve, elite, unit=1.0, shift=0.0, margin=0, **limits):
    standing = Standing()
    for value in curve:
        standing = allocation.after_learning(standing, 2000, 20, unit * value + shift, margin)
    standing = allocation.after_validation(standing, 0, unit * curve[-1] + shift, True)
    best = elite_at(unit * elite + shift)
    return allocation.population_share(standing, best, **limits)


@given(st.sampled_from([1e-6, 1, 1e6]), st.integers(-5, 5))
def test_frames_go_by_where_the_learner_is_heading_in_any_unit_of_reward(unit, shift):
    rising, flat = np.linspace(0, 400, 10), [0, 20, *[40] * 30]
    share = lambda *known: share_after(*known, unit, 100 * shift * unit)  # noqa: E731
    assert share(rising, 1000) == LEAST_SHARE  # It will pass a policy that only stands.
    assert share(rising / 10, 1000) == MOST_SHARE
    assert share(flat, 40) == STALLED_SHARE and share([0] * 9, 0) == MOST_SHARE


def test_a_population_with_no_least_share_waits_only_while_the_learner_rises():
    assert share_after(np.linspace(0, 400, 10), 400, least=0) == 0
    assert share_after([0, 20, *[40] * 30], 40, least=0) == STALLED_SHARE
    assert share_after([0] * 9, 0, least=0) == MOST_SHARE


def test_on_atari_a_learner_rises_only_beyond_a_margin_over_random_play():
    def share(first, last, margin=allocation.ATARI_MARGIN):
        return share_after(np.linspace(first, last, 10), last, margin=margin, least=0)

    assert share(26, 35) == STALLED_SHARE and share(26, 35, margin=0) == 0
    assert share(26, 60) == share(-20, -18) == 0


def test_on_atari_a_validation_far_behind_the_population_overrules_rising_training_returns():
    standing, elite = Standing(), elite_at(60)
    for value in np.linspace(20, 50, 10):
        standing = allocation.after_learning(standing, 2000, 20, value)
    standing = allocation.after_validation(standing, 0, 30, True)
    # Halfway from random play to the elite is 40.
    for score, behind, share in [(39, True, MOST_SHARE), (41, True, 0), (39, False, 0)]:
        standing = allocation.compared(standing, score, 60, behind)
        assert allocation.population_share(standing, elite, least=0) == share


@pytest.mark.parametrize(("behind", "share"), [(True, MOST_SHARE), (False, STALLED_SHARE)])
def test_one_good_validation_protects_a_stalled_learner_only_if_it_is_the_elite(behind, share):
    standing = Standing()
    for value in [0, 20, *[40] * 30]:
        standing = allocation.after_learning(standing, 2000, 20, value)
    for value in [100, 40, 40]:
        standing = allocation.after_validation(standing, 0, value, behind)
    assert allocation.population_share(standing, elite_at(100)) == share


@pytest.mark.parametrize(
    ("validations", "share"),
    [
        ([40], 0),
        ([40] * 4, 0),
        ([40] * 5, MOST_SHARE / 2),  # 2.5 times the frames of the second, the first that counts.
        ([40] * 6, MOST_SHARE),
        ([1000, 40, 60, 90, 140, 210], 0),
        ([40, 40, 54, 54, 54, 54], 0),
        ([-40] * 6, MOST_SHARE),
        # After three times the frames, a clear rise is 40 * log2(3) / 3 = 21.1.
        ([40, 40, 45, 50, 55, 61], MOST_SHARE),
        ([40, 40, 45, 50, 55, 62], 0),
        ([40, 40, 40, 40, np.nan, np.nan], MOST_SHARE),
    ],
)
@pytest.mark.parametrize(("unit", "shift"), [(1, 0), (1e-3, -7)])
def test_a_learner_loses_frames_unless_validations_clearly_rise(validations, share, unit, shift):
    standing = allocation.after_learning(Standing(), 1, 20, shift)
    for value in validations:
        standing = allocation.after_validation(standing, 10_000, unit * value + shift, True)
    assert allocation.plateau_share(standing) == pytest.approx(share, abs=1e-3)
    assert allocation.plateau_share(standing._replace(population_frames=61_000)) == 0


@pytest.mark.parametrize(
    ("env", "by_returns", "share"),
    [("CartPole-v1", 0.1, 0.1), ("Pendulum-v1", 0.1, 0.6), ("Pendulum-v1", 0.7, 0.7)],
)
def test_only_sacs_plateau_raises_the_share(env, by_returns, share, tmp_path, monkeypatch):
    monkeypatch.setattr(allocation, "population_share", lambda *_: jnp.float32(by_returns))
    monkeypatch.setattr(allocation, "plateau_share", lambda _: 0.6)
    settings = {"frames": 1, "hidden": [4], "max_episode_frames": 10, "test_episodes": 1}
    jaxsaerl.train("saerl", env=env, **settings, out=tmp_path)
    assert metrics(tmp_path)[0]["population_share"] == share


# Turns have 400 or 100 frames. The second validation is the first rise, and the third is none.
@pytest.mark.parametrize(
    ("schedule", "wanted"), [(4000, [500, 1000, 2300, 2800]), (600, [300, 600, 1100, 1600])]
)
def test_a_rise_puts_off_sacs_next_validation_within_the_schedule(
    schedule, wanted, tmp_path, monkeypatch
):
    scores = iter([1e3, *[1e4] * 9])

    def challenge(self, state, *_):
        return Challenge(state.elite, np.False_, next(scores), 4, np.uint32(100), state.learning)

    monkeypatch.setattr(Saerl, "_challenge", challenge)
    settings = {"frames": 4000, "hidden": [4], "max_episode_frames": 10, "test_episodes": 1}
    settings |= {"random_frames": 100, "critic_updates": 0.01, "critic_hidden": [4]}
    settings |= {"schedule_frames": schedule}
    jaxsaerl.train("saerl", env="Pendulum-v1", population_share=0, **settings, out=tmp_path)
    validated = [x["learner_frames"] for x in metrics(tmp_path) if x["scout_return"] is not None]
    assert validated[:4] == wanted


@pytest.mark.parametrize(
    ("env", "frames", "turn"),
    [("Pendulum-v1", 2000, "learner"), ("MountainCar-v0", 2200, "population")],
)
def test_the_populations_turns_do_not_put_off_the_last_validation(
    env, frames, turn, tmp_path, monkeypatch
):
    monkeypatch.setattr("jaxsaerl.evolution.validation.frames_until_next", lambda *_: 1e6)
    settings = {"frames": frames, "hidden": [4], "max_episode_frames": 10, "test_episodes": 1}
    settings |= {"random_frames": 50, "critic_updates": 0.01, "validation_episodes": 4}
    jaxsaerl.train("saerl", env=env, population_share=0.5, **settings, out=tmp_path)
    log = metrics(tmp_path)
    first, last = (x for x in log if x["scout_return"] is not None)
    # A validation has 40 frames.
    assert log[log.index(last) - 1]["frames"] < frames - 40 <= last["frames"] - 10
    assert last["population_frames"] > first["population_frames"] and last["turn"] == turn


def test_an_actor_that_has_had_no_turn_is_not_validated_again():
    due = NextValidation(previous=500, following=900, last=2000)
    asked = [(500, 1600), (600, 1300), (600, 1400), (900, 0)]
    assert [due.reached(Standing(*x)) for x in asked] == [False, False, True, True]


@pytest.mark.parametrize("share", [0.2, 0.7])
def test_turns_keep_to_the_share(share, tmp_path):
    settings = {"frames": 6000, "hidden": [4], "max_episode_frames": 10, "test_episodes": 1}
    settings |= {"random_frames": 0, "critic_updates": 0.05, "critic_hidden": [4]}
    jaxsaerl.train("saerl", env="Pendulum-v1", population_share=share, **settings, out=tmp_path)
    first, *_, last = metrics(tmp_path)
    # The first turn earns the population nothing, and no side is ever more than a turn ahead.
    owed = share * (last["frames"] - first["frames"])
    assert abs(last["population_frames"] - owed) <= share * first["frames"]
