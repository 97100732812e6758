"""The program of a worker process: it makes, resets and steps Gymnasium environments."""

import fcntl
import numbers
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from jaxsaerl.envs import raw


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


def _seen(env: Any, form: dict[str, Any], observation: Any, info: Any, ended: bool) -> np.ndarray:
    mask, branches = raw.mask_of(env, info), form.get("masked")
    try:
        seen = raw.observation(form["observations"], observation)
        if branches and (mask is not None or ended):
            seen = _with_mask(seen, mask, branches, ended)
        elif branches:
            raise ValueError("no action mask, though its first reset had one")
        elif mask is not None and "masked" in form:
            raise ValueError("an action mask, though its reset had none")
    except ValueError as error:
        raise _WrongError(error) from None
    if not np.isfinite(seen).all():
        raise _WrongError("an observation with NaN or infinity")
    return seen


def _with_mask(seen: np.ndarray, mask: Any, branches: list[int], ended: bool) -> np.ndarray:
    """After an episode's last step, the mask may allow nothing."""
    if ended:
        with suppress(ValueError):
            return raw.with_mask(seen, mask, branches)
    return raw.with_mask(seen, np.ones(sum(branches)) if ended else mask, branches)


def _numbers(info: Any) -> dict[str, float]:
    entries = info.items() if isinstance(info, dict) else ()
    scalars = ((k, v[()] if isinstance(v, np.ndarray) else v) for k, v in entries)
    return {str(k): float(v) for k, v in scalars if isinstance(v, numbers.Real | np.bool_)}


def _answer(env: Any, form: dict[str, Any], verb: str, value: Any) -> Any:
    if verb == "probe":
        return raw.mask_of(env, env.reset(seed=value)[1]) is not None
    if verb == "reset":
        result = env.reset(seed=value)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise _WrongError("no pair of an observation and info from a reset")
        return _seen(env, form, *result, ended=False)
    result = env.step(raw.action(form, np.asarray(value)))
    if not (isinstance(result, tuple) and len(result) == 5):
        raise _WrongError("something other than Gymnasium's five values from a step")
    observation, reward, terminated, truncated, info = result
    if np.size(reward) != 1 or not abs(np.asarray(reward, float).item()) < 1e38:
        raise _WrongError(f"the reward {reward!r}, which is not one finite number")
    return (
        _seen(env, form, observation, info, bool(terminated or truncated)),
        np.asarray(reward, float).item(),
        bool(terminated),
        bool(truncated),
        _numbers(info),
    )


def _fault(error: Exception) -> str:
    if isinstance(error, _WrongError):
        return f"returned {error}"
    last = traceback.extract_tb(error.__traceback__)[-1]
    return f"raised {error!r} at {Path(last.filename).name}, line {last.lineno}"


def _new(env: Any, others: Iterable[Any]) -> Any:
    first, *cores = (getattr(each, "unwrapped", each) for each in (env, *others))
    if any(core is first for core in cores):
        raise _WrongError(
            "one object for two environments. Its factory must make a new one each time"
        )
    return env


def serve(line: Connection) -> None:
    # The recipe is the parent's own object, sent over a private socket, never a run's file.
    recipe = line.recv_bytes()
    envs: dict[int, Any] = {}
    while (orders := line.recv()) is not None:
        for verb, slot, value in orders:
            try:
                if slot not in envs:
                    make, form = pickle.loads(recipe)
                    envs[slot] = _new(pickle.loads(make)(), envs.values())
                reply = None, _answer(envs[slot], form, verb, value)
            except Exception as error:
                reply = _fault(error), None  # type: ignore[assignment]
            line.send(reply)
    for env in envs.values():
        with suppress(Exception):
            env.close()


if __name__ == "__main__":
    _die_with_parent()
    with suppress(EOFError, OSError):
        serve(Connection(int(sys.argv[1])))
