"""The cheetah and ant tasks of Finn et al. 2017, whichever physics moves the body."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxsaerl.envs.tasks.family import Outcome, PooledSimulator, Simulator, TaskFamily
from jaxsaerl.envs.tasks.kinematics import root_rotation
from jaxsaerl.settings.meta import FamilyDefaults

HORIZON = FamilyDefaults().horizon
POSITION_NOISE = 0.01  # standard deviations at a reset
VELOCITY_NOISE = 0.1
_WEAKENING = 0.8
# In metres and seconds. A body can diverge for many steps before it overflows.
_DIVERGED = 1e6


@dataclass(frozen=True)
class Body:
    """What the original tasks fix about a body. Gym and Brax would step 0.05 s."""

    name: str  # as Gym's and Brax's model files are named
    seconds: float  # of one step
    top_goal: float
    control_cost: float
    see: Callable[[jax.Array, jax.Array, jax.Array], jax.Array]  # `observe`, unscaled
    velocity_bonus: float = 0.0  # paid each step
    direction_bonus: float = 0.0
    heights: tuple[float, float] | None = None  # outside which an episode ends
    ground_axes: int = 1  # the first joints, which say where on the ground the body is
    velocity_scale: float = 1.0
    hide_position: bool = False

    def observe(self, q: jax.Array, qd: jax.Array, centre: jax.Array) -> jax.Array:
        """Joint positions, their velocities and the centre of mass, to an observation."""
        if self.hide_position:
            q, centre = (x.at[: self.ground_axes].set(0) for x in (q, centre))
        return self.see(q, self.velocity_scale * qd, centre)

    def outcome(
        self, before: jax.Array, after: jax.Array, q: jax.Array, cost: jax.Array
    ) -> Outcome:
        """A step that moved the centre of mass from `before` to `after` [3], into the pose `q`."""
        moved = {"velocity": (after[0] - before[0]) / self.seconds, "contact_cost": cost}
        return moved | {"height": q[2]} if self.heights else moved


def _see_cheetah(q: jax.Array, qd: jax.Array, centre: jax.Array) -> jax.Array:
    return jnp.concatenate([q[1:], qd, centre])


def _see_ant(q: jax.Array, qd: jax.Array, centre: jax.Array) -> jax.Array:
    # Without the original's 84 contact forces, which Brax lacks: one policy fits both physics.
    return jnp.concatenate([q, qd, root_rotation(q), centre])


BODIES = {
    "cheetah": Body("half_cheetah", 0.01, top_goal=2.0, control_cost=0.05, see=_see_cheetah),
    "ant": Body(
        "ant",
        0.02,
        top_goal=3.0,
        control_cost=0.005,
        see=_see_ant,
        velocity_bonus=1.05,
        direction_bonus=0.05,
        heights=(0.2, 1.0),
        ground_axes=2,
    ),
}


def _costs(body: Body, outcome: Outcome, action: jax.Array) -> jax.Array:
    return body.control_cost * jnp.sum(action**2) + outcome["contact_cost"]


def velocity_reward(body: Body, goal: jax.Array, outcome: Outcome, action: jax.Array) -> jax.Array:
    """bonus − |v − goal| − costs."""
    error = jnp.abs(outcome["velocity"] - goal)
    return body.velocity_bonus - error - _costs(body, outcome, action)


def direction_reward(body: Body, goal: jax.Array, outcome: Outcome, action: jax.Array) -> jax.Array:
    """bonus ± v − costs, where the lower half of the goals means backward."""
    sign = jnp.where(goal < body.top_goal / 2, -1, 1)
    return body.direction_bonus + sign * outcome["velocity"] - _costs(body, outcome, action)


def _fallen(body: Body, goal: jax.Array, outcome: Outcome) -> jax.Array | bool:
    if body.heights is None:
        return False
    return (outcome["height"] < body.heights[0]) | (outcome["height"] > body.heights[1])


def locomotion(name: str, body: Body, simulator: Simulator | PooledSimulator) -> TaskFamily:
    """The family `name`, which ends in `velocity` or `direction`."""
    reward = velocity_reward if name.endswith("velocity") else direction_reward
    goals, pay, ends = (0.0, body.top_goal), partial(reward, body), partial(_fallen, body)
    return TaskFamily(name, simulator, HORIZON, goals, pay, ends, blows_up_at=_DIVERGED)


def weak_leg(name: str, body: Body, simulator: Simulator) -> TaskFamily:
    """The cheetah runs forward. A task of −1 leaves its back leg a fifth of its strength, and one
    of 1 its front leg."""

    def reset(key: jax.Array, task: jax.Array) -> tuple[Any, jax.Array]:
        state, seen = simulator.reset(key)
        strengths = 1 - _WEAKENING * jnp.maximum(jnp.stack([-task, task]), 0)
        return (*state, jnp.maximum(strengths, 0).repeat(simulator.action_size // 2)), seen

    def step(state: Any, action: jax.Array) -> tuple[Any, jax.Array, Outcome]:
        *own, strengths = state
        moved, seen, outcome = simulator.step(tuple(own), strengths * action)
        return (*moved, strengths), seen, outcome

    def reward(task: jax.Array, outcome: Outcome, action: jax.Array) -> jax.Array:
        return outcome["velocity"] - _costs(body, outcome, action)

    weakened = replace(simulator, reset=reset, step=step)
    return TaskFamily(name, weakened, HORIZON, (-1.0, 1.0), reward, blows_up_at=_DIVERGED)
