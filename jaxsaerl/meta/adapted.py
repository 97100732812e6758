"""What all the methods of adaptation share: their held-out tasks, and the form of their results."""

import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxsaerl.base.errors import InputError
from jaxsaerl.base.estimates import interval, mean_of_known
from jaxsaerl.envs.actions import Box
from jaxsaerl.envs.tasks.family import TaskFamily
from jaxsaerl.meta.sampler import Stream, subkey, subkeys
from jaxsaerl.meta.specialists import as_plain_policy
from jaxsaerl.policies.gaussian import GaussianPolicy, Params
from jaxsaerl.policies.saved import policy_file, write_policy
from jaxsaerl.rollout.tasks import Summary


@dataclass(frozen=True, eq=False)
class AdaptedPolicy:
    """A policy for one task. Call it on observations [..., O] for actions [..., A]."""

    network: GaussianPolicy
    params: Params
    returns: list[float]
    """The mean return on fresh rollouts after 0, 1, 2, ... gradient steps, or episodes."""
    gradient_steps: int
    frames: int
    episodes: int
    """Like `frames`, those that adapting spent."""
    step: int
    """This policy's place in `returns`. It is the best that adapting saw, not the last."""
    spaces: dict[str, Any]

    def __call__(self, observations: ArrayLike, key: jax.Array | None = None) -> jax.Array:
        """The mean action, or with `key` a sample, which is how `returns` were played."""
        drawn = self.network.distribution(self.params, jnp.asarray(observations, float))
        noise = None if key is None else jax.random.normal(key, drawn.mean.shape)
        actions = jnp.clip(drawn.mean if noise is None else drawn.shift(noise), -1, 1)
        space = Box(*map(tuple, self.spaces["actions"].values()))
        return space.from_unit(actions.reshape(-1, space.size)).reshape(actions.shape)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write its mean action as a .npz file, for `load_policy` and `export`."""
        file = policy_file(path)
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            write_policy(file, as_plain_policy(self.network, self.params, self.spaces))
        except OSError as error:
            raise InputError(f"cannot write {file}: {error.strerror}. Choose another.") from None


def draw_tasks(
    family: TaskFamily, key: jax.Array, stream: Stream, count: int
) -> tuple[jax.Array, jax.Array]:
    """Keys and goals. A task's do not depend on how many are drawn, nor on the method."""
    keys = jax.vmap(lambda task: subkey(key, stream, task))(jnp.arange(count))
    sample = jax.jit(jax.vmap(family.sample, (0, None)))
    return subkeys(keys, 1), sample(subkeys(keys, 0), np.asarray(family.goals))


def checked_goal(goal: ArrayLike, like: jax.Array) -> jax.Array:
    """`goal` in the shape and type of `like`, since a family's goals may be indices."""
    whole = not jnp.issubdtype(like.dtype, jnp.floating)
    with suppress(TypeError, ValueError):
        values = np.asarray(goal, float).reshape(like.shape)
        if np.isfinite(values).all() and not (whole and (values % 1).any()):
            return jnp.asarray(values.astype(like.dtype))
    kind = "whole" if whole else "finite"
    wanted = f"{kind} numbers of shape {like.shape}" if like.shape else f"one {kind} number"
    raise InputError(f"a goal of this family is {wanted}, not {goal!r}.")


def fresh_returns(summaries: list[Summary]) -> dict[str, Any]:
    """The part of a test's result that the fresh rollouts after each step give."""
    fresh = np.stack([summary.returns for summary in summaries])
    return {
        "returns": mean_of_known(fresh, axis=1),
        "intervals": [interval(row) for row in fresh],
        "episode_lengths": [mean_of_known(summary.length) for summary in summaries],
        "blown_up": sum(int(summary.blown_up.sum()) for summary in summaries),
        "task_returns": fresh,
        "task_measures": {
            name: np.stack([summary.measures[name] for summary in summaries])
            for name in summaries[-1].measures
        },
    }
