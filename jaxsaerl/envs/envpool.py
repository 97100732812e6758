"""EnvPool's environments. Atari and Gym's MuJoCo have names and protocols of their own."""

import ctypes
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import envpool
import numpy as np
import psutil
from envpool.registration import registry

from jaxsaerl.base.errors import InputError, blaming, unknown
from jaxsaerl.envs import raw
from jaxsaerl.envs.base import (
    LONGEST_EPISODE,
    Box,
    Discrete,
    Info,
    Pool,
    PooledEnvironment,
    Stepped,
    TracedStep,
    episode_limit,
    numbers_in,
)
from jaxsaerl.envs.spaces import actions_of, layout_of, observed_shape
from jaxsaerl.settings.catalogue import EnvName, parse_env
from jaxsaerl.settings.environment import ATARI_EPISODE_FRAMES, ATARI_FRAME_SKIP, EnvSettings

# Stated in full, so that a change in EnvPool's defaults cannot change a run.
_ATARI_PROTOCOL = {
    "frame_skip": ATARI_FRAME_SKIP,
    "stack_num": 4,
    "img_height": 84,
    "img_width": 84,
    "gray_scale": True,
    "use_inter_area_resize": True,
    "noop_max": 30,
    "use_fire_reset": True,
    "episodic_life": False,
    "reward_clip": False,
    "full_action_space": False,
}
_ATARI_CHOICES = {"noop_max", "use_fire_reset", "reward_clip", "full_action_space"}
# A reset leaves traces of the last episode in these. benchmarks/atari_starts.py finds them.
REMEMBERING = frozenset({"Hangman", "IceHockey", "SirLancelot", "Surround", "YarsRevenge"})


# EnvPool reports its own time limit in place of a termination on the same step, so where the task
# does not read the limit it is put out of reach, and rollouts apply theirs.
NO_LIMIT = {"max_episode_steps": 2**31 - 1}
# Most tasks of these families forget an episode at the next reset, and so many trials show which do
# not. Elsewhere one would miss that a start depends on whether a snake ate or a robot was pushed.
_TRIALS = {"classic_control": 1, "minigrid": 24}
_TRIALS |= dict.fromkeys(("dmc", "gym", "metaworld", "myosuite", "robotics"), 1)
_TRIAL_STEPS = 40
_MEASURED_ENVS, _LEAST_BYTES = 4, 2_000_000
_BOOKKEEPING = ("env_id", "elapsed_step", "reward", "terminated")
_RESERVED = ("num_envs", "batch_size", "num_threads", "seed", "env_seed", "max_num_players")


class _EnvPool(Pool):
    def __init__(
        self, task: str, options: dict, form: dict | None, seeds: Sequence[int], threads: int
    ) -> None:
        """With no `form`, the simulator's own observations and actions are the policy's."""
        self._pool = envpool.make_gymnasium(
            task, num_envs=len(seeds), num_threads=threads, seed=list(seeds), **options
        )
        self._dtype = np.uint8 if self._pool.observation_space.dtype == np.uint8 else np.float32
        self._form, self._count = form, len(seeds)

    def _seen(self, observations: Any, info: Any, count: int) -> np.ndarray:
        if self._form is None:
            return np.asarray(observations, self._dtype)
        seen = raw.observations(self._form["observations"], observations, (count,))
        if not (branches := self._form.get("masked")):
            return seen
        allowed = raw.find_mask(observations, info).reshape(count, -1) > 0
        return raw.with_masks(seen, allowed, branches)

    def reset(self, envs: np.ndarray | None = None) -> np.ndarray:
        observations, info = self._pool.reset(envs)
        return self._seen(observations, info, self._count if envs is None else len(envs))

    def skip(self, episodes: np.ndarray) -> None:
        for done in range(episodes.max()):
            self._pool.reset(np.flatnonzero(episodes > done).astype(np.int32))

    def step(self, actions: np.ndarray, envs: np.ndarray) -> Stepped:
        if self._form is not None:
            actions = raw.actions(self._form, actions)
        seen, rewards, terminated, truncated, info = self._pool.step(actions, envs)

        def numbers() -> Info:
            found = numbers_in(info, rewards.shape)
            return {name: value for name, value in found.items() if name not in _BOOKKEEPING}

        seen = self._seen(seen, info, len(envs))
        return Stepped(seen, rewards, terminated, truncated, info.get("lives"), numbers)

    def traced(self) -> TracedStep | None:
        if sys.platform != "linux":
            return None
        handle, _, _, xla_step = self._pool.xla()

        def step(handle: Any, actions: Any) -> tuple[Any, Any, Any, Any]:
            handle, (observations, rewards, terminated, _, _) = xla_step(handle, actions)
            return handle, observations, rewards, terminated

        return TracedStep(handle, step)


