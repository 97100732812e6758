"""What all the modules of equations promise."""

import doctest
import inspect
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import jaxsaerl as js

MODULES = ["embedding", "es", "esnps", "maml", "ncs", "surrogate"]


@pytest.mark.parametrize("name", MODULES)
def test_every_function_has_an_example_that_runs(name):
    module = getattr(js, name)
    for public in (getattr(module, x) for x in module.__all__):
        assert ">>> " in public.__doc__ or not inspect.isfunction(public), public
    failed, attempted = doctest.testmod(module, globs={"jax": jax, "jnp": jnp, "js": js})
    assert attempted and not failed


def test_they_are_imported_only_when_first_used():
    code = f"import sys, jaxsaerl as js; assert 'jax' not in sys.modules; js.{MODULES[-1]}.__all__"
    subprocess.run([sys.executable, "-c", code], check=True)
