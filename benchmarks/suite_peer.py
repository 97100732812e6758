"""Our Open-ES run against the same search, written plainly with evosax and gymnax."""

import time
from collections.abc import Callable
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import networks
import numpy as np
import optax
from common import timed_run
from evosax.algorithms import Open_ES
from gymnax.environments.spaces import Discrete

STEP_SIZE, LEARNING_RATE, ROUNDS = 0.1, 0.02, 5
# The population, and frames for a few seconds of the plain loop. CartPole's are its first five or
# so generations, since later episodes all last to the limit.
CASES = {
    "Pendulum-v1": (256, 15_000_000),
    "CartPole-v1": (2048, 400_000),
    "Breakout-MinAtar": (64, 2_000),
}


def plain_loop(name: str, population: int) -> Callable[[int], Any]:
    """One program for a whole run, with no log, checkpoint or test."""
    env, env_params = gymnax.make(name)
    shape, space = env.observation_space(env_params).shape, env.action_space(env_params)
    discrete = isinstance(space, Discrete)
    make = networks.small_cnn if len(shape) == 3 else networks.mlp
    network = make(space.n if discrete else space.shape[0])
    solution = network.init(jax.random.key(0), jnp.zeros((1, *shape)))
    search = Open_ES(
        population,
        solution,
        optimizer=optax.adam(LEARNING_RATE),
        std_schedule=optax.constant_schedule(STEP_SIZE),
    )
    params = search.default_params

    def episode(weights: Any, key: jax.Array) -> jax.Array:
        def step(carry: Any, key: jax.Array) -> tuple[Any, None]:
            seen, state, total, live = carry
            out = network.apply(weights, seen[None])
            action = out.argmax(1) if discrete else space.high * jnp.tanh(out)
            seen, state, reward, ended, cut, _ = env.step(key, state, action[0], env_params)
            return (seen, state, total + live * reward.sum(), live & ~ended & ~cut), None

        keys = jax.random.split(key, env_params.max_steps_in_episode + 1)
        first = (*env.reset(keys[0], env_params), jnp.zeros(()), jnp.array(True))
        return jax.lax.scan(step, first, keys[1:])[0][2]

    def generation(index: jax.Array, state: Any) -> Any:
        ask, play, tell = jax.random.split(jax.random.fold_in(jax.random.key(1), index), 3)
        members, state = search.ask(ask, state, params)
        returns = jax.vmap(episode, (0, None))(members, play)
        return search.tell(tell, members, -returns, state, params)[0]

    start = search.init(jax.random.key(2), solution, params)
    return jax.jit(lambda count: jax.lax.fori_loop(0, count, generation, start).mean)


def _case(name: str, population: int, frames: int) -> dict[str, Any]:
    plain, times = plain_loop(name, population), []
    plain(0).block_until_ready()
    settings = {"env": name, "frames": frames, "population": population, "surrogate": "none"}
    settings |= {"step_size": STEP_SIZE, "learning_rate": LEARNING_RATE, "checkpoint_seconds": 1}
    settings |= {"normalise_observations": False, "compress_observations": False}
    for ours in timed_run("pe-saerl", **settings, repeats=ROUNDS):
        started = time.perf_counter()
        plain(ours["steps"]).block_until_ready()
        times.append((time.perf_counter() - started, ours["seconds"]))
    plain_seconds, seconds = np.median(times, axis=0)
    return {
        "population": population,
        "generations": ours["steps"],
        "plain_seconds": plain_seconds,
        "our_seconds": seconds,
        "speedup": plain_seconds / seconds,
    }


def against_evosax() -> dict[str, Any]:
    """Both sides take the same number of generations, in turns."""
    return {name: _case(name, *sizes) for name, sizes in CASES.items()}
