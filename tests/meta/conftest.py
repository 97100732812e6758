"""A tiny family with known answers, and small runs on it."""

import jax
import jax.numpy as jnp
import pytest

import jaxsaerl


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """These programs are tiny, so optimising them takes far longer than running them."""
    jax.config.update("jax_disable_most_optimizations", not item.get_closest_marker("slow"))


def pytest_runtest_teardown():
    jax.config.update("jax_disable_most_optimizations", False)


def _step(state, action):
    return state, state, {"push": action[0]}


@pytest.fixture(scope="session")
def dial():
    """Set a dial to a hidden value: the observation is constant, and the action is the answer."""
    return jaxsaerl.TaskFamily(
        name="dial",
        simulator=jaxsaerl.Simulator(1, lambda key: (jnp.ones(1), jnp.ones(1)), _step),
        horizon=4,
        goals=(-0.8, 0.8),
        reward=lambda goal, outcome, action: -jnp.abs(outcome["push"] - goal),
    )


@pytest.fixture(scope="session")
def small():
    return {"meta_batch": 4, "rollouts": 16, "hidden": (8,), "inner_rate": 0.3, "max_kl": 0.05}


@pytest.fixture(scope="session")
def dial_run(dial, small, tmp_path_factory):
    """A base model and two specialists."""
    out = tmp_path_factory.mktemp("dial")
    jaxsaerl.meta_train("esnps", dial, 12, out=out, depth=1, **small)
    return out


@pytest.fixture(scope="session")
def navigation_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("navigation")
    jaxsaerl.meta_train("maml", "navigation", 15, out=out, meta_batch=10, rollouts=10, hidden=(32,))
    return out
