"""`Collector.episodes` on pools.

The episodes are split into shards, each with its own pool and thread. Shards never wait for one
another, so inference in one overlaps emulation in the next.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.envs.base import (
    EnvError,
    Environment,
    Pool,
    PooledEnvironment,
    Stepped,
    TracedStep,
    is_valid,
)
from jaxsaerl.policies.policy import Turn
from jaxsaerl.rollout.base import (
    Actor,
    Episodes,
    Request,
    Stream,
    Team,
    Transition,
    atari_skips,
    blank_memory,
    episode_seeds,
    welford,
)
from jaxsaerl.runtime import compilation, hardware

# A member that plays alone is compiled for each count of live episodes, up to this many.
_EPISODES_ALONE = 4
# A shard waits at each hand-over between threads, so it takes about three to keep a core busy.
_SHARDS_A_CORE = 3


class _Programs(NamedTuple):
    """An actor's functions, compiled for a shard."""

    prepare: Callable
    act: Any
    """weights, observations, turn, memory -> actions, memory"""

    @classmethod
    def of(cls, actor: Actor) -> "_Programs":
        if actor.alone:
            return cls(
                compilation.jit(lambda all_, rows, context: actor.prepare(all_[rows[0]], context)),
                compilation.jit(lambda *seen: (actor.act(*seen[:3]), None), compilation.ONE_CORE),
            )
        return cls(
            compilation.jit(lambda all_, rows, context: Team.of(actor, all_[rows], context)),
            compilation.jit(lambda team, *seen: team.recur(actor, *seen)),
        )


@dataclass
class PoolResources:
    """What the collectors of seeds that train together have in common."""

    cores: int
    programs: dict[Request, _Programs] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # With one set of places, a seed's last episodes leave no core idle.
        self.places = threading.Semaphore(_SHARDS_A_CORE * self.cores)


@dataclass
class _Shard:
    members: np.ndarray
    envs: np.ndarray
    """Their numbers in the tally, member by member."""
    threads: int
    device: Any
    """Where its weights stay for the whole round. None is the default device."""
    fused: "_FusedLoop | None"
    pool: Pool | None = None
    next_round: int = 0
    """The one that the pool's next reset starts."""


def _runs(count: int, most: int) -> Iterator[np.ndarray]:
    return (np.arange(start, min(start + most, count)) for start in range(0, count, most))


