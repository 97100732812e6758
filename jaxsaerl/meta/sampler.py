"""Joins MAML's pure steps to a task family. Everything here has a leading axis of T tasks."""

import copy
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl import maml
from jaxsaerl.envs.families import TaskFamily
from jaxsaerl.maml import Params, Samples
from jaxsaerl.meta.models import Scaling
from jaxsaerl.policies.network import Distribution, GaussianPolicy
from jaxsaerl.rollout.base import Transition
from jaxsaerl.rollout.tasks import Summary, TaskCollector
from jaxsaerl.runtime import hardware, memory
from jaxsaerl.runtime.compilation import staged
from jaxsaerl.settings.meta import MamlSettings

# Beyond this a CPU's simulators leave its cache, and get slower.
_CPU_EPISODES = 200
# Copies of a layer's activations that differentiating through one inner step keeps, at most.
_ACTIVATION_COPIES = 12


class MetaStream(IntEnum):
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

    return staged(exact)


def subkey(key: jax.Array, *path: Any) -> jax.Array:
    """The key that the integers of `path` name under `key`."""
    for part in path:
        key = jax.random.fold_in(key, part)
    return key


def subkeys(keys: jax.Array, *path: Any) -> jax.Array:
    return jax.vmap(lambda key: subkey(key, *path))(keys)


def take(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: x[index], tree)


def repeat(tree: Any, times: int) -> Any:
    """Each entry of the leading axis, `times` times over."""
    return jax.tree.map(lambda x: jnp.repeat(x, times, axis=0), tree)


def draw_tasks(
    family: TaskFamily, key: jax.Array, stream: MetaStream, count: int
) -> tuple[jax.Array, jax.Array]:
    """Keys and goals. A task's do not depend on how many are drawn, nor on the method."""
    keys = jax.vmap(lambda task: subkey(key, stream, task))(jnp.arange(count))
    sample = jax.jit(jax.vmap(family.sample, (0, None)))
    return subkeys(keys, 1), sample(subkeys(keys, 0), np.asarray(family.goals))


class Sampler:
    """Plays policies on goals, `chunk` tasks at once, and learns from `batch` tasks at once.

    `policy` and the samples have observations after `scaling`.
    """

    compiled, seed = False, 0

    def __init__(
        self,
        family: TaskFamily,
        policy: Distribution,
        scaling: Scaling,
        settings: MamlSettings,
        chunk: int,
        batch: int = 1,
    ) -> None:
        def prepare(played: Transition) -> Samples:
            steps = scaling(played.observations), played.actions, played.rewards, played.live
            return maml.task_samples(*steps, settings.discount, settings.gae_lambda)

        def act(params: Params, observations: jax.Array) -> maml.Gaussian:
            return policy(params, scaling(observations))

        def step(params: Params, samples: Samples, rate: float) -> Params:
            each = self.over_tasks(lambda pair: maml.inner_step(policy, pair[0], pair[1], rate))
            return each((params, samples))

        assert settings.rollouts
        self.policy, self.rollouts, self._batch = policy, settings.rollouts, batch
        self.scaling = scaling
        self.collector = TaskCollector(family, act, settings.rollouts, chunk)
        self.goals = staged(jax.vmap(family.sample))
        self._prepare, self._step = exact_jit(self.over_tasks(prepare)), exact_jit(step)

    @classmethod
    def within_memory(
        cls,
        family: TaskFamily,
        scaling: Scaling,
        settings: MamlSettings,
        tasks: int,
        models: int,
        kept: int = 4,
    ) -> "Sampler":
        """For `models` models with `tasks` tasks each, and `kept` policies for each task."""
        assert settings.rollouts
        sizes = (family.observation_size, *settings.hidden, family.action_size)
        steps = settings.rollouts * family.horizon * (settings.inner_steps + 1)
        # In bytes, for one task.
        weights = 4 * sum((inputs + 1) * outputs for inputs, outputs in pairwise(sizes))
        samples = 4 * 3 * steps * (sizes[0] + sizes[-1] + 2)
        working = _ACTIVATION_COPIES * (4 * steps * sum(sizes) + weights)
        on_cpu, free = hardware.on_cpu(), memory.device_bytes()
        fitting = _CPU_EPISODES // settings.rollouts if on_cpu else free // 2 // (samples + working)
        chunk = min(settings.chunk or max(fitting, 1), tasks * models)
        # A CPU learns fastest a task at a time, when the activations stay in its cache.
        batch, held = 1 if on_cpu else min(chunk, tasks), max(tasks, chunk)
        busy = batch * held // tasks + settings.fisher_fraction * held
        policies = kept * held + 3 * models
        needs = {
            "the rollouts: lower --rollouts or the number of tasks": held * samples,
            "the gradients: lower --rollouts, --chunk, --hidden or --inner-steps": busy * working,
            "the policies: lower --hidden or the number of tasks": policies * weights,
        }
        memory.require(needs, free)
        policy = GaussianPolicy(family.action_size, settings.hidden).distribution
        return cls(family, policy, scaling, settings, chunk, batch)

    def for_seed(self, seed: Any) -> "Sampler":
        """The same for another seed, which is closed by itself."""
        other = copy.copy(self)
        other.seed, other.collector = seed, copy.copy(self.collector)
        return other

    def close(self) -> None:
        self.collector.close()

    def over_tasks(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """As `vmap`, but a batch at a time on each device."""
        size = self._batch if self._batch > 1 else None
        return partial(hardware.spread, partial(jax.lax.map, function, batch_size=size))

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
        self, params: Params, goals: Any, keys: jax.Array, rates: list[float]
    ) -> tuple[maml.Task, list[Summary]]:
        """The data of a meta-update: an inner step at each rate, then the adapted policies play."""
        before, summaries = [], []
        for step, rate in enumerate(rates):
            params, samples, summary = self.improve(params, goals, subkeys(keys, step), rate)
            before.append(samples)
            summaries.append(summary)
        after, summary = self.sample(params, goals, subkeys(keys, len(rates)))
        return maml.Task(before, params, after), [*summaries, summary]
