"""The cheetah and the ant on one of Brax's pipelines, fully compiled."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxsaerl.envs.brax import quietly
from jaxsaerl.envs.tasks.family import Outcome, Simulator
from jaxsaerl.envs.tasks.kinematics import centre_of_mass
from jaxsaerl.envs.tasks.locomotion import POSITION_NOISE, VELOCITY_NOISE, Body

_BLOCK = 25


def brax_environment(body: Body, pipeline: str, substeps: int | None = None) -> Any:
    """Brax's environment for `body`, used only for its physics, at the original length of step."""
    with quietly():
        from brax import envs

        env = envs.get_environment(body.name.replace("_", ""), backend=pipeline)
    # Each pipeline has a longest substep at which it is stable.
    env._n_frames = substeps or math.ceil(round(body.seconds / float(env.sys.opt.timestep), 3))
    env.sys = env.sys.tree_replace({"opt.timestep": body.seconds / env._n_frames})
    return env


def physics(env: Any) -> tuple[Callable[..., Any], Callable[[Any, jax.Array], Any]]:
    """(q, qd) to a state, and (state, action) to the state after all the substeps of one step."""
    if env.backend != "generalized":
        return env.pipeline_init, env.pipeline_step
    from jaxsaerl.envs.tasks.generalized import Joints, substep

    return Joints, lambda joints, action: jax.lax.fori_loop(
        0, env._n_frames, lambda _, last: substep(env.sys, last, action), joints
    )


def brax_simulator(body: Body, pipeline: str, substeps: int | None) -> Simulator:
    """`body` on Brax, which reports no contact forces: their cost is 0."""
    env = brax_environment(body, pipeline, substeps)
    system, (start, move) = env.sys, physics(env)

    def look(moved: Any) -> tuple[tuple[Any, jax.Array], jax.Array]:
        centre = centre_of_mass(system.mj_model, moved.q)
        return (moved, centre), body.observe(moved.q, moved.qd, centre)

    def reset(key: jax.Array) -> tuple[Any, jax.Array]:
        q_key, qd_key = jax.random.split(key)
        q = system.init_q + POSITION_NOISE * jax.random.normal(q_key, (system.q_size(),))
        qd = VELOCITY_NOISE * jax.random.normal(qd_key, (system.qd_size(),))
        with jax.default_matmul_precision("highest"):
            return look(start(q, qd))

    def step(state: tuple[Any, jax.Array], action: jax.Array) -> tuple[Any, jax.Array, Outcome]:
        with jax.default_matmul_precision("highest"):
            (moved, centre), seen = look(move(state[0], action))
        return (moved, centre), seen, body.outcome(state[1], centre, moved.q, jnp.zeros(()))

    # Blocks pay only by skipping episodes that have ended, and the cheetah's never do.
    return Simulator(system.act_size(), reset, step, block=_BLOCK if body.heights else 0)
