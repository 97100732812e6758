"""2D navigation (Finn et al. 2017): a point must reach a goal that only the reward reveals."""

import jax
import jax.numpy as jnp

from jaxsaerl.envs.tasks.family import Outcome, Simulator, TaskFamily
from jaxsaerl.settings.meta import FAMILIES


def _reset(key: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.zeros(2), jnp.zeros(2)


def _step(position: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array, Outcome]:
    position = position + 0.1 * action
    return position, position, {"position": position}


def _reward(goal: jax.Array, outcome: Outcome, action: jax.Array) -> jax.Array:
    return -jnp.linalg.norm(outcome["position"] - goal)


def _arrived(goal: jax.Array, outcome: Outcome) -> jax.Array:
    return jnp.all(jnp.abs(outcome["position"] - goal) < 0.01)


NAVIGATION = TaskFamily(
    name="navigation",
    simulator=Simulator(2, _reset, _step),
    horizon=FAMILIES["navigation"].horizon,
    goals=((-0.5, -0.5), (0.5, 0.5)),
    reward=_reward,
    ends=_arrived,
)
