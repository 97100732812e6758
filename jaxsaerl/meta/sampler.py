"""Joins MAML's pure steps to a task family. Everything here has a leading axis of T tasks."""

import copy
from enum import IntEnum
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxsaerl.envs.tasks.family import TaskFamily
from jaxsaerl.meta.advantages import Samples, task_samples
from jaxsaerl.meta.maml import MetaLearner, Task, each_task, inner_step
from jaxsaerl.policies.gaussian import Params
from jaxsaerl.rollout.base import Transition
from jaxsaerl.rollout.tasks import Summary, TaskCollector
from jaxsaerl.runtime.compilation import jit


class Stream(IntEnum):
    """What a seed's randomness is for. Training and testing never share a key."""

    WEIGHTS = 0
    TRAINING = 1
    FISHER = 2
    CHECK = 3  # a run's own `test_return`
    TEST = 4
    TUNING = 5


def exact_jit(function: Any) -> Any:
    """`jit` at full precision: a GPU's default TF32 can wreck least squares and TRPO."""

    def exact(*args: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*args)

    return jit(exact)


def subkey(key: jax.Array, *path: Any) -> jax.Array:
    """The key that the integers of `path` name under `key`."""
    for part in path:
        key = jax.random.fold_in(key, part)
    return key


def subkeys(keys: jax.Array, *path: Any) -> jax.Array:
    """`subkey` of each of `keys`."""
    return jax.vmap(lambda key: subkey(key, *path))(keys)


def take(tree: Any, index: Any) -> Any:
    """Every array of `tree` at `index`."""
    return jax.tree.map(lambda x: x[index], tree)


def repeat(tree: Any, times: int) -> Any:
    """Each entry of the leading axis, `times` times over."""
    return jax.tree.map(lambda x: jnp.repeat(x, times, axis=0), tree)


class Sampler:
    """Plays policies on goals, and takes policy-gradient steps on what they did."""

    compiled, seed = False, 0

    def __init__(self, family: TaskFamily, learner: MetaLearner, rollouts: int, chunk: int) -> None:
        def prepare(played: Transition) -> Samples:
            return task_samples(
                *played[:3], played.live, discount=learner.discount, trace=learner.trace
            )

        def step(params: Params, samples: Samples, rate: float) -> Params:
            def one(pair: tuple[Params, Samples]) -> Params:
                return inner_step(learner.policy, *pair, rate)

            return each_task(learner, one, (params, samples))

        self.family, self.learner = family, learner
        self.collector = TaskCollector(family, learner.policy, rollouts, chunk)
        self.goals = jit(jax.vmap(family.sample))
        self._prepare = exact_jit(partial(each_task, learner, prepare))
        self._step = exact_jit(step)

    def for_seed(self, seed: Any) -> "Sampler":
        """The same for the driver of another seed, which closes it by itself."""
        other = copy.copy(self)
        other.seed, other.collector = seed, copy.copy(self.collector)
        return other

    def close(self) -> None:
        self.collector.close()

    def sample(self, params: Params, goals: Any, keys: jax.Array) -> tuple[Samples, Summary]:
        """One batch of rollouts on each task, with its advantages."""
        played, summary = self.collector.episodes(params, goals, keys)
        return self._prepare(played), summary

    def improve(
        self, params: Params, goals: Any, keys: jax.Array, rate: float
    ) -> tuple[Params, Samples, Summary]:
        """One batch of rollouts, and the policies after a gradient step on it."""
        samples, summary = self.sample(params, goals, keys)
        return self._step(params, samples, rate), samples, summary

    def collect(
        self, params: Params, goals: Any, keys: jax.Array, steps: int
    ) -> tuple[Task, list[Summary]]:
        """The data of a meta-update: `steps` inner steps, then a batch by the adapted policies."""
        before, summaries = [], []
        for step in range(steps):
            params, samples, summary = self.improve(
                params, goals, subkeys(keys, step), self.learner.inner_rate
            )
            before.append(samples)
            summaries.append(summary)
        after, summary = self.sample(params, goals, subkeys(keys, steps))
        return Task(before, after, params), [*summaries, summary]
