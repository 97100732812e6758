"""A saved policy for use outside this library."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.base.arrays import where
from jaxsaerl.base.errors import InputError
from jaxsaerl.base.files import SavedPolicy
from jaxsaerl.envs import raw
from jaxsaerl.envs.base import Discrete, Environment, is_valid, pushed
from jaxsaerl.policies.module import make_policy
from jaxsaerl.policies.policy import Policy, Turn
from jaxsaerl.settings.environment import PolicySettings


class TrainedPolicy:
    """Call it on one observation, as its simulator gives it, for the action that the simulator
    takes. Normalisation and the scaling of actions are included. If its environment has action
    masks that are no part of its observations, give the current one as `action_mask`. `load_policy`
    makes one."""

    def __init__(self, saved: SavedPolicy) -> None:
        self._env = Environment.of_spaces(saved.description["spaces"])
        self._policy = policy = make_policy(PolicySettings.pick(saved.description), self._env)
        self._weights = jax.jit(policy.prepare)(*policy.load(saved))
        self._recur, self._calls = jax.jit(policy.recur), 0
        self._batch = jax.jit(partial(_act, policy))
        self.reset()

    def reset(self) -> None:
        """Forget the episode so far. Call it at the start of each, if the policy has memory."""
        self._history, self._memory = self.initial_memory(1)

    def initial_memory(self, episodes: int) -> Any:
        """The `memory` of `batch` at the start of so many episodes: a pytree of zeros."""
        return _blank_memory(self._policy, episodes)

    def __call__(self, observation: Any, action_mask: Any = None) -> Any:
        env = self._env
        branches, action_mask = _masks(env, observation, action_mask)
        try:
            given = observation if "observations" in env.raw else np.atleast_1d(observation)
            seen = raw.observation(env.layout, given)
            seen = raw.with_mask(seen, action_mask, branches) if branches else seen
        except ValueError as error:
            raise InputError(f"this policy was given {error}.") from None
        if not np.isfinite(seen).all():
            raise InputError("this policy has no action for an observation with NaN or infinity.")
        seen = pushed(self._history, seen[None]).astype(env.observation_dtype)
        self._calls += 1  # Only a policy that samples its actions reads it.
        turn = Turn(self._calls % 2**31, np.zeros(1, np.uint32))
        actions, memory = jax.device_get(self._recur(self._weights, seen, turn, self._memory))
        if not is_valid(actions).all():
            raise InputError("this policy's outputs are NaN or infinite for this observation.")
        self._history, self._memory = seen, memory
        return raw.action(env.raw, np.asarray(actions[0]))

    def batch(
        self, observations: Any, step: Any = 0, *, action_mask: Any = None, memory: Any = None
    ) -> Any:
        """The actions that single calls give, stacked. Pure, for use under `jit` and `vmap`.

        A row that a single call would refuse gets an action outside the space: NaN, or one less
        than the first choice.

        Args:
            observations: Raw observations, stacked along a first axis. For a Dict or a Tuple, each
                part is stacked.
            step: A policy that samples its actions draws them from this.
            action_mask: The masks, stacked, if the policy was trained with them.
            memory: For a gru or a policy with a history: `initial_memory(n)`, and then what the
                last call gave. The result is then the actions and the next memory.
        """
        given = jax.tree.leaves((observations, action_mask))
        if not all(isinstance(x, np.ndarray | jax.Array) and x.dtype.kind in "biuf" for x in given):
            # `jit` would take each number of a list for an argument of its own.
            return _act(self._policy, self._weights, observations, step, action_mask, memory)
        seen, masks = jax.tree.map(lambda x: x.astype(np.float32), (observations, action_mask))
        return self._batch(self._weights, seen, step, masks, memory)


def act_once(
    policy: Policy,
    weights: Any,
    observation: Any,
    step: Any = 0,
    action_mask: Any = None,
    memory: Any = None,
) -> Any:
    """`TrainedPolicy.batch` for one observation, with the weights that `policy.prepare` gave."""
    if type(observation) is tuple and "parts" not in policy.env.layout:
        observation = list(observation)
    given = jax.tree.map(
        lambda x: jnp.asarray(x)[None],
        (observation, action_mask),
        is_leaf=lambda x: type(x) is list,
    )
    if policy.memory or policy.env.raw.get("history"):
        memory = _blank_memory(policy, 1) if memory is None else memory
        actions, memory = _act(policy, weights, given[0], step, given[1], memory)
        return actions[0], memory
    return _act(policy, weights, given[0], step, given[1], None)[0]


def _blank_memory(policy: Policy, episodes: int) -> Any:
    env = policy.env
    history: Any = np.zeros((episodes, *env.observation_shape), env.observation_dtype)
    return history, np.zeros((episodes, policy.memory), np.float32)


def _act(
    policy: Policy, weights: Any, observations: Any, step: Any, action_mask: Any, memory: Any
) -> Any:
    env = policy.env
    branches, action_mask = _masks(env, observations, action_mask)
    if memory is None and (policy.memory or env.raw.get("history")):
        raise InputError("this policy has memory. Give batch `memory=initial_memory(n)`.")
    seen, valid = _encoded(env.layout, observations)
    if branches:
        seen, allows = _with_masks(seen, action_mask, branches)
        valid &= allows
    before = _blank_memory(policy, len(seen)) if memory is None else memory
    seen = pushed(before[0], seen).astype(env.observation_dtype)
    turn = Turn(step, np.arange(len(seen)))
    actions, hidden = policy.recur(weights, seen, turn, before[1])
    valid &= is_valid(actions)
    if isinstance(env.actions, Discrete):
        first = np.broadcast_to(env.raw.get("first_action", 0), actions.shape)
        actions = where(valid, actions, -1) + first
    else:
        actions = where(valid, actions, jnp.nan)
    actions = actions.reshape(len(seen), *env.raw.get("action_shape", env.actions.shape))
    if memory is None:
        return actions
    return actions, (where(valid, seen, before[0]), where(valid, hidden, before[1]))


def _masks(env: Environment, observations: Any, action_mask: Any) -> tuple[list[int], Any]:
    """The sizes of a mask's branches, or none if the policy takes no mask, and the mask."""
    branches = env.raw.get("masked") or []
    if action_mask is None and branches:
        action_mask = raw.find_mask(observations)
    if action_mask is not None and not branches:
        raise InputError("this policy was trained without action masks. Leave out action_mask.")
    if action_mask is None and branches:
        raise InputError(
            "this policy was trained with action masks. Give the current one as action_mask."
        )
    return branches, action_mask