def _options(name: EnvName, fixed: Iterable[str] = ()) -> dict[str, Any]:
    for key in sorted(name.arguments.keys() & {*_RESERVED, *fixed}):
        raise InputError(
            f"{name} cannot take {key}, which the run's own options and protocol set. Leave it out."
        )
    return dict(name.arguments)


_measured_bytes: dict[str, int] = {}


def _env_bytes(task: str, options: dict[str, Any]) -> int:
    """What an environment adds to this process's memory, which differs a hundredfold by family."""
    if (key := repr((task, options))) not in _measured_bytes:
        with suppress(OSError, AttributeError):  # Freed pages would be used again, uncounted.
            ctypes.CDLL(None).malloc_trim(0)
        before = psutil.Process().memory_info().rss
        pool = envpool.make_gymnasium(task, num_envs=_MEASURED_ENVS, num_threads=1, **options)
        pool.reset()
        _measured_bytes[key] = (psutil.Process().memory_info().rss - before) // _MEASURED_ENVS
    return max(_LEAST_BYTES, _measured_bytes[key])


def load_atari(name: EnvName, settings: EnvSettings) -> PooledEnvironment:
    task, sticky = f"{name.name}-v5", settings.sticky_actions or 0.0
    fixed = {*_ATARI_PROTOCOL, *NO_LIMIT, "repeat_action_probability"} - _ATARI_CHOICES
    options = {**_ATARI_PROTOCOL, "repeat_action_probability": sticky, **_options(name, fixed)}
    spec = envpool.make_spec(task, **options)
    replayable = sticky == 0 and name.name not in REMEMBERING
    return PooledEnvironment(
        observation_shape=spec.gymnasium_observation_space.shape,
        screen=True,
        actions=Discrete(int(spec.gymnasium_action_space.n)),
        max_steps=(settings.max_episode_frames or ATARI_EPISODE_FRAMES) // ATARI_FRAME_SKIP,
        frames_per_step=ATARI_FRAME_SKIP,
        env_bytes=_LEAST_BYTES,
        protocol={"task": task, **options},
        make_pool=partial(_EnvPool, task, options | NO_LIMIT, None),
        replayable=replayable,
        keeps_state=lambda: not replayable,
    )


def load_mujoco(name: EnvName, settings: EnvSettings) -> PooledEnvironment:
    options = _options(name)
    spec = envpool.make_spec(name.name, **options)
    actions = spec.gymnasium_action_space
    return PooledEnvironment(
        observation_shape=spec.gymnasium_observation_space.shape,
        actions=Box.of(actions.low, actions.high, actions.shape),
        max_steps=settings.max_episode_frames or spec.config.max_episode_steps,
        env_bytes=_env_bytes(name.name, options),
        protocol={"task": name.name, "physics_steps": spec.config.frame_skip},
        make_pool=partial(_EnvPool, name.name, options | NO_LIMIT, None),
        replayable=True,
    )


