"""What the algorithms that learn during episodes share: a logged step is many rounds of play."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsaerl.algorithms.base import Metrics
from jaxsaerl.rollout.base import Steps


def round_metrics(played: Steps, learning: dict[str, jax.Array]) -> Metrics:
    """One round's, for `step_metrics`."""
    totals = {
        "episodes": jnp.sum(~jnp.isnan(played.returns)),
        "returns": jnp.nansum(played.returns),
    }
    return {name: values.mean() for name, values in learning.items()} | totals


@jax.jit
def step_metrics(rounds: dict[str, Any]) -> Metrics:
    """From those of its rounds. A round that has not learnt has NaN for what it would measure."""
    rounds = dict(rounds)
    episodes, returns = rounds.pop("episodes").sum(), rounds.pop("returns").sum()
    means = {name: jnp.nanmean(values) for name, values in rounds.items()}
    return means | {"episodes": episodes, "return_mean": returns / episodes}
