"""`Collector.episodes` on pools.

The episodes are split into lanes, each with its own pool and thread. Lanes never wait for one
another, so inference in one overlaps emulation in the next.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsaerl.envs.actions import is_valid
from jaxsaerl.envs.base import EnvError, PooledEnvironment
from jaxsaerl.policies.turn import Turn
from jaxsaerl.rollout.base import Actor, Episodes, Request, Team, blank_memory
from jaxsaerl.rollout.cpu import fused
from jaxsaerl.rollout.starts import Starts, episode_seeds
from jaxsaerl.rollout.tally import Tally
from jaxsaerl.runtime import compilation, hardware

# A member that plays alone is compiled for each count of live episodes, up to this many.
_EPISODES_ALONE = 4
# A lane waits at each hand-over between threads, so it takes about three to keep a core busy.
LANES_A_CORE = 3


class Programs(NamedTuple):
    """An actor's functions, compiled for a lane."""

    prepare: Callable
    act: Any
    """weights, observations, turn, memory -> actions, memory"""

    @classmethod
    def of(cls, actor: Actor) -> "Programs":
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
class _Lane:
    members: np.ndarray
    envs: np.ndarray
    """Their numbers in the tally, member by member."""
    starts: Starts
    device: Any
    """Where its weights stay for the whole round. None is the default device."""
    fused: fused.FusedLoop | None


def _runs(count: int, most: int) -> Iterator[np.ndarray]:
    return (np.arange(start, min(start + most, count)) for start in range(0, count, most))


class Lanes:
    """Plays one request, and steps only the episodes that are still live."""

    def __init__(
        self,
        env: PooledEnvironment,
        request: Request,
        seed: int,
        programs: Programs,
        cores: int,
        places: threading.Semaphore,
        stop: threading.Event,
    ) -> None:
        self._env, self._request, self._seed, self._programs = env, request, seed, programs
        self._alone, self._places, self._stop = request.actor.alone, places, stop
        spreads = not self._alone and request.members > 1 and len(hardware.devices()) > 1
        devices = hardware.devices() if spreads else [None]
        chunk = min(request.chunk or request.members, -(-request.members // len(devices)))
        # Two halves overlap inference with physics, unless there is to be only one thread.
        halves = 1 if env.shares_instances or cores == 1 else 2
        width = 1 if self._alone else max(1, chunk // halves)
        together = min(_EPISODES_ALONE, -(-request.members * request.episodes // cores))
        episode_runs = list(_runs(request.episodes, together if self._alone else request.episodes))
        workers = min(len(devices) * (chunk // width) * len(episode_runs), LANES_A_CORE * cores)
        fuses = fused.pays(env, request, lanes=request.members * len(episode_runs))
        self._lanes = []
        for members, device in zip(_runs(request.members, width), cycle(devices)):
            for episodes in episode_runs:
                envs = (members[:, None] * request.episodes + episodes).ravel()
                threads = min(len(envs), -(-cores // workers))
                starts = Starts(env, request, seed, envs % request.episodes, threads)
                loop = fused.FusedLoop(request.actor) if fuses else None
                self._lanes.append(_Lane(members, envs, starts, device, loop))
        self._workers = ThreadPoolExecutor(workers, "jaxsaerl-lane")
        self._compiled_sizes: set[tuple[int, Any]] = set()

    def close(self) -> None:
        self._workers.shutdown(wait=False, cancel_futures=True)
        self._lanes = []

    def _compile(self, weights_of: Callable[[_Lane], Any]) -> None:
        """Meet every shape once before any episode starts, so that none compiles as they end."""
        for lane in self._lanes:
            sizes = range(1, len(lane.envs) + 1) if self._alone else [len(lane.envs)]
            for size, device in {(size, lane.device) for size in sizes} - self._compiled_sizes:
                shape = (size, *self._env.observation_shape)
                seeds = np.zeros(size if self._alone else self._request.episodes, np.uint32)
                seen: np.ndarray = np.zeros(shape, self._env.observation_dtype)
                memory = blank_memory(self._request.actor, size)
                self._programs.act.lower(weights_of(lane), seen, Turn(0, seeds), memory).compile()
                self._compiled_sizes.add((size, device))

    def play(self, members: Any, context: Any, round_: int, playing: np.ndarray) -> Episodes:
        devices = {lane.device for lane in self._lanes}
        resident = {device: jax.device_put((members, context), device) for device in devices}

        def weights_of(lane: _Lane) -> Any:
            members, context = resident[lane.device]
            return self._programs.prepare(members, lane.members, context)

        def play_lane(lane: _Lane) -> None:
            try:
                with self._places:
                    self._play_lane(lane, weights_of(lane), round_, tally)
            except EnvError as error:
                member, episode = divmod(lane.envs[error.index], self._request.episodes)
                raise error.blaming(self._request.describe(member, episode)) from None

        self._compile(weights_of)
        tally = Tally(self._env, self._request, playing)
        list(self._workers.map(play_lane, (x for x in self._lanes if playing[x.members].any())))
        if self._stop.is_set():
            raise CancelledError
        return tally.result()

    def _play_lane(self, lane: _Lane, weights: Any, round_: int, tally: Tally) -> None:
        pool, everyone = lane.starts.begin(round_, self._stop)
        request, act = self._request, self._programs.act
        seeds = episode_seeds(self._seed, request.stream, round_, request.episodes)
        own, start = seeds[lane.envs % request.episodes], 0
        going = np.isfinite(tally.returns[lane.envs])
        if lane.fused:
            start, everyone, going = lane.fused.play(
                pool, weights, everyone, own, tally, lane.envs, self._stop
            )
        live, everyone = np.flatnonzero(going).astype(np.int32), everyone.copy()
        envs, observations = lane.envs[live], everyone[live]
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
            outcome = pool.step(actions, live)
            going, observations = tally.add(envs, t, observations, actions, outcome), outcome[0]
            if not going.all():
                live, envs, observations = live[going], envs[going], observations[going]
                if not len(live):
                    return