class Shards:
    """Plays one request, and steps only the episodes that are still live."""

    def __init__(
        self,
        env: PooledEnvironment,
        request: Request,
        seed: int,
        resources: PoolResources,
        stop: threading.Event,
    ) -> None:
        self._env, self._request, self._seed, self._stop = env, request, seed, stop
        self._programs = resources.programs.setdefault(request, _Programs.of(request.actor))
        self._alone, self._places, cores = request.actor.alone, resources.places, resources.cores
        spreads = not self._alone and request.members > 1 and len(hardware.devices()) > 1
        devices = hardware.devices() if spreads else [None]
        chunk = min(request.chunk or request.members, -(-request.members // len(devices)))
        # Two halves overlap inference with physics, unless there is to be only one thread.
        halves = 1 if env.shares_instances or cores == 1 else 2
        width = 1 if self._alone else max(1, chunk // halves)
        together = min(_EPISODES_ALONE, -(-request.members * request.episodes // cores))
        episode_runs = list(_runs(request.episodes, together if self._alone else request.episodes))
        workers = min(len(devices) * (chunk // width) * len(episode_runs), _SHARDS_A_CORE * cores)
        fuses = _fusing_pays(env, request, shards=request.members * len(episode_runs))
        self._shards = []
        for members, device in zip(_runs(request.members, width), cycle(devices)):
            for episodes in episode_runs:
                envs = (members[:, None] * request.episodes + episodes).ravel()
                threads = min(len(envs), -(-cores // workers))
                loop = _FusedLoop(request.actor) if fuses else None
                self._shards.append(_Shard(members, envs, threads, device, loop))
        self._workers = ThreadPoolExecutor(workers, "jaxsaerl-shard")
        self._compiled_sizes: set[tuple[int, Any]] = set()

    def close(self) -> None:
        self._workers.shutdown(wait=False, cancel_futures=True)
        self._shards = []

    def _compile(self, weights_of: Callable[[_Shard], Any]) -> None:
        """Meet every shape once before any episode starts, so that none compiles as they end."""
        for shard in self._shards:
            sizes = range(1, len(shard.envs) + 1) if self._alone else [len(shard.envs)]
            for size, device in {(size, shard.device) for size in sizes} - self._compiled_sizes:
                shape = (size, *self._env.observation_shape)
                seeds = np.zeros(size if self._alone else self._request.episodes, np.uint32)
                seen: np.ndarray = np.zeros(shape, self._env.observation_dtype)
                memory = blank_memory(self._request.actor, size)
                self._programs.act.lower(weights_of(shard), seen, Turn(0, seeds), memory).compile()
                self._compiled_sizes.add((size, device))

    def play(self, members: Any, context: Any, round_: int, playing: np.ndarray) -> Episodes:
        devices = {shard.device for shard in self._shards}
        resident = {device: jax.device_put((members, context), device) for device in devices}

        def weights_of(shard: _Shard) -> Any:
            members, context = resident[shard.device]
            return self._programs.prepare(members, shard.members, context)

        def play_shard(shard: _Shard) -> None:
            try:
                with self._places:
                    self._play_shard(shard, weights_of(shard), round_, tally)
            except EnvError as error:
                member, episode = divmod(shard.envs[error.index], self._request.episodes)
                raise error.blaming(self._request.describe(member, episode)) from None

        self._compile(weights_of)
        tally = _Tally(self._env, self._request, playing)
        list(self._workers.map(play_shard, (x for x in self._shards if playing[x.members].any())))
        if self._stop.is_set():
            raise CancelledError
        return tally.result()

    def _begin(self, shard: _Shard, round_: int) -> tuple[Pool, np.ndarray]:
        """The shard's pool at the round's starts, and its first observations.

        A pool can be neither seeded again nor saved. So round r is its (r + 1)-th reset, and a
        resumed run repeats the resets. Where earlier play affects a start, a round gets a new pool.
        """
        env, request = self._env, self._request
        first = 0 if env.replayable else round_
        if shard.pool is None or not env.replayable or round_ < shard.next_round:
            shard.pool = None  # Free the old envs first.
            seeds = episode_seeds(self._seed, request.stream, first, request.episodes)
            episodes = shard.envs % request.episodes
            shard.pool = env.make_pool(seeds[episodes].tolist(), shard.threads)
            shard.next_round = first
            if env.screen and (request.stream == Stream.TEST or not env.replayable):
                shard.pool.skip(atari_skips(first + episodes))  # It plays only this round.
        while not self._stop.is_set():
            observations, shard.next_round = shard.pool.reset(), shard.next_round + 1
            if shard.next_round > round_:
                return shard.pool, observations
        raise CancelledError

    def _play_shard(self, shard: _Shard, weights: Any, round_: int, tally: "_Tally") -> None:
        pool, everyone = self._begin(shard, round_)
        request, act = self._request, self._programs.act
        seeds = episode_seeds(self._seed, request.stream, round_, request.episodes)
        own, start = seeds[shard.envs % request.episodes], 0
        going = np.isfinite(tally.returns[shard.envs])
        if shard.fused:
            start, everyone, going = shard.fused.play(
                pool, weights, everyone, own, tally, shard.envs, self._stop
            )
        live, everyone = np.flatnonzero(going).astype(np.int32), everyone.copy()
        envs, observations = shard.envs[live], everyone[live]
        memory = blank_memory(request.actor, len(everyone))
        for t in range(start, self._env.max_steps if len(live) else 0):
            if self._alone:
                actions = np.asarray(act(weights, observations, Turn(t, own[live]), None)[0])
            else:  # One shape for the whole episode: a batched product hardly gains from less.
                everyone[live] = observations
                actions, memory = act(weights, everyone, Turn(t, seeds), memory)
                actions = np.asarray(actions)[live]
            if not (valid := is_valid(actions)).all():
                tally.returns[envs[~valid]] = np.nan
                live, envs = live[valid], envs[valid]
                observations, actions = observations[valid], actions[valid]
            if not len(live) or self._stop.is_set():
                return
            stepped = pool.step(actions, live)
            going, observations = tally.add(envs, t, observations, actions, stepped), stepped[0]
            if not going.all():
                live, envs, observations = live[going], envs[going], observations[going]
                if not len(live):
                    return


class _Tally:
    """Results so far. Env i has episode `i % episodes` of member `i // episodes`."""

    def __init__(self, env: Environment, request: Request, playing: np.ndarray) -> None:
        self._env, self._request = env, request
        count = request.members * request.episodes
        self.returns = np.where(playing, 0.0, np.nan).repeat(request.episodes)
        self.steps = np.zeros(count, np.int32)
        self._rewarded = np.zeros(count, np.int32)  # `steps`, as it was at the last reward.
        self._moments = np.zeros((2, count, *env.observation_shape)) if request.moments else None
        self._kept = np.s_[:, -1] if env.screen and request.kept_steps else np.s_[:]
        self._played: list[tuple[Any, ...]] = []
        self._info: dict[str, np.ndarray] = {}

    def deadlines(self, envs: np.ndarray) -> np.ndarray:
        """The steps after which `envs` are cut, unless a reward comes first."""
        patience = self._request.stall_steps or self._env.max_steps
        return np.minimum(self._rewarded[envs] + np.int64(patience), self._env.max_steps)

    def add_rewards(self, envs: np.ndarray, first: int, rewards: np.ndarray) -> None:
        """Count the steps from `first` on, whose `rewards` are [steps, envs]."""
        end, paid = first + len(rewards), rewards != 0
        self.returns[envs] += rewards.sum(axis=0, dtype=float)
        self.steps[envs] = end
        if paid.any():
            last = end - paid[::-1].argmax(axis=0)
            self._rewarded[envs] = np.where(paid.any(axis=0), last, self._rewarded[envs])

    def add(
        self, envs: np.ndarray, t: int, before: np.ndarray, actions: np.ndarray, stepped: Stepped
    ) -> np.ndarray:
        """Count step `t` of `envs`, and return which of them go on."""
        self.returns[envs] += stepped.rewards
        self.steps[envs] = t + 1
        if self._request.stall_steps:
            self._rewarded[envs[stepped.rewards != 0]] = t + 1
            stalled = self._rewarded[envs] <= t + 1 - self._request.stall_steps
            stepped = stepped._replace(truncated=stepped.truncated | stalled)
        for name, values in stepped.info().items() if self._request.info else ():
            last, total = self._info.setdefault(name, np.full((2, len(self.steps)), np.nan))
            given = ~np.isnan(values)
            last[envs[given]] = values[given]
            total[envs[given]] = np.nan_to_num(total[envs[given]]) + values[given]
        if self._moments is not None:
            with np.errstate(all="ignore"):  # The normaliser leaves out what is not finite.
                mean, variance = self._moments[:, envs]
                self._moments[:, envs] = welford(mean, variance, self._request.view(before), t + 1)
        if self._request.transitions and t < (self._request.kept_steps or self._env.max_steps):
            # Copies, because a pool's arrays are views that keep its whole buffer alive.
            first = before[self._kept].copy() if t == 0 else None
            kept = (part.copy() for part in (stepped.observations[self._kept], *stepped[1:4]))
            self._played.append((envs, t, first, actions, *kept))
        return np.isfinite(stepped.rewards) & ~(stepped.terminated | stepped.truncated)

    def _transitions(self) -> Transition:
        env, shape = self._env, (len(self.steps), self._request.kept_steps or self.steps.max())
        one = np.empty((0, *env.observation_shape))[self._kept].shape[1:]
        seen: np.ndarray = np.zeros((shape[0], shape[1] + 1, *one), env.observation_dtype)
        taken = np.zeros((*shape, *env.actions.shape), env.actions.dtype)
        rewards, terminated = np.zeros(shape, np.float32), np.zeros(shape, bool)
        cut = np.zeros(shape, bool)
        while self._played:
            envs, t, first, actions, after, reward, ended, stopped = self._played.pop()
            if first is not None:
                seen[envs, 0] = first
            seen[envs, t + 1], taken[envs, t] = after, actions
            rewards[envs, t], terminated[envs, t], cut[envs, t] = reward, ended, stopped
        times = np.arange(shape[1])
        live = times < self.steps[:, None]
        truncated = live & ~terminated & (cut | (times + 1 == env.max_steps))
        return Transition(seen, taken, rewards, terminated, truncated, live)

    def result(self) -> Episodes:
        def by_member(array: np.ndarray) -> np.ndarray:
            return array.reshape(self._request.members, self._request.episodes, *array.shape[1:])

        with np.errstate(over="ignore"):
            returns = self.returns.astype(np.float32)
            moments: Any = [] if self._moments is None else self._moments.astype(np.float32)
        returns[~np.isfinite(returns)] = np.nan
        parts: list[Any] = [by_member(part) for part in (returns, self.steps, *moments)]
        info = {
            name: {"last": by_member(last), "sum": by_member(total)}
            for name, (last, total) in self._info.items()
        }
        result = Episodes(*parts)._replace(info=info if self._request.info else None)
        if not self._request.transitions:
            return result
        return result._replace(transitions=Transition(*map(by_member, self._transitions())))


# The fused loop. Until one of a shard's episodes ends its batch is fixed, so XLA can call the
# simulator itself. On two cores that makes Atari about a tenth faster. No result depends on it.

# The host regains control this often, so that a signal is answered.
_MOST_STEPS = 256
_LEAST_STEPS, _MOST_SHARDS = 250, 32


def _fusing_pays(env: PooledEnvironment, request: Request, shards: int) -> bool:
    """The loop is compiled for each pool, which pays only for a few that last and play long."""
    lasting = env.replayable and request.stream in (Stream.TRAIN, Stream.VALIDATION)
    plain = request.actor.alone and not (request.moments or request.transitions)
    return plain and lasting and env.max_steps >= _LEAST_STEPS and shards <= _MOST_SHARDS


class _Stretch(NamedTuple):
    steps: Any
    observations: Any
    rewards: Any
    """[_MOST_STEPS, envs]"""
    terminated: Any
    unbroken: Any
    """Whether all episodes can go on."""


def _compile_fused(actor: Actor, pool: TracedStep) -> Callable[..., _Stretch]:
    def loop(weights: Any, observations: jax.Array, turn: Turn, end: Any) -> _Stretch:
        def going(carry: tuple[Any, ...]) -> jax.Array:
            done = carry[2]
            return done.unbroken & (done.steps < jnp.minimum(_MOST_STEPS, end - turn.step))

        def advance(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            handle, actions, done = carry
            handle, seen, rewards, terminated = pool.step(handle, actions)
            actions = actor.act(weights, seen, turn._replace(step=turn.step + done.steps + 1))
            unbroken = (is_valid(actions) & jnp.isfinite(rewards) & ~terminated).all()
            rewards = done.rewards.at[done.steps].set(rewards)
            return handle, actions, _Stretch(done.steps + 1, seen, rewards, terminated, unbroken)

        actions = actor.act(weights, observations, turn)
        rewards, ended = jnp.zeros((_MOST_STEPS, len(actions))), jnp.zeros(len(actions), bool)
        done = _Stretch(0, observations, rewards, ended, is_valid(actions).all())
        done = jax.lax.while_loop(going, advance, (pool.handle, actions, done))[2]
        # The program holds the pool's address. A callback keeps it out of the persistent cache.
        jax.debug.callback(lambda _: None, done.steps)
        return done

    return compilation.jit(loop, compilation.ONE_CORE)


class _FusedLoop:
    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._pool: Pool | None = None
        self._loop: Callable[..., _Stretch] | None = None

    def play(
        self,
        pool: Pool,
        weights: Any,
        observations: np.ndarray,
        seeds: np.ndarray,
        tally: _Tally,
        envs: np.ndarray,
        stop: threading.Event,
    ) -> tuple[int, np.ndarray, np.ndarray]:
        """Play until an episode ends. Returns the step, the observations and which `envs` go on."""
        if pool is not self._pool:
            traced = pool.traced()
            self._pool, self._loop = pool, _compile_fused(self._actor, traced) if traced else None
        t, going = 0, np.ones(len(envs), bool)
        while self._loop and going.all() and not stop.is_set():
            end = int(tally.deadlines(envs).min())
            done = jax.device_get(self._loop(weights, observations, Turn(t, seeds), end))
            tally.add_rewards(envs, t, done.rewards[: done.steps])
            t, observations = t + int(done.steps), done.observations
            going = (
                np.isfinite(tally.returns[envs]) & ~done.terminated & (t < tally.deadlines(envs))
            )
            if not done.unbroken:
                break
        return t, observations, going