def _spec(name: EnvName, options: dict[str, Any]) -> Any:
    if name.name not in (names := envpool.list_all_envs()):
        raise unknown("EnvPool environment", name.name, names)
    try:
        spec = envpool.make_spec(name.name, **options)
    except ImportError as error:
        raise InputError(f"{name} cannot run here: {error}".splitlines()[0]) from None
    if spec.config.max_num_players > 1:
        raise InputError(f"{name} has several players. Choose an environment with one.")
    return spec


def load_envpool(name: EnvName, settings: EnvSettings) -> PooledEnvironment:
    options = _options(name)
    spec = _spec(name, options)
    if hasattr(spec.config, "use_fire_reset"):
        game = parse_env(f"atari:{name.name}")._replace(arguments=options)
        return load_atari(game, settings)
    if hasattr(spec.config, "partially_observable") and not settings.env_format:
        options = {"partially_observable": False, **options}  # MetaWorld would hide its goal.
    actions, form = actions_of(spec.gymnasium_action_space, str(name))
    form["observations"] = layout_of(spec.gymnasium_observation_space, settings)
    with blaming(f"{name} cannot run here"):
        observation, info = envpool.make_gymnasium(name.name, num_envs=1, **options).reset()
    mask = raw.find_mask(observation, None if settings.env_format else info)
    if mask is not None and isinstance(actions, Discrete) and settings.action_masks is not False:
        if mask.size != actions.size or (actions.branches and mask.shape[1:] == actions.branches):
            raise InputError(
                f"{name} masks combinations of choices, and a mask here is for each choice alone. "
                "Ignore it with --no-action-masks."
            )
        form["masked"] = actions.sizes
    make_pool, shape = partial(_EnvPool, name.name, options, form), observed_shape(form)
    # Its own limit stays, since a task may pay by it, as MiniGrid does. BabyAI's, which differs
    # between episodes, is given as 0.
    limit = spec.config.max_episode_steps % NO_LIMIT["max_episode_steps"] or None
    play = partial(_trial, actions, form)
    replayable = _is_replayable(name.name, make_pool, play)
    return PooledEnvironment(
        observation_shape=shape,
        control_suite=type(spec).__name__.startswith("Dmc"),
        actions=actions,
        **episode_limit(settings, limit, lambda held: len(play(make_pool([0], 1), held))),
        env_bytes=_env_bytes(name.name, options) + 16 * math.prod(shape),
        protocol={"task": name.name}
        | {k: options[k] for k in {"partially_observable"} & {*options}},
        raw=form,
        make_pool=make_pool,
        replayable=replayable,
        keeps_state=lambda: not replayable,
    )


def _trial(
    actions: Discrete | Box, form: dict, pool: _EnvPool, held: bool, most: int = LONGEST_EPISODE
) -> list[int]:
    """A hash of each step of one episode, in a pool of one environment."""
    draw, seen, ended = raw.trial_actions(asdict(actions), held), pool.reset(), False
    steps: list[int] = []
    while not ended and len(steps) < most:
        allowed = raw.masks_in(seen, actions.size)[0] if form.get("masked") else None
        after, reward, terminated, truncated, *_ = pool.step(draw(allowed)[None], np.zeros(1, "i"))
        steps.append(hash((seen.tobytes(), reward.tobytes())))
        seen, ended = after, terminated[0] or truncated[0]
    return steps


def _is_replayable(task: str, make_pool: Callable[..., _EnvPool], play: Callable) -> bool:
    """Whether a second episode is the same after a first was played as after it was skipped."""

    def forgets(seed: int) -> bool:
        played, skipped = make_pool([seed], 1), make_pool([seed], 1)
        play(played, False, _TRIAL_STEPS)
        skipped.reset()
        return play(played, False, _TRIAL_STEPS) == play(skipped, False, _TRIAL_STEPS)

    trials = _TRIALS.get(registry.specs[task][0].rpartition(".")[2], 0)
    return trials > 0 and all(map(forgets, range(trials)))
