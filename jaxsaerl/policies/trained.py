"""A saved policy for use outside this library."""

import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.base.errors import InputError
from jaxsaerl.envs import raw
from jaxsaerl.envs.actions import is_valid
from jaxsaerl.envs.base import Environment
from jaxsaerl.envs.history import pushed
from jaxsaerl.policies.module import make_policy
from jaxsaerl.policies.saved import SavedPolicy
from jaxsaerl.policies.turn import Turn
from jaxsaerl.settings.environment import PolicySettings

_logger = logging.getLogger("jaxsaerl")


class TrainedPolicy:
    """Call it on one observation, as its simulator gives it, for the action that the simulator
    takes. Normalisation and the scaling of actions are included. If its environment has action
    masks, give the current one as `action_mask`. `load_policy` makes one."""

    def __init__(self, saved: SavedPolicy) -> None:
        env = Environment.of_spaces(saved.description["spaces"])
        self._policy = policy = make_policy(PolicySettings.pick(saved.description), env)
        self._weights = jax.jit(policy.prepare)(*policy.load(saved))
        self._recur, self._calls, self._warned = jax.jit(policy.recur), 0, False
        self.reset()

    def reset(self) -> None:
        """Forget the episode so far. Call it at the start of each, if the policy has memory."""
        self._history = np.zeros(self._policy.env.observation_shape, np.float32)
        self._memory = np.zeros((1, self._policy.memory), np.float32)

    def _all_allowed(self) -> np.ndarray:
        """Programs from before masks were read give none, and must go on working."""
        if not self._warned:
            self._warned = True
            _logger.warning(
                "This policy was trained with action masks, and was given none. It may take a "
                "forbidden action, and play worse. Give the current one as action_mask."
            )
        return np.ones(self._policy.env.actions.size)

    def _seen(self, observation: Any, action_mask: Any) -> np.ndarray:
        env = self._policy.env
        branches = env.raw.get("masked")
        if action_mask is not None and not branches:
            raise InputError("this policy was trained without action masks. Leave out action_mask.")
        if action_mask is None and branches:
            action_mask = self._all_allowed()
        try:
            given = observation if "observations" in env.raw else np.atleast_1d(observation)
            seen = raw.observation(env.layout, given)
            seen = raw.with_mask(seen, action_mask, branches) if branches else seen
        except ValueError as error:
            raise InputError(f"this policy was given {error}.") from None
        return pushed(self._history, seen).astype(env.observation_dtype)

    def __call__(self, observation: Any, action_mask: Any = None) -> Any:
        seen = self._seen(observation, action_mask)
        self._calls += 1  # Only a policy that samples its actions reads it.
        turn = Turn(self._calls % 2**31, np.zeros(1, np.uint32))
        actions, memory = jax.device_get(self._recur(self._weights, seen[None], turn, self._memory))
        if not is_valid(actions).all():
            raise InputError("this policy has no action for an observation with NaN or infinity.")
        self._history, self._memory = seen, memory
        return raw.action(self._policy.env.raw, np.asarray(actions[0]))

    def batch(self, observations: jax.Array, step: Any = 0) -> jax.Array:
        """Flat actions for flattened observations [n, ...]. Pure, for use under `jit` and `vmap`.

        Any action mask follows each observation, and any history is joined oldest first, both
        along the last axis or a picture's channels. A policy that samples its actions draws them
        from `step`.
        """
        if self._policy.memory:
            raise InputError("batch keeps no memory, which a gru needs. Call the policy itself.")
        env = self._policy.env
        if env.layout.get("channels_first"):
            observations = jnp.moveaxis(observations, 1, -1)
        own = raw.shape_of(env.layout)
        if env.raw.get("masked") and observations.shape[1:] == own:
            blank = raw.with_mask(np.zeros(own), self._all_allowed(), env.raw["masked"])
            observations = (
                jnp.broadcast_to(blank, (len(observations), *blank.shape))
                .at[..., : own[-1]]
                .set(observations)
            )
        turn = Turn(step, np.arange(len(observations)))
        return self._policy.act(self._weights, observations, turn)
