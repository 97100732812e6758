"""Any Gymnasium environment, and the worker processes that run its instances."""

import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import count
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.envs.registration import load_env_creator

from jaxsaerl.base.errors import InputError, blaming, unknown
from jaxsaerl.envs.base import (
    LONGEST_EPISODE,
    Box,
    Discrete,
    EnvError,
    Pool,
    PooledEnvironment,
    Stepped,
    episode_limit,
)
from jaxsaerl.envs.spaces import actions_of, layout_of, observed_shape
from jaxsaerl.envs.worker import CurrentOrder, attributes_of, layers
from jaxsaerl.runtime.memory import usable_cores
from jaxsaerl.settings.catalogue import EnvName
from jaxsaerl.settings.environment import EnvSettings
from jaxsaerl.settings.own import is_own

_STEP_SECONDS = 60.0
_KEEP_STATISTICS = (wrappers.NormalizeObservation, wrappers.NormalizeReward)
# Making an environment may import a large library, or start a program.
_LEAST_START_SECONDS = 120.0
_CLOSE_SECONDS = 2.0
# Every episode has a seed, so that a resumed run can repeat it. An instance's later seeds are in
# the last quarter of int32, where no first episode and no test has one.
_LATER_SEEDS, _SEED_STRIDE = 2**29, 1_000_003


class _Worker(NamedTuple):
    process: subprocess.Popen
    line: Connection
    order: CurrentOrder


def _start(recipe: bytes) -> _Worker:
    """Not `multiprocessing`, which would run the user's script again, or fork JAX's threads."""
    ours, theirs = socket.socketpair()
    # A simulator that uses JAX or a BLAS must take neither the accelerator nor all the cores.
    variables = {"OMP_NUM_THREADS": "1", **os.environ, "JAX_PLATFORMS": "cpu"}
    variables.pop("JAX_PLATFORM_NAME", None)
    variables["PYTHONPATH"] = os.pathsep.join(place or str(Path.cwd()) for place in sys.path)
    with theirs, tempfile.TemporaryFile() as shared:
        order, handles = CurrentOrder(shared.fileno()), [theirs.fileno(), shared.fileno()]
        process = subprocess.Popen(
            # Without -P it would import from the working folder, which may be a run's.
            [sys.executable, "-P", "-m", "jaxsaerl.envs.worker", *map(str, handles)],
            stdin=subprocess.PIPE,  # Never written: its end tells the worker that we have gone.
            stdout=2,  # Results alone go to stdout.
            pass_fds=handles,
            env=variables,
            start_new_session=True,  # Ctrl-C is for the run, which saves first.
        )
    worker = _Worker(process, Connection(ours.detach()), order)
    worker.line.send_bytes(recipe)
    return worker


def _end(workers: list[_Worker]) -> None:
    deadline = time.monotonic() + _CLOSE_SECONDS
    ending, workers[:] = list(workers), []
    for worker in ending:
        with suppress(OSError):
            worker.line.send(None)
    for worker in ending:
        with suppress(subprocess.TimeoutExpired):
            worker.process.wait(max(deadline - time.monotonic(), 0))
        with suppress(OSError):
            os.killpg(worker.process.pid, signal.SIGKILL)  # With whatever it has started.
        worker.process.wait()
        assert worker.process.stdin
        worker.process.stdin.close()


