"""Finding a family's mistakes before anything is compiled or written."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.base.errors import InputError
from jaxsaerl.envs.tasks.family import Simulator, TaskFamily, uniform


def checked(family: TaskFamily, low: float | None, high: float | None) -> TaskFamily:
    """`family` with any new bounds on its goals, or an InputError."""
    try:
        goals = np.array(family.goals, float)
    except (TypeError, ValueError):
        raise _mistake(family, "has `goals` that are no array. Give both ends one shape") from None
    if family.sample is uniform:
        if goals.shape[:1] != (2,) or goals.size == 0 or not np.isfinite(goals).all():
            raise _mistake(family, "has no goal range. Give `goals` as finite (low, high)")
        goals[0], goals[1] = (goals[i] if x is None else x for i, x in enumerate((low, high)))
        if (goals[0] >= goals[1]).any():
            bounds = f"from {goals[0].tolist()} to {goals[1].tolist()}"
            raise _mistake(family, f"has an empty goal range, {bounds}. Raise --goal-high")
    elif (low, high) != (None, None):
        raise _mistake(
            family, "has its own sampler. Set its `goals`, not --goal-low or --goal-high"
        )
    if not isinstance(family.horizon, int) or family.horizon < 1:
        raise _mistake(family, f"has the horizon {family.horizon!r}. Give 1 or more steps")
    return replace(family, goals=goals)


def check_shapes(family: TaskFamily) -> None:
    """Trace one step of a user's family, and refuse results of the wrong shape."""
    simulator, goals = family.simulator, family.goals
    if not isinstance(simulator, Simulator):
        return

    def one_step(key: jax.Array) -> tuple[Any, ...]:
        action, goal = jnp.zeros(simulator.action_size), family.sample(key, jnp.asarray(goals))
        state, first = simulator.start(key, goal)
        moved, second, outcome = simulator.step(state, action)
        if not isinstance(outcome, Mapping):
            raise _mistake(family, "has a `step` whose outcome is no dictionary. Return one")
        if (before := _shapes(state)) != (after := _shapes(moved)):
            shapes = f"{before} at a reset and {after} after a step"
            raise _mistake(family, f"has a state of shape {shapes}. Keep one shape")
        return first, second, family.reward(goal, outcome, action), family.ends(goal, outcome)

    try:
        first, second, reward, ends = jax.eval_shape(one_step, jax.random.key(0))
    except InputError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: " + str(error).partition("\n")[0].rstrip(".")
        raise _mistake(family, f"fails when JAX traces it: {cause}") from error
    if first.ndim != 1 or second.shape != first.shape:
        shapes = f"{first.shape} at a reset and {second.shape} after a step"
        raise _mistake(family, f"has observations of shape {shapes}. Give vectors of one length")
    for name, value in (("reward", reward), ("ends", ends)):
        if value.shape != ():
            raise _mistake(family, f"has a `{name}` of shape {value.shape}. Return one number")


def _shapes(tree: Any) -> Any:
    return [jnp.shape(x) for x in jax.tree.leaves(tree)]


def _mistake(family: TaskFamily, problem: str) -> InputError:
    return InputError(f"the task family {family.name!r} {problem}.")
