import jax
import pytest
from films import untrained


@pytest.fixture(autouse=True, scope="module")
def unoptimised():
    """These programs are tiny, so optimising them takes far longer than running them."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(scope="session")
def pendulum(tmp_path_factory):
    return untrained(tmp_path_factory.mktemp("pendulum"), "gymnax:Pendulum-v1", 12)
