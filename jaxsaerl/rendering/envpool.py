"""Atari and MuJoCo. A second pool repeats the episode's actions, and reveals more of it."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import envpool
import numpy as np
from PIL import Image

from jaxsaerl.envs.base import Environment
from jaxsaerl.envs.envpool import NO_LIMIT
from jaxsaerl.rendering.film import Episode, Scene, View

_ATARI_FPS = 60
# Unlike EnvPool's `render`, an observation joins two frames, so that sprites which flicker show.
_COLOUR: dict[str, Any] = {"gray_scale": False, "stack_num": 1, "img_height": 210, "img_width": 160}
_WITH_POSITIONS = "exclude_current_positions_from_observation"


def _replay(episode: Episode, task: str, **options: Any) -> Iterator[np.ndarray]:
    """The episode's observations in a pool with these options."""
    pool = envpool.make_gymnasium(task, num_envs=1, seed=[episode.seed], **options | NO_LIMIT)
    yield pool.reset()[0][0]
    for action in episode.actions:
        yield pool.step(action[None])[0][0]


def atari_view(env: Environment) -> View:
    def screens(episode: Episode, steps: Sequence[int]) -> Iterator[Image.Image]:
        wanted = set(steps)
        for step, screen in enumerate(_replay(episode, **env.protocol | _COLOUR)):
            if step in wanted:
                yield Image.fromarray(screen.repeat(2, 1).repeat(2, 2).transpose(1, 2, 0))

    return View(_ATARI_FPS / env.frames_per_step, lambda episode: partial(screens, episode))


def _positions(task: str, model: Any, seen: np.ndarray) -> np.ndarray:
    """Joint positions [T, nq], from observations [T, O] that leave none out."""
    match task.partition("-")[0]:
        case "InvertedDoublePendulum":
            return np.hstack([seen[:, :1], np.arctan2(seen[:, 1:3], seen[:, 3:5])])
        case "Reacher":
            return np.hstack([np.arctan2(seen[:, 2:4], seen[:, :2]), seen[:, 4:6]])
        case "Pusher":  # The object and the goal each slide along y, and then along x.
            puck = seen[:, 17:20] - model.body("object").pos
            goal = seen[:, 20:23] - model.body("goal").pos
            return np.hstack([seen[:, :7], puck[:, 1::-1], goal[:, 1::-1]])
    return seen[:, : model.nq]


def mujoco_view(env: Environment, arguments: Mapping[str, Any]) -> View:
    from jaxsaerl.rendering.bodies import body_scene, load_model

    task = env.protocol["task"]
    config = envpool.make_spec(task, **arguments).config
    file = Path(config.base_path, "mujoco", "assets_gym", config.xml_file)
    preferred = file.with_stem(f"{file.stem}_envpool")  # as by EnvPool itself
    model = load_model(preferred if preferred.exists() else file)

    def scene(episode: Episode) -> Scene:
        seen = episode.observations
        if hasattr(config, _WITH_POSITIONS):
            seen = np.stack(list(_replay(episode, task, **{**arguments, _WITH_POSITIONS: False})))
        return body_scene(model, _positions(task, model, seen))

    return View(1 / (config.frame_skip * model.opt.timestep), scene)
