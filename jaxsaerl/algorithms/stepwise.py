"""What the algorithms that learn during episodes share: a logged step is many rounds of play."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsaerl.algorithms.base import Metrics


@jax.jit
def step_metrics(learnt: dict[str, Any], returns: jax.Array) -> Metrics:
    """From its rounds' metrics, which are NaN where a round has not learnt, and `Steps.returns`."""
    means = {name: jnp.nanmean(values) for name, values in learnt.items()}
    return means | {"episodes": jnp.sum(~jnp.isnan(returns)), "return_mean": jnp.nanmean(returns)}
