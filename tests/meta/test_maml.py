from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

from jaxsaerl import maml
from jaxsaerl.maml import Gaussian, Samples

TASKS, RATE, KEY = 3, 0.5, jax.random.key(0)
SHAPES = {"first": (3, 4), "second": (4, 2), "log_std": (2,)}


def policy(params, observations):
    return jnp.tanh(observations @ params["first"]) @ params["second"], params["log_std"]


update = jax.jit(partial(maml.outer_step, policy, fisher_fraction=0.1))


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@jax.jit
@partial(jax.vmap, in_axes=(None, 0))
def adapt(params, before):
    for samples in before:
        params = maml.inner_step(policy, params, samples, RATE)
    return params


def problem(steps=1, size=30, seed=0):
    """Weights, and fixed random trajectories on which they were adapted."""
    rng = np.random.default_rng(seed)
    params = {name: jnp.asarray(rng.normal(0, 0.3, shape)) for name, shape in SHAPES.items()}

    def samples():
        fields = (jnp.asarray(rng.normal(size=(TASKS, size, *n))) for n in ((3,), (2,), ()))
        return Samples(*fields, jnp.asarray(rng.random((TASKS, size)) < 0.8))

    before = [samples() for _ in range(steps)]
    return params, maml.Task(before, adapt(params, before), samples())


@partial(jax.jit, static_argnames="first_order")
def objective_and_kl(params, tasks, first_order=False):
    each = jax.vmap(lambda task: maml.meta_objective(policy, params, task, RATE, first_order))
    return jax.tree.map(jnp.mean, each(tasks))


def meta_gradient(params, tasks, first_order=False):
    return ravel_pytree(jax.grad(lambda p: objective_and_kl(p, tasks, first_order)[0])(params))[0]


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
    def linear(params, observations):
        return params["gain"] * observations, params["log_std"]

    samples = Samples(
        observations=jnp.array([[1.0], [2.0], [9.0]]),
        actions=jnp.array([[3.0], [2.0], [-9.0]]),
        advantages=jnp.array([1.0, -1.0, 5.0]),
        live=jnp.array([True, True, False]),
    )
    params = maml.inner_step(linear, {"gain": 1.0, "log_std": jnp.zeros(1)}, samples, 0.1)
    # The errors a − o are 2 and 0. d/dgain = mean(A·error·o), d/dlog_std = mean(A·(error² − 1)).
    assert_allclose(params["gain"], 1 + 0.1 * (2 + 0) / 2)
    assert_allclose(params["log_std"], [0.1 * (3 + 1) / 2])


def test_samples_of_the_wrong_shapes_are_refused():
    params, tasks = problem()
    with pytest.raises(AssertionError, match="rank"):
        maml.inner_step(policy, params, tasks.after, RATE)
    with pytest.raises(AssertionError, match="prefix"):
        maml.outer_step(policy, params, tasks._replace(adapted=params), RATE)
    with pytest.raises(TypeError, match="Give a key"):
        update(*problem(size=600), RATE)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("steps", [1, 3])
def test_the_meta_gradient_matches_finite_differences(steps):
    params, tasks = problem(steps)
    flat, unravel = ravel_pytree(params)
    nudges = 1e-6 * np.eye(len(flat))
    up, down = (
        np.array([objective_and_kl(unravel(flat + sign * x), tasks)[0] for x in nudges])
        for sign in (1, -1)
    )
    assert np.abs(up - down).max() / 2e-6 > 0.01
    assert_allclose(meta_gradient(params, tasks), (up - down) / 2e-6, atol=1e-7)


def test_the_first_order_gradient_is_the_policy_gradient_of_the_adapted_policies():
    params, tasks = problem()
    step = jax.jit(jax.vmap(partial(maml.inner_step, policy, rate=1.0)))
    stepped = step(tasks.adapted, tasks.after)
    expected = ravel_pytree(jax.tree.map(lambda a, b: (a - b).mean(0), stepped, tasks.adapted))[0]
    assert_allclose(meta_gradient(params, tasks, first_order=True), expected, atol=1e-5)
    assert np.abs(meta_gradient(params, tasks) - expected).max() > 0.01


@pytest.mark.usefixtures("float64")
def test_the_outer_step_follows_the_gradient_through_the_inverse_hessian_of_the_kl():
    params, tasks = problem()
    flat, unravel = ravel_pytree(params)
    slope = jax.jit(jax.grad(lambda x: objective_and_kl(unravel(x), tasks)[1]))
    hessian = np.array([slope(flat + x) - slope(flat - x) for x in 1e-6 * np.eye(len(flat))]) / 2e-6
    gradient = meta_gradient(params, tasks)
    direction = np.linalg.solve(hessian + 1e-5 * np.eye(len(flat)), gradient)
    in_turn = lambda function: partial(jax.lax.map, function)  # noqa: E731
    step = jax.jit(partial(maml.outer_step, policy, cg_iterations=200, over_tasks=in_turn))
    new, found = step(params, tasks, RATE, 1e-6)
    expected = 0.8 ** int(found.backtracks) * direction * np.sqrt(2e-6 / (direction @ gradient))
    assert_allclose(ravel_pytree(new)[0] - flat, expected, atol=5e-3 * np.abs(expected).max())


@pytest.mark.parametrize("seed", range(4))
def test_accepted_steps_improve_within_the_kl_bound_on_all_samples(seed):
    params, tasks = problem(size=600, seed=seed)
    new, step = update(params, tasks, RATE, key=jax.random.key(seed))
    (before, _), (after, kl) = objective_and_kl(params, tasks), objective_and_kl(new, tasks)
    assert step.accepted and after > before
    assert 0.003 < kl <= 0.01
    assert_allclose([step.kl, step.improvement], [kl, after - before], rtol=1e-3)


def test_one_vmap_sweeps_the_bound():
    bounds = jnp.array([1e-3, 1e-2])
    step = partial(maml.outer_step, policy, *problem(), RATE)
    kls = jax.jit(jax.vmap(step))(bounds)[1].kl
    assert (bounds / 4 < kls).all() and (kls <= bounds).all()


def test_with_nothing_to_learn_the_line_search_fails_and_the_policy_stays():
    params, tasks = problem(size=600)
    tasks = tasks._replace(after=tasks.after._replace(advantages=0 * tasks.after.advantages))
    new, step = update(params, tasks, RATE, key=KEY)
    assert not step.accepted
    assert_array_equal(ravel_pytree(new)[0], ravel_pytree(params)[0])


def test_dead_steps_do_not_change_the_update():
    params, tasks = problem(size=600)

    def spoil(samples):
        dead = ~samples.live
        return samples._replace(
            observations=samples.observations + 7 * dead[..., None],
            advantages=samples.advantages + 100 * dead,
        )

    spoiled = maml.Task([spoil(tasks.before[0])], tasks.adapted, spoil(tasks.after))
    results = [update(params, x, RATE, key=KEY)[0] for x in (tasks, spoiled)]
    assert_array_equal(*(ravel_pytree(x)[0] for x in results))
