"""`maml` and `esnps`: meta-training of one model, or of a whole partition's.

The equations are in jaxsaerl/maml.py.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.algorithms.base import Algorithm, Inputs, Metrics
from jaxsaerl.base.errors import InputError, RunError
from jaxsaerl.base.estimates import mean_of_known
from jaxsaerl.envs.families import Simulator, TaskFamily, slices, uniform
from jaxsaerl.esnps import partition
from jaxsaerl.maml import LineSearch, Params, Task, outer_step
from jaxsaerl.meta.models import GoalPolicy, MamlModels, Scaling
from jaxsaerl.meta.sampler import MetaStream, Sampler, exact_jit, repeat, subkey, subkeys, take
from jaxsaerl.policies.gaussian import GaussianPolicy
from jaxsaerl.policies.saved import SavedPolicy
from jaxsaerl.rollout.base import Collector
from jaxsaerl.rollout.tasks import Summary
from jaxsaerl.runtime import hardware
from jaxsaerl.settings.meta import MamlSettings, PartitionSettings


def _level(depth: int) -> np.ndarray:
    """The regions that are `depth` splits from the whole."""
    return np.arange(2**depth - 1, 2 ** (depth + 1) - 1)


def _schedule(parts: PartitionSettings | None, step: int) -> tuple[np.ndarray, bool]:
    """The models that train after `step` iterations, and whether they first become their parents.

    That is all of them, or with warm starts the base, each level in turn, and only then all.
    """
    if parts is None or step < (parts.base_iterations or 0):
        return _level(0), False
    if parts.warm_start:
        finished, into = divmod(step - (parts.base_iterations or 0), parts.warm_start)
        if finished < parts.depth:
            return _level(finished + 1), into == 0
    return np.arange(2 ** (parts.depth + 1) - 1), False


class MetaState(NamedTuple):
    """All that changes. Arrays start [M], one entry for each region of the partition."""

    models: Params
    iterations: jax.Array  # that each model has had in this run


class Maml(Algorithm[MetaState]):
    """Its collector is its `sampler`, and a step is one meta-update.

    A model's randomness depends on (seed, step, model), so the base of ESNPS is plain MAML.
    """

    def __init__(
        self, family: TaskFamily, settings: MamlSettings, parts: PartitionSettings | None
    ) -> None:
        """With `parts`, of all the models of ESNPS."""
        if settings.stratified and family.sample is not uniform:
            raise InputError(f"{family.name} has its own sampler of goals. Leave out --stratified.")
        assert settings.meta_batch and settings.initial_std and settings.inner_rate
        self.own, self.family, self._parts = settings, family, parts
        self._meta_batch = settings.meta_batch
        self._rates = [settings.inner_rate] * settings.inner_steps
        self.regions = partition(family.goals, family.split, parts.depth if parts else 0)
        self.scaling = Scaling.none(family.observation_size)
        if settings.normalise_observations and isinstance(family.simulator, Simulator):
            self.scaling = Scaling.of_random_play(family)
        self.sampler = Sampler.within_memory(
            family, self.scaling, settings, self._meta_batch, len(self.regions)
        )
        size, tasks = family.action_size, self.sampler.collector.chunk
        self.network = GaussianPolicy(size, settings.hidden, settings.initial_std)
        self.models_at_once = max(tasks * len(hardware.devices()) // settings.meta_batch, 1)
        self._update = exact_jit(self._update_each)

    def update(self, params: Params, tasks: Task, key: jax.Array) -> tuple[Params, LineSearch]:
        """One model's outer step."""
        own = self.own
        assert own.inner_rate and own.max_kl
        return outer_step(
            self.sampler.policy,
            params,
            tasks,
            own.inner_rate,
            own.max_kl,
            first_order=own.first_order,
            cg_iterations=own.cg_iterations,
            fisher_fraction=own.fisher_fraction,
            key=key,
            over_tasks=self.sampler.over_tasks,
        )

    def _update_each(self, models: Params, tasks: Task, keys: jax.Array) -> Any:
        tasks = jax.tree.map(lambda x: x.reshape(len(keys), -1, *x.shape[1:]), tasks)
        if len(keys) > 1:
            return jax.vmap(self.update)(models, tasks, keys)
        # `vmap` over one model would make every product a batched one, which is slower.
        return take(self.update(*take((models, tasks, keys), 0)), None)

    def step(self, state: MetaState, inputs: Inputs) -> tuple[MetaState, Metrics]:
        models, (chosen, inherit) = state.models, _schedule(self._parts, inputs.step)
        if inherit:
            models = _put(models, chosen, take(models, (chosen - 1) // 2))
        groups = np.split(chosen, range(self.models_at_once, len(chosen), self.models_at_once))
        parts = [self._iterate(take(models, group), group, inputs) for group in groups]
        trained, updates, summaries = jax.tree.map(lambda *x: np.concatenate(x), *parts)
        state = MetaState(_put(models, chosen, trained), state.iterations.at[chosen].add(1))
        metrics = _metrics(trained, updates, summaries)
        if np.isnan(metrics["return_before"]):
            raise RunError(
                f"every episode of {self.family.name} blew up: an observation or a reward was not "
                f"finite, or beyond {self.family.blows_up_at:g}. Check its `step` and `reward`."
            )
        if len(self.regions) > 1:
            returns = mean_of_known(summaries[-1].returns.reshape(len(chosen), -1), axis=1)
            metrics |= {"models": chosen, "model_returns": returns}
        return state, metrics | {"frames": sum(s.frames.sum(dtype=np.int64) for s in summaries)}

    def _iterate(self, models: Params, group: np.ndarray, inputs: Inputs) -> Any:
        """One MAML iteration of each of `models`, which are those of the regions `group`."""
        keys = partial(_keys, inputs.collector.seed, group)
        tasks, summaries = self._collect(
            inputs.collector, models, group, keys(MetaStream.TRAINING, inputs.step)
        )
        return *self._update(models, tasks, keys(MetaStream.FISHER, inputs.step)), summaries

    def _collect(self, sampler: Any, models: Params, group: np.ndarray, keys: jax.Array) -> Any:
        tasks = self._meta_batch
        keys = jax.vmap(partial(jax.random.split, num=tasks))(keys).ravel()
        if self.own.stratified:
            regions = np.concatenate([slices(x, tasks) for x in self.regions[group]])
        else:
            regions = repeat(self.regions[group], tasks)
        goals = sampler.goals(subkeys(keys, 0), regions)
        return sampler.collect(repeat(models, tasks), goals, subkeys(keys, 1), self._rates)

    def init(self, collector: Collector) -> MetaState:
        size = self.family.observation_size
        keys = _keys(collector.seed, range(len(self.regions)), MetaStream.WEIGHTS)
        models = exact_jit(jax.vmap(lambda key: self.network.initial(key, size)))(keys)
        return MetaState(models, jnp.zeros(len(keys), jnp.int32))

    def starting_from(self, collector: Collector, given: Params, _: Any) -> MetaState:
        """`given` are the first models."""
        state = self.init(collector)
        return state._replace(models=_put(state.models, np.arange(len(given["log_std"])), given))

    def first_models(self, given: MamlModels | GoalPolicy, source: str) -> Params:
        """The base model of another run, or a goal-search policy at the middle of each region.
        Its tanh then becomes a clip."""
        if given.network.hidden != self.network.hidden:
            widths = " ".join(map(str, given.network.hidden))
            raise InputError(f"{source} has other layers than this run. Add --hidden {widths}.")
        if isinstance(given, MamlModels):
            return self.scaling.unfolded(take(given.base, None))
        if self.family.sample is not uniform:
            raise InputError(f"the goals of {source} are not those of this run's box of goals.")
        codes = np.stack([given.goals.code(region.mean(axis=0)) for region in self.regions])
        models = jax.vmap(given.at)(jnp.asarray(codes, float))
        spread = jnp.full_like(models["log_std"], np.log(self.network.initial_std))
        return self.scaling.unfolded(models | {"log_std": spread})

    def reported(self, state: MetaState) -> tuple[Params, Any]:
        return take(state.models, np.zeros(1, int)), None

    def test(self, state: MetaState, collector: Collector) -> dict[str, float]:
        """The base model's return after its inner steps, on a meta-batch of held-out tasks."""
        base, keys = self.reported(state)[0], _keys(collector.seed, [0], MetaStream.CHECK)
        _, summaries = self._collect(collector, base, np.zeros(1, int), keys)
        return {"test_return": float(mean_of_known(summaries[-1].returns))}

    def saved(self, state: MetaState) -> SavedPolicy:
        size, models = self.family.observation_size, self.scaling.folded(state.models)
        about = state.iterations, self.regions, self.scaling
        return MamlModels(self.network, size, models, *about).pack()


def _keys(seed: Any, models: Sequence[int] | np.ndarray, *path: int) -> jax.Array:
    return jnp.stack([subkey(jax.random.key(seed), *path, model) for model in models])


def _put(models: Params, where: Any, values: Params) -> Params:
    return jax.tree.map(lambda x, value: x.at[where].set(value), models, values)


def _metrics(models: Params, updates: LineSearch, summaries: list[Summary]) -> dict[str, Any]:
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
