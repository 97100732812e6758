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


def brax_environment(body: Body, pipeline: str) -> Any:
    """Brax's environment for `body`, used only for its physics, at the original length of step."""
    with quietly():
        from brax import envs

        env = envs.get_environment(body.name.replace("_", ""), backend=pipeline)
    # Each pipeline has a longest substep at which it is stable.
    env._n_frames = math.ceil(round(body.seconds / float(env.sys.opt.timestep), 3))
    env.sys = env.sys.tree_replace({"opt.timestep": body.seconds / env._n_frames})
    return env


def physics_step(env: Any) -> Callable[[Any, jax.Array], Any]:
    """(Brax's state, action) to the state after all the substeps of one step."""
    if env.backend != "generalized":
        return env.pipeline_step
    from jaxsaerl.envs.tasks.generalized import substep

    return lambda physics, action: jax.lax.fori_loop(
        0, env._n_frames, lambda _, last: substep(env.sys, last, action), physics
    )


def brax_simulator(body: Body, pipeline: str) -> Simulator:
    """`body` on Brax, which reports no contact forces: their cost is 0."""
    env = brax_environment(body, pipeline)
    system, move = env.sys, physics_step(env)

    def look(physics: Any) -> tuple[tuple[Any, jax.Array], jax.Array]:
        centre = centre_of_mass(system.mj_model, physics.q)
        return (physics, centre), body.observe(physics.q, physics.qd, centre)

    def reset(key: jax.Array) -> tuple[Any, jax.Array]:
        q_key, qd_key = jax.random.split(key)
        q = system.init_q + POSITION_NOISE * jax.random.normal(q_key, (system.q_size(),))
        qd = VELOCITY_NOISE * jax.random.normal(qd_key, (system.qd_size(),))
        with jax.default_matmul_precision("highest"):
            return look(env.pipeline_init(q, qd))

    def step(state: tuple[Any, jax.Array], action: jax.Array) -> tuple[Any, jax.Array, Outcome]:
        with jax.default_matmul_precision("highest"):
            (physics, centre), seen = look(move(state[0], action))
        return (physics, centre), seen, body.outcome(state[1], centre, physics.q, jnp.zeros(()))

    return Simulator(system.act_size(), reset, step, block=_BLOCK)
