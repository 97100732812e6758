import jax
import pytest
from hypothesis import settings

from jaxsaerl import compilation

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
compilation.enable_cache()


@pytest.fixture
def strict_ranks():
    """Forbid implicit rank promotion. The simulators rely on it, so it is not on everywhere."""
    with jax.numpy_rank_promotion("raise"):
        yield
