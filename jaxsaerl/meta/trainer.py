"""Meta-training of one model or a whole partition's, for the one training loop."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.envs.tasks.family import slices
from jaxsaerl.estimates import mean_of_known
from jaxsaerl.meta import saved
from jaxsaerl.meta.maml import meta_update
from jaxsaerl.meta.partition import level, parent
from jaxsaerl.meta.sampler import Sampler, Stream, exact_jit, repeat, subkey, subkeys, take
from jaxsaerl.meta.trpo import Step
from jaxsaerl.policies.gaussian import GaussianPolicy, Params
from jaxsaerl.rollout.tasks import Summary
from jaxsaerl.trainer import Limit, Record, SavedPolicy


class Turn(NamedTuple):
    """The models that an iteration trains, and whether they first become their parents."""

    models: range
    inherit: bool = False


@dataclass(frozen=True)
class Schedule:
    """Who trains when: everyone always, or with warm starts the base and then each level."""

    depth: int = 0
    warm_start: int | None = None
    base_iterations: int | None = None

    def turn(self, step: int) -> Turn:
        """The iteration after the first `step`. A run extended past the last level trains all."""
        if self.warm_start is not None and self.base_iterations is not None:
            if step < self.base_iterations:
                return Turn(level(0))
            finished, into = divmod(step - self.base_iterations, self.warm_start)
            if finished < self.depth:
                return Turn(level(finished + 1), inherit=into == 0)
        return Turn(range(level(self.depth).stop))


class MetaState(NamedTuple):
    """All that changes. Arrays start [M], one entry for each region of the partition."""

    models: Params
    iterations: jax.Array  # that each model has had in this run


@dataclass(kw_only=True)
class MetaTrainer:
    """A model's randomness depends on (seed, step, model), so the base of ESNPS is plain MAML."""

    sampler: Sampler
    network: GaussianPolicy
    regions: np.ndarray
    schedule: Schedule
    meta_batch: int
    stratified: bool
    inner_steps: int
    models_at_once: int
    seed: int
    first_base: Callable[[], Params] | None = None
    """Called before the first step only, so that resuming does not need its source."""

    def __post_init__(self) -> None:
        self._key = jax.random.key(self.seed)
        update = partial(meta_update, self.sampler.learner)

        def update_each(models: Params, tasks: Any, keys: jax.Array) -> tuple[Params, Step]:
            tasks = jax.tree.map(lambda x: x.reshape(len(keys), -1, *x.shape[1:]), tasks)
            if len(keys) > 1:
                return jax.vmap(update)(models, tasks, keys)
            # `vmap` over one model would make every product a batched one, which is slower.
            return take(update(*take((models, tasks, keys), 0)), None)

        self._update = exact_jit(update_each)

    def for_seed(self, seed: int) -> "MetaTrainer":
        other = copy.copy(self)
        other.seed, other._key = seed, jax.random.key(seed)
        other.sampler = copy.copy(self.sampler)
        other.sampler.play = copy.copy(self.sampler.play)  # Each is closed by itself.
        return other

    def init(self) -> MetaState:
        size = self.sampler.family.simulator.observation_size
        keys = self._keys(range(len(self.regions)), Stream.WEIGHTS)
        models = exact_jit(jax.vmap(lambda key: self.network.initial(key, size)))(keys)
        return MetaState(models, jnp.zeros(len(keys), jnp.int32))

    def advance(self, state: MetaState, step: int, limit: Limit) -> tuple[MetaState, list[Record]]:
        models, turn = state.models, self.schedule.turn(step)
        chosen = np.array(turn.models)
        if step == 0 and self.first_base is not None:
            models = _put(models, 0, self.first_base())
        if turn.inherit:
            models = _put(models, chosen, take(models, np.array([parent(j) for j in chosen])))
        groups = np.split(chosen, range(self.models_at_once, len(chosen), self.models_at_once))
        parts = [self._iterate(take(models, group), group, step) for group in groups]
        trained, updates, summaries = jax.tree.map(lambda *x: np.concatenate(x), *parts)
        state = MetaState(_put(models, chosen, trained), state.iterations.at[chosen].add(1))
        metrics = _metrics(trained, updates, summaries)
        if len(self.regions) > 1:
            returns = mean_of_known(summaries[-1].returns.reshape(len(chosen), -1), axis=1)
            metrics |= {"models": chosen, "model_returns": returns}
        return state, [Record(sum(int(s.frames.sum(dtype=np.int64)) for s in summaries), metrics)]

    def test(self, state: MetaState) -> float:
        """The base model's return after its inner steps, on a meta-batch of held-out tasks."""
        base = np.zeros(1, int)
        _, summaries = self._collect(take(state.models, base), base, self._keys([0], Stream.CHECK))
        return float(mean_of_known(summaries[-1].returns))

    def policy(self, state: MetaState) -> SavedPolicy:
        size = self.sampler.family.simulator.observation_size
        return saved.pack(self.network, size, state.models, state.iterations, self.regions)

    def close(self) -> None:
        self.sampler.play.close()

    def _keys(self, models: Sequence[int] | np.ndarray, *path: int) -> jax.Array:
        return jnp.stack([subkey(self._key, *path, model) for model in models])

    def _collect(self, models: Params, group: np.ndarray, keys: jax.Array) -> Any:
        keys = jax.vmap(partial(jax.random.split, num=self.meta_batch))(keys).ravel()
        if self.stratified:
            regions = np.concatenate([slices(x, self.meta_batch) for x in self.regions[group]])
        else:
            regions = repeat(self.regions[group], self.meta_batch)
        goals = self.sampler.goals(subkeys(keys, 0), regions)
        params = repeat(models, self.meta_batch)
        return self.sampler.collect(params, goals, subkeys(keys, 1), self.inner_steps)

    def _iterate(self, models: Params, group: np.ndarray, step: int) -> Any:
        """One MAML iteration of each of `models`, which are those of the regions `group`."""
        tasks, summaries = self._collect(models, group, self._keys(group, Stream.TRAINING, step))
        return *self._update(models, tasks, self._keys(group, Stream.FISHER, step)), summaries


def _put(models: Params, where: Any, values: Params) -> Params:
    return jax.tree.map(lambda x, value: x.at[where].set(value), models, values)


def _metrics(models: Params, updates: Step, summaries: list[Summary]) -> dict[str, Any]:
    return {
        "return_before": mean_of_known(summaries[0].returns),
        "return_mean": mean_of_known(summaries[-1].returns),
        "episode_length": mean_of_known(summaries[-1].length),
        "action_std": np.exp(models["log_std"]).mean(),
        "kl": updates.kl.max(),
        "backtracks": updates.backtracks.max(),
        "failed_line_searches": np.sum(~updates.accepted),
        "blown_up": sum(summary.blown_up.sum() for summary in summaries),
    }
