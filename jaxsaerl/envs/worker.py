"""The program of a worker process: it makes, resets and steps Gymnasium environments.

It imports no JAX, so that it starts quickly.
"""

import ctypes
import fcntl
import json
import mmap
import numbers
import os
import pickle
import random
import signal
import sys
import threading
import time
import traceback
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from jaxsaerl.envs import raw

# A trial episode answers this often, so that it is not taken for a hung step.
_TRIAL_SECONDS = 0.1
_LONGEST_ATTRIBUTE = 200


class _WrongError(Exception):
    """The environment returned this, and should not have."""


def _die_with_parent() -> None:
    """Our standard input ends when the parent does, however that ends."""
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if sys.platform == "linux":
        # SIGIO ends the whole group, even if a hung simulator never lets Python run again.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def layers(env: Any) -> Iterator[Any]:
    """Each wrapper from the outside in, and then the environment itself."""
    yield env
    if isinstance(env, gymnasium.Wrapper):
        yield from layers(env.env)


def attributes_of(layers: Sequence[Any]) -> dict[str, Any]:
    """The plain attributes of an environment and its wrappers, which tell its variants apart."""
    found = {}
    for layer in layers:
        # The private attributes of Gymnasium's wrappers differ between its versions.
        library = type(layer).__module__.startswith("gymnasium.")
        for name, value in getattr(layer, "__dict__", {}).items():
            if value is None or (library and name.startswith("_")):
                continue
            with suppress(TypeError, ValueError, AttributeError):
                text = json.dumps(value, default=lambda array: array.tolist(), sort_keys=True)
                short = len(text) <= _LONGEST_ATTRIBUTE
                kept = json.loads(text) if short else f"checksum {zlib.crc32(text.encode()):08x}"
                found[f"{type(layer).__name__}.{name}"] = kept
    return found


def _seed_globally(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)


class _GlobalGenerators:
    """One instance's state of `random` and `numpy.random`, which they have inside a `with`."""

    _BYTES = 625 * 4  # A Mersenne Twister's words, and its place among them.

    _spare = False
    """Whether `numpy.random` now holds a spare normal value, which is not among the words."""

    def __init__(self) -> None:
        _seed_globally(0)  # So that what a constructor draws is the same in every instance.
        self._twister, self._words = np.random.mtrand.get_bit_generator(), b""
        self._python: Any = None
        self._numpy: Any = None
        self.__exit__()

    # NumPy's `set_state` and `get_state` each take as long as a simple step, so they are called
    # only where the words do not tell all.

    def __enter__(self) -> None:
        random.setstate(self._python)
        if self._numpy[3] or _GlobalGenerators._spare:
            np.random.set_state(self._numpy)
        else:
            ctypes.memmove(self._twister.ctypes.state_address, self._words, self._BYTES)

    def __exit__(self, *_: Any) -> None:
        self._python = random.getstate()
        words = ctypes.string_at(self._twister.ctypes.state_address, self._BYTES)
        if words != self._words or self._numpy[3]:
            name, keys, *rest = np.random.get_state()
            self._numpy, self._words = (name, np.asarray(keys).tolist(), *rest), words
        _GlobalGenerators._spare = bool(self._numpy[3])


class CurrentOrder:
    """Which of its orders a worker is on, and since when, in memory that it shares with its parent.

    So it can answer them all in one message, and one that hangs or dies is still named.
    """

    def __init__(self, file: int) -> None:
        os.ftruncate(file, 16)
        self._numbers = memoryview(mmap.mmap(file, 16)).cast("d")

    def begin(self, number: int) -> None:
        self._numbers[1] = time.monotonic()
        self._numbers[0] = number

    @property
    def number(self) -> int:
        return int(self._numbers[0])

    @property
    def started(self) -> float:
        return self._numbers[1]


