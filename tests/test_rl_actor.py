"""Surrogate-only generations, the actor's injection and trust, on a plain function."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from searches import build, nearness, search

from jaxsaerl.search.rl_actor import RlActor, burden_of_proof, sampled_gradient

SIZE = 20
PROCESS = {"surrogate": "gaussian-process", "embedding": "none", "archive_size": 48}


@cache
def log_of(**settings):
    saerl = build(SIZE, population=8, **settings)
    run = jax.vmap(lambda seed: search(saerl, jnp.zeros(SIZE), nearness, 200, seed)[1])
    return jax.device_get(jax.jit(run)(jnp.arange(4)))


def evaluations(log):
    """Until nine tenths of the way are gone, as the mean over seeds."""
    spent = np.isfinite(log["vectors"][..., 0]).sum(axis=2).cumsum(axis=1)
    arrived = np.asarray(nearness(log["focus"])) > -SIZE / 10
    assert arrived[:, -1].all()
    return spent[np.arange(4), arrived.argmax(axis=1)].mean()


def test_a_good_surrogates_actor_saves_evaluations():
    with_actor = log_of(**PROCESS, surrogate_generations=8)
    assert evaluations(with_actor) < 0.6 * evaluations(log_of(surrogate="none"))
    assert with_actor["trust"][:, :20].min() == 1


def test_a_flipped_surrogate_is_dropped_and_its_actor_stays_home():
    log = log_of(**PROCESS, surrogate_generations=8, spoil="flip")
    assert evaluations(log) < 1.15 * evaluations(log_of(surrogate="none"))
    assert not log["trust"][:, 20:100].any()
    assert np.isnan(log["vectors"][:, 30:100, -2:]).all()


@pytest.mark.slow
def test_noise_loses_its_trust_and_costs_little():
    log = log_of(surrogate="random", surrogate_generations=8)
    assert evaluations(log) < 1.5 * evaluations(log_of(surrogate="none"))
    assert log["trust"][:, 150:].mean() < 0.15


def test_where_all_returns_tie_trust_fades_and_comparisons_grow_rare():
    saerl = build(SIZE, surrogate="random", surrogate_generations=8)
    log = jax.jit(lambda: search(saerl, jnp.zeros(SIZE), lambda v, _: 0 * v[:, 0], 300)[1])()
    assert not log["trust"][100:].any()
    assert np.isfinite(log["scout_return"][100:]).mean() == pytest.approx(0.25, abs=0.1)


@pytest.mark.slow
def test_in_a_kept_population_the_actor_takes_the_last_place():
    plain = log_of(search="simple-ga", surrogate="none")
    with_actor = log_of(search="simple-ga", **PROCESS, surrogate_generations=8)
    assert with_actor["vectors"].shape == plain["vectors"].shape
    assert evaluations(with_actor) < 0.8 * evaluations(plain)


@pytest.mark.parametrize(
    ("trust", "comparisons", "adopted"),
    [
        (1, [-1, 1, 0, -1, -1, 0], [0, 1, 1, 0, 0, 1]),
        (0, [1, -1, 0, 1, 0], [1, 0, 0, 0, 1]),
        (0, [-1, -1, -1, -1, 1, 1, 1], [0, 0, 0, 0, 0, 0, 1]),
        (1, [np.nan, -np.inf], [0, 0]),
    ],
)
def test_an_actor_that_is_not_trusted_must_make_up_its_losses(trust, comparisons, adopted):
    actor, found = RlActor.at(jnp.zeros(1)), []
    for lead in comparisons:
        actor, taken = actor.compared(jnp.array(lead, float), jnp.zeros(()), jnp.array(trust))
        found.append(int(taken))
    assert found == adopted


def test_sampled_gradients_average_to_the_gradients_direction():
    gradient = np.array([3.0, -4.0, 0.0])
    sampled = jax.vmap(lambda key: sampled_gradient(key, lambda x: x @ gradient, jnp.ones(3), 0.1))
    mean = sampled(jax.random.split(jax.random.key(0), 500)).mean(axis=0)
    np.testing.assert_allclose(mean / np.linalg.norm(mean), gradient / 5, atol=0.03)


def test_a_new_actor_must_win_once_for_each_doubling_of_the_population_beyond_four():
    assert [burden_of_proof(n) for n in (2, 4, 7, 8, 16, 31, 1024)] == [0, 0, 0, 1, 2, 2, 8]
    actor, injected = RlActor.at(jnp.zeros(1), burden_of_proof(16)), []
    for _ in range(3):
        actor, wins = actor.compared(jnp.ones(()), jnp.zeros(()), jnp.ones(()), burden_of_proof(16))
        injected.append(bool(wins))
    assert injected == [False, False, True]
