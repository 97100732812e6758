"""The user's own controller, a plain function, as an actor."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxsaerl.envs import raw
from jaxsaerl.envs.base import Discrete, Environment
from jaxsaerl.policies.blind import Weightless
from jaxsaerl.policies.turn import Turn


class Controller(Weightless):
    """It is given one raw observation, and `action_mask` if it has a parameter of that name.

    Episodes play side by side, so it must keep nothing between calls. Like a policy's, its
    continuous actions are held within their bounds.
    """

    def __init__(self, function: Callable, env: Environment) -> None:
        self._function, self._env = function, env
        self._takes_mask = "action_mask" in inspect.signature(function).parameters
        self.fault: str | None = None
        """What went wrong first. An exception could not leave the compiled loop whole."""

    def _action(self, seen: np.ndarray) -> np.ndarray:
        env, space = self._env, self._env.actions
        allowed = env.allowed(seen[None])
        mask = {"action_mask": allowed[0]} if self._takes_mask and allowed is not None else {}
        given = self._function(raw.restored(env.layout, env.newest(seen)), **mask)
        action = np.reshape(np.asarray(given, float), space.shape) - env.raw.get("first_action", 0)
        if isinstance(space, Discrete):
            fits = (action >= 0) & (action < (space.branches or space.size)) & (action % 1 == 0)
        else:
            fits = np.isfinite(action)
        if not fits.all():
            raise ValueError(f"the action {given!r} is outside the environment's space")
        return action if isinstance(space, Discrete) else np.clip(action, space.low, space.high)

    def _actions(self, observations: Any) -> np.ndarray:
        space, seen = self._env.actions, np.asarray(observations)
        broken = -1 if isinstance(space, Discrete) else np.nan
        actions = np.full((len(seen), *space.shape), broken, space.dtype)
        for index, own in enumerate(seen):
            try:
                actions[index] = self._action(own)
            except Exception as error:
                self.fault = self.fault or f"{type(error).__name__}: {error}"
        return actions

    def act(self, weights: Any, observations: jax.Array, turn: Turn) -> jax.Array:
        space = self._env.actions
        shape = jax.ShapeDtypeStruct((len(observations), *space.shape), space.dtype)
        return jax.pure_callback(self._actions, shape, observations, vmap_method="sequential")