class Instance:
    """One environment. Its public methods are the orders that a worker takes."""

    def __init__(self, make: Callable[[], Any], form: Mapping[str, Any]) -> None:
        self.generators = _GlobalGenerators()
        with self.generators:
            self.env, self._form = make(), form
        asked = (getattr(layer, "action_masks", None) for layer in layers(self.env))
        self._mask_method = next(filter(callable, asked), None)

    def _raw_reset(self, seed: int) -> tuple[Any, Any]:
        _seed_globally(seed)
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise _WrongError("no pair of an observation and info from a reset")
        return result

    def _mask(self, observation: Any, info: Any) -> Any:
        mask = raw.find_mask(None, info)
        if mask is None and self._mask_method:
            return self._mask_method()
        return raw.find_mask(observation) if mask is None else mask

    def _seen(self, observation: Any, info: Any, ended: bool) -> np.ndarray:
        branches = self._form.get("masked")
        mask = self._mask(observation, info) if "masked" in self._form else None
        try:
            seen = raw.observation(self._form["observations"], observation)
            if fault := raw.beyond_limit("an observation", seen):
                raise ValueError(fault)
            if branches and ended:  # No action follows, so any mask will do.
                with suppress(ValueError):
                    return raw.with_mask(seen, mask, branches)
                return raw.with_mask(seen, np.ones(sum(branches)), branches)
            if branches and mask is None:
                raise ValueError("no action mask, though its first reset had one")
            if not branches and mask is not None:
                raise ValueError("an action mask, though its reset had none")
            return raw.with_mask(seen, mask, branches) if branches else seen
        except ValueError as error:
            raise _WrongError(error) from None

    def reset(self, seed: int) -> np.ndarray:
        return self._seen(*self._raw_reset(seed), ended=False)

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, float]]:
        result = self.env.step(raw.action(self._form, np.asarray(action)))
        if not (isinstance(result, tuple) and len(result) == 5):
            raise _WrongError("something other than Gymnasium's five values from a step")
        observation, reward, terminated, truncated, info = result
        if np.size(reward) != 1 or not abs(paid := np.asarray(reward, float).item()) <= raw.LARGEST:
            raise _WrongError(f"the reward {reward!r}, not one number within ±{raw.LARGEST:g}")
        seen = self._seen(observation, info, bool(terminated or truncated))
        return seen, paid, bool(terminated), bool(truncated), _numbers(info)

    def has_mask(self, env_format: int | None) -> bool:
        observation, info = self._raw_reset(0)
        if env_format:
            return "action_mask" in info or self._mask_method is not None
        return self._mask(observation, info) is not None

    def start_trial(self, options: tuple[Any, ...]) -> None:
        """Begin an episode that has the same seed and the same `raw.trial_actions` every time."""
        self._form, *rest = options
        self._trial = self._trial_steps(*rest)

    def _trial_steps(self, actions: Any, held: bool, digest: bool) -> Iterator[None]:
        (observation, info), ended, self._digest = self._raw_reset(0), False, 0
        draw = raw.trial_actions(actions, held)
        while not ended:
            masked = self._form.get("masked")
            action = draw(raw.flat_mask(self._mask(observation, info), masked) if masked else None)
            observation, reward, *ends, info = self.env.step(raw.action(self._form, action))
            ended = any(ends)
            if digest:
                seen = self._seen(observation, info, ended)
                self._digest = zlib.crc32(np.append(seen, reward).tobytes(), self._digest)
            yield

    def continue_trial(self, most: int) -> tuple[int, bool]:
        """The steps that it has gone on for, and whether it is over."""
        deadline, steps = time.monotonic() + _TRIAL_SECONDS, 0
        for steps, _ in enumerate(self._trial, 1):
            if steps == most or time.monotonic() > deadline:
                return steps, False
        return steps, True

    def trial_result(self, _: None) -> Any:
        """A checksum of what the trial showed, and the attributes that it left."""
        own = (x for x in layers(self.env) if not type(x).__module__.startswith("gymnasium."))
        return self._digest, attributes_of(list(own))


def as_given(task: np.ndarray) -> Any:
    """A task of one number is a float."""
    return np.asarray(task, float) if np.ndim(task) else float(task)


class EachEpisodeATask(gymnasium.Env):
    """Each reset makes the environment of a new task, whose code is observed beside its own."""

    def __init__(self, make: Callable[[Any], Any], goals: np.ndarray) -> None:
        self._make, (self._low, self._high) = make, goals
        self._env = make(as_given(goals.mean(axis=0)))
        code = spaces.Box(-1, 1, (np.size(self._low),))
        self.observation_space = spaces.Tuple([self._env.observation_space, code])
        self.action_space = self._env.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        # A stream of its own, or the task would follow from the start.
        code = np.random.default_rng([seed or 0, 1]).uniform(-1, 1, np.shape(self._low))
        self._env.close()
        self._env = self._make(as_given(self._low + (code + 1) / 2 * (self._high - self._low)))
        self._code = np.ravel(code)
        observation, info = self._env.reset(seed=seed)
        return (observation, self._code), info

    def step(self, action: Any) -> Any:
        observation, *rest = self._env.step(action)
        return (observation, self._code), *rest

    def close(self) -> None:
        self._env.close()


def _numbers(info: Any) -> dict[str, float]:
    entries = info.items() if isinstance(info, dict) else ()
    scalars = ((k, v[()] if isinstance(v, np.ndarray) else v) for k, v in entries)
    return {str(k): float(v) for k, v in scalars if isinstance(v, numbers.Real | np.bool_)}


def _fault(error: Exception) -> str:
    if isinstance(error, _WrongError):
        return f"returned {error}"
    last = traceback.extract_tb(error.__traceback__)[-1]
    return f"raised {error!r} at {Path(last.filename).name}, line {last.lineno}"


def _register(specs: Mapping[str, bytes]) -> None:
    """Copy the parent's registry, to which a script or an import may have added."""
    warnings.filterwarnings("ignore", ".*Overriding environment")
    for name, spec in specs.items():
        with suppress(Exception):  # It matters only if it is made, which then says so.
            gymnasium.registry[name] = pickle.loads(spec)


def serve(line: Connection, current: CurrentOrder) -> None:
    # The recipe is the parent's own object, sent over a private socket, never a run's file.
    make, specs, form = pickle.loads(line.recv_bytes())
    instances: dict[int, Instance] = {}
    _register(specs)

    def answer(verb: str, slot: int, value: Any) -> Any:
        if slot not in instances:
            new = Instance(pickle.loads(make), form)
            first, *cores = ([*layers(x.env)][-1] for x in (new, *instances.values()))
            if any(core is first for core in cores):
                raise _WrongError(
                    "one object for two environments. Its factory must make a new one each time"
                )
            instances[slot] = new
        with instances[slot].generators:
            return getattr(instances[slot], verb)(value)

    while (orders := line.recv()) is not None:
        fault, replies = None, []
        try:
            for number, order in enumerate(orders):
                current.begin(number)
                replies.append(answer(*order))
        except Exception as error:
            fault = _fault(error)
        line.send((fault, replies))
    for instance in instances.values():
        with suppress(Exception):
            instance.env.close()


if __name__ == "__main__":
    _die_with_parent()
    with suppress(EOFError, OSError):
        serve(Connection(int(sys.argv[1])), CurrentOrder(int(sys.argv[2])))
