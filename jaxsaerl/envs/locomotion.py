"""The built-in task families: the point, the cheetah and the ant of Finn et al. 2017."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxsaerl.envs.families import PooledSimulator, Simulator, StepOutcome, TaskFamily
from jaxsaerl.settings.meta import FAMILIES, WEAK_LEG, FamilyDefaults, TaskSettings


def built_in_family(settings: TaskSettings) -> TaskFamily:
    """The family that resolved `settings` name, with its own range of goals."""
    if settings.tasks == NAVIGATION.name:
        return NAVIGATION
    assert settings.velocity_scale is not None
    body = replace(
        BODIES[settings.tasks.split("-")[0]],
        velocity_scale=settings.velocity_scale,
        hide_position=settings.hide_position,
    )
    from jaxsaerl.envs.physics import brax_simulator, mujoco_simulator

    if settings.pipeline is None:
        return locomotion(settings.tasks, body, mujoco_simulator(body))
    make = weak_leg if settings.tasks == WEAK_LEG else locomotion
    return make(settings.tasks, body, brax_simulator(body, settings.pipeline, settings.substeps))


# A point must reach a goal that only the reward reveals


def _reset(key: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.zeros(2), jnp.zeros(2)


def _step(position: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array, StepOutcome]:
    position = position + 0.1 * action
    return position, position, {"position": position}


def _reward(goal: jax.Array, outcome: StepOutcome, action: jax.Array) -> jax.Array:
    return -jnp.linalg.norm(outcome["position"] - goal)


def _arrived(goal: jax.Array, outcome: StepOutcome) -> jax.Array:
    return jnp.all(jnp.abs(outcome["position"] - goal) < 0.01)


NAVIGATION = TaskFamily(
    name="navigation",
    simulator=Simulator(2, _reset, _step),
    horizon=FAMILIES["navigation"].horizon,
    goals=((-0.5, -0.5), (0.5, 0.5)),
    reward=_reward,
    ends=_arrived,
)


# The cheetah and the ant, whichever physics moves them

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
    ) -> StepOutcome:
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


def _costs(body: Body, outcome: StepOutcome, action: jax.Array) -> jax.Array:
    return body.control_cost * jnp.sum(action**2) + outcome["contact_cost"]


def velocity_reward(
    body: Body, goal: jax.Array, outcome: StepOutcome, action: jax.Array
) -> jax.Array:
    """bonus − |v − goal| − costs."""
    error = jnp.abs(outcome["velocity"] - goal)
    return body.velocity_bonus - error - _costs(body, outcome, action)


def direction_reward(
    body: Body, goal: jax.Array, outcome: StepOutcome, action: jax.Array
) -> jax.Array:
    """bonus ± v − costs, where the lower half of the goals means backward."""
    sign = jnp.where(goal < body.top_goal / 2, -1, 1)
    return body.direction_bonus + sign * outcome["velocity"] - _costs(body, outcome, action)


def _fallen(body: Body, goal: jax.Array, outcome: StepOutcome) -> jax.Array | bool:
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

    def step(state: Any, action: jax.Array) -> tuple[Any, jax.Array, StepOutcome]:
        *own, strengths = state
        moved, seen, outcome = simulator.step(tuple(own), strengths * action)
        return (*moved, strengths), seen, outcome

    def reward(task: jax.Array, outcome: StepOutcome, action: jax.Array) -> jax.Array:
        return outcome["velocity"] - _costs(body, outcome, action)

    weakened = replace(simulator, reset=reset, step=step)
    return TaskFamily(name, weakened, HORIZON, (-1.0, 1.0), reward, blows_up_at=_DIVERGED)


# Where a MuJoCo model's mass is, since EnvPool gives only its joints

# Vectors and quaternions are tuples of scalars, so that under `vmap` all the arithmetic runs
# along the batch and not along an axis of three.
_Values = tuple[Any, ...]
_FREE, _SLIDE = 0, 2  # of mujoco.mjtJoint; the others here are hinges


def _add(a: Any, b: Any, scale: Any = 1.0) -> _Values:
    return tuple(x + scale * y for x, y in zip(a, b, strict=True))


def _cross(a: Any, b: Any) -> _Values:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


def _rotate(turn: _Values, vector: Any) -> _Values:
    twist = _cross(turn[1:], vector)
    return _add(_add(vector, twist, 2 * turn[0]), _cross(turn[1:], twist), 2.0)


def _compose(a: _Values, b: Any) -> _Values:
    scalar = a[0] * b[0] - a[1] * b[1] - a[2] * b[2] - a[3] * b[3]
    return scalar, *_add(_add(_cross(a[1:], b[1:]), b[1:], a[0]), a[1:], b[0])


def _free_turn(q: jax.Array) -> _Values:
    return tuple(q[3:7] / jnp.linalg.norm(q[3:7]))


def _move(model: Any, joint: int, q: jax.Array, at: _Values, turn: _Values) -> tuple[Any, Any]:
    """A body's pose after one of its joints. Joints sit at their bodies' origins."""
    index, axis = model.jnt_qposadr[joint], model.jnt_axis[joint].tolist()
    if model.jnt_type[joint] == _FREE:
        return tuple(q[:3]), _free_turn(q)
    amount = q[index] - float(model.qpos0[index])
    if model.jnt_type[joint] == _SLIDE:
        return _add(at, _rotate(turn, axis), amount), turn
    sine = jnp.sin(amount / 2)
    return at, _compose(turn, (jnp.cos(amount / 2), *(sine * x for x in axis)))


def centre_of_mass(model: Any, q: jax.Array) -> jax.Array:
    """The centre of mass [3] of the `mujoco.MjModel` in the pose `q`."""
    poses: list[tuple[_Values, _Values]] = [((0.0, 0.0, 0.0), (1.0, 0.0, 0.0, 0.0))]
    centre: _Values = (0.0, 0.0, 0.0)
    for body in range(1, model.nbody):
        at, turn = poses[model.body_parentid[body]]
        at = _add(at, _rotate(turn, model.body_pos[body].tolist()))
        turn = _compose(turn, model.body_quat[body].tolist())
        for joint in range(model.body_jntnum[body]):
            at, turn = _move(model, model.body_jntadr[body] + joint, q, at, turn)
        poses.append((at, turn))
        share = float(model.body_mass[body] / model.body_mass.sum())
        centre = _add(centre, _add(at, _rotate(turn, model.body_ipos[body].tolist())), share)
    return jnp.stack(centre)


def root_rotation(q: jax.Array) -> jax.Array:
    """The rotation matrix of a free root, row by row [9]."""
    columns = [_rotate(_free_turn(q), axis) for axis in ((1, 0, 0), (0, 1, 0), (0, 0, 1))]
    return jnp.stack([column[row] for row in range(3) for column in columns])
