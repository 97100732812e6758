"""Atari and MuJoCo through EnvPool."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import envpool
import numpy as np

from jaxsaerl.envs.base import Box, Discrete, PooledEnvironment, Stepped, TracedStep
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
# A reset leaves traces of the last episode in these. benchmarks/atari_starts.py finds them.
REMEMBERING = frozenset({"Hangman", "IceHockey", "SirLancelot", "Surround", "YarsRevenge"})


class _Pool:
    def __init__(
        self, task: str, options: dict[str, Any], seeds: Sequence[int], threads: int
    ) -> None:
        # EnvPool reports its own time limit in place of a termination on the same step, so
        # the limit is put out of reach and rollouts apply theirs.
        options = {**options, "max_episode_steps": 2**31 - 1}
        self._pool = envpool.make_gymnasium(
            task, num_envs=len(seeds), num_threads=threads, seed=list(seeds), **options
        )
        self._dtype = np.uint8 if self._pool.observation_space.dtype == np.uint8 else np.float32

    def reset(self, envs: np.ndarray | None = None) -> np.ndarray:
        return np.asarray(self._pool.reset(envs)[0], self._dtype)

    def skip(self, episodes: np.ndarray) -> None:
        for done in range(episodes.max()):
            self._pool.reset(np.flatnonzero(episodes > done).astype(np.int32))

    def step(self, actions: np.ndarray, envs: np.ndarray) -> Stepped:
        seen, rewards, terminated, _, info = self._pool.step(actions, envs)
        seen, truncated = np.asarray(seen, self._dtype), np.zeros_like(terminated)
        return Stepped(seen, rewards, terminated, truncated, info.get("lives"))

    def traced(self) -> TracedStep | None:
        if sys.platform != "linux":
            return None
        handle, _, _, xla_step = self._pool.xla()

        def step(handle: Any, actions: Any) -> tuple[Any, Any, Any, Any]:
            handle, (observations, rewards, terminated, _, _) = xla_step(handle, actions)
            return handle, observations, rewards, terminated

        return TracedStep(handle, step)


def load_atari(name: str, settings: EnvSettings) -> PooledEnvironment:
    task, sticky = f"{name}-v5", settings.sticky_actions or 0.0
    options = {**_ATARI_PROTOCOL, "repeat_action_probability": sticky}
    spec = envpool.make_spec(task, **options)
    return PooledEnvironment(
        observation_shape=spec.gymnasium_observation_space.shape,
        screen=True,
        actions=Discrete(int(spec.gymnasium_action_space.n)),
        max_steps=(settings.max_episode_frames or ATARI_EPISODE_FRAMES) // ATARI_FRAME_SKIP,
        frames_per_step=ATARI_FRAME_SKIP,
        env_bytes=2_000_000,
        protocol={"task": task, **options},
        make_pool=partial(_Pool, task, options),
        replayable=sticky == 0 and name not in REMEMBERING,
    )


def load_mujoco(name: str, settings: EnvSettings) -> PooledEnvironment:
    spec = envpool.make_spec(name)
    actions = spec.gymnasium_action_space
    return PooledEnvironment(
        observation_shape=spec.gymnasium_observation_space.shape,
        actions=Box.of(actions.low, actions.high, actions.shape),
        max_steps=settings.max_episode_frames or spec.config.max_episode_steps,
        env_bytes=2_000_000,
        protocol={"task": name, "physics_steps": spec.config.frame_skip},
        make_pool=partial(_Pool, name, {}),
        replayable=True,
    )
