"""A family as one environment. Each episode draws a goal, whose code follows every observation.

Only training plays it. A test never shows the goal.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxsaerl.envs.actions import Box
from jaxsaerl.envs.base import (
    OUTCOME,
    CompiledEnvironment,
    Environment,
    PooledEnvironment,
    Relabelling,
    Stepped,
)
from jaxsaerl.envs.tasks.family import GymnasiumTasks, PooledSimulator, Simulator, TaskFamily
from jaxsaerl.envs.tasks.goal_space import GoalSpace


def _draw(family: TaskFamily, key: jax.Array) -> jax.Array:
    return family.sample(key, jnp.asarray(family.goals))


def _judge(family: TaskFamily, goal: jax.Array, outcome: Any, action: jax.Array) -> tuple:
    """The reward, the end, and the outcome as one vector."""
    reward = jnp.asarray(family.reward(goal, outcome, action), float)
    ends = jnp.asarray(family.ends(goal, outcome), bool)
    return reward, ends, ravel_pytree(outcome)[0].astype(float)


def _relabelling(family: TaskFamily, space: GoalSpace, like: Any) -> Relabelling:
    flat, unravel = ravel_pytree(jax.tree.map(jnp.zeros_like, like))

    def apply(key: jax.Array, actions: jax.Array, outcomes: jax.Array) -> tuple:
        goal = _draw(family, key)
        judged = jax.vmap(lambda a, x: _judge(family, goal, unravel(x.astype(flat.dtype)), a))
        return space.code(goal), *judged(actions, outcomes)[:2]

    return Relabelling(len(flat), apply)


def _compiled(family: TaskFamily, space: GoalSpace, common: dict[str, Any]) -> Environment:
    simulator = family.simulator
    assert isinstance(simulator, Simulator)

    def reset(key: jax.Array) -> tuple[jax.Array, Any]:
        goal_key, start_key = jax.random.split(key)
        goal = _draw(family, goal_key)
        state, seen = simulator.start(start_key, goal)
        return jnp.concatenate([seen, space.code(goal)]), (state, goal)

    def step(key: jax.Array, carried: Any, action: jax.Array) -> tuple[Any, ...]:
        (state, seen, outcome), goal = simulator.step(carried[0], action), carried[1]
        reward, ends, flat = _judge(family, goal, outcome, action)
        return (
            jnp.concatenate([seen, space.code(goal)]),
            (state, goal),
            reward,
            ends,
            {OUTCOME: flat},
        )

    def first_outcome(key: jax.Array) -> Any:
        return simulator.step(reset(key)[1][0], jnp.zeros(simulator.action_size))[2]

    like = jax.eval_shape(first_outcome, jax.random.key(0))
    # With other dynamics a stored step would not have happened.
    relabelling = None if simulator.takes_task else _relabelling(family, space, like)
    return CompiledEnvironment(reset=reset, step=step, relabelling=relabelling, **common)


class _Pool:
    """A `Pool`. An episode's goal follows from its environment's seed and count of resets."""

    def __init__(self, simulator: PooledSimulator, programs: tuple, seeds: Sequence[int]) -> None:
        self._pool, (self._begin, self._advance) = simulator.open(list(seeds)), programs
        self._seeds, self._resets = np.array(seeds, np.uint32), np.zeros(len(seeds), np.int32)
        self._states: Any = None

    def _reset(self, envs: np.ndarray) -> None:
        states = self._pool.reset(envs)
        if self._states is None:
            self._states = np.zeros((len(self._seeds), states.shape[1]), np.float32)
        self._states[envs] = states
        self._resets[envs] += 1

    def reset(self, envs: np.ndarray | None = None) -> np.ndarray:
        envs = np.arange(len(self._seeds)) if envs is None else envs
        self._reset(envs)
        seen, self._goals = jax.device_get(self._begin(self._seeds, self._resets, self._states))
        return seen[envs]

    def skip(self, episodes: np.ndarray) -> None:
        for done in range(episodes.max()):
            self._reset(np.flatnonzero(episodes > done))

    def step(self, actions: np.ndarray, envs: np.ndarray) -> Stepped:
        before = self._states.copy()
        moves = np.zeros((len(before), actions.shape[1]), np.float32)
        moves[envs], (self._states[envs], stopped) = actions, self._pool.step(actions, envs)
        results = jax.device_get(self._advance(self._goals, before, self._states, moves))
        seen, rewards, ends, flat = (part[envs] for part in results)
        truncated = np.zeros_like(ends)
        return Stepped(seen, rewards, ends | stopped, truncated, info=lambda: {OUTCOME: flat})

    def traced(self) -> None:
        return None


def _pooled(family: TaskFamily, space: GoalSpace, common: dict[str, Any]) -> Environment:
    simulator = family.simulator
    assert isinstance(simulator, PooledSimulator)

    def seen(goal: jax.Array, state: jax.Array) -> jax.Array:
        return jnp.concatenate([simulator.observe(state), space.code(goal)])

    def begin(seed: jax.Array, resets: jax.Array, state: jax.Array) -> tuple:
        goal = _draw(family, jax.random.fold_in(jax.random.key(seed), resets))
        return seen(goal, state), goal

    def advance(goal: jax.Array, before: jax.Array, after: jax.Array, action: jax.Array) -> tuple:
        return seen(goal, after), *_judge(family, goal, simulator.outcome(before, after), action)

    programs = jax.jit(jax.vmap(begin)), jax.jit(jax.vmap(advance))
    state = simulator.open([0]).reset()[0]
    return PooledEnvironment(
        make_pool=lambda seeds, threads: _Pool(simulator, programs, seeds),
        replayable=True,
        relabelling=_relabelling(family, space, jax.eval_shape(simulator.outcome, state, state)),
        **common,
    )


def _from_factory(family: TaskFamily, space: GoalSpace, tasks: GymnasiumTasks) -> Environment:
    from jaxsaerl.envs.gymnasium_tasks import EachEpisodeATask
    from jaxsaerl.envs.load import load
    from jaxsaerl.settings.environment import EnvSettings
    from jaxsaerl.settings.own import Own

    make = partial(EachEpisodeATask, tasks.make, np.asarray(family.goals))
    name = Own.of(family.name, make)
    env = load(EnvSettings(env=name, max_episode_frames=family.horizon, channels_first=False))
    return replace(env, raw=env.raw | {"observations": env.layout["parts"][0][1]})


def conditioned(family: TaskFamily, space: GoalSpace) -> Environment:
    """Its `raw` describes the observations without their code."""
    if isinstance(simulator := family.simulator, GymnasiumTasks):
        return _from_factory(family, space, simulator)
    common = {
        "observation_shape": (family.observation_size + space.size,),
        "actions": Box.of(-1.0, 1.0, (simulator.action_size,)),
        "max_steps": family.horizon,
        "env_bytes": 2_000_000,
        "protocol": {},
    }
    return (_compiled if isinstance(simulator, Simulator) else _pooled)(family, space, common)