class Workers:
    """Slot s is one environment, which lives in worker `s % count` and is made when first used."""

    def __init__(self, name: str, recipe: bytes, size: int, patience: float) -> None:
        self._name, self._recipe, self._size, self._patience = name, recipe, size, patience
        self._workers: list[_Worker] = []
        self._made: set[int] = set()
        self.taken: set[int] = set()
        self.lock = threading.RLock()
        weakref.finalize(self, _end, self._workers)

    def close(self) -> None:
        _end(self._workers)

    def run(self, verb: str, slots: Sequence[int], envs: Sequence[int], values: Any) -> list[Any]:
        """Each slot's answer to a method of `worker.Instance`, such as "step" with an action."""
        with self.lock:
            if not self._workers:
                self._made.clear()
            while len(self._workers) < min(self._size, max(slots) + 1):
                self._workers.append(_start(self._recipe))
            shares: dict[int, list[int]] = {}
            for place, slot in enumerate(slots):
                shares.setdefault(slot % self._size, []).append(place)
            for number, own in shares.items():
                self._workers[number].order.begin(0)
                with suppress(OSError):  # A worker that has died is found out below.
                    self._workers[number].line.send([(verb, slots[x], values[x]) for x in own])
            making = not self._made.issuperset(slots)
            self._made.update(slots)
            try:
                return self._collect(shares, envs, verb, making)
            except BaseException:
                self.close()
                raise

    def _collect(
        self, shares: dict[int, list[int]], envs: Sequence[int], verb: str, making: bool
    ) -> list[Any]:
        patience = max(self._patience, _LEAST_START_SECONDS * making)
        answers: list[Any] = [None] * len(envs)
        busy = {self._workers[n].line: (self._workers[n].order, own) for n, own in shares.items()}

        def blamed(line: Any, fault: str) -> EnvError:
            order, places = busy[line]
            return EnvError(self._name, envs[places[order.number]], fault)

        while busy:
            slowest = min(busy, key=lambda line: busy[line][0].started)
            left = busy[slowest][0].started + patience - time.monotonic()
            ready: Any = wait(list(busy), max(left, 0))
            if slowest not in ready and time.monotonic() >= busy[slowest][0].started + patience:
                raise blamed(
                    slowest, f"took over {patience:g} s for one {verb} (see --step-timeout)"
                )
            for line in ready:
                try:
                    fault, replies = line.recv()
                except (EOFError, OSError):
                    fault = f"ended its process in a {verb}"
                if fault:
                    raise blamed(line, fault)
                for place, reply in zip(busy.pop(line)[1], replies, strict=True):
                    answers[place] = reply
        return answers


def _by_name(infos: Sequence[dict[str, float]]) -> dict[str, np.ndarray]:
    """NaN for an environment whose step did not give that number."""
    names = dict.fromkeys(name for info in infos for name in info)
    return {name: np.array([info.get(name, np.nan) for info in infos]) for name in names}


class WorkerPool(Pool):
    """It borrows its environments, so that a new pool makes none."""

    def __init__(self, workers: Workers, seeds: Sequence[int]) -> None:
        with workers.lock:
            free = (slot for slot in count() if slot not in workers.taken)
            self._slots = [next(free) for _ in seeds]
            workers.taken.update(self._slots)
        weakref.finalize(self, workers.taken.difference_update, self._slots)
        self._workers = workers
        self._seeds = np.array(seeds, np.int64)

    def _run(self, verb: str, envs: Any, values: Any) -> list[Any]:
        return self._workers.run(verb, [self._slots[index] for index in envs], envs, values)

    def reset(self, envs: np.ndarray | None = None) -> np.ndarray:
        chosen = np.arange(len(self._slots)) if envs is None else envs
        seen = self._run("reset", chosen.tolist(), self._seeds[chosen].tolist())
        self.skip(np.bincount(chosen, minlength=len(self._slots)))
        return np.stack(seen)

    def skip(self, episodes: np.ndarray) -> None:
        later = (self._seeds + _SEED_STRIDE * episodes.astype(int)) % _LATER_SEEDS
        self._seeds = np.where(episodes > 0, 3 * _LATER_SEEDS + later, self._seeds)

    def step(self, actions: np.ndarray, envs: np.ndarray) -> Stepped:
        *columns, infos = zip(*self._run("step", envs.tolist(), actions.tolist()), strict=True)
        seen, rewards, terminated, truncated = map(np.array, columns)
        rewards = rewards.astype(np.float32)
        return Stepped(seen, rewards, terminated, truncated, info=partial(_by_name, infos))


def find_spec(name: str) -> Any:
    if name not in gymnasium.registry:
        error = unknown("Gymnasium environment", name, gymnasium.registry)
        raise InputError(f"{error} One that a package registers is gymnasium:MODULE:{name}.")
    return gymnasium.registry[name]


def maker(name: EnvName, **options: Any) -> Callable[[], Any]:
    options = {"disable_env_checker": True, **name.arguments, **options}
    return partial(gymnasium.make, find_spec(name.name), **options)


def load_gymnasium(name: EnvName, settings: EnvSettings) -> PooledEnvironment:
    limit = settings.max_episode_frames or name.arguments.get("max_episode_steps")
    make = maker(name, max_episode_steps=limit or find_spec(name.name).max_episode_steps)
    with blaming(f"{settings.env} could not be made"):
        env = make()
    return from_gymnasium(env, make, settings)


