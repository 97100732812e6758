import os

import pytest
from hypothesis import settings

from jaxsaerl.cli.main import start_sooner

start_sooner()

import jax  # noqa: E402

from jaxsaerl.runtime import compilation  # noqa: E402

# Compiling takes most of the tests' time, and these cut it to a third. XLA reads them on first use.
QUICK_XLA = "--xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):
    QUICK_XLA += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", QUICK_XLA)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
compilation.enable_cache()


@pytest.fixture
def strict_ranks():
    """Forbid implicit rank promotion. The simulators rely on it, so it is not on everywhere."""
    with jax.numpy_rank_promotion("raise"):
        yield
