import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxsaerl import maml

START = jnp.array([1.0, -2.0])


def search(assess, step=(1.0, 0.0)):
    return maml.line_search(assess, START, jnp.float32(0), jnp.array(step), 0.01)


@pytest.mark.parametrize("iterations", [2, 10])
def test_the_natural_step_has_the_predicted_kl(iterations):
    rng = np.random.default_rng(0)
    root, gradient = rng.normal(size=(20, 6)), rng.normal(size=6)
    fisher = jnp.asarray(root.T @ root)
    step = maml.natural_step(jnp.asarray(gradient), fisher.dot, 0.01, iterations, 0.0)
    assert_allclose(0.5 * step @ fisher @ step, 0.01, rtol=1e-4)


def test_the_natural_step_points_along_the_damped_solution():
    step = maml.natural_step(jnp.array([2.0, 4.0]), lambda v: jnp.array([1.0, 7.0]) * v, 2, 10, 1)
    assert_allclose(step, [1, 0.5], rtol=1e-5)  # and ½·(2·1² + 8·0.5²) = 2


def test_the_line_search_takes_the_longest_step_within_the_bound():
    point, step = search(lambda x: (x[0] - 1, 0.03 * (x[0] - 1) ** 2))
    assert step.accepted and step.backtracks == 3  # 0.03·0.8⁴ > 0.01 ≥ 0.03·0.8⁶
    assert_allclose(point, [1.512, -2])
    assert_allclose([step.improvement, step.kl], [0.512, 0.03 * 0.512**2], rtol=1e-5)


@pytest.mark.parametrize(
    ("value", "kl"), [(-1.0, 0.0), (1.0, 0.02), (np.nan, 0.0), (np.inf, 0.0), (1.0, np.nan)]
)
def test_a_failed_line_search_stays_put(value, kl):
    point, step = search(lambda x: (jnp.float32(value), jnp.float32(kl)), step=(np.nan, 1.0))
    assert_array_equal(point, START)
    assert (step.accepted, step.backtracks, step.kl) == (False, 15, 0)
