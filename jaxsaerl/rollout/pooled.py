"""Rollouts on pools of games that run on the host.

The games are split into lanes, each with its own pool and thread. Lanes never wait for one
another, so inference in one overlaps emulation in the next.
"""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import jax
import numpy as np

from jaxsaerl import compilation, hardware
from jaxsaerl.envs.base import GameError, Pool, PooledEnvironment
from jaxsaerl.memory import usable_cores
from jaxsaerl.policies.turn import Turn
from jaxsaerl.rollout.base import Actor, Episodes, Request, Stream, Team, is_sound
from jaxsaerl.rollout.sprint import compile_sprint
from jaxsaerl.rollout.starts import Starts, episode_seeds
from jaxsaerl.rollout.tally import Tally

# A member that plays alone is compiled for each count of live games, up to this many.
_GAMES_ALONE = 4
# A lane waits at each hand-over between threads, so it takes about three to keep a core busy.
_LANES_A_CORE = 3
_SPRINT_STEPS, _SPRINT_LANES = 250, 32
# The lanes already fill the cores, so splitting one network's step among them only costs.
ALONE_OPTIONS = {
    "xla_cpu_multi_thread_eigen": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
    compilation.CPU_FUSIONS: "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}


@dataclass
class _Lane:
    members: np.ndarray
    games: np.ndarray
    """Their numbers in the tally, member by member."""
    starts: Starts
    device: Any
    """Where its weights stay for the whole round. None is the default device."""
    sprint: tuple[Pool, Any] | None = None


def _runs(count: int, most: int) -> list[np.ndarray]:
    return [np.arange(start, min(start + most, count)) for start in range(0, count, most)]


class PooledPlayer:
    """Plays a population, and steps only the games that are still live."""

    def __init__(self, env: PooledEnvironment, actor: Actor, request: Request) -> None:
        self._env, self._actor, self._request = env, actor, request
        cores = request.threads or usable_cores()
        spreads = not actor.alone and request.members > 1 and len(hardware.devices()) > 1
        devices = hardware.devices() if spreads else [None]
        chunk = min(request.chunk or request.members, -(-request.members // len(devices)))
        # Two halves overlap inference with physics, unless there is to be only one thread.
        halves = 2 if env.splits and request.threads != 1 else 1
        width = 1 if actor.alone else max(1, chunk // halves)
        together = min(_GAMES_ALONE, -(-request.members * request.episodes // cores))
        episode_runs = _runs(request.episodes, together if actor.alone else request.episodes)
        in_play = len(devices) * (chunk // width) * len(episode_runs)
        workers = min(in_play, _LANES_A_CORE * cores)
        self._lanes = []
        for members, device in zip(_runs(request.members, width), cycle(devices)):
            for episodes in episode_runs:
                games = (members[:, None] * request.episodes + episodes).ravel()
                threads = min(len(games), -(-cores // workers))
                starts = Starts(env, request, games % request.episodes, threads)
                self._lanes.append(_Lane(members, games, starts, device))
        self._workers = ThreadPoolExecutor(workers, "jaxsaerl-lane")
        # Seeds that train together share these places, so one's last games leave no core idle.
        self._places = threading.Semaphore(_LANES_A_CORE * cores)
        self._stop = threading.Event()
        # A sprint is compiled for each pool, which pays only for a few that last and play long.
        lasting = env.replayable and request.stream in (Stream.TRAIN, Stream.VALIDATION)
        keeps_more = request.moments or request.transitions
        pays = lasting and env.max_steps >= _SPRINT_STEPS and len(self._lanes) <= _SPRINT_LANES
        self._sprinting = actor.alone and pays and not keeps_more
        self._compiled_sizes: set[tuple[int, Any]] = set()
        self._prepare = compilation.jit(self._prepare_lane)
        if actor.alone:
            self._act = compilation.jit(actor.act, ALONE_OPTIONS)
        else:
            self._act = compilation.jit(lambda team, *seen: team.act(actor, *seen))

    def for_seed(self, seed: int) -> "PooledPlayer":
        other = PooledPlayer(self._env, self._actor, replace(self._request, seed=seed))
        other._prepare, other._act, other._places = self._prepare, self._act, self._places
        return other

    def close(self) -> None:
        self._stop.set()
        self._workers.shutdown(wait=False, cancel_futures=True)
        self._lanes = []

    def _prepare_lane(self, members: Any, rows: jax.Array, context: Any) -> Any:
        if self._actor.alone:
            return self._actor.prepare(members[rows[0]], context)
        return Team.of(self._actor, members[rows], context)

    def _compile(self, weights_of: Callable[[_Lane], Any]) -> None:
        """Meet every shape once before any game starts, so that none compiles as games end."""
        for lane in self._lanes:
            sizes = range(1, len(lane.games) + 1) if self._actor.alone else [len(lane.games)]
            for size, device in {(size, lane.device) for size in sizes} - self._compiled_sizes:
                shape = (size, *self._env.observation_shape)
                seeds = np.zeros(size if self._actor.alone else self._request.episodes, np.uint32)
                seen: np.ndarray = np.zeros(shape, self._env.observation_dtype)
                self._act(weights_of(lane), seen, Turn(0, seeds))
                self._compiled_sizes.add((size, device))

    def play(self, members: Any, context: Any, round_: int) -> Episodes:
        devices = {lane.device for lane in self._lanes}
        resident = {device: jax.device_put((members, context), device) for device in devices}

        def weights_of(lane: _Lane) -> Any:
            members, context = resident[lane.device]
            return self._prepare(members, lane.members, context)

        def play_lane(lane: _Lane) -> None:
            try:
                with self._places:
                    self._play_lane(lane, weights_of(lane), int(round_), tally)
            except GameError as error:
                member, episode = divmod(lane.games[error.game], self._request.episodes)
                raise error.blaming(self._request.describe(member, episode)) from None

        self._compile(weights_of)
        tally = Tally(self._env, self._request)
        try:
            list(self._workers.map(play_lane, self._lanes))
        except BaseException:
            self.close()
            raise
        if self._stop.is_set():
            raise CancelledError
        return tally.result()

    def _sprint(
        self,
        lane: _Lane,
        pool: Pool,
        weights: Any,
        observations: np.ndarray,
        seeds: np.ndarray,
        tally: Tally,
    ) -> tuple[int, np.ndarray, np.ndarray]:
        """Play until a game ends. Returns the step, the observations and the games that go on."""
        if lane.sprint is None or lane.sprint[0] is not pool:
            traced = pool.traced()
            lane.sprint = pool, traced and compile_sprint(self._actor, traced, ALONE_OPTIONS)
        sprint, t, going = lane.sprint[1], 0, np.ones(len(observations), bool)
        while sprint and going.all() and not self._stop.is_set():
            end = int(tally.deadlines(lane.games).min())
            done = jax.device_get(sprint(weights, observations, Turn(t, seeds), end))
            tally.add_rewards(lane.games, t, done.rewards[: done.steps])
            t, observations = t + int(done.steps), done.observations
            going = np.isfinite(tally.returns[lane.games]) & ~done.terminated
            going &= t < tally.deadlines(lane.games)
            if not done.unbroken:
                break
        return t, observations, going

    def _play_lane(self, lane: _Lane, weights: Any, round_: int, tally: Tally) -> None:
        pool, observations = lane.starts.begin(round_, self._stop)
        live, start = np.arange(len(lane.games), dtype=np.int32), 0
        request = self._request
        seeds = episode_seeds(request.seed, request.stream, round_, request.episodes)
        own = seeds[lane.games % request.episodes]
        if self._sprinting:
            start, observations, going = self._sprint(lane, pool, weights, observations, own, tally)
            live, observations = live[going], observations[going]
        games, everyone = lane.games[live], observations.copy()
        for t in range(start, self._env.max_steps if len(live) else 0):
            if self._actor.alone:
                actions = np.asarray(self._act(weights, observations, Turn(t, own[live])))
            else:  # One shape for the whole episode: a batched product hardly gains from less.
                everyone[live] = observations
                actions = np.asarray(self._act(weights, everyone, Turn(t, seeds)))[live]
            if not (sound := is_sound(actions)).all():
                tally.returns[games[~sound]] = np.nan
                live, games = live[sound], games[sound]
                observations, actions = observations[sound], actions[sound]
            if not len(live) or self._stop.is_set():
                return
            outcome = pool.step(actions, live)
            going = tally.add(games, t, observations, actions, outcome)
            observations = outcome.observations
            if not going.all():
                live, games, observations = live[going], games[going], observations[going]
                if not len(live):
                    return
