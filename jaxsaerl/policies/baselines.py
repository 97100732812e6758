"""Actors without weights: random and constant play, and a user's own function."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.envs import raw
from jaxsaerl.envs.base import Discrete, Environment, masked
from jaxsaerl.policies.policy import Turn


class Weightless:
    """An actor whose member needs no preparing."""

    alone = False

    def share(self, context: Any) -> None:
        return None

    def prepare(self, member: jax.Array, context: Any) -> jax.Array:
        return member


@dataclass(frozen=True)
class RandomActor(Weightless):
    """Uniformly random actions, among those allowed. A member is a random key."""

    env: Environment

    def act(self, weights: jax.Array, observations: jax.Array, turn: Turn) -> jax.Array:
        key = jax.random.fold_in(weights, turn.step)
        space = self.env.actions
        count = len(observations)
        allowed = self.env.allowed(observations)
        if isinstance(space, Discrete) and (space.branches or allowed is not None):
            return space.sample(key, masked(jnp.zeros((count, space.size)), allowed))
        if isinstance(space, Discrete):
            return jax.random.randint(key, (count,), 0, space.size)
        low, high = jnp.array([space.low]), jnp.array([space.high])
        return jax.random.uniform(key, (count, space.size), minval=low, maxval=high)


@dataclass(frozen=True)
class ConstantActor(Weightless):
    """One action, held, or the nearest that is allowed. A member is that action."""

    env: Environment

    def act(self, weights: jax.Array, observations: jax.Array, turn: Turn) -> jax.Array:
        held = jnp.broadcast_to(weights, (len(observations), *weights.shape))
        space = self.env.actions
        if not isinstance(space, Discrete) or (allowed := self.env.allowed(observations)) is None:
            return held

        def nearness(chosen: jax.Array) -> jax.Array:
            places = jnp.arange(chosen.shape[1])[None]
            return -jnp.abs(places - chosen.argmax(axis=1, keepdims=True))

        return space.argmax(masked(space.within_branches(nearness, space.one_hot(held)), allowed))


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
