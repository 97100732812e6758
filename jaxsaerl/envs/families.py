"""A family of tasks: a simulator, and goals that change the reward, the end or the dynamics."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpy.typing import ArrayLike

from jaxsaerl.base.errors import InputError, blaming
from jaxsaerl.envs.base import (
    OUTCOME,
    Box,
    CompiledEnvironment,
    Environment,
    Pool,
    PooledEnvironment,
    Relabelling,
    Stepped,
)
from jaxsaerl.envs.load import load
from jaxsaerl.envs.worker import EachEpisodeATask
from jaxsaerl.settings.environment import EnvSettings
from jaxsaerl.settings.own import Own

StepOutcome = Mapping[str, jax.Array]
"""What one step did, for the reward to read. Scalar entries are averaged into test results."""

Region = np.ndarray
"""A set of goals. For the default sampler and split it is a box, [low, high]: [2] or [2, G]."""


@dataclass(frozen=True)
class Simulator:
    """One episode as pure JAX functions. `step` receives actions already clipped to ±1."""

    action_size: int
    reset: Callable[..., tuple[Any, jax.Array]]
    """A key to (state, observation [O]). If the dynamics depend on the task, it takes (key, task),
    and keeps in the state what `step` needs."""
    step: Callable[[Any, jax.Array], tuple[Any, jax.Array, StepOutcome]]
    """(state, action [A]) to (state, observation [O], outcome)."""
    block: int = 0
    """For a costly `step`: a CPU steps this many episodes at a time, and skips ended ones."""

    @cached_property
    def takes_task(self) -> bool:
        """Whether `reset` needs a second argument."""
        try:
            inspect.signature(self.reset).bind(None)
        except TypeError:
            return True
        return False

    def start(self, key: jax.Array, goal: jax.Array) -> tuple[Any, jax.Array]:
        return self.reset(key, goal) if self.takes_task else self.reset(key)


class StatePool(Protocol):
    """N episodes stepped from the host. A state is a vector of S values."""

    def reset(self, ids: np.ndarray | None = None) -> np.ndarray:
        """Start the episodes `ids` anew, or all, and return their states [n, S]."""

    def step(self, actions: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Step the n episodes `ids`: their states [n, S], and whether each has ended [n]."""


@dataclass(frozen=True)
class PooledSimulator:
    """A simulator outside JAX, with pure functions that read its states."""

    action_size: int
    observation_size: int
    open: Callable[[list[int]], StatePool]
    """One seed for each episode, to a pool."""
    observe: Callable[[jax.Array], jax.Array]
    outcome: Callable[[jax.Array, jax.Array], StepOutcome]
    """The states before and after a step, to what it did."""


@dataclass(frozen=True)
class GymnasiumTasks:
    make: Callable[[Any], Any]
    """A task to its Gymnasium environment."""


def uniform(key: jax.Array, region: jax.Array) -> jax.Array:
    """A goal drawn evenly from the box `region`."""
    low, high = region
    return jax.random.uniform(key, low.shape, minval=low, maxval=high)


def slices(region: Region, count: int) -> np.ndarray:
    """Cut the box `region` across its longest side into `count` equal boxes, stacked."""
    low, high = region
    cut = np.arange(low.size).reshape(low.shape) == np.argmax(high - low)
    edges = pairwise(np.linspace(low, high, count + 1))
    return np.array([[np.where(cut, a, low), np.where(cut, b, high)] for a, b in edges])


def halve(region: Region) -> tuple[Region, Region]:
    """Two `slices`, so that a square's axes take turns."""
    lower, upper = slices(region, 2)
    return lower, upper


def _its_own(goal: jax.Array, outcome: StepOutcome, action: jax.Array) -> jax.Array:
    raise TypeError("a Gymnasium environment pays its own rewards.")


def _never(goal: jax.Array, outcome: StepOutcome) -> bool:
    return False


@dataclass(frozen=True, eq=False)
class TaskFamily:
    """Tasks that differ in their goal, which the policy never sees."""

    name: str
    simulator: Simulator | PooledSimulator | GymnasiumTasks
    horizon: int
    goals: ArrayLike
    """The region of all goals: (low, high), each a number or a vector. With your own `sample` and
    `split`, any array."""
    reward: Callable[[jax.Array, StepOutcome, jax.Array], jax.Array]
    """(goal, outcome, clipped action) to one step's reward."""
    ends: Callable[[jax.Array, StepOutcome], Any] = _never
    """(goal, outcome) to whether this step is the episode's last."""
    sample: Callable[[jax.Array, jax.Array], jax.Array] = uniform
    """(key, region) to one goal."""
    split: Callable[[Region], tuple[Region, Region]] = halve
    """A region to its two parts, for the specialists of ESNPS."""
    blows_up_at: float = 1e18
    """The size of an observation or a reward that shows a diverged simulation. The default is
    about where float32 can no longer hold a square, so it assumes no unit."""

    @classmethod
    def from_gymnasium(
        cls, name: str, make: Callable[[Any], Any], goals: ArrayLike, horizon: int
    ) -> "TaskFamily":
        """A family for `goal-search`, whose tasks may differ in anything but their spaces.

        Args:
            name: What its runs are called.
            make: A function from a task, a float or an array, to a new Gymnasium environment.
            goals: The least and the greatest task.
            horizon: Steps after which an episode is cut.
        """
        return cls(name, GymnasiumTasks(make), horizon, goals, _its_own)

    def draw(self, key: jax.Array) -> jax.Array:
        """One goal from among all."""
        return self.sample(key, jnp.asarray(self.goals))

    @cached_property
    def observation_size(self) -> int:
        """O, of a simulator in JAX or a pool."""
        simulator: Any = self.simulator
        if not isinstance(simulator, Simulator):
            return simulator.observation_size

        def first(key: jax.Array) -> jax.Array:
            return simulator.start(key, self.draw(key))[1]

        return int(jax.eval_shape(first, jax.random.key(0)).shape[0])

    @property
    def action_size(self) -> int:
        assert not isinstance(self.simulator, GymnasiumTasks)
        return self.simulator.action_size


