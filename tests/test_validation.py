"""Validation, which keeps an elite for any algorithm."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from folders import metrics
from toys import compiled_walk

import jaxsaerl
from jaxsaerl.rollout.base import Stream, stream_key
from jaxsaerl.search import validation
from jaxsaerl.search.validation import Validated

ELITE, CHALLENGER = 0.0, 1.0


def challenged(elite, score):
    def play(policy, index):
        return jnp.array([score(index)], float), 1000

    return validation.challenge(elite, CHALLENGER, play)


@pytest.mark.parametrize(
    ("rival", "rounds", "wins"),
    [([4, 9, 9, 9], 1, False), ([9, 12, 9, 12], 4, True), ([9, 9, 9, 9], 4, False)],
)
def test_a_rival_that_falls_clearly_behind_plays_no_more(rival, rounds, wins):
    # A steady 9 is never a standard error behind these, and is lower in the end.
    returns, played = np.float32([[8], [11], [8], [11]]), []
    result = challenged(Validated(ELITE, returns, 9.5), lambda i: played.append(i) or rival[i])
    assert (len(played), result.frames) == (rounds, 1000 * rounds)
    assert (result.elite.policy == CHALLENGER, result.won) == (wins, wins)
    assert result.score == 9.5 + np.mean(rival[:rounds]) - returns[:rounds].mean()


def test_a_failure_loses_only_where_the_elite_did_not_fail():
    first = challenged(Validated.none_yet(ELITE, 4), lambda i: [np.nan, 1, 2, 3][i])
    assert first.won and first.score == 2
    assert challenged(first.elite, lambda i: [np.nan, 1, 2, 4][i]).won
    assert not challenged(first.elite, lambda i: [9, np.nan, 9, 9][i]).won
    assert not challenged(Validated.none_yet(ELITE, 4), lambda i: np.nan).won


def test_validation_takes_a_tenth_of_the_frames_and_the_last_ends_with_the_schedule():
    wait = partial(validation.frames_until_next, challenged(Validated.none_yet(ELITE, 4), abs))
    assert (wait(left=50_000), wait(left=15_000), wait(left=7000)) == (40_000, 11_000, 40_000)


@pytest.mark.parametrize("algorithm", ["ppo", "ces"])
def test_any_algorithm_reports_its_elite_and_stops_at_a_return(algorithm, tmp_path):
    settings = {"env": "CartPole-v1", "frames": "2M", "max_episode_frames": 100, "hidden": [8]}
    settings |= {"population": 16} if algorithm == "ces" else {}
    run = jaxsaerl.train(algorithm, **settings, stop_at=60, out=tmp_path)
    *earlier, last = metrics(tmp_path)
    assert run["finished"] and run["frames"] < 500_000 and run["test_return"] > 45
    assert (
        last["validation_return"] >= 60 > max((x["validation_return"] for x in earlier), default=0)
    )
    assert jaxsaerl.resume(tmp_path)["frames"] == run["frames"]
    assert jaxsaerl.resume(tmp_path, stop_at=100)["test_return"] > 90
    assert jaxsaerl.evaluate(tmp_path)["mean"] == metrics(tmp_path)[-1]["test_return"]


def test_a_first_validation_that_would_take_most_of_a_short_run_waits_for_its_end(tmp_path):
    settings = {"env": "Pendulum-v1", "population": 4, "hidden": [], "max_episode_frames": 10}
    jaxsaerl.train("ces", **settings, frames=160, stop_at=0, out=tmp_path)
    assert [x["frames"] for x in metrics(tmp_path)] == [40, 80, 120, 160 + 12 * 10]


def test_validation_is_counted_and_keeps_a_policy_that_later_steps_spoil(tmp_path, monkeypatch):
    # Training's starts pay for going forward, and validation's fixed one for going back.
    def reset(key):
        return jnp.zeros(1), jnp.where(jnp.all(jax.random.key_data(key) == validated), -1.0, 1.0)

    first = jax.random.fold_in(stream_key(0, Stream.VALIDATION, 0), 0)
    validated = jax.random.key_data(jax.random.fold_in(first, 0))
    step = lambda _, sign, action: (jnp.zeros(1), sign, sign * action[0], False, {})  # noqa: E731
    env = replace(compiled_walk(max_steps=5), reset=reset, step=step)
    monkeypatch.setattr("jaxsaerl.algorithms.base.load", lambda _: env)
    settings = {"env": "Pendulum-v1", "population": 8, "hidden": [], "frames": 2000}
    last = jaxsaerl.train("ces", **settings, out=tmp_path / "last")
    kept = jaxsaerl.train("ces", **settings, validation_episodes=1, out=tmp_path / "kept")
    assert last["test_return"] > 4.5 and kept["test_return"] < 2
    plain, lines = metrics(tmp_path / "last"), metrics(tmp_path / "kept")
    assert [x["returns"] for x in lines] == [x["returns"] for x in plain][: len(lines)]
    assert lines[0]["frames"] == 8 * 5 + 5
