"""The opening of a lane's episodes, with the pool's step compiled in.

Until a game ends the batch is fixed, so XLA can call the simulator itself. On two cores that
makes Atari about a tenth faster than a visit to Python at every step.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxsaerl import compilation
from jaxsaerl.envs.base import TracedStep
from jaxsaerl.policies.turn import Turn
from jaxsaerl.rollout.base import Actor, is_sound

# The host regains control this often, so that a signal is answered.
_MOST_STEPS = 256


class Sprinted(NamedTuple):
    steps: Any
    observations: Any
    rewards: Any
    """[_MOST_STEPS, games], and 0 from `steps` on."""
    terminated: Any
    unbroken: Any
    """Whether all games can go on."""


def compile_sprint(actor: Actor, pool: TracedStep, options: Mapping[str, Any]) -> Any:
    """(weights, observations, turn, max_steps) -> Sprinted. It is valid for this pool alone."""

    def sprint(weights: Any, observations: jax.Array, turn: Turn, max_steps: Any) -> Sprinted:
        def going(carry: tuple[Any, ...]) -> jax.Array:
            done = carry[2]
            return done.unbroken & (done.steps < jnp.minimum(_MOST_STEPS, max_steps - turn.step))

        def advance(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            handle, actions, done = carry
            handle, observations, rewards, terminated = pool.step(handle, actions)
            actions = actor.act(
                weights, observations, turn._replace(step=turn.step + done.steps + 1)
            )
            unbroken = (is_sound(actions) & jnp.isfinite(rewards) & ~terminated).all()
            rewards = done.rewards.at[done.steps].set(rewards)
            return (
                handle,
                actions,
                Sprinted(done.steps + 1, observations, rewards, terminated, unbroken),
            )

        actions = actor.act(weights, observations, turn)
        rewards = jnp.zeros((_MOST_STEPS, len(actions)))
        none_ended = jnp.zeros(len(actions), bool)
        done = Sprinted(0, observations, rewards, none_ended, is_sound(actions).all())
        done = jax.lax.while_loop(going, advance, (pool.handle, actions, done))[2]
        # The program holds the pool's address. A callback keeps it out of the persistent cache.
        jax.debug.callback(lambda _: None, done.steps)
        return done

    return compilation.jit(sprint, options)
