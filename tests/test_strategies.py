"""evosax's strategies behind the bridge, on a plain function."""

from functools import partial
from itertools import product
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from evosax.algorithms import algorithms
from searches import build, nearness, search

from jaxsaerl import InputError, Optimiser
from jaxsaerl.algorithms.generation import Outcome
from jaxsaerl.settings.environment import PolicySettings
from jaxsaerl.settings.fields import flatten
from jaxsaerl.settings.parts import Parts
from jaxsaerl.settings.search import STRATEGIES, DecodingName, EmbeddingName, SurrogateName

SIZE, GENERATIONS = 6, 120
# One of each kind runs by default. Compiling them all takes minutes.
QUICK = ("open-es", "snes", "cma-es", "simple-ga")
NAMES = [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in STRATEGIES]


def test_every_strategy_of_evosax_is_offered():
    assert {strategy.evosax for strategy in STRATEGIES.values()} == set(algorithms)


@pytest.mark.parametrize("name", NAMES)
def test_it_climbs_whatever_the_sign_of_the_returns_and_despite_ties_and_failures(name):
    saerl = build(SIZE, search=name, surrogate="none", step_size=0.2)

    @jax.jit
    def run(offset, rough):
        def objective(vectors, generation):
            returns = nearness(vectors) + offset
            spoilt = jnp.round(4 * returns) / 4
            spoilt = spoilt.at[generation % len(returns)].set(jnp.nan)
            # Whole generations tie or fail too, the very first among them.
            spoilt = jnp.where(generation % 7 == 3, offset - SIZE, spoilt)
            spoilt = jnp.where(generation % 11 == 0, jnp.nan, spoilt)
            return jnp.where(rough, spoilt, returns)

        return search(saerl, jnp.zeros(SIZE), objective, GENERATIONS)[1]

    # Random search never moves, so it can only keep its luckiest sample.
    enough = -0.5 * SIZE if name == "random-search" else -0.3 * SIZE
    for offset in (100.0, -100.0):
        for rough in (False, True):
            log = run(offset, rough)
            assert np.isfinite(log["vectors"]).all()
            assert nearness(log["focus"][-1]) > enough, (offset, rough)


@pytest.mark.parametrize("name", ["open-es", "snes", "sep-cma-es"])
def test_a_plateau_neither_moves_nor_shrinks_a_distribution(name):
    saerl = build(SIZE, search=name, surrogate="none")
    flat = jax.jit(partial(search, saerl, objective=lambda v, _: v[:, 0] * 0, generations=50))
    log = flat(jnp.ones(SIZE))[1]
    assert (log["focus"] == 1).all() and len(set(log["step_size"].tolist())) == 1


def test_preselection_keeps_mirrored_pairs_so_that_useless_scores_leave_no_drift():
    saerl = build(SIZE, surrogate="random", candidates=8, trust=False)
    log = jax.jit(partial(search, saerl, objective=nearness, generations=20))(jnp.zeros(SIZE))[1]
    np.testing.assert_allclose(log["vectors"][1:].mean(axis=1), log["focus"][:-1], atol=1e-6)


@pytest.mark.parametrize("name", ["snes", "sep-cma-es"])
def test_perfect_preselection_lengthens_a_step_up_a_slope(name):
    def progress(candidates):
        saerl = build(SIZE, search=name, surrogate="oracle", candidates=candidates, step_size=0.1)

        def step(key):
            state = saerl.init(key, jnp.zeros((1, SIZE)))
            proposal = saerl.ask(
                key,
                state,
                None,
                saerl.candidates(key, state, None).sum(axis=1).reshape(candidates, -1),
            )
            after, _ = saerl.tell(key, state, None, proposal, Outcome(proposal.vectors.sum(axis=1)))
            return saerl.centre(after, None).sum()

        return jax.jit(jax.vmap(step))(jax.random.split(jax.random.key(0), 50)).mean()

    assert progress(16) > progress(1) > 0


def test_a_matrix_strategy_moves_to_a_subspace_or_is_refused_with_that_advice():
    assert build(5000, search="cma-es", surrogate="none").decoding.code_size == 100
    with pytest.raises(InputError, match=r"5,000 by 5,000 matrix.*--decoding subspace"):
        build(5000, search="cma-es", surrogate="none", embedding="none")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"population": 5}, "multiple of 2, not 5"),
        ({"search": "snes", "population": 2}, "at least 4"),
        ({"embedding": "autoencoder"}, "no use for an autoencoder"),
        ({"embedding": "random", "decoding": "candidate"}, "no use for a random code"),
        ({"surrogate": "fuzzy", "decoding": "literal"}, "Use --search ncs"),
        ({"surrogate": "fuzzy", "follow_gradient": True}, "needs the critic"),
        ({"surrogate": "oracle", "surrogate_generations": 2}, "take no episodes"),
        ({"surrogate": "none", "spoil": "flip"}, "needs a surrogate that learns"),
        ({"search": "ncs", "surrogate": "fuzzy", "surrogate_generations": 2}, "share none"),
    ],
)
def test_parts_that_cannot_go_together_are_refused_with_the_reason(settings, cause):
    with pytest.raises(InputError, match=cause):
        build(SIZE, **settings)


def test_resolved_settings_resolve_to_themselves_as_resuming_needs():
    choices = {
        "search": ("ncs", "open-es", "cma-es", "simple-ga"),
        "embedding": (None, *get_args(EmbeddingName)),
        "decoding": (None, *get_args(DecodingName)),
        "surrogate": get_args(SurrogateName),
        "surrogate_generations": (0, 2),
    }
    network, accepted = PolicySettings(network="mlp"), 0
    for values in product(*choices.values()):
        try:
            first = Parts.pick(dict(zip(choices, values, strict=True))).resolved(network, 1000)
        except InputError:
            continue
        assert Parts.pick(flatten(*first)).resolved(network, 1000) == first
        accepted += 1
    assert accepted > 300


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "ncs", "surrogate": "fuzzy", "candidates": 3},
        {"algorithm": "pe-saerl", "surrogate": "gaussian-process", "candidates": 3},
        *(
            pytest.param({"algorithm": "pe-saerl", "search": n, "surrogate": "none"}, marks=marks)
            for n in STRATEGIES
            for marks in [() if n in ("simulated-annealing", "esmc") else pytest.mark.slow]
        ),
    ],
)
def test_the_unit_of_the_returns_changes_no_choice(settings):
    optimiser = Optimiser(start=jnp.zeros(3), step_size=0.5, **settings)

    def run(scale, offset):
        def generation(state, key):
            points, state = optimiser.ask(key, state)
            # Multiples of 1/64 survive the offset's rounding.
            values = jnp.round(-64 * jnp.sum((points - 3) ** 2, axis=1)) / 64
            return optimiser.tell(key, state, scale * values + offset)[0], points

        keys = jax.random.split(jax.random.key(0), 15)
        return jax.lax.scan(generation, optimiser.init(keys[0]), keys)[1]

    usual, *others = jax.vmap(run)(jnp.array([1, 2**-20, 2**20, 1]), jnp.array([0, 0, 0, 1000.0]))
    for points in others:
        np.testing.assert_allclose(points, usual, atol=1e-3)
