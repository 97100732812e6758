"""Where a MuJoCo model's mass is, in JAX. EnvPool gives only joint positions and velocities."""

from typing import Any

import jax
import jax.numpy as jnp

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
