"""What all algorithms share: pure `init`, `step`, `run`, `act` and `evaluate` over one state."""

import hashlib
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.base import files
from jaxsaerl.base.errors import InputError, RunError
from jaxsaerl.base.estimates import mean_of_known
from jaxsaerl.base.files import SavedPolicy
from jaxsaerl.envs.base import CompiledEnvironment, Environment
from jaxsaerl.envs.load import load
from jaxsaerl.policies import trained
from jaxsaerl.policies.module import make_policy
from jaxsaerl.policies.policy import Context, Policy
from jaxsaerl.rollout import make_collector
from jaxsaerl.rollout.base import Collector, Episodes, Request, Stream, stream_key
from jaxsaerl.runtime import compilation, hardware, hosts, loops, memory
from jaxsaerl.runtime.loops import Blocks, Limit
from jaxsaerl.search import validation
from jaxsaerl.search.elite import Candidate
from jaxsaerl.search.validation import Validation
from jaxsaerl.settings.algorithms import Config
from jaxsaerl.settings.environment import EnvSettings, PolicySettings
from jaxsaerl.settings.fields import check, flatten
from jaxsaerl.settings.learner import ATARI_STALL_FRAMES

Inner = TypeVar("Inner")
Metrics = dict[str, Any]
Source = tuple[Any, Any]
"""Another run's weights and their context, to start from."""

_MOST_FRAMES = 2**31
# In frames times the size of a policy and its environment: a run that is shorter than compiling it.
_BRIEF_RUN = 10**9
MOST_IDLE_STEPS = 100
"""In a row without a frame, as when all weights are NaN. Training then ends."""
# No step has this number, so `start` shares no key with one.
_START = np.uint32(2**32 - 1)


def key_for(seed: Any, stream: Stream, use: int, index: Any) -> jax.Array:
    """The `index`-th key for one use. No key depends on call order, so resuming is exact."""
    return jax.random.fold_in(stream_key(seed, stream, use), index)


def seed_of(key: jax.Array) -> jax.Array:
    """The seed s of `jax.random.key(s)`, and 32 bits of any other key."""
    typed = jax.dtypes.issubdtype(getattr(key, "dtype", int), jax.dtypes.prng_key)
    if np.shape(key) != (() if typed else (2,)):
        raise InputError(
            "give one random key, such as `jax.random.key(0)`. For several, use `vmap`."
        )
    return _mixed(key)


@jax.jit
def _mixed(key: jax.Array) -> jax.Array:
    *high, low = jax.random.key_data(key)
    return low ^ (sum(high) * np.uint32(0x9E3779B1))


class Inputs(NamedTuple):
    """What `Algorithm.update` is given beside its state."""

    collector: Collector
    step: Any
    """The steps before this one."""

    def key(self, use: int = 0) -> jax.Array:
        """This step's random key for one use."""
        return key_for(self.collector.seed, Stream.SEARCH, use, self.step)


class State(NamedTuple, Generic[Inner]):
    """All that changes in training, as a pytree of arrays."""

    seed: jax.Array
    steps: jax.Array
    frames: jax.Array
    """Those played so far, as a uint32."""
    inner: Inner
    """The algorithm's own: its weights, optimiser, replay buffer and environments."""
    validation: Validation | None = None