def one_hot_columns(layout: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """For each column of a one-hot encoding: which raw number it reads, and the value it marks."""
    sizes = layout["one_hot"]
    numbers = np.repeat(np.arange(len(sizes)), sizes)
    values = np.concatenate([np.arange(size) for size in sizes])
    return numbers, (values + np.array(layout["start"])[numbers]).astype(np.float32)


def box_order(layout: Mapping[str, Any]) -> np.ndarray | None:
    """The flat raw index of each number that a policy sees of a Box, unless they are in order."""
    indices = np.arange(math.prod(layout["shape"]))
    order = raw.observation({**layout, "scale": 1}, indices.reshape(layout["shape"])).ravel()
    return None if np.array_equal(order, indices) else order.astype(int)


def _encoded(layout: Mapping[str, Any], given: Any) -> tuple[jax.Array, jax.Array]:
    """`raw.observations` in JAX, and which rows are finite and within a discrete space."""
    if "parts" in layout:
        try:
            pairs = [(part, given[key]) for key, part in layout["parts"]]
        except (LookupError, TypeError):
            pairs = []
        if not pairs or hasattr(given, "shape"):
            keys = [key for key, _ in layout["parts"]]
            raise InputError(f"batch needs observations with the parts {keys}, each stacked.")
        parts, valid = zip(*(_encoded(*pair) for pair in pairs), strict=True)
        flat, order = jnp.hstack([x.reshape(len(x), -1) for x in parts]), raw.joining_order(layout)
        return flat if order is None else flat[:, order], jnp.stack(valid).all(axis=0)
    values = jnp.asarray(given, jnp.float32)
    shape = tuple(layout["shape"] if "shape" in layout else [len(layout["one_hot"])])
    loose = "one_hot" in layout or shape == (1,)
    if not values.ndim or (
        values.size != len(values) * math.prod(shape) if loose else values.shape[1:] != shape
    ):
        raise InputError(
            f"batch needs observations of the shape {shape}, stacked, not {values.shape}."
        )
    values = values.reshape(len(values), math.prod(shape))
    if "one_hot" in layout:
        numbers, marked = one_hot_columns(layout)
        ones = jnp.float32(values[:, numbers] == marked[None])
        return ones, ones.sum(axis=1) == values.shape[1]
    ordered = values if (order := box_order(layout)) is None else values[:, order]
    seen = ordered.reshape(len(values), *raw.shape_of(layout)) * np.float32(layout["scale"])
    return seen, jnp.isfinite(values).all(axis=1)


def _with_masks(seen: jax.Array, masks: Any, branches: list[int]) -> tuple[jax.Array, jax.Array]:
    """`raw.with_mask` in JAX, and which rows allow a choice in every branch."""
    count = len(seen)
    by_branch = isinstance(masks, list | tuple) and all(np.ndim(x) == 2 for x in masks)
    allowed = (jnp.hstack(masks) if by_branch else jnp.asarray(masks)) > 0
    if allowed.size != count * sum(branches):
        raise InputError(
            f"batch needs {count} masks of {sum(branches)} values, not {allowed.shape}."
        )
    allowed = allowed.reshape(count, sum(branches))
    allows = [part.any(axis=1) for part in Discrete.several(branches).split(allowed)]
    return raw.with_masks(seen, allowed, branches, jnp), jnp.stack(allows).all(axis=0)
