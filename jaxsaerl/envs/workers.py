"""Processes that run an outside simulator's envs, and pools of those envs."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxsaerl.envs.base import EnvError, Stepped

# Making an environment may import a large library, or start a program.
_LEAST_START_SECONDS = 120.0
_CLOSE_SECONDS = 2.0
# Every episode has a seed, so that a resumed run can repeat it. An instance's later seeds are in
# the last quarter of int32, where no first episode and no test has one.
_LATER_SEEDS, _SEED_STRIDE = 2**29, 1_000_003


class _Worker(NamedTuple):
    process: subprocess.Popen
    line: Connection


def _start(recipe: bytes) -> _Worker:
    """Not `multiprocessing`, which would run the user's script again, or fork JAX's threads."""
    ours, theirs = socket.socketpair()
    # A simulator that uses JAX or a BLAS must take neither the accelerator nor all the cores.
    variables = {"OMP_NUM_THREADS": "1", **os.environ, "JAX_PLATFORMS": "cpu"}
    variables.pop("JAX_PLATFORM_NAME", None)
    variables["PYTHONPATH"] = os.pathsep.join(place or str(Path.cwd()) for place in sys.path)
    with theirs:
        process = subprocess.Popen(
            # Without -P it would import from the working folder, which may be a run's.
            [sys.executable, "-P", "-m", "jaxsaerl.envs.worker", str(theirs.fileno())],
            stdin=subprocess.PIPE,  # Never written: its end tells the worker that we have gone.
            stdout=2,  # Results alone go to stdout.
            pass_fds=[theirs.fileno()],
            env=variables,
            start_new_session=True,  # Ctrl-C is for the run, which saves first.
        )
    worker = _Worker(process, Connection(ours.detach()))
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
            places: dict[Any, list[int]] = {}
            for place, slot in enumerate(slots):
                places.setdefault(self._workers[slot % self._size].line, []).append(place)
            for line, own in places.items():
                with suppress(OSError):  # A worker that has died is found out below.
                    line.send([(verb, slots[place], values[place]) for place in own])
            making = not self._made.issuperset(slots)
            self._made.update(slots)
            try:
                return self._collect(places, envs, verb, making)
            except BaseException:
                self.close()
                raise

    def _collect(
        self, places: dict[Any, list[int]], envs: Sequence[int], verb: str, making: bool
    ) -> list[Any]:
        patience = max(self._patience, _LEAST_START_SECONDS * making)
        answers: list[Any] = [None] * len(envs)
        due = dict.fromkeys(places, time.monotonic() + patience)
        while due:
            slowest = min(due, key=due.__getitem__)
            ready: Any = wait(list(due), max(due[slowest] - time.monotonic(), 0))
            if slowest not in ready and time.monotonic() >= due[slowest]:
                fault = f"took over {patience:g} s for one {verb} (see --step-timeout)"
                raise EnvError(self._name, envs[places[slowest][0]], fault)
            for line in ready:
                place = places[line].pop(0)
                try:
                    fault, answers[place] = line.recv()
                except (EOFError, OSError):
                    fault = f"ended its process in a {verb}"
                if fault:
                    raise EnvError(self._name, envs[place], fault)
                due[line] = time.monotonic() + patience
                if not places[line]:
                    del due[line]
        return answers


def _by_name(infos: Sequence[dict[str, float]]) -> dict[str, np.ndarray]:
    """NaN for an environment whose step did not give that number."""
    names = dict.fromkeys(name for info in infos for name in info)
    return {name: np.array([info.get(name, np.nan) for info in infos]) for name in names}


class WorkerPool:
    """A `Pool` that borrows its environments, so that a new pool makes none."""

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

    def traced(self) -> None:
        return None