def from_gymnasium(env: Any, make: Callable[[], Any], settings: EnvSettings) -> PooledEnvironment:
    """`env` is one that `make` gave. It is only read: a user's code is played in workers alone."""
    name = settings.env
    if hasattr(env, "num_envs"):
        raise InputError(f"{name} is a vector of environments. Give a factory of one.")
    _refuse_running_statistics(env, settings)
    layout = layout_of(env.observation_space, settings)
    actions, form = actions_of(getattr(env, "action_space", None), name)
    form["observations"], limit = layout, _time_limit(env)
    attributes = attributes_of(list(layers(env)))
    start = partial(_start_workers, settings, _pickled(make, name), _registry())
    if getattr(make, "args", None) != (env,):  # The user's own object is theirs to close.
        env.close()
    with closing(start(form, 1)) as probe:
        if isinstance(actions, Discrete) and settings.action_masks is not False:
            masked = _ask(probe, "has_mask", settings.env_format)
            if masked or not settings.env_format:
                form["masked"] = actions.sizes if masked else None
        length = episode_limit(settings, limit, partial(_trial, probe, form, actions))

    def keeps_state() -> bool:
        """Whether one episode differs when it is played again, or leaves other attributes."""
        with closing(start(form, 1)) as probe:
            results = []
            for _ in range(2):
                _trial(probe, form, actions, held=False, most=length["max_steps"], digest=True)
                results.append(_ask(probe, "trial_result", None))
        return results[0] != results[1]

    shape, workers = observed_shape(form), start(form, settings.workers or usable_cores())
    return PooledEnvironment(
        observation_shape=shape,
        actions=actions,
        **length,
        env_bytes=1_000_000 + 16 * math.prod(shape),
        protocol={"arguments": attributes} if is_own(name) else {},
        raw=form,
        close=workers.close,
        make_pool=lambda seeds, threads: WorkerPool(workers, seeds),
        replayable=False,  # Every round gets its seeds anew, which here costs only a reset.
        shares_instances=True,
        keeps_state=keeps_state,
    )


def _time_limit(env: Any) -> int | None:
    """The steps after which it cuts its own episodes, if it says."""
    limits: list[Any] = [
        x._max_episode_steps for x in layers(env) if isinstance(x, wrappers.TimeLimit)
    ]
    *_, core = layers(env)
    if hasattr(core, "ale") and (frames := core.ale.getInt("max_num_frames_per_episode")) > 0:
        limits.append(frames)  # A step takes one frame or more, so ALE's own cut comes first.
    limits.append(getattr(getattr(env, "spec", None), "max_episode_steps", None))
    return min(filter(None, limits), default=None)


def _refuse_running_statistics(env: Any, settings: EnvSettings) -> None:
    for layer in layers(env) if not settings.env_format else ():
        if isinstance(layer, _KEEP_STATISTICS) and layer.update_running_mean:
            raise InputError(
                f"{settings.env} has {type(layer).__name__}, whose statistics each instance keeps "
                "for itself, so tests and the saved policy would see others. Remove it: training "
                "does its own normalising."
            )


def _pickled(make: Callable[[], Any], name: str) -> bytes:
    try:
        return cloudpickle.dumps(make)
    except Exception as error:
        raise InputError(
            f"{name} cannot be sent to a worker process ({error}). Give a function that makes it."
        ) from error


def _registry() -> dict[str, bytes]:
    """For the workers, which have not run the user's script and cannot import from it."""
    specs = {}
    for name, spec in gymnasium.registry.items():
        with suppress(Exception):
            entry: Any = spec.entry_point
            if isinstance(entry, str) and entry.startswith("__main__:"):
                entry = load_env_creator(entry)
            specs[name] = cloudpickle.dumps(replace(spec, entry_point=entry))
    return specs


def _start_workers(
    settings: EnvSettings, make: bytes, registry: dict[str, bytes], form: dict, count: int
) -> Workers:
    patience = settings.step_timeout or _STEP_SECONDS
    return Workers(settings.env, pickle.dumps((make, registry, form)), count, patience)


def _ask(probe: Workers, verb: str, value: Any) -> Any:
    """None if the environment fails. Training meets the same fault, and says whose it was."""
    try:
        return probe.run(verb, [0], [0], [value])[0]
    except EnvError:
        return None


def _trial(
    probe: Workers,
    form: dict,
    actions: Discrete | Box,
    held: bool,
    most: int = LONGEST_EPISODE,
    digest: bool = False,
) -> int:
    """The steps of one episode. The worker plays it alone, which is many times faster."""
    _ask(probe, "start_trial", (form, asdict(actions), held, digest))
    steps, over = 0, False
    while not over and steps < most:
        more, over = _ask(probe, "continue_trial", most - steps) or (0, True)
        steps += more
    return steps