class Algorithm(ABC, Generic[Inner]):
    """Pure functions of a `State`. On a compiled environment they work under `jit`, `vmap`, `scan`
    and `shard_map`. On EnvPool and Gymnasium they are plain Python around compiled parts.

    An algorithm of your own defines `start`, `update` and `policy_of`, and may name its `Config`.

    Args:
        env: What `make_env` gives, or takes.
        config: Settings that are resolved already, for an algorithm that is part of another.
        **settings: The fields of its `Config`.
    """

    Config: ClassVar[type[Config]] = Config
    long_steps: ClassVar[bool] = False
    """Whether a step takes so long that a CPU need not compile it whole. It then compiles only the
    parts that the run reaches."""
    memory_share: float = 0.01
    """Of a device, for one seed."""
    validates: bool = False
    """Whether `update` plays the validation episodes itself."""
    own_return: ClassVar[str] = "return_mean"
    """The metric that follows the return of `policy_of` between validations."""

    def __init__(self, env: Any, config: Any = None, **settings: Any) -> None:
        if config is None:
            config = self.Config.of(env=env, **settings)
            wanted = EnvSettings.pick(vars(config))
            if not isinstance(env, Environment) or env.settings != wanted:
                env = load(wanted)
            config = self.resolve(config, env)
        self.config, self.env = config, env
        self.policy: Policy = make_policy(PolicySettings.pick(vars(config)), env)
        self._requests: dict[tuple, Request] = {}
        self._tests: dict[bytes, dict[str, float]] = {}
        self.setup()
        if self._keeps_an_elite:
            size = config.validation_episodes * self.policy.episode_bytes
            self.memory_share += memory.share_of_device(
                {"validation: lower --validation-episodes": size}
            )

    # What an algorithm defines.

    @classmethod
    def resolve(cls, config: Any, env: Environment) -> Any:
        """`config` with every open choice made for `env`, or an InputError."""
        steps = (config.max_episode_frames or 0) // env.frames_per_step or env.max_steps
        return replace(
            config,
            **vars(make_policy(PolicySettings.pick(vars(config)), env).settings),
            schedule_frames=config.schedule_frames or config.frames,
            max_episode_frames=None if env.open_ended else steps * env.frames_per_step,
            validation_episodes=config.resolved_episodes(started=bool(config.start_from)),
        )

    def setup(self) -> None:
        """Make the parts that follow from `self.config`, `self.env` and `self.policy`."""

    @abstractmethod
    def start(self, inputs: Inputs) -> Inner:
        """The first `state.inner`. It plays no frames."""

    @abstractmethod
    def update(self, inner: Inner, inputs: Inputs) -> tuple[Inner, Metrics]:
        """Play and learn. The metrics are arrays, and include the `frames` that were played."""

    @abstractmethod
    def policy_of(self, inner: Inner) -> tuple[Any, Context]:
        """The weights of `self.policy` as one vector, and their context. The arrays of `inner` are
        JAX's, or NumPy's when a run is saved."""

    def start_from(self, inputs: Inputs, source: Source) -> Inner:
        """`start`, with another run's policy."""
        raise InputError(f"{type(self).__name__} cannot start from a run. Leave out --start-from.")

    def logged(self, metrics: Metrics) -> Metrics:
        """A step's metrics, in JSON's types, as a run's log has them."""
        return metrics

    def play(
        self, inputs: Inputs, vectors: jax.Array, context: Context, episodes: int = 1
    ) -> tuple[jax.Array, jax.Array]:
        """The returns [members, episodes] of policies [members, size], and the frames played.
        All members meet the same starts, which are new at each step."""
        request = self._request(Stream.TRAIN, len(vectors), episodes)
        played = inputs.collector.episodes(request, vectors, context, inputs.step)
        return played.returns, self.frames_of(played)

    # What a user calls.

    def init(self, key: jax.Array, source: Source | None = None) -> State[Inner]:
        """The state before the first step. `jax.random.key(s)` gives that of `train`'s seed s."""
        inputs = Inputs(self.collector(seed := seed_of(key)), _START)
        inner = self.start(inputs) if source is None else self.start_from(inputs, source)
        state = State(seed, jnp.int32(0), jnp.uint32(0), inner)
        if not self._keeps_an_elite:
            return state
        vector, context = self.policy_of(inner)
        first = Candidate(vector, context.moments)
        return state._replace(validation=Validation.before(first, self.config))

    def step(self, state: State[Inner]) -> tuple[State[Inner], Metrics]:
        """One generation, or some thousand actions and their updates, and its metrics."""
        if self._blocks and not compilation.tracing():
            return self._blocks.one_step(state)  # The very program that `train` runs.
        if compilation.tracing():  # Parts of it may be NumPy's, which no tracer can index.
            state = jax.tree.map(jnp.asarray, state)
        inputs = Inputs(self.collector(state.seed), state.steps)
        inner, metrics = self.update(state.inner, inputs)
        if "frames" not in metrics or any(isinstance(x, Mapping | str) for x in metrics.values()):
            raise InputError("a step's metrics must be numbers or arrays, and include 'frames'.")
        frames, kept = jnp.uint32(metrics["frames"]), state.validation
        if kept:
            kept, spent = self._validated(kept, inner, inputs, metrics)
            frames, metrics = frames + spent, metrics | {"validation_return": kept.elite.mean}
        after = State(state.seed, state.steps + 1, state.frames + frames, inner, kept)
        return after, metrics | {"frames": frames}

    def run(self, key: jax.Array) -> State[Inner]:
        """`init`, then `step` until the budget is spent or validation reaches `stop_at`.
        If its policies can play no more frames, `state.frames` stays short of the budget."""
        steps, frames = self.budget
        if _MOST_FRAMES < frames < sys.maxsize:
            raise InputError(f"`run` counts up to {_MOST_FRAMES:,} frames. Use `step` or `train`.")

        def going(carry: tuple[State, Any, Any]) -> Any:
            state, reached, idle = carry
            left = state.frames < np.uint32(frames) if steps == sys.maxsize else state.steps < steps
            return left & ~reached & (idle < MOST_IDLE_STEPS)

        def advance(carry: tuple[State, Any, Any]) -> tuple[State, Any, Any]:
            state, metrics = self.step(carry[0])
            return state, self._reached(metrics), (carry[2] + 1) * (metrics["frames"] == 0)

        return loops.repeat_while(going, advance, (self.init(key), np.False_, np.int32(0)))[0]

    def act(
        self,
        state: State[Inner],
        observation: Any,
        *,
        step: Any = None,
        action_mask: Any = None,
        memory: Any = None,
    ) -> Any:
        """The policy's action for one observation, both as the simulator has them.

        A policy that samples its actions draws them from `step`. A policy with memory also gives
        that, to be the next call's `memory`.
        """
        if step is None and self.policy.settings.sample_actions:
            raise InputError("this policy samples its actions. Give `act` a new `step=` each time.")
        weights = self._prepare(*self.current_policy(state))
        step = 0 if step is None else step
        return trained.act_once(self.policy, weights, observation, step, action_mask, memory)

    def evaluate(self, state: State[Inner], key: jax.Array, episodes: int = 30) -> jax.Array:
        """The policy's returns [episodes], from starts that training never sees."""
        request = self._request(Stream.TEST, 1, check("episodes", int, episodes))
        vector, context = self.current_policy(state)
        with closing(self._new_collector(seed_of(key))) as collector:
            return jnp.asarray(collector.episodes(request, vector[None], context, 0).returns[0])

    def params(self, state: State[Inner]) -> Any:
        """The policy's Flax variables, for observations that have been normalised."""
        return self.policy.variables(*self.current_policy(state))

    def save(self, state: State[Inner], path: str | os.PathLike[str]) -> None:
        """Write the policy as a .npz file, for `load_policy` and `export`."""
        files.save_policy(path, self.acting(state))

    def acting(self, state: State[Inner]) -> SavedPolicy:
        """What `act` does, as plain data. It runs nothing on the device, which a dropped step may
        still hold."""
        small = state._replace(inner=self.without_bulk(state.inner))
        return self.policy.save(*self.current_policy(jax.device_get(small)))

    def close(self) -> None:
        """Free the simulators, and make a step under way on another thread end soon."""
        while self._collectors:
            self._collectors.popitem()[1].close()
        if env := getattr(self, "env", None):
            env.close()

    # What a run in a folder adds.

    @property
    def settings(self) -> dict[str, Any]:
        """For config.json."""
        return flatten(self.config)

    @property
    def protocol(self) -> dict[str, Any]:
        return {"frames_per_step": self.env.frames_per_step, **self.env.protocol}

    @property
    def budget(self) -> Limit:
        return Limit(sys.maxsize, self.config.frames)

    def advance(
        self, states: Sequence[State], limits: Sequence[Limit]
    ) -> list[tuple[State, list[Metrics]]]:
        """Each state after some steps within its limit, and their metrics in JSON's types.
        How many are taken at once never changes the results."""

        def alone(state: State, limit: Limit) -> tuple[State, list[Metrics]]:
            if not limit.steps:
                return state, []
            state, metrics = self.step(hardware.replicate(state) if self.compiled else state)
            return state, [{name: np.asarray(value).tolist() for name, value in metrics.items()}]

        if self._blocks:
            results = self._blocks.run(states, limits)
        elif len(states) == 1:
            results = [alone(states[0], limits[0])]
        else:
            with ThreadPoolExecutor(len(states), "jaxsaerl-seed") as threads:
                results = list(threads.map(alone, states, limits))
        jax.block_until_ready([state for state, _ in results])
        return [(state, [self.logged(row) for row in rows]) for state, rows in results]

    def test(self, state: State[Inner]) -> dict[str, float]:
        """The policy's metrics on the run's test episodes. An elite can last for many tests, and
        plays only the first."""
        vector, context = self.current_policy(state)
        if not np.isfinite(vector).all():
            raise RunError("the policy's weights are NaN. Train again with a lower rate or step.")
        leaves = jax.tree.leaves((state.seed, vector, context))
        digest = hashlib.sha256(b"".join(np.asarray(x).tobytes() for x in leaves)).digest()
        if digest not in self._tests:
            self._tests[digest] = self._tested(state.seed, vector, context)
        return self._tests[digest]

    def _tested(self, seed: Any, vector: Any, context: Context) -> dict[str, float]:
        request = self._request(Stream.TEST, 1, self.config.test_episodes, info=True)
        played = jax.device_get(self.collector(seed).episodes(request, vector[None], context, 0))
        return {
            "test_return": float(mean_of_known(played.returns)),
            "test_failed": int(np.isnan(played.returns).sum()),
            "test_episode_frames": float(np.mean(played.steps)) * self.env.frames_per_step,
        } | {
            f"test_info/{name}/{kind}": value
            for name, kinds in played.info_means().items()
            for kind, value in kinds.items()
        }

    def saved(self, state: State[Inner]) -> SavedPolicy:
        """For policy.npz, which holds more than `acting` if its models must adapt."""
        return self.acting(state)

    def without_bulk(self, inner: Inner) -> Inner:
        """`inner` without the large parts that `policy_of` does not read."""
        return inner

    # Shared by the above.

    def current_policy(self, state: State[Inner]) -> tuple[Any, Context]:
        """The latest policy, unless validation has shown an earlier one to be better."""
        if np.ndim(state.seed):
            raise InputError(
                "this state holds several seeds. Use `vmap`, or take one with "
                "`jax.tree.map(lambda x: x[0], states)`."
            )
        vector, context = self.policy_of(state.inner)
        if kept := state.validation:
            latest = Candidate(vector, context.moments)
            vector, moments = kept.trend.choose(latest, kept.elite, self.config.stop_at)
            context = context._replace(moments=moments)
        return vector, context

    def frames_of(self, played: Episodes) -> jax.Array:
        return played.steps.astype(np.uint32).sum(dtype=np.uint32) * self.env.frames_per_step

    @property
    def stall_steps(self) -> int:
        """Without a reward, after which a member's or a validation's episode is cut, unless 0."""
        frames = getattr(self.config, "stall_frames", ATARI_STALL_FRAMES * self.env.screen)
        return -(-frames // self.env.frames_per_step)

    @property
    def compiled(self) -> bool:
        """Whether its steps can be traced."""
        return isinstance(self.env, CompiledEnvironment) and hosts.count() == 1

    def collector(self, seed: Any) -> Collector:
        if self.compiled or compilation.tracing():
            return self._new_collector(seed)
        kept = self._collectors.get(int(seed))  # Its pools last from step to step.
        if kept is None or getattr(kept, "closed", False):
            self._collectors[int(seed)] = self._new_collector(seed)
        return self._collectors[int(seed)]

    def _new_collector(self, seed: Any) -> Collector:
        if compilation.tracing() and not self.compiled:
            raise InputError(
                "this environment runs outside JAX, so its algorithm cannot go under `jit`, `vmap` "
                "or `scan`. Call it as it is, or use a gymnax, Brax or Playground environment."
            )
        return self._any_collector.for_seed(seed if self.compiled else np.uint32(seed))

    @cached_property
    def _collectors(self) -> dict[int, Collector]:
        return {}

    @cached_property
    def _any_collector(self) -> Collector:
        """Those of all seeds share what it compiles."""
        return make_collector(self.env, 0, self.config.threads)

    @cached_property
    def _blocks(self) -> Blocks | None:
        if not self.compiled or (self.long_steps and hardware.on_cpu()):
            return None
        return Blocks(self.step, self._reached, self.cpu_options)

    @property
    def cpu_options(self) -> Mapping[str, Any] | None:
        """For XLA, when it compiles `step` as one program."""
        frames = self.config.schedule_frames or self.config.frames
        work = frames * (self.policy.size + self.env.env_bytes)
        return compilation.BRIEF if work <= _BRIEF_RUN else None

    @cached_property
    def _prepare(self) -> Any:
        return jax.jit(self.policy.prepare)

    def _request(self, stream: Stream, members: int, episodes: int, **more: Any) -> Request:
        """Kept, because each is compiled once."""
        new = Request(actor=self.policy, stream=stream, members=members, episodes=episodes, **more)
        return self._requests.setdefault((stream, members, episodes, *more.items()), new)

    def _reached(self, metrics: Metrics) -> Any:
        goal = getattr(self.config, "stop_at", None)
        return np.False_ if goal is None else metrics["validation_return"] >= goal

    @property
    def _keeps_an_elite(self) -> bool:
        return bool(getattr(self.config, "validation_episodes", 0)) and not self.validates

    def _validated(
        self, kept: Validation, inner: Inner, inputs: Inputs, metrics: Metrics
    ) -> tuple[Validation, Any]:
        """After a step and, if one is due, a validation of the latest policy, with its frames."""
        frames, started = jnp.uint32(metrics["frames"]), bool(self.config.start_from)
        count = metrics.get("episodes", jnp.size(metrics.get("returns", 0)))
        kept = kept.after(frames, count, metrics.get(self.own_return, np.float32(np.nan)))
        longest = float(self.env.max_steps * self.env.frames_per_step)
        length = jnp.minimum(frames / jnp.maximum(count, 1), longest)
        due = kept.is_due((1 + started) * self.config.validation_episodes * length)
        vector, context = self.policy_of(inner)
        episodes = kept.elite.returns.shape[1]
        request = self._request(Stream.VALIDATION, 1, episodes, stall_steps=self.stall_steps)

        def play(candidate: Candidate, round_: Any) -> tuple[Any, Any]:
            own = context._replace(moments=candidate.moments)
            played = inputs.collector.episodes(request, candidate.vector[None], own, round_)
            return played.returns[0], self.frames_of(played)

        def validate() -> tuple[Validation, Any]:
            latest = Candidate(vector, context.moments)
            result = validation.challenge(kept.elite, latest, play, started)
            return kept.validated(result), result.frames

        return loops.when(due, validate, (kept, np.uint32(0)))


@jax.jit
def step_metrics(learnt: dict[str, Any], returns: jax.Array) -> Metrics:
    """From its rounds' metrics, which are NaN where a round has not learnt, and `Steps.returns`."""
    means = {name: jnp.nanmean(values) for name, values in learnt.items()}
    return means | {"episodes": jnp.sum(~jnp.isnan(returns)), "return_mean": jnp.nanmean(returns)}
