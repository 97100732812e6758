"""Canonical ES, and members that stay keys: full and low-rank."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from folders import metrics
from toys import spaces

import jaxsaerl
from jaxsaerl import es
from jaxsaerl.algorithms.assembly import fit_in_memory
from jaxsaerl.envs.base import Discrete
from jaxsaerl.es import log_weights
from jaxsaerl.learner.experience import standardised
from jaxsaerl.policies.normaliser import Moments
from jaxsaerl.policies.perturbed import LowRank
from jaxsaerl.policies.policy import Context, Policy
from jaxsaerl.rollout.base import Team
from jaxsaerl.search.strategies import KeyedSearch
from jaxsaerl.settings.algorithms import checked
from jaxsaerl.settings.environment import PolicySettings, RolloutSettings
from jaxsaerl.settings.parts import Parts

KEY = jax.random.key(0)
SCREEN = spaces((4, 84, 84), Discrete(4), screen=True)


def step(search, returns):
    state = search.start(KEY, jnp.ones((1, 5)), None)
    points, _ = search.ask(KEY, state)
    return points, search.tell(KEY, points, jnp.array(returns, float), state, 0).mean


def test_the_weights_are_logarithmic_in_rank():
    np.testing.assert_allclose(log_weights(2), np.log([2.5, 1.25]) / np.log(3.125), rtol=1e-6)


def test_the_steps_by_hand_with_a_failure_last():
    noise, returns = jnp.array([[1.0, 0], [0, 2], [-4, 0]]), jnp.array([5, np.nan, -1])
    mean = jax.jit(es.canonical_step, static_argnums=4)(jnp.ones(2), noise, returns, 0.5, 3)
    first, second = np.log([3.5, 1.75]) / np.log(3.5**3 / 6)
    np.testing.assert_allclose(mean, [1 + 0.5 * (first - 4 * second), 1], rtol=1e-6)
    # The ranks are 1/2, −1/2 and 0.
    np.testing.assert_allclose(es.open_es_gradient(noise, returns, 0.5), [1 / 3, -2 / 3], 1e-6)


@pytest.mark.parametrize("keyed", [False, True])
def test_canonical_es_moves_to_the_weighted_mean_of_its_best(keyed):
    def search(keyed):
        return KeyedSearch(4, es.FullNoise(5), 0.1, 1.0, parents=2, keyed=keyed)

    points, _ = step(search(False), [0] * 4)
    _, mean = step(search(keyed), [1, -np.inf, 7, 3])
    np.testing.assert_allclose(mean, log_weights(2) @ points[np.array([2, 3])], rtol=1e-5)
    assert (step(search(keyed), [2] * 4)[1] == 1).all()
    assert np.isfinite(step(search(keyed), [1] + [-np.inf] * 3)[1]).all()


def test_low_rank_noise_has_its_rank_a_variance_of_one_and_exact_mirrors():
    low = es.LowRankNoise({"bias": (20,), "kernel": (30, 20)}, rank=2)
    members = es.noise_keys(KEY, 400, mirrored=True)
    drawn = np.asarray(jax.vmap(lambda member: low.combine(member[None], jnp.ones(1)))(members))
    assert np.linalg.matrix_rank(drawn[0, 20:].reshape(30, 20), tol=1e-4) == 2
    assert drawn.var() == pytest.approx(1, abs=0.05) and (drawn[:200] == -drawn[200:]).all()
    weights = np.linspace(-1, 1, 400, dtype="f")
    np.testing.assert_allclose(low.combine(members, weights), weights @ drawn, atol=1e-3)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (spaces((3,), Discrete(2)), {"compress_observations": True}),
        (spaces((6, 6, 2), Discrete(2)), {"virtual_batch_norm": True}),
        (SCREEN, {"hidden": 8, "virtual_batch_norm": False}),
    ],
)
def test_a_low_rank_member_acts_as_its_formed_weights_would(env, settings):
    policy = Policy(PolicySettings(**settings), env)
    low, (member,) = es.LowRankNoise(policy.shapes, rank=2), es.noise_keys(KEY, 1, False)
    seen = np.random.default_rng(0).integers(0, 9, (128, *env.observation_shape))
    seen, blank = seen.astype(env.observation_dtype), policy.blank_context()
    moments = blank.moments and Moments(
        jnp.ones(()), blank.moments.mean + 1, blank.moments.mean + 4
    )
    context, actor = (
        Context(moments, None if blank.reference is None else seen),
        LowRank(policy, low, 0.1),
    )

    @jax.jit
    def both(centre):
        weights = actor.prepare(member, (context, centre)), actor.share((context, centre))
        variables = policy.variables(centre + 0.1 * low.combine(member[None], jnp.ones(1)), context)
        inputs = standardised(policy, context, seen[:3])
        return actor.forward(weights, seen[:3]), policy.network.apply(variables, inputs)

    np.testing.assert_allclose(*both(policy.initial(KEY, 0.1)), rtol=2e-3, atol=2e-4)


def test_bfloat16_acts_nearly_as_float32():
    settings = {"hidden": 8, "virtual_batch_norm": False}
    exact, rough = (
        Policy(PolicySettings(**settings, precision=p), SCREEN) for p in ("float32", "bfloat16")
    )
    vector, context = exact.initial(KEY, 0.1), exact.blank_context()
    seen = np.random.default_rng(0).integers(0, 256, (2, 4, 84, 84), np.uint8)
    weights = jax.jit(rough.prepare)(vector, context)
    assert {layer.kernel.dtype for layer in weights} == {jnp.dtype("bfloat16")}
    expected = jax.jit(exact.network.apply)(exact.variables(vector, context), seen)
    np.testing.assert_allclose(
        jax.jit(rough.forward)(weights, seen), expected, atol=0.03 * abs(expected).max()
    )


def test_798_atari_offspring_need_no_more_memory_than_those_in_play(monkeypatch):
    monkeypatch.setattr("jaxsaerl.runtime.memory.host_bytes", lambda: int(4e9))
    policy = Policy(PolicySettings(), SCREEN)

    def fit(**more):
        parts = Parts.pick(checked("ces", {"env": "Pong", "frames": 1, **more}))
        return fit_in_memory(
            parts.resolved(policy.settings, policy.size), RolloutSettings(), policy, 30
        )

    assert fit()[1] < 1
    with pytest.raises(jaxsaerl.InputError, match="798 policies"):
        fit(surrogate="random")


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "ces", "population": 32, "chunk": 5},
        {"algorithm": "pe-saerl", "surrogate": "none", "rank": 1, "population": 32},
    ],
    ids=["ces", "low-rank"],
)
def test_they_learn_cartpole(settings, tmp_path):
    summary = jaxsaerl.train(**settings, env="CartPole-v1", frames="200k", out=tmp_path)
    assert metrics(tmp_path)[0]["return_mean"] < 100 and summary["test_return"] > 400


def test_low_rank_members_act_in_groups_as_they_do_alone(monkeypatch):
    monkeypatch.setattr("jaxsaerl.rollout.base._IMAGES_AT_ONCE", 2)
    policy = Policy(PolicySettings(hidden=8), spaces((10, 10, 4), Discrete(16)))
    actor = LowRank(policy, es.LowRankNoise(policy.shapes, 1), 1.0)
    context = policy.blank_context(), policy.initial(KEY, 0)
    members, seen = es.noise_keys(KEY, 5, mirrored=False), jax.random.normal(KEY, (5, 2, 10, 10, 4))
    act = jax.jit(lambda some, x: Team.of(actor, some, context).act(actor, x, 0))
    alone = np.concatenate([act(member[None], x) for member, x in zip(members, seen, strict=True)])
    assert len(np.unique(alone)) > 2
    np.testing.assert_array_equal(act(members, seen.reshape(10, 10, 10, 4)), alone)


@pytest.mark.parametrize("algorithm", ["ces", "ncs"])
def test_only_ncs_draws_the_gains_and_shifts_of_its_normalisation(algorithm):
    made = getattr(jaxsaerl.algorithms, algorithm)(
        "CartPole-v1", frames=1, virtual_batch_norm=True, hidden=[200]
    )
    saved = made.saved(made.init(KEY)).arrays
    gains, shifts = saved["params/norm0/scale"], saved["params/norm0/bias"]
    deviation = 0.05 if algorithm == "ces" else 0.5 / np.sqrt(3)
    assert saved["params/layer0/kernel"].std() == pytest.approx(deviation, rel=0.1)
    if algorithm == "ces":
        assert (gains == 1).all() and not shifts.any()
    else:
        assert [gains.std(), shifts.std()] == pytest.approx([deviation] * 2, rel=0.2)
