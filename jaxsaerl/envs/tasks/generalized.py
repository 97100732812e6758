"""Brax's generalized pipeline, with contacts and joint limits solved as MuJoCo solves them.

Brax builds MuJoCo's constraints, but then takes four gradient steps on another objective. A gait
that runs on MuJoCo goes nowhere on the result. All but that solve is Brax's own.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from brax import actuator
from brax.generalized import dynamics, integrator, pipeline
from jax.scipy.linalg import solve

# With four, 99% of the steps of a flailing ant or cheetah are those of a converged solve.
_NEWTON_STEPS = 4


class Joints(NamedTuple):
    """The whole state. Brax's own adds what follows from these, which is costly to move around."""

    q: jax.Array
    qd: jax.Array


def constraint_force(state: Any) -> jax.Array:
    """M·a − f, where a minimises ½·aᵀMa − fᵀa + Σ ½·min(0, Jᵢ·a − arefᵢ)² / Rᵢ.

    The cost is quadratic while the same rows push, so a Newton step is one linear solve.
    """
    jacobian, touching = state.con_jac, state.con_diag > 0
    stiffness = 1 / jnp.where(touching, state.con_diag, jnp.inf)

    def newton(_: jax.Array, last: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        weighted = jacobian.T * jnp.where(last[0], stiffness, 0)[None]
        acceleration = solve(
            state.mass_mx + weighted @ jacobian,
            state.qf_smooth + weighted @ state.con_aref,
            assume_a="pos",
        )
        return jacobian @ acceleration < state.con_aref, acceleration

    _, acceleration = jax.lax.fori_loop(0, _NEWTON_STEPS, newton, (touching, state.qdd))
    return state.mass_mx @ acceleration - state.qf_smooth


def substep(system: Any, joints: Joints, action: jax.Array) -> Joints:
    """One of the system's time steps, with damping integrated implicitly as in MuJoCo."""
    system = system.replace(matrix_inv_iterations=0)
    state = pipeline.init(system, *joints)
    torque = actuator.to_tau(system, action, *joints)
    state = state.replace(qf_smooth=dynamics.forward(system, state, torque))
    force = constraint_force(state)
    # The integrator's solve must wait for the force's. On a CPU, a large batch of solves holds one
    # of XLA's threads while it waits for the others, so two at once deadlock two cores.
    state = state.replace(qf_constraint=force, mass_mx=state.mass_mx + 0 * force[0])
    state = integrator.integrate(system, state)
    return Joints(state.q, state.qd)
