"""A saved policy for use outside this library."""

from typing import Any

import jax
import numpy as np

from jaxsaerl.base.errors import InputError
from jaxsaerl.envs import raw
from jaxsaerl.envs.base import Environment
from jaxsaerl.policies.module import make_policy
from jaxsaerl.policies.saved import SavedPolicy
from jaxsaerl.policies.turn import Turn
from jaxsaerl.settings.environment import PolicySettings


class TrainedPolicy:
    """Call it on one observation, as its simulator gives it, for the action that the simulator
    takes. Normalisation and the scaling of actions are included. `load_policy` makes one."""

    def __init__(self, saved: SavedPolicy) -> None:
        env = Environment.of_spaces(saved.description["spaces"])
        self._policy = make_policy(PolicySettings.pick(saved.description), env)
        self._weights = jax.jit(self._policy.prepare)(*self._policy.load(saved))
        self._act, self._calls = jax.jit(self._policy.act), 0
        shape = list(env.observation_shape)
        self._layout = env.raw.get("observations", {"shape": shape, "scale": 1})

    def __call__(self, observation: Any) -> Any:
        env = self._policy.env
        try:
            given = observation if "observations" in env.raw else np.atleast_1d(observation)
            seen: Any = raw.observation(self._layout, given).astype(env.observation_dtype)
        except ValueError as error:
            raise InputError(f"this policy was given {error}.") from None
        self._calls += 1  # Only a policy that samples its actions reads it.
        turn = Turn(self._calls % 2**31, np.zeros(1, np.uint32))
        action = np.asarray(self._act(self._weights, seen[None], turn))[0]
        if not np.isfinite(action).all() or (action.ndim == 0 and action < 0):
            raise InputError("this policy has no action for an observation with NaN or infinity.")
        return raw.action(env.raw, action)

    def batch(self, observations: jax.Array, step: Any = 0) -> jax.Array:
        """Flat actions for flattened observations [n, ...]. Pure, for use under `jit` and `vmap`.

        A policy that samples its actions draws them from `step`.
        """
        return self._policy.act(
            self._weights, observations, Turn(step, np.arange(len(observations)))
        )
