"""Which picture suits an environment. A simulator outside JAX repeats the episode's actions in a
second instance, which reveals more of it. Each is imported only for its own films."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
from PIL import Image

from jaxsaerl.base.errors import RunError
from jaxsaerl.deploy import scenes
from jaxsaerl.deploy.scenes import Recording, Scene, View
from jaxsaerl.envs import raw
from jaxsaerl.envs.base import Environment, PooledEnvironment
from jaxsaerl.envs.gymnasium import maker
from jaxsaerl.settings import own
from jaxsaerl.settings.catalogue import EnvName, parse_env

_ATARI_FPS = 60
# Unlike EnvPool's `render`, an observation joins two frames, so that sprites which flicker show.
_COLOUR: dict[str, Any] = {"gray_scale": False, "stack_num": 1, "img_height": 210, "img_width": 160}
_WITH_POSITIONS = "exclude_current_positions_from_observation"
_MODE = "rgb_array"


def view_of(name: str, env: Environment) -> View:
    simulator, task, _, arguments, _ = EnvName("", "") if own.is_own(name) else parse_env(name)
    if simulator in ("gymnax", "gymnasium", "envpool") and task in scenes.CLASSIC_VIEWS:
        return scenes.CLASSIC_VIEWS[task]
    if env.screen:
        return _atari_view(env)
    if simulator == "mujoco":
        return mujoco_view(env, arguments)
    if isinstance(env, PooledEnvironment) and simulator != "envpool":
        return _gymnasium_view(name, env)
    if "step_duration" in env.protocol and simulator != "envpool":
        return _brax_view(name, task, env)
    return scenes.PLAIN_VIEW


def _brax_view(name: str, task: str, env: Environment) -> View:
    """From the joint positions in its states."""
    from jaxsaerl.deploy import bodies

    if not own.is_own(name):
        model = bodies.brax_model(task)
    else:
        model = getattr(getattr(own.part("env", name), "sys", None), "mj_model", None)
    if model is None or len(env.observation_shape) != 1:
        return scenes.PLAIN_VIEW
    return View(
        1 / env.protocol["step_duration"],
        lambda episode: bodies.body_scene(model, episode.observations),
        read=_joint_positions,
    )


def _joint_positions(state: Any) -> Any:
    """A history or a late reward puts Brax's state first in a tuple."""
    return _joint_positions(state[0]) if type(state) is tuple else state.pipeline_state.q


def _pool_replay(episode: Recording, task: str, **options: Any) -> Iterator[np.ndarray]:
    """The episode's observations in a pool with these options."""
    import envpool

    from jaxsaerl.envs.envpool import NO_LIMIT

    pool = envpool.make_gymnasium(task, num_envs=1, seed=[episode.seed], **options | NO_LIMIT)
    for _ in range(episode.skips):
        pool.reset()
    yield pool.reset()[0][0]
    for action in episode.actions:
        yield pool.step(action[None])[0][0]


def _atari_view(env: Environment) -> View:
    def screens(episode: Recording, steps: Sequence[int]) -> Iterator[Image.Image]:
        wanted = set(steps)
        for step, screen in enumerate(_pool_replay(episode, **env.protocol | _COLOUR)):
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
    import envpool

    from jaxsaerl.deploy import bodies

    task = env.protocol["task"]
    config = envpool.make_spec(task, **arguments).config
    file = Path(config.base_path, "mujoco", "assets_gym", config.xml_file)
    preferred = file.with_stem(f"{file.stem}_envpool")  # as by EnvPool itself
    model = bodies.load_model(preferred if preferred.exists() else file)

    def scene(episode: Recording) -> Scene:
        seen = episode.observations
        if hasattr(config, _WITH_POSITIONS):
            seen = np.stack(
                list(_pool_replay(episode, task, **{**arguments, _WITH_POSITIONS: False}))
            )
        return bodies.body_scene(model, _positions(task, model, seen))

    return View(1 / (config.frame_skip * model.opt.timestep), scene)


def _make(name: str) -> Any:
    if isinstance(
        name, own.Own
    ):  # A copy, as in a worker, since the user may have given an object.
        instance = cloudpickle.loads(cloudpickle.dumps(name.make))()
    else:
        instance = maker(parse_env(name), max_episode_steps=-1)()
    # Given to `make`, the mode would fail an environment that takes no such argument.
    getattr(instance, "unwrapped", instance).render_mode = _MODE
    return instance


def _instance_replay(
    name: str,
    env: Environment,
    episode: Recording,
    look: Callable[[Any], Any],
    steps: Sequence[int],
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
    return scenes.fitted(Image.fromarray(np.asarray(pixels, np.uint8)))


def _aside(pictures: Iterator[Any]) -> Iterator[Any]:
    """`pictures`, with what their making prints sent to stderr. Results alone go to stdout."""
    while True:
        with redirect_stdout(sys.stderr):
            picture = next(pictures, None)
        if picture is None:
            return
        yield picture


def _gymnasium_view(name: str, env: Environment) -> View:
    with redirect_stdout(sys.stderr), closing(_make(name)) as instance:
        rate = getattr(instance, "metadata", {}).get("render_fps") or scenes.PLAIN_VIEW.rate
        model = getattr(getattr(instance, "unwrapped", instance), "model", None)

    def own_scene(episode: Recording) -> Scene:
        replay = partial(_instance_replay, name, env, episode)
        if type(model).__name__ == "MjModel":  # Its own pictures need OpenGL.
            from jaxsaerl.deploy import bodies

            steps = range(len(episode.observations))
            poses = replay(lambda instance: instance.unwrapped.data.qpos.copy(), steps)
            return bodies.body_scene(model, np.stack(list(_aside(poses))))
        list(_aside(replay(_picture, [0])))  # A trial, while there is still another way.
        return lambda steps: _aside(replay(_picture, steps))

    def scene(episode: Recording) -> Scene:
        try:
            return own_scene(episode)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            print(f"{name} cannot draw itself ({reason}). Showing observations.", file=sys.stderr)
            return scenes.PLAIN_VIEW.scene(episode)

    return View(rate, scene)