# A user's mistakes, found before anything is compiled or written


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
    simulator = family.simulator
    if not isinstance(simulator, Simulator):
        return

    def one_step(key: jax.Array) -> tuple[Any, ...]:
        action, goal = jnp.zeros(simulator.action_size), family.draw(key)
        state, first = simulator.start(key, goal)
        moved, second, outcome = simulator.step(state, action)
        if not isinstance(outcome, Mapping):
            raise _mistake(family, "has a `step` whose outcome is no dictionary. Return one")
        if (before := _shapes(state)) != (after := _shapes(moved)):
            shapes = f"{before} at a reset and {after} after a step"
            raise _mistake(family, f"has a state of shape {shapes}. Keep one shape")
        return first, second, family.reward(goal, outcome, action), family.ends(goal, outcome)

    with blaming(f"the task family {family.name!r} fails when JAX traces it"):
        first, second, reward, ends = jax.eval_shape(one_step, jax.random.key(0))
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


# A family as one environment, for `goal-search`. Each episode draws a goal, whose code follows
# every observation. Only training plays it: a test never shows the goal.

_SAMPLES = 4096


class GoalSpace(NamedTuple):
    """The goals of training have codes [size] within ±1."""

    middle: np.ndarray
    half: np.ndarray

    @classmethod
    def of(cls, family: TaskFamily) -> "GoalSpace":
        goals = np.asarray(family.goals)
        if family.sample is not uniform:  # Only its draws say where they lie.
            keys = jax.random.split(jax.random.key(0), _SAMPLES)
            goals = np.asarray(jax.vmap(family.draw)(keys))
        low, high = goals.min(axis=0).ravel(), goals.max(axis=0).ravel()
        return cls(*np.array([(high + low) / 2, np.where(high > low, (high - low) / 2, 1)], "f"))

    @property
    def size(self) -> int:
        return len(self.middle)

    def code(self, goal: Any) -> Any:
        """Of one goal. NumPy or JAX."""
        return (goal.ravel() - self.middle) / self.half


def _scored(family: TaskFamily, goal: jax.Array, outcome: Any, action: jax.Array) -> tuple:
    """The reward, the end, and the outcome as one vector."""
    reward = jnp.asarray(family.reward(goal, outcome, action), float)
    ends = jnp.asarray(family.ends(goal, outcome), bool)
    return reward, ends, ravel_pytree(outcome)[0].astype(float)


def _relabelling(family: TaskFamily, space: GoalSpace, like: Any) -> Relabelling:
    flat, unravel = ravel_pytree(jax.tree.map(jnp.zeros_like, like))

    def apply(key: jax.Array, actions: jax.Array, outcomes: jax.Array) -> tuple:
        goal = family.draw(key)
        scored = jax.vmap(lambda a, x: _scored(family, goal, unravel(x.astype(flat.dtype)), a))
        return space.code(goal), *scored(actions, outcomes)[:2]

    return Relabelling(len(flat), apply)


def _compiled(family: TaskFamily, space: GoalSpace, common: dict[str, Any]) -> Environment:
    simulator = family.simulator
    assert isinstance(simulator, Simulator)

    def reset(key: jax.Array) -> tuple[jax.Array, Any]:
        goal_key, start_key = jax.random.split(key)
        goal = family.draw(goal_key)
        state, seen = simulator.start(start_key, goal)
        return jnp.concatenate([seen, space.code(goal)]), (state, goal)

    def step(key: jax.Array, carried: Any, action: jax.Array) -> tuple[Any, ...]:
        (state, seen, outcome), goal = simulator.step(carried[0], action), carried[1]
        reward, ends, flat = _scored(family, goal, outcome, action)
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


class _GoalPool(Pool):
    """An episode's goal follows from its environment's seed and count of resets."""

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


def _pooled(family: TaskFamily, space: GoalSpace, common: dict[str, Any]) -> Environment:
    simulator = family.simulator
    assert isinstance(simulator, PooledSimulator)

    def seen(goal: jax.Array, state: jax.Array) -> jax.Array:
        return jnp.concatenate([simulator.observe(state), space.code(goal)])

    def begin(seed: jax.Array, resets: jax.Array, state: jax.Array) -> tuple:
        goal = family.draw(jax.random.fold_in(jax.random.key(seed), resets))
        return seen(goal, state), goal

    def advance(goal: jax.Array, before: jax.Array, after: jax.Array, action: jax.Array) -> tuple:
        return seen(goal, after), *_scored(family, goal, simulator.outcome(before, after), action)

    programs = jax.jit(jax.vmap(begin)), jax.jit(jax.vmap(advance))
    state = simulator.open([0]).reset()[0]
    return PooledEnvironment(
        make_pool=lambda seeds, threads: _GoalPool(simulator, programs, seeds),
        replayable=True,
        relabelling=_relabelling(family, space, jax.eval_shape(simulator.outcome, state, state)),
        **common,
    )


def _from_factory(family: TaskFamily, space: GoalSpace, tasks: GymnasiumTasks) -> Environment:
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
