from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

from jaxsaerl.meta import maml
from jaxsaerl.meta.advantages import Samples
from jaxsaerl.policies.gaussian import Gaussian, GaussianPolicy

NETWORK = GaussianPolicy(2, (5,))
LEARNER = maml.MetaLearner(NETWORK.distribution, inner_rate=0.5, fisher_fraction=1.0)
TASKS = 3
update = jax.jit(maml.meta_update, static_argnums=0)


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


def problem(learner=LEARNER, steps=1, size=30, seed=0):
    """Weights, and fixed random trajectories on which they were adapted."""
    rng = np.random.default_rng(seed)
    shapes = jax.eval_shape(lambda: NETWORK.initial(jax.random.key(0), 3))
    params = jax.tree.map(lambda x: jnp.asarray(rng.normal(0, 0.3, x.shape)), shapes)

    def samples():
        fields = (jnp.asarray(rng.normal(size=(TASKS, size, *n))) for n in ((3,), (2,), ()))
        return Samples(*fields, jnp.asarray(rng.random((TASKS, size)) < 0.8))

    before = [samples() for _ in range(steps)]
    adapted = jax.jit(jax.vmap(partial(maml.inner_loop, learner, params)))(before)
    return params, maml.Task(before, samples(), adapted)


def played_by(tasks):
    return jax.vmap(NETWORK.distribution)(tasks.adapted, tasks.after.observations)


def objective_and_kl(learner, params, tasks):
    each = jax.vmap(partial(maml.task_objective, learner, params))(tasks, played_by(tasks))
    return jax.tree.map(jnp.mean, each)


def test_the_gaussian_agrees_with_scipy():
    p = Gaussian(jnp.array([0.3, -1.0]), jnp.array([0.2, -0.5]))
    q = Gaussian(jnp.array([-0.4, 0.1]), jnp.array([-0.1, 0.4]))
    ps, qs = ([stats.norm(m, np.exp(s)) for m, s in zip(*x, strict=True)] for x in (p, q))
    assert_allclose(p.log_prob(jnp.ones(2)), sum(d.logpdf(1) for d in ps), rtol=1e-6)
    kl = sum(
        integrate.quad(lambda x, a=a, b=b: a.pdf(x) * (a.logpdf(x) - b.logpdf(x)), -12, 12)[0]
        for a, b in zip(ps, qs, strict=True)
    )
    assert_allclose(p.kl(q), kl, rtol=1e-5)


def test_the_inner_step_by_hand():
    def policy(params, observations):
        return Gaussian(params["gain"] * observations, params["log_std"])

    samples = Samples(
        observations=jnp.array([[1.0], [2.0], [9.0]]),
        actions=jnp.array([[3.0], [2.0], [-9.0]]),
        advantages=jnp.array([1.0, -1.0, 5.0]),
        live=jnp.array([True, True, False]),
    )
    params = maml.inner_step(policy, {"gain": 1.0, "log_std": jnp.zeros(1)}, samples, 0.1)
    # The errors a − o are 2 and 0. d/dgain = mean(A·error·o), d/dlog_std = mean(A·(error² − 1)).
    assert_allclose(params["gain"], 1 + 0.1 * (2 + 0) / 2)
    assert_allclose(params["log_std"], [0.1 * (3 + 1) / 2])


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("steps", "chunk"), [(1, 1), (3, 2)])
def test_the_meta_gradient_matches_finite_differences(steps, chunk):
    learner = replace(LEARNER, chunk=chunk)
    params, tasks = problem(steps=steps)
    flat, unravel = ravel_pytree(params)
    value = jax.jit(lambda x: objective_and_kl(learner, unravel(x), tasks)[0])
    nudges = 1e-6 * np.eye(len(flat))
    differences = [(value(flat + nudge) - value(flat - nudge)) / 2e-6 for nudge in nudges]
    _, gradient = jax.jit(partial(maml.meta_gradient, learner))(params, tasks, played_by(tasks))
    assert np.abs(differences).max() > 0.01
    assert_allclose(ravel_pytree(gradient)[0], differences, atol=1e-7)


def test_the_first_order_gradient_is_the_policy_gradient_of_the_adapted_policies():
    params, tasks = problem()

    def gradient(learner):
        return jax.jit(partial(maml.meta_gradient, learner))(params, tasks, played_by(tasks))[1]

    stepped = jax.vmap(partial(maml.inner_step, LEARNER.policy, rate=1.0))(
        tasks.adapted, tasks.after
    )
    expected = ravel_pytree(jax.tree.map(lambda a, b: (a - b).mean(0), stepped, tasks.adapted))[0]
    first_order = ravel_pytree(gradient(replace(LEARNER, first_order=True)))[0]
    assert_allclose(first_order, expected, atol=1e-5)
    assert np.abs(ravel_pytree(gradient(LEARNER))[0] - expected).max() > 0.01


@pytest.mark.usefixtures("float64")
def test_the_fisher_product_is_the_hessian_of_the_kl():
    params, tasks = problem()
    flat, unravel = ravel_pytree(params)
    vector = np.random.default_rng(1).normal(size=len(flat))
    gradient = jax.jit(jax.grad(lambda x: objective_and_kl(LEARNER, unravel(x), tasks)[1]))
    expected = (gradient(flat + 1e-6 * vector) - gradient(flat - 1e-6 * vector)) / 2e-6
    product = jax.jit(lambda v: maml.fisher_product(LEARNER, params, tasks, jax.random.key(0))(v))
    assert_allclose(ravel_pytree(product(unravel(vector)))[0], expected, atol=1e-7)


@pytest.mark.parametrize("seed", range(4))
def test_accepted_steps_improve_within_the_kl_bound_on_all_samples(seed):
    learner = replace(LEARNER, fisher_fraction=0.1)
    params, tasks = problem(size=600, seed=seed)
    new, step = update(learner, params, tasks, jax.random.key(seed))
    assess = jax.jit(objective_and_kl, static_argnums=0)
    (before, _), (after, kl) = assess(learner, params, tasks), assess(learner, new, tasks)
    assert step.accepted and after > before
    assert 0.003 < kl <= learner.max_kl
    assert_allclose([step.kl, step.improvement], [kl, after - before], rtol=1e-3)


def test_with_nothing_to_learn_the_line_search_fails_and_the_policy_stays():
    learner = replace(LEARNER, fisher_fraction=0.1)
    params, tasks = problem(size=600)
    tasks = tasks._replace(after=tasks.after._replace(advantages=0 * tasks.after.advantages))
    new, step = update(learner, params, tasks, jax.random.key(0))
    assert not step.accepted
    assert_array_equal(ravel_pytree(new)[0], ravel_pytree(params)[0])


def test_dead_steps_do_not_change_the_update():
    learner = replace(LEARNER, fisher_fraction=0.1)
    params, tasks = problem(size=600)

    def spoil(samples):
        dead = ~samples.live
        return samples._replace(
            observations=samples.observations + 7 * dead[..., None],
            advantages=samples.advantages + 100 * dead,
        )

    spoiled = maml.Task([spoil(tasks.before[0])], spoil(tasks.after), tasks.adapted)
    results = [update(learner, params, x, jax.random.key(0))[0] for x in (tasks, spoiled)]
    assert_array_equal(*(ravel_pytree(x)[0] for x in results))
