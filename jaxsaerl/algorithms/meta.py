"""Meta-training: `maml` and `esnps` train one model or a whole partition's, and `goal-search` one
policy that observes its goal.

The equations are in jaxsaerl/maml.py.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.algorithms.base import Algorithm, Inputs, Metrics, Source, State, seed_of
from jaxsaerl.algorithms.off_policy import Sac
from jaxsaerl.base.errors import InputError, RunError
from jaxsaerl.base.estimates import mean_of_known
from jaxsaerl.base.files import SavedPolicy
from jaxsaerl.envs.base import Box
from jaxsaerl.envs.families import (
    GoalSpace,
    GymnasiumTasks,
    Simulator,
    TaskFamily,
    check_shapes,
    checked,
    conditioned,
    slices,
    uniform,
)
from jaxsaerl.envs.locomotion import built_in_family
from jaxsaerl.esnps import partition
from jaxsaerl.maml import LineSearch, Params, Task, outer_step
from jaxsaerl.meta.goal_search import GoalSearcher
from jaxsaerl.meta.models import GoalPolicy, MamlModels, Scaling, as_plain_policy
from jaxsaerl.meta.sampler import (
    MetaStream,
    Sampler,
    draw_tasks,
    exact_jit,
    repeat,
    subkey,
    subkeys,
    take,
)
from jaxsaerl.policies.network import GaussianPolicy
from jaxsaerl.rollout.tasks import Summary
from jaxsaerl.runtime import compilation, hardware
from jaxsaerl.runtime.loops import Limit
from jaxsaerl.settings import goal_search, meta, own
from jaxsaerl.settings.fields import flatten
from jaxsaerl.settings.meta import PartitionSettings, TaskSettings

_CHECK_TASKS = 10


def make_family(settings: TaskSettings) -> TaskFamily:
    """The checked family that `settings` name."""
    if not own.is_own(settings.tasks):
        return checked(built_in_family(settings), settings.goal_low, settings.goal_high)
    family = checked(own.part("tasks", settings.tasks), settings.goal_low, settings.goal_high)
    check_shapes(family)
    return family


def _level(depth: int) -> np.ndarray:
    """The regions that are `depth` splits from the whole."""
    return np.arange(2**depth - 1, 2 ** (depth + 1) - 1)


def _schedule(parts: PartitionSettings | None, step: int) -> tuple[np.ndarray, bool]:
    """The models that train after `step` iterations, and whether they first become their parents.

    That is all of them, or with warm starts the base, each level in turn, and only then all.
    """
    if parts is None:
        return _level(0), False
    if parts.warm_start:
        if compilation.tracing():
            raise InputError("warm starts choose the models on the host. Call `step` as it is.")
        if (step := int(step)) < (parts.base_iterations or 0):
            return _level(0), False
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

    name = "maml"
    compiled = False  # Its rollouts are compiled a group of tasks at a time.

    def __init__(self, tasks: Any, **given: Any) -> None:
        run, of_tasks, settings, partitioned = meta.checked(self.name, {"tasks": tasks, **given})
        family, parts = make_family(of_tasks), partitioned if self.name == "esnps" else None
        if isinstance(family.simulator, GymnasiumTasks):
            raise InputError(
                f"{self.name} plays thousands of episodes at once, so it needs a Simulator in JAX. "
                f"Train {family.name} with goal-search."
            )
        if settings.stratified and family.sample is not uniform:
            raise InputError(f"{family.name} has its own sampler of goals. Leave out --stratified.")
        assert settings.meta_batch and settings.initial_std and settings.inner_rate
        self.tasks, self.family, self._parts = of_tasks, family, parts
        self._meta_batch = settings.meta_batch
        self._rates = [settings.inner_rate] * settings.inner_steps
        self.regions = partition(family.goals, family.split, parts.depth if parts else 0)
        self.scaling = Scaling.none(family.observation_size)
        if settings.normalise_observations and isinstance(family.simulator, Simulator):
            self.scaling = Scaling.of_random_play(family)
        self.sampler = Sampler.within_memory(
            family, self.scaling, settings, self._meta_batch, len(self.regions)
        )
        size, chunk = family.action_size, self.sampler.collector.chunk
        self.network = GaussianPolicy(size, settings.hidden, settings.initial_std)
        self.models_at_once = max(chunk * len(hardware.devices()) // settings.meta_batch, 1)
        self._update = exact_jit(self._update_each)
        self.config = replace(settings, chunk=chunk)
        self._settings = flatten(run, of_tasks, self.config, *([parts] if parts else []))

    def outer_step(self, params: Params, tasks: Task, key: jax.Array) -> tuple[Params, LineSearch]:
        """One model's outer step."""
        config = self.config
        assert config.inner_rate and config.max_kl
        return outer_step(
            self.sampler.policy,
            params,
            tasks,
            config.inner_rate,
            config.max_kl,
            first_order=config.first_order,
            cg_iterations=config.cg_iterations,
            fisher_fraction=config.fisher_fraction,
            key=key,
            over_tasks=self.sampler.over_tasks,
        )

    def _update_each(self, models: Params, tasks: Task, keys: jax.Array) -> Any:
        tasks = jax.tree.map(lambda x: x.reshape(len(keys), -1, *x.shape[1:]), tasks)
        if len(keys) > 1:
            return jax.vmap(self.outer_step)(models, tasks, keys)
        # `vmap` over one model would make every product a batched one, which is slower.
        return take(self.outer_step(*take((models, tasks, keys), 0)), None)

    def update(self, inner: MetaState, inputs: Inputs) -> tuple[MetaState, Metrics]:
        models, (chosen, inherit) = inner.models, _schedule(self._parts, inputs.step)
        if inherit:
            models = _put(models, chosen, take(models, (chosen - 1) // 2))
        groups = np.split(chosen, range(self.models_at_once, len(chosen), self.models_at_once))
        parts = [self._iterate(take(models, group), group, inputs) for group in groups]
        trained, updates, summaries = jax.tree.map(lambda *x: jnp.concatenate(x), *parts)
        state = MetaState(_put(models, chosen, trained), inner.iterations.at[chosen].add(1))
        metrics = _metrics(trained, updates, summaries)
        if not compilation.tracing() and np.isnan(metrics["return_before"]):
            raise RunError(
                f"every episode of {self.family.name} blew up: an observation or a reward was not "
                f"finite, or beyond {self.family.blows_up_at:g}. Check its `step` and `reward`."
            )
        if len(self.regions) > 1:
            returns = jnp.nanmean(summaries[-1].returns.reshape(len(chosen), -1), axis=1)
            metrics |= {"models": chosen, "model_returns": returns}
        return state, metrics | {"frames": sum(s.frames.sum() for s in summaries)}

    def _iterate(self, models: Params, group: np.ndarray, inputs: Inputs) -> Any:
        """One MAML iteration of each of `models`, which are those of the regions `group`."""
        keys = partial(_keys, inputs.collector.seed, group)
        tasks, summaries = self._collect(
            inputs.collector,
            models,
            group,
            keys(MetaStream.TRAINING, inputs.step),
            self._meta_batch,
        )
        return *self._update(models, tasks, keys(MetaStream.FISHER, inputs.step)), summaries

    def _collect(
        self, sampler: Any, models: Params, group: np.ndarray, keys: jax.Array, tasks: int
    ) -> Any:
        keys = jax.vmap(partial(jax.random.split, num=tasks))(keys).ravel()
        if self.config.stratified:
            regions = np.concatenate([slices(x, tasks) for x in self.regions[group]])
        else:
            regions = repeat(self.regions[group], tasks)
        goals = sampler.goals(subkeys(keys, 0), regions)
        return sampler.collect(repeat(models, tasks), goals, subkeys(keys, 1), self._rates)

    def start(self, inputs: Inputs) -> MetaState:
        size = self.family.observation_size
        keys = _keys(inputs.collector.seed, range(len(self.regions)), MetaStream.WEIGHTS)
        models = exact_jit(jax.vmap(lambda key: self.network.initial(key, size)))(keys)
        return MetaState(models, jnp.zeros(len(keys), jnp.int32))

    def start_from(self, inputs: Inputs, source: Source) -> MetaState:
        """The `source` holds the first models."""
        state, given = self.start(inputs), source[0]
        return state._replace(models=_put(state.models, np.arange(len(given["log_std"])), given))

    def first_models(self, given: MamlModels | GoalPolicy, source: str) -> Params:
        """The base model of another run, or a goal-search policy at the middle of each region.
        Its tanh then becomes a clip."""
        draws_weights = self._parts and self._parts.warm_start is None
        usual = meta.FamilyDefaults().initial_std
        chosen = self.config.initial_std not in (usual, self.tasks.defaults.initial_std)
        if isinstance(given, MamlModels) and chosen and not draws_weights:
            raise InputError(
                "--start-from brings its own spread of actions. Leave out --initial-std."
            )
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

    def policy_of(self, inner: MetaState) -> tuple[Params, Any]:
        return take(inner.models, np.zeros(1, int)), None

    def params(self, state: State[MetaState]) -> Any:
        """The base model's."""
        return {"params": take(state.inner.models, 0)}

    def act(self, state: State[MetaState], observation: Any, **options: Any) -> jax.Array:
        """The base model's mean action, before it has adapted."""
        mean = self.sampler.policy(take(state.inner.models, 0), jnp.asarray(observation)).mean
        return jnp.clip(mean, -1, 1)

    def evaluate(self, state: State[MetaState], key: jax.Array, episodes: int = 30) -> jax.Array:
        """The base model's mean return after its inner steps, on so many held-out tasks."""
        keys, sampler = _keys(seed_of(key), [0], MetaStream.CHECK), self.collector(state.seed)
        base, first = self.policy_of(state.inner)[0], np.zeros(1, int)
        return self._collect(sampler, base, first, keys, episodes)[1][-1].returns

    def test(self, state: State[MetaState]) -> dict[str, float]:
        returns = self.evaluate(state, jax.random.key(state.seed), self._meta_batch)
        return {"test_return": float(mean_of_known(returns))}

    def saved(self, state: State[MetaState]) -> SavedPolicy:
        size, models = self.family.observation_size, self.scaling.folded(state.inner.models)
        about = state.inner.iterations, self.regions, self.scaling
        return MamlModels(self.network, size, models, *about).pack()

    def acting(self, state: State[MetaState]) -> SavedPolicy:
        models = MamlModels.unpack(self.saved(state))
        return as_plain_policy(models.network, models.base, models.spaces)

    @property
    def settings(self) -> dict[str, Any]:
        return self._settings

    @property
    def protocol(self) -> dict[str, Any]:
        family = self.family
        return _protocol(family, family.observation_size, family.action_size, self.regions[0])

    @property
    def budget(self) -> Limit:
        return Limit(self.config.iterations, sys.maxsize)

    def _new_collector(self, seed: Any) -> Any:
        if compilation.tracing() and not isinstance(self.family.simulator, Simulator):
            raise InputError("MuJoCo runs outside JAX, so it cannot go under `jit`. Use Brax.")
        return self.sampler.for_seed(seed)


class Esnps(Maml):
    name = "esnps"


class GoalSearch(Sac):
    """`sac` on one policy for all of a family's goals. Its observations end with the goal's code,
    which is then a policy embedding in which meta/goal_search.py adapts to a hidden goal."""

    def __init__(self, tasks: Any, **given: Any) -> None:
        self._values = goal_search.checked({"tasks": tasks, **given})
        self.family = family = make_family(TaskSettings.pick(self._values))
        self._goals, self._searcher = GoalSpace.of(family), GoalSearcher(family, 1)
        env = conditioned(family, self._goals)  # Its stored steps are drawn with new goals.
        if not isinstance(env.actions, Box):
            raise InputError(f"goal-search needs continuous actions, unlike {family.name}.")
        config = self.Config.pick({**self._values, "env": family.name, "network": "mlp"})
        super().__init__(env, self.resolve(config, env))

    @property
    def settings(self) -> dict[str, Any]:
        resolved = flatten(self.config)
        return {name: resolved.get(name, value) for name, value in self._values.items()}

    @property
    def protocol(self) -> dict[str, Any]:
        seen = self.env.observation_shape[0] - self._goals.size
        return _protocol(self.family, seen, self.env.actions.size, self.family.goals)

    def test(self, state: State) -> dict[str, float]:
        """The return after adapting to held-out tasks, and with their goals known."""
        key, policy = jax.random.key(state.seed), GoalPolicy.unpack(self.saved(state))
        tasks = draw_tasks(self.family, key, MetaStream.CHECK, _CHECK_TASKS)
        found = self._searcher.on_goals(policy, *tasks, every=False)
        return {
            "test_return": float(mean_of_known(found.fresh[-1].returns)),
            "test_oracle_return": float(found.notes["oracle_return"]),
        }

    def saved(self, state: State) -> SavedPolicy:
        return GoalPolicy.pack(self.acting(state), self._goals)


def _protocol(family: TaskFamily, observations: int, actions: int, goals: Any) -> dict[str, Any]:
    return {
        "horizon": family.horizon,
        "observation_size": observations,
        "action_size": actions,
        "goals": np.asarray(goals).tolist(),
    }


def _keys(seed: Any, models: Sequence[int] | np.ndarray, *path: int) -> jax.Array:
    return jnp.stack([subkey(jax.random.key(seed), *path, model) for model in models])


def _put(models: Params, where: Any, values: Params) -> Params:
    return jax.tree.map(lambda x, value: x.at[where].set(value), models, values)


@jax.jit
def _metrics(models: Params, updates: LineSearch, summaries: list[Summary]) -> dict[str, Any]:
    return {
        "return_before": jnp.nanmean(summaries[0].returns),
        "return_mean": jnp.nanmean(summaries[-1].returns),
        "episode_length": jnp.nanmean(summaries[-1].length),
        "action_std": jnp.exp(models["log_std"]).mean(),
        "kl": updates.kl.max(),
        "backtracks": updates.backtracks.max(),
        "failed_line_searches": jnp.sum(~updates.accepted),
        "blown_up": sum(summary.blown_up.sum() for summary in summaries),
    }
