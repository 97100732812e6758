"""EnvPool's environments. Atari and Gym's MuJoCo have names and protocols of their own."""

import logging
import math
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import envpool
import numpy as np

from jaxsaerl.base.errors import InputError, unknown
from jaxsaerl.envs import channels, raw
from jaxsaerl.envs.actions import Box, Discrete
from jaxsaerl.envs.base import (
    NO_TIME_LIMIT,
    Info,
    PooledEnvironment,
    Stepped,
    TracedStep,
    numbers_in,
)
from jaxsaerl.envs.spaces import actions_of, layout_of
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
_EPISODE_STEPS = 1000
_BOOKKEEPING = ("env_id", "elapsed_step", "reward", "terminated")
_RESERVED = ("num_envs", "batch_size", "num_threads", "seed", "env_seed", "max_num_players")


class _Pool:
    def __init__(
        self, task: str, options: dict, form: dict | None, seeds: Sequence[int], threads: int
    ) -> None:
        """With no `form`, the simulator's own observations and actions are the policy's."""
        self._pool = envpool.make_gymnasium(
            task, num_envs=len(seeds), num_threads=threads, seed=list(seeds), **options
        )
        self._dtype = np.uint8 if self._pool.observation_space.dtype == np.uint8 else np.float32
        self._form, self._count = form, len(seeds)

    def _seen(self, observations: Any, envs: np.ndarray | None) -> np.ndarray:
        if self._form is None:
            return np.asarray(observations, self._dtype)
        count = self._count if envs is None else len(envs)
        seen = raw.observations(self._form["observations"], observations, (count,))
        if not (branches := self._form.get("masked")):
            return seen
        # After an episode's last step, the mask may allow nothing.
        masks = [x if x.any() else ~x for x in observations["action_mask"].astype(bool)]
        return np.stack([raw.with_mask(*pair, branches) for pair in zip(seen, masks, strict=True)])

    def reset(self, envs: np.ndarray | None = None) -> np.ndarray:
        return self._seen(self._pool.reset(envs)[0], envs)

    def skip(self, episodes: np.ndarray) -> None:
        for done in range(episodes.max()):
            self._pool.reset(np.flatnonzero(episodes > done).astype(np.int32))

    def step(self, actions: np.ndarray, envs: np.ndarray) -> Stepped:
        if self._form is not None:
            actions = np.array([raw.action(self._form, action) for action in actions])
        seen, rewards, terminated, truncated, info = self._pool.step(actions, envs)

        def numbers() -> Info:
            found = numbers_in(info, rewards.shape)
            return {name: value for name, value in found.items() if name not in _BOOKKEEPING}

        return Stepped(
            self._seen(seen, envs), rewards, terminated, truncated, info.get("lives"), numbers
        )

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


def load_atari(name: EnvName, settings: EnvSettings) -> PooledEnvironment:
    task, sticky = f"{name.name}-v5", settings.sticky_actions or 0.0
    fixed = {*_ATARI_PROTOCOL, *NO_LIMIT, "repeat_action_probability"} - _ATARI_CHOICES
    options = {**_ATARI_PROTOCOL, "repeat_action_probability": sticky, **_options(name, fixed)}
    spec = envpool.make_spec(task, **options)
    return PooledEnvironment(
        observation_shape=spec.gymnasium_observation_space.shape,
        screen=True,
        actions=Discrete(int(spec.gymnasium_action_space.n)),
        max_steps=(settings.max_episode_frames or ATARI_EPISODE_FRAMES) // ATARI_FRAME_SKIP,
        frames_per_step=ATARI_FRAME_SKIP,
        env_bytes=2_000_000,
        protocol={"task": task, **options},
        make_pool=partial(_Pool, task, options | NO_LIMIT, None),
        replayable=sticky == 0 and name.name not in REMEMBERING,
    )


def load_mujoco(name: EnvName, settings: EnvSettings) -> PooledEnvironment:
    options = _options(name)
    spec = envpool.make_spec(name.name, **options)
    actions = spec.gymnasium_action_space
    return PooledEnvironment(
        observation_shape=spec.gymnasium_observation_space.shape,
        actions=Box.of(actions.low, actions.high, actions.shape),
        max_steps=settings.max_episode_frames or spec.config.max_episode_steps,
        env_bytes=2_000_000,
        protocol={"task": name.name, "physics_steps": spec.config.frame_skip},
        make_pool=partial(_Pool, name.name, options | NO_LIMIT, None),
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
    space = spec.gymnasium_observation_space
    layout, (actions, form) = (
        layout_of(space, str(name)),
        actions_of(spec.gymnasium_action_space, str(name)),
    )
    if channels.come_first(tuple(layout.get("shape", ())), settings):
        layout["channels_first"] = True
    form["observations"], shape = layout, raw.shape_of(layout)
    if "action_mask" in getattr(space, "spaces", ()) and settings.action_masks is not False:
        if not isinstance(actions, Discrete) or actions.branches:
            raise InputError(
                f"{name} masks combinations of choices, and a mask here is for each choice alone. "
                "Ignore it with --no-action-masks."
            )
        form["masked"], shape = [actions.size], raw.masked_shape(shape, actions.size)
    # Its own limit stays, since a task may pay by it, as MiniGrid does.
    limit = spec.config.max_episode_steps
    if (settings.max_episode_frames or 0) > limit:
        raise InputError(
            f"{name} cuts its own episodes at {limit:,} steps. Lower --max-episode-frames, or "
            "give it the argument max_episode_steps."
        )
    if limit == NO_LIMIT["max_episode_steps"] and not settings.max_episode_frames:
        limit = _EPISODE_STEPS
        logging.getLogger("jaxsaerl").warning(NO_TIME_LIMIT, name, limit)
    make_pool = partial(_Pool, name.name, options, form)
    try:
        make_pool([0], 1).reset()
    except Exception as error:
        raise InputError(f"{name} cannot run here: {error}".splitlines()[0]) from error
    return PooledEnvironment(
        observation_shape=shape,
        actions=actions,
        max_steps=settings.max_episode_frames or limit,
        env_bytes=4_000_000 + 16 * math.prod(shape),
        protocol={"task": name.name},
        raw=form,
        make_pool=make_pool,
        replayable=False,  # Nothing is known of what each family's reset forgets.
    )
