"""Any Gymnasium environment. A second one repeats the episode's actions, and draws itself."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, redirect_stdout
from functools import partial
from typing import Any

import cloudpickle
import numpy as np
from PIL import Image

from jaxsaerl.base.errors import RunError
from jaxsaerl.envs import raw
from jaxsaerl.envs.base import Environment
from jaxsaerl.envs.gymnasium import maker
from jaxsaerl.rendering import plain
from jaxsaerl.rendering.film import Episode, Scene, View
from jaxsaerl.settings.catalogue import parse_env
from jaxsaerl.settings.own import Own

_MODE = "rgb_array"


def _make(name: str) -> Any:
    if isinstance(name, Own):  # A copy, as in a worker, since the user may have given an object.
        instance = cloudpickle.loads(cloudpickle.dumps(name.make))()
    else:
        instance = maker(parse_env(name), max_episode_steps=-1)()
    # Given to `make`, the mode would fail an environment that takes no such argument.
    getattr(instance, "unwrapped", instance).render_mode = _MODE
    return instance


def _replay(
    name: str, env: Environment, episode: Episode, look: Callable[[Any], Any], steps: Sequence[int]
) -> Iterator[Any]:
    """`look` at the instance after each of `steps`."""
    wanted = set(steps)
    with closing(_make(name)) as instance:
        for step, expected in enumerate(episode.observations):
            if step:
                seen = instance.step(raw.action(env.raw, np.asarray(episode.actions[step - 1])))[0]
            else:
                seen = instance.reset(seed=episode.seed)[0]
            if not np.allclose(raw.observation(env.raw["observations"], seen), expected, atol=1e-5):
                raise RunError(f"{name} does not repeat an episode from its seed")
            if step in wanted:
                yield look(instance)


def _picture(instance: Any) -> Image.Image:
    pixels = instance.render()
    if np.ndim(pixels) not in (2, 3):
        raise ValueError(f"its render() gives a {type(pixels).__name__}, not a picture")
    return plain.fitted(Image.fromarray(np.asarray(pixels, np.uint8)))


def _aside(pictures: Iterator[Any]) -> Iterator[Any]:
    """`pictures`, with what their making prints sent to stderr. Results alone go to stdout."""
    while True:
        with redirect_stdout(sys.stderr):
            picture = next(pictures, None)
        if picture is None:
            return
        yield picture


def gymnasium_view(name: str, env: Environment) -> View:
    with redirect_stdout(sys.stderr), closing(_make(name)) as instance:
        rate = getattr(instance, "metadata", {}).get("render_fps") or plain.VIEW.rate
        model = getattr(getattr(instance, "unwrapped", instance), "model", None)

    def own_scene(episode: Episode) -> Scene:
        replay = partial(_replay, name, env, episode)
        if type(model).__name__ == "MjModel":  # Its own pictures need OpenGL.
            from jaxsaerl.rendering.bodies import body_scene

            steps = range(len(episode.observations))
            poses = replay(lambda instance: instance.unwrapped.data.qpos.copy(), steps)
            return body_scene(model, np.stack(list(_aside(poses))))
        list(_aside(replay(_picture, [0])))  # A rehearsal, while there is still another way.
        return lambda steps: _aside(replay(_picture, steps))

    def scene(episode: Episode) -> Scene:
        try:
            return own_scene(episode)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            print(f"{name} cannot draw itself ({reason}). Showing observations.", file=sys.stderr)
            return plain.VIEW.scene(episode)

    return View(rate, scene)
