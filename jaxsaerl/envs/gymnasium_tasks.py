"""A Gymnasium factory that takes a task. Worker processes import this file, so it has no JAX."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


def as_given(task: np.ndarray) -> Any:
    """A task of one number is a float."""
    return np.asarray(task, float) if np.ndim(task) else float(task)


class EachEpisodeATask(gymnasium.Env):
    """Each reset makes the environment of a new task, whose code is observed beside its own."""

    def __init__(self, make: Callable[[Any], Any], goals: np.ndarray) -> None:
        self._make, (self._low, self._high) = make, goals
        self._env = make(as_given(goals.mean(axis=0)))
        code = spaces.Box(-1, 1, (np.size(self._low),))
        self.observation_space = spaces.Tuple([self._env.observation_space, code])
        self.action_space = self._env.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        # A stream of its own, or the task would follow from the start.
        code = np.random.default_rng([seed or 0, 1]).uniform(-1, 1, np.shape(self._low))
        self._env.close()
        self._env = self._make(as_given(self._low + (code + 1) / 2 * (self._high - self._low)))
        self._code = np.ravel(code)
        observation, info = self._env.reset(seed=seed)
        return (observation, self._code), info

    def step(self, action: Any) -> Any:
        observation, *rest = self._env.step(action)
        return (observation, self._code), *rest

    def close(self) -> None:
        self._env.close()
