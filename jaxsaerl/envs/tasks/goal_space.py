"""A family's goals as codes: the policy embedding that `goal-search` learns and then searches."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.envs.tasks.family import TaskFamily, uniform

_SAMPLES = 4096


class GoalSpace(NamedTuple):
    """The goals of training have codes [size] within ±1."""

    middle: np.ndarray
    half: np.ndarray

    @classmethod
    def of(cls, family: TaskFamily) -> "GoalSpace":
        goals = np.asarray(family.goals)
        if family.sample is not uniform:  # Only its draws say where they lie.
            keys = jax.random.split(jax.random.key(0), _SAMPLES)
            goals = np.asarray(jax.vmap(family.sample, (0, None))(keys, jnp.asarray(goals)))
        low, high = goals.min(axis=0).ravel(), goals.max(axis=0).ravel()
        return cls(*np.array([(high + low) / 2, np.where(high > low, (high - low) / 2, 1)], "f"))

    @property
    def size(self) -> int:
        return len(self.middle)

    def code(self, goal: Any) -> Any:
        """Of one goal. NumPy or JAX."""
        return (goal.ravel() - self.middle) / self.half
