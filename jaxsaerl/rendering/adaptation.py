"""A meta-trained policy on one goal, before and after it adapts."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsaerl.base.errors import InputError
from jaxsaerl.envs.tasks.family import (
    GymnasiumTasks,
    PooledSimulator,
    Simulator,
    TaskFamily,
    uniform,
)
from jaxsaerl.envs.tasks.locomotion import BODIES
from jaxsaerl.maml import Params
from jaxsaerl.meta.models import AdaptedPolicy
from jaxsaerl.meta.sampler import MetaStream, subkey, take
from jaxsaerl.rendering import navigation, plain
from jaxsaerl.rendering.film import Clip, Film
from jaxsaerl.rendering.settings import FilmSettings
from jaxsaerl.rollout.tasks import TaskCollector
from jaxsaerl.runs.folder import RunFolder
from jaxsaerl.runs.meta_testing import open_tester
from jaxsaerl.settings.meta import AdaptSettings, TaskSettings

# A policy does well on goals in the middle of its range before it has adapted at all.
_DEFAULT_SHARE = 0.9
_FILMED = 2  # The streams 0 and 1 of a test's task draw its goal and adapt to it.


def _goal(family: TaskFamily, given: Any) -> Any:
    region = np.asarray(family.goals)
    if given is not None:
        return given
    if family.sample is uniform:
        return (region[0] + _DEFAULT_SHARE * (region[1] - region[0])).round(6)
    return np.asarray(family.sample(jax.random.key(0), jnp.asarray(region)))


def _with_pose(simulator: Any, joints: int) -> Simulator | PooledSimulator:
    """A body's simulator, with its joint positions after each observation, which may hide some."""
    if isinstance(simulator, PooledSimulator):
        observe = simulator.observe
        return replace(simulator, observe=lambda s: jnp.concatenate([observe(s), s[:joints]]))
    start, step = simulator.start, simulator.step

    def extend(state: Any, seen: jax.Array, *rest: Any) -> Any:
        return state, jnp.concatenate([seen, state[0].q]), *rest

    return replace(
        simulator,
        reset=lambda key, goal: extend(*start(key, goal)),
        step=lambda state, action: extend(*step(state, action)),
    )


def _play(
    family: TaskFamily, size: int, adapted: AdaptedPolicy, base: Params, goal: Any, key: jax.Array
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each policy's observations [T + 1] and rewards [T], from one start and with the same noise.
    The policies are given the first `size` values of an observation."""

    def policy(params: Params, seen: jax.Array) -> Any:
        return adapted.network.distribution(params, seen[..., :size])

    # A rollout keeps the observation before each step, so it takes one more to show the end.
    collector = TaskCollector(
        replace(family, horizon=family.horizon + 1), policy, rollouts=1, chunk=1
    )
    episodes = []
    for params in (base, adapted.params):
        played = take(
            jax.device_get(collector.episodes(take(params, None), goal[None], key[None])[0]), (0, 0)
        )
        steps = min(played.live.sum(), family.horizon)
        episodes.append((played.observations[: steps + 1], played.rewards[:steps]))
    return episodes


def _model(tasks: TaskSettings) -> Any:
    from jaxsaerl.rendering.bodies import load_model
    from jaxsaerl.rendering.brax import brax_model

    body = BODIES[tasks.tasks.split("-")[0]]
    if tasks.physics == "brax":
        return brax_model(body.name)
    from jaxsaerl.envs.tasks.mujoco_body import gym_model

    return load_model(gym_model(body))


def _describe(tasks: TaskSettings, goal: np.ndarray) -> str:
    body, _, kind = tasks.tasks.partition("-")
    if tasks.physics and kind == "direction":
        return "backward" if goal < BODIES[body].top_goal / 2 else "forward"
    values = ", ".join(f"{value:.3g}" for value in goal.ravel())
    return f"{values} m/s" if tasks.physics and kind == "velocity" else values


def film_adaptation(
    run: RunFolder, own_family: Any, goal: Any, how: AdaptSettings, shot: FilmSettings
) -> tuple[Film, Any]:
    """The film, and its goal."""
    tester = open_tester(run.path, own_family, how, 1)
    tasks, family = tester.tasks, tester.family
    if isinstance(family.simulator, GymnasiumTasks):
        raise InputError(
            "a Gymnasium family cannot be filmed here. Save what `adapt` gives, and play that with "
            "`load_policy` in an environment that renders."
        )
    goal = _goal(family, goal)
    adapted = tester.adapt(goal, how)
    like = jax.eval_shape(family.sample, jax.random.key(0), jnp.asarray(family.goals))
    task, size = np.reshape(goal, like.shape).astype(like.dtype), family.observation_size
    if tasks.physics:
        model = _model(tasks)
        family = replace(family, simulator=_with_pose(family.simulator, model.nq))
    key = subkey(jax.random.key(how.seed), MetaStream.TEST, 0, _FILMED, shot.episode)
    episodes = _play(family, size, adapted, tester.models.base, task, key)
    seen = [observations for observations, _ in episodes]
    if tasks.physics:
        from jaxsaerl.rendering.bodies import body_scene

        rate = 1 / BODIES[tasks.tasks.split("-")[0]].seconds
        scenes = [body_scene(model, observations[:, size:]) for observations in seen]
    elif tasks.tasks == "navigation":
        reach = max(float(np.abs(points).max()) for points in (*seen, task, family.goals))
        rate, scenes = navigation.RATE, [navigation.path_scene(path, task, reach) for path in seen]
    else:
        rate, scenes = plain.VIEW.rate, list(map(plain.observation_scene, seen))
    pace, steps = shot.pace(rate), adapted.step
    unit = "step" if adapted.gradient_steps else "episode"
    titles = (
        f"before adapting to the goal: {_describe(tasks, task)}",
        f"after {steps} {unit}{'s' * (steps != 1)} of {how.method}",
    )
    clips = [
        # An episode that blew up has no live step.
        Clip(title, scene, rewards[: pace.most_steps], rewards.sum() if len(rewards) else np.nan)
        for title, scene, (_, rewards) in zip(titles, scenes, episodes, strict=True)
    ]
    return Film(clips, pace), goal
